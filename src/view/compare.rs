//! `tokentap compare` as a document, for both the terminal and the page.

use serde::Serialize;

use super::page::{
    Article, Axis, AxisUnit, Block, Colour, Document, Marks, Plot, PlotGroup, Section, SeriesSpec,
    Size, Tile, Tone,
};
use super::report::{MAX_NAME, capacity_rate, extent, figure, filter, quantity_name};
use crate::analysis::compare::{
    Change, Comparison, Finding, Harm, Level, Member, Pair, Shares, SideReport, TrafficChange,
    Unknown,
};
use crate::analysis::forecast::Forecast;
use crate::analysis::report::{ClassReport, Obstacle, UpstreamReport};
use crate::analysis::statistics::{Quantity, Statistics};
use crate::base::text::{self, ABSENT, ShortNames, count, number, or_absent, percent};

/// All that the command prints. Serialized, it is the JSON format.
#[derive(Serialize)]
pub struct CompareReport {
    #[serde(flatten)]
    pub findings: Findings,
    #[serde(rename = "where")]
    pub filter: Vec<String>,
    pub warnings: Vec<String>,
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Findings {
    Pairs {
        #[serde(flatten)]
        worst: Box<Pair>,
        other_upstreams: Vec<Pair>,
    },
    Fleet {
        finding: Finding,
        by: String,
        groups: Vec<Member>,
    },
}

impl CompareReport {
    pub fn finding(&self) -> Finding {
        match &self.findings {
            Findings::Pairs { worst, .. } => worst.comparison.finding,
            Findings::Fleet { finding, .. } => *finding,
        }
    }

    pub fn document(&self) -> Document<'_> {
        let (subject, articles): (_, Box<dyn Iterator<Item = _>>) = match &self.findings {
            Findings::Pairs { worst, other_upstreams } => (
                format!("Before: {}. After: {}", worst.before.label, worst.after.label),
                Box::new([&**worst].into_iter().chain(other_upstreams).map(pair)),
            ),
            Findings::Fleet { by, groups, .. } => {
                (format!("Each {by} against the rest"), Box::new(fleet(by, groups).into_iter()))
            }
        };
        let subject = subject + &filter(&self.filter);
        Document { title: "tokentap compare".into(), subject, warnings: &self.warnings, articles }
    }
}

fn pair(pair: &Pair) -> Article {
    let Pair { comparison, before, after } = pair;
    let obstacle = after.upstream.obstacle.or(before.upstream.obstacle);
    let describe = |side: &SideReport| format!("{}: {}", side.label, extent(&side.upstream));
    let mut facts = facts(comparison);
    facts.extend([("Before", describe(before)), ("After", describe(after))]);
    let blocks = [tiles(comparison), verdict(comparison, obstacle, "")].into_iter();
    let blocks = blocks.chain(lost_target(pair)).chain([Block::Facts(facts)]);
    Article {
        title: match [&before.upstream.name, &after.upstream.name] {
            [before, after] if before == after => format!("Upstream {before}"),
            [before, after] => format!("Upstreams {before} and {after}"),
        },
        sections: vec![
            Section::new("", blocks),
            at_equal_load(comparison, ["Before", "After"]),
            Section::new("Side by side, each at its own load", side_by_side(pair)),
        ],
    }
}

/// The worst group in full, and then a row for each.
fn fleet(by: &str, members: &[Member]) -> Option<Article> {
    let worst = members.first()?;
    let is_one_upstream = members.iter().all(|member| member.upstream == worst.upstream);
    let name = |Member { name, upstream, .. }: &Member| {
        let name = name.as_deref().unwrap_or("(none)");
        if is_one_upstream { name.into() } else { format!("{name} of {upstream}") }
    };
    let names: Vec<String> = members.iter().map(name).collect();
    let short = ShortNames::new(names.iter().map(String::as_str), MAX_NAME);
    let row = |(member, name): (&Member, &String)| {
        let Comparison { finding, unknown, ttft, tpot, failures, cached_input, traffic, .. } =
            member.comparison;
        let change = |it: Option<Change>| or_absent(it, |it| signed(it.ratio));
        vec![
            short.of(name).into(),
            unknown.map_or(<&str>::from(finding).into(), |it| {
                format!("unknown: {}", <&str>::from(it))
            }),
            change(ttft),
            change(tpot),
            or_absent(failures.after, percent),
            or_absent(cached_input.after, percent),
            count(member.requests),
            or_absent(traffic.input_tokens, signed),
        ]
    };
    let header = [by, "Finding", "TTFT", "TPOT", "Failures", "Cached", "Requests", "Prompts"];
    let findings = members.chunk_by(|a, b| a.comparison.finding == b.comparison.finding);
    let findings = findings.map(|run| {
        format!("{} {}", count(run.len() as u64), <&str>::from(run[0].comparison.finding))
    });
    let note = format!(
        "{}. Each change is against the rest. TTFT and TPOT are at equal load and equal lengths.",
        findings.collect::<Vec<_>>().join(", ")
    );
    let comparison = &worst.comparison;
    let verdict = verdict(comparison, None, " than the rest");
    Some(Article {
        title: format!("The worst {by} is {}", names[0]),
        sections: vec![
            Section::new("", [tiles(comparison), verdict, Block::Facts(facts(comparison))]),
            Section::new(
                format!("Each {by}, worst first"),
                [Block::Note(note), Block::table(header, members.iter().zip(&names).map(row))],
            ),
            at_equal_load(comparison, ["The rest", "The worst"]),
        ],
    })
}

fn tiles(comparison: &Comparison) -> Block {
    let Comparison { finding, threshold, failures, cached_input, .. } = *comparison;
    let latency = |quantity, change: Option<Change>| {
        let value = change.map_or("unknown".into(), |change| signed(change.ratio));
        let finding = change.map_or(Finding::Unknown, |change| Finding::of(change, threshold));
        let tile =
            Tile::new(quantity_name(quantity), value, change.map(interval).unwrap_or_default());
        tile.tone(if finding == Finding::Same { Tone::Plain } else { tone(finding) })
    };
    let by = format!("by a threshold of {}", text::target(threshold));
    let share = |name, harm, Shares { before, after }| {
        let against = format!("against {}", or_absent(before, percent));
        let tone = if comparison.worse.contains(&harm) { Tone::Below } else { Tone::Plain };
        Tile::new(name, or_absent(after, percent), against).tone(tone)
    };
    let mut tiles = vec![
        Tile::new("Finding", <&str>::from(finding), by).tone(tone(finding)),
        latency(Quantity::Ttft, comparison.ttft),
        latency(Quantity::Tpot, comparison.tpot),
        share("Failures", Harm::MoreFailures, failures),
    ];
    if cached_input.before > Some(0.0) {
        tiles.push(share("Input cached", Harm::LostCache, cached_input));
    }
    Block::Tiles(tiles)
}

fn tone(finding: Finding) -> Tone {
    match finding {
        Finding::Worse | Finding::Slower => Tone::Below,
        Finding::Unknown => Tone::Plain,
        Finding::Same | Finding::Faster => Tone::Met,
    }
}

/// The finding and its reason. `than` says what it is held against.
fn verdict(comparison: &Comparison, obstacle: Option<Obstacle>, than: &str) -> Block {
    let threshold = text::target(comparison.threshold);
    let latencies = [("TTFT", comparison.ttft), ("TPOT", comparison.tpot)].into_iter();
    let has_finding = |change| Finding::of(change, comparison.threshold) == comparison.finding;
    let names: Vec<_> =
        latencies.filter(|(_, change)| change.is_some_and(has_finding)).map(|it| it.0).collect();
    let subject = format!("At equal load and equal lengths, {}", names.join(" and "));
    let harm = |harm: &Harm| match (harm, comparison.cached_input.after) {
        (Harm::MoreFailures, _) => format!("Failures are {}.", against(comparison.failures)),
        (Harm::LostCache, Some(_)) => {
            format!("The cached share of the same traffic is {}.", against(comparison.cached_input))
        }
        (Harm::LostCache, None) => "No cached tokens are reported, and prompts of equal length \
                                    take longer: check the prefix cache."
            .into(),
    };
    match comparison.finding {
        Finding::Worse => {
            let harms: Vec<_> = comparison.worse.iter().map(harm).collect();
            Block::Alert(format!("Worse{than}. {}", harms.join(" ")))
        }
        Finding::Slower => {
            Block::Alert(format!("Slower{than}. {subject} rose by more than {threshold}."))
        }
        Finding::Faster => {
            Block::Note(format!("Faster{than}. {subject} fell by more than {threshold}."))
        }
        Finding::Same => {
            Block::Note(format!("The same. {subject} rose by no more than {threshold}."))
        }
        Finding::Unknown => Block::Note(format!("Unknown. {}", advice(comparison, obstacle))),
    }
}

fn advice(comparison: &Comparison, obstacle: Option<Obstacle>) -> String {
    match (comparison.unknown, obstacle) {
        (Some(Unknown::MoreUnanswered), _) => format!(
            "Requests that were refused with a 4xx, given up or unreadable are {}. The server or \
             its clients may be to blame, so look for them in the log.",
            against(comparison.unanswered)
        ),
        (Some(Unknown::MoreOutliers), _) => {
            "At equal load, more requests took over three times as long as their like. Look in the \
             log whether the server stalls, or had one bad moment."
                .into()
        }
        (Some(Unknown::FailuresTooClose), _) => format!(
            "Failures are {}, which may be chance, so collect more traffic.",
            against(comparison.failures)
        ),
        (Some(Unknown::TooFewStreams), Some(Obstacle::Errors)) => {
            "Most requests ended in errors, so mend those first.".into()
        }
        (Some(Unknown::TooFewStreams), Some(Obstacle::NoText)) => {
            "Only streamed text shows how fast a server runs, and these logs have none. Compare \
             the durations below, at a like load."
                .into()
        }
        (Some(Unknown::TooFewStreams), _) => {
            "Only streams show how fast a server runs, so collect well over 100 streamed answers \
             of 8 tokens or more on each side."
                .into()
        }
        (Some(Unknown::LoadsDiffer), _) => {
            "The two sides hardly ever ran at the same load with prompts of the same length, so \
             give their replicas a like share of the traffic, or compare longer logs."
                .into()
        }
        (Some(Unknown::TooClose) | None, _) => {
            "An interval lies across the threshold, so collect more traffic, or choose another \
             threshold with --fail-above."
                .into()
        }
    }
}

/// The figures that the finding rests on.
fn facts(comparison: &Comparison) -> Vec<(&'static str, String)> {
    let in_words = |change: Option<Change>| {
        change.map_or("unknown".into(), |change| {
            let finding = match Finding::of(change, comparison.threshold) {
                Finding::Unknown if change.has_more_outliers => {
                    &format!("outliers are {}", against(change.outliers))
                }
                Finding::Unknown => "too close to tell",
                finding => finding.into(),
            };
            format!("{} ({}): {finding}", signed(change.ratio), interval(change))
        })
    };
    let mut facts = vec![
        (quantity_name(Quantity::Ttft), in_words(comparison.ttft)),
        (quantity_name(Quantity::Tpot), in_words(comparison.tpot)),
        ("Failures", against(comparison.failures)),
    ];
    let cached = comparison.cached_input;
    if [cached.before, cached.after].iter().any(|share| *share > Some(0.0)) {
        facts.push(("Input cached", against(cached)));
    }
    facts.extend(traffic(comparison).map(|changes| ("Traffic", changes)));
    facts
}

/// Says how the traffic changed, if it did.
fn traffic(comparison: &Comparison) -> Option<String> {
    let TrafficChange { requests_per_second, input_tokens, output_tokens } = comparison.traffic;
    let changes = [
        (
            requests_per_second,
            ["fewer requests a second on each replica", "more requests a second on each replica"],
        ),
        (input_tokens, ["shorter prompts", "longer prompts"]),
        (output_tokens, ["shorter answers", "longer answers"]),
    ];
    let in_words = |(ratio, words): (Option<f64>, [&str; 2])| {
        let change = ratio.map(|ratio| ratio - 1.0).filter(|change| change.abs() >= NOTABLE)?;
        Some(format!("{:.0}% {}", 100.0 * change.abs(), words[usize::from(change > 0.0)]))
    };
    let changes: Vec<_> = changes.into_iter().filter_map(in_words).collect();
    let lead = if comparison.finding == Finding::Same { "only the traffic changed: " } else { "" };
    (!changes.is_empty()).then(|| format!("{lead}{}", changes.join(", ")))
}

/// Attainment also falls with more load, so it never decides. But a reader must not miss it.
fn lost_target(Pair { comparison, before, after }: &Pair) -> Option<Block> {
    let has_missed = |side: &SideReport| side.upstream.classes.iter().any(ClassReport::has_missed);
    let (was, is) =
        before.upstream.statistics.attainment.zip(after.upstream.statistics.attainment)?;
    (comparison.finding > Finding::Slower && !has_missed(before) && has_missed(after)).then(|| {
        Block::Alert(format!(
            "Attainment went from {} to {}, and a target is missed. That alone decides nothing, \
             since it also falls with more traffic: tokentap report names the cause.",
            percent(was),
            percent(is)
        ))
    })
}

fn side_by_side(Pair { before, after, .. }: &Pair) -> Vec<Block> {
    let rows = figures(&before.upstream).into_iter().zip(figures(&after.upstream));
    let rows = rows.filter(|((_, was), (_, is))| was != ABSENT || is != ABSENT);
    let rows = rows.map(|((name, was), (_, is))| vec![name.into(), was, is]);
    let why = [before, after].map(|side| {
        let forecast = &side.upstream.forecast;
        match forecast.figures.unknown {
            _ if side.shares_replicas => Some("Other requests ran on the same replicas."),
            unknown => unknown.and(Some(forecast.explanation)),
        }
    });
    let notes = match why {
        [before, after] if before == after => vec![("On both forecasts", before)],
        [before, after] => {
            vec![("On the forecast before", before), ("On the forecast after", after)]
        }
    };
    let notes = notes.into_iter().filter_map(|(lead, why)| Some(format!("{lead}: {}", why?)));
    [Block::table(["", "Before", "After"], rows)]
        .into_iter()
        .chain(notes.map(Block::Note))
        .collect()
}

fn figures(upstream: &UpstreamReport) -> Vec<(&'static str, String)> {
    let statistics = &upstream.statistics;
    let Statistics { ttft_seconds: ttft, tpot_seconds: tpot, workload, .. } = statistics;
    let Forecast { low, requests_per_second, high, .. } = upstream.forecast.figures;
    let engine =
        upstream.engines.first().and_then(|it| Some((it.name.as_ref()?, it.version.as_deref())));
    vec![
        ("Engine", or_absent(engine, |(name, it)| format!("{name} {}", it.unwrap_or_default()))),
        ("Requests", count(statistics.requests)),
        ("Offered requests/s", number(statistics.offered_requests_per_second)),
        ("Mean in flight", number(workload.mean_in_flight)),
        ("Mean input tokens", figure(Quantity::InputTokens, statistics.input_tokens.mean)),
        ("Input cached", or_absent(workload.cached_input_share, percent)),
        ("Mean output tokens", figure(Quantity::OutputTokens, statistics.output_tokens.mean)),
        ("Attainment", or_absent(statistics.attainment, percent)),
        ("Goodput, requests/s", number(statistics.goodput.requests_per_second)),
        ("TTFT p50", figure(Quantity::Ttft, ttft.p50)),
        ("TTFT p99", figure(Quantity::Ttft, ttft.p99)),
        ("TPOT p50", figure(Quantity::Tpot, tpot.p50)),
        ("TPOT p99", figure(Quantity::Tpot, tpot.p99)),
        ("Duration p50", figure(Quantity::Duration, statistics.duration_seconds.p50)),
        ("Capacity, requests/s", or_absent(upstream.capacity.as_ref(), capacity_rate)),
        ("Forecast, requests/s", or_absent(requests_per_second, number)),
        ("Its low end", or_absent(low, number)),
        ("Its high end", or_absent(high, number)),
    ]
}

fn at_equal_load(comparison: &Comparison, sides: [&'static str; 2]) -> Section {
    let (ttft, ttft_loads) =
        plots(Quantity::Ttft, "requests in flight at its arrival", &comparison.ttft_by_load, sides);
    let (tpot, tpot_loads) =
        plots(Quantity::Tpot, "streams running with it", &comparison.tpot_by_load, sides);
    let plots = [ttft, tpot, ttft_loads, tpot_loads].into_iter().flatten().collect();
    let note = "Each point is a typical request, with the same lengths on both sides. Only the \
                loads that both sides met count towards the finding.";
    Section::new("At equal load", [Block::Plots(note.into(), plots)])
}

/// The latency against the load, and how often each side met that load.
fn plots(
    quantity: Quantity,
    load: &'static str,
    levels: &[Level],
    [before, after]: [&'static str; 2],
) -> (Option<Plot>, Option<Plot>) {
    let is_shown = |level: &&Level| level.before.seconds.or(level.after.seconds).is_some();
    let points: Vec<_> = levels.iter().filter(is_shown).map(|level| (level.load, level)).collect();
    let shares = points.iter().flat_map(|(_, level)| [level.before.share, level.after.share]);
    let share_axis = Axis::linear(shares, AxisUnit::Share);
    let group = PlotGroup {
        x: Axis::fitting(points.iter().map(|&(load, _)| load), AxisUnit::Plain),
        x_label: load,
        x_reference: None,
        points,
        marks: Marks::Dots,
        size: Size::WIDE,
    };
    let latencies: [SeriesSpec<Level>; 2] = [
        SeriesSpec::new(before, Colour::Main, |level| level.before.seconds),
        SeriesSpec::new(after, Colour::Missed, |level| level.after.seconds),
    ];
    let shares: [SeriesSpec<Level>; 2] = [
        SeriesSpec::new(before, Colour::Main, |level| Some(level.before.share)),
        SeriesSpec::new(after, Colour::Missed, |level| Some(level.after.share)),
    ];
    let shares = group.plot("Share of requests", AxisUnit::Share, &shares, None);
    (
        group.plot(quantity_name(quantity), AxisUnit::Seconds, &latencies, None),
        shares.map(|plot| Plot { y: share_axis, ..plot }),
    )
}

fn against(Shares { before, after }: Shares) -> String {
    let [before, after] = [before, after].map(|it| it.map_or("not reported".into(), percent));
    format!("{after}, against {before}")
}

/// A ratio as a change, such as `+20.4%`.
fn signed(ratio: f64) -> String {
    format!("{:+.1}%", (ratio - 1.0) * 100.0)
}

fn interval(change: Change) -> String {
    format!("{} to {}", signed(change.low), signed(change.high))
}

/// A smaller change in the traffic is not worth a reader's time.
const NOTABLE: f64 = 0.15;

//! A comparison in sentences and tables, for both the terminal and the page.

use super::analysis::{Pair, SideReport};
use crate::analysis::capacity::{Quantity, Statistics, ratio};
use crate::analysis::compare::{Change, Comparison, Finding};
use crate::analysis::forecast::Forecast;
use crate::base::text::{self, count, number, or_absent, percent};
use crate::view::report::analysis::UpstreamReport;
use crate::view::report::wording::{Block, capacity_rate, cells, extent, figure, quantity_name};

pub fn title(Pair { before, after, .. }: &Pair) -> String {
    let [before, after] = [before, after].map(|side| &side.upstream.name);
    if before == after {
        format!("Upstream {before}")
    } else {
        format!("Upstreams {before} and {after}")
    }
}

/// The finding, and the figures that it rests on.
pub fn answers(pair: &Pair) -> Vec<Block> {
    let Comparison { ttft, tpot, threshold, .. } = pair.comparison;
    let in_words = |change: Option<Change>| {
        change.map_or("unknown".into(), |change| {
            let finding = match Finding::of(change, threshold) {
                Finding::Unknown => "too close to tell",
                finding => finding.into(),
            };
            format!("{} ({}): {finding}", signed(change.ratio), interval(change))
        })
    };
    let describe = |side: &SideReport| format!("{}: {}", side.label, extent(&side.upstream));
    let facts = Block::Facts(vec![
        (quantity_name(Quantity::Ttft), in_words(ttft)),
        (quantity_name(Quantity::Tpot), in_words(tpot)),
        ("Before", describe(&pair.before)),
        ("After", describe(&pair.after)),
    ]);
    [Block::Note(finding(&pair.comparison))]
        .into_iter()
        .chain(lost_target(pair))
        .chain([facts])
        .collect()
}

fn finding(comparison: &Comparison) -> String {
    let threshold = text::target(comparison.threshold);
    let latencies = [("TTFT", comparison.ttft), ("TPOT", comparison.tpot)].into_iter();
    let has_finding = |change| Finding::of(change, comparison.threshold) == comparison.finding;
    let names: Vec<_> =
        latencies.filter(|(_, change)| change.is_some_and(has_finding)).map(|it| it.0).collect();
    let subject = format!("At equal load and equal lengths, {}", names.join(" and "));
    match comparison.finding {
        Finding::Slower => format!("Slower. {subject} rose by more than {threshold}."),
        Finding::Faster => format!("Faster. {subject} fell by more than {threshold}."),
        Finding::Same => format!("The same. {subject} stayed within {threshold}."),
        Finding::Unknown => format!("Unknown. {}", comparison.unknown.map_or("", |it| it.advice())),
    }
}

/// The finding is about the typical request's speed, so it must not hide that others now miss.
fn lost_target(Pair { before, after, .. }: &Pair) -> Option<Block> {
    let [before, after] = [before, after].map(|side| &side.upstream);
    let (was, is) = before.statistics.attainment.zip(after.statistics.attainment)?;
    (was >= before.target? && is < after.target?).then(|| {
        Block::Alert(format!(
            "Attainment fell from {} to {}, below its target. The finding is about speed alone: \
             see the load and the failures below.",
            percent(was),
            percent(is)
        ))
    })
}

pub fn side_by_side(pair: &Pair) -> Vec<Block> {
    let [before, after] = [&pair.before, &pair.after].map(|side| figures(&side.upstream));
    let rows =
        before.into_iter().zip(after).map(|((name, was), (_, is))| vec![name.into(), was, is]);
    let mut blocks =
        vec![Block::Table([cells(["", "Before", "After"])].into_iter().chain(rows).collect())];
    let notes = [&pair.before, &pair.after].map(|side| match side.upstream.forecast.figures.unknown {
        _ if side.shares_replicas => Some(
            "Other requests ran on the same replicas, so these alone show no capacity or forecast.",
        ),
        unknown => unknown.map(|_| side.upstream.forecast.figures.explanation()),
    });
    let notes = match notes {
        [before, after] if before == after => vec![("On both forecasts", before)],
        [before, after] => {
            vec![("On the forecast before", before), ("On the forecast after", after)]
        }
    };
    for (lead, note) in notes {
        blocks.extend(note.map(|note| Block::Note(format!("{lead}: {note}"))));
    }
    blocks
}

fn figures(upstream: &UpstreamReport) -> Vec<(&'static str, String)> {
    let Statistics { ttft_seconds: ttft, tpot_seconds: tpot, workload, .. } = &upstream.statistics;
    let statistics = &upstream.statistics;
    let failures = statistics.outcomes.iter().filter(|(outcome, _)| outcome.is_failure());
    let failures: u64 = failures.map(|(_, times)| times).sum();
    let Forecast { low, requests_per_second, high, .. } = upstream.forecast.figures;
    vec![
        ("Requests", count(statistics.requests)),
        ("Offered requests/s", number(statistics.offered_requests_per_second)),
        ("Mean in flight", number(workload.mean_in_flight)),
        ("Mean input tokens", figure(Quantity::InputTokens, statistics.input_tokens.mean)),
        ("Input cached", or_absent(workload.cached_input_share, percent)),
        ("Mean output tokens", figure(Quantity::OutputTokens, statistics.output_tokens.mean)),
        ("Attainment", or_absent(statistics.attainment, percent)),
        ("Failures", or_absent(ratio(failures as f64, statistics.requests as f64), percent)),
        ("Goodput, requests/s", number(statistics.goodput.requests_per_second)),
        ("TTFT p50", figure(Quantity::Ttft, ttft.p50)),
        ("TTFT p99", figure(Quantity::Ttft, ttft.p99)),
        ("TPOT p50", figure(Quantity::Tpot, tpot.p50)),
        ("TPOT p99", figure(Quantity::Tpot, tpot.p99)),
        (
            "Capacity, requests/s",
            or_absent(upstream.capacity.as_ref(), |it| capacity_rate(it, "at least")),
        ),
        ("Forecast, requests/s", or_absent(requests_per_second, number)),
        ("Its low end", or_absent(low, number)),
        ("Its high end", or_absent(high, number)),
    ]
}

/// A ratio as a change, such as `+20.4%`.
pub fn signed(ratio: f64) -> String {
    format!("{:+.1}%", (ratio - 1.0) * 100.0)
}

pub fn interval(change: Change) -> String {
    format!("{} to {}", signed(change.low), signed(change.high))
}

pub const SIDE_BY_SIDE: &str = "Side by side, each at its own load";

//! The status page. The server renders all of it, and its script only fetches it again.

mod requests;
mod tables;
mod tenants;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use maud::{Markup, html};

use super::diagnosis::{Diagnosis, Health};
use super::history::{History, HistoryPoint};
use crate::analysis::diagnosis::Incident;
use crate::analysis::forecast::Forecast;
use crate::base::text::{self, count, duration, number, or_absent, percent, plural};
use crate::config::Config;
use crate::export::metrics::{Activity, Period, Snapshot};
use crate::meter::record::Record;
use crate::meter::slo::Class;
use crate::proxy::Listing;
use crate::proxy::discovery::{Gap, Known};
use crate::view::page::{
    self, Axis, AxisUnit, Block, CAVEAT, Colour, Marks, PlotGroup, Printable, ReferenceLine,
    SeriesSpec, Size, Tile, Tone,
};
pub use requests::MAX_ROWS;
use tenants::Tenants;

/// All that the page is made from.
#[derive(Clone, Copy)]
pub struct Sources<'a> {
    pub snapshot: &'a Snapshot,
    pub history: &'a History,
    pub config: &'a Config,
    pub diagnosis: &'a Diagnosis,
    /// What each upstream told about itself, in the order of the configuration.
    pub servers: &'a [Arc<Known>],
    pub is_draining: bool,
    pub open: &'a Listing,
    /// The newest is first.
    pub misses: &'a [Arc<Record>],
    pub now: Timestamp,
}

/// Renders the whole page.
pub fn render(sources: &Sources<'_>) -> String {
    let Sources { snapshot, config, .. } = *sources;
    // The links are relative, so that the page also works under another proxy's path prefix.
    let links = html! {
        link rel="stylesheet" href="status.css";
        script src="status.js" defer {}
        noscript { meta http-equiv="refresh" content="5"; }
    };
    let page = html! {
        (page::head("tokentap status", links))
        p.warnings id="gone" role="alert" hidden {}
        p.warnings id="paused" role="status" hidden { "Updates wait while text is selected." }
        div id="live" {
            header {
                h1 { "tokentap status" }
                p { "version " (env!("CARGO_PKG_VERSION")) ", up " (whole_seconds(snapshot.uptime)) }
            }
            main {
                article {
                    section { (incidents(sources)) (alerts(sources)) }
                    @if snapshot.started() == 0 {
                        (empty(snapshot, config))
                    } @else {
                        (traffic(sources))
                    }
                    section { (unmetered_posts(snapshot)) }
                }
            }
        }
        footer {
            (CAVEAT) " Percentiles are estimated from the buckets of "
            a href="metrics" { "/metrics" } "."
        }
    };
    page.into_string()
}

pub fn style() -> String {
    [page::STYLE, include_str!("status/style.css")].concat()
}

fn incidents(sources: &Sources<'_>) -> Markup {
    html! {
        @for Health { name, incident, .. } in &sources.diagnosis.upstreams {
            @if let Some(Incident { from, classes, misses, cause, explanation, .. }) = incident {
                @let length = Duration::try_from(sources.now.duration_since(*from)).unwrap_or_default();
                div.incident {
                    h4 {
                        "Incident" (at_upstream(name, sources)) ", for " (whole_seconds(length))
                        @if *misses > 0 {
                            ": " (plural(*misses, "request")) " missed, in "
                            (Printable(&Vec::from_iter(classes.iter().map(String::as_str)).join(", ")))
                        }
                    }
                    h2 { (cause.headline()) }
                    p { (Printable(explanation)) }
                    p.note { (cause.advice()) }
                }
            }
        }
    }
}

/// Says what keeps requests from being served or judged, where no incident does.
fn alerts(sources: &Sources<'_>) -> Markup {
    let Sources { snapshot, history, diagnosis, open, is_draining, .. } = *sources;
    let recent = history.recent(snapshot);
    let turned_away = diagnosis.upstreams.iter().filter_map(|Health { name, refusal, .. }| {
        let own = recent.groups.iter().filter(|(key, _)| key.upstream == *name);
        let own: Activity = own.map(|(_, activity)| activity).sum();
        let status = refusal.filter(|_| 2 * own.client_errors > own.ended)?;
        Some(format!(
            "{} of {}{} ended as the client's error, the latest with status {status}. Such requests \
             are not judged.",
            count(own.client_errors),
            plural(own.ended, "request"),
            at_upstream(name, sources),
        ))
    });
    let unrouted = history.recently_unrouted();
    html! {
        @if is_draining { p.warnings { (DRAINING) } }
        @if unrouted > 0 {
            p.warnings {
                (plural(unrouted, "request")) " matched no upstream in the last minute, and got a "
                "502. Compare their host and path with those of each " code { "[[upstream]]" } "."
            }
        }
        @for line in turned_away { p.warnings { (Printable(&line)) } }
        @if snapshot.reloads.has_last_failed { p.warnings { (RELOAD_FAILED) } }
        @if open.unresponsive_threads > 0 { p.warnings { (UNRESPONSIVE) } }
    }
}

/// Names the upstream only where there are several.
fn at_upstream(name: &str, sources: &Sources<'_>) -> String {
    if sources.config.upstreams.len() > 1 { format!(" at {name}") } else { String::new() }
}

/// What the page shows until the first metered request.
fn empty(snapshot: &Snapshot, config: &Config) -> Markup {
    let port = config.listen.port();
    let responses = snapshot.upstreams.iter().flat_map(|it| it.totals.responses.values());
    let unmetered: u64 = responses.sum();
    html! {
        div.empty {
            h2 { "Waiting for the first request" }
            p {
                "Point a client at "
                @if port == 0 { "the tap's traffic port" } @else { "the tap's port " code { (port) } }
                " in place of the server, and this page fills by itself."
            }
            @if unmetered > 0 {
                p {
                    "Other requests so far: " (count(unmetered)) ". Only a POST to an inference API, "
                    "such as " code { "/v1/chat/completions" } ", is metered."
                }
            }
            p { "To see it without a server, run " code { "tokentap demo" } "." }
        }
    }
}

/// Says how many POSTs were only forwarded, since they may be inference that nobody watches.
fn unmetered_posts(snapshot: &Snapshot) -> Markup {
    let posts: u64 = snapshot.upstreams.iter().map(|it| it.totals.unmetered_posts).sum();
    html! {
        @if posts > 0 {
            h3 { "Not metered" }
            p {
                "POSTs that were only forwarded, since the tap started: " strong { (count(posts)) }
                ". If they are inference, name their path and API in a " code { "[[route]]" }
                " table of the configuration. If not, a route with " code { "api = \"off\"" }
                " stops this count."
            }
        }
    }
}

/// Each part is a section of its own, so that one that changes its shape moves no other.
fn traffic(sources: &Sources<'_>) -> Markup {
    let Sources { snapshot, history, config, diagnosis, .. } = *sources;
    let recent = history.recent(snapshot);
    let is_used = |class: &&Class| snapshot.groups.iter().any(|group| group.key.slo == class.name);
    let classes: Vec<_> = config.classes.iter().map(|class| &**class).filter(is_used).collect();
    let judged = tables::by_class(&recent, &classes);
    let extent = match recent.length.as_secs() {
        60..=65 => "minute".into(),
        _ => whole_seconds(recent.length),
    };
    let tenants = Tenants::new(&recent, &config.labels, diagnosis);
    html! {
        h2 { "The last " (extent) }
        (tiles(&HistoryPoint::new(&recent, snapshot), attainment(&recent, &judged)))
        section { (outlook(sources)) }
        (plots(history, &classes))
        section { (tenants.rankings()) }
        section { (requests::misses(sources, &tenants)) }
        section { (requests::open(sources, &tenants)) }
        section { h3 { "Models" } (tables::models(&recent, snapshot)) }
        section { @if !judged.is_empty() { h3 { "Classes" } (tables::classes(&judged)) } }
    }
}

fn attainment(recent: &Period, classes: &[(&Class, Activity)]) -> Tile {
    let total = recent.total();
    let classes = Vec::from_iter(classes.iter().filter(|(_, it)| it.attainment().is_some()));
    let is_below = |(class, it): &&(&Class, Activity)| it.attainment() < Some(class.target);
    let has_unclaimed_misses =
        classes.iter().map(|(_, it)| it.missed()).sum::<u64>() < total.missed();
    let target = common_value(&Vec::from_iter(classes.iter().map(|it| it.0)), |it| Some(it.target));
    let (tone, note) = match (classes.iter().any(is_below), target) {
        _ if total.attainment().is_none() => (Tone::Plain, "nothing was judged".into()),
        (true, Some(target)) if total.attainment() < Some(target) => {
            (Tone::Below, format!("below the target of {}", text::target(target)))
        }
        (true, _) => (Tone::Below, "a class is below its target".into()),
        _ if has_unclaimed_misses || classes.is_empty() => {
            (Tone::Plain, "with a class that a reload removed".into())
        }
        (false, Some(target)) => {
            (Tone::Met, format!("meets the target of {}", text::target(target)))
        }
        (false, None) => (Tone::Met, "all classes meet their targets".into()),
    };
    Tile::new("Attainment", or_absent(total.attainment(), percent), note).tone(tone)
}

fn tiles(now: &HistoryPoint, attainment: Tile) -> Block {
    let throughput = format!("of a throughput of {}", number(now.throughput));
    let [ttft, tpot] = [("TTFT p99", now.ttft), ("TPOT p99", now.tpot)].map(|(name, times)| {
        let median = format!("median {}", or_absent(times.p50, duration));
        Tile::new(name, or_absent(times.p99, duration), median)
    });
    let waiting = format!("{} waiting to start", count(now.waiting));
    Block::Tiles(vec![
        attainment,
        Tile::new("Goodput", number(now.goodput), throughput).unit("requests/s"),
        ttft,
        tpot,
        Tile::new("In flight now", count(now.in_flight), waiting),
    ])
}

/// Each upstream's forecast, and what the tap lacks for exact numbers.
fn outlook(sources: &Sources<'_>) -> Markup {
    let mut facts = Vec::new();
    for (upstream, known) in sources.config.upstreams.iter().zip(sources.servers) {
        let at = at_upstream(&upstream.name, sources);
        let snapshot = sources.snapshot.upstreams.iter().find(|it| it.totals.name == upstream.name);
        let Some(findings) = snapshot.filter(|it| it.totals.started > 0).map(|it| &it.findings)
        else {
            continue;
        };
        if let Some(forecast) = &findings.forecast {
            let rates = Forecast { headroom: findings.headroom, ..Forecast::clone(forecast) };
            let load = (findings.utilization).map(|share| {
                format!(" The last minute's work is {} of the low end.", percent(share))
            });
            let (load, why) = (load.unwrap_or_default(), forecast.explanation());
            let line = format!(
                "The highest load that would still meet the targets{at}: {rates}.{load} {why}"
            );
            facts.push(("Forecast", line));
        }
        let health = sources.diagnosis.upstreams.iter().find(|it| it.name == upstream.name);
        let gaps = health.into_iter().flat_map(|health| {
            [
                (Gap::ExactCounts, health.has_estimates),
                (Gap::CachedCounts, health.lacks_cached_counts),
            ]
        });
        let advice = Vec::from_iter(gaps.filter(|gap| gap.1).filter_map(|gap| known.advice(gap.0)));
        if !advice.is_empty() {
            let lead = if at.is_empty() { at } else { format!("{}: ", upstream.name) };
            facts.push(("Token counts", lead + &advice.join(" ")));
        }
    }
    html! { @if !facts.is_empty() { (Block::Facts(facts)) } }
}

fn plots(history: &History, classes: &[&Class]) -> Markup {
    let newest = history.points.back().map(|point| point.uptime).unwrap_or_default();
    let points = history.points.iter().map(|it| (-(newest - it.uptime).as_secs_f64(), it));
    let points: Vec<_> = points.collect();
    let group = PlotGroup {
        x: Axis::past(points.first().map_or(0.0, |&(at, _)| -at)),
        x_label: "",
        x_reference: None,
        points,
        marks: Marks::Line,
        size: Size::SMALL,
    };
    let objective = |bound: fn(&Class) -> Option<Duration>| {
        common_value(classes, bound).map(|bound| ReferenceLine::objective(bound.as_secs_f64()))
    };
    let target = common_value(classes, |class| Some(class.target)).map(ReferenceLine::target);
    let plots = [
        group.plot("Requests/s", AxisUnit::Plain, &RATES, None),
        group.plot("Attainment", AxisUnit::Share, &ATTAINMENT, target),
        group.plot("Open requests", AxisUnit::Plain, &OPEN, None),
        group.plot(
            "Time to first token",
            AxisUnit::Seconds,
            &TTFT,
            objective(|it| it.objectives.ttft),
        ),
        group.plot(
            "Time per output token",
            AxisUnit::Seconds,
            &TPOT,
            objective(|it| it.objectives.tpot),
        ),
        group.plot("Output tokens/s", AxisUnit::Plain, &TOKENS, None),
    ];
    page::plots("narrow", &Vec::from_iter(plots.into_iter().flatten()))
}

/// The value that all the classes share, or `None` if they differ.
fn common_value<T: PartialEq>(
    classes: &[&Class],
    value: impl Fn(&Class) -> Option<T>,
) -> Option<T> {
    let first = value(classes.first()?);
    if classes.iter().all(|class| value(class) == first) { first } else { None }
}

fn whole_seconds(time: Duration) -> String {
    match time.as_secs() {
        seconds @ ..60 => format!("{seconds} s"),
        seconds => duration(seconds as f64),
    }
}

const RATES: [SeriesSpec<HistoryPoint>; 3] = [
    SeriesSpec::new("Offered", Colour::Offered, |point| Some(point.offered)),
    SeriesSpec::new("Throughput", Colour::Main, |point| Some(point.throughput)),
    SeriesSpec::new("Goodput", Colour::Good, |point| Some(point.goodput)),
];
const ATTAINMENT: [SeriesSpec<HistoryPoint>; 1] =
    [SeriesSpec::new("Attainment", Colour::Good, |point| point.attainment)];
const OPEN: [SeriesSpec<HistoryPoint>; 2] = [
    SeriesSpec::new("In flight", Colour::Main, |point| Some(point.in_flight as f64)),
    SeriesSpec::new("Waiting", Colour::Missed, |point| Some(point.waiting as f64)),
];
const TTFT: [SeriesSpec<HistoryPoint>; 2] = [
    SeriesSpec::new("p50", Colour::Faint, |point| point.ttft.p50),
    SeriesSpec::new("p99", Colour::Main, |point| point.ttft.p99),
];
const TPOT: [SeriesSpec<HistoryPoint>; 2] = [
    SeriesSpec::new("p50", Colour::Faint, |point| point.tpot.p50),
    SeriesSpec::new("p99", Colour::Main, |point| point.tpot.p99),
];
const TOKENS: [SeriesSpec<HistoryPoint>; 1] =
    [SeriesSpec::new("Output", Colour::Main, |point| Some(point.output_tokens))];

pub const SCRIPT: &str = include_str!("status/refresh.js");
/// The content security policy forbids inline scripts and styles, and anything from other origins.
pub const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
                          connect-src 'self'; img-src data:; base-uri 'none'; \
                          form-action 'none'; frame-ancestors 'none'";
const DRAINING: &str =
    "The tap is shutting down. It refuses new connections, and waits for the open requests.";
const RELOAD_FAILED: &str =
    "The last reload failed, so the earlier configuration still holds. The tap's log says why.";
const UNRESPONSIVE: &str =
    "A traffic thread did not answer within a second, so its open requests are not listed.";

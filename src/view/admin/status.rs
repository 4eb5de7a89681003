//! The status page. The server renders all of it, and its script only fetches it again.

mod cause;
mod forecast;
mod requests;
mod row;
mod tables;
mod tenants;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use maud::{Markup, html};

use super::history::{History, HistoryPoint};
use crate::base::text::{self, count, duration, number, or_absent, percent};
use crate::config::Config;
use crate::export::metrics::{Period, Snapshot};
use crate::meter::record::Record;
use crate::meter::slo::Class;
use crate::proxy::Listing;
use crate::view::page::{
    self, Axis, AxisUnit, CAVEAT, Colour, Marks, PlotGroup, ReferenceLine, SeriesSpec, Size,
};
pub use requests::MAX_ROWS;
use row::{Row, whole_seconds};
use tenants::Tenants;

/// All that the page is made from.
#[derive(Clone, Copy)]
pub struct Sources<'a> {
    pub snapshot: &'a Snapshot,
    pub history: &'a History,
    pub config: &'a Config,
    pub open: &'a Listing,
    /// The newest is first.
    pub misses: &'a [Arc<Record>],
    pub now: Timestamp,
}

/// Renders the whole page.
pub fn render(sources: &Sources<'_>) -> String {
    let Sources { snapshot, config, open, .. } = *sources;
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
                    @if snapshot.reloads.has_last_failed { p.warnings { (RELOAD_FAILED) } }
                    @if open.unresponsive_threads > 0 { p.warnings { (UNRESPONSIVE) } }
                    @if snapshot.started() == 0 {
                        (empty(snapshot, config))
                    } @else {
                        (traffic(sources))
                    }
                    (unmetered_posts(snapshot))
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

fn traffic(sources: &Sources<'_>) -> Markup {
    let Sources { snapshot, history, config, open, misses, now } = *sources;
    let recent = history.recent(snapshot);
    let is_used = |class: &&Class| snapshot.groups.iter().any(|group| group.key.slo == class.name);
    let classes: Vec<_> = config.classes.iter().map(|class| &**class).filter(is_used).collect();
    let judged = tables::by_class(&recent, &classes);
    let is_missed = judged.iter().any(|(class, activity)| {
        activity.attainment().is_some_and(|attainment| attainment < class.target)
    });
    let style_class = match recent.total().attainment() {
        None => "idle",
        Some(_) if is_missed => "below",
        Some(_) => "met",
    };
    let extent = match recent.length.as_secs() {
        60..=65 => "minute".into(),
        _ => whole_seconds(recent.length),
    };
    let tenants = Tenants::new(&recent, &config.labels, is_missed);
    html! {
        h2 { "The last " (extent) }
        div class={ "tiles " (style_class) } {
            (tiles(&HistoryPoint::new(&recent, snapshot), &classes, is_missed))
        }
        @if is_missed { (findings(sources, &recent, &tenants)) }
        (forecast::headroom(snapshot))
        (plots(history, &classes))
        (tenants.rankings())
        (requests::misses(misses, &tenants, now))
        (requests::open(open, &tenants))
        h3 { "Models" }
        (tables::models(&recent, snapshot))
        @if !judged.is_empty() {
            h3 { "Classes" }
            (tables::classes(&judged))
        }
    }
}

/// Says in words why requests miss, and who brings the load.
fn findings(sources: &Sources<'_>, recent: &Period, tenants: &Tenants<'_>) -> Markup {
    let is_recent =
        |record: &&Arc<Record>| requests::since_end(record, sources.now) <= recent.length;
    let ended = sources.misses.iter().filter(is_recent).map(|record| Row::from(&**record));
    let rows = ended.chain(sources.open.requests.iter().take(MAX_ROWS).map(Row::from));
    let cards = [cause::card(&recent.total(), rows), tenants.card()];
    html! { div.findings { @for card in cards.into_iter().flatten() { (card) } } }
}

/// The headline figures. `is_missed` says whether any class is below its target.
fn tiles(now: &HistoryPoint, classes: &[&Class], is_missed: bool) -> Markup {
    let target =
        match (now.attainment, common_value(classes, |class| Some(class.target)), is_missed) {
            (None, ..) => "nothing was judged".into(),
            (_, Some(target), false) => format!("meets the target of {}", text::target(target)),
            (_, Some(target), true) if now.attainment < Some(target) => {
                format!("below the target of {}", text::target(target))
            }
            (_, None, false) => "all classes meet their targets".into(),
            (.., true) => "a class is below its target".into(),
        };
    let throughput = format!("of a throughput of {}", number(now.throughput));
    let [ttft, tpot] = [("TTFT p99", now.ttft), ("TPOT p99", now.tpot)].map(|(name, times)| {
        let median = format!("median {}", or_absent(times.p50, duration));
        page::tile(name, &or_absent(times.p99, duration), "", &median)
    });
    let waiting = format!("{} waiting to start", count(now.waiting));
    html! {
        (page::tile("Attainment", &or_absent(now.attainment, percent), "", &target))
        (page::tile("Goodput", &number(now.goodput), "requests/s", &throughput))
        (ttft)
        (tpot)
        (page::tile("In flight now", &count(now.in_flight), "", &waiting))
    }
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
        size: Size { width: 330.0, height: 170.0 },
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
const RELOAD_FAILED: &str =
    "The last reload failed, so the earlier configuration still holds. The tap's log says why.";
const UNRESPONSIVE: &str =
    "A traffic thread did not answer within a second, so its open requests are not listed.";

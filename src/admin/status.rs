//! The status page, made whole on the server. Its script only fetches it again. Every string that
//! is not written here passes through `text::html`.

mod tables;
#[cfg(test)]
mod tests;

use std::time::Duration;

use super::history::{History, Point};
use crate::config::Config;
use crate::metrics::Snapshot;
use crate::page::{self, Axis, CAVEAT, Frame, HEAD, Line, Marks, Rule, Unit};
use crate::slo::Class;
use crate::text::{self, count, duration, number, or_absent, percent};

pub fn render(snapshot: &Snapshot, history: &History, config: &Config) -> String {
    let (version, uptime) = (env!("CARGO_PKG_VERSION"), whole_seconds(snapshot.uptime));
    let warning = if snapshot.reloads.has_last_failed { RELOAD_FAILED } else { "" };
    let content = match snapshot.started() {
        0 => empty(snapshot, config),
        _ => traffic(snapshot, history, config),
    };
    format!(
        "{HEAD}{LINKS}<p id=gone class=warnings role=alert hidden></p>\n<div id=live>\n\
         <header><h1>tokentap status</h1><p>version {version}, up {uptime}</p></header>\n\
         <main><article>{warning}\n{content}</article></main>\n</div>\n\
         <footer>{CAVEAT} Percentiles are estimated from the buckets of \
         <a href=metrics>/metrics</a>.</footer>\n"
    )
}

pub fn style() -> String {
    [page::STYLE, include_str!("status/style.css")].concat()
}

fn empty(snapshot: &Snapshot, config: &Config) -> String {
    let port = match config.listen.port() {
        0 => "the tap's traffic port".into(),
        port => format!("the tap's port <code>{port}</code>"),
    };
    let responses = snapshot.upstreams.iter().flat_map(|it| it.totals.responses.values());
    let others = match responses.sum() {
        0 => String::new(),
        others => format!(
            "<p>Other requests so far: {}. Only a POST to an inference API, such as \
             <code>/v1/chat/completions</code>, is metered.</p>",
            count(others)
        ),
    };
    format!(
        "<div class=empty><h2>Waiting for the first request</h2>\
         <p>Point a client at {port} in place of the server, and this page fills by itself.</p>\
         {others}<p>To see it without a server, run <code>tokentap demo</code>.</p></div>"
    )
}

fn traffic(snapshot: &Snapshot, history: &History, config: &Config) -> String {
    let recent = history.recent(snapshot);
    let is_used = |class: &&Class| snapshot.groups.iter().any(|group| group.key.slo == class.name);
    let classes: Vec<_> = config.classes.iter().map(|class| &**class).filter(is_used).collect();
    let judged = tables::by_class(&recent, &classes);
    let is_missed = judged.iter().any(|(class, activity)| {
        activity.attainment().is_some_and(|attainment| attainment < class.target)
    });
    let standing = match recent.total().attainment() {
        None => "idle",
        Some(_) if is_missed => "below",
        Some(_) => "met",
    };
    let extent = match recent.length.as_secs() {
        60..=65 => "minute".into(),
        _ => whole_seconds(recent.length),
    };
    format!(
        "<h2>The last {extent}</h2>\n<div class=\"tiles {standing}\">{}</div>\n\
         <div class=\"plots narrow\">{}</div>\n<h3>Models</h3>\n{}\n{}",
        tiles(&Point::new(&recent, snapshot), &classes, is_missed),
        plots(history, &classes),
        tables::models(&recent, snapshot),
        tables::classes(&judged),
    )
}

fn tiles(now: &Point, classes: &[&Class], is_missed: bool) -> String {
    let target = match (now.attainment, shared(classes, |class| Some(class.target)), is_missed) {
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
    [
        page::tile("Attainment", &or_absent(now.attainment, percent), "", &target),
        page::tile("Goodput", &number(now.goodput), "requests/s", &throughput),
        ttft,
        tpot,
        page::tile("In flight now", &count(now.in_flight), "", &waiting),
    ]
    .concat()
}

fn plots(history: &History, classes: &[&Class]) -> String {
    let newest = history.points.back().map(|point| point.uptime).unwrap_or_default();
    let points = history.points.iter().map(|it| (-(newest - it.uptime).as_secs_f64(), it));
    let points: Vec<_> = points.collect();
    let frame = Frame {
        x: Axis::past(points.first().map_or(0.0, |&(at, _)| -at)),
        x_label: "",
        x_rule: None,
        points,
        marks: Marks::Line,
        size: (330.0, 170.0),
    };
    let objective = |bound: fn(&Class) -> Option<Duration>| {
        shared(classes, bound).map(|bound| Rule::objective(bound.as_secs_f64()))
    };
    let target = shared(classes, |class| Some(class.target)).map(Rule::target);
    let plots = [
        frame.plot("Requests/s", Unit::Plain, &RATES, None),
        frame.plot("Attainment", Unit::Share, &ATTAINMENT, target),
        frame.plot("Open requests", Unit::Plain, &OPEN, None),
        frame.plot("Time to first token", Unit::Seconds, &TTFT, objective(|it| it.objectives.ttft)),
        frame.plot(
            "Time per output token",
            Unit::Seconds,
            &TPOT,
            objective(|it| it.objectives.tpot),
        ),
        frame.plot("Output tokens/s", Unit::Plain, &TOKENS, None),
    ];
    plots.iter().flatten().map(|plot| format!("{plot}\n")).collect()
}

/// A value that all the classes have in common.
fn shared<T: PartialEq>(classes: &[&Class], value: impl Fn(&Class) -> Option<T>) -> Option<T> {
    let first = value(classes.first()?);
    classes.iter().all(|class| value(class) == first).then_some(first)?
}

fn whole_seconds(time: Duration) -> String {
    match time.as_secs() {
        seconds @ ..60 => format!("{seconds} s"),
        seconds => duration(seconds as f64),
    }
}

const RATES: [Line<Point>; 3] = [
    ("Offered", "offered", |point| Some(point.offered)),
    ("Throughput", "main", |point| Some(point.throughput)),
    ("Goodput", "good", |point| Some(point.goodput)),
];
const ATTAINMENT: [Line<Point>; 1] = [("Attainment", "good", |point| point.attainment)];
const OPEN: [Line<Point>; 2] = [
    ("In flight", "main", |point| Some(point.in_flight as f64)),
    ("Waiting", "missed", |point| Some(point.waiting as f64)),
];
const TTFT: [Line<Point>; 2] =
    [("p50", "faint", |point| point.ttft.p50), ("p99", "main", |point| point.ttft.p99)];
const TPOT: [Line<Point>; 2] =
    [("p50", "faint", |point| point.tpot.p50), ("p99", "main", |point| point.tpot.p99)];
const TOKENS: [Line<Point>; 1] = [("Output", "main", |point| Some(point.output_tokens))];

pub const SCRIPT: &str = include_str!("status/refresh.js");
/// Nothing inline runs or styles, and nothing comes from elsewhere.
pub const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
                          connect-src 'self'; img-src data:; base-uri 'none'; \
                          form-action 'none'; frame-ancestors 'none'";
/// Relative, so that the page also works under another proxy's prefix.
const LINKS: &str = r#"<title>tokentap status</title>
<link rel="stylesheet" href="status.css">
<script src="status.js" defer></script>
<noscript><meta http-equiv="refresh" content="5"></noscript>
"#;
const RELOAD_FAILED: &str = "<p class=warnings>The last reload failed, so the earlier \
                             configuration still holds. The tap's log says why.</p>";

//! The tables of recent misses and of open requests.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use maud::{Markup, html};

use super::tenants::Tenants;
use super::{Sources, whole_seconds};
use crate::base::text::{self, ABSENT, ShortNames, count, number, or_absent};
use crate::meter::record::{Record, Seconds, Verdict};
use crate::meter::slo::{Facts, Objectives, Overrun};
use crate::proxy::observe::OpenRequest;
use crate::view::page::Printable;

pub fn misses(sources: &Sources<'_>, tenants: &Tenants<'_>) -> Markup {
    let lines = sources.misses.iter().take(MAX_ROWS).map(|it| Line::ended(it, sources.now));
    html! {
        h3 { "Recent misses" }
        @if sources.misses.is_empty() {
            p.note { "No request that has ended was a miss." }
        } @else {
            (table(["Status", "Queue", "Prefill", "Ended"], lines.collect(), sources, tenants))
            p.note {
                "The newest is first, and " a href="api/misses" { "/api/misses" } " has more. "
                "Queue and prefill are the server's own times, where it tells them. "
                "A request without an id goes by its " code { "time" } " in the log."
            }
        }
    }
}

pub fn open(sources: &Sources<'_>, tenants: &Tenants<'_>) -> Markup {
    let open = sources.open;
    let lines = open.requests.iter().take(MAX_ROWS).map(|it| Line::open(it, sources.now));
    html! {
        h3 { "Open requests" }
        @if open.total == 0 {
            @let is_sure = open.unresponsive_threads == 0;
            p.note { @if is_sure { "None is open." } @else { "None could be listed." } }
        } @else {
            (table(["Age", "Phase", "Silence", "Output"], lines.collect(), sources, tenants))
            p.note {
                "The oldest of " (count(open.total as u64)) " is first, and "
                a href="api/requests" { "/api/requests" } " has more."
            }
        }
    }
}

/// What a narrow screen must show is on the left.
fn table(
    columns: [&str; 4],
    lines: Vec<Line<'_>>,
    sources: &Sources<'_>,
    tenants: &Tenants<'_>,
) -> Markup {
    let labels = tenants.label_names();
    let values = lines.iter().flat_map(|line| line.labels).flat_map(|it| it.values().flatten());
    let models = lines.iter().map(|line| line.model);
    let names = ShortNames::new(values.map(String::as_str).chain(models), MAX_NAME);
    let has_upstreams = sources.config.upstreams.len() > 1;
    html! {
        div.table.requests tabindex="0" {
            table {
                tr {
                    @for label in &labels { th.text { (label) } }
                    th.text { "Missed" }
                    th { "Limit" }
                    @for column in columns { th { (column) } }
                    th { "Prompt" }
                    th title="The upstream's open requests when this one arrived" { "Ahead of it" }
                    th { "Model" }
                    @if has_upstreams { th { "Upstream" } }
                    th { "Request" }
                }
                @for line in &lines {
                    tr {
                        @for &label in &labels {
                            @let value = line.labels.and_then(|it| it.get(label)?.as_deref());
                            td.text { (tenants.name(label, value, names.of(value.unwrap_or(ABSENT)))) }
                        }
                        @match line.miss() {
                            Some(miss) => td.text.missed title=[line.verdict.map(<&str>::from)] { (miss) },
                            None => td.text { (ABSENT) },
                        }
                        td { (or_absent(line.overrun, |overrun| time(overrun.limit))) }
                        @for cell in &line.cells { td { (cell) } }
                        td { (line.prompt) }
                        td { (count(line.ahead)) small { " (" (count(line.waiting)) " waiting)" } }
                        td { (Printable(names.of(line.model))) }
                        @if has_upstreams { td { (Printable(line.upstream)) } }
                        td.id { (Printable(&line.id)) }
                    }
                }
            }
        }
    }
}

/// What explains a request: who sent it, what it missed, and what it met at the server.
struct Line<'a> {
    id: String,
    upstream: &'a str,
    model: &'a str,
    labels: Option<&'a BTreeMap<Arc<str>, Option<String>>>,
    verdict: Option<Verdict>,
    overrun: Option<Overrun>,
    /// The outcome of a request that has ended, with its error.
    ending: Option<String>,
    /// The prompt's length in tokens, or else the size of the request's body.
    prompt: String,
    ahead: u64,
    waiting: u64,
    /// The columns that only one of the two tables has.
    cells: [String; 4],
}

impl<'a> Line<'a> {
    fn ended(record: &'a Record, now: Timestamp) -> Self {
        let objectives = Objectives::from(record.objectives_seconds.unwrap_or_default());
        let outcome = <&str>::from(record.outcome);
        let ids = [&record.request_id, &record.upstream_request_id, &record.trace_id];
        let age = Duration::try_from(now.duration_since(record.time)).unwrap_or_default();
        let seconds = |seconds: Option<Seconds>| or_absent(seconds, |seconds| time(seconds.0));
        Self {
            id: ids
                .into_iter()
                .find_map(Clone::clone)
                .unwrap_or_else(|| format!("{:.6}", record.time)),
            upstream: &record.upstream,
            model: record.model.as_deref().unwrap_or(ABSENT),
            labels: record.labels.as_ref(),
            verdict: Some(record.verdict),
            overrun: objectives.overrun(record.verdict, &Facts::from(record)),
            ending: Some(match &record.error {
                Some(error) => format!("{outcome} ({error})"),
                None => outcome.into(),
            }),
            prompt: match record.input_tokens {
                Some(tokens) => format!("{} tokens", count(tokens)),
                None => or_absent(record.request_bytes, size),
            },
            ahead: record.in_flight_at_start.unwrap_or_default(),
            waiting: record.waiting_at_start.unwrap_or_default(),
            cells: [
                or_absent(record.status, |status| status.to_string()),
                seconds(record.queue_seconds),
                seconds(record.prefill_seconds),
                format!("{} ago", whole_seconds(age.saturating_sub(record.elapsed_seconds.0))),
            ],
        }
    }

    fn open(request: &'a OpenRequest, now: Timestamp) -> Self {
        let times = request.measured_seconds.zip(request.limit_seconds);
        let ids = [&request.request_id, &request.upstream_request_id, &request.trace_id];
        let arrival = now.saturating_sub(request.age_seconds.0).unwrap_or(now);
        Self {
            id: (ids.into_iter().flatten().next())
                .map_or_else(|| arrival.strftime("%FT%T").to_string(), |id| id.to_string()),
            upstream: &request.upstream,
            model: &request.model,
            labels: Some(&request.labels),
            verdict: request.verdict,
            overrun: times.map(|(Seconds(measured), Seconds(limit))| Overrun { measured, limit }),
            ending: None,
            prompt: size(request.request_bytes),
            ahead: request.in_flight_at_start,
            waiting: request.waiting_at_start,
            cells: [
                time(request.age_seconds.0),
                <&str>::from(request.phase).into(),
                time(request.silence_seconds.0),
                count(request.output_tokens),
            ],
        }
    }

    /// The name of the measure that missed, and its value. For a failure, it is the ending.
    fn miss(&self) -> Option<String> {
        let verdict = self.verdict.filter(|verdict| verdict.is_miss())?;
        let Some(Overrun { measured, .. }) = self.overrun else {
            return self.ending.clone().or(Some(<&str>::from(verdict).into()));
        };
        let measure = match verdict {
            Verdict::SlowStart => "TTFT",
            Verdict::Stalled => "gap",
            Verdict::SlowTokens => "TPOT",
            _ => "duration",
        };
        Some(format!("{measure} {}", time(measured)))
    }
}

fn time(time: Duration) -> String {
    text::duration(time.as_secs_f64())
}

fn size(bytes: u64) -> String {
    match bytes {
        ..1024 => format!("{} bytes", count(bytes)),
        _ => format!("{} KiB", number(bytes as f64 / 1024.0)),
    }
}

pub const MAX_ROWS: usize = 10;
const MAX_NAME: usize = 40;

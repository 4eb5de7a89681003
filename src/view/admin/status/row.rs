//! A request as the status page shows it, whether it is open or has ended.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::base::text::{self, ABSENT, count, number};
use crate::meter::record::{Record, Seconds, Verdict};
use crate::meter::slo::{Facts, Objectives, Overrun};
use crate::proxy::observe::OpenRequest;

/// What explains a request: who sent it, what it missed, and what it met at the server.
pub struct Row<'a> {
    pub id: Option<&'a str>,
    pub model: &'a str,
    pub labels: Option<&'a BTreeMap<Arc<str>, Option<String>>>,
    pub verdict: Option<Verdict>,
    pub overrun: Option<Overrun>,
    /// The outcome of a request that has ended, with its error.
    pub ending: Option<String>,
    /// The prompt's length in tokens, or else the size of the request's body.
    pub prompt: String,
    pub in_flight_at_start: u64,
    pub waiting_at_start: u64,
    pub queue: Option<Duration>,
    pub prefill: Option<Duration>,
}

impl<'a> From<&'a Record> for Row<'a> {
    fn from(record: &'a Record) -> Self {
        let objectives = Objectives::from(record.objectives_seconds.unwrap_or_default());
        let outcome = <&str>::from(record.outcome);
        Self {
            id: record.request_id.as_deref().or(record.upstream_request_id.as_deref()),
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
                None => text::or_absent(record.request_bytes, size),
            },
            in_flight_at_start: record.in_flight_at_start.unwrap_or_default(),
            waiting_at_start: record.waiting_at_start.unwrap_or_default(),
            queue: record.queue_seconds.map(|Seconds(time)| time),
            prefill: record.prefill_seconds.map(|Seconds(time)| time),
        }
    }
}

impl<'a> From<&'a OpenRequest> for Row<'a> {
    fn from(request: &'a OpenRequest) -> Self {
        let times = request.measured_seconds.zip(request.limit_seconds);
        Self {
            id: request.request_id.as_deref().or(request.upstream_request_id.as_deref()),
            model: &request.model,
            labels: Some(&request.labels),
            verdict: request.verdict,
            overrun: times.map(|(Seconds(measured), Seconds(limit))| Overrun { measured, limit }),
            ending: None,
            prompt: size(request.request_bytes),
            in_flight_at_start: request.in_flight_at_start,
            waiting_at_start: request.waiting_at_start,
            queue: None,
            prefill: None,
        }
    }
}

impl Row<'_> {
    /// The name of the measure that missed, and its value. For a failure, it is the ending.
    pub fn miss(&self) -> Option<String> {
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

    pub fn limit(&self) -> Option<String> {
        self.overrun.map(|overrun| time(overrun.limit))
    }
}

pub fn time(time: Duration) -> String {
    text::duration(time.as_secs_f64())
}

pub fn whole_seconds(time: Duration) -> String {
    match time.as_secs() {
        seconds @ ..60 => format!("{seconds} s"),
        seconds => text::duration(seconds as f64),
    }
}

fn size(bytes: u64) -> String {
    match bytes {
        ..1024 => format!("{} bytes", count(bytes)),
        _ => format!("{} KiB", number(bytes as f64 / 1024.0)),
    }
}

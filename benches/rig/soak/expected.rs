//! What the tap should report after the soak, and the comparison with what it does report.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::ops::Range;
use std::time::Duration;

use tokio::time::Instant;

use super::timing::{Limits, Pauses};
use crate::Result;
use crate::client::{Call, CallEnd};
use crate::control::RESEND_LIMIT;
use crate::exchange::Reply;
use crate::tap_output::{Metrics, Record};
use crate::transport::Protocol;

/// What a client of the soak knows of one of its requests.
pub struct Observed {
    pub call: Call,
    pub reply: Reply,
    pub client: Protocol,
    pub upstream: Protocol,
    pub prompt_bytes: usize,
    /// The longest that the tap can have waited for the upstream, its own pauses aside.
    pub longest_wait: Duration,
}

impl fmt::Display for Observed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { call, reply, client, upstream, prompt_bytes, longest_wait } = self;
        write!(
            f,
            "{} to {}: request {} ({prompt_bytes} bytes, {reply:?}), which took {:?} and, pauses \
             aside, waited for at most {longest_wait:?},",
            client.name(),
            upstream.name(),
            call.id,
            call.ended - call.sent,
        )
    }
}

/// A history holds what was done to the tap and the upstream, and so what each request may come to.
pub struct History<'a> {
    pub limits: Limits,
    pub pauses: &'a Pauses,
    pub outages: &'a [Range<Instant>],
    pub goaways: &'a [Instant],
}

impl History<'_> {
    /// Checks every line of the log, and adds the lines up. The `ordinary` calls all completed.
    pub fn check_log(
        &self,
        ordinary: &[Call],
        observed: &[Observed],
        records: &HashMap<u64, Record>,
    ) -> Result<Totals> {
        let mut totals = Totals::default();
        let find = |id| records.get(&id).ok_or_else(|| format!("request {id} is not in the log"));
        for call in ordinary {
            let record = find(call.id)?;
            check_record(record, "completed", call)
                .map_err(|error| format!("request {} {error}", call.id))?;
            totals.add(record);
        }
        for request in observed {
            let record = find(request.call.id)?;
            self.check(request, record).map_err(|error| format!("{request} {error}"))?;
            totals.add(record);
            totals.paused += u64::from(self.met_pause(&request.call));
            totals.overdue += u64::from(self.limits.may_time_out(request.longest_wait));
        }
        if records.len() as u64 != totals.requests {
            let lines = records.len();
            return Err(
                format!("the log has {lines} lines for {} requests", totals.requests).into()
            );
        }
        Ok(totals)
    }

    fn check(&self, request: &Observed, record: &Record) -> Result<()> {
        let is_overdue = self.limits.may_time_out(request.longest_wait);
        // A machine that is busy enough makes the upstream late indeed. The timeout is then true,
        // and only the tap knows how much it had read.
        if !(is_overdue && record.outcome == "timeout" && request.call.end != CallEnd::Whole) {
            check_record(record, self.outcome(request)?, &request.call)?;
        }
        let is_true = match (record.verdict.as_str(), record.outcome.as_str()) {
            ("slow_start" | "stalled" | "slow_total", _) => is_overdue,
            ("slow_tokens", _) => self.limits.may_miss_tpot(request.longest_wait),
            // This is for a miss that only the tap or the client has caused.
            ("excluded", "completed") => {
                self.met_pause(&request.call) || self.limits.may_miss_tpot(request.longest_wait)
            }
            ("good", "completed")
            | ("excluded", "abandoned" | "cancelled" | "unreadable")
            | ("failed", "rejected" | "truncated" | "unreachable" | "timeout") => true,
            _ => false,
        };
        if !is_true {
            return Err(format!("is {} and judged {}", record.outcome, record.verdict).into());
        }
        Ok(())
    }

    fn outcome(&self, request: &Observed) -> Result<&'static str> {
        Ok(match (request.call.end, request.reply) {
            (CallEnd::Whole, Reply::Overloaded) => "rejected",
            (CallEnd::Whole, Reply::Garbage) => "unreadable",
            (CallEnd::Whole, _) => "completed",
            (CallEnd::Broken, _) => "truncated",
            (CallEnd::Cut, _) => "timeout",
            (CallEnd::Left, _) if request.call.output_tokens == 0 => "abandoned",
            (CallEnd::Left, _) => "cancelled",
            (CallEnd::BadGateway, Reply::NotHttp) => "unreachable",
            (CallEnd::BadGateway, _) if self.was_upstream_away(request) => "unreachable",
            (CallEnd::BadGateway, _) => return Err("got a 502 while the upstream was well".into()),
        })
    }

    /// Whether the request met an outage, or a GOAWAY while it was too large to be sent again.
    fn was_upstream_away(&self, request: &Observed) -> bool {
        let Observed { call, upstream, prompt_bytes, .. } = request;
        let met = |start, end| {
            call.ended >= start && self.pauses.running_time(end..call.sent) <= STALE_POOL
        };
        self.outages.iter().any(|outage| met(outage.start, outage.end))
            || upstream.http2
                && *prompt_bytes > RESEND_LIMIT
                && self.goaways.iter().any(|&goaway| met(goaway, goaway))
    }

    fn met_pause(&self, call: &Call) -> bool {
        !self.pauses.within(&(call.sent..call.ended)).is_zero()
    }
}

fn check_record(record: &Record, outcome: &str, call: &Call) -> Result<()> {
    let logged = (record.outcome.as_str(), record.output_tokens.unwrap_or(0));
    let expected = (outcome, call.output_tokens);
    if logged != expected {
        return Err(format!("is logged as {logged:?}, not {expected:?}").into());
    }
    Ok(())
}

/// The sums over a log whose every line has been checked.
#[derive(Default)]
pub struct Totals {
    requests: u64,
    output_tokens: u64,
    outcomes: BTreeMap<String, u64>,
    verdicts: BTreeMap<String, u64>,
    /// The requests that were open during a pause.
    paused: u64,
    /// The requests that waited for so long, pauses aside, that any miss may be true.
    overdue: u64,
}

impl Totals {
    /// Compares the totals with the sum of the last scrapes of all instances.
    pub fn check_metrics(&self, metrics: &Metrics) -> Result<()> {
        for name in [
            "requests_started_total",
            "requests_total",
            "slo_verdicts_total",
            "slo_class_verdicts_total",
        ] {
            metrics.expect(name, &[], self.requests)?;
        }
        for (outcome, &count) in &self.outcomes {
            metrics.expect("requests_total", &[("outcome", outcome)], count)?;
        }
        for (verdict, &count) in &self.verdicts {
            metrics.expect("slo_verdicts_total", &[("verdict", verdict)], count)?;
        }
        metrics.expect("output_tokens_total", &[], self.output_tokens)?;
        metrics.expect("requests_in_flight", &[], 0)
    }

    fn add(&mut self, record: &Record) {
        self.requests += 1;
        self.output_tokens += record.output_tokens.unwrap_or(0);
        *self.outcomes.entry(record.outcome.clone()).or_default() += 1;
        *self.verdicts.entry(record.verdict.clone()).or_default() += 1;
    }
}

impl fmt::Display for Totals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} output tokens, {} requests", self.output_tokens, self.requests)?;
        for (name, count) in self.outcomes.iter().chain(&self.verdicts) {
            write!(f, ", {count} {name}")?;
        }
        write!(
            f,
            ". {} met a pause, and {} waited for so long, pauses aside, that a miss may be true",
            self.paused, self.overdue
        )
    }
}

/// How long after a connection has ended a busy tap may still pick it from its pool.
const STALE_POOL: Duration = Duration::from_millis(500);

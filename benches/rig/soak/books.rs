//! The generator's own account of the soak, and its comparison with the tap's.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::ops::Range;
use std::time::Duration;

use tokio::time::Instant;

use crate::Result;
use crate::client::{Call, End};
use crate::exchange::Reply;
use crate::readout::{Metrics, Record};

#[derive(Default)]
pub struct Books {
    entries: Vec<Entry>,
    outages: Vec<Range<Instant>>,
}

impl Books {
    pub fn note_outage(&mut self, outage: Range<Instant>) {
        self.outages.push(outage);
    }

    /// Enters the outcome that the tap owes for `call`. Without a `reply`, it was a plain answer.
    pub fn enter(&mut self, call: &Call, reply: Option<Reply>) -> Result<()> {
        let outcome = match (call.end, reply) {
            (End::Whole, Some(Reply::Overloaded)) => "rejected",
            (End::Whole, Some(Reply::Noise)) => "unreadable",
            (End::Whole, _) => "completed",
            (End::Broken, _) => "truncated",
            (End::Left, _) if call.output_tokens == 0 => "abandoned",
            (End::Left, _) => "cancelled",
            (End::BadGateway, Some(Reply::Babble)) => "unreachable",
            (End::BadGateway, _) if self.met_outage(call) => "unreachable",
            (End::BadGateway, _) => {
                return Err(
                    format!("request {} got a 502 while the upstream was well", call.id).into()
                );
            }
        };
        self.entries.push(Entry { id: call.id, outcome, output_tokens: call.output_tokens });
        Ok(())
    }

    pub fn requests(&self) -> usize {
        self.entries.len()
    }

    pub fn check_log(&self, records: &HashMap<u64, Record>) -> Result<()> {
        for Entry { id, outcome, output_tokens } in &self.entries {
            let record =
                records.get(id).ok_or_else(|| format!("request {id} is not in the log"))?;
            let logged = (record.outcome.as_str(), record.output_tokens.unwrap_or(0));
            let owed = (*outcome, *output_tokens);
            if logged != owed {
                return Err(format!("request {id} is logged as {logged:?}, not {owed:?}").into());
            }
        }
        Ok(())
    }

    pub fn check_metrics(&self, metrics: &Metrics) -> Result<()> {
        for name in [
            "requests_started_total",
            "requests_total",
            "slo_verdicts_total",
            "slo_class_verdicts_total",
        ] {
            metrics.expect(name, &[], self.requests() as u64)?;
        }
        for (outcome, count) in self.outcomes() {
            metrics.expect("requests_total", &[("outcome", outcome)], count)?;
        }
        metrics.expect("output_tokens_total", &[], self.output_tokens())?;
        metrics.expect("requests_in_flight", &[], 0)
    }

    fn met_outage(&self, call: &Call) -> bool {
        let overlaps = |outage: &Range<Instant>| {
            call.ended >= outage.start && call.sent <= outage.end + STALE_POOL
        };
        self.outages.iter().any(overlaps)
    }

    fn outcomes(&self) -> BTreeMap<&'static str, u64> {
        let mut counts = BTreeMap::new();
        for entry in &self.entries {
            *counts.entry(entry.outcome).or_default() += 1;
        }
        counts
    }

    fn output_tokens(&self) -> u64 {
        self.entries.iter().map(|entry| entry.output_tokens).sum()
    }
}

impl fmt::Display for Books {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} output tokens, {} requests", self.output_tokens(), self.requests())?;
        for (outcome, count) in self.outcomes() {
            write!(f, ", {count} {outcome}")?;
        }
        Ok(())
    }
}

struct Entry {
    id: u64,
    outcome: &'static str,
    output_tokens: u64,
}

/// How long after an outage a busy tap may still pick a pooled connection that has been closed.
const STALE_POOL: Duration = Duration::from_millis(500);

//! The measured capacity: the highest arrival rate at which one replica met its target without a
//! growing queue.

use jiff::Timestamp;
use serde::Serialize;

use super::outdated;
use super::row::Row;
use super::stretch::{Finding, Replica, StretchLength, StretchSet};
use crate::analysis::statistics::{Quantity, Rates, Summary, WorkTotals};

/// A capacity is the highest load that one replica was seen to sustain, with the evidence for it.
#[derive(Debug, Serialize)]
pub struct Capacity {
    #[serde(flatten)]
    pub rates: Rates,
    pub bound: CapacityBound,
    /// How many requests the figure is based on.
    pub requests: u64,
    /// How many stretches the figure is based on.
    pub stretches: u64,
    pub mean_input_tokens: Option<f32>,
    pub mean_output_tokens: Option<f32>,
    /// The lowest rate above the capacity at which a stretch failed.
    pub failed_at_requests_per_second: Option<f64>,
    /// Whether the log ends in a lasting run of failures at no more than this load.
    pub outdated: bool,
    /// A time by which that run had begun.
    pub outdated_since: Option<Timestamp>,
}

/// This says whether a capacity is the replica's limit or only a lower bound.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum CapacityBound {
    /// A clearly higher load was seen to fail.
    Measured,
    /// No clearly higher load failed, so the limit may be higher.
    AtLeast,
}

impl Capacity {
    /// Finds the capacity of replicas whose stretches have the `needed` length.
    pub fn find(replicas: &[Replica<'_>], needed: StretchLength) -> Result<Self, NoCapacity> {
        let rates = |includes: fn(Finding) -> bool| {
            (replicas.iter().flat_map(|replica| &replica.stretches))
                .filter(move |stretch| includes(stretch.finding))
                .map(|stretch| stretch.rate)
        };
        let busiest = rates(|finding| finding == Finding::Held).reduce(f64::max);
        let busiest = busiest.ok_or_else(|| NoCapacity::new(replicas, needed))?;

        // Average over the stretches near the busiest. The busiest alone is the luckiest of many
        // tries, and would overstate the capacity.
        let held = StretchSet::new(replicas, |stretch| {
            stretch.finding == Finding::Held && stretch.rate >= busiest * (1.0 - SAME_LOAD)
        });
        let stretches = held.stretches.len();
        let rate =
            held.stretches.iter().map(|stretch| stretch.rate).sum::<f64>() / stretches as f64;
        let requests = held.rows().count() as f64;
        let tokens = held.rows().collect::<WorkTotals>().all.per(requests / rate);

        let failed = || rates(Finding::has_failed);
        let is_measured = failed().any(|failed| failed > busiest * (1.0 + SAME_LOAD));
        let outdated_since = outdated::since(replicas, rate);
        Ok(Self {
            rates: Rates { requests_per_second: rate, ..tokens },
            bound: if is_measured { CapacityBound::Measured } else { CapacityBound::AtLeast },
            requests: requests as u64,
            stretches: stretches as u64,
            mean_input_tokens: Summary::new(held.rows(), Quantity::InputTokens).mean,
            mean_output_tokens: Summary::new(held.rows(), Quantity::OutputTokens).mean,
            failed_at_requests_per_second: failed()
                .filter(|&failed| failed > rate)
                .reduce(f64::min),
            outdated: outdated_since.is_some(),
            outdated_since,
        })
    }
}

/// This is the reason why the requests show no capacity.
#[derive(Debug, Serialize)]
#[serde(tag = "reason", rename_all = "snake_case")]
pub enum NoCapacity {
    /// No instance has enough traffic for one stretch. `seen` is what the busiest instance has.
    TooLittleTraffic { needed: StretchLength, seen: StretchLength },
    /// No stretch held. The counts say how many stretches had each other finding.
    NoneHeld { missed: u64, fell_behind: u64, unsure: u64, lowest_requests_per_second: f64 },
}

impl NoCapacity {
    fn new(replicas: &[Replica<'_>], needed: StretchLength) -> Self {
        let all = StretchSet::new(replicas, |_| true);
        match all.stretches.iter().map(|stretch| stretch.rate).reduce(f64::min) {
            Some(lowest_requests_per_second) => Self::NoneHeld {
                missed: all.count(|finding| finding == Finding::Missed),
                fell_behind: all.count(|finding| finding == Finding::FellBehind),
                unsure: all.count(|finding| finding == Finding::Unsure),
                lowest_requests_per_second,
            },
            None => {
                let rows = replicas.iter().map(|replica| replica.rows);
                let busiest: &[Row] = rows.max_by_key(|rows| rows.len()).unwrap_or_default();
                let seen = StretchLength { requests: busiest.len(), ..StretchLength::of(busiest) };
                Self::TooLittleTraffic { needed, seen }
            }
        }
    }
}

/// Rates that differ by less than this share are taken for the same load: the rate of 1,000 random
/// arrivals varies by 3%.
pub const SAME_LOAD: f64 = 0.1;

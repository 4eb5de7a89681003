//! The measured capacity: the highest arrival rate at which one replica met its target without a
//! growing queue. The field names are those of the report's JSON.

mod curve;
mod stretch;
#[cfg(test)]
pub mod tests;

use std::borrow::Cow;

use jiff::Timestamp;
use serde::Serialize;

pub use curve::{LoadCurve, LoadLevel, Period, Point};
pub use stretch::StretchLength;

use super::forecast::is_probe;
use super::row::{ClassCriteria, Row};
use super::statistics::{Quantity, Rates, Summary, WorkTotals};
use crate::meter::slo::Class;
use stretch::{Judgement, Replica, SAME_LOAD, StretchSet, mean_lengths};

/// The requests that count as load, for each replica.
pub struct Load<'a> {
    replicas: Vec<Cow<'a, [Row]>>,
    /// The judged requests that do not count.
    pub left_out: u64,
}

impl<'a> Load<'a> {
    /// Each instance must have its judged rows first, in order of arrival.
    ///
    /// Probes and embeddings cost almost nothing beside chats, so they count only on a server that
    /// has too few chats for a capacity.
    pub fn new(instances: &[&'a [Row]]) -> Self {
        let judged = instances.iter().map(|rows| &rows[..rows.partition_point(Row::is_judged)]);
        let generates = |row: &Row| row.is_text() && !is_probe(row);
        let all: usize = judged.clone().map(<[Row]>::len).sum();
        let generating = judged.clone().flatten().filter(|row| generates(row)).count();
        if generating == all || generating < StretchLength::MIN_REQUESTS {
            return Self { replicas: judged.map(Cow::from).collect(), left_out: 0 };
        }
        let replicas = judged.map(|rows| rows.iter().copied().filter(generates).collect());
        Self { replicas: replicas.collect(), left_out: (all - generating) as u64 }
    }

    pub fn rows(&self) -> impl Iterator<Item = &Row> + Clone {
        self.replicas.iter().flat_map(|rows| rows.iter())
    }

    /// If the log is too short for full stretches, the curve is a rough one from shorter ones.
    pub fn measure(
        &self,
        target: Option<f64>,
        classes: &[ClassCriteria],
    ) -> (Result<Capacity, NoCapacity>, LoadCurve) {
        let cut = |length| -> Vec<_> {
            self.replicas.iter().map(|rows| Replica::new(rows, length, classes)).collect()
        };
        let needed = StretchLength::for_target(target.unwrap_or(Class::DEFAULT_TARGET));
        let replicas = cut(needed);
        if replicas.iter().any(|replica| !replica.stretches.is_empty()) {
            return (Capacity::find(&replicas, classes), LoadCurve::new(&replicas, needed, false));
        }
        let busiest = self.replicas.iter().max_by_key(|rows| rows.len());
        let seen = StretchLength::of(busiest.map_or(&[], |rows| rows));
        let rough = needed.rough(seen);
        (
            Err(NoCapacity::TooLittleTraffic { needed, seen }),
            LoadCurve::new(&cut(rough), rough, true),
        )
    }
}

/// The highest load that one replica was seen to sustain, with the evidence for it.
#[derive(Debug, Serialize)]
pub struct Capacity {
    #[serde(flatten)]
    pub rates: Rates,
    pub bound: CapacityBound,
    pub requests: u64,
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

impl Capacity {
    fn find(replicas: &[Replica<'_>], classes: &[ClassCriteria]) -> Result<Self, NoCapacity> {
        let stretches = || replicas.iter().flat_map(|replica| &replica.stretches);
        let mut ceiling = f64::INFINITY;
        let busiest = loop {
            let held = stretches().filter(|it| it.finding == Judgement::Held && it.rate < ceiling);
            let busiest = held.map(|stretch| stretch.rate).reduce(f64::max);
            let busiest = busiest.ok_or_else(|| NoCapacity::none_held(replicas))?;
            let evidence = StretchSet::telling_of(replicas, busiest);
            if !evidence.has_missed(classes) {
                break busiest;
            }
            // What held was lucky. So is any stretch that differs from this load only by chance.
            ceiling = evidence.mean_rate() * (1.0 - SAME_LOAD);
        };

        // The busiest alone is the luckiest of many tries, and would overstate the capacity.
        let held =
            StretchSet::new(replicas, |it| it.finding == Judgement::Held && it.is_near(busiest));
        let rate = held.mean_rate();
        let requests = held.rows().count() as f64;
        let tokens = held.rows().collect::<WorkTotals>().all.per(requests / rate);

        let lengths = mean_lengths(held.rows());
        let failed = replicas.iter().flat_map(|replica| replica.failed_rates(lengths));
        let is_measured = failed.clone().any(|failed| failed > busiest * (1.0 + SAME_LOAD));
        let outdated_since = outdated_since(replicas, rate);
        Ok(Self {
            rates: Rates { requests_per_second: rate, ..tokens },
            bound: if is_measured { CapacityBound::Measured } else { CapacityBound::AtLeast },
            requests: requests as u64,
            stretches: held.count(|_| true),
            mean_input_tokens: Summary::new(held.rows(), Quantity::InputTokens).mean,
            mean_output_tokens: Summary::new(held.rows(), Quantity::OutputTokens).mean,
            failed_at_requests_per_second: failed.filter(|&failed| failed > rate).reduce(f64::min),
            outdated: outdated_since.is_some(),
            outdated_since,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum CapacityBound {
    /// A clearly higher load was seen to fail.
    Measured,
    /// No clearly higher load failed, so the limit may be higher.
    AtLeast,
}

#[derive(Debug, Serialize)]
#[serde(tag = "reason", rename_all = "snake_case")]
pub enum NoCapacity {
    /// No instance has enough traffic for one stretch. `seen` is what the busiest has.
    TooLittleTraffic { needed: StretchLength, seen: StretchLength },
    /// Counts stretches. The `lucky` ones held, at a load that missed its target on the whole.
    NoneHeld {
        missed: u64,
        fell_behind: u64,
        unsure: u64,
        lucky: u64,
        /// Those of the others that met an outage or a hang.
        interrupted: u64,
        lowest_requests_per_second: f64,
    },
    /// Other requests ran on the same replicas.
    PartOfTraffic,
    /// Names the commonest model of each kind of replica.
    ModelsDiffer { models: Vec<String> },
}

impl NoCapacity {
    fn none_held(replicas: &[Replica<'_>]) -> Self {
        let all = StretchSet::new(replicas, |_| true);
        let stretches = replicas.iter().flat_map(|replica| &replica.stretches);
        Self::NoneHeld {
            missed: all.count(|finding| finding == Judgement::Missed),
            fell_behind: all.count(|finding| finding == Judgement::FellBehind),
            unsure: all.count(|finding| finding == Judgement::Unsure),
            lucky: all.count(|finding| finding == Judgement::Held),
            interrupted: stretches.clone().filter(|it| it.is_interrupted).count() as u64,
            lowest_requests_per_second: stretches.map(|it| it.rate).fold(f64::INFINITY, f64::min),
        }
    }
}

/// The time since which `rate` has not held, if over half of the replicas that still run fail.
fn outdated_since(replicas: &[Replica<'_>], rate: f64) -> Option<Timestamp> {
    let end = replicas.iter().filter_map(Replica::last_arrival).max()?;
    let running: Vec<_> = replicas.iter().filter(|replica| replica.runs_at(end)).collect();
    let failing: Vec<_> = running.iter().filter_map(|it| it.failing_since(rate)).collect();
    if 2 * failing.len() <= running.len() {
        return None;
    }
    // A whole second is easier to type after `--since`.
    let latest = failing.into_iter().max()?;
    Timestamp::from_second(latest.plus(0.999_999).timestamp().as_second()).ok()
}

//! A copy of the store at one moment, which can be read without holding the lock.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use enum_map::EnumMap;

use super::layout::{Layout, Measure};
use super::series::{Cap, Counters, GroupKey, GroupTotals, WindowCounter};
use super::threads::OpenCounts;
use super::upstream::{Findings, UpstreamTotals};
use crate::analysis::statistics::ratio;
use crate::meter::record::{Fault, Phase};

pub struct Snapshot {
    pub layout: Arc<Layout>,
    pub uptime: Duration,
    pub upstreams: Vec<UpstreamSnapshot>,
    pub groups: Vec<GroupSnapshot>,
    pub label_sets: Vec<LabelSetSnapshot>,
    /// The worst recent lateness of any traffic thread.
    pub lag: Duration,
    /// The time for which the tap itself has not run.
    pub paused: Duration,
    pub faults: EnumMap<Fault, u64>,
    /// How many requests each cap has turned into `other`.
    pub overflows: EnumMap<Cap, u64>,
    pub reloads: Reloads,
}

impl Snapshot {
    /// How many metered requests have arrived, for all upstreams together.
    pub fn started(&self) -> u64 {
        self.upstreams.iter().map(|upstream| upstream.totals.started).sum()
    }

    /// How many requests are in this phase, for all upstreams together.
    pub fn in_flight(&self, phase: Phase) -> u64 {
        self.upstreams.iter().map(|upstream| upstream.totals.in_flight[phase]).sum()
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Reloads {
    pub succeeded: u64,
    pub failed: u64,
    pub has_last_failed: bool,
}

pub struct UpstreamSnapshot {
    pub totals: UpstreamTotals,
    /// Requests a second, for each window.
    pub arrivals: Vec<f64>,
    /// The requests that were open at the last tick, by their model's label.
    pub open: BTreeMap<Arc<str>, OpenCounts>,
    pub findings: Findings,
}

pub struct GroupSnapshot {
    pub key: Arc<GroupKey>,
    pub totals: GroupTotals,
    /// Whether each histogram is exposed.
    pub has_series: EnumMap<Measure, bool>,
    /// The rates in each window.
    pub rates: Vec<Rates>,
}

pub struct LabelSetSnapshot {
    pub key: Arc<GroupKey>,
    /// The values of the custom labels.
    pub values: Arc<[String]>,
    pub counters: Counters,
}

/// A group's requests or tokens a second, over one window.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Rates {
    pub completed: f64,
    pub input_tokens: f64,
    pub output_tokens: f64,
    pub good: f64,
    pub good_tokens: f64,
    pub missed: f64,
}

impl Rates {
    /// The share of judged requests that were good, or `None` if none was judged.
    pub fn attainment(&self) -> Option<f64> {
        ratio(self.good, self.good + self.missed)
    }
}

impl From<EnumMap<WindowCounter, f64>> for Rates {
    fn from(rates: EnumMap<WindowCounter, f64>) -> Self {
        Self {
            completed: rates[WindowCounter::Completed],
            input_tokens: rates[WindowCounter::InputTokens],
            output_tokens: rates[WindowCounter::OutputTokens],
            good: rates[WindowCounter::Good],
            good_tokens: rates[WindowCounter::GoodTokens],
            missed: rates[WindowCounter::Missed],
        }
    }
}

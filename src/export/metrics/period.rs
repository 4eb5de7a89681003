//! Works out what happened between two snapshots, for the status page and the demo.

use std::collections::HashMap;
use std::iter::Sum;
use std::ops::AddAssign;
use std::sync::Arc;
use std::time::Duration;

use enum_map::EnumMap;

use super::histogram::Histogram;
use super::layout::Measure;
use super::series::GroupKey;
use super::snapshot::Snapshot;
use crate::analysis::statistics::Tally;
use crate::meter::record::{Outcome, Verdict};

/// The running totals of a snapshot. The default is those at the start of the process.
#[derive(Default)]
pub struct Totals {
    uptime: Duration,
    arrived: u64,
    series: HashMap<SeriesKey, Activity>,
}

/// Identifies a group's histograms or a label set's counters. They are kept apart because a
/// label set can expire while its group lives on.
#[derive(PartialEq, Eq, Hash)]
struct SeriesKey {
    group: Arc<GroupKey>,
    /// `None` for the group's histograms.
    custom_values: Option<Arc<[String]>>,
}

impl Totals {
    pub fn new(snapshot: &Snapshot) -> Self {
        let mut series = HashMap::with_capacity(snapshot.groups.len() + snapshot.label_sets.len());
        for group in &snapshot.groups {
            let activity = Activity {
                ttft: group.totals.observations[Measure::Ttft].classic().clone(),
                tpot: group.totals.observations[Measure::Tpot].classic().clone(),
                ..Activity::default()
            };
            series.insert(SeriesKey { group: group.key.clone(), custom_values: None }, activity);
        }
        for set in &snapshot.label_sets {
            let activity = Activity {
                completed: set.counters.outcomes[Outcome::Completed],
                client_errors: set.counters.outcomes[Outcome::ClientError],
                ended: set.counters.outcomes.values().sum(),
                input_tokens: set.counters.input_tokens,
                output_tokens: set.counters.output_tokens,
                occupancy: set.counters.occupancy,
                verdicts: set.counters.verdicts,
                ..Activity::default()
            };
            let key = SeriesKey { group: set.key.clone(), custom_values: Some(set.values.clone()) };
            series.insert(key, activity);
        }
        Self { uptime: snapshot.uptime, arrived: snapshot.started(), series }
    }

    pub fn since(&self, earlier: &Self) -> Period {
        let mut groups = HashMap::<_, Activity>::new();
        let mut label_sets = HashMap::<_, Activity>::new();
        for (key, totals) in &self.series {
            let activity = match earlier.series.get_key_value(key) {
                Some((old, before)) if Arc::ptr_eq(&old.group, &key.group) => totals.since(before),
                // A group that expired and came back has an equal key in a new allocation.
                // Its counts started from zero again.
                _ => totals.clone(),
            };
            if activity.is_empty() {
                continue;
            }
            *groups.entry(key.group.clone()).or_default() += &activity;
            if let Some(values) = &key.custom_values {
                *label_sets.entry(values.clone()).or_default() += &activity;
            }
        }
        Period {
            length: self.uptime.saturating_sub(earlier.uptime),
            arrived: self.arrived.saturating_sub(earlier.arrived),
            groups: groups.into_iter().collect(),
            label_sets: label_sets.into_iter().collect(),
        }
    }
}

#[derive(Default)]
pub struct Period {
    pub length: Duration,
    pub arrived: u64,
    /// The groups in which something happened.
    pub groups: Vec<(Arc<GroupKey>, Activity)>,
    /// The same counts by the values of the custom labels, without latencies.
    pub label_sets: Vec<(Arc<[String]>, Activity)>,
}

impl Period {
    /// Adds several periods up to one.
    pub fn joined<'a>(periods: impl Iterator<Item = &'a Self>) -> Self {
        let mut whole = Self::default();
        let mut groups = HashMap::<_, Activity>::new();
        let mut label_sets = HashMap::<_, Activity>::new();
        for period in periods {
            whole.length += period.length;
            whole.arrived += period.arrived;
            for (key, activity) in &period.groups {
                *groups.entry(key.clone()).or_default() += activity;
            }
            for (values, activity) in &period.label_sets {
                *label_sets.entry(values.clone()).or_default() += activity;
            }
        }
        Self {
            groups: groups.into_iter().collect(),
            label_sets: label_sets.into_iter().collect(),
            ..whole
        }
    }

    pub fn total(&self) -> Activity {
        self.groups.iter().map(|(_, activity)| activity).sum()
    }

    pub fn per_second(&self, count: u64) -> f64 {
        count as f64 / self.length.as_secs_f64().max(1e-3)
    }
}

/// What some requests did in a period: their counts, verdicts and latencies.
#[derive(Clone, Debug, Default)]
pub struct Activity {
    pub completed: u64,
    pub client_errors: u64,
    /// The requests with any outcome.
    pub ended: u64,
    pub input_tokens: u64,
    pub output_tokens: u64,
    /// The time that requests have been open, added up.
    pub occupancy: Duration,
    pub verdicts: EnumMap<Verdict, u64>,
    pub ttft: Histogram,
    pub tpot: Histogram,
}

impl Activity {
    pub fn good(&self) -> u64 {
        self.verdicts[Verdict::Good]
    }

    /// Each kind of miss that occurred, with its count.
    pub fn misses(&self) -> impl Iterator<Item = (Verdict, u64)> {
        let counts = self.verdicts.into_iter();
        counts.filter(|&(verdict, count)| verdict.is_miss() && count > 0)
    }

    pub fn missed(&self) -> u64 {
        self.misses().map(|(_, count)| count).sum()
    }

    /// The share of judged requests that were good, or `None` if none was judged.
    pub fn attainment(&self) -> Option<f64> {
        Tally { good: self.good(), misses: self.missed() }.attainment()
    }

    fn is_empty(&self) -> bool {
        let counts = [
            self.ended,
            self.input_tokens,
            self.output_tokens,
            self.ttft.count(),
            self.tpot.count(),
        ];
        self.occupancy.is_zero()
            && counts.iter().chain(self.verdicts.values()).all(|&count| count == 0)
    }

    fn since(&self, earlier: &Self) -> Self {
        Self {
            completed: self.completed.saturating_sub(earlier.completed),
            client_errors: self.client_errors.saturating_sub(earlier.client_errors),
            ended: self.ended.saturating_sub(earlier.ended),
            input_tokens: self.input_tokens.saturating_sub(earlier.input_tokens),
            output_tokens: self.output_tokens.saturating_sub(earlier.output_tokens),
            occupancy: self.occupancy.saturating_sub(earlier.occupancy),
            verdicts: EnumMap::from_fn(|verdict| {
                self.verdicts[verdict].saturating_sub(earlier.verdicts[verdict])
            }),
            ttft: self.ttft.since(&earlier.ttft),
            tpot: self.tpot.since(&earlier.tpot),
        }
    }
}

impl AddAssign<&Self> for Activity {
    fn add_assign(&mut self, other: &Self) {
        self.completed += other.completed;
        self.client_errors += other.client_errors;
        self.ended += other.ended;
        self.input_tokens += other.input_tokens;
        self.output_tokens += other.output_tokens;
        self.occupancy += other.occupancy;
        for (count, more) in self.verdicts.values_mut().zip(other.verdicts.values()) {
            *count += more;
        }
        self.ttft.take_from(&mut other.ttft.clone());
        self.tpot.take_from(&mut other.tpot.clone());
    }
}

impl<'a> Sum<&'a Self> for Activity {
    fn sum<I: Iterator<Item = &'a Self>>(activities: I) -> Self {
        let mut total = Self::default();
        for activity in activities {
            total += activity;
        }
        total
    }
}

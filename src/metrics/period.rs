//! What happened between two snapshots.

use std::collections::HashMap;
use std::ops::AddAssign;
use std::sync::Arc;
use std::time::Duration;

use strum::{EnumCount, VariantArray};

use super::histogram::Histogram;
use super::series::Key;
use super::{Measure, Snapshot};
use crate::record::{Outcome, Verdict};

/// The running totals of a snapshot. The default is the start of the process.
#[derive(Default)]
pub struct Reading {
    uptime: Duration,
    arrived: u64,
    groups: HashMap<Arc<Key>, Activity>,
}

impl Reading {
    pub fn new(snapshot: &Snapshot) -> Self {
        let mut groups = HashMap::<_, Activity>::new();
        for group in &snapshot.groups {
            let activity = groups.entry(group.key.clone()).or_default();
            activity.ttft = group.totals.histograms[Measure::Ttft as usize].clone();
            activity.tpot = group.totals.histograms[Measure::Tpot as usize].clone();
        }
        for set in &snapshot.sets {
            *groups.entry(set.key.clone()).or_default() += &Activity {
                completed: set.counters.outcomes[Outcome::Completed as usize],
                verdicts: set.counters.verdicts,
                ..Activity::default()
            };
        }
        let arrived = snapshot.upstreams.iter().map(|upstream| upstream.totals.started).sum();
        Self { uptime: snapshot.uptime, arrived, groups }
    }

    pub fn since(&self, earlier: &Self) -> Period {
        let groups = self.groups.iter().filter_map(|(key, totals)| {
            let activity = match earlier.groups.get_key_value(key) {
                Some((old, before)) if Arc::ptr_eq(old, key) => totals.since(before),
                // A series that expired and came back has a new key, and counts from 0 again.
                _ => totals.clone(),
            };
            (!activity.is_empty()).then(|| (key.clone(), activity))
        });
        Period {
            length: self.uptime.saturating_sub(earlier.uptime),
            arrived: self.arrived.saturating_sub(earlier.arrived),
            groups: groups.collect(),
        }
    }
}

#[derive(Default)]
pub struct Period {
    pub length: Duration,
    pub arrived: u64,
    /// Only those in which something happened.
    pub groups: Vec<(Arc<Key>, Activity)>,
}

impl Period {
    pub fn total(&self) -> Activity {
        let mut total = Activity::default();
        self.groups.iter().for_each(|(_, activity)| total += activity);
        total
    }

    pub fn per_second(&self, count: u64) -> f64 {
        count as f64 / self.length.as_secs_f64().max(1e-3)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Activity {
    pub completed: u64,
    pub verdicts: [u64; Verdict::COUNT],
    pub ttft: Histogram,
    pub tpot: Histogram,
}

impl Activity {
    pub fn good(&self) -> u64 {
        self.verdicts[Verdict::Good as usize]
    }

    pub fn misses(&self) -> impl Iterator<Item = (Verdict, u64)> {
        let counts = Verdict::VARIANTS.iter().copied().zip(self.verdicts);
        counts.filter(|&(verdict, count)| verdict.is_miss() && count > 0)
    }

    /// `None` when nothing was judged.
    pub fn attainment(&self) -> Option<f64> {
        let judged = self.good() + self.misses().map(|(_, count)| count).sum::<u64>();
        (judged > 0).then(|| self.good() as f64 / judged as f64)
    }

    fn is_empty(&self) -> bool {
        self.completed + self.verdicts.iter().sum::<u64>() + self.ttft.count() + self.tpot.count()
            == 0
    }

    fn since(&self, earlier: &Self) -> Self {
        Self {
            completed: self.completed.saturating_sub(earlier.completed),
            verdicts: std::array::from_fn(|at| {
                self.verdicts[at].saturating_sub(earlier.verdicts[at])
            }),
            ttft: self.ttft.since(&earlier.ttft),
            tpot: self.tpot.since(&earlier.tpot),
        }
    }
}

impl AddAssign<&Self> for Activity {
    fn add_assign(&mut self, other: &Self) {
        self.completed += other.completed;
        self.verdicts.iter_mut().zip(other.verdicts).for_each(|(count, more)| *count += more);
        self.ttft.take_from(&mut other.ttft.clone());
        self.tpot.take_from(&mut other.tpot.clone());
    }
}

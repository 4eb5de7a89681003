//! Stretches of traffic. A stretch is a run of consecutive arrivals that is long enough to show
//! whether a replica could sustain that load.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::Serialize;

use super::row::Row;
use super::spans::{SpanTotals, TimeSlots};
use crate::meter::slo::Objectives;

/// These criteria say what the requests of one class are judged by.
#[derive(Clone, Debug)]
pub struct ClassCriteria {
    pub name: String,
    pub target: f64,
    /// `None` if the logged verdicts are kept.
    pub objectives: Option<Objectives>,
}

/// A stretch must have at least this many requests and last at least this long.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct StretchLength {
    pub requests: usize,
    pub seconds: f64,
}

impl StretchLength {
    /// A stretch of this length outlasts the bursts that a queue absorbs. It also has so many
    /// requests that the target allows at least ten misses.
    pub fn for_target(target: f64) -> Self {
        Self { requests: ((10.0 / (1.0 - target)).round() as usize).max(1000), seconds: 60.0 }
    }

    /// The longest stretch in one instance's rows. The last row only marks where it ends.
    pub fn of(rows: &[Row]) -> Self {
        let ends = rows.first().zip(rows.last());
        let seconds = ends.map_or(0.0, |(first, last)| last.arrival.seconds_since(first.arrival));
        Self { requests: rows.len().saturating_sub(1), seconds }
    }

    /// Shorter stretches, for a rough load curve of a log that is only `available` long.
    pub fn rough(self, available: Self) -> Self {
        Self {
            requests: (available.requests / 10).clamp(20, self.requests),
            seconds: (available.seconds / 10.0).clamp(0.1, self.seconds),
        }
    }
}

/// A stretch is a run of consecutive arrivals at one replica.
#[derive(Clone, Debug)]
pub struct Stretch {
    /// Indices into the replica's rows. The stretch lasts until the row after these arrives.
    pub rows: Range<usize>,
    /// Arrivals per second.
    pub rate: f64,
    /// How many requests ended during it, whenever they had arrived.
    pub ended: u64,
    pub finding: Finding,
}

/// A finding says whether a replica sustained the load of a stretch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finding {
    Held,
    /// Within the target, but so narrowly that it may have been luck.
    Unsure,
    Missed,
    /// Within the target, but the queue grew.
    FellBehind,
}

impl Finding {
    fn new(rows: &[Row], ended: u64, classes: &[ClassCriteria]) -> Self {
        let mut budgets = BTreeMap::<u16, ErrorBudget>::new();
        for run in rows.chunk_by(|a, b| a.ids.class == b.ids.class) {
            let class = run[0].ids.class;
            let budget = budgets.entry(class).or_default();
            budget.misses += run.iter().filter(|row| row.verdict.is_miss()).count() as f64;
            budget.allowed += run.len() as f64 * (1.0 - classes[usize::from(class)].target);
        }
        let all = ErrorBudget {
            misses: budgets.values().map(|budget| budget.misses).sum(),
            allowed: budgets.values().map(|budget| budget.allowed).sum(),
        };
        // Each class is also checked alone, so that a lenient class cannot hide the misses of a
        // strict one. A class may have only a few requests in a stretch, so alone it fails only if
        // chance cannot explain its misses.
        if all.is_exceeded(0.0)
            || budgets.values().any(|class| class.is_exceeded(-CHANCE_DEVIATIONS))
        {
            Self::Missed
        } else if (ended as f64) < MIN_ENDED_SHARE * rows.len() as f64 {
            Self::FellBehind
        } else if all.is_exceeded(CHANCE_DEVIATIONS) {
            Self::Unsure
        } else {
            Self::Held
        }
    }

    pub fn has_failed(self) -> bool {
        matches!(self, Self::Missed | Self::FellBehind)
    }
}

/// An error budget sets the misses that happened against those that the target allows.
#[derive(Default)]
struct ErrorBudget {
    misses: f64,
    allowed: f64,
}

impl ErrorBudget {
    /// Whether there are too many misses, once this many standard deviations are added to them.
    fn is_exceeded(&self, deviations: f64) -> bool {
        // Exactly the allowed number is no excess. The margin covers rounding: in floating point,
        // `1.0 - 0.9` is a little less than 0.1.
        self.misses + deviations * self.misses.sqrt() > self.allowed + 1e-6
    }
}

/// A replica holds one instance's judged requests, in order of arrival, and their stretches.
pub struct Replica<'a> {
    pub rows: &'a [Row],
    pub stretches: Vec<Stretch>,
    slots: TimeSlots,
}

impl<'a> Replica<'a> {
    pub fn new(rows: &'a [Row], length: StretchLength, classes: &[ClassCriteria]) -> Self {
        let starting_at = |start: usize| {
            let until = rows.get(start)?.arrival.plus(length.seconds);
            let by_time = rows.partition_point(|row| row.arrival < until);
            let end = by_time.max(start.saturating_add(length.requests));
            (end < rows.len()).then_some(start..end)
        };
        // Stretches overlap: each starts a tenth of the way into the one before.
        let ranges: Vec<_> = std::iter::successors(starting_at(0), |previous| {
            starting_at(previous.start + previous.len().div_ceil(10))
        })
        .collect();

        let cuts = ranges.iter().flat_map(|range| [range.start, range.end]);
        let slots = TimeSlots::new(cuts.map(|index| rows[index].arrival).collect(), rows);
        let mut replica = Self { rows, stretches: Vec::new(), slots };
        replica.stretches =
            ranges.into_iter().map(|range| replica.stretch(range, classes)).collect();
        replica
    }

    fn stretch(&self, rows: Range<usize>, classes: &[ClassCriteria]) -> Stretch {
        let totals = self.totals(&rows);
        let finding = Finding::new(&self.rows[rows.clone()], totals.ended, classes);
        Stretch { rate: rows.len() as f64 / totals.seconds, ended: totals.ended, rows, finding }
    }

    fn totals(&self, rows: &Range<usize>) -> SpanTotals {
        self.slots.during(self.rows[rows.start].arrival..self.rows[rows.end].arrival)
    }
}

/// This is a selection of stretches. A request or a moment that lies in several counts once.
#[derive(Default)]
pub struct StretchSet<'a> {
    pub stretches: Vec<&'a Stretch>,
    /// The rows of each stretch that no earlier one covers.
    parts: Vec<(&'a Replica<'a>, Range<usize>)>,
}

impl<'a> StretchSet<'a> {
    pub fn new(replicas: &'a [Replica<'a>], includes: impl Fn(&Stretch) -> bool) -> Self {
        let mut set = Self::default();
        for replica in replicas {
            let mut covered = 0;
            for stretch in replica.stretches.iter().filter(|stretch| includes(stretch)) {
                set.stretches.push(stretch);
                set.parts.push((replica, stretch.rows.start.max(covered)..stretch.rows.end));
                covered = stretch.rows.end;
            }
        }
        set
    }

    pub fn rows(&self) -> impl Iterator<Item = &'a Row> + Clone {
        self.parts.iter().flat_map(|(replica, range)| &replica.rows[range.clone()])
    }

    pub fn totals(&self) -> SpanTotals {
        self.parts.iter().map(|(replica, range)| replica.totals(range)).sum()
    }

    pub fn count(&self, counts: impl Fn(Finding) -> bool) -> u64 {
        self.stretches.iter().filter(|stretch| counts(stretch.finding)).count() as u64
    }
}

/// A count of misses may be off by this many standard deviations by chance alone.
const CHANCE_DEVIATIONS: f64 = 2.0;
/// If a smaller share of a stretch's arrivals ended within it, the queue was growing.
const MIN_ENDED_SHARE: f64 = 0.95;

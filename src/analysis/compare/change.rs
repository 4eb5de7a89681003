//! The ratio by which one latency changed.
//!
//! Requests are sorted into cells of like load and length, and the sides are compared only within
//! a cell. A linear fit corrects for the differences that remain there. So the fit need not hold
//! across all loads. That matters for a mixture of experts, whose costs are not linear.

use std::collections::BTreeMap;

use serde::Serialize;

use super::observation::Observation;
use super::unknown::Unknown;
use crate::analysis::forecast::LinearFit;

/// A change is the ratio of a latency after to that before, with its 95% interval.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Change {
    pub ratio: f64,
    pub low: f64,
    pub high: f64,
}

impl Change {
    /// Each side must be in order of arrival.
    pub(super) fn new(sides: [&[Observation]; 2]) -> Result<Self, Unknown> {
        if sides.iter().any(|side| side.len() < MIN_OBSERVED) {
            return Err(Unknown::TooFewStreams);
        }
        // Either side could give the fit, so both do in turn. The interval covers both results.
        let [one, other] = sides.map(|side| Cells::new(sides, &Observation::fit(side)).estimate());
        let ((one, one_margin), (other, other_margin)) =
            one.zip(other).ok_or(Unknown::LoadsDiffer)?;
        Ok(Self {
            ratio: f64::midpoint(one, other).exp(),
            low: (one - one_margin).min(other - other_margin).exp(),
            high: (one + one_margin).max(other + other_margin).exp(),
        })
    }
}

/// Each cell holds both sides' entries.
struct Cells(Vec<[Vec<Entry>; 2]>);

struct Entry {
    excess: f64,
    /// Its block of time. The first side's are numbered from 0, and the second's from [`BLOCKS`].
    block: usize,
}

impl Cells {
    fn new(sides: [&[Observation]; 2], fit: &LinearFit) -> Self {
        let mut cells = BTreeMap::<_, [Vec<Entry>; 2]>::new();
        for (side, observations) in sides.into_iter().enumerate() {
            for (index, observation) in observations.iter().enumerate() {
                let cell = (observation.level(), observation.length.log2() as i32);
                let block = side * BLOCKS + index * BLOCKS / observations.len();
                let entry = Entry { excess: observation.excess(fit), block };
                cells.entry(cell).or_default()[side].push(entry);
            }
        }
        // `middle` is called for every block, and is quick on values that are already sorted.
        for entries in cells.values_mut().flatten() {
            entries.sort_by(|a, b| a.excess.total_cmp(&b.excess));
        }
        Self(cells.into_values().collect())
    }

    /// The logarithm of the ratio, and its margin of error.
    ///
    /// Neighbouring requests are not independent. So the margin comes from a jackknife, which leaves
    /// out one block of time after another.
    fn estimate(&self) -> Option<(f64, f64)> {
        let (difference, weight) = self.difference(None)?;
        if weight < MIN_WEIGHT {
            return None;
        }
        let mut variance = 0.0;
        for side in 0..2 {
            let without = |block| Some(self.difference(Some(side * BLOCKS + block))?.0);
            let partial: Vec<_> = (0..BLOCKS).map(without).collect::<Option<_>>()?;
            let mean = partial.iter().sum::<f64>() / BLOCKS as f64;
            let squares: f64 = partial.iter().map(|each| (each - mean).powi(2)).sum();
            variance += squares * (BLOCKS - 1) as f64 / BLOCKS as f64;
        }
        Some((difference, STUDENTS_T * variance.sqrt()))
    }

    /// The mean over the cells of the sides' difference in excess, and the cells' whole weight.
    fn difference(&self, without_block: Option<usize>) -> Option<(f64, f64)> {
        let (mut sum, mut weights) = (0.0, 0.0);
        for cell in &self.0 {
            let [before, after] = cell.each_ref().map(|entries| {
                let kept = entries.iter().filter(|entry| Some(entry.block) != without_block);
                kept.map(|entry| entry.excess).collect::<Vec<_>>()
            });
            if before.len().min(after.len()) >= MIN_IN_CELL {
                // The weight is in inverse proportion to the variance of the difference.
                let weight = 1.0 / (1.0 / before.len() as f64 + 1.0 / after.len() as f64);
                sum += weight * (middle(after) - middle(before));
                weights += weight;
            }
        }
        (weights > 0.0).then(|| (sum / weights, weights))
    }
}

/// The mean of the middle half of the values. Like a median it ignores an outage, but it moves
/// smoothly, which the jackknife needs.
pub(super) fn middle(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut sorted: Vec<_> = values.into_iter().collect();
    sorted.sort_by(f64::total_cmp);
    let quarter = (sorted.len() + 1) / 4;
    let half = &sorted[quarter..sorted.len() - quarter];
    half.iter().sum::<f64>() / half.len() as f64
}

const MIN_OBSERVED: usize = 100;
const MIN_IN_CELL: usize = 3;
/// This is the weight of 60 requests against 60, or of 30 against very many.
const MIN_WEIGHT: f64 = 30.0;
const BLOCKS: usize = 10;
/// This is for a 95% interval, with the nine degrees of freedom of one side's blocks.
const STUDENTS_T: f64 = 2.262;

//! The ratio by which a latency changed, at equal load and equal lengths.
//!
//! Requests are sorted into cells of like load and length, and the sides are compared only within
//! a cell. A linear fit corrects for the differences that remain there. So the fit need not hold
//! across all loads. That matters for a mixture of experts, whose costs are not linear.

use std::collections::BTreeMap;

use serde::Serialize;

use super::Unknown;
use super::traffic::{Rise, Shares};
use crate::analysis::forecast::{LinearFit, Request, Sample};

/// The ratio of a latency after to that before, with its 95% interval.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Change {
    pub ratio: f64,
    pub low: f64,
    pub high: f64,
    /// The shares of the requests that took over three times as long as their like. The ratio is
    /// that of the typical request, and does not show them.
    pub outliers: Shares,
    #[serde(skip)]
    pub has_more_outliers: bool,
}

impl Change {
    /// Each side must be in order of arrival.
    pub(super) fn new(sides: [&[Observation]; 2]) -> Result<Self, Unknown> {
        if sides.iter().any(|side| side.len() < MIN_OBSERVED) {
            return Err(Unknown::TooFewStreams);
        }
        // Either side could give the fit, so both do in turn. The interval covers both results.
        let cells = sides.map(|side| Cells::new(sides, &Observation::fit(side)));
        let ((one, one_margin), (other, other_margin)) =
            cells[0].estimate().zip(cells[1].estimate()).ok_or(Unknown::LoadsDiffer)?;
        let (outliers, rise) = Rise::find(cells[0].outliers(), 1.0, MIN_OUTLIERS);
        let biases = possible_biases(sides);
        let [too_high, too_low] = [f64::max, f64::min].map(|end| biases.map(|it| end(it, 0.0)));
        Ok(Self {
            ratio: f64::midpoint(one, other).exp(),
            low: ((one - one_margin).min(other - other_margin) - too_high.iter().sum::<f64>())
                .exp(),
            high: ((one + one_margin).max(other + other_margin) - too_low.iter().sum::<f64>())
                .exp(),
            outliers,
            has_more_outliers: rise == Rise::Clear,
        })
    }
}

/// How far the logarithm of the ratio may be too high because the second side's prompts are longer,
/// and because they come in bursts. Each is negative for the opposite change.
///
/// Such prompts also delay their neighbours, of which the fit explains only a part.
fn possible_biases(sides: [&[Observation]; 2]) -> [f64; 2] {
    let rise =
        |[before, after]: [f64; 2], same: f64| after - before - (after - before).clamp(-same, same);
    let lengths = sides.map(|side| middle(side.iter().map(|it| it.length.max(1.0).ln())));
    // Arrivals that are more even than independent ones bias nothing.
    let bursts = sides.map(|side| middle(side.iter().map(|it| it.unevenness)).max(0.5));
    [LENGTH_BIAS * rise(lengths, SAME_LENGTH), BURST_BIAS * rise(bursts, SAME_UNEVENNESS)]
}

/// How unlike the gaps on the two sides of an arrival are, from 0 to 1. At any rate, the mean is 0.5
/// for independent arrivals, and more for bursts.
fn unevenness(requests: &[Request], index: usize) -> f64 {
    let Some([before, own, after]) = requests.get(index.wrapping_sub(1)..index + 2) else {
        return 0.5;
    };
    let both = after.arrival - before.arrival;
    if both > 0.0 { (2.0 * (own.arrival - before.arrival) / both - 1.0).abs() } else { 1.0 }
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
            if let Some(weight) = weight([before.len(), after.len()]) {
                sum += weight * (middle(after) - middle(before));
                weights += weight;
            }
        }
        (weights > 0.0).then(|| (sum / weights, weights))
    }

    /// Each side's outliers and its requests, counted as if both had the same cells' weights.
    fn outliers(&self) -> [(f64, f64); 2] {
        let mut counts = [(0.0, 0.0); 2];
        for cell in &self.0 {
            let Some(weight) = weight(cell.each_ref().map(Vec::len)) else { continue };
            for ((outliers, requests), entries) in counts.iter_mut().zip(cell) {
                let limit = entries[entries.len() / 2].excess + OUTLIER.ln();
                let above = entries.iter().filter(|entry| entry.excess > limit).count();
                *outliers += weight * above as f64 / entries.len() as f64;
                *requests += weight;
            }
        }
        counts
    }
}

/// A cell's weight is in inverse proportion to the variance of its sides' difference.
fn weight([before, after]: [usize; 2]) -> Option<f64> {
    (before.min(after) >= MIN_IN_CELL).then(|| 1.0 / (1.0 / before as f64 + 1.0 / after as f64))
}

/// Sets both sides' requests at about one load against each other.
#[derive(Debug, Serialize)]
pub struct Level {
    /// The mean number of requests that shared the server.
    pub load: f64,
    pub before: Typical,
    pub after: Typical,
}

/// One side's part of a level.
#[derive(Debug, Serialize)]
pub struct Typical {
    /// The share of the side's requests that are at this level.
    pub share: f64,
    /// Its latency for a request that is typical of both sides. It is `None` with few requests.
    pub seconds: Option<f64>,
}

impl Level {
    pub(super) fn all(sides: [&[Observation]; 2]) -> Vec<Self> {
        if sides.iter().any(|side| side.is_empty()) {
            return Vec::new();
        }
        let fit = Observation::fit(sides[0]);
        let mut levels = BTreeMap::<_, [Vec<&Observation>; 2]>::new();
        for (side, observations) in sides.into_iter().enumerate() {
            for observation in observations {
                levels.entry(observation.level()).or_default()[side].push(observation);
            }
        }
        let level = |members: [Vec<&Observation>; 2]| {
            let both = members.concat();
            let expected = middle(both.iter().map(|it| fit.predict(it.work)));
            let [before, after] = [0, 1].map(|side| Typical {
                share: members[side].len() as f64 / sides[side].len() as f64,
                seconds: (members[side].len() >= MIN_SHOWN).then(|| {
                    expected * middle(members[side].iter().map(|it| it.excess(&fit))).exp()
                }),
            });
            let load = both.iter().map(|it| it.load).sum::<f64>() / both.len() as f64;
            Self { load, before, after }
        };
        levels.into_values().map(level).collect()
    }
}

/// The latencies of some requests, each with the load and the lengths that explain it.
#[derive(Default)]
pub struct Observations {
    pub(super) ttft: Vec<Observation>,
    pub(super) tpot: Vec<Observation>,
}

impl Observations {
    /// Observes all of one replica's requests, which must be in order of arrival.
    #[cfg(any(test, feature = "internals"))]
    pub fn of_replica(requests: &[Request]) -> Self {
        let mut observed = BTreeMap::new();
        Self::add(&mut observed, requests, &vec![Some(0); requests.len()]);
        Self::merged(observed.values(), usize::MAX)
    }

    /// Joins the parts in order of arrival, and thins them out evenly to about `most`.
    pub(super) fn merged<'a>(parts: impl Iterator<Item = &'a Self> + Clone, most: usize) -> Self {
        let merge = |measure: fn(&Self) -> &[Observation]| {
            let all = super::thinned(parts.clone().map(measure), most).copied();
            let mut all: Vec<_> = all.filter(|observation| observation.seconds > 0.0).collect();
            all.sort_by(|a, b| a.arrival.total_cmp(&b.arrival));
            all
        };
        Self { ttft: merge(|part| &part.ttft), tpot: merge(|part| &part.tpot) }
    }

    /// Observes each of a replica's requests for its group. One without a group is only load.
    pub(super) fn add(
        observed: &mut BTreeMap<u16, Self>,
        requests: &[Request],
        groups: &[Option<u16>],
    ) {
        let Some(sample) = Sample::trimmed(requests) else { return };
        for stream in &sample.streams {
            let Some(group) = groups[stream.index] else { continue };
            observed.entry(group).or_default().tpot.push(Observation {
                arrival: requests[stream.index].arrival,
                seconds: stream.tpot,
                work: stream.work(),
                load: stream.batch.sequences,
                // Any two lengths compare here, since the fit explains their effect on the TPOT.
                length: 1.0,
                unevenness: 0.0,
            });
        }

        let mut ends: Vec<_> = sample.spans.iter().map(|span| span.last).collect();
        ends.sort_unstable_by(f64::total_cmp);
        for (index, request) in requests.iter().enumerate() {
            let is_timed = request.ttft.is_some() && sample.has_neighbours(index);
            let Some(group) = groups[index].filter(|_| is_timed) else { continue };
            let arrival = sample.arrival(index);
            let others = index.saturating_sub(ends.partition_point(|&end| end <= arrival)) as f64;
            let prompt = request.work().prompt;
            observed.entry(group).or_default().ttft.push(Observation {
                arrival: request.arrival,
                seconds: sample.ttft(index),
                work: [1.0, others, prompt, sample.prompts_ahead(index)],
                load: others + 1.0,
                length: prompt,
                unevenness: unevenness(requests, index),
            });
        }
    }
}

/// One latency of one request.
#[derive(Clone, Copy)]
pub(super) struct Observation {
    pub arrival: f64,
    pub seconds: f64,
    /// The amounts of work that the latency should grow with. The first is always 1.
    pub work: [f64; 4],
    /// How many requests shared the server, this one included.
    pub load: f64,
    /// The length that must be alike for two latencies to be compared.
    pub length: f64,
    /// The [`unevenness`] of its arrival, if bursts can bias this latency.
    pub unevenness: f64,
}

impl Observation {
    fn fit(observations: &[Self]) -> LinearFit {
        LinearFit::new(observations.iter().map(|it| (it.work, it.seconds)))
    }

    /// The logarithm of how many times longer this took than the fit expects.
    fn excess(&self, fit: &LinearFit) -> f64 {
        (self.seconds / fit.predict(self.work)).ln()
    }

    /// Loads within about a quarter of each other share a level.
    fn level(&self) -> i32 {
        // A lone stream's mean load may be rounded to just under 1.
        self.load.max(1.0).log(1.25) as i32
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
/// The weight of 60 requests against 60, or of 30 against very many.
const MIN_WEIGHT: f64 = 30.0;
const BLOCKS: usize = 10;
/// For a 95% interval, with the nine degrees of freedom of one side's blocks.
const STUDENTS_T: f64 = 2.262;
const OUTLIER: f64 = 3.0;
/// The outliers must double, and rise by this share of all requests.
const MIN_OUTLIERS: f64 = 0.02;
/// Lengths whose logarithms differ by less are those of the same traffic.
const SAME_LENGTH: f64 = 0.2;
/// Prompts of twice the length made the TTFT of simulated servers seem up to 13% slower.
const LENGTH_BIAS: f64 = 0.25;
const SAME_UNEVENNESS: f64 = 0.1;
/// Gaps that vary 2.2 times as much as independent ones made it seem up to 25% slower.
const BURST_BIAS: f64 = 0.5;
const MIN_SHOWN: usize = 20;

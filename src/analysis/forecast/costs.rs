//! What a step of a batching server costs, and how that is fitted to the speeds of its streams.
//!
//! Most of a step is matrix products, whose time depends on the tokens in the step, whether they
//! belong to prompts or to answers. That curve is far from a line. So it is fitted piece by piece,
//! and the steps that took prompts show what a large batch will cost before one was seen.

use std::ops::Range;

use super::linear::{LinearFit, Prior};
use super::sample::{BLOCK, Batch, Sample, Stream};
use crate::analysis::statistics::median;

/// What one step holds.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Step {
    pub batch: Batch,
    pub prompts: f64,
    pub pairs: f64,
}

impl Step {
    pub fn tokens(&self) -> f64 {
        self.batch.sequences + self.prompts
    }

    /// The amounts of work, in the order of their [`Costs`].
    pub fn amounts(&self) -> [f64; AMOUNTS] {
        let mut amounts = amounts_of_tokens(self.tokens());
        amounts[SEQUENCES] = self.batch.sequences;
        amounts[CONTEXT] = self.batch.tokens;
        amounts[PAIRS] = self.pairs;
        amounts[PREFILL] = f64::from(self.prompts > 0.0);
        amounts
    }
}

impl From<Batch> for Step {
    fn from(batch: Batch) -> Self {
        Self { batch, ..Self::default() }
    }
}

/// The amounts that depend only on the number of tokens in a step.
fn amounts_of_tokens(tokens: f64) -> [f64; AMOUNTS] {
    let mut amounts = [0.0; AMOUNTS];
    amounts[BASE] = 1.0;
    amounts[UNGRAPHED] = f64::from(tokens > LARGEST_GRAPH);
    // Each token picks its experts anew, so the share that a step leaves unread falls exponentially.
    let unread = (-tokens.max(1.0) / 64.0).exp();
    amounts[EXPERTS].copy_from_slice(&[1.0 - unread, 1.0 - unread.powi(4), 1.0 - unread.powi(16)]);
    for (amount, piece) in amounts[CURVE].iter_mut().zip(KNOTS.windows(2)) {
        *amount = (tokens - piece[0]).clamp(0.0, piece[1] - piece[0]);
    }
    amounts
}

/// The seconds that a step takes for each of its [amounts](Step::amounts).
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Costs(LinearFit<AMOUNTS>);

impl Costs {
    pub fn fit<'a>(streams: impl Iterator<Item = &'a Stream> + Clone) -> Self {
        let priors = priors(streams.clone());
        let fit = |has_experts: bool| {
            let rows = streams.clone().map(row).map(move |(mut amounts, tpot)| {
                if !has_experts {
                    amounts[EXPERTS].fill(0.0);
                }
                (amounts, tpot)
            });
            LinearFit::with_priors(rows, &priors).0
        };
        let mut costs = fit(true);
        // On a dense model, a small share for experts would only hide a cost that keeps growing.
        if costs[EXPERTS].iter().sum::<f64>() < costs[BASE] {
            costs = fit(false);
        }
        costs[BASE] = costs[BASE].max(MIN_BASE);
        Self(LinearFit(costs))
    }

    pub fn seconds(&self, step: Step) -> f64 {
        self.of_tokens(step.tokens()) + self.beside_tokens(step)
    }

    /// The part of a step's time that its number of tokens decides.
    pub fn of_tokens(&self, tokens: f64) -> f64 {
        self.0.predict(amounts_of_tokens(tokens))
    }

    pub fn beside_tokens(&self, step: Step) -> f64 {
        let LinearFit(costs) = &self.0;
        let prefill =
            if step.prompts > 0.0 { costs[PREFILL] + costs[PAIRS] * step.pairs } else { 0.0 };
        costs[SEQUENCES] * step.batch.sequences + costs[CONTEXT] * step.batch.tokens + prefill
    }

    pub fn times(self, factor: f64) -> Self {
        Self(LinearFit(self.0.0.map(|cost| cost * factor)))
    }

    /// The median ratio of the streams' TPOT to what these costs predict.
    pub fn slowness(&self, streams: &[Stream]) -> f64 {
        let ratio = |(amounts, tpot)| tpot / self.0.predict(amounts);
        median(streams.iter().map(row).map(ratio)).unwrap_or(1.0)
    }

    pub fn scatter(&self, streams: &[Stream]) -> f64 {
        self.0.scatter(streams.iter().map(row))
    }

    /// Whether the very newest streams, too few for [`first_after_change`], run at another speed.
    pub fn are_outdated(&self, sample: &Sample<'_>) -> bool {
        !(1.0 / CHANGE..=CHANGE).contains(&self.slowness(newest(sample, VERY_NEWEST)))
    }
}

fn row(stream: &Stream) -> ([f64; AMOUNTS], f64) {
    (stream.amounts.map(f64::from), stream.tpot)
}

/// What to believe where the streams say little, such as of steps larger than any that was seen.
///
/// One figure is always well known: the mean cost of a prompt's token. Every token passes through
/// the same matrices, so it is the scale of the others.
fn priors<'a>(streams: impl Iterator<Item = &'a Stream> + Clone) -> Vec<Prior<AMOUNTS>> {
    let LinearFit([.., per_token]) = LinearFit::new(streams.clone().map(|it| (it.work(), it.tpot)));
    let per_token = per_token.max(MIN_PER_TOKEN);
    // Streams that ran together share their errors, so all of them count as one observation.
    let together = median(streams.map(|stream| stream.batch.sequences)).unwrap_or(1.0);
    // The figures are in tokens' worth.
    let prior = |terms: &[(usize, f64)], expected: f64, spread: f64| {
        let mut weights = [0.0; AMOUNTS];
        for &(index, weight) in terms {
            weights[index] = weight;
        }
        Prior {
            weights,
            expected: expected * per_token,
            spread: spread * per_token / together.sqrt(),
        }
    };
    let mut priors = vec![
        // A sequence costs about a token. At light load, experts or noise easily pass for more.
        prior(&[(SEQUENCES, 1.0), (CURVE.start, 1.0)], 1.0, 0.1),
        prior(&[(CURVE.end - 1, 1.0)], 1.0, 0.1),
        prior(&[(PREFILL, 1.0)], 0.0, 170.0),
        prior(&[(UNGRAPHED, 1.0)], 0.0, 500.0),
    ];
    priors.extend(CURVE.skip(1).map(|piece| prior(&[(piece - 1, 1.0), (piece, -1.0)], 0.0, 0.33)));
    priors
}

/// The index of the first request that is safely after the latest change of speed, as by a release.
///
/// One fit over both periods would hide the change: a slower server has larger batches, and the fit
/// would blame those. So older streams are compared with a fit of the newest alone.
pub(super) fn first_after_change(sample: &Sample<'_>) -> Option<usize> {
    let recent = newest(sample, 2 * BLOCK);
    let costs = Costs::fit(recent.iter());
    let differs = |block: &[Stream]| {
        let slowness = costs.slowness(block);
        // A block that was slower because it was busier shows the load's cost, and no change.
        let was_busier = arrival_rate(sample, block) >= CHANGE * arrival_rate(sample, recent);
        slowness < 1.0 / CHANGE || (slowness > CHANGE && !was_busier)
    };
    let blocks: Vec<_> = sample.blocks().collect();
    // The change may lie within the block just newer than the two that differ, so skip that too.
    let around = blocks.windows(3).find(|three| differs(three[1]) && differs(three[2]))?;
    Some(around[0].last()?.index + 1)
}

fn newest<'a>(sample: &'a Sample<'_>, count: usize) -> &'a [Stream] {
    &sample.streams[sample.streams.len().saturating_sub(count)..]
}

/// Counts every request that arrived from the first of these streams to the last.
fn arrival_rate(sample: &Sample<'_>, streams: &[Stream]) -> f64 {
    let [first, .., last] = streams else { return 0.0 };
    (last.index - first.index) as f64 / (sample.arrival(last.index) - sample.arrival(first.index))
}

// Where each amount and its cost stand.
const BASE: usize = 0;
const SEQUENCES: usize = 1;
const CONTEXT: usize = 2;
const PAIRS: usize = 3;
/// Whether the step has a prompt. Some servers give prompts a step of their own.
const PREFILL: usize = 4;
const UNGRAPHED: usize = 5;
/// The share of the experts that is read, if a token uses one in 64, in 16 or in 4.
const EXPERTS: Range<usize> = 6..9;
/// The tokens between each two knots.
const CURVE: Range<usize> = 9..9 + KNOTS.len() - 1;
pub(super) const AMOUNTS: usize = CURVE.end;

const KNOTS: [f64; 7] = [0.0, 128.0, 256.0, 512.0, 1024.0, 2048.0, f64::INFINITY];
/// vLLM launches the kernels of a larger step one by one, which took 5 to 25 ms more on an H100.
const LARGEST_GRAPH: f64 = 512.0;
const MIN_PER_TOKEN: f64 = 1e-7;
/// A step must take some time, or a replay would not advance.
const MIN_BASE: f64 = 10e-6;
/// A ratio of speeds beyond this is a change.
const CHANGE: f64 = 1.2;
const VERY_NEWEST: usize = 100;

#[cfg(test)]
impl Costs {
    pub fn linear(base: f64, per_sequence: f64, per_context_token: f64, per_token: f64) -> Self {
        let mut costs = [0.0; AMOUNTS];
        (costs[BASE], costs[SEQUENCES], costs[CONTEXT]) = (base, per_sequence, per_context_token);
        costs[CURVE].fill(per_token);
        Self(LinearFit(costs))
    }
}

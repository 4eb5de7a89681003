//! Finds the two ends of the range, by searching again with a worse model and a better one.
//!
//! The margins apply to the costs, and not to the rate. So the range is wider where an objective is
//! close to the idle latency. After changing a constant here, run `benches/forecast.rs`.

use super::fit::Costs;
use super::model::{Model, ReplicaLimits, Surcharge};
use super::sample::{Batch, Sample};
use super::search::Search;

/// `costs` are those fitted to the whole sample.
pub(super) fn low(
    search: &Search<'_>,
    sample: &Sample<'_>,
    costs: Costs,
    limits: ReplicaLimits,
) -> f64 {
    let batch_at = |percent| Batch::percentile(percent, sample.streams.iter().map(|it| it.batch));

    // A cost that has only begun to show is lost in a fit of all streams, so the quarter that met
    // the largest batches gets a fit of its own.
    let busy_from = batch_at(75.0).sequences;
    let busy = sample.streams.iter().filter(|stream| stream.batch.sequences >= busy_from);
    let busy_costs = Costs::fit(&busy.copied().collect::<Vec<_>>());

    let seen = batch_at(95.0);
    let capacity = |costs: Costs| {
        let per_sequence = UNSEEN_COST * costs.step(seen) / seen.sequences;
        let surcharge = Surcharge { above_sequences: seen.sequences, per_sequence };
        let model = Model { surcharge, ..Model::new(costs.times(WORSE), limits) };
        let held = search.capacity(&model).held;
        if limits.are_declared() {
            return held;
        }
        // A limit that is not declared may be absent, so that large batches slow the tokens. Or it
        // may lie just above what was in use, so that requests queue. Either can be the worse.
        held.min(search.capacity(&Model { largest: limits.or(sample.peak), ..model }).held)
    };
    capacity(costs).min(capacity(busy_costs))
}

/// `reach` is the estimate as a multiple of the rate that was seen.
pub(super) fn high(search: &Search<'_>, model: &Model, reach: f64) -> f64 {
    let model = Model { costs: model.costs.times(BETTER), ..*model };
    search.capacity(&model).held * reach.powf(REACH_EXPONENT)
}

/// A server may have costs that show only in larger batches than were seen. At worst, each further
/// sequence then costs as much as the mean one did. `low` adds this share of that worst cost. All of
/// it would leave `low` little above the load that was seen.
const UNSEEN_COST: f64 = 0.4;
const WORSE: f64 = 1.05;
const BETTER: f64 = 1.0 / 1.1;
/// This raises `high` by 9% each time the reach doubles.
const REACH_EXPONENT: f64 = 0.12;

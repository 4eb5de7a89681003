//! Finds where the server's speed last changed, as it does with a release.
//!
//! One fit over both periods would hide the change: a slower server has larger batches, and the fit
//! would blame those. So older streams are compared with a fit of the newest alone.

use super::fit::Costs;
use super::sample::{BLOCK, Sample, Stream};

/// Returns the index of the first request that is safely after the latest change, if there was one.
pub(super) fn first_after(sample: &Sample<'_>) -> Option<usize> {
    let recent = newest(sample, 2 * BLOCK);
    let costs = Costs::fit(recent);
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

/// Whether the very newest streams, too few for [`first_after`], run at another speed.
pub(super) fn is_under_way(sample: &Sample<'_>, costs: &Costs) -> bool {
    !(1.0 / CHANGE..=CHANGE).contains(&costs.slowness(newest(sample, VERY_NEWEST)))
}

fn newest<'a>(sample: &'a Sample<'_>, count: usize) -> &'a [Stream] {
    &sample.streams[sample.streams.len().saturating_sub(count)..]
}

/// Counts every request that arrived from the first of these streams to the last.
fn arrival_rate(sample: &Sample<'_>, streams: &[Stream]) -> f64 {
    let [first, .., last] = streams else { return 0.0 };
    (last.index - first.index) as f64 / (sample.arrival(last.index) - sample.arrival(first.index))
}

/// A ratio of speeds beyond this is a change.
const CHANGE: f64 = 1.2;
const VERY_NEWEST: usize = 100;

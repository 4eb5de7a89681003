//! Checks the model against what was seen, by replaying the requests at their own times.

use super::answer::Unknown;
use super::goal::Deadlines;
use super::model::{Job, Model};
use super::rank::{median, percentile};
use super::sample::{Sample, Stream};

/// These factors turn the model's latencies into the server's. They stand for all that the model
/// lacks, such as chunked prompts, the network and noise.
#[derive(Clone, Copy, Debug)]
pub(super) struct Calibration {
    pub ttft: f64,
    pub tpot: f64,
}

impl Calibration {
    /// `deadlines` has an entry for each of the sample's requests.
    pub fn new(
        sample: &Sample<'_>,
        deadlines: &[Deadlines],
        model: &Model,
    ) -> Result<Self, Unknown> {
        let jobs: Vec<_> = (sample.requests.iter().enumerate())
            .map(|(index, request)| Job { arrival: sample.arrival(index), work: request.work() })
            .collect();
        let (mut ttfts, mut tpots) = (vec![0.0; jobs.len()], vec![0.0; jobs.len()]);
        for served in model.replay(&jobs, 1.0) {
            ttfts[served.index] = served.ttft;
            tpots[served.index] = served.decoding / f64::from(jobs[served.index].work.steps.max(1));
        }

        // The tails are compared, since they decide whether a target holds.
        let mut ttft = over_blocks(sample, |block| {
            tail(block, |stream| sample.ttft(stream.index))
                / tail(block, |stream| ttfts[stream.index])
        });
        let tpot = over_blocks(sample, |block| {
            tail(block, |stream| stream.tpot) / tail(block, |stream| tpots[stream.index])
        });
        let share_of_deadline = over_blocks(sample, |block| {
            tail(block, |stream| sample.ttft(stream.index) / deadlines[stream.index].ttft)
        });
        if share_of_deadline < NEGLIGIBLE_SHARE {
            ttft = ttft.clamp(1.0 / MAX_TTFT_FACTOR, MAX_TTFT_FACTOR);
        }

        let is_within = |factor: f64, max: f64| (1.0 / max..=max).contains(&factor);
        let fits = is_within(ttft, MAX_TTFT_FACTOR)
            && is_within(tpot, MAX_TPOT_FACTOR)
            && model.costs.scatter(&sample.streams) <= MAX_SCATTER;
        if fits { Ok(Self { ttft, tpot }) } else { Err(Unknown::ModelDoesNotFit) }
    }
}

/// Takes the median over the blocks, which an outage in a few of them does not move.
fn over_blocks(sample: &Sample<'_>, figure: impl Fn(&[Stream]) -> f64) -> f64 {
    median(sample.blocks().map(figure)).unwrap_or(f64::NAN)
}

fn tail(block: &[Stream], value: impl Fn(&Stream) -> f64) -> f64 {
    percentile(98.0, block.iter().map(value)).unwrap_or(f64::NAN)
}

/// A TTFT under this share of its deadline may be mostly the network's, so it cannot refute the model.
const NEGLIGIBLE_SHARE: f64 = 0.25;
const MAX_TTFT_FACTOR: f64 = 3.0;
const MAX_TPOT_FACTOR: f64 = 1.25;
const MAX_SCATTER: f64 = 0.2;

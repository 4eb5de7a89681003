//! Checks the model against what was seen, and then replays the traffic at one rate after another
//! to find the highest at which the target holds.

use enum_map::EnumMap;

use super::model::{Job, Model, Served};
use super::request::{Deadlines, Miss, Request};
use super::sample::{Sample, Stream};
use super::{Bottleneck, CurvePoint};
use crate::analysis::statistics::{median, percentile};

/// What stays the same from one replay to the next.
pub(super) struct Search<'a> {
    pub requests: &'a [Request],
    /// One for each request.
    pub deadlines: &'a [Deadlines],
    /// They arrive at a mean rate of one a second.
    pub jobs: &'a [Job],
    pub calibration: Calibration,
}

impl Search<'_> {
    /// Narrows a bracket to 0.5%. `held` becomes 0 if no rate in it holds.
    pub fn capacity(&self, model: &Model, mut bracket: Bracket) -> Bracket {
        let lowest = bracket.held;
        // The upper end is often an earlier search's result, which may well hold again.
        if bracket.failed > lowest && self.holds(model, bracket.failed) {
            return Bracket { held: bracket.failed, ..bracket };
        }
        while bracket.failed > 1.005 * bracket.held {
            let rate = bracket.held * (bracket.failed / bracket.held).sqrt();
            *(if self.holds(model, rate) { &mut bracket.held } else { &mut bracket.failed }) = rate;
        }
        Bracket { held: if bracket.held > lowest { bracket.held } else { 0.0 }, ..bracket }
    }

    /// The replay stops at the first miss that is one too many.
    pub fn holds(&self, model: &Model, rate: f64) -> bool {
        let allowed = self.jobs.iter().map(|job| self.deadlines[job.request].allowance);
        self.misses(model, rate).nth(allowed.sum::<f64>() as usize).is_none()
    }

    /// The commonest cause of the misses at this rate.
    pub fn bottleneck(&self, model: &Model, rate: f64) -> Option<Bottleneck> {
        let mut counts = EnumMap::<Bottleneck, usize>::default();
        for cause in self.misses(model, rate) {
            counts[cause] += 1;
        }
        let causes = counts.into_iter().filter(|&(_, count)| count > 0);
        causes.max_by_key(|&(_, count)| count).map(|(cause, _)| cause)
    }

    pub fn curve_point(&self, model: &Model, rate: f64) -> CurvePoint {
        let (mut good, mut ttfts, mut tpots) = (0, Vec::new(), Vec::new());
        for served in model.replay(self.requests, self.jobs, rate) {
            good += u32::from(self.miss(&served, rate).is_none());
            let request = &self.requests[served.request];
            let (ttft, decoding) = self.calibration.apply(&served);
            if request.streamed {
                ttfts.push(ttft);
            }
            if request.streamed && request.output > 1 {
                tpots.push(decoding / f64::from(request.output - 1));
            }
        }
        CurvePoint {
            requests_per_second: rate,
            attainment: f64::from(good) / self.jobs.len() as f64,
            ttft_p99_seconds: percentile(99.0, ttfts),
            tpot_p99_seconds: percentile(99.0, tpots),
        }
    }

    /// Yields the cause of each miss.
    fn misses<'a>(&'a self, model: &'a Model, rate: f64) -> impl Iterator<Item = Bottleneck> + 'a {
        let replay = model.replay(self.requests, self.jobs, rate);
        replay.filter_map(move |served| self.miss(&served, rate))
    }

    fn miss(&self, served: &Served, rate: f64) -> Option<Bottleneck> {
        // The replay lasts `jobs.len() / rate` seconds.
        if served.ttft * rate > GROWING_QUEUE * self.jobs.len() as f64 {
            return Some(served.waited_for);
        }
        let (ttft, decoding) = self.calibration.apply(served);
        match self.deadlines[served.request].miss(ttft, decoding)? {
            Miss::LateStart => Some(served.waited_for),
            Miss::SlowTokens => Some(Bottleneck::Decode),
        }
    }
}

/// Two rates on either side of the point at which a model loses the target.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bracket {
    pub held: f64,
    pub failed: f64,
}

/// Turns the model's latencies into the server's. It stands for all that the model lacks, such as
/// chunked prompts, the network and noise.
#[derive(Clone, Copy, Debug)]
pub(super) struct Calibration {
    pub ttft: f64,
    pub tpot: f64,
}

impl Calibration {
    /// Replays the sample at its own times. Returns `None` if the model is too far from what was
    /// seen. `deadlines` has an entry for each of the sample's requests.
    pub fn new(sample: &Sample<'_>, deadlines: &[Deadlines], model: &Model) -> Option<Self> {
        let job = |request| Job { arrival: sample.arrival(request), request };
        let jobs: Vec<_> = (0..sample.requests.len()).map(job).collect();
        let (mut ttfts, mut tpots) = (vec![0.0; jobs.len()], vec![0.0; jobs.len()]);
        for Served { request, ttft, decoding, .. } in model.replay(sample.requests, &jobs, 1.0) {
            ttfts[request] = ttft;
            tpots[request] = decoding / f64::from(sample.requests[request].work().steps.max(1));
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
            ttft = ttft.min(MAX_TTFT_FACTOR);
        }

        let is_within = |factor: f64, max: f64| (1.0 / max..=max).contains(&factor);
        let fits = is_within(ttft, MAX_TTFT_FACTOR)
            && is_within(tpot, MAX_TPOT_FACTOR)
            && model.costs.scatter(&sample.streams) <= MAX_SCATTER;
        fits.then_some(Self { ttft, tpot })
    }

    /// The TTFT and the time of decoding that the real server would have.
    fn apply(&self, served: &Served) -> (f64, f64) {
        (served.ttft * self.ttft, served.decoding * self.tpot)
    }
}

/// Takes the median over the blocks, which an outage in a few of them does not move.
fn over_blocks(sample: &Sample<'_>, figure: impl Fn(&[Stream]) -> f64) -> f64 {
    median(sample.blocks().map(figure)).unwrap_or(f64::NAN)
}

fn tail(block: &[Stream], value: impl Fn(&Stream) -> f64) -> f64 {
    percentile(98.0, block.iter().map(value)).unwrap_or(f64::NAN)
}

/// A wait of over this share of the whole replay shows a growing queue. It is a miss, however loose
/// the objectives are.
const GROWING_QUEUE: f64 = 0.02;
/// A TTFT under this share of its deadline may be mostly the network's, so that it is long cannot
/// refute the model.
const NEGLIGIBLE_SHARE: f64 = 0.25;
const MAX_TTFT_FACTOR: f64 = 3.0;
const MAX_TPOT_FACTOR: f64 = 1.5;
const MAX_SCATTER: f64 = 0.2;

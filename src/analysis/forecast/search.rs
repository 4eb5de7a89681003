//! Replays the traffic at one rate after another, to find the highest at which the target holds.

use enum_map::EnumMap;

use super::answer::{Bottleneck, CurvePoint};
use super::calibration::Calibration;
use super::goal::{Deadlines, Miss};
use super::model::{Model, Served};
use super::rank::percentile;
use super::request::Request;
use super::traffic::Traffic;

/// A search holds what stays the same from one replay to the next.
pub(super) struct Search<'a> {
    pub requests: &'a [Request],
    /// One for each request.
    pub deadlines: &'a [Deadlines],
    pub traffic: &'a Traffic,
    pub calibration: Calibration,
}

/// These two rates lie on either side of the point at which a model loses the target.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bracket {
    /// This is 0 if no rate held.
    pub held: f64,
    pub failed: f64,
}

impl Search<'_> {
    /// Bisects from a sixteenth of the traffic's own rate to 64 times it, to within 0.4%.
    pub fn capacity(&self, model: &Model) -> Bracket {
        let sources = self.traffic.sources.iter();
        let allowed = sources.map(|&source| self.deadlines[source].allowance).sum::<f64>() as usize;
        let lowest = self.traffic.own_rate / 16.0;
        let mut bracket = Bracket { held: 0.0, failed: self.traffic.own_rate * 64.0 };
        for _ in 0..11 {
            let rate = (bracket.held.max(lowest) * bracket.failed).sqrt();
            // The replay stops at the first miss that is one too many.
            match self.misses(model, rate).nth(allowed) {
                Some(_) => bracket.failed = rate,
                None => bracket.held = rate,
            }
        }
        bracket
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
        for served in model.replay(&self.traffic.jobs, rate) {
            good += u32::from(self.miss(&served, rate).is_none());
            let request = &self.requests[self.traffic.sources[served.index]];
            if request.streamed {
                ttfts.push(served.ttft * self.calibration.ttft);
            }
            if request.streamed && request.output > 1 {
                tpots.push(served.decoding * self.calibration.tpot / f64::from(request.output - 1));
            }
        }
        CurvePoint {
            requests_per_second: rate,
            attainment: f64::from(good) / self.traffic.jobs.len() as f64,
            ttft_p99_seconds: percentile(99.0, ttfts),
            tpot_p99_seconds: percentile(99.0, tpots),
        }
    }

    /// Yields the cause of each miss.
    fn misses<'a>(&'a self, model: &'a Model, rate: f64) -> impl Iterator<Item = Bottleneck> + 'a {
        model.replay(&self.traffic.jobs, rate).filter_map(move |served| self.miss(&served, rate))
    }

    fn miss(&self, served: &Served, rate: f64) -> Option<Bottleneck> {
        // The replay lasts `jobs.len() / rate` seconds.
        if served.ttft * rate > GROWING_QUEUE * self.traffic.jobs.len() as f64 {
            return Some(served.waited_for);
        }
        let Calibration { ttft, tpot } = self.calibration;
        let deadlines = &self.deadlines[self.traffic.sources[served.index]];
        match deadlines.miss(served.ttft * ttft, served.decoding * tpot)? {
            Miss::LateStart => Some(served.waited_for),
            Miss::SlowTokens => Some(Bottleneck::Decode),
        }
    }
}

/// A wait of over this share of the whole replay shows a growing queue. It is a miss, however loose
/// the objectives are.
const GROWING_QUEUE: f64 = 0.02;

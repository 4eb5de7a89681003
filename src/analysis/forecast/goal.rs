//! A class's objectives, as the deadlines of one request.
//!
//! A search judges about a million answers, so each request's deadlines are worked out once. A test
//! holds them to the verdicts of [`Objectives::judge`]. The model has no stalls, so `max_gap` is
//! left out.

use std::time::Duration;

use super::request::Request;
use crate::meter::slo::Objectives;

/// A goal is what a class promises.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Goal {
    /// `None` if they are not known, as in a log that does not hold them.
    pub objectives: Option<Objectives>,
    pub target: f64,
}

impl Goal {
    pub(super) fn deadlines(&self, request: &Request) -> Deadlines {
        let seconds = |bound: Option<Duration>| bound.map_or(NONE, |bound| bound.as_secs_f64());
        let objectives = self.objectives.unwrap_or_default();
        let ttft = match objectives.ttft_per_1k_input_tokens {
            None => seconds(objectives.ttft),
            Some(per_1k) => {
                let prefill = per_1k.as_secs_f64() * f64::from(request.uncached_input()) / 1000.0;
                objectives.ttft.unwrap_or_default().as_secs_f64() + prefill
            }
        };
        let decoding = match request.work().steps {
            0 => 0.0,
            steps => seconds(objectives.tpot) * f64::from(steps),
        };
        let allowance = 1.0 - self.target;
        if request.streamed {
            return Deadlines { ttft, decoding, total: seconds(objectives.e2e), allowance };
        }
        let total = objectives.e2e.map_or(ttft + decoding, |e2e| e2e.as_secs_f64());
        Deadlines { ttft: NONE, decoding: NONE, total, allowance }
    }
}

/// These are the most seconds that the parts of one request may take.
#[derive(Clone, Copy, Debug)]
pub(super) struct Deadlines {
    pub ttft: f64,
    /// From the first token to the last.
    decoding: f64,
    total: f64,
    /// What this request adds to the number of misses that the targets allow.
    pub allowance: f64,
}

impl Deadlines {
    pub fn miss(&self, ttft: f64, decoding: f64) -> Option<Miss> {
        if ttft > self.ttft {
            Some(Miss::LateStart)
        } else if decoding > self.decoding {
            Some(Miss::SlowTokens)
        } else if ttft + decoding <= self.total {
            None
        } else if ttft > decoding {
            Some(Miss::LateStart)
        } else {
            Some(Miss::SlowTokens)
        }
    }
}

/// This is the part of a request that is to blame for its miss.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Miss {
    LateStart,
    SlowTokens,
}

const NONE: f64 = f64::INFINITY;

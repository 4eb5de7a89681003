//! Forecasts the arrival rate at which a replica will lose its target. Nothing here is random.
//!
//! 1. `sample` works out what else ran during each request.
//! 2. `costs` fits a step's costs to the streams' speeds since the server last changed.
//! 3. `search` checks a `model` with those costs against what was seen, and then replays the
//!    `traffic` through it, faster and faster. A single `flood` is no part of that.
//! 4. `replica` takes those steps, and searches again with a worse model and a better one.

mod costs;
mod flood;
mod linear;
mod model;
mod replica;
mod request;
mod sample;
mod search;
#[cfg(any(test, feature = "internals"))]
pub mod simulation;
#[cfg(test)]
mod tests;
mod traffic;

use std::cmp::Reverse;
use std::fmt;

use enum_map::Enum;
use serde::Serialize;

use crate::analysis::row::Row;
use crate::analysis::statistics::mean;
use crate::base::text;
pub use linear::LinearFit;
pub use model::{ReplicaLimits, WorkModel};
pub use request::{Goal, Request, WhatIf, is_probe};
pub use sample::Sample;

/// Forecasts from the newest of a replica's requests, which may be in any order. `goals` must have
/// an entry for the class of each.
pub fn for_replica(requests: Vec<Request>, goals: &[Goal], limits: ReplicaLimits) -> Forecast {
    replica::forecast(requests, goals, limits, &[])
}

/// Forecasts the rate of one replica, with a range that covers the busiest of those that still run.
/// Their requests come newest first, and are copied for one replica at a time.
pub fn for_replicas<R>(
    replicas: impl Iterator<Item = (ReplicaLimits, R)>,
    goals: &[Goal],
    what_if: &[WhatIf],
) -> Forecast
where
    R: Iterator<Item = Request> + Clone,
{
    let forecast = |(limits, it): (_, R)| replica::forecast(it.collect(), goals, limits, what_if);
    Forecast::join(busiest_running(replicas).into_iter().map(forecast).collect())
}

/// Chooses the replicas to forecast, and puts the busiest first.
fn busiest_running<R>(replicas: impl Iterator<Item = (ReplicaLimits, R)>) -> Vec<(ReplicaLimits, R)>
where
    R: Iterator<Item = Request> + Clone,
{
    let mut replicas: Vec<_> = replicas.collect();
    let answered = |all: &R| all.clone().filter(|it| !it.is_turned_away).take(MAX_REQUESTS);
    let arrivals = |all: &R| answered(all).map(|it| it.arrival);
    let all = || replicas.iter().flat_map(|(_, requests)| arrivals(requests));
    let (start, end) = (all().fold(f64::MAX, f64::min), all().fold(f64::MIN, f64::max));
    // A replica still runs if it had a request in the last tenth of the time.
    replicas.retain(|(_, requests)| arrivals(requests).any(|at| at >= end - (end - start) / 10.0));
    replicas.sort_by_cached_key(|(_, requests)| Reverse(arrivals(requests).count()));
    replicas.truncate(MAX_REPLICAS);
    replicas
}

/// The steady arrival rate at which one replica is expected to lose its target, in requests a
/// second. The names of the fields are those of the report's JSON.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Forecast {
    /// The estimate. It is `None` exactly when `unknown` has a reason.
    pub requests_per_second: Option<f64>,
    /// The rate to plan with. It is given even without an estimate, if only the limits are missing.
    pub low: Option<f64>,
    pub high: Option<f64>,
    /// `low` as a multiple of the rate at which the requests arrived. Where floods keep costing the
    /// target, that is their rate.
    pub headroom: Option<f64>,
    pub limited_by: Option<Bottleneck>,
    pub unknown: Option<Unknown>,
    /// What the model expects at rising rates. It is empty without an estimate.
    #[serde(skip)]
    pub curve: Vec<CurvePoint>,
    /// Known whenever `low` is.
    #[serde(skip)]
    pub work: Option<WorkModel>,
    /// The mean work of the requests that the rates are for, or 0 without a `low`.
    #[serde(skip)]
    pub mean_work: f64,
    #[serde(skip)]
    pub is_cache_unreported: bool,
}

impl Forecast {
    /// One sentence on what to do about `unknown`, or else on what gives way first.
    pub fn explanation(&self) -> &'static str {
        match (self.unknown, self.limited_by) {
            (Some(Unknown::ModelDoesNotFit), _) if self.is_cache_unreported => {
                "The load does not explain the latencies, and the server reports no cached tokens. \
                 Have it report them, and check that it is one replica whose traffic all passes \
                 the tap."
            }
            (None, Some(Bottleneck::KvTokens)) if self.is_cache_unreported => {
                "The KV cache gives way first, but later than this if requests share a prefix: the \
                 server reports no cached tokens."
            }
            (Some(reason), _) => reason.advice(),
            (None, Some(bottleneck)) => bottleneck.symptom(),
            (None, None) => "",
        }
    }

    /// The work that arrives at this rate, in requests like `rows`, as a share of that at `low`.
    pub fn load<'a>(&self, arrival_rate: f64, rows: impl Iterator<Item = &'a Row>) -> Option<f64> {
        let (low, work) = (self.low.filter(|&low| low > 0.0)?, self.work?);
        // While no request ends well, as in a hang, those that arrive count as the usual ones.
        let each = mean(rows.filter_map(|row| work.seconds(row))).unwrap_or(self.mean_work);
        Some(arrival_rate * each / (low * self.mean_work))
    }

    /// Takes the widest range, and the rest from the median estimate. Unless most replicas with
    /// enough traffic have a range, it gives the reason of the busiest, which must be first.
    fn join(forecasts: Vec<Self>) -> Self {
        use Unknown::{TooFewRequests, TooFewStreams};
        let telling = forecasts.iter();
        let telling =
            telling.filter(|it| !matches!(it.unknown, Some(TooFewRequests | TooFewStreams)));
        let (mut known, unknown): (Vec<_>, Vec<_>) = telling.partition(|it| it.low.is_some());
        if known.len() <= unknown.len() {
            let busiest = unknown.into_iter().chain(&forecasts).next();
            return busiest.cloned().unwrap_or(TooFewRequests.into());
        }
        let rate = |forecast: &Self| forecast.requests_per_second.unwrap_or_default();
        known.sort_by(|a, b| rate(a).total_cmp(&rate(b)));
        Self {
            low: known.iter().filter_map(|forecast| forecast.low).reduce(f64::min),
            high: known.iter().try_fold(0.0, |high, forecast| Some(forecast.high?.max(high))),
            headroom: known.iter().filter_map(|forecast| forecast.headroom).reduce(f64::min),
            ..known[(known.len() - 1) / 2].clone()
        }
    }
}

/// The rates and the headroom, as a phrase without a full stop.
impl fmt::Display for Forecast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(range) = text::range(self.low, self.requests_per_second, self.high) else {
            return f.write_str("unknown");
        };
        write!(f, "{range} requests/s for one replica")?;
        match self.headroom {
            Some(times) => write!(f, ", at least {} times the present load", text::number(times)),
            None => Ok(()),
        }
    }
}

impl From<Unknown> for Forecast {
    fn from(reason: Unknown) -> Self {
        Self { unknown: Some(reason), ..Self::default() }
    }
}

/// What the model expects at one arrival rate.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct CurvePoint {
    pub requests_per_second: f64,
    pub attainment: f64,
    pub ttft_p99_seconds: Option<f64>,
    pub tpot_p99_seconds: Option<f64>,
}

/// What gives way first as the load rises.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enum, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Bottleneck {
    Prefill,
    Decode,
    Slots,
    KvTokens,
}

impl Bottleneck {
    fn symptom(self) -> &'static str {
        match self {
            Self::Prefill => {
                "Prefill gives way first: first tokens come late, behind other prompts."
            }
            Self::Decode => "Decoding gives way first: tokens come too slowly.",
            Self::Slots => "The slots give way first: requests wait for a free one.",
            Self::KvTokens => "The KV cache gives way first: requests wait for room in it.",
        }
    }
}

/// Why a forecast has no estimate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Unknown {
    ObjectivesNotGiven,
    TooFewRequests,
    TooFewStreams,
    ServerChanged,
    ModelDoesNotFit,
    MissedAtAnyLoad,
    TurnsRequestsAway,
    LimitsNotDeclared,
    PartOfTraffic,
    ModelsDiffer,
}

impl Unknown {
    fn advice(self) -> &'static str {
        match self {
            Self::ObjectivesNotGiven => {
                "The log does not hold the objectives, so give them with --slo-ttft and \
                 --slo-tpot, or with --config."
            }
            Self::TooFewRequests => {
                "Collect more traffic: it takes 500 answered requests with token counts on one \
                 replica, and more for a target above 99%."
            }
            Self::TooFewStreams => {
                "Only streams show how fast the server runs, so collect 250 streamed \
                 answers of 8 tokens or more."
            }
            Self::ServerChanged => {
                "The server's speed has just changed, so wait for up to 1,500 requests at the new \
                 speed."
            }
            Self::ModelDoesNotFit => {
                "The load does not explain the latencies, so check that the upstream is one \
                 replica, that all its traffic passes the tap, and that its declared limits are \
                 right."
            }
            Self::MissedAtAnyLoad => {
                "Even a nearly idle server would miss the target, so loosen the objectives or use \
                 a faster server."
            }
            Self::TurnsRequestsAway => {
                "Requests are refused or given up at a load that the server could take, so look \
                 for a limit on its rate, its queue or its open requests."
            }
            Self::PartOfTraffic => {
                "Other requests ran on the same replicas, so these alone show no limit: leave out \
                 --where, or choose whole replicas."
            }
            Self::ModelsDiffer => {
                "The replicas serve different models, so choose one with --where model=NAME."
            }
            Self::LimitsNotDeclared => {
                "A limit that was never reached cannot be seen, so declare the server's own with \
                 --slots and --kv-tokens, or with those keys on the upstream."
            }
        }
    }
}

/// A forecast uses at most this many of a replica's requests, the newest.
pub const MAX_REQUESTS: usize = 20_000;
/// Among this many, it looks for floods that recur.
pub const MAX_HISTORY: usize = 10 * MAX_REQUESTS;
/// Each forecast takes time, and more replicas would add little.
const MAX_REPLICAS: usize = 5;

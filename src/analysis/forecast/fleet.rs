//! Makes one forecast from the requests of several replicas of one kind.

use std::cmp::Reverse;

use super::answer::{Forecast, Unknown};
use super::goal::Goal;
use super::model::ReplicaLimits;
use super::replica::for_replica;
use super::request::Request;

/// Forecasts the rate of one replica, with a range that covers the busiest of those that still run.
///
/// Each item yields one replica's requests, in any order. They are copied for one replica at a time.
pub fn for_fleet<R>(
    replicas: impl Iterator<Item = R>,
    goals: &[Goal],
    limits: ReplicaLimits,
) -> Forecast
where
    R: Iterator<Item = Request> + Clone,
{
    let forecast = |requests: R| for_replica(requests.collect(), goals, limits);
    join(busiest_running(replicas).into_iter().map(forecast).collect())
}

/// Forecasts one replica of a fleet in which each has its own limits.
pub fn for_replicas<R>(
    replicas: impl Iterator<Item = (ReplicaLimits, R)>,
    goals: &[Goal],
    what_if: &[super::WhatIf],
) -> Forecast
where
    R: Iterator<Item = Request> + Clone,
{
    let changed = |request| what_if.iter().fold(request, |request, change| change.apply(request));
    let forecast = |(limits, it): (_, R)| for_replica(it.map(changed).collect(), goals, limits);
    join(replicas.take(MAX_REPLICAS).map(forecast).collect())
}

/// Chooses the replicas to forecast, and puts the busiest first.
fn busiest_running<R>(replicas: impl Iterator<Item = R>) -> Vec<R>
where
    R: Iterator<Item = Request> + Clone,
{
    let mut replicas: Vec<_> = replicas.map(|it| (Extent::of(it.clone()), it)).collect();
    let start = replicas.iter().map(|(extent, _)| extent.first).fold(f64::INFINITY, f64::min);
    let end = replicas.iter().map(|(extent, _)| extent.last).fold(f64::NEG_INFINITY, f64::max);
    // A replica still runs if it had a request in the last tenth of the time.
    replicas.retain(|(extent, _)| extent.last >= end - (end - start) / 10.0);
    replicas.sort_by_key(|(extent, _)| Reverse(extent.requests));
    replicas.into_iter().take(MAX_REPLICAS).map(|(_, requests)| requests).collect()
}

/// An extent holds the number of a replica's requests, and the first and the last arrival.
struct Extent {
    requests: usize,
    first: f64,
    last: f64,
}

impl Extent {
    fn of(requests: impl Iterator<Item = Request>) -> Self {
        let mut extent = Self { requests: 0, first: f64::INFINITY, last: f64::NEG_INFINITY };
        for Request { arrival, .. } in requests {
            extent.requests += 1;
            extent.first = extent.first.min(arrival);
            extent.last = extent.last.max(arrival);
        }
        extent
    }
}

/// Takes the widest range, and the rest from the median estimate. If no replica has a range, it gives
/// the reason of the first, which must be the busiest.
fn join(forecasts: Vec<Forecast>) -> Forecast {
    let mut known: Vec<_> = forecasts.iter().filter(|forecast| forecast.low.is_some()).collect();
    if known.is_empty() {
        return forecasts.into_iter().next().unwrap_or(Unknown::TooFewRequests.into());
    }
    let rate = |forecast: &Forecast| forecast.requests_per_second.unwrap_or_default();
    known.sort_by(|a, b| rate(a).total_cmp(&rate(b)));
    Forecast {
        low: known.iter().filter_map(|forecast| forecast.low).reduce(f64::min),
        high: known.iter().try_fold(0.0, |high, forecast| Some(forecast.high?.max(high))),
        ..known[(known.len() - 1) / 2].clone()
    }
}

/// Each forecast takes time, and more replicas would add little.
const MAX_REPLICAS: usize = 5;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::forecast::tests::parts::stream;

    #[test]
    fn the_five_busiest_of_those_with_a_request_in_the_last_tenth_are_chosen() {
        // Each is given by its number of requests and its last arrival. All others arrive at 0.
        let replicas =
            [(3, 100.0), (9, 89.0), (8, 90.0), (2, 95.0), (4, 95.0), (6, 95.0), (5, 95.0)];
        let requests = |(count, last)| {
            (0..count).map(move |index| stream(if index == 1 { last } else { 0.0 }, 1.0, 1.0))
        };
        let chosen = busiest_running(replicas.into_iter().map(requests));
        assert_eq!(chosen.into_iter().map(Iterator::count).collect::<Vec<_>>(), [8, 6, 5, 4, 3]);
    }

    #[test]
    fn a_fleet_has_the_widest_range_and_the_lower_median() {
        let known = |low, estimate, high| Forecast {
            low: Some(low),
            requests_per_second: Some(estimate),
            high,
            ..Forecast::default()
        };
        let mut forecasts = vec![
            Unknown::ServerChanged.into(),
            known(2.0, 5.0, Some(9.0)),
            known(1.0, 6.0, Some(7.0)),
            known(3.0, 4.0, Some(8.0)),
        ];
        assert_eq!(join(forecasts.clone()), known(1.0, 5.0, Some(9.0)));
        forecasts.push(known(2.0, 3.0, None));
        assert_eq!(join(forecasts), known(1.0, 4.0, None));

        let unknown = [Unknown::ServerChanged, Unknown::TooFewStreams].map(Forecast::from);
        assert_eq!(join(unknown.into()), Unknown::ServerChanged.into());
    }
}

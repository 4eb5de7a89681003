//! Turns rates into the hardware, money and time that they imply.

use serde::Serialize;

use super::Questions;
use crate::analysis::capacity::{Capacity, CapacityBound};
use crate::analysis::forecast::{Forecast, WhatIf};
use crate::analysis::statistics::{Rates, ratio};

/// Each part is present only if it was asked for. An outdated capacity counts as none.
#[derive(Debug, Serialize)]
pub struct Sizing {
    pub per_accelerator: Option<PerAccelerator>,
    pub cost: Option<Cost>,
    pub demand: Option<Demand>,
    pub batch: Option<BatchEstimate>,
}

/// What is known of one replica.
pub(super) struct Replica<'a> {
    /// Its throughput and goodput, unless other requests ran on it too.
    pub served: Option<[Rates; 2]>,
    pub capacity: Option<&'a Capacity>,
    pub forecast: &'a Forecast,
    /// The mean input and output tokens of a request.
    pub lengths: [Option<f32>; 2],
}

impl Sizing {
    pub(super) fn new(questions: &Questions, mut replica: Replica<'_>) -> Self {
        let Questions { accelerators, cost_per_hour: hourly, .. } = *questions;
        replica.capacity = replica.capacity.filter(|capacity| !capacity.outdated);
        let capacity = replica.capacity.map(|capacity| capacity.rates);
        let [throughput, goodput] = [0, 1].map(|index| replica.served.map(|both| both[index]));

        let per_accelerator = accelerators.map(|count| {
            let each = |rates: Option<Rates>| Some(rates?.times(1.0 / count));
            PerAccelerator {
                accelerators_per_replica: count,
                throughput: each(throughput),
                goodput: each(goodput),
                capacity: each(capacity),
            }
        });
        let cost = hourly.map(|hourly| {
            let of_million =
                |rates: Option<Rates>| ratio(hourly * 1e6, rates?.output_tokens_per_second * HOUR);
            Cost {
                per_replica_hour: hourly,
                per_million_output_tokens: of_million(throughput),
                per_million_good_output_tokens: of_million(goodput),
                per_million_output_tokens_at_capacity: of_million(capacity),
            }
        });
        let batch = questions.batch.map(|requests| {
            let seconds = capacity.map(|capacity| requests as f64 / capacity.requests_per_second);
            BatchEstimate {
                requests,
                seconds,
                cost: product(seconds, hourly.map(|hourly| hourly / HOUR)),
            }
        });
        let demand = questions.demand.map(|rate| Demand::new(rate, questions, &replica));
        Self { per_accelerator, cost, demand, batch }
    }
}

/// One replica's rates, divided by its number of accelerators.
#[derive(Debug, Serialize)]
pub struct PerAccelerator {
    pub accelerators_per_replica: f64,
    pub throughput: Option<Rates>,
    pub goodput: Option<Rates>,
    pub capacity: Option<Rates>,
}

/// Output tokens bear a replica's whole cost, idle time included.
#[derive(Debug, Serialize)]
pub struct Cost {
    pub per_replica_hour: f64,
    pub per_million_output_tokens: Option<f64>,
    pub per_million_good_output_tokens: Option<f64>,
    pub per_million_output_tokens_at_capacity: Option<f64>,
}

/// What it takes to serve a rate.
#[derive(Debug, Serialize)]
pub struct Demand {
    pub requests_per_second: f64,
    pub input_tokens_per_second: Option<f64>,
    pub output_tokens_per_second: Option<f64>,
    pub replicas: Option<u64>,
    pub basis: Option<Basis>,
    /// The rate that `basis` gives.
    pub requests_per_second_per_replica: Option<f64>,
    /// By the forecast's `low`, even where a measured capacity is lower.
    pub replicas_by_forecast: Option<u64>,
    pub accelerators: Option<f64>,
    pub cost_per_hour: Option<f64>,
}

impl Demand {
    fn new(rate: f64, questions: &Questions, replica: &Replica<'_>) -> Self {
        // A capacity was measured with the logged lengths, so it says nothing of others.
        let capacity = replica.capacity.filter(|_| questions.what_if.is_empty());
        let low =
            replica.forecast.requests_per_second.and(replica.forecast.low).filter(|&it| it > 0.0);
        let is_binding = |capacity: &&Capacity| {
            let is_lower = |low| capacity.rates.requests_per_second < low;
            // A failure beyond the forecast's whole range says nothing against it.
            let failed_and_high = capacity.failed_at_requests_per_second.zip(replica.forecast.high);
            let is_telling = capacity.bound == CapacityBound::Measured
                && failed_and_high.is_none_or(|(failed, high)| failed < high);
            low.is_none_or(|low| is_telling && is_lower(low))
        };
        let capacity = capacity.filter(is_binding);
        let (basis, each, lengths) = match capacity {
            Some(it) => (
                Basis::Capacity,
                Some(it.rates.requests_per_second),
                [it.mean_input_tokens, it.mean_output_tokens],
            ),
            None => (Basis::Forecast, low, replica.lengths),
        };
        let [mut input, mut output] = [rate; 2];
        for change in &questions.what_if {
            match change {
                WhatIf::Input(factor) => input *= factor,
                WhatIf::Output(factor) => output *= factor,
                WhatIf::Cached(_) => {}
            }
        }
        // The factor keeps a rounding error from adding a whole replica.
        let needed = |each: Option<f64>| Some((ratio(rate, each?)? * (1.0 - 1e-9)).ceil());
        let replicas = needed(each);
        Self {
            requests_per_second: rate,
            input_tokens_per_second: lengths[0].map(|mean| f64::from(mean) * input),
            output_tokens_per_second: lengths[1].map(|mean| f64::from(mean) * output),
            replicas: replicas.map(|replicas| replicas as u64),
            basis: replicas.and(Some(basis)),
            requests_per_second_per_replica: each,
            replicas_by_forecast: needed(low).map(|replicas| replicas as u64),
            accelerators: product(replicas, questions.accelerators),
            cost_per_hour: product(replicas, questions.cost_per_hour),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Basis {
    Forecast,
    Capacity,
}

/// What a number of requests take on one replica that runs at its capacity.
#[derive(Debug, Serialize)]
pub struct BatchEstimate {
    pub requests: u64,
    pub seconds: Option<f64>,
    pub cost: Option<f64>,
}

fn product(a: Option<f64>, b: Option<f64>) -> Option<f64> {
    Some(a? * b?)
}

pub(super) const HOUR: f64 = 3600.0;

#[cfg(test)]
mod tests {
    use super::*;

    /// The demand of 40 requests a second, where 4 have held and the forecast goes up to 12.
    fn demand(low: f64, failed_at: Option<f64>) -> (Option<u64>, Option<Basis>) {
        let capacity = Capacity {
            rates: Rates {
                requests_per_second: 4.0,
                input_tokens_per_second: 400.0,
                output_tokens_per_second: 80.0,
            },
            bound: failed_at.map_or(CapacityBound::AtLeast, |_| CapacityBound::Measured),
            requests: 1000,
            stretches: 5,
            mean_input_tokens: Some(100.0),
            mean_output_tokens: Some(20.0),
            failed_at_requests_per_second: failed_at,
            outdated: false,
            outdated_since: None,
        };
        let [low, requests_per_second, high] = [low, 10.0, 12.0].map(Some);
        let forecast = &Forecast { requests_per_second, low, high, ..Forecast::default() };
        let replica =
            Replica { served: None, capacity: Some(&capacity), forecast, lengths: [None; 2] };
        let found = Demand::new(40.0, &Questions::default(), &replica);
        (found.replicas, found.basis)
    }

    #[test]
    fn a_low_of_zero_leaves_the_demand_to_the_capacity() {
        assert_eq!(demand(8.0, None), (Some(5), Some(Basis::Forecast)));
        assert_eq!(demand(0.0, None), (Some(10), Some(Basis::Capacity)));
    }

    #[test]
    fn a_flood_far_above_the_forecast_does_not_make_the_quiet_rate_the_limit() {
        assert_eq!(demand(8.0, Some(7.0)), (Some(10), Some(Basis::Capacity)));
        assert_eq!(demand(8.0, Some(30.0)), (Some(5), Some(Basis::Forecast)));
    }
}

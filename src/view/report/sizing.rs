//! Turns rates into the hardware, money and time that they imply.

use serde::Serialize;

use super::args::SizingArgs;
use crate::analysis::capacity::{Capacity, Rates, Statistics, ratio};
use crate::config;

/// A sizing holds the answers about hardware and cost. Each part is present only if its flag or key
/// was given, and a figure that needs a capacity is `None` without one.
#[derive(Debug, Serialize)]
pub struct Sizing {
    pub per_accelerator: Option<PerAccelerator>,
    pub cost: Option<Cost>,
    pub demand: Option<Demand>,
    pub batch: Option<Batch>,
}

/// These are one replica's rates, divided by its number of accelerators.
#[derive(Debug, Serialize)]
pub struct PerAccelerator {
    pub accelerators_per_replica: f64,
    pub throughput: Rates,
    pub goodput: Rates,
    pub capacity: Option<Rates>,
}

/// This is the cost of output tokens, which bear a replica's whole cost, idle time included.
#[derive(Debug, Serialize)]
pub struct Cost {
    pub per_replica_hour: f64,
    pub per_million_output_tokens: Option<f64>,
    pub per_million_good_output_tokens: Option<f64>,
    pub per_million_output_tokens_at_capacity: Option<f64>,
}

/// This is what it takes to serve the rate that `--demand` gives.
#[derive(Debug, Serialize)]
pub struct Demand {
    pub requests_per_second: f64,
    pub input_tokens_per_second: Option<f64>,
    pub output_tokens_per_second: Option<f64>,
    pub replicas: Option<u64>,
    /// By the forecast's `low`. The other figures go by the measured capacity.
    pub replicas_by_forecast: Option<u64>,
    pub accelerators: Option<f64>,
    pub cost_per_hour: Option<f64>,
}

/// This is what the requests of `--batch` take on one replica that runs at its capacity.
#[derive(Debug, Serialize)]
pub struct Batch {
    pub requests: u64,
    pub seconds: Option<f64>,
    pub cost: Option<f64>,
}

impl Sizing {
    pub fn new(
        args: &SizingArgs,
        configured: Option<&config::Upstream>,
        statistics: &Statistics,
        mean_replicas: f64,
        capacity: Option<&Capacity>,
        forecast_low: Option<f64>,
    ) -> Self {
        let accelerators = args.accelerators.or_else(|| configured?.accelerators);
        let hourly = args.cost_per_hour.or_else(|| configured?.cost_per_hour);
        let [throughput, goodput] =
            [statistics.throughput, statistics.goodput].map(|all| all.times(1.0 / mean_replicas));
        let capacity = capacity.map(|capacity| capacity.rates);

        let per_accelerator = accelerators.map(|count| PerAccelerator {
            accelerators_per_replica: count,
            throughput: throughput.times(1.0 / count),
            goodput: goodput.times(1.0 / count),
            capacity: capacity.map(|capacity| capacity.times(1.0 / count)),
        });
        let cost = hourly.map(|hourly| {
            let of_million =
                |rates: Rates| ratio(hourly * 1e6, rates.output_tokens_per_second * HOUR);
            Cost {
                per_replica_hour: hourly,
                per_million_output_tokens: of_million(throughput),
                per_million_good_output_tokens: of_million(goodput),
                per_million_output_tokens_at_capacity: capacity.and_then(of_million),
            }
        });
        let demand = args.demand.map(|rate| {
            let load = capacity.map(|capacity| rate / capacity.requests_per_second);
            let tokens = capacity.zip(load).map(|(capacity, load)| capacity.times(load));
            // The factor keeps a rounding error from adding a whole replica.
            let replicas = load.map(|load| (load * (1.0 - 1e-9)).ceil());
            Demand {
                requests_per_second: rate,
                input_tokens_per_second: tokens.map(|tokens| tokens.input_tokens_per_second),
                output_tokens_per_second: tokens.map(|tokens| tokens.output_tokens_per_second),
                replicas: replicas.map(|replicas| replicas as u64),
                replicas_by_forecast: forecast_low
                    .and_then(|low| ratio(rate, low))
                    .map(|load| load.ceil() as u64),
                accelerators: product(replicas, accelerators),
                cost_per_hour: product(replicas, hourly),
            }
        });
        let batch = args.batch.map(|requests| {
            let seconds = capacity.map(|capacity| requests as f64 / capacity.requests_per_second);
            Batch { requests, seconds, cost: product(seconds, hourly.map(|hourly| hourly / HOUR)) }
        });
        Self { per_accelerator, cost, demand, batch }
    }
}

fn product(a: Option<f64>, b: Option<f64>) -> Option<f64> {
    Some(a? * b?)
}

pub const HOUR: f64 = 3600.0;

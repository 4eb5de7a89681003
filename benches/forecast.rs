//! Measures the forecast's error on random simulated servers, with and without a cost that sets in
//! only at large batches. Run it with `cargo bench --features internals --bench forecast`.

use fastrand::Rng;
use tokentap::internals::analysis::forecast::simulation::{HiddenCost, Scenario, between};
use tokentap::internals::analysis::forecast::{Forecast, for_replica};
use tokentap::internals::analysis::statistics::median;

fn main() {
    println!(
        "| Servers | Load | Median error | Covered | `low` too high | Median `low` | Worst `low` | Unknown |"
    );
    println!("|---|---|---|---|---|---|---|---|");
    for (name, servers) in servers() {
        for load in [0.3, 0.5, 0.7, 0.9] {
            let forecast = |(seed, &(scenario, truth)): (u64, &(Scenario, f64))| {
                let log = scenario.log(load * truth, 5000, seed);
                Shares::new(&for_replica(log, &[scenario.goal()], scenario.limits()), truth)
            };
            let known: Vec<_> = (1..).zip(&servers).filter_map(forecast).collect();
            println!("| {name} | {:.0}% | {} |", 100.0 * load, summary(&known));
        }
    }
}

/// Returns three sets of servers, each server with its true capacity.
fn servers() -> [(&'static str, Vec<(Scenario, f64)>); 3] {
    let mut rng = Rng::with_seed(1);
    let (mut plain, mut jumps, mut ramps) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..SERVERS {
        let scenario = Scenario::random(&mut rng);
        let truth = scenario.true_capacity();
        plain.push((scenario, truth));

        // The cost sets in around the mean batch at the capacity, so that it lowers the capacity.
        let log = scenario.log(truth, 5000, 0);
        let seconds = log.iter().map(|request| f64::from(request.duration)).sum::<f64>();
        let above = (between(0.6, 1.3, &mut rng) * truth * seconds / 5000.0).ceil() as usize;
        for (servers, cost) in [
            (&mut jumps, HiddenCost::Jump { above, factor: between(1.2, 1.6, &mut rng) }),
            (&mut ramps, HiddenCost::Ramp { above, share: between(0.4, 1.0, &mut rng) }),
        ] {
            let scenario = Scenario { hidden_cost: Some(cost), ..scenario };
            servers.push((scenario, scenario.true_capacity()));
        }
    }
    [("Plain", plain), ("With a jump", jumps), ("With a ramp", ramps)]
}

/// A forecast's rates as shares of the true capacity.
struct Shares {
    low: f64,
    estimate: f64,
    high: f64,
}

impl Shares {
    fn new(forecast: &Forecast, truth: f64) -> Option<Self> {
        Some(Self {
            low: forecast.low? / truth,
            estimate: forecast.requests_per_second? / truth,
            high: forecast.high? / truth,
        })
    }
}

fn summary(known: &[Shares]) -> String {
    let error = median(known.iter().map(|shares| (shares.estimate - 1.0).abs()));
    let covered = known.iter().filter(|shares| shares.low <= 1.0 && shares.high >= 1.0).count();
    format!(
        "{:.1}% | {covered} | {} | {:.2} | {:.2} | {}",
        100.0 * error.unwrap_or(f64::NAN),
        known.iter().filter(|shares| shares.low > 1.0).count(),
        median(known.iter().map(|shares| shares.low)).unwrap_or(f64::NAN),
        known.iter().map(|shares| shares.low).fold(0.0, f64::max),
        SERVERS - known.len(),
    )
}

const SERVERS: usize = 30;

//! Counts the findings of `tokentap compare` on random simulated servers whose true change is known.
//! Run it with `cargo bench --features internals --bench compare`.

use fastrand::Rng;
use tokentap::internals::analysis::compare::{Comparison, Finding, Observations};
use tokentap::internals::analysis::forecast::simulation::Scenario;

/// Each case has its name, and how the second side differs: its slowness, its load as a share of
/// the first side's capacity, and the length of its prompts. The first side runs at a half.
const CASES: [(&str, f64, f64, f64); 8] = [
    ("Nothing changed", 1.0, 0.5, 1.0),
    ("Only the load rose, to 80%", 1.0, 0.8, 1.0),
    ("Only the load fell, to 25%", 1.0, 0.25, 1.0),
    ("Only the prompts doubled, at 35%", 1.0, 0.35, 2.0),
    ("10% slower", 1.1, 0.5, 1.0),
    ("10% slower, at 25%", 1.1, 0.25, 1.0),
    ("20% slower", 1.2, 0.5, 1.0),
    ("20% slower, at 25%", 1.2, 0.25, 1.0),
];
const SERVERS: usize = 30;

fn main() {
    let mut rng = Rng::with_seed(2);
    let servers = [(); SERVERS].map(|()| Scenario::random(&mut rng));
    let servers = servers.map(|server| (server, server.true_capacity()));
    for requests in [500, 3000] {
        println!("\n{requests} requests on each side\n");
        println!("| After | Slower | Same | Faster | Unknown | Worst TTFT | Worst TPOT |");
        println!("|---|---|---|---|---|---|---|");
        for (name, slowness, load, longer) in CASES {
            let mut observe = |server: Scenario, rate| {
                Observations::of_replica(&server.log(rate, requests, rng.u64(..)))
            };
            let found = servers.map(|(server, capacity)| {
                let changed = Scenario { input: server.input * longer, ..server.slowed(slowness) };
                let before = observe(server, 0.5 * capacity);
                Comparison::of_speed(&before, &observe(changed, load * capacity), 0.05)
            });
            println!("| {name} | {} |", summary(&found, slowness));
        }
    }
}

/// How often each finding was given, and the greatest error of each ratio.
fn summary(found: &[Comparison], truth: f64) -> String {
    let counts = [Finding::Slower, Finding::Same, Finding::Faster, Finding::Unknown]
        .map(|finding| found.iter().filter(|it| it.finding == finding).count().to_string());
    let worst = |which: usize| {
        let changes = found.iter().filter_map(|it| [it.ttft, it.tpot][which]);
        let errors = changes.map(|change| (change.ratio / truth - 1.0).abs());
        format!("{:.1}%", 100.0 * errors.fold(0.0, f64::max))
    };
    format!("{} | {} | {}", counts.join(" | "), worst(0), worst(1))
}

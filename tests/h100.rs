//! The forecast from light traffic on a real GPU, against what the same server then held.
//! `docs/evidence.md` describes the two runs, and has the figures that `--nocapture` prints.

use std::io::Write;
use std::process::{Command, Stdio};

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

#[test]
fn a_dense_model() {
    check("chat", 462_944, &[(500, 20), (500, 30), (1000, 40), (500, 50)]);
}

#[test]
fn a_mixture_of_experts() {
    check("experts", 152_784, &[(500, 55), (500, 60), (500, 70), (1000, 100), (250, 100)]);
}

/// The objectives are a TTFT and a TPOT in milliseconds.
fn check(run: &str, kv_tokens: u32, objectives: &[(u32, u32)]) {
    let path = format!("{}/tests/data/h100/{run}.csv.zst", env!("CARGO_MANIFEST_DIR"));
    let text = zstd::Decoder::new(std::fs::File::open(path).unwrap()).unwrap();
    let rows = csv::Reader::from_reader(text).into_deserialize();
    let requests: Vec<Request> = rows.map(Result::unwrap).collect();
    let stages: Vec<_> = requests.chunk_by(|a, b| a.rate == b.rate).collect();
    for &(ttft, tpot) in objectives {
        let truth = true_capacity(&stages, ttft.into(), tpot.into());
        let flags = format!("--slo-ttft={ttft}ms --slo-tpot={tpot}ms --kv-tokens={kv_tokens}");
        let found = forecast(stages[0], &flags);
        let [low, estimate, high] =
            ["low", "requests_per_second", "high"].map(|rate| found[rate].as_f64().unwrap());
        println!("| {run} | {ttft}, {tpot} | {truth:.1} | {low:.1} | {estimate:.1} | {high:.1} |");
        assert!((0.53..0.8).contains(&(low / truth)) && truth < high);
        assert!((estimate / truth - 1.0).abs() < 0.12);
    }
}

/// One request of the tap's log, with the rate of its stage. Times are in seconds.
#[derive(Deserialize)]
struct Request {
    rate: f64,
    arrival: f64,
    ttft: f64,
    duration: f64,
    input: u32,
    output: u32,
}

/// The rate between two stages at which the p99 of the worse ratio to an objective passes 1.
fn true_capacity(stages: &[&[Request]], ttft_ms: f64, tpot_ms: f64) -> f64 {
    let strain = |stage: &[Request]| {
        let tpot = |it: &Request| (it.duration - it.ttft) / f64::from(it.output.max(2) - 1);
        let ratio = |it: &Request| 1000.0 * (it.ttft / ttft_ms).max(tpot(it) / tpot_ms);
        let mut ratios: Vec<_> = stage.iter().map(ratio).collect();
        ratios.sort_by(f64::total_cmp);
        ratios[(99 * ratios.len()).div_ceil(100) - 1].ln()
    };
    let failed = stages.iter().position(|stage| strain(stage) > 0.0).unwrap();
    let (held, failed) = (stages[failed - 1], stages[failed]);
    held[0].rate + (failed[0].rate - held[0].rate) * strain(held) / (strain(held) - strain(failed))
}

fn forecast(requests: &[Request], flags: &str) -> Value {
    let mut report = Command::new(env!("CARGO_BIN_EXE_tokentap"))
        .args("report - --format=json --slots=1024 --slo-target=0.99".split(' '))
        .args(flags.split(' '))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    for request in requests {
        let time = Timestamp::from_microsecond(((1.8e9 + request.arrival) * 1e6) as i64).unwrap();
        let line = json!({
            "v": 1, "time": time, "upstream": "a", "outcome": "completed", "verdict": "good",
            "streamed": true, "ttft_seconds": request.ttft, "duration_seconds": request.duration,
            "elapsed_seconds": request.duration, "input_tokens": request.input,
            "cached_input_tokens": 0, "output_tokens": request.output,
        });
        report.stdin.as_ref().unwrap().write_all(format!("{line}\n").as_bytes()).unwrap();
    }
    drop(report.stdin.take());
    let report: Value = serde_json::from_slice(&report.wait_with_output().unwrap().stdout).unwrap();
    report["upstreams"][0]["forecast"].clone()
}

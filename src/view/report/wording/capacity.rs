//! The capacity and the load curve, in words.

use super::{Block, cells, figure, plural};
use crate::analysis::capacity::{Capacity, CapacityBound, NoCapacity, Quantity, Rates};
use crate::base::text::{count, duration, number, or_absent, percent};
use crate::view::report::analysis::UpstreamReport;
use crate::view::report::curve::{LoadCurve, LoadLevel};

pub fn capacity(upstream: &UpstreamReport) -> Vec<Block> {
    let found = upstream.capacity.iter().map(found_capacity);
    found.chain(upstream.no_capacity.iter().map(no_capacity)).collect()
}

/// The capacity's rate, after `at_least` if it is only a lower bound, or after "was" if outdated.
pub fn capacity_rate(capacity: &Capacity, at_least: &str) -> String {
    let rate = number(capacity.rates.requests_per_second);
    match capacity.bound {
        _ if capacity.outdated => format!("was {rate}"),
        CapacityBound::AtLeast => format!("{at_least} {rate}"),
        CapacityBound::Measured => rate,
    }
}

fn found_capacity(capacity: &Capacity) -> Block {
    let at_least = if capacity.bound == CapacityBound::AtLeast { "at least " } else { "" };
    let failed_at = capacity.failed_at_requests_per_second.map(number);
    let bound = match (capacity.bound, failed_at) {
        (CapacityBound::Measured, Some(rate)) => {
            format!("measured: higher loads failed, the lowest of them at {rate} requests/s")
        }
        (_, Some(rate)) => {
            format!("not found: {rate} requests/s failed, which is too close to tell from chance")
        }
        (_, None) => "not found: no higher load was seen to fail".into(),
    };
    let [input, output] = [capacity.mean_input_tokens, capacity.mean_output_tokens]
        .map(|mean| figure(Quantity::InputTokens, mean));
    let stretches = if capacity.stretches == 1 { "stretch" } else { "stretches" };
    Block::Facts(vec![
        (
            if capacity.outdated { "One replica held" } else { "One replica holds" },
            format!("{at_least}{}", in_words(capacity.rates)),
        ),
        ("Its limit is", bound),
        ("For requests of", format!("{input} input and {output} output tokens on average")),
        (
            "Resting on",
            format!(
                "{} in {} {stretches} that held",
                plural(capacity.requests, "request"),
                count(capacity.stretches)
            ),
        ),
    ])
}

fn no_capacity(reason: &NoCapacity) -> Block {
    let why = match *reason {
        NoCapacity::TooLittleTraffic { needed, seen } => {
            let requests = needed.requests.saturating_add(1).saturating_sub(seen.requests) as u64;
            let mut lacking = Vec::new();
            if requests > 0 {
                lacking.push(plural(requests, "more request"));
            }
            if seen.seconds < needed.seconds {
                lacking.push(format!("{} more", duration(needed.seconds - seen.seconds)));
            }
            format!(
                "It takes over {} judged requests in at least {} from one instance, and the \
                 busiest has {} in {}: log at least {}.",
                count(needed.requests as u64),
                duration(needed.seconds),
                count(seen.requests as u64),
                duration(seen.seconds),
                lacking.join(" and ")
            )
        }
        NoCapacity::NoneHeld { missed, fell_behind, unsure, lowest_requests_per_second } => {
            let findings = [
                (missed, "missed the target"),
                (fell_behind, "had a growing queue"),
                (unsure, "met the target so narrowly that it may have been luck"),
            ]
            .into_iter()
            .filter(|&(stretches, _)| stretches > 0)
            .map(|(stretches, finding)| format!("{} {finding}", count(stretches)));
            format!(
                "No stretch of traffic held, down to {} requests/s: {}. Log a lower load, or try \
                 looser objectives with the --slo-* flags.",
                number(lowest_requests_per_second),
                findings.collect::<Vec<_>>().join(", ")
            )
        }
    };
    Block::Note(format!("This log cannot tell a capacity. {why}"))
}

/// A note on how the load curve was made.
pub fn curve_method(curve: &LoadCurve) -> Block {
    let stretches = format!(
        "stretches of at least {} and {}",
        plural(curve.stretch.requests as u64, "request"),
        duration(curve.stretch.seconds)
    );
    Block::Note(if curve.levels.is_empty() {
        "There are too few judged requests for a load curve.".into()
    } else if curve.rough {
        format!("Rough: requests a second, from {stretches}, too short to show that a load holds.")
    } else {
        format!("Requests a second on one replica, from {stretches}.")
    })
}

pub fn curve(curve: &LoadCurve) -> Option<Block> {
    let header = "Offered,Throughput,Goodput,Tokens/s,Attainment,TTFT p99,TPOT p99,\
                  Errors,Waiting,Count,Held";
    let row = |LoadLevel { point, stretches, stretches_held, .. }: &LoadLevel| {
        vec![
            number(point.offered_requests_per_second),
            number(point.throughput.requests_per_second),
            number(point.goodput.requests_per_second),
            number(point.throughput.output_tokens_per_second),
            or_absent(point.attainment, percent),
            figure(Quantity::Ttft, point.ttft_seconds.p99),
            figure(Quantity::Tpot, point.tpot_seconds.p99),
            count(point.errors),
            format!("{:.1}", point.mean_waiting),
            count(point.requests),
            or_absent(*stretches_held, |held| format!("{}/{}", count(held), count(*stretches))),
        ]
    };
    let rows = [cells(header.split(','))].into_iter().chain(curve.levels.iter().map(row));
    (!curve.levels.is_empty()).then(|| Block::Table(rows.collect()))
}

fn in_words(rates: Rates) -> String {
    format!(
        "{} requests/s, with {} input and {} output tokens/s",
        number(rates.requests_per_second),
        number(rates.input_tokens_per_second),
        number(rates.output_tokens_per_second)
    )
}

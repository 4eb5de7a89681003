//! The first round on a virtual clock, which is the same on any machine.

use std::collections::VecDeque;
use std::time::Duration;

use super::batching::BatchEngine;
use super::load::{HEAVY, Order, Schedule, Stage};
use super::server;
use super::table::{Trial, review};
use crate::analysis::forecast::{Forecast, Goal, ReplicaLimits, Request, for_replica};
use crate::meter::slo::Preset;

#[test]
fn the_forecast_comes_while_the_load_is_below_it_and_then_comes_true() {
    let requests = first_round(|_| true);
    // The tap looks once a second for the 500 requests that it needs.
    for count in [500, 600, 1_100] {
        let forecast = forecast(&requests[..count]);
        let ready = end(&requests[count]) + FITTING_SECONDS;
        let made_in = stages().position(|stage| ready < stage.span.end.as_secs_f64()).unwrap();
        let trials = trials(&requests);
        let said = review(&forecast, made_in, &trials);
        assert!(trials[made_in].offered < forecast.low.unwrap(), "{said}");
        assert!(said.ends_with("came true."), "{said}");
    }
}

#[test]
fn a_forecast_from_the_whole_round_agrees_with_it_too() {
    let requests = first_round(|_| true);
    let said = review(&forecast(&requests), 0, &trials(&requests));
    assert!(!said.contains("too") && !said.contains("unknown"), "{said}");
}

#[test]
fn a_round_is_healthy_for_two_thousand_requests_and_ends_overloaded() {
    let requests = first_round(|_| true);
    assert!(requests[..2_000].iter().all(is_good));
    assert!(!requests[requests.len() - 500..].iter().any(is_good));
}

#[test]
fn without_the_long_prompts_nothing_misses() {
    assert!(first_round(|order| order.tenant != HEAVY).iter().all(is_good));
}

/// The time that a debug build is allowed for a forecast.
const FITTING_SECONDS: f64 = 3.0;

fn forecast(requests: &[Request]) -> Forecast {
    let goal = Goal { objectives: Some(Preset::MlperfInteractive.objectives()), target: 0.99 };
    for_replica(requests.to_vec(), &[goal], server::LIMITS.over(ReplicaLimits::default()))
}

fn stages() -> impl Iterator<Item = Stage> {
    Schedule::new(None).stages().take_while(|stage| !stage.is_rest)
}

/// Returns the requests in the order of their ends.
fn first_round(is_sent: impl Fn(&Order) -> bool) -> Vec<Request> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut orders = VecDeque::new();
    for stage in stages() {
        for arrival in stage.arrivals(&mut random) {
            orders.push_back((arrival, Order::random(&mut random)));
        }
    }
    orders.retain(|(_, order)| is_sent(order));

    let (mut engine, mut now, mut requests) = (BatchEngine::new(), Duration::ZERO, Vec::new());
    loop {
        while let Some((at, order)) = orders.pop_front_if(|(at, _)| *at <= now) {
            assert!(engine.submit(at, order.input_tokens, order.output_tokens, at));
        }
        let Some(length) = engine.begin_step(now) else {
            let Some(&(next, _)) = orders.front() else { return requests };
            now = next;
            continue;
        };
        now += length;
        engine.end_step(now, |job| {
            if job.is_finished() {
                requests.push(Request {
                    arrival: job.client.as_secs_f64(),
                    ttft: Some((job.queue + job.prefill).as_secs_f32()),
                    duration: (now - job.client).as_secs_f32(),
                    input: job.input_tokens,
                    output: job.generated,
                    streamed: true,
                    ..Request::default()
                });
            }
            true
        });
    }
}

/// Judges each stage by the requests that ended in it.
fn trials(requests: &[Request]) -> Vec<Trial> {
    let trial = |Stage { span, rate, .. }| {
        let span = span.start.as_secs_f64()..span.end.as_secs_f64();
        let ended = requests.iter().filter(|request| span.contains(&end(request)));
        let misses = ended.clone().filter(|request| !is_good(request)).count();
        Trial { offered: rate, has_held: 100 * misses <= ended.count() }
    };
    stages().map(trial).collect()
}

fn end(request: &Request) -> f64 {
    request.arrival + f64::from(request.duration)
}

fn is_good(request: &Request) -> bool {
    let ttft = request.ttft.unwrap();
    ttft <= 0.5 && (request.duration - ttft) / (request.output - 1) as f32 <= 0.03
}

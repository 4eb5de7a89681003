//! Each step of the forecast alone, on requests whose answer can be worked out by hand.

use std::time::Duration;

use serde_json::json;

use crate::analysis::forecast::costs::{Costs, Step, first_after_change};
use crate::analysis::forecast::model::{Job, Model};
use crate::analysis::forecast::request::{Miss, Shared};
use crate::analysis::forecast::sample::Batch;
use crate::analysis::forecast::search::{Bracket, Calibration, Search};
use crate::analysis::forecast::simulation::Scenario;
use crate::analysis::forecast::traffic::Traffic;
use crate::analysis::forecast::*;
use crate::analysis::row::NameIds;
use crate::meter::slo::Objectives;

/// A stream with 8 steps after its first token.
pub fn stream(arrival: f64, ttft: f32, tpot: f32) -> Request {
    Request {
        arrival: 1000.0 + arrival,
        ttft: Some(ttft),
        duration: ttft + 8.0 * tpot,
        input: 100,
        output: 9,
        streamed: true,
        ..Request::default()
    }
}

/// Streams that never meet, in runs of a count, the seconds between arrivals, and a TPOT.
pub fn lone_streams(ttft: f32, runs: &[(usize, f64, f32)]) -> Vec<Request> {
    let mut requests = Vec::new();
    let mut arrival = 0.0;
    for &(count, gap, tpot) in runs {
        for _ in 0..count {
            requests.push(stream(arrival, ttft, tpot));
            arrival += gap;
        }
    }
    requests
}

pub fn goal(ttft: f64, tpot: f64) -> Goal {
    let [ttft, tpot] = [ttft, tpot].map(|seconds| Some(Duration::from_secs_f64(seconds)));
    Goal { objectives: Some(Objectives { ttft, tpot, ..Objectives::default() }), target: 0.99 }
}

/// A model whose every step takes this long.
fn model(seconds: f64, slots: Option<u32>) -> Model {
    let limits = ReplicaLimits { slots, kv_tokens: None };
    Model::new(Costs::linear(seconds, 0.0, 0.0, 0.0), limits, Shared::Prefix(0))
}

fn traffic(requests: &[Request]) -> Traffic {
    Traffic::new(requests, &[], |request| request.input.into()).unwrap()
}

/// The row of a completed request, with these fields added.
fn row(fields: serde_json::Value) -> Row {
    let mut line = json!({
        "v": 1, "time": "2026-01-01T00:00:00Z", "upstream": "a", "outcome": "completed",
        "verdict": "good", "duration_seconds": 1, "elapsed_seconds": 1, "streamed": true,
        "input_tokens": 5, "output_tokens": 9,
    });
    line.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    let record: crate::meter::record::Record = serde_json::from_value(line).unwrap();
    Row::new(&record, record.verdict, NameIds::default())
}

#[test]
fn only_text_with_both_counts_that_is_no_probe_is_replayed() {
    for (fields, is_taken) in [
        (json!({}), true),
        (json!({"operation": "chat", "api": "openai_responses"}), true),
        (json!({"operation": "chat", "api": "openai_realtime"}), false),
        (json!({"operation": "speech"}), false),
        (json!({"input_tokens": 0}), false),
        (json!({"output_tokens": 0}), false),
        (json!({"streamed": false, "input_tokens": 100, "output_tokens": 16}), false),
        (json!({"streamed": false, "input_tokens": 101, "output_tokens": 16}), true),
        (json!({"streamed": false, "input_tokens": 100, "output_tokens": 17}), true),
    ] {
        assert_eq!(Request::from_row(&row(fields.clone())).is_some(), is_taken, "{fields}");
    }
}

#[test]
fn a_request_s_work_is_its_prefill_and_its_share_of_full_steps() {
    let work = WorkModel {
        costs: Costs::linear(100.0, 2.0, 0.5, 1.0),
        largest: Batch { sequences: 10.0, tokens: 1000.0 },
        shared: Shared::Prefix(500),
        usual: Batch::default(),
    };
    let lengths = |input, cached, output| json!({"input_tokens": input, "cached_input_tokens": cached, "output_tokens": output});
    for (fields, expected) in [
        // Ten of these fill the slots, and two of the next fill the cache.
        (lengths(49, 0, 2), Some(49.0 + (10.0 + 3.0 + 25.0))),
        (lengths(498, 0, 4), Some(498.0 + 3.0 * (50.0 + 3.0 + 250.0))),
        // With the shared prefix, five fit.
        (lengths(649, 500, 2), Some(149.0 + (20.0 + 3.0 + 325.0))),
        (json!({"operation": "embedding", "output_tokens": null}), Some(5.0)),
        (json!({"outcome": "client_error"}), Some(0.0)),
        (json!({"outcome": "timeout"}), None),
        (json!({"input_tokens": null}), None),
    ] {
        assert_eq!(work.seconds(&row(fields.clone())), expected, "{fields}");
    }
}

#[test]
fn a_prefix_is_shared_if_a_twentieth_of_the_requests_have_it() {
    for (count, prefix) in [(5, 700), (4, 0)] {
        let cached = |index: u32| if index < count { 700 } else { index % 2 * index };
        let request = |index| Request { cached_input: cached(index), ..Request::default() };
        let requests: Vec<_> = (0..100).map(request).collect();
        assert_eq!(Shared::find(&requests), Shared::Prefix(prefix));
    }
}

#[test]
fn a_what_if_is_read_and_changes_a_request() {
    let request = Request { input: 100, cached_input: 40, output: 9, ..Request::default() };
    for (text, expected) in [
        ("input=2x", (200, 80, 9)),
        ("output=0.01x", (100, 40, 1)),
        ("cached=7%", (100, 7, 9)),
        ("cached=0%", (100, 0, 9)),
    ] {
        let change: WhatIf = text.parse().unwrap();
        let Request { input, cached_input, output, .. } = change.apply(request);
        assert_eq!(((input, cached_input, output), change.to_string()), (expected, text.into()));
    }
    for text in ["input=2", "output=0x", "input=NaNx", "input=1e9x", "cached=150%", "speed=2x", ""]
    {
        assert!(text.parse::<WhatIf>().is_err(), "{text}");
    }
}

#[test]
fn the_fit_finds_the_steps_of_large_batches_from_small_ones_in_spite_of_an_outage() {
    // The last figure is the simulated server's step with 150 sequences of 500 tokens.
    for (scenario, expected) in [(Scenario::H100_DENSE, 11.9e-3), (Scenario::H100_EXPERTS, 30.8e-3)]
    {
        let log = scenario.log(12.0, 3000, 1);
        let mut streams = Sample::trimmed(&log).unwrap().streams;
        assert!(streams.iter().all(|stream| stream.batch.sequences < 60.0));
        streams[100..150].iter_mut().for_each(|stream| stream.tpot *= 20.0);
        streams[200].tpot /= 1000.0;
        let step = Step::from(Batch { sequences: 150.0, tokens: 75_000.0 });
        let found = Costs::fit(streams.iter()).seconds(step);
        assert!((found / expected - 1.0).abs() < 0.15, "{found}");
    }
}

#[test]
fn jobs_join_at_the_next_step_if_they_fit_and_their_prompts_hold_up_the_batch() {
    use Bottleneck::{KvTokens, Prefill, Slots};
    // Each takes 102.5 tokens and 4 steps after its first. A step takes 1 s, and a prompt 0.5 s more.
    let requests = [Request { input: 100, cached_input: 98, output: 5, ..Request::default() }];
    let costs = Costs::linear(1.0, -0.25, 0.0, 0.25);
    let (apart, alone, twin) = ([0.0, 4.0, 40.0], (1.5, 4.0, Prefill), (2.0, 4.0, Prefill));
    for (arrivals, slots, kv_tokens, prefix, expected) in [
        (apart, None, None, 0, [(1.5, 4.5, Prefill), (2.0, 4.0, Prefill), alone]),
        (apart, Some(1), None, 0, [alone, (5.0, 4.0, Slots), alone]),
        (apart, None, Some(50), 0, [alone, (5.0, 4.0, KvTokens), alone]),
        ([0.0; 3], None, Some(205), 0, [twin, twin, (7.5, 4.0, KvTokens)]),
        ([0.0; 3], None, Some(50), 98, [(2.5, 4.0, Prefill); 3]),
    ] {
        let model = Model::new(costs, ReplicaLimits { slots, kv_tokens }, Shared::Prefix(prefix));
        let jobs = arrivals.map(|arrival| Job { arrival, request: 0 });
        let served = model.replay(&requests, &jobs, 2.0);
        let found: Vec<_> = served.map(|job| (job.ttft, job.decoding, job.waited_for)).collect();
        assert_eq!(found, expected);
    }
}

#[test]
fn a_sample_knows_what_ran_beside_each_stream() {
    let requests = [
        // The longest spans take 4 s, so this is in the first edge, and the next just beyond it.
        stream(0.0, 1.0, 0.25),
        Request { output: 8, ..stream(3.0, 1.0, 1.75 / 8.0) },
        // These decode from 11 s to 15 s, and from 13 s to 17 s.
        stream(10.0, 1.0, 0.5),
        Request { input: 200, cached_input: 40, output: 17, ..stream(10.5, 2.5, 0.5) },
        // These are too short, not streamed, and all in one piece.
        Request { output: 7, ..stream(20.0, 1.0, 0.25) },
        Request { ttft: None, ..stream(25.0, 1.0, 0.25) },
        Request { ttft: None, ..stream(28.0, 0.5, 0.0) },
        stream(30.0, 1.0, 0.0),
        stream(35.0, 1.0, 0.25),
        stream(37.5, 0.5, 0.5),
    ];
    let sample = Sample::trimmed(&requests).unwrap();
    let streams: Vec<_> = sample.streams.iter().map(|it| (it.index, it.tpot, it.work())).collect();
    assert_eq!(
        streams,
        [
            (1, 0.25, [1.0, 1.0, 104.0, 0.0]),
            (2, 0.5, [1.0, 1.5, 104.5 + 208.5 / 2.0, 160.0 / 8.0]),
            (3, 0.25, [1.0, 1.5, 208.5 + 104.5 / 2.0, 0.0]),
            (8, 0.25, [1.0, 1.0, 104.5, 100.0 / 8.0]),
        ]
    );
    assert_eq!(Sample::untrimmed(&requests).unwrap().streams.len(), 6);
    assert_eq!(sample.peak, Batch { sequences: 2.0, tokens: 313.0 - 0.9 * 40.0 });
    assert_eq!([2, 3].map(|index| sample.prompts_ahead(index)), [0.0, 100.0]);
    assert_eq!([3, 5, 6].map(|index| sample.ttft(index)), [2.5, 1.0, 0.25]);
}

#[test]
fn a_request_that_overtakes_another_was_ahead_of_it() {
    let requests = [stream(0.0, 3.0, 1.0), stream(1.0, 1.0, 1.0)];
    let sample = Sample::trimmed(&requests).unwrap();
    assert_eq!([0, 1].map(|index| sample.prompts_ahead(index)), [100.0, 0.0]);
}

#[test]
fn answers_in_one_piece_do_not_lower_the_peak() {
    let requests = lone_streams(1.0, &[(200, 20.0, 0.0), (1, 20.0, 1.0)]);
    let peak = Sample::trimmed(&requests).unwrap().peak;
    assert_eq!(peak, Batch { sequences: 1.0, tokens: 104.5 });
}

#[test]
fn first_tokens_within_a_millisecond_are_of_one_step() {
    for (later, ahead) in [(0.0005, 100.0), (0.0015, 0.0)] {
        let requests = [stream(0.0, 1.0, 1.0), stream(later, 1.0, 1.0)];
        assert_eq!(Sample::trimmed(&requests).unwrap().prompts_ahead(0), ahead);
    }
}

#[test]
fn a_change_of_speed_is_over_a_fifth_and_lasts_two_blocks() {
    // The last request is at the edge. So the blocks start at 0, 500, and so on.
    let first_after = |old: &[(usize, f64, f32)]| {
        let requests = lone_streams(20.0, &[old, &[(1501, 60.0, 1.0)]].concat());
        first_after_change(&Sample::trimmed(&requests).unwrap())
    };
    for (old, expected) in [
        (&[(1000, 60.0, 1.25)][..], Some(1500)),
        (&[(1000, 60.0, 0.8)], Some(1500)),
        (&[(1000, 60.0, 1.15)], None),
        (&[(1000, 60.0, 0.85)], None),
        (&[(500, 60.0, 1.0), (500, 60.0, 1.25)], None),
        // More load excuses a slower server, but not a faster one.
        (&[(1000, 55.0, 1.25)], Some(1500)),
        (&[(1000, 45.0, 1.25)], None),
        (&[(1000, 45.0, 0.8)], Some(1500)),
    ] {
        assert_eq!(first_after(old), expected, "{old:?}");
    }
}

#[test]
fn a_change_is_under_way_once_most_of_the_newest_hundred_show_it() {
    for (count, tpot, expected) in
        [(60, 1.25, true), (60, 0.8, true), (60, 1.15, false), (60, 0.85, false), (40, 2.0, false)]
    {
        let requests = lone_streams(1.0, &[(200, 60.0, 1.0), (count, 60.0, tpot)]);
        let sample = Sample::trimmed(&requests).unwrap();
        assert_eq!(model(1.0, None).costs.are_outdated(&sample), expected, "{count} at {tpot}");
    }
}

#[test]
fn the_calibration_is_the_ratio_to_the_model_unless_that_is_too_far_from_one() {
    let factors = |requests: &[Request], deadline| {
        let deadlines: Vec<_> =
            requests.iter().map(|it| goal(deadline, 1.0).deadlines(it)).collect();
        let sample = Sample::trimmed(requests).unwrap();
        let model = model(2.0, None);
        Calibration::new(&sample, &deadlines, &model).map(|it| [it.ttft, it.tpot])
    };
    for (ttft, tpot, deadline, expected) in [
        (4.0, 2.25, 2.0, Some([2.0, 1.125])),
        (1.0, 1.75, 2.0, Some([0.5, 0.875])),
        (0.5, 2.0, 2.0, None),
        (8.0, 2.0, 32.0, None),
        // A long TTFT under a quarter of its deadline is no evidence.
        (8.0, 2.0, 33.0, Some([3.0, 1.0])),
        (0.5, 2.0, 33.0, None),
    ] {
        let requests = lone_streams(ttft, &[(600, 60.0, tpot)]);
        assert_eq!(factors(&requests, deadline), expected, "{ttft}, {tpot}, {deadline}");
    }
    let slow_tail = lone_streams(2.0, &[(550, 60.0, 2.0), (50, 60.0, 3.25)]);
    let scattered = lone_streams(2.0, &[(550, 60.0, 1.5), (50, 60.0, 2.0)]);
    assert_eq!([factors(&slow_tail, 2.0), factors(&scattered, 2.0)], [None; 2]);
}

#[test]
fn a_short_log_is_repeated_with_other_requests_in_each_lap() {
    let traffic = traffic(&lone_streams(1.0, &[(5001, 4.0, 1.0)]));
    assert_eq!((traffic.own_rate, traffic.jobs.len()), (0.25, 20_000));
    assert_eq!([0, 1, 5000, 19_999].map(|job| traffic.jobs[job].request), [1, 2, 1251, 3749]);
    assert_eq!([0, 19_999].map(|job| traffic.jobs[job].arrival.round()), [1.0, 20_000.0]);
}

#[test]
fn one_long_gap_is_an_outage_but_many_are_replayed() {
    let outage = traffic(&lone_streams(1.0, &[(500, 2.0, 1.0), (1, 9999.0, 1.0), (500, 2.0, 1.0)]));
    assert_eq!((outage.own_rate, outage.burstiness), (0.5, 1.0));
    let runs = [[(99, 1.0, 1.0), (1, 101.0, 1.0)].repeat(20), vec![(1, 0.0, 1.0)]].concat();
    let bursts = traffic(&lone_streams(1.0, &runs));
    assert_eq!((bursts.own_rate, bursts.burstiness.round()), (0.5, 5.0));
    assert!(Traffic::new(&lone_streams(1.0, &[(1000, 0.0, 1.0)]), &[], |_| 1.0).is_none());
}

#[test]
fn a_lasting_change_of_rate_is_no_burst_but_a_short_swell_is() {
    let crowded = |runs: &[_]| {
        let jobs = traffic(&lone_streams(1.0, runs)).jobs;
        jobs[..6000].windows(2).filter(|two| two[1].arrival - two[0].arrival < 0.7).count()
    };
    assert!(crowded(&[(3000, 3.0, 1.0), (3001, 1.0, 1.0)]) < 50);
    assert_eq!(crowded(&[(3000, 3.0, 1.0), (200, 1.0, 1.0), (2801, 3.0, 1.0)]), 200);
}

#[test]
fn the_mix_begins_where_the_work_last_changed() {
    for (input, expected) in [(130, 2000), (115, 0), (70, 0), (60, 2000)] {
        let mut requests = lone_streams(1.0, &[(2000, 4.0, 1.0), (1000, 2.0, 1.0)]);
        requests[2000..].iter_mut().for_each(|request| request.input = input);
        let traffic = traffic(&requests);
        assert_eq!(
            (traffic.mix_from, traffic.own_rate == 0.5),
            (expected, expected > 0),
            "{input}"
        );
    }
}

#[test]
fn a_miss_is_blamed_on_the_part_that_was_late_or_else_on_the_longer() {
    let streamed = goal(2.0, 0.5).deadlines(&stream(0.0, 0.0, 0.0));
    let whole = goal(2.0, 0.5).deadlines(&Request { streamed: false, ..stream(0.0, 0.0, 0.0) });
    for (deadlines, ttft, decoding, expected) in [
        (streamed, 2.0, 4.0, None),
        (streamed, 2.5, 9.0, Some(Miss::LateStart)),
        (streamed, 2.0, 4.5, Some(Miss::SlowTokens)),
        (whole, 5.0, 1.0, None),
        (whole, 5.0, 2.0, Some(Miss::LateStart)),
        (whole, 3.5, 3.5, Some(Miss::SlowTokens)),
    ] {
        assert_eq!(deadlines.miss(ttft, decoding), expected, "{ttft}, {decoding}");
    }
}

#[test]
fn one_slot_serves_one_request_in_the_time_that_it_takes() {
    // Each takes nine steps of a second. Only the queue's growth limits the rate.
    let requests = lone_streams(1.0, &[(2000, 20.0, 1.0)]);
    let deadlines: Vec<_> = requests.iter().map(|it| goal(1e9, 2.0).deadlines(it)).collect();
    let search = Search {
        requests: &requests,
        deadlines: &deadlines,
        jobs: &traffic(&requests).jobs,
        calibration: Calibration { ttft: 3.0, tpot: 1.5 },
    };
    let model = model(1.0, Some(1));

    // At 2% above the service rate, the last 1% of the requests wait for 2% of the replay.
    let bracket = search.capacity(&model, Bracket { held: 0.01, failed: 1.0 });
    assert!((1.015..1.021).contains(&(9.0 * bracket.held)), "{bracket:?}");
    assert_eq!(search.bottleneck(&model, bracket.failed), Some(Bottleneck::Slots));
    assert_eq!(search.bottleneck(&model, 0.0625), None);
}

#[test]
fn a_point_of_the_curve_has_the_calibrated_latencies_of_the_streams() {
    let point = |request: Request, goal: Goal| {
        let requests = [request, Request { arrival: request.arrival + 20.0, ..request }];
        let search = Search {
            requests: &requests,
            deadlines: &[goal.deadlines(&request); 2],
            jobs: &traffic(&requests).jobs,
            calibration: Calibration { ttft: 3.0, tpot: 1.5 },
        };
        let point = search.curve_point(&model(1.0, None), 0.0625);
        (point.attainment, point.ttft_p99_seconds, point.tpot_p99_seconds)
    };
    let request = stream(0.0, 1.0, 1.0);
    assert_eq!(point(request, goal(3.0, 1.5)), (1.0, Some(3.0), Some(1.5)));
    assert_eq!([goal(2.9, 1.5), goal(3.0, 1.4)].map(|goal| point(request, goal).0), [0.0; 2]);
    assert_eq!(point(Request { output: 1, ..request }, goal(3.0, 1.5)), (1.0, Some(3.0), None));
    assert_eq!(point(Request { streamed: false, ..request }, goal(3.0, 1.5)), (1.0, None, None));
}

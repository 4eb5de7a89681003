//! Each step of the forecast alone, on requests whose answer can be worked out by hand.

use std::time::Duration;

use crate::analysis::forecast::answer::Bottleneck;
use crate::analysis::forecast::calibration::Calibration;
use crate::analysis::forecast::fit::Costs;
use crate::analysis::forecast::goal::Miss;
use crate::analysis::forecast::model::{Job, Model};
use crate::analysis::forecast::sample::Batch;
use crate::analysis::forecast::search::Search;
use crate::analysis::forecast::traffic::Traffic;
use crate::analysis::forecast::{Goal, ReplicaLimits, Request, Sample, Unknown, change};
use crate::meter::slo::Objectives;

/// A stream with 8 steps after its first token.
pub fn stream(arrival: f64, ttft: f32, tpot: f32) -> Request {
    Request {
        arrival: 1000.0 + arrival,
        ttft: Some(ttft),
        duration: ttft + 8.0 * tpot,
        input: 100,
        cached_input: 0,
        output: 9,
        streamed: true,
        class: 0,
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

/// Every step takes one second.
const COSTS: Costs =
    Costs { base: 1.0, per_sequence: 0.0, per_context_token: 0.0, per_prompt_token: 0.0 };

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
    let sample = Sample::of_any_length(&requests).unwrap();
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
    assert_eq!(sample.peak, Batch { sequences: 2.0, tokens: 313.0 });
    assert_eq!([2, 3].map(|index| sample.prompts_ahead(index)), [0.0, 100.0]);
    assert_eq!([3, 5, 6].map(|index| sample.ttft(index)), [2.5, 1.0, 0.25]);
}

#[test]
fn a_request_that_overtakes_another_was_ahead_of_it() {
    let requests = [stream(0.0, 3.0, 1.0), stream(1.0, 1.0, 1.0)];
    let sample = Sample::of_any_length(&requests).unwrap();
    assert_eq!([0, 1].map(|index| sample.prompts_ahead(index)), [100.0, 0.0]);
}

#[test]
fn answers_in_one_piece_do_not_lower_the_peak() {
    let requests = lone_streams(1.0, &[(200, 20.0, 0.0), (1, 20.0, 1.0)]);
    let peak = Sample::of_any_length(&requests).unwrap().peak;
    assert_eq!(peak, Batch { sequences: 1.0, tokens: 104.5 });
}

#[test]
fn a_job_that_is_kept_out_as_it_arrives_has_waited_for_that_limit() {
    let work = Request { output: 1, ..stream(0.0, 1.0, 1.0) }.work();
    let jobs = [Job { arrival: 0.0, work }; 2];
    let model = Model::new(COSTS, ReplicaLimits { slots: Some(1), kv_tokens: None });
    let served: Vec<_> = model.replay(&jobs, 1.0).map(|it| (it.ttft, it.waited_for)).collect();
    assert_eq!(served, [(1.0, Bottleneck::Prefill), (2.0, Bottleneck::Slots)]);
}

#[test]
fn first_tokens_within_a_millisecond_are_of_one_step() {
    for (later, ahead) in [(0.0005, 100.0), (0.0015, 0.0)] {
        let requests = [stream(0.0, 1.0, 1.0), stream(later, 1.0, 1.0)];
        assert_eq!(Sample::of_any_length(&requests).unwrap().prompts_ahead(0), ahead);
    }
}

#[test]
fn a_sample_needs_ten_allowed_misses_and_a_thousand_streams() {
    let refusal = |requests: &[Request], target| {
        Sample::new(requests, &[Goal { target, ..goal(1.0, 1.0) }]).err()
    };
    let mut requests = lone_streams(8.0, &[(20_000, 20.0, 1.0)]);
    for (count, target) in [(2000, 0.99), (2500, 0.996), (20_000, 0.9999)] {
        assert_eq!(refusal(&requests[..count], target), None);
        assert_eq!(refusal(&requests[..count - 1], target), Some(Unknown::TooFewRequests));
    }
    // The last stream lies at the sample's edge, and does not count.
    for request in &mut requests[..1499] {
        request.ttft = None;
    }
    assert_eq!(refusal(&requests[..2500], 0.99), None);
    assert_eq!(refusal(&requests[..2499], 0.99), Some(Unknown::TooFewStreams));
}

#[test]
fn a_change_of_speed_is_over_a_fifth_and_lasts_two_blocks() {
    // The last request is at the edge. So the blocks start at 0, 500, and so on.
    let first_after = |old: &[(usize, f64, f32)]| {
        let requests = lone_streams(20.0, &[old, &[(1501, 60.0, 1.0)]].concat());
        change::first_after(&Sample::of_any_length(&requests).unwrap())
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
        let sample = Sample::of_any_length(&requests).unwrap();
        assert_eq!(change::is_under_way(&sample, &COSTS), expected, "{count} at {tpot}");
    }
}

#[test]
fn the_calibration_is_the_ratio_to_the_model_unless_that_is_too_far_from_one() {
    let factors = |requests: &[Request], deadline| {
        let deadlines: Vec<_> =
            requests.iter().map(|it| goal(deadline, 1.0).deadlines(it)).collect();
        let sample = Sample::of_any_length(requests).unwrap();
        let model = Model::new(COSTS.times(2.0), ReplicaLimits::default());
        Calibration::new(&sample, &deadlines, &model).ok().map(|it| [it.ttft, it.tpot])
    };
    for (ttft, tpot, deadline, expected) in [
        (4.0, 2.25, 2.0, Some([2.0, 1.125])),
        (1.0, 1.75, 2.0, Some([0.5, 0.875])),
        (0.5, 2.0, 2.0, None),
        (8.0, 2.0, 32.0, None),
        // A TTFT under a quarter of its deadline is no evidence.
        (8.0, 2.0, 33.0, Some([3.0, 1.0])),
        (0.5, 2.0, 33.0, Some([1.0 / 3.0, 1.0])),
    ] {
        let requests = lone_streams(ttft, &[(600, 60.0, tpot)]);
        assert_eq!(factors(&requests, deadline), expected, "{ttft}, {tpot}, {deadline}");
    }
    let slow_tail = lone_streams(2.0, &[(550, 60.0, 2.0), (50, 60.0, 2.75)]);
    let scattered = lone_streams(2.0, &[(550, 60.0, 1.5), (50, 60.0, 2.0)]);
    assert_eq!([factors(&slow_tail, 2.0), factors(&scattered, 2.0)], [None; 2]);
}

#[test]
fn a_short_log_is_repeated_with_other_requests_in_each_lap() {
    let traffic = Traffic::new(&lone_streams(1.0, &[(5001, 4.0, 1.0)])).unwrap();
    assert_eq!((traffic.own_rate, traffic.jobs.len()), (0.25, 20_000));
    assert_eq!([0, 1, 5000, 19_999].map(|job| traffic.sources[job]), [1, 2, 1251, 3749]);
    assert_eq!([0, 19_999].map(|job| traffic.jobs[job].arrival.round()), [1.0, 20_000.0]);
}

#[test]
fn one_long_gap_is_an_outage_but_many_make_the_traffic_uneven() {
    let own_rate = |runs: &[_]| Traffic::new(&lone_streams(1.0, runs)).map(|it| it.own_rate);
    assert_eq!(own_rate(&[(500, 2.0, 1.0), (1, 9999.0, 1.0), (500, 2.0, 1.0)]), Ok(0.5));
    let with_silences_of = |gap| own_rate(&[(99, 1.0, 1.0), (1, gap, 1.0)].repeat(21)).err();
    assert_eq!([45.0, 55.0].map(with_silences_of), [None, Some(Unknown::TrafficTooUneven)]);
    assert_eq!(own_rate(&[(1000, 0.0, 1.0)]), Err(Unknown::TrafficTooUneven));
}

#[test]
fn the_rate_is_levelled_over_a_minute_or_a_thousand_requests() {
    for (gap, window) in [(1.0, 1000), (0.02, 2000)] {
        let requests = lone_streams(1.0, &[(3000, gap, 1.0), (3001, 2.0 * gap, 1.0)]);
        let jobs = Traffic::new(&requests).unwrap().jobs;
        let gap = |job: usize| (jobs[job + 1].arrival - jobs[job].arrival) / jobs[0].arrival;
        let uneven = (0..5999).filter(|&job| (gap(job) - 1.0).abs() > 1e-6).count();
        assert_eq!(uneven.next_multiple_of(10), window);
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
        traffic: &Traffic::new(&requests).unwrap(),
        calibration: Calibration { ttft: 3.0, tpot: 1.5 },
    };
    let model = Model::new(COSTS, ReplicaLimits { slots: Some(1), kv_tokens: None });

    // At 2% above the service rate, the last 1% of the requests wait for 2% of the replay.
    let bracket = search.capacity(&model);
    assert_eq!([bracket.held, bracket.failed].map(|rate| (900.0 * rate).round()), [102.0; 2]);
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
            traffic: &Traffic::new(&requests).unwrap(),
            calibration: Calibration { ttft: 3.0, tpot: 1.5 },
        };
        let point = search.curve_point(&Model::new(COSTS, ReplicaLimits::default()), 0.0625);
        (point.attainment, point.ttft_p99_seconds, point.tpot_p99_seconds)
    };
    let request = stream(0.0, 1.0, 1.0);
    assert_eq!(point(request, goal(3.0, 1.5)), (1.0, Some(3.0), Some(1.5)));
    assert_eq!([goal(2.9, 1.5), goal(3.0, 1.4)].map(|goal| point(request, goal).0), [0.0; 2]);
    assert_eq!(point(Request { output: 1, ..request }, goal(3.0, 1.5)), (1.0, Some(3.0), None));
    assert_eq!(point(Request { streamed: false, ..request }, goal(3.0, 1.5)), (1.0, None, None));
}

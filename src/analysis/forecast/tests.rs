//! Holds the forecast to what the simulated server then does, and to each reason for `unknown`.

pub mod parts;

use std::ops::Range;
use std::time::Duration;

use super::simulation::{HiddenCost, Scenario};
use super::*;
use crate::meter::record::{Outcome, Verdict};
use crate::meter::slo::{Facts, Objectives, OutputSpan};

const CHAT: Scenario = Scenario::CHAT;
const FEW_SLOTS: Scenario = Scenario { slots: 10, ..CHAT };

fn forecast(scenario: &Scenario, log: Vec<Request>) -> Forecast {
    for_replica(log, &[scenario.goal()], scenario.limits())
}

fn rates(forecast: &Forecast) -> [f64; 3] {
    [forecast.low, forecast.requests_per_second, forecast.high]
        .map(|rate| rate.unwrap_or_else(|| panic!("{forecast:?}")))
}

fn holds(scenario: &Scenario, rate: f64) -> bool {
    scenario.holds(rate, 10_000)
}

/// Appends `later` to `log`, as from a restart.
fn followed_by(mut log: Vec<Request>, later: Vec<Request>) -> Vec<Request> {
    let start = log.last().unwrap().arrival + 5.0;
    log.extend(later.into_iter().map(|it| Request { arrival: start + it.arrival, ..it }));
    log
}

#[test]
fn the_forecast_comes_true_and_names_what_gives_way() {
    let long_prompts = Scenario { input: 3000.0, output: 30.0, tpot: 0.5, ..CHAT };
    for (scenario, rate, bottleneck) in [
        (CHAT, 12.0, Bottleneck::Decode),
        (long_prompts, 1.5, Bottleneck::Prefill),
        (FEW_SLOTS, 4.0, Bottleneck::Slots),
        (Scenario { kv_tokens: 6000, ..CHAT }, 4.0, Bottleneck::KvTokens),
    ] {
        let found = forecast(&scenario, scenario.log(rate, 3000, 1));
        let [low, estimate, high] = rates(&found);
        assert!(rate < low && low < estimate && estimate < high, "{found:?}");
        assert!(holds(&scenario, low) && holds(&scenario, 0.85 * estimate), "{found:?}");
        assert!(!holds(&scenario, high) && !holds(&scenario, 1.15 * estimate), "{found:?}");
        assert_eq!((found.limited_by, found.unknown), (Some(bottleneck), None));
    }
}

#[test]
fn low_holds_on_a_server_that_slows_a_little_above_the_batches_seen() {
    for cost in
        [HiddenCost::Jump { above: 40, factor: 1.15 }, HiddenCost::Ramp { above: 40, share: 0.1 }]
    {
        let scenario = Scenario { hidden_cost: Some(cost), ..CHAT };
        let [low, estimate, _] = rates(&forecast(&scenario, scenario.log(11.0, 3000, 1)));
        assert!(holds(&scenario, low), "{cost:?}: {low}");
        assert!(!holds(&scenario, estimate), "the estimate cannot know of it: {estimate}");
    }
}

#[test]
fn an_almost_idle_server_has_a_headroom_that_holds() {
    let found = forecast(&CHAT, CHAT.log(0.5, 1000, 1));
    let [low, ..] = rates(&found);
    assert!(low > 4.0 && holds(&CHAT, low), "{found:?}");
    assert!((found.headroom.unwrap() * 0.5 / low - 1.0).abs() < 0.1, "{found:?}");
}

#[test]
fn the_range_of_a_server_with_a_few_requests_an_hour_reaches_its_capacity() {
    let [low, _, high] = rates(&forecast(&CHAT, CHAT.log(0.005, 1000, 1)));
    assert!(holds(&CHAT, low) && !holds(&CHAT, high), "{low} to {high}");
}

/// Adds requests at random times, which were turned away.
fn shedding(mut log: Vec<Request>, count: usize, during: Range<f64>) -> Vec<Request> {
    let (mut rng, end) = (fastrand::Rng::with_seed(1), log.last().unwrap().arrival);
    log.extend((0..count).map(|_| Request {
        arrival: end * (during.start + (during.end - during.start) * rng.f64()),
        is_turned_away: true,
        ..Request::default()
    }));
    log
}

#[test]
fn requests_that_were_turned_away_are_load_and_misses() {
    // A server that refuses what it has no slot for serves the rest evenly, in time and near its
    // limit. No random arrivals would hold at that rate.
    let mut served = Scenario { slots: 1000, ..CHAT }.log(20.0, 4000, 1);
    let mut ends = Vec::new();
    for request in &mut served {
        ends.retain(|&end| end > request.arrival);
        request.is_turned_away = ends.len() == FEW_SLOTS.slots;
        request.duration = 0.03 + 0.013 * request.output as f32;
        request.ttft = Some(0.043);
        ends.extend(
            (!request.is_turned_away).then(|| request.arrival + f64::from(request.duration)),
        );
    }
    let rate = served.iter().filter(|it| !it.is_turned_away).count() as f64 / 200.0;
    let found = forecast(&FEW_SLOTS, served);
    assert!(found.low.unwrap() < 0.85 * rate, "{rate}: {found:?}");
    assert!((found.headroom.unwrap() * 20.0 / found.low.unwrap() - 1.0).abs() < 0.05, "{found:?}");
}

#[test]
fn a_server_that_keeps_refusing_a_load_that_it_could_take_has_no_forecast() {
    let unknown =
        |count, during| forecast(&CHAT, shedding(CHAT.log(8.0, 2000, 1), count, during)).unknown;
    assert_eq!(unknown(100, 0.0..1.0), Some(Unknown::TurnsRequestsAway));
    assert_eq!([unknown(10, 0.0..1.0), unknown(100, 0.5..0.6)], [None; 2]);
}

#[test]
fn a_what_if_comes_true_and_has_no_floor() {
    let log = CHAT.log(20.0, 3000, 1);
    let replicas = [(CHAT.limits(), log.iter().copied())].into_iter();
    let found = for_replicas(replicas, &[CHAT.goal()], &[WhatIf::Input(2.0), WhatIf::Output(2.0)]);
    let longer = Scenario { input: 2.0 * CHAT.input, output: 2.0 * CHAT.output, ..CHAT };
    let [low, _, high] = rates(&found);
    assert!(high < 20.0 && holds(&longer, low) && !holds(&longer, high), "{found:?}");
}

#[test]
fn prompts_that_became_longer_are_forecast_as_they_are_now() {
    let longer = Scenario { input: 3.0 * CHAT.input, ..CHAT };
    let log = followed_by(CHAT.log(6.0, 5000, 1), longer.log(6.0, 1000, 2));
    let [low, _, high] = rates(&forecast(&CHAT, log));
    assert!(holds(&longer, low) && !holds(&longer, high), "{low} to {high}");
}

#[test]
fn a_misfit_names_cached_tokens_if_the_server_reports_none() {
    let mut log = CHAT.log(12.0, 600, 1);
    for (index, request) in log.iter_mut().enumerate() {
        request.duration *= (1 + index % 5) as f32;
    }
    assert!(!forecast(&CHAT, log.clone()).explanation().contains("cached"));
    log.iter_mut().for_each(|request| request.is_cache_reported = false);
    assert!(forecast(&CHAT, log).explanation().contains("cached"));
}

#[test]
fn the_curve_crosses_the_target_at_the_estimate() {
    let found = forecast(&CHAT, CHAT.log(12.0, 3000, 1));
    let [_, estimate, _] = rates(&found);
    assert!(found.curve.iter().any(|point| point.requests_per_second > estimate));
    for point in &found.curve {
        let is_held = point.requests_per_second <= estimate;
        assert_eq!(point.attainment >= 0.99, is_held, "{point:?}");
        assert!(is_held || point.tpot_p99_seconds.unwrap() > CHAT.tpot, "{point:?}");
    }
    assert!(found.curve.is_sorted_by_key(|point| point.ttft_p99_seconds.unwrap()));
}

#[test]
fn without_both_limits_there_is_only_a_floor_and_a_ceiling() {
    let only_cache = ReplicaLimits { slots: None, ..CHAT.limits() };
    let found = for_replica(FEW_SLOTS.log(3.0, 3000, 1), &[CHAT.goal()], only_cache);
    assert_eq!(found.unknown, Some(Unknown::LimitsNotDeclared));
    assert_eq!((found.requests_per_second, found.limited_by), (None, None));
    let low = found.low.unwrap();
    assert!(low > 2.8 && holds(&FEW_SLOTS, low), "{found:?}");
}

#[test]
fn leaving_the_limits_out_does_not_raise_low() {
    // These clients wait long for a start, so a small batch would serve them better than a large one.
    let patient = Scenario { ttft: 20.0, tpot: 0.02, ..CHAT };
    let log = patient.log(8.0, 3000, 1);
    let [declared, undeclared] = [patient.limits(), ReplicaLimits::default()]
        .map(|limits| for_replica(log.clone(), &[patient.goal()], limits).low.unwrap());
    assert!(undeclared <= declared, "{undeclared} > {declared}");
}

#[test]
fn a_server_that_slowed_is_forecast_as_it_is_now_once_there_is_enough_of_that() {
    let slow = Scenario { weights: 2.0 * CHAT.weights, ..FEW_SLOTS };
    let after =
        |count| forecast(&slow, followed_by(FEW_SLOTS.log(2.5, 3000, 1), slow.log(2.5, count, 2)));
    assert_eq!(after(150), Unknown::ServerChanged.into());
    let [low, _, high] = rates(&after(3500));
    assert!(holds(&slow, low) && !holds(&slow, high));
    assert!(holds(&FEW_SLOTS, high));
}

#[test]
fn a_daily_curve_and_a_closed_night_are_not_taken_for_bursts() {
    let hours =
        (1..).zip([2.0, 2.5, 3.2, 4.0, 5.0]).map(|(seed, rate)| FEW_SLOTS.log(rate, 1500, seed));
    let mut log = hours.reduce(followed_by).unwrap();
    for request in &mut log[1000..] {
        request.arrival += 8.0 * 3600.0;
    }
    let [_, estimate, _] = rates(&forecast(&FEW_SLOTS, log));
    assert!(
        holds(&FEW_SLOTS, 0.85 * estimate) && !holds(&FEW_SLOTS, 1.15 * estimate),
        "{estimate}"
    );
}

/// Forecasts from 4 requests a second, and floods of `size` requests at 14 a second more.
fn flooded(seconds: usize, starts: &[f64], size: usize, sender: Scenario) -> Forecast {
    let rng = &mut fastrand::Rng::with_seed(1);
    let mut requests = FEW_SLOTS.arrivals(4.0, 4 * seconds, rng);
    for start in starts {
        let flood = sender.arrivals(14.0, size, rng).into_iter();
        requests.extend(flood.map(|it| Request { arrival: start + it.arrival, ..it }));
    }
    requests.sort_by(|a, b| a.arrival.total_cmp(&b.arrival));
    forecast(&FEW_SLOTS, FEW_SLOTS.serve(requests, rng))
}

#[test]
fn one_flood_is_an_incident_but_several_are_the_traffic() {
    let estimate = |starts: &[f64], sender| rates(&flooded(750, starts, 400, sender))[1];
    let steady = estimate(&[], FEW_SLOTS);
    let lighter = Scenario { output: 0.5 * FEW_SLOTS.output, ..FEW_SLOTS };
    // The last of these floods has not ended when the log does.
    for (start, sender) in
        [(0.0, FEW_SLOTS), (300.0, FEW_SLOTS), (710.0, lighter), (730.0, FEW_SLOTS)]
    {
        let found = estimate(&[start], sender);
        assert!((found / steady - 1.0).abs() < 0.1, "{found} against {steady} at {start}");
    }
    assert!(estimate(&[100.0, 300.0, 500.0], FEW_SLOTS) < 0.6 * steady);
}

#[test]
fn a_flood_that_has_just_ended_is_no_change_of_the_server() {
    for seed in 1..=4 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let mut requests = CHAT.arrivals(8.0, 8000, rng);
        let flood = CHAT.arrivals(40.0, 2000, rng).into_iter();
        requests.extend(flood.map(|it| Request { arrival: 900.0 + it.arrival, ..it }));
        requests.sort_by(|a, b| a.arrival.total_cmp(&b.arrival));
        let mut requests = CHAT.serve(requests, rng);
        let mut estimate = |until: f64| {
            requests.retain(|request| request.arrival < until);
            rates(&forecast(&CHAT, requests.clone()))[1]
        };
        let [after, before] = [975.0, 890.0].map(&mut estimate);
        assert!((after / before - 1.0).abs() < 0.1, "{after} against {before}");
    }
}

#[test]
fn there_is_no_headroom_while_floods_keep_costing_the_target() {
    let has_room = |seconds, starts: &[f64], size| {
        flooded(seconds, starts, size, FEW_SLOTS).headroom.unwrap() > 1.0
    };
    assert!(has_room(1500, &[500.0], 400));
    assert!(has_room(6000, &[100.0, 400.0], 400), "they have stopped");
    assert!(!has_room(750, &[725.0], 400), "it is going on");
    assert!(!has_room(4000, &[600.0, 1800.0, 3000.0], 1500), "each is as long as a load");
    assert!(!has_room(2100, &[100.0, 800.0, 1500.0], 3000), "they are most of the requests");
    assert!(!has_room(12_000, &[600.0, 6200.0, 11_800.0], 400), "a replay holds only one");
}

#[test]
fn each_log_that_cannot_tell_gets_its_reason() {
    let log = CHAT.log(12.0, 3000, 1);
    let changed = |change: &dyn Fn(usize, Request) -> Request| {
        let log = log.iter().enumerate().map(|(index, &request)| change(index, request));
        forecast(&CHAT, log.collect())
    };
    let judged_by = |goal| for_replica(log.clone(), &[goal], CHAT.limits());
    let whole = |_, it| Request { ttft: None, streamed: false, ..it };
    let erratic =
        |index, it: Request| Request { duration: it.duration * (1 + index % 5) as f32, ..it };
    for (found, reason) in [
        (judged_by(Goal { objectives: None, ..CHAT.goal() }), Unknown::ObjectivesNotGiven),
        (forecast(&CHAT, Vec::new()), Unknown::TooFewRequests),
        (forecast(&CHAT, log[..499].to_vec()), Unknown::TooFewRequests),
        (judged_by(Goal { target: 0.999, ..CHAT.goal() }), Unknown::TooFewRequests),
        (changed(&whole), Unknown::TooFewStreams),
        (changed(&erratic), Unknown::ModelDoesNotFit),
        (judged_by(Scenario { tpot: 0.005, ..CHAT }.goal()), Unknown::MissedAtAnyLoad),
    ] {
        assert_eq!((found.unknown, found.low), (Some(reason), None));
    }
}

#[test]
fn absurd_requests_cause_no_panic_and_no_rate_that_is_not_a_number() {
    let log = CHAT.log(12.0, 2500, 1);
    let changes: [fn(usize, &mut Request); 5] = [
        |_, request| request.arrival = 0.0,
        |_, request| request.duration = 0.0,
        |_, request| request.output = u32::MAX,
        |_, request| request.cached_input = u32::MAX,
        |index, request| {
            if index % 400 == 7 {
                (request.input, request.output, request.duration) = (u32::MAX, u32::MAX, 1e19);
            }
        },
    ];
    for change in changes {
        let mut log = log.clone();
        log.iter_mut().enumerate().for_each(|(index, request)| change(index, request));
        let found = forecast(&CHAT, log);
        let mut rates = [found.low, found.requests_per_second, found.high].into_iter().flatten();
        assert!(rates.all(f64::is_finite), "{found:?}");
        assert_ne!(found.requests_per_second.is_some(), found.unknown.is_some());
    }
}

#[test]
fn the_order_of_the_requests_changes_nothing_and_only_the_newest_count() {
    let newest = FEW_SLOTS.log(4.0, MAX_REQUESTS, 1);
    let mut all = newest.clone();
    all.extend(CHAT.log(4.0, 500, 2).iter().map(|&it| Request { arrival: -it.arrival, ..it }));
    fastrand::Rng::with_seed(1).shuffle(&mut all);
    assert_eq!(forecast(&FEW_SLOTS, all), forecast(&FEW_SLOTS, newest));
}

#[test]
fn requests_that_arrive_together_are_taken_in_one_order() {
    let twins = |it: &Request| [*it, Request { output: it.output + 1, ..*it }];
    let mut log: Vec<_> = CHAT.log(6.0, 1000, 1).iter().flat_map(twins).collect();
    let found = forecast(&CHAT, log.clone());
    log.reverse();
    assert_eq!((found.unknown, forecast(&CHAT, log)), (None, found));
}

#[test]
fn a_fleet_has_the_range_of_the_replicas_that_still_run() {
    let slower = Scenario { weights: 0.013, ..FEW_SLOTS };
    let gone = Scenario { weights: 0.002, ..FEW_SLOTS }.log(12.0, 4000, 3);
    let logs = [FEW_SLOTS.log(4.0, 3000, 1), slower.log(4.0, 3000, 2), gone, CHAT.log(0.1, 75, 4)];
    let replicas = logs.iter().map(|log| (FEW_SLOTS.limits(), log.iter().copied()));
    let fleet = for_replicas(replicas, &[FEW_SLOTS.goal()], &[]);
    let [fast, slow] = [0, 1].map(|index| forecast(&FEW_SLOTS, logs[index].clone()));
    assert!(slow.high < fast.high);
    assert_eq!(fleet, Forecast { high: fast.high, ..slow });
}

#[test]
fn the_deadlines_agree_with_the_verdicts() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut misses = 0;
    for _ in 0..2000 {
        let mut bound = |most| rng.bool().then(|| Duration::from_nanos(rng.u64(..most)));
        let objectives = Objectives {
            ttft: bound(2_000_000_000),
            ttft_per_1k_input_tokens: bound(1_000_000_000),
            tpot: bound(100_000_000),
            e2e: bound(6_000_000_000),
            max_gap: None,
        };
        let (streamed, steps) = (rng.bool(), rng.u32(0..5) * 10);
        let (first, tpot) = (Duration::from_millis(rng.u64(..2000)), Duration::from_millis(50));
        let last = first + tpot * steps;
        let facts = Facts {
            outcome: Some(Outcome::Completed),
            until: last,
            elapsed: last,
            streamed,
            stream_expected: streamed,
            outputs: streamed.then_some(OutputSpan { first, last }),
            tpot: (steps > 0).then_some(tpot),
            uncached_input: 700,
            output_tokens: Some(u64::from(steps) + 1),
            ..Facts::default()
        };
        let request = Request {
            input: 1000,
            cached_input: 300,
            output: steps + 1,
            streamed,
            ..Request::default()
        };
        let deadlines = Goal { objectives: Some(objectives), target: 0.99 }.deadlines(&request);
        let is_miss = deadlines.miss(first.as_secs_f64(), (last - first).as_secs_f64()).is_some();
        assert_eq!(is_miss, objectives.judge(&facts) != Some(Verdict::Good), "{facts:?}");
        misses += u32::from(is_miss);
    }
    assert!((400..1600).contains(&misses), "{misses}");
}

#[test]
fn the_five_busiest_of_those_with_a_request_in_the_last_tenth_are_chosen() {
    // Each is given by its number of requests and its last arrival. All others arrive at 0.
    let replicas = [(3, 100.0), (9, 89.0), (8, 90.0), (2, 95.0), (4, 95.0), (6, 95.0), (5, 95.0)];
    let requests = |(count, last)| {
        let arrival = move |index| if index == 1 { last } else { 0.0 };
        let request = move |index| Request { arrival: arrival(index), ..Request::default() };
        (ReplicaLimits::default(), (0..count).map(request))
    };
    let chosen = busiest_running(replicas.into_iter().map(requests));
    assert_eq!(chosen.into_iter().map(|(_, it)| it.count()).collect::<Vec<_>>(), [8, 6, 5, 4, 3]);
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
    assert_eq!(Forecast::join(forecasts.clone()), known(1.0, 5.0, Some(9.0)));
    forecasts.push(known(2.0, 3.0, None));
    assert_eq!(Forecast::join(forecasts), known(1.0, 4.0, None));

    let unknown = [Unknown::ServerChanged, Unknown::TooFewStreams].map(Forecast::from);
    assert_eq!(Forecast::join(unknown.into()), Unknown::ServerChanged.into());
}

#[test]
fn one_good_replica_does_not_speak_for_a_fleet_that_differs() {
    let good = Forecast { low: Some(1.0), high: Some(2.0), ..Forecast::default() };
    let beside = |reason: Unknown| Forecast::join(vec![good.clone(), reason.into()]);
    for reason in [Unknown::MissedAtAnyLoad, Unknown::ServerChanged, Unknown::ModelDoesNotFit] {
        assert_eq!(beside(reason), reason.into());
    }
    assert_eq!(beside(Unknown::TooFewRequests), good);
}

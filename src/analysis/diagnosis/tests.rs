use std::collections::VecDeque;
use std::ops::Range;

use fastrand::Rng;

use super::*;
use crate::analysis::row::NameIds;
use crate::meter::record::{Outcome, Verdict};

/// The seconds in which a test's change holds. The traffic goes on for 100 more.
const CHANGE: Range<f64> = 300.0..400.0;
const CHAT: u16 = 0;
const AGENT: u16 = 1;
const UNTAGGED: u16 = 2;
const NEWCOMER: u16 = 3;

/// Half of what a replica can serve. The agent has most of the input, and nearly all of it cached.
fn traffic(seed: u64) -> Vec<Request> {
    [(CHAT, 4.0), (AGENT, 2.0), (UNTAGGED, 1.0)]
        .into_iter()
        .flat_map(|(tenant, rate)| sent(tenant, rate, 0.0..500.0, seed))
        .collect()
}

fn sent(tenant: u16, rate: f64, span: Range<f64>, seed: u64) -> Vec<Request> {
    let mut rng = Rng::with_seed(seed << 32 | span.start as u64 | u64::from(tenant) << 16);
    let cached = if tenant == AGENT { 4000.0 } else { 0.0 };
    let mut arrival = span.start;
    let next = || {
        arrival -= (1.0 - rng.f64()).ln() / rate;
        let (input, output) =
            (f64::from(cached + rng.u16(100..500) as f32), rng.u16(40..160).into());
        span.contains(&arrival).then_some(Request {
            arrival,
            elapsed: 0.0,
            ttft: None,
            max_gap: 0.0,
            silence: None,
            bytes: None,
            in_flight: None,
            input,
            cached: Some(cached),
            output,
            answer: output,
            max_output: Some(output),
            streamed: true,
            is_excused: false,
            outcome: Some(Outcome::Completed),
            verdict: Verdict::Good,
            ids: NameIds { profile: tenant, ..NameIds::default() },
            sender: tenant,
        })
    };
    std::iter::from_fn(next).collect()
}

fn changed(
    mut requests: Vec<Request>,
    tenant: Option<u16>,
    mut change: impl FnMut(&mut Request),
) -> Vec<Request> {
    let is_meant = |it: &&mut Request| tenant.is_none_or(|tenant| tenant == it.ids.profile);
    requests
        .iter_mut()
        .filter(|it| CHANGE.contains(&it.arrival))
        .filter(is_meant)
        .for_each(&mut change);
    requests
}

fn fail(request: &mut Request, outcome: Outcome) {
    let verdict = if outcome == Outcome::ClientError { Verdict::Excluded } else { Verdict::Failed };
    *request = Request { outcome: Some(outcome), verdict, output: 0.0, answer: 0.0, ..*request };
}

/// A server with 24 slots. `pace` turns the time of a step into the time that it really takes.
fn serve(mut requests: Vec<Request>, pace: impl Fn(f64, f64) -> f64) -> Vec<Request> {
    requests.sort_by(|a, b| a.arrival.total_cmp(&b.arrival));
    let mut waiting = VecDeque::from_iter(requests.iter_mut().filter(|it| it.is_completed()));
    let (mut running, mut now) = (Vec::<(&mut Request, f32)>::new(), 0.0_f64);
    while let Some(next) = running.first().map(|_| now).or(waiting.front().map(|it| it.arrival)) {
        now = now.max(next);
        let mut step = 0.01;
        while running.len() < 24
            && let Some(request) = waiting.pop_front_if(|request| request.arrival <= now)
        {
            step += 1e-4 * request.fresh();
            running.push((request, 0.0));
        }
        let step = pace(now, step + 2e-4 * running.len() as f64);
        now += step;
        running.retain_mut(|(request, made)| {
            request.elapsed = (now - request.arrival) as f32;
            request.max_gap = request.ttft.map_or(0.0, |_| request.max_gap.max(step as f32));
            let ttft = *request.ttft.get_or_insert(request.elapsed);
            let is_late = ttft > 1.0 || request.max_gap > 5.0;
            request.verdict = if is_late { Verdict::SlowStart } else { Verdict::Good };
            request.bytes = Some(4.0 * request.input as f32);
            *made += 1.0;
            *made < request.output
        });
    }
    requests
}

fn steadily(_: f64, step: f64) -> f64 {
    step
}

fn slowly(now: f64, step: f64) -> f64 {
    if CHANGE.contains(&now) { 2.0 * step } else { step }
}

fn hanging(now: f64, step: f64) -> f64 {
    if (CHANGE.start..330.0).contains(&now) { 330.0 - now } else { step }
}

fn profiles() -> Vec<Profile> {
    let profile = |tenant: Option<&str>| Profile {
        model: Some("m".into()),
        labels: Vec::from_iter(tenant.map(|tenant| ("tenant".into(), tenant.into()))),
        engine_version: None,
    };
    [Some("chat"), Some("agent"), None, Some("newcomer")].map(profile).into()
}

fn found_with(replicas: Vec<Vec<Request>>, profiles: &[Profile]) -> Vec<Incident> {
    let instances = Vec::from_iter((0..replicas.len()).map(|number| format!("pod-{number}")));
    let mut requests = Vec::new();
    for (instance, own) in (0..).zip(replicas) {
        requests
            .extend(own.iter().map(|it| Request { ids: NameIds { instance, ..it.ids }, ..*it }));
    }
    requests.sort_by(|a, b| a.arrival.total_cmp(&b.arrival));
    incidents(&requests, Names { classes: &[("default", 0.99)], instances: &instances, profiles })
}

fn found(replicas: Vec<Vec<Request>>) -> Vec<Incident> {
    found_with(replicas, &profiles())
}

fn blame(incident: &Incident) -> (Cause, String) {
    (incident.cause, incident.culprit.as_ref().map(Culprit::to_string).unwrap_or_default())
}

#[track_caller]
fn assert_blames(replicas: Vec<Vec<Request>>, cause: Cause, culprit: &str) {
    let found = found(replicas);
    assert_eq!(Vec::from_iter(found.iter().map(blame)), [(cause, culprit.into())], "{found:?}");
}

fn fleet(odd_one: Vec<Request>, others: u64) -> Vec<Vec<Request>> {
    [odd_one]
        .into_iter()
        .chain((0..others).map(|seed| serve(traffic(seed + 9), steadily)))
        .collect()
}

#[test]
fn a_healthy_server_has_no_incident_even_with_a_hiccup() {
    let hiccup = |now: f64, step| if (300.0..303.0).contains(&now) { 303.0 - now } else { step };
    let requests = serve(traffic(1), hiccup);
    assert!(requests.iter().filter(|request| request.is_miss()).count() > 15);
    assert_eq!(found(vec![requests]), []);
}

#[test]
fn a_flood_is_laid_on_its_sender_and_not_on_the_largest_tenant() {
    for (tenant, culprit) in
        [(CHAT, "tenant chat"), (UNTAGGED, "clients with no tenant"), (NEWCOMER, "tenant newcomer")]
    {
        let requests = [traffic(1), sent(tenant, 7.0, CHANGE, 1)].concat();
        assert_blames(vec![serve(requests, steadily)], Cause::MoreRequests, culprit);
    }
}

#[test]
fn a_senders_rate_is_that_of_its_flood_even_if_misses_began_before_it() {
    for (tenant, expected) in [(NEWCOMER, 16.0), (CHAT, 20.0)] {
        let requests = [traffic(1), sent(tenant, 16.0, 360.0..400.0, 1)].concat();
        let mut requests = serve(requests, steadily);
        let early = requests.iter_mut().filter(|it| (270.0..360.0).contains(&it.arrival));
        early.step_by(5).for_each(|request| request.verdict = Verdict::SlowStart);
        let [incident] = &found(vec![requests])[..] else { panic!("not one incident") };
        let (before, _) = incident.explanation.split_once(" requests/s").expect("a rate");
        let rate: f64 = before.rsplit(' ').next().unwrap().parse().unwrap();
        assert!((rate / expected - 1.0).abs() < 0.1, "{incident:?}");
    }
}

#[test]
fn many_cheap_requests_are_not_blamed_for_anothers_flood() {
    let cheap = |it| Request { input: 20.0, output: 5.0, answer: 5.0, ..it };
    let cheap = sent(UNTAGGED, 5.0, CHANGE, 1).into_iter().map(cheap).collect();
    let requests = [traffic(1), sent(CHAT, 8.0, CHANGE, 1), cheap].concat();
    assert_blames(vec![serve(requests, steadily)], Cause::MoreRequests, "tenant chat");
}

#[test]
fn the_longest_prompts_of_a_flood_are_no_giants() {
    let mut flood = sent(NEWCOMER, 10.0, CHANGE, 1);
    for (place, request) in flood.iter_mut().enumerate() {
        request.input = if place % 40 == 0 { 2000.0 } else { 2.0 * request.input };
    }
    let usual = traffic(1).into_iter().filter(|request| request.sender != AGENT).collect();
    let requests = [usual, flood].concat();
    assert_blames(vec![serve(requests, steadily)], Cause::MoreRequests, "tenant newcomer");
}

#[test]
fn nobody_is_blamed_when_everyone_sends_more() {
    let more = traffic(2).into_iter().filter(|request| CHANGE.contains(&request.arrival));
    let requests = traffic(1).into_iter().chain(more).collect();
    assert_blames(vec![serve(requests, steadily)], Cause::MoreRequests, "");
}

#[test]
fn load_that_grows_slowly_is_found_against_a_much_earlier_time() {
    let minutes = (0..32).map(f64::from);
    let ramp = minutes.flat_map(|it| sent(CHAT, 7.0 + 0.2 * it, 60.0 * it..60.0 * (it + 1.0), 1));
    let found = found(vec![serve(ramp.collect(), steadily)]);
    assert!(
        !found.is_empty() && found.iter().all(|it| it.cause == Cause::MoreRequests),
        "{found:?}"
    );
}

#[test]
fn each_change_of_lengths_has_its_own_cause() {
    let longer_answer =
        |it: &mut Request| (it.output, it.answer) = (3.5 * it.output, 3.5 * it.answer);
    for (tenant, change, cause, culprit) in [
        (
            Some(CHAT),
            (|it| it.input *= 6.0) as fn(&mut Request),
            Cause::LongerPrompts,
            "tenant chat",
        ),
        (Some(CHAT), longer_answer, Cause::LongerAnswers, "tenant chat"),
        (None, longer_answer, Cause::LongerAnswers, ""),
        (Some(AGENT), |it| it.cached = Some(0.0), Cause::CacheMisses, "tenant agent"),
    ] {
        assert_blames(vec![serve(changed(traffic(1), tenant, change), steadily)], cause, culprit);
    }
}

#[test]
fn a_few_giant_prompts_are_no_hang() {
    let mut count = 0;
    let requests = changed(traffic(1), Some(UNTAGGED), |request| {
        count += 1;
        request.input = if count % 20 == 1 { 100_000.0 } else { request.input };
    });
    assert_blames(vec![serve(requests, steadily)], Cause::LongerPrompts, "clients with no tenant");
}

#[test]
fn anothers_long_prompts_do_not_hide_the_giants() {
    let sized = |input, it| Request { input, ..it };
    let giants = sent(NEWCOMER, 0.4, 380.0..400.0, 1).into_iter().map(|it| sized(40_000.0, it));
    let usual = Vec::from_iter(traffic(1).into_iter().filter(|request| request.sender != AGENT));
    let long = sent(AGENT, 1.5, 290.0..400.0, 1).into_iter();
    let long =
        long.map(|it| Request { cached: Some(0.0), answer: 2.0, output: 2.0, ..sized(1400.0, it) });
    let harmless = [usual, long.collect()].concat();
    assert_eq!(found(vec![serve(harmless.clone(), steadily)]), []);
    let requests = [harmless, giants.take(3).collect()].concat();
    assert_blames(vec![serve(requests, steadily)], Cause::LongerPrompts, "tenant newcomer");
}

#[test]
fn a_slower_release_is_named_with_its_factor_and_its_version() {
    let versions = ["1.0", "1.1"].map(|version| {
        profiles().into_iter().map(move |it| Profile { engine_version: Some(version.into()), ..it })
    });
    let requests = serve(changed(traffic(1), None, |request| request.ids.profile += 4), slowly);
    let [incident] =
        &found_with(vec![requests], &Vec::from_iter(versions.into_iter().flatten()))[..]
    else {
        panic!("not one incident")
    };
    assert_eq!(blame(incident), (Cause::SlowerServer, String::new()));
    let words = Vec::from_iter(incident.explanation.split(' '));
    let factor: f64 =
        words[words.iter().position(|&it| it == "times").unwrap() - 1].parse().unwrap();
    assert!(
        (factor - 2.0).abs() < 0.1 && incident.explanation.ends_with("1.0 to 1.1."),
        "{incident:?}"
    );
    let healthy = serve(traffic(1), steadily).into_iter();
    let tpot = healthy.map(|it| f64::from((it.elapsed - it.ttft.unwrap()) / (it.output - 1.0)));
    let tpot = 1e3 * crate::analysis::statistics::median(tpot).unwrap();
    let before: f64 =
        words[words.iter().position(|&it| it == "against").unwrap() + 1].parse().unwrap();
    assert!((before / tpot - 1.0).abs() < 0.03, "{tpot} {incident:?}");
}

#[test]
fn a_hang_starts_when_the_output_stops() {
    let found = found(vec![serve(traffic(1), hanging)]);
    assert_eq!(Vec::from_iter(found.iter().map(blame)), [(Cause::Hang, String::new())]);
    assert!((299..=300).contains(&found[0].from.as_second()), "{found:?}");
}

#[test]
fn failures_go_by_their_outcome() {
    for (tenant, outcome, cause, culprit) in [
        (None, Outcome::Unreachable, Cause::Down, ""),
        (Some(AGENT), Outcome::UpstreamError, Cause::Errors, "tenant agent"),
        (Some(CHAT), Outcome::Truncated, Cause::Errors, "tenant chat"),
        (None, Outcome::ClientError, Cause::ClientErrors, ""),
        (None, Outcome::Rejected, Cause::Unknown, ""),
        (None, Outcome::Shutdown, Cause::Unknown, ""),
    ] {
        let requests = changed(traffic(1), tenant, |request| fail(request, outcome));
        assert_blames(vec![serve(requests, steadily)], cause, culprit);
    }
}

#[test]
fn three_requests_a_minute_are_enough_to_show_an_outage() {
    let requests =
        changed(sent(CHAT, 0.05, 0.0..500.0, 3), None, |it| fail(it, Outcome::Unreachable));
    assert_blames(vec![serve(requests, steadily)], Cause::Down, "");
}

#[test]
fn a_server_that_was_always_too_small_never_held() {
    let requests = [traffic(1), traffic(2)].concat();
    assert_blames(vec![serve(requests, steadily)], Cause::NeverHeld, "");
}

#[test]
fn one_replica_of_a_fleet_is_named() {
    assert_blames(fleet(serve(traffic(1), slowly), 3), Cause::SlowerServer, "instance pod-0");
    assert_blames(fleet(serve(traffic(1), hanging), 3), Cause::Hang, "instance pod-0");
    let always_slow = serve(traffic(1), |_, step| 2.0 * step);
    assert_blames(fleet(always_slow, 3), Cause::SlowerServer, "instance pod-0");

    let (moved, rest) = traffic(2).into_iter().partition(|it| CHANGE.contains(&it.arrival));
    let replicas = [[traffic(1), moved].concat(), rest, traffic(3)];
    assert_blames(
        replicas.map(|it| serve(it, steadily)).into(),
        Cause::Imbalance,
        "instance pod-0",
    );
}

#[test]
fn a_small_replica_that_fails_wholly_is_not_lost_in_its_fleet() {
    let requests =
        changed(sent(CHAT, 0.6, 0.0..500.0, 1), None, |it| fail(it, Outcome::UpstreamError));
    assert_blames(fleet(serve(requests, steadily), 5), Cause::Errors, "instance pod-0");
}

/// Shows the requests to a watch as a tap would, and gives what it says at each of the times.
fn watched(
    requests: &[Request],
    times: impl IntoIterator<Item = u32>,
) -> Vec<(Option<Incident>, bool)> {
    let (mut watch, profiles, class) = (Watch::default(), profiles(), "default".into());
    let mut ending = requests.to_vec();
    ending.sort_by(|a, b| a.end().total_cmp(&b.end()));
    let mut ending = ending.into_iter().peekable();
    let look = |second: u32| {
        let now = f64::from(second);
        while let Some(request) = ending.next_if(|request| request.end() <= now) {
            let profile = profiles[usize::from(request.ids.profile)].clone();
            watch.add(request, &class, &Profile { engine_version: Some("1".into()), ..profile });
        }
        let open = requests.iter().filter(|it| it.arrival < now && it.end() > now).map(|it| {
            let elapsed = (now - it.arrival) as f32;
            let ttft = it.ttft.filter(|&ttft| ttft <= elapsed);
            let silence = ttft
                .map(|_| if it.max_gap > 5.0 { (now - CHANGE.start).max(0.0) as f32 } else { 0.0 });
            let output =
                ttft.map_or(0.0, |ttft| it.output * (elapsed - ttft) / (it.elapsed - ttft));
            let is_late = ttft.unwrap_or(elapsed) > 1.0;
            let open = Request {
                elapsed,
                ttft,
                silence,
                max_gap: silence.unwrap_or_default(),
                input: 0.0,
                cached: None,
                output,
                answer: output,
                outcome: None,
                verdict: if is_late { Verdict::SlowStart } else { Verdict::Excluded },
                ..*it
            };
            (open, &class, profiles[usize::from(it.ids.profile)].clone())
        });
        watch.look(
            open,
            |_| 0.99,
            (now, Timestamp::from_second(1000 + i64::from(second)).unwrap()),
        );
        (watch.incident().cloned(), watch.is_hung())
    };
    times.into_iter().map(look).collect()
}

#[test]
fn live_a_flood_is_named_within_fifteen_seconds_and_is_never_a_hang() {
    let requests = serve([traffic(1), sent(NEWCOMER, 20.0, 300.0..320.0, 1)].concat(), steadily);
    let first_miss = requests.iter().find(|request| request.is_miss()).unwrap().arrival as u32 + 1;
    let seen = watched(&requests, [290, first_miss + 15, 330, 499]);
    let flood = Some((Cause::MoreRequests, "tenant newcomer".into()));
    assert_eq!(
        Vec::from_iter(seen.iter().map(|it| it.0.as_ref().map(blame))),
        [None, flood.clone(), flood, None]
    );
    assert!(seen.iter().all(|(_, is_hung)| !is_hung));
    assert_eq!(seen[2].0.as_ref().unwrap().from.as_second(), 999 + i64::from(first_miss));
}

#[test]
fn live_a_hang_shows_while_it_lasts_even_after_an_overload() {
    for more in [vec![], sent(CHAT, 9.0, 250.0..300.0, 1)] {
        let seen = watched(&serve([traffic(1), more].concat(), hanging), [299, 305, 310, 345]);
        assert_eq!(Vec::from_iter(seen.iter().map(|it| it.1)), [false, false, true, false]);
        assert_eq!(seen[2].0.as_ref().map(|it| it.cause), Some(Cause::Hang));
    }
}

#[test]
fn live_a_few_streams_that_may_be_silent_hide_no_hang() {
    let is_hung = |is_excused: fn(&Request) -> bool| {
        let requests = serve(traffic(1), hanging).into_iter();
        let requests =
            requests.map(|it| Request { is_excused: it.elapsed > 9.0 && is_excused(&it), ..it });
        watched(&Vec::from_iter(requests), [312])[0].1
    };
    assert!(is_hung(|request| request.arrival < CHANGE.start + 1.0));
    assert!(!is_hung(|_| true));
}

#[test]
fn live_long_unstreamed_answers_that_fill_the_slots_are_no_hang() {
    let mut long = sent(NEWCOMER, 50.0, 300.0..301.0, 1);
    long.iter_mut().for_each(|request| (request.output, request.max_output) = (5000.0, None));
    let mut requests = serve([traffic(1), long].concat(), steadily);
    for request in requests.iter_mut().filter(|request| request.ids.profile == NEWCOMER) {
        (request.streamed, request.ttft) = (false, None);
    }
    for (incident, is_hung) in watched(&requests, [315, 340, 360]) {
        assert!(!is_hung && incident.unwrap().cause != Cause::Hang);
    }
}

#[test]
fn live_clients_that_all_leave_just_before_their_answer_are_no_hang() {
    let mut requests = serve(sent(CHAT, 4.0, 0.0..500.0, 1), steadily);
    for request in requests.iter_mut() {
        (request.streamed, request.ttft) = (false, None);
        // The queue grows until no client is patient enough.
        if request.arrival > CHANGE.start {
            request.elapsed = (1.0 + (request.arrival - CHANGE.start) / 4.0).min(9.0) as f32;
            request.verdict = Verdict::SlowTotal;
            request.outcome =
                Some(if request.elapsed < 9.0 { Outcome::Completed } else { Outcome::Abandoned });
        }
    }
    for (incident, is_hung) in watched(&requests, [350, 400]) {
        assert!(!is_hung && incident.unwrap().cause != Cause::Hang);
    }
}

#[test]
fn live_a_server_that_answers_again_is_no_longer_down() {
    let mut requests =
        serve(changed(traffic(1), None, |it| fail(it, Outcome::Unreachable)), steadily);
    for request in requests.iter_mut().filter(|request| request.arrival > CHANGE.end) {
        request.verdict = Verdict::SlowTokens;
    }
    let causes = watched(&requests, [390, 470]).into_iter().map(|it| it.0.unwrap().cause);
    assert_eq!(Vec::from_iter(causes), [Cause::Down, Cause::Unknown]);
}

#[test]
fn live_an_incident_outlasts_the_memory_of_its_start() {
    let mut flood = sent(NEWCOMER, 200.0, 300.0..500.0, 1);
    flood.iter_mut().for_each(|request| fail(request, Outcome::Rejected));
    let misses = flood.len() as u64;
    let seen = watched(&serve([traffic(1), flood].concat(), steadily), [320, 400, 500]);
    let last = seen[2].0.as_ref().unwrap();
    assert_eq!(blame(last), (Cause::MoreRequests, "tenant newcomer".into()));
    assert_eq!((last.from.as_second(), last.misses), (1300, misses));
}

#[test]
fn live_a_flood_is_named_among_endless_tenants() {
    let (mut watch, class) = (Watch::default(), "default".into());
    let requests = serve([traffic(1), sent(NEWCOMER, 7.0, CHANGE, 1)].concat(), steadily);
    for (number, request) in requests.iter().enumerate().filter(|(_, it)| it.arrival < 380.0) {
        let tenant =
            if request.ids.profile == NEWCOMER { "newcomer".into() } else { number.to_string() };
        let profile = Profile { labels: vec![("tenant".into(), tenant)], ..profiles()[0].clone() };
        watch.add(*request, &class, &profile);
    }
    watch.look([].into_iter(), |_| 0.99, (380.0, Timestamp::UNIX_EPOCH));
    assert_eq!(watch.incident().map(blame), Some((Cause::MoreRequests, "tenant newcomer".into())));
}

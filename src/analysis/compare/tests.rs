use serde_json::json;

use super::speed::{Observation, middle};
use super::*;
use crate::analysis::capacity::tests::row;
use crate::analysis::forecast::simulation::Scenario;
use crate::meter::record::Outcome;

const CHAT: Scenario = Scenario::CHAT;

fn observe(scenario: Scenario, rate: f64, count: usize, seed: u64) -> Observations {
    Observations::of_replica(&scenario.log(rate, count, seed))
}

fn against_chat(scenario: Scenario, rate: f64, count: usize) -> Comparison {
    Comparison::of_speed(&observe(CHAT, 10.0, 4000, 1), &observe(scenario, rate, count, 2), 0.1)
}

#[track_caller]
fn assert_found(found: &Comparison, finding: Finding, factor: f64) {
    let changes = [found.ttft.unwrap(), found.tpot.unwrap()];
    assert_eq!((found.finding, found.unknown), (finding, None), "{changes:?}");
    for (change, tolerance) in changes.into_iter().zip([0.06, 0.02]) {
        assert!((change.ratio / factor - 1.0).abs() < tolerance, "{change:?}");
        assert!(change.low < change.ratio && change.ratio < change.high, "{change:?}");
    }
}

#[test]
fn more_load_or_longer_prompts_are_not_a_slower_server() {
    assert_found(&against_chat(CHAT, 16.0, 4000), Finding::Same, 1.0);
    assert_found(&against_chat(Scenario { input: 800.0, ..CHAT }, 7.0, 4000), Finding::Same, 1.0);
}

#[test]
fn other_prompt_lengths_widen_the_interval_toward_what_they_could_hide() {
    let margins = |longer: f64, rate| {
        let scenario = Scenario { input: longer * CHAT.input, ..CHAT };
        let Change { low, ratio, high, .. } = against_chat(scenario, rate, 4000).ttft.unwrap();
        [low < 0.9 * ratio, high > 1.1 * ratio]
    };
    assert_eq!(margins(1.0, 10.0), [false, false]);
    assert_eq!(margins(2.0, 7.0), [true, false]);
    assert_eq!(margins(0.5, 10.0), [false, true]);
}

#[test]
fn bursts_are_not_a_slower_server() {
    let found = |scenario: Scenario| {
        let rng = &mut fastrand::Rng::with_seed(2);
        let (mut requests, mut arrival) = (scenario.arrivals(10.0, 4000, rng), 0.0);
        for request in &mut requests {
            // Most gaps are tiny, and their mean is still 0.1 s.
            arrival += rng.f64().powi(9);
            request.arrival = arrival;
        }
        let after = Observations::of_replica(&scenario.serve(requests, rng));
        Comparison::of_speed(&observe(CHAT, 10.0, 4000, 1), &after, 0.05)
    };
    let same = found(CHAT);
    let ttft = same.ttft.unwrap();
    assert!(ttft.low < 1.0 && ttft.ratio > 1.1, "{ttft:?}");
    assert_eq!(same.finding, Finding::Unknown);
    assert_eq!(found(CHAT.slowed(1.2)).finding, Finding::Slower);
}

#[test]
fn a_change_is_found_behind_a_load_that_hides_it() {
    assert_found(&against_chat(CHAT.slowed(1.2), 5.0, 4000), Finding::Slower, 1.2);
    assert_found(&against_chat(CHAT.slowed(0.8), 18.0, 4000), Finding::Faster, 0.8);
}

#[test]
fn an_unknown_finding_has_its_reason() {
    let reason = |found: Comparison| (found.finding == Finding::Unknown).then_some(found.unknown);
    assert_eq!(reason(against_chat(CHAT.slowed(2.0), 5.0, 90)), Some(Some(Unknown::TooFewStreams)));
    assert_eq!(reason(against_chat(CHAT, 100.0, 1000)), Some(Some(Unknown::LoadsDiffer)));
    assert_eq!(reason(against_chat(CHAT.slowed(1.1), 10.0, 500)), Some(Some(Unknown::TooClose)));
}

#[test]
fn swapping_the_sides_inverts_the_ratio() {
    let (one, other) = (observe(CHAT, 10.0, 1000, 1), observe(CHAT.slowed(1.3), 6.0, 1000, 2));
    let forth = Comparison::of_speed(&one, &other, 0.05).ttft.unwrap();
    let back = Comparison::of_speed(&other, &one, 0.05).ttft.unwrap();
    for product in [forth.ratio * back.ratio, forth.low * back.high, forth.high * back.low] {
        assert!((product - 1.0).abs() < 1e-9, "{forth:?} {back:?}");
    }
}

#[test]
fn a_finding_needs_the_whole_interval() {
    for (low, high, finding) in [
        (1.06, 1.5, Finding::Slower),
        (1.04, 1.5, Finding::Unknown),
        (0.96, 1.04, Finding::Same),
        (0.5, 0.96, Finding::Same),
        (0.5, 0.94, Finding::Faster),
        // A change of exactly the threshold is within it.
        (1.05, 1.05, Finding::Same),
        (0.95, 0.95, Finding::Same),
    ] {
        assert_eq!(Finding::of(Change { low, high, ..Change::default() }, 0.05), finding);
    }
}

#[test]
fn a_gain_in_one_latency_hides_nothing_in_the_other() {
    use Finding::{Faster, Same, Slower, Unknown};
    let with_faster = [Slower, Unknown, Same].map(|other| Finding::of_both([Faster, other]));
    assert_eq!(with_faster, [Slower, Unknown, Faster]);
}

/// Observations with these latencies, which all had the same work and this load.
fn at_load(load: f64, latencies: impl IntoIterator<Item = f64>) -> Vec<Observation> {
    let work = [1.0, 0.0, 0.0, 0.0];
    let observation =
        |seconds| Observation { arrival: 0.0, seconds, work, load, length: 1.0, unevenness: 0.0 };
    latencies.into_iter().map(observation).collect()
}

fn rounded(value: f64) -> f64 {
    (1e4 * value).round() / 1e4
}

#[test]
fn the_interval_comes_from_how_the_blocks_of_time_differ() {
    // The logarithms rise by 0.01 from block to block. Without one block, the mean of the middle half
    // lies 0.005 from the whole's, or 0.0033 or 0.0011 for the four blocks in the middle.
    // Their squares add up to 0.000175, and 2.262 × √(0.9 × 0.000175) is 0.0284.
    let rising = at_load(1.0, (0..400).map(|index| (f64::from(index / 40) / 100.0).exp()));
    let steady = at_load(1.0, [1.0; 100]);
    let Change { ratio, low, high, .. } = Change::new([&steady, &rising]).unwrap();
    let logarithms = [low, ratio, high].map(|it| rounded(it.ln()));
    assert_eq!(logarithms, [0.0166, 0.045, 0.0734]);

    // The sides' errors are independent, so two such sides have √2 times that margin.
    assert_eq!(rounded(Change::new([&rising, &rising]).unwrap().high.ln()), 0.0401);
}

#[test]
fn the_interval_covers_the_results_of_both_fits() {
    // Before, every request takes 2 s, for a work of 1 or 2. After, each takes a second for each unit
    // of its work, which is 2 or 4. So the two fits give ratios of about √2 and 1 ÷ √2.
    let side = |work: [f64; 2], seconds: [f64; 2]| {
        let mut side = at_load(1.0, (0..400).map(|index| 1.0 + f64::from(index) / 10_000.0));
        for (index, observation) in side.iter_mut().enumerate() {
            observation.work[1] = work[index % 2];
            observation.seconds *= seconds[index % 2];
        }
        side
    };
    let (before, after) = (side([1.0, 2.0], [2.0, 2.0]), side([2.0, 4.0], [2.0, 4.0]));
    let forth = Change::new([&before, &after]).unwrap();
    let back = Change::new([&after, &before]).unwrap();
    assert!(forth.low < 0.71 && forth.high > 1.41, "{forth:?}");
    assert_eq!([forth.low * back.high, forth.high * back.low].map(rounded), [1.0; 2]);
}

#[test]
fn only_the_loads_that_both_sides_met_count_each_by_its_weight() {
    let side = |cells: [(f64, usize, f64); 3]| {
        cells.map(|(load, count, excess)| at_load(load, vec![f64::exp(excess); count])).concat()
    };
    let change = |before, after| {
        Change::new([&side(before), &side(after)]).map(|change| rounded(change.ratio.ln()))
    };
    let before = [(1.0, 60, 0.0), (2.0, 60, 0.0), (4.0, 570, 0.0)];
    for (after, expected) in [
        // The weights are 60 × 30 ÷ 90 = 20, and 60 × 60 ÷ 120 = 30.
        ([(1.0, 30, 0.1), (2.0, 60, 0.2), (8.0, 10, 9.0)], Ok(0.16)),
        // A cell takes three of each side. Its weight is then 60 × 3 ÷ 63, or 2 ÷ 23 of the whole.
        ([(1.0, 2, 2.3), (2.0, 60, 0.0), (8.0, 38, 9.0)], Ok(0.0)),
        ([(1.0, 3, 2.3), (2.0, 60, 0.0), (8.0, 37, 9.0)], Ok(0.2)),
        ([(1.0, 2, 0.0), (2.0, 59, 0.0), (8.0, 39, 9.0)], Err(Unknown::LoadsDiffer)),
        // All that the sides share lies in one block of time, so there is no interval.
        ([(1.0, 0, 0.0), (4.0, 40, 0.0), (8.0, 360, 9.0)], Err(Unknown::LoadsDiffer)),
        ([(1.0, 33, 0.0), (2.0, 33, 0.0), (4.0, 33, 0.0)], Err(Unknown::TooFewStreams)),
    ] {
        assert_eq!(change(before, after), expected, "{after:?}");
    }
}

#[test]
fn the_middle_leaves_out_a_quarter_at_each_end() {
    assert_eq!(middle([9.0, 90.0, 1.0]), 9.0);
    assert_eq!(middle([90.0, 2.0, 0.0, 4.0]), 3.0);
}

#[test]
fn a_level_has_each_sides_share_and_its_latency_if_it_has_twenty() {
    let before = [at_load(2.0, [3.0; 20]), at_load(8.0, [3.0; 60])].concat();
    let after = [at_load(2.2, [6.0; 20]), at_load(8.0, [6.0; 5])].concat();
    let figures = |level: &Level| {
        let sides = [&level.before, &level.after].map(|it| (it.share, it.seconds.map(rounded)));
        (rounded(level.load), sides)
    };
    assert_eq!(
        Level::all([&before, &after]).iter().map(figures).collect::<Vec<_>>(),
        [(2.1, [(0.25, Some(3.0)), (0.8, Some(6.0))]), (8.0, [(0.75, Some(3.0)), (0.2, None)])]
    );
    assert_eq!(Level::all([&before, &[]]).len(), 0);
}

fn stream(arrival: f64, ttft: f64) -> Row {
    let fields = json!({
        "ttft_seconds": ttft, "duration_seconds": ttft + 4.0, "input_tokens": 50, "output_tokens": 9,
    });
    row(arrival, fields)
}

#[test]
fn all_requests_of_an_instance_are_load_but_only_those_included_are_observed() {
    let times = [(0.0, 1.0), (11.0, 1.0), (10.0, 4.0), (16.0, 1.0), (30.0, 0.0), (50.0, 1.0)];
    let mut rows: Vec<_> = times.map(|(arrival, ttft)| stream(arrival, ttft)).into();
    rows[1].ids.group = 1;
    for arrival in [0.0, 12.0, 50.0] {
        rows.push(stream(arrival, 1.0));
        rows.last_mut().unwrap().ids.instance = 1;
    }
    let split = Split::new(&rows, &[], &[], |row| Some(row.ids.group));
    let found = split.side(vec![0]).observations(Cache::Counted);
    let ttfts: Vec<_> = found.ttft.iter().map(|it| (it.seconds, it.work, it.load)).collect();
    assert_eq!(
        ttfts,
        [
            (4.0, [1.0, 0.0, 50.0, 50.0], 1.0),
            (1.0, [1.0, 0.0, 50.0, 0.0], 1.0),
            (1.0, [1.0, 1.0, 50.0, 0.0], 2.0),
        ]
    );
    let tpots: Vec<_> = found.tpot.iter().map(|it| (it.arrival, it.load)).collect();
    assert_eq!(tpots, [(10.0, 1.75), (12.0, 1.0), (16.0, 1.25), (30.0, 1.0)]);
}

#[test]
fn only_too_many_streams_are_thinned_out() {
    let observed = |others: Row| {
        let mut rows: Vec<_> = (0..102).map(|at| stream(10.0 * f64::from(at), 1.0)).collect();
        // These are on another instance, and lack the token counts to be observed.
        rows.resize(100_001, others);
        for row in &mut rows[102..] {
            row.ids.instance = 1;
        }
        Split::new(&rows, &[], &[], |_| Some(0))
            .side(vec![0])
            .observations(Cache::Counted)
            .tpot
            .len()
    };
    assert_eq!(observed(row(0.0, json!({}))), 100);
    assert_eq!(observed(row(0.0, json!({"ttft_seconds": 1}))), 50);
}

/// 1,000 lone streams, whose TTFT goes with the uncached part of their prompts.
fn version(change: impl Fn(u32, &mut Row)) -> Vec<Row> {
    let request = |number: u32| {
        let mut row = prompted(number, 1000 + number % 10, Some(0));
        change(number, &mut row);
        row
    };
    (0..1000).map(request).collect()
}

fn prompted(number: u32, input: u32, cached: Option<u32>) -> Row {
    let ttft = 0.01 + 1e-4 * f64::from(input - cached.unwrap_or(0));
    let fields = json!({
        "ttft_seconds": ttft, "duration_seconds": ttft + 1.0, "output_tokens": 11,
        "input_tokens": input, "cached_input_tokens": cached, "input_tokens_source": "usage",
    });
    row(10.0 * f64::from(number), fields)
}

fn compared(sides: [&[Row]; 2], profiles: [&[Profile]; 2]) -> Comparison {
    let splits = [0, 1].map(|side| Split::new(sides[side], &[], profiles[side], |_| Some(0)));
    Comparison::new(splits.each_ref().map(|split| split.side(vec![0])), 0.1)
}

fn finding(before: &[Row], after: &[Row]) -> Finding {
    let profiles = [Profile::default()];
    compared([before, after], [&profiles; 2]).finding
}

#[test]
fn more_failures_are_worse_unless_chance_explains_them() {
    let ending = |outcome, times| {
        version(move |number, row| {
            if number < times {
                row.outcome = outcome;
            }
        })
    };
    for (outcome, [was, is], expected) in [
        (Outcome::Truncated, [1, 30], Finding::Worse),
        (Outcome::Unreachable, [0, 1000], Finding::Worse),
        (Outcome::Rejected, [1, 10], Finding::Unknown),
        (Outcome::UpstreamError, [1, 4], Finding::Same),
        (Outcome::UpstreamError, [300, 310], Finding::Same),
        (Outcome::UpstreamError, [30, 1], Finding::Same),
        // The clients may be to blame, so these neither pass nor fail.
        (Outcome::ClientError, [10, 300], Finding::Unknown),
        (Outcome::Abandoned, [0, 100], Finding::Unknown),
        (Outcome::Cancelled, [0, 300], Finding::Same),
    ] {
        let found = finding(&ending(outcome, was), &ending(outcome, is));
        assert_eq!(found, expected, "{outcome:?}: {was} and {is}");
    }
}

#[test]
fn a_version_that_holds_up_some_requests_does_not_pass() {
    let pausing = |one_in: u32, first: f64, later: f64| {
        version(move |number, request| {
            let [first, later] =
                [first, later].map(|it| if number % one_in == 0 { it } else { 0.0 });
            let fields = json!({
                "ttft_seconds": 0.1 + first, "duration_seconds": 1.1 + first + later,
                "input_tokens": 1000, "output_tokens": 11,
            });
            *request = row(10.0 * f64::from(number), fields);
        })
    };
    let (steady, profiles) = (pausing(1, 0.0, 0.0), [Profile::default()]);
    let reason = |sides: [&[Row]; 2]| compared(sides, [&profiles; 2]).unknown;
    for pauses in [pausing(20, 3.0, 0.0), pausing(20, 0.0, 5.0)] {
        assert_eq!(reason([&steady, &pauses]), Some(Unknown::MoreOutliers));
        assert_eq!([reason([&pauses, &pauses]), reason([&pauses, &steady])], [None; 2]);
    }
    assert_eq!(reason([&steady, &pausing(100, 3.0, 5.0)]), None);
}

#[test]
fn a_lost_cache_is_worse_whether_the_server_logs_zero_or_nothing() {
    let caching = |cached| version(move |number, row| *row = prompted(number, 1000, cached));
    let before = caching(Some(900));
    assert_eq!(finding(&before, &caching(Some(890))), Finding::Same);
    assert_eq!(finding(&before, &caching(Some(0))), Finding::Worse);
    assert_eq!(finding(&before, &caching(None)), Finding::Worse);

    // A cache that still works, but is no longer reported, changes nothing in either direction.
    let unreported = prompted(0, 1000, None).cached_input;
    let silent: Vec<_> = before
        .iter()
        .copied()
        .map(|mut row| {
            row.cached_input = unreported;
            row
        })
        .collect();
    assert_eq!([finding(&before, &silent), finding(&silent, &before)], [Finding::Same; 2]);
}

#[test]
fn the_cache_is_compared_within_each_tenant_whatever_else_tells_the_sides_apart() {
    let tenants = |model: &str| {
        ["agent", "chat"].map(|tenant| Profile {
            model: Some(model.into()),
            labels: vec![("tenant".into(), tenant.into())],
            engine_version: None,
        })
    };
    let mix = |agents: u32, cached: u32| {
        version(move |number, row| {
            let is_agent = number % 10 < agents;
            *row = prompted(number, 1000, Some(if is_agent { cached } else { 0 }));
            row.ids.profile = u16::from(!is_agent);
        })
    };
    let harms = |after: Vec<Row>| {
        compared([&mix(8, 900), &after], [&tenants("old"), &tenants("new")]).worse
    };
    assert_eq!(harms(mix(2, 900)), []);
    assert_eq!(harms(mix(9, 700)), [Harm::LostCache]);
}

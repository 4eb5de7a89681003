//! The capacity, against that of simulated servers in long steady runs.

use std::f64::consts::TAU;
use std::sync::LazyLock;

use serde_json::{Value, json};

use crate::server::{Server, log};
use crate::{assert_near, evenly, printed, upstream};

/// It completes 22 requests a second at most.
const SERVER: Server = Server::new(67, 0.0302);
/// With few slots and long answers, misses rise gently with the load.
const SLOW: Server = Server::new(24, 0.095);
static TRUE_CAPACITY: LazyLock<f64> = LazyLock::new(|| SERVER.true_capacity());
const RISING: [(f64, f64); 6] =
    [(90.0, 0.5), (90.0, 0.75), (120.0, 0.95), (90.0, 1.1), (70.0, 1.3), (70.0, 1.5)];

/// The load's rates, and the expected one, are shares of the true capacity.
#[track_caller]
fn assert_capacity(server: &Server, load: &[(f64, f64)], share: f64, bound: &str) {
    let load: Vec<_> =
        load.iter().map(|(seconds, share)| (*seconds, share * *TRUE_CAPACITY)).collect();
    let capacity = &upstream(&[], log(&server.serve(&load, 1), "a"))["capacity"];
    assert_near(&capacity["requests_per_second"], share * *TRUE_CAPACITY, 0.1);
    assert_eq!(capacity["bound"], bound);
}

#[test]
fn where_20_held_and_30_offered_completed_22_the_capacity_is_20() {
    let log = log(&SERVER.serve(&[(300.0, 20.0), (120.0, 30.0)], 1), "a");
    // Without a latency objective, only the queue shows the overload.
    for flags in [&[][..], &["--slo-preset", "offline"]] {
        let found = upstream(flags, &log);
        let capacity = &found["capacity"];
        assert_near(&capacity["requests_per_second"], 20.0, 0.07);
        assert_near(&capacity["output_tokens_per_second"], 2000.0, 0.07);
        assert_near(&capacity["mean_output_tokens"], 100.0, 0.03);
        assert_eq!(capacity["bound"], "measured");

        let overload = found["load_curve"]["levels"].as_array().unwrap().last().unwrap();
        assert_near(&overload["offered_requests_per_second"], 30.0, 0.07);
        assert_near(&overload["throughput"]["requests_per_second"], 22.0, 0.03);
        assert_eq!(overload["stretches_failed"], overload["stretches"]);
        assert!(overload["mean_waiting"].as_f64().unwrap() > 100.0);
    }
}

#[test]
fn rising_stages_show_the_capacity() {
    assert_capacity(&SERVER, &RISING, 1.0, "measured");
}

#[test]
fn a_daily_curve_shows_the_capacity() {
    let hour = |hour: u8| (40.0, 0.8 - 0.6 * (TAU * f64::from(hour) / 24.0).cos());
    assert_capacity(&SERVER, &(0..24).map(hour).collect::<Vec<_>>(), 1.0, "measured");
}

/// Measures the error of the capacity over 41 logs, and finds those figures in the docs' table.
#[track_caller]
fn assert_error_is_as_documented(server: &Server) {
    let truth = server.true_capacity();
    let load = [0.5, 0.75, 0.95, 1.1, 1.4].map(|share| (2000.0 / truth, share * truth));
    let error = |seed| {
        let capacity = &upstream(&[], log(&server.serve(&load, seed), "a"))["capacity"];
        capacity["requests_per_second"].as_f64().unwrap() / truth - 1.0
    };
    let mut errors: Vec<_> = (0..41).map(error).collect();
    errors.sort_by(f64::total_cmp);

    let [lowest, median, highest] = [0, 20, 40].map(|rank| 100.0 * errors[rank]);
    let decimals = if truth < 10.0 { 2 } else { 1 };
    let row = format!("| {truth:.decimals$}/s | {lowest:+.0}% | {median:+.0}% | {highest:+.0}% |");
    let page = include_str!("../../docs/evidence.md").replace('−', "-");
    assert!(page.contains(&row), "docs/evidence.md should have {row}");
}

#[test]
fn the_error_is_as_documented_where_misses_set_in_sharply() {
    assert_error_is_as_documented(&SERVER);
}

#[test]
fn the_error_is_as_documented_where_misses_rise_gently() {
    assert_error_is_as_documented(&SLOW);
}

#[test]
fn light_traffic_gives_only_a_lower_bound() {
    assert_capacity(&SERVER, &[(600.0, 0.4)], 0.4, "at_least");
}

#[test]
fn bursts_that_the_queue_absorbs_are_not_taken_for_capacity() {
    let load = [(29.6, 0.4), (0.4, 5.0)].repeat(20);
    assert_capacity(&SERVER, &load, (29.6 * 0.4 + 0.4 * 5.0) / 30.0, "at_least");
}

#[test]
fn outages_at_low_load_move_nothing() {
    let server = Server { down: 50.0..100.0, frozen: 150.0..170.0, ..SERVER };
    assert_capacity(&server, &[(700.0, 0.4)], 0.4, "at_least");
    assert_capacity(&server, &[&[(250.0, 0.3)], &RISING[..]].concat(), 1.0, "measured");
}

#[test]
fn the_capacity_is_that_of_one_replica() {
    let replica = |name, seed| log(&SERVER.serve(&[(300.0, 10.0)], seed), name);
    let found = upstream(&[], replica("a", 1) + &replica("b", 2));
    assert_near(&found["throughput"]["requests_per_second"], 20.0, 0.05);
    assert_near(&found["capacity"]["requests_per_second"], 10.0, 0.05);
    assert_near(&found["mean_replicas"], 2.0, 0.01);
}

/// 20 requests a second for 100 s, so that each stretch has 1,200 and may miss 12.
fn steady(fields: impl Fn(u32) -> Value) -> Value {
    upstream(&[], evenly(2000, 20.0, fields))
}

fn missing_one_in(period: u32, number: u32) -> &'static str {
    if number.is_multiple_of(period) { "slow_start" } else { "good" }
}

#[test]
fn a_stretch_holds_only_with_room_for_luck() {
    let with = |period| steady(|number| json!({"verdict": missing_one_in(period, number)}));
    assert_near(&with(200)["capacity"]["requests_per_second"], 20.0, 1e-9);
    for (period, missed, unsure) in [(100, 0, 7), (80, 7, 0)] {
        let found = with(period);
        let why = json!({
            "reason": "none_held", "missed": missed, "fell_behind": 0, "unsure": unsure,
            "lucky": 0, "interrupted": 0, "lowest_requests_per_second": 20.0,
        });
        assert_eq!((&found["capacity"], &found["no_capacity"]), (&Value::Null, &why));
    }
}

#[test]
fn a_lenient_class_does_not_cover_for_a_strict_one() {
    let with_gold_missing_one_in = |period| {
        steady(|number| match number % 2 {
            0 => json!({"slo": "gold", "verdict": missing_one_in(period, number / 2)}),
            _ => json!({"slo": "batch", "slo_target": 0.5}),
        })
    };
    assert_eq!(with_gold_missing_one_in(10)["no_capacity"]["missed"], 7);
    assert_eq!(with_gold_missing_one_in(200)["capacity"]["bound"], "at_least");
}

#[test]
fn excluded_requests_are_no_load() {
    let refused = json!({"outcome": "client_error", "verdict": "excluded"});
    let log =
        evenly(3000, 20.0, |number| if number % 2 == 0 { refused.clone() } else { json!({}) });
    assert_near(&upstream(&[], log)["capacity"]["requests_per_second"], 10.0, 1e-9);
}

#[test]
fn a_short_log_gets_a_rough_curve_and_is_told_what_it_lacks() {
    let log = evenly(401, 10.0, |_| json!({}));
    let found = upstream(&[], &log);
    assert_eq!((&found["capacity"], &found["load_curve"]["rough"]), (&Value::Null, &json!(true)));
    assert_near(&found["load_curve"]["levels"][0]["offered_requests_per_second"], 10.0, 1e-9);
    let words = printed(&["-"], &log).split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(words.contains("log at least 600 more requests and 20.0 s more"), "{words}");

    let strict = steady(|_| json!({"slo_target": 0.999}));
    let why = json!({
        "reason": "too_little_traffic",
        "needed": {"requests": 10_000, "seconds": 60.0},
        "seen": {"requests": 2000, "seconds": 99.95},
    });
    assert_eq!(strict["no_capacity"], why);
}

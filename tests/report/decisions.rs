//! What a report gives to decide by: outdated capacities, objectives, bands and shares.

use serde_json::{Value, json};

use crate::server::{Server, log};
use crate::{assert_near, evenly, line, printed, time, upstream};

/// 20 requests a second on one instance, during these seconds. They all miss while `is_bad`.
fn steady(instance: &str, seconds: std::ops::Range<u32>, is_bad: impl Fn(u32) -> bool) -> String {
    let request = |number: u32| {
        let verdict = if is_bad(number / 20) { "slow_start" } else { "good" };
        line(f64::from(number) / 20.0, json!({"instance": instance, "verdict": verdict}))
    };
    (20 * seconds.start..20 * seconds.end).map(request).collect()
}

fn is_outdated(log: String) -> bool {
    upstream(&[], log)["capacity"]["outdated"].as_bool().unwrap()
}

#[test]
fn an_outdated_capacity_says_so_first_with_the_time_to_start_from() {
    let log = steady("a", 0..500, |second| second >= 220);
    assert_eq!(upstream(&[], &log)["capacity"]["outdated_since"], time(222.0).to_string());
    for format in ["--format=text", "--format=html"] {
        let words = printed(&["-", format], &log);
        let alert = words.find("--since 2026-01-05T00:03:42Z").unwrap();
        assert!(alert < words.find("Capacity").unwrap(), "{words}");
    }
    assert_eq!(upstream(&["--since=2026-01-05T00:03:42Z"], &log)["capacity"], Value::Null);
}

#[test]
fn an_outage_or_a_backlog_outdates_nothing() {
    for down in [100.0..350.0, 200.0..450.0] {
        let server = Server { down, ..Server::new(67, 0.0302) };
        assert!(!is_outdated(log(&server.serve(&[(450.0, 15.0)], 1), "a")));
    }
    let load = [(200.0, 17.0), (120.0, 60.0), (300.0, 12.0)];
    assert!(!is_outdated(log(&Server::new(67, 0.0302).serve(&load, 1), "a")));
}

#[test]
fn only_the_replicas_that_still_run_outdate_a_capacity() {
    let good = |instance, seconds| steady(instance, seconds, |_| false);
    let bad = |instance, seconds| steady(instance, seconds, |_| true);
    assert!(is_outdated(good("old", 0..200) + &bad("new", 200..400)));
    assert!(!is_outdated(bad("old", 0..200) + &good("new", 200..400)));
    assert!(!is_outdated(good("a", 0..200) + &bad("b", 0..200)));
}

#[test]
fn suggested_objectives_share_one_allowance() {
    // Either objective alone could be as tight as the usual request, but not both together.
    let log = evenly(1000, 10.0, |number| {
        let ttft = if number < 8 { 0.9 } else { 0.1 };
        let tpot = if number >= 992 { 0.029 } else { 0.02 };
        json!({"ttft_seconds": ttft, "tpot_seconds": tpot, "duration_seconds": 1})
    });
    let expected = json!({"ttft_seconds": 0.1, "tpot_seconds": 0.03});
    assert_eq!(upstream(&[], &log)["suggested_objectives"], expected);
    assert!(printed(&["-"], &log).contains("--slo-ttft 100ms --slo-tpot 30ms"));
    let few: String = log.split_inclusive('\n').take(99).collect();
    for (log, is_too_little) in [(&log, false), (&few, true)] {
        assert_eq!(printed(&["-"], log).contains("rely"), is_too_little);
    }
    assert_eq!(upstream(&["--slo-ttft=100ms", "--slo-tpot=30ms"], &log)["attainment"], 0.992);

    let failed = evenly(12, 0.12, |_| json!({"outcome": "unreachable", "verdict": "failed"}));
    assert_eq!(upstream(&[], log + &failed)["suggested_objectives"], Value::Null);
}

#[test]
fn suggested_objectives_cover_answers_that_are_not_streamed() {
    let log = evenly(200, 10.0, |number| match number % 2 {
        0 => json!({"ttft_seconds": 0.1, "tpot_seconds": 0.02, "duration_seconds": 1}),
        _ => json!({"output_tokens": 101, "duration_seconds": 3.9, "elapsed_seconds": 3.9}),
    });
    let expected = json!({"ttft_seconds": 0.1, "tpot_seconds": 0.04});
    assert_eq!(upstream(&[], log)["suggested_objectives"], expected);
}

#[test]
fn bands_show_that_long_prompts_bring_the_misses() {
    let log = evenly(200, 1.0, |number| {
        let (input, verdict) = if number < 20 { (4096, "slow_start") } else { (255, "good") };
        json!({"input_tokens": input, "verdict": verdict, "in_flight_at_start": number % 4})
    });
    let found = upstream(&[], &log);
    let bands = |key: &str| -> Value {
        let figures =
            |it: &Value| json!([it["from"], it["until"], it["requests"], it["attainment"]]);
        found[key].as_array().unwrap().iter().map(figures).collect()
    };
    assert_eq!(bands("by_input_tokens"), json!([[0, 256, 180, 1.0], [4096, 8192, 20, 0.0]]));
    assert_eq!(bands("by_in_flight"), json!([[0, 1, 50, 0.9], [1, 2, 50, 0.9], [2, 4, 100, 0.9]]));
}

#[test]
fn groups_share_the_cost_of_all_replicas_by_their_time_open() {
    let request = |instance, seconds, input| {
        line(0.0, json!({"instance": instance, "elapsed_seconds": seconds, "input_tokens": input}))
    };
    let log = request("a", 30, 90) + &request("a", 30, 110) + &request("b", 20, 600);
    let found = upstream(&["--by=instance", "--cost-per-hour=3600"], log);
    let group = &found["groups"][1];
    let share = json!({
        "requests": 1.0 / 3.0, "input_tokens": 0.75, "output_tokens": null, "seconds": 0.25,
    });
    assert_eq!((&group["name"], &group["share"]), (&json!("b"), &share));
    assert_near(&group["cost"], 12.5, 1e-9);
}

#[test]
fn a_page_shows_the_groups_with_the_most_work_or_misses_and_sums_up_the_rest() {
    let tenant = |name: &str, count, mut fields: Value| {
        fields["labels"] = json!({"tenant": name});
        evenly(count, 1.0, |_| fields.clone())
    };
    let mut log: String = (0..30).map(|it| tenant(&format!("busy-{it}"), 50, json!({}))).collect();
    log += &tenant("costly", 3, json!({"elapsed_seconds": 1000}));
    log += &tenant("failing", 20, json!({"verdict": "failed", "elapsed_seconds": 0}));
    for format in ["--format=text", "--format=html"] {
        let printed = printed(&["-", "--by=tenant", format], &log);
        for shown in ["costly", "failing", "(13 others)", "650"] {
            assert!(printed.contains(shown), "no {shown} in {printed}");
        }
    }
}

#[test]
fn replicas_of_different_models_are_not_pooled() {
    let replica = |name: &str, rate, models: &'static [&str]| {
        evenly(
            2000,
            rate,
            |it| json!({"instance": name, "model": models[it as usize % models.len()]}),
        )
    };
    let mixed = replica("a", 20.0, &["small"]) + &replica("b", 2.0, &["large"]);
    let found = upstream(&["--demand=100"], &mixed);
    assert_eq!(
        found["no_capacity"],
        json!({"reason": "models_differ", "models": ["small", "large"]})
    );
    assert_eq!(found["forecast"]["unknown"], "models_differ");
    assert_eq!(found["demand"]["replicas"], Value::Null);
    assert_eq!(
        upstream(&["--demand=100", "--where=model=large"], &mixed)["demand"]["replicas"],
        50
    );

    let adapters = replica("a", 20.0, &["x", "x", "y"]) + &replica("b", 20.0, &["x", "y", "y"]);
    assert_near(&upstream(&[], adapters)["capacity"]["requests_per_second"], 20.0, 1e-9);
}

#[test]
fn a_part_of_a_replicas_traffic_has_no_capacity_and_bears_no_cost() {
    let log = evenly(4000, 20.0, |number| {
        let tenant = if number % 2 == 0 { "mine" } else { "secret" };
        json!({"labels": {"tenant": tenant}, "output_tokens": 50, "in_flight_at_start": 20})
    });
    let flags = ["--where=tenant=mine", "--by=tenant", "--cost-per-hour=6", "--demand=100"];
    let found = upstream(&flags, &log);
    assert_eq!(
        [&found["no_capacity"]["reason"], &found["forecast"]["unknown"]],
        ["part_of_traffic"; 2]
    );
    for path in
        ["/capacity", "/demand/replicas", "/cost/per_million_output_tokens", "/groups/0/cost"]
    {
        assert_eq!(found.pointer(path), Some(&Value::Null), "{path}");
    }
    assert_eq!([&found["by_in_flight"], &found["load_curve"]["levels"]], [&json!([]); 2]);
}

#[test]
fn more_traffic_is_advised_only_where_it_would_help() {
    let advice = |fields: Value| {
        let printed = printed(&["-", "--slo-ttft=1s"], evenly(300, 1.0, |_| fields.clone()));
        let words = printed.split_whitespace().collect::<Vec<_>>().join(" ");
        [words.contains("Collect more"), words.contains("log at least")]
    };
    assert_eq!(advice(json!({"operation": "chat"})), [true, true]);
    assert_eq!(advice(json!({"operation": "embedding"})), [false, true]);
    assert_eq!(advice(json!({"outcome": "unreachable", "verdict": "failed"})), [false, false]);
}

#[test]
fn an_outage_is_an_incident_in_every_format_and_loosens_no_objective() {
    let suggested = |down| {
        let log = log(&Server { down, ..Server::new(67, 0.0302) }.serve(&[(300.0, 8.0)], 1), "a");
        (upstream(&[], &log), log)
    };
    let (found, log) = suggested(200.0..260.0);
    let [incident] = &found["incidents"].as_array().unwrap()[..] else { panic!("{found}") };
    assert_eq!(incident["cause"], "down");
    assert_eq!(found["suggested_objectives"], suggested(0.0..0.0).0["suggested_objectives"]);
    for format in ["--format=text", "--format=html"] {
        let words = printed(&["-", format], &log).split_whitespace().collect::<Vec<_>>().join(" ");
        assert!(words.contains(incident["explanation"].as_str().unwrap()), "{words}");
    }
}

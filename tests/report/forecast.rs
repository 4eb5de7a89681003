//! The forecast, from a log to each format. The tests of `src/analysis/forecast` check its figures.

use serde_json::{Value, json};

use crate::{assert_near, line, printed, refusal, upstream};

const LIMITS: [&str; 2] = ["--slots=40", "--kv-tokens=1000000"];

/// A log of 30 requests a second, each of which holds a slot for half a second. So 40 slots can
/// serve no more than 80 a second. `fields` adds to the line with that number.
fn log(fields: impl Fn(u32) -> Value) -> Vec<String> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut arrival = 0.0;
    let request = |number| {
        arrival -= (1.0 - random.f64()).ln() / 30.0;
        let mut all = json!({
            "ttft_seconds": 0.09, "duration_seconds": 0.54, "tpot_seconds": 0.05,
            "input_tokens": 5, "output_tokens": 10,
        });
        all.as_object_mut().unwrap().extend(fields(number).as_object().unwrap().clone());
        line(arrival, all)
    };
    (0..2500).map(request).collect()
}

fn promising(tpot: f64) -> Value {
    json!({"objectives_seconds": {"ttft": 0.5, "tpot": tpot}})
}

#[test]
fn a_log_with_objectives_needs_only_the_limits_and_sizes_a_fleet_by_low() {
    let flags = [&LIMITS[..], &["--demand=1000"]].concat();
    let found = upstream(&flags, log(|_| promising(0.2)).concat());
    let forecast = &found["forecast"];
    assert_near(&forecast["requests_per_second"], 75.0, 0.08);
    assert_eq!((&forecast["limited_by"], &forecast["unknown"]), (&json!("slots"), &Value::Null));
    let replicas = (1000.0 / forecast["low"].as_f64().unwrap()).ceil() as u64;
    assert_eq!(found["demand"]["replicas_by_forecast"], replicas);
    let fields: Vec<_> = found["forecast_curve"][0].as_object().unwrap().keys().collect();
    assert_eq!(
        fields,
        ["attainment", "requests_per_second", "tpot_p99_seconds", "ttft_p99_seconds"]
    );

    // Requests that are not judged are load too, and the limits may come from the file.
    let file = tempfile::NamedTempFile::new().unwrap();
    let table = "url = 'http://127.0.0.1:1'\nslots = 40\nkv_tokens = 1000000";
    let path = file.path().to_str().unwrap();
    let flags = ["--config", path, "--slo-ttft=500ms", "--slo-tpot=200ms"];
    let some_left =
        |number| json!({"outcome": if number % 3 == 0 { "cancelled" } else { "completed" }});
    // A sidecar's file is read on another host, where its name stands for any upstream.
    for name in ["default", "{workload}"] {
        std::fs::write(&file, format!("[[upstream]]\nname = '{name}'\n{table}")).unwrap();
        assert_eq!(&upstream(&flags, log(some_left).concat())["forecast"], forecast, "{name}");
    }
}

#[test]
fn a_server_that_refuses_a_tenth_of_its_requests_has_no_headroom() {
    let refusal = json!({"outcome": "rejected", "verdict": "failed", "output_tokens": null});
    let log = log(|number| if number % 10 == 0 { refusal.clone() } else { promising(0.2) });
    let forecast = &upstream(&LIMITS, log.concat())["forecast"];
    assert_eq!(
        [&forecast["unknown"], &forecast["headroom"]],
        [&json!("turns_requests_away"), &Value::Null]
    );
}

#[test]
fn the_limits_come_from_the_log_unless_they_are_given() {
    let logged = |slots: u32| {
        let mut fields = promising(0.2);
        let server = json!({"engine": "vllm", "engine_version": "1.2", "slots": slots, "kv_tokens": 1_000_000});
        fields.as_object_mut().unwrap().extend(server.as_object().unwrap().clone());
        log(|_| fields.clone()).concat()
    };
    let declared = upstream(&LIMITS, log(|_| promising(0.2)).concat())["forecast"].take();
    let found = upstream(&[], logged(40));
    assert_eq!(found["forecast"], declared);
    assert_eq!(upstream(&["--slots=40"], logged(400))["forecast"], declared);
    assert_eq!(found["engines"][0]["version"], "1.2");
    assert!(printed(&["-"], logged(40)).contains("vllm 1.2, 40 slots"));
}

#[test]
fn a_what_if_sizes_the_fleet_by_the_forecast_alone() {
    let log = log(|_| promising(0.2)).concat();
    let demand =
        |flags: &[&str]| upstream(&[flags, &["--demand=1000"]].concat(), &log)["demand"].take();
    assert_eq!(demand(&[])["basis"], "capacity");
    assert_eq!(demand(&["--what-if=output=2x"])["replicas"], Value::Null);
    let [plain, longer] =
        [&[][..], &["--what-if=output=2x"]].map(|it| demand(&[&LIMITS, it].concat()));
    assert_eq!([&plain["basis"], &longer["basis"]], ["forecast"; 2]);
    assert_near(&longer["replicas"], 2.0 * plain["replicas"].as_f64().unwrap(), 0.25);
    assert_near(&longer["output_tokens_per_second"], 20_000.0, 1e-6);
}

#[test]
fn groups_pay_for_their_work_and_not_for_their_wait() {
    let log = log(|number| {
        let mut fields = promising(0.2);
        fields["model"] = if number % 2 == 0 { "waits" } else { "quick" }.into();
        fields["elapsed_seconds"] = if number % 2 == 0 { 3 } else { 1 }.into();
        fields
    });
    let found =
        upstream(&[&LIMITS[..], &["--by=model", "--cost-per-hour=3600"]].concat(), log.concat());
    let group = &found["groups"][1];
    assert_near(&group["share"]["seconds"], 0.75, 1e-6);
    assert_near(&group["work_share"], 0.5, 1e-6);
    assert_near(&group["cost"], found["interval"]["seconds"].as_f64().unwrap() / 2.0, 1e-6);
}

#[test]
fn the_newest_objectives_count_in_any_order_unless_others_are_given() {
    let mut tightened = log(|number| match number {
        ..1000 => json!({}),
        1000..2400 => promising(0.2),
        _ => json!({"objectives_seconds": {"tpot": 0.01}, "slo_target": 0.9}),
    });
    let unknown = |flags: &[&str], log: &[String]| {
        upstream(flags, log.concat())["forecast"]["unknown"].take()
    };
    assert_eq!(unknown(&[], &tightened[..1000]), "objectives_not_given");
    assert_eq!(unknown(&[], &tightened), "missed_at_any_load");
    tightened.reverse();
    assert_eq!(unknown(&[], &tightened), "missed_at_any_load");
    assert_eq!(unknown(&["--slo-tpot=200ms"], &tightened), "limits_not_declared");
}

#[test]
fn the_text_and_the_page_say_that_it_was_not_measured() {
    let log = log(|_| promising(0.2)).concat();
    let show = |flags: &[&str]| {
        let printed = printed(&[&["-"], flags].concat(), &log);
        printed.split_whitespace().collect::<Vec<_>>().join(" ")
    };
    let text = show(&[]);
    assert!(text.contains("not measured. A limit that was never reached"), "{text}");
    let page = show(&[&LIMITS[..], &["--format=html"]].concat());
    assert!(page.contains("not measured. The slots give way first"));
    assert_eq!(page.matches(r#"<g class="forecast"><path"#).count(), 3);
    assert!(refusal(&["-", "--slots=0"], "").contains("--slots"));
}

//! Figures that can be worked out by hand.

use serde_json::{Value, json};

use crate::{VERSION_1, assert_near, evenly, line, refusal, report, upstream};

#[test]
fn of_100_requests_in_10_seconds_60_are_good() {
    let log = evenly(100, 11.0, |number| {
        let verdict = if number < 60 { "good" } else { "slow_tokens" };
        json!({"verdict": verdict, "input_tokens": 30, "output_tokens": 5})
    });
    let found = upstream(&[], log);
    let rates = |requests: f64| {
        json!({
            "requests_per_second": requests,
            "input_tokens_per_second": 30.0 * requests, "output_tokens_per_second": 5.0 * requests,
        })
    };
    assert_eq!(found["interval"]["seconds"], 10.0);
    assert_eq!((&found["throughput"], &found["goodput"]), (&rates(10.0), &rates(6.0)));
    assert_eq!(found["attainment"], 0.6);
    assert_eq!(found["workload"]["mean_in_flight"], 10.0);
}

#[test]
fn the_timeline_accounts_for_every_request() {
    let found =
        upstream(&[], evenly(1000, 7.0, |number| json!({"instance": (number % 3).to_string()})));
    let periods = found["timeline"].as_array().unwrap();
    let total = |rate: &str| -> Value {
        let of =
            |period: &Value| Some(period.pointer(rate)?.as_f64()? * period["seconds"].as_f64()?);
        periods.iter().filter_map(of).sum::<f64>().into()
    };
    assert_eq!(periods.len(), 31);
    for rate in
        ["/offered_requests_per_second", "/throughput/requests_per_second", "/mean_in_flight"]
    {
        assert_near(&total(rate), 1000.0, 1e-6);
    }
}

/// The file is never changed: every release reads what the first one wrote.
#[test]
fn a_log_of_version_1_is_read() {
    let found = report(&[VERSION_1], "");
    assert_eq!((&found["input"]["records"], &found["warnings"]), (&json!(16), &json!([])));
    let (chat, search) = (&found["upstreams"][0], &found["upstreams"][1]);
    assert_eq!((&search["name"], &search["requests"]), (&json!("search"), &json!(1)));
    assert_eq!(
        chat["outcomes"],
        json!({
            "completed": 5, "client_error": 1, "rejected": 1, "upstream_error": 1, "truncated": 1,
            "unreachable": 1, "timeout": 1, "abandoned": 1, "cancelled": 1, "shutdown": 1,
            "unreadable": 1,
        })
    );
    assert_eq!(
        chat["verdicts"],
        json!({
            "good": 2, "slow_start": 3, "stalled": 1, "slow_tokens": 1, "slow_total": 1,
            "failed": 4, "excluded": 3,
        })
    );
    assert_eq!(chat["attainment"], 2.0 / 12.0);
    assert_eq!(
        chat["duration_seconds"],
        json!({
            "count": 5, "mean": 4.76, "min": 1.0, "p50": 4.0, "p90": 12.0, "p99": 12.0, "max": 12.0,
        })
    );
    assert_eq!(chat["ttft_seconds"]["count"], 6);
    assert_eq!(chat["workload"]["cached_input_share"], 0.25);
    // Tokens count whatever the outcome.
    assert_near(&chat["throughput"]["output_tokens_per_second"], 237.0 / 20.0, 1e-9);
}

#[test]
fn the_same_objectives_change_no_verdict_and_others_do() {
    let judged =
        |flags: &[&str]| report(&[&[VERSION_1], flags].concat(), "")["upstreams"][0].take();
    let logged = judged(&[]);
    assert_eq!(logged["verdicts_changed"], Value::Null);
    let same = judged(&["--slo-preset", "mlperf-server"]);
    assert_eq!((&same["verdicts"], &same["verdicts_changed"]), (&logged["verdicts"], &json!(0)));
    let offline = judged(&["--slo-preset", "offline"]);
    assert_eq!(
        (&offline["verdicts"]["good"], &offline["verdicts"]["failed"]),
        (&json!(5), &json!(6))
    );
}

#[test]
fn a_configuration_finds_a_class_by_its_logged_name() {
    let config = tempfile::NamedTempFile::new().unwrap();
    let file = r#"
        [[upstream]]
        name = "default"
        url = "http://127.0.0.1:1"
        accelerators = 4
        cost_per_hour = 9

        [[slo]]
        name = "gold"
        match = { model = "never-logged" }
        ttft = "100ms"
    "#;
    std::fs::write(&config, file).unwrap();
    let of_class = |slo| line(0.0, json!({"slo": slo, "ttft_seconds": 0.5}));
    let log = ["gold", "default", "gone"].map(of_class).concat();
    let path = config.path().to_str().unwrap();
    let found = report(&["-", "--config", path, "--by", "slo", "--cost-per-hour", "7"], log);
    let upstream = &found["upstreams"][0];
    let groups = upstream["groups"].as_array().unwrap().iter();
    let attainments: Value =
        groups.map(|group| json!([group["name"], group["attainment"]])).collect();
    assert_eq!(attainments, json!([["default", 1.0], ["gold", 0.0], ["gone", 1.0]]));
    assert_eq!(upstream["per_accelerator"]["accelerators_per_replica"], 4.0);
    assert_eq!(upstream["cost"]["per_replica_hour"], 7.0);
}

#[test]
fn the_interval_is_chosen_by_arrival() {
    let log = evenly(100, 1.0, |_| json!({}));
    for (flags, requests, from) in [
        (&["--since", "2026-01-05T00:00:10Z", "--until", "2026-01-05T00:01"][..], 50, "00:00:10"),
        (&["--since", "9s"], 10, "00:01:30"),
        (&["--until", "9s"], 90, "00:00:00"),
        (&["--since", "2026-01-05 00:01", "--warm-up", "30s"], 10, "00:01:30"),
    ] {
        let found = upstream(flags, &log);
        assert_eq!(found["requests"], requests, "{flags:?}");
        assert_eq!(found["interval"]["from"], format!("2026-01-05T{from}Z"), "{flags:?}");
    }
    let message = refusal(&["-", "--since", "2027-01-01"], &log);
    assert!(message.contains("from 2026-01-05T00:00:00Z to 2026-01-05T00:01:39Z"), "{message}");
}

#[test]
fn groups_add_up_to_their_upstream() {
    let log =
        evenly(10, 1.0, |number| json!({"labels": {"tenant": (number < 7).then_some("acme")}}));
    let found = upstream(&["--by", "tenant"], &log);
    let groups = found["groups"].as_array().unwrap().iter();
    let rates: Value = groups
        .map(|group| json!([group["name"], group["goodput"]["requests_per_second"]]))
        .collect();
    assert_eq!(rates, json!([["acme", 0.7], [null, 0.3]]));
    assert!(refusal(&["-", "--by", "tennant"], &log).contains("model, slo, instance, tenant"));
}

#[test]
fn sizing_and_cost_are_for_each_replica() {
    // Each of two replicas takes 10 requests a second for 150 s, with 100 output tokens each.
    let replica = |name| {
        evenly(
            1500,
            10.0,
            |_| json!({"instance": name, "elapsed_seconds": 0.1, "output_tokens": 100}),
        )
    };
    let flags = "--accelerators 4 --cost-per-hour 7.2 --demand 30/s --batch 36000";
    let flags: Vec<_> = flags.split(' ').collect();
    let found = upstream(&flags, replica("a") + &replica("b"));
    for (figure, expected) in [
        ("/per_accelerator/throughput/output_tokens_per_second", 250.0),
        ("/per_accelerator/capacity/requests_per_second", 2.5),
        ("/cost/per_million_output_tokens", 2.0),
        ("/cost/per_million_output_tokens_at_capacity", 2.0),
        ("/demand/output_tokens_per_second", 3000.0),
        ("/demand/replicas", 3.0),
        ("/demand/accelerators", 12.0),
        ("/demand/cost_per_hour", 21.6),
        ("/batch/seconds", 3600.0),
        ("/batch/cost", 7.2),
    ] {
        assert_near(found.pointer(figure).unwrap(), expected, 1e-6);
    }

    let missed = json!({"verdict": "slow_start", "output_tokens": 1500});
    let short = upstream(&flags, line(0.0, json!({"output_tokens": 500})) + &line(0.0, missed));
    assert_near(&short["cost"]["per_million_output_tokens"], 1.0, 1e-6);
    assert_near(&short["cost"]["per_million_good_output_tokens"], 4.0, 1e-6);
    assert_eq!(
        (&short["demand"]["replicas"], &short["batch"]["seconds"]),
        (&Value::Null, &Value::Null)
    );
}

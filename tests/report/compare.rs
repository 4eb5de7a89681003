//! `tokentap compare`: how it splits logs, and what it prints. The core's tests cover its method.

use std::process::{Command, Output};

use serde_json::{Value, json};

use crate::{assert_near, evenly, line, time};

/// 400 requests, one a second from `start`, each of which has the server to itself.
fn requests(start: u32, slowness: f64, fields: Value) -> String {
    let request = |number: u32| {
        let input = 100 + number % 7 * 100;
        let noise = 1.0 + f64::from(number % 11) / 1000.0;
        let [ttft, tpot] = [0.02 + f64::from(input) * 1e-4, 0.005].map(|it| it * slowness * noise);
        let end = ttft + 19.0 * tpot;
        let mut record = json!({
            "ttft_seconds": ttft, "tpot_seconds": tpot, "duration_seconds": end,
            "elapsed_seconds": end, "input_tokens": input, "output_tokens": 20,
        });
        record.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        let offset = if fields["model"] == "new" { 0.5 } else { 0.0 };
        line(f64::from(start + number) + offset, record)
    };
    (0..400).map(request).collect()
}

fn failures(instance: Value) -> String {
    let fields = json!({"outcome": "unreachable", "verdict": "failed", "instance": instance});
    evenly(100, 1.0, |_| fields.clone())
}

fn run(logs: &[&str], flags: &[&str]) -> Output {
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_tokentap"));
    command.arg("compare").args(flags).env_clear().current_dir(&folder);
    for (log, name) in logs.iter().zip(["a.jsonl", "b.jsonl", "c.jsonl"]) {
        std::fs::write(folder.path().join(name), log).unwrap();
        command.arg(name);
    }
    command.output().unwrap()
}

fn compared(logs: &[&str], flags: &[&str]) -> Value {
    let output = run(logs, &[flags, &["--format=json"]].concat());
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[track_caller]
fn assert_a_fifth_slower(found: &Value) {
    assert_eq!((&found["finding"], &found["unknown"]), (&json!("slower"), &Value::Null));
    assert_near(&found["ttft"]["ratio"], 1.2, 0.002);
    assert_near(&found["tpot"]["ratio"], 1.2, 0.002);
}

#[test]
fn the_exit_code_alone_is_the_gate() {
    let [old, new] = [1.0, 1.2].map(|slowness| requests(0, slowness, json!({})));
    let few = line(0.0, json!({}));
    let failing = old.clone() + &failures(json!(null));
    for (logs, flags, code, words) in [
        ([&old, &new], &[][..], 0, "Slower. At equal load and equal lengths, TTFT and TPOT rose"),
        ([&old, &new], &["--fail-above=10%"], 1, "+20.0% ("),
        ([&old, &new], &["--fail-above=25"], 0, "no more than 25%"),
        ([&new, &old], &["--fail-above=10%"], 0, "Faster."),
        ([&old, &few], &["--fail-above=10%"], 3, "Unknown."),
        ([&old, &few], &[], 0, "Unknown."),
        ([&new, &failing], &["--fail-above=10%"], 1, "Worse. Failures are 20.0%, against 0%"),
        ([&new, &failing], &[], 0, "Worse."),
    ] {
        for format in ["--format=text", "--format=html"] {
            let output = run(&logs.map(String::as_str), &[flags, &[format]].concat());
            let printed = String::from_utf8(output.stdout).unwrap();
            assert_eq!(output.status.code(), Some(code), "{flags:?}");
            assert!(printed.contains(words) && !printed.contains("NaN"), "{printed}");
        }
    }
}

#[test]
fn one_log_is_split_in_time_and_each_side_warms_up() {
    let log = requests(0, 1.0, json!({})) + &requests(400, 1.2, json!({}));
    for at in [time(400.0).to_string(), "399s".into()] {
        let found = compared(&[&log], &["--at", &at, "--warm-up=50s"]);
        assert_a_fifth_slower(&found);
        assert_eq!([&found["before"]["requests"], &found["after"]["requests"]], [350, 350]);
        assert_eq!(found["after"]["shares_replicas"], false);
    }
}

#[test]
fn logs_are_split_by_a_key() {
    for (key, is_shared) in [("instance", false), ("upstream", false), ("model", true)] {
        let logs = [requests(0, 1.0, json!({key: "old"})), requests(0, 1.2, json!({key: "new"}))];
        let found = compared(&[&logs[1], "", &logs[0]], &["--by", key, "--values=old,new"]);
        assert_a_fifth_slower(&found);
        assert_eq!(found["after"]["label"], format!("{key} new"));
        assert_eq!(found["after"]["shares_replicas"], is_shared);
    }
}

#[test]
fn the_worst_of_several_upstreams_decides() {
    let upstream = |name: &str, slowness| requests(0, slowness, json!({"upstream": name}));
    let before = upstream("a", 1.0) + &upstream("b", 1.0) + &upstream("gone", 1.0);
    let found = compared(&[&before, &(upstream("a", 1.0) + &upstream("b", 1.2))], &[]);
    assert_a_fifth_slower(&found);
    assert_eq!([&found["after"]["name"], &found["other_upstreams"][0]["finding"]], ["b", "same"]);
    assert!(found["warnings"][0].as_str().unwrap().contains("`gone` is on one side only"));
}

#[test]
fn each_replica_is_compared_with_the_rest_that_serve_its_model() {
    let replica = |name: &str, model: &str, slowness| {
        requests(0, slowness, json!({"instance": name, "model": model}))
    };
    let mut log: String =
        ["a", "b", "c", "d", "e"].map(|name| replica(name, "small", 1.0)).concat();
    log += &(replica("slow", "small", 1.2) + &failures(json!("e")));
    log += &(replica("x", "large", 3.0) + &replica("y", "large", 3.0) + &replica("z", "lone", 2.0));
    let found = compared(&[&log], &["--by=instance"]);
    let groups = found["groups"].as_array().unwrap();
    assert_eq!([&found["finding"], &groups[0]["name"], &groups[1]["name"]], ["worse", "e", "slow"]);
    assert_a_fifth_slower(&groups[1]);
    assert!(groups.len() == 8 && groups[2..].iter().all(|group| group["finding"] == "same"));
    assert!(found["warnings"][0].as_str().unwrap().starts_with("`z`"));
    for format in ["--format=text", "--format=html"] {
        let output = run(&[&log], &["--by=instance", "--fail-above=10%", format]);
        assert_eq!(output.status.code(), Some(1));
        assert!(String::from_utf8(output.stdout).unwrap().contains("+20.0%"));
    }
}

#[test]
fn a_change_of_the_traffic_alone_is_told() {
    let old = requests(0, 1.0, json!({}));
    let busier = old.clone() + &requests(0, 1.0, json!({"model": "new"}));
    let found = compared(&[&old, &busier], &[]);
    assert_eq!(found["finding"], "same");
    assert_near(&found["traffic"]["requests_per_second"], 2.0, 0.01);
    let printed = String::from_utf8(run(&[&old, &busier], &[]).stdout).unwrap();
    assert!(printed.contains("100% more requests"), "{printed}");
}

#[test]
fn a_filter_hides_the_others_and_leaves_no_capacity() {
    let side = |slowness| {
        requests(0, slowness, json!({"labels": {"tenant": "mine"}}))
            + &requests(0, 1.0, json!({"labels": {"tenant": "secret"}, "model": "new"}))
            + &requests(0, 1.0, json!({"labels": {"tenant": "secret"}, "upstream": "secret"}))
    };
    let logs = [side(1.0), side(1.2)];
    let logs = logs.each_ref().map(String::as_str);
    let found = compared(&logs, &["--where=tenant=mine"]);
    assert_a_fifth_slower(&found);
    assert_eq!(found["after"]["no_capacity"]["reason"], "part_of_traffic");
    assert_eq!([&found["ttft_by_load"], &found["tpot_by_load"]], [&json!([]); 2]);
    for format in ["--format=text", "--format=html", "--format=json"] {
        let output = run(&logs, &["--where=tenant=mine", format]);
        assert!(
            !String::from_utf8([output.stdout, output.stderr].concat()).unwrap().contains("secret")
        );
    }
}

#[test]
fn the_page_has_its_plots_and_names_stay_text() {
    let log = requests(0, 1.0, json!({"upstream": "<script>\x1b"}));
    for format in ["--format=text", "--format=html"] {
        let printed = String::from_utf8(run(&[&log, &log], &[format]).stdout).unwrap();
        assert!(!printed.contains('\x1b'));
        if format == "--format=html" {
            assert_eq!((printed.matches("<svg").count(), printed.contains("<script")), (4, false));
        }
    }
}

#[test]
fn a_split_that_cannot_be_made_is_refused_with_the_fix() {
    let log = requests(0, 1.0, json!({"model": "m"}));
    for (flags, words) in [
        (&[][..], "give two logs"),
        (&["--at=2030-01-01"], "they arrived from 2026-01-05T00:00:00Z to 2026-01-05T00:06:39Z"),
        (&["--by=model"], "--values"),
        (&["--by=model", "--values=m"], "two different values"),
        (
            &["--by=model", "--values=m,n"],
            "no request has the model `n`: --values takes two of `m`",
        ),
        (&["--fail-above=much"], "such as 10%"),
    ] {
        let output = run(&[&log], flags);
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(2) && message.contains(words), "{message}");
    }
}

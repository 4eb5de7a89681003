//! `tokentap budget` and `--where`, run as people run them, on logs whose truth is known.

use std::io::Write;
use std::process::{Command, Output, Stdio};

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

#[test]
fn each_class_has_a_budget_for_the_whole_interval_and_for_each_day() {
    let rows = rows(&[], two_days());
    let expected = json!([
        ["batch", null, 100, 10, 10.0, 1.0, 0.0],
        ["batch", "2026-03-08", 100, 10, 10.0, 1.0, 0.0],
        ["chat", null, 800, 6, 8.0, 0.75, 0.25],
        ["chat", "2026-03-07", 400, 0, 4.0, 0.0, 1.0],
        ["chat", "2026-03-08", 400, 6, 4.0, 1.5, 0.25],
    ]);
    let keys = ["slo", "day", "judged", "misses", "misses_allowed", "budget_used", "budget_left"];
    assert_eq!(columns(&rows, &keys), expected);
    let keys = ["attainment", "target", "slow_start", "failed", "stalled", "excluded"];
    assert_eq!(columns(&rows, &keys)[2], json!([0.9925, 0.99, 4, 2, 0, 1]));
    // Exactly the allowed misses meet the target, although 1 − 0.9 is under 0.1 as a float.
    assert!(printed(&["--where=slo=batch"], two_days()).contains("The target of 90% was met"));
}

#[test]
fn a_target_that_changed_allows_each_request_its_own_share() {
    let target = |number| if number < 100 { 0.9 } else { 0.99 };
    let log = (0..200).map(|at| line(at, json!({"slo_target": target(at)}))).collect();
    let found = columns(&rows(&[], log), &["misses_allowed", "target"]);
    assert_eq!(found, json!([[11.0, 0.945], [11.0, 0.945]]));
}

#[test]
fn each_change_of_the_terms_is_told_and_replicas_that_differ_are_one() {
    let changes = |days: &[&[f64]]| {
        let lines = (0..).zip(days).flat_map(|(day, targets)| {
            (0..).zip(*targets).map(move |(at, it)| line(day * DAY + at, json!({"slo_target": it})))
        });
        printed(&[], lines.collect()).matches("Changed").count()
    };
    assert_eq!(changes(&[&[0.99], &[0.9], &[0.99], &[0.99]]), 2);
    assert_eq!(changes(&[&[0.99], &[0.99, 0.9], &[0.9], &[0.9, 0.99]]), 2);
    assert_eq!(changes(&[&[0.99, 0.9], &[0.9, 0.99], &[0.99, 0.9]]), 1);
}

#[test]
fn a_page_says_that_a_log_ends_early_and_does_not_name_it() {
    let packed = zstd::encode_all(line(0, json!({})).as_bytes(), 1).unwrap();
    let file = tempfile::NamedTempFile::with_suffix("secret").unwrap();
    std::fs::write(&file, [&packed[..], &packed[..packed.len() / 2]].concat()).unwrap();
    for flag in ["--by=slo", "--where=slo=default"] {
        let page = printed(&[file.path().to_str().unwrap(), flag, "--format=html"], String::new());
        assert!(page.contains("requests are missing: 1") && !page.contains("secret"), "{flag}");
    }
}

#[test]
fn days_and_times_follow_the_zone_through_a_change_of_its_clocks() {
    let hourly: String = (0..96).map(|hour| line(3600 * hour, json!({}))).collect();
    let flags = ["--time-zone=America/New_York", "--since=2026-03-07", "--until=2026-03-09"];
    let found = columns(&rows(&flags, hourly), &["day", "judged"]);
    assert_eq!(found, json!([[null, 47], ["2026-03-07", 24], ["2026-03-08", 23]]));
}

#[test]
fn maintenance_is_left_out_and_every_format_says_so() {
    let flags = ["--except=2026-03-08..2026-03-08T00:00:02", "--where=tenant=acme"];
    let found = budget(&flags, two_days());
    assert_eq!(columns(&found["rows"], &["judged", "misses"])[0], json!([398, 2]));
    assert_eq!(columns(&found["except"], &["judged", "misses"]), json!([[2, 2]]));
    for format in ["text", "html", "csv"] {
        let output = run("budget", &[&flags[..], &["--format", format]].concat(), two_days());
        assert!(all_of(output).contains("2026-03-08 00:00:02"), "{format}");
    }
}

#[test]
fn the_interval_may_count_back_and_skip_a_warm_up() {
    let log = || (0..100).map(|at| line(at, json!({}))).collect();
    assert_eq!(rows(&["--since=49s", "--until=9s", "--warm-up=5s"], log())[0]["judged"], 35);
    let from = |flags| budget(flags, log())["from"].take();
    assert_eq!(from(&["--since=49s", "--warm-up=5s"]), from(&["--since=44s"]));
    let month = budget(&["--since=2026-03-01"], log());
    assert!(month["warnings"][0].as_str().unwrap().contains("only from 2026-03-07"));
    let stray = line(0, json!({"time": "1970-01-01T00:00:07Z"}));
    assert_eq!(rows(&[], stray + &log()), rows(&[], log()));
}

#[test]
fn a_copy_counts_once_in_any_form_and_a_request_that_differs_at_all_counts() {
    let differences = [
        json!({}),
        json!({"request_id": "b"}),
        json!({"instance": "b"}),
        json!({"labels": {"user": "b"}}),
        json!({"output_tokens": 1}),
        json!({"input_tokens": 1}),
        json!({"elapsed_seconds": 1.000000001}),
    ];
    let log: String = differences.iter().map(|fields| line(0, fields.clone())).collect();
    let rewritten = log.lines().rev().map(|line| {
        let record: Value = serde_json::from_str(line).unwrap();
        format!("{record:#}\n{}\n", json!({"log": line.replace(":1,", ":1.0,")}))
    });
    let log = log.clone() + &rewritten.collect::<String>();
    let found = budget(&[], log.clone());
    assert_eq!([&found["rows"][0]["judged"], &found["input"]["repeated_records"]], [7, 14]);
    let report = run("report", &["--format=json"], log).stdout;
    assert_eq!(serde_json::from_slice::<Value>(&report).unwrap()["upstreams"][0]["requests"], 7);
}

#[test]
fn a_long_log_spills_to_disk_and_a_folder_that_refuses_is_named() {
    let form = line(0, json!({"status": 0}));
    let (start, end) = form.split_once("\"status\":0").unwrap();
    let numbers = (0..250_000).chain((0..50_000).rev());
    let log: String = numbers.map(|it| format!("{start}\"input_tokens\":{it}{end}")).collect();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("log");
    std::fs::write(&path, log).unwrap();
    let run = |temporary| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tokentap"));
        command.args(["budget", "--format=json"]).arg(&path).env("TMPDIR", temporary);
        command.output().unwrap()
    };
    let found: Value = serde_json::from_slice(&run(folder.path().into()).stdout).unwrap();
    assert_eq!(found["rows"][0]["judged"], 250_000);
    let refused = run(folder.path().join("missing"));
    assert_eq!(refused.status.code(), Some(2));
    assert!(all_of(refused).contains("missing: No such file"));
}

#[test]
fn an_objective_that_no_flag_gives_stays_as_it_was_logged() {
    let streamed = |at, verdict, ttft: f64, tpot: f64, objectives: &Value| {
        let fields = json!({
            "slo": "chat", "slo_target": 0.9, "verdict": verdict, "objectives_seconds": objectives,
            "ttft_seconds": ttft, "tpot_seconds": tpot, "duration_seconds": 5, "elapsed_seconds": 5,
        });
        line(at, fields)
    };
    let judged = |flags: &[&str], log: &str| {
        let keys = ["slo", "target", "slow_start", "slow_tokens"];
        columns(&rows(flags, log.into()), &keys)[0].take()
    };
    // The first release logged no objectives, and its verdicts must tell the same.
    for stated in [true, false] {
        let of = |tpot| if stated { json!({"ttft": 3, "tpot": tpot}) } else { Value::Null };
        let log = streamed(0, "slow_tokens", 0.1, 0.06, &of(0.02))
            + &streamed(1, "good", 0.1, 0.3, &of(0.5))
            + &streamed(2, "good", 2.5, 0.01, &of(0.5));
        assert_eq!(judged(&["--slo-ttft=1s"], &log), json!(["chat", 0.9, 1, 1]));
        assert_eq!(judged(&["--slo-tpot=200ms"], &log), json!(["chat", 0.9, 0, 1]));
        assert_eq!(judged(&["--slo-target=0.5"], &log), json!(["chat", 0.5, 0, 1]));
        assert_eq!(judged(&["--slo-preset=offline"], &log), json!(["chat", 0.9, 0, 0]));

        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "[[upstream]]\nname = 'default'\nurl = 'http://127.0.0.1:1'")
            .unwrap();
        let flags = ["--config", file.path().to_str().unwrap()];
        assert_eq!(judged(&flags, &log), json!(["chat", 0.9, 0, 1]));
    }
}

#[test]
fn nothing_of_another_customer_is_in_the_output() {
    let secret = |at, more: Value| {
        let mut fields = json!({
            "labels": {"tenant": "secret", "secret": "a"}, "model": "secret", "slo": "secret",
            "instance": "secret", "upstream": "secret",
        });
        fields.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        line(at, fields)
    };
    let others = secret(0, json!({"v": 7}))
        + &secret(1, json!({"verdict": "secret"}))
        + &secret(2, json!({"time": "1970-01-01T00:00:00Z"}));
    let folder = tempfile::tempdir().unwrap();
    let files = [("secret", &*others), ("secret-idle", "")].map(|(name, log)| {
        std::fs::write(folder.path().join(name), log).unwrap();
        folder.path().join(name).to_str().unwrap().to_owned()
    });
    for (command, flags) in [
        ("budget", &["--by=tenant"][..]),
        ("report", &["--by=model"]),
        ("compare", &["--at=2026-03-08"]),
    ] {
        for format in ["text", "json", "html"] {
            let common = [&files[0], &files[1], "--where=tenant=acme", "--format", format];
            let output = run(command, &[flags, &common].concat(), two_days());
            assert!(output.status.success(), "{}", all_of(output));
            let output = all_of(output);
            for leak in ["secret", "globex", "version 7", "1970"] {
                assert!(!output.contains(leak), "{command} {format} has {leak}");
            }
            assert!(output.contains("unreadable lines: 1"), "{command} {format}");
        }
    }
}

#[test]
fn conditions_on_one_key_are_alternatives_and_on_two_must_both_hold() {
    let judged = |flags: &[&str]| columns(&rows(flags, two_days()), &["judged"])[0][0].take();
    assert_eq!(judged(&["--where=slo=chat", "--where=tenant=globex"]), 400);
    assert_eq!(judged(&["--where=tenant=acme", "--where=tenant=globex", "--where=slo=chat"]), 800);
    assert_eq!(judged(&["--where=tenant="]), 100);
    let misspelt = budget(&["--where=tenant=acme", "--where=tenant=glbex"], two_days());
    assert_eq!(misspelt["warnings"], json!(["no request has `tenant=glbex`"]));
}

#[test]
fn a_mistake_gets_an_error_that_names_what_exists() {
    for (flags, told) in [
        (&["--where=tenant=acne"][..], "tenant is one of `acme`, "),
        (&["--where=tennant=acme"], "upstream, model, slo, instance, tenant"),
        (&["--by=team"], "upstream, model, slo, instance, tenant"),
        (&["--where=tenant=acme", "--where=slo=batch"], "slo is one of `batch`, `chat`"),
        (&["--where=acme"], "KEY=VALUE"),
        (&["--time-zone=New York"], "America/New_York"),
        (&["--since=2026-04-01"], "from 2026-03-07T00:00:00Z to 2026-03-08T00:03:19Z"),
        (&["--except=2026-03-01..2026-04-01"], "--except leaves no request"),
        (&["--except=2026-04-01..2026-03-01"], "the earlier first"),
        (&["--except=2026-04-01"], "two times"),
    ] {
        let output = run("budget", flags, two_days());
        assert_eq!((output.status.code(), &output.stdout[..]), (Some(2), &[][..]), "{flags:?}");
        let message = all_of(output);
        assert!(message.contains(told) && message.lines().count() == 1, "{message}");
    }
}

#[test]
fn a_clients_name_stays_text_and_the_csv_has_the_columns_of_the_json() {
    let log = || line(0, json!({"model": "=<b>\u{1b},\"x\""}));
    let table = printed(&["--by=model", "--format=csv"], log());
    let mut table = csv::Reader::from_reader(table.as_bytes());
    let mut header: Vec<_> = table.headers().unwrap().iter().map(String::from).collect();
    header.sort();
    assert!(rows(&[], log())[0].as_object().unwrap().keys().eq(&header));
    assert_eq!(&table.records().next().unwrap().unwrap()[2], r#"'=<b>\u{1b},"x""#);
    assert!(printed(&["--by=model", "--format=html"], log()).contains(r"=&lt;b&gt;\u{1b}"));
    assert!(!printed(&["--by=model"], log()).contains('\u{1b}'));
}

/// Two tenants with 200 chats on each of two days, who miss 4 and 2 early on the second. Then also
/// 100 batch requests with no tenant and 10 misses, and one chat that is not judged.
fn two_days() -> String {
    let chat = |at, tenant, verdict| {
        line(at, json!({"slo": "chat", "labels": {"tenant": tenant}, "verdict": verdict}))
    };
    let mut log = chat(DAY + 9, "globex", "excluded");
    for at in (0..200).chain(DAY..DAY + 200) {
        let unless = |misses, miss| if (DAY..DAY + misses).contains(&at) { miss } else { "good" };
        log += &chat(at, "acme", unless(4, "slow_start"));
        log += &chat(at, "globex", unless(2, "failed"));
    }
    for number in 0..100 {
        let verdict = if number < 10 { "failed" } else { "good" };
        log += &line(DAY + number, json!({"slo": "batch", "slo_target": 0.9, "verdict": verdict}));
    }
    log
}

/// A good request, this many seconds after the start of 7 March 2026.
fn line(seconds: i64, fields: Value) -> String {
    let start: Timestamp = "2026-03-07T00:00:00Z".parse().unwrap();
    let mut record = json!({
        "v": 1, "time": start + SignedDuration::from_secs(seconds), "upstream": "default",
        "outcome": "completed", "verdict": "good", "elapsed_seconds": 1,
    });
    record.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    format!("{record}\n")
}

fn run(command: &str, flags: &[&str], log: String) -> Output {
    let mut tap = Command::new(env!("CARGO_BIN_EXE_tokentap"));
    tap.args([command, "-"]).args(flags).env_clear();
    let mut child =
        tap.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    // A run that refuses its arguments reads nothing.
    _ = child.stdin.take().unwrap().write_all(log.as_bytes());
    child.wait_with_output().unwrap()
}

fn all_of(output: Output) -> String {
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

fn printed(flags: &[&str], log: String) -> String {
    let output = run("budget", flags, log);
    assert!(output.status.success(), "{}", all_of(output));
    String::from_utf8(output.stdout).unwrap()
}

fn budget(flags: &[&str], log: String) -> Value {
    serde_json::from_str(&printed(&[flags, &["--format=json"]].concat(), log)).unwrap()
}

fn rows(flags: &[&str], log: String) -> Value {
    budget(flags, log)["rows"].take()
}

fn columns(rows: &Value, keys: &[&str]) -> Value {
    let row = |row: &Value| keys.iter().map(|&key| row[key].clone()).collect::<Value>();
    rows.as_array().unwrap().iter().map(row).collect()
}

const DAY: i64 = 86_400;

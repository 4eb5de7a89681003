//! Logs in the forms in which people keep them: compressed, split, wrapped and damaged.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};

use crate::{command, evenly, line, refusal, report, run, upstream};

fn log() -> String {
    evenly(300, 2.0, |number| {
        let ttft = f64::from(number) / 1e3;
        json!({"instance": (number % 2).to_string(), "ttft_seconds": ttft, "streamed": true, "input_tokens": 20, "model": "a\\\"}{", "labels": {}})
    })
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

fn zstd(text: &str) -> Vec<u8> {
    zstd::encode_all(text.as_bytes(), 1).unwrap()
}

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

#[test]
fn the_form_of_the_files_changes_nothing() {
    let log = log();
    let expected = &report(&["-"], &log)["upstreams"];
    let lines = || log.split_inclusive('\n');
    let prefixed = |prefix: &str| lines().map(|line| format!("{prefix}{line}")).collect::<String>();
    let (first, second) = log.split_at(lines().take(100).map(str::len).sum());
    let records: Vec<Value> = lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let each = |form: &dyn Fn(&Value) -> String| {
        vec![records.iter().map(|record| form(record) + "\n").collect::<String>().into_bytes()]
    };
    let docker =
        |record: &Value| json!({"log": format!("{record}\n"), "time": "2027-01-01T00:00:00Z"});
    let pandas = |record: &Value| {
        let mut record = record.clone();
        let time: jiff::Timestamp = record["time"].as_str().unwrap().parse().unwrap();
        record["time"] = time.as_millisecond().into();
        record["instance"] = record["instance"].as_str().unwrap().parse::<u8>().unwrap().into();
        (record["v"], record["streamed"], record["input_tokens"]) =
            (1.0.into(), 1.0.into(), 20.0.into());
        record.to_string()
    };
    let quoted = |record: &Value| {
        let mut record = record.clone();
        for field in ["v", "ttft_seconds", "elapsed_seconds", "streamed", "input_tokens"] {
            record[field] = record[field].to_string().into();
        }
        record.to_string()
    };
    let loki: Vec<_> = lines().map(|line| json!(["1767571200000000000", line])).collect();
    let loki = json!({"data": {"result": [{"stream": {"app": "tap"}, "values": loki}]}});
    let wide =
        Value::from(records.clone()).to_string().replace("},{", &format!("}},{:5000}{{", ""));
    let powershell = format!("{:#}", Value::from(records.clone())).replace("\": ", "\":  ");
    let powershell = powershell.replace("\n  ", "\r\n    ");
    let marked = format!("\u{feff}{}", log.replace('\n', "\r\n"));
    let folder = tempfile::tempdir().unwrap();
    for (form, files) in [
        ("gzip in two members", vec![[gzip(first), gzip(second)].concat()]),
        ("zstd in two frames", vec![[zstd(first), zstd(second)].concat()]),
        ("UTF-16", vec![utf16(&marked, u16::to_le_bytes)]),
        ("big-endian UTF-16", vec![utf16(&marked, u16::to_be_bytes)]),
        ("Docker", each(&|record| docker(record).to_string())),
        ("Docker in Loki", each(&|record| json!({"line": docker(record).to_string()}).to_string())),
        ("Docker, indented", each(&|record| format!("{:#}", docker(record)))),
        ("kept twice", each(&|it| json!({"log": it.to_string(), "parsed": it}).to_string())),
        ("Loki's labels", each(&|record| format!("12:00 {{}} {{app=\"tap\"}} {record}"))),
        ("Loki's API", vec![loki.to_string().into()]),
        ("indented", each(&|record| format!("{record:#}"))),
        ("an indented array", vec![format!("{:#}", Value::from(records.clone())).into()]),
        ("an array on a line of 1.5 MB", vec![wide.into()]),
        ("PowerShell's array", vec![powershell.into()]),
        ("two on a line", vec![format!("{}{second}", first.trim_end()).into()]),
        ("pandas", each(&pandas)),
        ("numbers in quotes", each(&quoted)),
        ("several files", vec![gzip(second), first.into()]),
        ("backwards", vec![lines().rev().collect::<String>().into()]),
        (
            "BOM, CRLF, blanks",
            vec![format!("\u{feff}\r\n{}", log.replace('\n', "\r\n \r\n")).into()],
        ),
        ("joined files with BOMs", vec![format!("\u{feff}{first}\u{feff}{second}").into()]),
        ("no last newline", vec![log.trim_end().into()]),
        ("kubectl", vec![prefixed("[pod/a/tokentap] 2026-01-05T00:00:01.123456789Z ").into()]),
    ] {
        let paths = ["a", "b"].map(|name| folder.path().join(name).to_str().unwrap().to_owned());
        for (path, bytes) in paths.iter().zip(&files) {
            std::fs::write(path, bytes).unwrap();
        }
        let found = report(&paths.each_ref().map(String::as_str)[..files.len()], "");
        assert_eq!((&found["upstreams"], &found["warnings"]), (expected, &json!([])), "{form}");
    }
}

#[test]
fn unreadable_lines_are_counted_and_named() {
    let good = line(0.0, json!({}));
    let log = [
        b"INFO reloaded \xff {config}\n",
        good.as_bytes(),
        ("x".repeat(3 << 20) + "\n").as_bytes(),
        b"{\"level\": \"warn\"}\n",
        b"{\"v\": 2, \"at\": 5}\n",
        line(1.0, json!({"elapsed_seconds": 1e15})).as_bytes(),
        line(2.0, json!({"unknown": [1]})).as_bytes(),
        &good.as_bytes()[..40],
    ]
    .concat();
    let warnings = [
        "line 1: not JSON",
        "line 3: longer than 1 MiB",
        "line 4: not a record (missing field `v`)",
        "line 5: a record of version 2, which needs a later tokentap",
        "line 6: `elapsed_seconds` is more than a year",
        "line 8: cut short",
    ]
    .map(|line| format!("skipped standard input, {line}"));
    let found = report(&["-"], &log);
    assert_eq!(
        found["input"],
        json!({"files": ["standard input"], "records": 2, "repeated_records": 0, "unreadable_lines": 6})
    );
    assert_eq!(found["warnings"], json!(warnings));
    let told = warnings.map(|warning| format!("warning: {warning}\n")).concat();
    assert_eq!(String::from_utf8(run(&["-"], &log).stderr).unwrap(), told);
}

#[test]
fn only_the_first_of_many_unreadable_lines_are_named() {
    let found = report(&["-"], "INFO\n".repeat(1500) + &log());
    assert_eq!(found["input"]["unreadable_lines"], 1500);
    assert_eq!(
        found["warnings"].as_array().unwrap()[20..],
        ["more unreadable lines were skipped: 1,480"]
    );
}

#[test]
fn a_compressed_file_that_is_cut_short_is_read_as_far_as_it_goes() {
    for compress in [gzip, zstd] {
        let next = compress(&line(500.0, json!({})));
        let found = report(&["-"], [&compress(&log()), &next[..next.len() / 2]].concat());
        assert_eq!(found["input"]["records"], 300);
        let warning = found["warnings"][0].as_str().unwrap();
        assert!(warning.contains("line 301: the compressed data ends early"), "{warning}");
    }
}

#[test]
fn a_broken_record_does_not_take_the_next_with_it() {
    let plain = line(0.0, json!({}));
    let indented = format!("{:#}\n", serde_json::from_str::<Value>(&plain).unwrap());
    for broken in ["{\n", "{\n  \"v\": 1,\n  \"ti\n", "settings {\n", "{\"v\":1,\"ti\n"] {
        for next in [&plain, &indented, &format!("pod {}", json!({"log": plain}))] {
            let found = report(&["-"], format!("{broken}{next}"));
            assert_eq!(found["input"]["records"], 1, "{broken}{next}");
            assert_eq!(found["warnings"], json!(["skipped standard input, line 1: cut short"]));
        }
    }
    let found = report(&["-"], format!("{{\"v\":1,\"ti{plain}"));
    assert_eq!([&found["input"]["records"], &found["input"]["unreadable_lines"]], [1, 1]);
}

#[test]
fn a_count_with_a_fraction_is_not_rounded() {
    let message = refusal(&["-"], line(0.0, json!({"input_tokens": 20.5})));
    assert!(message.contains("`20.5`"), "{message}");
}

#[test]
fn a_few_records_far_in_time_are_left_out() {
    let stray = |time: &str| line(0.0, json!({"time": time}));
    let strays = stray("1970-01-01T00:00:07Z") + &stray("2099-01-01T00:00:00Z");
    for flags in [&[][..], &["--since=1m"], &["--warm-up=1m"]] {
        let found = report(&[&["-"], flags].concat(), log() + &strays);
        assert_eq!(found["upstreams"][0], upstream(flags, log()));
        assert!(
            found["warnings"][0].as_str().unwrap().contains("the others: 2, such as one of 1970")
        );
    }
    assert_eq!(upstream(&["--until=1971-01-01"], log() + &strays)["requests"], 1);
}

#[test]
fn sparse_traffic_and_a_second_run_are_not_strays() {
    let month = 30.0 * 86_400.0;
    let second_run: String = (0..50).map(|at| line(month + f64::from(at), json!({}))).collect();
    assert_eq!(upstream(&[], log() + &second_run)["requests"], 350);
    assert_eq!(upstream(&["--since=1h"], log() + &line(month, json!({})))["requests"], 1);
    assert_eq!(upstream(&[], evenly(20, 1.0 / month, |_| json!({})))["requests"], 20);
}

#[test]
fn a_later_version_is_read_with_a_warning() {
    let found = report(&["-"], line(0.0, json!({"v": 3})));
    assert_eq!(found["upstreams"][0]["requests"], 1);
    assert!(found["warnings"][0].as_str().unwrap().contains("records of version 3"));
}

#[test]
fn logs_that_overlap_count_once() {
    let found = report(&["-"], log().repeat(2));
    assert_eq!(found["upstreams"][0], upstream(&[], log()));
    assert_eq!(found["input"]["repeated_records"], 300);
}

#[test]
fn a_file_that_gives_no_record_is_named_with_the_cause() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("that.jsonl");
    let path = path.to_str().unwrap();
    assert!(refusal(&["-", path], log()).contains("that.jsonl: No such file"));

    for (bytes, cause) in [
        (Vec::new(), "it is empty"),
        (b"INFO listening\nINFO ready\n".to_vec(), "line 1: not JSON"),
        (
            utf16(&log(), u16::to_le_bytes),
            "line 1: not text: zip, xz or the like, or UTF-16 without its byte order mark",
        ),
        (
            line(0.0, json!({"ttft_seconds": null})).replace("null", "NaN").into(),
            "line 1: not JSON, which has null in place of NaN",
        ),
        (
            br#"12:00,"{""v"":1}""#.to_vec(),
            "line 1: a record inside CSV; export the lines as text or as JSON",
        ),
    ] {
        std::fs::write(path, bytes).unwrap();
        let told = format!("{path} has no request record ({cause})");
        let found = report(&[path, "-"], log());
        assert_eq!((&found["input"]["records"], &found["warnings"]), (&json!(300), &json!([told])));

        let message = refusal(&[path, "-"], "");
        assert!(message.contains(&told) && message.contains("standard input has no"), "{message}");
        assert_eq!(message.lines().count(), 1, "{message}");
    }
}

#[test]
fn a_reader_that_leaves_is_no_error() {
    let mut child = command(&["-"]).spawn().unwrap();
    drop(child.stdout.take());
    child.stdin.take().unwrap().write_all(log().as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), &output.stderr[..]), (Some(0), &[][..]));
}

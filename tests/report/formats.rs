//! The three formats: what they promise, and what they must never let through.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::server::{Server, log};
use crate::{evenly, line, printed, report, run};

const SIZING: [&str; 4] = ["--accelerators=2", "--cost-per-hour=6", "--demand=100", "--batch=5000"];

fn overloaded() -> String {
    log(&Server::new(67, 0.0302).serve(&[(100.0, 15.0), (70.0, 30.0)], 1), "a")
}

/// Scripts depend on these names: a field may be added, but never renamed or removed.
#[test]
fn the_fields_of_the_json_report_keep_their_names() {
    const RATES: &str = "requests_per_second input_tokens_per_second output_tokens_per_second";
    const SUMMARY: &str = "count mean min p50 p90 p99 max";
    const SHARED: &str = "requests offered_requests_per_second attainment throughput goodput \
        ttft_seconds tpot_seconds";
    const STATISTICS: &str = "outcomes verdicts duration_seconds generation_tokens_per_second \
        end_to_end_tokens_per_second input_tokens output_tokens workload";
    const POINT: &str = "errors mean_in_flight mean_waiting";

    let found =
        report(&[&["-", "--by=model", "--slo-ttft=2s"], &SIZING[..]].concat(), overloaded());
    let assert_fields = |object: &Value, names: &[&str]| {
        let fields: BTreeSet<_> = object.as_object().unwrap().keys().map(String::as_str).collect();
        for name in names.iter().flat_map(|names| names.split(' ')) {
            assert!(fields.contains(name), "{name} is not among {fields:?}");
        }
    };
    assert_fields(&found, &["input warnings by upstreams"]);
    assert_fields(&found["input"], &["files records unreadable_lines"]);
    for (path, names) in [
        (
            "",
            &[
                "name interval instances mean_replicas target classes verdicts_changed capacity",
                "no_capacity per_accelerator cost demand batch load_curve groups timeline",
                "suggested_objectives by_input_tokens by_in_flight forecast forecast_curve",
                SHARED,
                STATISTICS,
            ][..],
        ),
        ("/interval", &["from until seconds"]),
        ("/classes/0", &["name target objectives_seconds judged_requests attainment"]),
        ("/classes/0/objectives_seconds", &["ttft tpot max_gap"]),
        ("/throughput", &[RATES]),
        ("/ttft_seconds", &[SUMMARY]),
        (
            "/workload",
            &[
                "streamed_share cached_input_share reasoning_share mean_in_flight",
                "input_tokens_sources output_tokens_sources",
            ],
        ),
        ("/workload/input_tokens_sources", &["usage tokenizer estimate"]),
        (
            "/capacity",
            &[
                "bound requests stretches mean_input_tokens mean_output_tokens",
                "failed_at_requests_per_second outdated outdated_since",
                RATES,
            ],
        ),
        ("/per_accelerator", &["accelerators_per_replica throughput goodput capacity"]),
        (
            "/cost",
            &[
                "per_replica_hour per_million_output_tokens per_million_good_output_tokens",
                "per_million_output_tokens_at_capacity",
            ],
        ),
        ("/demand", &["replicas replicas_by_forecast accelerators cost_per_hour", RATES]),
        ("/forecast", &["requests_per_second low high limited_by unknown explanation"]),
        ("/batch", &["requests seconds cost"]),
        ("/load_curve", &["rough stretch levels"]),
        ("/load_curve/stretch", &["requests seconds"]),
        ("/load_curve/levels/0", &["stretches stretches_held stretches_failed", SHARED, POINT]),
        ("/groups/0", &["name share cost", SHARED, STATISTICS]),
        ("/groups/0/share", &["requests input_tokens output_tokens seconds"]),
        ("/suggested_objectives", &["ttft_seconds tpot_seconds"]),
        ("/timeline/0", &["from seconds", SHARED, POINT]),
    ] {
        assert_fields(found["upstreams"][0].pointer(path).unwrap(), names);
    }
}

#[test]
fn the_terminal_and_the_page_give_the_same_answers() {
    let log = evenly(1500, 10.0, |_| json!({"elapsed_seconds": 0.1, "output_tokens": 100}));
    for format in ["--format=text", "--format=html"] {
        let words = printed(&[&["-", format], &SIZING[..]].concat(), &log);
        let words = words.split_whitespace().collect::<Vec<_>>().join(" ");
        for answer in [
            "1,500 requests in 2 min 30 s, from 2026-01-05 00:00:00 to 00:02:30 UTC",
            "100% good, of 1,500 judged requests (target 99%",
            "at least 10.0 requests/s",
            "cost 1.67 as logged",
            "or 10,000 output tokens/s: at most 10 replicas (accelerators: 20), costing 60 an hour",
            "5,000 requests: at most 8 min 20 s on one replica",
        ] {
            assert!(words.contains(answer), "no `{answer}` in {words}");
        }
    }
}

#[test]
fn the_page_has_its_plots_and_needs_nothing_else() {
    let page = printed(&["-", "--format=html"], overloaded());
    // Four against load, four over time, and a distribution of all but the input tokens.
    assert_eq!(page.matches("<svg").count(), 13);
    assert_eq!(page.matches(">capacity 1").count(), 4);
    for outside in ["<script", "src=", "url(", "@import", "http:", "https:"] {
        assert!(!page.contains(outside), "{outside}");
    }
}

#[test]
fn names_stay_text() {
    let name = "\"><script>alert(1)</script>\x1b[2J\u{202e}";
    let log = line(0.0, json!({"upstream": name, "slo": name, "labels": {name: name}}))
        + &line(1.0, json!({"outcome": name}));
    for flags in [&[][..], &["--slo-ttft=1s"]] {
        let args = |format| [&["-", "--by", name, format], flags].concat();
        let output = run(&args("--format=text"), &log);
        for text in [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap()) {
            assert!(text.contains(r"</script>\u{1b}[2J\u{202e}"), "{text}");
            assert!(!text.contains(['\x1b', '\u{202e}']), "{text}");
        }
        let page = printed(&args("--format=html"), &log);
        assert!(page.contains("&quot;&gt;&lt;script&gt;alert(1)"));
        assert!(!page.contains("<script") && !page.contains(['\x1b', '\u{202e}']));
    }
}

#[test]
fn logs_at_the_extremes_print_only_real_figures() {
    let zeros = json!({
        "elapsed_seconds": 0, "ttft_seconds": 0, "tpot_seconds": 0, "duration_seconds": 0,
        "input_tokens": 0, "output_tokens": 0, "slo_target": 1,
    });
    let huge = json!({
        "time": "9999-12-30T00:00:00Z", "elapsed_seconds": 3e7, "ttft_seconds": 1e19,
        "tpot_seconds": 1e-9, "output_tokens": u64::MAX, "slo_target": 0.999_999_999_999_999_9,
    });
    for log in [
        line(0.0, json!({})),
        line(0.0, zeros.clone()).repeat(300),
        evenly(300, 1e6, |_| zeros.clone()),
        evenly(300, 1.0, |_| json!({"outcome": "client_error", "verdict": "excluded"})),
        line(0.0, huge) + &evenly(300, 1.0, |_| json!({"time": "0001-01-01T00:00:00Z"})),
    ] {
        for format in ["--format=text", "--format=html", "--format=json"] {
            let output = printed(&[&["-", "--by=model", format], &SIZING[..]].concat(), &log);
            assert!(!output.contains("NaN") && !output.contains("inf"), "{output}");
        }
    }
}

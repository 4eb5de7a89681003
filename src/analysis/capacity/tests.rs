//! Each rule at its edge, on a few rows. `tests/report` holds the capacity to simulated servers.

use std::ops::Range;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::Finding::{FellBehind, Held, Missed, Unsure};
use super::*;
use crate::meter::record::{Record, TokenSource, Verdict};

/// A good request of one second, with `fields` added to its record.
pub fn row(arrival: f64, fields: Value) -> Row {
    let record = record(arrival, fields);
    Row::new(&record, record.verdict, NameIds::default())
}

fn record(arrival: f64, fields: Value) -> Record {
    let mut record = json!({
        "v": 1, "time": at(arrival).timestamp(), "upstream": "a",
        "outcome": "completed", "verdict": "good", "elapsed_seconds": 1,
    });
    record.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    serde_json::from_value(record).unwrap()
}

fn at(seconds: f64) -> Micros {
    Micros::from(Timestamp::UNIX_EPOCH).plus(seconds)
}

/// Good requests that end at once, one a second from 0.
fn each_second(count: u32) -> Vec<Row> {
    let mut rows = vec![row(0.0, json!({"elapsed_seconds": 0})); count as usize];
    for (second, row) in (0..count).zip(&mut rows) {
        row.arrival = at(second.into());
    }
    rows
}

fn replica(rows: &[Row], requests: usize, seconds: f64) -> Replica<'_> {
    let class = |target| ClassCriteria { name: String::new(), target, objectives: None };
    Replica::new(rows, StretchLength { requests, seconds }, &[class(0.9), class(0.5)])
}

/// A replica with these stretches of ten rows, each given by its first row, rate and finding.
fn with_stretches<'a>(rows: &'a [Row], stretches: &[(usize, f64, Finding)]) -> Replica<'a> {
    let stretch =
        |&(start, rate, finding)| Stretch { rows: start..start + 10, rate, ended: 10, finding };
    let mut replica = replica(rows, 10, 1.0);
    replica.stretches = stretches.iter().map(stretch).collect();
    replica
}

fn capacity(replicas: &[Replica<'_>]) -> Value {
    match Capacity::find(replicas, StretchLength { requests: 10, seconds: 1.0 }) {
        Ok(capacity) => json!(capacity),
        Err(reason) => json!(reason),
    }
}

#[test]
fn a_row_gives_back_what_it_packs() {
    let unpack = |fields, verdict| {
        let row = Row::new(&record(0.0, fields), verdict, NameIds::default());
        let sources = [row.input_source(), row.output_source()];
        (sources, row.in_flight_at_start(), row.is_verdict_changed(), row.is_media())
    };
    assert_eq!(unpack(json!({}), Verdict::Good), ([None; 2], None, false, false));
    assert_eq!(
        unpack(json!({"operation": "image"}), Verdict::Good),
        ([None; 2], None, false, true)
    );
    let full = json!({
        "input_tokens_source": "tokenizer", "output_tokens_source": "estimate",
        "in_flight_at_start": 100_000,
    });
    let sources = [TokenSource::Tokenizer, TokenSource::Estimate].map(Some);
    assert_eq!(unpack(full, Verdict::Stalled), (sources, Some(65_534), true, false));
}

#[test]
fn each_statistic_covers_the_requests_that_it_should() {
    let whole = json!({
        "ttft_seconds": 1, "tpot_seconds": 0.25, "duration_seconds": 4, "elapsed_seconds": 4,
        "input_tokens": 40, "cached_input_tokens": 10, "output_tokens": 12, "reasoning_tokens": 6,
    });
    let mut cut_off = row(0.0, whole.clone());
    (cut_off.outcome, cut_off.verdict) =
        (crate::meter::record::Outcome::Truncated, Verdict::Failed);
    let refused = row(0.0, json!({"outcome": "client_error", "verdict": "excluded"}));
    let instant = row(0.0, json!({"verdict": "slow_total", "tpot_seconds": 0, "input_tokens": 0}));
    let rows = [row(0.0, whole), cut_off, refused, instant];
    assert_eq!(rows.map(|row| row.is_judged()), [true, true, false, true]);
    let found = Statistics::new(rows.iter(), 2.0);

    assert_eq!((found.attainment, found.offered_requests_per_second), (Some(1.0 / 3.0), 2.0));
    assert_eq!(figures(found.throughput), [1.0, 40.0, 12.0]);
    assert_eq!(figures(found.goodput.times(4.0)), [2.0, 80.0, 24.0]);
    for (summary, count, mean) in [
        (found.generation_tokens_per_second, 2, 4.0),
        (found.end_to_end_tokens_per_second, 1, 3.0),
        (found.input_tokens, 2, 20.0),
    ] {
        assert_eq!((summary.count, summary.mean), (count, Some(mean)));
    }
    let load = found.workload;
    let shares = [load.streamed_share, load.cached_input_share, load.reasoning_share];
    assert_eq!((shares, load.mean_in_flight), ([0.5, 0.25, 0.5].map(Some), 5.0));
}

fn figures(rates: Rates) -> [f64; 3] {
    [rates.requests_per_second, rates.input_tokens_per_second, rates.output_tokens_per_second]
}

#[test]
fn a_band_ends_where_the_next_begins() {
    let rows = [(255, "good"), (256, "good"), (300, "excluded"), (511, "failed"), (2048, "failed")]
        .map(|(input, verdict)| {
            row(0.0, json!({"input_tokens": input, "verdict": verdict, "ttft_seconds": input}))
        });
    let figures =
        |it: &Band| (it.from..it.until, it.requests, it.misses, it.attainment, it.ttft_seconds.max);
    assert_eq!(
        Band::by_input_tokens(&rows).iter().map(figures).collect::<Vec<_>>(),
        [
            (0..256, 1, 0, Some(1.0), Some(255.0)),
            (256..512, 3, 1, Some(0.5), Some(511.0)),
            (2048..4096, 1, 1, Some(0.0), Some(2048.0)),
        ]
    );
}

#[test]
fn a_span_has_the_work_that_ended_in_it_and_the_time_spent_in_it() {
    let stream = |arrival| row(arrival, json!({"ttft_seconds": 2, "elapsed_seconds": 5}));
    let silent = row(12.0, json!({"streamed": true, "outcome": "timeout", "verdict": "failed"}));
    let rows = [stream(5.0), stream(9.0), silent, stream(25.0)];
    let slots = TimeSlots::new([30.0, 10.0, 20.0, 0.0, 20.0].map(at).into(), &rows);
    let found = slots.during(at(10.0)..at(30.0));
    assert_eq!((found.seconds, found.ended), (20.0, 3));
    assert_eq!((found.work.all.requests, found.work.good.requests), (2.0, 2.0));
    assert_eq!((found.seconds_in_flight, found.seconds_waiting), (10.0, 4.0));
}

#[test]
fn a_stretch_is_long_enough_for_its_target_and_a_rough_one_is_a_tenth_of_the_log() {
    let length = |requests, seconds| StretchLength { requests, seconds };
    assert_eq!(StretchLength::of(&each_second(5)), length(4, 4.0));
    assert_eq!(StretchLength::for_target(0.9), length(1000, 60.0));
    assert_eq!(StretchLength::for_target(0.999), length(10_000, 60.0));
    assert_eq!(length(1000, 60.0).rough(length(500, 40.0)), length(50, 4.0));
    assert_eq!(length(1000, 60.0).rough(length(5, 4000.0)), length(20, 60.0));
}

#[test]
fn stretches_meet_both_least_lengths_and_start_a_tenth_apart() {
    let rows = each_second(24);
    for (requests, seconds) in [(20, 5.0), (5, 20.0)] {
        let replicas = [replica(&rows, requests, seconds)];
        let found = replicas[0].stretches.iter().map(|it| (it.rows.clone(), it.rate, it.ended));
        assert_eq!(found.collect::<Vec<_>>(), [(0..20, 1.0, 20), (2..22, 1.0, 20)]);

        let set = StretchSet::new(&replicas, |_| true);
        assert_eq!((set.rows().count(), set.totals().seconds), (22, 22.0));
    }
}

#[test]
fn a_finding_turns_at_the_allowance() {
    // The 150 rows have a target of 90%, or else the last 100 of them have one of 50%.
    let finding = |lenient: Range<usize>, misses: usize, unfinished: usize| {
        let mut rows = each_second(151);
        for (index, row) in rows.iter_mut().enumerate() {
            row.ids.class = lenient.contains(&index).into();
            row.verdict = if index < misses { Verdict::SlowStart } else { Verdict::Good };
            row.elapsed = if index < unfinished { 999.0 } else { 0.0 };
        }
        replica(&rows, 150, 1.0).stretches[0].finding
    };
    // 15 misses are allowed, and 9 + 2√9 is 15.
    let findings = [9, 10, 15, 16].map(|misses| finding(0..0, misses, 0));
    assert_eq!(findings, [Held, Unsure, Unsure, Missed]);
    // The strict class is allowed 5 misses, and 11 − 2√11 is less.
    assert_eq!([11, 12].map(|misses| finding(50..150, misses, 0)), [Held, Missed]);
    assert_eq!([7, 8].map(|unfinished| finding(0..0, 0, unfinished)), [Held, FellBehind]);

    let mut rows = each_second(21);
    rows[0].elapsed = 999.0;
    assert_eq!(replica(&rows, 20, 1.0).stretches[0].finding, Held, "exactly 95% ended");
}

#[test]
fn the_capacity_is_the_mean_of_the_busiest_stretches_that_held() {
    let mut rows = each_second(60);
    let sized = row(0.0, json!({"input_tokens": 30, "output_tokens": 4}));
    for row in &mut rows {
        (row.input, row.output) = (sized.input, sized.output);
    }
    let with_failure_at = |rate| {
        let held = [(0, 89.0, Held), (5, 90.0, Held), (10, 100.0, Held)];
        let others = [(20, 200.0, Unsure), (30, 95.0, Missed), (40, rate, FellBehind)];
        capacity(&[with_stretches(&rows, &[held, others].concat())])
    };
    let expected = json!({
        "requests_per_second": 95.0, "bound": "measured", "requests": 15, "stretches": 2,
        "input_tokens_per_second": 2850.0, "output_tokens_per_second": 380.0,
        "mean_input_tokens": 30.0, "mean_output_tokens": 4.0,
        "failed_at_requests_per_second": 111.0, "outdated": false, "outdated_since": null,
    });
    assert_eq!(with_failure_at(111.0), expected);
    assert_eq!(with_failure_at(100.0 * 1.1)["bound"], "at_least");
}

#[test]
fn no_capacity_says_what_was_seen_instead() {
    let rows = each_second(20);
    let findings = [Missed, FellBehind, FellBehind, Unsure, Unsure, Unsure, Unsure];
    let expected = json!({
        "reason": "none_held", "missed": 1, "fell_behind": 2, "unsure": 4,
        "lowest_requests_per_second": 3.0,
    });
    assert_eq!(capacity(&[with_stretches(&rows, &findings.map(|it| (0, 3.0, it)))]), expected);

    let short = [replica(&rows[..3], 10, 1.0), replica(&rows[5..10], 10, 1.0)];
    assert_eq!(capacity(&short)["seen"], json!({"requests": 5, "seconds": 4.0}));
}

#[test]
fn three_separate_failures_at_the_end_outdate_a_capacity() {
    let rows = each_second(60);
    let since = |replica| Some(outdated::since(&[replica], 1.0)?.as_second());
    let failing = [(0, 1.0, Held), (5, 1.0, Missed), (15, 1.0, FellBehind), (25, 1.01, Missed)];
    let ending_in = |last| since(with_stretches(&rows, &[&failing[..3], last].concat()));
    assert_eq!(ending_in(&failing[3..]), Some(15));
    assert_eq!(ending_in(&[(24, 1.0, Missed)]), None, "they overlap");
    assert_eq!(ending_in(&[(25, 1.02, Missed)]), None, "the load was higher");
    assert_eq!(ending_in(&[(25, 1.0, Missed), (26, 1.0, Unsure)]), None, "it may have recovered");
    assert_eq!(ending_in(&[(25, 1.0, Unsure), (26, 2.0, Missed)]), None, "only two failed");
    assert_eq!(since(with_stretches(&rows, &failing[1..])), Some(5), "it never held");

    for (ended, expected) in [(21, Some(15)), (22, None)] {
        let mut catching_up = with_stretches(&rows, &failing);
        catching_up.stretches[3] = Stretch { rows: 25..45, rate: 1.0, ended, finding: Missed };
        assert_eq!(since(catching_up), expected, "{ended} ended while 20 arrived");
    }
}

#[test]
fn a_capacity_is_outdated_once_most_running_replicas_fail() {
    let rows = each_second(60);
    let failing = |first| {
        with_stretches(&rows, &[first, first + 10, first + 20].map(|row| (row, 1.0, Missed)))
    };
    // Its last stretch takes 5 s, so it still runs if it has a request at 54 s or later.
    let holding = |until: usize| with_stretches(&rows[..=until], &[(0, 1.0, Held), (1, 2.0, Held)]);
    let since = |replicas: &[_]| Some(outdated::since(replicas, 1.0)?.as_second());
    assert_eq!(since(&[failing(3), holding(54)]), None);
    assert_eq!(since(&[failing(3), holding(53)]), Some(3));
    assert_eq!(since(&[failing(3), failing(7), holding(59)]), Some(7));
}

#[test]
fn a_suggestion_judges_each_kind_of_request() {
    let stream = |ttft, tpot| json!({"ttft_seconds": ttft, "tpot_seconds": tpot});
    let left = |verdict| json!({"outcome": "cancelled", "verdict": verdict, "streamed": false});
    // The target allows no miss, so the other request decides.
    for (other, expected) in [
        (stream(0.5, 0.02), Some([0.5, 0.02])),
        (stream(0.51, 0.01), Some([0.6, 0.02])),
        (stream(7000.0, 0.021), Some([8000.0, 0.025])),
        (
            json!({"streamed": true, "outcome": "abandoned", "elapsed_seconds": 3}),
            Some([3.0, 0.02]),
        ),
        (json!({"output_tokens": 1, "duration_seconds": 2}), Some([2.0, 0.02])),
        (json!({"output_tokens": 11, "duration_seconds": 0.72}), Some([0.5, 0.025])),
        (left("excluded"), Some([0.5, 0.02])),
        (left("slow_total"), None),
        (json!({"verdict": "stalled"}), None),
        (json!({"outcome": "unreachable"}), None),
    ] {
        let rows = [row(0.0, stream(0.5, 0.02)), row(0.0, other.clone())];
        let found = SuggestedObjectives::find(&rows, 1.0);
        assert_eq!(found.map(|it| [it.ttft_seconds, it.tpot_seconds]), expected, "{other}");
    }
    assert_eq!(SuggestedObjectives::find(&each_second(2), 0.5), None, "no request has a TPOT");
}

#[test]
fn a_suggestion_loosens_the_objective_that_takes_fewer_steps() {
    let suggestion = |late: f64, slow: f64| {
        let rows = [(0.1, 0.01), (0.1, 0.01), (late, 0.01), (0.1, slow)]
            .map(|(ttft, tpot)| row(0.0, json!({"ttft_seconds": ttft, "tpot_seconds": tpot})));
        SuggestedObjectives::find(&rows, 0.75).map(|it| [it.ttft_seconds, it.tpot_seconds])
    };
    assert_eq!(suggestion(0.15, 0.02), Some([0.15, 0.01]));
    assert_eq!(suggestion(0.2, 0.015), Some([0.1, 0.015]));
    assert_eq!(suggestion(0.15, 0.015), Some([0.1, 0.015]));
}

//! Each rule at its edge, on a few rows. `tests/report` holds the capacity to simulated servers.

use std::ops::Range;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::stretch::Judgement::{FellBehind, Held, Missed, Unsure};
use super::stretch::Stretch;
use super::*;
use crate::analysis::row::{Micros, NameIds};
use crate::meter::record::{Outcome, Record, Verdict};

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

pub fn at(seconds: f64) -> Micros {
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

fn classes() -> [ClassCriteria; 2] {
    [0.9, 0.5].map(|target| ClassCriteria { name: String::new(), target, objectives: None })
}

fn replica(rows: &[Row], requests: usize, seconds: f64) -> Replica<'_> {
    Replica::new(rows, StretchLength { requests, seconds }, &classes())
}

/// A replica with these stretches of ten rows, each given by its first row, rate and finding.
fn with_stretches<'a>(rows: &'a [Row], stretches: &[(usize, f64, Judgement)]) -> Replica<'a> {
    let stretch = |&(start, rate, finding)| Stretch {
        rows: start..start + 10,
        rate,
        ended: 10,
        finding,
        is_interrupted: false,
    };
    let mut replica = replica(rows, 10, 1.0);
    replica.stretches = stretches.iter().map(stretch).collect();
    replica
}

fn capacity(replicas: &[Replica<'_>]) -> Value {
    match Capacity::find(replicas, &classes()) {
        Ok(capacity) => json!(capacity),
        Err(reason) => json!(reason),
    }
}

#[test]
fn a_stretch_is_long_enough_for_its_target_and_a_rough_one_is_a_tenth_of_the_log() {
    let length = |requests, seconds| StretchLength { requests, seconds };
    assert_eq!(StretchLength::of(&each_second(5)), length(5, 4.0));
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
fn a_flood_is_not_averaged_with_the_calm_around_it() {
    // One request a second holds, and all miss during a flood of four a second.
    let found = |flood: u32, backlog: u32| {
        let mut rows = each_second(4000 + flood);
        for (index, row) in (0..).zip(&mut rows) {
            let flooding = index.clamp(2000, 2000 + flood) - 2000;
            row.arrival = at(f64::from(index) - 0.75 * f64::from(flooding));
            if (2000..2000 + flood + backlog).contains(&index) {
                row.verdict = Verdict::SlowStart;
            }
        }
        let found = capacity(&[replica(&rows, 1000, 60.0)]);
        (found["bound"].clone(), found["failed_at_requests_per_second"].as_f64())
    };
    for backlog in [0, 300] {
        assert_eq!(found(430, backlog), (json!("at_least"), None));
        let (bound, failed_at) = found(3000, backlog);
        assert!(bound == "measured" && failed_at.is_some_and(|rate| rate >= 2.5), "{failed_at:?}");
    }
}

#[test]
fn a_failure_with_far_longer_prompts_measures_no_capacity() {
    let bound = |input: u32| {
        let calm = (0..3000).map(|second| row(second.into(), json!({"input_tokens": 100})));
        let fields = json!({"input_tokens": input, "verdict": "slow_start"});
        let busy = (6000..9000).map(|half| row(f64::from(half) / 2.0, fields.clone()));
        capacity(&[replica(&Vec::from_iter(calm.chain(busy)), 1000, 60.0)])["bound"].clone()
    };
    assert_eq!([bound(140), bound(400)], ["measured", "at_least"]);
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
        "reason": "none_held", "missed": 1, "fell_behind": 2, "unsure": 4, "lucky": 0,
        "interrupted": 0,
        "lowest_requests_per_second": 3.0,
    });
    assert_eq!(capacity(&[with_stretches(&rows, &findings.map(|it| (0, 3.0, it)))]), expected);

    let (short, _) = Load::new(&[&rows[..3], &rows[5..10]]).measure(None, &classes());
    assert_eq!(json!(short.unwrap_err())["seen"], json!({"requests": 5, "seconds": 4.0}));
}

#[test]
fn three_separate_failures_at_the_end_outdate_a_capacity() {
    let rows = each_second(60);
    let since = |replica| Some(outdated_since(&[replica], 1.0)?.as_second());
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
        catching_up.stretches[3] =
            Stretch { rows: 25..45, rate: 1.0, ended, finding: Missed, is_interrupted: false };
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
    let since = |replicas: &[_]| Some(outdated_since(replicas, 1.0)?.as_second());
    assert_eq!(since(&[failing(3), holding(54)]), None);
    assert_eq!(since(&[failing(3), holding(53)]), Some(3));
    assert_eq!(since(&[failing(3), failing(7), holding(59)]), Some(7));
}

/// The capacity of 3,000 requests, one a second, with a target of 90% and stretches of 100.
fn steady(change: impl Fn(usize, &mut Row)) -> Value {
    let mut rows = each_second(3000);
    rows.iter_mut().enumerate().for_each(|(index, row)| change(index, row));
    capacity(&[replica(&rows, 100, 1.0)])
}

#[test]
fn stretches_that_held_are_no_capacity_if_their_load_missed_on_the_whole() {
    let with_bursts_of = |misses| {
        steady(|index, row| {
            if index % 300 < misses {
                row.verdict = Verdict::SlowStart;
            }
        })
    };
    assert_eq!(with_bursts_of(20)["requests_per_second"], 1.0);
    let found = with_bursts_of(60);
    assert!(found["reason"] == "none_held" && found["lucky"].as_u64() > Some(100), "{found}");
}

#[test]
fn an_outage_a_hang_or_a_storm_of_errors_says_nothing_about_the_load() {
    let failing = |fails: fn(usize) -> bool| {
        steady(|index, row| {
            if fails(index) {
                (row.outcome, row.verdict) = (Outcome::Unreachable, Verdict::Failed);
            }
        })
    };
    let hang = steady(|index, row| {
        if (900..1800).contains(&index) {
            (row.elapsed, row.verdict) = ((1800 - index) as f32, Verdict::SlowTotal);
        }
    });
    for found in [
        failing(|index| (500..2000).contains(&index)),
        failing(|index| index >= 500),
        failing(|index| index < 2000 && index % 3 == 0),
        hang,
    ] {
        assert_eq!(
            [&found["requests_per_second"], &found["outdated"]],
            [&json!(1.0), &json!(false)]
        );
    }
}

#[test]
fn an_outage_at_the_peak_measures_no_limit() {
    let bound = |outcome| {
        let found = steady(|index, row| {
            if index >= 2000 {
                row.arrival = at(1000.0 + index as f64 / 2.0);
                (row.outcome, row.verdict) = (outcome, Verdict::Failed);
            }
        });
        found["bound"].clone()
    };
    assert_eq!([Outcome::Completed, Outcome::Unreachable].map(bound), ["measured", "at_least"]);
}

#[test]
fn probes_and_embeddings_are_load_only_without_a_thousand_chats() {
    let sized = |operation, input| {
        let fields = json!({"operation": operation, "input_tokens": input, "output_tokens": 1});
        row(0.0, fields)
    };
    for (chats, counted) in [(999, 1001), (1000, 1000)] {
        let mut rows = vec![sized("chat", 500); chats];
        rows.extend([sized("chat", 5), sized("embedding", 500)]);
        assert_eq!(Load::new(&[&rows]).rows().count(), counted);
    }
}

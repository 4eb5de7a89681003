//! The recent traffic of each model and each class.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use maud::{Markup, html};

use crate::base::text::{self, ABSENT, ShortNames, count, duration, number, or_absent, percent};
use crate::export::metrics::{Activity, OpenCounts, Period, Snapshot};
use crate::meter::record::Phase;
use crate::meter::slo::Class;
use crate::view::admin::history::Percentiles;
use crate::view::page::{AxisUnit, Block};

/// A table of the busiest models. It is sorted by name, so that rows stay put between refreshes.
pub fn models(recent: &Period, snapshot: &Snapshot) -> Markup {
    let mut models = BTreeMap::<(&str, &str), (Activity, OpenCounts)>::new();
    for (key, activity) in &recent.groups {
        models.entry((&key.model, &key.upstream)).or_default().0 += activity;
    }
    for upstream in &snapshot.upstreams {
        for (model, open) in &upstream.open {
            models.entry((model, &upstream.totals.name)).or_default().1 = *open;
        }
    }
    let mut models = Vec::from_iter(models);
    let total = models.len();
    if total == 0 {
        return html! { p.note { "None had a request in this time." } };
    }
    models.sort_by_key(|(_, (activity, open))| {
        Reverse(activity.verdicts.values().chain(open.requests.values()).sum::<u64>())
    });
    models.truncate(MAX_MODELS);
    models.sort_by_key(|&(names, _)| names);

    let names = ShortNames::new(models.iter().map(|((model, _), _)| *model), MAX_NAME);
    let has_other = models.iter().any(|((model, _), _)| *model == "other");
    let rows = models.iter().map(|((model, upstream), (activity, open))| {
        let model = names.of(model);
        let [ttft, tpot] = Percentiles::of(activity, &snapshot.layout);
        let in_flight = open.requests.values().sum();
        let silence = open.longest_silence.values().max().filter(|_| in_flight > 0);
        vec![
            if snapshot.upstreams.len() > 1 {
                format!("{model} on {upstream}")
            } else {
                model.into()
            },
            or_absent(activity.attainment(), percent),
            format!("{}/s", number(recent.per_second(activity.good()))),
            format!("{}/s", number(recent.per_second(activity.completed))),
            or_absent(ttft.p50, duration),
            or_absent(ttft.p99, duration),
            or_absent(tpot.p50, duration),
            or_absent(tpot.p99, duration),
            count(in_flight),
            count(open.requests[Phase::Waiting]),
            or_absent(silence, |silence| duration(silence.as_secs_f64())),
        ]
    });
    html! {
        (Block::table(MODEL_COLUMNS, rows))
        @if has_other {
            p.note {
                "“other” stands for the models that the server has not accepted a request for, and "
                "for those beyond " code { "max_models" } "."
            }
        }
        @if total > MAX_MODELS {
            p.note {
                "These are the busiest " (MAX_MODELS) " of " (count(total as u64))
                ". /metrics has all."
            }
        }
    }
}

/// Sums up the recent traffic of each class.
pub fn by_class<'a>(recent: &Period, classes: &[&'a Class]) -> Vec<(&'a Class, Activity)> {
    let activity = |class: &Class| {
        let groups = recent.groups.iter().filter(|(key, _)| key.slo == class.name);
        groups.map(|(_, activity)| activity).sum()
    };
    classes.iter().map(|&class| (class, activity(class))).collect()
}

pub fn classes(classes: &[(&Class, Activity)]) -> Block {
    let rows = classes.iter().map(|(class, activity)| {
        let objectives = (class.objectives.iter())
            .map(|(name, bound)| format!("{name} {}", AxisUnit::Seconds.tick(bound.as_secs_f64())));
        let misses = (activity.misses())
            .map(|(verdict, misses)| format!("{} {}", count(misses), <&str>::from(verdict)));
        vec![
            class.name.to_string(),
            or_absent(activity.attainment(), percent),
            text::target(class.target),
            list(objectives),
            count(activity.good()),
            list(misses),
        ]
    });
    Block::table(CLASS_COLUMNS, rows)
}

fn list(items: impl Iterator<Item = String>) -> String {
    items.reduce(|list, item| format!("{list}, {item}")).unwrap_or(ABSENT.into())
}

const MODEL_COLUMNS: [&str; 11] = [
    "Model",
    "Attainment",
    "Goodput",
    "Throughput",
    "TTFT p50",
    "p99",
    "TPOT p50",
    "p99",
    "In flight",
    "Waiting",
    "Longest silence",
];
const CLASS_COLUMNS: [&str; 6] = ["Class", "Attainment", "Target", "Objectives", "Good", "Missed"];
const MAX_MODELS: usize = 30;
const MAX_NAME: usize = 60;

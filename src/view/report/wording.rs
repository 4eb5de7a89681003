//! The report in sentences and tables, for both the terminal and the page. They do the escaping.

mod answers;
mod capacity;
mod forecast;
mod sizing;
mod splits;

use std::collections::BTreeMap;

pub use answers::{answers, outdated};
pub use capacity::{capacity, capacity_rate, curve, curve_method};
pub use forecast::forecast_method;
pub use sizing::sizing;
pub use splits::{bands, group_name, groups};

use super::analysis::{ClassReport, Interval, Report, UpstreamReport};
use crate::analysis::capacity::{Quantity, Rates, Statistics, Summary};
use crate::base::text::{ABSENT, count, duration, number, or_absent, percent, target};

/// A block is one part of a section, which each format lays out in its own way.
pub enum Block {
    /// A paragraph.
    Note(String),
    /// A paragraph that must not be missed.
    Alert(String),
    /// Pairs of a name and its value.
    Facts(Vec<(&'static str, String)>),
    /// The first row is the header, and the first column names the rows.
    Table(Vec<Vec<String>>),
}

/// One line on what was read.
pub fn input(report: &Report) -> String {
    let files = match &report.input.files[..] {
        [file] => file.clone(),
        files => plural(files.len() as u64, "file"),
    };
    let records = plural(report.input.records, "record");
    match report.input.unreadable_lines {
        0 => format!("{records} from {files}"),
        lines => format!("{records} from {files}; {} skipped", plural(lines, "unreadable line")),
    }
}

/// One line on how many requests an upstream had, and when.
pub fn extent(upstream: &UpstreamReport) -> String {
    let Interval { from, until, seconds } = upstream.interval;
    let [from, until] = [from, until].map(|time| time.strftime("%F %T").to_string());
    let until = from.get(..11).and_then(|day| until.strip_prefix(day)).unwrap_or(&until);
    let instances = match upstream.instances {
        1 => String::new(),
        all => {
            format!(", on {} instances, {} at a time", count(all), number(upstream.mean_replicas))
        }
    };
    let requests = plural(upstream.statistics.requests, "request");
    format!("{requests} in {}, from {from} to {until} UTC{instances}", duration(seconds))
}

pub fn requests(statistics: &Statistics) -> Vec<Block> {
    let workload = &statistics.workload;
    let shares = [
        (workload.streamed_share, "streamed"),
        (workload.cached_input_share, "of input cached"),
        (workload.reasoning_share, "of output reasoning"),
    ]
    .into_iter()
    .filter_map(|(share, what)| Some(format!("{} {what}, ", percent(share?))));
    let in_flight = format!("{} in flight on average", number(workload.mean_in_flight));
    let facts = vec![
        ("Outcomes", counts_in_words(&statistics.outcomes)),
        ("Verdicts", counts_in_words(&statistics.verdicts)),
        ("Workload", shares.chain([in_flight]).collect()),
        ("Input counted by", counts_in_words(&workload.input_tokens_sources)),
        ("Output counted by", counts_in_words(&workload.output_tokens_sources)),
    ];

    let offered = ["Offered", &number(statistics.offered_requests_per_second), "", ""];
    let rates = vec![
        rates_header(""),
        cells(offered),
        rates_row("Throughput", statistics.throughput),
        rates_row("Goodput", statistics.goodput),
    ];

    let mut summaries = vec![cells(["", "count", "mean", "min", "p50", "p90", "p99", "max"])];
    for (quantity, summary) in [
        (Quantity::Ttft, statistics.ttft_seconds),
        (Quantity::Tpot, statistics.tpot_seconds),
        (Quantity::Duration, statistics.duration_seconds),
        (Quantity::GenerationSpeed, statistics.generation_tokens_per_second),
        (Quantity::EndToEndSpeed, statistics.end_to_end_tokens_per_second),
        (Quantity::InputTokens, statistics.input_tokens),
        (Quantity::OutputTokens, statistics.output_tokens),
    ] {
        let Summary { count: requests, mean, min, p50, p90, p99, max } = summary;
        let values = [mean, min, p50, p90, p99, max].map(|value| figure(quantity, value));
        summaries.push(
            [quantity_name(quantity).into(), count(requests)].into_iter().chain(values).collect(),
        );
    }
    vec![Block::Facts(facts), Block::Table(rates), Block::Table(summaries)]
}

pub fn attainment(upstream: &UpstreamReport) -> Vec<Block> {
    let describe = |class: &ClassReport| {
        let bounds = class.objectives_seconds.iter().flatten();
        let bounds = bounds.map(|(name, &bound)| format!(", {name} {}", duration(bound)));
        format!(
            "{}: {} good, of {} (target {}{})",
            class.name,
            or_absent(class.attainment, percent),
            plural(class.judged_requests, "judged request"),
            target(class.target),
            bounds.collect::<String>()
        )
    };
    let mut facts = Vec::new();
    if upstream.classes.len() > 1 {
        facts.push(("All classes", or_absent(upstream.statistics.attainment, percent)));
    }
    facts.extend(upstream.classes.iter().take(MAX_SHOWN).map(|class| ("Class", describe(class))));
    facts.push(match upstream.verdicts_changed {
        None => ("Verdicts", "as logged".into()),
        Some(changed) => ("Verdicts", format!("judged again; {} changed", count(changed))),
    });
    vec![Block::Facts(facts)]
}

pub fn quantity_name(quantity: Quantity) -> &'static str {
    match quantity {
        Quantity::Ttft => "Time to first token",
        Quantity::Tpot => "Time per output token",
        Quantity::Duration => "Duration",
        Quantity::GenerationSpeed => "Generation tokens/s",
        Quantity::EndToEndSpeed => "End-to-end tokens/s",
        Quantity::InputTokens => "Input tokens",
        Quantity::OutputTokens => "Output tokens",
    }
}

/// A value in the form that suits its quantity, or a dash if there is none.
pub fn figure(quantity: Quantity, value: Option<f32>) -> String {
    or_absent(value.map(f64::from), |value| match quantity {
        Quantity::Ttft | Quantity::Tpot | Quantity::Duration => duration(value),
        Quantity::GenerationSpeed | Quantity::EndToEndSpeed => number(value),
        Quantity::InputTokens | Quantity::OutputTokens => amount(value),
    })
}

fn rates_header(title: &str) -> Vec<String> {
    cells([title, "requests/s", "input tokens/s", "output tokens/s"])
}

fn rates_row(name: &str, rates: Rates) -> Vec<String> {
    let Rates { requests_per_second, input_tokens_per_second, output_tokens_per_second } = rates;
    let figures = [requests_per_second, input_tokens_per_second, output_tokens_per_second];
    [name.into()].into_iter().chain(figures.map(number)).collect()
}

/// Lists the counts that are not zero, as in `completed 98, rejected 2`.
fn counts_in_words<Word: Copy + Into<&'static str>>(counts: &BTreeMap<Word, u64>) -> String {
    let occurring = counts.iter().filter(|&(_, &times)| times > 0);
    let words: Vec<_> =
        occurring.map(|(&word, &times)| format!("{} {}", word.into(), count(times))).collect();
    if words.is_empty() { ABSENT.into() } else { words.join(", ") }
}

/// Like [`number`], but a whole number has no decimals.
fn amount(value: f64) -> String {
    if value.fract() == 0.0 { count(value as u64) } else { number(value) }
}

/// A count and its noun, as in `1 file` or `2 files`.
pub fn plural(how_many: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(how_many), if how_many == 1 { "" } else { "s" })
}

pub fn cells<'a>(texts: impl IntoIterator<Item = &'a str>) -> Vec<String> {
    texts.into_iter().map(Into::into).collect()
}

/// The text and the page show at most this many groups or classes.
pub const MAX_SHOWN: usize = 20;

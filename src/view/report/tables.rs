//! The report's tables, and the words for its figures.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::analysis::capacity::{Capacity, CapacityBound, LoadCurve, LoadLevel};
use crate::analysis::report::{Band, ClassReport, Group, Share, UpstreamReport};
use crate::analysis::statistics::{Quantity, Rates, Statistics, Summary};
use crate::base::text::{
    self, ABSENT, ShortNames, amount, count, duration, number, or_absent, percent, plural,
};
use crate::view::page::Block;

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
        offered.map(Into::into).into(),
        rates_row("Throughput", statistics.throughput),
        rates_row("Goodput", statistics.goodput),
    ];

    let mut summaries = Vec::new();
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
    let header = ["", "count", "mean", "min", "p50", "p90", "p99", "max"];
    vec![Block::Facts(facts), rates_table("", rates), Block::table(header, summaries)]
}

pub fn attainment(upstream: &UpstreamReport) -> Block {
    let describe = |class: &ClassReport| {
        format!(
            "{}: {} good, of {} (target {}; {})",
            class.name,
            or_absent(class.attainment, percent),
            plural(class.judged_requests, "judged request"),
            text::target(class.target),
            objectives(class).unwrap_or("the log does not hold its objectives".into()),
        )
    };
    let mut classes = Vec::from_iter(&upstream.classes);
    classes.sort_by_key(|class| class.attainment.is_none_or(|share| share >= class.target));
    let mut facts: Vec<_> =
        classes.iter().take(MAX_CLASSES).map(|it| ("Class", describe(it))).collect();
    if classes.len() > MAX_CLASSES {
        let more = count((classes.len() - MAX_CLASSES) as u64);
        facts.push(("Other classes", format!("{more}, which --format json lists")));
    }
    facts.push(match upstream.verdicts_changed {
        None => ("Verdicts", "as logged".into()),
        Some(changed) => ("Verdicts", format!("judged again; {} changed", count(changed))),
    });
    Block::Facts(facts)
}

/// As in `ttft 2.00 s, tpot 100 ms`.
pub fn objectives(class: &ClassReport) -> Option<String> {
    let in_words =
        |(name, bound): (_, Duration)| format!("{name} {}", duration(bound.as_secs_f64()));
    let bounds: Vec<_> = class.objectives?.iter().map(in_words).collect();
    Some(if bounds.is_empty() { "no bound on latency".into() } else { bounds.join(", ") })
}

pub fn curve(curve: &LoadCurve) -> Block {
    let header = "Offered,Throughput,Goodput,Tokens/s,Attainment,TTFT p99,TPOT p99,\
                  Errors,Waiting,Count,Held";
    let row = |LoadLevel { point, stretches, stretches_held, .. }: &LoadLevel| {
        vec![
            number(point.offered_requests_per_second),
            number(point.throughput.requests_per_second),
            number(point.goodput.requests_per_second),
            number(point.throughput.output_tokens_per_second),
            or_absent(point.attainment, percent),
            figure(Quantity::Ttft, point.ttft_seconds.p99),
            figure(Quantity::Tpot, point.tpot_seconds.p99),
            count(point.errors),
            format!("{:.1}", point.mean_waiting),
            count(point.requests),
            or_absent(*stretches_held, |held| format!("{}/{}", count(held), count(*stretches))),
        ]
    };
    Block::table(header.split(','), curve.levels.iter().map(row))
}

pub fn bands(upstream: &UpstreamReport) -> Vec<Block> {
    let header = "Requests,Misses,Attainment,TTFT p50,TTFT p99,TPOT p50,TPOT p99";
    let row = |band: &Band| {
        vec![
            match band.until - band.from {
                1 => count(band.from),
                _ => format!("{} to {}", count(band.from), count(band.until - 1)),
            },
            count(band.requests),
            count(band.misses),
            or_absent(band.attainment, percent),
            figure(Quantity::Ttft, band.ttft_seconds.p50),
            figure(Quantity::Ttft, band.ttft_seconds.p99),
            figure(Quantity::Tpot, band.tpot_seconds.p50),
            figure(Quantity::Tpot, band.tpot_seconds.p99),
        ]
    };
    let mut blocks = Vec::new();
    for (name, bands) in
        [("Input tokens", &upstream.by_input_tokens), ("Others in flight", &upstream.by_in_flight)]
    {
        if bands.is_empty() {
            continue;
        }
        blocks
            .push(Block::table([name].into_iter().chain(header.split(',')), bands.iter().map(row)));
        let banded: u64 = bands.iter().map(|band| band.requests).sum();
        if banded < upstream.statistics.requests {
            let others = plural(upstream.statistics.requests - banded, "request");
            blocks.push(Block::Note(format!("This leaves out {others} with no such count.")));
        }
    }
    blocks
}

/// How the groups fared, and their shares of the work and the cost.
pub fn groups(by: &str, upstream: &UpstreamReport) -> Vec<Block> {
    let groups = &upstream.groups;
    let names = ShortNames::new(groups.leading().map(group_name), MAX_NAME);
    let table = |header: &str, figures: fn(&Group) -> Vec<String>| {
        let leading = groups.leading().map(|group| (names.of(group_name(group)).into(), group));
        let rest =
            groups.rest().map(|(left, sum)| (format!("({} others)", count(left as u64)), sum));
        let rows = leading.chain(rest).map(|(name, group)| [vec![name], figures(group)].concat());
        Block::table([by].into_iter().chain(header.split(',')), rows)
    };
    let has_work = groups.leading().any(|group| group.work_share.is_some());
    let has_cost = groups.leading().any(|group| group.cost.is_some());
    let interval = duration(upstream.interval.seconds);
    let mut header = String::from("Of requests,Of input,Of output,Of time open");
    let mut notes = Vec::new();
    if has_work {
        header += ",Of work";
        notes.push("Work is the time that requests take of a full replica.".into());
    }
    if let Some(cost) = upstream.sizing.cost.as_ref().filter(|_| has_cost) {
        header += ",Cost*";
        notes.push(format!(
            "*For these {interval}, at {} an hour for a replica and in that price's currency, \
             shared out by {}.",
            amount(cost.per_replica_hour),
            if has_work { "work" } else { "time open" }
        ));
    }
    if groups.rest().is_some() {
        notes.push("The groups shown have the most work or misses; --format json has all.".into());
    }
    if by == "instance" && upstream.instances > 1 {
        notes.push("To find a slower replica, run tokentap compare --by instance.".into());
    }
    vec![
        table("Requests,Misses,Attainment,Goodput,Tokens/s,TTFT p99,TPOT p99", results),
        table(&header, shares),
        Block::Note(notes.join(" ")),
    ]
}

fn results(Group { statistics, .. }: &Group) -> Vec<String> {
    vec![
        count(statistics.requests),
        count(statistics.misses()),
        or_absent(statistics.attainment, percent),
        number(statistics.goodput.requests_per_second),
        number(statistics.throughput.output_tokens_per_second),
        figure(Quantity::Ttft, statistics.ttft_seconds.p99),
        figure(Quantity::Tpot, statistics.tpot_seconds.p99),
    ]
}

fn shares(group: &Group) -> Vec<String> {
    let Share { requests, input_tokens, output_tokens, seconds } = group.share;
    let shares = [requests, input_tokens, output_tokens, seconds].map(|it| or_absent(it, percent));
    shares.into_iter().chain(group.work_share.map(percent)).chain(group.cost.map(number)).collect()
}

pub fn group_name(group: &Group) -> &str {
    group.name.as_deref().unwrap_or("(none)")
}

pub fn capacity_rate(capacity: &Capacity) -> String {
    let rate = number(capacity.rates.requests_per_second);
    match capacity.bound {
        _ if capacity.outdated => format!("was {rate}"),
        CapacityBound::AtLeast => format!("≥ {rate}"),
        CapacityBound::Measured => rate,
    }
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

pub fn rates_table(title: &str, rows: impl IntoIterator<Item = Vec<String>>) -> Block {
    Block::table([title, "requests/s", "input tokens/s", "output tokens/s"], rows)
}

pub fn rates_row(name: &str, rates: Rates) -> Vec<String> {
    let Rates { requests_per_second, input_tokens_per_second, output_tokens_per_second } = rates;
    let figures = [requests_per_second, input_tokens_per_second, output_tokens_per_second];
    [name.into()].into_iter().chain(figures.map(number)).collect()
}

/// Lists the counts that are not zero, as in `completed 98, rejected 2`.
pub fn counts_in_words<Word: Copy + Into<&'static str>>(counts: &BTreeMap<Word, u64>) -> String {
    let occurring = counts.iter().filter(|&(_, &times)| times > 0);
    let words: Vec<_> =
        occurring.map(|(&word, &times)| format!("{} {}", word.into(), count(times))).collect();
    if words.is_empty() { ABSENT.into() } else { words.join(", ") }
}

/// A table cuts names to this many characters.
pub const MAX_NAME: usize = 32;
const MAX_CLASSES: usize = 20;

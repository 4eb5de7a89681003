//! The report's sentences, which answer what its reader came to ask.

use std::cmp::Reverse;

use jiff::Timestamp;

use super::tables::{counts_in_words, figure, objectives, rates_row, rates_table};
use crate::analysis::capacity::{Capacity, CapacityBound, LoadCurve, NoCapacity};
use crate::analysis::diagnosis::Incident;
use crate::analysis::report::{
    Basis, Demand, Engine, Interval, Obstacle, Sizing, SuggestedObjectives, UpstreamReport,
};
use crate::analysis::statistics::Quantity;
use crate::base::text::{self, amount, count, duration, number, or_absent, percent, plural};
use crate::view::page::Block;

/// One line on how many requests an upstream had, and when.
pub fn extent(upstream: &UpstreamReport) -> String {
    let Interval { from, until, seconds } = upstream.interval;
    let instances = match upstream.instances {
        1 => String::new(),
        all => {
            format!(", on {} instances, {} at a time", count(all), number(upstream.mean_replicas))
        }
    };
    let requests = plural(upstream.statistics.requests, "request");
    format!("{requests} in {}, from {}{instances}", duration(seconds), times(from, until))
}

/// As in `2026-01-05 14:30:00 to 14:45:10 UTC`.
fn times(from: Timestamp, until: Timestamp) -> String {
    let [from, until] = [from, until].map(|time| time.strftime("%F %T").to_string());
    let until = from.get(..11).and_then(|day| until.strip_prefix(day)).unwrap_or(&until);
    format!("{from} to {until} UTC")
}

/// The incidents with the most misses, oldest first.
pub fn incidents(all: &[Incident]) -> Vec<Block> {
    let mut shown = Vec::from_iter(all);
    shown.sort_by_key(|incident| Reverse(incident.misses));
    shown.truncate(MAX_INCIDENTS);
    shown.sort_by_key(|incident| incident.from);
    let describe =
        |Incident { from, until, classes, misses, cause, explanation, .. }: &Incident| {
            let mut when = times(*from, *until);
            if !classes.is_empty() {
                let classes = Vec::from_iter(classes.iter().map(String::as_str)).join(", ");
                when += &format!(", with {} in {classes}", plural(*misses, "miss"));
            }
            Block::Facts(vec![
                ("When", when),
                ("Cause", format!("{}. {explanation}", cause.headline())),
                ("What to do", cause.advice().into()),
            ])
        };
    let more = (all.len() > shown.len()).then(|| {
        let more = plural((all.len() - shown.len()) as u64, "smaller incident");
        Block::Note(format!("--format json also has {more}."))
    });
    shown.into_iter().map(describe).chain(more).collect()
}

pub fn outdated(upstream: &UpstreamReport) -> Option<Block> {
    let capacity = upstream.capacity.as_ref()?;
    Some(Block::Alert(format!(
        "The capacity is outdated. For today's figure, add --since {}. From then to the end of the \
         log, the server kept failing, even at no more than the {} requests/s that it once held.",
        capacity.outdated_since?,
        number(capacity.rates.requests_per_second)
    )))
}

/// One line for each question that the log has an answer to.
pub fn first_lines(upstream: &UpstreamReport) -> Block {
    let demand = upstream.sizing.demand.as_ref();
    let answers = [
        ("Capacity", Some(capacity_line(upstream))),
        ("Forecast", Some(forecast(upstream))),
        ("Demand", demand.map(|demand| self::demand(demand, upstream))),
        ("Attainment", attainment(upstream)),
        ("Objectives", objectives_line(upstream)),
        ("Misses", misses(upstream)),
        ("Could promise", suggestion(upstream)),
    ];
    let answers = answers.into_iter().filter_map(|(name, answer)| Some((name, answer?)));
    let engines =
        upstream.engines.iter().take(MAX_NAMED).map(|it| ("Engine", engine(it, upstream)));
    Block::Facts(answers.chain(engines).collect())
}

fn capacity_line(upstream: &UpstreamReport) -> String {
    let Some(capacity) = &upstream.capacity else {
        return format!("unknown: {}", why_no_capacity(upstream));
    };
    let rate = format!("{} requests/s for one replica", number(capacity.rates.requests_per_second));
    match capacity.bound {
        _ if capacity.outdated => format!("was {rate}, and is lower now"),
        CapacityBound::Measured => format!("{rate}, measured: higher loads failed"),
        CapacityBound::AtLeast => format!("at least {rate}: its limit was not reached"),
    }
}

pub fn why_no_capacity(upstream: &UpstreamReport) -> &'static str {
    match upstream.no_capacity {
        Some(NoCapacity::PartOfTraffic) => "these requests shared their replicas with others",
        Some(NoCapacity::ModelsDiffer { .. }) => "the replicas serve different models",
        _ if upstream.obstacle == Some(Obstacle::Errors) => "most requests ended in errors",
        Some(NoCapacity::NoneHeld { .. }) => "no load held the target",
        _ => "the log has too little traffic",
    }
}

fn forecast(upstream: &UpstreamReport) -> String {
    let report = &upstream.forecast;
    let what_if = match &report.what_if[..] {
        [] => String::new(),
        changes => format!("with {}: ", changes.join(" and ")),
    };
    let source = if report.figures.low.is_some() { ", by a model and not measured" } else { "" };
    format!("{what_if}{}{source}. {}", report.figures, report.explanation).trim_end().into()
}

fn demand(demand: &Demand, upstream: &UpstreamReport) -> String {
    let tokens = demand.output_tokens_per_second.filter(|&tokens| tokens > 0.0);
    let tokens = clause(tokens, |tokens| format!(", or {tokens} output tokens/s"));
    let asked = format!("{} requests/s{tokens}", amount(demand.requests_per_second));
    let Some((replicas, each)) = demand.replicas.zip(demand.requests_per_second_per_replica) else {
        let has_what_if = !upstream.forecast.what_if.is_empty();
        let capacity = if has_what_if { "" } else { " or a present capacity" };
        return format!("{asked}: unknown without a forecast's estimate{capacity}");
    };
    let (at_most, basis) = match demand.basis {
        Some(Basis::Forecast) => ("", "the low end of the forecast"),
        _ if is_lower_bound(upstream) => ("at most ", "the highest load that was seen to hold"),
        _ => ("", "the measured capacity"),
    };
    format!(
        "{asked}: {at_most}{}{}{}. Each takes {} requests/s, {basis}",
        plural(replicas, "replica"),
        clause(demand.accelerators, |count| format!(" (accelerators: {count})")),
        clause(demand.cost_per_hour, |cost| format!(", costing {cost} an hour")),
        number(each)
    )
}

fn attainment(upstream: &UpstreamReport) -> Option<String> {
    let (attainment, target) = upstream.statistics.attainment.zip(upstream.target)?;
    let mut words = format!("{} good", percent(attainment));
    let missed = upstream.classes.iter().filter(|class| class.has_missed());
    let missed: Vec<_> = missed.map(|class| &*class.name).take(MAX_NAMED).collect();
    words += &match (upstream.classes.len(), &missed[..]) {
        (1, []) => format!(", which meets the target of {}", text::target(target)),
        (1, _) => format!(", which misses the target of {}", text::target(target)),
        (_, []) => ", and each class meets its target".into(),
        (_, missed) => format!(". Below its target: {}", missed.join(", ")),
    };
    Some(words)
}

fn objectives_line(upstream: &UpstreamReport) -> Option<String> {
    if let [class] = &upstream.classes[..] {
        return objectives(class);
    }
    let known = upstream.classes.iter().filter_map(|it| Some((&it.name, objectives(it)?)));
    let mut known: Vec<_> = known.map(|(name, bounds)| format!("{name}: {bounds}")).collect();
    known.dedup();
    (1..=MAX_NAMED).contains(&known.len()).then(|| known.join("; "))
}

fn misses(upstream: &UpstreamReport) -> Option<String> {
    let mut verdicts = upstream.statistics.verdicts.clone();
    verdicts.retain(|verdict, &mut times| verdict.is_miss() && times > 0);
    (!verdicts.is_empty()).then(|| counts_in_words(&verdicts))
}

fn suggestion(upstream: &UpstreamReport) -> Option<String> {
    let SuggestedObjectives { ttft_seconds, tpot_seconds } = upstream.suggested_objectives?;
    let [ttft, tpot] = [ttft_seconds, tpot_seconds].map(|seconds| match seconds {
        ..1.0 => format!("{}ms", (seconds * 1e4).round() / 10.0),
        _ => format!("{seconds}s"),
    });
    let allowed_misses = upstream.statistics.requests as f64 * (1.0 - upstream.target?);
    let caveat = if allowed_misses < 1.0 { ", but it is too little to rely on" } else { "" };
    let target = text::target(upstream.target?);
    let has_outage = upstream.incidents.iter().any(|incident| incident.cause.is_outage());
    let traffic = if has_outage { "the traffic outside outages" } else { "this traffic" };
    Some(format!("--slo-ttft {ttft} --slo-tpot {tpot}, which {target} of {traffic} met{caveat}"))
}

fn engine(engine: &Engine, upstream: &UpstreamReport) -> String {
    let name = [engine.name.as_deref().or(Some("unknown")), engine.version.as_deref()];
    let mut words = name.into_iter().flatten().collect::<Vec<_>>().join(" ");
    words += &clause(engine.slots.map(f64::from), |slots| format!(", {slots} slots"));
    words += &clause(engine.kv_tokens.map(f64::from), |tokens| format!(", {tokens} KV tokens"));
    if engine.instances < upstream.instances {
        words += &format!(", on {}", plural(engine.instances, "instance"));
    }
    words
}

/// There is nothing to say unless a flag or a key asked about hardware or cost.
pub fn sizing(upstream: &UpstreamReport) -> Vec<Block> {
    let Sizing { per_accelerator, cost, batch, .. } = &upstream.sizing;
    let at_most = if is_lower_bound(upstream) { "at most " } else { "" };
    let mut facts = Vec::new();
    if let Some(cost) = cost {
        let price = amount(cost.per_replica_hour);
        facts.push((
            "A replica",
            format!("costs {price} an hour, and all costs are in that currency"),
        ));
        if let Some(all) = cost.per_million_output_tokens {
            let good = or_absent(cost.per_million_good_output_tokens, number);
            let costs = format!("cost {} as logged, and 1M good ones {good}", number(all));
            facts.push(("1M output tokens", costs));
        }
        if let Some(cost) = cost.per_million_output_tokens_at_capacity {
            facts.push(("At capacity", format!("they would cost {at_most}{}", number(cost))));
        }
    }
    if let Some(batch) = batch {
        let takes = batch.seconds.map_or("unknown without a present capacity".into(), |seconds| {
            let cost = clause(batch.cost, |cost| format!(", costing {cost}"));
            format!("{at_most}{} on one replica{cost}", duration(seconds))
        });
        facts.push(("Batch", format!("{}: {takes}", plural(batch.requests, "request"))));
    }
    let capacity = if is_lower_bound(upstream) { "Capacity, at least" } else { "Capacity" };
    let rates = per_accelerator.iter().flat_map(|each| {
        [("Throughput", each.throughput), ("Goodput", each.goodput), (capacity, each.capacity)]
    });
    let rows = rates.filter_map(|(name, rates)| Some(rates_row(name, rates?)));
    vec![Block::Facts(facts), rates_table("Per accelerator", rows)]
}

pub fn capacity(upstream: &UpstreamReport) -> Vec<Block> {
    let found = upstream.capacity.iter().map(|it| found_capacity(it, upstream.not_counted_as_load));
    let reason = upstream.no_capacity.iter().map(|it| no_capacity(it, upstream.obstacle));
    found
        .chain(reason.map(|why| Block::Note(format!("This log cannot tell a capacity. {why}"))))
        .collect()
}

fn found_capacity(capacity: &Capacity, left_out: u64) -> Block {
    let at_least = if capacity.bound == CapacityBound::AtLeast { "at least " } else { "" };
    let failed_at = capacity.failed_at_requests_per_second.map(number);
    let bound = match (capacity.bound, failed_at) {
        (CapacityBound::Measured, Some(rate)) => {
            format!("measured: higher loads failed, the lowest of them at {rate} requests/s")
        }
        (_, Some(rate)) => {
            format!("not found: {rate} requests/s failed, which is too close to tell from chance")
        }
        (_, None) => {
            "not found: no higher load was seen to fail, apart from any short surge".into()
        }
    };
    let [input, output] = [capacity.mean_input_tokens, capacity.mean_output_tokens]
        .map(|mean| figure(Quantity::InputTokens, mean));
    let holds = format!(
        "{at_least}{} requests/s, with {} input and {} output tokens/s",
        number(capacity.rates.requests_per_second),
        number(capacity.rates.input_tokens_per_second),
        number(capacity.rates.output_tokens_per_second)
    );
    let [requests, stretches] =
        [plural(capacity.requests, "request"), plural(capacity.stretches, "stretch")];
    let mut facts = vec![
        (if capacity.outdated { "One replica held" } else { "One replica holds" }, holds),
        ("Its limit is", bound),
        ("For requests of", format!("{input} input and {output} output tokens on average")),
        ("Resting on", format!("{requests} in {stretches} that held")),
    ];
    if left_out > 0 {
        let others = plural(left_out, "request");
        facts.push(("Not counted", format!("{others}: probes, and all but chats and completions")));
    }
    Block::Facts(facts)
}

fn no_capacity(reason: &NoCapacity, obstacle: Option<Obstacle>) -> String {
    match *reason {
        NoCapacity::PartOfTraffic => "Other requests ran on the same replicas.".into(),
        NoCapacity::ModelsDiffer { ref models } => format!(
            "Its replicas serve different models: choose one of {} with --where model=NAME.",
            models[..models.len().min(MAX_NAMED)].join(", ")
        ),
        _ if obstacle == Some(Obstacle::Errors) => {
            "Most requests ended in errors, so mend those first.".into()
        }
        NoCapacity::TooLittleTraffic { needed, seen } => {
            let requests = needed.requests.saturating_add(1).saturating_sub(seen.requests) as u64;
            let mut lacking = Vec::new();
            if requests > 0 {
                lacking.push(plural(requests, "more request"));
            }
            if seen.seconds < needed.seconds {
                lacking.push(format!("{} more", duration(needed.seconds - seen.seconds)));
            }
            format!(
                "It takes over {} judged requests in at least {} from one instance, and the \
                 busiest has {} in {}: log at least {}.",
                count(needed.requests as u64),
                duration(needed.seconds),
                count(seen.requests as u64),
                duration(seen.seconds),
                lacking.join(" and ")
            )
        }
        NoCapacity::NoneHeld {
            missed,
            fell_behind,
            unsure,
            lucky,
            interrupted,
            lowest_requests_per_second,
        } => {
            let findings = [
                (missed, "missed the target"),
                (fell_behind, "had a growing queue"),
                (unsure, "met the target so narrowly that it may have been luck"),
                (lucky, "met it at a load that missed it on the whole"),
            ];
            let advice = match obstacle {
                _ if 2 * interrupted > missed + fell_behind + unsure + lucky => {
                    "Most met an outage or a hang, so choose a time without one."
                }
                Some(Obstacle::SomeErrors) => "Errors alone miss the target, so mend those first.",
                _ => "Log a lower load.",
            };
            let findings = findings.into_iter().filter(|&(stretches, _)| stretches > 0);
            let findings = findings.map(|(stretches, it)| format!("{} {it}", count(stretches)));
            format!(
                "No load held, down to {} requests/s. Of its stretches, {}. {advice}",
                number(lowest_requests_per_second),
                findings.collect::<Vec<_>>().join(", ")
            )
        }
    }
}

pub fn curve_method(curve: &LoadCurve) -> String {
    let stretches = format!(
        "stretches of at least {} and {}",
        plural(curve.stretch.requests as u64, "request"),
        duration(curve.stretch.seconds)
    );
    match curve.rough {
        _ if curve.levels.is_empty() => String::new(),
        true => format!(
            "Rough: requests a second, from {stretches}, too short to show that a load holds."
        ),
        false => format!("Requests a second on one replica, from {stretches}."),
    }
}

fn is_lower_bound(upstream: &UpstreamReport) -> bool {
    upstream.capacity.as_ref().is_some_and(|it| it.bound == CapacityBound::AtLeast)
}

/// Words about a figure, or none if it is absent.
fn clause(figure: Option<f64>, words: impl Fn(String) -> String) -> String {
    figure.map(amount).map(words).unwrap_or_default()
}

/// One line names at most this many engines, models or classes.
const MAX_NAMED: usize = 5;
const MAX_INCIDENTS: usize = 10;

//! Hardware and cost, in words.

use super::{Block, amount, plural, rates_header, rates_row};
use crate::analysis::capacity::CapacityBound;
use crate::base::text::{duration, number, or_absent};
use crate::view::report::analysis::UpstreamReport;
use crate::view::report::sizing::Sizing;

/// The answers about hardware and cost. There are none unless a flag or key asked for them.
pub fn sizing(upstream: &UpstreamReport) -> Vec<Block> {
    let Sizing { per_accelerator, cost, demand, batch } = &upstream.sizing;
    let is_lower_bound =
        upstream.capacity.as_ref().is_some_and(|it| it.bound == CapacityBound::AtLeast);
    let at_most = if is_lower_bound { "at most " } else { "" };
    let clause = |value: Option<f64>, words: &dyn Fn(String) -> String| {
        value.map(|value| words(amount(value))).unwrap_or_default()
    };

    let mut facts = Vec::new();
    if let Some(cost) = cost {
        let [all, good] = [cost.per_million_output_tokens, cost.per_million_good_output_tokens]
            .map(|cost| or_absent(cost, number));
        facts.push(("A replica", format!("costs {} an hour", amount(cost.per_replica_hour))));
        if cost.per_million_output_tokens.is_some() {
            let costs = format!("cost {all} as logged, and 1M good ones {good}");
            facts.push(("1M output tokens", costs));
        }
        if let Some(cost) = cost.per_million_output_tokens_at_capacity {
            facts.push(("At capacity", format!("they would cost {at_most}{}", number(cost))));
        }
    }
    if let Some(demand) = demand {
        let tokens = demand.output_tokens_per_second.filter(|&tokens| tokens > 0.0);
        let needs = demand.replicas.map_or(NEEDS_CAPACITY.into(), |replicas| {
            format!(
                "{at_most}{}{}{}",
                plural(replicas, "replica"),
                clause(demand.accelerators, &|count| format!(" (accelerators: {count})")),
                clause(demand.cost_per_hour, &|cost| format!(", costing {cost} an hour"))
            )
        });
        let tokens = clause(tokens, &|tokens| format!(", or {tokens} output tokens/s"));
        let rate = amount(demand.requests_per_second);
        facts.push(("Demand", format!("{rate} requests/s{tokens}: {needs}")));
        if let Some(replicas) = demand.replicas_by_forecast {
            let replicas = plural(replicas, "replica");
            facts.push(("By the forecast", format!("{replicas}, at the low end of its range")));
        }
    }
    if let Some(batch) = batch {
        let takes = batch.seconds.map_or(NEEDS_CAPACITY.into(), |seconds| {
            let cost = clause(batch.cost, &|cost| format!(", costing {cost}"));
            format!("{at_most}{} on one replica{cost}", duration(seconds))
        });
        facts.push(("Batch", format!("{}: {takes}", plural(batch.requests, "request"))));
    }

    let table = per_accelerator.as_ref().map(|each| {
        let mut rows = vec![
            rates_header("Per accelerator"),
            rates_row("Throughput", each.throughput),
            rates_row("Goodput", each.goodput),
        ];
        let name = if is_lower_bound { "Capacity, at least" } else { "Capacity" };
        rows.extend(each.capacity.map(|capacity| rates_row(name, capacity)));
        Block::Table(rows)
    });
    let mut blocks = Vec::new();
    if !facts.is_empty() {
        blocks.push(Block::Facts(facts));
    }
    blocks.extend(table);
    if !blocks.is_empty() && upstream.capacity.as_ref().is_some_and(|it| it.outdated) {
        blocks.insert(0, Block::Note("What rests on the capacity is outdated with it.".into()));
    }
    blocks
}

const NEEDS_CAPACITY: &str = "unknown without a capacity";

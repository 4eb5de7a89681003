//! The tables that split an upstream's requests: by prompt length, by load, and by the `--by` key.

use super::{Block, MAX_SHOWN, cells, figure, plural};
use crate::analysis::capacity::{Band, Quantity};
use crate::base::text::{self, count, number, or_absent, percent};
use crate::view::report::analysis::{GroupReport, Share, UpstreamReport};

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
        let header = cells([name].into_iter().chain(header.split(',')));
        blocks.push(Block::Table([header].into_iter().chain(bands.iter().map(row)).collect()));
        let banded: u64 = bands.iter().map(|band| band.requests).sum();
        if banded < upstream.statistics.requests {
            let others = plural(upstream.statistics.requests - banded, "request");
            blocks.push(Block::Note(format!("This leaves out {others} with no such count.")));
        }
    }
    blocks
}

/// A table of how the groups fared, and one of their shares of the work.
pub fn groups(by: &str, groups: &[GroupReport]) -> Vec<Block> {
    let table = |header: &str, figures: fn(&GroupReport) -> Vec<String>| {
        let row =
            |group| [vec![text::clipped(group_name(group), 32).into()], figures(group)].concat();
        let header = cells([by].into_iter().chain(header.split(',')));
        Block::Table([header].into_iter().chain(groups.iter().take(MAX_SHOWN).map(row)).collect())
    };
    let has_cost = groups.iter().any(|group| group.cost.is_some());
    let cost = if has_cost { ",Cost" } else { "" };
    let mut blocks = vec![
        table("Requests,Attainment,Goodput,Tokens/s,TTFT p99,TPOT p99", results),
        table(&format!("Of requests,Of input,Of output,Of time open{cost}"), shares),
    ];
    if groups.len() > MAX_SHOWN {
        let all = count(groups.len() as u64);
        let note = format!("These are the {MAX_SHOWN} busiest of {all}; --format json has all.");
        blocks.push(Block::Note(note));
    }
    blocks
}

fn results(GroupReport { statistics, .. }: &GroupReport) -> Vec<String> {
    vec![
        count(statistics.requests),
        or_absent(statistics.attainment, percent),
        number(statistics.goodput.requests_per_second),
        number(statistics.throughput.output_tokens_per_second),
        figure(Quantity::Ttft, statistics.ttft_seconds.p99),
        figure(Quantity::Tpot, statistics.tpot_seconds.p99),
    ]
}

fn shares(group: &GroupReport) -> Vec<String> {
    let Share { requests, input_tokens, output_tokens, seconds } = group.share;
    let shares = [requests, input_tokens, output_tokens, seconds].map(|it| or_absent(it, percent));
    shares.into_iter().chain(group.cost.map(number)).collect()
}

pub fn group_name(group: &GroupReport) -> &str {
    group.name.as_deref().unwrap_or("(none)")
}

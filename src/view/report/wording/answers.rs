//! The first lines of a report, which answer what its reader came to ask.

use super::{Block, forecast};
use crate::analysis::capacity::{Band, CapacityBound, NoCapacity, SuggestedObjectives};
use crate::base::text::{self, count, number, percent};
use crate::view::report::analysis::UpstreamReport;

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
pub fn answers(upstream: &UpstreamReport) -> Block {
    let answers = [
        ("Capacity", Some(capacity(upstream))),
        ("Forecast", Some(forecast::answer(&upstream.forecast.figures))),
        ("Attainment", attainment(upstream)),
        ("Misses", misses(upstream)),
        ("Could promise", suggestion(upstream)),
    ];
    Block::Facts(answers.into_iter().filter_map(|(name, answer)| Some((name, answer?))).collect())
}

fn capacity(upstream: &UpstreamReport) -> String {
    let Some(capacity) = &upstream.capacity else {
        return match upstream.no_capacity {
            Some(NoCapacity::NoneHeld { .. }) => "unknown: no load held the target".into(),
            _ => "unknown: the log has too little traffic".into(),
        };
    };
    let rate = format!("{} requests/s for one replica", number(capacity.rates.requests_per_second));
    match capacity.bound {
        _ if capacity.outdated => format!("was {rate}, and is lower now"),
        CapacityBound::Measured => format!("{rate}, measured: higher loads failed"),
        CapacityBound::AtLeast => format!("at least {rate}: its limit was not reached"),
    }
}

fn attainment(upstream: &UpstreamReport) -> Option<String> {
    let (attainment, target) = upstream.statistics.attainment.zip(upstream.target)?;
    let verb = if attainment >= target - 1e-12 { "meets" } else { "misses" };
    Some(format!(
        "{} good, which {verb} the target of {}",
        percent(attainment),
        text::target(target)
    ))
}

/// Names the commonest miss, and the requests among which the misses gather, if they do.
fn misses(upstream: &UpstreamReport) -> Option<String> {
    let verdicts = upstream.statistics.verdicts.iter().filter(|(verdict, _)| verdict.is_miss());
    let all: u64 = verdicts.clone().map(|(_, times)| times).sum();
    let (&verdict, &times) = verdicts.max_by_key(|&(_, times)| times).filter(|_| all > 0)?;
    let part = if times == all { "all".into() } else { format!("of which {}", count(times)) };
    let mut words = format!("{}, {part} {}", count(all), <&str>::from(verdict));

    let gatherings = [
        (&upstream.by_input_tokens, "had a prompt of", "tokens or more"),
        (&upstream.by_in_flight, "arrived with", "or more in flight"),
    ]
    .into_iter()
    .filter_map(|(bands, before, after)| Some((top_bands(bands, all)?, before, after)));
    if let Some((top, before, after)) = gatherings.min_by_key(|(top, ..)| top.requests)
        && all >= MIN_MISSES
        && 2 * top.requests <= upstream.statistics.requests
    {
        words += &format!(
            ". {} of them are among the {} of requests that {before} {} {after}",
            percent(top.misses as f64 / all as f64),
            percent(top.requests as f64 / upstream.statistics.requests as f64),
            count(top.from)
        );
    }
    Some(words)
}

/// These are the totals of all bands from one upwards.
#[derive(Default)]
struct TopBands {
    from: u64,
    requests: u64,
    misses: u64,
}

/// The fewest of the highest bands that hold four fifths of all misses.
fn top_bands(bands: &[Band], misses: u64) -> Option<TopBands> {
    let mut top = TopBands::default();
    for band in bands.iter().rev() {
        top.from = band.from;
        top.requests += band.requests;
        top.misses += band.misses;
        if 5 * top.misses >= 4 * misses {
            return Some(top);
        }
    }
    None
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
    Some(format!("--slo-ttft {ttft} --slo-tpot {tpot}, which {target} of this traffic met{caveat}"))
}

/// Fewer misses may gather by chance.
const MIN_MISSES: u64 = 10;

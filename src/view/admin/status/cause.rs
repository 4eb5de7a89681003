//! Says why requests miss, from the commonest verdict and one typical request that has it.

use std::time::Duration;

use maud::{Markup, html};

use super::row::{Row, time};
use crate::base::text::{count, percent};
use crate::export::metrics::Activity;
use crate::meter::record::Verdict;
use crate::meter::slo::Overrun;

/// A card about the misses of a period. `rows` are the known requests of that period.
pub fn card<'a>(total: &Activity, rows: impl Iterator<Item = Row<'a>>) -> Option<Markup> {
    let (verdict, misses) = total.misses().max_by_key(|&(_, misses)| misses)?;
    let mut rows: Vec<_> = rows.filter(|row| row.verdict == Some(verdict)).collect();
    // Only a request that has ended can have the server's times.
    if rows.iter().any(|row| row.queue.or(row.prefill).is_some()) {
        rows.retain(|row| row.queue.or(row.prefill).is_some());
    }
    // The parts of one request add up, where a median of each part would not.
    rows.sort_by_key(|row| (row.overrun.map(|overrun| overrun.measured), row.ending.clone()));
    let typical = rows.get(rows.len() / 2);
    Some(html! {
        section {
            h4 { "Why requests miss" }
            p.headline { (headline(verdict, typical)) }
            p {
                code { (<&str>::from(verdict)) } " is the verdict of "
                (percent(misses as f64 / total.missed() as f64)) " of the misses."
                @if let Some(row) = typical { " " (example(row)) }
            }
            @if let Some(split) = typical.and_then(split) { (split) }
        }
    })
}

fn headline(verdict: Verdict, typical: Option<&Row<'_>>) -> &'static str {
    let is_most = |part: Option<Duration>, row: &Row<'_>| {
        part.zip(row.overrun).is_some_and(|(part, overrun)| part > overrun.measured / 2)
    };
    match (verdict, typical) {
        (Verdict::SlowStart | Verdict::SlowTotal, Some(row)) if is_most(row.queue, row) => {
            "They wait in the server's queue"
        }
        (Verdict::SlowStart | Verdict::SlowTotal, Some(row)) if is_most(row.prefill, row) => {
            "Their prefill takes too long"
        }
        (Verdict::SlowStart, _) => "The first token comes too late",
        (Verdict::Stalled, _) => "Streams fall silent",
        (Verdict::SlowTokens, _) => "Tokens come too slowly",
        (Verdict::SlowTotal, _) => "Answers take too long",
        _ => "They fail",
    }
}

fn example(row: &Row<'_>) -> Markup {
    html! {
        "A typical recent one: " strong { (row.miss().unwrap_or_default()) }
        @if let Some(limit) = row.limit() { " against a limit of " (limit) }
        ", with a prompt of " (row.prompt) " and " (count(row.waiting_at_start))
        " waiting ahead of it."
    }
}

/// A bar that splits a late first token into the server's own times, and marks the limit.
fn split(row: &Row<'_>) -> Option<Markup> {
    let Overrun { measured, limit } =
        row.overrun.filter(|_| row.verdict == Some(Verdict::SlowStart))?;
    row.queue.or(row.prefill)?;
    let place =
        |time: Duration| format!("{:.1}%", time.div_duration_f64(measured).min(1.0) * 100.0);
    let queue = row.queue.unwrap_or_default();
    let until_output = queue.saturating_add(row.prefill.unwrap_or_default());
    Some(html! {
        svg.bar.split height="14" aria-hidden="true" {
            rect.main width=(place(until_output)) height="100%" {}
            rect.missed width=(place(queue)) height="100%" {}
            line x1=(place(limit)) x2=(place(limit)) y1="-4" y2="18" {}
        }
        p.legend {
            @if let Some(queue) = row.queue { span { i.missed {} "queue " (time(queue)) } }
            @if let Some(prefill) = row.prefill { span { i.main {} "prefill " (time(prefill)) } }
            span { i.limit {} "limit " (time(limit)) }
        }
    })
}

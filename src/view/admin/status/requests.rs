//! The tables of recent misses and of open requests.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use maud::{Markup, html};

use super::row::{Row, time, whole_seconds};
use super::tenants::Tenants;
use crate::base::text::{ABSENT, clipped, count, or_absent};
use crate::meter::record::Record;
use crate::proxy::Listing;
use crate::view::page::Printable;

pub fn misses(misses: &[Arc<Record>], tenants: &Tenants<'_>, now: Timestamp) -> Markup {
    let rows = misses.iter().take(MAX_ROWS).map(|record| {
        let row = Row::from(&**record);
        let ended = format!("{} ago", whole_seconds(since_end(record, now)));
        let own = vec![or_absent(row.queue, time), or_absent(row.prefill, time), ended];
        (row, own)
    });
    html! {
        h3 { "Recent misses" }
        @if misses.is_empty() {
            p.note { "No request that has ended was a miss." }
        } @else {
            (table(&["Queue", "Prefill", "Ended"], rows, tenants))
            p.note {
                "The newest is first, and " a href="api/misses" { "/api/misses" } " has more. "
                "Queue and prefill are the server's own times, where it tells them."
            }
        }
    }
}

pub fn open(open: &Listing, tenants: &Tenants<'_>) -> Markup {
    let rows = open.requests.iter().take(MAX_ROWS).map(|request| {
        let own = vec![
            time(request.age_seconds.0),
            <&str>::from(request.phase).into(),
            time(request.silence_seconds.0),
            count(request.output_tokens),
        ];
        (Row::from(request), own)
    });
    html! {
        h3 { "Open requests" }
        @if open.total == 0 {
            @let is_sure = open.unresponsive_threads == 0;
            p.note { @if is_sure { "None is open." } @else { "None could be listed." } }
        } @else {
            (table(&["Age", "Phase", "Silence", "Output"], rows, tenants))
            p.note {
                "The oldest of " (count(open.total as u64)) " is first, and "
                a href="api/requests" { "/api/requests" } " has more."
            }
        }
    }
}

pub fn since_end(record: &Record, now: Timestamp) -> Duration {
    let since_start = Duration::try_from(now.duration_since(record.time)).unwrap_or_default();
    since_start.saturating_sub(record.elapsed_seconds.0)
}

/// Each row comes with its cells for `own_columns`. What a narrow screen must show is on the left.
fn table<'a>(
    own_columns: &[&str],
    rows: impl Iterator<Item = (Row<'a>, Vec<String>)>,
    tenants: &Tenants<'_>,
) -> Markup {
    let labels = tenants.label_names();
    html! {
        div.table.requests {
            table {
                tr {
                    @if !labels.is_empty() { th.text { (labels.join(", ")) } }
                    th.text { "Missed" }
                    th { "Limit" }
                    @for column in own_columns { th { (column) } }
                    th { "Prompt" }
                    th title="The upstream's open requests when this one arrived" { "Ahead of it" }
                    th { "Model" }
                    th { "Request" }
                }
                @for (row, own) in rows {
                    tr {
                        @if !labels.is_empty() { td.text { (tenants.of(&row)) } }
                        @match row.miss() {
                            Some(miss) => td.text.missed title=[row.verdict.map(<&str>::from)] { (miss) },
                            None => td.text { (ABSENT) },
                        }
                        td { (row.limit().as_deref().unwrap_or(ABSENT)) }
                        @for cell in own { td { (cell) } }
                        td { (row.prompt) }
                        td {
                            (count(row.in_flight_at_start))
                            small { " (" (count(row.waiting_at_start)) " waiting)" }
                        }
                        td { (Printable(&clipped(row.model, MAX_MODEL))) }
                        td.id { (Printable(row.id.unwrap_or(ABSENT))) }
                    }
                }
            }
        }
    }
}

pub const MAX_ROWS: usize = 10;
const MAX_MODEL: usize = 40;

//! The report as one self-contained page that runs no script.

mod forecast;
mod plots;

use std::io::{self, Write};

use maud::{Markup, PreEscaped, html};

use super::analysis::{Report, UpstreamReport};
use super::wording::{self, Block, MAX_SHOWN, figure};
use crate::analysis::capacity::{CapacityBound, Quantity, Summary};
use crate::base::text::{self, count, number, or_absent, percent};
use crate::view::page::{self, CAVEAT, Printable, STYLE};

pub use plots::WIDE;

pub fn write(out: &mut impl Write, report: &Report) -> io::Result<()> {
    let articles = report.upstreams.iter().map(|upstream| article(upstream, report.by.as_deref()));
    write_page(out, "tokentap report", &wording::input(report), &report.warnings, articles)
}

/// Writes one article at a time, so that a page with thousands of them is never whole in memory.
pub fn write_page(
    out: &mut impl Write,
    title: &str,
    subject: &str,
    warned: &[String],
    articles: impl Iterator<Item = Markup>,
) -> io::Result<()> {
    let head = html! {
        meta http-equiv="Content-Security-Policy" content=(POLICY);
        style { (PreEscaped(STYLE)) }
    };
    let header = html! {
        (page::head(title, head))
        header { h1 { (title) } p { (Printable(subject)) } }
    };
    let footer = html! { footer { (CAVEAT) " Made by tokentap " (env!("CARGO_PKG_VERSION")) "." } };

    writeln!(out, "{}<main>{}", header.into_string(), warnings(warned).into_string())?;
    for article in articles {
        writeln!(out, "{}", article.into_string())?;
    }
    writeln!(out, "</main>{}", footer.into_string())
}

fn warnings(warnings: &[String]) -> Markup {
    html! {
        @if !warnings.is_empty() {
            details.warnings {
                summary { "Warnings: " (count(warnings.len() as u64)) }
                ul { @for warning in warnings { li { (Printable(warning)) } } }
            }
        }
    }
}

fn article(upstream: &UpstreamReport, by: Option<&str>) -> Markup {
    html! {
        article {
            h2 { small { "Upstream" } " " (Printable(&upstream.name)) }
            p.note { (wording::extent(upstream)) }
            @if let Some(alert) = wording::outdated(upstream) { (block(&alert)) }
            (tiles(upstream))
            (block(&wording::answers(upstream)))
            (section("Sizing and cost", &wording::sizing(upstream)))

            @if let Some(method) = wording::forecast_method(upstream) {
                (section("Forecast", &[method]))
                (page::plots("wide", &forecast::plots(upstream)))
            }

            h3 { "Under load" }
            (block(&wording::curve_method(&upstream.load_curve)))
            (page::plots("wide", &plots::against_load(upstream)))
            @if let Some(table) = wording::curve(&upstream.load_curve) {
                (folded("The load curve in figures", &[table]))
            }
            (section("Capacity", &wording::capacity(upstream)))
            (section("Attainment", &wording::attainment(upstream)))
            (section("By prompt length and by load", &wording::bands(upstream)))

            @if upstream.timeline.len() > 1 {
                h3 { "Over time" }
                (page::plots("wide", &plots::over_time(upstream)))
            }
            (section("Requests", &wording::requests(&upstream.statistics)))
            (page::plots("narrow", &plots::distributions(&upstream.rows)))

            @if let Some(by) = by {
                (section(&format!("By {by}"), &wording::groups(by, &upstream.groups)))
                @for group in upstream.groups.iter().take(MAX_SHOWN) {
                    (folded(wording::group_name(group), &wording::requests(&group.statistics)))
                }
            }
        }
    }
}

/// The headline figures.
fn tiles(upstream: &UpstreamReport) -> Markup {
    let statistics = &upstream.statistics;
    let attainment = or_absent(statistics.attainment, percent);
    let target = format!("target {}", or_absent(upstream.target, text::target));
    let goodput = number(statistics.goodput.requests_per_second);
    let throughput = number(statistics.throughput.requests_per_second);
    html! {
        div.tiles {
            (capacity_tile(upstream))
            (page::tile("Attainment", &attainment, "", &target))
            (page::tile("Goodput", &goodput, "requests/s", &format!("of a throughput of {throughput}")))
            (latency_tile("TTFT p99", Quantity::Ttft, statistics.ttft_seconds))
            (latency_tile("TPOT p99", Quantity::Tpot, statistics.tpot_seconds))
        }
    }
}

fn capacity_tile(upstream: &UpstreamReport) -> Markup {
    let Some(capacity) = &upstream.capacity else {
        return page::tile("Capacity", "Unknown", "", "this log cannot tell");
    };
    let bound = match capacity.bound {
        _ if capacity.outdated => "outdated",
        CapacityBound::Measured => "measured",
        CapacityBound::AtLeast => "no limit found",
    };
    let rate = wording::capacity_rate(capacity, "≥");
    page::tile("Capacity", &rate, "requests/s", &format!("for one replica, {bound}"))
}

fn latency_tile(name: &str, quantity: Quantity, summary: Summary) -> Markup {
    let median = format!("median {}", figure(quantity, summary.p50));
    page::tile(name, &figure(quantity, summary.p99), "", &median)
}

/// A heading and its blocks, or nothing if there are no blocks.
pub fn section(title: &str, blocks: &[Block]) -> Markup {
    html! {
        @if !blocks.is_empty() { h3 { (Printable(title)) } }
        @for each in blocks { (block(each)) }
    }
}

/// Blocks that stay hidden until the reader opens them.
fn folded(summary: &str, blocks: &[Block]) -> Markup {
    html! {
        details {
            summary { (Printable(summary)) }
            @for each in blocks { (block(each)) }
        }
    }
}

pub fn block(block: &Block) -> Markup {
    match block {
        Block::Note(note) => html! { p.note { (Printable(note)) } },
        Block::Alert(alert) => html! { p.warnings { (Printable(alert)) } },
        Block::Facts(facts) => html! {
            dl { @for (name, fact) in facts { dt { (name) } dd { (Printable(fact)) } } }
        },
        Block::Table(rows) => page::table(rows),
    }
}

const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:";

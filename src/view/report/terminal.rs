//! The report as plain text. Every string passes through `text::printable` here.

use std::io::{self, Write};

use unicode_width::UnicodeWidthStr;

use super::analysis::Report;
use super::wording::{self, Block, MAX_SHOWN};
use crate::base::text::{self, printable};

pub fn write(out: &mut impl Write, report: &Report) -> io::Result<()> {
    writeln!(out, "{}", printable(&wording::input(report)))?;
    for upstream in &report.upstreams {
        heading(out, &format!("Upstream {}", upstream.name))?;
        wrapped(out, "", &wording::extent(upstream))?;
        section(out, "", wording::outdated(upstream))?;
        section(out, "", [wording::answers(upstream)])?;
        section(out, "Sizing and cost", wording::sizing(upstream))?;
        section(out, "Capacity", wording::capacity(upstream))?;
        let curve = &upstream.load_curve;
        let method = wording::curve_method(curve);
        section(out, "Load curve", [method].into_iter().chain(wording::curve(curve)))?;
        section(out, "Attainment", wording::attainment(upstream))?;
        section(out, "By prompt length and by load", wording::bands(upstream))?;
        section(out, "Requests", wording::requests(&upstream.statistics))?;
        if let Some(by) = &report.by {
            section(out, &format!("By {by}"), wording::groups(by, &upstream.groups))?;
            for group in upstream.groups.iter().take(MAX_SHOWN) {
                let title = format!("Requests of {by} {}", wording::group_name(group));
                section(out, &title, wording::requests(&group.statistics))?;
            }
        }
    }
    Ok(())
}

pub fn heading(out: &mut impl Write, title: &str) -> io::Result<()> {
    let title = printable(title);
    writeln!(out, "\n{title}\n{}", "=".repeat(title.width().min(WIDTH)))
}

/// Writes a title, unless it is empty, and its blocks. With no blocks it writes nothing.
pub fn section(
    out: &mut impl Write,
    title: &str,
    blocks: impl IntoIterator<Item = Block>,
) -> io::Result<()> {
    for (index, block) in blocks.into_iter().enumerate() {
        writeln!(out)?;
        if index == 0 && !title.is_empty() {
            writeln!(out, "{}", printable(title))?;
        }
        match block {
            Block::Note(note) => wrapped(out, INDENT, &note)?,
            Block::Alert(alert) => wrapped(out, "! ", &alert)?,
            Block::Table(rows) => table(out, &rows)?,
            Block::Facts(facts) => {
                let width = facts.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
                for (name, fact) in facts {
                    wrapped(out, &format!("{INDENT}{name:width$}  "), &fact)?;
                }
            }
        }
    }
    Ok(())
}

fn wrapped(out: &mut impl Write, lead: &str, text: &str) -> io::Result<()> {
    out.write_all(text::wrapped(lead, text, WIDTH).as_bytes())
}

/// Writes a table with its first column aligned left and the others right.
fn table(out: &mut impl Write, rows: &[Vec<String>]) -> io::Result<()> {
    let width_of = |column: usize| {
        rows.iter().filter_map(|row| row.get(column)).map(|cell| printable(cell).width()).max()
    };
    let widths: Vec<_> = (0..).map_while(width_of).collect();
    for row in rows {
        let mut line = String::new();
        for (column, (cell, width)) in row.iter().zip(&widths).enumerate() {
            let cell = printable(cell);
            let padding = " ".repeat(width - cell.width());
            if column == 0 {
                line.extend([INDENT, &cell, &padding]);
            } else {
                line.extend([INDENT, &padding, &cell]);
            }
        }
        writeln!(out, "{}", line.trim_end())?;
    }
    Ok(())
}

const WIDTH: usize = 100;
const INDENT: &str = "  ";

//! The parts that the report's page and the status page share. Each escapes the text it is given.

mod axis;
mod frame;
mod plot;

pub use axis::{Axis, Unit};
pub use frame::{Frame, Line};
pub use plot::{Marks, Plot, Rule, Series};

use crate::text::html;

/// One figure that most readers came for.
pub fn tile(name: &str, value: &str, unit: &str, note: &str) -> String {
    let [name, value, unit, note] = [name, value, unit, note].map(html);
    format!("<div><h4>{name}</h4><b>{value}</b> {unit}<p>{note}</p></div>")
}

/// The first row is the heading.
pub fn table(rows: &[Vec<String>]) -> String {
    let rows = rows.iter().enumerate().map(|(index, row)| {
        let tag = if index == 0 { "th" } else { "td" };
        let cells = row.iter().map(|cell| format!("<{tag}>{}</{tag}>", html(cell)));
        format!("<tr>{}</tr>\n", cells.collect::<String>())
    });
    format!("<div class=table><table>\n{}</table></div>", rows.collect::<String>())
}

pub const HEAD: &str = r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
"#;
pub const STYLE: &str = include_str!("page/style.css");
pub const CAVEAT: &str = "Figures hold at the tap: they include the server's queue, and leave out \
                          the way from the client.";

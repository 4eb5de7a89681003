//! The parts that the report's page and the status page share. `maud` escapes every value, and text
//! that a client may have chosen also goes through [`Printable`].

mod axis;
mod group;
mod plot;
mod printable;

use maud::{DOCTYPE, Markup, PreEscaped, html};

pub use axis::{Axis, AxisUnit};
pub use group::{PlotGroup, SeriesSpec};
pub use plot::{Colour, Marks, Plot, PlotSeries, ReferenceLine, Size};
pub use printable::Printable;

/// The start of a page, up to its body. `extra` goes into the head.
pub fn head(title: &str, extra: Markup) -> Markup {
    html! {
        (DOCTYPE)
        // HTML lets this element stay open, so that a long page can be written in parts.
        (PreEscaped(r#"<html lang="en">"#))
        head {
            meta charset="utf-8";
            meta name="viewport" content="width=device-width, initial-scale=1";
            link rel="icon" href="data:,";
            title { (title) }
            (extra)
        }
    }
}

/// A card that shows one headline figure.
pub fn tile(name: &str, value: &str, unit: &str, note: &str) -> Markup {
    html! {
        div {
            h4 { (Printable(name)) }
            b { (Printable(value)) } " " (Printable(unit))
            p { (Printable(note)) }
        }
    }
}

/// A table whose first row is the header.
pub fn table(rows: &[Vec<String>]) -> Markup {
    html! {
        div.table {
            table {
                @if let Some((header, body)) = rows.split_first() {
                    tr { @for cell in header { th { (Printable(cell)) } } }
                    @for row in body {
                        tr { @for cell in row { td { (Printable(cell)) } } }
                    }
                }
            }
        }
    }
}

/// A grid of plots. `width` is a class of the style sheet: `wide` or `narrow`.
pub fn plots(width: &str, plots: &[Plot]) -> Markup {
    html! { div class={ "plots " (width) } { @for plot in plots { (plot) } } }
}

pub const STYLE: &str = include_str!("page/style.css");
pub const CAVEAT: &str = "Figures hold at the tap: they include the server's queue, and leave out \
                          the way from the client.";

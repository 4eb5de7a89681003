//! The parts that all pages share. `maud` escapes every value, and text that a client may have
//! chosen also goes through [`Printable`].

mod axis;
mod document;
mod plot;

use maud::{DOCTYPE, Markup, PreEscaped, Render, html};

pub use axis::{Axis, AxisUnit};
pub use document::{Article, Block, Document, Section, Tile, Tone};
pub use plot::{Colour, Marks, Plot, PlotGroup, PlotSeries, ReferenceLine, SeriesSpec, Size};

use crate::base::text;

/// Text that a client may have chosen. HTML's escaping leaves in control characters and
/// right-to-left words, which could reorder a line.
pub struct Printable<'a>(pub &'a str);

impl Render for Printable<'_> {
    fn render_to(&self, buffer: &mut String) {
        text::isolated(self.0).render_to(buffer);
    }
}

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markup_and_direction_marks_stay_text() {
        let shown = Printable("<a b=\"c\">&\0\u{202e}").render().into_string();
        assert_eq!(shown, r"&lt;a b=&quot;c&quot;&gt;&amp;\u{0}\u{202e}");
    }

    /// WCAG asks for 4.5 to 1 for text, and for 3 to 1 for the lines of a plot.
    #[test]
    fn every_colour_stands_out_from_its_background() {
        let luminance = |scheme: &str, name: &str| -> f64 {
            let (_, digits) = scheme.split_once(&format!("--{name}: #")).unwrap();
            let linear = |at: usize| {
                let part = f64::from(u8::from_str_radix(&digits[at..at + 2], 16).unwrap()) / 255.0;
                ((part + 0.055) / 1.055).powf(2.4)
            };
            0.2126 * linear(0) + 0.7152 * linear(2) + 0.0722 * linear(4) + 0.05
        };
        let texts = ["ink", "muted", "main", "good", "missed", "forecast"].map(|name| (name, 4.5));
        for scheme in <[_; 2]>::from(STYLE.split_once("prefers-color-scheme").unwrap()) {
            for (name, least) in texts.into_iter().chain([("faint", 3.0), ("axis", 3.0)]) {
                for background in ["card", "page"] {
                    let contrast = luminance(scheme, name) / luminance(scheme, background);
                    assert!(contrast.max(1.0 / contrast) >= least, "{name} on {background}");
                }
            }
        }
    }
}

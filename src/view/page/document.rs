//! What a command has to say, as blocks that are laid out either as text or as a page.
//!
//! Blocks hold raw text. All escaping happens here.

use std::io::{self, Write};

use maud::{Markup, PreEscaped, Render, html};
use unicode_width::UnicodeWidthStr;

use super::{CAVEAT, Plot, Printable, STYLE};
use crate::base::text::{self, isolated};

/// Articles are made one at a time, so that thousands of them are never in memory together.
pub struct Document<'a> {
    pub title: String,
    /// One line on what was read.
    pub subject: String,
    /// Only the page shows them. Beside text, they go to standard error.
    pub warnings: &'a [String],
    pub articles: Box<dyn Iterator<Item = Article> + 'a>,
}

impl Document<'_> {
    pub fn write_text(self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "{}", isolated(&self.subject))?;
        for article in self.articles {
            let title = isolated(&article.title);
            writeln!(out, "\n{title}\n{}", "=".repeat(title.width().min(WIDTH)))?;
            for section in &article.sections {
                out.write_all(section.text().as_bytes())?;
            }
        }
        Ok(())
    }

    /// Writes one self-contained page that runs no script.
    pub fn write_html(self, out: &mut dyn Write) -> io::Result<()> {
        let head = html! {
            meta http-equiv="Content-Security-Policy" content=(POLICY);
            style { (PreEscaped(STYLE)) }
        };
        let start = html! {
            (super::head(&isolated(&self.title), head))
            header { h1 { (Printable(&self.title)) } p { (Printable(&self.subject)) } }
            (PreEscaped("<main>"))
            @if !self.warnings.is_empty() {
                div.warnings { ul { @for warning in self.warnings { li { (Printable(warning)) } } } }
            }
        };
        writeln!(out, "{}", start.into_string())?;
        for Article { title, sections } in self.articles {
            let article =
                html! { article { h2 { (Printable(&title)) } @for it in sections { (it) } } };
            writeln!(out, "{}", article.into_string())?;
        }
        let version = env!("CARGO_PKG_VERSION");
        let footer = html! { footer { (CAVEAT) " Made by tokentap " (version) "." } };
        writeln!(out, "</main>{}", footer.into_string())
    }
}

/// The part of a document about one thing, such as an upstream.
pub struct Article {
    pub title: String,
    pub sections: Vec<Section>,
}

/// A section with nothing to show is left out, with its title.
pub struct Section {
    title: String,
    blocks: Vec<Block>,
    is_folded: bool,
}

impl Section {
    /// The title may be empty.
    pub fn new(title: impl Into<String>, blocks: impl IntoIterator<Item = Block>) -> Self {
        let blocks = blocks.into_iter().filter(|block| !block.is_empty()).collect();
        Self { title: title.into(), blocks, is_folded: false }
    }

    /// On a screen, the section stays closed until the reader opens it.
    pub fn folded(self) -> Self {
        Self { is_folded: true, ..self }
    }

    fn text(&self) -> String {
        let blocks: Vec<_> = self.blocks.iter().filter_map(Block::text).collect();
        match (&*self.title, blocks.join("\n")) {
            (_, blocks) if blocks.is_empty() => blocks,
            ("", blocks) => format!("\n{blocks}"),
            (title, blocks) => format!("\n{}\n{blocks}", isolated(title)),
        }
    }
}

impl Render for Section {
    fn render(&self) -> Markup {
        let blocks = html! { @for block in &self.blocks { (block) } };
        html! {
            @if self.blocks.is_empty() || self.title.is_empty() {
                (blocks)
            } @else if self.is_folded {
                details { summary { (Printable(&self.title)) } (blocks) }
            } @else {
                h3 { (Printable(&self.title)) } (blocks)
            }
        }
    }
}

pub enum Block {
    Note(String),
    /// A paragraph that must not be missed.
    Alert(String),
    /// Pairs of a name and its value.
    Facts(Vec<(&'static str, String)>),
    /// The first row is the header, and the first column names the rows.
    Table(Vec<Vec<String>>),
    /// Headline figures. Only the page shows them.
    Tiles(Vec<Tile>),
    /// Only the page shows them, after the note on how to read them, which may be empty.
    Plots(String, Vec<Plot>),
}

impl Block {
    pub fn table<'a>(
        header: impl IntoIterator<Item = &'a str>,
        rows: impl IntoIterator<Item = Vec<String>>,
    ) -> Self {
        let header = header.into_iter().map(Into::into).collect();
        Self::Table([header].into_iter().chain(rows).collect())
    }

    fn is_empty(&self) -> bool {
        match self {
            Self::Note(text) | Self::Alert(text) => text.is_empty(),
            Self::Facts(facts) => facts.is_empty(),
            Self::Table(rows) => rows.len() < 2,
            Self::Tiles(tiles) => tiles.is_empty(),
            Self::Plots(_, plots) => plots.is_empty(),
        }
    }

    fn text(&self) -> Option<String> {
        Some(match self {
            Self::Note(note) => text::wrapped(INDENT, note, WIDTH),
            Self::Alert(alert) => text::wrapped("! ", alert, WIDTH),
            Self::Facts(facts) => {
                let width = facts.iter().map(|(name, _)| name.len()).max()?;
                let lead = |name| format!("{INDENT}{name:width$}  ");
                facts.iter().map(|(name, fact)| text::wrapped(&lead(name), fact, WIDTH)).collect()
            }
            Self::Table(rows) => aligned(rows),
            Self::Tiles(_) | Self::Plots(..) => return None,
        })
    }
}

impl Render for Block {
    fn render(&self) -> Markup {
        html! {
            @match self {
                Self::Note(note) => p.note { (Printable(note)) },
                Self::Alert(alert) => p.warnings { (Printable(alert)) },
                Self::Facts(facts) => dl {
                    @for (name, fact) in facts { dt { (name) } dd { (Printable(fact)) } }
                },
                Self::Table(rows) => (super::table(rows)),
                Self::Tiles(tiles) => div.tiles {
                    @for Tile { name, value, unit, note, tone } in tiles {
                        section class=(<&str>::from(tone)) { (super::tile(name, value, unit, note)) }
                    }
                },
                Self::Plots(note, plots) => {
                    @if !note.is_empty() { p.note { (Printable(note)) } }
                    @let is_narrow = plots.iter().all(|plot| plot.size.is_narrow());
                    (super::plots(if is_narrow { "narrow" } else { "wide" }, plots))
                },
            }
        }
    }
}

pub struct Tile {
    name: &'static str,
    value: String,
    unit: &'static str,
    note: String,
    tone: Tone,
}

impl Tile {
    pub fn new(name: &'static str, value: impl Into<String>, note: impl Into<String>) -> Self {
        Self { name, value: value.into(), unit: "", note: note.into(), tone: Tone::Plain }
    }

    pub fn unit(self, unit: &'static str) -> Self {
        Self { unit, ..self }
    }

    pub fn tone(self, tone: Tone) -> Self {
        Self { tone, ..self }
    }
}

/// Whether a figure is good news or bad. Each is a class of the style sheet.
#[derive(Clone, Copy, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Tone {
    Plain,
    Met,
    Below,
}

/// Aligns the first column left, and the others right.
fn aligned(rows: &[Vec<String>]) -> String {
    let width_of = |column: usize| {
        rows.iter().filter_map(|row| row.get(column)).map(|cell| isolated(cell).width()).max()
    };
    let widths: Vec<_> = (0..).map_while(width_of).collect();
    let line = |row: &Vec<String>| {
        let mut line = String::new();
        for (column, (cell, width)) in row.iter().zip(&widths).enumerate() {
            let cell = isolated(cell);
            let padding = " ".repeat(width - cell.width());
            if column == 0 {
                line.extend([INDENT, &cell, &padding]);
            } else {
                line.extend([INDENT, &padding, &cell]);
            }
        }
        format!("{}\n", line.trim_end())
    };
    rows.iter().map(line).collect()
}

const WIDTH: usize = 100;
const INDENT: &str = "  ";
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:";

//! A plot as a figure with inline SVG. The style sheet gives it its colours.

use std::fmt::{self, Display, Formatter};
use std::ops::Range;

use super::{Axis, Unit};
use crate::text::{self, html};

pub struct Plot {
    pub title: String,
    pub x_label: &'static str,
    pub x: Axis,
    pub y: Axis,
    /// In the units of the picture, which are about pixels where the page has its full width.
    pub size: (f64, f64),
    pub series: Vec<Series>,
    pub x_rule: Option<Rule>,
    pub y_rule: Option<Rule>,
}

pub struct Series {
    pub name: &'static str,
    /// A class of the style sheet.
    pub colour: &'static str,
    pub marks: Marks,
}

pub enum Marks {
    /// Broken where there is no value.
    Line(Vec<(f64, Option<f64>)>),
    /// The same, with a dot on each value that tells it when pointed at.
    Dots(Vec<(f64, Option<f64>)>),
    /// The extent of each along x and along y.
    Bars(Vec<(Range<f64>, Range<f64>)>),
}

/// A labelled line across the plot.
#[derive(Clone)]
pub struct Rule {
    pub at: f64,
    pub label: String,
}

impl Rule {
    pub fn target(share: f64) -> Self {
        Self { at: share, label: format!("target {}", text::target(share)) }
    }

    pub fn objective(seconds: f64) -> Self {
        Self { at: seconds, label: format!("objective {}", Unit::Seconds.tick(seconds)) }
    }
}

impl Plot {
    fn x(&self, value: f64) -> f64 {
        LEFT + self.x.position(value) * (self.size.0 - LEFT - RIGHT)
    }

    fn y(&self, value: f64) -> f64 {
        self.floor() - self.y.position(value) * (self.floor() - TOP)
    }

    fn floor(&self) -> f64 {
        self.size.1 - if self.x_label.is_empty() { BOTTOM } else { BOTTOM + LINE }
    }

    fn axes(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (right, floor) = (self.size.0 - RIGHT, self.floor());
        for (value, label) in &self.y.ticks {
            let y = self.y(*value);
            write!(f, r#"<path class="grid" d="M{LEFT} {y:.1}H{right}"/>"#)?;
            label_at(f, (LEFT - 8.0, y + 4.0), "end", label)?;
        }
        write!(f, r#"<path class="axis" d="M{LEFT} {floor}H{right}"/>"#)?;
        let stride = (self.x.ticks.len() as f64 * LABEL / (right - LEFT)).ceil() as usize;
        for (value, label) in self.x.ticks.iter().step_by(stride.max(1)) {
            let x = self.x(*value);
            write!(f, r#"<path class="axis" d="M{x:.1} {floor}v4"/>"#)?;
            label_at(f, (x, floor + LINE), "middle", label)?;
        }
        label_at(f, ((LEFT + right) / 2.0, floor + 2.0 * LINE), "middle", self.x_label)
    }

    fn rules(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if let Some(Rule { at, label }) = &self.x_rule {
            let x = self.x(*at);
            write!(f, r#"<path class="rule" d="M{x:.1} {}V{}"/>"#, TOP - 4.0, self.floor())?;
            let middle = x.clamp(LEFT + 24.0, self.size.0 - 64.0);
            label_at(f, (middle, TOP - 9.0), "middle strong", label)?;
        }
        if let Some(Rule { at, label }) = &self.y_rule {
            let y = self.y(*at);
            write!(f, r#"<path class="rule" d="M{LEFT} {y:.1}H{}"/>"#, self.size.0 - RIGHT)?;
            match self.size.0 < NARROW {
                true => {
                    label_at(f, (self.size.0 - RIGHT, TOP - 9.0), "end", &format!("- - {label}"))?
                }
                false => label_at(f, (LEFT + 4.0, y + 15.0), "strong", label)?,
            }
        }
        Ok(())
    }

    fn marks(&self, f: &mut Formatter<'_>, series: &Series) -> fmt::Result {
        match &series.marks {
            Marks::Line(points) => self.line(f, points),
            Marks::Dots(points) => {
                self.line(f, points)?;
                for (x, y) in points.iter().filter_map(|&(x, y)| Some((x, y?))) {
                    let (at, value) = (self.x.unit.show(x), self.y.unit.show(y));
                    let tip = html(&format!("{}: {value} at {at}", series.name));
                    let (x, y) = (self.x(x), self.y(y));
                    write!(
                        f,
                        r#"<circle cx="{x:.1}" cy="{y:.1}" r="3"><title>{tip}</title></circle>"#
                    )?;
                }
                Ok(())
            }
            Marks::Bars(bars) => bars.iter().try_for_each(|(x, y)| {
                let (left, top) = (self.x(x.start) + 0.5, self.y(y.end));
                let (width, height) = (self.x(x.end) - 0.5 - left, self.y(y.start) - top);
                write!(
                    f,
                    r#"<rect x="{left:.1}" y="{top:.1}" width="{width:.1}" height="{height:.1}"/>"#
                )
            }),
        }
    }

    fn line(&self, f: &mut Formatter<'_>, points: &[(f64, Option<f64>)]) -> fmt::Result {
        f.write_str(r#"<path d=""#)?;
        for piece in points.split(|(_, y)| y.is_none()) {
            for (index, &(x, y)) in piece.iter().enumerate() {
                let (x, y) = (self.x(x), self.y(y.unwrap_or_default()));
                // A stroke of no length, with its round caps, shows a value that stands alone.
                match index {
                    0 => write!(f, "M{x:.1} {y:.1}h0")?,
                    _ => write!(f, "L{x:.1} {y:.1}")?,
                }
            }
        }
        f.write_str(r#""/>"#)
    }
}

impl Display for Plot {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (title, (width, height)) = (html(&self.title), self.size);
        write!(f, "<figure><figcaption><h4>{title}</h4>")?;
        for Series { name, colour, .. } in self.series.iter().filter(|_| self.series.len() > 1) {
            write!(f, r#"<span><i class="{colour}"></i>{name}</span>"#)?;
        }
        write!(
            f,
            r#"</figcaption><svg viewBox="0 0 {width} {height}" role="img" aria-label="{title}">"#
        )?;
        self.axes(f)?;
        for series in &self.series {
            write!(f, r#"<g class="{}">"#, series.colour)?;
            self.marks(f, series)?;
            f.write_str("</g>")?;
        }
        self.rules(f)?;
        f.write_str("</svg></figure>")
    }
}

fn label_at(f: &mut Formatter<'_>, (x, y): (f64, f64), class: &str, label: &str) -> fmt::Result {
    write!(f, r#"<text class="{class}" x="{x:.1}" y="{y:.1}">{}</text>"#, html(label))
}

/// The margins, the height of a line of text, and the width of a tick's label.
const LEFT: f64 = 54.0;
const RIGHT: f64 = 24.0;
const TOP: f64 = 24.0;
const BOTTOM: f64 = 24.0;
const LINE: f64 = 18.0;
const LABEL: f64 = 42.0;
/// In a narrower plot a rule's label would hide the marks, so it stands above them.
const NARROW: f64 = 400.0;

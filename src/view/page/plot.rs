//! A plot as a figure with inline SVG. The style sheet gives it its colours.

use std::ops::Range;

use maud::{Markup, Render, html};

use super::Printable;
use super::axis::{Axis, AxisUnit};
use crate::base::text;

pub struct Plot {
    pub title: String,
    pub x_label: &'static str,
    pub x: Axis,
    pub y: Axis,
    pub size: Size,
    pub series: Vec<PlotSeries>,
    pub x_reference: Option<ReferenceLine>,
    pub y_reference: Option<ReferenceLine>,
}

/// In SVG units, which are about pixels when the page has its full width.
#[derive(Clone, Copy)]
pub struct Size {
    pub width: f64,
    pub height: f64,
}

impl Size {
    /// Two of these fit in a row.
    pub const WIDE: Self = Self { width: 500.0, height: 240.0 };
    /// Three of these fit in a row.
    pub const SMALL: Self = Self { width: 330.0, height: 180.0 };

    pub(super) fn is_narrow(self) -> bool {
        self.width < 400.0
    }
}

/// A class of the style sheet, named for its purpose.
#[derive(Clone, Copy, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Colour {
    Offered,
    Main,
    Faint,
    Good,
    Missed,
    /// Its lines are dashed, since they were not measured.
    Forecast,
    Range,
}

pub struct PlotSeries {
    pub name: &'static str,
    pub colour: Colour,
    pub marks: Marks,
}

/// The values of a series, in the form in which they are drawn.
pub enum Marks {
    /// A line through `(x, y)` points, with a gap where `y` is missing.
    Line(Vec<(f64, Option<f64>)>),
    /// The same line, with a dot on each point that shows its value as a tooltip.
    Dots(Vec<(f64, Option<f64>)>),
    /// Rectangles, each given by its range along x and along y.
    Bars(Vec<(Range<f64>, Range<f64>)>),
}

/// A dashed, labelled line across a plot, such as a target.
#[derive(Clone)]
pub struct ReferenceLine {
    pub at: f64,
    pub label: String,
}

impl ReferenceLine {
    pub fn target(share: f64) -> Self {
        Self { at: share, label: format!("target {}", text::target(share)) }
    }

    pub fn objective(seconds: f64) -> Self {
        Self { at: seconds, label: format!("objective {}", AxisUnit::Seconds.tick(seconds)) }
    }
}

impl Plot {
    /// The horizontal position of a value, in SVG units.
    fn x(&self, value: f64) -> f64 {
        LEFT + self.x.position(value) * (self.size.width - LEFT - RIGHT)
    }

    fn y(&self, value: f64) -> f64 {
        self.bottom() - self.y.position(value) * (self.bottom() - TOP)
    }

    fn bottom(&self) -> f64 {
        self.size.height - if self.x_label.is_empty() { BOTTOM } else { BOTTOM + LINE_HEIGHT }
    }

    fn right(&self) -> f64 {
        self.size.width - RIGHT
    }

    fn axes(&self) -> Markup {
        let right = self.right();
        let bottom = self.bottom();
        // Ticks are skipped where their labels would overlap.
        let stride = (self.x.ticks.len() as f64 * LABEL_WIDTH / (right - LEFT)).ceil() as usize;
        html! {
            @for (value, text) in &self.y.ticks {
                @let y = self.y(*value);
                path.grid d=(format!("M{LEFT} {y:.1}H{right}")) {}
                (label(LEFT - 8.0, y + 4.0, "end", text))
            }
            path.axis d=(format!("M{LEFT} {bottom}H{right}")) {}
            @for (value, text) in self.x.ticks.iter().step_by(stride.max(1)) {
                @let x = self.x(*value);
                path.axis d=(format!("M{x:.1} {bottom}v4")) {}
                (label(x, bottom + LINE_HEIGHT, "middle", text))
            }
            (label((LEFT + right) / 2.0, bottom + 2.0 * LINE_HEIGHT, "middle", self.x_label))
        }
    }

    fn reference_lines(&self) -> Markup {
        html! {
            @if let Some(line) = &self.x_reference {
                @let x = self.x(line.at);
                @let middle = x.clamp(LEFT + 24.0, self.size.width - 64.0);
                path.rule d=(format!("M{x:.1} {}V{}", TOP - 4.0, self.bottom())) {}
                (label(middle, TOP - 9.0, "middle strong", &line.label))
            }
            @if let Some(line) = &self.y_reference {
                @let y = self.y(line.at);
                path.rule d=(format!("M{LEFT} {y:.1}H{}", self.right())) {}
                // In a narrow plot the label would hide the marks, so it goes above them.
                @if self.size.is_narrow() {
                    (label(self.right(), TOP - 9.0, "end", &format!("- - {}", line.label)))
                } @else {
                    (label(LEFT + 4.0, y + 15.0, "strong", &line.label))
                }
            }
        }
    }

    fn marks(&self, series: &PlotSeries) -> Markup {
        html! {
            @match &series.marks {
                Marks::Line(points) => { path d=(self.path_through(points)) {} }
                Marks::Dots(points) => {
                    path d=(self.path_through(points)) {}
                    @for &(x, y) in points {
                        @if let Some(y) = y { (self.dot(series.name, x, y)) }
                    }
                }
                Marks::Bars(bars) => { @for (x, y) in bars { (self.bar(x, y)) } }
            }
        }
    }

    /// SVG path data for a line, with a gap wherever a value is missing.
    fn path_through(&self, points: &[(f64, Option<f64>)]) -> String {
        let mut path = String::new();
        for piece in points.split(|(_, y)| y.is_none()) {
            for (index, &(x, y)) in piece.iter().enumerate() {
                let x = self.x(x);
                let y = self.y(y.unwrap_or_default());
                if index == 0 {
                    // The round caps of a stroke of no length make a lone value visible.
                    path += &format!("M{x:.1} {y:.1}h0");
                } else {
                    path += &format!("L{x:.1} {y:.1}");
                }
            }
        }
        path
    }

    fn dot(&self, name: &str, x: f64, y: f64) -> Markup {
        html! {
            circle cx=(pixels(self.x(x))) cy=(pixels(self.y(y))) r="3" {
                title { (name) ": " (self.y.unit.show(y)) " at " (self.x.unit.show(x)) }
            }
        }
    }

    fn bar(&self, x: &Range<f64>, y: &Range<f64>) -> Markup {
        let left = self.x(x.start) + 0.5;
        let top = self.y(y.end);
        let width = self.x(x.end) - 0.5 - left;
        let height = self.y(y.start) - top;
        html! {
            rect x=(pixels(left)) y=(pixels(top)) width=(pixels(width)) height=(pixels(height)) {}
        }
    }
}

impl Render for Plot {
    fn render(&self) -> Markup {
        let view_box = format!("0 0 {} {}", self.size.width, self.size.height);
        html! {
            figure {
                figcaption {
                    h4 { (Printable(&self.title)) }
                    @if self.series.len() > 1 {
                        @for series in &self.series {
                            span { i class=(<&str>::from(series.colour)) {} (series.name) }
                        }
                    }
                }
                svg viewBox=(view_box) role="img" aria-label=(Printable(&self.title)) {
                    (self.axes())
                    @for series in &self.series {
                        g class=(<&str>::from(series.colour)) { (self.marks(series)) }
                    }
                    (self.reference_lines())
                }
            }
        }
    }
}

/// Makes several plots of the same points, which share their x axis.
pub struct PlotGroup<'a, Point> {
    pub x: Axis,
    pub x_label: &'static str,
    pub x_reference: Option<ReferenceLine>,
    /// Each point, with its place on the x axis.
    pub points: Vec<(f64, &'a Point)>,
    /// `Marks::Line` or `Marks::Dots`.
    pub marks: fn(Vec<(f64, Option<f64>)>) -> Marks,
    pub size: Size,
}

/// One series of a [`PlotGroup`].
pub struct SeriesSpec<Point> {
    name: &'static str,
    colour: Colour,
    value: fn(&Point) -> Option<f64>,
}

impl<Point> SeriesSpec<Point> {
    pub const fn new(name: &'static str, colour: Colour, value: fn(&Point) -> Option<f64>) -> Self {
        Self { name, colour, value }
    }
}

impl<Point> PlotGroup<'_, Point> {
    /// Makes one plot, or returns `None` if no series has a value.
    pub fn plot(
        &self,
        title: &str,
        unit: AxisUnit,
        specs: &[SeriesSpec<Point>],
        y_reference: Option<ReferenceLine>,
    ) -> Option<Plot> {
        let values = (specs.iter())
            .flat_map(|spec| self.points.iter().filter_map(|(_, point)| (spec.value)(point)));
        if values.clone().count() == 0 {
            return None;
        }
        let values = values.chain(y_reference.as_ref().map(|reference| reference.at));
        let series = specs.iter().map(|&SeriesSpec { name, colour, value }| {
            let points = self.points.iter().map(|&(x, point)| (x, value(point))).collect();
            // The offered load is only there for comparison, so it never gets dots.
            let marks = if colour == Colour::Offered { Marks::Line } else { self.marks };
            PlotSeries { name, colour, marks: marks(points) }
        });
        Some(Plot {
            title: title.into(),
            x_label: self.x_label,
            x: self.x.clone(),
            y: match unit {
                AxisUnit::Plain => Axis::linear(values, unit),
                AxisUnit::Seconds => Axis::fitting(values, unit),
                AxisUnit::Share => Axis::linear([1.0], unit),
            },
            size: self.size,
            series: series.collect(),
            x_reference: self.x_reference.clone(),
            y_reference,
        })
    }
}

fn label(x: f64, y: f64, class: &str, content: &str) -> Markup {
    html! { text class=(class) x=(pixels(x)) y=(pixels(y)) { (Printable(content)) } }
}

fn pixels(length: f64) -> String {
    format!("{length:.1}")
}

/// This and the next three are the margins around the area in which values are drawn.
const LEFT: f64 = 54.0;
const RIGHT: f64 = 24.0;
const TOP: f64 = 24.0;
const BOTTOM: f64 = 24.0;
const LINE_HEIGHT: f64 = 18.0;
const LABEL_WIDTH: f64 = 42.0;

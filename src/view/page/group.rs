//! Several plots of the same points, which share their x axis.

use super::axis::{Axis, AxisUnit};
use super::plot::{Colour, Marks, Plot, PlotSeries, ReferenceLine, Size};

/// A plot group holds what several plots have in common. Each of them shows other values of
/// `Point`.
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

/// This describes one series of a plot: its name, its colour, and its value at each point.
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

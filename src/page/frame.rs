//! Plots of the same points along the same axis.

use super::{Axis, Marks, Plot, Rule, Series, Unit};

pub struct Frame<'a, Point> {
    pub x: Axis,
    pub x_label: &'static str,
    pub x_rule: Option<Rule>,
    pub points: Vec<(f64, &'a Point)>,
    pub marks: fn(Vec<(f64, Option<f64>)>) -> Marks,
    pub size: (f64, f64),
}

/// A name, a colour, and what to plot.
pub type Line<Point> = (&'static str, &'static str, fn(&Point) -> Option<f64>);

impl<Point> Frame<'_, Point> {
    /// `None` if it would have nothing to show.
    pub fn plot(
        &self,
        title: &str,
        unit: Unit,
        lines: &[Line<Point>],
        y_rule: Option<Rule>,
    ) -> Option<Plot> {
        let values = (lines.iter())
            .flat_map(|(.., value)| self.points.iter().filter_map(|(_, point)| value(point)));
        values.clone().next()?;
        let values = values.chain(y_rule.as_ref().map(|rule| rule.at));
        let series = lines.iter().map(|&(name, colour, value)| {
            let points = self.points.iter().map(|&(x, point)| (x, value(point))).collect();
            // What is offered is the backdrop to what came of it.
            let marks = if colour == "offered" { Marks::Line } else { self.marks };
            Series { name, colour, marks: marks(points) }
        });
        Some(Plot {
            title: title.into(),
            x_label: self.x_label,
            x: self.x.clone(),
            y: match unit {
                Unit::Plain => Axis::linear(values, unit),
                Unit::Seconds => Axis::fitting(values, unit),
                Unit::Share => Axis::linear([1.0], unit),
            },
            size: self.size,
            series: series.collect(),
            x_rule: self.x_rule.clone(),
            y_rule,
        })
    }
}

//! Plots the forecast curve with the measured one. The forecast is dashed, has no dots and has a
//! colour of its own, so that nobody takes it for a measurement.

use std::time::Duration;

use super::plots::WIDE;
use crate::analysis::capacity::Quantity;
use crate::analysis::forecast;
use crate::base::text::number;
use crate::view::page::{Axis, AxisUnit, Colour, Marks, Plot, PlotSeries, ReferenceLine};
use crate::view::report::analysis::UpstreamReport;
use crate::view::report::curve::CurvePoint;
use crate::view::report::wording::quantity_name;

/// There are no plots unless the forecast has an estimate.
pub fn plots(upstream: &UpstreamReport) -> Vec<Plot> {
    let objectives = upstream.forecast.objectives.unwrap_or_default();
    let line = |bound: Duration| ReferenceLine::objective(bound.as_secs_f64());
    let measures = [
        Measure {
            title: "Attainment".into(),
            unit: AxisUnit::Share,
            measured: |point| point.attainment,
            forecast: |point| Some(point.attainment),
            reference: upstream.target.map(ReferenceLine::target),
        },
        Measure {
            title: format!("{}, p99", quantity_name(Quantity::Ttft)),
            unit: AxisUnit::Seconds,
            measured: |point| point.ttft_seconds.p99.map(f64::from),
            forecast: |point| point.ttft_p99_seconds,
            reference: objectives.ttft.map(line),
        },
        Measure {
            title: format!("{}, p99", quantity_name(Quantity::Tpot)),
            unit: AxisUnit::Seconds,
            measured: |point| point.tpot_seconds.p99.map(f64::from),
            forecast: |point| point.tpot_p99_seconds,
            reference: objectives.tpot.map(line),
        },
    ];
    measures.into_iter().filter_map(|measure| measure.plot(upstream)).collect()
}

/// A measure is a figure that both curves have.
struct Measure {
    title: String,
    unit: AxisUnit,
    measured: fn(&CurvePoint) -> Option<f64>,
    forecast: fn(&forecast::CurvePoint) -> Option<f64>,
    reference: Option<ReferenceLine>,
}

impl Measure {
    fn plot(self, upstream: &UpstreamReport) -> Option<Plot> {
        let forecast = &upstream.forecast.figures;
        let estimate = forecast.requests_per_second?;
        let range = forecast.low?..forecast.high?;
        let levels = upstream.load_curve.levels.iter().map(|level| &level.point);
        let measured: Vec<_> =
            levels.map(|at| (at.offered_requests_per_second, (self.measured)(at))).collect();
        let expected: Vec<_> =
            forecast.curve.iter().map(|at| (at.requests_per_second, (self.forecast)(at))).collect();

        let points = measured.iter().chain(&expected);
        let x =
            Axis::linear(points.clone().map(|&(rate, _)| rate).chain([range.end]), AxisUnit::Plain);
        let values = points.filter_map(|&(_, value)| value);
        let y = match self.unit {
            AxisUnit::Share => Axis::linear([1.0], self.unit),
            _ => Axis::fitting(values.chain(self.reference.as_ref().map(|it| it.at)), self.unit),
        };
        let band = Marks::Bars(vec![(range, y.value_at(0.0)..y.value_at(1.0))]);
        let label = format!("forecast {}/s", number(estimate));
        Some(Plot {
            title: self.title,
            x_label: "offered requests per second",
            x,
            y,
            size: WIDE,
            series: vec![
                PlotSeries { name: "Low to high", colour: Colour::Range, marks: band },
                PlotSeries {
                    name: "Forecast",
                    colour: Colour::Forecast,
                    marks: Marks::Line(expected),
                },
                PlotSeries { name: "Measured", colour: Colour::Main, marks: Marks::Dots(measured) },
            ],
            x_reference: Some(ReferenceLine { at: estimate, label }),
            y_reference: self.reference,
        })
    }
}

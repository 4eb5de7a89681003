//! The plots of the report's page. A plot that would have nothing to show is left out.

use std::ops::Range;
use std::time::Duration;

use super::tables::{capacity_rate, quantity_name};
use crate::analysis::capacity::Point;
use crate::analysis::forecast::CurvePoint;
use crate::analysis::report::UpstreamReport;
use crate::analysis::row::Row;
use crate::analysis::statistics::Quantity;
use crate::base::text::number;
use crate::view::page::{
    Axis, AxisUnit, Colour, Marks, Plot, PlotGroup, PlotSeries, ReferenceLine, SeriesSpec, Size,
};

pub fn against_load(upstream: &UpstreamReport) -> Vec<Plot> {
    let points = upstream.load_curve.levels.iter().map(|level| &level.point);
    let points: Vec<_> = points.map(|point| (point.offered_requests_per_second, point)).collect();
    let capacity = upstream.capacity.as_ref().map(|capacity| ReferenceLine {
        at: capacity.rates.requests_per_second,
        label: format!("capacity {}/s", capacity_rate(capacity)),
    });
    let rates =
        points.iter().map(|&(rate, _)| rate).chain(capacity.as_ref().map(|reference| reference.at));
    let group = PlotGroup {
        x: Axis::linear(rates, AxisUnit::Plain),
        x_label: "offered requests per second",
        x_reference: capacity,
        points,
        marks: Marks::Dots,
        size: Size::WIDE,
    };
    let target = upstream.target.map(ReferenceLine::target);
    let attainment: SeriesSpec<Point> =
        SeriesSpec::new("Attainment", Colour::Good, |point| point.attainment);
    let plots = [
        group.plot("Requests per second", AxisUnit::Plain, &RATES, None),
        group.plot("Attainment", AxisUnit::Share, &[attainment], target),
    ];
    plots.into_iter().chain(latencies(&group, upstream)).flatten().collect()
}

pub fn over_time(upstream: &UpstreamReport) -> Vec<Plot> {
    let start = upstream.interval.from.as_duration().as_secs_f64();
    let points = upstream.timeline.iter().map(|period| {
        (period.from.as_duration().as_secs_f64() + period.seconds / 2.0, &period.point)
    });
    let group = PlotGroup {
        x: Axis::time(start, start + upstream.interval.seconds),
        x_label: "",
        x_reference: None,
        points: points.collect(),
        marks: Marks::Line,
        size: Size::WIDE,
    };
    let open: [SeriesSpec<Point>; 2] = [
        SeriesSpec::new("In flight", Colour::Main, |point| Some(point.mean_in_flight)),
        SeriesSpec::new("Waiting", Colour::Missed, |point| Some(point.mean_waiting)),
    ];
    let plots = [
        group.plot("Requests per second", AxisUnit::Plain, &RATES, None),
        group.plot("Open requests", AxisUnit::Plain, &open, None),
    ];
    plots.into_iter().chain(latencies(&group, upstream)).flatten().collect()
}

fn latencies(group: &PlotGroup<'_, Point>, upstream: &UpstreamReport) -> [Option<Plot>; 2] {
    let objectives = upstream.objectives.unwrap_or_default();
    let ttft: [SeriesSpec<Point>; 2] = [
        SeriesSpec::new("p50", Colour::Faint, |point| point.ttft_seconds.p50.map(f64::from)),
        SeriesSpec::new("p99", Colour::Main, |point| point.ttft_seconds.p99.map(f64::from)),
    ];
    let tpot: [SeriesSpec<Point>; 2] = [
        SeriesSpec::new("p50", Colour::Faint, |point| point.tpot_seconds.p50.map(f64::from)),
        SeriesSpec::new("p99", Colour::Main, |point| point.tpot_seconds.p99.map(f64::from)),
    ];
    [
        group.plot(
            quantity_name(Quantity::Ttft),
            AxisUnit::Seconds,
            &ttft,
            objectives.ttft.map(line),
        ),
        group.plot(
            quantity_name(Quantity::Tpot),
            AxisUnit::Seconds,
            &tpot,
            objectives.tpot.map(line),
        ),
    ]
}

fn line(objective: Duration) -> ReferenceLine {
    ReferenceLine::objective(objective.as_secs_f64())
}

pub fn distributions(rows: &[Row]) -> Vec<Plot> {
    [
        (Quantity::Ttft, AxisUnit::Seconds),
        (Quantity::Tpot, AxisUnit::Seconds),
        (Quantity::Duration, AxisUnit::Seconds),
        (Quantity::InputTokens, AxisUnit::Plain),
        (Quantity::OutputTokens, AxisUnit::Plain),
        (Quantity::EndToEndSpeed, AxisUnit::Plain),
    ]
    .into_iter()
    .filter_map(|(quantity, unit)| histogram(rows, quantity, unit))
    .collect()
}

/// A histogram of one quantity, in which each bar has the good requests below the others.
fn histogram(rows: &[Row], quantity: Quantity, unit: AxisUnit) -> Option<Plot> {
    let values = rows.iter().filter_map(|row| Some((f64::from(quantity.of(row)?), row.is_good())));
    let x = Axis::fitting(values.clone().map(|(value, _)| value), unit);
    let mut bins = [Bin::default(); BINS];
    for (value, is_good) in values {
        let bin = &mut bins[((x.position(value) * BINS as f64) as usize).min(BINS - 1)];
        bin.good += f64::from(is_good);
        bin.all += 1.0;
    }
    let total: f64 = bins.iter().map(|bin| bin.all).sum();
    if total == 0.0 {
        return None;
    }
    let edge = |index: usize| x.value_at(index as f64 / BINS as f64);
    let series = |name, colour, extent: fn(Bin) -> Range<f64>| {
        let mut bars = Vec::new();
        for (index, Range { start, end }) in bins.into_iter().map(extent).enumerate() {
            if end > start {
                bars.push((edge(index)..edge(index + 1), start / total..end / total));
            }
        }
        PlotSeries { name, colour, marks: Marks::Bars(bars) }
    };
    Some(Plot {
        title: quantity_name(quantity).into(),
        x_label: "",
        y: Axis::linear(bins.map(|bin| bin.all / total), AxisUnit::Share),
        size: Size::SMALL,
        series: vec![
            series("Good", Colour::Good, |bin| 0.0..bin.good),
            series("Not good", Colour::Missed, |bin| bin.good..bin.all),
        ],
        x,
        x_reference: None,
        y_reference: None,
    })
}

/// The requests of one bar of a histogram.
#[derive(Clone, Copy, Default)]
struct Bin {
    good: f64,
    all: f64,
}

/// The forecast is dashed and has a colour of its own, so that nobody takes it for a measurement.
pub fn forecast(upstream: &UpstreamReport) -> Vec<Plot> {
    let objectives = upstream.objectives.unwrap_or_default();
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

/// A figure that both curves have.
struct Measure {
    title: String,
    unit: AxisUnit,
    measured: fn(&Point) -> Option<f64>,
    forecast: fn(&CurvePoint) -> Option<f64>,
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
            size: Size::WIDE,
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

const RATES: [SeriesSpec<Point>; 3] = [
    SeriesSpec::new("Offered", Colour::Offered, |point| Some(point.offered_requests_per_second)),
    SeriesSpec::new("Throughput", Colour::Main, |point| Some(point.throughput.requests_per_second)),
    SeriesSpec::new("Goodput", Colour::Good, |point| Some(point.goodput.requests_per_second)),
];
const BINS: usize = 30;

//! The plots of the report's page. A plot that would have nothing to show is left out.

use std::ops::Range;

use crate::analysis::capacity::{Quantity, Row};
use crate::view::page::{
    Axis, AxisUnit, Colour, Marks, Plot, PlotGroup, PlotSeries, ReferenceLine, SeriesSpec, Size,
};
use crate::view::report::analysis::UpstreamReport;
use crate::view::report::curve::CurvePoint;
use crate::view::report::wording::{capacity_rate, quantity_name};

pub fn against_load(upstream: &UpstreamReport) -> Vec<Plot> {
    let points = upstream.load_curve.levels.iter().map(|level| &level.point);
    let points: Vec<_> = points.map(|point| (point.offered_requests_per_second, point)).collect();
    let capacity = upstream.capacity.as_ref().map(|capacity| ReferenceLine {
        at: capacity.rates.requests_per_second,
        label: format!("capacity {}/s", capacity_rate(capacity, "≥")),
    });
    let rates =
        points.iter().map(|&(rate, _)| rate).chain(capacity.as_ref().map(|reference| reference.at));
    let group = PlotGroup {
        x: Axis::linear(rates, AxisUnit::Plain),
        x_label: "offered requests per second",
        x_reference: capacity,
        points,
        marks: Marks::Dots,
        size: WIDE,
    };
    let target = upstream.target.map(ReferenceLine::target);
    let attainment: SeriesSpec<CurvePoint> =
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
        size: WIDE,
    };
    let open: [SeriesSpec<CurvePoint>; 2] = [
        SeriesSpec::new("In flight", Colour::Main, |point| Some(point.mean_in_flight)),
        SeriesSpec::new("Waiting", Colour::Missed, |point| Some(point.mean_waiting)),
    ];
    let plots = [
        group.plot("Requests per second", AxisUnit::Plain, &RATES, None),
        group.plot("Open requests", AxisUnit::Plain, &open, None),
    ];
    plots.into_iter().chain(latencies(&group, upstream)).flatten().collect()
}

fn latencies(group: &PlotGroup<'_, CurvePoint>, upstream: &UpstreamReport) -> [Option<Plot>; 2] {
    let objective = |name| {
        let [class] = &upstream.classes[..] else { return None };
        class.objectives_seconds.as_ref()?.get(name).copied().map(ReferenceLine::objective)
    };
    let ttft: [SeriesSpec<CurvePoint>; 2] = [
        SeriesSpec::new("p50", Colour::Faint, |point| point.ttft_seconds.p50.map(f64::from)),
        SeriesSpec::new("p99", Colour::Main, |point| point.ttft_seconds.p99.map(f64::from)),
    ];
    let tpot: [SeriesSpec<CurvePoint>; 2] = [
        SeriesSpec::new("p50", Colour::Faint, |point| point.tpot_seconds.p50.map(f64::from)),
        SeriesSpec::new("p99", Colour::Main, |point| point.tpot_seconds.p99.map(f64::from)),
    ];
    [
        group.plot(quantity_name(Quantity::Ttft), AxisUnit::Seconds, &ttft, objective("ttft")),
        group.plot(quantity_name(Quantity::Tpot), AxisUnit::Seconds, &tpot, objective("tpot")),
    ]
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
        size: Size { width: 330.0, height: 180.0 },
        series: vec![
            series("Good", Colour::Good, |bin| 0.0..bin.good),
            series("Not good", Colour::Missed, |bin| bin.good..bin.all),
        ],
        x,
        x_reference: None,
        y_reference: None,
    })
}

/// A bin counts the requests of one bar of a histogram.
#[derive(Clone, Copy, Default)]
struct Bin {
    good: f64,
    all: f64,
}

const RATES: [SeriesSpec<CurvePoint>; 3] = [
    SeriesSpec::new("Offered", Colour::Offered, |point| Some(point.offered_requests_per_second)),
    SeriesSpec::new("Throughput", Colour::Main, |point| Some(point.throughput.requests_per_second)),
    SeriesSpec::new("Goodput", Colour::Good, |point| Some(point.goodput.requests_per_second)),
];
pub const WIDE: Size = Size { width: 500.0, height: 240.0 };
const BINS: usize = 30;

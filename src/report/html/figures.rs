//! The page's plots. One that would have nothing to show is left out.

use super::axis::{Axis, Unit};
use super::plot::{Marks, Plot, Rule, Series};
use crate::report::analysis::Upstream;
use crate::report::capacity::Bound;
use crate::report::curve::Point;
use crate::report::row::Row;
use crate::report::statistics::Quantity;
use crate::text::{self, number};

pub fn against_load(upstream: &Upstream) -> Vec<Plot> {
    let points = upstream.load_curve.levels.iter().map(|level| &level.point);
    let points: Vec<_> = points.map(|point| (point.offered_requests_per_second, point)).collect();
    let capacity = upstream.capacity.as_ref().map(|capacity| {
        let at = capacity.rates.requests_per_second;
        let sign = if capacity.bound == Bound::AtLeast { "≥ " } else { "" };
        Rule { at, label: format!("capacity {sign}{}/s", number(at)) }
    });
    let rates = points.iter().map(|&(rate, _)| rate).chain(capacity.as_ref().map(|rule| rule.at));
    let frame = Frame {
        x: Axis::linear(rates, Unit::Plain),
        x_label: "offered requests per second",
        x_rule: capacity,
        points,
        marks: Marks::Dots,
    };
    let target =
        upstream.target.map(|at| Rule { at, label: format!("target {}", text::target(at)) });
    let attainment: Line = ("Attainment", "good", |point| point.attainment);
    let plots = [
        frame.plot("Requests per second", Unit::Plain, &RATES, None),
        frame.plot("Attainment", Unit::Share, &[attainment], target),
    ];
    plots.into_iter().chain(frame.latencies(upstream)).flatten().collect()
}

pub fn over_time(upstream: &Upstream) -> Vec<Plot> {
    let start = upstream.interval.from.as_duration().as_secs_f64();
    let points = upstream.timeline.iter().map(|period| {
        (period.from.as_duration().as_secs_f64() + period.seconds / 2.0, &period.point)
    });
    let frame = Frame {
        x: Axis::time(start, start + upstream.interval.seconds),
        x_label: "",
        x_rule: None,
        points: points.collect(),
        marks: Marks::Line,
    };
    let open: [Line; 2] = [
        ("In flight", "main", |point| Some(point.mean_in_flight)),
        ("Waiting", "missed", |point| Some(point.mean_waiting)),
    ];
    let plots = [
        frame.plot("Requests per second", Unit::Plain, &RATES, None),
        frame.plot("Open requests", Unit::Plain, &open, None),
    ];
    plots.into_iter().chain(frame.latencies(upstream)).flatten().collect()
}

/// What the plots of one section share.
struct Frame<'a> {
    x: Axis,
    x_label: &'static str,
    x_rule: Option<Rule>,
    points: Vec<(f64, &'a Point)>,
    marks: fn(Vec<(f64, Option<f64>)>) -> Marks,
}

/// A name, a colour, and what to plot.
type Line = (&'static str, &'static str, fn(&Point) -> Option<f64>);

impl Frame<'_> {
    fn plot(&self, title: &str, unit: Unit, lines: &[Line], y_rule: Option<Rule>) -> Option<Plot> {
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
            size: (500.0, 240.0),
            series: series.collect(),
            x_rule: self.x_rule.clone(),
            y_rule,
        })
    }

    fn latencies(&self, upstream: &Upstream) -> [Option<Plot>; 2] {
        let objective = |name| {
            let [class] = &upstream.classes[..] else { return None };
            let at = *class.objectives_seconds.as_ref()?.get(name)?;
            Some(Rule { at, label: format!("objective {}", Unit::Seconds.tick(at)) })
        };
        let ttft: [Line; 2] = [
            ("p50", "faint", |point| point.ttft_seconds.p50.map(f64::from)),
            ("p99", "main", |point| point.ttft_seconds.p99.map(f64::from)),
        ];
        let tpot: [Line; 2] = [
            ("p50", "faint", |point| point.tpot_seconds.p50.map(f64::from)),
            ("p99", "main", |point| point.tpot_seconds.p99.map(f64::from)),
        ];
        [
            self.plot(Quantity::Ttft.name(), Unit::Seconds, &ttft, objective("ttft")),
            self.plot(Quantity::Tpot.name(), Unit::Seconds, &tpot, objective("tpot")),
        ]
    }
}

pub fn distributions(rows: &[Row]) -> Vec<Plot> {
    [
        (Quantity::Ttft, Unit::Seconds),
        (Quantity::Tpot, Unit::Seconds),
        (Quantity::Duration, Unit::Seconds),
        (Quantity::InputTokens, Unit::Plain),
        (Quantity::OutputTokens, Unit::Plain),
        (Quantity::EndToEndSpeed, Unit::Plain),
    ]
    .into_iter()
    .filter_map(|(quantity, unit)| histogram(rows, quantity, unit))
    .collect()
}

/// The shares of the requests that have the quantity, the good ones below the others.
fn histogram(rows: &[Row], quantity: Quantity, unit: Unit) -> Option<Plot> {
    let values = rows.iter().filter_map(|row| Some((f64::from(quantity.of(row)?), row.is_good())));
    let x = Axis::fitting(values.clone().map(|(value, _)| value), unit);
    let mut bins = [(0.0, 0.0); BINS];
    for (value, is_good) in values {
        let (good, all) = &mut bins[((x.position(value) * BINS as f64) as usize).min(BINS - 1)];
        *good += f64::from(is_good);
        *all += 1.0;
    }
    let total = Some(bins.iter().map(|(_, all)| all).sum::<f64>()).filter(|&total| total > 0.0)?;
    let edge = |bin: usize| x.value_at(bin as f64 / BINS as f64);
    let bars = |name, colour, extent: fn((f64, f64)) -> (f64, f64)| {
        let filled = bins.into_iter().map(extent).enumerate().filter(|(_, (low, high))| high > low);
        let bars =
            filled.map(|(bin, (low, high))| (edge(bin)..edge(bin + 1), low / total..high / total));
        Series { name, colour, marks: Marks::Bars(bars.collect()) }
    };
    Some(Plot {
        title: quantity.name().into(),
        x_label: "",
        y: Axis::linear(bins.map(|(_, all)| all / total), Unit::Share),
        size: (330.0, 180.0),
        series: vec![
            bars("Good", "good", |(good, _)| (0.0, good)),
            bars("Not good", "missed", |(good, all)| (good, all)),
        ],
        x,
        x_rule: None,
        y_rule: None,
    })
}

const RATES: [Line; 3] = [
    ("Offered", "offered", |point| Some(point.offered_requests_per_second)),
    ("Throughput", "main", |point| Some(point.throughput.requests_per_second)),
    ("Goodput", "good", |point| Some(point.goodput.requests_per_second)),
];
const BINS: usize = 30;

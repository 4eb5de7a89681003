//! The load curve and the timeline, which show the same figures against load and against time.

use std::collections::BTreeSet;
use std::ops::Range;

use jiff::Timestamp;
use serde::Serialize;

use crate::analysis::capacity::{
    Finding, Micros, Quantity, Rates, Replica, Row, SAME_LOAD, SpanTotals, Stretch, StretchLength,
    StretchSet, Summary, TimeSlots, ratio,
};

/// A load curve shows how one replica performed at each level of offered load.
#[derive(Debug, Serialize)]
pub struct LoadCurve {
    /// Whether the log was too short for stretches that can show a capacity.
    pub rough: bool,
    pub stretch: StretchLength,
    pub levels: Vec<LoadLevel>,
}

/// A load level sums up the stretches that had about the same arrival rate.
#[derive(Debug, Serialize)]
pub struct LoadLevel {
    #[serde(flatten)]
    pub point: CurvePoint,
    pub stretches: u64,
    /// This and the next are `None` in a rough curve.
    pub stretches_held: Option<u64>,
    pub stretches_failed: Option<u64>,
}

impl LoadCurve {
    pub fn new(replicas: &[Replica<'_>], stretch: StretchLength, rough: bool) -> Self {
        let step = |stretch: &Stretch| stretch.rate.log(1.0 + SAME_LOAD).floor() as i32;
        let steps: BTreeSet<_> =
            replicas.iter().flat_map(|replica| &replica.stretches).map(step).collect();
        let level = |number| {
            let set = StretchSet::new(replicas, |stretch| step(stretch) == number);
            LoadLevel {
                point: CurvePoint::new(set.rows(), set.totals()),
                stretches: set.stretches.len() as u64,
                stretches_held: (!rough).then(|| set.count(|found| found == Finding::Held)),
                stretches_failed: (!rough).then(|| set.count(Finding::has_failed)),
            }
        };
        let mut levels: Vec<_> = steps.into_iter().map(level).collect();
        // Overlapping stretches count once, which can move a level's rate a little outside its
        // step. So the steps do not give the order.
        let offered = |level: &LoadLevel| level.point.offered_requests_per_second;
        levels.sort_by(|a, b| offered(a).total_cmp(&offered(b)));
        Self { rough, stretch, levels }
    }
}

/// A period is one of the equal parts of the interval. Its rates are those of all replicas
/// together.
#[derive(Debug, Serialize)]
pub struct TimelinePeriod {
    pub from: Timestamp,
    pub seconds: f64,
    #[serde(flatten)]
    pub point: CurvePoint,
}

impl TimelinePeriod {
    pub fn timeline(rows: &[Row], interval: Range<Micros>) -> Vec<Self> {
        // The square root balances detail (many periods) against noise (few requests in each).
        let count = rows.len().isqrt().clamp(1, MAX_PERIODS);
        // A period excludes its end, so add a microsecond to take in the request that ended last.
        let seconds = interval.end.plus(1e-6).seconds_since(interval.start) / count as f64;
        let mut cuts: Vec<_> =
            (0..=count).map(|period| interval.start.plus(period as f64 * seconds)).collect();
        cuts.dedup();
        let slots = TimeSlots::new(cuts.clone(), rows);
        // The rows are sorted by arrival only within runs, so each run is searched by itself.
        let runs: Vec<_> = rows.chunk_by(|a, b| a.arrival <= b.arrival).collect();
        let period = |cuts: &[Micros]| {
            let arrivals = runs.iter().flat_map(|run| {
                let before = |cut| run.partition_point(|row| row.arrival < cut);
                &run[before(cuts[0])..before(cuts[1])]
            });
            let totals = slots.during(cuts[0]..cuts[1]);
            Self { from: cuts[0].timestamp(), seconds, point: CurvePoint::new(arrivals, totals) }
        };
        cuts.windows(2).map(period).collect()
    }
}

/// A point holds the figures of one load level or one period. Throughput and goodput count the
/// requests that ended in it. Attainment, errors and latencies count those that arrived in it.
#[derive(Debug, Serialize)]
pub struct CurvePoint {
    pub requests: u64,
    pub offered_requests_per_second: f64,
    pub throughput: Rates,
    pub goodput: Rates,
    pub attainment: Option<f64>,
    pub errors: u64,
    pub ttft_seconds: Summary,
    pub tpot_seconds: Summary,
    pub mean_in_flight: f64,
    /// The mean number of streams that had no output yet.
    pub mean_waiting: f64,
}

impl CurvePoint {
    fn new<'a>(arrivals: impl Iterator<Item = &'a Row> + Clone, totals: SpanTotals) -> Self {
        let [mut requests, mut judged, mut good, mut errors] = [0; 4];
        for row in arrivals.clone() {
            requests += 1;
            judged += u64::from(row.is_judged());
            good += u64::from(row.is_good());
            errors += u64::from(row.outcome.is_failure());
        }
        Self {
            requests,
            offered_requests_per_second: requests as f64 / totals.seconds,
            throughput: totals.work.all.per(totals.seconds),
            goodput: totals.work.good.per(totals.seconds),
            attainment: ratio(good as f64, judged as f64),
            errors,
            ttft_seconds: Summary::new(arrivals.clone(), Quantity::Ttft),
            tpot_seconds: Summary::new(arrivals, Quantity::Tpot),
            mean_in_flight: totals.seconds_in_flight / totals.seconds,
            mean_waiting: totals.seconds_waiting / totals.seconds,
        }
    }
}

/// A plot cannot show many more than this.
const MAX_PERIODS: usize = 120;

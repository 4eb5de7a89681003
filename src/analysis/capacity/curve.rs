//! The load curve and the timeline, which show the same figures against load and against time.

use std::collections::BTreeSet;
use std::iter::Sum;
use std::ops::Range;

use jiff::Timestamp;
use serde::Serialize;

use super::stretch::{Judgement, Replica, SAME_LOAD, Stretch, StretchLength, StretchSet};
use crate::analysis::row::{Micros, Row};
use crate::analysis::statistics::{Quantity, Rates, Summary, Tally, WorkTotals};

/// How one replica performed at each level of offered load.
#[derive(Debug, Serialize)]
pub struct LoadCurve {
    /// Whether the log was too short for stretches that can show a capacity.
    pub rough: bool,
    pub stretch: StretchLength,
    pub levels: Vec<LoadLevel>,
}

/// Sums up the stretches that had about the same arrival rate.
#[derive(Debug, Serialize)]
pub struct LoadLevel {
    #[serde(flatten)]
    pub point: Point,
    pub stretches: u64,
    /// This and the next are `None` in a rough curve.
    pub stretches_held: Option<u64>,
    pub stretches_failed: Option<u64>,
}

impl LoadCurve {
    pub(super) fn new(replicas: &[Replica<'_>], stretch: StretchLength, rough: bool) -> Self {
        let step = |stretch: &Stretch| stretch.rate.log(1.0 + SAME_LOAD).floor() as i32;
        let steps: BTreeSet<_> =
            replicas.iter().flat_map(|replica| &replica.stretches).map(step).collect();
        let level = |number| {
            let set = StretchSet::new(replicas, |stretch| step(stretch) == number);
            LoadLevel {
                point: Point::new(set.rows(), set.totals()),
                stretches: set.count(|_| true),
                stretches_held: (!rough).then(|| set.count(|found| found == Judgement::Held)),
                stretches_failed: (!rough).then(|| set.count(Judgement::has_failed)),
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

/// One of the equal parts of the interval. Its rates are those of all replicas together.
#[derive(Debug, Serialize)]
pub struct Period {
    pub from: Timestamp,
    pub seconds: f64,
    #[serde(flatten)]
    pub point: Point,
}

impl Period {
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
            Self { from: cuts[0].timestamp(), seconds, point: Point::new(arrivals, totals) }
        };
        cuts.windows(2).map(period).collect()
    }
}

/// The figures of one load level or one period. Throughput and goodput count the
/// requests that ended in it. Attainment, errors and latencies count those that arrived in it.
#[derive(Debug, Serialize)]
pub struct Point {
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

impl Point {
    fn new<'a>(arrivals: impl Iterator<Item = &'a Row> + Clone, totals: SpanTotals) -> Self {
        let (mut requests, mut errors, mut tally) = (0, 0, Tally::default());
        for row in arrivals.clone() {
            requests += 1;
            tally.add(row.verdict);
            errors += u64::from(row.outcome.is_failure());
        }
        Self {
            requests,
            offered_requests_per_second: requests as f64 / totals.seconds,
            throughput: totals.work.all.per(totals.seconds),
            goodput: totals.work.good.per(totals.seconds),
            attainment: tally.attainment(),
            errors,
            ttft_seconds: Summary::new(arrivals.clone(), Quantity::Ttft),
            tpot_seconds: Summary::new(arrivals, Quantity::Tpot),
            mean_in_flight: totals.seconds_in_flight / totals.seconds,
            mean_waiting: totals.seconds_waiting / totals.seconds,
        }
    }
}

/// What happened during a span of time, whenever its requests had arrived.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct SpanTotals {
    pub seconds: f64,
    pub ended: u64,
    /// The work of the requests that ended.
    work: WorkTotals,
    /// The sum over all requests. Divided by `seconds`, it is the mean number in flight.
    seconds_in_flight: f64,
    /// The same, for the time that streams waited for their first output.
    seconds_waiting: f64,
}

impl Sum for SpanTotals {
    fn sum<Parts: Iterator<Item = Self>>(parts: Parts) -> Self {
        let mut sum = Self::default();
        for part in parts {
            sum.seconds += part.seconds;
            sum.ended += part.ended;
            sum.work.merge(part.work);
            sum.seconds_in_flight += part.seconds_in_flight;
            sum.seconds_waiting += part.seconds_waiting;
        }
        sum
    }
}

/// Divides time into slots and holds the totals of each, so that one pass over the requests
/// serves any number of overlapping spans.
pub(super) struct TimeSlots {
    /// Sorted. Slot `n` runs from cut `n` up to, but not including, the next cut.
    cuts: Vec<Micros>,
    totals_by_slot: Vec<SpanTotals>,
}

impl TimeSlots {
    pub fn new(mut cuts: Vec<Micros>, rows: &[Row]) -> Self {
        cuts.sort_unstable();
        cuts.dedup();
        let in_flight = occupancy(&cuts, rows.iter().map(|row| row.arrival..row.end()));
        let waits = rows.iter().map(|row| row.arrival..row.arrival.plus(row.waited.into()));
        let waiting = occupancy(&cuts, waits);
        let mut totals_by_slot: Vec<_> = (cuts.windows(2).zip(in_flight).zip(waiting))
            .map(|((cuts, seconds_in_flight), seconds_waiting)| SpanTotals {
                seconds: cuts[1].seconds_since(cuts[0]),
                seconds_in_flight,
                seconds_waiting,
                ..SpanTotals::default()
            })
            .collect();
        for row in rows {
            if let Some(totals) =
                slot_of(&cuts, row.end()).and_then(|slot| totals_by_slot.get_mut(slot))
            {
                totals.ended += 1;
                totals.work.add(row);
            }
        }
        Self { cuts, totals_by_slot }
    }

    /// The totals of a span, whose start and end must both be among the cuts.
    pub fn during(&self, span: Range<Micros>) -> SpanTotals {
        let [first, last] = [span.start, span.end].map(|cut| slot_of(&self.cuts, cut).unwrap_or(0));
        self.totals_by_slot[first..last].iter().copied().sum()
    }
}

/// The index of the last cut that is not after `time`.
fn slot_of(cuts: &[Micros], time: Micros) -> Option<usize> {
    cuts.partition_point(|&cut| cut <= time).checked_sub(1)
}

/// For each slot, the seconds that the spans spend within it.
fn occupancy(cuts: &[Micros], spans: impl Iterator<Item = Range<Micros>>) -> Vec<f64> {
    // Each span adds one from its start onwards and subtracts one from its end onwards, so its cost
    // does not depend on how many slots it crosses.
    let mut seconds = vec![0.0; cuts.len()];
    let mut steps = vec![0.0; cuts.len()];
    for (time, sign) in spans.flat_map(|span| [(span.start, 1.0), (span.end, -1.0)]) {
        let next = cuts.partition_point(|&cut| cut <= time);
        let Some(cut) = cuts.get(next) else { continue };
        steps[next] += sign;
        if let Some(slot) = next.checked_sub(1) {
            seconds[slot] += sign * cut.seconds_since(time);
        }
    }
    let mut open = 0.0;
    let mut occupied = Vec::with_capacity(cuts.len());
    for (slot, ends) in cuts.windows(2).enumerate() {
        open += steps[slot];
        occupied.push((seconds[slot] + open * ends[1].seconds_since(ends[0])).max(0.0));
    }
    occupied
}

/// A plot cannot show many more than this.
const MAX_PERIODS: usize = 120;

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::analysis::capacity::tests::{at, row};

    #[test]
    fn a_span_counts_in_each_slot_for_the_time_that_it_spends_there() {
        let cuts = [10.0, 20.0, 30.0, 50.0].map(at);
        for (from, until, expected) in [
            (12.0, 15.0, [3.0, 0.0, 0.0]),
            (15.0, 32.0, [5.0, 10.0, 2.0]),
            (20.0, 30.0, [0.0, 10.0, 0.0]),
            (0.0, 99.0, [10.0, 10.0, 20.0]),
            (0.0, 5.0, [0.0; 3]),
            (50.0, 60.0, [0.0; 3]),
        ] {
            assert_eq!(occupancy(&cuts, [at(from)..at(until)].into_iter()), expected, "{from}");
        }
    }

    #[test]
    fn a_span_has_the_work_that_ended_in_it_and_the_time_spent_in_it() {
        let stream = |arrival| row(arrival, json!({"ttft_seconds": 2, "elapsed_seconds": 5}));
        let silent =
            row(12.0, json!({"streamed": true, "outcome": "timeout", "verdict": "failed"}));
        let rows = [stream(5.0), stream(9.0), silent, stream(25.0)];
        let slots = TimeSlots::new([30.0, 10.0, 20.0, 0.0, 20.0].map(at).into(), &rows);
        let found = slots.during(at(10.0)..at(30.0));
        assert_eq!((found.seconds, found.ended), (20.0, 3));
        assert_eq!((found.work.all.requests, found.work.good.requests), (2.0, 2.0));
        assert_eq!((found.seconds_in_flight, found.seconds_waiting), (10.0, 4.0));
    }
}

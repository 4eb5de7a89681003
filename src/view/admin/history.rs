//! The recent past, which the status page needs and the metrics do not keep.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use crate::analysis::diagnosis::MIN_SILENCE;
use crate::export::metrics::{Activity, Layout, Measure, Period, Snapshot, Totals};
use crate::meter::record::Phase;

/// The last few minutes of traffic, from samples of the metrics.
#[derive(Default)]
pub struct History {
    /// The totals at the last sample.
    last: Totals,
    /// What happened between each two samples of the last minute. An idle period allocates nothing.
    periods: VecDeque<Period>,
    /// The count of requests that matched no upstream, at each sample of the last minute.
    unrouted: VecDeque<u64>,
    /// The upstreams with a long silence at the last sample.
    silent: Vec<Arc<str>>,
    /// The points to plot, oldest first. There are none until the first request.
    pub points: VecDeque<HistoryPoint>,
}

/// The figures of one period, for all traffic together. Rates are per second.
#[derive(Debug, PartialEq)]
pub struct HistoryPoint {
    pub uptime: Duration,
    pub offered: f64,
    pub throughput: f64,
    pub goodput: f64,
    pub output_tokens: f64,
    pub attainment: Option<f64>,
    pub ttft: Percentiles,
    pub tpot: Percentiles,
    pub in_flight: u64,
    pub waiting: u64,
}

/// The median and the 99th percentile of a latency, in seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Percentiles {
    pub p50: Option<f64>,
    pub p99: Option<f64>,
}

impl History {
    /// Takes a sample. Call this every [`INTERVAL`].
    pub fn sample(&mut self, snapshot: &Snapshot, unrouted: u64) {
        if self.unrouted.is_empty() {
            self.unrouted.push_back(0);
        }
        push_bounded(&mut self.unrouted, unrouted, PERIODS + 1);
        let totals = Totals::new(snapshot);
        push_bounded(&mut self.periods, totals.since(&self.last), PERIODS);
        self.last = totals;
        let silent = snapshot.upstreams.iter().filter(|upstream| {
            let mut silences =
                upstream.open.values().flat_map(|open| open.longest_silence.values());
            silences.any(|silence| silence.as_secs_f64() >= MIN_SILENCE / 2.0)
        });
        self.silent = silent.map(|upstream| upstream.totals.name.clone()).collect();
        if snapshot.started() > 0 {
            let period = Period::joined(self.periods.iter().rev().take(PERIODS_IN_A_POINT));
            push_bounded(&mut self.points, HistoryPoint::new(&period, snapshot), POINTS);
        }
    }

    pub fn recently_unrouted(&self) -> u64 {
        self.unrouted.back().zip(self.unrouted.front()).map_or(0, |(last, first)| last - first)
    }

    /// The upstreams that had a miss or a long silence at the last sample.
    pub fn troubled(&self) -> Vec<Arc<str>> {
        let groups = self.periods.back().into_iter().flat_map(|period| &period.groups);
        let missing = groups.filter(|(_, it)| it.missed() > 0).map(|(key, _)| &key.upstream);
        missing.chain(&self.silent).cloned().collect()
    }

    /// What happened in about the last minute, up to a snapshot that is newer than the last sample.
    pub fn recent(&self, snapshot: &Snapshot) -> Period {
        Period::joined(self.periods.iter().chain([&Totals::new(snapshot).since(&self.last)]))
    }
}

impl HistoryPoint {
    /// The figures of a period that ends with the snapshot.
    pub fn new(period: &Period, snapshot: &Snapshot) -> Self {
        let total = period.total();
        let [ttft, tpot] = Percentiles::of(&total, &snapshot.layout);
        // Count open requests as of the last tick, as the table of models does, so that its rows
        // add up to these figures.
        let open = snapshot.upstreams.iter().flat_map(|upstream| upstream.open.values());
        Self {
            uptime: snapshot.uptime,
            offered: period.per_second(period.arrived),
            throughput: period.per_second(total.completed),
            goodput: period.per_second(total.good()),
            output_tokens: period.per_second(total.output_tokens),
            attainment: total.attainment(),
            ttft,
            tpot,
            in_flight: open.clone().flat_map(|open| open.requests.into_values()).sum(),
            waiting: open.map(|open| open.requests[Phase::Waiting]).sum(),
        }
    }
}

impl Percentiles {
    /// The percentiles of TTFT and of TPOT, in that order.
    pub fn of(activity: &Activity, layout: &Layout) -> [Self; 2] {
        [(&activity.ttft, Measure::Ttft), (&activity.tpot, Measure::Tpot)].map(
            |(times, measure)| {
                let at = |share| Some(times.quantile(layout.edges(measure), share)? / 1e9);
                Self { p50: at(0.5), p99: at(0.99) }
            },
        )
    }
}

fn push_bounded<T>(ring: &mut VecDeque<T>, item: T, limit: usize) {
    if ring.len() == limit {
        ring.pop_front();
    }
    ring.push_back(item);
}

pub const INTERVAL: Duration = Duration::from_secs(2);
/// This many periods make a minute.
const PERIODS: usize = 30;
/// A point covers ten seconds, so that a plot shows more than noise.
const PERIODS_IN_A_POINT: usize = 5;
/// This many points make five minutes.
const POINTS: usize = 150;

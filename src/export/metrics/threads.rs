//! What each traffic thread reports on its tick: how late it was, and which requests are open.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use enum_map::EnumMap;

use crate::meter::record::Phase;

/// How often a traffic thread visits its open requests.
pub const TICK: Duration = Duration::from_millis(250);

/// One thread's open requests, by the index of their upstream and their model's label.
#[derive(Default)]
pub struct OpenRequests(HashMap<(usize, Arc<str>), OpenCounts>);

impl OpenRequests {
    pub(super) fn add(
        &mut self,
        upstream: usize,
        model: &Arc<str>,
        phase: Phase,
        silence: Duration,
    ) {
        self.0.entry((upstream, model.clone())).or_default().add(phase, 1, silence);
    }
}

/// The open requests of one upstream and model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OpenCounts {
    pub requests: EnumMap<Phase, u64>,
    pub longest_silence: EnumMap<Phase, Duration>,
}

impl OpenCounts {
    fn merge(&mut self, other: &Self) {
        for (phase, &requests) in &other.requests {
            self.add(phase, requests, other.longest_silence[phase]);
        }
    }

    fn add(&mut self, phase: Phase, requests: u64, silence: Duration) {
        self.requests[phase] += requests;
        self.longest_silence[phase] = self.longest_silence[phase].max(silence);
    }
}

/// A traffic thread's last tick, and how late its recent ticks were.
#[derive(Default)]
pub(super) struct ThreadHealth {
    open: OpenRequests,
    last_tick: Duration,
    /// The worst lateness in the period that has the last tick.
    worst_lateness: Duration,
    /// The worst lateness in the period before that one.
    previous_worst_lateness: Duration,
}

impl ThreadHealth {
    pub(super) fn record_tick(&mut self, lateness: Duration, now: Duration, open: OpenRequests) {
        if now.as_secs() / PERIOD_SECONDS != self.last_tick.as_secs() / PERIOD_SECONDS {
            self.previous_worst_lateness = self.worst_lateness;
            self.worst_lateness = Duration::ZERO;
        }
        self.worst_lateness = self.worst_lateness.max(lateness);
        self.last_tick = now;
        self.open = open;
    }

    /// Adds the requests that were open for one upstream to those of other threads.
    pub(super) fn add_open(&self, upstream: usize, by_model: &mut BTreeMap<Arc<str>, OpenCounts>) {
        for ((_, model), open) in self.open.0.iter().filter(|((index, _), _)| *index == upstream) {
            by_model.entry(model.clone()).or_default().merge(open);
        }
    }

    /// The worst recent lateness. A stuck thread reports nothing, so an overdue tick counts too.
    pub(super) fn lag(&self, now: Duration) -> Duration {
        let overdue = now.saturating_sub(self.last_tick + TICK);
        self.worst_lateness.max(self.previous_worst_lateness).max(overdue)
    }

    pub(super) fn is_responsive(&self, now: Duration) -> bool {
        now.saturating_sub(self.last_tick) <= STUCK_AFTER
    }
}

/// A late tick stays in the lag for one to two such periods, so that a scrape does not miss it.
const PERIOD_SECONDS: u64 = 30;
/// A thread that has not ticked for this long counts as stuck.
const STUCK_AFTER: Duration = Duration::from_secs(5);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_tick_shows_for_a_while_and_a_missing_one_at_once() {
        let ms = Duration::from_millis;
        let mut health = ThreadHealth::default();
        for (now, lateness, lag) in
            [(29_000, 40, 40), (29_250, 1, 40), (59_000, 2, 40), (60_000, 1, 2)]
        {
            health.record_tick(ms(lateness), ms(now), OpenRequests::default());
            assert_eq!(health.lag(ms(now + 250)), ms(lag), "at {now}");
        }
        assert_eq!(health.lag(ms(62_000)), ms(1750));
        assert!(health.is_responsive(ms(65_000)) && !health.is_responsive(ms(65_001)));
    }
}

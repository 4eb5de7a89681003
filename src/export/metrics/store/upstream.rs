//! The series of each upstream. Only the configuration creates them, so they never expire.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use enum_map::EnumMap;

use super::window::Window;
use crate::analysis::forecast::Forecast;
use crate::export::metrics::layout::Layout;
use crate::meter::record::{Phase, ServerFacts, Verdict};

/// This counts one upstream's requests, whatever their model or custom labels.
pub struct UpstreamMetrics {
    pub(super) totals: UpstreamTotals,
    /// One for each configured window, each with a single counter.
    arrivals: Vec<Window<()>>,
    pub findings: Findings,
    last_minute_arrivals: Window<()>,
    pub forecast: Option<Arc<Forecast>>,
    /// The moment up to which `request_time` has been added up.
    request_time_until: Duration,
}

/// These are one upstream's counters and gauges.
#[derive(Clone, Debug, Default)]
pub struct UpstreamTotals {
    pub name: Arc<str>,
    pub started: u64,
    pub unmetered_posts: u64,
    pub in_flight: EnumMap<Phase, u64>,
    /// The time that requests have spent in each phase, added up.
    pub request_time: EnumMap<Phase, Duration>,
    /// Responses by status. HTTP has only 900 statuses, which bounds the map.
    pub responses: BTreeMap<u16, u64>,
    /// Verdicts by the name of their class.
    pub verdicts: BTreeMap<Arc<str>, EnumMap<Verdict, u64>>,
}

/// What other threads have worked out about an upstream.
#[derive(Clone, Debug, Default)]
pub struct Findings {
    pub facts: Arc<ServerFacts>,
    pub utilization: Option<f64>,
    pub headroom: Option<f64>,
    pub incident: Option<IncidentLabels>,
}

/// The labels of `tokentap_incident_info`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IncidentLabels {
    pub cause: &'static str,
    /// The name and the value of the label that the culprit's requests share.
    pub culprit: Option<(Arc<str>, Arc<str>)>,
}

impl UpstreamMetrics {
    pub(super) fn new(name: Arc<str>, layout: &Layout) -> Self {
        Self {
            totals: UpstreamTotals { name, ..UpstreamTotals::default() },
            arrivals: layout.windows.iter().map(|window| Window::new(window.length)).collect(),
            findings: Findings::default(),
            last_minute_arrivals: Window::new(Duration::from_secs(60)),
            forecast: None,
            request_time_until: Duration::ZERO,
        }
    }

    pub(super) fn count_arrival(&mut self, now: Duration) {
        self.totals.started += 1;
        self.last_minute_arrivals.add(now, (), 1);
        for window in &mut self.arrivals {
            window.add(now, (), 1);
        }
    }

    /// Moves a request between phases. `from` is `None` as it starts, and `to` as it ends.
    pub(super) fn change_phase(&mut self, from: Option<Phase>, to: Option<Phase>, now: Duration) {
        self.update_request_time(now);
        if let Some(phase) = from {
            self.totals.in_flight[phase] -= 1;
        }
        if let Some(phase) = to {
            self.totals.in_flight[phase] += 1;
        }
    }

    /// Adds the time that the open requests have spent since the last call.
    pub(super) fn update_request_time(&mut self, now: Duration) {
        let passed = now.saturating_sub(self.request_time_until);
        self.request_time_until += passed;
        for (phase, &requests) in &self.totals.in_flight {
            self.totals.request_time[phase] += passed * requests as u32;
        }
    }

    pub fn last_minute_arrival_rate(&self, now: Duration) -> f64 {
        self.last_minute_arrivals.rates(now)[()]
    }

    /// Requests a second, for each window.
    pub(super) fn arrival_rates(&self, now: Duration) -> Vec<f64> {
        self.arrivals.iter().map(|window| window.rates(now)[()]).collect()
    }
}

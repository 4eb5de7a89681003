//! The series of each upstream. Only the configuration creates them, so they never expire.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use enum_map::EnumMap;

use super::layout::Layout;
use super::scrapers::{Birth, View};
use super::snapshot::UpstreamSnapshot;
use super::threads::OpenCounts;
use super::window::Window;
use crate::analysis::forecast::Forecast;
use crate::meter::record::{Phase, ServerFacts, Verdict};

/// Counts one upstream's requests, whatever their model or custom labels.
pub(super) struct UpstreamMetrics {
    name: Arc<str>,
    birth: Birth,
    started: u64,
    unmetered_posts: u64,
    in_flight: EnumMap<Phase, u64>,
    request_time: EnumMap<Phase, Duration>,
    /// The moment up to which `request_time` has been added up.
    request_time_until: Duration,
    /// HTTP has only 900 statuses, which bounds the map.
    responses: BTreeMap<u16, (Birth, u64)>,
    verdicts: BTreeMap<Arc<str>, (Birth, EnumMap<Verdict, u64>)>,
    /// One for each configured window.
    arrivals: Vec<Window<()>>,
    last_minute_arrivals: Window<()>,
    findings: Findings,
}

impl UpstreamMetrics {
    pub(super) fn new(name: Arc<str>, layout: &Layout) -> Self {
        Self {
            name,
            birth: Birth::default(),
            started: 0,
            unmetered_posts: 0,
            in_flight: EnumMap::default(),
            request_time: EnumMap::default(),
            request_time_until: Duration::ZERO,
            responses: BTreeMap::new(),
            verdicts: BTreeMap::new(),
            arrivals: layout.windows.iter().map(|window| Window::new(window.length)).collect(),
            last_minute_arrivals: Window::new(Duration::from_mins(1)),
            findings: Findings::default(),
        }
    }

    pub(super) fn name(&self) -> &Arc<str> {
        &self.name
    }

    pub(super) fn findings(&mut self) -> &mut Findings {
        &mut self.findings
    }

    /// The verdicts of a class, whose series exist from the first call on.
    pub(super) fn verdicts(&mut self, class: &Arc<str>) -> &mut EnumMap<Verdict, u64> {
        &mut self.verdicts.entry(class.clone()).or_default().1
    }

    pub(super) fn count_response(&mut self, status: u16) {
        self.responses.entry(status).or_default().1 += 1;
    }

    pub(super) fn count_unmetered_post(&mut self) {
        self.unmetered_posts += 1;
    }

    /// Returns how many other requests were in each phase.
    pub(super) fn count_arrival(&mut self, now: Duration) -> EnumMap<Phase, u64> {
        let others = self.in_flight;
        self.started += 1;
        for window in self.arrivals.iter_mut().chain([&mut self.last_minute_arrivals]) {
            window.add(now, (), 1);
        }
        self.change_phase(None, Some(Phase::Waiting), now);
        others
    }

    /// Moves a request between phases. `from` is `None` as it starts, and `to` as it ends.
    pub(super) fn change_phase(&mut self, from: Option<Phase>, to: Option<Phase>, now: Duration) {
        self.update_request_time(now);
        if let Some(phase) = from {
            self.in_flight[phase] -= 1;
        }
        if let Some(phase) = to {
            self.in_flight[phase] += 1;
        }
    }

    pub(super) fn last_minute_arrival_rate(&self, now: Duration) -> f64 {
        self.last_minute_arrivals.rates(now)[()]
    }

    pub(super) fn snapshot(
        &mut self,
        open: BTreeMap<Arc<str>, OpenCounts>,
        view: View,
    ) -> UpstreamSnapshot {
        self.update_request_time(view.now);
        let totals = UpstreamTotals {
            name: self.name.clone(),
            started: self.birth.show(&self.started, view),
            unmetered_posts: self.birth.show(&self.unmetered_posts, view),
            in_flight: self.in_flight,
            request_time: self.birth.show(&self.request_time, view),
            responses: show_each(&mut self.responses, view),
            verdicts: show_each(&mut self.verdicts, view),
        };
        UpstreamSnapshot {
            totals,
            arrivals: self.arrivals.iter().map(|window| window.rates(view.now)[()]).collect(),
            open,
            findings: self.findings.clone(),
        }
    }

    /// Adds the time that the open requests have spent since the last call.
    fn update_request_time(&mut self, now: Duration) {
        let passed = now.saturating_sub(self.request_time_until);
        self.request_time_until += passed;
        for (phase, &requests) in &self.in_flight {
            self.request_time[phase] += passed * requests as u32;
        }
    }
}

fn show_each<K: Ord + Clone, V: Clone + Default>(
    series: &mut BTreeMap<K, (Birth, V)>,
    view: View,
) -> BTreeMap<K, V> {
    series.iter_mut().map(|(key, (birth, value))| (key.clone(), birth.show(value, view))).collect()
}

#[derive(Clone, Debug, Default)]
pub struct UpstreamTotals {
    pub name: Arc<str>,
    pub started: u64,
    pub unmetered_posts: u64,
    pub in_flight: EnumMap<Phase, u64>,
    /// The time that requests have spent in each phase, added up.
    pub request_time: EnumMap<Phase, Duration>,
    /// Responses by status.
    pub responses: BTreeMap<u16, u64>,
    /// Verdicts by the name of their class.
    pub verdicts: BTreeMap<Arc<str>, EnumMap<Verdict, u64>>,
}

/// What other threads have worked out about an upstream.
#[derive(Clone, Debug, Default)]
pub struct Findings {
    pub facts: Arc<ServerFacts>,
    pub forecast: Option<Arc<Forecast>>,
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

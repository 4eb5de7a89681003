//! Counts requests in bounded memory, and exposes the counts to Prometheus.
//!
//! Requests report to the `store`. A scrape takes a `snapshot` of it, `families` says which samples
//! to `collect` from that, and `encode` writes them out.
//!
//! One lock guards the store, so that the numbers of a scrape agree: started = ended + in flight.
//! A request takes the lock when it starts, changes phase and ends, and the tick takes it once for
//! many requests. A chunk never takes it, and a scrape holds it only to copy numbers.

mod cardinality;
mod collect;
mod encode;
mod families;
mod histogram;
mod ids;
mod layout;
mod period;
mod process;
mod protobuf;
mod scrapers;
mod series;
mod snapshot;
mod store;
#[cfg(test)]
mod tests;
mod threads;
mod upstream;
mod window;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use enum_map::EnumMap;

pub use cardinality::max_series;
pub use collect::ConnectionCounts;
pub use encode::{Format, expose};
pub use histogram::Histogram;
pub use ids::public_id;
pub use layout::{Layout, Measure};
pub use period::{Activity, Period, Totals};
pub use process::resident_bytes;
pub use scrapers::Scraper;
pub use series::RequestLabels;
pub use snapshot::Snapshot;
pub use threads::{OpenCounts, OpenRequests, TICK};
pub use upstream::IncidentLabels;

use crate::analysis::forecast::Forecast;
use crate::config::Config;
use crate::meter::record::{Fault, Outcome, Phase, Progress, Record, ServerFacts};
use histogram::{Observations, nanoseconds};
use store::{Counted, Store};

/// All metrics of the process, which every thread shares.
pub struct Metrics {
    /// The store measures its times from this moment.
    epoch: Instant,
    layout: Arc<Layout>,
    store: Mutex<Store>,
    /// Outside the store, since a fault can be counted for a chunk or during a batch.
    faults: EnumMap<Fault, AtomicU64>,
    /// The nanoseconds for which the process did not run.
    paused: AtomicU64,
}

impl Metrics {
    pub fn new(config: &Config, now: Instant) -> Arc<Self> {
        let layout = Arc::new(Layout::new(config));
        let store = Mutex::new(Store::new(layout.clone(), config));
        let faults = EnumMap::default();
        Arc::new(Self { epoch: now, layout, store, faults, paused: AtomicU64::new(0) })
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Counts a reload and applies its configuration. `None` means that the reload failed.
    pub fn count_reload(&self, config: Option<&Config>) {
        self.store().count_reload(config);
    }

    /// Counts a metered request's arrival.
    pub fn start(self: &Arc<Self>, upstream: &Arc<str>, now: Instant) -> RequestMetrics {
        let (counted, others) = self.store().start(upstream, self.since_epoch(now));
        RequestMetrics {
            metrics: self.clone(),
            counted,
            in_flight_at_start: others.values().sum::<u64>() as u32,
            waiting_at_start: others[Phase::Waiting] as u32,
            gaps: Observations::default(),
        }
    }

    /// Counts a response's head, whether or not its request is metered.
    pub fn count_response(&self, upstream: &Arc<str>, status: u16) {
        self.store().upstream(upstream).count_response(status);
    }

    /// Counts a POST that is not metered, though no route says so.
    pub fn count_unmetered_post(&self, upstream: &Arc<str>) {
        self.store().upstream(upstream).count_unmetered_post();
    }

    /// Replaces an upstream's forecast, or with `None` removes it.
    pub fn set_forecast(&self, upstream: &Arc<str>, forecast: Option<Forecast>) {
        let forecast = forecast.map(Arc::new);
        self.store().upstream(upstream).findings().forecast = forecast;
    }

    /// Sets an upstream's recent work as a share of what it can do within the target.
    pub fn set_utilization(&self, upstream: &str, utilization: Option<f64>) {
        self.store().upstream(upstream).findings().utilization = utilization;
    }

    /// Sets how many times its present load an upstream can take at least.
    pub fn set_headroom(&self, upstream: &str, headroom: Option<f64>) {
        self.store().upstream(upstream).findings().headroom = headroom;
    }

    /// The metered requests a second that arrived in the last minute.
    pub fn arrival_rate(&self, upstream: &str, now: Instant) -> f64 {
        self.store().upstream(upstream).last_minute_arrival_rate(self.since_epoch(now))
    }

    /// Replaces what is configured or discovered about an upstream's server.
    pub fn set_facts(&self, upstream: &str, facts: Arc<ServerFacts>) {
        self.store().upstream(upstream).findings().facts = facts;
    }

    pub fn facts(&self, upstream: &str) -> Arc<ServerFacts> {
        self.store().upstream(upstream).findings().facts.clone()
    }

    /// Replaces an upstream's present incident, or with `None` ends it.
    pub fn set_incident(&self, upstream: &str, incident: Option<IncidentLabels>) {
        self.store().upstream(upstream).findings().incident = incident;
    }

    pub fn count_fault(&self, fault: Fault) {
        self.count_faults(fault, 1);
    }

    pub fn count_faults(&self, fault: Fault, count: u64) {
        self.faults[fault].fetch_add(count, Relaxed);
    }

    /// Counts a time for which the tap itself did not run. It takes no lock.
    pub fn count_pause(&self, length: Duration) {
        self.paused.fetch_add(nanoseconds(length), Relaxed);
    }

    /// Takes the store's lock, to update several open requests on a tick.
    pub fn batch(&self, now: Instant) -> Updates<'_> {
        Updates { store: self.store(), now: self.since_epoch(now) }
    }

    /// Notes that a traffic thread ran the tick that was `due`, and which requests it had open.
    pub fn record_tick(&self, thread: usize, due: Instant, now: Instant, open: OpenRequests) {
        let lateness = now.saturating_duration_since(due);
        self.store().record_tick(thread, lateness, self.since_epoch(now), open);
    }

    /// Stops expecting ticks, so that a scrape during shutdown does not report them as late.
    pub fn threads_ended(&self) {
        self.store().threads_ended();
    }

    /// Whether every traffic thread has ticked recently.
    pub fn is_responsive(&self, now: Instant) -> bool {
        self.store().is_responsive(self.since_epoch(now))
    }

    pub fn snapshot(&self, now: Instant) -> Snapshot {
        self.snapshot_for(None, now)
    }

    /// A snapshot in which the counts that began since this scraper's last visit are still zero.
    pub fn scrape(&self, scraper: &Scraper, now: Instant) -> Snapshot {
        self.snapshot_for(Some(scraper), now)
    }

    fn snapshot_for(&self, scraper: Option<&Scraper>, now: Instant) -> Snapshot {
        let faults = EnumMap::from_fn(|fault| self.faults[fault].load(Relaxed));
        let paused = Duration::from_nanos(self.paused.load(Relaxed));
        self.store().snapshot(scraper, self.since_epoch(now), faults, paused)
    }

    fn store(&self) -> MutexGuard<'_, Store> {
        self.store.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn since_epoch(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.epoch)
    }
}

/// Holds the store's lock, so that a tick takes it once for many requests.
///
/// While it exists, its thread may count faults and gaps. Any other use of the metrics takes the
/// lock again and deadlocks, and that includes dropping a [`RequestMetrics`].
pub struct Updates<'a> {
    store: MutexGuard<'a, Store>,
    now: Duration,
}

impl Updates<'_> {
    /// Counts a request's progress since the last tick, and adds the request to `open`.
    ///
    /// `labels` is `None` while the request has no class. Its progress is then counted later.
    pub fn update(
        &mut self,
        request: &mut RequestMetrics,
        labels: Option<&RequestLabels<'_>>,
        model: Option<&str>,
        progress: &Progress,
        open: &mut OpenRequests,
    ) {
        if let Some(labels) = labels {
            self.store.advance(&mut request.counted, labels, progress, &mut request.gaps, self.now);
        }
        self.store.count_open(&request.counted, model, progress.silence, open);
    }
}

/// One request reports to the metrics through this handle.
///
/// The request is counted with exactly one outcome and one verdict, even if the handle is dropped
/// early.
pub struct RequestMetrics {
    metrics: Arc<Metrics>,
    counted: Counted,
    in_flight_at_start: u32,
    waiting_at_start: u32,
    /// The gaps between outputs since the last tick. They wait here so that a chunk takes no lock.
    gaps: Observations,
}

impl RequestMetrics {
    pub fn metrics(&self) -> &Metrics {
        &self.metrics
    }

    /// How many other requests the upstream had open when this one arrived.
    pub fn in_flight_at_start(&self) -> u64 {
        self.in_flight_at_start.into()
    }

    /// How many of those were streams with no output yet.
    pub fn waiting_at_start(&self) -> u64 {
        self.waiting_at_start.into()
    }

    /// Notes the time between two outputs.
    pub fn gap(&mut self, gap: Duration) {
        self.gaps.observe(Measure::ChunkGap, nanoseconds(gap), &self.metrics.layout);
    }

    /// Moves the request to `phase`. It takes the lock only if the phase has changed.
    pub fn set_phase(&mut self, phase: Phase, now: Instant) {
        if self.counted.phase().is_some_and(|current| current != phase) {
            self.metrics.store().set_phase(&mut self.counted, phase, self.metrics.since_epoch(now));
        }
    }

    /// Counts the request's outcome. From here on it is no longer in flight.
    pub fn end(&mut self, labels: &RequestLabels<'_>, outcome: Outcome, now: Instant) {
        let now = self.metrics.since_epoch(now);
        self.metrics.store().end(&mut self.counted, labels, outcome, now);
    }

    /// Counts the final tokens, times and verdict. It must follow [`Self::end`].
    pub fn count_record(mut self, record: &Record, now: Instant) {
        let now = self.metrics.since_epoch(now);
        self.metrics.store().count_record(&mut self.counted, record, &mut self.gaps, now);
    }
}

impl Drop for RequestMetrics {
    fn drop(&mut self) {
        if !self.counted.is_closed() {
            self.metrics.store().close_unrecorded(&mut self.counted);
        }
    }
}

//! Counts what requests report, each thing once. Times run from the start of the process.
//!
//! The store is hand-written because clients choose some of the labels. The usual Prometheus
//! crates neither cap nor expire label sets, and they read each metric at a different moment, so
//! the numbers of one scrape would not add up.

pub(super) mod exemplars;
pub(super) mod histogram;
pub(super) mod native;
pub(super) mod observations;
pub(super) mod series;
mod table;
pub(super) mod threads;
pub(super) mod upstream;
mod window;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use enum_map::EnumMap;

use super::layout::{Layout, Measure};
use super::snapshot::{
    GroupSnapshot, LabelSetSnapshot, Rates, Reloads, Snapshot, UpstreamSnapshot,
};
use crate::config::Config;
use crate::meter::record::{Fault, Operation, Outcome, Phase, Progress, Record, Seconds, Verdict};
use crate::meter::slo::Class;
use exemplars::RequestIds;
use histogram::nanoseconds;
use observations::Observations;
use series::{GroupTotals, RequestLabels, Series, SeriesHandle, WindowCounter};
use threads::{OpenCounts, OpenRequests, ThreadHealth};
use upstream::UpstreamMetrics;

/// The store holds every number that is behind the metrics' lock.
pub(super) struct Store {
    layout: Arc<Layout>,
    /// Every upstream that was ever configured. None is removed, so an index stays valid.
    upstreams: Vec<UpstreamMetrics>,
    series: Series,
    threads: Vec<ThreadHealth>,
    reloads: Reloads,
    next_expiry: Duration,
}

/// This remembers what has been counted of one request, so that nothing is counted twice.
pub(super) struct Counted {
    pub(super) in_flight_at_start: u32,
    pub(super) waiting_at_start: u32,
    /// `None` once the request's outcome is counted.
    pub(super) phase: Option<Phase>,
    /// An index into the store's upstreams.
    upstream: usize,
    /// The series are chosen as late as possible, since only a 2xx answer may create a new label.
    series: Option<SeriesHandle>,
    progress: Progress,
    /// When the request last reported to its series, or else when it arrived. Its occupancy is
    /// counted up to this time, and the windows count its progress at it.
    last_seen: Duration,
}

impl Counted {
    /// Whether the request has had both its outcome and its verdict counted.
    pub(super) fn is_closed(&self) -> bool {
        self.phase.is_none() && self.series.is_none()
    }
}

impl Store {
    pub(super) fn new(layout: Arc<Layout>, config: &Config) -> Self {
        let mut store = Self {
            layout,
            upstreams: Vec::new(),
            series: Series::new(config.labels.clone()),
            threads: (0..config.threads).map(|_| ThreadHealth::default()).collect(),
            reloads: Reloads::default(),
            next_expiry: Duration::ZERO,
        };
        store.configure(config);
        store
    }

    pub(super) fn count_reload(&mut self, config: Option<&Config>) {
        self.reloads.has_last_failed = config.is_none();
        match config {
            Some(config) => {
                self.reloads.succeeded += 1;
                self.configure(config);
            }
            None => self.reloads.failed += 1,
        }
    }

    pub(super) fn count_response(&mut self, upstream: &Arc<str>, status: u16) {
        let index = self.find_or_add_upstream(upstream);
        *self.upstreams[index].totals.responses.entry(status).or_default() += 1;
    }

    pub(super) fn count_unmetered_post(&mut self, upstream: &Arc<str>) {
        let index = self.find_or_add_upstream(upstream);
        self.upstreams[index].totals.unmetered_posts += 1;
    }

    pub(super) fn upstream_mut(&mut self, name: &str) -> &mut UpstreamMetrics {
        let index = self.find_or_add_upstream(name);
        &mut self.upstreams[index]
    }

    pub(super) fn start(&mut self, upstream: &Arc<str>, now: Duration) -> Counted {
        let index = self.find_or_add_upstream(upstream);
        let upstream = &mut self.upstreams[index];
        let others = upstream.totals.in_flight;
        upstream.count_arrival(now);
        upstream.change_phase(None, Some(Phase::Waiting), now);
        Counted {
            in_flight_at_start: others.values().sum::<u64>() as u32,
            waiting_at_start: others[Phase::Waiting] as u32,
            phase: Some(Phase::Waiting),
            upstream: index,
            series: None,
            progress: Progress::default(),
            last_seen: now,
        }
    }

    pub(super) fn set_phase(&mut self, request: &mut Counted, phase: Phase, now: Duration) {
        self.upstreams[request.upstream].change_phase(request.phase, Some(phase), now);
        request.phase = Some(phase);
    }

    /// Counts an open request's progress since the last tick, and empties `gaps`.
    pub(super) fn advance(
        &mut self,
        request: &mut Counted,
        labels: &RequestLabels<'_>,
        progress: &Progress,
        gaps: &mut Observations,
        now: Duration,
    ) {
        // The silence grows on every tick, but it is no progress.
        let progress = Progress { silence: Duration::ZERO, ..*progress };
        let has_progress = progress != request.progress || gaps.classic.count() > 0;
        let upstream = &self.upstreams[request.upstream].totals.name;
        if has_progress
            || request.series.is_some()
            || self.series.are_labels_final(upstream, labels)
        {
            let handle = self.series_of(request, labels);
            self.count_occupancy(request, handle, now);
            if has_progress {
                self.count_progress(request, handle, &progress, gaps);
            }
        }
    }

    /// Adds a request to `open`, unless it has ended. This never creates a label.
    pub(super) fn count_open(
        &self,
        request: &Counted,
        model: Option<&str>,
        silence: Duration,
        open: &mut OpenRequests,
    ) {
        let Some(phase) = request.phase else { return };
        let model = match request.series {
            Some(handle) => &self.series.groups.key(handle.group).model,
            None => self.series.existing_model_label(model).unwrap_or(self.series.other_model()),
        };
        open.add(request.upstream, model, phase, silence);
    }

    pub(super) fn end(
        &mut self,
        request: &mut Counted,
        labels: &RequestLabels<'_>,
        outcome: Outcome,
        now: Duration,
    ) {
        let Some(phase) = request.phase.take() else { return };
        self.upstreams[request.upstream].change_phase(Some(phase), None, now);
        let handle = self.series_of(request, labels);
        self.count_occupancy(request, handle, now);
        self.series.label_sets.value_mut(handle.label_set).outcomes[outcome] += 1;
        if outcome == Outcome::Completed {
            self.series.groups.value_mut(handle.group).add(now, WindowCounter::Completed, 1);
        }
    }

    pub(super) fn count_record(
        &mut self,
        request: &mut Counted,
        record: &Record,
        gaps: &mut Observations,
        now: Duration,
    ) {
        let Some(handle) = request.series.take() else { return };
        request.last_seen = now;
        let progress = Progress {
            silence: Duration::ZERO,
            ttft: duration(record.ttft_seconds),
            time_to_first_answer: duration(record.time_to_first_answer_seconds),
            // If the meter lost track of the answer, the output that it saw before stays counted.
            output_tokens: record.output_tokens.unwrap_or(request.progress.output_tokens),
            verdict: Some(record.verdict),
        };
        self.count_progress(request, handle, &progress, gaps);

        let input_tokens = record.input_tokens.unwrap_or(0);
        let good_tokens = if record.verdict == Verdict::Good { progress.output_tokens } else { 0 };
        let counters = self.series.label_sets.value_mut(handle.label_set);
        counters.input_tokens += input_tokens;
        counters.cached_input_tokens += record.cached_input_tokens.unwrap_or(0);
        counters.reasoning_tokens += record.reasoning_tokens.unwrap_or(0);
        counters.good_output_tokens += good_tokens;

        let group = self.series.groups.value_mut(handle.group);
        group.add(now, WindowCounter::InputTokens, input_tokens);
        group.add(now, WindowCounter::GoodTokens, good_tokens);
        add_to_group_totals(&mut group.totals, record, &self.layout);
        add_exemplars(&mut group.totals, record, &self.layout);
        self.series.release(handle, now);
    }

    /// Gives an outcome and a verdict to a request that will never have a record, as after a panic.
    pub(super) fn close_unrecorded(&mut self, request: &mut Counted) {
        let labels = RequestLabels {
            model: None,
            operation: Operation::Completion,
            slo: &Class::DEFAULT_NAME.into(),
            custom: &[],
            is_accepted: false,
        };
        self.end(request, &labels, Outcome::Unreadable, request.last_seen);
        let Some(handle) = request.series.take() else { return };
        let progress = Progress { verdict: Some(Verdict::Excluded), ..request.progress };
        self.count_progress(request, handle, &progress, &mut Observations::default());
        self.series.release(handle, request.last_seen);
    }

    pub(super) fn record_tick(
        &mut self,
        thread: usize,
        lateness: Duration,
        now: Duration,
        open: OpenRequests,
    ) {
        self.threads[thread].record_tick(lateness, now, open);
        if now >= self.next_expiry {
            self.next_expiry = now + EXPIRY_INTERVAL;
            self.series.expire(now);
        }
    }

    pub(super) fn threads_ended(&mut self) {
        self.threads.clear();
    }

    pub(super) fn is_responsive(&self, now: Duration) -> bool {
        self.threads.iter().all(|thread| thread.is_responsive(now))
    }

    pub(super) fn snapshot(
        &mut self,
        now: Duration,
        faults: EnumMap<Fault, u64>,
        paused: Duration,
    ) -> Snapshot {
        for upstream in &mut self.upstreams {
            upstream.update_request_time(now);
        }
        let upstreams =
            self.upstreams.iter().enumerate().map(|(index, upstream)| UpstreamSnapshot {
                totals: upstream.totals.clone(),
                arrivals: upstream.arrival_rates(now),
                open: self.open_by_model(index),
                findings: upstream.findings.clone(),
                forecast: upstream.forecast.clone(),
            });
        let groups = self.series.groups.iter().map(|(key, group)| GroupSnapshot {
            key: key.clone(),
            totals: group.totals.clone(),
            rates: group.windows.iter().map(|window| Rates::from(window.rates(now))).collect(),
        });
        let label_sets = self.series.label_sets.iter().map(|(key, &counters)| LabelSetSnapshot {
            key: self.series.groups.key(key.group).clone(),
            values: key.values.clone(),
            counters,
        });
        Snapshot {
            layout: self.layout.clone(),
            uptime: now,
            upstreams: upstreams.collect(),
            groups: groups.collect(),
            label_sets: label_sets.collect(),
            lag: self.threads.iter().map(|thread| thread.lag(now)).max().unwrap_or_default(),
            paused,
            faults,
            overflows: self.series.overflows,
            reloads: self.reloads,
        }
    }

    /// Adds up what all threads had open for one upstream at their last ticks.
    fn open_by_model(&self, upstream: usize) -> BTreeMap<Arc<str>, OpenCounts> {
        let mut by_model = BTreeMap::<_, OpenCounts>::new();
        for thread in &self.threads {
            for (model, open) in thread.open.of_upstream(upstream) {
                by_model.entry(model.clone()).or_default().merge(open);
            }
        }
        by_model
    }

    /// Applies the limits on labels, and starts the verdicts of each upstream and class at zero.
    fn configure(&mut self, config: &Config) {
        self.series.config = config.labels.clone();
        for upstream in &config.upstreams {
            let index = self.find_or_add_upstream(&upstream.name);
            self.upstreams[index].findings.facts = upstream.declared().into();
            for class in config.classes.iter() {
                self.upstreams[index].totals.verdicts.entry(class.name.clone()).or_default();
            }
        }
    }

    fn find_or_add_upstream(&mut self, name: &str) -> usize {
        if let Some(index) = self.upstreams.iter().position(|known| *known.totals.name == *name) {
            return index;
        }
        self.upstreams.push(UpstreamMetrics::new(name.into(), &self.layout));
        self.upstreams.len() - 1
    }

    /// The request's series. The first call chooses them, and later calls ignore `labels`.
    fn series_of(&mut self, request: &mut Counted, labels: &RequestLabels<'_>) -> SeriesHandle {
        if let Some(handle) = request.series {
            return handle;
        }
        let upstream = &self.upstreams[request.upstream].totals.name;
        let handle = self.series.acquire(upstream, labels, &self.layout);
        request.series = Some(handle);
        handle
    }

    /// Counts the time for which the request has been open since it last reported.
    fn count_occupancy(&mut self, request: &mut Counted, handle: SeriesHandle, now: Duration) {
        let passed = now.saturating_sub(request.last_seen);
        request.last_seen += passed;
        self.series.label_sets.value_mut(handle.label_set).occupancy += passed;
    }

    /// Counts the parts of `progress` that have not been counted yet, and empties `gaps`.
    fn count_progress(
        &mut self,
        request: &mut Counted,
        handle: SeriesHandle,
        progress: &Progress,
        gaps: &mut Observations,
    ) {
        if request.progress.verdict.is_none()
            && let Some(verdict) = progress.verdict
        {
            self.count_verdict(request, handle, verdict);
        }

        let counted = &mut request.progress;
        let group = self.series.groups.value_mut(handle.group);
        group.totals.observations[Measure::ChunkGap].take_from(gaps);
        if counted.ttft.is_none()
            && let Some(time) = progress.ttft
        {
            counted.ttft = Some(time);
            group.totals.observe(Measure::Ttft, nanoseconds(time), &self.layout);
        }
        if counted.time_to_first_answer.is_none()
            && let Some(time) = progress.time_to_first_answer
        {
            counted.time_to_first_answer = Some(time);
            group.totals.observe(Measure::TimeToFirstAnswer, nanoseconds(time), &self.layout);
        }

        let counters = self.series.label_sets.value_mut(handle.label_set);
        let added = counters.update_output_tokens(counted.output_tokens, progress.output_tokens);
        counted.output_tokens = progress.output_tokens;
        group.add(request.last_seen, WindowCounter::OutputTokens, added);
    }

    fn count_verdict(&mut self, request: &mut Counted, handle: SeriesHandle, verdict: Verdict) {
        request.progress.verdict = Some(verdict);
        self.series.label_sets.value_mut(handle.label_set).verdicts[verdict] += 1;
        let class = self.series.groups.key(handle.group).slo.clone();
        self.upstreams[request.upstream].totals.verdicts.entry(class).or_default()[verdict] += 1;
        if verdict != Verdict::Excluded {
            let counter =
                if verdict.is_miss() { WindowCounter::Missed } else { WindowCounter::Good };
            self.series.groups.value_mut(handle.group).add(request.last_seen, counter, 1);
        }
    }
}

/// Counts the parts of a record that have no custom labels and no window.
fn add_to_group_totals(totals: &mut GroupTotals, record: &Record, layout: &Layout) {
    if let Some(source) = record.input_tokens_source {
        totals.input_sources[source] += 1;
    }
    if let Some(source) = record.output_tokens_source {
        totals.output_sources[source] += 1;
    }
    if let Some(reason) = record.finish_reason {
        totals.finish_reasons[reason] += 1;
    }
    for (measure, time) in [
        (Measure::ServerQueue, record.queue_seconds),
        (Measure::ServerPrefill, record.prefill_seconds),
    ] {
        if let Some(Seconds(time)) = time {
            totals.observe(measure, nanoseconds(time), layout);
        }
    }
    if record.outcome != Outcome::Completed {
        return;
    }
    for (measure, value) in [
        (Measure::Tpot, duration(record.tpot_seconds).map(nanoseconds)),
        (Measure::Duration, duration(record.duration_seconds).map(nanoseconds)),
        (Measure::InputTokens, record.input_tokens),
        (Measure::OutputTokens, record.output_tokens),
    ] {
        if let Some(value) = value {
            totals.observe(measure, value, layout);
        }
    }
}

/// Even TTFT gets its exemplar only from the record. By then the request has all its ids, and a line
/// in the log for the exemplar to lead to.
fn add_exemplars(totals: &mut GroupTotals, record: &Record, layout: &Layout) {
    let Some(request) = RequestIds::of(record) else { return };
    let is_completed = record.outcome == Outcome::Completed;
    for (measure, time) in [
        (Measure::Ttft, record.ttft_seconds),
        (Measure::Tpot, record.tpot_seconds.filter(|_| is_completed)),
        (Measure::Duration, record.duration_seconds.filter(|_| is_completed)),
    ] {
        if let Some(Seconds(time)) = time {
            totals.exemplars[measure].observe(layout.edges(measure), nanoseconds(time), &request);
        }
    }
}

fn duration(seconds: Option<Seconds>) -> Option<Duration> {
    seconds.map(|Seconds(duration)| duration)
}

/// How often idle series are looked for.
const EXPIRY_INTERVAL: Duration = Duration::from_mins(1);

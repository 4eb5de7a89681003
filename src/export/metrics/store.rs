//! Counts what requests report, each thing once. Times run from the start of the process.
//!
//! The store is hand-written because clients choose some of the labels. The usual Prometheus
//! crates neither cap nor expire label sets, and they read each metric at a different moment, so
//! the numbers of one scrape would not add up.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use enum_map::EnumMap;

use super::histogram::{Observations, nanoseconds};
use super::layout::{Layout, Measure};
use super::scrapers::{Scraper, Scrapers};
use super::series::{RequestLabels, Series, SeriesHandle, WindowCounter};
use super::snapshot::{Reloads, Snapshot};
use super::threads::{OpenRequests, ThreadHealth};
use super::upstream::UpstreamMetrics;
use crate::config::Config;
use crate::meter::record::{Fault, Operation, Outcome, Phase, Progress, Record, Seconds, Verdict};
use crate::meter::slo::Class;

/// Every number that is behind the metrics' lock.
pub(super) struct Store {
    layout: Arc<Layout>,
    /// Every upstream that was ever configured. None is removed, so an index stays valid.
    upstreams: Vec<UpstreamMetrics>,
    series: Series,
    threads: Vec<ThreadHealth>,
    reloads: Reloads,
    scrapers: Scrapers,
    next_expiry: Duration,
}

/// What has been counted of one request, so that nothing is counted twice.
pub(super) struct Counted {
    /// `None` once the request's outcome is counted.
    phase: Option<Phase>,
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
    pub(super) fn phase(&self) -> Option<Phase> {
        self.phase
    }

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
            scrapers: Scrapers::default(),
            next_expiry: Duration::ZERO,
        };
        store.configure(config);
        for configured in &config.upstreams {
            store.upstream(&configured.name).findings().facts = configured.declared().into();
        }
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

    pub(super) fn upstream(&mut self, name: &str) -> &mut UpstreamMetrics {
        let index = self.find_or_add_upstream(name);
        &mut self.upstreams[index]
    }

    /// Also returns how many other requests the upstream had in each phase.
    pub(super) fn start(&mut self, name: &str, now: Duration) -> (Counted, EnumMap<Phase, u64>) {
        let upstream = self.find_or_add_upstream(name);
        let counted = Counted {
            phase: Some(Phase::Waiting),
            upstream,
            series: None,
            progress: Progress::default(),
            last_seen: now,
        };
        (counted, self.upstreams[upstream].count_arrival(now))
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
        let has_progress = progress != request.progress || gaps.classic().count() > 0;
        let upstream = self.upstreams[request.upstream].name();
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
            Some(handle) => &self.series.key(handle).model,
            None => self.series.model_label(model),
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
        self.series.counters(handle).outcomes[outcome] += 1;
        if outcome == Outcome::Completed {
            self.series.group(handle).add(now, WindowCounter::Completed, 1);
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
        let counters = self.series.counters(handle);
        counters.input_tokens += input_tokens;
        counters.cached_input_tokens += record.cached_input_tokens.unwrap_or(0);
        counters.reasoning_tokens += record.reasoning_tokens.unwrap_or(0);
        counters.good_output_tokens += good_tokens;

        let group = self.series.group(handle);
        group.add(now, WindowCounter::InputTokens, input_tokens);
        group.add(now, WindowCounter::GoodTokens, good_tokens);
        group.count_record(record, &self.layout);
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
        scraper: Option<&Scraper>,
        now: Duration,
        faults: EnumMap<Fault, u64>,
        paused: Duration,
    ) -> Snapshot {
        let view = self.scrapers.next_view(scraper, now);
        let upstreams = self.upstreams.iter_mut().enumerate().map(|(index, upstream)| {
            let mut open = BTreeMap::new();
            for thread in &self.threads {
                thread.add_open(index, &mut open);
            }
            upstream.snapshot(open, view)
        });
        Snapshot {
            layout: self.layout.clone(),
            uptime: now,
            upstreams: upstreams.collect(),
            groups: self.series.group_snapshots(view),
            label_sets: self.series.label_set_snapshots(view),
            lag: self.threads.iter().map(|thread| thread.lag(now)).max().unwrap_or_default(),
            paused,
            faults,
            overflows: self.series.overflows(),
            reloads: self.reloads,
        }
    }

    /// Applies the limits on labels, and starts the verdicts of each upstream and class at zero.
    fn configure(&mut self, config: &Config) {
        self.series.configure(config.labels.clone());
        for configured in &config.upstreams {
            let upstream = self.upstream(&configured.name);
            for class in config.classes.iter() {
                upstream.verdicts(&class.name);
            }
        }
    }

    fn find_or_add_upstream(&mut self, name: &str) -> usize {
        if let Some(index) = self.upstreams.iter().position(|known| **known.name() == *name) {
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
        let upstream = self.upstreams[request.upstream].name();
        let handle = self.series.acquire(upstream, labels, &self.layout);
        request.series = Some(handle);
        handle
    }

    /// Counts the time for which the request has been open since it last reported.
    fn count_occupancy(&mut self, request: &mut Counted, handle: SeriesHandle, now: Duration) {
        let passed = now.saturating_sub(request.last_seen);
        request.last_seen += passed;
        self.series.counters(handle).occupancy += passed;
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
        let group = self.series.group(handle);
        group.take_gaps(gaps);
        if counted.ttft.is_none()
            && let Some(time) = progress.ttft
        {
            counted.ttft = Some(time);
            group.observe(Measure::Ttft, nanoseconds(time), &self.layout);
        }
        if counted.time_to_first_answer.is_none()
            && let Some(time) = progress.time_to_first_answer
        {
            counted.time_to_first_answer = Some(time);
            group.observe(Measure::TimeToFirstAnswer, nanoseconds(time), &self.layout);
        }

        let counters = self.series.counters(handle);
        let added = counters.update_output_tokens(counted.output_tokens, progress.output_tokens);
        counted.output_tokens = progress.output_tokens;
        self.series.group(handle).add(request.last_seen, WindowCounter::OutputTokens, added);
    }

    fn count_verdict(&mut self, request: &mut Counted, handle: SeriesHandle, verdict: Verdict) {
        request.progress.verdict = Some(verdict);
        self.series.counters(handle).verdicts[verdict] += 1;
        self.upstreams[request.upstream].verdicts(&self.series.key(handle).slo)[verdict] += 1;
        if verdict != Verdict::Excluded {
            let counter =
                if verdict.is_miss() { WindowCounter::Missed } else { WindowCounter::Good };
            self.series.group(handle).add(request.last_seen, counter, 1);
        }
    }
}

fn duration(seconds: Option<Seconds>) -> Option<Duration> {
    seconds.map(|Seconds(duration)| duration)
}

/// How often idle series are looked for.
const EXPIRY_INTERVAL: Duration = Duration::from_mins(1);

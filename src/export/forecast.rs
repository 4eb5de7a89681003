//! Keeps each upstream's newest requests, and makes its forecast and its utilization from them on a
//! thread of its own.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem::take;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use jiff::Timestamp;
use xxhash_rust::xxh3::xxh3_64;

use crate::analysis::forecast::{
    self, Forecast, Goal, MAX_REQUESTS, ReplicaLimits, Request, Unknown,
};
use crate::analysis::row::{NameIds, Row};
use crate::base::queue;
use crate::config::{Config, LogTarget, Origin};
use crate::export::metrics::Metrics;
use crate::export::reader;
use crate::meter::record::{Fault, Record, ServerFacts};
use crate::meter::slo::Class;

/// A handle on the thread that forecasts, which ends when the last clone is dropped.
///
/// It is no [`Queue`](queue::Queue), since the utilization must also fall when no request comes.
#[derive(Clone)]
pub struct Forecaster(Arc<Mutex<Inbox>>);

impl Forecaster {
    pub fn spawn(metrics: Arc<Metrics>, config: &Config) -> io::Result<Self> {
        let forecaster = Self(Arc::default());
        let inbox = Arc::downgrade(&forecaster.0);
        let (config, started) = (config.clone(), Timestamp::now());
        let mut upstreams = Upstreams::new(metrics, &config, Instant::now());
        thread::Builder::new().name("forecast".into()).spawn(move || {
            if let Some(LogTarget::File(path)) = config.request_log.map(|log| log.value)
                && let Err(error) =
                    queue::in_background(|| upstreams.restore(&path, &config.instance, started))
            {
                tracing::info!(
                    "the forecast starts empty: cannot read {}: {error}",
                    path.display()
                );
            }
            while let Some(received) = inbox.upgrade().map(|it| take(&mut *Self(it).inbox())) {
                upstreams.receive(received, Instant::now());
                if !upstreams.refit_next(Instant::now()) {
                    thread::sleep(POLL);
                }
            }
        })?;
        Ok(forecaster)
    }

    /// Applies a configuration, to the requests that are already kept too.
    pub fn configure(&self, config: &Config) {
        let config = Box::new(config.clone());
        self.inbox().config = Some(config);
    }

    /// The record's own time is the wall clock's, and a step of that would read as a change of load.
    pub(super) fn add(&self, record: &Record, row: Row, arrival: Instant) {
        let (upstream, class) = (record.upstream.clone(), record.slo.clone());
        let ended = Ended { upstream, class, model: model(record), row, arrival };
        let mut inbox = self.inbox();
        if inbox.ended.len() < MAX_REQUESTS {
            inbox.ended.push(ended);
        }
    }

    fn inbox(&self) -> MutexGuard<'_, Inbox> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// What waits for the thread, which holds the lock only to take it all.
#[derive(Default)]
struct Inbox {
    /// At most [`MAX_REQUESTS`]. No inference server ends that many between two visits.
    ended: Vec<Ended>,
    config: Option<Box<Config>>,
}

struct Ended {
    upstream: Arc<str>,
    class: Option<Arc<str>>,
    model: u64,
    row: Row,
    arrival: Instant,
}

/// The state of the thread.
struct Upstreams {
    metrics: Arc<Metrics>,
    /// Arrivals are counted from here, and those from the log are negative.
    start: Instant,
    classes: Vec<Arc<Class>>,
    /// One for each upstream of the current configuration.
    histories: BTreeMap<Arc<str>, History>,
}

impl Upstreams {
    fn new(metrics: Arc<Metrics>, config: &Config, start: Instant) -> Self {
        let mut upstreams =
            Self { metrics, start, classes: Vec::new(), histories: BTreeMap::new() };
        upstreams.configure(config);
        upstreams
    }

    fn configure(&mut self, config: &Config) {
        self.classes = config.classes.iter().cloned().collect();
        let mut before = take(&mut self.histories);
        for upstream in &config.upstreams {
            let origin = &upstream.origin.value;
            // Another address is another server, of which the old requests say nothing.
            let same = before.remove(&upstream.name).filter(|history| history.origin == *origin);
            let mut history = same.unwrap_or_else(|| History::new(origin.clone()));
            history.fitted = None;
            self.histories.insert(upstream.name.clone(), history);
        }
        for removed in before.keys() {
            self.metrics.set_forecast(removed, None);
            self.metrics.set_utilization(removed, None);
            self.metrics.set_headroom(removed, None);
        }
    }

    /// Takes this tap's requests from the end of its log, up to the time at which it `started`.
    fn restore(&mut self, log: &Path, instance: &Arc<str>, started: Timestamp) -> io::Result<()> {
        // Taps may share a log. A tap that is not in it may have been renamed, as a container is.
        let mut own = None;
        reader::tail(log, LOG_TAIL, |record| {
            if record.time < started && own.as_ref() != Some(instance) {
                own = record.instance;
            }
        })?;
        reader::tail(log, LOG_TAIL, |record| {
            if record.instance == own
                && record.time < started
                && let Some(history) = self.histories.get_mut(&record.upstream)
                && let Some(request) = request(&row(&record))
            {
                if !request.is_turned_away && history.restored_models.len() < MAX_MODELS {
                    history.restored_models.insert(model(&record));
                }
                history.note_version(record.engine_version);
                history.push(Kept { request, class: record.slo });
            }
        })?;
        // The time without a tap was no pause in the traffic, so it is cut out.
        for History { requests, turned_away, .. } in self.histories.values_mut() {
            let ends =
                requests.iter().map(|it| it.request.arrival + f64::from(it.request.duration));
            let end = ends.fold(f64::MIN, f64::max);
            requests.iter_mut().for_each(|kept| kept.request.arrival -= end);
            turned_away.iter_mut().for_each(|arrival| *arrival -= end);
        }
        Ok(())
    }

    fn receive(&mut self, inbox: Inbox, now: Instant) {
        if let Some(config) = inbox.config {
            self.configure(&config);
        }
        for (name, history) in &mut self.histories {
            history.note_facts(&self.metrics.facts(name));
        }
        for Ended { upstream, class, model, row, arrival } in inbox.ended {
            let Some(history) = self.histories.get_mut(&upstream) else { continue };
            history.recent.push_back((now, row));
            history.forget(now);
            if let Some(request) = request(&row) {
                if !request.is_turned_away {
                    history.note_model(model);
                }
                let arrival = arrival.duration_since(self.start).as_secs_f64();
                history.push(Kept { request: Request { arrival, ..request }, class });
            }
        }
        for (name, history) in &mut self.histories {
            history.forget(now);
            history.publish_load(name, &self.metrics, now);
        }
    }

    /// Makes the forecast that has been due for longest. Returns whether there was one.
    fn refit_next(&mut self, now: Instant) -> bool {
        let due = self.histories.iter_mut().filter(|(_, history)| history.is_due(now));
        let Some((name, history)) = due.min_by_key(|(_, it)| it.fitted.map(|fitted| fitted.at))
        else {
            return false;
        };
        let refit = || queue::in_background(|| history.refit(&self.classes));
        history.forecast = catch_unwind(AssertUnwindSafe(refit)).ok();
        if history.forecast.is_none() {
            self.metrics.count_fault(Fault::Panic);
        }
        history.fitted = Some(Fitted { at: now, kept: history.requests.len(), new: 0 });
        history.publish_load(name, &self.metrics, now);
        self.metrics.set_forecast(name, history.forecast.clone());
        true
    }
}

/// The newest requests of one upstream.
struct History {
    origin: Origin,
    limits: ReplicaLimits,
    engine_version: Option<Arc<str>>,
    /// The models of the requests from the log, until the first new answer.
    restored_models: BTreeSet<u64>,
    /// In the order in which they ended.
    requests: VecDeque<Kept>,
    /// Only their arrivals. They are kept apart, so that a flood of them pushes out no answer.
    turned_away: VecDeque<f64>,
    /// The requests of any kind that ended in the last minute, up to [`MAX_RECENT`].
    recent: VecDeque<(Instant, Row)>,
    forecast: Option<Forecast>,
    /// `None` if the forecast no longer applies.
    fitted: Option<Fitted>,
}

impl History {
    fn new(origin: Origin) -> Self {
        Self {
            origin,
            limits: ReplicaLimits::default(),
            engine_version: None,
            restored_models: BTreeSet::new(),
            requests: VecDeque::new(),
            turned_away: VecDeque::new(),
            recent: VecDeque::new(),
            forecast: None,
            fitted: None,
        }
    }

    fn note_facts(&mut self, facts: &ServerFacts) {
        let limit = |limit: Option<u64>| limit?.try_into().ok();
        let limits = ReplicaLimits { slots: limit(facts.slots), kv_tokens: limit(facts.kv_tokens) };
        if limits != self.limits {
            (self.limits, self.fitted) = (limits, None);
        }
        self.note_version(facts.engine_version.clone());
    }

    /// Another release may have another speed, so the requests of the one before are dropped.
    fn note_version(&mut self, version: Option<Arc<str>>) {
        let Some(version) = version else { return };
        if self.engine_version.replace(version.clone()).is_some_and(|old| old != version) {
            self.requests.clear();
            self.fitted = None;
        }
    }

    /// A restart may have come with another model, of which the log says nothing.
    fn note_model(&mut self, model: u64) {
        let restored = take(&mut self.restored_models);
        if !restored.is_empty() && !restored.contains(&model) {
            self.requests.clear();
            self.fitted = None;
        }
    }

    fn push(&mut self, kept: Kept) {
        if kept.request.is_turned_away {
            if self.turned_away.len() == MAX_TURNED_AWAY {
                self.turned_away.pop_front();
            }
            return self.turned_away.push_back(kept.request.arrival);
        }
        if self.requests.len() == MAX_REQUESTS {
            self.requests.pop_front();
        } else if self.requests.len() == self.requests.capacity() {
            // To double the capacity would overshoot the limit on memory.
            self.requests.reserve_exact(MAX_REQUESTS / 20);
        }
        self.requests.push_back(kept);
        if let Some(fitted) = &mut self.fitted {
            fitted.new += 1;
        }
    }

    fn forget(&mut self, now: Instant) {
        while let Some(&(ended, _)) = self.recent.front()
            && (now - ended > MINUTE || self.recent.len() > MAX_RECENT)
        {
            self.recent.pop_front();
        }
    }

    fn is_due(&self, now: Instant) -> bool {
        let Some(Fitted { at, kept, new }) = self.fitted else { return true };
        // To find too few requests costs little, and a short history soon says much more.
        let reason = self.forecast.as_ref().and_then(|forecast| forecast.unknown);
        let is_urgent = reason == Some(Unknown::TooFewRequests) || new >= kept;
        new > 0 && now >= at + if is_urgent { POLL } else { INTERVAL }
    }

    /// Judges by today's classes. The requests of one that is gone fall to the default class.
    fn refit(&self, classes: &[Arc<Class>]) -> Forecast {
        let named = |name: &str| classes.iter().position(|class| &*class.name == name);
        let request = |Kept { request, class }: &Kept| {
            let class = class.as_deref().and_then(named).or_else(|| named(Class::DEFAULT_NAME));
            Request { class: class.unwrap_or_default() as u16, ..*request }
        };
        let goal =
            |class: &Arc<Class>| Goal { objectives: Some(class.objectives), target: class.target };
        let goals: Vec<_> = classes.iter().map(goal).collect();
        let turned_away =
            |&arrival| Request { arrival, is_turned_away: true, ..Request::default() };
        let requests = self.requests.iter().map(request);
        let requests = requests.chain(self.turned_away.iter().map(turned_away)).collect();
        // Live, the present load is the last minute's, and `publish_load` gives the headroom.
        Forecast { headroom: None, ..forecast::for_replica(requests, &goals, self.limits) }
    }

    fn publish_load(&self, name: &str, metrics: &Metrics, now: Instant) {
        let rows = self.recent.iter().map(|(_, row)| row);
        let forecast = self.forecast.as_ref();
        let load = forecast.and_then(|it| it.load(metrics.arrival_rate(name, now), rows));
        // Without an estimate, `low` stays near the load seen, and any replica would look busy.
        let has_estimate = forecast.is_some_and(|it| it.requests_per_second.is_some());
        metrics.set_utilization(name, load.filter(|_| has_estimate));
        metrics.set_headroom(name, load.filter(|&load| load > 0.0).map(f64::recip));
    }
}

#[derive(Clone, Copy)]
struct Fitted {
    at: Instant,
    /// The number of requests that were kept then, and of those that came since.
    kept: usize,
    new: usize,
}

/// A request is kept with the name of its class, since a reload may renumber the classes.
struct Kept {
    request: Request,
    class: Option<Arc<str>>,
}

fn request(row: &Row) -> Option<Request> {
    Request::from_row(row).or_else(|| Request::turned_away(row))
}

/// A hash of the model's name, which costs a request no copy.
fn model(record: &Record) -> u64 {
    xxh3_64(record.model.as_deref().unwrap_or_default().as_bytes())
}

fn row(record: &Record) -> Row {
    Row::new(record, record.verdict, NameIds::default())
}

const _: () = assert!(MAX_REQUESTS * size_of::<Kept>() < 1200 << 10);

/// The time from one forecast for an upstream to the next.
const INTERVAL: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_secs(1);
const MAX_MODELS: usize = 1000;
const MINUTE: Duration = Duration::from_secs(60);
/// Enough for a mean. With the one that is pushed before the oldest goes, it fills a deque exactly.
const MAX_RECENT: usize = 2047;
const MAX_TURNED_AWAY: usize = 8192;
/// The bytes of about [`MAX_REQUESTS`] lines.
const LOG_TAIL: u64 = 32 << 20;

#[cfg(test)]
mod tests;

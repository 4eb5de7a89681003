//! Keeps each upstream's newest requests, and forecasts from them on a thread of its own.

use std::collections::{BTreeMap, VecDeque};
use std::mem::take;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};
use std::{io, thread};

use crate::analysis::capacity::{NameIds, Row};
use crate::analysis::forecast::{
    self, Forecast, Goal, MAX_REQUESTS, ReplicaLimits, Request, Unknown,
};
use crate::base::queue;
use crate::config::{Config, Origin};
use crate::export::metrics::Metrics;
use crate::meter::record::{Fault, Record};
use crate::meter::slo::Class;

/// A handle on the thread that forecasts, which ends when the last clone is dropped.
///
/// It is no [`Queue`](queue::Queue), since a forecast can fall due when no request comes.
#[derive(Clone)]
pub struct Forecaster(Arc<Mutex<Inbox>>);

/// This is what waits for the thread, which holds the lock only to take it all.
#[derive(Default)]
struct Inbox {
    /// Each with the name of its upstream. At most [`MAX_REQUESTS`] wait, and no inference server
    /// ends that many between two visits of the thread.
    requests: Vec<(Arc<str>, Kept)>,
    config: Option<Box<Config>>,
}

impl Forecaster {
    pub fn spawn(metrics: Arc<Metrics>, config: &Config) -> io::Result<Self> {
        let forecaster = Self(Arc::default());
        forecaster.configure(config);
        let inbox = Arc::downgrade(&forecaster.0);
        thread::Builder::new().name("forecast".into()).spawn(move || run(&inbox, metrics))?;
        Ok(forecaster)
    }

    /// Applies a configuration, to the requests that are already kept too.
    pub fn configure(&self, config: &Config) {
        let config = Box::new(config.clone());
        self.inbox().config = Some(config);
    }

    pub(super) fn add(&self, record: &Record) {
        let row = Row::new(record, record.verdict, NameIds::default());
        let Some(request) = Request::from_row(&row) else { return };
        let mut inbox = self.inbox();
        if inbox.requests.len() < MAX_REQUESTS {
            let kept = Kept { request, class: record.slo.clone() };
            inbox.requests.push((record.upstream.clone(), kept));
        }
    }

    fn inbox(&self) -> MutexGuard<'_, Inbox> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn run(inbox: &Weak<Mutex<Inbox>>, metrics: Arc<Metrics>) {
    queue::give_way();
    let mut upstreams = Upstreams::new(metrics);
    while let Some(received) = inbox.upgrade().map(|it| take(&mut *Forecaster(it).inbox())) {
        upstreams.receive(received, Instant::now());
        if !upstreams.refit_next(Instant::now()) {
            thread::sleep(POLL);
        }
    }
}

/// This is the state of the thread.
struct Upstreams {
    metrics: Arc<Metrics>,
    classes: Vec<Arc<Class>>,
    /// One for each upstream of the current configuration.
    histories: BTreeMap<Arc<str>, History>,
}

impl Upstreams {
    fn new(metrics: Arc<Metrics>) -> Self {
        Self { metrics, classes: Vec::new(), histories: BTreeMap::new() }
    }

    fn receive(&mut self, inbox: Inbox, now: Instant) {
        if let Some(config) = inbox.config {
            self.configure(&config, now);
        }
        for (upstream, kept) in inbox.requests {
            if let Some(history) = self.histories.get_mut(&upstream) {
                history.push(kept);
            }
        }
    }

    fn configure(&mut self, config: &Config, now: Instant) {
        self.classes = config.classes.iter().cloned().collect();
        let mut before = take(&mut self.histories);
        for upstream in &config.upstreams {
            let origin = upstream.origin.value.clone();
            // Another address is another server, of which the old requests say nothing.
            let same = before.remove(&upstream.name).filter(|history| history.origin == origin);
            let requests = same.map(|history| history.requests).unwrap_or_default();
            let history =
                History { origin, limits: upstream.limits, requests, has_news: true, due: now };
            self.histories.insert(upstream.name.clone(), history);
        }
        for removed in before.keys() {
            self.metrics.set_forecast(removed, None);
        }
    }

    /// Makes the forecast that has been due for longest. Returns whether there was one.
    fn refit_next(&mut self, now: Instant) -> bool {
        let due = self.histories.iter_mut().filter(|(_, it)| it.has_news && it.due <= now);
        let Some((name, history)) = due.min_by_key(|(_, it)| it.due) else { return false };
        let forecast = catch_unwind(AssertUnwindSafe(|| history.forecast(&self.classes))).ok();
        if forecast.is_none() {
            self.metrics.count_fault(Fault::Panic);
        }
        // To find too few requests costs little, so the first forecast need not wait.
        let has_too_few = forecast == Some(Unknown::TooFewRequests.into());
        history.due = now + if has_too_few { POLL } else { INTERVAL };
        history.has_news = false;
        self.metrics.set_forecast(name, forecast);
        true
    }
}

/// A history holds the newest requests of one upstream.
struct History {
    origin: Origin,
    limits: ReplicaLimits,
    /// In the order in which they ended.
    requests: VecDeque<Kept>,
    /// Whether anything has changed since the last forecast.
    has_news: bool,
    due: Instant,
}

impl History {
    fn push(&mut self, kept: Kept) {
        if self.requests.len() == MAX_REQUESTS {
            self.requests.pop_front();
        } else if self.requests.len() == self.requests.capacity() {
            // To double the capacity would overshoot the limit on memory.
            self.requests.reserve_exact(MAX_REQUESTS / 20);
        }
        self.requests.push_back(kept);
        self.has_news = true;
    }

    /// Judges by today's classes. The requests of one that is gone fall to the default class.
    fn forecast(&self, classes: &[Arc<Class>]) -> Forecast {
        let named = |name: &str| classes.iter().position(|class| &*class.name == name);
        let request = |Kept { request, class }: &Kept| {
            let class = class.as_deref().and_then(named).or_else(|| named(Class::DEFAULT_NAME));
            Request { class: class.unwrap_or_default() as u16, ..*request }
        };
        let goal =
            |class: &Arc<Class>| Goal { objectives: Some(class.objectives), target: class.target };
        let goals: Vec<_> = classes.iter().map(goal).collect();
        forecast::for_replica(self.requests.iter().map(request).collect(), &goals, self.limits)
    }
}

/// A request is kept with the name of its class, since a reload may renumber the classes.
struct Kept {
    request: Request,
    class: Option<Arc<str>>,
}

const _: () = assert!(MAX_REQUESTS * size_of::<Kept>() < 1200 << 10);

/// The time from one forecast for an upstream to the next.
const INTERVAL: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_secs(1);

#[cfg(test)]
mod tests;

//! One metered request, from its start to its record, over HTTP or on a WebSocket.
//!
//! It is shown heads, bytes and times, and knows nothing of sockets, pools or hyper's bodies.
//! Whatever the meter does with those bytes, a panic included, stays in here.

mod labels;
mod recorder;
mod rules;
#[cfg(test)]
pub(super) mod tests;
mod trace;

use std::cell::{RefCell, RefMut};
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hyper::http::{HeaderMap, request, response};
use jiff::Timestamp;
use serde::Serialize;

pub(super) use labels::ClientValues;
pub(super) use recorder::Recorder;
pub(super) use rules::Rules;

use super::discovery::{Known, Server};
use super::local::Registration;
use super::stopwatch::Stopwatch;
use super::worker::ThreadState;
use crate::export::metrics::{OpenRequests, RequestMetrics, Updates};
use crate::meter::lifecycle::DISCARD_TIME;
use crate::meter::record::{Fault, Operation, Phase, Progress, Seconds, Verdict, name_from};
use crate::meter::slo::Class;
use crate::meter::wire::{Envelope, Item, Route};
use crate::meter::{Context, Ending, Keep, Meter, Metered, Moment, Observer};
use labels::{BodyState, first_value, non_empty};
use recorder::Unrecorded;
use rules::Unmetered;
use trace::Sampling;

/// A request of which nothing is counted yet. On a WebSocket, any message may turn out to be one.
pub(super) struct Draft(Rc<RefCell<Observation>>);

impl Draft {
    /// Returns `None` if the request is not metered.
    pub(super) fn of_http(
        head: &request::Parts,
        server: &Server,
        rules: &Arc<Rules>,
        recorder: &Recorder,
        stopwatch: &Rc<Stopwatch>,
    ) -> Option<Self> {
        let route = rules.route(&head.method, head.uri.path());
        if matches!(route, Err(Unmetered::UnknownPath)) {
            recorder.metrics.count_unmetered_post(&server.endpoint.config.name);
        }
        let (route, headers) = (route.ok()?, &head.headers);
        let client_values = ClientValues::new(headers, rules);
        Some(Self::new(
            route,
            Source { server, rules, headers, client_values, stopwatch },
            recorder,
            true,
        ))
    }

    /// `is_countable` says whether a tokenizer could count its text.
    pub(super) fn new(
        route: Route,
        source: Source<'_>,
        recorder: &Recorder,
        is_countable: bool,
    ) -> Self {
        let Source { server, rules, headers, client_values, stopwatch } = source;
        let known = server.known();
        let header = |name: &str| non_empty(headers, name);
        let keeps_text = is_countable && rules.has_tokenizer(&known);
        let text_budget = keeps_text.then_some(recorder.text_budget());
        let mut meter = Meter::new(route, &header, recorder.decoder_budgets(), text_budget);
        meter.served_by(known.facts.clone());
        if let Some(fields) = &rules.fields {
            meter.look_for(fields.clone());
        }
        let (sampling, trace_id) = Sampling::start(headers, rules.span_share);
        Self(Rc::new(RefCell::new(Observation {
            meter,
            metrics: None,
            rules: rules.clone(),
            server: known,
            context: Context {
                time: Timestamp::UNIX_EPOCH,
                instance: rules.instance.clone(),
                upstream: server.endpoint.config.name.clone(),
                labels: Default::default(),
                in_flight_at_start: 0,
                waiting_at_start: 0,
                request_id: header("x-request-id").map(|id| name_from(id).into()),
                upstream_request_id: None,
                trace_id,
            },
            sampling,
            client_values,
            class: Classification::AwaitingBody { response_head_at: None },
            stopwatch: stopwatch.clone(),
            origin: None,
            early_read_wait: Duration::ZERO,
            has_panicked: false,
        })))
    }

    pub(super) fn read_request(&self, bytes: &[u8]) {
        self.0.borrow_mut().read_request(bytes);
    }

    pub(super) fn open(self, thread: &ThreadState, now: Instant) -> Observed {
        let observed = Observed(thread.requests.register(self.0));
        let mut observation = observed.get();
        // The tap may have read the request late.
        let time = Timestamp::now();
        observation.context.time =
            time.checked_sub(observation.arrival().elapsed()).unwrap_or(time);
        observation.count_start_if_inference(&thread.proxy.recorder, now);
        drop(observation);
        observed
    }

    /// Opens a request that began at `origin` on a WebSocket, and whose message has been read.
    pub(super) fn open_on_websocket(
        self,
        thread: &ThreadState,
        origin: Moment,
        upstream_request_id: Option<Box<str>>,
        now: Instant,
    ) -> Observed {
        self.0.borrow_mut().origin = Some(Box::new(origin));
        let observed = self.open(thread, now);
        let mut observation = observed.get();
        observation.context.upstream_request_id = upstream_request_id;
        observation.meter.accept_on_websocket();
        observation.request_end(now);
        drop(observation);
        observed
    }
}

/// What a request takes from the head that brought it, or that opened its WebSocket.
pub(super) struct Source<'a> {
    pub(super) server: &'a Server,
    pub(super) rules: &'a Arc<Rules>,
    pub(super) headers: &'a HeaderMap,
    pub(super) client_values: ClientValues,
    pub(super) stopwatch: &'a Rc<Stopwatch>,
}

/// An open request, which its thread's tick judges and a listing shows.
pub(super) struct Observed(Registration<RefCell<Observation>>);

impl Observed {
    pub(super) fn get(&self) -> RefMut<'_, Observation> {
        self.0.borrow_mut()
    }

    /// Records the request.
    pub(super) fn finish(self, recorder: &Recorder, now: Instant) {
        if let Some(observation) = self.0.into_inner() {
            observation.into_inner().finish(recorder, now);
        }
    }
}

/// A request's meter, its class and its part in the metrics.
///
/// The moments that it is given are those of its stopwatch, which may have started before it.
pub(super) struct Observation {
    meter: Box<Meter>,
    /// `None` until the request shows that it is inference. On some paths its body must.
    metrics: Option<RequestMetrics>,
    rules: Arc<Rules>,
    server: Arc<Known>,
    context: Context,
    sampling: Sampling,
    client_values: ClientValues,
    class: Classification,
    stopwatch: Rc<Stopwatch>,
    /// When a request on a WebSocket began. One over HTTP begins with its stopwatch.
    origin: Option<Box<Moment>>,
    /// How long a stream's first output was held up by a client that did not read.
    early_read_wait: Duration,
    /// After a panic the meter is shown no more bytes.
    has_panicked: bool,
}

enum Classification {
    /// The class needs the model, which may be anywhere in the request's body.
    AwaitingBody {
        response_head_at: Option<Duration>,
    },
    Chosen(Arc<Class>),
}

impl Observation {
    pub(super) fn arrival(&self) -> Instant {
        self.stopwatch.start()
            + self.origin.as_ref().map_or(Duration::ZERO, |origin| origin.elapsed)
    }

    pub(super) fn request_bytes(&mut self, bytes: &[u8], recorder: &Recorder, now: Instant) {
        self.read_request(bytes);
        self.count_start_if_inference(recorder, now);
    }

    fn read_request(&mut self, bytes: &[u8]) {
        if self.has_panicked {
            return;
        }
        self.catch_panic(Moment::default(), |meter, metrics| {
            #[cfg(test)]
            tests::panic_at_mark(bytes);
            meter.request_bytes(bytes, metrics);
        });
        self.client_values.take_fields(&mut self.meter, &self.rules);
    }

    /// Whether the request has shown that it is inference. If not, nothing of it is counted.
    pub(super) fn is_inference(&self) -> bool {
        self.metrics.is_some()
    }

    /// The request's body has been read, as far as it ever will be.
    pub(super) fn request_end(&mut self, now: Instant) {
        let tokenizer = self.rules.tokenizer(&self.server, self.meter.request().model());
        let keep = tokenizer.map_or(Keep::Nothing, |(_, keep)| keep);
        self.catch_panic(Moment::default(), |meter, _| meter.request_end(keep));
        self.classify();
        self.update_phase(now);
    }

    pub(super) fn response_head(&mut self, at: Moment, head: &response::Parts, now: Instant) {
        let at = self.own(at);
        if let Classification::AwaitingBody { response_head_at } = &mut self.class {
            *response_head_at = Some(at.elapsed);
        }
        self.context.upstream_request_id = upstream_request_id(&head.headers);
        let header = |name: &str| first_value(&head.headers, name);
        self.catch_panic(at, |meter, metrics| {
            meter.response_head(at, head.status.as_u16(), &header, metrics);
            let headers = head.headers.iter();
            meter.response_times(headers.map(|(name, value)| (name.as_str(), value.as_bytes())));
        });
        self.update_phase(now);
    }

    pub(super) fn response_bytes(&mut self, at: Moment, bytes: &[u8], now: Instant) -> Metered {
        if self.has_panicked {
            return Metered::Wholly;
        }
        let at = self.own_before_output(at);
        let metered = self.catch_panic(at, |meter, metrics| {
            #[cfg(test)]
            tests::panic_at_mark(bytes);
            meter.response_bytes(at, bytes, metrics);
            meter.metered()
        });
        self.update_phase(now);
        metered.unwrap_or(Metered::Wholly)
    }

    /// Takes the response's id and model, where the request has none of its own.
    pub(super) fn name_response(&mut self, envelope: &Envelope) {
        if self.context.request_id.is_none() {
            self.context.request_id = envelope.response_id.as_deref().map(Box::from);
        }
        if let Some(model) = &envelope.model {
            self.meter.suggest_model(model);
        }
    }

    pub(super) fn response_item(&mut self, at: Moment, item: Item<'_>, now: Instant) {
        if !self.has_panicked {
            let at = self.own_before_output(at);
            self.catch_panic(at, |meter, metrics| meter.response_item(at, item, metrics));
            self.update_phase(now);
        }
    }

    /// The server has refused the request, as it would over HTTP with this status.
    pub(super) fn refuse(&mut self, at: Moment, status: u16) {
        let at = self.own(at);
        self.catch_panic(at, |meter, metrics| meter.response_head(at, status, &|_| None, metrics));
    }

    /// Ends a response of which nothing more can be read.
    pub(super) fn end_unreadable(&mut self, at: Moment, fault: Fault) {
        let own = self.own(at);
        self.catch_panic(own, |meter, metrics| meter.stop_reading(own, fault, metrics));
        self.response_end(at, Ending::Clean);
    }

    pub(super) fn response_end(&mut self, at: Moment, ending: Ending) {
        let at = self.own(at);
        self.catch_panic(at, |meter, metrics| meter.response_end(at, ending, metrics));
    }

    pub(super) fn never_sent(&mut self) {
        self.meter.never_sent();
    }

    /// Whether the request's API has streams at all.
    pub(super) fn may_stream(&self) -> bool {
        self.meter.request().operation().generates()
    }

    pub(super) fn is_streamed(&self) -> bool {
        self.meter.phase() != Phase::Unstreamed
    }

    pub(super) fn has_output(&self) -> bool {
        self.meter.has_output()
    }

    /// Whether the answer has had its terminal event, so that no later byte can change the record.
    pub(super) fn is_answer_over(&self) -> bool {
        self.meter.is_over()
    }

    /// Publishes the open request's progress, and any verdict that has become certain.
    pub(super) fn tick(&mut self, now: Instant, batch: &mut Updates<'_>, open: &mut OpenRequests) {
        if !self.is_inference() {
            return;
        }
        let at = self.own(self.stopwatch.metered_until(now));
        self.classify_if_overdue(at);
        let progress: Progress =
            self.catch_panic(at, |meter, _| meter.progress(at)).unwrap_or_default();
        if let Some(verdict) = progress.verdict {
            self.sampling.take_verdict(verdict, &mut self.context.trace_id);
            // Bytes that wait unread must not contradict the verdict.
            self.stopwatch.advance_to(now);
        }
        let labels = match &self.class {
            Classification::Chosen(class) => {
                Some(self.client_values.for_metrics(&self.meter, class))
            }
            Classification::AwaitingBody { .. } => None,
        };
        if let Some(metrics) = &mut self.metrics {
            batch.update(metrics, labels.as_ref(), self.meter.model(), &progress, open);
        }
    }

    /// Describes the request as it is now, but with the age that it had at `asked`, so that a list can
    /// give all ages as of one time. Looking changes nothing in its metering.
    pub(super) fn describe(&self, asked: Instant) -> OpenRequest {
        let at = self.own(self.stopwatch.metered_until(asked));
        let age = asked.saturating_duration_since(self.arrival());
        let Self { meter, context, .. } = self;
        let class = match &self.class {
            Classification::Chosen(class) => class.clone(),
            Classification::AwaitingBody { .. } => self.select_class(BodyState::Read),
        };
        let values = self.client_values.for_metrics(meter, &class).custom.iter().cloned();
        let looking = AssertUnwindSafe(|| (meter.peek(at), meter.overrun(at)));
        let (progress, overrun) = catch_unwind(looking).unwrap_or_default();
        let objectives = class.objectives;
        let is_in_time = |bound: Option<Duration>| bound.is_some() && progress.verdict.is_none();
        let is_excused = match (meter.phase(), objectives.max_gap) {
            (Phase::Waiting, _) => is_in_time(objectives.ttft_bound(0).or(objectives.e2e)),
            (Phase::Streaming, Some(limit)) => progress.silence <= limit,
            (Phase::Streaming, None) => is_in_time(objectives.e2e),
            (Phase::Unstreamed, _) => false,
        };
        OpenRequest {
            request_id: context.request_id.clone().or_else(|| meter.response_id().map(Box::from)),
            upstream_request_id: context.upstream_request_id.clone(),
            trace_id: context.trace_id.clone(),
            upstream: context.upstream.clone(),
            model: meter.model().unwrap_or("unknown").into(),
            slo: class.name.clone(),
            labels: self.rules.labels.names().cloned().zip(values).collect(),
            phase: meter.phase(),
            age_seconds: Seconds(age),
            silence_seconds: Seconds(progress.silence.min(age)),
            request_bytes: meter.request().body_bytes(),
            output_tokens: progress.output_tokens,
            in_flight_at_start: context.in_flight_at_start,
            waiting_at_start: context.waiting_at_start,
            verdict: progress.verdict,
            measured_seconds: overrun.map(|overrun| Seconds(overrun.measured)),
            limit_seconds: overrun.map(|overrun| Seconds(overrun.limit)),
            operation: meter.request().operation(),
            expects_stream: meter.request().expects_stream(),
            ttft: progress.ttft,
            max_gap: meter.longest_gap(),
            max_output: meter.request().max_tokens(),
            is_excused,
        }
    }

    /// Counts the request's outcome, and leaves the rest to the recorder.
    fn finish(mut self, recorder: &Recorder, now: Instant) {
        if !self.is_inference() {
            return recorder.metrics.count_unmetered_post(&self.context.upstream);
        }
        let (class, arrival) = (self.classify(), self.arrival());
        let Self {
            mut meter, metrics, rules, server, mut context, sampling, client_values, ..
        } = self;
        let Some(mut metrics) = metrics else { return };
        let finishing = AssertUnwindSafe(|| {
            recorder.finish_reason_senders.consult(&context.upstream, &mut meter);
            let ended = meter.end(class.objectives);
            metrics.end(&client_values.for_metrics(ended.meter(), &class), ended.outcome(), now);
            context.labels = client_values.for_record(&rules);
            let tokenizer = rules.tokenizer(&server, ended.request().model());
            let request = Unrecorded { ended, class, context, arrival, sampling, metrics };
            recorder.record(request, tokenizer.map(|(tokenizer, _)| tokenizer), now);
        });
        if catch_unwind(finishing).is_err() {
            recorder.metrics.count_fault(Fault::Panic);
        }
    }

    /// Turns a moment of the stopwatch into one of this request.
    ///
    /// Until a stream's first output, a client that does not read delays it as a slow upload would,
    /// so that wait is booked as one.
    fn own(&self, at: Moment) -> Moment {
        let at = self.origin.as_ref().map_or(at, |origin| at.since(**origin));
        if at.read_wait.is_zero() {
            return at;
        }
        let is_waiting = self.meter.phase() == Phase::Waiting;
        let early = if is_waiting { at.read_wait } else { self.early_read_wait.min(at.read_wait) };
        Moment { upload_wait: at.upload_wait + early, read_wait: at.read_wait - early, ..at }
    }

    /// Like [`Self::own`], for bytes that may hold the first output.
    fn own_before_output(&mut self, at: Moment) -> Moment {
        let own = self.own(at);
        if !at.read_wait.is_zero() {
            self.early_read_wait = own.upload_wait.saturating_sub(at.upload_wait);
        }
        own
    }

    fn count_start_if_inference(&mut self, recorder: &Recorder, now: Instant) {
        if self.metrics.is_none() && self.meter.request().is_inference() {
            let metrics = recorder.metrics.start(&self.context.upstream, now);
            self.context.in_flight_at_start = metrics.in_flight_at_start();
            self.context.waiting_at_start = metrics.waiting_at_start();
            self.metrics = Some(metrics);
            self.update_phase(now);
        }
    }

    fn update_phase(&mut self, now: Instant) {
        if let Some(metrics) = &mut self.metrics {
            metrics.set_phase(self.meter.phase(), now);
        }
    }

    /// Returns the request's class, which is chosen now if it has none yet.
    fn classify(&mut self) -> Arc<Class> {
        if let Classification::Chosen(class) = &self.class {
            return class.clone();
        }
        let class = self.select_class(BodyState::Read);
        self.meter.classify(class.objectives);
        self.class = Classification::Chosen(class.clone());
        class
    }

    /// Stops waiting for a body whose end may never come.
    fn classify_if_overdue(&mut self, at: Moment) {
        match self.class {
            Classification::Chosen(_) => {}
            Classification::AwaitingBody { response_head_at: Some(head_at) } => {
                if at.elapsed > head_at + DISCARD_TIME {
                    self.classify();
                }
            }
            // A hung upstream never reads the body. So once the deadline of the class without a
            // model has passed, use that class and count the miss.
            Classification::AwaitingBody { response_head_at: None } => {
                let class = self.select_class(BodyState::Stuck);
                let is_overdue = self
                    .catch_panic(at, |meter, _| meter.classify_if_overdue(class.objectives, at));
                if is_overdue == Some(true) {
                    self.class = Classification::Chosen(class);
                }
            }
        }
    }

    fn select_class(&self, body: BodyState) -> Arc<Class> {
        let request = self.meter.request();
        self.client_values.select_class(&self.rules, &self.context.upstream, request, body).clone()
    }

    /// Runs the meter. If it panics, the response counts as unreadable and traffic goes on.
    fn catch_panic<T>(
        &mut self,
        at: Moment,
        work: impl FnOnce(&mut Meter, &mut Option<RequestMetrics>) -> T,
    ) -> Option<T> {
        let result = catch_unwind(AssertUnwindSafe(|| work(&mut self.meter, &mut self.metrics)));
        if result.is_err() && !self.has_panicked {
            self.has_panicked = true;
            let giving_up = || self.meter.stop_reading(at, Fault::Panic, &mut self.metrics);
            _ = catch_unwind(AssertUnwindSafe(giving_up));
        }
        result.ok()
    }
}

impl Observer for Option<RequestMetrics> {
    fn gap(&mut self, gap: Duration) {
        if let Some(metrics) = self {
            metrics.gap(gap);
        }
    }

    fn fault(&mut self, fault: Fault) {
        if let Some(metrics) = self {
            metrics.metrics().count_fault(fault);
        }
    }
}

/// An open request at one moment. A field that the request log has too means the same here.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct OpenRequest {
    pub request_id: Option<Box<str>>,
    pub upstream_request_id: Option<Box<str>>,
    pub trace_id: Option<Box<str>>,
    pub upstream: Arc<str>,
    pub model: String,
    /// The class can still change until the request's body has ended.
    pub slo: Arc<str>,
    pub labels: BTreeMap<Arc<str>, Option<String>>,
    pub phase: Phase,
    pub age_seconds: Seconds,
    /// How long the next output has been awaited, not counting time spent waiting for the client.
    pub silence_seconds: Seconds,
    pub request_bytes: u64,
    pub output_tokens: u64,
    pub in_flight_at_start: u64,
    pub waiting_at_start: u64,
    /// `None` until it is certain.
    pub verdict: Option<Verdict>,
    /// The measure that the verdict is about, so far.
    pub measured_seconds: Option<Seconds>,
    /// The limit on that measure for this request.
    pub limit_seconds: Option<Seconds>,
    #[serde(skip)]
    pub operation: Operation,
    #[serde(skip)]
    pub expects_stream: bool,
    /// The time to its first output, once a stream has had one.
    #[serde(skip)]
    pub ttft: Option<Duration>,
    /// The longest time between two outputs so far.
    #[serde(skip)]
    pub max_gap: Duration,
    #[serde(skip)]
    pub max_output: Option<u64>,
    /// Whether it is a stream whose objectives still allow its silence.
    #[serde(skip)]
    pub is_excused: bool,
}

impl OpenRequest {
    /// The length of the text in it that the client or the server chose.
    pub fn text_bytes(&self) -> usize {
        let ids = self.request_id.iter().chain(&self.upstream_request_id).map(|id| id.len());
        let labels = self.labels.values().flatten().map(String::len);
        self.model.len() + ids.chain(labels).sum::<usize>()
    }
}

pub(super) fn upstream_request_id(headers: &HeaderMap) -> Option<Box<str>> {
    let id = REQUEST_ID_HEADERS.iter().find_map(|name| non_empty(headers, name))?;
    Some(name_from(id).into())
}

/// The response headers in which servers give their own id for a request. The first one counts.
const REQUEST_ID_HEADERS: [&str; 5] =
    ["x-request-id", "request-id", "x-amzn-requestid", "apim-request-id", "mistral-correlation-id"];

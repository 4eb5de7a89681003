//! The metering of one request, from its head to its record.
//!
//! Whatever the meter does with the bytes that it is shown, a panic included, stays in here.

mod describe;
mod socket;
#[cfg(test)]
pub(super) mod tests;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hyper::http::{HeaderMap, request, response};
use jiff::Timestamp;

use super::labels::{ClientValues, Upload, first_value, non_empty};
use super::recorder::{Recorder, Unrecorded};
use super::settings::{Settings, Unmetered};
use super::trace::Sampling;
use crate::export::metrics::{Batch, OpenRequests, RequestMetrics};
use crate::meter::lifecycle::DISCARD_TIME;
use crate::meter::record::{Fault, Phase, Progress, name_from};
use crate::meter::slo::Class;
use crate::meter::wire::Route;
use crate::meter::{Context, Ending, Keep, Meter, Metered, Moment, Observer};

/// One metered request: its meter, its class and its part in the metrics.
pub struct Observation {
    meter: Meter,
    /// This is `None` until the request shows that it is inference. On some paths its body must.
    metrics: Option<RequestMetrics>,
    settings: Arc<Settings>,
    context: Context,
    sampling: Sampling,
    client_values: ClientValues,
    class: Classification,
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
    /// Starts to observe a request whose head came at `arrived`. Returns `None` if it is not metered.
    pub fn start(
        recorder: &Recorder,
        settings: &Arc<Settings>,
        upstream: &Arc<str>,
        head: &request::Parts,
        arrived: Instant,
    ) -> Option<Box<Self>> {
        let route = settings.route(&head.method, head.uri.path());
        if matches!(route, Err(Unmetered::UnknownPath)) {
            recorder.metrics.count_unmetered_post(upstream);
        }
        let route = route.ok()?;
        let keeps_text = settings.has_tokenizers();
        let mut observation =
            Self::new(route, recorder, settings, upstream, &head.headers, keeps_text);
        // The tap may have read the head late.
        let time = &mut observation.context.time;
        *time = time.checked_sub(arrived.elapsed()).unwrap_or(*time);
        observation.count_start_if_inference(recorder, arrived);
        Some(observation)
    }

    /// Makes an observation whose start is not counted yet.
    pub(super) fn new(
        route: Route,
        recorder: &Recorder,
        settings: &Arc<Settings>,
        upstream: &Arc<str>,
        headers: &HeaderMap,
        keeps_text: bool,
    ) -> Box<Self> {
        let header = |name: &str| non_empty(headers, name);
        let text_budget = keeps_text.then_some(&recorder.text_budget);
        let (sampling, trace_id) = Sampling::start(headers, settings.span_share);
        let mut observation = Box::new(Self {
            meter: Meter::new(route, &header, &recorder.decoder_budgets, text_budget),
            context: Context {
                time: Timestamp::now(),
                instance: settings.instance.clone(),
                upstream: upstream.clone(),
                labels: Default::default(),
                in_flight_at_start: 0,
                waiting_at_start: 0,
                request_id: header("x-request-id").map(|id| name_from(id).into()),
                upstream_request_id: None,
                trace_id,
            },
            sampling,
            metrics: None,
            settings: settings.clone(),
            client_values: ClientValues::new(headers, settings),
            class: Classification::AwaitingBody { response_head_at: None },
            has_panicked: false,
        });
        if let Some(fields) = &settings.fields {
            observation.meter.look_for(fields.clone());
        }
        observation
    }

    pub fn request_bytes(&mut self, bytes: &[u8], recorder: &Recorder, now: Instant) {
        self.read_request(bytes);
        self.count_start_if_inference(recorder, now);
    }

    /// Reads a piece of the request, without counting its start.
    pub(super) fn read_request(&mut self, bytes: &[u8]) {
        if self.has_panicked {
            return;
        }
        self.catch_panic(Moment::default(), |meter, metrics| {
            #[cfg(test)]
            tests::panic_at_mark(bytes);
            meter.request_bytes(bytes, metrics);
        });
        self.client_values.take_fields(&mut self.meter, &self.settings);
    }

    /// Whether the request has shown that it is inference. If not, nothing of it is counted.
    pub fn is_inference(&self) -> bool {
        self.metrics.is_some()
    }

    /// Drops a request whose body has not shown it to be inference.
    pub fn dismiss(self: Box<Self>, recorder: &Recorder) {
        recorder.metrics.count_unmetered_post(&self.context.upstream);
    }

    /// The request's body has been read, as far as it ever will be.
    pub fn request_end(&mut self, now: Instant) {
        let tokenizer = self.settings.tokenizer(self.meter.request().model());
        let keep = tokenizer.map_or(Keep::Nothing, |(_, keep)| keep);
        self.catch_panic(Moment::default(), |meter, _| meter.request_end(keep));
        self.classify();
        self.update_phase(now);
    }

    pub fn response_head(&mut self, at: Moment, head: &response::Parts, now: Instant) {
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

    pub fn response_bytes(&mut self, at: Moment, bytes: &[u8], now: Instant) -> Metered {
        if self.has_panicked {
            return Metered::Wholly;
        }
        let metered = self.catch_panic(at, |meter, metrics| {
            #[cfg(test)]
            tests::panic_at_mark(bytes);
            meter.response_bytes(at, bytes, metrics);
            meter.metered()
        });
        self.update_phase(now);
        metered.unwrap_or(Metered::Wholly)
    }

    pub fn response_end(&mut self, at: Moment, ending: Ending) {
        self.catch_panic(at, |meter, metrics| meter.response_end(at, ending, metrics));
    }

    pub fn never_sent(&mut self) {
        self.meter.never_sent();
    }

    /// Whether the request's API has streams at all.
    pub fn may_stream(&self) -> bool {
        self.meter.request().operation().generates()
    }

    pub fn is_streamed(&self) -> bool {
        self.meter.phase() != Phase::Unstreamed
    }

    pub fn has_output(&self) -> bool {
        self.meter.has_output()
    }

    /// Whether the answer has had its terminal event, so that no later byte can change the record.
    pub fn is_answer_over(&self) -> bool {
        self.meter.is_over()
    }

    /// Judges the open request on a tick, and publishes what is new. Returns whether it has a verdict.
    pub fn tick(&mut self, at: Moment, batch: &mut Batch<'_>, open: &mut OpenRequests) -> bool {
        if !self.is_inference() {
            return false;
        }
        self.classify_if_overdue(at);
        let progress: Progress =
            self.catch_panic(at, |meter, _| meter.progress(at)).unwrap_or_default();
        if let Some(verdict) = progress.verdict {
            self.sampling.take_verdict(verdict, &mut self.context.trace_id);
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
        progress.verdict.is_some()
    }

    /// Counts the request's outcome, and leaves the rest to the recorder.
    pub fn finish(mut self: Box<Self>, recorder: &Recorder, now: Instant) {
        if !self.is_inference() {
            return self.dismiss(recorder);
        }
        let class = self.classify();
        let Self { mut meter, metrics, settings, mut context, sampling, client_values, .. } = *self;
        let Some(mut metrics) = metrics else { return };
        let finishing = AssertUnwindSafe(|| {
            let senders = &recorder.finish_reason_senders;
            if meter.has_finish_reason() {
                senders.insert(&context.upstream, meter.model());
            } else if senders.contains(&context.upstream, meter.model()) {
                meter.expect_finish_reason();
            }
            let ended = meter.end(class.objectives);
            metrics.end(&client_values.for_metrics(ended.meter(), &class), ended.outcome(), now);
            context.labels = client_values.for_record(&settings);
            let tokenizer = settings.tokenizer(ended.request().model());
            let request = Unrecorded { ended, class, context, sampling, metrics };
            recorder.record(request, tokenizer.map(|(tokenizer, _)| tokenizer), now);
        });
        if catch_unwind(finishing).is_err() {
            recorder.metrics.count_fault(Fault::Panic);
        }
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
        let class = self.select_class(Upload::Read);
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
                let class = self.select_class(Upload::Stuck);
                let is_overdue = self
                    .catch_panic(at, |meter, _| meter.classify_if_overdue(class.objectives, at));
                if is_overdue == Some(true) {
                    self.class = Classification::Chosen(class);
                }
            }
        }
    }

    fn select_class(&self, upload: Upload) -> Arc<Class> {
        let request = self.meter.request();
        self.client_values
            .select_class(&self.settings, &self.context.upstream, request, upload)
            .clone()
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

pub(super) fn upstream_request_id(headers: &HeaderMap) -> Option<Box<str>> {
    let id = REQUEST_ID_HEADERS.iter().find_map(|name| non_empty(headers, name))?;
    Some(name_from(id).into())
}

/// The response headers in which servers give their own id for a request. The first one counts.
const REQUEST_ID_HEADERS: [&str; 5] =
    ["x-request-id", "request-id", "x-amzn-requestid", "apim-request-id", "mistral-correlation-id"];

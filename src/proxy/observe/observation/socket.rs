//! The steps in which a request on a WebSocket differs from one over HTTP.

use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::Observation;
use crate::meter::record::Fault;
use crate::meter::wire::{Envelope, Item};
use crate::meter::{Ending, Moment};
use crate::proxy::observe::recorder::Recorder;

impl Observation {
    /// Counts the start of a request that began `age` ago, and whose message has been read.
    pub(in crate::proxy::observe) fn start_on_socket(
        &mut self,
        upstream_request_id: Option<Box<str>>,
        age: Duration,
        recorder: &Recorder,
        now: Instant,
    ) {
        self.context.time = Timestamp::now().checked_sub(age).unwrap_or(self.context.time);
        self.context.upstream_request_id = upstream_request_id;
        self.count_start_if_inference(recorder, now);
        self.meter.accept_on_socket();
        self.request_end(now);
    }

    /// Takes the response's id and model, where the request has none of its own.
    pub(in crate::proxy::observe) fn name_response(&mut self, envelope: &Envelope) {
        if self.context.request_id.is_none() {
            self.context.request_id = envelope.response_id.as_deref().map(Box::from);
        }
        if let Some(model) = &envelope.model {
            self.meter.suggest_model(model);
        }
    }

    pub(in crate::proxy::observe) fn response_item(
        &mut self,
        at: Moment,
        item: Item<'_>,
        now: Instant,
    ) {
        if !self.has_panicked {
            self.catch_panic(at, |meter, metrics| meter.response_item(at, item, metrics));
            self.update_phase(now);
        }
    }

    /// The server has refused the request, as it would over HTTP with this status.
    pub(in crate::proxy::observe) fn refuse(&mut self, at: Moment, status: u16) {
        self.catch_panic(at, |meter, metrics| meter.response_head(at, status, &|_| None, metrics));
    }

    /// Ends a response of which nothing more can be read.
    pub(in crate::proxy::observe) fn end_unreadable(&mut self, at: Moment, fault: Fault) {
        self.catch_panic(at, |meter, metrics| meter.stop_reading(at, fault, metrics));
        self.response_end(at, Ending::Clean);
    }
}

//! Describes an open request for the admin port. Looking changes nothing in its metering.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use super::{Classification, Observation};
use crate::meter::Moment;
use crate::meter::record::Seconds;
use crate::proxy::observe::labels::Upload;
use crate::proxy::observe::open_request::OpenRequest;

impl Observation {
    /// The `age` may be from a little before `at`, so that a list can give all ages as of one time.
    pub fn describe(&self, at: Moment, age: Duration) -> OpenRequest {
        let Self { meter, context, .. } = self;
        let class = match &self.class {
            Classification::Chosen(class) => class.clone(),
            Classification::AwaitingBody { .. } => self.select_class(Upload::Read),
        };
        let values = self.client_values.for_metrics(meter, &class).custom.iter().cloned();
        let looking = AssertUnwindSafe(|| (meter.peek(at), meter.overrun(at)));
        let (progress, overrun) = catch_unwind(looking).unwrap_or_default();
        OpenRequest {
            request_id: context.request_id.clone().or_else(|| meter.response_id().map(Box::from)),
            upstream_request_id: context.upstream_request_id.clone(),
            trace_id: context.trace_id.clone(),
            upstream: context.upstream.clone(),
            model: meter.model().unwrap_or("unknown").into(),
            slo: class.name.clone(),
            labels: self.settings.labels.names().cloned().zip(values).collect(),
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
        }
    }
}

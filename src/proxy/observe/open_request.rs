//! What the admin port shows of a request while it is open.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;

use crate::meter::record::{Phase, Seconds, Verdict};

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
    /// This is `None` until it is certain.
    pub verdict: Option<Verdict>,
    /// The measure that the verdict is about, so far.
    pub measured_seconds: Option<Seconds>,
    /// The limit on that measure for this request.
    pub limit_seconds: Option<Seconds>,
}

#[cfg(test)]
impl Default for OpenRequest {
    fn default() -> Self {
        Self {
            request_id: None,
            upstream_request_id: None,
            trace_id: None,
            upstream: Arc::default(),
            model: String::new(),
            slo: Arc::default(),
            labels: BTreeMap::new(),
            phase: Phase::Waiting,
            age_seconds: Seconds(Default::default()),
            silence_seconds: Seconds(Default::default()),
            request_bytes: 0,
            output_tokens: 0,
            in_flight_at_start: 0,
            waiting_at_start: 0,
            verdict: None,
            measured_seconds: None,
            limit_seconds: None,
        }
    }
}

impl OpenRequest {
    /// The length of the text in it that the client or the server chose.
    pub fn text_bytes(&self) -> usize {
        let ids = self.request_id.iter().chain(&self.upstream_request_id).map(|id| id.len());
        let labels = self.labels.values().flatten().map(String::len);
        self.model.len() + ids.chain(labels).sum::<usize>()
    }
}

//! Remembers the latest request in each bucket, so that a point on a graph leads to a request.

use std::sync::Arc;

use jiff::Timestamp;

use crate::meter::record::Record;

/// These are the exemplars of one histogram. There is at most one for each classic bucket.
#[derive(Clone, Debug, Default)]
pub struct Exemplars(Vec<Option<Exemplar>>);

/// An exemplar is one observation, with the request that it came from.
#[derive(Clone, Debug)]
pub struct Exemplar {
    pub value: u64,
    pub request: Arc<RequestIds>,
}

/// These ids find a request in the log and in its trace.
#[derive(Debug)]
pub struct RequestIds {
    pub request_id: Option<String>,
    pub trace_id: Option<String>,
    pub ended: Timestamp,
}

impl RequestIds {
    /// Returns `None` for a request without any id, since its exemplar would lead nowhere.
    pub fn of(record: &Record) -> Option<Arc<Self>> {
        if record.request_id.is_none() && record.trace_id.is_none() {
            return None;
        }
        Some(Arc::new(Self {
            request_id: record.request_id.clone(),
            trace_id: record.trace_id.clone(),
            ended: record.time.checked_add(record.elapsed_seconds.0).ok()?,
        }))
    }
}

impl Exemplars {
    pub fn observe(&mut self, edges: &[u64], value: u64, request: &Arc<RequestIds>) {
        self.0.resize(edges.len() + 1, None);
        let latest = &mut self.0[edges.partition_point(|&edge| edge < value)];
        // A record that waited for the tokenizer comes late, and Prometheus refuses an exemplar
        // that is older than the one before.
        if latest.as_ref().is_none_or(|latest| latest.request.ended <= request.ended) {
            *latest = Some(Exemplar { value, request: request.clone() });
        }
    }

    /// The exemplar of the bucket with this index. The bucket after the last edge is `+Inf`.
    pub fn get(&self, bucket: usize) -> Option<&Exemplar> {
        self.0.get(bucket)?.as_ref()
    }
}

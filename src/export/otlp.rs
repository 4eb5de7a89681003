//! Sends spans to an OpenTelemetry collector. What cannot be sent is dropped and counted.

mod collector;
mod messages;
mod span;

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use bytes::Bytes;
use prost::Message;
use tokio::runtime::{Builder, Runtime};
use tracing::warn;

use crate::base::queue::{Batching, Queue};
use crate::export::metrics::Metrics;
use crate::meter::record::{Fault, Record};
pub use collector::Collector;
use messages::{ExportRequest, Resource, ResourceSpans, Scope, ScopeSpans};
pub use span::SpanOrigin;

/// A handle on the thread that sends spans.
pub struct SpanExporter {
    queue: Queue<(Arc<Record>, SpanOrigin)>,
    metrics: Arc<Metrics>,
}

impl SpanExporter {
    pub fn spawn(collector: Collector, instance: &str, metrics: Arc<Metrics>) -> io::Result<Self> {
        let mut sender = Sender {
            resource: span::resource(instance, &collector.config().resource),
            collector,
            runtime: Builder::new_current_thread().enable_all().build()?,
            last_warning: None,
        };
        let thread_metrics = metrics.clone();
        let queue = Queue::spawn_with("spans", CAPACITY, BATCHING, move |batch| {
            thread_metrics.count_faults(Fault::SpanExportFailed, sender.send(batch));
        })?;
        Ok(Self { queue, metrics })
    }

    pub(super) fn export(&self, record: Arc<Record>, origin: SpanOrigin) {
        if self.queue.offer((record, origin)).is_err() {
            self.metrics.count_fault(Fault::SpanQueueFull);
        }
    }

    pub(super) fn flush(&self, limit: Duration) {
        let lost = self.queue.flush_within(limit);
        if lost > 0 {
            warn!("the collector did not take the last spans in time, and up to {lost} are lost");
        }
    }
}

/// The state of the thread.
struct Sender {
    collector: Collector,
    resource: Resource,
    runtime: Runtime,
    last_warning: Option<Instant>,
}

impl Sender {
    /// Returns how many of the spans were lost.
    fn send(&mut self, batch: Vec<(Arc<Record>, SpanOrigin)>) -> u64 {
        let count = batch.len() as u64;
        let body = self.encode(batch);
        let attempt = || {
            let result = self.runtime.block_on(self.collector.post(body.clone()));
            if let Err(failure) = &result {
                self.warn(&failure.problem);
            }
            result
        };
        match collector::with_backoff(attempt, thread::sleep) {
            Ok(None) => 0,
            Ok(Some(partial)) => {
                let lost = u64::try_from(partial.rejected_spans).unwrap_or(0).min(count);
                let message = collector::quoted(&partial.error_message);
                self.warn(&format!("rejected {lost} of {count} spans{message}"));
                lost
            }
            Err(_) => count,
        }
    }

    fn encode(&self, batch: Vec<(Arc<Record>, SpanOrigin)>) -> Bytes {
        let spans = batch.into_iter().map(|(record, origin)| span::span(&record, origin)).collect();
        let scope = Scope { name: "tokentap".into(), version: env!("CARGO_PKG_VERSION").into() };
        let spans = ResourceSpans {
            resource: Some(self.resource.clone()),
            scope_spans: vec![ScopeSpans { scope: Some(scope), spans }],
        };
        ExportRequest { resource_spans: vec![spans] }.encode_to_vec().into()
    }

    fn warn(&mut self, problem: &str) {
        if self.last_warning.is_none_or(|last| last.elapsed() >= WARNING_INTERVAL) {
            self.last_warning = Some(Instant::now());
            warn!("the collector at {} {problem}", self.collector.config().collector.origin.value);
        }
    }
}

/// This many records take about 8 MiB.
const CAPACITY: usize = 8192;
/// A full batch takes about 300 KB, which is well within what gateways allow by default.
const BATCHING: Batching = Batching { size: 256, interval: Duration::from_millis(250) };
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;
    use crate::config::Config;

    #[test]
    fn what_does_not_fit_behind_a_silent_collector_is_dropped_and_counted() {
        let silent = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = silent.local_addr().unwrap();
        let config = Config::of("", &format!("[otlp]\nendpoint = 'http://{address}'"));
        let metrics = Metrics::new(&config, Instant::now());
        let collector = Collector::new(&config.otlp.unwrap()).unwrap();
        let exporter = SpanExporter::spawn(collector, "tap", metrics.clone()).unwrap();

        let line = r#"{"v": 1, "time": "2026-01-05T09:00:00Z", "upstream": "a",
            "outcome": "completed", "verdict": "good", "elapsed_seconds": 1}"#;
        let record: Arc<Record> = serde_json::from_str(line).unwrap();
        for _ in 0..CAPACITY + 5 {
            exporter.export(record.clone(), SpanOrigin::Root);
        }
        assert_eq!(metrics.snapshot(Instant::now()).faults[Fault::SpanQueueFull], 5);
        assert_eq!(exporter.queue.flush_within(Duration::from_millis(10)), CAPACITY);
    }
}

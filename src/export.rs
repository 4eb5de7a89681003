//! Takes the record of each finished request.
//!
//! A sink may be called on a traffic thread, so it never blocks. Slow work belongs behind a
//! [`Queue`](crate::base::queue::Queue), and what does not fit there is dropped and counted.

mod forecast;
pub mod log;
pub mod metrics;
pub mod otlp;
pub mod reader;
mod recent;

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::analysis::row::{NameIds, Row};
use crate::meter::record::Record;
pub use forecast::Forecaster;
use log::RequestLog;
use otlp::{SpanExporter, SpanOrigin};
pub use recent::{Brief, Recent};

/// Every receiver of finished records, other than the metrics.
pub struct Sinks {
    log: RequestLog,
    recent: Recent,
    forecaster: Forecaster,
    spans: Option<SpanExporter>,
}

impl Sinks {
    pub fn new(
        log: RequestLog,
        recent: Recent,
        forecaster: Forecaster,
        spans: Option<SpanExporter>,
    ) -> Self {
        Self { log, recent, forecaster, spans }
    }

    /// Lets this many open requests end at once without the loss of a line.
    pub fn make_room(&self, open_requests: usize) {
        self.log.make_room(open_requests);
    }

    /// Gives a record to every sink. `span` is `None` unless the request was sampled.
    ///
    /// `arrival` is the record's time on a clock that nobody can set.
    pub fn publish(&self, record: Record, arrival: Instant, span: Option<SpanOrigin>) {
        let row = Row::new(&record, record.verdict, NameIds::default());
        self.forecaster.add(&record, row, arrival);
        self.recent.add(&record, &row, arrival);
        // Most records go no further than the log, which allocates only if it is on.
        if !record.verdict.is_miss() && span.is_none() {
            return self.log.write(record);
        }
        let record = Arc::new(record);
        if record.verdict.is_miss() {
            self.recent.add_miss(record.clone());
        }
        if let (Some(spans), Some(origin)) = (&self.spans, span) {
            spans.export(record.clone(), origin);
        }
        self.log.write(record);
    }

    /// Waits at shutdown for the sinks' queues. The log may take as long as it makes progress.
    pub fn flush(&self) {
        self.log.flush(Duration::from_secs(5));
        if let Some(spans) = &self.spans {
            spans.flush(Duration::from_secs(3));
        }
    }
}

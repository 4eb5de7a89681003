//! Turns an ended request into its record, and gives that to the metrics and the sinks.
//!
//! That happens at once, unless a tokenizer must first count the request's text on its own thread.
//! That thread gives way to traffic, so it leaves the metrics and their lock to a second one.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tracing::warn;

use super::trace::Sampling;
use crate::base::budget::Budget;
use crate::base::queue::Queue;
use crate::export::Sinks;
use crate::export::metrics::{Metrics, RequestMetrics};
use crate::meter::record::Fault;
use crate::meter::slo::Class;
use crate::meter::wire::DecoderBudgets;
use crate::meter::{Context, Ended, FinishReasonSenders, Recount};
use crate::proxy::tokens::Tokenizer;

/// What all observations share: the memory that they may use, and where their results go.
pub struct Recorder {
    pub(super) metrics: Arc<Metrics>,
    pub(super) finish_reason_senders: FinishReasonSenders,
    decoder_budgets: DecoderBudgets,
    text_budget: Budget,
    to_count: Queue<Box<CountJob>>,
    counted: Queue<Box<Counted>>,
    sinks: Arc<Sinks>,
}

impl Recorder {
    /// Starts the two threads.
    pub fn spawn(metrics: Arc<Metrics>, sinks: Sinks) -> io::Result<Self> {
        let sinks = Arc::new(sinks);
        let thread_sinks = sinks.clone();
        let counted = Queue::spawn("recorder", MAX_JOBS, move |batch: Vec<Box<Counted>>| {
            batch.into_iter().for_each(|counted| publish_counted(*counted, &thread_sinks));
        })?;
        let (to_publish, thread_sinks) = (counted.clone(), sinks.clone());
        let to_count = Queue::spawn_slow("tokenizer", MAX_JOBS, move |job: Box<CountJob>| {
            if let Err(counted) = to_publish.offer(Box::new(job.run())) {
                publish_counted(*counted, &thread_sinks);
            }
        })?;
        Ok(Self {
            metrics,
            decoder_budgets: DecoderBudgets::default(),
            finish_reason_senders: FinishReasonSenders::default(),
            text_budget: Budget::new(TEXT_BUDGET),
            to_count,
            counted,
            sinks,
        })
    }

    pub fn decoder_budgets(&self) -> &DecoderBudgets {
        &self.decoder_budgets
    }

    pub fn text_budget(&self) -> &Budget {
        &self.text_budget
    }

    /// Lets this many open requests end at once without the loss of a record.
    pub fn make_room(&self, open_requests: usize) {
        self.sinks.make_room(open_requests);
    }

    /// Waits for the tokenizer and the sinks, for as long as they make progress.
    pub fn flush(&self) {
        let lost = self.to_count.flush(PATIENCE) + self.counted.flush(PATIENCE);
        if lost > 0 {
            warn!("the tokenizer is stuck, and the records of up to {lost} requests are lost");
        }
        self.sinks.flush();
    }

    pub(super) fn record(
        &self,
        mut request: Unrecorded,
        tokenizer: Option<&Arc<Tokenizer>>,
        now: Instant,
    ) {
        if let Some(tokenizer) = tokenizer
            && self.check_texts(&request.ended)
        {
            let job = Box::new(CountJob { request, tokenizer: tokenizer.clone() });
            let Err(job) = self.to_count.offer(job) else { return };
            self.metrics.count_fault(Fault::TokenizerQueueFull);
            request = job.request;
        }
        request.publish(Recount::default(), &self.sinks, now);
    }

    /// Counts a fault for each text that could not be kept, and returns whether any is left to count.
    fn check_texts(&self, ended: &Ended) -> bool {
        let prompt = ended.prompt_to_count().map(|text| text.map(drop));
        let output = ended.output_to_count().map(|text| text.map(drop));
        let mut has_text = false;
        for text in [prompt, output].into_iter().flatten() {
            match text {
                Ok(()) => has_text = true,
                Err(fault) => self.metrics.count_fault(fault),
            }
        }
        has_text
    }
}

/// A request that has its outcome, with all else that its record needs.
pub(super) struct Unrecorded {
    pub(super) ended: Ended,
    pub(super) class: Arc<Class>,
    pub(super) context: Context,
    pub(super) arrival: Instant,
    pub(super) sampling: Sampling,
    pub(super) metrics: RequestMetrics,
}

impl Unrecorded {
    fn publish(mut self, recount: Recount, sinks: &Sinks, now: Instant) {
        let mut record = self.ended.finish(recount, &self.class, self.context);
        self.sampling.take_verdict(record.verdict, &mut record.trace_id);
        self.metrics.count_record(&record, now);
        sinks.publish(record, self.arrival, self.sampling.span());
    }
}

struct CountJob {
    request: Unrecorded,
    tokenizer: Arc<Tokenizer>,
}

impl CountJob {
    fn run(self) -> Counted {
        let Self { request, tokenizer } = self;
        let mut fault = |fault| request.metrics.metrics().count_fault(fault);
        let counting = || tokenizer.count(&request.ended, request.context.time, &mut fault);
        let recount = catch_unwind(AssertUnwindSafe(counting)).unwrap_or_else(|_| {
            fault(Fault::Panic);
            Recount::default()
        });
        (request, recount)
    }
}

type Counted = (Unrecorded, Recount);

fn publish_counted((request, recount): Counted, sinks: &Sinks) {
    // If this panics, dropping the request still closes its part in the metrics.
    _ = catch_unwind(AssertUnwindSafe(|| request.publish(recount, sinks, Instant::now())));
}

/// The memory for all the prompts and answers that are held for a tokenizer.
const TEXT_BUDGET: usize = 64 << 20;
const MAX_JOBS: usize = 4096;
const PATIENCE: Duration = Duration::from_secs(10);

//! Turns an ended request into its record, and gives that to the metrics and the sinks.
//!
//! That happens at once, unless a tokenizer must first count the request's text on its own thread.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tracing::warn;

use super::finish_reasons::FinishReasonSenders;
use super::trace::Sampling;
use crate::base::budget::Budget;
use crate::base::queue::Queue;
use crate::export::Sinks;
use crate::export::metrics::{Metrics, RequestMetrics};
use crate::meter::record::Fault;
use crate::meter::slo::Class;
use crate::meter::wire::DecoderBudgets;
use crate::meter::{Context, Ended, Recount};
use crate::proxy::tokens::Tokenizer;

/// What all observations share: the memory that they may use, and where their results go.
pub struct Recorder {
    pub(super) metrics: Arc<Metrics>,
    pub(super) decoder_budgets: DecoderBudgets,
    pub(super) finish_reason_senders: FinishReasonSenders,
    pub(super) text_budget: Budget,
    to_count: Queue<Box<CountJob>>,
    sinks: Arc<Sinks>,
}

impl Recorder {
    /// Starts the tokenizer's thread.
    pub fn spawn(metrics: Arc<Metrics>, sinks: Sinks) -> io::Result<Self> {
        let sinks = Arc::new(sinks);
        let thread_sinks = sinks.clone();
        let to_count = Queue::spawn_for_each("tokenizer", MAX_JOBS, move |job: Box<CountJob>| {
            job.run(&thread_sinks);
        })?;
        Ok(Self {
            metrics,
            decoder_budgets: DecoderBudgets::default(),
            finish_reason_senders: FinishReasonSenders::default(),
            text_budget: Budget::new(TEXT_BUDGET),
            to_count,
            sinks,
        })
    }

    /// Waits for the tokenizer and the sinks, for as long as they make progress.
    pub fn flush(&self) {
        let lost = self.to_count.flush(Duration::from_secs(10));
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
    pub(super) sampling: Sampling,
    pub(super) metrics: RequestMetrics,
}

impl Unrecorded {
    fn publish(mut self, recount: Recount, sinks: &Sinks, now: Instant) {
        let mut record = self.ended.finish(recount, &self.class, self.context);
        self.sampling.take_verdict(record.verdict, &mut record.trace_id);
        self.metrics.count_record(&record, now);
        sinks.publish(record, self.sampling.span());
    }
}

struct CountJob {
    request: Unrecorded,
    tokenizer: Arc<Tokenizer>,
}

impl CountJob {
    fn run(self, sinks: &Sinks) {
        let Self { request, tokenizer } = self;
        let mut fault = |fault| request.metrics.metrics().count_fault(fault);
        let counting = || tokenizer.count(&request.ended, request.context.time, &mut fault);
        let recount = catch_unwind(AssertUnwindSafe(counting)).unwrap_or_else(|_| {
            fault(Fault::Panic);
            Recount::default()
        });
        // If this panics too, dropping the request still closes its part in the metrics.
        _ = catch_unwind(AssertUnwindSafe(|| request.publish(recount, sinks, Instant::now())));
    }
}

/// The memory for all the prompts and answers that are held for a tokenizer.
const TEXT_BUDGET: usize = 64 << 20;
const MAX_JOBS: usize = 4096;

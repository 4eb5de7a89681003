//! Decides a request's outcome, and then its token counts, its verdict and its record.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::ending::Ending;
use super::final_counts::{FinalCounts, Recount};
use super::open::{Criteria, Meter};
use super::text::{Keep, Transcript};
use super::wait::Moment;
use crate::meter::record::{Cause, Fault, Outcome, Record, Seconds, TokenSource, Verdict};
use crate::meter::slo::{Class, Facts, Objectives};
use crate::meter::wire::Request;

/// A request that has its outcome, and may still wait for a tokenizer to count its text.
pub struct Ended {
    meter: Meter,
    criteria: Criteria,
    at: Moment,
    outcome: Outcome,
    cause: Option<Cause>,
}

/// Holds the fields of a record that the meter cannot know itself.
pub struct Context {
    pub time: Timestamp,
    pub instance: Arc<str>,
    pub upstream: Arc<str>,
    pub labels: BTreeMap<Arc<str>, Option<String>>,
    pub in_flight_at_start: u64,
    pub waiting_at_start: u64,
    pub request_id: Option<Box<str>>,
    pub upstream_request_id: Option<Box<str>>,
    pub trace_id: Option<Box<str>>,
}

impl Meter {
    /// Decides the outcome. A request that has no class yet is judged by `objectives`.
    pub fn end(mut self, objectives: Objectives) -> Ended {
        let criteria = self.criteria_or(objectives);
        self.criteria = Some(criteria);
        let (ending, at) = self.ending.unwrap_or((Ending::ClientLeft, self.answer.last_byte));
        let (outcome, cause) = self.outcome(ending);
        if let Some(response) = &mut self.response {
            response.close();
        }
        Ended { meter: self, criteria, at, outcome, cause }
    }
}

impl Ended {
    pub fn outcome(&self) -> Outcome {
        self.outcome
    }

    pub fn meter(&self) -> &Meter {
        &self.meter
    }

    pub fn request(&self) -> &Request {
        self.meter.request()
    }

    /// The request's body if a tokenizer should count it, or why it could not be held.
    pub fn prompt_to_count(&self) -> Option<Result<&[u8], Fault>> {
        let is_reported = self.meter.answer.input(self.request()).is_some();
        self.meter.prompt.body().filter(|_| self.needs_count(is_reported))
    }

    /// The output's text if a tokenizer should count it, or why it could not be held.
    pub fn output_to_count(&self) -> Option<Result<&Transcript, Fault>> {
        let is_reported = self.meter.answer.output(true).source == TokenSource::Usage;
        let is_needed = self.request().operation().generates()
            && self.needs_count(is_reported)
            && !self.meter.answer.is_textless();
        let transcript = self.meter.answer.transcript.as_ref().filter(|_| is_needed)?;
        Some(transcript.as_ref().map_err(|&fault| fault))
    }

    /// Decides the token counts and the verdict, and makes the record.
    pub fn finish(self, recount: Recount, class: &Class, context: Context) -> Record {
        let Self { meter, criteria, at, outcome, cause } = &self;
        let request = meter.request();
        let answer = &meter.answer;
        let facts = meter.facts(*criteria, *at, Some(*outcome));
        let FinalCounts { input, cached, output, reasoning } = if meter.has_tokens(*outcome) {
            FinalCounts::new(meter, recount, facts.streamed)
        } else {
            FinalCounts::default()
        };
        let tpot = output.filter(|_| facts.streamed).map(|it| answer.tpot(it)).unwrap_or_default();
        let facts = Facts {
            tpot: tpot.judged,
            uncached_input: input
                .map_or(facts.uncached_input, |input| input.tokens - cached.unwrap_or(0)),
            output_tokens: output.map(|output| output.tokens),
            is_uncounted: !request.operation().is_countable() && input.or(output).is_none(),
            ..facts
        };
        let verdict =
            meter.verdict.or(criteria.objectives.judge(&facts)).unwrap_or(Verdict::Excluded);

        let duration = match facts.outputs {
            Some(outputs) => outputs.last,
            None if *outcome == Outcome::Completed => facts.until,
            None => at.elapsed,
        };
        // The wait between a finished answer's last output and its end marker is not a gap,
        // unless that wait is why the request counts as stalled.
        let has_gap = answer.output_events() > 1 || !answer.is_finished();
        let max_gap = match verdict {
            Verdict::Stalled => Some(facts.silence.max(facts.server_silence)),
            _ => facts.outputs.filter(|_| has_gap).map(|_| facts.silence),
        };
        let server_times = answer.server_times();
        let server = meter.server.as_deref().cloned().unwrap_or_default();
        Record {
            v: Record::VERSION,
            time: context.time,
            instance: Some(context.instance),
            upstream: context.upstream,
            model: Some(meter.model().unwrap_or("unknown").into()),
            operation: Some(request.operation()),
            api: Some(
                answer.dialect.map_or(request.api(), |dialect| dialect.api).log_word().into(),
            ),
            slo: Some(class.name.clone()),
            labels: Some(context.labels),
            streamed: Some(facts.streamed),
            status: meter
                .head
                .map(|head| head.status)
                .or(meter.ending.and_then(|(ending, _)| ending.status())),
            outcome: *outcome,
            error: cause.map(|cause| cause.log_word().into()),
            verdict,
            finish_reason: answer.finish_reason(),
            in_flight_at_start: Some(context.in_flight_at_start),
            response_head_seconds: facts.head.map(Seconds),
            ttft_seconds: facts.outputs.map(|outputs| Seconds(outputs.first)),
            time_to_first_answer_seconds: facts.outputs.and(answer.first_answer()).map(Seconds),
            tpot_seconds: tpot.measured.map(Seconds),
            max_gap_seconds: max_gap.map(Seconds),
            duration_seconds: Some(Seconds(duration)),
            elapsed_seconds: Seconds(at.elapsed),
            client_wait_seconds: Some(Seconds(facts.client_wait())),
            generation_tokens_per_second: tpot.measured.and_then(|tpot| rate(1.0, tpot)),
            end_to_end_tokens_per_second: output
                .and_then(|output| rate(output.tokens as f64, duration)),
            input_tokens: input.map(|input| input.tokens),
            cached_input_tokens: cached,
            output_tokens: facts.output_tokens,
            reasoning_tokens: reasoning,
            input_tokens_source: input.map(|input| input.source),
            output_tokens_source: output.map(|output| output.source),
            request_id: context.request_id.map(String::from).or_else(|| meter.response_id()),
            trace_id: context.trace_id.map(String::from),
            slo_target: Some(class.target),
            max_output_tokens: request.max_tokens(),
            upload_wait_seconds: Some(Seconds(facts.upload_wait)),
            stream_expected: Some(facts.stream_expected),
            choices: Some(request.choices()),
            answer_end_seconds: Some(Seconds(facts.until)),
            server_silence_seconds: facts.outputs.map(|_| Seconds(facts.server_silence)),
            unreadable_silence_seconds: facts.unreadable_silence.map(Seconds),
            paused_seconds: Some(Seconds(facts.paused)),
            paused_before_output_seconds: Some(Seconds(facts.paused_before_output)),
            judged_tpot_seconds: facts.tpot.max(facts.tpot_at_limit).map(Seconds),
            waiting_at_start: Some(context.waiting_at_start),
            objectives_seconds: Some(criteria.objectives.into()),
            request_bytes: Some(request.body_bytes()),
            upstream_request_id: context.upstream_request_id.map(String::from),
            queue_seconds: server_times.queue().map(Seconds),
            prefill_seconds: server_times.prefill().map(Seconds),
            decode_seconds: server_times.decode().map(Seconds),
            engine: server.engine,
            engine_version: server.engine_version,
            slots: server.slots,
            kv_tokens: server.kv_tokens,
            purpose: facts.purpose,
        }
    }

    /// Whether a tokenizer should count a part, given whether the server reported its count.
    fn needs_count(&self, is_reported: bool) -> bool {
        self.meter.has_tokens(self.outcome)
            && (!is_reported || self.meter.prompt.keep == Keep::Everything)
    }
}

/// Tokens per second, rounded to three decimals.
fn rate(tokens: f64, time: Duration) -> Option<f64> {
    if time.is_zero() {
        return None;
    }
    Some((tokens / time.as_secs_f64() * 1e3).round() / 1e3)
}

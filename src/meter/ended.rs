//! Decides a request's outcome, and then its token counts, its verdict and its record.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::exchange::Meter;
use super::record::{
    Count, ErrorCode, Fault, Outcome, Record, Seconds, ServerFacts, TokenSource, Verdict,
};
use super::slo::{Class, Facts, Objectives};
use super::text::{Keep, Transcript};
use super::wire::Request;

/// A request that has its outcome, and may still wait for a tokenizer to count its text.
pub struct Ended {
    meter: Box<Meter>,
    conclusion: Conclusion,
}

/// What the meter decided when the exchange ended.
pub(super) struct Conclusion {
    pub(super) outcome: Outcome,
    pub(super) reason: Option<ErrorCode>,
    pub(super) status: Option<u16>,
    pub(super) has_tokens: bool,
    pub(super) objectives: Objectives,
    /// All but those that need the final counts.
    pub(super) facts: Facts,
    /// The verdict, if one was found while the request was open.
    pub(super) verdict: Option<Verdict>,
    pub(super) server: Option<Arc<ServerFacts>>,
}

/// The fields of a record that the meter cannot know itself.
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

impl Ended {
    pub(super) fn new(meter: Box<Meter>, conclusion: Conclusion) -> Self {
        Self { meter, conclusion }
    }

    pub fn outcome(&self) -> Outcome {
        self.conclusion.outcome
    }

    pub fn meter(&self) -> &Meter {
        &self.meter
    }

    pub fn request(&self) -> &Request {
        self.meter.request()
    }

    /// The request's body if a tokenizer should count it, or why it could not be held.
    pub fn prompt_to_count(&self) -> Option<Result<&[u8], Fault>> {
        let is_reported = self.meter.answer().input(self.request()).is_some();
        self.meter.prompt().body().filter(|_| self.needs_count(is_reported))
    }

    /// The output's text if a tokenizer should count it, or why it could not be held.
    pub fn output_to_count(&self) -> Option<Result<&Transcript, Fault>> {
        let is_reported = self.meter.answer().output(true).source == TokenSource::Usage;
        let is_needed = self.request().operation().generates()
            && self.needs_count(is_reported)
            && !self.meter.answer().choices().is_textless();
        self.meter.answer().transcript().filter(|_| is_needed)
    }

    /// Decides the token counts and the verdict, and makes the record.
    pub fn finish(self, recount: Recount, class: &Class, context: Context) -> Record {
        let Self { meter, conclusion } = &self;
        let Conclusion { outcome, reason, objectives, facts, .. } = *conclusion;
        let request = meter.request();
        let answer = meter.answer();
        let FinalCounts { input, cached, output, reasoning } = if conclusion.has_tokens {
            FinalCounts::new(meter, recount, facts.streamed)
        } else {
            FinalCounts::default()
        };
        let tpot = output
            .filter(|_| facts.streamed)
            .map(|it| answer.choices().tpot(it))
            .unwrap_or_default();
        let facts = Facts {
            tpot: tpot.judged,
            uncached_input: input
                .map_or(facts.uncached_input, |input| input.tokens - cached.unwrap_or(0)),
            output_tokens: output.map(|output| output.tokens),
            is_uncounted: !request.operation().is_countable() && input.or(output).is_none(),
            ..facts
        };
        let verdict = conclusion.verdict.or(objectives.judge(&facts)).unwrap_or(Verdict::Excluded);

        let duration = match facts.outputs {
            Some(outputs) => outputs.last,
            None if outcome == Outcome::Completed => facts.until,
            None => facts.elapsed,
        };
        // The wait between a finished answer's last output and its end marker is not a gap,
        // unless that wait is why the request counts as stalled.
        let has_gap = answer.choices().output_events() > 1 || !answer.is_finished();
        let max_gap = match verdict {
            Verdict::Stalled => Some(facts.silence.max(facts.server_silence)),
            _ => facts.outputs.filter(|_| has_gap).map(|_| facts.silence),
        };
        let server_times = answer.server_times();
        let server = conclusion.server.as_deref().cloned().unwrap_or_default();
        Record {
            v: Record::VERSION,
            time: context.time,
            instance: Some(context.instance),
            upstream: context.upstream,
            model: Some(meter.model().unwrap_or("unknown").into()),
            operation: Some(request.operation()),
            api: Some(
                answer.dialect().map_or(request.api(), |dialect| dialect.api).log_word().into(),
            ),
            slo: Some(class.name.clone()),
            labels: Some(context.labels),
            streamed: Some(facts.streamed),
            status: conclusion.status,
            outcome,
            error: reason.map(|reason| reason.log_word().into()),
            verdict,
            finish_reason: answer.finish_reason(),
            in_flight_at_start: Some(context.in_flight_at_start),
            response_head_seconds: facts.head.map(Seconds),
            ttft_seconds: facts.outputs.map(|outputs| Seconds(outputs.first)),
            time_to_first_answer_seconds: facts.outputs.and(answer.first_answer()).map(Seconds),
            tpot_seconds: tpot.measured.map(Seconds),
            max_gap_seconds: max_gap.map(Seconds),
            duration_seconds: Some(Seconds(duration)),
            elapsed_seconds: Seconds(facts.elapsed),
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
            objectives_seconds: Some(objectives.into()),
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
        self.conclusion.has_tokens
            && (!is_reported || self.meter.prompt().keep() == Keep::Everything)
    }
}

/// Tokens per second, rounded to three decimals.
fn rate(tokens: f64, time: Duration) -> Option<f64> {
    if time.is_zero() {
        return None;
    }
    Some((tokens / time.as_secs_f64() * 1e3).round() / 1e3)
}

/// The token counts that go into a record.
#[derive(Default)]
struct FinalCounts {
    input: Option<Count>,
    /// The part of the input that was cached.
    cached: Option<u64>,
    output: Option<Count>,
    /// The part of the output that was reasoning.
    reasoning: Option<u64>,
}

/// What a tokenizer counted. A part that it did not count is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Recount {
    pub input: Option<u64>,
    pub output: Option<OutputRecount>,
}

/// What a tokenizer counted in the text of an output, which does not show the end tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OutputRecount {
    pub reasoning: u64,
    /// The tokens of the answer, of its tool calls, and of the markers around calls and reasoning.
    pub answer: u64,
    /// Whether the chat template does not show how the model wrote its calls or its reasoning.
    pub is_estimate: bool,
}

impl FinalCounts {
    /// Takes each count from the tokenizer, or else from the server, or else estimates it.
    fn new(meter: &Meter, recount: Recount, streamed: bool) -> Self {
        let answer = meter.answer();
        let operation = meter.request().operation();
        let reported = answer.input(meter.request());
        let input = match (recount.input, reported) {
            (Some(tokens), _) => Some(Count { tokens, source: TokenSource::Tokenizer }),
            (None, Some(input)) => Some(Count { tokens: input.tokens, source: TokenSource::Usage }),
            (None, None) if !operation.is_countable() => None,
            (None, None) => Some(Count {
                tokens: meter.request().estimated_tokens(),
                source: TokenSource::Estimate,
            }),
        };
        let cached = reported.and_then(|it| Some(it.cached?.min(input?.tokens)));
        let mut counts = Self { input, cached, output: None, reasoning: None };
        let Some(output) = meter.output(streamed) else {
            return counts;
        };
        let is_reported = output.source == TokenSource::Usage;
        if let Some(text) = recount.output.filter(|text| !(text.is_estimate && is_reported)) {
            let tokens = text.reasoning + text.answer + answer.choices().end_tokens();
            let source =
                if text.is_estimate { TokenSource::Estimate } else { TokenSource::Tokenizer };
            counts.output = Some(Count { tokens, source });
            counts.reasoning = (text.reasoning > 0).then_some(text.reasoning);
        } else {
            counts.output = Some(output);
            counts.reasoning =
                answer.choices().reasoning().map(|reasoning| reasoning.min(output.tokens));
        }
        counts
    }
}

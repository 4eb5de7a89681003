//! Meters a request while it is open, and decides its outcome.

use std::sync::Arc;
use std::time::Duration;

use super::answer::Answer;
use super::ended::{Conclusion, Ended};
use super::record::{
    Api, Count, ErrorCode, Fault, Operation, Outcome, Phase, Progress, Purpose, ServerFacts,
    TokenSource, Verdict,
};
use super::slo::{Facts, Objectives, Overrun};
use super::text::{Keep, PromptCopy};
use super::wait::Moment;
use super::wire::{
    DecoderBudgets, FieldValue, Headers, Item, Refusal, Request, RequestReader, ResponseReader,
    Route, ServerTimes, WantedField, usage_in_headers,
};
use crate::base::budget::Budget;

/// Reads one request and its response as they pass, and measures them.
///
/// Its methods are called in the order of the exchange, with moments that never go back.
/// [`Meter::end`] is the last call.
pub struct Meter {
    request: RequestReader,
    prompt: PromptCopy,
    /// `None` until the class is chosen.
    criteria: Option<Criteria>,
    head: Option<ResponseHead>,
    /// `None` before the head, after an error status, and once the body is unreadable.
    response: Option<ResponseReader>,
    refusal: Option<Refusal>,
    answer: Answer,
    /// The verdict, if `progress` has found one while the request was open.
    verdict: Option<Verdict>,
    /// What a verdict of `SlowTokens` rested on. It is kept even if the server exceeds the limit.
    judged_tpot_at_limit: Option<Duration>,
    ending: Option<(Ending, Moment)>,
    /// Whether an end marker completes the answer only after a finish reason.
    expects_finish_reason: bool,
    /// False if the exchange ended before the request reached a connection.
    was_sent: bool,
    server: Option<Arc<ServerFacts>>,
    response_decoders: Budget,
}

/// How much of the response's bytes the meter has read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Metered {
    Wholly,
    /// Decompression has had its turn. A call with no bytes continues it.
    Partly,
}

/// What a request is judged by, which is fixed when its class is chosen.
#[derive(Clone, Copy)]
struct Criteria {
    objectives: Objectives,
    stream_expected: bool,
}

/// What the meter remembers of the response's head.
#[derive(Clone, Copy)]
struct ResponseHead {
    at: Duration,
    status: u16,
    streamed: bool,
}

impl Meter {
    /// With a `text_budget`, the prompt and the answer are kept for a tokenizer.
    ///
    /// A meter is large and changes hands several times, so it is boxed.
    pub fn new(
        route: Route,
        headers: Headers<'_>,
        decoders: &DecoderBudgets,
        text_budget: Option<&Budget>,
    ) -> Box<Self> {
        let length = headers("content-length").and_then(|n| str::from_utf8(n).ok()?.parse().ok());
        let is_countable = route.operation().is_countable();
        let text_budget = text_budget.filter(|_| is_countable);
        let mut request =
            RequestReader::new(route, headers("content-encoding"), &decoders.requests);
        // The APIs for text take only JSON.
        if !is_countable && let Some(content_type) = headers("content-type") {
            request.allow_form(content_type);
        }
        Box::new(Self {
            request,
            prompt: PromptCopy::new(text_budget, length),
            criteria: None,
            head: None,
            response: None,
            refusal: None,
            answer: Answer::new(text_budget),
            verdict: None,
            judged_tpot_at_limit: None,
            ending: None,
            expects_finish_reason: false,
            was_sent: true,
            server: None,
            response_decoders: decoders.responses.clone(),
        })
    }

    pub fn request(&self) -> &Request {
        self.request.request()
    }

    /// The model that the request names, or else the one that the response names.
    pub fn model(&self) -> Option<&str> {
        self.request().model().or_else(|| self.response.as_ref()?.model())
    }

    /// The id that the response's body gives itself.
    pub fn response_id(&self) -> Option<String> {
        self.response.as_ref()?.id().map(String::from)
    }

    /// Whether the upstream has answered with a 2xx.
    pub fn is_accepted(&self) -> bool {
        self.head.is_some_and(|head| Outcome::of_status(head.status).is_none())
    }

    /// Whether the answer has ended, so that no further bytes from the upstream can change the
    /// record.
    pub fn is_over(&self) -> bool {
        self.answer.is_terminated()
    }

    /// Whether the server has given a finish reason for any choice.
    pub(super) fn has_finish_reason(&self) -> bool {
        self.answer.finish_reason().is_some()
    }

    /// Notes that this server is known to give finish reasons, so that an answer without one was
    /// cut, whatever marks its end.
    pub(super) fn expect_finish_reason(&mut self) {
        self.expects_finish_reason = true;
    }

    /// Whether the server has begun to answer, as far as the meter can tell.
    pub fn has_output(&self) -> bool {
        self.answer.outputs().is_some() || self.answer.unreadable().is_some()
    }

    /// Notes what is known of the server, for the record.
    pub fn served_by(&mut self, server: Arc<ServerFacts>) {
        self.server = Some(server);
    }

    /// Notes that no upstream has seen the request, so that it has no tokens.
    pub fn never_sent(&mut self) {
        self.was_sent = false;
    }

    /// Also looks for these fields in the request's body, which must not have begun.
    pub fn look_for(&mut self, fields: Arc<[WantedField]>) {
        self.request.look_for(fields);
    }

    /// Takes the fields that were found since the last call, each with its index.
    pub fn take_fields(&mut self) -> impl Iterator<Item = (usize, FieldValue)> {
        self.request.take_fields()
    }

    pub fn request_bytes(&mut self, bytes: &[u8], observer: &mut impl Observer) {
        if let Err(fault) = self.request.feed(bytes, |decoded| self.prompt.push(decoded)) {
            self.prompt.release();
            observer.fault(fault);
        }
    }

    /// Ends the request's body, whole or not. `keep` says which text a tokenizer may need.
    pub fn request_end(&mut self, keep: Keep) {
        self.request.close();
        self.prompt.set_keep(keep);
        if keep == Keep::Nothing {
            self.prompt.release();
            self.answer.keep_no_text();
            if let Some(response) = &mut self.response {
                response.keep_no_text();
            }
        }
    }

    /// Sets the objectives by which the request is judged, unless they are already set.
    pub fn classify(&mut self, objectives: Objectives) {
        self.criteria = Some(self.criteria_or(objectives));
    }

    /// Classifies the request as a stream with these objectives if it has missed them by now, and
    /// says whether it has.
    ///
    /// It serves an upstream that hangs without reading the body, from which the class would
    /// otherwise be chosen.
    pub fn classify_if_overdue(&mut self, objectives: Objectives, now: Moment) -> bool {
        let criteria = Criteria { objectives, stream_expected: true };
        let verdict = objectives.judge(&self.facts(criteria, now, None));
        let is_overdue = verdict.is_some_and(|it| it.is_miss() && it != Verdict::Failed);
        if is_overdue && self.criteria.is_none() {
            self.criteria = Some(criteria);
        }
        is_overdue
    }

    pub fn response_head(
        &mut self,
        at: Moment,
        status: u16,
        headers: Headers<'_>,
        observer: &mut impl Observer,
    ) {
        let mut streamed = false;
        if Outcome::of_status(status).is_some() {
            self.refusal = Some(Refusal::new(status, headers));
            self.answer.end_unanswered(at);
            self.prompt.release();
        } else {
            match ResponseReader::new(
                self.request(),
                headers,
                &self.response_decoders,
                self.answer.text_budget(),
            ) {
                Ok(response) => {
                    streamed = response.is_streamed();
                    self.answer.report_header_usage(&usage_in_headers(headers, self.request()));
                    self.response = Some(response);
                }
                Err(fault) => {
                    streamed = self.request().expects_stream();
                    self.stop_reading(at, fault, observer);
                }
            }
        }
        self.head = Some(ResponseHead { at: at.elapsed, status, streamed });
    }

    /// Takes the server's own times from all of the response's headers. One name may occur twice.
    pub fn response_times<'a>(&mut self, headers: impl Iterator<Item = (&'a str, &'a [u8])>) {
        let generates = self.request().operation().generates();
        self.answer.report_times(&ServerTimes::in_headers(headers, generates));
    }

    pub fn response_bytes(&mut self, at: Moment, bytes: &[u8], observer: &mut impl Observer) {
        self.answer.bytes_arrived(at);
        if let Some(refusal) = &mut self.refusal {
            return refusal.feed(bytes);
        }
        let (Some(response), Some(head)) = (&mut self.response, &mut self.head) else { return };
        let request = self.request.request();
        let result = response
            .feed(bytes, &mut |item: Item<'_>| self.answer.read(at, item, request, observer));
        head.streamed = response.is_streamed();
        if self.answer.dialect().is_some_and(|dialect| dialect.api == Api::Embeddings) {
            let classifies = response.has_labels();
            self.request.answered_as(if classifies {
                Operation::Classify
            } else {
                Operation::Embedding
            });
        }
        if let Err(fault) = result {
            self.stop_reading(at, fault, observer);
        }
        if self.prompt.keep() == Keep::UnlessReported && self.answer.choices().has_input_count() {
            self.prompt.release();
        }
    }

    pub fn metered(&self) -> Metered {
        match &self.response {
            Some(response) if response.has_backlog() => Metered::Partly,
            _ => Metered::Wholly,
        }
    }

    /// Gives up on reading the response. The client still receives all of it.
    pub fn stop_reading(&mut self, at: Moment, fault: Fault, observer: &mut impl Observer) {
        self.answer.stop_reading(at, fault);
        self.response = None;
        observer.fault(fault);
    }

    /// Ends the response. Only the first call counts. More of the request's body may still follow.
    pub fn response_end(&mut self, at: Moment, ending: Ending, observer: &mut impl Observer) {
        if self.ending.is_some() {
            return;
        }
        self.ending = Some((ending, at));
        if let Some(refusal) = &mut self.refusal {
            refusal.close();
        }
        if let Some(response) = &mut self.response {
            // What only the end reveals came with the last byte, unless a verdict has since gone by
            // its absence. The record must bear that verdict out.
            let last_byte = if self.verdict.is_some() { at } else { self.answer.last_byte() };
            let request = self.request.request();
            response
                .finish(&mut |item: Item<'_>| self.answer.read(last_byte, item, request, observer));
            if ending == Ending::Clean {
                // An empty body has no last byte.
                let end = if last_byte.elapsed.is_zero() { at } else { last_byte };
                response.end_cleanly(&mut |item: Item<'_>| {
                    self.answer.read(end, item, request, observer)
                });
                self.answer.end_cleanly(last_byte, request);
            }
        }
    }

    /// The WebSocket's 101 stands for the response's head.
    pub fn accept_on_websocket(&mut self) {
        let streamed = self.request().expects_stream();
        self.head = Some(ResponseHead { at: Duration::ZERO, status: 101, streamed });
    }

    /// Names the model, unless the request has.
    pub fn suggest_model(&mut self, model: &str) {
        self.request.suggest_model(model);
    }

    pub fn response_item(&mut self, at: Moment, item: Item<'_>, observer: &mut impl Observer) {
        self.answer.bytes_arrived(at);
        self.answer.read(at, item, self.request.request(), observer);
    }

    /// Decides the outcome. A request that has no class yet is judged by `objectives`.
    pub fn end(mut self: Box<Self>, objectives: Objectives) -> Ended {
        let criteria = self.criteria_or(objectives);
        self.criteria = Some(criteria);
        let (ending, at) = self.ending.unwrap_or((Ending::ClientLeft, self.answer.last_byte()));
        let (outcome, reason) = self.outcome(ending);
        if let Some(response) = &mut self.response {
            response.close();
        }
        let conclusion = Conclusion {
            outcome,
            reason,
            status: self.head.map(|head| head.status).or(ending.status()),
            has_tokens: self.has_tokens(outcome),
            objectives: criteria.objectives,
            facts: self.facts(criteria, at, Some(outcome)),
            verdict: self.verdict,
            server: self.server.take(),
        };
        Ended::new(self, conclusion)
    }

    pub fn phase(&self) -> Phase {
        let stream_expected = match self.criteria {
            Some(criteria) => criteria.stream_expected,
            None => self.request().can_ask_for_stream(),
        };
        if !self.is_streamed(stream_expected) {
            Phase::Unstreamed
        } else if self.answer.outputs().is_none() {
            Phase::Waiting
        } else {
            Phase::Streaming
        }
    }

    /// Returns what is known by now. Once a verdict has been returned, it never changes.
    pub fn progress(&mut self, now: Moment) -> Progress {
        let now = self.no_later_than_end(now);
        if let (Some(refusal), Some(head)) = (&mut self.refusal, self.head)
            && now.elapsed > head.at + REFUSAL_WAIT
        {
            refusal.close();
        }
        if self.verdict.is_none()
            && !self.refusal.as_ref().is_some_and(Refusal::is_open)
            && let Some(criteria) = self.criteria
        {
            let outcome = self.reported_failure().and_then(ErrorCode::outcome);
            let facts = self.facts(criteria, now, outcome);
            self.verdict = criteria.objectives.judge(&facts);
            if self.verdict == Some(Verdict::SlowTokens) {
                self.judged_tpot_at_limit = facts.tpot_at_limit;
            }
        }
        self.peek(now)
    }

    /// Returns the progress without judging, so its verdict is the last that was found.
    pub fn peek(&self, now: Moment) -> Progress {
        let now = self.no_later_than_end(now);
        let is_stream = self.phase() != Phase::Unstreamed;
        Progress {
            silence: self.answer.silence(now),
            ttft: self.answer.outputs().filter(|_| is_stream).map(|outputs| outputs.first),
            time_to_first_answer: self.answer.first_answer().filter(|_| is_stream),
            output_tokens: self.output(is_stream).map_or(0, |output| output.tokens),
            verdict: self.verdict,
        }
    }

    /// The longest gap between two outputs of a stream so far.
    pub fn longest_gap(&self) -> Duration {
        if self.phase() == Phase::Streaming { self.answer.longest_gap() } else { Duration::ZERO }
    }

    /// The measure that the verdict so far is about, and its limit.
    pub fn overrun(&self, now: Moment) -> Option<Overrun> {
        let (criteria, verdict) = (self.criteria?, self.verdict?);
        criteria
            .objectives
            .overrun(verdict, &self.facts(criteria, self.no_later_than_end(now), None))
    }

    pub(super) fn answer(&self) -> &Answer {
        &self.answer
    }

    pub(super) fn prompt(&self) -> &PromptCopy {
        &self.prompt
    }

    /// Whether the response has shown itself to be a stream.
    pub(super) fn is_stream(&self) -> bool {
        self.head.is_some_and(|head| head.streamed)
    }

    fn no_later_than_end(&self, now: Moment) -> Moment {
        self.ending.map_or(now, |(_, at)| at)
    }

    /// The criteria that are set, or else those of a class with these objectives.
    fn criteria_or(&self, objectives: Objectives) -> Criteria {
        let stream_expected = self.request().expects_stream();
        self.criteria.unwrap_or(Criteria { objectives, stream_expected })
    }

    /// Whether the response is a stream. Until it shows otherwise, it is what was `expected`.
    fn is_streamed(&self, expected: bool) -> bool {
        // Some servers call their streams JSON, so only a document shows that it is none.
        let is_undecided = self.answer.dialect().is_none() && self.answer.end().is_none();
        self.is_stream() || (expected && is_undecided)
    }

    /// The failure that the response itself reports, which holds however the exchange ends.
    fn reported_failure(&self) -> Option<ErrorCode> {
        match &self.refusal {
            Some(refusal) => Some(ErrorCode::HttpStatus(refusal.status())),
            None => self.answer.failure(),
        }
    }

    fn outcome(&self, ending: Ending) -> (Outcome, Option<ErrorCode>) {
        let answer = &self.answer;
        let client_left =
            if answer.outputs().is_some() { Outcome::Cancelled } else { Outcome::Abandoned };
        let failed = |reason: ErrorCode| (reason.outcome().unwrap_or(client_left), Some(reason));
        if let Some(reason) = self.reported_failure() {
            return failed(reason);
        }
        match (answer.unreadable(), ending) {
            (Some(fault), Ending::Clean) => failed(ErrorCode::Unreadable(fault)),
            (None, _) if self.has_bare_end_marker() => failed(ErrorCode::EndedEarly),
            (None, _) if answer.is_finished() => (Outcome::Completed, None),
            // For an API without a terminal event, a clean end completes the answer, unless
            // its last events could not be read.
            (None, Ending::Clean) => match (answer.skipped(), answer.dialect()) {
                (None, Some(dialect)) if dialect.ends_with_body => (Outcome::Completed, None),
                (Some(fault), Some(dialect)) if dialect.ends_with_body => {
                    failed(ErrorCode::Unreadable(fault))
                }
                _ => failed(ErrorCode::EndedEarly),
            },
            (_, Ending::ClientLeft) => (client_left, None),
            // The tap can answer 400 only while the upstream has not answered.
            (_, Ending::Failed(ErrorCode::UploadBroken)) if self.head.is_some() => {
                (client_left, Some(ErrorCode::UploadBroken))
            }
            (_, Ending::Failed(reason)) if self.head.is_none() && ending.status() == Some(400) => {
                (Outcome::ClientError, Some(reason))
            }
            (_, Ending::Failed(reason)) => failed(reason),
        }
    }

    /// Whether the answer's end was marked although the answer had not reached it. Gateways add a
    /// marker to a stream that broke off, and some servers to a request that they aborted.
    fn has_bare_end_marker(&self) -> bool {
        let answer = &self.answer;
        let needs_finish_reason = match answer.dialect() {
            Some(dialect) => dialect.needs_finish_reason,
            None => self.request().operation().generates(),
        };
        if !answer.is_terminated() || !needs_finish_reason || self.is_acknowledged() {
            return false;
        }
        if !self.has_finish_reason() {
            // A whole answer may have spent its tokens on reasoning that it does not show.
            let is_whole = self.response.as_ref().is_some_and(|it| !it.is_streamed());
            let has_output =
                answer.outputs().is_some() || (is_whole && answer.output(false).tokens > 0);
            return self.expects_finish_reason || !has_output;
        }
        // Some gateways spread one choice over several indexes, and finish only one of them.
        self.expects_finish_reason
            && self.request().choices() > 1
            && answer.choices().lack_a_finish_reason()
    }

    /// Whether the whole response says only that the request will run in the background.
    fn is_acknowledged(&self) -> bool {
        self.purpose() == Some(Purpose::Background) && self.head.is_some_and(|it| !it.streamed)
    }

    /// Whether an error in the body came in place of any output and any count.
    fn was_refused_in_body(&self) -> bool {
        self.answer.failure().is_some_and(|reason| reason != ErrorCode::BrokenOff)
            && self.answer.outputs().is_none()
            && !self.answer.choices().has_usage()
    }

    /// Whether the record has token counts. It has if the server accepted the request, or may
    /// have, and the response was readable.
    fn has_tokens(&self, outcome: Outcome) -> bool {
        let was_accepted = match self.head {
            Some(_) => self.is_accepted() && !self.was_refused_in_body() && !self.is_acknowledged(),
            None if !self.was_sent || self.request.is_cut_short() => false,
            None => {
                !matches!(outcome, Outcome::Unreachable | Outcome::Rejected | Outcome::ClientError)
            }
        };
        was_accepted && outcome != Outcome::Unreadable && self.answer.unreadable().is_none()
    }

    /// What the request is for, as far as the server has gone along with that.
    fn purpose(&self) -> Option<Purpose> {
        let answer = &self.answer;
        let is_whole = self.head.is_some_and(|head| !head.streamed);
        match self.request().purpose() {
            Some(Purpose::WarmUp) if answer.outputs().is_some() => None,
            Some(Purpose::Background) if is_whole && self.has_finish_reason() => None,
            // A verdict stands, even if the server says afterwards that it compacts.
            _ if self.verdict == Some(Verdict::SlowStart) => None,
            None => answer.choices().opens_with_compaction().then_some(Purpose::Compaction),
            asked => asked,
        }
    }

    /// The output so far, unless the operation has none or only the server can count it.
    pub(super) fn output(&self, streamed: bool) -> Option<Count> {
        let operation = self.request().operation();
        let output = self.answer.output(streamed);
        let is_reported = output.source == TokenSource::Usage && output.tokens > 0;
        (operation.generates() && (is_reported || operation.is_countable())).then_some(output)
    }

    /// The most output tokens that the request allows, over all its choices.
    fn token_limit(&self) -> Option<u64> {
        let request = self.request();
        request.max_tokens().map(|each| each.saturating_mul(request.choices()))
    }

    fn tpot_at_limit(&self) -> Option<Duration> {
        let now = self
            .token_limit()
            .and_then(|limit| self.answer.choices().tpot_at_limit(limit, self.answer.output(true)));
        now.max(self.judged_tpot_at_limit)
    }

    /// Collects the facts for a verdict, except those that need the final token counts.
    fn facts(&self, criteria: Criteria, now: Moment, outcome: Option<Outcome>) -> Facts {
        let request = self.request();
        let until = self.answer.end().unwrap_or(now);
        let streamed = self.is_streamed(criteria.stream_expected);
        let silence = self.answer.longest_silence(until).filter(|_| streamed).unwrap_or_default();
        // An unreadable answer's deadline runs for as long as its exchange does.
        let unreadable_silence = self.answer.unreadable_silence(now);
        let paused = if unreadable_silence.is_some() { now.paused } else { until.paused };
        Facts {
            outcome,
            purpose: self.purpose(),
            until: until.elapsed,
            elapsed: now.elapsed,
            stream_expected: criteria.stream_expected,
            streamed,
            head: self.head.map(|head| head.at),
            outputs: self.answer.outputs().filter(|_| streamed),
            tpot: None,
            tpot_at_limit: self.tpot_at_limit(),
            silence: silence.longest,
            server_silence: silence.longest_by_server,
            silence_began: Some(silence.began),
            unreadable_silence,
            upload_wait: until.upload_wait,
            read_wait: until.read_wait,
            paused,
            paused_before_output: self
                .answer
                .paused_before_output()
                .filter(|_| streamed)
                .unwrap_or(paused),
            uncached_input: match self.answer.input(request) {
                Some(input) => input.tokens.saturating_sub(input.cached.unwrap_or(0)),
                // A token has at least one byte, so this bound can only make a deadline later.
                None => request.body_bytes(),
            },
            output_limit: if request.operation().generates() {
                self.token_limit()
            } else {
                Some(0)
            },
            output_tokens: None,
            is_uncounted: !request.operation().is_countable() && !self.answer.choices().has_usage(),
        }
    }
}

/// How long a verdict waits for the body of an error that may hold another status.
const REFUSAL_WAIT: Duration = Duration::from_secs(1);

/// How an exchange ended, as the transport saw it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The response's body reached its end.
    Clean,
    ClientLeft,
    Failed(ErrorCode),
}

impl Ending {
    /// The status with which the tap itself answers, if the upstream has not.
    pub fn status(self) -> Option<u16> {
        match self {
            // A client that is stuck is dropped without an answer.
            Self::Clean | Self::ClientLeft | Self::Failed(ErrorCode::ClientTimeout) => None,
            Self::Failed(reason) => Some(reason.status()),
        }
    }
}

/// Receives gaps and faults as they occur, so that the meter need not store them.
pub trait Observer {
    /// Takes the time between two outputs of one choice.
    fn gap(&mut self, gap: Duration);
    fn fault(&mut self, fault: Fault);
}

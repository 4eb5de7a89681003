//! Accumulates a response's events into its state and its timings.

use std::time::Duration;

use super::choices::{Choices, ReportedInput};
use super::exchange::Observer;
use super::record::{Count, ErrorCode, Fault, FinishReason};
use super::slo::OutputSpan;
use super::text::Transcript;
use super::wait::Moment;
use super::wire::{Delta, Dialect, Event, Failure, Item, MAX_CHOICES, Request, ServerTimes, Usage};
use crate::base::budget::Budget;

/// What the events of one response add up to.
#[derive(Default)]
pub(super) struct Answer {
    last_byte: Moment,
    dialect: Option<&'static Dialect>,
    transcript: Option<Result<Transcript, Fault>>,
    text_budget: Option<Budget>,
    choices: Choices,
    /// Whether the latest event said that it is not the last.
    continues: bool,
    /// Boxed, since most servers tell their times only at the end, or never.
    server_times: Option<Box<ServerTimes>>,
    first_output: Option<Duration>,
    /// How long the tap had been paused by the first output.
    paused_before_output: Duration,
    /// When the first output came that was not reasoning.
    first_answer: Option<Duration>,
    last_output: Moment,
    silence: Silence,
    state: State,
    /// When the answer stopped being `Open`. No deadline runs after that.
    end: Option<Moment>,
    /// Why something was skipped since the last event that could be read.
    skipped: Option<Fault>,
    /// The longest wait for a byte while the answer could not be read.
    unreadable_silence: Option<Duration>,
    /// Whether an answer that cannot be read has marked its end, so that no more bytes are awaited.
    unreadable_has_ended: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    /// More output is expected.
    #[default]
    Open,
    /// No event has been recognised so far. Any may have been output, so only silence is measured.
    Unrecognised,
    /// Every choice has finished. Counts or an error may still follow.
    Finished,
    /// The terminal event has come, and whatever follows is ignored.
    Terminated,
    /// The server has reported an error, or has broken the answer off.
    Failed(ErrorCode),
    /// The meter has given up on reading the body.
    Unreadable(Fault),
}

impl Answer {
    pub(super) fn new(text_budget: Option<&Budget>) -> Self {
        let transcript = text_budget.map(|budget| Ok(Transcript::new(budget)));
        Self { transcript, text_budget: text_budget.cloned(), ..Self::default() }
    }

    /// Notes that bytes have come. It is called before they are read.
    pub(super) fn bytes_arrived(&mut self, at: Moment) {
        self.unreadable_silence = self.unreadable_silence(at);
        self.last_byte = at;
    }

    /// Takes the next item of the body.
    pub(super) fn read(
        &mut self,
        at: Moment,
        item: Item<'_>,
        request: &Request,
        observer: &mut impl Observer,
    ) {
        if self.state == State::Terminated {
            return;
        }
        match item {
            Item::Event(event, dialect) => {
                if self.state == State::Unrecognised {
                    self.end = None;
                    self.unreadable_silence = None;
                }
                self.dialect = Some(dialect);
                self.skipped = None;
                self.choices.add(at.elapsed, event, request, observer);
                let is_followed = |delta: &&Delta| (delta.index() as usize) < MAX_CHOICES;
                for delta in event.deltas().iter().filter(is_followed).filter(|it| it.has_output())
                {
                    self.add_output(at, delta);
                }
                if let Some(times) = &event.times {
                    self.report_times(times);
                }
                self.update_state(at, event, request.choices());
            }
            Item::End | Item::Done(_) if self.state == State::Unrecognised => {
                self.unreadable_silence = self.unreadable_silence(at);
                self.unreadable_has_ended = true;
            }
            Item::End | Item::Done(_) if self.failure().is_some() => {}
            Item::End | Item::Done(_) if self.continues => {}
            // Gateways add `[DONE]` to any stream, even to one that broke off.
            Item::Done(dialect) if !dialect.ends_with_done && !self.is_finished() => {}
            Item::End | Item::Done(_) => self.enter(State::Terminated, at),
            Item::Skipped(fault) => {
                // A run of skipped items is reported once, so that garbage costs little.
                if self.skipped.is_none() {
                    observer.fault(fault);
                }
                self.skipped = Some(fault);
                if self.dialect.is_none() {
                    self.enter(State::Unrecognised, at);
                }
            }
        }
    }

    /// Takes the counts in the response's headers.
    pub(super) fn report_header_usage(&mut self, usage: &Usage) {
        self.choices.report_header_usage(usage);
    }

    pub(super) fn report_times(&mut self, times: &ServerTimes) {
        if !times.is_empty() {
            self.server_times.get_or_insert_default().update(times);
        }
    }

    /// Stops the deadlines, because the response's status says that no answer will come.
    pub(super) fn end_unanswered(&mut self, at: Moment) {
        self.end.get_or_insert(at);
    }

    /// Notes that the body has reached its end, so that no further choice will begin. Some servers
    /// give fewer than were asked for.
    pub(super) fn end_cleanly(&mut self, at: Moment, request: &Request) {
        if self.state == State::Open && self.choices.cover_all_prompts(request) {
            self.enter(State::Finished, at);
        }
    }

    pub(super) fn stop_reading(&mut self, at: Moment, fault: Fault) {
        self.unreadable_silence = self.unreadable_silence(at);
        if !matches!(self.state, State::Terminated | State::Failed(_)) {
            self.unreadable_has_ended |= self.state == State::Finished;
            self.enter(State::Unreadable(fault), at);
        }
    }

    pub(super) fn keep_no_text(&mut self) {
        self.transcript = None;
        self.text_budget = None;
    }

    fn add_output(&mut self, at: Moment, delta: &Delta) {
        if self.first_output.is_none() {
            self.first_output = Some(at.elapsed);
            self.paused_before_output = at.paused;
        } else {
            self.silence.add_gap(self.last_output, at);
        }
        if self.first_answer.is_none() && delta.has_answer() {
            self.first_answer = Some(at.elapsed);
        }
        self.last_output = at;
        if let Some(Ok(transcript)) = &mut self.transcript
            && let Err(fault) = transcript.push(delta)
        {
            self.transcript = Some(Err(fault));
        }
    }

    /// Moves to the state that follows an event. `choices` is how many the request asked for.
    fn update_state(&mut self, at: Moment, event: &Event, choices: u64) {
        self.continues = event.continues;
        let reported = event.failure.map(|failure| self.cause_of(failure));
        if let Some(reason) = self.failure().or(reported) {
            self.enter(State::Failed(reason), at);
        } else if event.done {
            self.enter(State::Terminated, at);
        } else if self.choices.have_finished(choices) {
            self.enter(State::Finished, at);
        } else {
            // A choice that the request did not announce may start after the others have finished.
            self.state = State::Open;
            self.end = None;
        }
    }

    /// Once there has been output, the server has accepted the request and any error is its own.
    fn cause_of(&self, failure: Failure) -> ErrorCode {
        match failure {
            Failure::BrokenOff => ErrorCode::BrokenOff,
            Failure::Overload if self.first_output.is_none() => ErrorCode::OverloadInBody,
            Failure::InvalidRequest if self.first_output.is_none() => {
                ErrorCode::InvalidRequestInBody
            }
            _ => ErrorCode::ErrorInBody,
        }
    }

    /// Enters a state other than `Open`.
    fn enter(&mut self, state: State, at: Moment) {
        self.state = state;
        // An earlier end stands, unless there has been output since.
        if self.end.is_none_or(|end| end.elapsed < self.last_output.elapsed) {
            self.end = Some(at);
        }
    }

    pub(super) fn text_budget(&self) -> Option<&Budget> {
        self.text_budget.as_ref()
    }

    pub(super) fn server_times(&self) -> ServerTimes {
        self.server_times.as_deref().copied().unwrap_or_default()
    }

    pub(super) fn is_terminated(&self) -> bool {
        self.state == State::Terminated
    }

    pub(super) fn is_finished(&self) -> bool {
        matches!(self.state, State::Finished | State::Terminated)
    }

    /// The failure that the server has reported in the body.
    pub(super) fn failure(&self) -> Option<ErrorCode> {
        match self.state {
            State::Failed(reason) => Some(reason),
            _ => None,
        }
    }

    /// Why the answer cannot be measured, if it cannot.
    pub(super) fn unreadable(&self) -> Option<Fault> {
        match self.state {
            State::Unreadable(fault) => Some(fault),
            State::Unrecognised => self.skipped,
            _ if self.choices.are_too_many() => Some(Fault::TooManyChoices),
            _ => None,
        }
    }

    /// Why the latest events were skipped, if they were. One of them may have ended the answer.
    pub(super) fn skipped(&self) -> Option<Fault> {
        self.skipped
    }

    pub(super) fn end(&self) -> Option<Moment> {
        self.end
    }

    pub(super) fn outputs(&self) -> Option<OutputSpan> {
        Some(OutputSpan { first: self.first_output?, last: self.last_output.elapsed })
    }

    pub(super) fn paused_before_output(&self) -> Option<Duration> {
        self.first_output.map(|_| self.paused_before_output)
    }

    pub(super) fn longest_gap(&self) -> Duration {
        self.silence.longest
    }

    pub(super) fn first_answer(&self) -> Option<Duration> {
        self.first_answer
    }

    /// How long the next output has been awaited, not counting time spent waiting for the client.
    pub(super) fn silence(&self, now: Moment) -> Duration {
        match self.end {
            Some(_) => self.unreadable_wait(now).unwrap_or_default(),
            None => now.server_time_since(self.last_output),
        }
    }

    /// The longest wait for a byte while the answer could not be read, with the current wait.
    pub(super) fn unreadable_silence(&self, now: Moment) -> Option<Duration> {
        self.unreadable_silence.max(self.unreadable_wait(now))
    }

    fn unreadable_wait(&self, now: Moment) -> Option<Duration> {
        let is_waiting = matches!(self.state, State::Unrecognised | State::Unreadable(_))
            && !self.unreadable_has_ended;
        is_waiting.then(|| now.server_time_since(self.last_byte))
    }

    /// The longest silence between the first output and `until`, or `None` if there was no output.
    pub(super) fn longest_silence(&self, until: Moment) -> Option<Silence> {
        self.first_output?;
        let mut silence = self.silence;
        if self.is_finished() {
            silence.add_server_wait(self.last_output, until);
        } else {
            silence.add_gap(self.last_output, until);
        }
        Some(silence)
    }

    /// The reason of the first choice that has one.
    pub(super) fn finish_reason(&self) -> Option<FinishReason> {
        match self.choices.finish_reason()? {
            FinishReason::Stop if self.choices.called_tool() && self.dialect?.stops_after_tools => {
                Some(FinishReason::ToolCalls)
            }
            reason => Some(reason),
        }
    }

    /// The input that the server reported, summed over the request's prompts.
    pub(super) fn input(&self, request: &Request) -> Option<ReportedInput> {
        let batches = self.dialect.is_some_and(|dialect| dialect.batches);
        self.choices.input(request, batches, self.is_finished())
    }

    /// The server's count if it covers all the output, and otherwise an estimate that builds on it.
    pub(super) fn output(&self, streamed: bool) -> Count {
        self.choices.output(streamed, self.is_finished())
    }

    pub(super) fn choices(&self) -> &Choices {
        &self.choices
    }

    pub(super) fn last_byte(&self) -> Moment {
        self.last_byte
    }

    /// The response's dialect, once an event has been read.
    pub(super) fn dialect(&self) -> Option<&'static Dialect> {
        self.dialect
    }

    /// The output's text if it is kept, or why it did not fit.
    pub(super) fn transcript(&self) -> Option<Result<&Transcript, Fault>> {
        Some(self.transcript.as_ref()?.as_ref().map_err(|&fault| fault))
    }
}

/// The longest silence after an answer's first output, measured in two ways.
#[derive(Clone, Copy, Default)]
pub struct Silence {
    /// The longest gap between outputs, as the client saw it.
    pub longest: Duration,
    /// The longest silence, not counting time spent waiting for the client.
    pub longest_by_server: Duration,
    /// When `longest_by_server` began.
    pub began: Duration,
}

impl Silence {
    /// Takes a silence in which the client was waiting for more output.
    fn add_gap(&mut self, from: Moment, to: Moment) {
        self.longest = self.longest.max(to.elapsed.saturating_sub(from.elapsed));
        self.add_server_wait(from, to);
    }

    /// Takes a silence that counts against the server even if no more output followed it.
    fn add_server_wait(&mut self, from: Moment, to: Moment) {
        let wait = to.server_time_since(from);
        if wait > self.longest_by_server {
            self.longest_by_server = wait;
            self.began = from.elapsed;
        }
    }
}

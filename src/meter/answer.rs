//! Accumulates a response's events into its timings, its token counts and its state.

mod choice;
mod counts;
mod silence;
mod totals;
mod tpot;

use std::time::Duration;

use smallvec::SmallVec;

use super::observer::Observer;
use super::text::Transcript;
use super::wait::Moment;
use crate::base::budget::Budget;
use crate::meter::record::{Cause, Fault, FinishReason};
use crate::meter::slo::OutputSpan;
use crate::meter::wire::{
    Delta, Dialect, Event, Failure, Item, MAX_CHOICES, Request, ServerTimes, Unseen, Usage,
};
use choice::{Choice, FirstOutputTokens, is_with_first};
use counts::{Amount, TokenCounts};
use silence::Silence;

/// Holds what the events of one response add up to.
#[derive(Default)]
pub(super) struct Answer {
    /// When the latest bytes of the response came.
    pub(super) last_byte: Moment,
    /// The response's dialect, once an event has been read.
    pub(super) dialect: Option<&'static Dialect>,
    /// The output's text. It is `None` if it is not needed, and an error if it did not fit.
    pub(super) transcript: Option<Result<Transcript, Fault>>,
    text_budget: Option<Budget>,
    choices: SmallVec<[Choice; 1]>,
    /// How many choices have started and not finished.
    running: u64,
    /// How many choices have finished.
    finished: u64,
    /// The choice that the latest event finished.
    just_finished: Option<u32>,
    /// Whether the latest event said that it is not the last.
    continues: bool,
    /// The counts of the whole request, as opposed to those of each choice.
    counts: TokenCounts,
    /// Whether the output count came in a header, and so covers all the output that follows.
    is_counted_in_header: bool,
    /// This is boxed, since most servers tell their times only at the end, or never.
    server_times: Option<Box<ServerTimes>>,
    first_output: Option<Duration>,
    /// How long the tap had been paused by the first output.
    paused_before_output: Duration,
    /// When the first output came that was not reasoning.
    first_answer: Option<Duration>,
    last_output: Moment,
    silence: Silence,
    total: Amount,
    reasoning_bytes: u64,
    has_media: bool,
    /// The unseen work of which the server told by the first output.
    unseen_at_start: Option<Unseen>,
    /// Whether it told of any after that.
    has_unseen_later: bool,
    called_tool: bool,
    /// Whether choices beyond [`MAX_CHOICES`] were dropped.
    overflowed: bool,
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
    Failed(Cause),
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
                self.add_event(at, event, observer);
                self.add_usage(event, request);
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
        self.counts.report(usage);
        self.is_counted_in_header = usage.output().is_some();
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
        let by_prompt = self.choices.chunks(request.choices_per_prompt() as usize);
        let answered = by_prompt.filter(|choices| choices.iter().any(|it| it.started)).count();
        let has_all_prompts =
            self.finished == request.prompts() || answered as u64 >= request.prompts();
        if self.state == State::Open && self.running == 0 && has_all_prompts {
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

    /// Adds an event's output.
    fn add_event(&mut self, at: Moment, event: &Event, observer: &mut impl Observer) {
        // A count for the whole request says nothing about a choice that starts later.
        let may_count_first_output = event.usage_choice.is_some()
            || self.first_output.is_none_or(|first| is_with_first(first, at.elapsed));
        let mut first_tokens =
            if may_count_first_output { FirstOutputTokens::of(event) } else { None };
        if self.first_output.is_none() {
            self.unseen_at_start = self.unseen_at_start.max(event.unseen);
        } else {
            self.has_unseen_later |= event.unseen.is_some();
        }
        let mut overflowed = event.overflowed;
        for delta in event.deltas() {
            if (delta.index() as usize) < MAX_CHOICES {
                self.add_delta(at, delta, &mut first_tokens, observer);
            } else {
                overflowed = true;
            }
        }
        if overflowed && !self.overflowed {
            self.overflowed = true;
            observer.fault(Fault::TooManyChoices);
        }
    }

    /// Adds what an event says about one choice. `first_tokens` is the event's running count.
    fn add_delta(
        &mut self,
        at: Moment,
        delta: &Delta,
        first_tokens: &mut Option<FirstOutputTokens>,
        observer: &mut impl Observer,
    ) {
        let index = delta.index() as usize;
        if index >= self.choices.len() {
            self.choices.resize_with(index + 1, Choice::default);
        }
        let choice = &mut self.choices[index];
        if !choice.started {
            choice.started = true;
            self.running += 1;
        }
        if delta.finish.is_some() {
            if !choice.is_finished {
                choice.is_finished = true;
                self.running -= 1;
                self.finished += 1;
            }
            choice.finish = delta.finish;
        } else if choice.is_finished && delta.has_output() {
            // Some servers give a finish reason after the reasoning, and then go on.
            choice.is_finished = false;
            self.running += 1;
            self.finished -= 1;
        }
        if !delta.has_output() {
            return;
        }

        if let Some(gap) = choice.add_output(at.elapsed, delta, first_tokens) {
            observer.gap(gap);
        }
        self.add_output(at, delta);
    }

    /// Adds one choice's output to the timings and counts of the whole answer.
    fn add_output(&mut self, at: Moment, delta: &Delta) {
        if !self.is_counted_in_header {
            self.counts.add_output(Amount::of(delta));
        }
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
        self.called_tool |= delta.has_tool_call();
        self.total = self.total + Amount::of(delta);
        self.has_media |= delta.media;
        self.reasoning_bytes += delta.reasoning.bytes();
        if let Some(Ok(transcript)) = &mut self.transcript
            && let Err(fault) = transcript.push(delta)
        {
            self.transcript = Some(Err(fault));
        }
    }

    /// Moves to the state that follows an event. `choices` is how many the request asked for.
    fn update_state(&mut self, at: Moment, event: &Event, choices: u64) {
        self.continues = event.continues;
        let finishing = event.deltas().iter().rfind(|delta| delta.finish.is_some());
        self.just_finished = finishing.map(Delta::index);
        let reported = event.failure.map(|failure| self.cause_of(failure));
        if let Some(cause) = self.failure().or(reported) {
            self.enter(State::Failed(cause), at);
        } else if event.done {
            self.enter(State::Terminated, at);
        } else if self.running == 0 && self.finished >= choices {
            self.enter(State::Finished, at);
        } else {
            // A choice that the request did not announce may start after the others have finished.
            self.state = State::Open;
            self.end = None;
        }
    }

    /// Once there has been output, the server has accepted the request and any error is its own.
    fn cause_of(&self, failure: Failure) -> Cause {
        match failure {
            Failure::BrokenOff => Cause::BrokenOff,
            Failure::Overload if self.first_output.is_none() => Cause::OverloadInBody,
            Failure::InvalidRequest if self.first_output.is_none() => Cause::InvalidRequestInBody,
            _ => Cause::ErrorInBody,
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
}

/// These methods report on the answer so far.
impl Answer {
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
    pub(super) fn failure(&self) -> Option<Cause> {
        match self.state {
            State::Failed(cause) => Some(cause),
            _ => None,
        }
    }

    /// Whether a choice has had output but never a finish reason.
    pub(super) fn has_choice_without_finish_reason(&self) -> bool {
        self.choices.iter().any(|choice| choice.outputs.is_some() && choice.finish.is_none())
    }

    /// Why the answer cannot be measured, if it cannot.
    pub(super) fn unreadable(&self) -> Option<Fault> {
        match self.state {
            State::Unreadable(fault) => Some(fault),
            State::Unrecognised => self.skipped,
            _ if self.overflowed && self.counts.usage.is_empty() => Some(Fault::TooManyChoices),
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

    pub(super) fn opens_with_compaction(&self) -> bool {
        self.unseen_at_start == Some(Unseen::Compaction)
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

    /// Whether all the output was of a kind that a tokenizer cannot count, such as token ids.
    pub(super) fn is_textless(&self) -> bool {
        self.first_output.is_some() && self.total.text.bytes == 0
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

    pub(super) fn output_events(&self) -> u64 {
        self.total.events
    }

    /// The reason of the first choice that has one.
    pub(super) fn finish_reason(&self) -> Option<FinishReason> {
        match self.choices.iter().find_map(|choice| choice.finish)? {
            FinishReason::Stop if self.called_tool && self.dialect?.stops_after_tools => {
                Some(FinishReason::ToolCalls)
            }
            reason => Some(reason),
        }
    }

    /// Counts the end tokens, which have no text. There is one for each choice that the model
    /// ended.
    pub(super) fn end_tokens(&self) -> u64 {
        let has_end_token = |choice: &&Choice| {
            matches!(choice.finish, Some(FinishReason::Stop | FinishReason::ToolCalls))
        };
        self.choices.iter().filter(has_end_token).count() as u64
    }
}

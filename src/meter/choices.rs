//! Follows each choice of an answer, and works out the answer's tokens and its time for each.

use std::ops::Add;
use std::time::Duration;

use smallvec::SmallVec;

use super::exchange::Observer;
use super::record::{Count, Fault, FinishReason, TokenSource};
use super::slo::OutputSpan;
use super::wire::{Delta, Event, MAX_CHOICES, Request, TextSize, Unseen, Usage};

/// The alternative outputs of one answer, and the counts that the server reported of them.
#[derive(Default)]
pub(super) struct Choices {
    choices: SmallVec<[Choice; 1]>,
    /// How many have started and not finished.
    running: u64,
    finished: u64,
    /// The choice that the latest event finished.
    just_finished: Option<u32>,
    /// Whether choices beyond [`MAX_CHOICES`] were dropped.
    overflowed: bool,
    /// The counts of the whole request, as opposed to those of each choice.
    counts: TokenCounts,
    /// Whether the output count came in a header, and so covers all the output that follows.
    is_counted_in_header: bool,
    first_output: Option<Duration>,
    total: Amount,
    shown_reasoning: Amount,
    has_media: bool,
    called_tool: bool,
    /// The unseen work of which the server told by the first output.
    unseen_at_start: Option<Unseen>,
    /// That of which it told afterwards.
    unseen_later: Option<Unseen>,
}

impl Choices {
    pub(super) fn report_header_usage(&mut self, usage: &Usage) {
        self.counts.report(usage);
        self.is_counted_in_header = usage.output().is_some();
    }

    pub(super) fn add(
        &mut self,
        at: Duration,
        event: &Event,
        request: &Request,
        observer: &mut impl Observer,
    ) {
        if self.first_output.is_none() {
            self.unseen_at_start = self.unseen_at_start.max(event.unseen);
        } else {
            self.unseen_later = self.unseen_later.max(event.unseen);
        }
        // A count for the whole request says nothing about a choice that starts later.
        let may_count_first_output = event.usage_choice.is_some()
            || self.first_output.is_none_or(|first| is_with_first(first, at));
        let mut first_tokens =
            if may_count_first_output { FirstOutputTokens::of(event) } else { None };
        let mut overflowed = event.overflowed;
        for delta in event.deltas() {
            if (delta.index() as usize) >= MAX_CHOICES {
                overflowed = true;
            } else if let Some(gap) = self.add_delta(at, delta, &mut first_tokens) {
                observer.gap(gap);
            }
        }
        if overflowed && !self.overflowed {
            self.overflowed = true;
            observer.fault(Fault::TooManyChoices);
        }
        self.add_usage(event, request);
        self.just_finished =
            event.deltas().iter().rfind(|it| it.finish.is_some()).map(Delta::index);
    }

    /// Returns the gap before the delta's output. `first_tokens` is its event's running count.
    fn add_delta(
        &mut self,
        at: Duration,
        delta: &Delta,
        first_tokens: &mut Option<FirstOutputTokens>,
    ) -> Option<Duration> {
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
            return None;
        }

        let amount = Amount::of(delta);
        if !self.is_counted_in_header {
            self.counts.add_output(amount);
        }
        self.first_output.get_or_insert(at);
        self.total = self.total + amount;
        if delta.reasoning.bytes() > 0 {
            self.shown_reasoning = self.shown_reasoning + amount;
        }
        self.has_media |= delta.media;
        self.called_tool |= delta.has_tool_call();
        choice.add_output(at, delta, first_tokens)
    }

    /// Whether at least so many have finished, and none is running.
    pub(super) fn have_finished(&self, wanted: u64) -> bool {
        self.running == 0 && self.finished >= wanted
    }

    /// Whether none is running, and each prompt has one. Some servers give fewer than were asked for.
    pub(super) fn cover_all_prompts(&self, request: &Request) -> bool {
        let by_prompt = self.choices.chunks(request.choices_per_prompt() as usize);
        let answered = by_prompt.filter(|choices| choices.iter().any(|it| it.started)).count();
        self.running == 0
            && (self.finished == request.prompts() || answered as u64 >= request.prompts())
    }

    /// Whether some were dropped, and no count of the whole request makes up for that.
    pub(super) fn are_too_many(&self) -> bool {
        self.overflowed && self.counts.usage.is_empty()
    }

    pub(super) fn finish_reason(&self) -> Option<FinishReason> {
        self.choices.iter().find_map(|choice| choice.finish)
    }

    /// Whether one has had output but never a finish reason.
    pub(super) fn lack_a_finish_reason(&self) -> bool {
        self.choices.iter().any(|choice| choice.outputs.is_some() && choice.finish.is_none())
    }

    pub(super) fn called_tool(&self) -> bool {
        self.called_tool
    }

    pub(super) fn opens_with_compaction(&self) -> bool {
        self.unseen_at_start == Some(Unseen::Compaction)
    }

    pub(super) fn output_events(&self) -> u64 {
        self.total.events
    }

    /// Whether all the output was of a kind that a tokenizer cannot count, such as token ids.
    pub(super) fn is_textless(&self) -> bool {
        self.total.events > 0 && self.total.text.bytes == 0
    }

    /// The end tokens have no text. There is one for each choice that the model ended.
    pub(super) fn end_tokens(&self) -> u64 {
        let has_end_token = |choice: &&Choice| {
            matches!(choice.finish, Some(FinishReason::Stop | FinishReason::ToolCalls))
        };
        self.choices.iter().filter(has_end_token).count() as u64
    }

    /// Takes an event's counts, as those of a choice or of the whole request.
    fn add_usage(&mut self, event: &Event, request: &Request) {
        if event.usage.is_empty() {
            return;
        }
        if let Some(index) = event.usage_choice {
            if let Some(choice) = self.choices.get_mut(index as usize) {
                choice.counts.report(&event.usage);
            }
        } else if let Some(index) = self.just_finished
            && event.deltas().is_empty()
            && self.reports_in_parts(request)
        {
            self.add_closing_report(index as usize, &event.usage, request);
        } else {
            self.counts.report(&event.usage);
        }
    }

    /// Whether a report that follows the end of a choice covers only a part of the request. It
    /// does while choices are still to finish, or if an earlier one did.
    fn reports_in_parts(&self, request: &Request) -> bool {
        // A server that has counted the whole request on the way goes on doing so.
        self.counts.usage.output().is_none()
            && (self.finished < request.choices()
                || self.choices.iter().any(|choice| choice.counts.is_closing_report))
    }

    /// Takes a report that covers the choice at `index`, and those of the same prompt that have
    /// finished without a report of their own.
    fn add_closing_report(&mut self, index: usize, usage: &Usage, request: &Request) {
        let per_prompt = request.choices_per_prompt() as usize;
        let Some(choices) = self.choices.chunks_mut(per_prompt).nth(index / per_prompt) else {
            return;
        };
        for (position, choice) in choices.iter_mut().enumerate() {
            if position == index % per_prompt {
                choice.counts.report(usage);
                choice.counts.is_closing_report = true;
            } else if choice.is_finished && !choice.counts.is_closing_report {
                choice.counts.usage = Usage::default();
                choice.counts.report(&usage.without_output());
                choice.counts.is_closing_report = true;
            }
        }
    }

    /// Whether the server has reported any count.
    pub(super) fn has_usage(&self) -> bool {
        !self.counts.usage.is_empty()
            || self.choices.iter().any(|choice| !choice.counts.usage.is_empty())
    }

    pub(super) fn has_input_count(&self) -> bool {
        self.counts.input().is_some()
            || self.choices.first().is_some_and(|choice| choice.counts.input().is_some())
    }

    /// `batches` says whether the API counts each prompt of a batch apart.
    pub(super) fn input(
        &self,
        request: &Request,
        batches: bool,
        is_finished: bool,
    ) -> Option<ReportedInput> {
        if let Some(input) = self.counts.input() {
            return Some(input);
        }
        // Every choice of a prompt reports that same prompt, so take one report for each prompt.
        let per_prompt = if !batches {
            MAX_CHOICES
        } else if is_finished && self.choices.len() as u64 == request.prompts() {
            // The server may have ignored `n`.
            1
        } else {
            request.choices_per_prompt() as usize
        };
        self.choices
            .chunks(per_prompt)
            .filter_map(|choices| choices.iter().find_map(|choice| choice.counts.input()))
            .reduce(|total, prompt| ReportedInput {
                tokens: total.tokens + prompt.tokens,
                cached: sum([total.cached, prompt.cached]),
            })
    }

    pub(super) fn output(&self, streamed: bool, is_finished: bool) -> Count {
        if self.counts.is_current() {
            return self.counts.output(streamed);
        }
        let by_choice = || self.choices.iter().map(|choice| &choice.counts);
        let mut with_report = by_choice().filter(|counts| counts.usage.output().is_some());
        let Some(first) = with_report.next() else { return self.counts.output(streamed) };
        // If only the last event of a finished answer has a count, it is the sum of all choices.
        if with_report.next().is_none() && first.is_current() && is_finished {
            return first.output(streamed);
        }
        let reported = sum(by_choice().map(|counts| counts.usage.output()));
        let uncounted = by_choice().fold(Amount::default(), |sum, counts| sum + counts.uncounted);
        uncounted.added_to(reported, streamed)
    }

    /// The reasoning tokens that the server reported.
    pub(super) fn reasoning(&self) -> Option<u64> {
        let by_choice = self.choices.iter().map(|choice| choice.counts.usage.reasoning());
        self.counts.usage.reasoning().or_else(|| sum(by_choice))
    }
}

/// Adds up the counts that are known, and returns `None` if none is.
fn sum(counts: impl IntoIterator<Item = Option<u64>>) -> Option<u64> {
    counts.into_iter().flatten().reduce(|sum, count| sum + count)
}

/// What is known of an answer's time per output token.
#[derive(Clone, Copy, Default)]
pub(super) struct Tpot {
    /// `None` where the tokens that were spent at the first output cannot be told.
    pub(super) measured: Option<Duration>,
    /// The value for the verdict, which goes by the best guess where tokens were not counted.
    pub(super) judged: Option<Duration>,
}

impl Choices {
    /// The time from each choice's first output to its last, divided by the tokens in that time.
    pub(super) fn tpot(&self, output: Count) -> Tpot {
        let Some(span) = self.decoding_time() else { return Tpot::default() };
        // Running counts tell the tokens of some openings. Those of the others must be inferred.
        let mut counted = None;
        let mut opening = Amount::default();
        let mut later_events = 0;
        let mut opens_with_tool_call = false;
        for choice in &self.choices {
            later_events += choice.events - choice.opening.events;
            if let Some(first) = choice.first_tokens {
                let by_tokenizer = output.source == TokenSource::Tokenizer;
                *counted.get_or_insert(0) +=
                    if by_tokenizer { first.in_text } else { first.reported };
            } else {
                opening = opening + choice.opening;
                opens_with_tool_call |= choice.opens_with_tool_call;
            }
        }
        let hidden = match (counted, output.source) {
            (None, TokenSource::Usage) => self.hidden_tokens(output.tokens),
            // The running counts left out thinking that only the last count has.
            (Some(counted), TokenSource::Usage)
                if self.shown_reasoning.events == 0 && self.reasoning() > Some(counted) =>
            {
                Hidden::Anywhere
            }
            // A piece of audio or of a picture may hold any number of tokens.
            (_, TokenSource::Estimate | TokenSource::Tokenizer) if self.has_media => {
                return Tpot::default();
            }
            (_, TokenSource::Estimate | TokenSource::Tokenizer) if self.hides_work_amid_text() => {
                // The count comes at the end, so a client that leaves early would make a fast
                // model look slow.
                if self.finished == 0 {
                    return Tpot::default();
                }
                Hidden::Anywhere
            }
            _ => Hidden::AtStart(0),
        };
        let spent =
            counted.unwrap_or(0) + if let Hidden::AtStart(tokens) = hidden { tokens } else { 0 };
        // Each later event holds a token, which bounds how many the opening can hold.
        let after_opening = |tokens: u64, in_opening: u64| {
            let left = tokens.checked_sub(spent)?;
            left.checked_sub(in_opening.min(left.saturating_sub(later_events)).max(opening.events))
        };

        // An end token, or the marker that closes a call, comes after the span.
        let output = match (hidden, output.source, self.tokens_by_last_outputs()) {
            (Hidden::AtStart(_), TokenSource::Usage, Some(tokens)) => {
                Count { tokens: tokens.min(output.tokens), ..output }
            }
            _ => output,
        };
        // An opening that is a block of tokens has about its share of the text.
        let share = output.tokens.saturating_sub(spent).saturating_mul(opening.best_guess())
            / self.total.best_guess().max(1);
        let most = after_opening(output.tokens, opening.fewest_tokens().min(share));
        let is_block_unknown = opening.fewest_tokens() > opening.events
            && is_clearly_more(most.unwrap_or(0), after_opening(output.tokens, share).unwrap_or(0));
        // A server's tool parser holds tokens back until it has the call's name, or the whole call.
        let is_call_held =
            opens_with_tool_call && is_clearly_more(output.tokens, self.total.events);
        let is_known = matches!(hidden, Hidden::AtStart(_)) && !is_block_unknown && !is_call_held;

        let guessed = |tokens| after_opening(tokens, opening.best_guess());
        let judged = match (output.source, hidden) {
            (TokenSource::Estimate, _) => guessed(output.tokens.max(self.total.best_guess())),
            (_, Hidden::UncountedAtStart) => guessed(output.tokens.min(self.total.best_guess())),
            _ => most,
        };
        Tpot {
            measured: per_token(span, most.filter(|_| is_known)),
            judged: per_token(span, judged),
        }
    }

    /// The tokens up to each choice's last output, if running counts tell them.
    fn tokens_by_last_outputs(&self) -> Option<u64> {
        let of = |choice: &Choice| {
            let tokens = choice.counts.at_last_output;
            // A count that has not kept up with the events is a placeholder.
            let is_running = choice.first_tokens.is_some() && tokens >= choice.events;
            (is_running && choice.counts.is_current()).then_some(tokens)
        };
        self.choices.iter().filter(|choice| choice.events > 0).map(of).sum()
    }

    /// Whether the server has said that the text leaves out tokens that came after its start.
    fn hides_work_amid_text(&self) -> bool {
        [self.unseen_at_start, self.unseen_later].contains(&Some(Unseen::SummarisedThinking))
            || (self.unseen_later.is_some() && self.shown_reasoning.events == 0)
    }

    /// Which of the server's count of `tokens` the stream did not show.
    fn hidden_tokens(&self, tokens: u64) -> Hidden {
        let shows_reasoning = self.shown_reasoning.events > 0;
        let text = self.shown_reasoning.text;
        let has_thought = self.unseen_at_start.is_some() || self.unseen_later.is_some();
        let guess = self.total.best_guess();
        // Servers strip the end token, and the markers around reasoning and calls.
        let markers = if self.called_tool { 48 } else { 16 };
        let shown = self.shown_reasoning.best_guess() + u64::from(text.non_ascii);
        let most_shown = text.bytes.min(shown * 3 / 2 + 16);
        let reasoning = self.reasoning().filter(|_| !self.opens_with_compaction());
        match reasoning {
            // What was streamed is only a summary, which may have come at any point.
            Some(count) if shows_reasoning && count > most_shown => Hidden::Anywhere,
            Some(1..) if shows_reasoning => Hidden::AtStart(0),
            Some(1..) if self.unseen_later.is_some() => Hidden::Anywhere,
            Some(count @ 1..) => Hidden::AtStart(count),
            // Text tells nothing of the tokens of sound, pictures and ids.
            _ if self.has_media || !is_clearly_more(tokens, self.total.events) => {
                Hidden::AtStart(0)
            }
            None if has_thought && !shows_reasoning => {
                let is_before = self.unseen_later.is_none() && !self.opens_with_compaction();
                if is_before { Hidden::UncountedAtStart } else { Hidden::Anywhere }
            }
            None if has_thought && tokens > guess * 3 / 2 + markers => Hidden::Anywhere,
            _ => {
                // A character outside ASCII can take a token for each of its bytes.
                let most = 2 * (guess + u64::from(self.total.text.non_ascii)) + markers;
                if tokens > most { Hidden::Anywhere } else { Hidden::AtStart(0) }
            }
        }
    }

    /// The TPOT that the answer would have if it reached `limit` tokens with no further delay.
    pub(super) fn tpot_at_limit(&self, limit: u64, output: Count) -> Option<Duration> {
        // Some servers ignore the limit, or leave reasoning out of it.
        if self.total.events > limit
            || (output.source == TokenSource::Usage && output.tokens > limit)
        {
            return None;
        }
        let begun = self.choices.iter().filter(|choice| choice.outputs.is_some()).count();
        per_token(self.decoding_time()?, limit.checked_sub(begun as u64))
    }

    /// The time from first to last output, summed over the choices. `None` if each had only one.
    fn decoding_time(&self) -> Option<Duration> {
        if self.choices.iter().all(|choice| choice.events == choice.opening.events) {
            return None;
        }
        let spans = self.choices.iter().filter_map(|choice| choice.outputs);
        Some(spans.map(|outputs| outputs.last.saturating_sub(outputs.first)).sum())
    }
}

/// When the tokens were generated that a stream does not show.
#[derive(Clone, Copy)]
enum Hidden {
    /// So many came before the first output.
    AtStart(u64),
    UncountedAtStart,
    Anywhere,
}

/// Whether `count` is over a tenth more than `other`.
fn is_clearly_more(count: u64, other: u64) -> bool {
    count.saturating_mul(10) > other.saturating_mul(11)
}

fn per_token(span: Duration, tokens: Option<u64>) -> Option<Duration> {
    span.checked_div(u32::try_from(tokens?).ok()?)
}

/// What is known about one of the alternative outputs that a request asked for.
#[derive(Default)]
struct Choice {
    /// Whether any event has mentioned the choice.
    started: bool,
    outputs: Option<OutputSpan>,
    /// How many events had output for the choice.
    events: u64,
    /// The first output, with those that came together with it.
    opening: Amount,
    opens_with_tool_call: bool,
    /// Known only if the first output came with a running count.
    first_tokens: Option<FirstOutputTokens>,
    finish: Option<FinishReason>,
    /// Whether a finish reason has come, and no output after it.
    is_finished: bool,
    counts: TokenCounts,
}

impl Choice {
    /// Adds an output, and returns the gap before it. `running_count` is that of its event.
    fn add_output(
        &mut self,
        at: Duration,
        delta: &Delta,
        running_count: &mut Option<FirstOutputTokens>,
    ) -> Option<Duration> {
        let gap = self.outputs.map(|outputs| at.saturating_sub(outputs.last));
        let first = self.outputs.map_or(at, |outputs| outputs.first);
        self.outputs = Some(OutputSpan { first, last: at });
        if self.events == 0 {
            self.opens_with_tool_call = delta.has_tool_call();
        }
        self.events += 1;
        self.counts.add_output(Amount::of(delta));
        if is_with_first(first, at) {
            self.opening = self.opening + Amount::of(delta);
            if let Some(count) = running_count {
                let in_text_before = self.first_tokens.map_or(0, |earlier| earlier.in_text);
                let in_text = (in_text_before + count.in_text).min(count.reported);
                self.first_tokens = Some(FirstOutputTokens { in_text, ..*count });
                // The count covers every choice that starts in this event, so the others get zero.
                *count = FirstOutputTokens::default();
            }
        }
        gap
    }
}

/// Whether an output came so soon after the first that both were held back and sent together.
fn is_with_first(first: Duration, at: Duration) -> bool {
    at.saturating_sub(first) <= Duration::from_millis(1)
}

/// Counts the tokens that had been generated when a choice's first output came. TPOT leaves them
/// out, since their time is part of TTFT.
#[derive(Clone, Copy, Default)]
struct FirstOutputTokens {
    /// The server's own count.
    reported: u64,
    /// The part of that count which a tokenizer can find in the text.
    in_text: u64,
}

impl FirstOutputTokens {
    /// Reads an event's running count, if it has one.
    fn of(event: &Event) -> Option<Self> {
        let reported = event.usage.output().filter(|&count| count > 0)?;
        let visible = reported.saturating_sub(event.usage.reasoning().unwrap_or(0));
        // A token has at least one byte, so the text's length is an upper bound.
        let bytes = event.deltas().iter().map(Delta::text_bytes).sum();
        Some(Self { reported, in_text: visible.min(bytes).max(1) })
    }
}

/// The token counts of one choice, or of a whole request.
#[derive(Default)]
struct TokenCounts {
    usage: Usage,
    /// The output that came after the last count.
    uncounted: Amount,
    /// The first count that covered the latest output. Later ones add tokens that have no text.
    at_last_output: u64,
    /// Whether the counts came in an event of their own, right after their choice had finished.
    is_closing_report: bool,
}

impl TokenCounts {
    /// Takes a report from the server. One without an output count confirms the previous count.
    fn report(&mut self, usage: &Usage) {
        self.usage.update(usage);
        if let Some(count) = self.usage.output() {
            if self.uncounted.events > 0 {
                self.at_last_output = count;
            }
            self.uncounted = Amount::default();
        }
    }

    fn add_output(&mut self, output: Amount) {
        self.uncounted = self.uncounted + output;
    }

    /// Whether the server's output count covers all the output so far.
    fn is_current(&self) -> bool {
        self.usage.output().is_some() && self.uncounted.events == 0
    }

    fn input(&self) -> Option<ReportedInput> {
        Some(ReportedInput { tokens: self.usage.input()?, cached: self.usage.cached() })
    }

    fn output(&self, streamed: bool) -> Count {
        self.uncounted.added_to(self.usage.output(), streamed)
    }
}

/// The input tokens that a server reported.
#[derive(Clone, Copy)]
pub(super) struct ReportedInput {
    pub(super) tokens: u64,
    /// The part of `tokens` that was cached.
    pub(super) cached: Option<u64>,
}

/// The size of some output, from which its tokens can be guessed.
#[derive(Clone, Copy, Default)]
struct Amount {
    events: u64,
    text: TextSize,
}

impl Amount {
    fn of(delta: &Delta) -> Self {
        Self { events: 1, text: delta.text_size() }
    }

    /// Each of these measures is too low for some kind of text, so the greatest counts.
    fn best_guess(self) -> u64 {
        let TextSize { bytes, words, non_ascii } = self.text;
        // A character of three bytes, as in Chinese, is about a token. One of two, as in Russian, is
        // far less, and only the former leave a byte over when each is given two.
        let wide = bytes.saturating_sub(2 * u64::from(non_ascii)).min(non_ascii.into());
        self.events.max(words.into()).max(wide).max(bytes.div_ceil(4))
    }

    /// Tokens seldom span words, four characters outside ASCII, or 16 bytes.
    fn fewest_tokens(self) -> u64 {
        let TextSize { bytes, words, non_ascii } = self.text;
        self.events.max(words.max(non_ascii.div_ceil(4)).into()).max(bytes.div_ceil(16))
    }

    /// Adds an estimate of this output to the `reported` count.
    fn added_to(self, reported: Option<u64>, streamed: bool) -> Count {
        // Most servers send an event for each token, and few tokens have more than 8 letters. Those of
        // most other alphabets take two bytes.
        let letters = self.text.bytes.saturating_sub(self.text.non_ascii.into());
        let has_short_events = streamed && letters <= 8 * self.events + 16;
        let estimate = match (has_short_events, streamed) {
            (true, _) => self.fewest_tokens(),
            (false, true) => self.best_guess(),
            (false, false) => Self { events: 0, ..self }.best_guess(),
        };
        let is_exact = reported.is_some() && self.events == 0;
        let source = if is_exact { TokenSource::Usage } else { TokenSource::Estimate };
        Count { tokens: reported.unwrap_or(0) + estimate, source }
    }
}

impl Add for Amount {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { events: self.events + other.events, text: self.text + other.text }
    }
}

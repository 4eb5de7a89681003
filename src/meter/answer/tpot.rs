//! Works out an answer's time per output token.

use std::time::Duration;

use super::Answer;
use super::counts::Amount;
use crate::meter::record::{Count, TokenSource};

/// What is known of an answer's time per output token.
#[derive(Clone, Copy, Default)]
pub struct Tpot {
    /// This is `None` where the tokens that were spent at the first output cannot be told.
    pub measured: Option<Duration>,
    /// The value for the verdict, which goes by the best guess where tokens were not counted.
    pub judged: Option<Duration>,
}

impl Answer {
    /// The time from each choice's first output to its last, divided by the tokens in that time.
    pub fn tpot(&self, output: Count) -> Tpot {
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
            _ => Hidden::AtStart(0),
        };
        let spent =
            counted.unwrap_or(0) + if let Hidden::AtStart(tokens) = hidden { tokens } else { 0 };
        // Each later event holds a token, which bounds how many the opening can hold.
        let after_opening = |tokens: u64, in_opening: u64| {
            let left = tokens.checked_sub(spent)?;
            left.checked_sub(in_opening.min(left.saturating_sub(later_events)).max(opening.events))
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

    /// Which of the server's count of `tokens` the stream did not show.
    fn hidden_tokens(&self, tokens: u64) -> Hidden {
        let shows_reasoning = self.reasoning_bytes > 0;
        let has_thought = self.unseen_at_start.is_some() || self.has_unseen_later;
        let guess = self.total.best_guess();
        // Servers strip the end token, and the markers around reasoning and calls.
        let markers = if self.called_tool { 48 } else { 16 };
        let reasoning = self.reasoning().filter(|_| !self.opens_with_compaction());
        match reasoning {
            // What was streamed is only a summary, which may have come at any point.
            Some(count) if shows_reasoning && count > self.reasoning_bytes => Hidden::Anywhere,
            Some(1..) if shows_reasoning => Hidden::AtStart(0),
            Some(1..) if self.has_unseen_later => Hidden::Anywhere,
            Some(count @ 1..) => Hidden::AtStart(count),
            // Text tells nothing of the tokens of sound, pictures and ids.
            _ if self.has_media || !is_clearly_more(tokens, self.total.events) => {
                Hidden::AtStart(0)
            }
            None if has_thought && !shows_reasoning => {
                let is_before = !self.has_unseen_later && !self.opens_with_compaction();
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
    pub fn tpot_at_limit(&self, limit: u64) -> Option<Duration> {
        // Some servers ignore the limit, or leave reasoning out of it.
        let output = self.output(true);
        if self.output_events() > limit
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

//! Works out an answer's time per output token.

use std::time::Duration;

use super::Answer;
use crate::meter::record::{Count, TokenSource};

/// What is known of an answer's time per output token.
#[derive(Clone, Copy, Default)]
pub struct Tpot {
    /// This is `None` where the tokens that were spent at the first output cannot be told.
    pub measured: Option<Duration>,
    /// The lowest value that fits what was seen. Verdicts use it, so that no guess causes a miss.
    pub at_least: Option<Duration>,
}

impl Answer {
    /// The time from each choice's first output to its last, divided by the tokens in that time.
    pub fn tpot(&self, output: Count) -> Tpot {
        let Some(span) = self.decoding_time() else { return Tpot::default() };
        let mut first_tokens = 0;
        let mut has_running_count = false;
        let mut opens_with_tool_call = false;
        for choice in &self.choices {
            let counted = choice.first_tokens.map(|first| match output.source {
                TokenSource::Tokenizer => first.in_text,
                TokenSource::Usage | TokenSource::Estimate => first.reported,
            });
            first_tokens += counted.unwrap_or(choice.opening_events);
            has_running_count |= counted.is_some();
            opens_with_tool_call |= choice.opens_with_tool_call && counted.is_none();
        }

        // A server's tool parser holds tokens back until it has the call's name, or the whole call.
        let mut is_start_unknown =
            opens_with_tool_call && output.tokens * 10 > self.output_events() * 11;
        if !has_running_count && output.source == TokenSource::Usage {
            let reasoning = self.reasoning().unwrap_or(0);
            if self.reasoning_bytes == 0 {
                // Reasoning that was never streamed was generated before the first output.
                first_tokens += reasoning;
            } else if reasoning > self.reasoning_bytes {
                // What was streamed is only a summary, which may have come at any point.
                is_start_unknown = true;
            }
        }

        // A token has at least one byte, which bounds what an estimate can be wrong by.
        let most_tokens = match output.source {
            TokenSource::Estimate => output.tokens.max(self.text_bytes),
            TokenSource::Usage | TokenSource::Tokenizer => output.tokens,
        };
        Tpot {
            measured: per_token(span, output.tokens, first_tokens).filter(|_| !is_start_unknown),
            at_least: per_token(span, most_tokens, first_tokens),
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
        per_token(self.decoding_time()?, limit, begun as u64)
    }

    /// The time from first to last output, summed over the choices. `None` if each had only one.
    fn decoding_time(&self) -> Option<Duration> {
        if self.choices.iter().all(|choice| choice.events == choice.opening_events) {
            return None;
        }
        let spans = self.choices.iter().filter_map(|choice| choice.outputs);
        Some(spans.map(|outputs| outputs.last.saturating_sub(outputs.first)).sum())
    }
}

fn per_token(span: Duration, tokens: u64, first_tokens: u64) -> Option<Duration> {
    span.checked_div(u32::try_from(tokens.checked_sub(first_tokens)?).ok()?)
}

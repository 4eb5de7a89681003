//! Chooses the token counts for a record: the tokenizer's, the server's or an estimate.

use super::open::Meter;
use crate::meter::record::{Count, TokenSource};

/// Holds the token counts that go into a record.
#[derive(Default)]
pub(super) struct FinalCounts {
    pub(super) input: Option<Count>,
    /// The part of the input that was cached.
    pub(super) cached: Option<u64>,
    pub(super) output: Option<Count>,
    /// The part of the output that was reasoning.
    pub(super) reasoning: Option<u64>,
}

/// Holds what a tokenizer counted. A part that it did not count is `None`.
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
    pub(super) fn new(meter: &Meter, recount: Recount, streamed: bool) -> Self {
        let answer = &meter.answer;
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
            let tokens = text.reasoning + text.answer + answer.end_tokens();
            let source =
                if text.is_estimate { TokenSource::Estimate } else { TokenSource::Tokenizer };
            counts.output = Some(Count { tokens, source });
            counts.reasoning = (text.reasoning > 0).then_some(text.reasoning);
        } else {
            counts.output = Some(output);
            counts.reasoning = answer.reasoning().map(|reasoning| reasoning.min(output.tokens));
        }
        counts
    }
}

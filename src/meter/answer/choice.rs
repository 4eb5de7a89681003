//! The state of one choice of an answer.

use std::time::Duration;

use super::counts::{Amount, TokenCounts};
use crate::meter::record::FinishReason;
use crate::meter::slo::OutputSpan;
use crate::meter::wire::{Delta, Event};

/// Holds what is known about one of the alternative outputs that a request asked for.
#[derive(Default)]
pub(super) struct Choice {
    /// Whether any event has mentioned the choice.
    pub(super) started: bool,
    pub(super) outputs: Option<OutputSpan>,
    /// How many events had output for the choice.
    pub(super) events: u64,
    /// The first output, with those that came together with it.
    pub(super) opening: Amount,
    pub(super) opens_with_tool_call: bool,
    /// This is known only if the first output came with a running count.
    pub(super) first_tokens: Option<FirstOutputTokens>,
    pub(super) finish: Option<FinishReason>,
    /// Whether a finish reason has come, and no output after it.
    pub(super) is_finished: bool,
    pub(super) counts: TokenCounts,
}

impl Choice {
    /// Adds an output, and returns the gap before it. `running_count` is that of its event.
    pub(super) fn add_output(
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
pub(super) fn is_with_first(first: Duration, at: Duration) -> bool {
    at.saturating_sub(first) <= Duration::from_millis(1)
}

/// Counts the tokens that had been generated when a choice's first output came. TPOT leaves them
/// out, since their time is part of TTFT.
#[derive(Clone, Copy, Default)]
pub(super) struct FirstOutputTokens {
    /// The server's own count.
    pub(super) reported: u64,
    /// The part of that count which a tokenizer can find in the text.
    pub(super) in_text: u64,
}

impl FirstOutputTokens {
    /// Reads an event's running count, if it has one.
    pub(super) fn of(event: &Event) -> Option<Self> {
        let reported = event.usage.output().filter(|&count| count > 0)?;
        let visible = reported.saturating_sub(event.usage.reasoning().unwrap_or(0));
        // A token has at least one byte, so the text's length is an upper bound.
        let bytes = event.deltas().iter().map(Delta::text_bytes).sum();
        Some(Self { reported, in_text: visible.min(bytes).max(1) })
    }
}

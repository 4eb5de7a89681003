//! Keeps the counts that a server reported, and estimates the output that they do not cover.

use std::ops::Add;

use crate::meter::record::{Count, TokenSource};
use crate::meter::wire::{Delta, TextSize, Usage};

/// Holds the token counts of one choice, or of a whole request.
#[derive(Default)]
pub(super) struct TokenCounts {
    pub(super) usage: Usage,
    /// The output that came after the last count.
    pub(super) uncounted: Amount,
    /// Whether the counts came in an event of their own, right after their choice had finished.
    pub(super) is_closing_report: bool,
}

impl TokenCounts {
    /// Takes a report from the server. One without an output count confirms the previous count.
    pub(super) fn report(&mut self, usage: &Usage) {
        self.usage.update(usage);
        if self.usage.output().is_some() {
            self.uncounted = Amount::default();
        }
    }

    pub(super) fn add_output(&mut self, output: Amount) {
        self.uncounted = self.uncounted + output;
    }

    /// Whether the server's output count covers all the output so far.
    pub(super) fn is_current(&self) -> bool {
        self.usage.output().is_some() && self.uncounted.events == 0
    }

    pub(super) fn input(&self) -> Option<ReportedInput> {
        Some(ReportedInput { tokens: self.usage.input()?, cached: self.usage.cached() })
    }

    pub(super) fn output(&self, streamed: bool) -> Count {
        self.uncounted.added_to(self.usage.output(), streamed)
    }
}

/// Holds the input tokens that a server reported.
#[derive(Clone, Copy)]
pub struct ReportedInput {
    pub tokens: u64,
    /// The part of `tokens` that was cached.
    pub cached: Option<u64>,
}

/// The size of some output, from which its tokens can be guessed.
#[derive(Clone, Copy, Default)]
pub(super) struct Amount {
    pub(super) events: u64,
    pub(super) text: TextSize,
}

impl Amount {
    pub(super) fn of(delta: &Delta) -> Self {
        Self { events: 1, text: delta.text_size() }
    }

    /// Each of these measures is too low for some kind of text, so the greatest counts.
    pub(super) fn best_guess(self) -> u64 {
        let TextSize { bytes, words, non_ascii } = self.text;
        self.events.max(words.max(non_ascii).into()).max(bytes.div_ceil(4))
    }

    /// Tokens seldom span words, four characters outside ASCII, or 16 bytes.
    pub(super) fn fewest_tokens(self) -> u64 {
        let TextSize { bytes, words, non_ascii } = self.text;
        self.events.max(words.max(non_ascii.div_ceil(4)).into()).max(bytes.div_ceil(16))
    }

    /// Adds an estimate of this output to the `reported` count.
    pub(super) fn added_to(self, reported: Option<u64>, streamed: bool) -> Count {
        // Most servers send an event for each token, and few tokens have more than 8 bytes.
        let has_short_events = streamed && self.text.bytes <= 8 * self.events + 16;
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

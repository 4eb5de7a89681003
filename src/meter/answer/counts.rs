//! Keeps the counts that a server reported, and estimates the output that they do not cover.

use crate::meter::record::{Count, TokenSource};
use crate::meter::wire::Usage;

/// Holds the token counts of one choice, or of a whole request.
#[derive(Default)]
pub(super) struct TokenCounts {
    pub(super) usage: Usage,
    pub(super) uncounted: Uncounted,
    /// Whether the counts came in an event of their own, right after their choice had finished.
    pub(super) is_closing_report: bool,
}

impl TokenCounts {
    /// Takes a report from the server. One without an output count confirms the previous count.
    pub(super) fn report(&mut self, usage: &Usage) {
        self.usage.update(usage);
        if self.usage.output().is_some() {
            self.uncounted = Uncounted::default();
        }
    }

    pub(super) fn add_output(&mut self, bytes: u64) {
        self.uncounted.events += 1;
        self.uncounted.bytes += bytes;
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

/// Measures the output that came after the server's last count.
#[derive(Clone, Copy, Default)]
pub(super) struct Uncounted {
    pub(super) events: u64,
    pub(super) bytes: u64,
}

impl Uncounted {
    /// Adds an estimate of this output to the `reported` count.
    pub(super) fn added_to(self, reported: Option<u64>, streamed: bool) -> Count {
        // An event counts as one token, unless the events clearly hold several. Few tokens have
        // more than 8 bytes.
        let is_one_token_each = streamed && self.bytes <= 8 * self.events + 16;
        let estimate = if is_one_token_each { self.events } else { self.bytes.div_ceil(4) };
        let is_exact = reported.is_some() && self.events == 0;
        let source = if is_exact { TokenSource::Usage } else { TokenSource::Estimate };
        Count { tokens: reported.unwrap_or(0) + estimate, source }
    }
}

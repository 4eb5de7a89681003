//! An answer's tokens, from whichever counts the server reported, and its TPOT.

use std::time::Duration;

use super::Answer;
use crate::record::{Count, TokenSource};
use crate::wire::{MAX_CHOICES, Request, Usage};

impl Answer {
    pub fn has_input_count(&self) -> bool {
        self.tally.usage.input().or_else(|| self.choices.first()?.tally.usage.input()).is_some()
    }

    /// The reported input, and its cached part.
    pub fn input(&self, request: &Request) -> Option<(u64, Option<u64>)> {
        if let Some(input) = self.tally.usage.input() {
            return Some((input, self.tally.usage.cached()));
        }
        // The choices of one prompt each report that prompt.
        let per_prompt = match self.dialect?.batches {
            true => request.choices_per_prompt() as usize,
            false => MAX_CHOICES,
        };
        let prompts = self.choices.chunks(per_prompt).filter_map(|choices| {
            choices
                .iter()
                .find_map(|choice| Some((choice.tally.usage.input()?, choice.tally.usage.cached())))
        });
        prompts.reduce(|(input, cached), more| (input + more.0, sum([cached, more.1])))
    }

    /// The server's count where it covers all the output, and else an estimate that builds on it.
    pub fn output(&self, streamed: bool) -> Count {
        let tallies = || self.choices.iter().map(|choice| &choice.tally);
        let mut counted = tallies().filter(|tally| tally.usage.output().is_some());
        match (counted.next(), counted.next()) {
            _ if self.tally.is_current() => self.tally.output(streamed),
            (None, _) => self.tally.output(streamed),
            // One count, on the last chunk of a finished answer, is for all its choices.
            (Some(only), None) if only.is_current() && self.is_finished() => only.output(streamed),
            _ => {
                let reported = sum(tallies().map(|tally| tally.usage.output()));
                let uncounted = Uncounted {
                    events: tallies().map(|tally| tally.uncounted.events).sum(),
                    bytes: tallies().map(|tally| tally.uncounted.bytes).sum(),
                };
                uncounted.on_top_of(reported, streamed)
            }
        }
    }

    pub fn reasoning(&self) -> Option<u64> {
        self.tally
            .usage
            .reasoning()
            .or_else(|| sum(self.choices.iter().map(|choice| choice.tally.usage.reasoning())))
    }

    /// The time from each choice's first output to its last, shared among the tokens after the first.
    pub fn tpot(&self, output: Count) -> Option<Duration> {
        let (mut span, mut spent, mut has_gap, mut has_count) = (Duration::ZERO, 0, false, false);
        for choice in &self.choices {
            let Some((first, last)) = choice.outputs else { continue };
            span += last.saturating_sub(first);
            spent += choice.spent.map_or(1, |spent| match output.source {
                TokenSource::Tokenizer => spent.shown,
                TokenSource::Usage | TokenSource::Estimate => spent.all,
            });
            has_gap |= choice.events > 1;
            has_count |= choice.spent.is_some();
        }
        if !has_count && !self.streamed_reasoning && output.source == TokenSource::Usage {
            spent += self.reasoning().unwrap_or(0);
        }
        let tokens = output.tokens.checked_sub(spent).filter(|&tokens| has_gap && tokens > 0)?;
        Some(span / u32::try_from(tokens).ok()?)
    }
}

/// The counts of a choice or of a whole request.
#[derive(Default)]
pub(super) struct Tally {
    pub(super) usage: Usage,
    uncounted: Uncounted,
}

impl Tally {
    /// A report that leaves the output out confirms its last value.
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

    fn is_current(&self) -> bool {
        self.usage.output().is_some() && self.uncounted.events == 0
    }

    fn output(&self, streamed: bool) -> Count {
        self.uncounted.on_top_of(self.usage.output(), streamed)
    }
}

/// Output that no reported count covers.
#[derive(Clone, Copy, Default)]
struct Uncounted {
    events: u64,
    bytes: u64,
}

impl Uncounted {
    fn on_top_of(self, reported: Option<u64>, streamed: bool) -> Count {
        // A token for each event, unless they plainly hold several: few tokens have 8 bytes.
        let estimate = match !streamed || self.bytes > 8 * self.events + 16 {
            true => self.bytes.div_ceil(4),
            false => self.events,
        };
        let source = match (reported, self.events) {
            (Some(_), 0) => TokenSource::Usage,
            _ => TokenSource::Estimate,
        };
        Count { tokens: reported.unwrap_or(0) + estimate, source }
    }
}

fn sum(counts: impl IntoIterator<Item = Option<u64>>) -> Option<u64> {
    counts.into_iter().flatten().reduce(|sum, count| sum + count)
}

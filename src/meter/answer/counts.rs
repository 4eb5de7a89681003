//! An answer's tokens, from whichever counts the server reported, and its TPOT.

use std::time::Duration;

use super::{Answer, Uncounted};
use crate::record::{Count, TokenSource};
use crate::wire::{MAX_CHOICES, Request};

impl Answer {
    pub(in crate::meter) fn has_input_count(&self) -> bool {
        self.usage.input().or_else(|| self.choices.first()?.usage.input()).is_some()
    }

    /// The reported input, and its cached part.
    pub(in crate::meter) fn input(&self, request: &Request) -> Option<(u64, Option<u64>)> {
        if let Some(input) = self.usage.input() {
            return Some((input, self.usage.cached()));
        }
        // The choices of one prompt each report that prompt.
        let per_prompt = match self.dialect?.batches {
            true => request.choices_per_prompt() as usize,
            false => MAX_CHOICES,
        };
        let prompts = self.choices.chunks(per_prompt).filter_map(|choices| {
            choices.iter().find_map(|choice| Some((choice.usage.input()?, choice.usage.cached())))
        });
        prompts.reduce(|(input, cached), more| (input + more.0, sum([cached, more.1])))
    }

    /// The server's count where it covers all the output, and else an estimate that builds on it.
    pub(in crate::meter) fn output(&self, streamed: bool) -> Count {
        let count = |reported: Option<u64>, uncounted: Uncounted| Count {
            tokens: reported.unwrap_or(0) + uncounted.estimate(streamed),
            source: match (reported, uncounted.events) {
                (Some(_), 0) => TokenSource::Usage,
                _ => TokenSource::Estimate,
            },
        };
        let reported = || self.choices.iter().filter_map(|choice| choice.usage.output());
        let is_whole_count_fresh = self.usage.output().is_some() && self.uncounted.events == 0;
        if is_whole_count_fresh || reported().next().is_none() {
            return count(self.usage.output(), self.uncounted);
        }
        // One count, on the last chunk of a finished answer, is for all its choices.
        let mut counted = self.choices.iter().filter(|choice| choice.usage.output().is_some());
        let is_sum = matches!((counted.next(), counted.next()), (Some(only), None) if only.uncounted.events == 0)
            && self.is_finished();
        let mut uncounted = Uncounted::default();
        for choice in self.choices.iter().filter(|_| !is_sum) {
            uncounted.events += choice.uncounted.events;
            uncounted.bytes += choice.uncounted.bytes;
        }
        count(Some(reported().sum()), uncounted)
    }

    pub(in crate::meter) fn reasoning(&self) -> Option<u64> {
        self.usage
            .reasoning()
            .or_else(|| sum(self.choices.iter().map(|choice| choice.usage.reasoning())))
    }

    /// The time from each choice's first output to its last, shared among the tokens after the first.
    pub(in crate::meter) fn tpot(&self, output: Count) -> Option<Duration> {
        let (mut span, mut spent, mut has_gap, mut has_count) = (Duration::ZERO, 0, false, false);
        for choice in &self.choices {
            let Some((first, last)) = choice.outputs else { continue };
            span += last.saturating_sub(first);
            spent += choice.spent.unwrap_or(1);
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

impl Uncounted {
    /// A token for each event, unless they plainly hold several: few tokens have 8 bytes.
    fn estimate(self, streamed: bool) -> u64 {
        match !streamed || self.bytes > 8 * self.events + 16 {
            true => self.bytes.div_ceil(4),
            false => self.events,
        }
    }
}

fn sum(counts: impl IntoIterator<Item = Option<u64>>) -> Option<u64> {
    counts.into_iter().flatten().reduce(|sum, count| sum + count)
}

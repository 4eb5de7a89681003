//! Works out an answer's token totals, from whichever counts the server reported.

use super::Answer;
use super::counts::{Amount, ReportedInput};
use crate::meter::record::Count;
use crate::meter::wire::{Event, MAX_CHOICES, Request, Usage};

impl Answer {
    /// Takes an event's counts, as those of a choice or of the whole request.
    pub(super) fn add_usage(&mut self, event: &Event, request: &Request) {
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
    pub fn has_usage(&self) -> bool {
        !self.counts.usage.is_empty()
            || self.choices.iter().any(|choice| !choice.counts.usage.is_empty())
    }

    pub fn has_input_count(&self) -> bool {
        self.counts.input().is_some()
            || self.choices.first().is_some_and(|choice| choice.counts.input().is_some())
    }

    /// The input that the server reported, summed over the request's prompts.
    pub fn input(&self, request: &Request) -> Option<ReportedInput> {
        if let Some(input) = self.counts.input() {
            return Some(input);
        }
        // Every choice of a prompt reports that same prompt, so take one report for each prompt.
        let per_prompt = if !self.dialect?.batches {
            MAX_CHOICES
        } else if self.is_finished() && self.choices.len() as u64 == request.prompts() {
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

    /// The server's count if it covers all the output, and otherwise an estimate that builds on it.
    pub fn output(&self, streamed: bool) -> Count {
        if self.counts.is_current() {
            return self.counts.output(streamed);
        }
        let by_choice = || self.choices.iter().map(|choice| &choice.counts);
        let mut with_report = by_choice().filter(|counts| counts.usage.output().is_some());
        let Some(first) = with_report.next() else { return self.counts.output(streamed) };
        // If only the last chunk of a finished answer has a count, it is the sum of all choices.
        if with_report.next().is_none() && first.is_current() && self.is_finished() {
            return first.output(streamed);
        }
        let reported = sum(by_choice().map(|counts| counts.usage.output()));
        let uncounted = by_choice().fold(Amount::default(), |sum, counts| sum + counts.uncounted);
        uncounted.added_to(reported, streamed)
    }

    /// The reasoning tokens that the server reported.
    pub fn reasoning(&self) -> Option<u64> {
        let by_choice = self.choices.iter().map(|choice| choice.counts.usage.reasoning());
        self.counts.usage.reasoning().or_else(|| sum(by_choice))
    }
}

/// Adds up the counts that are known, and returns `None` if none is.
fn sum(counts: impl IntoIterator<Item = Option<u64>>) -> Option<u64> {
    counts.into_iter().flatten().reduce(|sum, count| sum + count)
}

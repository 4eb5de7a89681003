//! Gives the verdict. The same rules judge an open request, an ended one and a line of the log.
//!
//! Each rule returns the time at which its miss became certain, or `None` if there is no miss.
//! Only `ttft` and `e2e` judge a request that has no tokens, such as most speech.

use std::time::Duration;

use super::facts::{Facts, OutputSpan};
use super::objectives::Objectives;
use crate::meter::record::{Outcome, Purpose, Record, Verdict};

/// A measure that missed its objective, and the limit that held for that request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Overrun {
    pub measured: Duration,
    pub limit: Duration,
}

impl Objectives {
    /// Returns the verdict once it is certain, which is at the latest when the outcome is.
    pub fn judge(&self, facts: &Facts) -> Option<Verdict> {
        let first = self.misses(facts).min_by_key(|&(_, certain_at)| certain_at);
        if let Some((miss, _)) = first {
            return Some(miss);
        }
        if facts.outcome? != Outcome::Completed || !facts.is_awaited() {
            return Some(Verdict::Excluded);
        }
        // The server missed nothing. If a slow client or the tap's own pause caused a miss, the
        // request is neither good nor bad.
        let as_client_saw_it = Facts {
            upload_wait: Duration::ZERO,
            read_wait: Duration::ZERO,
            paused: Duration::ZERO,
            paused_before_output: Duration::ZERO,
            server_silence: facts.server_silence.max(facts.silence),
            ..*facts
        };
        match self.misses(&as_client_saw_it).next() {
            Some(_) => Some(Verdict::Excluded),
            None => Some(Verdict::Good),
        }
    }

    /// The verdict on a logged request under these objectives.
    pub fn judge_again(&self, record: &Record) -> Verdict {
        let facts = Facts::from(record);
        // Only the logged verdict tells which of several misses came first, so keep it if it holds.
        if self.misses(&facts).any(|(miss, _)| miss == record.verdict) {
            return record.verdict;
        }
        self.judge(&facts).unwrap_or(Verdict::Excluded)
    }

    /// What a verdict rests on, or `None` if it is not about a time.
    pub fn overrun(&self, verdict: Verdict, facts: &Facts) -> Option<Overrun> {
        let unreadable_silence = facts.unreadable_silence.unwrap_or_default();
        let (measured, limit) = match verdict {
            Verdict::SlowStart => {
                let first = facts.outputs.map(|outputs| outputs.first);
                (first.unwrap_or(facts.until.max(unreadable_silence)), self.ttft_for(facts)?)
            }
            Verdict::Stalled => (facts.server_silence.max(unreadable_silence), self.max_gap?),
            Verdict::SlowTokens => (facts.tpot.max(facts.tpot_at_limit)?, self.tpot?),
            Verdict::SlowTotal => {
                let is_readable = facts.unreadable_silence.is_none();
                let measured = if is_readable { facts.until } else { facts.elapsed };
                let limit = self.e2e.or_else(|| self.derived_limit(facts));
                (measured, limit.filter(|&limit| measured > limit).or(self.long_wait(facts))?)
            }
            Verdict::Good | Verdict::Failed | Verdict::Excluded => return None,
        };
        Some(Overrun { measured, limit })
    }

    /// Lists the misses for which the server is to blame, and when each became certain.
    fn misses(&self, facts: &Facts) -> impl Iterator<Item = (Verdict, Duration)> {
        let is_awaited = facts.is_awaited();
        let failed = facts.outcome.is_some_and(Outcome::is_failure).then_some(facts.until);
        [
            (Verdict::SlowStart, self.slow_start(facts)),
            (Verdict::Stalled, self.stalled(facts)),
            (Verdict::Failed, failed),
            (Verdict::SlowTokens, self.slow_tokens(facts)),
            (Verdict::SlowTotal, self.slow_total(facts)),
        ]
        .into_iter()
        .filter(move |&(miss, _)| is_awaited || miss == Verdict::Failed)
        .filter_map(|(miss, certain_at)| Some((miss, certain_at?)))
    }

    fn slow_start(&self, facts: &Facts) -> Option<Duration> {
        // A summary is written whole before any of it is sent.
        if facts.purpose == Some(Purpose::Compaction) {
            return None;
        }
        let waited = match facts.outputs {
            Some(outputs) => outputs.first,
            None if facts.streamed || facts.stream_expected => facts.until,
            None => return None,
        };
        let ttft = self.ttft_for(facts)?;
        let deadline = ttft.saturating_add(facts.excused_before_output());
        if waited > deadline {
            return Some(deadline);
        }
        // Any unreadable byte may have been output, so `until` stopped at the first. Such a stream
        // can only miss by falling silent, and that miss is dated before any failure.
        let is_first_awaited = facts.streamed && facts.outputs.is_none();
        (is_first_awaited && facts.unreadable_silence? > ttft).then_some(facts.until)
    }

    fn stalled(&self, facts: &Facts) -> Option<Duration> {
        let max_gap = self.max_gap.filter(|_| !facts.is_uncounted)?;
        let first = facts.outputs?.first;
        if facts.server_silence > max_gap {
            return Some(facts.silence_began.unwrap_or(first).saturating_add(max_gap));
        }
        (facts.unreadable_silence? > max_gap).then_some(facts.until)
    }

    fn slow_tokens(&self, facts: &Facts) -> Option<Duration> {
        let bound = self.tpot.filter(|_| !facts.is_uncounted)?.as_nanos();
        let OutputSpan { first, last } = facts.outputs?;
        let span = last.saturating_sub(first).as_nanos().max(1);
        let excused = facts.excused().saturating_sub(facts.excused_before_output());
        let server_time = span.saturating_sub(excused.as_nanos());
        // Only the server's share of the TPOT counts: `tpot * server_time / span > bound`.
        let is_slow = |tpot: Duration| {
            tpot.as_nanos().saturating_mul(server_time) > bound.saturating_mul(span)
        };
        if facts.tpot_at_limit.is_some_and(is_slow) {
            return Some(last);
        }
        facts.tpot.is_some_and(is_slow).then_some(facts.until)
    }

    fn slow_total(&self, facts: &Facts) -> Option<Duration> {
        if facts.is_uncounted {
            return missed_e2e(self.e2e?, facts);
        }
        let missed = match self.e2e {
            Some(e2e) => missed_e2e(e2e, facts),
            None => self.derived_limit(facts).and_then(|limit| whole_answer_overdue(limit, facts)),
        };
        missed.or_else(|| self.left_after_long_wait(facts))
    }

    /// Without `e2e`, an answer that is not streamed gets as long as a stream of its length would.
    fn derived_limit(&self, facts: &Facts) -> Option<Duration> {
        let tokens = if facts.outcome == Some(Outcome::Completed) && !facts.streamed {
            // A count can exceed the limit. The limit's deadline has then already been applied.
            facts.output_tokens.into_iter().chain(facts.output_limit).min()?
        } else {
            facts.output_limit?
        };
        Some(self.ttft_for(facts)?.saturating_add(self.decoding_bound(tokens)?))
    }

    /// It is a miss if a client gives up on a whole answer after more than `ttft` plus `max_gap`.
    fn left_after_long_wait(&self, facts: &Facts) -> Option<Duration> {
        if !matches!(facts.outcome, Some(Outcome::Abandoned | Outcome::Cancelled)) {
            return None;
        }
        let limit = self.long_wait(facts)?;
        let missed = if facts.purpose == Some(Purpose::Compaction) && facts.outputs.is_none() {
            missed(limit.saturating_add(facts.excused()), facts.until)
        } else {
            whole_answer_overdue(limit, facts)
        };
        missed.map(|_| facts.until)
    }

    fn long_wait(&self, facts: &Facts) -> Option<Duration> {
        Some(self.ttft_for(facts)?.saturating_add(self.max_gap?))
    }

    fn ttft_for(&self, facts: &Facts) -> Option<Duration> {
        // Until the end, a count may still come.
        let has_no_tokens = facts.is_uncounted && facts.outcome.is_some();
        if has_no_tokens { self.ttft } else { self.ttft_bound(facts.uncached_input) }
    }

    /// The bound on TTFT for so many tokens of input that are not cached.
    pub fn ttft_bound(&self, uncached_input: u64) -> Option<Duration> {
        let Some(per_1k) = self.ttft_per_1k_input_tokens else { return self.ttft };
        let prefill = per_1k.saturating_mul(uncached_input.try_into().unwrap_or(u32::MAX));
        Some(self.ttft.unwrap_or_default().saturating_add(prefill / 1000))
    }

    /// The bound on the time from the first of so many tokens to the last.
    pub fn decoding_bound(&self, output_tokens: u64) -> Option<Duration> {
        match output_tokens {
            0 | 1 => Some(Duration::ZERO),
            tokens => Some(self.tpot?.saturating_mul(u32::try_from(tokens - 1).ok()?)),
        }
    }
}

fn missed_e2e(e2e: Duration, facts: &Facts) -> Option<Duration> {
    let deadline = e2e.saturating_add(facts.excused());
    if facts.unreadable_silence.is_some() {
        // Nothing shows where an unreadable answer ends, so it lasts as long as its exchange.
        return missed(deadline, facts.elapsed).map(|deadline| deadline.min(facts.until));
    }
    let may_be_complete = facts.outcome.is_none_or(|outcome| outcome == Outcome::Completed)
        && facts.until <= deadline.saturating_add(END_MARKER_GRACE);
    let end = match facts.outputs {
        Some(outputs) if may_be_complete => outputs.last,
        _ => facts.until,
    };
    missed(deadline, end)
}

/// Returns the deadline if the client waited longer than `limit` for an answer that is not
/// streamed.
fn whole_answer_overdue(limit: Duration, facts: &Facts) -> Option<Duration> {
    if !facts.streamed {
        missed(limit.saturating_add(facts.excused()), facts.until)
    } else if !facts.stream_expected {
        // That wait ended when the response's head announced a stream after all.
        missed(limit.saturating_add(facts.excused_before_output()), facts.head?)
    } else {
        None
    }
}

/// Returns the deadline if `time` is past it.
fn missed(deadline: Duration, time: Duration) -> Option<Duration> {
    (time > deadline).then_some(deadline)
}

/// A duration ends at the last output, but only the end marker shows that it was the last. A stream
/// that is unfinished for longer than this after its deadline is taken to be still running.
const END_MARKER_GRACE: Duration = Duration::from_millis(500);

//! Gives the verdict. The same rules judge an open request, an ended one and a line of the log.
//!
//! Each rule returns the time at which its miss became certain, or `None` if there is no miss.
//! Only `ttft` and `e2e` judge a request that has no tokens, such as most speech.

use std::time::Duration;

use super::Objectives;
use crate::meter::record::{Outcome, Purpose, Record, Seconds, Verdict};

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

/// What is needed to judge a request. Times run from the arrival of the request's head.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Facts {
    /// `None` while the outcome is not certain.
    pub outcome: Option<Outcome>,
    pub purpose: Option<Purpose>,
    /// When the answer finished, failed or became unreadable. Until then it is the present.
    pub until: Duration,
    /// When the exchange ended. Until then it is the present.
    pub elapsed: Duration,
    /// Whether the request asked for a stream.
    pub stream_expected: bool,
    /// Whether the response is a stream. Until it shows otherwise, this is `stream_expected`.
    pub streamed: bool,
    /// When the response's head came.
    pub head: Option<Duration>,
    /// `None` unless the response is a stream that has had output.
    pub outputs: Option<OutputSpan>,
    /// The TPOT by the final count, or by the best guess at it.
    pub tpot: Option<Duration>,
    /// The lowest TPOT that fits the request's own limit on tokens.
    pub tpot_at_limit: Option<Duration>,
    /// The longest silence after the first output, as the client saw it.
    pub silence: Duration,
    /// The longest silence after the first output, not counting time spent waiting for the client.
    pub server_silence: Duration,
    /// When `server_silence` began. The request log does not record it.
    pub silence_began: Option<Duration>,
    /// The longest wait for a byte while the answer could not be read. `None` if it could.
    pub unreadable_silence: Option<Duration>,
    /// The time spent waiting for the client to send.
    pub upload_wait: Duration,
    /// The time spent waiting for the client to read.
    pub read_wait: Duration,
    /// The time in which the tap itself did not run.
    pub paused: Duration,
    /// The part of `paused` before a stream's first output.
    pub paused_before_output: Duration,
    /// The input tokens that were not cached, or an upper bound on them.
    pub uncached_input: u64,
    /// The most output tokens that the request allows, over all its choices.
    pub output_limit: Option<u64>,
    /// The final count of output tokens.
    pub output_tokens: Option<u64>,
    /// Whether only the server could count this request's tokens, and has not.
    pub is_uncounted: bool,
}

/// The times of a stream's first and last output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OutputSpan {
    pub first: Duration,
    pub last: Duration,
}

impl Facts {
    /// All the time spent waiting for the client.
    pub fn client_wait(&self) -> Duration {
        self.upload_wait.saturating_add(self.read_wait)
    }

    /// Whether a client waits for the answer, so that its speed matters.
    fn is_awaited(&self) -> bool {
        !matches!(self.purpose, Some(Purpose::WarmUp | Purpose::Background))
    }

    /// All the time that is not the server's fault.
    fn excused(&self) -> Duration {
        self.client_wait().saturating_add(self.paused)
    }

    /// The part of that before the first output.
    fn excused_before_output(&self) -> Duration {
        self.upload_wait.saturating_add(self.paused_before_output)
    }
}

impl From<&Record> for Facts {
    fn from(record: &Record) -> Self {
        let time = |seconds: Option<Seconds>| seconds.map(|Seconds(duration)| duration);
        let ttft = time(record.ttft_seconds);
        let duration = time(record.duration_seconds);
        let streamed = record.streamed.unwrap_or(ttft.is_some());
        let upload_wait = time(record.upload_wait_seconds).unwrap_or_default();
        let read_wait =
            time(record.client_wait_seconds).unwrap_or_default().saturating_sub(upload_wait);
        let silence = time(record.max_gap_seconds).unwrap_or_default();
        let generates = record.operation.is_none_or(|operation| operation.generates());
        let limit =
            record.max_output_tokens.map(|each| each.saturating_mul(record.choices.unwrap_or(1)));
        let uncached_input = match (record.input_tokens, record.outcome, record.verdict) {
            (Some(input), ..) => input.saturating_sub(record.cached_input_tokens.unwrap_or(0)),
            (None, Outcome::Completed, _) | (None, _, Verdict::SlowStart | Verdict::SlowTotal) => 0,
            // The request met a deadline that was set by the size of its body. Where the log lacks
            // that size, assume one for which the deadline is met again.
            (None, ..) => record.request_bytes.unwrap_or(u64::MAX),
        };
        Self {
            outcome: Some(record.outcome),
            purpose: record.purpose,
            until: time(record.answer_end_seconds)
                .or(duration.filter(|_| record.outcome == Outcome::Completed))
                .unwrap_or(record.elapsed_seconds.0),
            elapsed: record.elapsed_seconds.0,
            stream_expected: record.stream_expected.unwrap_or(streamed),
            streamed,
            head: time(record.response_head_seconds),
            outputs: ttft.map(|first| OutputSpan { first, last: duration.unwrap_or(first) }),
            tpot: time(record.judged_tpot_seconds.or(record.tpot_seconds)),
            tpot_at_limit: None,
            silence,
            server_silence: time(record.server_silence_seconds)
                .unwrap_or(silence.saturating_sub(read_wait)),
            silence_began: None,
            unreadable_silence: time(record.unreadable_silence_seconds),
            upload_wait,
            read_wait,
            paused: time(record.paused_seconds).unwrap_or_default(),
            paused_before_output: time(record.paused_before_output_seconds).unwrap_or_default(),
            uncached_input,
            output_limit: if generates { limit } else { Some(0) },
            output_tokens: record.output_tokens,
            is_uncounted: record.operation.is_some_and(|operation| !operation.is_countable())
                && record.input_tokens.or(record.output_tokens).is_none(),
        }
    }
}

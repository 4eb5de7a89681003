//! The verdict. One rule judges an open request, an ended one, and a line of the log.

use std::time::Duration;

use super::Objectives;
use crate::record::{Outcome, Record, Seconds, Verdict};

/// What a verdict rests on. Times run from the arrival of the request's head.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Facts {
    /// `None` while it is not certain.
    pub outcome: Option<Outcome>,
    /// When the answer finished, failed or became unreadable; until then, the present.
    pub until: Duration,
    pub stream_expected: bool,
    pub streamed: bool,
    pub head: Option<Duration>,
    /// The first and the last output of a stream.
    pub outputs: Option<(Duration, Duration)>,
    pub tpot: Option<Duration>,
    /// The longest silence after the first output, as the client saw it.
    pub silence: Duration,
    /// The same without the waits for the client, and when it began, if that is known.
    pub server_silence: Duration,
    pub silence_began: Option<Duration>,
    /// The longest wait for a byte of a stream that had shown only unknown shapes.
    pub foreign_silence: Option<Duration>,
    pub upload_wait: Duration,
    pub read_wait: Duration,
    pub uncached_input: u64,
    /// The most output that the request allows itself, over all its choices.
    pub output_limit: Option<u64>,
    /// The final count.
    pub output_tokens: Option<u64>,
}

impl From<&Record> for Facts {
    fn from(record: &Record) -> Self {
        let time = |seconds: Option<Seconds>| seconds.map(|Seconds(duration)| duration);
        let (ttft, duration) = (time(record.ttft_seconds), time(record.duration_seconds));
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
            // Its deadline went by the size of its body, which the log does not have, and it held.
            (None, ..) => u64::MAX,
        };
        Self {
            outcome: Some(record.outcome),
            until: time(record.answer_end_seconds)
                .or(duration.filter(|_| record.outcome == Outcome::Completed))
                .unwrap_or(record.elapsed_seconds.0),
            stream_expected: record.stream_expected.unwrap_or(streamed),
            streamed,
            head: time(record.response_head_seconds),
            outputs: ttft.map(|first| (first, duration.unwrap_or(first))),
            tpot: time(record.tpot_seconds),
            silence,
            server_silence: time(record.server_silence_seconds)
                .unwrap_or(silence.saturating_sub(read_wait)),
            silence_began: None,
            foreign_silence: time(record.unreadable_silence_seconds),
            upload_wait,
            read_wait,
            uncached_input,
            output_limit: if generates { limit } else { Some(0) },
            output_tokens: record.output_tokens,
        }
    }
}

impl Objectives {
    /// The verdict, once it is certain. It always is when the outcome is.
    pub fn judge(&self, facts: &Facts) -> Option<Verdict> {
        let first = self.misses(facts).min_by_key(|&(_, certain_at)| certain_at);
        if let Some((miss, _)) = first {
            return Some(miss);
        }
        let as_seen = Facts {
            upload_wait: Duration::ZERO,
            read_wait: Duration::ZERO,
            server_silence: facts.server_silence.max(facts.silence),
            ..*facts
        };
        let is_good =
            facts.outcome? == Outcome::Completed && self.misses(&as_seen).next().is_none();
        Some(if is_good { Verdict::Good } else { Verdict::Excluded })
    }

    /// The verdict on a logged request under these objectives.
    pub fn judge_again(&self, record: &Record) -> Verdict {
        let facts = Facts::from(record);
        // A log does not say which of several misses came first, except by its own verdict.
        if self.misses(&facts).any(|(miss, _)| miss == record.verdict) {
            return record.verdict;
        }
        self.judge(&facts).unwrap_or(Verdict::Excluded)
    }

    /// Each certain miss of the server's, with the time at which it became certain.
    fn misses(&self, facts: &Facts) -> impl Iterator<Item = (Verdict, Duration)> {
        let failed = facts.outcome.is_some_and(Outcome::is_failure).then_some(facts.until);
        [
            (Verdict::SlowStart, self.slow_start(facts)),
            (Verdict::Stalled, self.stalled(facts)),
            (Verdict::Failed, failed),
            (Verdict::SlowTokens, self.slow_tokens(facts)),
            (Verdict::SlowTotal, self.slow_total(facts)),
        ]
        .into_iter()
        .filter_map(|(miss, certain_at)| Some((miss, certain_at?)))
    }

    fn slow_start(&self, facts: &Facts) -> Option<Duration> {
        let waited = match facts.outputs {
            Some((first, _)) => first,
            None if facts.streamed => facts.until,
            None if facts.stream_expected => facts.head?,
            None => return None,
        };
        let ttft = self.ttft_for(facts)?;
        // `until` stopped at the first unknown shape. The silence came before any failure.
        let fell_silent = || passed(ttft, facts.foreign_silence?).map(|_| facts.until);
        passed(ttft.saturating_add(facts.upload_wait), waited).or_else(fell_silent)
    }

    fn stalled(&self, facts: &Facts) -> Option<Duration> {
        let max_gap = passed(self.max_gap?, facts.server_silence)?;
        Some(facts.silence_began.or(facts.outputs.map(|(first, _)| first))?.saturating_add(max_gap))
    }

    fn slow_tokens(&self, facts: &Facts) -> Option<Duration> {
        let (tpot, (first, last)) = (facts.tpot?.as_nanos(), facts.outputs?);
        let span = last.saturating_sub(first).as_nanos().max(1);
        let servers_part = span.saturating_sub(facts.read_wait.as_nanos());
        let is_slow =
            tpot.saturating_mul(servers_part) > self.tpot?.as_nanos().saturating_mul(span);
        is_slow.then_some(facts.until)
    }

    fn slow_total(&self, facts: &Facts) -> Option<Duration> {
        let client_wait = facts.upload_wait.saturating_add(facts.read_wait);
        let past = |limit: Duration, time| passed(limit.saturating_add(client_wait), time);
        // The wait for a whole answer ends early if the head announces a stream after all.
        let awaited_past = |limit: Duration| match (facts.streamed, facts.stream_expected) {
            (false, _) => past(limit, facts.until),
            (true, false) => passed(limit.saturating_add(facts.upload_wait), facts.head?),
            (true, true) => None,
        };
        let by_tokens = |tokens: u64| {
            let decoding = match tokens {
                0 | 1 => Duration::ZERO,
                _ => self.tpot?.saturating_mul(u32::try_from(tokens - 1).ok()?),
            };
            awaited_past(self.ttft_for(facts)?.saturating_add(decoding))
        };
        let gave_up = || {
            facts
                .outcome
                .filter(|outcome| matches!(outcome, Outcome::Abandoned | Outcome::Cancelled))?;
            awaited_past(self.ttft_for(facts)?.saturating_add(self.max_gap?)).map(|_| facts.until)
        };

        let missed = match (self.e2e, facts.outputs) {
            (Some(e2e), Some((_, last))) => {
                let may_be_last = facts.outcome.is_none_or(|outcome| outcome == Outcome::Completed)
                    && past(e2e.saturating_add(END_MARKER_GRACE), facts.until).is_none();
                past(e2e, if may_be_last { last } else { facts.until })
            }
            (Some(e2e), None) => past(e2e, facts.until),
            (None, _) if facts.outcome == Some(Outcome::Completed) && !facts.streamed => {
                // A count can exceed the limit, whose deadline has then decided already.
                by_tokens(facts.output_tokens.into_iter().chain(facts.output_limit).min()?)
            }
            (None, _) => facts.output_limit.and_then(by_tokens),
        };
        missed.or_else(gave_up)
    }

    fn ttft_for(&self, facts: &Facts) -> Option<Duration> {
        let Some(per_1k) = self.ttft_per_1k_input_tokens else { return self.ttft };
        let prefill = per_1k.saturating_mul(facts.uncached_input.try_into().unwrap_or(u32::MAX));
        Some(self.ttft.unwrap_or_default().saturating_add(prefill / 1000))
    }
}

/// The limit, if `time` is beyond it.
fn passed(limit: Duration, time: Duration) -> Option<Duration> {
    (time > limit).then_some(limit)
}

/// A duration ends at the last output, but only the end marker shows that it was the last. A stream
/// that is unfinished for longer than this after its deadline is taken to be still running.
const END_MARKER_GRACE: Duration = Duration::from_millis(500);

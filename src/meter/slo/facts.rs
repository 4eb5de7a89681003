//! The measurements on which a verdict rests.

use std::time::Duration;

use crate::meter::record::{Outcome, Purpose, Record, Seconds, Verdict};

/// Holds what is needed to judge a request. Times run from the arrival of the request's head.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Facts {
    /// This is `None` while the outcome is not certain.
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
    /// This is `None` unless the response is a stream that has had output.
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

/// Holds the times of a stream's first and last output.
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
    pub(super) fn is_awaited(&self) -> bool {
        !matches!(self.purpose, Some(Purpose::WarmUp | Purpose::Background))
    }

    /// All the time that is not the server's fault.
    pub(super) fn excused(&self) -> Duration {
        self.client_wait().saturating_add(self.paused)
    }

    /// The part of that before the first output.
    pub(super) fn excused_before_output(&self) -> Duration {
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

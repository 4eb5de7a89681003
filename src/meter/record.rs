//! One line of the request log, and the types that every module shares.

mod error_code;
mod words;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub use error_code::{ErrorCode, Party};
pub use words::{
    Api, Fault, FinishReason, Operation, Outcome, Phase, Purpose, TokenSource, Verdict,
};

/// All that is known of a metered request once it has ended.
///
/// Logs are stored data: a field is never renamed or given another meaning, and a new one is
/// optional. Durations run from the arrival of the request's head.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub v: u32,
    #[serde(serialize_with = "microseconds")]
    pub time: Timestamp,
    pub instance: Option<Arc<str>>,
    pub upstream: Arc<str>,
    pub model: Option<String>,
    #[serde(default, deserialize_with = "known_word")]
    pub operation: Option<Operation>,
    pub api: Option<Cow<'static, str>>,
    pub slo: Option<Arc<str>>,
    pub labels: Option<BTreeMap<Arc<str>, Option<String>>>,
    pub streamed: Option<bool>,
    pub status: Option<u16>,
    pub outcome: Outcome,
    pub error: Option<Cow<'static, str>>,
    pub verdict: Verdict,
    #[serde(default, deserialize_with = "known_word")]
    pub finish_reason: Option<FinishReason>,
    pub in_flight_at_start: Option<u64>,
    pub response_head_seconds: Option<Seconds>,
    pub ttft_seconds: Option<Seconds>,
    pub time_to_first_answer_seconds: Option<Seconds>,
    pub tpot_seconds: Option<Seconds>,
    pub max_gap_seconds: Option<Seconds>,
    pub duration_seconds: Option<Seconds>,
    pub elapsed_seconds: Seconds,
    pub client_wait_seconds: Option<Seconds>,
    pub generation_tokens_per_second: Option<f64>,
    pub end_to_end_tokens_per_second: Option<f64>,
    pub input_tokens: Option<u64>,
    pub cached_input_tokens: Option<u64>,
    pub output_tokens: Option<u64>,
    pub reasoning_tokens: Option<u64>,
    #[serde(default, deserialize_with = "known_word")]
    pub input_tokens_source: Option<TokenSource>,
    #[serde(default, deserialize_with = "known_word")]
    pub output_tokens_source: Option<TokenSource>,
    pub request_id: Option<String>,
    pub trace_id: Option<String>,
    pub slo_target: Option<f64>,
    pub max_output_tokens: Option<u64>,
    pub upload_wait_seconds: Option<Seconds>,
    /// Whether the request asked for a stream, which sets the deadline until the response's head
    /// comes.
    pub stream_expected: Option<bool>,
    /// The number of prompts times the choices for each. `max_output_tokens` limits each choice.
    pub choices: Option<u64>,
    /// When the answer finished, failed or became unreadable. No deadline runs after that.
    pub answer_end_seconds: Option<Seconds>,
    /// The longest silence before the answer finished, not counting time spent waiting for the
    /// client.
    pub server_silence_seconds: Option<Seconds>,
    /// The longest wait for a byte while the answer could not be read.
    pub unreadable_silence_seconds: Option<Seconds>,
    /// The TPOT that the verdict goes by.
    pub judged_tpot_seconds: Option<Seconds>,
    /// The time in which the tap itself did not run.
    pub paused_seconds: Option<Seconds>,
    /// The part of that before a stream's first output.
    pub paused_before_output_seconds: Option<Seconds>,
    /// The part of `in_flight_at_start` that was streams with no output yet.
    pub waiting_at_start: Option<u64>,
    pub objectives_seconds: Option<ObjectivesSeconds>,
    /// The size of the request's body, after decompression.
    pub request_bytes: Option<u64>,
    pub upstream_request_id: Option<String>,
    /// The wait before the engine first worked on the request. This and the next two are lengths
    /// of time on the server's own clock.
    pub queue_seconds: Option<Seconds>,
    pub prefill_seconds: Option<Seconds>,
    pub decode_seconds: Option<Seconds>,
    pub engine: Option<Arc<str>>,
    pub engine_version: Option<Arc<str>>,
    pub slots: Option<u64>,
    pub kv_tokens: Option<u64>,
    #[serde(default, deserialize_with = "known_word")]
    pub purpose: Option<Purpose>,
}

/// What is configured or discovered about the server behind an upstream.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ServerFacts {
    pub engine: Option<Arc<str>>,
    pub engine_version: Option<Arc<str>>,
    /// How many requests it runs at once.
    pub slots: Option<u64>,
    /// How many tokens its KV cache holds.
    pub kv_tokens: Option<u64>,
}

/// The objectives by which a request was judged. One that was not set is left out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ObjectivesSeconds {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttft: Option<Seconds>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttft_per_1k_input_tokens: Option<Seconds>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tpot: Option<Seconds>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_gap: Option<Seconds>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub e2e: Option<Seconds>,
}

impl Record {
    pub const VERSION: u32 = 1;
}

fn microseconds<S: serde::Serializer>(time: &Timestamp, to: S) -> Result<S::Ok, S::Error> {
    to.collect_str(&format_args!("{time:.6}"))
}

/// Reads an enum's value. One that a later version added reads as absent, so the record still
/// counts.
fn known_word<'de, D: serde::Deserializer<'de>, T: FromStr>(
    from: D,
) -> Result<Option<T>, D::Error> {
    #[derive(Deserialize)]
    struct Word<'a>(#[serde(borrow)] Cow<'a, str>);

    Ok(Option::<Word<'de>>::deserialize(from)?.and_then(|Word(word)| word.parse().ok()))
}

/// A duration as a JSON number. It reads back to the nanosecond, so that a request judged from
/// the log meets a bound exactly as it did live.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "f64", try_from = "f64")]
pub struct Seconds(pub Duration);

impl From<Seconds> for f64 {
    fn from(Seconds(duration): Seconds) -> Self {
        // `as_secs_f64` rounds twice, and would print 1.114 as 1.1139999999999999.
        duration.as_nanos() as f64 / 1e9
    }
}

impl TryFrom<f64> for Seconds {
    type Error = std::time::TryFromFloatSecsError;

    fn try_from(seconds: f64) -> Result<Self, Self::Error> {
        Duration::try_from_secs_f64(seconds).map(Self)
    }
}

/// A number of tokens, and who counted them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Count {
    pub tokens: u64,
    pub source: TokenSource,
}

/// What is known of a request while it is open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// How long the next output has been awaited, not counting time spent waiting for the client.
    pub silence: Duration,
    pub ttft: Option<Duration>,
    pub time_to_first_answer: Option<Duration>,
    pub output_tokens: u64,
    pub verdict: Option<Verdict>,
}

/// Turns a name from a client or a server into a label or log value of at most `MAX_NAME` bytes.
pub fn name_from(bytes: &[u8]) -> String {
    let mut name = String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_RAW_NAME)]).into_owned();
    name.truncate(name.floor_char_boundary(MAX_NAME));
    name
}

/// The longest model name, header value or id that is kept, in bytes.
const MAX_NAME: usize = 256;
/// How many bytes [`name_from`] reads. With four more, a character across the limit is dropped,
/// not replaced.
pub const MAX_RAW_NAME: usize = MAX_NAME + 4;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn seconds_read_back_to_the_nanosecond() {
        for nanos in [0, 1, 1_114_000_000, 3_599_999_999_999, 86_400_000_000_001] {
            let seconds = Seconds(Duration::from_nanos(nanos));
            let text = serde_json::to_string(&seconds).unwrap();
            assert_eq!(serde_json::from_str::<Seconds>(&text).unwrap(), seconds, "{text}");
        }
        assert!(serde_json::from_str::<Seconds>("-1").is_err());
    }

    #[test]
    fn an_unknown_word_in_an_optional_field_is_absent() {
        let read = |more: &str| {
            let required =
                r#""v":1,"time":"2026-01-05T00:00:00Z","upstream":"a","elapsed_seconds":1"#;
            let line = format!(r#"{{{required},"outcome":"completed","verdict":"good"{more}}}"#);
            serde_json::from_str::<Record>(&line).unwrap()
        };
        for field in ["operation", "finish_reason", "input_tokens_source", "output_tokens_source"] {
            assert_eq!(read(&format!(r#","{field}":"new""#)), read(""));
        }
    }

    #[test]
    fn the_reference_has_every_field_and_no_other() {
        let line = include_str!("../../tests/data/requests-v1.jsonl").lines().next().unwrap();
        let written = serde_json::to_value(serde_json::from_str::<Record>(line).unwrap()).unwrap();
        let rows = include_str!("../../docs/request-log.md").lines();
        let mut documented: Vec<_> =
            rows.filter_map(|row| row.strip_prefix("| `")?.split('`').next()).collect();
        documented.sort_unstable();
        assert_eq!(documented, written.as_object().unwrap().keys().collect::<Vec<_>>());
    }

    #[test]
    fn a_name_is_cut_between_characters() {
        assert_eq!(name_from("好".repeat(100).as_bytes()), "好".repeat(85));
        assert_eq!(name_from(&[b'a'; 300]), "a".repeat(256));
        assert_eq!(name_from(b"a\xffb"), "a\u{fffd}b");
    }
}

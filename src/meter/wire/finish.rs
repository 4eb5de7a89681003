//! Reads the words with which servers say why an answer stopped. All dialects share them, since no
//! two use a word differently.

use super::json::Value;
use crate::meter::record::{FinishReason, Outcome};

/// How a server failed inside a 2xx response. Where an event shows several, the last listed counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Failure {
    /// The finish reason says that the server gave up on the answer.
    BrokenOff,
    /// An error that is none of those below.
    Error,
    InvalidRequest,
    Overload,
}

impl Failure {
    /// The failure that an error's code or type names.
    pub(super) fn of_code(code: Value<'_>) -> Self {
        let (Value::Number(word) | Value::String(word)) = code else { return Self::Error };
        let status = Value::Number(word).count().filter(|status| (300..600).contains(status));
        match status.and_then(|status| Outcome::of_status(status as u16)) {
            Some(Outcome::Rejected) => Self::Overload,
            Some(Outcome::ClientError) => Self::InvalidRequest,
            _ if mentions(word, OVERLOAD) => Self::Overload,
            _ if mentions(word, INVALID_REQUEST) => Self::InvalidRequest,
            _ => Self::Error,
        }
    }
}

/// Whether a value in an error says nothing. Some gateways write out an error's fields on success.
pub(super) fn is_blank(value: Value<'_>) -> bool {
    match value {
        Value::String(text) => text.trim_ascii().is_empty(),
        _ => value == Value::Bool(false) || value.count() == Some(0),
    }
}

/// Whether a finish reason or a status says that the server gave up on the answer.
pub(super) fn is_broken_off(word: &[u8]) -> bool {
    mentions(word, BROKEN_OFF)
}

/// Reads a finish reason or a status. It is `None` for an answer that is still running.
pub(super) fn reason(word: &[u8]) -> Option<FinishReason> {
    Some(match word {
        b""
        | b"None"
        | b"none"
        | b"NONE"
        | b"in_progress"
        | b"queued"
        | b"FINISH_REASON_UNSPECIFIED" => {
            return None;
        }
        b"stop" | b"STOP" | b"end_turn" | b"stop_sequence" | b"eos_token" | b"eos" | b"word"
        | b"completed" | b"COMPLETE" | b"STOP_SEQUENCE" | b"FINISH" | b"STOP_CRITERIA_MET" => {
            FinishReason::Stop
        }
        b"length"
        | b"LENGTH"
        | b"limit"
        | b"max_tokens"
        | b"MAX_TOKENS"
        | b"max_output_tokens"
        | b"model_length"
        | b"model_context_window_exceeded" => FinishReason::Length,
        b"tool_calls" | b"tool_use" | b"function_call" | b"TOOL_CALL" | b"requires_action" => {
            FinishReason::ToolCalls
        }
        b"content_filter"
        | b"content_filtered"
        | b"CONTENT_FILTERED"
        | b"guardrail_intervened"
        | b"INTERVENED"
        | b"refusal"
        | b"sensitive"
        | b"SAFETY"
        | b"RECITATION"
        | b"BLOCKLIST"
        | b"SPII"
        | b"PROHIBITED_CONTENT"
        | b"IMAGE_SAFETY"
        | b"IMAGE_PROHIBITED_CONTENT"
        | b"IMAGE_RECITATION" => FinishReason::ContentFilter,
        _ => FinishReason::Other,
    })
}

/// Whether `word` contains one of `stems`, whatever its case and whatever separates its parts.
fn mentions(word: &[u8], stems: &[&str]) -> bool {
    (0..word.len()).any(|start| {
        let letters = word[start..].iter().filter(|byte| byte.is_ascii_alphanumeric());
        let letters = letters.map(u8::to_ascii_lowercase);
        stems.iter().any(|stem| letters.clone().take(stem.len()).eq(stem.bytes()))
    })
}

const BROKEN_OFF: &[&str] = &[
    "abort",
    "cancel",
    "error",
    "fail",
    "interrupt",
    "timeout",
    "malformed",
    "insufficientsystemresource",
];
const OVERLOAD: &[&str] = &[
    "overload",
    "throttl",
    "ratelimit",
    "toomanyrequests",
    "serviceunavailable",
    "quotaexceeded",
    "resourceexhausted",
    "modelnotready",
];
const INVALID_REQUEST: &[&str] = &["invalidrequest", "badrequest", "validation"];

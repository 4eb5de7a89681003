//! A finished event in the terms that all dialects share, and the words with which servers say
//! why an answer stopped. No two use such a word differently.

use std::mem;

use smallvec::SmallVec;

use super::builder::Field;
use super::json::Value;
use super::text::{Text, TextSize};
use super::usage::{ServerTimes, Usage};
use crate::meter::record::{FinishReason, Outcome};

/// The most choices that are followed. OpenAI allows 128, and a batch of prompts can have more.
pub const MAX_CHOICES: usize = 1024;

/// What one document of a response says. The document is an SSE event, an NDJSON line, an element
/// of an array or a whole body.
#[derive(Debug, Default)]
pub struct Event {
    pub usage: Usage,
    /// The choice that `usage` counts, or `None` if it counts the whole request.
    pub usage_choice: Option<u32>,
    /// Allocated for the first event that has a time, and reused for the others.
    pub times: Option<Box<ServerTimes>>,
    pub failure: Option<Failure>,
    /// Whether this is the dialect's terminal event.
    pub done: bool,
    /// Whether the event says that it is not the last.
    pub continues: bool,
    /// Work of the model that the event tells of, and whose text it need not show.
    pub unseen: Option<Unseen>,
    /// Whether choices beyond [`MAX_CHOICES`] were dropped.
    pub overflowed: bool,
    /// The first `delta_count` belong to this event. The rest are kept to reuse their buffers.
    deltas: SmallVec<[Delta; 1]>,
    delta_count: u32,
}

impl Event {
    pub fn deltas(&self) -> &[Delta] {
        &self.deltas[..self.delta_count as usize]
    }

    pub(super) fn deltas_mut(&mut self) -> &mut [Delta] {
        &mut self.deltas[..self.delta_count as usize]
    }

    /// Moves `delta` into the event, and leaves a spare one in its place. Returns the index of its
    /// choice, or `None` if the event is full.
    pub(super) fn push_delta(&mut self, delta: &mut Delta) -> Option<u32> {
        let position = self.delta_count as usize;
        if position == MAX_CHOICES {
            self.overflowed = true;
            return None;
        }
        if position == self.deltas.len() {
            self.deltas.push(Delta::default());
        }
        let index = delta.index.unwrap_or(self.delta_count);
        delta.index = Some(index);
        mem::swap(&mut self.deltas[position], delta);
        self.delta_count += 1;
        Some(index)
    }

    pub(super) fn clear(&mut self) {
        self.usage = Usage::default();
        self.usage_choice = None;
        if let Some(times) = &mut self.times {
            **times = ServerTimes::default();
        }
        self.failure = None;
        self.done = false;
        self.continues = false;
        self.unseen = None;
        self.overflowed = false;
        self.delta_count = 0;
    }
}

/// Work whose tokens count as output, although the answer may show only a summary or nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unseen {
    Thinking,
    /// Thinking of which the answer is known to show only a summary.
    SummarisedThinking,
    Compaction,
}

/// What an event says about one choice.
#[derive(Debug, Default)]
pub struct Delta {
    pub answer: Text,
    pub reasoning: Text,
    /// The names of the tool calls that begin in this event, joined.
    pub tool_name: Text,
    /// How many names `tool_name` holds.
    pub tool_names: u32,
    /// The arguments of tool calls, joined.
    pub tool: Text,
    /// Whether there was output that is not text.
    pub media: bool,
    pub finish: Option<FinishReason>,
    pub(super) index: Option<u32>,
    /// The number of the key from which `reasoning` is read.
    reasoning_key: Option<u8>,
}

impl Delta {
    pub fn index(&self) -> u32 {
        self.index.unwrap_or(0)
    }

    pub fn text_bytes(&self) -> u64 {
        self.answer.bytes() + self.reasoning.bytes() + self.tool_name.bytes() + self.tool.bytes()
    }

    pub fn text_size(&self) -> TextSize {
        self.answer.size + self.reasoning.size + self.tool_name.size + self.tool.size
    }

    /// Whether there is any part of a tool call.
    pub fn has_tool_call(&self) -> bool {
        self.tool_name.bytes() > 0 || self.tool.bytes() > 0
    }

    pub fn has_answer(&self) -> bool {
        self.answer.bytes() > 0 || self.has_tool_call() || self.media
    }

    pub fn has_output(&self) -> bool {
        self.has_answer() || self.reasoning.bytes() > 0
    }

    /// The text to which a field adds, if any.
    pub(super) fn text_of(&mut self, field: Field) -> Option<&mut Text> {
        match field {
            Field::Answer => Some(&mut self.answer),
            Field::ToolName => Some(&mut self.tool_name),
            Field::Tool => Some(&mut self.tool),
            Field::Reasoning(key) => {
                let first_key = *self.reasoning_key.get_or_insert(key);
                (key == first_key).then_some(&mut self.reasoning)
            }
            _ => None,
        }
    }

    pub(super) fn clear_output(&mut self) {
        self.answer.clear();
        self.reasoning.clear();
        self.tool_name.clear();
        self.tool_names = 0;
        self.tool.clear();
        self.media = false;
        self.reasoning_key = None;
    }

    pub(super) fn clear(&mut self) {
        self.clear_output();
        self.finish = None;
        self.index = None;
    }
}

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
pub(super) fn finish_reason(word: &[u8]) -> Option<FinishReason> {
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

//! A finished event, in the terms that all dialects share.

use std::mem;

use smallvec::SmallVec;

use super::field::Field;
use super::finish::Failure;
use super::text::{Text, TextSize};
use super::times::ServerTimes;
use super::usage::Usage;
use crate::meter::record::FinishReason;

/// The most choices that are followed. OpenAI allows 128, and a batch of prompts can have more.
pub const MAX_CHOICES: usize = 1024;

/// What one document of a response says. The document is an SSE event, an NDJSON line, an element
/// of an array or a whole body.
#[derive(Debug, Default)]
pub struct Event {
    pub usage: Usage,
    /// The choice that `usage` counts, or `None` if it counts the whole request.
    pub usage_choice: Option<u32>,
    /// This is allocated for the first event that has a time, and reused for the others.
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

//! One document of a response in the words that all dialects share.

use std::mem;

use smallvec::SmallVec;

use super::MAX_TEXT;
use super::json::{Value, Visitor};
use super::usage::{Counter, Usage};
use crate::budget::Share;
use crate::record::{FinishReason, name_from};

/// What a value in a response means. A dialect maps its JSON to these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    Id,
    Model,
    /// The name of the event's type, for the dialect to read.
    Type,
    /// Says by being there that the document is of this dialect.
    Mark,
    Error,
    /// `true`, or any value that is no boolean: the answer ends here.
    Done,
    /// A group of the fields below. Without one, the document is one choice.
    Choice,
    Index,
    Finish,
    Answer,
    /// Servers repeat reasoning under several keys, numbered here. The first that has text counts.
    Reasoning(u8),
    Tool,
    /// Output that is not text, such as audio.
    Media,
    /// A list of generated tokens, which stands in for text where a server sends none.
    TokenIds,
    /// A group that only an answer that is not streamed has.
    Entire,
    /// Text whose meaning the dialect settles from the rest of the document.
    Unsettled,
    /// Unsettled text that also ends the answer.
    Whole,
    /// A group whose unsettled text is reasoning if it is flagged, and else part of the answer.
    Part,
    Flag,
    Count(Counter),
}

/// An SSE event, an NDJSON line, an element of an array or a whole body.
#[derive(Debug, Default)]
pub struct Event {
    /// The response's first id and model. They outlast the event.
    pub id: Option<String>,
    pub model: Option<String>,
    pub usage: Usage,
    /// The choice that `usage` is for, if it is not for the whole request.
    pub usage_choice: Option<u32>,
    pub error: bool,
    /// This is the dialect's terminal event.
    pub done: bool,
    /// Choices beyond [`MAX_CHOICES`] were dropped.
    pub overflowed: bool,
    pub(super) recognised: bool,
    /// It has the shape of an answer that is not streamed, with or without a finish reason.
    pub(super) is_entire: bool,
    has_token_ids: bool,
    /// Whether the response has had text, and the sum of its counts, for dialects that need them.
    has_had_text: bool,
    pub(super) so_far: Usage,
    pub(super) kind: SmallVec<[u8; 32]>,
    pub(super) flag: bool,
    pub(super) unsettled: Text,
    /// The choice that is being read.
    pub(super) open: Delta,
    /// The choice that the response named last.
    pub(super) last_choice: u32,
    /// Each choice's previous text, for a dialect that may repeat it.
    pub(super) previous: Vec<Text>,
    /// The first `closed` belong to this event. The rest wait for reuse with their buffers.
    deltas: SmallVec<[Delta; 1]>,
    closed: usize,
    keeper: Keeper,
}

impl Event {
    pub(super) fn new(share: Option<Share>, prefix: usize) -> Self {
        Self { keeper: Keeper { share, prefix, kept: 0 }, ..Self::default() }
    }

    pub fn deltas(&self) -> &[Delta] {
        &self.deltas[..self.closed]
    }

    /// Ends the choice that is being read.
    pub(super) fn close_choice(&mut self) {
        if self.closed == MAX_CHOICES {
            self.overflowed = true;
        } else {
            if self.closed == self.deltas.len() {
                self.deltas.push(Delta::default());
            }
            self.last_choice = *self.open.index.get_or_insert(self.closed as u32);
            mem::swap(&mut self.deltas[self.closed], &mut self.open);
            self.closed += 1;
        }
        self.open.clear();
    }

    /// Ends the one choice of a dialect whose counts are for that choice alone.
    pub(super) fn close_counted_choice(&mut self) {
        self.close_choice();
        self.usage_choice = Some(self.last_choice);
    }

    /// Gives the unsettled text its meaning.
    pub(super) fn settle(&mut self, field: Field) {
        let mut text = mem::take(&mut self.unsettled);
        self.text(field, &text.kept);
        if let Some(to) = self.open.text_of(field).filter(|_| text.len > 0) {
            to.len += text.len - text.kept.len() as u64;
        }
        self.open.media |= field == Field::Media && text.len > 0;
        text.clear();
        self.unsettled = text;
    }

    /// Token ids are output until there is text. After that, ids alone are half a character or an
    /// end token.
    pub(super) fn settle_token_ids(&mut self) {
        self.has_had_text |= self.open.answer.len > 0;
        // A report on the prompt's progress can hold a placeholder.
        let has_generated = self.usage.output() != Some(0);
        self.open.media |= self.has_token_ids && has_generated && !self.has_had_text;
    }

    /// Stops keeping text, once it is known that no tokenizer will count it.
    pub(super) fn keep_no_text(&mut self) {
        self.keeper.share = None;
    }

    /// Clears what outlasts an event too.
    pub(super) fn forget(&mut self) {
        (self.id, self.model, self.last_choice) = Default::default();
        self.clear();
    }

    pub(super) fn clear(&mut self) {
        (self.usage, self.usage_choice) = Default::default();
        (self.error, self.done, self.overflowed, self.recognised, self.flag) = Default::default();
        (self.is_entire, self.has_token_ids) = (false, false);
        (self.closed, self.keeper.kept) = (0, 0);
        self.kind.clear();
        self.unsettled.clear();
        self.open.clear();
    }
}

impl Visitor<Field> for Event {
    fn value(&mut self, field: Field, value: Value<'_>) {
        match (field, value) {
            (Field::Id, Value::String(id @ [_, ..])) if self.id.is_none() => {
                self.id = Some(name_from(id));
            }
            (Field::Model, Value::String(model @ [_, ..])) if self.model.is_none() => {
                self.model = Some(name_from(model));
            }
            (Field::Type, Value::String(kind)) => self.kind = SmallVec::from_slice(kind),
            (Field::Mark, _) => self.recognised = true,
            (Field::Error, Value::Bool(false) | Value::String([])) => {}
            (Field::Error, _) => self.error = true,
            (Field::Done, _) => {
                self.recognised = true;
                self.done |= value != Value::Bool(false);
            }
            (Field::Index, _) => self.open.index = value.count(),
            (Field::Finish, Value::String(b"error" | b"failed")) => self.error = true,
            (Field::Finish, Value::String(reason)) => {
                // A precise reason outranks the status beside it, whichever comes first.
                self.open.finish = match (self.open.finish, finish_reason(reason)) {
                    (Some(known), None | Some(FinishReason::Other)) => Some(known),
                    (_, reason) => reason,
                };
            }
            (Field::Flag, Value::Bool(flag)) => self.flag = flag,
            (Field::Count(counter), _) => self.usage.note(counter, value.count()),
            _ => {}
        }
    }

    fn text(&mut self, field: Field, piece: &[u8]) {
        if piece.is_empty() {
            return;
        }
        self.open.media |= field == Field::Media;
        self.has_token_ids |= field == Field::TokenIds && piece.iter().any(u8::is_ascii_digit);
        let text = match field {
            Field::Unsettled | Field::Whole => Some(&mut self.unsettled),
            _ => self.open.text_of(field),
        };
        if let Some(text) = text {
            self.keeper.push(text, piece);
        }
    }

    fn end(&mut self, field: Field) {
        self.recognised |= !matches!(field, Field::Unsettled | Field::Whole | Field::TokenIds);
        match field {
            Field::Whole => self.done = true,
            Field::Entire => self.is_entire = true,
            Field::Choice => self.close_choice(),
            Field::Part if mem::take(&mut self.flag) => self.settle(Field::Reasoning(0)),
            Field::Part => self.settle(Field::Answer),
            _ => {}
        }
    }
}

/// What an event says of one choice.
#[derive(Debug, Default)]
pub struct Delta {
    pub answer: Text,
    pub reasoning: Text,
    pub tool: Text,
    pub media: bool,
    pub finish: Option<FinishReason>,
    pub(super) index: Option<u32>,
    reasoning_key: Option<u8>,
}

impl Delta {
    pub fn index(&self) -> u32 {
        self.index.unwrap_or(0)
    }

    pub fn text_bytes(&self) -> u64 {
        self.answer.len + self.reasoning.len + self.tool.len
    }

    pub fn has_answer(&self) -> bool {
        self.answer.len > 0 || self.tool.len > 0 || self.media
    }

    pub fn has_output(&self) -> bool {
        self.has_answer() || self.reasoning.len > 0
    }

    fn text_of(&mut self, field: Field) -> Option<&mut Text> {
        match field {
            Field::Answer => Some(&mut self.answer),
            Field::Tool => Some(&mut self.tool),
            Field::Reasoning(key) if *self.reasoning_key.get_or_insert(key) == key => {
                Some(&mut self.reasoning)
            }
            _ => None,
        }
    }

    pub(super) fn clear_output(&mut self) {
        [&mut self.answer, &mut self.reasoning, &mut self.tool].into_iter().for_each(Text::clear);
        self.media = false;
    }

    fn clear(&mut self) {
        self.clear_output();
        (self.finish, self.index, self.reasoning_key) = Default::default();
    }
}

/// Generated text: always its length in bytes, and its start where that is wanted.
#[derive(Debug, Default)]
pub struct Text {
    pub len: u64,
    pub(super) kept: Vec<u8>,
}

impl Text {
    /// The text itself, if all of it was kept.
    pub fn whole(&self) -> Option<&[u8]> {
        (self.kept.len() as u64 == self.len).then_some(&self.kept)
    }

    pub(super) fn clear(&mut self) {
        self.len = 0;
        self.kept.clear();
    }
}

/// Decides how much of an event's text is kept.
#[derive(Debug, Default)]
struct Keeper {
    /// With a share of the text budget: all, up to [`MAX_TEXT`] for the event.
    share: Option<Share>,
    /// In any case: this much of each text.
    prefix: usize,
    kept: usize,
}

impl Keeper {
    fn push(&mut self, text: &mut Text, piece: &[u8]) {
        let unbroken = text.whole().is_some();
        text.len += piece.len() as u64;
        if !unbroken {
            return;
        }
        self.kept = self.kept.saturating_add(piece.len());
        let share = self.share.as_mut().filter(|_| self.kept <= MAX_TEXT);
        if !share.is_some_and(|share| share.append(&mut text.kept, piece)) {
            let room = self.prefix.saturating_sub(text.kept.len());
            text.kept.extend_from_slice(&piece[..piece.len().min(room)]);
        }
    }
}

/// No two dialects give one of these words different meanings, so they share the table.
fn finish_reason(word: &[u8]) -> Option<FinishReason> {
    Some(match word {
        b"" | b"None" | b"none" | b"in_progress" | b"queued" | b"FINISH_REASON_UNSPECIFIED" => {
            return None;
        }
        b"stop" | b"STOP" | b"end_turn" | b"stop_sequence" | b"eos_token" | b"eos" | b"word"
        | b"completed" => FinishReason::Stop,
        b"length"
        | b"limit"
        | b"max_tokens"
        | b"MAX_TOKENS"
        | b"max_output_tokens"
        | b"model_length"
        | b"model_context_window_exceeded" => FinishReason::Length,
        b"tool_calls" | b"tool_use" | b"function_call" => FinishReason::ToolCalls,
        b"content_filter"
        | b"refusal"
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

/// OpenAI allows 128 choices; a batch of prompts can have more.
pub const MAX_CHOICES: usize = 1024;

//! The scratch space in which a dialect assembles an event.

use std::mem;

use smallvec::SmallVec;

use super::dialect::Repeats;
use super::event::{self, Delta, Event, Failure, Unseen};
use super::json::{Value, Visitor};
use super::text::{Fingerprint, Text, TextRetention};
use super::usage::{Counter, TimeUnit, Timing, Usage};
use crate::meter::record::{FinishReason, name_from};

/// Assembles an [`Event`] from the fields of a document.
///
/// The JSON pass fills it, and the dialect's `finish_event` completes it. One builder serves all
/// the events of a response, so that its buffers are reused.
#[derive(Debug, Default)]
pub struct EventBuilder {
    pub event: Event,
    pub response: ResponseState,
    /// The choice that is being read. Closing it moves it into the event.
    pub delta: Delta,
    /// The value of [`Field::Type`].
    pub type_name: SmallVec<[u8; 32]>,
    /// The value of [`Field::Flag`], or what a `PartType` or a `PassType` has said.
    pub flag: bool,
    /// Whether the document has shown itself to be in this dialect.
    pub is_recognised: bool,
    /// Whether the document is a whole answer that is not streamed, even if it has no finish
    /// reason.
    pub is_unstreamed: bool,
    /// Whether the document reports an error.
    pub has_error: bool,
    /// The value of [`Field::ItemIndex`].
    pub item_index: Option<u32>,
    /// The sum of the counts that stand inside the document's choices.
    pub choice_usage: Usage,
    in_choice_usage: bool,
    /// The counts of the [`Field::Pass`] that is being read.
    pass: Option<Box<Usage>>,
    /// The sum of the document's passes that were compactions.
    pub compaction_usage: Option<Box<Usage>>,
    /// Whether an item is a call whose arguments are its `action`.
    pub has_action: bool,
    /// Whether a status says that the answer is still to come.
    pub is_pending: bool,
    /// What the document's codes say of its error, if it has one.
    error_kind: Option<Failure>,
    message: Message,
    has_token_ids: bool,
    /// Whether a tool's name has begun and not ended.
    in_tool_name: bool,
    /// Text whose kind is not known yet.
    pending_text: Text,
    /// The text of [`Field::PendingWhole`].
    pending_whole: Text,
    retention: TextRetention,
}

/// What has become of the current choice's [`Field::Message`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Message {
    #[default]
    Absent,
    /// It is being read, and is dropped because it repeats deltas.
    Repeating,
    /// It is the choice's output, unless a delta follows.
    Held,
}

impl EventBuilder {
    pub(super) fn new(retention: TextRetention) -> Self {
        Self { retention, ..Self::default() }
    }

    /// Ends the choice that is being read, and adds it to the event.
    pub fn close_choice(&mut self) {
        self.count_token_ids_as_output();
        if mem::take(&mut self.message) == Message::Held {
            self.is_unstreamed = true;
        } else {
            self.response.has_had_deltas |= self.delta.has_output();
        }
        if let Some(index) = self.event.push_delta(&mut self.delta) {
            self.response.last_choice = index;
        }
        self.delta.clear();
    }

    /// Ends the event's only choice, and marks the event's usage as that of this choice alone.
    pub fn close_choice_with_usage(&mut self) {
        self.close_choice();
        self.event.usage_choice = Some(self.response.last_choice);
    }

    /// Adds the pending text to the current choice, as if it had been read as `field`.
    pub fn assign_pending_text(&mut self, field: Field) {
        let mut pending = mem::take(&mut self.pending_text);
        let before = self.delta.text_of(field).map(|text| text.size).unwrap_or_default();
        self.text(field, &pending.kept);
        if let Some(text) = self.delta.text_of(field) {
            // What was not kept counts too.
            text.size = before + pending.size;
        }
        self.delta.media |= field == Field::Media && pending.bytes() > 0;
        pending.clear();
        self.pending_text = pending;
    }

    /// Adds the pending whole text to the current choice, as if it had been read as `field`.
    pub fn assign_pending_whole(&mut self, field: Field) {
        mem::swap(&mut self.pending_text, &mut self.pending_whole);
        self.assign_pending_text(field);
    }

    /// Counts token ids as output, as long as the response has had no text. Once it has, ids
    /// without text are only part of a character, or an end token.
    fn count_token_ids_as_output(&mut self) {
        self.response.has_had_text |= self.delta.text_bytes() > 0;
        if !mem::take(&mut self.has_token_ids) || self.response.has_had_text {
            return;
        }
        // A report on the prompt's progress can hold a placeholder id, with an output count of
        // zero.
        self.delta.media |= self.event.usage.output() != Some(0);
    }

    /// Gives the event its failure, if the document has reported an error.
    pub(super) fn classify_error(&mut self) {
        if self.has_error {
            let by_type = Failure::of_code(Value::String(&self.type_name));
            self.event.failure = self.error_kind.max(Some(by_type));
        }
    }

    fn read_finish_reason(&mut self, word: &[u8]) {
        let reason = event::finish_reason(word);
        self.is_pending |= reason.is_none();
        if reason == Some(FinishReason::Other) && event::is_broken_off(word) {
            self.event.failure = Some(Failure::BrokenOff);
        }
        // A precise reason outranks the status beside it, whichever comes first.
        self.delta.finish = match (self.delta.finish, reason) {
            (Some(known), None | Some(FinishReason::Other)) => Some(known),
            (_, reason) => reason,
        };
    }

    fn read_block_type(&mut self, name: &[u8]) {
        match name {
            b"thinking" | b"redacted_thinking" | b"reasoning" | b"thought" => {
                self.event.unseen.get_or_insert(Unseen::Thinking);
            }
            b"compaction" => self.event.unseen = Some(Unseen::Compaction),
            // A search has an action too, but the server carries it out.
            b"computer_call" | b"local_shell_call" | b"shell_call" => self.has_action = true,
            _ => {}
        }
    }

    /// Ends a whole document that only says that a request in the background was accepted.
    pub fn acknowledge_if_pending(&mut self) {
        if self.response.is_background && self.is_pending && self.delta.finish.is_none() {
            self.is_recognised = true;
            self.event.done = true;
        }
    }

    /// Whether the event ends an answer or one of its choices.
    pub(super) fn is_final(&self) -> bool {
        self.event.done
            || self.event.failure.is_some()
            || self.is_unstreamed
            || self.event.deltas().iter().any(|delta| delta.finish.is_some())
    }

    /// Stops keeping text, once it is known that no tokenizer will count it.
    pub(super) fn keep_no_text(&mut self) {
        self.retention.release();
    }

    /// Clears the event, and also what a broken document may have put in the response's state.
    pub(super) fn reset(&mut self) {
        self.response.id = None;
        self.response.model = None;
        self.response.last_choice = 0;
        self.response.has_had_text = false;
        self.response.has_had_deltas = false;
        self.response.has_labels = false;
        self.clear();
    }

    /// Gets ready for the next event of the same response.
    pub(super) fn clear(&mut self) {
        self.event.clear();
        self.delta.clear();
        self.type_name.clear();
        self.flag = false;
        self.is_recognised = false;
        self.is_unstreamed = false;
        self.has_error = false;
        self.item_index = None;
        self.choice_usage = Usage::default();
        self.in_choice_usage = false;
        self.pass = None;
        self.compaction_usage = None;
        self.has_action = false;
        self.is_pending = false;
        self.error_kind = None;
        self.message = Message::Absent;
        self.has_token_ids = false;
        self.in_tool_name = false;
        self.pending_text.clear();
        self.pending_whole.clear();
        self.retention.start_event();
    }
}

impl Visitor<Field> for EventBuilder {
    fn value(&mut self, field: Field, value: Value<'_>) {
        match (field, value) {
            (Field::Id, Value::String(id @ [_, ..])) if self.response.id.is_none() => {
                self.response.id = Some(name_from(id).into());
            }
            (Field::Model, Value::String(model @ [_, ..])) if self.response.model.is_none() => {
                self.response.model = Some(name_from(model).into());
            }
            (Field::Type, Value::String(name)) => {
                self.has_error |= name == b"error";
                self.type_name = SmallVec::from_slice(name);
            }
            (Field::Marker, _) => self.is_recognised = true,
            (Field::Error | Field::ErrorCode | Field::Code, _) if event::is_blank(value) => {}
            (Field::Error, _) => self.has_error = true,
            (Field::ErrorCode | Field::Code, _) => {
                self.has_error |= field == Field::ErrorCode;
                self.error_kind = self.error_kind.max(Some(Failure::of_code(value)));
            }
            (Field::Done, _) => {
                self.is_recognised = true;
                self.event.continues = value == Value::Bool(false);
                self.event.done |= !self.event.continues;
            }
            (Field::Index, _) => self.delta.index = value.count(),
            (Field::ItemIndex, _) => self.item_index = value.count(),
            (Field::Finish, Value::String(b"error" | b"ERROR" | b"failed")) => {
                self.has_error = true
            }
            (Field::Finish, Value::String(word)) => self.read_finish_reason(word),
            (Field::Tool, Value::Number(text) | Value::String(text)) => self.text(field, text),
            (Field::Tool, Value::Bool(true)) => self.text(field, b"true"),
            (Field::Tool, Value::Bool(false)) => self.text(field, b"false"),
            (Field::PartType, Value::String(name)) => {
                self.flag = name.starts_with(b"reasoning") || name.starts_with(b"summary");
            }
            (Field::BlockType, Value::String(name)) => self.read_block_type(name),
            (Field::Sealed, _) => _ = self.event.unseen.get_or_insert(Unseen::Thinking),
            (Field::PassType, name) => self.flag = name == Value::String(b"compaction"),
            (Field::Label, _) => self.response.has_labels = true,
            (Field::Count(counter), _) if let Some(pass) = &mut self.pass => {
                pass.report(counter, value.count());
            }
            (Field::Flag, Value::Bool(flag)) => self.flag = flag,
            (Field::Count(counter), _) if self.in_choice_usage => {
                self.choice_usage.report_for_choice(counter, value.count());
            }
            (Field::Count(counter), _) => self.event.usage.report(counter, value.count()),
            (
                Field::Time(timing, unit) | Field::QuotedTime(timing, unit),
                Value::Number(number),
            )
            | (Field::QuotedTime(timing, unit), Value::String(number)) => {
                self.event.times.get_or_insert_default().report(timing, unit, number);
            }
            _ => {}
        }
    }

    fn text(&mut self, field: Field, piece: &[u8]) {
        if piece.is_empty() || self.message == Message::Repeating {
            return;
        }
        if field == Field::TokenIds {
            self.has_token_ids |= piece.iter().any(u8::is_ascii_digit);
            return;
        }
        if mem::take(&mut self.message) == Message::Held {
            self.delta.clear_output();
        }
        self.delta.media |= field == Field::Media;
        if field == Field::ToolName && !self.in_tool_name {
            self.in_tool_name = true;
            self.delta.tool_names = self.delta.tool_names.saturating_add(1);
        }
        let text = match field {
            Field::Pending | Field::PendingFinal | Field::EchoedAnswer => {
                Some(&mut self.pending_text)
            }
            Field::PendingWhole => Some(&mut self.pending_whole),
            _ => self.delta.text_of(field),
        };
        if let Some(text) = text {
            self.retention.push(text, piece);
        }
    }

    fn begin(&mut self, field: Field) {
        match field {
            Field::ChoiceUsage => self.in_choice_usage = true,
            Field::Pass => self.pass = Some(Box::default()),
            Field::Message if self.response.has_had_deltas || self.delta.has_output() => {
                self.message = Message::Repeating;
            }
            _ => {}
        }
    }

    fn end(&mut self, field: Field) {
        self.is_recognised |= !matches!(
            field,
            Field::Pending | Field::PendingFinal | Field::PendingWhole | Field::TokenIds
        );
        match field {
            Field::PendingFinal | Field::Done => self.event.done = true,
            Field::ToolName => self.in_tool_name = false,
            Field::ChoiceUsage => self.in_choice_usage = false,
            Field::Pass => {
                if let (Some(pass), true) = (self.pass.take(), mem::take(&mut self.flag)) {
                    self.compaction_usage.get_or_insert_default().add(&pass);
                }
            }
            Field::Message if self.message == Message::Repeating => self.message = Message::Absent,
            Field::Message => self.message = Message::Held,
            Field::EchoedAnswer => {
                if let Some(prompt) = &self.response.echo
                    && !self.response.has_had_text
                {
                    prompt.strip_from(&mut self.pending_text);
                }
                self.assign_pending_text(Field::Answer);
            }
            Field::Choice => self.close_choice(),
            Field::Part => {
                let kind = if self.flag { Field::Reasoning(0) } else { Field::Answer };
                self.flag = false;
                self.assign_pending_text(kind);
            }
            _ => {}
        }
    }
}

/// What a value in a response means. A dialect maps its JSON to these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    /// The response's id.
    Id,
    Model,
    /// The name of the event's type, which the dialect's `finish_event` interprets.
    Type,
    /// A value whose presence shows that the document is in this dialect.
    Marker,
    /// An error or a part of one, unless the value is blank.
    Error,
    /// An `Error` that is also a `Code`.
    ErrorCode,
    /// A code or a type that classifies the document's error, if it has one.
    Code,
    /// The end of the answer, unless the value is `false`.
    Done,
    /// An object that holds one choice. Without it, the whole document is one choice.
    Choice,
    /// The choice's index.
    Index,
    /// The index of an output item in a Responses stream.
    ItemIndex,
    /// An object with counts that stands inside a choice.
    ChoiceUsage,
    /// The choice's finish reason.
    Finish,
    /// Text of the answer.
    Answer,
    /// Text of the answer that may begin with a copy of the prompt.
    EchoedAnswer,
    /// Text of the reasoning. Some servers repeat it under several keys, so each key has a number,
    /// and only the first that has text is counted.
    Reasoning(u8),
    /// The name of a tool, with which a call begins.
    ToolName,
    /// The arguments of a tool call.
    Tool,
    /// Output that is not text, such as audio.
    Media,
    /// A list of generated tokens, which counts as output where a server sends no text.
    TokenIds,
    /// An object with a choice's whole message, which beside or after deltas only repeats them.
    Message,
    /// Text whose kind the dialect's `finish_event` decides from the rest of the document.
    Pending,
    /// Pending text that also ends the answer.
    PendingFinal,
    /// Like `Pending`, but the whole of a text whose deltas may have come before.
    PendingWhole,
    /// An object whose pending text is reasoning if its `Flag` is true, and otherwise answer.
    Part,
    /// The name of a `Part`'s type, which sets its `Flag` if it is a kind of reasoning.
    PartType,
    /// The type of a block, an item or a step of the output.
    BlockType,
    /// Reasoning that is encrypted, or its signature.
    Sealed,
    /// An object with the counts of one of the model's passes over a request.
    Pass,
    /// The name of a `Pass`'s type, which tells whether it was a compaction.
    PassType,
    /// The name of a class, which shows that the server classifies.
    Label,
    /// A boolean for `Part` or for the dialect's `finish_event`.
    Flag,
    /// A number of tokens.
    Count(Counter),
    /// A length of time on the server's clock.
    Time(Timing, TimeUnit),
    /// The same, from a server that may put the number in a string.
    QuotedTime(Timing, TimeUnit),
}

/// The state of a whole response, which outlasts each of its events.
#[derive(Debug, Default)]
pub struct ResponseState {
    /// The first id that the response gave.
    pub id: Option<Box<str>>,
    /// The first model that the response named.
    pub model: Option<Box<str>>,
    /// The index of the choice that the response named last.
    pub last_choice: u32,
    /// Whether any event had text.
    pub has_had_text: bool,
    /// Whether any event had output outside a whole message.
    pub has_had_deltas: bool,
    /// The prompt, if the server may repeat it before the answer.
    pub(super) echo: Option<Fingerprint>,
    pub(super) repeats: Repeats,
    /// Whether the request asked to be run in the background.
    pub(super) is_background: bool,
    pub(super) has_labels: bool,
    /// The counts so far, for a dialect that must add to them.
    pub usage_sum: Usage,
    /// The counts of a compaction, which Anthropic's totals leave out.
    pub compaction_usage: Option<Box<Usage>>,
    /// Each choice's previous text, for a dialect whose events may repeat it.
    pub previous_texts: Vec<Text>,
}

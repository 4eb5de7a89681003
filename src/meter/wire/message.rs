//! Reads a message on a WebSocket: its envelope, which says what it is and whose, and its event.
//!
//! The envelope's keys may come after megabytes of audio, so both are read before either is known.

use std::mem;

use super::builder::{EventBuilder, Field, ResponseState};
use super::dialect::{self, Dialect};
use super::documents::Item;
use super::event::Failure;
use super::json::{Parser, Shape, Value, Visitor};
use super::text::TextRetention;
use crate::base::budget::Budget;
use crate::meter::record::{Api, Fault, name_from};

/// Reads one message in pieces of any size, before it is known whose it is.
pub struct MessageReader {
    dialect: &'static Dialect,
    parser: Parser<Field>,
    builder: EventBuilder,
}

impl MessageReader {
    /// With a `text_budget`, the event carries its text and not only its length.
    pub fn new(api: Api, text_budget: Option<&Budget>) -> Self {
        let dialect = dialect::of(api);
        let retention = TextRetention::new(text_budget.map(Budget::share), dialect.text_prefix);
        let parser = Parser::new(&dialect.shape);
        Self { dialect, parser, builder: EventBuilder::new(retention) }
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        self.parser.push(bytes, &mut self.builder);
    }

    /// Ends the message, as the next event of the response that has this `state`.
    pub fn finish(
        &mut self,
        state: &mut ResponseState,
        status: Option<ResponseStatus>,
    ) -> Item<'_> {
        if !self.parser.is_done() {
            return Item::Skipped(Fault::MalformedEvent);
        }
        let builder = &mut self.builder;
        mem::swap(&mut builder.response, state);
        (self.dialect.finish_event)(builder);
        mem::swap(&mut builder.response, state);
        builder.classify_error();

        let event = &mut builder.event;
        // With either status, a reason such as `client_cancelled` is no failure of the server.
        if status.is_some() && event.failure == Some(Failure::BrokenOff) {
            event.failure = None;
        }
        if status == Some(ResponseStatus::Cancelled) {
            event.done = false;
            for delta in event.deltas_mut() {
                delta.finish = None;
            }
        }
        Item::Event(event, self.dialect)
    }
}

/// The fields of an event that say what to do with it.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Envelope {
    /// `None` until the `type` has come.
    pub kind: Option<EventKind>,
    /// The `stream_id`. The requests of one lane are served in order.
    pub lane: Option<String>,
    pub response_id: Option<String>,
    /// The id that the sender gave this event.
    pub event_id: Option<String>,
    /// The model of the event, of its session or of its response.
    pub model: Option<String>,
    /// Whether a commit ends the audio.
    pub is_final: bool,
    pub status: Option<ResponseStatus>,
    /// Whether the response's status is `failed`.
    pub has_failed: bool,
    /// The HTTP status of an error.
    pub error_status: Option<u16>,
    /// The id of the client's event that an error is about.
    pub error_event_id: Option<String>,
    /// Whether an error's code or parameter shows that it is about a `response.create`.
    pub blames_request: bool,
    /// Whether its code shows that it is about another event.
    pub blames_other: bool,
}

/// The types of event, of either side, that the meter tells apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventKind {
    Request,
    AudioAppend,
    AudioCommit,
    Session,
    SpeechStopped,
    /// The user speaks again or has long been silent, so the latest turn gets no response.
    TurnPassed,
    ResponseStart,
    ResponsePart,
    ResponseEnd,
    TranscriptionEnd,
    Error,
    Other,
}

/// The statuses of a response that mean something else on a WebSocket than over HTTP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResponseStatus {
    Incomplete,
    Cancelled,
}

impl EventKind {
    fn of(name: &[u8]) -> Self {
        if let Some(name) = name.strip_prefix(b"response.") {
            return match name {
                b"create" => Self::Request,
                b"created" => Self::ResponseStart,
                b"completed" | b"incomplete" | b"failed" | b"cancelled" | b"done" => {
                    Self::ResponseEnd
                }
                // These answer other events of the client, and their errors are not the response's.
                _ if SIDE_EVENTS.iter().any(|start| name.starts_with(start)) => Self::Other,
                _ => Self::ResponsePart,
            };
        }
        match name {
            b"input_audio_buffer.append" => Self::AudioAppend,
            b"input_audio_buffer.commit" => Self::AudioCommit,
            b"input_audio_buffer.speech_stopped" => Self::SpeechStopped,
            b"input_audio_buffer.speech_started" | b"input_audio_buffer.timeout_triggered" => {
                Self::TurnPassed
            }
            b"session.created" | b"session.update" | b"session.updated" => Self::Session,
            b"transcription.done" => Self::TranscriptionEnd,
            b"error" => Self::Error,
            _ => Self::Other,
        }
    }
}

const SIDE_EVENTS: [&[u8]; 3] = [b"steer.", b"inject.", b"content_part_buffer."];

/// Reads the envelope of one message, in pieces of any size.
pub struct EnvelopeReader {
    parser: Parser<Key>,
    envelope: Envelope,
}

impl Default for EnvelopeReader {
    fn default() -> Self {
        Self { parser: Parser::new(&DOCUMENT), envelope: Envelope::default() }
    }
}

impl EnvelopeReader {
    pub fn feed(&mut self, bytes: &[u8]) {
        self.parser.push(bytes, &mut self.envelope);
    }

    /// Whether the message may still turn out to be a `response.create`.
    pub fn may_be_request(&self) -> bool {
        !self.parser.is_malformed() && matches!(self.envelope.kind, None | Some(EventKind::Request))
    }

    /// Returns `None` if the message was not a whole JSON document.
    pub fn finish(self) -> Option<Envelope> {
        self.parser.is_done().then_some(self.envelope)
    }
}

#[derive(Clone, Copy)]
enum Key {
    Type,
    Lane,
    ResponseId,
    EventId,
    Model,
    Final,
    Status,
    ErrorStatus,
    ErrorEventId,
    ErrorCode,
    ErrorParam,
}

impl Visitor<Key> for Envelope {
    fn value(&mut self, key: Key, value: Value<'_>) {
        let text = if let Value::String(text) = value { text } else { &[] };
        let name = || (!text.is_empty()).then(|| name_from(text));
        match key {
            Key::Type => self.kind = Some(EventKind::of(text)),
            Key::Lane => self.lane = name(),
            Key::ResponseId => self.response_id = name(),
            Key::EventId => self.event_id = name(),
            Key::Model => self.model = name(),
            Key::Final => self.is_final = value == Value::Bool(true),
            Key::Status if text == b"incomplete" => self.status = Some(ResponseStatus::Incomplete),
            Key::Status if text == b"cancelled" => self.status = Some(ResponseStatus::Cancelled),
            Key::Status => self.has_failed = text == b"failed",
            Key::ErrorStatus => {
                let status = value.count().filter(|status| (300..600).contains(status));
                self.error_status = status.map(|status| status as u16);
            }
            Key::ErrorEventId => self.error_event_id = name(),
            Key::ErrorCode => {
                self.blames_request |= text == b"conversation_already_has_active_response";
                self.blames_other |= ["input_audio_buffer_", "item_", "response_cancel_"]
                    .iter()
                    .any(|start| text.starts_with(start.as_bytes()));
            }
            Key::ErrorParam => self.blames_request |= text.starts_with(b"response."),
        }
    }

    fn text(&mut self, _: Key, _: &[u8]) {}

    fn end(&mut self, _: Key) {}
}

static DOCUMENT: Shape<Key> = {
    use Shape::{Object, Value};
    Object(&[
        ("type", Value(Key::Type)),
        ("event_id", Value(Key::EventId)),
        ("response_id", Value(Key::ResponseId)),
        ("stream_id", Value(Key::Lane)),
        ("model", Value(Key::Model)),
        ("final", Value(Key::Final)),
        ("status", Value(Key::ErrorStatus)),
        ("session", Object(&[("model", Value(Key::Model))])),
        (
            "response",
            Object(&[
                ("id", Value(Key::ResponseId)),
                ("model", Value(Key::Model)),
                ("status", Value(Key::Status)),
            ]),
        ),
        (
            "error",
            Object(&[
                ("event_id", Value(Key::ErrorEventId)),
                ("code", Value(Key::ErrorCode)),
                ("param", Value(Key::ErrorParam)),
            ]),
        ),
    ])
};

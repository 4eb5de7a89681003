//! The description that each dialect gives of its API.

use crate::meter::record::Api;
use crate::meter::wire::builder::EventBuilder;
use crate::meter::wire::field::Field;
use crate::meter::wire::json::Shape;
use crate::meter::wire::usage::Counter;

/// Describes how to read the responses of one API.
pub struct Dialect {
    pub api: Api,
    pub body: Body,
    /// Where each field is in the API's JSON.
    pub shape: Shape<Field>,
    /// Runs after each document, to work out whatever depends on several of its fields.
    pub finish_event: fn(&mut EventBuilder),
    /// How many bytes at the start of each text `finish_event` needs to see.
    pub text_prefix: usize,
    /// Whether a request can hold several prompts, each with its own choices and input count.
    pub batches: bool,
    /// Whether the API's finish reason after a tool call is an ordinary "stop".
    pub stops_after_tools: bool,
    /// Whether the API has no terminal event, so that a body that ends cleanly is complete.
    pub ends_with_body: bool,
    /// Whether `[DONE]` is the API's terminal event.
    pub ends_with_done: bool,
    /// Whether the API's end marker should follow a finish reason, so that it proves little alone.
    pub needs_finish_reason: bool,
    /// The response headers that hold token counts.
    pub headers: &'static [(&'static str, Counter)],
}

/// What the body of an API's response can be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Body {
    /// It is made of the dialect's documents, and is otherwise unreadable.
    Documents,
    /// Outside a stream of events it can be anything, such as audio or plain text, and is complete
    /// if it ends cleanly. JSON is still read for what the dialect knows.
    DocumentsOrBytes,
    /// It is never read, and is complete if it ends cleanly.
    Bytes,
}

impl Dialect {
    pub(super) const fn new(
        api: Api,
        shape: Shape<Field>,
        finish_event: fn(&mut EventBuilder),
    ) -> Self {
        Self {
            api,
            body: Body::Documents,
            shape,
            finish_event,
            text_prefix: 0,
            batches: false,
            stops_after_tools: false,
            ends_with_body: false,
            ends_with_done: false,
            needs_finish_reason: false,
            headers: &[],
        }
    }
}

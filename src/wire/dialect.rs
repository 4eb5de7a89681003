//! One small file for each API: a table from its JSON to [`Field`]s, and its quirks.

pub mod anthropic;
pub mod embedding;
pub mod gemini;
pub mod llama_cpp;
pub mod ollama;
pub mod openai;
pub mod responses;
pub mod sglang;
pub mod tgi;
pub mod triton;

use super::event::{Event, Field};
use super::json::Shape;
use super::usage::Counter;

pub struct Dialect {
    /// The request log's `api`.
    pub name: &'static str,
    pub shape: Shape<Field>,
    /// Runs when a document has been read, to settle what depends on several of its fields.
    pub settle: fn(&mut Event),
    /// How much of each text `settle` needs to see.
    pub text_prefix: usize,
    /// A request can hold several prompts, each with its own choices and its own input count.
    pub batches: bool,
    /// The API has no reason to stop for tool calls, and says "stop" after them too.
    pub stops_after_tools: bool,
    /// The API has no terminal event: a body that ends cleanly is complete.
    pub ends_with_body: bool,
    /// `[DONE]` is the API's terminal event.
    pub ends_with_done: bool,
    /// Counts that come in response headers.
    pub headers: &'static [(&'static str, Counter)],
}

impl Dialect {
    const fn new(name: &'static str, shape: Shape<Field>, settle: fn(&mut Event)) -> Self {
        Self {
            name,
            shape,
            settle,
            text_prefix: 0,
            batches: false,
            stops_after_tools: false,
            ends_with_body: false,
            ends_with_done: false,
            headers: &[],
        }
    }
}

/// What a dialect's table is written with.
mod prelude {
    pub use super::Dialect;
    pub use crate::record::FinishReason;
    pub use crate::wire::event::Event;
    pub use crate::wire::event::Field::{self, *};
    pub use crate::wire::json::Shape::{self, *};
    pub use crate::wire::usage::Counter;

    pub const fn count(counter: Counter) -> Shape<Field> {
        Value(Count(counter))
    }
}

//! The meanings that a dialect can give to the values in a response.

use super::times::{TimeUnit, Timing};
use super::usage::Counter;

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

//! Turns the bytes that inference servers and their clients exchange into events.
//!
//! No body is collected. A response passes through `decode` (decompression), `framing` (where each
//! document ends) and `documents`, which runs one incremental `json` pass over each document. The
//! pass gives the fields that a `dialect` names to a `builder`, which assembles an `event`. Memory
//! therefore depends neither on the size of a document nor on how it is cut into pieces.
//!
//! An event that differs from an earlier one only in its values needs no such pass.
//!
//! On a `websocket`, each `message` is one document, and its envelope says whose it is.
//!
//! The state that each event touches is stored inline. With hundreds of streams, a stream's state
//! has left the cache by its next event, and following a pointer costs more than parsing a field.

mod builder;
pub mod chunked;
pub mod decode;
mod dialect;
mod documents;
mod event;
pub mod framing;
pub mod json;
mod message;
pub mod multipart;
mod request;
mod response;
mod route;
mod text;
mod usage;
pub mod websocket;

use memchr::memchr;

pub use builder::ResponseState;
pub use decode::DecoderBudgets;
pub use dialect::Dialect;
pub use documents::Item;
pub use event::{Delta, Event, Failure, MAX_CHOICES, Unseen};
pub use message::{Envelope, EnvelopeReader, EventKind, MessageReader, ResponseStatus};
pub use request::{FieldValue, Request, RequestReader, WantedField};
pub use response::{Refusal, ResponseReader, usage_in_headers};
pub use route::{Route, WebSocketRoute};
pub use text::{MAX_TEXT, TextSize};
pub use usage::{ServerTimes, Usage};

/// A function that returns a header's value, given its name in lower case.
pub type Headers<'a> = &'a dyn Fn(&str) -> Option<&'a [u8]>;

/// Whether a `Content-Type` names this media type, with any parameters.
fn has_media_type(content_type: &[u8], name: &str) -> bool {
    content_type.trim_ascii_start().split_at_checked(name.len()).is_some_and(|(start, rest)| {
        matches!(rest.trim_ascii_start(), [] | [b';', ..])
            && start.eq_ignore_ascii_case(name.as_bytes())
    })
}

/// The value of a parameter in a header such as `form-data; name="model"`, without its quotes.
fn parameter<'a>(header: &'a [u8], wanted: &str) -> Option<&'a [u8]> {
    split_outside_quotes(header, b';').find_map(|parameter| {
        let (name, value) = parameter.split_at(memchr(b'=', parameter)?);
        let value = value[1..].trim_ascii();
        let unquoted = value.strip_prefix(b"\"").and_then(|value| value.strip_suffix(b"\""));
        name.trim_ascii().eq_ignore_ascii_case(wanted.as_bytes()).then(|| unquoted.unwrap_or(value))
    })
}

/// Splits a header's value at each `separator` that is not in a quoted string, and trims the parts.
fn split_outside_quotes(value: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let (mut is_quoted, mut is_escaped) = (false, false);
    let parts = value.split(move |&byte| {
        is_quoted ^= byte == b'"' && !is_escaped;
        is_escaped = is_quoted && byte == b'\\' && !is_escaped;
        byte == separator && !is_quoted
    });
    parts.map(<[u8]>::trim_ascii)
}

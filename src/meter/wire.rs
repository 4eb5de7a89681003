//! Turns the bytes that inference servers and their clients exchange into events.
//!
//! No body is collected. A response passes through `decode` (decompression), `framing` (where each
//! document ends) and `documents`, which runs one incremental `json` pass over each document. The
//! pass gives the fields that a `dialect` names to a `builder`, which assembles an `event`. Memory
//! therefore depends neither on the size of a document nor on how it is cut into pieces.
//!
//! On a `websocket`, each `message` is one document, and its `envelope` says whose it is.
//!
//! The state that each event touches is stored inline. With hundreds of streams, a stream's state
//! has left the cache by its next event, and following a pointer costs more than parsing a field.

mod bom;
mod builder;
pub mod chunked;
pub mod decode;
mod dialect;
mod documents;
mod echo;
mod envelope;
mod event;
mod field;
mod finish;
pub mod framing;
mod headers;
pub mod json;
mod message;
pub mod multipart;
mod refusal;
mod repeats;
mod request;
mod response;
mod response_state;
mod rising_index;
mod route;
mod text;
mod times;
mod usage;
pub mod websocket;

pub use decode::DecoderBudgets;
pub use dialect::Dialect;
pub use documents::Item;
pub use envelope::{Envelope, EnvelopeReader, EventKind, ResponseStatus};
pub use event::{Delta, Event, MAX_CHOICES, Unseen};
pub use finish::Failure;
pub use headers::Headers;
pub use message::MessageReader;
pub use refusal::Refusal;
pub use request::{FieldValue, Request, RequestReader, WantedField};
pub use response::{ResponseReader, usage_in_headers};
pub use response_state::ResponseState;
pub use route::{Route, SocketRoute};
pub use text::{MAX_TEXT, TextSize};
pub use times::ServerTimes;
pub use usage::Usage;

//! Bytes to events: what inference servers and their clients put on the wire.
//!
//! Nothing is collected. Bytes flow through the decoder, the framing and one incremental JSON
//! pass, which picks out the fields that a dialect names, so memory does not depend on the size
//! of a document or on how it is cut into pieces.

mod decode;
mod dialect;
mod documents;
mod event;
mod json;
mod request;
mod response;
mod route;
mod sse;
mod usage;

pub use decode::DECODER_BUDGET;
pub use dialect::Dialect;
pub use documents::Item;
pub use event::{Delta, Event, MAX_CHOICES, Text};
pub use request::{Request, RequestReader};
pub use response::ResponseReader;
pub use route::Route;
pub use usage::Usage;

/// The value of a header, by its lower-case name.
pub type Headers<'a> = &'a dyn Fn(&str) -> Option<&'a [u8]>;

/// The most text that is kept of one prompt or one answer, for a tokenizer to count.
pub const MAX_TEXT: usize = 1 << 20;

/// Drops what `piece` has of a byte order mark, where `offset` bytes of the body came before it.
fn without_bom(offset: u64, piece: &[u8]) -> &[u8] {
    let rest = b"\xef\xbb\xbf".get(offset.min(3) as usize..).unwrap_or_default();
    let shared = piece.iter().zip(rest).take_while(|(byte, mark)| byte == mark).count();
    &piece[shared..]
}

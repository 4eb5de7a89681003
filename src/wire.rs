//! Bytes to events: what inference servers and their clients put on the wire.
//!
//! Nothing is collected. Bytes flow through the decoder, the framing and one incremental JSON
//! pass, which picks out the fields that a dialect names, so memory does not depend on the size
//! of a document or on how it is cut into pieces.
//!
//! What each event touches is kept inline. With hundreds of streams, a stream's state has left the
//! cache by its next event, and following a pointer costs more than parsing a field.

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
pub use event::{Delta, Event, MAX_CHOICES};
pub use request::{Request, RequestReader};
pub use response::ResponseReader;
pub use route::Route;
pub use usage::Usage;

/// The value of a header, by its lower-case name.
pub type Headers<'a> = &'a dyn Fn(&str) -> Option<&'a [u8]>;

/// The most text that is kept of one prompt or one answer, for a tokenizer to count.
pub const MAX_TEXT: usize = 1 << 20;

/// What may still come of a byte order mark at the start of a body.
struct Bom(&'static [u8]);

impl Bom {
    const EXPECTED: Self = Self("\u{feff}".as_bytes());

    fn strip<'a>(&mut self, piece: &'a [u8]) -> &'a [u8] {
        let shared = piece.iter().zip(self.0).take_while(|(byte, mark)| byte == mark).count();
        self.0 = if shared == piece.len() { &self.0[shared..] } else { &[] };
        &piece[shared..]
    }
}

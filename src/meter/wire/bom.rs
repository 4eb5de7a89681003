//! Strips the UTF-8 byte order mark from a body that comes in pieces.

/// Removes a byte order mark from the start of a body, even if a piece ends inside the mark.
pub(super) struct Bom {
    /// The bytes of the mark that may still come. It is empty once the body proper has begun.
    remaining: &'static [u8],
}

impl Bom {
    pub(super) fn new() -> Self {
        Self { remaining: "\u{feff}".as_bytes() }
    }

    /// Returns the body's next piece without any part of the mark.
    pub(super) fn strip<'a>(&mut self, piece: &'a [u8]) -> &'a [u8] {
        let matched = piece.iter().zip(self.remaining).take_while(|(a, b)| a == b).count();
        self.remaining = if matched == piece.len() { &self.remaining[matched..] } else { &[] };
        &piece[matched..]
    }
}

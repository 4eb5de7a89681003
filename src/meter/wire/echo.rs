//! Recognises a prompt that the server repeats before its answer, without keeping the prompt.

use super::text::Text;

/// How many bytes at the start of a prompt are compared.
pub(super) const PREFIX: usize = 64;

/// Identifies a text by its length and a hash of its start.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Fingerprint {
    len: u64,
    hash: u64,
}

impl Fingerprint {
    /// Takes the next piece of the text.
    pub(super) fn push(&mut self, piece: &[u8]) {
        for &byte in piece.iter().take(PREFIX - self.hashed_len()) {
            // This is a step of FNV-1a, whose result does not depend on how the text is cut.
            self.hash = (self.hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        }
        self.len += piece.len() as u64;
    }

    /// Removes the identified text from the start of `text`, if it is there.
    pub(super) fn strip_from(&self, text: &mut Text) {
        let Some(start) = text.kept.get(..self.hashed_len()) else { return };
        let mut found = Self::default();
        found.push(start);
        if found.hash == self.hash && text.bytes() >= self.len {
            text.remove_start(self.len);
        }
    }

    fn hashed_len(&self) -> usize {
        self.len.min(PREFIX as u64) as usize
    }
}

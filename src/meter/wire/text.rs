//! Generated text, and the limit on how much of it is kept.

use crate::base::budget::Share;

/// The most bytes of one prompt or one answer that are kept for a tokenizer to count.
pub const MAX_TEXT: usize = 1 << 20;

/// A piece of generated text. Its length is always known, but only its start may have been kept.
#[derive(Debug, Default)]
pub struct Text {
    /// The length of the whole text in bytes.
    pub len: u64,
    pub(super) kept: Vec<u8>,
}

impl Text {
    /// The text itself, if all of it was kept.
    pub fn whole(&self) -> Option<&[u8]> {
        (self.kept.len() as u64 == self.len).then_some(&self.kept)
    }

    /// Removes the first `bytes`, which the text must have.
    pub(super) fn remove_start(&mut self, bytes: u64) {
        self.len -= bytes;
        self.kept.drain(..self.kept.len().min(bytes as usize));
    }

    pub(super) fn clear(&mut self) {
        self.len = 0;
        self.kept.clear();
    }
}

/// Decides how much of an event's text is kept.
#[derive(Debug, Default)]
pub(super) struct TextRetention {
    /// While there is a share of the text budget, each event keeps up to [`MAX_TEXT`] bytes.
    share: Option<Share>,
    /// So many bytes at the start of each text are kept even without a share.
    prefix: usize,
    /// The bytes of the current event that count against [`MAX_TEXT`].
    event_bytes: usize,
}

impl TextRetention {
    pub(super) fn new(share: Option<Share>, prefix: usize) -> Self {
        Self { share, prefix, event_bytes: 0 }
    }

    /// Adds `piece` to the length of `text`, and keeps as much of it as is allowed.
    pub(super) fn push(&mut self, text: &mut Text, piece: &[u8]) {
        let was_whole = text.whole().is_some();
        text.len += piece.len() as u64;
        if !was_whole {
            return;
        }
        self.event_bytes = self.event_bytes.saturating_add(piece.len());
        if let Some(share) = &mut self.share
            && self.event_bytes <= MAX_TEXT
            && share.append(&mut text.kept, piece)
        {
            return;
        }
        let room = self.prefix.saturating_sub(text.kept.len());
        text.kept.extend_from_slice(&piece[..piece.len().min(room)]);
    }

    pub(super) fn start_event(&mut self) {
        self.event_bytes = 0;
    }

    /// Returns the share to the budget, so that only prefixes are kept from now on.
    pub(super) fn release(&mut self) {
        self.share = None;
    }
}

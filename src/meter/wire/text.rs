//! The size of prompts and of generated text, and the limit on how much of it is kept.

use std::ops::Add;

use crate::base::budget::Share;

/// The most bytes of one prompt or one answer that are kept for a tokenizer to count.
pub const MAX_TEXT: usize = 1 << 20;

/// The measures of a text from which its tokens can be guessed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TextSize {
    pub bytes: u64,
    pub words: u32,
    /// How many characters lie outside ASCII.
    pub non_ascii: u32,
}

impl Add for TextSize {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            bytes: self.bytes + other.bytes,
            words: self.words.saturating_add(other.words),
            non_ascii: self.non_ascii.saturating_add(other.non_ascii),
        }
    }
}

/// Generated text. Its size is always known, but only its start may have been kept.
#[derive(Debug, Default)]
pub struct Text {
    pub(super) size: TextSize,
    pub(super) kept: Vec<u8>,
    ends_in_word: bool,
}

impl Text {
    pub fn bytes(&self) -> u64 {
        self.size.bytes
    }

    /// The text itself, if all of it was kept.
    pub fn whole(&self) -> Option<&[u8]> {
        (self.kept.len() as u64 == self.bytes()).then_some(&self.kept)
    }

    /// Removes the first `bytes`, which the text must have. They may not have been kept, so words
    /// and characters are taken to be spread evenly.
    pub(super) fn remove_start(&mut self, bytes: u64) {
        let left = self.bytes() - bytes;
        let share = |count| (u64::from(count).saturating_mul(left) / self.bytes().max(1)) as u32;
        let TextSize { words, non_ascii, .. } = self.size;
        self.size = TextSize { bytes: left, words: share(words), non_ascii: share(non_ascii) };
        self.kept.drain(..self.kept.len().min(bytes as usize));
    }

    pub(super) fn clear(&mut self) {
        self.size = TextSize::default();
        self.kept.clear();
        self.ends_in_word = false;
    }

    fn measure(&mut self, piece: &[u8]) {
        let (Some(&first), Some(&last)) = (piece.first(), piece.last()) else { return };
        let mut words = u32::from(first > b' ' && !self.ends_in_word);
        let mut non_ascii = u32::from(first >= 0xc0);
        for (&before, &byte) in piece.iter().zip(&piece[1..]) {
            words = words.wrapping_add(u32::from((before <= b' ') & (byte > b' ')));
            non_ascii = non_ascii.wrapping_add(u32::from(byte >= 0xc0));
        }
        self.size = self.size + TextSize { bytes: piece.len() as u64, words, non_ascii };
        self.ends_in_word = last > b' ';
    }
}

/// Measures text from its JSON source, which is faster than to unescape it. Python writes each
/// character outside ASCII as `\uXXXX`, and those six bytes count as two.
#[derive(Default)]
pub(super) struct JsonTextSize {
    source_bytes: u64,
    escapes: u64,
    last: u8,
}

impl JsonTextSize {
    pub(super) fn push(&mut self, piece: &[u8]) {
        let (Some(&first), Some(&last)) = (piece.first(), piece.last()) else { return };
        let is_escape = |(&a, &b): (&u8, &u8)| u8::from((a == b'\\') & (b == b'u'));
        self.escapes += u64::from(is_escape((&self.last, &first)));
        // The compiler vectorises a sum that fits in a byte.
        for (firsts, seconds) in piece.chunks(256).zip(piece[1..].chunks(256)) {
            self.escapes += u64::from(firsts.iter().zip(seconds).map(is_escape).sum::<u8>());
        }
        self.source_bytes += piece.len() as u64;
        self.last = last;
    }

    pub(super) fn bytes(&self) -> u64 {
        // In `\\u` no digits follow, but there are still two bytes.
        self.source_bytes.saturating_sub(4 * self.escapes).max(2 * self.escapes)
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
        text.measure(piece);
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

/// How many bytes at the start of a prompt are compared.
pub(super) const ECHO_PREFIX: usize = 64;

/// Identifies a text by its length and a hash of its start.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Fingerprint {
    len: u64,
    hash: u64,
}

impl Fingerprint {
    /// Takes the next piece of the text.
    pub(super) fn push(&mut self, piece: &[u8]) {
        for &byte in piece.iter().take(ECHO_PREFIX - self.hashed_len()) {
            // A step of FNV-1a, whose result does not depend on how the text is cut.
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
        self.len.min(ECHO_PREFIX as u64) as usize
    }
}

//! Finds the end of a string, an object or an array without reading it.

use memchr::{memchr, memchr3};

/// Tracks the nesting within a value that is being skipped.
pub(super) struct Skip {
    /// The value's own pair of brackets. The other kind cannot close it, so it is not counted.
    brackets: [u8; 2],
    depth: u64,
    in_string: bool,
    /// Whether the string so far ends in a backslash that escapes the next byte.
    escaping: bool,
}

impl Skip {
    /// Starts to skip a value whose opening byte, `first`, has been read.
    pub(super) fn new(first: u8) -> Self {
        Self {
            brackets: if first == b'[' { *b"[]" } else { *b"{}" },
            depth: u64::from(first != b'"'),
            in_string: first == b'"',
            escaping: false,
        }
    }

    /// Takes the value's bytes from `input`. Returns them, without the quote that closes a string,
    /// and whether the value has ended.
    pub(super) fn feed<'a>(&mut self, input: &mut &'a [u8]) -> (&'a [u8], bool) {
        let all = *input;
        let is_string = self.depth == 0;
        let mut closed = false;
        while !closed && !input.is_empty() {
            if self.in_string {
                self.string(input);
            } else {
                self.structure(input);
            }
            closed = self.depth == 0 && !self.in_string;
        }
        let closing_quote = usize::from(closed && is_string);
        (&all[..all.len() - input.len() - closing_quote], closed)
    }

    /// Skips to the next quote, and looks back to see whether it is escaped. That is faster than
    /// stopping at each backslash, which is far more common in text.
    fn string(&mut self, input: &mut &[u8]) {
        let quote = memchr(b'"', input);
        let before = &input[..quote.unwrap_or(input.len())];
        let backslashes = before.iter().rev().take_while(|&&byte| byte == b'\\').count();
        // A run of backslashes may have begun in the previous piece.
        let carried_over = backslashes == before.len() && self.escaping;
        let escaping = (backslashes % 2 == 1) != carried_over;
        self.in_string = quote.is_none() || escaping;
        self.escaping = quote.is_none() && escaping;
        let read = match quote {
            None => input.len(),
            Some(at @ 1..) if escaping => at + 1 + surely_inside(&input[at - 1..]),
            Some(at) => at + 1,
        };
        *input = &input[read..];
    }

    /// Skips to the next quote or bracket.
    fn structure(&mut self, input: &mut &[u8]) {
        let [open, close] = self.brackets;
        let Some(at) = memchr3(b'"', open, close, input) else {
            *input = &[];
            return;
        };
        match input[at] {
            b'"' => self.in_string = true,
            byte if byte == open => self.depth += 1,
            _ => self.depth -= 1,
        }
        *input = &input[at + 1..];
    }
}

/// Given `text` that starts with an escaped quote, counts the bytes after it that are certainly
/// still inside the string.
///
/// Code and nested JSON have such a quote every few bytes, and stopping at each would be slow. The
/// compiler vectorises this loop.
fn surely_inside(text: &[u8]) -> usize {
    const BLOCK: usize = 128;
    let mut clear = 0;
    while let Some(block) = text[clear..].first_chunk::<{ BLOCK + 2 }>() {
        let may_end =
            |at: usize| (block[at + 2] == b'"') & ((block[at + 1] != b'\\') | (block[at] == b'\\'));
        if (0..BLOCK).fold(false, |any, at| any | may_end(at)) {
            break;
        }
        clear += BLOCK;
    }
    // Backslashes at the end may escape what follows.
    clear - text[2..][..clear].iter().rev().take_while(|&&byte| byte == b'\\').count()
}

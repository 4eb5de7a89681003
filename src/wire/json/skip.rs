//! Finds the end of a string, an object or an array without reading it.

use memchr::{memchr, memchr3};

pub(super) struct Skip {
    /// Brackets of the other kind need no counting: they cannot close this one.
    brackets: [u8; 2],
    depth: u64,
    in_string: bool,
    /// The string so far ends in a backslash that escapes the next byte.
    escaping: bool,
}

impl Skip {
    /// For the value that `first` has opened.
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
        let (all, is_string) = (*input, self.depth == 0);
        let mut closed = false;
        while !closed && !input.is_empty() {
            match self.in_string {
                true => self.string(input),
                false => self.structure(input),
            }
            closed = self.depth == 0 && !self.in_string;
        }
        (&all[..all.len() - input.len() - usize::from(closed && is_string)], closed)
    }

    /// Stops at quotes only and looks back for backslashes, since text has many more of those.
    fn string(&mut self, input: &mut &[u8]) {
        let quote = memchr(b'"', input);
        let before = &input[..quote.unwrap_or(input.len())];
        let backslashes = before.iter().rev().take_while(|&&byte| byte == b'\\').count();
        let escaping = (backslashes % 2 == 1) != (backslashes == before.len() && self.escaping);
        self.in_string = quote.is_none() || escaping;
        self.escaping = quote.is_none() && escaping;
        let read = match quote {
            None => input.len(),
            Some(at @ 1..) if escaping => at + 1 + surely_inside(&input[at - 1..]),
            Some(at) => at + 1,
        };
        *input = &input[read..];
    }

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

/// How many bytes after the escaped quote that `text` starts with cannot end the string.
///
/// Code and nested JSON have such a quote every few bytes, and stopping at each would be slow. The
/// compiler makes vector instructions of this.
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

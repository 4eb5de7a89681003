//! Moves through single values for the JSON pass: reads them in place, skips them or unescapes them.

use memchr::{memchr, memchr2, memchr3};

/// Splits `input` into the contents of its leading string and what follows that string. Returns
/// `None` unless the string is short, complete and without escapes.
#[inline]
pub(super) fn plain_string(input: &[u8]) -> Option<(&[u8], &[u8])> {
    let inside = input.strip_prefix(b"\"")?;
    // Search eight bytes at a time. At these lengths, calling `memchr` costs more than the search.
    let words = inside.as_chunks().0.iter().take(8).map(|&word| u64::from_le_bytes(word));
    let marks = words.map(|word| first_of(word, b'"') | first_of(word, b'\\'));
    let (index, marks) = marks.enumerate().find(|&(_, marks)| marks != 0)?;
    let (text, rest) = inside.split_at(8 * index + marks.trailing_zeros() as usize / 8);
    Some((text, rest.strip_prefix(b"\"")?))
}

/// Splits `input` after its leading number, `true`, `false` or `null`, which may be incomplete.
#[inline]
pub(super) fn plain_literal(input: &[u8]) -> (&[u8], &[u8]) {
    let is_part = |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'-' | b'.');
    input.split_at(input.iter().take_while(|byte| is_part(byte)).count())
}

/// Returns a mask whose lowest set bit is in the first byte of `word` that equals `byte`.
fn first_of(word: u64, byte: u8) -> u64 {
    const ONES: u64 = u64::from_le_bytes([1; 8]);
    let differences = word ^ (ONES * u64::from(byte));
    differences.wrapping_sub(ONES) & !differences & (ONES << 7)
}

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

/// Unescapes one string. It never fails, since an invalid escape reads as U+FFFD.
#[derive(Default)]
pub(super) struct Unescape {
    state: State,
    /// The first half of a surrogate pair, until the second comes.
    high: Option<u16>,
}

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Plain,
    Backslash,
    Hex {
        digits: u8,
        unit: u16,
    },
}

impl Unescape {
    /// Takes the string's bytes from `input`, and says whether its closing quote was among them.
    #[inline]
    pub(super) fn feed(&mut self, input: &mut &[u8], mut emit: impl FnMut(&[u8])) -> bool {
        while let Some(&byte) = input.first() {
            if !matches!(self.state, State::Plain) {
                self.escape(byte, input, &mut emit);
                continue;
            }
            if byte != b'\\' && self.high.is_some() {
                self.high = None;
                emit(REPLACEMENT);
            }
            let (plain, rest) = input.split_at(memchr2(b'"', b'\\', input).unwrap_or(input.len()));
            emit(plain);
            *input = rest.get(1..).unwrap_or_default();
            match rest.first() {
                Some(b'"') => return true,
                Some(_) => self.state = State::Backslash,
                None => {}
            }
        }
        false
    }

    fn escape(&mut self, byte: u8, input: &mut &[u8], emit: &mut dyn FnMut(&[u8])) {
        let state = std::mem::take(&mut self.state);
        match (state, char::from(byte).to_digit(16)) {
            (State::Hex { digits: 3, unit }, Some(digit)) => {
                self.unit(unit << 4 | digit as u16, emit)
            }
            (State::Hex { digits, unit }, Some(digit)) => {
                self.state = State::Hex { digits: digits + 1, unit: unit << 4 | digit as u16 };
            }
            // The byte stays in the input: it may be the closing quote.
            (State::Hex { .. }, None) => {
                self.unit(0xfffd, emit);
                return;
            }
            _ => match byte {
                b'u' => self.state = State::Hex { digits: 0, unit: 0 },
                b'"' | b'\\' | b'/' => self.unit(byte.into(), emit),
                b'b' => self.unit(0x08, emit),
                b't' => self.unit(0x09, emit),
                b'n' => self.unit(0x0a, emit),
                b'f' => self.unit(0x0c, emit),
                b'r' => self.unit(0x0d, emit),
                _ => self.unit(0xfffd, emit),
            },
        }
        *input = &input[1..];
    }

    /// Emits one UTF-16 code unit, or holds it back if it is the first half of a pair.
    fn unit(&mut self, unit: u16, emit: &mut dyn FnMut(&[u8])) {
        let is_high = (0xd800..0xdc00).contains(&unit);
        let units = self.high.take().into_iter().chain((!is_high).then_some(unit));
        for decoded in char::decode_utf16(units) {
            match decoded {
                Ok(character) => emit(character.encode_utf8(&mut [0; 4]).as_bytes()),
                Err(_) => emit(REPLACEMENT),
            }
        }
        self.high = is_high.then_some(unit);
    }
}

const REPLACEMENT: &[u8] = "\u{fffd}".as_bytes();

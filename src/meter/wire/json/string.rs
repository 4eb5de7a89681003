//! Unescapes a JSON string as it arrives.

use memchr::memchr2;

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

//! The incremental JSON pass, which picks a few values out of a document of any size.
//!
//! A [`Shape`] says where those values are. The rest is skipped at `memchr` speed and checked
//! only for closed strings and balanced brackets, so what Python writes (`NaN`, `-Infinity`,
//! lone surrogates, repeated keys) does no harm.
//!
//! The pass is hand-written because `serde_json` cannot pause at the end of a piece, and buffers
//! each string whole. Here the state is one entry for each level of the shape and at most
//! [`MAX_SCALAR`] bytes, whatever the document holds.

mod precedent;
mod scan;
#[cfg(test)]
mod tests;

use smallvec::SmallVec;

use crate::meter::record::MAX_RAW_NAME;
use scan::{Skip, Unescape};

pub use precedent::{MAX_PRECEDENT, Precedent};

/// Says where the wanted values of a document are, and names each with a field `F`. A value
/// whose type does not fit its shape is skipped.
pub enum Shape<F: 'static> {
    /// Any value but `null`, for [`Visitor::value`].
    Value(F),
    /// A string of any length, unescaped, for [`Visitor::text`].
    Text(F),
    /// The source text of a string (without its quotes), an object or an array, for
    /// [`Visitor::text`].
    Raw(F),
    Object(Keys<F>),
    /// An object whose end is reported to [`Visitor::end`].
    Group(F, Keys<F>),
    Array(&'static Shape<F>),
    /// An array whose end is reported to [`Visitor::end`].
    List(F, &'static Shape<F>),
    /// The first of these shapes that fits the value's type.
    Either(&'static [Shape<F>]),
}

/// Lists the wanted keys of an object, each with the shape of its value.
pub type Keys<F> = &'static [(&'static str, Shape<F>)];

/// As the last of an object's [`Keys`], this stands for every key that is not listed.
pub const OTHER_KEYS: &str = "*";

impl<F> Shape<F> {
    /// The shape for a value that starts with `first`.
    #[inline]
    fn select(&'static self, first: u8) -> Option<&'static Self> {
        match (self, first) {
            (Self::Either(shapes), _) => shapes.iter().find_map(|shape| shape.select(first)),
            (Self::Value(_), _)
            | (Self::Text(_), b'"')
            | (Self::Raw(_), b'"' | b'{' | b'[')
            | (Self::Object(_) | Self::Group(..), b'{')
            | (Self::Array(_) | Self::List(..), b'[') => Some(self),
            _ => None,
        }
    }

    fn is_entered(&self) -> bool {
        matches!(self, Self::Object(_) | Self::Group(..) | Self::Array(_) | Self::List(..))
    }

    /// The shape of an object's member, if it is wanted.
    #[inline]
    fn member(&self, key: &[u8]) -> Option<&'static Self> {
        let (Self::Object(keys) | Self::Group(_, keys)) = self else { return None };
        let listed = keys.iter().find(|(known, _)| known.as_bytes() == key);
        let other = || keys.last().filter(|(known, _)| *known == OTHER_KEYS);
        listed.or_else(other).map(|(_, shape)| shape)
    }
}

/// Receives the values that a [`Shape`] asks for.
pub trait Visitor<F> {
    /// Whether a member that the shape asks for is to be read. It is asked for every such key.
    fn wants(&mut self, _key: &[u8]) -> bool {
        true
    }
    /// Takes a whole `Value`.
    fn value(&mut self, field: F, value: Value<'_>);
    /// Takes the next piece of a `Text` or `Raw`. It may be empty, or end inside a character.
    fn text(&mut self, field: F, piece: &[u8]);
    /// Marks the start of a `Group`.
    fn begin(&mut self, _field: F) {}
    /// Marks the end of a `Text`, `Raw`, `Group` or `List`.
    fn end(&mut self, field: F);
}

/// A JSON value other than `null`, as a [`Visitor`] gets it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value<'a> {
    Bool(bool),
    Number(&'a [u8]),
    /// Unescaped, and cut to [`MAX_SCALAR`] bytes.
    String(&'a [u8]),
    /// An object or an array, whose contents are skipped.
    Container,
}

impl Value<'_> {
    /// Reads the value as a count. `5.0` is a count, but `-1`, which means "no limit", is not.
    pub fn count(self) -> Option<u32> {
        let Self::Number(digits) = self else { return None };
        if (1..10).contains(&digits.len()) && digits.iter().all(u8::is_ascii_digit) {
            return Some(
                digits.iter().fold(0, |count, digit| count * 10 + u32::from(digit - b'0')),
            );
        }
        let digits = str::from_utf8(digits).ok()?;
        let number: f64 = digits.parse().ok()?;
        (f64::from(number as u32) == number).then_some(number as u32)
    }
}

/// The document is not JSON.
#[derive(Debug, PartialEq, Eq)]
pub struct Malformed;

/// Reads one document at a time, in pieces of any size.
pub struct Parser<F: 'static> {
    root: &'static Shape<F>,
    /// The objects and arrays that were entered, outermost first.
    open: SmallVec<[&'static Shape<F>; 6]>,
    /// The shape of the value that comes next or is being read, if that value is wanted.
    wanted: Option<&'static Shape<F>>,
    state: State,
    /// The key, string or literal that is being read.
    scalar: Scalar,
}

/// What the parser expects next, or what it is in the middle of.
enum State {
    Value,
    /// The first member of an object or an array, or its end if it is empty.
    First,
    Key,
    InKey(Unescape),
    Colon,
    InString(Unescape),
    InLiteral,
    Skipping(Skip),
    AfterValue,
    Done,
    /// [`Parser::push`] has found that the document is not JSON.
    Malformed,
}

impl<F: Copy> Parser<F> {
    pub fn new(root: &'static Shape<F>) -> Self {
        Self {
            root,
            open: SmallVec::new(),
            wanted: Some(root),
            state: State::Value,
            scalar: Scalar::new(),
        }
    }

    /// Gets ready for another document.
    pub fn reset(&mut self) {
        self.open.clear();
        self.wanted = Some(self.root);
        self.state = State::Value;
    }

    /// Whether nothing of the document has been read.
    pub fn is_at_start(&self) -> bool {
        matches!(self.state, State::Value) && self.open.is_empty()
    }

    pub fn is_done(&self) -> bool {
        matches!(self.state, State::Done)
    }

    pub fn is_malformed(&self) -> bool {
        matches!(self.state, State::Malformed)
    }

    /// Reads the next piece of a text that holds one document. Whatever follows the document's end
    /// or a mistake in it is ignored.
    pub fn push(&mut self, mut piece: &[u8], visitor: &mut impl Visitor<F>) {
        if self.feed(&mut piece, visitor).is_err() {
            self.state = State::Malformed;
        }
    }

    /// Reads until `input` or the document ends, and leaves what follows the document in `input`.
    pub fn feed(
        &mut self,
        input: &mut &[u8],
        visitor: &mut impl Visitor<F>,
    ) -> Result<(), Malformed> {
        while let Some(&byte) = input.first() {
            match &mut self.state {
                State::Done | State::Malformed => break,
                State::InKey(unescape) => {
                    if unescape.feed(input, |piece| push_bounded(&mut self.scalar, piece)) {
                        self.wanted =
                            self.look_up(&self.scalar).filter(|_| visitor.wants(&self.scalar));
                        self.state = State::Colon;
                    }
                }
                State::InString(unescape) => {
                    let closed = unescape.feed(input, |piece| match self.wanted {
                        Some(Shape::Text(field)) => visitor.text(*field, piece),
                        _ => push_bounded(&mut self.scalar, piece),
                    });
                    if closed {
                        if let Some(Shape::Value(field)) = self.wanted {
                            visitor.value(*field, Value::String(&self.scalar));
                        }
                        self.end_value(visitor);
                    }
                }
                State::Skipping(skip) => {
                    let (contents, closed) = skip.feed(input);
                    if let Some(Shape::Raw(field)) = self.wanted {
                        visitor.text(*field, contents);
                    }
                    if closed {
                        self.end_value(visitor);
                    }
                }
                State::InLiteral => self.literal(input, visitor)?,
                _ if byte.is_ascii_whitespace() => *input = input.trim_ascii_start(),
                State::Value => self.begin_value(byte, input, visitor),
                _ => self.punctuation(byte, input, visitor)?,
            }
        }
        Ok(())
    }

    fn begin_value(&mut self, first: u8, input: &mut &[u8], visitor: &mut impl Visitor<F>) {
        self.wanted = self.wanted.and_then(|shape| shape.select(first));
        self.scalar.clear();
        if !matches!(first, b'"' | b'{' | b'[') {
            self.state = State::InLiteral;
            return;
        }
        *input = &input[1..];
        self.state = match (self.wanted, first) {
            (Some(Shape::Value(_) | Shape::Text(_)), b'"') => State::InString(Unescape::default()),
            (Some(shape), _) if shape.is_entered() => {
                if let Shape::Group(field, _) = shape {
                    visitor.begin(*field);
                }
                self.open.push(shape);
                State::First
            }
            (Some(Shape::Value(field)), _) => {
                visitor.value(*field, Value::Container);
                State::Skipping(Skip::new(first))
            }
            (Some(Shape::Raw(field)), b'{' | b'[') => {
                visitor.text(*field, &[first]);
                State::Skipping(Skip::new(first))
            }
            _ => State::Skipping(Skip::new(first)),
        };
    }

    /// Reads a number, `true`, `false` or `null`. Only the byte after it shows that it has ended.
    fn literal(
        &mut self,
        input: &mut &[u8],
        visitor: &mut impl Visitor<F>,
    ) -> Result<(), Malformed> {
        let (part, rest) = scan::plain_literal(input);
        push_bounded(&mut self.scalar, part);
        *input = rest;
        if rest.is_empty() {
            return Ok(());
        }
        visit_literal(self.wanted, &self.scalar, visitor)?;
        self.end_value(visitor);
        Ok(())
    }

    /// Reads a comma, a colon, a closing bracket or the start of a member.
    fn punctuation(
        &mut self,
        byte: u8,
        input: &mut &[u8],
        visitor: &mut impl Visitor<F>,
    ) -> Result<(), Malformed> {
        let item = match self.open.last() {
            Some(Shape::Array(item) | Shape::List(_, item)) => Some(*item),
            _ => None,
        };
        match (&self.state, byte, item) {
            (State::First | State::AfterValue, b'}', None)
            | (State::First | State::AfterValue, b']', Some(_)) => {
                self.wanted = self.open.pop();
                self.end_value(visitor);
            }
            (State::First | State::Key, b'"', None) => {
                if self.plain_members(input, visitor)? {
                    return Ok(());
                }
                self.scalar.clear();
                self.state = State::InKey(Unescape::default());
            }
            (State::Colon, b':', _) => self.state = State::Value,
            (State::AfterValue, b',', None) => self.state = State::Key,
            (State::AfterValue, b',', Some(_)) => {
                self.wanted = item;
                self.state = State::Value;
            }
            (State::First, _, Some(_)) => {
                self.wanted = item;
                self.state = State::Value;
                return Ok(());
            }
            _ => return Err(Malformed),
        }
        *input = &input[1..];
        Ok(())
    }

    /// The fast path: reads an object's members in place for as long as they are plain.
    /// Returns `false` if it read nothing, so that the key is left to the general path.
    fn plain_members(
        &mut self,
        input: &mut &[u8],
        visitor: &mut impl Visitor<F>,
    ) -> Result<bool, Malformed> {
        let before = input.len();
        while let Some((key, [b':', value @ ..])) = scan::plain_string(input) {
            self.wanted = self.look_up(key).filter(|_| visitor.wants(key));
            self.state = State::Value;
            *input = value.trim_ascii_start();
            let wanted = input.first().and_then(|&first| self.wanted?.select(first));
            if let Some((text, rest)) = scan::plain_string(input) {
                match wanted {
                    Some(Shape::Value(field)) => visitor.value(*field, Value::String(text)),
                    Some(Shape::Text(field) | Shape::Raw(field)) => visitor.text(*field, text),
                    _ => {}
                }
                *input = rest;
            } else if let (literal @ [_, ..], rest @ [_, ..]) = scan::plain_literal(input) {
                visit_literal(wanted, literal, visitor)?;
                *input = rest;
            } else {
                break;
            }
            self.wanted = wanted;
            self.end_value(visitor);
            let [b',', next @ ..] = input else { break };
            self.state = State::Key;
            *input = next.trim_ascii_start();
        }
        Ok(input.len() < before)
    }

    #[inline]
    fn look_up(&self, key: &[u8]) -> Option<&'static Shape<F>> {
        self.open.last()?.member(key)
    }

    #[inline]
    fn end_value(&mut self, visitor: &mut impl Visitor<F>) {
        if let Some(
            Shape::Text(field) | Shape::Raw(field) | Shape::Group(field, _) | Shape::List(field, _),
        ) = self.wanted
        {
            visitor.end(*field);
        }
        self.state = if self.open.is_empty() { State::Done } else { State::AfterValue };
    }
}

#[inline]
fn visit_literal<F: Copy>(
    shape: Option<&Shape<F>>,
    literal: &[u8],
    visitor: &mut impl Visitor<F>,
) -> Result<(), Malformed> {
    if let (Some(value), Some(Shape::Value(field))) = (literal_value(literal)?, shape) {
        visitor.value(*field, value);
    }
    Ok(())
}

/// Reads a number, `true` or `false`. It is `None` for `null`.
#[inline]
fn literal_value(literal: &[u8]) -> Result<Option<Value<'_>>, Malformed> {
    Ok(Some(match literal {
        b"null" => return Ok(None),
        b"true" => Value::Bool(true),
        b"false" => Value::Bool(false),
        [b'-' | b'0'..=b'9', ..] | b"NaN" | b"Infinity" => {
            Value::Number(&literal[..literal.len().min(MAX_SCALAR)])
        }
        _ => return Err(Malformed),
    }))
}

type Scalar = SmallVec<[u8; 48]>;

fn push_bounded(scalar: &mut Scalar, piece: &[u8]) {
    scalar.extend_from_slice(&piece[..piece.len().min(MAX_SCALAR - scalar.len())]);
}

/// The most bytes kept of a scalar: the longest name, plus the rest of a character that it splits.
const MAX_SCALAR: usize = MAX_RAW_NAME;

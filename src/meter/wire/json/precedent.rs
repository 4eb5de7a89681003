//! Reads a document by comparing it with an earlier one, which costs far less than the JSON pass.
//!
//! Most events of a stream differ only in a few values: the text, a count, an id or a time. All
//! their other bytes are the same, so the pass would visit the same fields in the same order.

use smallvec::SmallVec;

use super::scan::{self, Skip};
use super::{Parser, Shape, Value, Visitor, literal_value};

/// A document that the pass has read, and what it visited there. It does not ask
/// [`Visitor::wants`].
pub struct Precedent<F: 'static> {
    text: Box<[u8]>,
    steps: Box<[Step<F>]>,
}

/// The longest document that becomes a precedent.
pub const MAX_PRECEDENT: usize = 1024;

/// A bracket of the document, or a value that the pass does not enter.
#[derive(Clone, Copy)]
struct Step<F: 'static> {
    /// The shape before the value's type has selected among alternatives, if the value is wanted.
    shape: Option<&'static Shape<F>>,
    start: u16,
    end: u16,
    kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Open,
    Close,
    /// A short string without escapes.
    Plain,
    Literal,
    Other,
}

impl<F: Copy> Precedent<F> {
    /// Takes a whole object that the pass has accepted. Returns `None` if it is too long, or has
    /// keys that are not plain.
    pub fn new(root: &'static Shape<F>, document: &[u8]) -> Option<Self> {
        if document.len() > MAX_PRECEDENT || document.first() != Some(&b'{') {
            return None;
        }
        // The scan for a plain string reads whole words.
        let padded = [document, &[0; 8]].concat();
        let mut steps = Vec::with_capacity(32);
        let end = record(Some(root), &padded, 0, &mut steps)?;
        (end == document.len()).then(|| Self { text: document.into(), steps: steps.into() })
    }

    /// If `input` starts with a document that differs only in values, visits that as the pass
    /// would and returns its length. Otherwise it visits nothing.
    #[inline]
    pub fn read(&self, input: &[u8], visitor: &mut impl Visitor<F>) -> Option<usize> {
        let mut changes = SmallVec::<[(usize, Kind, &[u8]); 8]>::new();
        let mut steps = self.steps.iter().enumerate();
        let (mut here, mut there) = (0, 0);
        loop {
            let differs = here + common_prefix(&self.text[here..], &input[there..]);
            if differs == self.text.len() {
                there += differs - here;
                break;
            }
            // A number that has grown differs just after its end.
            let Some((index, step)) = steps.find(|(_, step)| differs <= step.end.into()) else {
                there = self.after_padding(differs, input, there + differs - here)?;
                break;
            };
            if differs < step.start.into() || matches!(step.kind, Kind::Open | Kind::Close) {
                return None;
            }
            there += usize::from(step.start) - here;
            let (kind, length) = leaf(step.shape, &input[there..])?;
            if step.shape.is_some() {
                changes.push((index, kind, &input[there..there + length]));
            }
            (here, there) = (step.end.into(), there + length);
        }

        let mut changes = &changes[..];
        for (index, step) in self.steps.iter().enumerate() {
            let Some(shape) = step.shape else { continue };
            let (kind, value) = match changes {
                &[(changed, kind, value), ref rest @ ..] if changed == index => {
                    changes = rest;
                    (kind, value)
                }
                _ => (step.kind, &self.text[step.start.into()..step.end.into()]),
            };
            visit(shape, kind, value, visitor);
        }
        Some(there)
    }

    /// Anthropic pads each event with a random number of spaces before its last bracket.
    fn after_padding(&self, here: usize, input: &[u8], there: usize) -> Option<usize> {
        let rest = input[there..].trim_ascii_start().strip_prefix(b"}")?;
        (self.text[here..].trim_ascii_start() == b"}").then(|| input.len() - rest.len())
    }
}

/// Adds the steps of the value at `start`, and returns where it ends. It recurses only as deep as
/// the shape goes.
fn record<F>(
    shape: Option<&'static Shape<F>>,
    text: &[u8],
    start: usize,
    steps: &mut Vec<Step<F>>,
) -> Option<usize> {
    let step = |shape, start, end, kind| Step { shape, start: start as u16, end: end as u16, kind };
    let first = *text.get(start)?;
    let Some(container) = shape.and_then(|it| it.select(first)).filter(|it| it.is_entered()) else {
        let (kind, length) = leaf(shape, &text[start..])?;
        steps.push(step(shape, start, start + length, kind));
        return Some(start + length);
    };
    // The step of a bracket is empty and lies before it, so that it never covers a value's start.
    if let Shape::Group(..) = container {
        steps.push(step(Some(container), start, start, Kind::Open));
    }
    let position = |rest: &[u8]| text.len() - rest.trim_ascii_start().len();
    let mut at = position(&text[start + 1..]);
    while !matches!(text.get(at)?, b'}' | b']') {
        let member = if let Shape::Array(item) | Shape::List(_, item) = container {
            Some(*item)
        } else {
            let (key, rest) = scan::plain_string(&text[at..])?;
            at = position(rest.trim_ascii_start().strip_prefix(b":")?);
            container.member(key)
        };
        let rest = text[record(member, text, at, steps)?..].trim_ascii_start();
        at = position(rest.strip_prefix(b",").unwrap_or(rest));
    }
    if let Shape::Group(..) | Shape::List(..) = container {
        steps.push(step(Some(container), at, at, Kind::Close));
    }
    Some(at + 1)
}

/// The kind and the length of the value with which `input` starts. It is `None` if the value is
/// cut short or malformed, or if the pass would enter it.
#[inline]
fn leaf<F>(shape: Option<&'static Shape<F>>, input: &[u8]) -> Option<(Kind, usize)> {
    if let Some((text, _)) = scan::plain_string(input) {
        return Some((Kind::Plain, text.len() + 2));
    }
    let (&first, mut rest) = input.split_first()?;
    if !matches!(first, b'"' | b'{' | b'[') {
        let (literal, _) = scan::plain_literal(input);
        return literal_value(literal).is_ok().then_some((Kind::Literal, literal.len()));
    }
    let is_entered = shape.and_then(|it| it.select(first)).is_some_and(Shape::is_entered);
    (!is_entered && Skip::new(first).feed(&mut rest).1)
        .then(|| (Kind::Other, input.len() - rest.len()))
}

#[inline]
fn visit<F: Copy>(
    shape: &'static Shape<F>,
    kind: Kind,
    value: &[u8],
    visitor: &mut impl Visitor<F>,
) {
    match (kind, shape) {
        (Kind::Open, Shape::Group(field, _)) => visitor.begin(*field),
        (Kind::Close, Shape::Group(field, _) | Shape::List(field, _)) => visitor.end(*field),
        (Kind::Plain, _) => {
            let text = &value[1..value.len() - 1];
            match shape.select(b'"') {
                Some(Shape::Value(field)) => visitor.value(*field, Value::String(text)),
                Some(Shape::Text(field) | Shape::Raw(field)) => {
                    visitor.text(*field, text);
                    visitor.end(*field);
                }
                _ => {}
            }
        }
        (Kind::Literal, _) => {
            if let (Ok(Some(literal)), Some(Shape::Value(field))) =
                (literal_value(value), shape.select(value[0]))
            {
                visitor.value(*field, literal);
            }
        }
        _ => Parser::new(shape).push(value, visitor),
    }
}

/// How many bytes at the start of both are the same.
#[inline]
fn common_prefix(one: &[u8], other: &[u8]) -> usize {
    let mut same = 0;
    for (&one, &other) in one.as_chunks::<16>().0.iter().zip(other.as_chunks().0) {
        if one != other {
            let differences = u128::from_le_bytes(one) ^ u128::from_le_bytes(other);
            return same + differences.trailing_zeros() as usize / 8;
        }
        same += 16;
    }
    same + one[same..].iter().zip(&other[same..]).take_while(|(one, other)| one == other).count()
}

//! Server-sent events, read without a buffer: `data` is passed on as it arrives.
//!
//! This reader is hand-written because SSE libraries collect each event before they return it. An
//! event can have megabytes, so that would cost a copy and unbounded memory for every stream.

use std::mem;

use memchr::memchr2;

use crate::meter::record::Fault;
use crate::meter::wire::documents::{DocumentState, Documents, Item};

/// One thing that [`Sse`] found in an event stream.
#[derive(Debug, PartialEq, Eq)]
pub enum Piece<'a> {
    /// These bytes are part of the current `data` line.
    Data(&'a [u8]),
    /// A `data` line ends.
    LineEnd,
    /// The event is named `error`. On llama.cpp nothing else marks an error.
    Error,
    /// The event is named as a keep-alive, whose data can be anything.
    Ping,
    /// The line is not one that an event stream can have.
    Unrecognised,
    /// A blank line ends the event.
    End,
}

impl Piece<'_> {
    /// Passes the piece on to the reader of documents.
    pub(super) fn deliver(self, documents: &mut Documents, emit: &mut impl FnMut(Item<'_>)) {
        match self {
            Self::LineEnd => match documents.state() {
                DocumentState::Open => documents.feed(b"\n"),
                DocumentState::Empty => {}
                // No further line can add to the document, and some servers send no blank line.
                _ => _ = documents.end(emit),
            },
            Self::Data(data) => documents.feed(data),
            Self::Error => documents.mark_error(),
            Self::Ping => documents.allow_anything(),
            Self::Unrecognised => emit(Item::Skipped(Fault::UnknownShape)),
            Self::End => _ = documents.end(emit),
        }
    }
}

/// Splits an event stream into [`Piece`]s, wherever its bytes are cut.
#[derive(Default)]
pub struct Sse {
    state: State,
    /// The start of the current field's name or event's name. Every name that matters fits.
    name: [u8; 12],
    name_len: usize,
    /// Whether the last line ended in a CR, so that an LF may still belong to that ending.
    after_cr: bool,
    /// Whether the lines are JSON without `data:`, which is how Gemini writes an error in a stream.
    in_bare_json: bool,
}

/// The part of a line that is being read.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    FieldName,
    /// The colon of `data` has been read, and one space after it is dropped.
    DataStart,
    Data,
    EventName,
    Ignored,
}

impl Sse {
    pub fn feed(&mut self, mut input: &[u8], emit: &mut impl FnMut(Piece<'_>)) {
        while let Some(&first) = input.first() {
            let after_cr = mem::take(&mut self.after_cr);
            if after_cr && first == b'\n' {
                input = &input[1..];
                continue;
            }
            let is_line_start = self.state == State::FieldName && self.name_len == 0;
            if is_line_start
                && !self.in_bare_json
                && let Some(data @ [_, ..]) = input.strip_prefix(b"data: ")
            {
                self.state = State::Data;
                input = data;
                continue;
            }
            let length = if first == b'\n' { Some(0) } else { memchr2(b'\n', b'\r', input) };
            let (line, rest) = input.split_at(length.unwrap_or(input.len()));
            self.part_of_line(line, emit);
            let Some((&ending, rest)) = rest.split_first() else { break };
            self.after_cr = ending == b'\r';
            self.end_line(emit);
            input = rest;
        }
    }

    /// Ends the body, which may have stopped in the middle of a line.
    pub fn finish(&mut self, emit: &mut impl FnMut(Piece<'_>)) {
        let is_started = |field: &&[u8]| field.starts_with(&self.name[..self.name_len]);
        match self.state {
            State::EventName => self.end_line(emit),
            State::FieldName if !FIELDS.iter().any(is_started) => emit(Piece::Unrecognised),
            _ => {}
        }
    }

    fn part_of_line(&mut self, mut part: &[u8], emit: &mut impl FnMut(Piece<'_>)) {
        while let Some(&first) = part.first() {
            match self.state {
                State::FieldName if self.name_len == 0 && (self.in_bare_json || first == b'{') => {
                    self.in_bare_json = true;
                    self.state = State::Data;
                }
                State::FieldName => {
                    let colon = part.iter().position(|&byte| byte == b':');
                    self.push_name(&part[..colon.unwrap_or(part.len())]);
                    let Some(colon) = colon else { break };
                    self.begin_value(emit);
                    part = &part[colon + 1..];
                }
                State::DataStart => {
                    self.state = State::Data;
                    part = part.strip_prefix(b" ").unwrap_or(part);
                }
                State::Data => {
                    emit(Piece::Data(part));
                    break;
                }
                State::EventName => {
                    self.push_name(part);
                    break;
                }
                State::Ignored => break,
            }
        }
    }

    fn push_name(&mut self, part: &[u8]) {
        let part = &part[..part.len().min(self.name.len() - self.name_len)];
        self.name[self.name_len..][..part.len()].copy_from_slice(part);
        self.name_len += part.len();
    }

    fn begin_value(&mut self, emit: &mut impl FnMut(Piece<'_>)) {
        let name_len = mem::take(&mut self.name_len);
        self.state = match &self.name[..name_len] {
            b"data" => State::DataStart,
            b"event" => State::EventName,
            // Older releases of llama.cpp have a field of this name.
            b"error" => {
                emit(Piece::Error);
                State::DataStart
            }
            b"" | b"id" | b"retry" => State::Ignored,
            _ => {
                emit(Piece::Unrecognised);
                State::Ignored
            }
        };
    }

    fn end_line(&mut self, emit: &mut impl FnMut(Piece<'_>)) {
        match (self.state, self.name[..self.name_len].trim_ascii()) {
            (State::FieldName, _) if self.name_len == 0 => {
                self.in_bare_json = false;
                emit(Piece::End);
            }
            (State::FieldName, _) => self.begin_value(emit),
            (State::Data, _) => emit(Piece::LineEnd),
            (State::EventName, b"error") => emit(Piece::Error),
            (State::EventName, b"ping" | b"keepalive" | b"keep-alive" | b"heartbeat") => {
                emit(Piece::Ping)
            }
            _ => {}
        }
        self.state = State::FieldName;
        self.name_len = 0;
    }
}

const FIELDS: [&[u8]; 5] = [b"data", b"event", b"error", b"id", b"retry"];

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the pieces as one string, and asserts that it is the same however the input is cut.
    fn read(input: &str) -> String {
        let [whole, by_byte] = [input.len(), 1].map(|size| {
            let mut sse = Sse::default();
            let mut seen = Vec::new();
            let mut note = |piece: Piece<'_>| match piece {
                Piece::Data(data) => seen.extend_from_slice(data),
                other => seen.extend_from_slice(format!("<{other:?}>").as_bytes()),
            };
            for part in input.as_bytes().chunks(size) {
                sse.feed(part, &mut note);
            }
            sse.finish(&mut note);
            String::from_utf8(seen).unwrap()
        });
        assert_eq!(whole, by_byte);
        whole
    }

    #[test]
    fn all_three_line_endings_end_an_event() {
        for ending in ["\n", "\r\n", "\r"] {
            let stream = "data: a\ndata:b\n\ndata:  c\u{2028}\n\n".replace('\n', ending);
            assert_eq!(read(&stream), "a<LineEnd>b<LineEnd><End> c\u{2028}<LineEnd><End>");
        }
    }

    #[test]
    fn comments_and_other_fields_are_no_data() {
        assert_eq!(read(": data: x\nid: 1\nretry: 5\nevent: delta\n:\n\n"), "<End>");
        assert_eq!(read("data\n\n"), "<End>");
        assert_eq!(read("database: x\n<html>\n"), "<Unrecognised><Unrecognised>");
        assert_eq!((read("dat"), read("done")), ("".into(), "<Unrecognised>".into()));
    }

    #[test]
    fn errors_and_pings_are_known_by_name() {
        assert_eq!(read("event: error\ndata: x\n\nevent:ping\n"), "<Error>x<LineEnd><End><Ping>");
        assert_eq!(read("error: {}\n\nevent: error"), "<Error>{}<LineEnd><End><Error>");
        assert_eq!(read("event: error_or_something_else\n"), "");
    }

    #[test]
    fn bare_json_is_data_until_a_blank_line() {
        assert_eq!(read("{\n \"a\": 1\n}\n\n:\n"), "{<LineEnd> \"a\": 1<LineEnd>}<LineEnd><End>");
    }
}

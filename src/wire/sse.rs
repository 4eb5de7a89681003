//! Server-sent events, without a buffer: `data` is handed on as it arrives.

use memchr::memchr2;

#[derive(Debug, PartialEq, Eq)]
pub enum Piece<'a> {
    /// A `data` line begins.
    Line,
    Data(&'a [u8]),
    /// The event is named `error`, which is all that marks one on llama.cpp.
    Error,
    /// The event is named as a keep-alive, whose data can be anything.
    Ping,
    /// A line that has no place in an event stream.
    Foreign,
    /// The blank line that ends an event.
    End,
}

#[derive(Default)]
pub struct Sse {
    state: State,
    /// The start of a field's or an event's name. Those that matter are shorter.
    word: [u8; 12],
    word_len: usize,
    after_cr: bool,
    /// Gemini writes an error as bare JSON, over several lines, amid its events.
    bare: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Field,
    /// After the colon of `data`, where one space is dropped.
    DataStart,
    Data,
    Name,
    Ignored,
}

impl Sse {
    pub fn feed(&mut self, mut input: &[u8], to: &mut impl FnMut(Piece<'_>)) {
        while let Some(&first) = input.first() {
            if std::mem::take(&mut self.after_cr) && first == b'\n' {
                input = &input[1..];
                continue;
            }
            let (line, rest) = input.split_at(memchr2(b'\n', b'\r', input).unwrap_or(input.len()));
            self.part_of_line(line, to);
            let Some((&ending, rest)) = rest.split_first() else { break };
            self.after_cr = ending == b'\r';
            self.end_line(to);
            input = rest;
        }
    }

    /// The body has ended, perhaps within a line.
    pub fn finish(&mut self, to: &mut impl FnMut(Piece<'_>)) {
        let is_cut_field = |field: &&[u8]| field.starts_with(&self.word[..self.word_len]);
        match self.state {
            State::Name => self.end_line(to),
            State::Field if !FIELDS.iter().any(is_cut_field) => to(Piece::Foreign),
            _ => {}
        }
    }

    fn part_of_line(&mut self, mut part: &[u8], to: &mut impl FnMut(Piece<'_>)) {
        while let Some(&first) = part.first() {
            match self.state {
                State::Field if self.word_len == 0 && (self.bare || first == b'{') => {
                    (self.bare, self.state) = (true, State::Data);
                    to(Piece::Line);
                }
                State::Field => {
                    let colon = part.iter().position(|&byte| byte == b':');
                    self.spell(&part[..colon.unwrap_or(part.len())]);
                    let Some(colon) = colon else { break };
                    self.begin_value(to);
                    part = &part[colon + 1..];
                }
                State::DataStart => {
                    self.state = State::Data;
                    part = &part[usize::from(first == b' ')..];
                }
                State::Data => return to(Piece::Data(part)),
                State::Name => return self.spell(part),
                State::Ignored => break,
            }
        }
    }

    fn spell(&mut self, part: &[u8]) {
        let part = &part[..part.len().min(self.word.len() - self.word_len)];
        self.word[self.word_len..][..part.len()].copy_from_slice(part);
        self.word_len += part.len();
    }

    fn begin_value(&mut self, to: &mut impl FnMut(Piece<'_>)) {
        self.state = match &self.word[..std::mem::take(&mut self.word_len)] {
            b"data" => {
                to(Piece::Line);
                State::DataStart
            }
            b"event" => State::Name,
            // Older releases of llama.cpp have a field of this name.
            b"error" => {
                to(Piece::Error);
                State::Ignored
            }
            b"" | b"id" | b"retry" => State::Ignored,
            _ => {
                to(Piece::Foreign);
                State::Ignored
            }
        };
    }

    fn end_line(&mut self, to: &mut impl FnMut(Piece<'_>)) {
        match (self.state, self.word[..self.word_len].trim_ascii()) {
            (State::Field, _) if self.word_len == 0 => {
                self.bare = false;
                to(Piece::End);
            }
            (State::Field, _) => self.begin_value(to),
            (State::Name, b"error") => to(Piece::Error),
            (State::Name, b"ping" | b"keepalive" | b"keep-alive" | b"heartbeat") => to(Piece::Ping),
            _ => {}
        }
        (self.state, self.word_len) = (State::Field, 0);
    }
}

const FIELDS: [&[u8]; 5] = [b"data", b"event", b"error", b"id", b"retry"];

#[cfg(test)]
mod tests {
    use super::*;

    /// The pieces, spelt as one string, which must not depend on how the input is cut.
    fn read(input: &str) -> String {
        let [whole, by_byte] = [input.len(), 1].map(|size| {
            let (mut sse, mut seen) = (Sse::default(), Vec::new());
            let mut note = |piece: Piece<'_>| match piece {
                Piece::Data(data) => seen.extend_from_slice(data),
                other => seen.extend_from_slice(format!("<{other:?}>").as_bytes()),
            };
            input.as_bytes().chunks(size).for_each(|part| sse.feed(part, &mut note));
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
            assert_eq!(read(&stream), "<Line>a<Line>b<End><Line> c\u{2028}<End>");
        }
    }

    #[test]
    fn comments_and_other_fields_are_no_data() {
        assert_eq!(read(": data: x\nid: 1\nretry: 5\nevent: delta\n:\n\n"), "<End>");
        assert_eq!(read("data\n\n"), "<Line><End>");
        assert_eq!(read("database: x\n<html>\n"), "<Foreign><Foreign>");
        assert_eq!((read("dat"), read("done")), ("".into(), "<Foreign>".into()));
    }

    #[test]
    fn errors_and_pings_are_known_by_name() {
        assert_eq!(read("event: error\ndata: x\n\nevent:ping\n"), "<Error><Line>x<End><Ping>");
        assert_eq!(read("error: {}\n\nevent: error"), "<Error><End><Error>");
        assert_eq!(read("event: error_or_something_else\n"), "");
    }

    #[test]
    fn bare_json_is_data_until_a_blank_line() {
        assert_eq!(read("{\n \"a\": 1\n}\n\n:\n"), "<Line>{<Line> \"a\": 1<Line>}<End>");
    }
}

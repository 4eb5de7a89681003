//! Reads the text fields of a `multipart/form-data` body (RFC 7578), and skips its files.
//!
//! Nothing is collected. The state is the boundary and the first [`MAX_LINE`] bytes of one header,
//! whatever the body holds. The crates for this format take ownership of each piece and buffer it.

use std::mem;

use memchr::memmem::Finder;
use memchr::{memchr, memrchr};

use super::{has_media_type, parameter};

/// The longest boundary. RFC 2046 allows 70 bytes, and servers accept more.
pub const MAX_BOUNDARY: usize = 256;
/// How much of each header of a part is read.
pub const MAX_LINE: usize = 1024;

/// One step through a text field.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FieldPiece<'a> {
    /// A field of this name begins.
    Name(&'a [u8]),
    /// The next bytes of its value.
    Text(&'a [u8]),
    End,
}

/// Reads a form in pieces of any size.
pub struct Multipart {
    /// A line ending, two dashes and the boundary.
    delimiter: Finder<'static>,
    state: State,
    /// The start of the header that is being read.
    line: Vec<u8>,
    /// The name of the current part, if it is a text field.
    field: Option<Vec<u8>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// In a part's content, whose latest `matched` bytes may be the start of a delimiter.
    Content {
        matched: usize,
    },
    /// After what is a delimiter if its line ends here.
    Delimiter,
    /// After a delimiter and one dash. A second dash ends the form.
    Dash,
    /// In the rest of a delimiter's line.
    Padding,
    Headers,
    Done,
}

impl Multipart {
    /// Returns `None` unless the content type is that of a form, with a usable boundary.
    pub fn new(content_type: &[u8]) -> Option<Self> {
        if !has_media_type(content_type, "multipart/form-data") {
            return None;
        }
        let boundary = parameter(content_type, "boundary")?;
        // The search relies on a delimiter having only one carriage return.
        if !(1..=MAX_BOUNDARY).contains(&boundary.len()) || boundary.contains(&b'\r') {
            return None;
        }
        Some(Self {
            delimiter: Finder::new(&[b"\r\n--", boundary].concat()).into_owned(),
            // The first delimiter needs no line ending in front of it.
            state: State::Content { matched: 2 },
            line: Vec::new(),
            field: None,
        })
    }

    /// Whether the closing delimiter has come.
    pub fn is_done(&self) -> bool {
        self.state == State::Done
    }

    pub fn feed(&mut self, mut input: &[u8], emit: &mut impl FnMut(FieldPiece<'_>)) {
        while let [first, rest @ ..] = input {
            match (self.state, first) {
                (State::Content { matched }, _) => self.read_content(matched, &mut input, emit),
                (State::Delimiter, b'-') => (self.state, input) = (State::Dash, rest),
                (State::Delimiter, b'\r' | b' ' | b'\t') => self.end_part(State::Padding, emit),
                (State::Dash, b'-') => self.end_part(State::Done, emit),
                // It was content that only began like a delimiter.
                (State::Delimiter | State::Dash, _) => {
                    self.pass_on(self.delimiter.needle(), emit);
                    if self.state == State::Dash {
                        self.pass_on(b"-", emit);
                    }
                    self.state = State::Content { matched: 0 };
                }
                (State::Padding | State::Headers, _) => self.read_line(&mut input, emit),
                (State::Done, _) => return,
            }
        }
    }

    fn read_content(
        &mut self,
        matched: usize,
        input: &mut &[u8],
        emit: &mut impl FnMut(FieldPiece<'_>),
    ) {
        let delimiter = self.delimiter.needle();
        let (held, awaited) = delimiter.split_at(matched);
        if let Some(rest) = input.strip_prefix(awaited) {
            (self.state, *input) = (State::Delimiter, rest);
        } else if awaited.starts_with(input) {
            (self.state, *input) = (State::Content { matched: matched + input.len() }, &[]);
        } else {
            // Stop where a delimiter begins, or where the end of the piece may cut one.
            let tail = input.len().saturating_sub(delimiter.len());
            let cut = || memrchr(b'\r', &input[tail..]).map(|at| tail + at);
            let may_begin = |&at: &usize| delimiter.starts_with(&input[at..]);
            let end = self.delimiter.find(input).or_else(|| cut().filter(may_begin));
            let (content, rest) = input.split_at(end.unwrap_or(input.len()));
            self.pass_on(held, emit);
            self.pass_on(content, emit);
            (self.state, *input) = (State::Content { matched: 0 }, rest);
        }
    }

    fn pass_on(&self, content: &[u8], emit: &mut impl FnMut(FieldPiece<'_>)) {
        if self.field.is_some() && !content.is_empty() {
            emit(FieldPiece::Text(content));
        }
    }

    fn end_part(&mut self, next: State, emit: &mut impl FnMut(FieldPiece<'_>)) {
        self.state = next;
        if self.field.take().is_some() {
            emit(FieldPiece::End);
        }
    }

    fn read_line(&mut self, input: &mut &[u8], emit: &mut impl FnMut(FieldPiece<'_>)) {
        let end = memchr(b'\n', input);
        let (piece, rest) = input.split_at(end.map_or(input.len(), |end| end + 1));
        *input = rest;
        self.line.extend(piece.iter().take(MAX_LINE - self.line.len()));
        if end.is_none() {
            return;
        }
        let is_header = mem::replace(&mut self.state, State::Headers) == State::Headers;
        let line = self.line.trim_ascii();
        if is_header && line.is_empty() {
            self.state = State::Content { matched: 0 };
            if let Some(name) = &self.field {
                emit(FieldPiece::Name(name));
            }
        } else if let Some((name, value)) = line.split_at_checked(DISPOSITION.len())
            && is_header
            && name.eq_ignore_ascii_case(DISPOSITION)
        {
            let is_file = parameter(value, "filename").or(parameter(value, "filename*")).is_some();
            self.field = parameter(value, "name").filter(|_| !is_file).map(Vec::from);
        }
        self.line.clear();
    }
}

const DISPOSITION: &[u8] = b"content-disposition:";

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// The fields that have ended, each as `name=value`, and whether the form has.
    fn read<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> (Vec<String>, bool) {
        let mut form = Multipart::new(b"multipart/form-data; boundary=ab").unwrap();
        let (mut fields, mut open) = (Vec::new(), Vec::new());
        for piece in pieces {
            form.feed(piece, &mut |piece| match piece {
                FieldPiece::Name(name) => open = [name, b"="].concat(),
                FieldPiece::Text(text) => open.extend(text),
                FieldPiece::End => fields.push(String::from_utf8(mem::take(&mut open)).unwrap()),
            });
            assert!(form.line.len() <= MAX_LINE);
        }
        (fields, form.is_done())
    }

    /// Cuts `body` into pieces of these sizes, taken in turn.
    fn cut<'a>(body: &'a str, sizes: &'a [usize]) -> impl Iterator<Item = &'a [u8]> {
        let mut rest = body.as_bytes();
        sizes.iter().cycle().map_while(move |&size| {
            if rest.is_empty() { None } else { rest.split_off(..size.min(rest.len())) }
        })
    }

    fn part(parameters: &str, content: &str) -> String {
        format!("--ab\r\nContent-Disposition: form-data; {parameters}\r\n\r\n{content}\r\n")
    }

    #[test]
    fn only_a_form_with_a_boundary_is_read() {
        let long = format!("multipart/form-data; boundary={}", "a".repeat(MAX_BOUNDARY + 1));
        for (content_type, boundary) in [
            ("multipart/form-data;boundary=ab", Some("ab")),
            (r#"Multipart/Form-Data ; charset=utf-8; BOUNDARY="a;b=" "#, Some("a;b=")),
            ("multipart/form-data", None),
            ("multipart/form-data; boundary=", None),
            ("application/json; boundary=ab", None),
            (&long, None),
        ] {
            let found = Multipart::new(content_type.as_bytes());
            let found = found.as_ref().map(|form| &form.delimiter.needle()[4..]);
            assert_eq!(found, boundary.map(str::as_bytes), "{content_type}");
        }
    }

    #[test]
    fn a_form_reads_as_each_kind_of_client_writes_it() {
        let body = [
            "a preamble\r\n",
            &part(r#"name="file"; filename="a\"; name=\"model""#, "RIFF"),
            &part("name=file; filename*=utf-8''a.wav", "RIFF"),
            &part(&format!(r#"name="file"; filename="{}""#, "a".repeat(5000)), "RIFF"),
            "--ab \t\r\nContent-Type: text/plain\r\ncontent-disposition:form-data;name=model\r\n",
            "\r\nm\r\n",
            "--ab\r\n\r\na part without headers\r\n",
            &part(r#"name="empty""#, ""),
            "--ab--\r\nan epilogue\r\n",
            &part("name=late", "no"),
        ];
        let fields = vec!["model=m".into(), "empty=".into()];
        assert_eq!(read(body.map(str::as_bytes)), (fields, true));
    }

    #[test]
    fn a_field_that_is_cut_short_never_ends() {
        assert_eq!(read([part("name=model", "m").as_bytes()]), (vec![], false));
    }

    proptest! {
        #[test]
        fn every_field_is_found_however_the_form_is_cut(
            parts in prop::collection::vec((any::<bool>(), NEAR_DELIMITERS), 0..5),
            sizes in prop::collection::vec(1..40_usize, 1..8),
        ) {
            let (mut body, mut fields) = (String::new(), Vec::new());
            for (is_file, content) in parts {
                body += &part(if is_file { "name=f; filename=f" } else { "name=t" }, &content);
                fields.extend((!is_file).then(|| format!("t={content}")));
            }
            body += "--ab--";
            prop_assert_eq!(read(cut(&body, &sizes)), (fields, true));
        }

        #[test]
        fn a_broken_form_reads_the_same_however_it_is_cut(
            body in "(\r\n--ab|\r\n|\r|-|a|Content-Disposition:;name=t\r\n){0,40}",
            sizes in prop::collection::vec(1..40_usize, 1..8),
        ) {
            prop_assert_eq!(read(cut(&body, &sizes)), read([body.as_bytes()]));
        }
    }

    /// Content that often comes within a byte of a delimiter.
    const NEAR_DELIMITERS: &str = "(\r|\n|\r\n-|\r\n--a\r|\r\n--abc|\r\n--ab-c|x--ab|x){0,12}";
}

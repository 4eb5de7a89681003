//! Picks the strings and numbers at configured paths out of a request's body, as it passes.
//!
//! A JSON pass of its own, so that requests pay for it only where such paths are configured.

use std::sync::Arc;

use aws_lc_rs::digest::{Context, Digest, SHA256};

use crate::meter::record::{MAX_RAW_NAME, name_from};
use crate::meter::wire::json::{OTHER_KEYS, Parser, Shape, Value, Visitor};
use crate::meter::wire::multipart::FieldPiece;

/// Where a wanted value is, and what to keep of it.
pub struct WantedField {
    /// The keys that lead to it, outermost first.
    pub path: Vec<String>,
    pub is_hashed: bool,
}

/// What was kept of a string.
pub enum FieldValue {
    /// Its start, as a name.
    Text(String),
    /// The SHA-256 of all of it.
    Hash(Digest),
}

/// Reads a body in pieces of any size. Its memory does not depend on the body.
pub(super) struct FieldReader {
    parser: Parser<Part>,
    search: Search,
}

impl FieldReader {
    pub(super) fn new(wanted: Arc<[WantedField]>) -> Self {
        let states = wanted.iter().map(|_| FieldState::default()).collect();
        Self { parser: Parser::new(&OBJECT), search: Search { wanted, states, depth: 0 } }
    }

    pub(super) fn feed(&mut self, bytes: &[u8]) {
        self.parser.push(bytes, &mut self.search);
    }

    /// Reads a form's field as a string at the top of a document.
    pub(super) fn feed_form(&mut self, piece: FieldPiece<'_>) {
        self.search.depth = 1;
        match piece {
            FieldPiece::Name(name) => _ = self.search.wants(name),
            FieldPiece::Text(text) => self.search.text(Part::Scalar, text),
            FieldPiece::End => self.search.end(Part::Scalar),
        }
    }

    /// Takes the strings that have ended since the last call, each with the index of its field.
    pub(super) fn take(&mut self) -> impl Iterator<Item = (usize, FieldValue)> {
        let states = self.search.states.iter_mut().enumerate();
        states.filter_map(|(index, state)| Some((index, state.found.take()?)))
    }
}

/// Follows the parser's position along every wanted path at once.
struct Search {
    wanted: Arc<[WantedField]>,
    /// One for each of `wanted`.
    states: Vec<FieldState>,
    /// How many objects are open.
    depth: usize,
}

#[derive(Default)]
struct FieldState {
    /// How many keys of the path the parser's position has in common with it.
    matched: usize,
    /// What is kept of the string that is being read. An empty string never gets one.
    partial: Option<Partial>,
    found: Option<FieldValue>,
}

enum Partial {
    Text(Vec<u8>),
    Hash(Context),
}

impl Visitor<Part> for Search {
    fn wants(&mut self, key: &[u8]) -> bool {
        let level = self.depth - 1;
        let mut is_wanted = false;
        for (field, state) in self.wanted.iter().zip(&mut self.states) {
            if state.matched >= level {
                let is_on_path = field.path.get(level).is_some_and(|it| it.as_bytes() == key);
                state.matched = level + usize::from(is_on_path);
                is_wanted |= is_on_path;
            }
        }
        is_wanted
    }

    fn value(&mut self, part: Part, value: Value<'_>) {
        if let Value::Number(digits) = value {
            self.text(part, digits);
            self.end(part);
        }
    }

    fn text(&mut self, _: Part, piece: &[u8]) {
        for (field, state) in self.wanted.iter().zip(&mut self.states) {
            if piece.is_empty() || state.matched != self.depth || field.path.len() != self.depth {
                continue;
            }
            let start = || match field.is_hashed {
                true => Partial::Hash(Context::new(&SHA256)),
                false => Partial::Text(Vec::new()),
            };
            match state.partial.get_or_insert_with(start) {
                Partial::Hash(hash) => hash.update(piece),
                Partial::Text(text) => text.extend(piece.iter().take(MAX_RAW_NAME - text.len())),
            }
        }
    }

    fn begin(&mut self, _: Part) {
        self.depth += 1;
    }

    fn end(&mut self, part: Part) {
        if let Part::Object = part {
            self.depth -= 1;
            return;
        }
        for state in &mut self.states {
            match state.partial.take() {
                Some(Partial::Text(text)) => state.found = Some(FieldValue::Text(name_from(&text))),
                Some(Partial::Hash(hash)) => state.found = Some(FieldValue::Hash(hash.finish())),
                None => {}
            }
        }
    }
}

#[derive(Clone, Copy)]
enum Part {
    Object,
    Scalar,
}

/// The shape fits objects of any depth, but [`Search`] enters only those on a wanted path.
static OBJECT: Shape<Part> = Shape::Group(Part::Object, &MEMBERS);
static MEMBERS: [(&str, Shape<Part>); 1] = [(OTHER_KEYS, Shape::Either(&MEMBER))];
static MEMBER: [Shape<Part>; 3] =
    [Shape::Text(Part::Scalar), Shape::Group(Part::Object, &MEMBERS), Shape::Value(Part::Scalar)];

#[cfg(test)]
mod tests {
    use aws_lc_rs::digest::digest;

    use super::*;

    /// Reads the body in pieces of several sizes, which must agree. A path with `#` is hashed.
    fn read<const N: usize>(paths: [&str; N], body: &str) -> [Option<Vec<u8>>; N] {
        let wanted = paths.map(|path| WantedField {
            path: path.trim_start_matches('#').split('.').map(String::from).collect(),
            is_hashed: path.starts_with('#'),
        });
        let wanted: Arc<[WantedField]> = wanted.into();
        let [whole, others @ ..] = [body.len(), 1, 7].map(|size| {
            let mut reader = FieldReader::new(wanted.clone());
            let mut values = [const { None }; N];
            for piece in body.as_bytes().chunks(size) {
                reader.feed(piece);
                for (index, value) in reader.take() {
                    values[index] = Some(match value {
                        FieldValue::Text(text) => text.into_bytes(),
                        FieldValue::Hash(hash) => hash.as_ref().to_vec(),
                    });
                }
            }
            values
        });
        assert!(others.iter().all(|other| *other == whole), "{body}");
        whole
    }

    #[test]
    fn only_a_string_or_a_number_at_the_whole_path_counts() {
        for (body, user, team) in [
            (r#"{"user":"u","meta":{"team":"t"},"n":12345678}"#, Some("u"), Some("t")),
            (r#"{"meta":{"user":"no","a":{"team":"no"},"team":"t"},"team":"no"}"#, None, Some("t")),
            (
                r#"{"meta":{},"a":{"team":"no"},"b":[{"user":"no"}],"c":"\"user\":\"no\""}"#,
                None,
                None,
            ),
            (r#"{"meta":"no","user":{"user":"no","team":"no"},"meta.team":"no"}"#, None, None),
            (r#"{"meta":[{"team":"no"}],"user":true}"#, None, None),
            (r#"{"user":-17,"meta":{"team":0.5}}"#, Some("-17"), Some("0.5")),
            (r#"{"meta":{"team":null},"user":""}"#, None, None),
            (r#" { "us\u0065r" : "\u00e9\n" } "#, Some("é\n"), None),
            (r#"{"user":"first","user":"last"}"#, Some("last"), None),
            (r#"{"user":"u","meta":{"team":"cut"#, Some("u"), None),
            (r#"{"user":"u",,"meta":{"team":"no"}}"#, Some("u"), None),
            (r#"[{"user":"no"}]"#, None, None),
        ] {
            let expected = [user, team].map(|value| value.map(Vec::from));
            assert_eq!(read(["user", "meta.team"], body), expected, "{body}");
        }
    }

    #[test]
    fn a_long_string_is_cut_but_hashed_whole() {
        let long = "好".repeat(1000);
        let [text, hash] = read(["user", "#user"], &format!(r#"{{"user":"{long}\t"}}"#));
        assert_eq!(text.unwrap(), "好".repeat(85).as_bytes());
        assert_eq!(hash.unwrap(), digest(&SHA256, format!("{long}\t").as_bytes()).as_ref());
    }

    #[test]
    fn nesting_beyond_a_path_is_not_entered() {
        let mut reader =
            FieldReader::new([WantedField { path: vec!["a".into()], is_hashed: false }].into());
        reader.feed(r#"{"a":"#.repeat(1000).as_bytes());
        assert_eq!(reader.search.depth, 2);
    }
}

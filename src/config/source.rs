//! Reads the file, and words errors that name its line and key.
//!
//! A credential may stand anywhere in a file by mistake, so serde's messages, which quote what they
//! could not read, are never passed on as they are.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeTable, DeValue, ValueDeserializer};

use super::values::{self, Name};

/// One line that says where the problem is, what it is, and how to fix it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}{}{problem}", location.0, if location.0.is_empty() { "" } else { ": " })]
pub struct Error {
    location: Location,
    problem: String,
}

impl From<Error> for String {
    fn from(error: Error) -> Self {
        error.to_string()
    }
}

/// Where a value was set: a file with a line and a key, a flag, or a variable.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Location(String);

impl Location {
    pub(super) fn flag(name: &str) -> Self {
        Self(name.into())
    }

    pub(super) fn with_value<T>(self, value: T) -> Located<T> {
        Located { value, location: self }
    }

    pub fn error(&self, problem: impl Display) -> Error {
        Error { location: self.clone(), problem: problem.to_string() }
    }
}

/// A value that keeps its location, for errors that show only when it is used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Located<T> {
    pub value: T,
    pub location: Location,
}

/// The text of the configuration file. Without a file, it is empty.
#[derive(Clone, Debug, Default)]
pub(super) struct Source {
    path: Option<PathBuf>,
    text: String,
    /// Whether it came through a pipe or a descriptor, where a second read would find nothing.
    pub(super) is_piped: bool,
}

impl Source {
    pub(super) fn open(path: &Path) -> Result<Self, Error> {
        let read = || -> io::Result<Vec<u8>> {
            let mut bytes = Vec::new();
            File::open(path)?.take(MAX_SIZE as u64 + 1).read_to_end(&mut bytes)?;
            Ok(bytes)
        };
        let bytes = read().map_err(|error| {
            let path = path.display();
            Location::default()
                .error(format!("cannot read {path}: {error}; check the path of --config"))
        })?;
        Ok(Self { is_piped: is_descriptor(path) || !path.is_file(), ..Self::new(path, &bytes)? })
    }

    pub(super) fn built_in(text: &str) -> Self {
        Self { text: text.into(), ..Self::default() }
    }

    pub(super) fn new(path: &Path, bytes: &[u8]) -> Result<Self, Error> {
        // A byte order mark overrides UTF-8.
        let (text, encoding, had_errors) = encoding_rs::UTF_8.decode(bytes);
        let source = Self { path: Some(path.into()), text: text.into(), is_piped: false };
        if bytes.len() > MAX_SIZE {
            Err(source.error("it is larger than 1 MiB; check the path of --config"))
        } else if had_errors {
            let location = source.location(source.text.find(char::REPLACEMENT_CHARACTER), "");
            Err(location.error(format!("this is not {}; save the file as UTF-8", encoding.name())))
        } else {
            Ok(source)
        }
    }

    pub(super) fn parse(&self) -> Result<Document<'_>, Error> {
        let root = DeTable::parse(&self.text).map_err(|error| self.syntax_error(&error))?;
        Ok(Document { source: self, root: DeValue::Table(root.into_inner()) })
    }

    /// An error about the whole configuration.
    pub(super) fn error(&self, problem: impl Display) -> Error {
        self.location(None, "").error(problem)
    }

    fn syntax_error(&self, error: &toml::de::Error) -> Error {
        let offset = error.span().map_or(0, |span| span.start);
        let line = self.text.lines().nth(self.line_at(offset) - 1).unwrap_or_default();
        let key = line.split_once('=').map_or("", |(key, _)| key.trim());
        let key = if key.split('.').all(looks_like_key) { key } else { "" };
        let hint = syntax_hint(line, error.message()).map(|hint| format!(" ({hint})"));
        let problem = format!("invalid TOML: {}{}", error.message(), hint.unwrap_or_default());
        self.location(Some(offset), key).error(problem)
    }

    /// Gives `file:line: key`, without the parts that are not known.
    fn location(&self, offset: Option<usize>, key: &str) -> Location {
        let file = self.path.as_deref().map(Path::display).map(|path| match offset {
            Some(offset) => format!("{path}:{}", self.line_at(offset)),
            None => path.to_string(),
        });
        let parts = file.as_deref().into_iter().chain([key]).filter(|part| !part.is_empty());
        Location(Vec::from_iter(parts).join(": "))
    }

    fn line_at(&self, offset: usize) -> usize {
        let before = &self.text.as_bytes()[..offset.min(self.text.len())];
        1 + memchr::memchr_iter(b'\n', before).count()
    }
}

/// The parsed file, which knows the line and the key of each span.
pub(super) struct Document<'a> {
    source: &'a Source,
    root: DeValue<'a>,
}

impl Document<'_> {
    pub(super) fn deserialize<T: DeserializeOwned>(&self) -> Result<T, Error> {
        let root = ValueDeserializer::from(Spanned::new(0..0, self.root.clone()));
        T::deserialize(root).map_err(|error| self.reword(&error))
    }

    pub(super) fn locate<T>(&self, value: &Spanned<T>) -> Location {
        self.location(&value.span(), &self.keys_to(&value.span()))
    }

    pub(super) fn located<T>(&self, value: Spanned<T>) -> Located<T> {
        self.locate(&value).with_value(value.into_inner())
    }

    /// A relative path starts from the file's folder.
    pub(super) fn path(&self, path: Spanned<Name>) -> Located<PathBuf> {
        self.locate(&path).with_value(self.folder().join(&path.get_ref().0))
    }

    pub(super) fn folder(&self) -> &Path {
        let file = self.source.path.as_deref().filter(|path| !is_descriptor(path));
        file.and_then(Path::parent).unwrap_or(Path::new(""))
    }

    fn reword(&self, error: &toml::de::Error) -> Error {
        let (span, message) = (error.span().unwrap_or_default(), error.message());
        let mut keys = self.keys_to(&span);
        let expected = message.rsplit_once(", expected ").map_or("", |(_, expected)| expected);
        let problem = if message.starts_with("unknown field") {
            let known: Vec<&str> = expected.split('`').skip(1).step_by(2).collect();
            let near = keys.last().and_then(|key| values::nearest(key, &known));
            // A stray key in a label's table may be the credential that was to be named.
            if matches!(keys[..], ["labels", _, _, _]) {
                keys.pop();
            }
            match near {
                Some(near) => format!("unknown key; did you mean `{near}`?"),
                None if keys.len() == 1 => {
                    format!("unknown key; write one of {}", known.join(", "))
                }
                None => format!(
                    "unknown key in this table, which takes {}; a key of the top level goes \
                     before the first table",
                    known.join(", ")
                ),
            }
        } else if let Some(key) = message.strip_prefix("missing field ") {
            keys.push(key.trim_matches('`'));
            format!("it is missing; add {key} to this table")
        } else if message.starts_with("invalid ") {
            match expected {
                "a boolean" => "write true or false, without quotes".into(),
                "f64" => "write a number, without quotes".into(),
                "a sequence" => format!("write a table in double brackets: [[{}]]", keys.join(".")),
                _ if expected == "a map" || expected.starts_with("struct ") => {
                    "write a table: [name] on a line of its own, or name = { … }".into()
                }
                _ => format!("write {expected}"),
            }
        } else {
            message.into()
        };
        self.location(&span, &keys).error(problem)
    }

    fn location(&self, span: &Range<usize>, keys: &[&str]) -> Location {
        // The keys below `names` are hashes, unless they are the credentials themselves.
        let end = keys.iter().position(|&key| key == "names").map_or(keys.len(), |at| at + 1);
        let shown = keys[..end].iter().copied().take_while(|key| looks_like_key(key));
        self.source.location(Some(span.start), &Vec::from_iter(shown).join("."))
    }

    fn keys_to(&self, span: &Range<usize>) -> Vec<&str> {
        let mut keys = Vec::new();
        find(&self.root, span, &mut keys);
        keys.reverse();
        keys
    }
}

/// Whether `value` holds a key or a value with this span. If so, `keys` gets the way there, from
/// the innermost key out.
fn find<'a>(value: &'a DeValue<'_>, span: &Range<usize>, keys: &mut Vec<&'a str>) -> bool {
    match value {
        DeValue::Array(items) => {
            items.iter().any(|item| find(item.get_ref(), span, keys) || item.span() == *span)
        }
        DeValue::Table(table) => table.iter().any(|(key, value)| {
            let is_here =
                find(value.get_ref(), span, keys) || [key.span(), value.span()].contains(span);
            keys.extend(is_here.then_some(&**key.get_ref()));
            is_here
        }),
        _ => false,
    }
}

/// Whether a word may be shown as a key. Anything else in a key's place may be a credential.
fn looks_like_key(word: &str) -> bool {
    word.len() <= 32
        && word.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '_' | '-'))
        && word.chars().filter(char::is_ascii_digit).count() <= 2
}

/// The likely cause of a syntax error in `line`. Text copied from a page or a chat brings most.
fn syntax_hint(line: &str, message: &str) -> Option<&'static str> {
    let line = line.trim_ascii();
    let value = line.split_once('=').map_or("", |(_, value)| value.trim_ascii_start());
    if message.contains("duplicate") {
        Some("an earlier line has it too; remove one")
    } else if line.contains(['\0', '\r']) {
        Some("save the file as UTF-8, with LF or CRLF at the ends of its lines")
    } else if line.starts_with("```") {
        Some("this line is a Markdown fence; remove it, and the one at the end")
    } else if line.contains(values::is_special_space) {
        Some("this line has a no-break or other special space; type a plain one")
    } else if line.contains(['“', '”', '‘', '’']) {
        Some("this line has curly quotes; type straight ones")
    } else if line.starts_with(['/', ';']) || value.contains(" // ") {
        Some("a comment starts with #")
    } else if value.starts_with('"') && value.contains('\\') {
        Some(values::BACKSLASH)
    } else if value.starts_with(['"', '\'', '{']) {
        None
    } else if values::has_comma_in_number(value) {
        Some(values::COMMA)
    } else if value.is_empty() || value.starts_with('[') || message.contains("boolean") {
        None
    } else {
        Some("text and durations go in quotes: \"2s\"")
    }
}

/// Whether the path names an open descriptor, as a shell's `<(…)` does. That is in no folder.
fn is_descriptor(path: &Path) -> bool {
    ["/dev/stdin", "/dev/fd", "/proc/self/fd"].iter().any(|start| path.starts_with(start))
}

const MAX_SIZE: usize = 1 << 20;

//! The filter `tojson`, which writes JSON as Python's `json.dumps` does.

use std::fmt::Write;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, Value};

use super::limits::MAX_RENDERED;
use super::python::{failure, to_str};

/// Replaces minijinja's own filter, which escapes HTML and puts spaces in other places.
pub fn tojson(value: &Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indent = match options.get::<Option<Value>>("indent")? {
        Some(width) if width.is_integer() => Some(" ".repeat(u8::try_from(width)?.into())),
        text => text.map(String::from),
    };
    let [item_separator, key_separator]: [String; 2] =
        match options.get::<Option<Vec<String>>>("separators")? {
            Some(given) => given.try_into().map_err(|_| failure("there must be two separators"))?,
            None => [if indent.is_some() { "," } else { ", " }.into(), ": ".into()],
        };
    let mut json = JsonWriter {
        text: String::new(),
        indent,
        item_separator,
        key_separator,
        ensure_ascii: options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii) == Some(true),
        sort_keys: options.get::<Option<bool>>("sort_keys")? == Some(true),
    };
    options.assert_all_used()?;
    json.value(value, 0)?;
    Ok(json.text)
}

/// This holds the text so far, and the options of `json.dumps`.
struct JsonWriter {
    text: String,
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
    ensure_ascii: bool,
    sort_keys: bool,
}

impl JsonWriter {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH || self.text.len() > MAX_RENDERED {
            return Err(failure("the value is too large"));
        }
        match value.kind() {
            ValueKind::None => self.text += "null",
            ValueKind::Bool => self.text += if value.is_true() { "true" } else { "false" },
            ValueKind::Number => self.text += &to_str(value),
            ValueKind::String => self.string(value.as_str().unwrap_or_default())?,
            ValueKind::Seq | ValueKind::Iterable => {
                self.items(['[', ']'], value.try_iter()?, depth, |json, item| {
                    json.value(&item, depth + 1)
                })?;
            }
            ValueKind::Map => {
                let mut keys: Vec<_> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                self.items(['{', '}'], keys, depth, |json, key| {
                    json.string(&key.to_string())?;
                    json.text += &json.key_separator;
                    json.value(&value.get_item(&key)?, depth + 1)
                })?;
            }
            kind => return Err(failure(format_args!("{kind} has no form in JSON"))),
        }
        Ok(())
    }

    fn items(
        &mut self,
        [open, close]: [char; 2],
        items: impl IntoIterator<Item = Value>,
        depth: usize,
        write: impl Fn(&mut Self, Value) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.text.push(open);
        let mut items = items.into_iter().peekable();
        while let Some(item) = items.next() {
            self.new_line(depth + 1);
            write(self, item)?;
            match items.peek() {
                Some(_) => self.text += &self.item_separator,
                None => self.new_line(depth),
            }
        }
        self.text.push(close);
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.text.push('\n');
            self.text.extend(std::iter::repeat_n(indent.as_str(), depth));
        }
    }

    fn string(&mut self, text: &str) -> Result<(), Error> {
        let quoted = serde_json::to_string(text).map_err(failure)?;
        if !self.ensure_ascii {
            self.text += &quoted;
            return Ok(());
        }
        for unit in quoted.encode_utf16() {
            match u8::try_from(unit) {
                Ok(byte @ ..=b'~') => self.text.push(byte.into()),
                _ => write!(self.text, "\\u{unit:04x}")?,
            }
        }
        Ok(())
    }
}

/// This stops a value that contains itself. No request that can be parsed is as deep.
const MAX_DEPTH: usize = 256;

//! Makes minijinja behave as chat templates expect of Python's Jinja and of `transformers`.

use std::borrow::Cow;
use std::fmt::{Display, Write};

use jiff::Timestamp;
use jiff::fmt::strtime;
use jiff::tz::TimeZone;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};

use super::MAX_RENDERED;

pub fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    environment.set_syntax(syntax.expect("the delimiters are the default ones"));
    // Otherwise errors carry the values of variables, which are prompts.
    environment.set_debug(false);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |message: Value| Err::<(), _>(failure(message)));
    environment.add_filter("string", |value: &Value| to_str(value).into_owned());
    // Unlike Jinja, minijinja calls `none` iterable, and calls only a list a sequence.
    environment.add_test("iterable", is_collection);
    environment.add_test("sequence", is_collection);
    environment
}

/// Rewrites the two things that minijinja reads differently from Jinja.
///
/// Line ends become `\n`. The `generation` blocks, which mark an assistant's text for training,
/// become plain `with` blocks that keep their whitespace control.
pub fn adapt(source: &str) -> String {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let mut pieces = source.split("{%");
    let mut adapted = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        adapted += "{%";
        let tag = piece.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        match tag {
            Some("generation" | "endgeneration") => {
                adapted += &piece.replacen("generation", "with", 1)
            }
            _ => adapted += piece,
        }
    }
    adapted
}

/// Makes the template function `strftime_now`, which formats `now` in UTC.
pub fn strftime(now: Timestamp) -> Value {
    Value::from_function(move |format: &str| {
        strtime::format(format, TimeZone::UTC.to_datetime(now)).map_err(failure)
    })
}

/// Formats a value as Python's `str` does.
pub fn to_str(value: &Value) -> Cow<'_, str> {
    if let Some(text) = value.as_str() {
        return text.into();
    }
    if !value.is_number() || value.is_integer() {
        return value.to_string().into();
    }
    let Ok(float) = f64::try_from(value.clone()) else { return value.to_string().into() };
    // Rust uses an exponent for the same numbers as Python, but writes `1e16` for `1e+16`.
    let text = format!("{float:?}");
    match text.split_once('e').and_then(|(digits, e)| Some((digits, e.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}").into(),
        None => text.into(),
    }
}

/// Makes an error that stops the rendering.
pub fn failure(cause: impl Display) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

fn is_collection(value: &Value) -> bool {
    !value.is_none() && value.try_iter().is_ok()
}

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

//! Makes minijinja behave as chat templates expect of Python's Jinja and of `transformers`.

use std::borrow::Cow;
use std::fmt::Display;

use jiff::Timestamp;
use jiff::fmt::strtime;
use jiff::tz::TimeZone;
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, Error, ErrorKind, Value};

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

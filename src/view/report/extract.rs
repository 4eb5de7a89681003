//! Finds the records in a piece of text, whatever a collector or a tool has made of them.

use serde::Deserialize;
use serde_json::{Deserializer, Value};

use super::lenient::Lenient;
use crate::base::text;
use crate::meter::record::Record;

/// This is a record, or the reason why what stood in its place is unreadable.
pub type Found = Result<Record, String>;

/// Reads a line as the tap wrote it, perhaps behind a prefix. This is the fast path.
pub fn plain(line: &str) -> Option<Found> {
    let start = memchr::memchr(b'{', line.as_bytes())?;
    serde_json::from_str(&line[start..]).ok().map(plausible)
}

/// Returns every record in the text, or else the reason why there is none.
pub fn records(text: &str) -> Vec<Found> {
    let found = in_text(text.trim_end(), MAX_WRAPPINGS);
    let found = found.unwrap_or_else(|reason| vec![Err(reason.into())]);
    if found.iter().all(Result::is_err)
        && let Some(cause) = likely_cause(text)
    {
        return vec![Err(cause.into())];
    }
    found
}

/// Names what another tool has done to a line, where "not JSON" would leave the reader guessing.
fn likely_cause(text: &str) -> Option<&'static str> {
    if text.contains(r#"":NaN"#) || text.contains(r#"": NaN"#) {
        Some("not JSON, which has null in place of NaN")
    } else if text.contains(r#"{""v"":"#) {
        Some("a record inside CSV; export the lines as text or as JSON")
    } else if text.contains('\0') {
        Some("not text: zip, xz or the like, or UTF-16 without its byte order mark")
    } else {
        None
    }
}

fn in_text(mut text: &str, wrappings: u8) -> Result<Vec<Found>, &'static str> {
    let mut found = Vec::new();
    let mut first_reason = None;
    let mut false_starts = 0;
    // A prefix may have braces of its own, as Loki's labels do.
    while false_starts < MAX_FALSE_STARTS
        && let Some(start) = text.find('{')
    {
        text = &text[start..];
        let mut values = Deserializer::from_str(text).into_iter::<Value>();
        match values.next() {
            Some(Ok(value)) => {
                found.extend(in_value(&value, wrappings));
                first_reason.get_or_insert("not a record (missing field `v`)");
                text = &text[values.byte_offset()..];
            }
            Some(Err(error)) if !error.is_eof() => {
                // After a crash, the next record follows a broken one on the same line.
                if text.starts_with(r#"{"v":"#) {
                    found.push(Err(NOT_JSON.into()));
                }
                first_reason.get_or_insert(NOT_JSON);
                false_starts += 1;
                text = &text[1..];
            }
            _ => {
                found.push(Err(CUT_SHORT.into()));
                break;
            }
        }
    }
    if found.is_empty() { Err(first_reason.unwrap_or(NOT_JSON)) } else { Ok(found) }
}

/// Looks through a collector's JSON. Each has its own name for the line, so every field is tried.
fn in_value(value: &Value, wrappings: u8) -> Vec<Found> {
    match value {
        Value::Object(fields) => {
            let own: Vec<_> =
                fields.contains_key("v").then(|| convert(value)).into_iter().collect();
            if own.iter().any(Result::is_ok) {
                return own;
            }
            // Only one field counts, since some collectors keep both the line and its parsed form.
            let candidates = fields.values().map(|field| in_value(field, wrappings)).chain([own]);
            let worth = |found: &Vec<Found>| (found.iter().flatten().count(), found.len());
            candidates.max_by_key(worth).unwrap_or_default()
        }
        Value::Array(items) => items.iter().flat_map(|item| in_value(item, wrappings)).collect(),
        Value::String(line) if wrappings > 0 => match plain(line) {
            Some(found) => vec![found],
            None => in_text(line, wrappings - 1).unwrap_or_default(),
        },
        _ => Vec::new(),
    }
}

fn convert(object: &Value) -> Found {
    match (Record::deserialize(Lenient(object)), object["v"].as_f64()) {
        (Ok(record), _) => plausible(record),
        (Err(_), Some(v)) if v > Record::VERSION.into() => {
            Err(format!("a record of version {v}, which needs a later tokentap"))
        }
        (Err(cause), _) => Err(format!("not a record ({})", text::clipped(&cause.to_string(), 80))),
    }
}

fn plausible(record: Record) -> Found {
    if record.elapsed_seconds.0.as_secs() > MAX_ELAPSED {
        return Err("`elapsed_seconds` is more than a year".into());
    }
    Ok(record)
}

pub const CUT_SHORT: &str = "cut short";
const NOT_JSON: &str = "not JSON";
/// A year, in seconds. One absurdly long request would lengthen the interval and lower every rate.
const MAX_ELAPSED: u64 = 365 * 86_400;
/// A line may be a string in Docker's JSON, and that a string in Loki's, and so on.
const MAX_WRAPPINGS: u8 = 4;
/// This keeps the time for a line of braces in proportion to its length.
const MAX_FALSE_STARTS: u8 = 8;

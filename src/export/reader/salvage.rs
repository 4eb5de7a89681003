//! Finds the records in a piece of text, whatever a collector or a tool has made of them.

use jiff::Timestamp;
use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{self, IntoDeserializer, Visitor};
use serde::{Deserialize, forward_to_deserialize_any};
use serde_json::{Deserializer, Error, Number, Value};

use crate::base::text;
use crate::meter::record::Record;

/// A record, or the reason why what stood in its place is unreadable.
type Found = Result<Record, String>;

/// Returns every record in the text, or else the reason why there is none.
pub fn records(text: &str) -> Vec<Found> {
    if text.trim_matches(FILLER).is_empty() {
        return Vec::new();
    }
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
        Value::String(line) if wrappings > 0 => match serde_json::from_str(line) {
            Ok(record) => vec![Ok(record)],
            Err(_) => in_text(line, wrappings - 1).unwrap_or_default(),
        },
        _ => Vec::new(),
    }
}

fn convert(object: &Value) -> Found {
    match (Record::deserialize(Lenient(object)), object["v"].as_f64()) {
        (Ok(record), _) => Ok(record),
        (Err(_), Some(v)) if v > Record::VERSION.into() => {
            Err(format!("a record of version {v}, which needs a later tokentap"))
        }
        (Err(cause), _) => Err(format!("not a record ({})", text::clipped(&cause.to_string(), 80))),
    }
}

/// Gives a value as whatever type is asked for, if no meaning is lost.
///
/// pandas turns a column with a gap into floats, so that 20 comes back as `20.0` and `true` as
/// `1.0`. It also turns a name such as `"0"` into a number, and writes a time as a number. Some
/// warehouses export numbers in quotes.
#[derive(Clone, Copy)]
struct Lenient<'a>(&'a Value);

impl<'de> de::Deserializer<'de> for Lenient<'_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            Value::Object(fields) => {
                let time = fields.get("time").and_then(Value::as_f64).and_then(time_from_number);
                let fields = fields.iter().map(|(name, value)| match &time {
                    Some(time) if name == "time" => (name.as_str(), Lenient(time)),
                    _ => (name.as_str(), Lenient(value)),
                });
                visitor.visit_map(MapDeserializer::new(fields))
            }
            Value::Array(items) => visitor.visit_seq(SeqDeserializer::new(items.iter().map(Self))),
            Value::Number(number) if let Some(whole) = whole(number) => visitor.visit_u64(whole),
            other => other.clone().deserialize_any(visitor),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.0.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0.as_number().and_then(whole) {
            Some(bit @ (0 | 1)) => visitor.visit_bool(bit == 1),
            _ => self.deserialize_f64(visitor),
        }
    }

    /// Reads any number or truth value, also one in quotes.
    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let unquoted = self.0.as_str().and_then(|text| serde_json::from_str(text).ok());
        Lenient(unquoted.as_ref().unwrap_or(self.0)).deserialize_any(visitor)
    }

    fn deserialize_u16<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_f64(visitor)
    }

    fn deserialize_u32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_f64(visitor)
    }

    fn deserialize_u64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_f64(visitor)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            Value::Number(number) => visitor
                .visit_string(whole(number).map_or_else(|| number.to_string(), |n| n.to_string())),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.0.clone().deserialize_enum(name, variants, visitor)
    }

    forward_to_deserialize_any! {
        i8 i16 i32 i64 u8 f32 char str bytes byte_buf unit unit_struct seq tuple
        tuple_struct map struct identifier ignored_any
    }
}

impl IntoDeserializer<'_, Error> for Lenient<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

fn whole(number: &Number) -> Option<u64> {
    let float = number.as_f64().filter(|float| float.fract() == 0.0 && *float >= 0.0);
    number.as_u64().or(float.map(|float| float as u64))
}

/// Reads seconds, milliseconds, microseconds or nanoseconds since 1970. Only one of them gives a
/// time between the years 2001 and 2286.
fn time_from_number(number: f64) -> Option<Value> {
    let micros = [1e6, 1e3, 1.0, 1e-3].map(|unit| number * unit);
    let micros = micros.into_iter().find(|micros| (1e15..1e16).contains(micros))?;
    Some(Timestamp::from_microsecond(micros.round() as i64).ok()?.to_string().into())
}

pub const CUT_SHORT: &str = "cut short";
const NOT_JSON: &str = "not JSON";
/// A line may be a string in Docker's JSON, and that a string in Loki's, and so on.
const MAX_WRAPPINGS: u8 = 4;
/// This keeps the time for a line of braces in proportion to its length.
const MAX_FALSE_STARTS: u8 = 8;
/// A line of only these is blank, or stands between the objects of an array or of joined files.
const FILLER: [char; 8] = [' ', '\t', '\r', '\n', '[', ']', ',', '\u{feff}'];

//! Reads JSON whose types a data frame has changed.
//!
//! pandas turns a column with a gap into floats, so that 20 comes back as `20.0` and `true` as
//! `1.0`. It also turns a name such as `"0"` into a number, and writes a time as a number.

use jiff::Timestamp;
use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{Deserializer, IntoDeserializer, Visitor};
use serde::forward_to_deserialize_any;
use serde_json::{Error, Number, Value};

/// This deserializer gives a number as whatever type is asked for, if no meaning is lost.
#[derive(Clone, Copy)]
pub struct Lenient<'a>(pub &'a Value);

impl<'de> Deserializer<'de> for Lenient<'_> {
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
            _ => self.deserialize_any(visitor),
        }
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
        i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str bytes byte_buf unit unit_struct seq tuple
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

//! The kinds of value that flags and keys share. Each error names the fix.

use std::fmt;
use std::marker::PhantomData;
use std::net::{SocketAddr, ToSocketAddrs};
use std::str::FromStr;
use std::time::Duration;

use hyper::header::HeaderName;
use jiff::SignedDuration;
use serde::de::value::SeqAccessDeserializer;
use serde::de::{self, Deserialize, Deserializer, IntoDeserializer, SeqAccess, Visitor};
use strum::VariantArray;
use wildmatch::WildMatch;

use crate::meter::slo::Patterns;

/// Lets the file give these types as text, which their `FromStr` reads.
macro_rules! from_text {
    ($($kind:ty),+) => {$(
        impl<'de> serde::Deserialize<'de> for $kind {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                $crate::config::values::text(input, str::parse)
            }
        }
    )+};
}
pub(super) use from_text;

from_text!(Name, Pattern, Header, Address, Wait, Limit, Size);

/// A name, a path or a pattern, free of what was surely not meant to be part of it.
///
/// Its errors leave the text out, since a header's pattern may be a credential.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name(pub(super) String);

impl FromStr for Name {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let problem = if text.trim().is_empty() {
            "it is empty; write some text"
        } else if text.contains(char::is_control) {
            &format!("the text has a control character; {BACKSLASH}")
        } else if text.contains(is_special_space) {
            "the text has a no-break or invisible space; type it again"
        } else if text.trim() != text {
            "the text begins or ends with a space; remove it"
        } else if text.contains("${") || text.contains("$(") {
            "variables are not expanded here; write the value, or use a flag or its variable"
        } else {
            return Ok(Self(text.into()));
        };
        Err(problem.into())
    }
}

/// A pattern for a model or a host, in which a comma would be a slip for a list.
pub(super) struct Pattern(pub(super) String);

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains(',') {
            return Err("write several patterns as a list, [\"a\", \"b\"], or ? for a comma".into());
        }
        text.parse().map(|Name(text)| Self(text))
    }
}

impl From<Pattern> for WildMatch {
    fn from(Pattern(text): Pattern) -> Self {
        Self::new(&text)
    }
}

impl From<Name> for WildMatch {
    fn from(Name(text): Name) -> Self {
        Self::new(&text)
    }
}

/// Whether `earlier` matches all that `later` does. No patterns match everything.
///
/// It may miss a case, but never sees one that is not there.
pub(super) fn covers(earlier: Option<&Patterns>, later: Option<&Patterns>) -> bool {
    let Some(Patterns(earlier)) = earlier else { return true };
    // Long lists are not compared, since that would take quadratic time.
    let Some(Patterns(later)) = later.filter(|later| later.0.len() * earlier.len() <= 100) else {
        return false;
    };
    // Read as text, a later `*` could be taken by a `?`, which is narrower.
    let takes = |wide: &WildMatch, narrow: &WildMatch| {
        wide == narrow || (!wide.pattern_chars().contains(&'?') && wide.matches(&narrow.pattern()))
    };
    later.iter().all(|narrow| earlier.iter().any(|wide| takes(wide, narrow)))
}

/// Words the warning for an entry of a list whose first match wins.
pub(super) fn shadowed(name: &str, earlier: &str) -> String {
    format!(
        "{name:?} gets no request, since all that it matches goes to {earlier:?} first; \
         put the narrower entry first, or remove one"
    )
}

#[derive(Clone)]
pub(super) struct Header(pub(super) HeaderName);

impl FromStr for Header {
    type Err = String;

    /// The error leaves the text out, since it may be a whole header with its credential.
    fn from_str(text: &str) -> Result<Self, String> {
        let problem = "this is no header name; write one such as \"x-tenant-id\"";
        text.parse().map(Self).map_err(|_| problem.into())
    }
}

#[derive(Clone, Copy)]
pub(super) struct Address(pub(super) SocketAddr);

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse_address(text).map(Self)
    }
}

pub fn parse_address(text: &str) -> Result<SocketAddr, String> {
    // If a name has several addresses, prefer IPv4, since every client can reach it.
    let address = text.to_socket_addrs().ok().and_then(|all| all.min_by_key(SocketAddr::is_ipv6));
    address.ok_or_else(|| {
        "this is no address; write IP:PORT, such as 127.0.0.1:8400 or 0.0.0.0:8400".into()
    })
}

/// A duration that may be zero.
pub(super) struct Wait(Duration);

impl FromStr for Wait {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse_duration(text).map(Self)
    }
}

impl From<Wait> for Duration {
    fn from(Wait(duration): Wait) -> Self {
        duration
    }
}

/// A duration above zero, or `"off"`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Limit(pub(super) Option<Duration>);

impl FromStr for Limit {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "off" => Ok(Self(None)),
            _ => positive_duration(text).map(Some).map(Self).map_err(|it| it + ", or \"off\""),
        }
    }
}

impl From<Limit> for Option<Duration> {
    fn from(Limit(limit): Limit) -> Self {
        limit
    }
}

pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    if text.parse::<f64>().is_ok_and(f64::is_finite) {
        return Err(format!("a duration needs a unit: \"{text}ms\" or \"{text}s\""));
    }
    // jiff would read "1,500ms" as 1.5 ms.
    if has_comma_in_number(text) {
        return Err(COMMA.into());
    }
    let duration = text.parse::<SignedDuration>().ok().and_then(|d| Duration::try_from(d).ok());
    match duration {
        Some(duration) if duration <= YEAR => Ok(duration),
        Some(_) => Err("this is more than a year; write a shorter duration".into()),
        None => {
            Err("this is no duration; write one such as \"500ms\", \"1.5s\", \"2m\" or \"1h\""
                .into())
        }
    }
}

pub(super) fn positive_duration(text: &str) -> Result<Duration, String> {
    match parse_duration(text)? {
        Duration::ZERO => Err("write a duration that is more than zero".into()),
        duration => Ok(duration),
    }
}

/// A number of bytes.
#[derive(Clone, Copy)]
pub(super) struct Size(pub(super) u64);

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if has_comma_in_number(text) {
            return Err("write a whole number without a comma, such as \"1500kB\"".into());
        }
        let text = text.trim();
        let (digits, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(0));
        let unit = match unit.trim() {
            "B" => Some(1),
            "kB" | "KB" => Some(1000),
            "KiB" => Some(1 << 10),
            "MB" => Some(1_000_000),
            "MiB" => Some(1 << 20),
            "GB" => Some(1_000_000_000),
            "GiB" => Some(1 << 30),
            _ => None,
        };
        let size = digits.parse::<u64>().ok().and_then(|count| count.checked_mul(unit?));
        let problem = "write a whole number with its unit, such as \"500B\", \"32KiB\" or \"1MiB\"";
        size.map(Self).ok_or(problem.into())
    }
}

/// A whole number from `MIN` to `MAX`.
#[derive(Clone, Copy)]
pub(super) struct Count<const MIN: u32, const MAX: u32>(pub(super) u32);

impl<'de, const MIN: u32, const MAX: u32> Deserialize<'de> for Count<MIN, MAX> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        match u32::deserialize(input) {
            Ok(count) if (MIN..=MAX).contains(&count) => Ok(Self(count)),
            _ => Err(de::Error::custom(format!(
                "write a whole number from {MIN} to {MAX}, without quotes"
            ))),
        }
    }
}

impl<const MIN: u32, const MAX: u32> From<Count<MIN, MAX>> for usize {
    fn from(Count(count): Count<MIN, MAX>) -> Self {
        count as usize
    }
}

/// The variant of an enum that has this name.
#[derive(Clone, Copy)]
pub(super) struct Word<T>(pub(super) T);

impl<'de, T: VariantArray + Copy + Into<&'static str>> Deserialize<'de> for Word<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        text(input, variant).map(Self)
    }
}

pub(super) fn variant<T>(word: &str) -> Result<T, String>
where
    T: VariantArray + Copy + Into<&'static str>,
{
    let names: Vec<&str> = T::VARIANTS.iter().map(|&variant| variant.into()).collect();
    one_of(word, &names).map(|index| T::VARIANTS[index])
}

/// The index of `word` among `words`. The error suggests the nearest one.
pub(super) fn one_of(word: &str, words: &[&str]) -> Result<usize, String> {
    words.iter().position(|&it| it == word).ok_or_else(|| match nearest(word, words) {
        Some(near) => format!("{word:?} is unknown; did you mean \"{near}\"?"),
        None => format!("this is unknown; write one of {}", words.join(", ")),
    })
}

/// The one of `words` that `word` most likely means, if any is close enough.
pub(super) fn nearest<'a>(word: &str, words: &[&'a str]) -> Option<&'a str> {
    let word: String = word.chars().take(100).flat_map(char::to_lowercase).collect();
    let distances = words.iter().map(|&near| (strsim::damerau_levenshtein(&word, near), near));
    let (distance, near) = distances.min()?;
    (distance <= (near.len() / 3).max(1)).then_some(near)
}

/// A list of 1 to `MAX` items. One text may stand for a list of it.
pub(super) struct List<T, const MAX: usize = 1000>(pub(super) Vec<T>);

impl<T: Into<WildMatch>> From<List<T>> for Patterns {
    fn from(List(patterns): List<T>) -> Self {
        Self(patterns.into_iter().map(Into::into).collect())
    }
}

impl<'de, T: Deserialize<'de>, const MAX: usize> Deserialize<'de> for List<T, MAX> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(ListVisitor(PhantomData))
    }
}

struct ListVisitor<T, const MAX: usize>(PhantomData<T>);

impl<'de, T: Deserialize<'de>, const MAX: usize> Visitor<'de> for ListVisitor<T, MAX> {
    type Value = List<T, MAX>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a list of 1 to {MAX} items in brackets, or one text in quotes")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
        T::deserialize(text.into_deserializer()).map(|one| List(vec![one]))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self::Value, A::Error> {
        match Vec::deserialize(SeqAccessDeserializer::new(items))? {
            items if (1..=MAX).contains(&items.len()) => Ok(List(items)),
            items => Err(de::Error::invalid_length(items.len(), &self)),
        }
    }
}

/// For `deserialize_with`: reads a `T`, which checks the value, into a field of a plain type.
pub(super) fn via<'de, D, T, U>(input: D) -> Result<U, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Into<U>,
{
    T::deserialize(input).map(Into::into)
}

/// Reads text, and parses it.
pub(super) fn text<'de, D: Deserializer<'de>, T>(
    input: D,
    parse: fn(&str) -> Result<T, String>,
) -> Result<T, D::Error> {
    input.deserialize_any(TextVisitor(parse))
}

struct TextVisitor<T>(fn(&str) -> Result<T, String>);

impl<T> Visitor<'_> for TextVisitor<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text in quotes")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        self.0(text).map_err(E::custom)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_f64(number as f64)
    }

    /// If quotes alone would not fix it, the parser says why, such as a missing unit.
    fn visit_f64<E: de::Error>(self, number: f64) -> Result<T, E> {
        self.visit_str(&number.to_string())?;
        Err(E::custom("write it in quotes"))
    }
}

/// Checks that Prometheus accepts this name for a label, and that it is not among `taken`.
pub(super) fn label_name(text: &str, taken: &[&str]) -> Result<(), String> {
    let is_valid = text.starts_with(|c: char| c.is_ascii_alphabetic())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if !is_valid {
        Err("a label's name starts with a letter, and has only letters, digits and _".into())
    } else if taken.contains(&text) || ["job", "instance", "le", "quantile"].contains(&text) {
        Err(format!("the label `{text}` already has a meaning; choose another name"))
    } else {
        Ok(())
    }
}

pub(super) fn has_comma_in_number(text: &str) -> bool {
    text.as_bytes().windows(3).any(|bytes| matches!(bytes, [b'0'..=b'9', b',', b'0'..=b'9']))
}

/// Whether this is a space that text copied from a page brings along, and that no editor shows.
pub(super) fn is_special_space(character: char) -> bool {
    (character.is_whitespace() && !character.is_ascii())
        || matches!(character, '\u{200b}' | '\u{2060}' | '\u{feff}')
}

pub(super) const COMMA: &str = "write the number without a comma, such as 1500 or 1.5";
pub(super) const BACKSLASH: &str =
    "a backslash in double quotes starts an escape such as \\n; write / or use single quotes";
const YEAR: Duration = Duration::from_hours(366 * 24);

//! Parses a line as the tap wrote it, faster than serde can, and tells records apart.
//!
//! It overwrites one [`Record`], so that it seldom allocates, and expects each line's keys in the
//! order of the line before. It gives up on all that is unusual, and serde then decides.

use std::array;
use std::borrow::Cow;
use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::de::IgnoredAny;
use smallvec::SmallVec;

use super::names::Digest;
use super::salvage;
use crate::meter::record::{
    FinishReason, ObjectivesSeconds, Operation, Outcome, Purpose, Record, Seconds, TokenSource,
    Verdict,
};

pub struct Scanner {
    record: Record,
    /// One bit for each of [`FIELDS`] that may hold a value.
    filled: u64,
    expected: Vec<ExpectedKey>,
}

impl Default for Scanner {
    fn default() -> Self {
        let record = serde_json::from_str(LEAST).expect("the constant is a record");
        Self { record, filled: u64::MAX >> (64 - FIELDS.len()), expected: Vec::new() }
    }
}

impl Scanner {
    /// Calls `each` with every record in the text, and with the reason for each that is unreadable.
    pub fn read(&mut self, text: &[u8], mut each: impl FnMut(Result<&Record, &str>)) {
        let mut checked = |found: Result<&Record, &str>| match found {
            Ok(record) if record.elapsed_seconds.0 > MAX_ELAPSED => {
                each(Err("`elapsed_seconds` is more than a year"));
            }
            found => each(found),
        };
        if self.scan(text).is_some() {
            return checked(Ok(&self.record));
        }
        for found in salvage::records(&String::from_utf8_lossy(text)) {
            checked(found.as_ref().map_err(String::as_str));
        }
    }

    /// Reads one record, which may have a prefix.
    fn scan(&mut self, line: &[u8]) -> Option<()> {
        let mut text = Cursor::new(str::from_utf8(&line[memchr::memchr(b'{', line)?..]).ok()?);
        let mut seen = 0;
        for place in 0.. {
            let field = match self.expected.get(place) {
                Some(key) if key.skip(&mut text) => key.field,
                _ if place > 0 && text.punctuation(b'}') => break,
                _ => self.learn_key(place, &mut text)?,
            };
            let Some(field) = field else {
                text.by_serde::<IgnoredAny>()?;
                continue;
            };
            if seen >> field & 1 != 0 {
                return None;
            }
            seen |= 1u64 << field;
            self.filled |= seen;
            (FIELDS[field].1)(&mut self.record, &mut text)?;
        }
        // An absent field reads as null, which a required one refuses.
        while self.filled != seen {
            let field = (self.filled & !seen).trailing_zeros() as usize;
            (FIELDS[field].1)(&mut self.record, &mut Cursor::new("null"))?;
            self.filled &= !(1 << field);
        }
        matches!(text.rest.trim_ascii(), b"" | b",").then_some(())
    }

    /// Reads a key that was not expected, and returns its field if a record has one of that name.
    #[cold]
    fn learn_key(&mut self, place: usize, text: &mut Cursor<'_>) -> Option<Option<usize>> {
        let start = text.rest;
        text.punctuation(if place == 0 { b'{' } else { b',' }).then_some(())?;
        let name = text.key().filter(|_| place < MAX_KEYS)?;
        let field = FIELDS.iter().position(|(known, _)| *known == name);
        let key = ExpectedKey::new(&start[..start.len() - text.rest.len()], field);
        match self.expected.get_mut(place) {
            Some(expected) => *expected = key,
            None => self.expected.push(key),
        }
        Some(field)
    }
}

/// The text from the end of one value to the start of the next.
struct ExpectedKey {
    text: Vec<u8>,
    /// Its start as whole words, and which of their bits count. Comparing these takes no call and
    /// no branch.
    words: [u64; 5],
    masks: [u64; 5],
    field: Option<usize>,
}

impl ExpectedKey {
    fn new(text: &[u8], field: Option<usize>) -> Self {
        let masks = words(&array::from_fn(|at| if at < text.len() { 0xff } else { 0 }));
        let words = words(&array::from_fn(|at| text.get(at).copied().unwrap_or(0)));
        Self { text: text.into(), words, masks, field }
    }

    #[inline]
    fn skip(&self, text: &mut Cursor<'_>) -> bool {
        let is_next = match text.rest.first_chunk().filter(|it| self.text.len() <= it.len()) {
            Some(start) => {
                let found = words(start);
                (0..5).fold(0, |bits, at| bits | (found[at] ^ self.words[at]) & self.masks[at]) == 0
            }
            None => text.rest.starts_with(&self.text),
        };
        text.rest = &text.rest[if is_next { self.text.len() } else { 0 }..];
        is_next
    }
}

#[inline]
fn words(bytes: &[u8; 40]) -> [u64; 5] {
    array::from_fn(|at| u64::from_ne_bytes(bytes.as_chunks().0[at]))
}

type ScanField = fn(&mut Record, &mut Cursor<'_>) -> Option<()>;

macro_rules! fields {
    ($($name:ident)+) => {
        const FIELDS: &[(&str, ScanField)] =
            &[$((stringify!($name), |record, text| record.$name.scan(text))),+];

        /// A hash of all of a record's values, however they were written. Together with the
        /// microsecond of its arrival, it tells a copy from another request.
        pub fn fingerprint(record: &Record, digest: &mut Digest) -> u64 {
            $(record.$name.describe(digest);)+
            digest.take() as u64
        }
    };
}

fields! {
    v time instance upstream model operation api slo labels streamed status outcome error verdict
    finish_reason in_flight_at_start response_head_seconds ttft_seconds time_to_first_answer_seconds
    tpot_seconds max_gap_seconds duration_seconds elapsed_seconds client_wait_seconds
    generation_tokens_per_second end_to_end_tokens_per_second input_tokens cached_input_tokens
    output_tokens reasoning_tokens input_tokens_source output_tokens_source request_id trace_id
    slo_target max_output_tokens upload_wait_seconds stream_expected choices answer_end_seconds
    server_silence_seconds unreadable_silence_seconds judged_tpot_seconds paused_seconds
    paused_before_output_seconds waiting_at_start objectives_seconds request_bytes
    upstream_request_id queue_seconds prefill_seconds decode_seconds engine engine_version slots
    kv_tokens purpose
}

/// The type of a record's field.
trait Field: Sized {
    fn parse(text: &mut Cursor<'_>) -> Option<Self>;

    /// Parses into a value that exists, whose memory may serve again.
    fn scan(&mut self, text: &mut Cursor<'_>) -> Option<()> {
        Self::parse(text).map(|value| *self = value)
    }

    fn describe(&self, digest: &mut Digest);
}

impl<T: Field> Field for Option<T> {
    fn parse(text: &mut Cursor<'_>) -> Option<Self> {
        if text.skip(b"null") { Some(None) } else { T::parse(text).map(Some) }
    }

    fn scan(&mut self, text: &mut Cursor<'_>) -> Option<()> {
        match self {
            Some(value) if text.rest.first() != Some(&b'n') => value.scan(text),
            _ => Self::parse(text).map(|value| *self = value),
        }
    }

    #[inline]
    fn describe(&self, digest: &mut Digest) {
        digest.write_u8(self.is_some().into());
        self.iter().for_each(|value| value.describe(digest));
    }
}

/// Implements [`Field`] for types that have a hash, from the way to parse them.
macro_rules! hashed_fields {
    ($($($type:ty),+ = $parse:expr;)+) => {$($(
        impl Field for $type {
            fn parse(text: &mut Cursor<'_>) -> Option<Self> {
                let parse: fn(&mut Cursor<'_>) -> Option<Self> = $parse;
                parse(text)
            }

            #[inline]
            fn describe(&self, digest: &mut Digest) {
                self.hash(digest);
            }
        }
    )+)+};
}

hashed_fields! {
    u64 = |text| text.whole();
    u16, u32 = |text| text.whole()?.try_into().ok();
    bool = |text| text.skip(b"true").then_some(true).or_else(|| text.skip(b"false").then_some(false));
    Timestamp, Operation, Outcome, Verdict, FinishReason, TokenSource, Purpose =
        |text| text.string()?.parse().ok();
}

/// Implements [`Field`] for strings, which most often are the same as in the line before.
macro_rules! text_fields {
    ($($type:ty),+) => {$(
        impl Field for $type {
            fn parse(text: &mut Cursor<'_>) -> Option<Self> {
                Some(text.string()?.into_owned().into())
            }

            fn scan(&mut self, text: &mut Cursor<'_>) -> Option<()> {
                let string = text.string()?;
                if **self != *string {
                    *self = string.into_owned().into();
                }
                Some(())
            }

            #[inline]
            fn describe(&self, digest: &mut Digest) {
                self.hash(digest);
            }
        }
    )+};
}

text_fields!(String, Arc<str>, Cow<'static, str>);

impl Field for f64 {
    fn parse(text: &mut Cursor<'_>) -> Option<Self> {
        // Both are exact as floats, so their quotient is the nearest float to the decimal.
        text.decimal().map(|billionths| billionths as f64 / 1e9).or_else(|| text.by_serde())
    }

    #[inline]
    fn describe(&self, digest: &mut Digest) {
        digest.write_u64(self.to_bits());
    }
}

impl Field for Seconds {
    fn parse(text: &mut Cursor<'_>) -> Option<Self> {
        match text.decimal() {
            Some(nanos) => Some(Self(Duration::from_nanos(nanos))),
            None => text.by_serde::<f64>()?.try_into().ok(),
        }
    }

    #[inline]
    fn describe(&self, digest: &mut Digest) {
        digest.write_u64(self.0.as_nanos() as u64);
    }
}

impl Field for ObjectivesSeconds {
    fn parse(text: &mut Cursor<'_>) -> Option<Self> {
        let mut objectives = Self::default();
        text.object(|key, text| match &*key {
            "ttft" => objectives.ttft.scan(text),
            "ttft_per_1k_input_tokens" => objectives.ttft_per_1k_input_tokens.scan(text),
            "tpot" => objectives.tpot.scan(text),
            "max_gap" => objectives.max_gap.scan(text),
            "e2e" => objectives.e2e.scan(text),
            _ => None,
        })?;
        Some(objectives)
    }

    fn describe(&self, digest: &mut Digest) {
        let Self { ttft, ttft_per_1k_input_tokens, tpot, max_gap, e2e } = self;
        for bound in [ttft, ttft_per_1k_input_tokens, tpot, max_gap, e2e] {
            bound.describe(digest);
        }
    }
}

impl Field for BTreeMap<Arc<str>, Option<String>> {
    fn parse(text: &mut Cursor<'_>) -> Option<Self> {
        let mut labels = Self::new();
        labels.scan(text).map(|()| labels)
    }

    fn scan(&mut self, text: &mut Cursor<'_>) -> Option<()> {
        let mut labels = SmallVec::<[_; 8]>::new();
        text.object(|name, text| {
            labels.push((name, if text.skip(b"null") { None } else { Some(text.string()?) }));
            Some(())
        })?;
        if !self.keys().map(|name| &**name).eq(labels.iter().map(|(name, _)| &**name)) {
            *self = (labels.into_iter())
                .map(|(name, value)| (name.into(), value.map(Cow::into_owned)))
                .collect();
            return Some(());
        }
        for (old, (_, new)) in self.values_mut().zip(labels) {
            if old.as_deref() != new.as_deref() {
                *old = new.map(Cow::into_owned);
            }
        }
        Some(())
    }

    fn describe(&self, digest: &mut Digest) {
        // Some collectors drop what is null.
        self.iter().filter(|(_, value)| value.is_some()).for_each(|label| label.hash(digest));
        digest.write_u8(0xfe);
    }
}

/// The rest of a line. Each method moves on past what it reads.
#[derive(Clone, Copy)]
struct Cursor<'a> {
    line: &'a str,
    rest: &'a [u8],
}

impl<'a> Cursor<'a> {
    fn new(line: &'a str) -> Self {
        Self { line, rest: line.as_bytes() }
    }

    fn position(&self) -> usize {
        self.line.len() - self.rest.len()
    }

    #[inline]
    fn skip<const N: usize>(&mut self, word: &[u8; N]) -> bool {
        let found = self.rest.split_first_chunk().filter(|(start, _)| *start == word);
        found.map(|(_, rest)| self.rest = rest).is_some()
    }

    /// Skips a mark and the spaces around it, or else nothing.
    #[inline]
    fn punctuation(&mut self, mark: u8) -> bool {
        let found = self.rest.trim_ascii_start().split_first().filter(|(first, _)| **first == mark);
        found.map(|(_, rest)| self.rest = rest.trim_ascii_start()).is_some()
    }

    #[inline]
    fn key(&mut self) -> Option<Cow<'a, str>> {
        self.string().filter(|_| self.punctuation(b':'))
    }

    /// Calls `each` with every key, to read that key's value.
    fn object(
        &mut self,
        mut each: impl FnMut(Cow<'a, str>, &mut Self) -> Option<()>,
    ) -> Option<()> {
        self.punctuation(b'{').then_some(())?;
        let mut is_first = true;
        while !self.punctuation(b'}') {
            (is_first || self.punctuation(b',')).then_some(())?;
            each(self.key()?, self)?;
            is_first = false;
        }
        Some(())
    }

    #[inline]
    fn string(&mut self) -> Option<Cow<'a, str>> {
        let inside = self.rest.strip_prefix(b"\"")?;
        let end = inside.iter().position(|byte| matches!(byte, b'"' | b'\\' | ..b' '))?;
        if inside[end] != b'"' {
            return self.by_serde::<String>().map(Cow::Owned);
        }
        let start = self.position() + 1;
        self.rest = &inside[end + 1..];
        self.line.get(start..start + end).map(Cow::Borrowed)
    }

    /// Appends the next digits to a number, and also returns how many they were.
    #[inline]
    fn digits(&mut self, mut number: u64) -> Option<(u64, usize)> {
        let mut count = 0;
        while let Some(digit @ b'0'..=b'9') = self.rest.get(count) {
            number = number.wrapping_mul(10).wrapping_add((digit - b'0').into());
            count += 1;
        }
        self.rest = &self.rest[count..];
        (1..=MAX_DIGITS).contains(&count).then_some((number, count))
    }

    #[inline]
    fn whole(&mut self) -> Option<u64> {
        // No other number begins with a zero.
        if self.skip(b"0") { Some(0) } else { Some(self.digits(0)?.0) }
    }

    /// Reads a number below a million with up to nine decimals as billionths, or else nothing.
    #[inline]
    fn decimal(&mut self) -> Option<u64> {
        let mut text = *self;
        let whole = text.whole().filter(|&whole| whole < 1_000_000)?;
        let (digits, decimals) = if text.skip(b".") { text.digits(whole)? } else { (whole, 0) };
        let scale = SCALES.get(decimals).filter(|_| !matches!(text.rest, [b'e' | b'E', ..]))?;
        *self = text;
        Some(digits * scale)
    }

    #[cold]
    fn by_serde<T: serde::de::DeserializeOwned>(&mut self) -> Option<T> {
        let mut values = serde_json::Deserializer::from_slice(self.rest).into_iter();
        let value = values.next()?.ok()?;
        self.rest = &self.rest[values.byte_offset()..];
        Some(value)
    }
}

const LEAST: &str = r#"{"v":1,"time":"2026-01-01T00:00:00Z","upstream":"","outcome":"completed",
    "verdict":"good","elapsed_seconds":0}"#;
/// One absurdly long request would lengthen the interval and lower every rate.
const MAX_ELAPSED: Duration = Duration::from_secs(365 * 86_400);
const MAX_KEYS: usize = 256;
/// More may not fit in 64 bits.
const MAX_DIGITS: usize = 19;
/// What turns a number's digits into billionths, by how many of them are decimals.
const SCALES: [u64; 10] =
    [1_000_000_000, 100_000_000, 10_000_000, 1_000_000, 100_000, 10_000, 1000, 100, 10, 1];

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::Value;

    use super::*;

    const STORED: &str = include_str!("../../../tests/data/requests-v1.jsonl");

    fn scanned(scanner: &mut Scanner, line: &str) -> Option<Record> {
        scanner.scan(line.as_bytes()).map(|()| scanner.record.clone())
    }

    #[test]
    fn every_field_of_a_record_is_known() {
        let written = serde_json::to_value(Scanner::default().record).unwrap();
        let mut known: Vec<_> = FIELDS.iter().map(|(name, _)| *name).collect();
        known.sort_unstable();
        assert_eq!(known, written.as_object().unwrap().keys().collect::<Vec<_>>());
    }

    #[test]
    fn a_record_is_the_same_however_it_is_written_and_whatever_came_before() {
        let (mut scanner, mut digest) = (Scanner::default(), Digest::default());
        for line in STORED.lines() {
            let record: Record = serde_json::from_str(line).unwrap();
            let mut value: Value = serde_json::from_str(line).unwrap();
            value["host"] = serde_json::json!({"tags": ["}", 1]});
            value.as_object_mut().unwrap().retain(|_, value| !value.is_null());
            let rewritten = serde_json::to_string(&record).unwrap();
            for form in [line, &rewritten, &format!("pod {value:#},\r\n")] {
                let found = scanned(&mut scanner, form).expect(form);
                assert_eq!(found, record);
                assert_eq!(fingerprint(&found, &mut digest), fingerprint(&record, &mut digest));
            }
            assert_eq!(scanned(&mut scanner, LEAST), Some(Scanner::default().record));
        }
    }

    proptest! {
        #[test]
        fn a_number_is_read_as_serde_reads_it(
            number in r"(0|[1-9][0-9]{0,20})(\.[0-9]{1,12})?([eE]-?[0-9])?",
            field in prop::sample::select(&["ttft_seconds", "slo_target", "input_tokens", "status"]),
        ) {
            let line = LEAST.replace('}', &format!(r#","{field}":{number}}}"#));
            let by_serde = serde_json::from_str::<Record>(&line).ok();
            let found = scanned(&mut Scanner::default(), &line);
            prop_assert!(found == by_serde || found.is_none() && number.len() > MAX_DIGITS);
        }

        #[test]
        fn a_changed_line_is_refused_or_read_as_serde_reads_it(
            line in prop::sample::select(STORED.lines().collect::<Vec<_>>()),
            at: prop::sample::Index,
            removed in 0..3usize,
            added in r#"[a-z1-9"\\{},: .é-]{0,2}"#,
        ) {
            let (mut scanner, mut digest) = (Scanner::default(), Digest::default());
            let before = scanned(&mut scanner, line).unwrap();
            let at = 1 + at.index(line.len() - 4);
            let changed = format!("{}{added}{}", &line[..at], &line[at + removed..]);
            if let Some(found) = scanned(&mut scanner, &changed) {
                prop_assert_eq!(Some(found.clone()), serde_json::from_str(&changed).ok());
                let is_same = fingerprint(&found, &mut digest) == fingerprint(&before, &mut digest);
                // A label without a value is as good as none.
                let [found, before] = [found, before].map(|mut record| {
                    record.labels.iter_mut().for_each(|it| it.retain(|_, value| value.is_some()));
                    record
                });
                prop_assert_eq!(is_same, found == before);
            }
        }
    }
}

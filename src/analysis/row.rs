//! The compact form in which a finished request is kept for analysis.

mod log;

use std::collections::HashMap;
use std::hash::Hash;
use std::ops::Index;
use std::sync::Arc;

use jiff::Timestamp;
use strum::VariantArray;

use crate::meter::record::{
    Api, Operation, Outcome, Purpose, Record, Seconds, TokenSource, Verdict,
};
pub use log::{ClassCriteria, InputSummary, Log, UpstreamLog};

/// The figures of one request. A report keeps every row, so this type's size decides its memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Row {
    pub arrival: Micros,
    /// Seconds from the arrival to the end, whatever the outcome.
    pub elapsed: f32,
    /// Seconds that a stream waited for its first output, even if none came.
    pub waited: f32,
    pub ttft: OptionalF32,
    pub tpot: OptionalF32,
    pub duration: OptionalF32,
    pub max_gap: OptionalF32,
    pub input: OptionalF32,
    pub cached_input: OptionalF32,
    pub output: OptionalF32,
    pub reasoning: OptionalF32,
    /// The request's own limit on each choice.
    pub max_output: OptionalF32,
    pub request_bytes: OptionalF32,
    pub ids: NameIds,
    /// The other requests that were open at its arrival, or `u16::MAX` if the log does not say.
    in_flight: u16,
    pub operation: Option<Operation>,
    pub purpose: Option<Purpose>,
    pub outcome: Outcome,
    pub verdict: Verdict,
    pub streamed: bool,
    origins: Origins,
}

const _: () = assert!(size_of::<Row>() == 72);

impl Row {
    pub fn new(record: &Record, verdict: Verdict, ids: NameIds) -> Self {
        let seconds = |seconds: Option<Seconds>| OptionalF32::new(seconds.map(f64::from));
        let count = |count: Option<u64>| OptionalF32::new(count.map(|count| count as f64));
        let streamed = record.streamed.unwrap_or(record.ttft_seconds.is_some());
        let waited = record.ttft_seconds.or(streamed.then_some(record.elapsed_seconds));
        Self {
            arrival: record.time.into(),
            elapsed: f64::from(record.elapsed_seconds) as f32,
            waited: waited.map_or(0.0, f64::from) as f32,
            ttft: seconds(record.ttft_seconds),
            tpot: seconds(record.tpot_seconds),
            duration: seconds(record.duration_seconds),
            max_gap: seconds(record.max_gap_seconds),
            input: count(record.input_tokens),
            cached_input: count(record.cached_input_tokens),
            output: count(record.output_tokens),
            reasoning: count(record.reasoning_tokens),
            max_output: count(record.max_output_tokens),
            request_bytes: count(record.request_bytes),
            ids,
            operation: record.operation,
            purpose: record.purpose,
            outcome: record.outcome,
            verdict,
            in_flight: (record.in_flight_at_start)
                .map_or(u16::MAX, |count| count.min(u64::from(u16::MAX - 1)) as u16),
            streamed,
            origins: Origins::new(record, verdict),
        }
    }

    pub fn in_flight_at_start(&self) -> Option<u16> {
        (self.in_flight < u16::MAX).then_some(self.in_flight)
    }

    pub fn input_source(&self) -> Option<TokenSource> {
        self.origins.source(Origins::INPUT)
    }

    pub fn output_source(&self) -> Option<TokenSource> {
        self.origins.source(Origins::OUTPUT)
    }

    /// Whether `verdict` differs from the one in the log.
    pub fn is_verdict_changed(&self) -> bool {
        self.origins.0 >> Origins::CHANGED & 1 != 0
    }

    /// Whether the work was audio, images or the like, whose tokens are not those of a text model.
    pub fn is_media(&self) -> bool {
        self.origins.0 >> Origins::MEDIA != 0
    }

    /// Whether it asked for text. A record without an operation is taken to have done so.
    pub fn is_text(&self) -> bool {
        matches!(self.operation, None | Some(Operation::Chat | Operation::Completion))
            && !self.is_media()
    }

    pub fn end(&self) -> Micros {
        self.arrival.plus(self.elapsed.into())
    }

    pub fn is_completed(&self) -> bool {
        self.outcome == Outcome::Completed
    }

    pub fn is_good(&self) -> bool {
        self.verdict == Verdict::Good
    }

    pub fn is_judged(&self) -> bool {
        self.verdict != Verdict::Excluded
    }
}

/// Each instance's rows, which must be next to each other.
pub fn by_instance(rows: &[Row]) -> impl Iterator<Item = &[Row]> {
    rows.chunk_by(|a, b| a.ids.instance == b.ids.instance)
}

/// Where a row's token counts and its verdict came from.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Origins(u8);

const _: () = assert!(TokenSource::VARIANTS.len() <= Origins::NO_SOURCE as usize);

impl Origins {
    // These give each part's lowest bit. A source takes three bits, and each flag takes one.
    const INPUT: u8 = 0;
    const OUTPUT: u8 = 3;
    const CHANGED: u8 = 6;
    const MEDIA: u8 = 7;
    /// Any other value of a source's three bits is an index into `TokenSource::VARIANTS`.
    const NO_SOURCE: u8 = 0b111;

    fn new(record: &Record, verdict: Verdict) -> Self {
        let bits = |source: Option<TokenSource>| source.map_or(Self::NO_SOURCE, |it| it as u8);
        // The Realtime API logs its requests as chats, but their tokens are mostly audio.
        let is_media = record.operation.is_some_and(|it| !it.is_countable())
            || record.api.as_deref() == Some(Api::OpenaiRealtime.log_word());
        Self(
            bits(record.input_tokens_source) << Self::INPUT
                | bits(record.output_tokens_source) << Self::OUTPUT
                | u8::from(verdict != record.verdict) << Self::CHANGED
                | u8::from(is_media) << Self::MEDIA,
        )
    }

    fn source(self, lowest_bit: u8) -> Option<TokenSource> {
        TokenSource::VARIANTS.get(usize::from(self.0 >> lowest_bit & Self::NO_SOURCE)).copied()
    }
}

/// A request's numbers in the [`Table`]s that are kept beside the rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct NameIds {
    pub instance: u16,
    pub class: u16,
    pub group: u16,
    pub profile: u16,
}

/// Who sent a request, and what answered it. The default stands for "not known".
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Profile {
    pub model: Option<String>,
    /// The labels that have a value, sorted by name.
    pub labels: Vec<(Arc<str>, String)>,
    pub engine_version: Option<String>,
}

impl From<&Record> for Profile {
    fn from(record: &Record) -> Self {
        let labels = record.labels.iter().flatten();
        Self {
            model: record.model.clone(),
            labels: labels
                .filter_map(|(name, value)| Some((name.clone(), value.clone()?)))
                .collect(),
            engine_version: record.engine_version.as_deref().map(Into::into),
        }
    }
}

/// Gives each distinct value a small number, so that a row need not hold strings.
#[derive(Clone, Debug)]
pub struct Table<T> {
    numbers: HashMap<T, u16>,
    values: Vec<T>,
    limit: u16,
    has_overflowed: bool,
}

impl<T: Clone + Ord + Hash> Table<T> {
    pub fn new(limit: u16) -> Self {
        Self { numbers: HashMap::new(), values: Vec::new(), limit, has_overflowed: false }
    }

    /// The value's number. Once the table is full, every new value counts as `other`, which must
    /// be the same in each call.
    pub fn number(&mut self, value: T, other: impl FnOnce() -> T) -> u16 {
        let fits = self.values.len() < self.limit.into() || self.numbers.contains_key(&value);
        self.has_overflowed |= !fits;
        *self.numbers.entry(if fits { value } else { other() }).or_insert_with_key(|value| {
            self.values.push(value.clone());
            (self.values.len() - 1) as u16
        })
    }

    /// Numbers the values anew, in their own order. Returns the new number for each old one.
    pub fn sort(&mut self) -> Vec<u16> {
        self.values.sort_unstable();
        let mut renumbered = vec![0; self.values.len()];
        for (new, value) in (0..=u16::MAX).zip(&self.values) {
            if let Some(number) = self.numbers.get_mut(value) {
                renumbered[usize::from(std::mem::replace(number, new))] = new;
            }
        }
        renumbered
    }

    /// The values, in the order of their numbers.
    pub fn values(&self) -> &[T] {
        &self.values
    }

    pub fn has_overflowed(&self) -> bool {
        self.has_overflowed
    }
}

impl<T> Index<u16> for Table<T> {
    type Output = T;

    fn index(&self, number: u16) -> &T {
        &self.values[usize::from(number)]
    }
}

/// An `Option<f32>` in four bytes, for values that are never negative.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OptionalF32(f32);

impl OptionalF32 {
    fn new(value: Option<f64>) -> Self {
        // A negative value stands for `None`.
        Self(value.unwrap_or(-1.0) as f32)
    }

    pub fn get(self) -> Option<f32> {
        (self.0 >= 0.0).then_some(self.0)
    }

    pub fn or_zero(self) -> f64 {
        self.0.max(0.0).into()
    }
}

/// Microseconds since 1970.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Micros(pub i64);

impl Micros {
    pub fn plus(self, seconds: f64) -> Self {
        Self(self.0.saturating_add((seconds * 1e6).round() as i64))
    }

    pub fn seconds_since(self, earlier: Self) -> f64 {
        self.0.saturating_sub(earlier.0) as f64 / 1e6
    }

    pub fn timestamp(self) -> Timestamp {
        Timestamp::from_microsecond(self.0).unwrap_or(Timestamp::MAX)
    }
}

impl From<Timestamp> for Micros {
    fn from(time: Timestamp) -> Self {
        Self(time.as_microsecond())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_row_gives_back_what_it_packs() {
        let unpack = |fields: Value, verdict| {
            let mut record = json!({
                "v": 1, "time": "2026-01-05T00:00:00Z", "upstream": "a",
                "outcome": "completed", "verdict": "good", "elapsed_seconds": 1,
            });
            record.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
            let row = Row::new(&serde_json::from_value(record).unwrap(), verdict, <_>::default());
            let sources = [row.input_source(), row.output_source()];
            (sources, row.in_flight_at_start(), row.is_verdict_changed(), row.is_media())
        };
        assert_eq!(unpack(json!({}), Verdict::Good), ([None; 2], None, false, false));
        let image = json!({"operation": "image"});
        assert_eq!(unpack(image, Verdict::Good), ([None; 2], None, false, true));
        let full = json!({
            "input_tokens_source": "tokenizer", "output_tokens_source": "estimate",
            "in_flight_at_start": 100_000,
        });
        let sources = [TokenSource::Tokenizer, TokenSource::Estimate].map(Some);
        assert_eq!(unpack(full, Verdict::Stalled), (sources, Some(65_534), true, false));
    }

    #[test]
    fn a_full_table_keeps_its_values_and_lumps_the_new_ones() {
        let mut table = Table::new(2);
        let numbers = ["z", "a", "b", "z", "c"].map(|name| table.number(name, || "other"));
        assert_eq!((numbers, table.has_overflowed()), ([0, 1, 2, 0, 2], true));
        assert_eq!(table.sort(), [2, 0, 1]);
        assert_eq!(table.values(), ["a", "other", "z"]);
        assert_eq!(table.number("z", || "other"), 2);
    }
}

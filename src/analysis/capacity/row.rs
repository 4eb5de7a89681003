//! The compact form in which a finished request is kept for analysis.

use jiff::Timestamp;
use strum::VariantArray;

use crate::meter::record::{Api, Outcome, Record, Seconds, TokenSource, Verdict};

/// A row holds the figures of one request. A report keeps every row in memory, so the size of this
/// type decides how much memory it needs.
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
    pub input: OptionalF32,
    pub cached_input: OptionalF32,
    pub output: OptionalF32,
    pub reasoning: OptionalF32,
    pub ids: NameIds,
    /// The other requests that were open at its arrival, or `u16::MAX` if the log does not say.
    in_flight: u16,
    pub outcome: Outcome,
    pub verdict: Verdict,
    pub streamed: bool,
    origins: Origins,
}

const _: () = assert!(size_of::<Row>() == 56);

impl Row {
    pub fn new(record: &Record, verdict: Verdict, ids: NameIds) -> Self {
        let seconds = |seconds: Option<Seconds>| OptionalF32::new(seconds.map(f64::from));
        let tokens = |tokens: Option<u64>| OptionalF32::new(tokens.map(|tokens| tokens as f64));
        let streamed = record.streamed.unwrap_or(record.ttft_seconds.is_some());
        let waited = record.ttft_seconds.or(streamed.then_some(record.elapsed_seconds));
        Self {
            arrival: record.time.into(),
            elapsed: f64::from(record.elapsed_seconds) as f32,
            waited: waited.map_or(0.0, f64::from) as f32,
            ttft: seconds(record.ttft_seconds),
            tpot: seconds(record.tpot_seconds),
            duration: seconds(record.duration_seconds),
            input: tokens(record.input_tokens),
            cached_input: tokens(record.cached_input_tokens),
            output: tokens(record.output_tokens),
            reasoning: tokens(record.reasoning_tokens),
            ids,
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

/// This byte says where a row's token counts and its verdict came from.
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

/// These numbers stand for a request's instance, class and group. The names are kept elsewhere.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct NameIds {
    pub instance: u16,
    pub class: u16,
    pub group: u16,
}

/// This is an `Option<f32>` in four bytes, for values that are never negative.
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

/// A moment is kept as microseconds since 1970.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Micros(i64);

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

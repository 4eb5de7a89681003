//! What a server tells about a request's time, on its own clock.

use std::time::Duration;

use enum_map::{Enum, EnumMap};

use super::headers::{parameter, split_outside_quotes};

/// The parts of a request's time that a server can report.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enum)]
pub enum Timing {
    /// The wait before the engine first worked on the request.
    Queue,
    /// From then to the first token.
    Prefill,
    /// From the first token to the last.
    Decode,
    /// From the request's arrival to the first token.
    UntilFirstToken,
    /// From the request's arrival to the last token.
    UntilLastToken,
}

/// The unit in which a server gives a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimeUnit {
    Seconds,
    Milliseconds,
    Nanoseconds,
}

impl TimeUnit {
    /// Reads a number in this unit. Returns `None` unless a request can have taken that long.
    fn parse(self, number: &[u8]) -> Option<Duration> {
        let number: f64 = str::from_utf8(number).ok()?.parse().ok()?;
        let nanoseconds = match self {
            Self::Seconds => number * 1e9,
            Self::Milliseconds => number * 1e6,
            Self::Nanoseconds => number,
        };
        let is_possible = (0.0..=MAX_TIME.as_nanos() as f64).contains(&nanoseconds);
        is_possible.then(|| Duration::from_nanos(nanoseconds.round() as u64))
    }
}

/// Holds the latest figure that the server gave for each timing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ServerTimes(EnumMap<Timing, Option<Duration>>);

impl ServerTimes {
    /// Reads the times in a response's headers, whose names are in lower case.
    pub fn in_headers<'a>(
        headers: impl Iterator<Item = (&'a str, &'a [u8])>,
        generates: bool,
    ) -> Self {
        let mut times = Self::default();
        for (name, value) in headers {
            let (timing, unit) = match name {
                "x-queue-time" => (Timing::Queue, TimeUnit::Milliseconds),
                // This is TEI's one forward pass. On TGI it is prefill and decode together.
                "x-inference-time" if !generates => (Timing::Prefill, TimeUnit::Milliseconds),
                "fireworks-prefill-queue-duration" => (Timing::Queue, TimeUnit::Seconds),
                "fireworks-prefill-duration" => (Timing::Prefill, TimeUnit::Seconds),
                "fireworks-generation-duration" => (Timing::Decode, TimeUnit::Seconds),
                "server-timing" => {
                    times.read_server_timing(value);
                    continue;
                }
                _ => continue,
            };
            times.report(timing, unit, value);
        }
        // TensorRT-LLM starts every timing at the arrival. In a body this difference would be a
        // guess, since SGLang's first token also waits for the tokenizer.
        times.0[Timing::Prefill] =
            times.prefill().or(times.between(Timing::Queue, Timing::UntilFirstToken));
        times
    }

    pub fn queue(&self) -> Option<Duration> {
        self.0[Timing::Queue]
    }

    pub fn prefill(&self) -> Option<Duration> {
        self.0[Timing::Prefill]
    }

    pub fn decode(&self) -> Option<Duration> {
        self.0[Timing::Decode].or(self.between(Timing::UntilFirstToken, Timing::UntilLastToken))
    }

    pub fn is_empty(&self) -> bool {
        self.0.values().all(Option::is_none)
    }

    /// Takes over each figure that `newer` has.
    pub fn update(&mut self, newer: &Self) {
        for (timing, time) in newer.0 {
            self.0[timing] = time.or(self.0[timing]);
        }
    }

    /// Takes a figure from a response. One that is no time is passed over.
    pub(super) fn report(&mut self, timing: Timing, unit: TimeUnit, number: &[u8]) {
        self.0[timing] = unit.parse(number).or(self.0[timing]);
    }

    /// The time from the end of one timing to the end of another, if both start at the arrival.
    fn between(&self, shorter: Timing, longer: Timing) -> Option<Duration> {
        self.0[longer]?.checked_sub(self.0[shorter]?)
    }

    /// Reads TensorRT-LLM's entries in a `Server-Timing` header, such as `server_queue;dur=1.5`.
    fn read_server_timing(&mut self, header: &[u8]) {
        for entry in split_outside_quotes(header, b',') {
            let timing = match split_outside_quotes(entry, b';').next() {
                Some(b"server_queue") => Timing::Queue,
                Some(b"server_ttft") => Timing::UntilFirstToken,
                Some(b"server_e2e") => Timing::UntilLastToken,
                _ => continue,
            };
            if let Some(number) = parameter(entry, "dur") {
                self.report(timing, TimeUnit::Milliseconds, number);
            }
        }
    }
}

/// A longer time is a timestamp or a mistake, and would spoil a histogram's sum for good.
const MAX_TIME: Duration = Duration::from_hours(7 * 24);

//! The counts and times that servers report, and the arithmetic that gives them one meaning.

use std::time::Duration;

use enum_map::{Enum, EnumMap};

use super::{parameter, split_outside_quotes};

/// What a reported number counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enum)]
pub enum Counter {
    /// The prompt, with its cached part.
    Input,
    /// The prompt, without its cached part.
    UncachedInput,
    CachedInput,
    /// Input that is reported beside the prompt: cache writes and the prompts of server-side tools.
    ExtraInput,
    /// The output, with reasoning.
    Output,
    /// The output, without the reasoning that is reported beside it.
    VisibleOutput,
    Reasoning,
    /// The output since the previous event. Every other counter is a running total.
    OutputStep,
    /// The input and the output together.
    Total,
}

/// The latest value of each counter. A server may revise a value, even downward.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage(EnumMap<Counter, Option<u32>>);

impl Usage {
    /// Takes over each count that `newer` has.
    pub fn update(&mut self, newer: &Self) {
        for (counter, count) in newer.without_zero_input().0 {
            let known = &mut self.0[counter];
            *known = match (counter, *known, count) {
                (Counter::OutputStep, Some(steps), Some(step)) => Some(steps.saturating_add(step)),
                _ => count.or(*known),
            };
        }
    }

    /// The counts of a choice whose output another choice's counts include.
    pub fn without_output(mut self) -> Self {
        for counter in [Counter::VisibleOutput, Counter::Reasoning, Counter::Total] {
            self.set(counter, None);
        }
        self.set(Counter::Output, Some(0));
        self
    }

    /// Drops a whole input of zero. No prompt is empty, so that is only a placeholder.
    pub(super) fn without_zero_input(mut self) -> Self {
        use Counter::*;
        if self.input() == Some(0) {
            for counter in [Input, UncachedInput, CachedInput, ExtraInput] {
                self.set(counter, None);
            }
        }
        self
    }

    /// Adds the counts of another part of the same request.
    pub(super) fn add(&mut self, part: &Self) {
        for (sum, count) in self.0.values_mut().zip(part.0.values()) {
            if let Some(count) = count {
                *sum = Some(count.saturating_add(sum.unwrap_or(0)));
            }
        }
    }

    /// The whole prompt, cached part included.
    pub fn input(&self) -> Option<u64> {
        let in_parts = || Some(self.get(Counter::UncachedInput)? + self.cached().unwrap_or(0));
        let prompt = self.get(Counter::Input).or_else(in_parts)?;
        Some(prompt + self.get(Counter::ExtraInput).unwrap_or(0))
    }

    pub fn cached(&self) -> Option<u64> {
        self.get(Counter::CachedInput)
    }

    /// All that was generated, reasoning included.
    pub fn output(&self) -> Option<u64> {
        let reasoning = self.reasoning().unwrap_or(0);
        let Some(output) = self.get(Counter::Output).or(self.get(Counter::OutputStep)) else {
            return self
                .get(Counter::VisibleOutput)
                .map(|visible| visible + reasoning)
                .or(self.reasoning());
        };
        // Some imitations of OpenAI leave reasoning out of the output count,
        // which shows only in their total.
        let with_reasoning = self.input().map(|input| input + output + reasoning);
        let left_out = with_reasoning.is_some() && with_reasoning == self.get(Counter::Total);
        Some(if left_out { output + reasoning } else { output })
    }

    pub fn reasoning(&self) -> Option<u64> {
        self.get(Counter::Reasoning)
    }

    /// Whether nothing was reported. Counts that are all zero are only a placeholder.
    pub fn is_empty(&self) -> bool {
        self.0.values().all(|count| count.unwrap_or(0) == 0)
    }

    pub(super) fn get(&self, counter: Counter) -> Option<u64> {
        self.0[counter].map(u64::from)
    }

    /// Takes a number from a document. One that spells a counter in two ways may leave either at
    /// zero, so the larger counts.
    pub(super) fn report(&mut self, counter: Counter, count: Option<u32>) {
        let known = &mut self.0[counter];
        *known = match (counter, *known, count) {
            (Counter::OutputStep, Some(steps), Some(step)) => Some(steps.saturating_add(step)),
            _ => count.max(*known),
        };
    }

    /// Takes a number that counts one of several choices, which share their prompt.
    pub(super) fn report_for_choice(&mut self, counter: Counter, count: Option<u32>) {
        match (counter, self.0[counter], count) {
            (Counter::Total, ..) => {}
            (Counter::Output | Counter::Reasoning, Some(sum), Some(count)) => {
                self.set(counter, Some(sum.saturating_add(count)));
            }
            _ => self.report(counter, count),
        }
    }

    pub(super) fn set(&mut self, counter: Counter, count: Option<u32>) {
        self.0[counter] = count;
    }

    /// Sets `counter` from `other`, unless it has a value of its own.
    pub(super) fn fall_back(&mut self, counter: Counter, other: Counter) {
        self.set(counter, self.0[counter].or(self.0[other]));
    }
}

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

/// The latest figure that the server gave for each timing.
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
                // TEI's one forward pass. On TGI it is prefill and decode together.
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

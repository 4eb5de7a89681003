//! What the forecast knows of a request: its lengths, its deadlines, and changes to try on it.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use crate::analysis::row::{Micros, Row};
use crate::meter::record::Outcome;
use crate::meter::slo::Objectives;

/// A request that was answered, or turned away. Times are in seconds, and lengths in tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Request {
    /// Counted from 1970.
    pub arrival: f64,
    pub ttft: Option<f32>,
    pub duration: f32,
    pub input: u32,
    pub cached_input: u32,
    pub is_cache_reported: bool,
    pub output: u32,
    pub streamed: bool,
    /// The index of its class's [`Goal`].
    pub class: u16,
    /// Of such a request, only the arrival is known.
    pub is_turned_away: bool,
}

impl Request {
    /// Returns `None` unless the request made text, has its counts, and is no probe.
    pub fn from_row(row: &Row) -> Option<Self> {
        let request = Self {
            arrival: row.arrival.seconds_since(Micros(0)),
            ttft: row.ttft.get(),
            duration: row.duration.get()?,
            streamed: row.streamed,
            class: row.ids.class,
            ..Self::lengths_of(row)?
        };
        (request.output > 0 && !is_probe(row)).then_some(request)
    }

    /// Returns `None` unless the request missed because it was refused, or waited in vain.
    pub fn turned_away(row: &Row) -> Option<Self> {
        let is_unserved = row.output.or_zero() == 0.0
            && matches!(row.outcome, Outcome::Rejected | Outcome::Abandoned | Outcome::Timeout);
        (is_unserved && row.verdict.is_miss() && row.is_text()).then(|| Self {
            arrival: row.arrival.seconds_since(Micros(0)),
            is_turned_away: true,
            ..Self::default()
        })
    }

    /// The lengths alone, which an embedding has too.
    pub(super) fn lengths_of(row: &Row) -> Option<Self> {
        let request = Self {
            input: row.input.get()? as u32,
            cached_input: row.cached_input.or_zero() as u32,
            is_cache_reported: row.cached_input.get().is_some(),
            output: row.output.or_zero() as u32,
            ..Self::default()
        };
        (request.input > 0 && !row.is_media()).then_some(request)
    }

    pub fn work(&self) -> Work {
        let (input, prompt) = (f64::from(self.input), f64::from(self.uncached_input().max(1)));
        Work {
            prompt,
            pairs: prompt * (input - prompt / 2.0).max(0.0),
            steps: self.output.saturating_sub(1),
            size: input + f64::from(self.output) / 2.0,
        }
    }

    fn uncached_input(&self) -> u32 {
        self.input.saturating_sub(self.cached_input)
    }
}

/// Whether a request is small enough to be a health check, which comes at its own pace.
pub fn is_probe(row: &Row) -> bool {
    let is_within = |count: Option<f32>, most| count.is_some_and(|count| count <= most);
    !row.streamed && is_within(row.input.get(), 100.0) && is_within(row.output.get(), 16.0)
}

/// What a request asks of a batching server.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    /// The tokens to prefill.
    pub prompt: f64,
    /// Attention's work: each token to prefill, times the tokens before it.
    pub pairs: f64,
    /// The steps after the one that gives its first token.
    pub steps: u32,
    /// The tokens of context that each of those steps reads, on average.
    pub size: f64,
}

/// The part of a request's context that others hold in the KV cache anyway.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Shared {
    /// Most of a cached prefix of this length, such as a system prompt.
    Prefix(u32),
    AllCached,
    AllInput,
}

impl Shared {
    /// Takes the commonest count of cached tokens for the prefix, if a twentieth of the requests
    /// have it.
    pub(super) fn find(requests: &[Request]) -> Self {
        let mut counts: Vec<_> = requests.iter().map(|request| request.cached_input).collect();
        counts.retain(|&count| count > 0);
        counts.sort_unstable();
        let commonest = counts.chunk_by(u32::eq).max_by_key(|same| same.len());
        Self::Prefix(commonest.filter(|it| 20 * it.len() >= requests.len()).map_or(0, |it| it[0]))
    }

    /// The tokens that a request adds to the KV cache.
    pub(super) fn room(self, request: &Request) -> f64 {
        let cached = request.cached_input.min(request.input);
        let shared = match self {
            // Prefixes of one length may differ, so each request still counts a tenth.
            Self::Prefix(prefix) => 0.9 * f64::from(cached.min(prefix)),
            Self::AllCached => cached.into(),
            Self::AllInput => request.input.into(),
        };
        request.work().size - shared
    }
}

/// What a class promises.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Goal {
    /// `None` if they are not known, as in a log that does not hold them.
    pub objectives: Option<Objectives>,
    pub target: f64,
}

impl Goal {
    /// The model has no stalls, so `max_gap` is left out.
    pub(super) fn deadlines(&self, request: &Request) -> Deadlines {
        let seconds = |bound: Option<Duration>| bound.map_or(f64::INFINITY, |it| it.as_secs_f64());
        let objectives = self.objectives.unwrap_or_default();
        let ttft = seconds(objectives.ttft_bound(request.uncached_input().into()));
        let decoding = seconds(objectives.decoding_bound(request.output.into()));
        let allowance = 1.0 - self.target;
        if request.streamed {
            return Deadlines { ttft, decoding, total: seconds(objectives.e2e), allowance };
        }
        let total = objectives.e2e.map_or(ttft + decoding, |e2e| e2e.as_secs_f64());
        Deadlines { ttft: f64::INFINITY, decoding: f64::INFINITY, total, allowance }
    }
}

/// The most seconds that the parts of one request may take. A search judges about a million
/// answers, so they are worked out once.
#[derive(Clone, Copy, Debug)]
pub(super) struct Deadlines {
    pub ttft: f64,
    /// From the first token to the last.
    decoding: f64,
    total: f64,
    /// What this request adds to the number of misses that the targets allow.
    pub allowance: f64,
}

impl Deadlines {
    pub fn miss(&self, ttft: f64, decoding: f64) -> Option<Miss> {
        if ttft > self.ttft {
            Some(Miss::LateStart)
        } else if decoding > self.decoding {
            Some(Miss::SlowTokens)
        } else if ttft + decoding <= self.total {
            None
        } else if ttft > decoding {
            Some(Miss::LateStart)
        } else {
            Some(Miss::SlowTokens)
        }
    }
}

/// The part of a request that is to blame for its miss.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Miss {
    LateStart,
    SlowTokens,
}

/// One change to every request, written as `input=2x`, `output=0.5x` or `cached=50%`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WhatIf {
    /// Multiplies the input, and its cached part with it.
    Input(f64),
    Output(f64),
    /// Sets the share of each input that is cached.
    Cached(f64),
}

impl WhatIf {
    pub(super) fn apply(self, request: Request) -> Request {
        match self {
            Self::Input(factor) => Request {
                input: scaled(request.input, factor).max(1),
                cached_input: scaled(request.cached_input, factor),
                ..request
            },
            Self::Output(factor) => {
                Request { output: scaled(request.output, factor).max(1), ..request }
            }
            Self::Cached(share) => Request {
                cached_input: scaled(request.input, share),
                is_cache_reported: true,
                ..request
            },
        }
    }

    pub(super) fn apply_to_prefix(self, shared: Shared) -> Shared {
        match (self, shared) {
            (Self::Input(factor), Shared::Prefix(prefix)) => Shared::Prefix(scaled(prefix, factor)),
            _ => shared,
        }
    }
}

impl FromStr for WhatIf {
    type Err = InvalidWhatIf;

    fn from_str(text: &str) -> Result<Self, InvalidWhatIf> {
        let (key, value) = text.split_once('=').ok_or(InvalidWhatIf)?;
        let number = |unit, range: RangeInclusive<f64>| {
            let number = value.strip_suffix(unit).and_then(|digits| digits.parse().ok());
            number.filter(|number| range.contains(number)).ok_or(InvalidWhatIf)
        };
        match key {
            "input" => number('x', 0.01..=100.0).map(Self::Input),
            "output" => number('x', 0.01..=100.0).map(Self::Output),
            "cached" => number('%', 0.0..=100.0).map(|percent| Self::Cached(percent / 100.0)),
            _ => Err(InvalidWhatIf),
        }
    }
}

impl fmt::Display for WhatIf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Input(factor) => write!(f, "input={factor}x"),
            Self::Output(factor) => write!(f, "output={factor}x"),
            Self::Cached(share) => write!(f, "cached={}%", (100.0 * share) as f32),
        }
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("write input=2x or output=2x (0.01x to 100x), or cached=50% (0% to 100%)")]
pub struct InvalidWhatIf;

fn scaled(tokens: u32, factor: f64) -> u32 {
    (f64::from(tokens) * factor).round() as u32
}

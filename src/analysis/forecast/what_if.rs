//! Changes to the requests' lengths, for a forecast of traffic that has not come yet.

use std::fmt;
use std::str::FromStr;

use super::request::Request;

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
        let scaled = |tokens: u32, factor: f64| (f64::from(tokens) * factor).round() as u32;
        match self {
            Self::Input(factor) => Request {
                input: scaled(request.input, factor).max(1),
                cached_input: scaled(request.cached_input, factor),
                ..request
            },
            Self::Output(factor) => {
                Request { output: scaled(request.output, factor).max(1), ..request }
            }
            Self::Cached(share) => {
                Request { cached_input: scaled(request.input, share), ..request }
            }
        }
    }
}

impl FromStr for WhatIf {
    type Err = InvalidWhatIf;

    fn from_str(text: &str) -> Result<Self, InvalidWhatIf> {
        let (key, value) = text.split_once('=').ok_or(InvalidWhatIf)?;
        let number = |unit, range: std::ops::RangeInclusive<f64>| {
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

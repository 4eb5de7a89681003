//! Why a comparison may have no finding, and what to do then.

use serde::Serialize;

/// This is the reason why a comparison has no finding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Unknown {
    TooFewStreams,
    LoadsDiffer,
    TooClose,
}

impl Unknown {
    /// Says what is wrong and what to do about it.
    pub fn advice(self) -> &'static str {
        match self {
            Self::TooFewStreams => {
                "Only streams show how fast a server runs, so collect well over 100 streamed \
                 answers of 8 tokens or more on each side."
            }
            Self::LoadsDiffer => {
                "The two sides hardly ever ran at the same load with prompts of the same length, \
                 so give their replicas a like share of the traffic, or compare longer logs."
            }
            Self::TooClose => {
                "An interval lies across the threshold, so collect more traffic, or choose \
                 another threshold with --fail-above."
            }
        }
    }
}

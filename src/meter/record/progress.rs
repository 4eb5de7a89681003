//! What has been measured of a request so far.

use std::time::Duration;

use super::enums::{TokenSource, Verdict};

/// A number of tokens, and who counted them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Count {
    pub tokens: u64,
    pub source: TokenSource,
}

/// What is known of a request while it is open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// How long the next output has been awaited, not counting time spent waiting for the client.
    pub silence: Duration,
    pub ttft: Option<Duration>,
    pub time_to_first_answer: Option<Duration>,
    pub output_tokens: u64,
    pub verdict: Option<Verdict>,
}

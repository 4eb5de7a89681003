//! Turns the clock's instants into the meter's moments.

use std::time::{Duration, Instant};

use crate::base::pause::running_time;
use crate::meter::{ClientWait, Moment};

/// Times a request or a WebSocket from its start, with and without the tap's pauses.
pub(super) struct Stopwatch {
    pub(super) start: Instant,
    /// The start on the running clock, which leaves the tap's pauses out.
    running_start: Instant,
}

impl Stopwatch {
    pub(super) fn new(start: Instant) -> Self {
        Self { start, running_start: running_time(start) }
    }

    /// The time since the start, with the tap's pauses.
    pub(super) fn elapsed(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.start)
    }

    /// The time since the start, without the tap's pauses.
    pub(super) fn running_for(&self, now: Instant) -> Duration {
        running_time(now).saturating_duration_since(self.running_start)
    }

    pub(super) fn moment(&self, waits: &ClientWait, now: Instant) -> Moment {
        let elapsed = self.elapsed(now);
        waits.moment(self.running_for(now).min(elapsed)).with_pauses_until(elapsed)
    }
}

//! Tells whether a timeout or a miss can be true, however fast or busy the machine is.
//!
//! The tap cannot have seen a token before the upstream wrote it, or after the client read it. So
//! the rig knows the longest silence that the tap can have seen, and takes the pauses off it.

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::time::Instant;

/// The tap's timeouts and objectives. The upstream keeps them all, and a pause breaks them.
#[derive(Clone, Copy)]
pub struct Limits {
    /// The time between two tokens.
    pub gap: Duration,
}

impl Limits {
    pub fn for_clients(clients: u32) -> Self {
        let millis = u64::from(clients) * 1_000 / EVENTS_PER_SECOND;
        Self { gap: Duration::from_millis(millis.max(20)) }
    }

    /// Serves for every timeout, for `ttft` and for `max_gap`.
    pub fn silence(self) -> Duration {
        self.gap + Duration::from_secs(2)
    }

    pub fn tpot(self) -> Duration {
        self.gap + Duration::from_secs(1)
    }

    pub fn may_time_out(self, longest_wait: Duration) -> bool {
        longest_wait + PAUSE_ERROR >= self.silence()
    }

    /// TPOT is a mean of gaps, and so it is no longer than the longest.
    pub fn may_miss_tpot(self, longest_wait: Duration) -> bool {
        longest_wait + PAUSE_ERROR >= self.tpot()
    }
}

/// The times during which the tap was stopped.
#[derive(Default)]
pub struct Pauses(Mutex<Vec<Pause>>);

impl Pauses {
    pub fn begin(&self) {
        self.lock().push(Pause { start: Instant::now(), end: None });
    }

    pub fn end(&self) {
        if let Some(pause) = self.lock().last_mut() {
            pause.end = Some(Instant::now());
        }
    }

    /// For how much of `span` the tap was stopped.
    pub fn within(&self, span: &Range<Instant>) -> Duration {
        let overlap = |pause: &Pause| {
            let end = pause.end.unwrap_or(span.end).min(span.end);
            end.saturating_duration_since(pause.start.max(span.start))
        };
        self.lock().iter().map(overlap).sum()
    }

    /// For how much of `span` the tap ran.
    pub fn running_time(&self, span: Range<Instant>) -> Duration {
        span.end.saturating_duration_since(span.start).saturating_sub(self.within(&span))
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Pause>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Pause {
    start: Instant,
    end: Option<Instant>,
}

/// A stopwatch finds the longest that a running tap can have waited during one request.
pub struct Stopwatch<'a> {
    pauses: &'a Pauses,
    /// When the request began, or the latest token was written.
    since: Instant,
    longest: Duration,
}

impl<'a> Stopwatch<'a> {
    pub fn start(pauses: &'a Pauses) -> Self {
        Self { pauses, since: Instant::now(), longest: Duration::ZERO }
    }

    /// Notes a token that is read now, and was written `delay` ago.
    pub fn token(&mut self, delay: Duration) {
        let now = Instant::now();
        self.longest = self.longest.max(self.pauses.running_time(self.since..now));
        self.since = now - delay;
    }

    pub fn stop(self) -> Duration {
        self.longest.max(self.pauses.running_time(self.since..Instant::now()))
    }
}

pub const PAUSE: Duration = Duration::from_secs(3);

/// The tap learns of a pause from a timer that is late, and so may take it for this much shorter.
const PAUSE_ERROR: Duration = Duration::from_millis(500);

/// The total for all paced streams. It is low, since a soak should leave the machine usable.
const EVENTS_PER_SECOND: u64 = 1_500;

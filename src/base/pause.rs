//! Notices when the tap itself does not run, as in a throttled container or a stopped process.
//!
//! Such time is nobody else's fault, so it counts toward no timeout and no miss. Each traffic
//! thread runs a heartbeat, and the time up to a late beat is a pause. On a thread without a
//! heartbeat there are no pauses.

use std::cell::Cell;
use std::ops::Range;
use std::pin::pin;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

/// Keeps this thread's heartbeat, and reports each pause when it has ended.
///
/// Every thread sees a pause of the whole process, so only what none has reported is reported.
pub async fn watch(mut on_pause: impl FnMut(Duration)) {
    static REPORTED: Mutex<Reported> = Mutex::new(Reported(Vec::new()));

    let mut pauses = Pauses::new(Instant::now());
    loop {
        PAUSES.set(Some(pauses));
        tokio::time::sleep(HEARTBEAT).await;
        let now = Instant::now();
        if let Some(length) = pauses.beat(now) {
            let new =
                REPORTED.lock().unwrap_or_else(PoisonError::into_inner).add(now - length..now);
            on_pause(new);
        }
    }
}

/// For how long this thread has been paused in all, up to the time `at`.
pub fn total_until(at: Instant) -> Duration {
    PAUSES.get().map_or(Duration::ZERO, |pauses| pauses.total_until(at))
}

/// The time `at` on this thread's running clock, which stands still during pauses.
pub fn running_time(at: Instant) -> Instant {
    at - total_until(at)
}

/// Sleeps for `length` on the running clock.
pub async fn sleep(length: Duration) {
    let began = running_time(Instant::now());
    loop {
        let left = length.saturating_sub(running_time(Instant::now()) - began);
        if left.is_zero() {
            return;
        }
        tokio::time::sleep(left).await;
    }
}

/// Runs `work` for at most `limit` on the running clock.
pub async fn timeout<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        done = pin!(work) => Some(done),
        () = sleep(limit) => None,
    }
}

#[derive(Clone, Copy)]
struct Pauses {
    last_beat: Instant,
    /// A beat after this time ends a pause.
    deadline: Instant,
    /// The sum of the pauses up to the last beat.
    total: Duration,
    latest_length: Duration,
    latest_end: Instant,
}

impl Pauses {
    /// The time before the start is the first pause, since systemd may have held requests meanwhile.
    fn new(now: Instant) -> Self {
        Self {
            last_beat: now,
            deadline: now + SHORTEST_PAUSE,
            total: BEFORE_START,
            latest_length: BEFORE_START,
            latest_end: now,
        }
    }

    fn beat(&mut self, now: Instant) -> Option<Duration> {
        let pause = self.since_last_beat(now);
        self.last_beat = now;
        self.deadline = now + SHORTEST_PAUSE;
        self.latest_length = pause?;
        self.latest_end = now;
        self.total += self.latest_length;
        pause
    }

    /// `at` may lie in the latest pause, or in one that the heartbeat has not yet woken from.
    fn total_until(&self, at: Instant) -> Duration {
        // Instants are far cheaper to compare than to subtract, and this runs for every chunk.
        if at < self.latest_end {
            return self.total - (self.latest_end - at).min(self.latest_length);
        }
        self.total + self.since_last_beat(at).unwrap_or_default()
    }

    /// The pause may have begun right after the last beat, so all the time since then counts.
    fn since_last_beat(&self, now: Instant) -> Option<Duration> {
        (now > self.deadline).then(|| now - self.last_beat)
    }
}

/// The latest times in which any thread was paused. They do not overlap.
struct Reported(Vec<Range<Instant>>);

impl Reported {
    /// Returns how much of `pause` is new.
    fn add(&mut self, mut pause: Range<Instant>) -> Duration {
        let mut known = Duration::ZERO;
        self.0.retain(|other| {
            let overlaps = other.start <= pause.end && pause.start <= other.end;
            if overlaps {
                known += other.end - other.start;
                pause = pause.start.min(other.start)..pause.end.max(other.end);
            }
            !overlaps
        });
        if self.0.len() == MAX_REPORTED {
            self.0.remove(0);
        }
        let new = pause.end - pause.start - known;
        self.0.push(pause);
        new
    }
}

thread_local! {
    static PAUSES: Cell<Option<Pauses>> = const { Cell::new(None) };
}

/// How much of the time before a thread's start counts as a pause.
pub const BEFORE_START: Duration = Duration::from_secs(10);
const HEARTBEAT: Duration = Duration::from_millis(25);
/// A throttled container is stopped for most of each 100 ms. Shorter delays are ordinary noise.
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
/// Other threads would have to pause this often within one pause for any time to count twice.
const MAX_REPORTED: usize = 64;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_counts_before_and_after_the_heartbeat_wakes_from_it() {
        let start = Instant::now();
        let at = |milliseconds| start + Duration::from_millis(milliseconds);
        let mut pauses = Pauses::new(start);
        assert_eq!(pauses.beat(at(50)), None);
        let total = |pauses: &Pauses, t| (pauses.total_until(at(t)) - BEFORE_START).as_millis();
        let totals = |pauses: &Pauses| [40, 1050, 3050].map(|t| total(pauses, t));
        assert_eq!(totals(&pauses), [0, 1000, 3000]);
        assert_eq!(pauses.beat(at(3050)), Some(Duration::from_secs(3)));
        assert_eq!(pauses.beat(at(3075)), None);
        assert_eq!(totals(&pauses), [0, 1000, 3000]);
        assert_eq!(total(&pauses, 3100), 3000);
    }

    #[test]
    fn the_time_before_the_start_is_a_pause() {
        let (arrival, waited) = (Instant::now(), Duration::from_secs(4));
        let pauses = Pauses::new(arrival + waited);
        assert_eq!(pauses.total_until(arrival + waited) - pauses.total_until(arrival), waited);
    }

    #[test]
    fn the_pauses_of_all_threads_count_and_shared_time_counts_once() {
        let start = Instant::now();
        let at = |milliseconds| start + Duration::from_millis(milliseconds);
        let mut reported = Reported(Vec::new());
        let new = [0..100, 10..110, 200..300, 400..500, 150..600, 200..600]
            .map(|pause| reported.add(at(pause.start)..at(pause.end)).as_millis());
        assert_eq!(new, [100, 10, 100, 100, 250, 0]);
    }
}

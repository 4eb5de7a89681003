//! Time that the tap spends waiting for its client, which is never the server's fault.

use std::time::Duration;

/// A point in a request's life.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Moment {
    /// Since the request's head arrived.
    pub elapsed: Duration,
    /// The parts of that spent waiting for the client to send and to read.
    pub upload_wait: Duration,
    pub read_wait: Duration,
}

impl Moment {
    /// The time since `earlier` that was not spent waiting for the client.
    pub fn server_time_since(self, earlier: Self) -> Duration {
        let waited = (self.upload_wait + self.read_wait)
            .saturating_sub(earlier.upload_wait + earlier.read_wait);
        self.elapsed.saturating_sub(earlier.elapsed).saturating_sub(waited)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    Upload,
    Read,
}

/// Adds up the waits of one request.
#[derive(Default)]
pub struct ClientWait {
    totals: [Duration; 2],
    since: [Option<Duration>; 2],
}

impl ClientWait {
    pub fn begin(&mut self, wait: Wait, elapsed: Duration) {
        self.since[wait as usize].get_or_insert(elapsed);
    }

    pub fn is_waiting(&self, wait: Wait) -> bool {
        self.since[wait as usize].is_some()
    }

    pub fn end(&mut self, wait: Wait, elapsed: Duration) {
        self.totals[wait as usize] += self.current(wait, elapsed);
        self.since[wait as usize] = None;
    }

    /// The longest wait that is still going on.
    pub fn stuck_for(&self, elapsed: Duration) -> Duration {
        self.current(Wait::Upload, elapsed).max(self.current(Wait::Read, elapsed))
    }

    pub fn moment(&self, elapsed: Duration) -> Moment {
        let total = |wait| self.totals[wait as usize] + self.current(wait, elapsed);
        Moment { elapsed, upload_wait: total(Wait::Upload), read_wait: total(Wait::Read) }
    }

    fn current(&self, wait: Wait, elapsed: Duration) -> Duration {
        let length = self.since[wait as usize].map(|since| elapsed.saturating_sub(since));
        length.filter(|&length| length >= SHORTEST).unwrap_or_default()
    }
}

/// A shorter pause is the tap's own turn between two tasks, not the client.
const SHORTEST: Duration = Duration::from_millis(1);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_add_up_and_count_while_they_last() {
        let (mut waits, ms) = (ClientWait::default(), Duration::from_millis);
        waits.begin(Wait::Upload, ms(10));
        waits.begin(Wait::Upload, ms(20));
        waits.end(Wait::Upload, ms(40));
        waits.begin(Wait::Read, ms(50));
        waits.end(Wait::Read, ms(50) + SHORTEST / 2);
        let earlier = waits.moment(ms(60));
        waits.begin(Wait::Read, ms(70));
        let now = waits.moment(ms(100));
        assert_eq!(now, Moment { elapsed: ms(100), upload_wait: ms(30), read_wait: ms(30) });
        assert_eq!(now.server_time_since(earlier), ms(10));
        assert_eq!(now.server_time_since(Moment::default()), ms(40));
        assert_eq!(waits.stuck_for(ms(100)), ms(30));
        assert!(waits.is_waiting(Wait::Read) && !waits.is_waiting(Wait::Upload));
    }
}

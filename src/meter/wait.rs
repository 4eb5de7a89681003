//! Measures the time that the tap spends waiting for its client, which is not the server's fault.

use std::time::Duration;

use enum_map::{Enum, EnumMap};

/// A point in a request's life, with the time spent waiting for the client until then.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Moment {
    /// The time since the request's head arrived.
    pub elapsed: Duration,
    /// The part of `elapsed` spent waiting for the client to send.
    pub upload_wait: Duration,
    /// The part of `elapsed` spent waiting for the client to read.
    pub read_wait: Duration,
    /// The part of `elapsed` in which the tap itself did not run.
    pub paused: Duration,
}

impl Moment {
    /// The time since `earlier` in which the tap ran and did not wait for the client.
    pub fn server_time_since(self, earlier: Self) -> Duration {
        let excused = self.excused().saturating_sub(earlier.excused());
        self.elapsed.saturating_sub(earlier.elapsed).saturating_sub(excused)
    }

    /// The same point in the life of a request that began at `start`.
    pub fn since(self, start: Self) -> Self {
        Self {
            elapsed: self.elapsed.saturating_sub(start.elapsed),
            upload_wait: self.upload_wait.saturating_sub(start.upload_wait),
            read_wait: self.read_wait.saturating_sub(start.read_wait),
            paused: self.paused.saturating_sub(start.paused),
        }
    }

    /// Turns a moment on a clock that leaves pauses out into one at the true time `elapsed`.
    pub fn with_pauses_until(self, elapsed: Duration) -> Self {
        Self { elapsed, paused: elapsed.saturating_sub(self.elapsed), ..self }
    }

    fn excused(self) -> Duration {
        self.upload_wait + self.read_wait + self.paused
    }
}

/// Whether the tap waits for its client to send or to read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enum)]
pub enum Wait {
    Upload,
    Read,
}

/// Adds up the waits of one request. Its times leave the tap's pauses out, so none counts twice.
#[derive(Default)]
pub struct ClientWait {
    /// The sum of the waits that have ended.
    totals: EnumMap<Wait, Duration>,
    /// When the current wait began, if there is one.
    since: EnumMap<Wait, Option<Duration>>,
    /// The server has begun to answer, so it evidently does not wait for the rest of the upload.
    ignores_upload: bool,
}

impl ClientWait {
    pub fn begin(&mut self, wait: Wait, elapsed: Duration) {
        if wait != Wait::Upload || !self.ignores_upload {
            self.since[wait].get_or_insert(elapsed);
        }
    }

    /// From now on, an open upload is no wait.
    pub fn ignore_upload(&mut self, elapsed: Duration) {
        if !self.ignores_upload {
            self.end(Wait::Upload, elapsed);
            self.ignores_upload = true;
        }
    }

    pub fn is_waiting(&self, wait: Wait) -> bool {
        self.since[wait].is_some()
    }

    pub fn end(&mut self, wait: Wait, elapsed: Duration) {
        let length = self.current(wait, elapsed);
        self.totals[wait] += length;
        self.since[wait] = None;
    }

    /// The longest wait that is still going on.
    pub fn stuck_for(&self, elapsed: Duration) -> Duration {
        self.current(Wait::Upload, elapsed).max(self.current(Wait::Read, elapsed))
    }

    pub fn moment(&self, elapsed: Duration) -> Moment {
        let total = |wait| noticeable(self.totals[wait] + self.current(wait, elapsed));
        Moment {
            elapsed,
            upload_wait: total(Wait::Upload),
            read_wait: total(Wait::Read),
            paused: Duration::ZERO,
        }
    }

    fn current(&self, wait: Wait, elapsed: Duration) -> Duration {
        let length = self.since[wait].map_or(Duration::ZERO, |since| elapsed.saturating_sub(since));
        match wait {
            // A slow but smooth upload is made of many short waits.
            Wait::Upload => length,
            Wait::Read => noticeable(length),
        }
    }
}

fn noticeable(wait: Duration) -> Duration {
    if wait < SHORTEST_WAIT { Duration::ZERO } else { wait }
}

/// A shorter wait comes from the tap's own scheduling.
const SHORTEST_WAIT: Duration = Duration::from_millis(1);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_add_up_and_count_while_they_last() {
        let mut waits = ClientWait::default();
        let ms = Duration::from_millis;
        waits.begin(Wait::Upload, ms(10));
        waits.begin(Wait::Upload, ms(20));
        waits.end(Wait::Upload, ms(40));
        waits.begin(Wait::Read, ms(50));
        waits.end(Wait::Read, ms(50) + SHORTEST_WAIT / 2);
        let earlier = waits.moment(ms(60));
        waits.begin(Wait::Read, ms(70));
        let now = waits.moment(ms(100));
        assert_eq!(
            now,
            Moment { elapsed: ms(100), upload_wait: ms(30), read_wait: ms(30), paused: ms(0) }
        );
        assert_eq!(now.server_time_since(earlier), ms(10));
        assert_eq!(now.server_time_since(Moment::default()), ms(40));
        assert_eq!(waits.stuck_for(ms(100)), ms(30));
        assert!(waits.is_waiting(Wait::Read) && !waits.is_waiting(Wait::Upload));
    }

    #[test]
    fn the_short_waits_of_a_smooth_upload_add_up() {
        let mut waits = ClientWait::default();
        let us = Duration::from_micros;
        for packet in 0..100 {
            waits.begin(Wait::Upload, us(packet * 400));
            waits.end(Wait::Upload, us(packet * 400 + 300));
            let expected = if packet < 3 { 0 } else { (packet + 1) * 300 };
            assert_eq!(waits.moment(us(packet * 400 + 300)).upload_wait, us(expected));
        }
    }

    #[test]
    fn an_ignored_upload_keeps_its_earlier_wait_and_adds_none() {
        let mut waits = ClientWait::default();
        let ms = Duration::from_millis;
        waits.begin(Wait::Upload, ms(10));
        waits.ignore_upload(ms(30));
        waits.begin(Wait::Upload, ms(40));
        assert_eq!((waits.moment(ms(90)).upload_wait, waits.stuck_for(ms(90))), (ms(20), ms(0)));
    }
}

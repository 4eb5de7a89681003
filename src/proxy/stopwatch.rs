//! Turns the clock's instants into the meter's moments.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use crate::base::pause;
use crate::meter::{ClientWait, Moment, Wait};

/// Times an exchange or a WebSocket from its start, with the tap's pauses and the client's waits.
pub(super) struct Stopwatch {
    start: Instant,
    /// The sum of the tap's pauses before the start.
    earlier_pauses: Duration,
    waits: RefCell<ClientWait>,
    /// No bytes are dated earlier than this. The kernel's time of arrival can lie before what the
    /// meter has already been told, such as the end of a wait for the client.
    not_before: Cell<Instant>,
    /// When the oldest bytes passed that the meter has not yet read.
    unread_since: Cell<Option<Moment>>,
}

impl Stopwatch {
    pub(super) fn new(start: Instant) -> Rc<Self> {
        Rc::new(Self {
            start,
            earlier_pauses: pause::total_until(start),
            waits: RefCell::default(),
            not_before: Cell::new(start),
            unread_since: Cell::new(None),
        })
    }

    pub(super) fn start(&self) -> Instant {
        self.start
    }

    pub(super) fn moment(&self, now: Instant) -> Moment {
        let elapsed = now.saturating_duration_since(self.start);
        self.waits
            .borrow()
            .moment(elapsed.saturating_sub(self.paused(now)))
            .with_pauses_until(elapsed)
    }

    /// Returns `time`, or a later one that was given before.
    pub(super) fn advance_to(&self, time: Instant) -> Instant {
        self.not_before.update(|earlier| earlier.max(time));
        self.not_before.get()
    }

    pub(super) fn set_unread_since(&self, at: Option<Moment>) {
        self.unread_since.set(at);
    }

    /// No request is judged beyond this moment, since what is unread may be its output.
    pub(super) fn metered_until(&self, now: Instant) -> Moment {
        self.unread_since.get().unwrap_or_else(|| self.moment(now.max(self.not_before.get())))
    }

    pub(super) fn begin_wait(&self, wait: Wait, now: Instant) {
        self.waits.borrow_mut().begin(wait, self.running_for(now));
    }

    /// Reads the clock only if there is such a wait.
    pub(super) fn end_wait(&self, wait: Wait) {
        let mut waits = self.waits.borrow_mut();
        if waits.is_waiting(wait) {
            let now = Instant::now();
            waits.end(wait, self.running_for(now));
            if wait == Wait::Read {
                self.advance_to(now);
            }
        }
    }

    /// From `now` on, an open upload is no wait.
    pub(super) fn ignore_upload(&self, now: Instant) {
        self.waits.borrow_mut().ignore_upload(self.running_for(now));
    }

    /// The longest wait for the client that is still going on.
    pub(super) fn stuck_for(&self, now: Instant) -> Duration {
        self.waits.borrow().stuck_for(self.running_for(now))
    }

    fn running_for(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.start).saturating_sub(self.paused(now))
    }

    fn paused(&self, now: Instant) -> Duration {
        pause::total_until(now).saturating_sub(self.earlier_pauses)
    }
}

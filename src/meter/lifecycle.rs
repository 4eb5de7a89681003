//! The life cycle of an exchange, which is one request and its response.
//!
//! Every ending passes through here, and timeouts are decided here. An event goes in, and an
//! action for the proxy may come out.
//!
//! ```text
//!     ┌──────────── ReturnedUnsent, Refused ───────────┐
//!     ▼                                                │
//! Admitted ───────────────────Send──────────────────▶ Sent ──Head──▶ Receiving
//!
//! any of those three ──overdue Tick, UploadBroken, Shutdown──▶ Aborting
//!         │                                                      │
//!         └────────────────────── Close ◀────────────────────────┘
//!              the upload still runs│ otherwise
//!                   ┌───────────────┴─────────────┐
//!                   ▼                             ▼
//!              Discarding ──its end, or 1 s──▶ Finished
//! ```

#[cfg(test)]
mod tests;

use std::time::Duration;

use crate::meter::record::{ErrorCode, Party};
use crate::meter::{Ending, Moment};

/// The state machine of one exchange.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lifecycle {
    state: State,
    upload: Upload,
    /// Whether an upstream may have seen the request. It outlasts the states that tell so.
    was_sent: bool,
    /// How often an upstream has refused the request.
    refusals: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// The request's head has arrived, and no byte has left.
    Admitted,
    /// The request has been handed to a connection.
    Sent {
        reused: bool,
    },
    /// The response's head has come, and its body is being forwarded.
    Receiving {
        last_byte: Moment,
    },
    /// The tap has decided to end the exchange, and waits for the response's task to notice.
    Aborting(Ending),
    /// The response is over. The rest of the upload is read only to learn the request's class.
    Discarding,
    Finished,
}

/// The state of the request's body. It is kept apart because a server may answer early.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Upload {
    Reading,
    /// All of it was read while the exchange was open.
    Complete,
    /// Its end was read after the response was over, so the upstream got only a part.
    Discarded,
    /// It broke, or the tap stopped reading it.
    Broken,
}

/// Something that happens to an exchange.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Send {
        reused: bool,
    },
    /// The connection handed the request back without sending any of it.
    ReturnedUnsent,
    /// An HTTP/2 upstream proved that it did not process the request, which is still whole.
    Refused,
    Head(Moment),
    Bytes(Moment),
    UploadEnd,
    UploadBroken(Ending),
    /// The periodic check of the timeouts.
    Tick {
        now: Moment,
        client_stuck_for: Duration,
        timeouts: Timeouts,
    },
    /// A shutdown's time for open requests has run out.
    Shutdown,
    /// The response is over, or there will be none.
    Close(Ending),
    /// The time for discarding the upload is up.
    StopDiscarding,
}

/// The limits on how long an exchange may stand still. `None` means no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Timeouts {
    pub client: Option<Duration>,
    pub head: Option<Duration>,
    pub silence: Option<Duration>,
}

/// What the proxy must do after an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Give the request to another connection.
    Resend,
    /// Wake the response's task, which then closes the exchange.
    Abort,
    /// Drop the client, which is too stuck to be told anything. That closes the exchange.
    DropClient,
    /// End the response in this way, and read on in the upload.
    EndAndDiscard(Ending),
    /// End the response in this way, and record the request.
    EndAndRecord(Ending),
    /// Record the request, whose response has already ended.
    Record,
}

impl Lifecycle {
    pub(crate) fn new() -> Self {
        Self { state: State::Admitted, upload: Upload::Reading, was_sent: false, refusals: 0 }
    }

    /// Moves to the next state. An event that means nothing in the current state is ignored.
    pub fn handle(&mut self, event: Event) -> Option<Action> {
        match (self.state, event) {
            (State::Finished, _) => None,

            (State::Discarding, Event::UploadEnd) => self.finish_discarding(Upload::Discarded),
            (State::Discarding, Event::UploadBroken(_) | Event::StopDiscarding) => {
                self.finish_discarding(Upload::Broken)
            }
            (State::Discarding, _) => None,

            (State::Admitted, Event::Send { reused }) => {
                self.was_sent = true;
                self.enter(State::Sent { reused })
            }
            // A new connection that fails is the upstream's failure, and another would fail too.
            (State::Sent { reused: true }, Event::ReturnedUnsent) => self.resend(),
            (State::Sent { .. }, Event::Refused) if self.refusals < MAX_RESENDS => {
                self.refusals += 1;
                self.resend()
            }
            (State::Sent { .. }, Event::Refused) => {
                self.was_sent = false;
                None
            }
            (State::Sent { .. }, Event::Head(at)) | (State::Receiving { .. }, Event::Bytes(at)) => {
                self.enter(State::Receiving { last_byte: at })
            }

            (_, Event::UploadEnd) if self.upload == Upload::Reading => {
                self.upload = Upload::Complete;
                None
            }
            (_, Event::UploadBroken(ending)) if self.upload == Upload::Reading => {
                self.upload = Upload::Broken;
                self.abort(ending)
            }
            (_, Event::Tick { now, client_stuck_for, timeouts }) => {
                self.check_timeouts(now, client_stuck_for, timeouts)
            }
            (_, Event::Shutdown) => self.abort(Ending::Failed(ErrorCode::ShuttingDown)),
            (_, Event::Close(ending)) => Some(self.close(self.aborted().unwrap_or(ending))),
            _ => None,
        }
    }

    pub fn upload(&self) -> Upload {
        self.upload
    }

    pub fn was_sent(&self) -> bool {
        self.was_sent
    }

    /// The ending that the tap has decided on, while the exchange is being aborted.
    pub fn aborted(&self) -> Option<Ending> {
        match self.state {
            State::Aborting(ending) => Some(ending),
            _ => None,
        }
    }

    /// Whether the upstream must see the request's body fail, because it will never get all of it.
    pub fn is_upload_cancelled(&self) -> bool {
        matches!(self.state, State::Discarding | State::Finished) && self.upload != Upload::Complete
    }

    fn enter(&mut self, state: State) -> Option<Action> {
        self.state = state;
        None
    }

    fn resend(&mut self) -> Option<Action> {
        self.was_sent = false;
        self.state = State::Admitted;
        Some(Action::Resend)
    }

    fn check_timeouts(
        &mut self,
        now: Moment,
        client_stuck_for: Duration,
        timeouts: Timeouts,
    ) -> Option<Action> {
        if timeouts.client.is_some_and(|limit| client_stuck_for > limit) {
            self.abort(Ending::Failed(ErrorCode::ClientTimeout));
            return Some(Action::DropClient);
        }
        let (since, limit, reason) = match self.state {
            State::Receiving { last_byte } => {
                (last_byte, timeouts.silence, ErrorCode::SilenceTimeout)
            }
            _ => (Moment::default(), timeouts.head, ErrorCode::HeadTimeout),
        };
        if limit.is_some_and(|limit| now.server_time_since(since) > limit) {
            return self.abort(Ending::Failed(reason));
        }
        None
    }

    /// The first reason to abort stands.
    fn abort(&mut self, ending: Ending) -> Option<Action> {
        if self.aborted().is_some() {
            return None;
        }
        self.state = State::Aborting(ending);
        Some(Action::Abort)
    }

    fn close(&mut self, ending: Ending) -> Action {
        // An outage must count against the class that it hurts. The class needs the model, which
        // may be in the unread part of the body.
        let can_read_on = match ending {
            Ending::Clean => true,
            Ending::ClientLeft | Ending::Failed(ErrorCode::ShuttingDown) => false,
            Ending::Failed(reason) => reason.party() != Party::Client,
        };
        if self.upload == Upload::Reading {
            if can_read_on {
                self.state = State::Discarding;
                return Action::EndAndDiscard(ending);
            }
            self.upload = Upload::Broken;
        }
        self.state = State::Finished;
        Action::EndAndRecord(ending)
    }

    fn finish_discarding(&mut self, upload: Upload) -> Option<Action> {
        self.upload = upload;
        self.state = State::Finished;
        Some(Action::Record)
    }
}

/// How often a refused request is sent again.
const MAX_RESENDS: u8 = 4;
/// How long the tap reads on in an upload after the upstream has answered or failed.
pub const DISCARD_TIME: Duration = Duration::from_secs(1);

//! The metering of a WebSocket, on which each response is one request.
//!
//! Whatever becomes of the bytes that it is shown, a panic included, stays in here.

mod handshake;
mod responses;
mod session;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

pub use handshake::Handshake;
pub use session::SocketContext;

use super::open_request::OpenRequest;
use super::recorder::Recorder;
use crate::export::metrics::{Batch, OpenRequests};
use crate::meter::record::{Cause, Fault};
use crate::meter::wire::DecoderBudgets;
use crate::meter::wire::websocket::{FrameReader, Part};
use crate::meter::{Ending, Moment};
use session::Session;

/// One of the two ends of a WebSocket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Client,
    Server,
}

impl Side {
    pub fn other(self) -> Self {
        if self == Self::Client { Self::Server } else { Self::Client }
    }
}

/// One metered WebSocket. Its moments count from its opening, and never go back.
pub struct SocketObservation {
    client_frames: FrameReader,
    server_frames: FrameReader,
    session: Session,
}

/// Why nothing more of a WebSocket is metered.
#[derive(Clone, Copy)]
pub enum SocketEnd {
    Closed(Ending),
    Unreadable(Fault),
}

impl SocketObservation {
    pub fn new(handshake: Box<Handshake>, recorder: &Recorder) -> Self {
        let frames = || frame_reader(handshake.is_compressed, &recorder.decoder_budgets);
        Self { client_frames: frames(), server_frames: frames(), session: Session::new(handshake) }
    }

    /// Reads from the start of what `sender` has sent, until `input` or the `turn`'s bytes of work
    /// are used up. After an error, only [`Self::end`] may be called.
    pub fn read(
        &mut self,
        sender: Side,
        input: &mut &[u8],
        turn: &mut usize,
        cx: SocketContext<'_>,
    ) -> Result<(), SocketEnd> {
        let reading = AssertUnwindSafe(|| {
            #[cfg(test)]
            super::observation::tests::panic_at_mark(input);
            while !input.is_empty() && *turn > 0 {
                *turn = turn.saturating_sub(self.step(sender, input, cx)?);
            }
            Ok(())
        });
        catch_unwind(reading).unwrap_or(Err(SocketEnd::Unreadable(Fault::Panic)))
    }

    /// Records the requests that are still open.
    pub fn end(self, end: SocketEnd, cx: SocketContext<'_>) {
        match end {
            SocketEnd::Closed(ending) => self.session.close(ending, cx),
            SocketEnd::Unreadable(fault) => self.session.give_up(fault, cx),
        }
    }

    /// Judges the open requests on a tick, and publishes what is new.
    pub fn tick(&mut self, at: Moment, batch: &mut Batch<'_>, open: &mut OpenRequests) {
        for response in &mut self.session.responses.open {
            response.observation.tick(at.since(response.start), batch, open);
        }
    }

    /// Each open request's serial number, and how long after the socket's opening it began.
    pub fn requests(&self) -> impl Iterator<Item = (u64, Duration)> {
        self.session.responses.open.iter().map(|it| (it.serial, it.start.elapsed))
    }

    /// Describes a request as it is `at`, with the age that it had when the socket's was `age`.
    pub fn describe(&self, serial: u64, at: Moment, age: Duration) -> Option<OpenRequest> {
        let response = self.session.responses.open.iter().find(|it| it.serial == serial)?;
        let age = age.saturating_sub(response.start.elapsed);
        Some(response.observation.describe(at.since(response.start), age))
    }

    fn step(
        &mut self,
        sender: Side,
        input: &mut &[u8],
        cx: SocketContext<'_>,
    ) -> Result<usize, SocketEnd> {
        let frames = match sender {
            Side::Client => &mut self.client_frames,
            Side::Server => &mut self.server_frames,
        };
        let session = &mut self.session;
        // A step reads from one frame, so nothing follows the part that fails.
        let mut ended = Ok(());
        let work = frames.step(input, &mut |part| match (sender, part) {
            (Side::Client, Part::Text(text)) => session.client_text(text, cx),
            (Side::Server, Part::Text(text)) => session.server_text(text, cx),
            (Side::Client, Part::End) => {
                ended = session.end_client_message(cx).map_err(SocketEnd::Unreadable);
            }
            (Side::Server, Part::End) => {
                ended = session.end_server_message(cx).map_err(SocketEnd::Unreadable);
            }
            (Side::Client, Part::Close) => ended = Err(SocketEnd::Closed(Ending::ClientLeft)),
            (Side::Server, Part::Close) => {
                ended = Err(SocketEnd::Closed(Ending::Failed(Cause::EndedEarly)));
            }
        });
        ended.and(work.map_err(SocketEnd::Unreadable))
    }
}

fn frame_reader(is_compressed: bool, budgets: &DecoderBudgets) -> FrameReader {
    FrameReader::new(is_compressed.then_some(&budgets.sockets))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::budget::Budget;

    #[test]
    fn a_compressed_socket_draws_only_on_the_budget_for_sockets() {
        for (sockets, others, fault) in
            [(48 << 10, 0, None), (0, 1 << 20, Some(Fault::DecoderBudget))]
        {
            let [sockets, requests, responses] = [sockets, others, others].map(Budget::new);
            let mut frames = frame_reader(true, &DecoderBudgets { requests, responses, sockets });
            let (mut empty_message, mut found) = (&b"\xc1\x01\x00"[..], None);
            while !empty_message.is_empty() && found.is_none() {
                found = frames.step(&mut empty_message, &mut |_| ()).err();
            }
            assert_eq!(found, fault);
        }
    }
}

//! Meters a WebSocket behind its tunnel. Each response on it is one request.
//!
//! The tunnel writes first, and then leaves a copy of the bytes in a queue, with their time. A task
//! of its own reads the queue in short turns, between which traffic passes. Both directions share
//! the queue, so that a response is never read before its request.

mod responses;
mod session;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use bytes::{Buf, Bytes};
use hyper::header::{
    CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, HeaderMap, HeaderValue,
    SEC_WEBSOCKET_EXTENSIONS, UPGRADE,
};
use hyper::http::{Method, request, response};
use tokio::task::{spawn_local, yield_now};

use super::discovery::Server;
use super::local::WakerSlot;
use super::observe::{ClientValues, Draft, Rules, Source, upstream_request_id};
use super::stopwatch::Stopwatch;
use super::worker::ThreadState;
use crate::meter::record::{Api, ErrorCode, Fault, Operation};
use crate::meter::wire::websocket::{FrameReader, Part};
use crate::meter::wire::{DecoderBudgets, Route, WebSocketRoute};
use crate::meter::{Ending, Moment, Wait};
use session::{Session, When};

/// A metered WebSocket, as its tunnel and its meter's task see it.
pub(super) struct WebSocket {
    /// Starts when the WebSocket opens.
    stopwatch: Rc<Stopwatch>,
    tunnel_task: WakerSlot,
    meter_task: WakerSlot,
    inner: RefCell<Inner>,
}

struct Inner {
    /// Present for as long as there is something to meter.
    reader: Option<Reader>,
    queue: VecDeque<Piece>,
    /// The memory that the queue holds.
    queued: usize,
    /// How and when the tunnel ended. That takes effect once the queue has been read.
    ending: Option<(Ending, Moment)>,
}

/// Bytes that have passed the tunnel.
struct Piece {
    sender: Side,
    bytes: Bytes,
    at: Moment,
}

impl WebSocket {
    /// Starts the meter's task, which keeps the WebSocket in its thread's list until all is recorded.
    pub(super) fn open(thread: &Rc<ThreadState>, handshake: Box<Handshake>) -> Rc<Self> {
        let stopwatch = Stopwatch::new(Instant::now());
        let budgets = thread.proxy.recorder.decoder_budgets();
        let reader = Reader {
            frames: [(); 2].map(|()| frame_reader(handshake.is_compressed, budgets)),
            session: Session::new(thread.clone(), handshake, stopwatch.clone()),
        };
        let inner = Inner { reader: Some(reader), queue: VecDeque::new(), queued: 0, ending: None };
        let websocket = Rc::new(Self {
            stopwatch,
            tunnel_task: WakerSlot::default(),
            meter_task: WakerSlot::default(),
            inner: RefCell::new(inner),
        });
        let registered = thread.websockets.register(websocket.clone());
        spawn_local(async move { registered.meter().await });
        websocket
    }

    /// Is ready while the queue has room.
    pub(super) fn poll_room(&self, cx: &Context<'_>) -> Poll<()> {
        if self.inner.borrow().queued < MAX_QUEUED {
            return Poll::Ready(());
        }
        self.tunnel_task.register(cx);
        Poll::Pending
    }

    /// Takes bytes that the tunnel began to write at `time`.
    pub(super) fn passed(&self, sender: Side, bytes: &[u8], time: Instant) {
        let inner = &mut *self.inner.borrow_mut();
        if inner.reader.is_some() && inner.ending.is_none() {
            let at = self.stopwatch.moment(self.stopwatch.advance_to(time));
            inner.queue.push_back(Piece { sender, bytes: Bytes::copy_from_slice(bytes), at });
            inner.queued += bytes.len() + PIECE_OVERHEAD;
            self.stopwatch.set_unread_since(inner.unread_since());
            self.meter_task.wake();
        }
    }

    /// Notes whether a write of the sender's bytes has to wait for the receiver.
    pub(super) fn note_write(&self, sender: Side, is_blocked: bool) {
        match (sender, is_blocked) {
            (Side::Server, true) => self.stopwatch.begin_wait(Wait::Read, Instant::now()),
            (Side::Server, false) => self.stopwatch.end_wait(Wait::Read),
            (Side::Client, _) => {}
        }
    }

    pub(super) fn note_gone(&self, side: Side) {
        self.close(match side {
            Side::Client => Ending::ClientLeft,
            Side::Server => Ending::Failed(ErrorCode::BodyBroken),
        });
    }

    /// Ends the open requests at once, after one last turn.
    pub(super) fn shut_down(&self) {
        self.close(Ending::Failed(ErrorCode::ShuttingDown));
        self.take_turn();
        self.inner.borrow_mut().queue.clear();
        self.take_turn();
    }

    /// Ends the open requests, once all that has passed is metered. Only the first call counts.
    fn close(&self, ending: Ending) {
        let inner = &mut *self.inner.borrow_mut();
        inner.ending.get_or_insert((ending, self.stopwatch.moment(Instant::now())));
        self.stopwatch.set_unread_since(inner.unread_since());
        self.meter_task.wake();
    }

    async fn meter(&self) {
        while self.inner.borrow().reader.is_some() {
            let has_work = poll_fn(|cx| {
                self.meter_task.register(cx);
                let inner = self.inner.borrow();
                let is_idle = inner.queue.is_empty() && inner.ending.is_none();
                if is_idle { Poll::Pending } else { Poll::Ready(()) }
            });
            has_work.await;
            if self.take_turn() == 0 {
                yield_now().await;
            }
        }
    }

    /// Meters a turn's worth of the queue, and returns how much of the turn is left.
    fn take_turn(&self) -> usize {
        let inner = &mut *self.inner.borrow_mut();
        let now = Instant::now();
        let mut turn = TURN;
        let mut end = None;
        while turn > 0
            && end.is_none()
            && let Some(reader) = &mut inner.reader
            && let Some(Piece { sender, bytes, at }) = inner.queue.front_mut()
        {
            let mut unread = &bytes[..];
            let result = reader.read(*sender, &mut unread, &mut turn, When { at: *at, now });
            end = result.err().map(|end| (end, *at));
            let read = bytes.len() - unread.len();
            bytes.advance(read);
            inner.queued -= read;
            if bytes.is_empty() {
                inner.queue.pop_front();
                inner.queued -= PIECE_OVERHEAD;
            }
        }
        let closed = inner.ending.filter(|_| inner.queue.is_empty());
        if let Some((end, at)) = end.or(closed.map(|(ending, at)| (End::Closed(ending), at)))
            && let Some(Reader { session, .. }) = inner.reader.take()
        {
            match end {
                End::Closed(ending) => session.close(ending, When { at, now }),
                End::Unreadable(fault) => session.give_up(fault, When { at, now }),
            }
            (inner.queue, inner.queued) = (VecDeque::new(), 0);
        }
        self.stopwatch.set_unread_since(inner.unread_since());
        self.tunnel_task.wake();
        turn
    }
}

impl Inner {
    fn unread_since(&self) -> Option<Moment> {
        self.queue.front().map(|piece| piece.at).or(self.ending.map(|(_, at)| at))
    }
}

/// One of the two ends of a WebSocket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Side {
    Client,
    Server,
}

impl Side {
    pub(super) fn other(self) -> Self {
        if self == Self::Client { Self::Server } else { Self::Client }
    }
}

/// A client's offer of a WebSocket to an inference API, and then the server's answer.
pub(super) struct Handshake {
    server: Arc<Server>,
    api: Api,
    query_model: Option<String>,
    /// The request's headers. All are kept, because a reload may take labels from other ones.
    headers: HeaderMap,
    upstream_request_id: Option<Box<str>>,
    is_compressed: bool,
}

impl Handshake {
    /// Returns `None` unless the request offers a WebSocket that is metered.
    pub(super) fn offer(
        head: &request::Parts,
        server: &Arc<Server>,
        rules: &Rules,
    ) -> Option<Box<Self>> {
        if head.method != Method::GET
            || !head.headers.contains_key(UPGRADE)
            || rules.is_off(head.uri.path())
        {
            return None;
        }
        let WebSocketRoute { api, model } =
            WebSocketRoute::find(head.uri.path(), head.uri.query())?;
        let mut headers = HeaderMap::new();
        for (name, value) in &head.headers {
            // The messages are not this request's body. The values are copied, because the
            // originals would keep the connection's read buffer alive.
            if ![CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE].contains(name) {
                headers.try_append(name, HeaderValue::from_bytes(value.as_bytes()).ok()?).ok()?;
            }
        }
        Some(Box::new(Self {
            server: server.clone(),
            api,
            query_model: model,
            headers,
            upstream_request_id: None,
            is_compressed: false,
        }))
    }

    /// Records a handshake that began at `start` and failed, as one request. An outage would
    /// otherwise have no requests at all.
    pub(super) fn record_failure(
        &self,
        thread: &ThreadState,
        start: Instant,
        head: Option<&response::Parts>,
        ending: Ending,
    ) {
        // Clients try a WebSocket first, and use HTTP if the server has none.
        let has_failed = match head.map(|head| head.status.as_u16()) {
            Some(status) => matches!(status, 429 | 500 | 502..),
            None => matches!(ending, Ending::Failed(_)),
        };
        if !has_failed {
            return;
        }
        let Self { server, api, query_model, headers, .. } = self;
        let (recorder, rules) = (&thread.proxy.recorder, &thread.proxy.loaded().rules.clone());
        let (stopwatch, client_values) =
            (&Stopwatch::new(start), ClientValues::new(headers, rules));
        let route = Route::on_websocket(*api, Operation::Chat, query_model.clone());
        let source = Source { server, rules, headers, client_values, stopwatch };
        let observed = Draft::new(route, source, recorder, false).open(thread, start);
        let now = Instant::now();
        observed.get().request_end(now);
        if let Some(head) = head {
            observed.get().response_head(stopwatch.moment(now), head, now);
        }
        observed.get().response_end(stopwatch.moment(now), ending);
        observed.finish(recorder, now);
    }

    /// Takes the server's 101. Returns `None` if it switches to another protocol.
    pub(super) fn accept(mut self: Box<Self>, head: &response::Parts) -> Option<Box<Self>> {
        let lists = head.headers.get_all(SEC_WEBSOCKET_EXTENSIONS).iter();
        let mut words = lists.flat_map(|list| list.as_bytes().split(|byte| b",;".contains(byte)));
        self.is_compressed =
            words.any(|word| word.trim_ascii().eq_ignore_ascii_case(b"permessage-deflate"));
        self.upstream_request_id = upstream_request_id(&head.headers);
        head.headers.get(UPGRADE)?.as_bytes().eq_ignore_ascii_case(b"websocket").then_some(self)
    }
}

/// Turns both sides' bytes into messages for the session. A panic stays in here.
struct Reader {
    /// One for each sender.
    frames: [FrameReader; 2],
    session: Session,
}

/// Why nothing more of a WebSocket is metered.
#[derive(Clone, Copy)]
enum End {
    Closed(Ending),
    Unreadable(Fault),
}

impl Reader {
    /// Reads from the start of what `sender` has sent, until `input` or the `turn`'s bytes of work
    /// are used up. After an error, it must not be called again.
    fn read(
        &mut self,
        sender: Side,
        input: &mut &[u8],
        turn: &mut usize,
        when: When,
    ) -> Result<(), End> {
        let reading = AssertUnwindSafe(|| {
            #[cfg(test)]
            super::observe::tests::panic_at_mark(input);
            while !input.is_empty() && *turn > 0 {
                *turn = turn.saturating_sub(self.step(sender, input, when)?);
            }
            Ok(())
        });
        catch_unwind(reading).unwrap_or(Err(End::Unreadable(Fault::Panic)))
    }

    fn step(&mut self, sender: Side, input: &mut &[u8], when: When) -> Result<usize, End> {
        let frames = &mut self.frames[sender as usize];
        let session = &mut self.session;
        // A step reads from one frame, so nothing follows the part that fails.
        let mut ended = Ok(());
        let work = frames.step(input, &mut |part| match (sender, part) {
            (Side::Client, Part::Text(text)) => session.client_text(text),
            (Side::Server, Part::Text(text)) => session.server_text(text),
            (Side::Client, Part::End) => {
                ended = session.end_client_message(when).map_err(End::Unreadable);
            }
            (Side::Server, Part::End) => {
                ended = session.end_server_message(when).map_err(End::Unreadable);
            }
            (Side::Client, Part::Close) => ended = Err(End::Closed(Ending::ClientLeft)),
            (Side::Server, Part::Close) => {
                ended = Err(End::Closed(Ending::Failed(ErrorCode::EndedEarly)));
            }
        });
        ended.and(work.map_err(End::Unreadable))
    }
}

fn frame_reader(is_compressed: bool, budgets: &DecoderBudgets) -> FrameReader {
    FrameReader::new(is_compressed.then_some(&budgets.websockets))
}

/// The bytes that are read or inflated in a turn, which takes well under a millisecond.
const TURN: usize = 64 << 10;
/// A tunnel that is this far ahead of its meter waits for the meter's next turn.
const MAX_QUEUED: usize = 256 << 10;
const PIECE_OVERHEAD: usize = 256;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::budget::Budget;

    #[test]
    fn a_compressed_websocket_draws_only_on_the_budget_for_websockets() {
        for (websockets, others, fault) in
            [(48 << 10, 0, None), (0, 1 << 20, Some(Fault::DecoderBudget))]
        {
            let [websockets, requests, responses] = [websockets, others, others].map(Budget::new);
            let mut frames =
                frame_reader(true, &DecoderBudgets { requests, responses, websockets });
            let (mut empty_message, mut found) = (&b"\xc1\x01\x00"[..], None);
            while !empty_message.is_empty() && found.is_none() {
                found = frames.step(&mut empty_message, &mut |_| ()).err();
            }
            assert_eq!(found, fault);
        }
    }
}

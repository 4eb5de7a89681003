//! Meters a WebSocket behind its tunnel.
//!
//! The tunnel writes first, and then leaves a copy of the bytes in a queue, with their time. A task
//! of its own reads the queue in short turns, between which traffic passes. Both directions share
//! the queue, so that a response is never read before its request.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use bytes::{Buf, Bytes};
use tokio::task::{spawn_local, yield_now};

use super::registry::Registry;
use super::shared::Proxy;
use super::signal::WakerSlot;
use super::stopwatch::Stopwatch;
use crate::export::metrics::OpenRequests;
use crate::meter::record::Cause;
use crate::meter::{ClientWait, Ending, Moment, Wait};
use crate::proxy::observe::{
    Handshake, OpenRequest, Side, SocketContext, SocketEnd, SocketObservation,
};

/// A metered WebSocket, as its tunnel, its meter's task and the tick all see it.
pub(super) struct WebSocket {
    proxy: Arc<Proxy>,
    /// It starts when the WebSocket opens.
    stopwatch: Stopwatch,
    tunnel_task: WakerSlot,
    meter_task: WakerSlot,
    inner: RefCell<Inner>,
}

struct Inner {
    /// Present for as long as there is something to meter.
    observation: Option<SocketObservation>,
    queue: VecDeque<Piece>,
    /// The memory that the queue holds.
    queued: usize,
    /// How and when the tunnel ended. That takes effect once the queue has been read.
    ending: Option<(Ending, Moment)>,
    waits: ClientWait,
}

/// Bytes that have passed the tunnel.
struct Piece {
    sender: Side,
    bytes: Bytes,
    at: Moment,
}

impl WebSocket {
    /// Starts the meter's task, which keeps the WebSocket in `registry` until all is recorded.
    pub(super) fn open(
        proxy: &Arc<Proxy>,
        registry: &Registry<Self>,
        handshake: Box<Handshake>,
    ) -> Rc<Self> {
        let websocket = Rc::new(Self {
            proxy: proxy.clone(),
            stopwatch: Stopwatch::new(Instant::now()),
            tunnel_task: WakerSlot::default(),
            meter_task: WakerSlot::default(),
            inner: RefCell::new(Inner {
                observation: Some(SocketObservation::new(handshake, &proxy.recorder)),
                queue: VecDeque::new(),
                queued: 0,
                ending: None,
                waits: ClientWait::default(),
            }),
        });
        let (metered, registration) = (websocket.clone(), registry.register(websocket.clone()));
        spawn_local(async move {
            metered.meter().await;
            drop(registration);
        });
        websocket
    }

    /// Whether the queue has room. If not, the current task is woken after the meter's next turn.
    pub(super) fn poll_has_room(&self, cx: &Context<'_>) -> bool {
        let has_room = self.inner.borrow().queued < MAX_QUEUED;
        if !has_room {
            self.tunnel_task.register(cx);
        }
        has_room
    }

    /// Takes bytes that the tunnel began to write at `time`.
    pub(super) fn passed(&self, sender: Side, bytes: &[u8], time: Instant) {
        let inner = &mut *self.inner.borrow_mut();
        if inner.observation.is_some() && inner.ending.is_none() {
            let at = self.stopwatch.moment(&inner.waits, time);
            inner.queue.push_back(Piece { sender, bytes: Bytes::copy_from_slice(bytes), at });
            inner.queued += bytes.len() + PIECE_OVERHEAD;
            self.meter_task.wake();
        }
    }

    /// Notes whether the server's bytes wait for the client to take them.
    pub(super) fn set_read_wait(&self, is_waiting: bool, now: Instant) {
        let waits = &mut self.inner.borrow_mut().waits;
        if is_waiting {
            waits.begin(Wait::Read, self.stopwatch.running_for(now));
        } else {
            waits.end(Wait::Read, self.stopwatch.running_for(now));
        }
    }

    /// Ends the open requests, once all that has passed is metered. Only the first call counts.
    pub(super) fn close(&self, ending: Ending) {
        let inner = &mut *self.inner.borrow_mut();
        let at = self.stopwatch.moment(&inner.waits, Instant::now());
        inner.ending.get_or_insert((ending, at));
        self.meter_task.wake();
    }

    /// Ends the open requests at once, after one last turn.
    pub(super) fn shut_down(&self) {
        self.close(Ending::Failed(Cause::ShuttingDown));
        self.take_turn();
        self.inner.borrow_mut().queue.clear();
        self.take_turn();
    }

    /// Publishes the open requests' progress, and any verdict that has become certain.
    pub(super) fn publish(&self, now: Instant, open: &mut OpenRequests) {
        let inner = &mut *self.inner.borrow_mut();
        let at = self.metered_until(inner, now);
        if let Some(observation) = &mut inner.observation
            && observation.requests().next().is_some()
        {
            observation.tick(at, &mut self.proxy.metrics.batch(now), open);
        }
    }

    /// Each open request's serial number and start.
    pub(super) fn requests(&self) -> Vec<(u64, Instant)> {
        let inner = self.inner.borrow();
        let requests = inner.observation.iter().flat_map(SocketObservation::requests);
        requests.map(|(serial, start)| (serial, self.stopwatch.start + start)).collect()
    }

    /// Describes a request as it is now, but with the age that it had at `asked`.
    pub(super) fn describe(&self, serial: u64, asked: Instant) -> Option<OpenRequest> {
        let inner = self.inner.borrow();
        let at = self.metered_until(&inner, Instant::now());
        let age = self.stopwatch.elapsed(asked);
        inner.observation.as_ref()?.describe(serial, at, age)
    }

    async fn meter(&self) {
        while self.inner.borrow().observation.is_some() {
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
        let loaded = self.proxy.loaded();
        let (recorder, settings, now) = (&self.proxy.recorder, &loaded.observe, Instant::now());
        let context = |at| SocketContext { recorder, settings, at, now };
        let mut turn = TURN;
        let mut end = None;
        while turn > 0
            && end.is_none()
            && let Some(observation) = &mut inner.observation
            && let Some(Piece { sender, bytes, at }) = inner.queue.front_mut()
        {
            let mut unread = &bytes[..];
            let result = observation.read(*sender, &mut unread, &mut turn, context(*at));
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
        if let Some((end, at)) = end.or(closed.map(|(ending, at)| (SocketEnd::Closed(ending), at)))
            && let Some(observation) = inner.observation.take()
        {
            observation.end(end, context(at));
            (inner.queue, inner.queued) = (VecDeque::new(), 0);
        }
        self.tunnel_task.wake();
        turn
    }

    /// No request is judged beyond this moment, since what waits in the queue may be its output.
    fn metered_until(&self, inner: &Inner, now: Instant) -> Moment {
        let waiting = inner.queue.front().map(|piece| piece.at).or(inner.ending.map(|(_, at)| at));
        waiting.unwrap_or_else(|| self.stopwatch.moment(&inner.waits, now))
    }
}

/// The bytes that are read or inflated in a turn, which takes well under a millisecond.
const TURN: usize = 64 << 10;
/// A tunnel that is this far ahead of its meter waits for the meter's next turn.
const MAX_QUEUED: usize = 256 << 10;
const PIECE_OVERHEAD: usize = 256;

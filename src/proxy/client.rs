//! A client's connection, as its task, its requests and the tick all see it.

use std::cell::{Cell, RefCell};
use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::io::Interest;
use tokio::task::spawn_local;

use super::flush::FlushTracker;
use super::idle::{IdleConnections, IdleEntry, MIN_IDLE};
use super::limits::Permit;
use super::signal::Signal;
use crate::base::counter::Counter;
use crate::base::pause::running_time;
use crate::export::metrics::TICK;
use crate::net::Stream;
use crate::net::upstream::Upgraded;
use crate::proxy::observe::Handshake;

/// One client's connection. Its times are on the running clock, which leaves pauses out.
pub(super) struct Client {
    /// The `listen` of the upstream whose port it came to, or `None` for the main port.
    pub(super) listen: Option<SocketAddr>,
    pub(super) permit: Permit,
    /// Asks the connection's task to close it once its open requests have ended.
    pub(super) close: Signal,
    /// Makes the connection's task drop it at once.
    pub(super) kill: Rc<Signal>,
    pub(super) flushes: FlushTracker,
    /// The HTTP/2 chunks that hyper has not yet written, because they wait for the client's window.
    pub(super) pending_writes: Counter,
    pub(super) is_http2: bool,
    pub(super) stream: RefCell<Stream>,
    /// Bytes that were read from the stream, and that the next read returns again.
    pub(super) unread: RefCell<Bytes>,
    /// While this is `Some`, writes are added to it and do not reach the stream.
    pub(super) held_writes: RefCell<Option<Vec<u8>>>,
    /// The latest write found the socket full.
    pub(super) is_write_blocked: Cell<bool>,
    /// The end of the stream has been read.
    pub(super) has_closed: Cell<bool>,
    state: RefCell<ClientState>,
    open_requests: Cell<usize>,
    /// `client_timeout` runs from here, which is usually the end of the last request. A slow head
    /// cannot reset it.
    idle_since: Cell<Instant>,
    /// When the connection last showed that it is in use.
    last_active: Cell<Instant>,
    /// No request starts before this time on the real clock, though its head may have come earlier.
    earliest_start: Cell<Instant>,
    head_arrived: Cell<Option<Instant>>,
    idle_timeout: Option<Duration>,
    idle_entry: RefCell<Option<Box<IdleEntry>>>,
}

/// What a connection is used for, which decides what follows when hyper is done with it.
pub(super) enum ClientState {
    /// It carries requests, and can be closed between two of them.
    Serving,
    /// An upload was left unread. A close would now become a reset, which can destroy the response.
    UploadUnread,
    /// A 101 is on its way to the client, and a tunnel to this upstream connection will follow. It
    /// has a handshake if it is to be metered.
    Upgraded(Upgraded, Option<Box<Handshake>>),
    Tunnel,
    /// The client of a tunnel has closed, and the upstream has a moment for its last bytes.
    TunnelClosing {
        since: Instant,
    },
    /// The tap has closed its side, and only reads on so that the close does not become a reset.
    Lingering,
}

impl Client {
    pub(super) fn new(
        stream: Stream,
        listen: Option<SocketAddr>,
        permit: Permit,
        idle_timeout: Option<Duration>,
        accepted_at: Instant,
        is_http2: bool,
    ) -> Self {
        let now = Instant::now();
        Self {
            listen,
            permit,
            close: Signal::default(),
            kill: Rc::default(),
            flushes: FlushTracker::default(),
            pending_writes: Counter::default(),
            state: RefCell::new(ClientState::Serving),
            open_requests: Cell::new(0),
            idle_since: Cell::new(accepted_at),
            last_active: Cell::new(running_time(now)),
            idle_timeout: idle_timeout.map(|timeout| timeout.max(MIN_IDLE)),
            idle_entry: RefCell::default(),
            earliest_start: Cell::new(now.checked_sub(MAX_ACCEPT_WAIT).unwrap_or(now)),
            head_arrived: Cell::new(None),
            is_http2,
            is_write_blocked: Cell::new(false),
            has_closed: Cell::new(false),
            stream: RefCell::new(stream),
            unread: RefCell::default(),
            held_writes: RefCell::default(),
        }
    }

    /// Enters a state, and returns the one before it.
    pub(super) fn enter(&self, state: ClientState) -> ClientState {
        self.state.replace(state)
    }

    /// Notes whether the latest request's body has been left unread.
    pub(super) fn set_upload_unread(&self, is_unread: bool) {
        let mut state = self.state.borrow_mut();
        if let ClientState::Serving | ClientState::UploadUnread = *state {
            *state = if is_unread { ClientState::UploadUnread } else { ClientState::Serving };
        }
    }

    /// Puts back bytes that were read too early.
    pub(super) fn put_back(&self, bytes: &[u8]) {
        if !bytes.is_empty() {
            self.unread.replace_with(|later| [bytes, later].concat().into());
        }
    }

    /// Whether it speaks HTTP/1.1 and has no open request. Outside a tunnel, its next bytes begin one.
    pub(super) fn is_between_requests(&self) -> bool {
        self.open_requests.get() == 0 && !self.is_http2
    }

    /// Notes when the latest bytes arrived, which may end a request's head.
    pub(super) fn note_arrival(&self, at: Instant) {
        if self.is_between_requests() {
            self.head_arrived.set(Some(at.max(self.earliest_start.get())));
            self.last_active.update(|active| active.max(running_time(at)));
            self.idle_entry.take();
        }
    }

    /// When the head arrived that hyper has just parsed, if that is known better than as "now".
    pub(super) fn take_head_arrival(&self) -> Option<Instant> {
        self.head_arrived.take()
    }

    pub(super) fn address(&self) -> Option<IpAddr> {
        Some(self.stream.borrow().tcp().peer_addr().ok()?.ip().to_canonical())
    }

    pub(super) fn request_began(&self) {
        self.open_requests.update(|open| open + 1);
        self.idle_entry.take();
    }

    pub(super) fn request_ended(&self, now: Instant) {
        self.open_requests.update(|open| open - 1);
        self.earliest_start.set(now);
        self.idle_since.set(running_time(now));
        self.last_active.set(self.idle_since.get());
    }

    /// Notes that bytes have passed. Between requests, they are a response's end or a head's start.
    pub(super) fn bytes_passed(&self) {
        // HTTP/2 has traffic of its own, and its GOAWAY loses no request.
        if self.is_between_requests() {
            self.last_active.set(running_time(Instant::now()));
            self.idle_entry.take();
        }
    }

    /// The upstream has closed its side of a tunnel, so the rest is as good as an idle connection.
    pub(super) fn write_closed(&self) {
        let mut state = self.state.borrow_mut();
        if let ClientState::Tunnel = *state {
            *state = ClientState::Serving;
            self.idle_since.set(running_time(Instant::now()));
            self.bytes_passed();
        }
    }

    /// Whether a request is open, or a response has not yet reached the socket.
    pub(super) fn is_busy(&self) -> bool {
        self.open_requests.get() > 0 || self.pending_writes.get() > 0 || self.is_write_blocked.get()
    }

    /// Closes the connection if its client has gone, or if it is idle and no longer wanted.
    pub(super) fn tick(self: &Rc<Self>, now: Instant, is_draining: bool, idle: &IdleConnections) {
        let running = running_time(now);
        if is_draining && self.is_http2 {
            self.close.fire();
        }
        if self.open_requests.get() > 0 {
            if self.has_left() {
                self.kill.fire();
            }
            return;
        }
        let mut state = self.state.borrow_mut();
        match *state {
            ClientState::Tunnel => {
                if self.has_left() {
                    *state = ClientState::TunnelClosing { since: running };
                }
            }
            ClientState::TunnelClosing { since } => {
                if running >= since + TUNNEL_GRACE {
                    self.kill.fire();
                }
            }
            ClientState::Upgraded(..) | ClientState::Lingering => self.check_timeout(running),
            ClientState::Serving | ClientState::UploadUnread => {
                self.check_timeout(running);
                self.check_idle(now, is_draining, idle);
            }
        }
    }

    fn check_timeout(&self, running: Instant) {
        let Some(timeout) = self.idle_timeout else { return };
        let waited = running.saturating_duration_since(self.idle_since.get());
        if waited > timeout {
            self.close.fire();
        }
        if waited > timeout + CLOSE_GRACE {
            self.kill.fire();
        }
    }

    /// Closes an idle connection in the drain, and otherwise lists it as one that can make room.
    fn check_idle(self: &Rc<Self>, now: Instant, is_draining: bool, idle: &IdleConnections) {
        if self.is_busy() {
            return;
        }
        let idle_for = running_time(now).saturating_duration_since(self.last_active.get());
        let mut entry = self.idle_entry.borrow_mut();
        if self.close.is_fired() {
            // hyper does not close a connection that has stalled in its first head. The entry
            // goes on the first tick after the signal, so hyper has a tick to close any other.
            let has_had_a_tick = entry.take().is_none();
            if has_had_a_tick && !self.is_http2 && idle_for >= MIN_IDLE + CLOSE_GRACE {
                self.kill.fire();
            }
        } else if is_draining && idle_for >= MIN_IDLE {
            self.close.fire();
        } else if entry.is_none() && idle_for + 2 * TICK >= MIN_IDLE {
            // It is listed a little early, so that it can make room as soon as its second is up.
            let (listed, evicted) = idle.insert(now - idle_for);
            *entry = Some(Box::new(listed));
            let client = Rc::downgrade(self);
            spawn_local(async move {
                if evicted.await.is_ok()
                    && let Some(client) = client.upgrade()
                {
                    client.close.fire();
                }
            });
        }
    }

    /// hyper misses a close while it holds unread bytes, such as a stray CRLF after a request.
    fn has_left(&self) -> bool {
        let stream = self.stream.borrow();
        let readiness = pin!(stream.tcp().ready(Interest::READABLE))
            .poll(&mut Context::from_waker(Waker::noop()));
        self.has_closed.get()
            || matches!(readiness, Poll::Ready(Ok(ready)) if ready.is_read_closed())
    }
}

/// The first head may have waited in the kernel's queue. One that seems older than this more likely
/// shows a step of the wall clock, which the kernel's stamps follow.
const MAX_ACCEPT_WAIT: Duration = Duration::from_secs(10);
/// How long an idle client has to take the notice of a close, such as a GOAWAY.
const CLOSE_GRACE: Duration = Duration::from_millis(500);
/// With two ticks on top, a tunnel still ends within 3 s of its client's close.
const TUNNEL_GRACE: Duration = Duration::from_secs(2);

//! A client's connection, as its task, its requests and the tick all see it.

use std::cell::{Cell, RefCell};
use std::io::{self, IoSlice};
use std::net::{IpAddr, SocketAddr};
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, Interest, ReadBuf};
use tokio::net::TcpStream;
use tokio::task::spawn_local;

use super::limits::{IdleConnections, IdleEntry, MIN_IDLE, Permit};
use super::local::Signal;
use super::unused::UnusedBuffer;
use super::websocket::Handshake;
use crate::base::counter::{CountGuard, Counter};
use crate::base::pause::{BEFORE_START, running_time, timeout};
use crate::export::metrics::TICK;
use crate::net::upstream::Upgraded;
use crate::net::{Received, Stream, with_read_buffer};

/// One client's connection. Its times are on the running clock, which leaves pauses out.
pub(super) struct Client {
    listen: Option<SocketAddr>,
    permit: Permit,
    is_http2: bool,
    close: Signal,
    kill: Rc<Signal>,
    /// Fires when the connection has fallen quiet, so that hyper's buffers can go.
    rest: Signal,
    read_buffer: UnusedBuffer,
    stream: RefCell<Stream>,
    /// Bytes that were read from the stream, and that the next read returns again.
    unread: RefCell<Bytes>,
    /// While this is `Some`, writes are added to it and do not reach the stream.
    held_writes: RefCell<Option<Vec<u8>>>,
    flushes: Cell<u64>,
    awaiting_flush: RefCell<Vec<Waker>>,
    /// The HTTP/2 chunks that hyper has not yet written, because they wait for the client's window.
    pending_writes: Counter,
    /// The bytes that were read and written since the latest request began.
    volume: Cell<usize>,
    /// The latest write found the socket full.
    is_write_blocked: Cell<bool>,
    /// The end of the stream has been read.
    has_closed: Cell<bool>,
    state: RefCell<ClientState>,
    open_requests: Cell<usize>,
    /// `client_timeout` runs from here, which is usually the end of the last request. A slow head
    /// cannot reset it.
    idle_since: Cell<Instant>,
    /// When the connection last showed that it is in use.
    last_active: Cell<Instant>,
    /// No request starts before this time on the real clock, though its head may have come earlier.
    /// A pipelined one starts when the client has taken the answer in front of it.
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
            rest: Signal::default(),
            read_buffer: UnusedBuffer::default(),
            flushes: Cell::new(0),
            awaiting_flush: RefCell::default(),
            volume: Cell::new(0),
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

    /// The `listen` of the upstream whose port it came to, or `None` for the main port.
    pub(super) fn listen(&self) -> Option<SocketAddr> {
        self.listen
    }

    pub(super) fn address(&self) -> Option<IpAddr> {
        Some(self.stream.borrow().tcp()?.peer_addr().ok()?.ip().to_canonical())
    }

    pub(super) fn is_refused(&self) -> bool {
        self.permit.is_refused()
    }

    pub(super) fn is_http2(&self) -> bool {
        self.is_http2
    }

    /// Asks the connection's task to close it once its open requests have ended.
    pub(super) fn close_signal(&self) -> &Signal {
        &self.close
    }

    /// Makes the connection's task drop it at once.
    pub(super) fn kill_signal(&self) -> &Rc<Signal> {
        &self.kill
    }

    pub(super) fn io(self: &Rc<Self>) -> ClientIo {
        ClientIo(self.clone())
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
    pub(super) fn put_back(&self, mut bytes: Vec<u8>) {
        bytes.extend_from_slice(&self.unread.take());
        self.unread.replace(bytes.into());
    }

    pub(super) fn has_unread(&self) -> bool {
        !self.unread.borrow().is_empty()
    }

    /// Watches the client while hyper does not. A next request is kept, and ends the watching.
    pub(super) fn poll_has_left(&self, cx: &mut Context<'_>) -> bool {
        if self.has_unread() {
            return false;
        }
        let mut bytes = Vec::new();
        let polled = poll_first_bytes(&mut self.stream.borrow_mut(), cx, &mut bytes);
        if let Poll::Ready(Some(arrived)) = polled {
            self.unread.replace(bytes.into());
            self.note_arrival(arrived);
        }
        polled == Poll::Ready(None)
    }

    /// Keeps hyper's writes back, until [`Self::take_held_writes`].
    pub(super) fn hold_writes(&self) {
        self.held_writes.replace(Some(Vec::new()));
    }

    pub(super) fn take_held_writes(&self) -> Vec<u8> {
        self.held_writes.take().unwrap_or_default()
    }

    pub(super) fn is_write_blocked(&self) -> bool {
        self.is_write_blocked.get()
    }

    /// Counts an HTTP/2 chunk as unwritten, until the guard is dropped.
    pub(super) fn pending_write(&self) -> CountGuard {
        self.pending_writes.increment()
    }

    pub(super) fn flush_mark(&self) -> FlushMark {
        FlushMark(self.flushes.get())
    }

    /// Is ready once all that was handed to hyper before `mark` has reached the socket.
    ///
    /// hyper has no call for that. This relies on hyper flushing its stream only after it has written
    /// all that it holds, which it does not promise. A test checks it.
    pub(super) fn poll_flushed(&self, mark: FlushMark, cx: &Context<'_>) -> Poll<()> {
        if self.flushes.get() > mark.0 {
            return Poll::Ready(());
        }
        let mut waiting = self.awaiting_flush.borrow_mut();
        if !waiting.iter().any(|other| other.will_wake(cx.waker())) {
            waiting.push(cx.waker().clone());
        }
        Poll::Pending
    }

    /// Whether hyper should give up its buffers, and is between two messages so that it can. If the
    /// connection falls quiet later, the current task is woken.
    pub(super) fn poll_rest(&self, cx: &Context<'_>) -> bool {
        !self.is_busy()
            && (self.rest.poll_fired(cx) || self.volume.get() > BULK)
            // The rest of an upload would be taken for the next request.
            && matches!(*self.state.borrow(), ClientState::Serving)
    }

    /// Whether it speaks HTTP/1.1 and has no open request. Outside a tunnel, its next bytes begin one.
    fn is_between_requests(&self) -> bool {
        self.open_requests.get() == 0 && !self.is_http2
    }

    /// Notes when the latest bytes arrived, which may end a request's head.
    pub(super) fn note_arrival(&self, at: Instant) {
        if self.is_between_requests() {
            self.head_arrived.set(Some(at));
            self.last_active.update(|active| active.max(running_time(at)));
            self.idle_entry.take();
        }
    }

    /// When the head arrived that hyper has just parsed, if that is known better than as "now".
    pub(super) fn take_head_arrival(&self) -> Option<Instant> {
        Some(self.head_arrived.take()?.max(self.earliest_start.get()))
    }

    pub(super) fn request_began(&self) {
        self.open_requests.update(|open| open + 1);
        self.volume.set(0);
        self.rest.reset();
        self.idle_entry.take();
    }

    pub(super) fn request_ended(&self, now: Instant) {
        self.open_requests.update(|open| open - 1);
        self.earliest_start.set(now);
        self.idle_since.set(running_time(now));
        self.last_active.set(self.idle_since.get());
    }

    /// Notes that bytes have passed. Between requests, they are a response's end or a head's start.
    fn bytes_passed(&self) {
        // HTTP/2 has traffic of its own, and its GOAWAY loses no request.
        if self.is_between_requests() {
            self.last_active.set(running_time(Instant::now()));
            self.idle_entry.take();
        }
    }

    fn note_write(&self, is_blocked: bool) {
        if self.is_write_blocked.replace(is_blocked) && !is_blocked {
            self.earliest_start.set(Instant::now());
        }
    }

    /// The upstream has closed its side of a tunnel, so the rest is as good as an idle connection.
    fn write_closed(&self) {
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
            self.read_buffer.tick();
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
        if idle_for >= TICK {
            self.rest.fire();
        }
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
        let is_read_closed = |tcp: &TcpStream| {
            let mut cx = Context::from_waker(Waker::noop());
            // A socket is nearly always writable, which saves tokio from listing a waiter.
            let readiness = pin!(tcp.ready(Interest::READABLE | Interest::WRITABLE)).poll(&mut cx);
            matches!(readiness, Poll::Ready(Ok(ready)) if ready.is_read_closed())
        };
        self.has_closed.get() || self.stream.borrow().tcp().is_some_and(is_read_closed)
    }
}

/// The point between two flushes at which something was handed to hyper.
#[derive(Clone, Copy)]
pub(super) struct FlushMark(u64);

/// The client's stream, lent to hyper, the relay or a tunnel.
pub(super) struct ClientIo(Rc<Client>);

impl ClientIo {
    pub(super) fn client(&self) -> &Client {
        &self.0
    }

    /// Closes the tap's side, and [reads on](linger).
    pub(super) async fn close_gently(mut self) {
        self.0.enter(ClientState::Lingering);
        if timeout(LINGER_TIMEOUT, self.shutdown()).await.is_some() {
            linger(&mut self).await;
        }
    }

    fn note_write(&self, written: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        self.0.note_write(written.is_pending());
        if let Poll::Ready(Ok(count)) = written {
            self.0.volume.update(|volume| volume + count);
            self.0.bytes_passed();
        }
        written
    }
}

impl AsyncRead for ClientIo {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let mut unread = self.0.unread.borrow_mut();
        if !unread.is_empty() {
            let count = unread.len().min(buf.remaining());
            buf.put_slice(&unread[..count]);
            *unread = unread.slice(count..);
            return Poll::Ready(Ok(()));
        }
        let mut stream = self.0.stream.borrow_mut();
        let room = buf.remaining();
        if self.0.is_between_requests() {
            let arrived = ready!(with_read_buffer(|buffer| {
                let buffer = &mut buffer[..room.min(MAX_FIRST_READ)];
                let received = ready!(stream.poll_receive(cx, buffer))?;
                buf.put_slice(&buffer[..received.length]);
                Poll::Ready(io::Result::Ok(received.at))
            }))?;
            self.0.note_arrival(arrived);
        } else {
            let polled = Pin::new(&mut *stream).poll_read(cx, buf);
            if polled?.is_pending() {
                self.0.read_buffer.note_pending(cx, buf);
                return Poll::Pending;
            }
        }
        self.0.read_buffer.note_use();
        self.0.volume.update(|volume| volume + room - buf.remaining());
        if room > 0 && buf.remaining() == room {
            self.0.has_closed.set(true);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ClientIo {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        if let Some(held) = &mut *self.0.held_writes.borrow_mut() {
            return Poll::Ready(io::Write::write(held, buf));
        }
        self.note_write(Pin::new(&mut *self.0.stream.borrow_mut()).poll_write(cx, buf))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if let Some(held) = &mut *self.0.held_writes.borrow_mut() {
            return Poll::Ready(io::Write::write_vectored(held, bufs));
        }
        self.note_write(Pin::new(&mut *self.0.stream.borrow_mut()).poll_write_vectored(cx, bufs))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.0.held_writes.borrow().is_none() {
            let flushed = Pin::new(&mut *self.0.stream.borrow_mut()).poll_flush(cx);
            self.0.note_write(flushed.is_pending());
            ready!(flushed)?;
        }
        self.0.flushes.update(|count| count + 1);
        self.0.awaiting_flush.take().into_iter().for_each(Waker::wake);
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.write_closed();
        Pin::new(&mut *self.0.stream.borrow_mut()).poll_shutdown(cx)
    }
}

/// Appends the start of a request to `bytes`, and returns when it arrived. `None` means that the
/// stream has ended.
pub(super) fn poll_first_bytes(
    stream: &mut Stream,
    cx: &mut Context<'_>,
    bytes: &mut Vec<u8>,
) -> Poll<Option<Instant>> {
    with_read_buffer(|buffer| {
        let received = ready!(stream.poll_receive(cx, &mut buffer[..MAX_FIRST_READ]));
        let Ok(received @ Received { length: 1.., .. }) = received else {
            return Poll::Ready(None);
        };
        bytes.extend_from_slice(&buffer[..received.length]);
        Poll::Ready(Some(received.at))
    })
}

/// Reads on for a while after the last write. Closing with bytes unread sends a reset, and a peer
/// that is still writing would see that in place of what it was sent.
pub(super) async fn linger(peer: &mut (impl AsyncRead + Unpin)) {
    let discarding = async {
        let mut buffer = vec![0; 16 << 10];
        while let Some(Ok(1..)) = timeout(LINGER_SILENCE, peer.read(&mut buffer)).await {}
    };
    timeout(LINGER_TIMEOUT, discarding).await;
}

/// The first head may have waited in the kernel's queue, even from before the process started. A step
/// of the wall clock at that time cannot be known, so no head counts as older than this.
const MAX_ACCEPT_WAIT: Duration = BEFORE_START;
/// How long an idle client has to take the notice of a close, such as a GOAWAY.
const CLOSE_GRACE: Duration = Duration::from_millis(500);
/// With two ticks on top, a tunnel still ends within 3 s of its client's close.
const TUNNEL_GRACE: Duration = Duration::from_secs(2);
/// After a request of this size, hyper's buffers have grown too large to keep until the next tick.
const BULK: usize = 64 << 10;
/// Fits hyper's first buffer without filling it, which would make hyper double it.
const MAX_FIRST_READ: usize = 8000;
const LINGER_TIMEOUT: Duration = Duration::from_secs(30);
const LINGER_SILENCE: Duration = Duration::from_secs(2);

//! A client's connection, as its task, its requests and the tick all see it.

use std::cell::{Cell, RefCell};
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};

use super::pool::Lease;
use super::stream::Stream;
use super::switch::Switch;

pub(super) struct Client {
    pub(super) port: Option<SocketAddr>,
    pub(super) is_refused: bool,
    /// Asks for a close once the open requests have ended.
    pub(super) close: Switch,
    /// Drops the connection.
    pub(super) kill: Rc<Switch>,
    /// An upload was left unread, so a close would become a reset and could destroy the response.
    pub(super) has_unread: Cell<bool>,
    /// The upstream's side, once a 101 has been sent on.
    pub(super) tunnel: Cell<Option<Lease>>,
    pub(super) is_tunnel: Cell<bool>,
    unsent: Unsent,
    idle_limit: Option<Duration>,
    requests: Cell<usize>,
    idle_since: Cell<Instant>,
    stream: RefCell<Stream>,
    /// Read from the stream, and to be read again.
    replay: RefCell<Bytes>,
    flushes: Cell<u64>,
    awaiting_flush: RefCell<Vec<Waker>>,
}

/// Keeps its client busy, for a response over HTTP/2 whose end may still wait for the window.
#[derive(Clone, Default)]
pub(super) struct Unsent(Rc<()>);

impl Client {
    pub(super) fn new(
        stream: Stream,
        port: Option<SocketAddr>,
        is_refused: bool,
        idle_limit: Option<Duration>,
        accepted: Instant,
    ) -> Self {
        Self {
            port,
            is_refused,
            close: Switch::default(),
            kill: Rc::default(),
            has_unread: Cell::new(false),
            tunnel: Cell::new(None),
            is_tunnel: Cell::new(false),
            unsent: Unsent::default(),
            idle_limit,
            requests: Cell::new(0),
            idle_since: Cell::new(accepted),
            stream: RefCell::new(stream),
            replay: RefCell::default(),
            flushes: Cell::new(0),
            awaiting_flush: RefCell::default(),
        }
    }

    pub(super) fn replay(&self, bytes: Bytes) {
        self.replay.replace(bytes);
    }

    pub(super) fn request_began(&self) {
        self.requests.update(|open| open + 1);
    }

    pub(super) fn request_ended(&self, now: Instant) {
        self.requests.update(|open| open - 1);
        self.idle_since.set(now);
    }

    pub(super) fn unsent(&self) -> Unsent {
        self.unsent.clone()
    }

    pub(super) fn is_busy(&self) -> bool {
        self.requests.get() > 0 || Rc::strong_count(&self.unsent.0) > 1
    }

    /// How often everything that was written has reached the socket.
    pub(super) fn flushes(&self) -> u64 {
        self.flushes.get()
    }

    pub(super) fn wake_after_flush(&self, waker: &Waker) {
        let mut waiting = self.awaiting_flush.borrow_mut();
        if !waiting.iter().any(|other| other.will_wake(waker)) {
            waiting.push(waker.clone());
        }
    }

    pub(super) fn tick(&self, now: Instant, is_draining: bool) {
        let is_idle = self.requests.get() == 0 && !self.is_tunnel.get();
        let deadline =
            self.idle_limit.filter(|_| is_idle).map(|limit| self.idle_since.get() + limit);
        if is_draining || deadline.is_some_and(|deadline| now > deadline) {
            self.close.throw();
        }
        if deadline.is_some_and(|deadline| now > deadline + GRACE)
            || (self.requests.get() > 0 && self.has_left())
        {
            self.kill.throw();
        }
    }

    /// hyper does not watch for a close while it holds unread bytes, such as a stray CRLF.
    fn has_left(&self) -> bool {
        let stream = self.stream.borrow();
        let readiness = pin!(stream.tcp().ready(Interest::READABLE))
            .poll(&mut Context::from_waker(Waker::noop()));
        matches!(readiness, Poll::Ready(Ok(ready)) if ready.is_read_closed())
    }
}

/// The client's stream, lent to hyper.
pub(super) struct ClientIo(pub(super) Rc<Client>);

impl AsyncRead for ClientIo {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (mut replay, mut stream) = (self.0.replay.borrow_mut(), self.0.stream.borrow_mut());
        if replay.is_empty() {
            return Pin::new(&mut *stream).poll_read(cx, buf);
        }
        let count = replay.len().min(buf.remaining());
        buf.put_slice(&replay[..count]);
        replay.advance(count);
        // After a few bytes alone, hyper would double its buffer for the life of the connection.
        if buf.remaining() > 0 {
            _ = Pin::new(&mut *stream).poll_read(cx, buf)?;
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
        Pin::new(&mut *self.0.stream.borrow_mut()).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut *self.0.stream.borrow_mut()).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut *self.0.stream.borrow_mut()).poll_flush(cx))?;
        self.0.flushes.update(|flushes| flushes + 1);
        self.0.awaiting_flush.take().into_iter().for_each(Waker::wake);
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.0.stream.borrow_mut()).poll_shutdown(cx)
    }
}

/// For an idle client to take the request to close, such as a GOAWAY.
const GRACE: Duration = Duration::from_millis(500);

//! An HTTP/1.1 connection to an upstream.
//!
//! hyper reaches the socket through a [`Gate`], which can stop it at the end of a streamed
//! response's head, so that the relay can take the socket. hyper would otherwise read on into the
//! body, and it cannot give back a half-decoded chunk.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io::{self, ErrorKind, IoSlice};
use std::mem::{self, MaybeUninit};
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper::header::{
    CONNECTION, CONTENT_ENCODING, CONTENT_LENGTH, HeaderMap, HeaderName, SERVER, TRAILER,
    TRANSFER_ENCODING,
};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use memchr::memchr_iter;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::task::spawn_local;
use tokio_util::task::AbortOnDropHandle;

use super::{MAX_RESPONSE_HEAD, PutBack, SendError, UpstreamBody};
use crate::base::counter::SharedGuard;
use crate::net::lists::{has_token, tokens};
use crate::net::{Stream, with_read_buffer};

/// A connection that carries one request at a time. Dropping it closes it at once.
pub(super) struct Http1Connection<B> {
    gate: Gate,
    /// hyper and its buffers come with a request, so a socket that waits after a relay has none.
    hyper: Option<(SendRequest<B>, ConnectionTask)>,
    /// How long the upstream is sure to keep it open after a response.
    keep_alive: Duration,
}

impl<B: PutBack> Http1Connection<B> {
    pub(super) async fn send(
        &mut self,
        request: Request<B>,
    ) -> Result<Response<UpstreamBody>, Box<SendError<B>>> {
        let (sender, _) = match &mut self.hyper {
            Some(hyper) => hyper,
            // Boxing keeps hyper's state out of the size of every request.
            none => none.insert(Box::pin(attach(self.gate.clone())).await?),
        };
        let response = sender.try_send_request(request).await?;
        if let Some(keep_alive) = keep_alive(response.headers()) {
            self.keep_alive = keep_alive;
        }
        if self.stopped_at().is_none() || !is_plainly_chunked(response.headers()) {
            self.resume();
        } else if has_token(response.headers(), &CONNECTION, "close") {
            self.keep_alive = Duration::ZERO;
        }
        Ok(response.map(UpstreamBody::Http1))
    }
}

impl<B> Http1Connection<B> {
    pub(super) fn new(socket: Socket, keep_alive: Duration) -> Self {
        let shared = Shared {
            socket: RefCell::new(Some(socket)),
            state: RefCell::new(State::Open(Bytes::new())),
            has_unsent: Cell::new(false),
            was_reset: Cell::new(false),
        };
        Self { gate: Gate(Rc::new(shared)), hyper: None, keep_alive }
    }

    /// Whether an idle connection can take a request: its upstream has neither closed nor spoken.
    pub(super) fn is_ready(&self) -> bool {
        if let Some((sender, _)) = &self.hyper {
            return sender.is_ready();
        }
        let (mut cx, mut byte) = (Context::from_waker(Waker::noop()), [MaybeUninit::uninit()]);
        let mut buf = ReadBuf::uninit(&mut byte);
        self.gate.poll_stream(|stream| stream.poll_read(&mut cx, &mut buf)).is_pending()
    }

    pub(super) fn keep_alive(&self) -> Duration {
        self.keep_alive
    }

    /// Makes hyper stop behind the next head, if that may announce a chunked body.
    pub(super) fn stop_after_head(&self) {
        let mut state = self.gate.0.state.borrow_mut();
        if matches!(&*state, State::Open(held) if held.is_empty()) {
            *state = State::AwaitingHead;
        }
    }

    /// When the head arrived, if hyper has stopped behind it and the whole request has left.
    pub(super) fn stopped_at(&self) -> Option<Instant> {
        match *self.gate.0.state.borrow() {
            State::Closed { arrived, .. } if !self.gate.0.has_unsent.get() => Some(arrived),
            _ => None,
        }
    }

    /// Lets hyper read on.
    pub(super) fn resume(&self) {
        let mut state = self.gate.0.state.borrow_mut();
        if let State::Closed { body_start, reader, .. } = &mut *state {
            if let Some(reader) = reader.take() {
                reader.wake();
            }
            *state = State::Open(mem::take(body_start));
        }
    }

    /// Takes the socket from hyper, with the bytes that came behind the head.
    pub(super) fn detach(self) -> Option<(Socket, Bytes)> {
        let State::Closed { body_start, .. } = self.gate.0.state.replace(State::AwaitingHead)
        else {
            return None;
        };
        Some((self.gate.0.socket.take()?, body_start))
    }

    pub(super) fn into_upgraded(self) -> Option<Upgraded> {
        Some(Upgraded { task: self.hyper?.1, gate: self.gate })
    }
}

/// hyper gets a task of its own, so that an upload goes on while the client reads nothing.
async fn attach<B: PutBack>(
    gate: Gate,
) -> Result<(SendRequest<B>, ConnectionTask), Box<SendError<B>>> {
    let mut builder = Builder::new();
    builder.preserve_header_case(true).max_buf_size(MAX_RESPONSE_HEAD).max_headers(MAX_HEADERS);
    let attached = builder.handshake(TokioIo::new(gate)).await;
    let (sender, connection) = attached.map_err(|error| SendError::new(error, None))?;
    let mut connection = Box::new(connection);
    let task = spawn_local(async move {
        poll_fn(|cx| connection.poll_without_shutdown(cx)).await.ok()?;
        Some(connection.into_parts().read_buf)
    });
    Ok((sender, AbortOnDropHandle::new(task)))
}

/// Returns what hyper has read and not used.
///
/// It must be aborted to close: hyper would first flush an upload, which a hung server never allows.
type ConnectionTask = AbortOnDropHandle<Option<Bytes>>;

/// A stream to an upstream, which counts in the [`SocketBudget`](super::SocketBudget).
pub struct Socket {
    pub stream: Stream,
    pub(super) _counted: SharedGuard,
}

/// The upstream's side of a connection that has answered with 101.
pub struct Upgraded {
    task: ConnectionTask,
    gate: Gate,
}

impl Upgraded {
    /// The socket, and the bytes that were read from it beyond the response's head.
    pub async fn into_socket(self) -> Option<(Socket, Bytes)> {
        let already_read = self.task.await.ok()??;
        Some((self.gate.0.socket.take()?, already_read))
    }
}

/// hyper reads and writes through one clone, and the connection keeps another.
#[derive(Clone)]
struct Gate(Rc<Shared>);

struct Shared {
    /// `None` once it has been taken.
    socket: RefCell<Option<Socket>>,
    state: RefCell<State>,
    /// The last write did not succeed, so a part of the request may not have left.
    has_unsent: Cell<bool>,
    /// A write saw a reset. The socket reports it only once, so the last read must be told.
    was_reset: Cell<bool>,
}

enum State {
    /// Reads pass, after these bytes that were held back.
    Open(Bytes),
    /// The next read begins a response's head.
    AwaitingHead,
    /// hyper has got a head, and waits for more.
    Closed { body_start: Bytes, arrived: Instant, reader: Option<Waker> },
}

impl Gate {
    fn poll_stream<T>(
        &self,
        poll: impl FnOnce(Pin<&mut Stream>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        match &mut *self.0.socket.borrow_mut() {
            Some(socket) => poll(Pin::new(&mut socket.stream)),
            None => Poll::Ready(Err(ErrorKind::NotConnected.into())),
        }
    }

    fn poll_head(&self, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<State>> {
        with_read_buffer(|buffer| {
            let room = MAX_READ.min(buf.remaining());
            let received = ready!(
                self.poll_stream(|mut stream| stream.poll_receive(cx, &mut buffer[..room]))
            )?;
            let bytes = &buffer[..received.length];
            // A head that comes in pieces is rare, and is left to hyper.
            let (head, rest) = bytes.split_at(head_length(bytes).unwrap_or(0));
            if head.starts_with(b"HTTP/1.1 200") && mentions_chunked(head) {
                buf.put_slice(head);
                let body_start = Bytes::copy_from_slice(rest);
                return Poll::Ready(Ok(State::Closed {
                    body_start,
                    arrived: received.at,
                    reader: None,
                }));
            }
            buf.put_slice(bytes);
            let is_interim = head.starts_with(b"HTTP/1.1 100") && rest.is_empty();
            Poll::Ready(Ok(if is_interim {
                State::AwaitingHead
            } else {
                State::Open(Bytes::new())
            }))
        })
    }

    /// Pretends that a write to a closed upstream has succeeded with `all`, so that reading goes on.
    ///
    /// A server that refuses an upload sends its answer and closes. hyper would give up at the failed
    /// write, and the client would get our 502 in place of the server's 413.
    fn poll_write_with<T>(
        &self,
        all: impl FnOnce() -> T,
        write: impl FnOnce(Pin<&mut Stream>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let written = self.poll_stream(write);
        self.0.has_unsent.set(!matches!(written, Poll::Ready(Ok(_))));
        let Poll::Ready(Err(error)) = &written else { return written };
        match error.kind() {
            ErrorKind::BrokenPipe => {}
            ErrorKind::ConnectionReset => self.0.was_reset.set(true),
            _ => return written,
        }
        Poll::Ready(Ok(all()))
    }
}

impl AsyncRead for Gate {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let room = buf.remaining();
        let state = &mut *self.0.state.borrow_mut();
        match state {
            State::Open(held) if held.is_empty() => {
                ready!(self.poll_stream(|stream| pin!(stream.take(MAX_READ as u64)).poll_read(cx, buf)))?;
            }
            State::Open(held) => {
                let count = held.len().min(room);
                buf.put_slice(&held[..count]);
                held.advance(count);
            }
            State::AwaitingHead => *state = ready!(self.poll_head(cx, buf))?,
            State::Closed { reader, .. } => {
                *reader = Some(cx.waker().clone());
                return Poll::Pending;
            }
        }
        let is_cut = self.0.was_reset.get() && buf.remaining() == room;
        Poll::Ready(if is_cut { Err(ErrorKind::ConnectionReset.into()) } else { Ok(()) })
    }
}

impl AsyncWrite for Gate {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_with(|| buf.len(), |stream| stream.poll_write(cx, buf))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let all = || bufs.iter().map(|buf| buf.len()).sum();
        self.poll_write_with(all, |stream| stream.poll_write_vectored(cx, bufs))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_write_with(|| (), |stream| stream.poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_stream(|stream| stream.poll_shutdown(cx))
    }
}

/// The length up to and with the first empty line. As in hyper, a line may end without its CR.
fn head_length(bytes: &[u8]) -> Option<usize> {
    memchr_iter(b'\n', bytes).find_map(|end| match bytes[end + 1..] {
        [b'\n', ..] => Some(end + 2),
        [b'\r', b'\n', ..] => Some(end + 3),
        _ => None,
    })
}

/// A quick test that keeps the gate open for most other responses. The parsed head decides.
fn mentions_chunked(head: &[u8]) -> bool {
    memchr_iter(b'k', head).any(|at| head[at.saturating_sub(4)..].starts_with(b"chunked"))
}

/// Whether the body is chunked, and has nothing that the relay leaves to hyper.
fn is_plainly_chunked(headers: &HeaderMap) -> bool {
    headers.get_all(TRANSFER_ENCODING).iter().eq(["chunked"])
        && [CONTENT_ENCODING, CONTENT_LENGTH, TRAILER]
            .iter()
            .all(|name| !headers.contains_key(name))
}

/// How long the connection may safely be idle after a response, if its headers tell.
fn keep_alive(headers: &HeaderMap) -> Option<Duration> {
    if closes_unannounced(headers) {
        return Some(Duration::ZERO);
    }
    let mut parameters =
        tokens(headers, &KEEP_ALIVE).filter_map(|it| str::from_utf8(it).ok()?.split_once('='));
    let (_, seconds) = parameters.find(|(name, _)| name.trim().eq_ignore_ascii_case("timeout"))?;
    let timeout = Duration::from_secs(seconds.trim_matches([' ', '"']).parse().ok()?);
    Some(timeout - KEEP_ALIVE_MARGIN.min(timeout / 2))
}

/// llama.cpp promises keep-alive and then closes after each stream. On a busy machine the close
/// comes late enough for the next request to be sent, and lost.
fn closes_unannounced(headers: &HeaderMap) -> bool {
    headers.contains_key(TRANSFER_ENCODING)
        && headers.get(SERVER).is_some_and(|server| server == "llama.cpp")
}

static KEEP_ALIVE: HeaderName = HeaderName::from_static("keep-alive");
/// The upstream's time starts before its response has arrived, and the next request travels too.
const KEEP_ALIVE_MARGIN: Duration = Duration::from_millis(1500);
/// For every head, hyper allocates two tables with 32 bytes for each possible header. A higher limit
/// would make a table reach 64 KiB, which glibc is slow to free.
const MAX_HEADERS: usize = 1024;
/// hyper doubles its buffer whenever a read fills it, so no read fills 64 KiB.
const MAX_READ: usize = (64 << 10) - 1;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_keep_alive_timeout_is_shortened_by_a_margin() {
        for (value, milliseconds) in [
            ("timeout=5, max=100", Some(3500)),
            ("max=7,Timeout = \"2\"", Some(1000)),
            ("timeout=1", Some(500)),
            ("timeout=0", Some(0)),
            ("timeout=-1", None),
            ("max=1", None),
        ] {
            let headers = HeaderMap::from_iter([(KEEP_ALIVE.clone(), value.parse().unwrap())]);
            assert_eq!(keep_alive(&headers), milliseconds.map(Duration::from_millis), "{value}");
        }
    }
}

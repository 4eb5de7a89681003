//! Stops hyper at the end of a streamed response's head, so that the relay can take the socket.
//!
//! hyper would otherwise read on into the body, and it cannot give back a half-decoded chunk.

use std::cell::{Cell, RefCell};
use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Instant;

use bytes::{Buf, Bytes};
use memchr::memchr_iter;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::net::{Stream, with_read_buffer};

/// An upstream's stream. hyper reads and writes through one clone, and its owner keeps another.
#[derive(Clone)]
pub(super) struct HeadGate(Rc<Shared>);

struct Shared {
    /// This is `None` once the stream has been taken.
    stream: RefCell<Option<Stream>>,
    state: RefCell<State>,
    /// The last write did not succeed, so hyper may still hold a part of the request.
    has_unsent: Cell<bool>,
}

enum State {
    /// Reads pass, after these bytes that were held back.
    Open(Bytes),
    /// The next read begins a response's head.
    AwaitingHead,
    /// hyper has got a head, and waits for more.
    Closed { body_start: Bytes, arrived: Instant, reader: Option<Waker> },
}

impl HeadGate {
    pub(super) fn new(stream: Stream) -> Self {
        Self(Rc::new(Shared {
            stream: RefCell::new(Some(stream)),
            state: RefCell::new(State::Open(Bytes::new())),
            has_unsent: Cell::new(false),
        }))
    }

    /// Makes the gate close behind the next head, if that may announce a chunked body.
    pub(super) fn await_head(&self) {
        let mut state = self.0.state.borrow_mut();
        if matches!(&*state, State::Open(held) if held.is_empty()) {
            *state = State::AwaitingHead;
        }
    }

    /// When the head arrived, if the gate has closed behind it and the whole request has left.
    pub(super) fn stopped_at(&self) -> Option<Instant> {
        match *self.0.state.borrow() {
            State::Closed { arrived, .. } if !self.0.has_unsent.get() => Some(arrived),
            _ => None,
        }
    }

    /// Lets hyper read on.
    pub(super) fn open(&self) {
        let mut state = self.0.state.borrow_mut();
        if let State::Closed { body_start, reader, .. } = &mut *state {
            if let Some(reader) = reader.take() {
                reader.wake();
            }
            *state = State::Open(std::mem::take(body_start));
        }
    }

    /// Takes the stream away from hyper, with the bytes that were read from it and held back.
    pub(super) fn take(&self) -> Option<(Stream, Bytes)> {
        let held = match self.0.state.replace(State::AwaitingHead) {
            State::Open(held) | State::Closed { body_start: held, .. } => held,
            State::AwaitingHead => Bytes::new(),
        };
        Some((self.0.stream.take()?, held))
    }

    fn poll_stream<T>(
        &self,
        poll: impl FnOnce(Pin<&mut Stream>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        match &mut *self.0.stream.borrow_mut() {
            Some(stream) => poll(Pin::new(stream)),
            None => Poll::Ready(Err(ErrorKind::NotConnected.into())),
        }
    }

    fn poll_head(&self, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<State>> {
        with_read_buffer(|buffer| {
            let room = buffer.len().min(buf.remaining());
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

    fn note_write<T>(&self, written: Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        self.0.has_unsent.set(!matches!(written, Poll::Ready(Ok(_))));
        written
    }
}

impl AsyncRead for HeadGate {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let state = &mut *self.0.state.borrow_mut();
        match state {
            State::Open(held) if held.is_empty() => {
                return self.poll_stream(|stream| stream.poll_read(cx, buf));
            }
            State::Open(held) => {
                let count = held.len().min(buf.remaining());
                buf.put_slice(&held[..count]);
                held.advance(count);
            }
            State::AwaitingHead => *state = ready!(self.poll_head(cx, buf))?,
            State::Closed { reader, .. } => {
                *reader = Some(cx.waker().clone());
                return Poll::Pending;
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for HeadGate {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.note_write(self.poll_stream(|stream| stream.poll_write(cx, buf)))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.note_write(self.poll_stream(|stream| stream.poll_write_vectored(cx, bufs)))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.note_write(self.poll_stream(|stream| stream.poll_flush(cx)))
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
    memchr::memmem::find(head, b"chunked").is_some()
}

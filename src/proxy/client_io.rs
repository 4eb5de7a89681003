//! Reads and writes a client's stream, and tells the [`Client`] what passes.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};

use super::client::{Client, ClientState};
use crate::base::pause::timeout;
use crate::net::{Received, Stream, with_read_buffer};

/// The client's stream, lent to hyper, the relay or a tunnel.
pub(super) struct ClientIo(pub(super) Rc<Client>);

impl ClientIo {
    /// Watches the client while hyper does not. A next request is kept, and ends the watching.
    pub(super) fn poll_has_left(&self, cx: &mut Context<'_>) -> bool {
        if !self.0.unread.borrow().is_empty() {
            return false;
        }
        let mut bytes = Vec::new();
        let polled = poll_first_bytes(&mut self.0.stream.borrow_mut(), cx, &mut bytes);
        if let Poll::Ready(Some(arrived)) = polled {
            self.0.unread.replace(bytes.into());
            self.0.note_arrival(arrived);
        }
        polled == Poll::Ready(None)
    }

    /// Reads on for a while after the last response. Closing with bytes unread sends a reset, and a
    /// client that is still writing would see that in place of the response.
    pub(super) async fn linger(mut self) {
        self.0.enter(ClientState::Lingering);
        let discarding = async {
            let mut buffer = vec![0; 16 << 10];
            _ = self.shutdown().await;
            while let Some(Ok(1..)) = timeout(LINGER_SILENCE, self.read(&mut buffer)).await {}
        };
        _ = timeout(LINGER_TIMEOUT, discarding).await;
    }

    fn note_write(&self, written: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        self.0.is_write_blocked.set(written.is_pending());
        if written.is_ready() {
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
            ready!(Pin::new(&mut *stream).poll_read(cx, buf))?;
        }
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
            self.0.is_write_blocked.set(flushed.is_pending());
            ready!(flushed)?;
        }
        self.0.flushes.record_flush();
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

/// The most that hyper holds of an upload, and of a response for a slow reader.
pub(super) const BUFFER_SIZE: usize = 32 << 10;
/// This fits hyper's first buffer without filling it, which would make hyper double it.
const MAX_FIRST_READ: usize = 8000;
const LINGER_TIMEOUT: Duration = Duration::from_secs(30);
const LINGER_SILENCE: Duration = Duration::from_secs(2);

//! Copies an upgraded connection, such as a WebSocket, in both directions.

use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Instant;

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf, copy_bidirectional};

use super::client::ClientState;
use super::client_io::ClientIo;
use super::thread_state::ThreadState;
use super::websocket::WebSocket;
use crate::meter::Ending;
use crate::meter::record::Cause;
use crate::net::upstream::Upgraded;
use crate::proxy::observe::{Handshake, Side};

/// Runs until both sides have closed, or one fails. The client's tick ends a tunnel that only one
/// side has closed. With a `handshake`, the tunnel is a WebSocket that is metered.
pub(super) async fn run(
    thread: &ThreadState,
    mut client: ClientIo,
    upstream: Upgraded,
    handshake: Option<Box<Handshake>>,
) -> io::Result<()> {
    let connection = client.0.clone();
    connection.enter(ClientState::Tunnel);
    let (mut upstream, already_read) =
        upstream.into_stream().await.ok_or(io::ErrorKind::ConnectionAborted)?;
    let copying = pin!(async {
        let Some(handshake) = handshake else {
            return copy(&mut client, &mut upstream, &already_read).await;
        };
        let websocket = &*WebSocket::open(&thread.proxy, &thread.websockets, handshake);
        let mut client = MeteredIo { io: &mut client, side: Side::Client, websocket };
        let mut upstream = MeteredIo { io: &mut upstream, side: Side::Server, websocket };
        copy(&mut client, &mut upstream, &already_read).await
    });
    connection.close.run_until_fired(copying).await.transpose()?;
    Ok(())
}

async fn copy(
    client: &mut (impl AsyncRead + AsyncWrite + Unpin),
    upstream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    already_read: &[u8],
) -> io::Result<()> {
    client.write_all(already_read).await?;
    client.flush().await?;
    copy_bidirectional(client, upstream).await?;
    Ok(())
}

/// The stream to one side of a WebSocket. It tells the meter what was written to that side, and
/// when that side has gone.
struct MeteredIo<'a, T> {
    io: &'a mut T,
    side: Side,
    websocket: &'a WebSocket,
}

impl<T> MeteredIo<'_, T> {
    fn note_gone(&self, side: Side) {
        self.websocket.close(match side {
            Side::Client => Ending::ClientLeft,
            Side::Server => Ending::Failed(Cause::BodyBroken),
        });
    }

    fn note_write<R>(&self, written: &Poll<io::Result<R>>, now: Instant) {
        if self.side == Side::Client {
            self.websocket.set_read_wait(written.is_pending(), now);
        }
        if let Poll::Ready(Err(_)) = written {
            self.note_gone(self.side);
        }
    }
}

/// If neither side has gone, the tap has dropped the tunnel because it saw the client leave. At a
/// shutdown, the requests have ended before that.
impl<T> Drop for MeteredIo<'_, T> {
    fn drop(&mut self) {
        self.websocket.close(Ending::ClientLeft);
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for MeteredIo<'_, T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let result = ready!(Pin::new(&mut *self.io).poll_read(cx, buf));
        // A clean end counts once all bytes in front of it are written, in `poll_shutdown`.
        if result.is_err() {
            self.note_gone(self.side);
        }
        Poll::Ready(result)
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for MeteredIo<'_, T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        if !self.websocket.poll_has_room(cx) {
            return Poll::Pending;
        }
        let now = Instant::now();
        let written = Pin::new(&mut *self.io).poll_write(cx, buf);
        self.note_write(&written, now);
        if let Poll::Ready(Ok(length)) = written {
            self.websocket.passed(self.side.other(), &buf[..length], now);
        }
        written
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let flushed = Pin::new(&mut *self.io).poll_flush(cx);
        self.note_write(&flushed, Instant::now());
        flushed
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.note_gone(self.side.other());
        Pin::new(&mut *self.io).poll_shutdown(cx)
    }
}

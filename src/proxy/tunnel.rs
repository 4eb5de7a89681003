//! Copies an upgraded connection, such as a WebSocket, in both directions.
//!
//! The two directions are independent. When one side has gone, what it said last still reaches the
//! other, even if that one goes on sending.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Poll, ready};
use std::time::Instant;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, sink, split};

use super::client::{Client, ClientState, linger};
use super::local::Signal;
use super::websocket::{Handshake, Side, WebSocket};
use super::worker::ThreadState;
use crate::net::upstream::Upgraded;

/// Runs until both sides have closed. The client's tick ends a tunnel that only one side has closed.
/// With a `handshake`, the tunnel is a WebSocket that is metered.
pub(super) async fn run(
    thread: &Rc<ThreadState>,
    client: &Rc<Client>,
    upstream: Upgraded,
    handshake: Option<Box<Handshake>>,
) {
    client.enter(ClientState::Tunnel);
    let Some((mut socket, already_read)) = upstream.into_socket().await else { return };
    let (from_server, to_server) = split(&mut socket.stream);
    let tunnel = Tunnel {
        websocket: handshake.map(|handshake| WebSocket::open(thread, handshake)),
        has_copied: Default::default(),
    };
    let both = pin!(async {
        tokio::join!(
            tunnel.carry(Side::Client, client.io(), to_server),
            tunnel.carry(Side::Server, (&already_read[..]).chain(from_server), client.io()),
        )
    });
    client.close_signal().run_until_fired(both).await;
}

struct Tunnel {
    websocket: Option<Rc<WebSocket>>,
    /// For each sender, fires when nothing more of it is passed on.
    has_copied: [Signal; 2],
}

impl Tunnel {
    async fn carry(
        &self,
        sender: Side,
        mut from: impl AsyncRead + Unpin,
        mut to: impl AsyncWrite + Unpin,
    ) {
        let copied = self.copy(sender, &mut from, &mut to).await;
        self.has_copied[sender as usize].fire();
        if copied.is_ok() {
            return;
        }
        // A server that has gone may have ended its answer first, which the other direction shows.
        if sender == Side::Server {
            self.note_gone(Side::Client);
        }
        // The sender may read only once it has written, so it must not be held up.
        let discarding = async {
            let mut nowhere = sink();
            let discarding = pin!(tokio::io::copy(&mut from, &mut nowhere));
            self.has_copied[sender.other() as usize].run_until_fired(discarding).await;
        };
        Box::pin(discarding).await;
        Box::pin(linger(&mut from)).await;
    }

    /// Copies until the sender has closed or failed. An error means that the receiver has gone.
    async fn copy(
        &self,
        sender: Side,
        from: &mut (impl AsyncRead + Unpin),
        to: &mut (impl AsyncWrite + Unpin),
    ) -> io::Result<()> {
        let mut buffer = vec![0; BUFFER_SIZE];
        while let Ok(length @ 1..) = from.read(&mut buffer).await {
            self.write(sender, &buffer[..length], to).await?;
        }
        self.note_gone(sender);
        _ = to.shutdown().await;
        Ok(())
    }

    /// Writes and flushes `bytes`, and shows the meter each part when it has left.
    async fn write(
        &self,
        sender: Side,
        mut bytes: &[u8],
        to: &mut (impl AsyncWrite + Unpin),
    ) -> io::Result<()> {
        let Some(websocket) = &self.websocket else {
            to.write_all(bytes).await?;
            return to.flush().await;
        };
        let writing = poll_fn(|cx| {
            while !bytes.is_empty() {
                ready!(websocket.poll_room(cx));
                let now = Instant::now();
                let written = Pin::new(&mut *to).poll_write(cx, bytes);
                websocket.note_write(sender, written.is_pending());
                let length = ready!(written)?;
                if length == 0 {
                    return Poll::Ready(Err(ErrorKind::WriteZero.into()));
                }
                websocket.passed(sender, &bytes[..length], now);
                bytes = &bytes[length..];
            }
            let flushed = Pin::new(&mut *to).poll_flush(cx);
            websocket.note_write(sender, flushed.is_pending());
            flushed
        });
        writing.await
    }

    fn note_gone(&self, side: Side) {
        if let Some(websocket) = &self.websocket {
            websocket.note_gone(side);
        }
    }
}

/// If neither side has gone, the tap has dropped the tunnel because it saw the client leave. At a
/// shutdown, the requests have ended before that.
impl Drop for Tunnel {
    fn drop(&mut self) {
        self.note_gone(Side::Client);
    }
}

const BUFFER_SIZE: usize = 8 << 10;

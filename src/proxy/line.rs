//! An HTTP/1.1 connection to an upstream, driven by the task that is using it.
//!
//! In a task of its own, each chunk would cost two more turns of the scheduler, and would wait for
//! the reads of all other streams that are ready before it is written.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};

use atomic_waker::AtomicWaker;
use bytes::Bytes;
use hyper::body::Incoming;
use hyper::client::conn::{TrySendError, http1};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::task::coop::unconstrained;

use super::body::Upload;
use super::stream::{Forgiving, Stream};

/// Dropping it closes the connection at once, even with an upload that the server does not take.
pub(super) struct Line {
    sender: http1::SendRequest<Upload>,
    /// `None` once it has ended.
    connection: Option<http1::Connection<TokioIo<Forgiving>, Upload>>,
    /// What a clean end has left: the socket, and what was read from it beyond the last message.
    remains: Option<(Stream, Bytes)>,
    alarm: Arc<Alarm>,
    /// Rings `alarm`.
    waker: Waker,
}

impl Line {
    /// `buffer` is for each direction, and so the limit on a response's head.
    pub(super) async fn open(stream: Stream, buffer: usize) -> hyper::Result<Box<Self>> {
        let mut builder = http1::Builder::new();
        builder.preserve_header_case(true).max_buf_size(buffer);
        let (sender, connection) = builder.handshake(TokioIo::new(Forgiving::new(stream))).await?;
        let alarm = Arc::new(Alarm { has_rung: true.into(), sleeper: AtomicWaker::new() });
        let waker = alarm.clone().into();
        Ok(Box::new(Self { sender, connection: Some(connection), remains: None, alarm, waker }))
    }

    /// Whether an idle line can take a request. Nobody else notices that the server has closed it.
    pub(super) fn is_ready(&mut self) -> bool {
        self.turn();
        self.sender.is_ready()
    }

    pub(super) async fn send(
        &mut self,
        request: Request<Upload>,
    ) -> Result<Response<Incoming>, TrySendError<Request<Upload>>> {
        // Out of its task's budget, the channel would ask `drive`'s idle waker for another poll.
        let mut response = pin!(unconstrained(self.sender.try_send_request(request)));
        poll_fn(|cx| self.drive(cx, |cx| response.as_mut().poll(cx))).await
    }

    /// Polls `wanted`, which only this connection can make ready, and turns the connection for it.
    pub(super) fn drive<T>(
        &mut self,
        cx: &Context<'_>,
        mut wanted: impl FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        loop {
            if let Poll::Ready(value) = wanted(&mut Context::from_waker(Waker::noop())) {
                return Poll::Ready(value);
            }
            if !self.turn() {
                // All that can ring the alarm runs on this thread, so it cannot have rung since.
                self.alarm.sleeper.register(cx.waker());
                return Poll::Pending;
            }
        }
    }

    /// Turns the connection to its end. After a 101, that leaves the socket for the tunnel.
    pub(super) async fn run(mut self: Box<Self>) -> Option<(Stream, Bytes)> {
        poll_fn(|cx| {
            _ = self.drive(cx, |_| Poll::<()>::Pending);
            if self.connection.is_none() { Poll::Ready(self.remains.take()) } else { Poll::Pending }
        })
        .await
    }

    /// Polls the connection if it has asked to be, and says whether it had.
    fn turn(&mut self) -> bool {
        let has_rung = self.alarm.has_rung.load(Relaxed);
        self.alarm.has_rung.store(false, Relaxed);
        let Some(connection) = self.connection.as_mut().filter(|_| has_rung) else { return false };
        if let Poll::Ready(ended) =
            connection.poll_without_shutdown(&mut Context::from_waker(&self.waker))
        {
            let parts =
                self.connection.take().filter(|_| ended.is_ok()).map(http1::Connection::into_parts);
            self.remains = parts.map(|parts| (parts.io.into_inner().stream, parts.read_buf));
        }
        true
    }
}

/// Wakes the line's user if that is waiting. While it is running, it only takes note.
struct Alarm {
    has_rung: AtomicBool,
    sleeper: AtomicWaker,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.has_rung.store(true, Relaxed);
        self.sleeper.wake();
    }
}

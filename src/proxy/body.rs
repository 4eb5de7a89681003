//! Carries a response's body to the client.
//!
//! It shows a frame to the meter by reference, and hands that same frame on.

use std::mem;
use std::ops::ControlFlow::{self, Break, Continue};
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use bytes::{Buf, Bytes};
use hyper::body::{Body, Frame, SizeHint};
use tokio::task::yield_now;

use super::client::{Client, FlushMark};
use super::exchange::{BodyBroken, CloseOnDrop, RequestBody, has_no_more_frames};
use super::headers::clean_trailers;
use crate::base::counter::{CountGuard, Counter};
use crate::meter::record::ErrorCode;
use crate::meter::{Ending, Metered};
use crate::net::upstream::{PooledConnection, UpstreamBody};

/// The response's body, on its way to the client.
pub(super) enum ResponseBody {
    Forwarding(Forwarding),
    /// The upstream's body broke. hyper drops what it has not yet written when it sees an error,
    /// so the error waits until the client has all that came before it.
    Breaking(Delivery),
    /// hyper writes only the head, and then the relay takes the connection.
    Relayed,
    /// The tap's own answer, or nothing once a forwarded body has ended.
    Whole(Bytes),
}

impl ResponseBody {
    pub(super) fn forward(
        guard: CloseOnDrop,
        body: UpstreamBody,
        connection: PooledConnection<RequestBody>,
    ) -> Self {
        let delivery = Delivery::new(guard.exchange().client().clone());
        if delivery.client.is_write_blocked() && !delivery.client.is_http2() {
            // hyper asks for no frame while it still holds an earlier answer.
            guard.exchange().begin_read_wait();
        }
        let is_empty = has_no_more_frames(&body, delivery.client.is_http2());
        let forwarding = Forwarding { guard, body, connection, delivery, being_metered: None };
        let mut response = Self::Forwarding(forwarding);
        if is_empty {
            response.end(Ending::Clean);
        }
        response
    }

    fn end(&mut self, ending: Ending) {
        let Self::Forwarding(forwarding) = mem::replace(self, Self::Whole(Bytes::new())) else {
            return;
        };
        let Forwarding { guard, connection, delivery, .. } = forwarding;
        if ending != Ending::Clean {
            *self = Self::Breaking(delivery);
        } else if guard.exchange().is_upload_complete() {
            connection.release(Instant::now());
        }
        guard.close(ending);
    }
}

impl Body for ResponseBody {
    type Data = Chunk;
    type Error = BodyBroken;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Chunk>, BodyBroken>>> {
        let this = self.get_mut();
        loop {
            match this {
                Self::Forwarding(forwarding) => match ready!(forwarding.poll_frame(cx)) {
                    Continue(frame) => {
                        if frame.is_trailers() || forwarding.has_no_more_frames() {
                            this.end(Ending::Clean);
                        }
                        return Poll::Ready(Some(Ok(frame)));
                    }
                    Break(ending) => this.end(ending),
                },
                Self::Breaking(delivery) => {
                    ready!(delivery.poll_delivered(cx));
                    return Poll::Ready(Some(Err(BodyBroken)));
                }
                Self::Relayed => return Poll::Pending,
                Self::Whole(bytes) if bytes.is_empty() => return Poll::Ready(None),
                Self::Whole(bytes) => {
                    let chunk = Chunk { bytes: mem::take(bytes), _pending: None };
                    return Poll::Ready(Some(Ok(Frame::data(chunk))));
                }
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        matches!(self, Self::Whole(bytes) if bytes.is_empty())
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Forwarding(forwarding) => forwarding.body.size_hint(),
            Self::Breaking(_) | Self::Relayed => SizeHint::new(),
            Self::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
        }
    }
}

/// A response whose body is still coming from the upstream.
pub(super) struct Forwarding {
    guard: CloseOnDrop,
    body: UpstreamBody,
    connection: PooledConnection<RequestBody>,
    delivery: Delivery,
    /// A compressed chunk that the meter needs several turns for, and when it arrived.
    being_metered: Option<Box<(Bytes, Instant)>>,
}

impl Forwarding {
    /// The next frame, or how the body ended.
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<ControlFlow<Ending, Frame<Chunk>>> {
        let exchange = self.guard.exchange();
        // hyper asks for a frame only when it has room for one.
        exchange.end_read_wait();
        if let Some(ending) = exchange.poll_aborted(cx) {
            return Poll::Ready(Break(ending));
        }
        if let Some(unfinished) = self.being_metered.take() {
            let (chunk, arrived) = *unfinished;
            let metered = exchange.response_chunk(&[], arrived);
            return self.hand_on(chunk, arrived, metered, cx).map(Continue);
        }
        match ready!(Pin::new(&mut self.body).poll_frame(cx)).map(|it| it.map(Frame::into_data)) {
            Some(Ok(Ok(chunk))) => {
                let arrived = Instant::now();
                let metered = exchange.response_chunk(&chunk, arrived);
                self.hand_on(chunk, arrived, metered, cx).map(Continue)
            }
            Some(Ok(Err(mut trailers))) => {
                clean_trailers(&mut trailers);
                Poll::Ready(Continue(self.delivery.track(trailers)))
            }
            Some(Err(_)) => Poll::Ready(Break(Ending::Failed(ErrorCode::BodyBroken))),
            None => Poll::Ready(Break(Ending::Clean)),
        }
    }

    /// Gives a chunk to hyper once it is metered. Until then, other streams run between the turns.
    fn hand_on(
        &mut self,
        chunk: Bytes,
        arrived: Instant,
        metered: Metered,
        cx: &mut Context<'_>,
    ) -> Poll<Frame<Chunk>> {
        if metered == Metered::Partly {
            self.being_metered = Some(Box::new((chunk, arrived)));
            // Unlike a plain wake-up, this lets the runtime look at its sockets first.
            _ = pin!(yield_now()).poll(cx);
            return Poll::Pending;
        }
        if !self.has_no_more_frames() {
            self.guard.exchange().begin_read_wait();
        }
        Poll::Ready(self.delivery.track(Frame::data(chunk)))
    }

    fn has_no_more_frames(&self) -> bool {
        has_no_more_frames(&self.body, self.delivery.client.is_http2())
    }
}

/// Tracks whether all that a response has handed to hyper has reached the client's socket.
pub(super) struct Delivery {
    client: Rc<Client>,
    /// When the head or the latest frame was handed over.
    handed_over: FlushMark,
    /// The chunks that hyper holds. Over HTTP/2 a flush leaves out those that wait for the window.
    http2_chunks: Option<Counter>,
}

impl Delivery {
    fn new(client: Rc<Client>) -> Self {
        let handed_over = client.flush_mark();
        Self { http2_chunks: client.is_http2().then(Counter::default), client, handed_over }
    }

    fn track(&mut self, frame: Frame<Bytes>) -> Frame<Chunk> {
        self.handed_over = self.client.flush_mark();
        let pending = self.http2_chunks.as_ref().map(|chunks| PendingWrite {
            _in_response: chunks.increment(),
            _in_connection: self.client.pending_write(),
        });
        frame.map_data(|bytes| Chunk { bytes, _pending: pending })
    }

    fn poll_delivered(&self, cx: &Context<'_>) -> Poll<()> {
        let holds_chunks = self.http2_chunks.as_ref().is_some_and(|chunks| chunks.get() > 0);
        let mark = if holds_chunks { self.client.flush_mark() } else { self.handed_over };
        self.client.poll_flushed(mark, cx)
    }
}

/// A piece of a response's body. hyper drops it once it has been written.
pub(super) struct Chunk {
    bytes: Bytes,
    _pending: Option<PendingWrite>,
}

impl Buf for Chunk {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
    }
}

/// Counts a chunk as unwritten, for its response and for its connection.
struct PendingWrite {
    _in_response: CountGuard,
    _in_connection: CountGuard,
}

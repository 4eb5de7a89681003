//! An HTTP/2 connection to an upstream.
//!
//! It uses h2 directly, because hyper hides the upstream's limit of streams and never gives back
//! a request that was refused.

use std::cell::Cell;
use std::future::{pending, poll_fn};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use bytes::Bytes;
use h2::client::{Builder, SendRequest};
use h2::{Ping, PingPong, Reason, RecvStream};
use hyper::header::CONTENT_LENGTH;
use hyper::{Request, Response};

use super::body::{Http2Body, UpstreamBody};
use super::error::{Failure, SendError, Unprocessed};
use super::head::{self, MAX_RESPONSE_HEAD};
use super::task::Task;
use super::upload::{PutBack, Upload};
use crate::base::counter::Counter;
use crate::base::pause;
use crate::meter::record::Cause;
use crate::net::Stream;

/// A connection that many requests share. Dropping it closes it at once.
pub(super) struct Http2Connection {
    sender: SendRequest<Bytes>,
    task: Task<()>,
    missed_ping: Rc<Cell<bool>>,
    pub(super) streams: Counter,
    /// When a request last ended cleanly on it.
    pub(super) last_used: Cell<Instant>,
}

impl Http2Connection {
    /// Returns once the upstream has said how many streams it allows, so that none is one too many.
    pub(super) async fn handshake(stream: Stream, ping: Option<Duration>) -> Result<Self, Failure> {
        let mut builder = Builder::new();
        // The streams' windows bound the memory. The connection's window is far larger than their
        // sum, so that slow readers can neither starve other streams nor get the connection closed.
        builder.initial_window_size(64 << 10).initial_connection_window_size(1 << 30);
        builder.max_send_buffer_size(64 << 10).max_header_list_size(MAX_DECODED_HEAD);
        // Failures of single streams must never add up to the end of the connection.
        builder.max_local_error_reset_streams(None);
        builder.initial_max_send_streams(0).enable_push(false);
        let (sender, mut connection) = builder.handshake(stream).await?;

        let ended = poll_fn(|cx| match Pin::new(&mut connection).poll(cx) {
            Poll::Ready(result) => Poll::Ready(Some(result)),
            Poll::Pending if sender.current_max_send_streams() > 0 => Poll::Ready(None),
            Poll::Pending => Poll::Pending,
        });
        let is_open = match ended.await {
            None => true,
            // A GOAWAY may come with the settings. The request then finds it, and is sent again.
            Some(_) if sender.current_max_send_streams() > 0 => false,
            Some(result) => {
                result?;
                let detail = "it closed the connection before its HTTP/2 settings";
                return Err(Failure::new(Cause::ClosedBeforeHead, detail));
            }
        };

        let missed_ping = Rc::new(Cell::new(false));
        let missed = missed_ping.clone();
        let pings = connection.ping_pong();
        let connection = is_open.then(|| Box::new(connection));
        let task = Task::spawn(async move {
            let Some(mut connection) = connection else { return };
            tokio::select! {
                biased;
                _ = &mut connection => {}
                () = ping_until_unanswered(pings, ping) => missed.set(true),
            }
        });
        let last_used = Cell::new(Instant::now());
        Ok(Self { sender, task, missed_ping, streams: Counter::default(), last_used })
    }

    pub(super) async fn send<B: PutBack>(
        &self,
        request: Request<B>,
    ) -> Result<Response<UpstreamBody>, Box<SendError<B>>> {
        let (mut head, body) = request.into_parts();
        head.extensions.clear();
        let copy = Request::from_parts(head.clone(), ());
        let (mut response, stream) =
            match self.sender.clone().send_request(copy, body.is_end_stream()) {
                Ok(opened) => opened,
                Err(error) if self.is_closed() => {
                    let request = Request::from_parts(head, body);
                    return Err(SendError::new(error, Some(Unprocessed::Refused(request))));
                }
                Err(error) => return Err(SendError::new(error, None)),
            };

        let mut upload = Upload::new(body, stream);
        let answered = poll_fn(|cx| {
            let polled = Pin::new(&mut response).poll(cx);
            if polled.is_pending() {
                _ = upload.poll(cx);
            }
            polled
        });
        match answered.await {
            Ok(response) => receive(response, upload).map_err(|it| SendError::new(it, None)),
            Err(error) if proves_unprocessed(&error) => {
                let request = upload.rewind().map(|body| Request::from_parts(head, body));
                Err(SendError::new(error, request.map(Unprocessed::Refused)))
            }
            Err(_) if self.missed_ping.get() => {
                let detail = "it answered no ping within http2_ping";
                Err(SendError::new(Failure::new(Cause::ClosedBeforeHead, detail), None))
            }
            Err(error) => Err(SendError::new(error, None)),
        }
    }

    /// Whether it takes no new stream, because it has ended or got a GOAWAY.
    pub(super) fn is_closed(&self) -> bool {
        let ready = self.sender.clone().poll_ready(&mut Context::from_waker(Waker::noop()));
        matches!(ready, Poll::Ready(Err(_)))
    }

    pub(super) fn max_streams(&self) -> usize {
        self.sender.current_max_send_streams().min(MAX_STREAMS)
    }

    pub(super) fn has_room(&self) -> bool {
        self.streams.get() < self.max_streams()
    }

    pub(super) async fn close(self) {
        self.task.stop().await;
    }
}

fn receive<B: PutBack>(
    response: Response<RecvStream>,
    mut upload: Upload<B>,
) -> Result<Response<UpstreamBody>, Failure> {
    let headers = response.headers();
    if head::size(headers) > MAX_RESPONSE_HEAD {
        return Err(Failure::new(Cause::InvalidResponse, "message head is too large"));
    }
    let remaining = if response.body().is_end_stream() {
        Some(0)
    } else {
        headers.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok())
    };
    upload.forget_sent();
    // It has a task of its own, so that it goes on while the client reads nothing.
    let _upload = (!upload.is_over()).then(|| Task::spawn(poll_fn(move |cx| upload.poll(cx))));
    Ok(response.map(|stream| UpstreamBody::Http2(Http2Body { stream, remaining, _upload })))
}

/// Whether a response's error proves that the request was not processed (RFC 9113, section 8.7).
///
/// h2 gives a response the upstream's GOAWAY only if its stream is beyond the last one named there.
/// The errors of the connection and of new streams prove nothing about an open stream.
fn proves_unprocessed(error: &h2::Error) -> bool {
    error.is_remote() && (error.is_go_away() || error.reason() == Some(Reason::REFUSED_STREAM))
}

async fn ping_until_unanswered(pings: Option<PingPong>, interval: Option<Duration>) {
    let (Some(mut pings), Some(interval)) = (pings, interval) else { return pending().await };
    loop {
        pause::sleep(interval).await;
        if pause::timeout(interval, pings.ping(Ping::opaque())).await.is_none() {
            return;
        }
    }
}

/// The most streams on one connection, even if the upstream allows more.
pub(super) const MAX_STREAMS: usize = 100;
/// h2 closes the whole connection for a head that is much larger than this. So it is far beyond
/// the limit on a response's head, which fails only that response.
const MAX_DECODED_HEAD: u32 = 4 << 20;

//! An HTTP/2 connection to an upstream.
//!
//! It uses h2 directly, because hyper hides the upstream's limit of streams and never gives back
//! a request that was refused.

use std::cell::Cell;
use std::future::{pending, poll_fn};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use h2::client::{Builder, SendRequest};
use h2::{Ping, PingPong, Reason, RecvStream, SendStream};
use hyper::body::{Frame, SizeHint};
use hyper::header::CONTENT_LENGTH;
use hyper::{HeaderMap, Request, Response};
use tokio::task::spawn_local;
use tokio_util::task::AbortOnDropHandle;

use super::http1::Socket;
use super::{HeadError, MAX_RESPONSE_HEAD, PutBack, SendError, Unprocessed, UpstreamBody};
use crate::base::counter::{CountGuard, Counter};
use crate::base::pause;
use crate::meter::record::ErrorCode;

/// A connection that many requests share. Dropping it closes it at once.
pub(super) struct Http2Connection {
    sender: SendRequest<Bytes>,
    _task: AbortOnDropHandle<()>,
    missed_ping: Rc<Cell<bool>>,
    streams: Counter,
    /// When a request last ended cleanly on it.
    last_used: Cell<Instant>,
}

impl Http2Connection {
    /// Returns once the upstream has said how many streams it allows, so that none is one too many.
    pub(super) async fn handshake(
        socket: Socket,
        ping: Option<Duration>,
    ) -> Result<Self, HeadError> {
        let Socket { stream, _counted } = socket;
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
                return Err(HeadError::new(ErrorCode::ClosedBeforeHead, detail));
            }
        };

        let missed_ping = Rc::new(Cell::new(false));
        let missed = missed_ping.clone();
        let pings = connection.ping_pong();
        let connection = is_open.then(|| Box::new(connection));
        let task = spawn_local(async move {
            let _counted = _counted;
            let Some(mut connection) = connection else { return };
            tokio::select! {
                biased;
                _ = &mut connection => {}
                () = ping_until_unanswered(pings, ping) => missed.set(true),
            }
        });
        let last_used = Cell::new(Instant::now());
        Ok(Self {
            sender,
            _task: AbortOnDropHandle::new(task),
            missed_ping,
            streams: Counter::default(),
            last_used,
        })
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

        let mut upload = BodySender::new(body, stream);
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
                Err(SendError::new(HeadError::new(ErrorCode::ClosedBeforeHead, detail), None))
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

    /// When it fell idle, unless it carries a request.
    pub(super) fn idle_since(&self) -> Option<Instant> {
        (self.streams.get() == 0).then(|| self.last_used.get())
    }

    /// Counts a request on it, until the guard is dropped.
    pub(super) fn take_stream(&self) -> CountGuard {
        self.streams.increment()
    }

    pub(super) fn note_use(&self, until: Instant) {
        self.last_used.update(|used| used.max(until));
    }
}

fn receive<B: PutBack>(
    response: Response<RecvStream>,
    mut upload: BodySender<B>,
) -> Result<Response<UpstreamBody>, HeadError> {
    let headers = response.headers();
    if size(headers) > MAX_RESPONSE_HEAD {
        return Err(HeadError::new(ErrorCode::InvalidResponse, "message head is too large"));
    }
    let remaining = if response.body().is_end_stream() {
        Some(0)
    } else {
        headers.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok())
    };
    upload.forget_sent();
    // It has a task of its own, so that it goes on while the client reads nothing.
    let _upload = (!upload.is_over())
        .then(|| AbortOnDropHandle::new(spawn_local(poll_fn(move |cx| upload.poll(cx)))));
    Ok(response.map(|stream| UpstreamBody::Http2(Http2Body { stream, remaining, _upload })))
}

/// The body of an HTTP/2 response. Dropping it resets the stream, unless both sides have ended.
pub struct Http2Body {
    stream: RecvStream,
    /// What is left of the stated length.
    remaining: Option<u64>,
    /// Sends the rest of the request's body, if the response began before its end.
    _upload: Option<AbortOnDropHandle<()>>,
}

impl Http2Body {
    pub(super) fn poll_frame(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, h2::Error>>> {
        let Some(data) = ready!(self.stream.poll_data(cx)?) else {
            let trailers = ready!(self.stream.poll_trailers(cx)?);
            return Poll::Ready(trailers.map(Frame::trailers).map(Ok));
        };
        _ = self.stream.flow_control().release_capacity(data.len());
        self.remaining = self.remaining.map(|length| length.saturating_sub(data.len() as u64));
        Poll::Ready(Some(Ok(Frame::data(data))))
    }

    pub(super) fn is_end_stream(&self) -> bool {
        self.stream.is_end_stream()
    }

    pub(super) fn size_hint(&self) -> SizeHint {
        self.remaining.map(SizeHint::with_exact).unwrap_or_default()
    }
}

/// A request's body on its way into a stream.
///
/// h2 is given only what the upstream's window allows, so a reset never waits behind data.
struct BodySender<B> {
    body: B,
    stream: ResetOnDrop,
    /// Read from the body, and waiting for the window.
    waiting: Bytes,
    /// A copy of all that was sent, for as long as it is small and may be needed.
    sent: Option<Sent>,
}

#[derive(Default)]
struct Sent {
    data: Vec<u8>,
    trailers: Option<HeaderMap>,
}

impl<B: PutBack> BodySender<B> {
    fn new(body: B, stream: SendStream<Bytes>) -> Self {
        let stream = ResetOnDrop { stream, is_open: !body.is_end_stream() };
        Self { body, stream, waiting: Bytes::new(), sent: Some(Sent::default()) }
    }

    fn is_over(&self) -> bool {
        !self.stream.is_open
    }

    /// Sends what it can, and is ready when nothing more will be sent. The response shows a failure.
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while self.stream.is_open {
            self.stream.is_open = ready!(self.poll_step(cx)).unwrap_or(false);
        }
        Poll::Ready(())
    }

    /// Frees the copy, once the request is sure not to be sent again.
    fn forget_sent(&mut self) {
        self.sent = None;
    }

    /// The body from its start, unless too much of it has been sent.
    fn rewind(self) -> Option<B> {
        let Self { mut body, waiting, sent, .. } = self;
        let Sent { data, trailers } = sent?;
        if let Some(trailers) = trailers {
            body.put_back(Frame::trailers(trailers));
        }
        for data in [waiting, data.into()] {
            if !data.is_empty() {
                body.put_back(Frame::data(data));
            }
        }
        Some(body)
    }

    /// Reads a frame or sends a piece of one, and returns whether there is more to do.
    fn poll_step(&mut self, cx: &mut Context<'_>) -> Poll<Result<bool, h2::Error>> {
        if !self.waiting.is_empty() {
            return self.poll_send_waiting(cx);
        }
        let stream = &mut self.stream.stream;
        match ready!(Pin::new(&mut self.body).poll_frame(cx)) {
            Some(Ok(frame)) => match frame.into_trailers() {
                Ok(trailers) => {
                    if let Some(sent) = &mut self.sent {
                        sent.trailers = Some(trailers.clone());
                    }
                    stream.send_trailers(trailers)?;
                }
                Err(frame) => {
                    self.waiting = frame.into_data().unwrap_or_default();
                    return Poll::Ready(Ok(true));
                }
            },
            Some(Err(_)) => stream.send_reset(Reason::CANCEL),
            None => stream.send_data(Bytes::new(), true)?,
        }
        Poll::Ready(Ok(false))
    }

    fn poll_send_waiting(&mut self, cx: &mut Context<'_>) -> Poll<Result<bool, h2::Error>> {
        let stream = &mut self.stream.stream;
        stream.reserve_capacity(self.waiting.len());
        while stream.capacity() == 0 {
            if ready!(stream.poll_capacity(cx)?).is_none() {
                return Poll::Ready(Ok(false));
            }
        }
        let piece = self.waiting.split_to(stream.capacity().min(self.waiting.len()));
        self.sent.take_if(|sent| sent.data.len() + piece.len() > MAX_KEPT);
        if let Some(sent) = &mut self.sent {
            sent.data.extend_from_slice(&piece);
        }
        let is_last = self.waiting.is_empty() && self.body.is_end_stream();
        stream.send_data(piece, is_last)?;
        Poll::Ready(Ok(!is_last))
    }
}

/// Resets a stream whose upload is given up before its end.
struct ResetOnDrop {
    stream: SendStream<Bytes>,
    is_open: bool,
}

impl Drop for ResetOnDrop {
    fn drop(&mut self) {
        if self.is_open {
            self.stream.send_reset(Reason::CANCEL);
        }
    }
}

/// Whether a request's head is so large that a server may close a whole HTTP/2 connection for it.
/// nginx does, beyond 8 KiB.
pub(super) fn has_large_head<B>(request: &Request<B>) -> bool {
    let uri = request.uri();
    let authority = uri.authority().map_or(0, |authority| authority.as_str().len());
    let target = uri.path_and_query().map_or(0, |target| target.as_str().len());
    authority + target + size(request.headers()) > 8 << 10
}

/// The bytes that headers take in HTTP/1.1.
fn size(headers: &HeaderMap) -> usize {
    headers.iter().map(|(name, value)| name.as_str().len() + value.len() + ": \r\n".len()).sum()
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
/// The most of a body that is kept, so that it can be sent again.
const MAX_KEPT: usize = 64 << 10;

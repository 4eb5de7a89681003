//! Sends a request's body on an HTTP/2 stream, and can take it back if the stream is refused.

use std::error::Error;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use h2::{Reason, SendStream};
use hyper::HeaderMap;
use hyper::body::{Body, Frame};

/// A request's body that can be sent again.
pub trait PutBack: Body<Data = Bytes, Error: Error + Send + Sync> + Unpin + 'static {
    /// Makes `frame` the next one to be read.
    fn put_back(&mut self, frame: Frame<Bytes>);
}

/// A request's body on its way into a stream.
///
/// h2 is given only what the upstream's window allows, so a reset never waits behind data.
pub(super) struct Upload<B> {
    body: B,
    stream: ResetOnDrop,
    /// This has been read from the body, and waits for the window.
    waiting: Bytes,
    /// A copy of all that was sent, for as long as it is small and may be needed.
    sent: Option<Sent>,
}

#[derive(Default)]
struct Sent {
    data: Vec<u8>,
    trailers: Option<HeaderMap>,
}

impl<B: PutBack> Upload<B> {
    pub(super) fn new(body: B, stream: SendStream<Bytes>) -> Self {
        let stream = ResetOnDrop { stream, is_open: !body.is_end_stream() };
        Self { body, stream, waiting: Bytes::new(), sent: Some(Sent::default()) }
    }

    pub(super) fn is_over(&self) -> bool {
        !self.stream.is_open
    }

    /// Sends what it can, and is ready when nothing more will be sent. The response shows a failure.
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while self.stream.is_open {
            self.stream.is_open = ready!(self.poll_step(cx)).unwrap_or(false);
        }
        Poll::Ready(())
    }

    /// Frees the copy, once the request is sure not to be sent again.
    pub(super) fn forget_sent(&mut self) {
        self.sent = None;
    }

    /// The body from its start, unless too much of it has been sent.
    pub(super) fn rewind(self) -> Option<B> {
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

/// The most of a body that is kept, so that it can be sent again.
const MAX_KEPT: usize = 64 << 10;

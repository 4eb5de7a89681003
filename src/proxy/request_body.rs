//! Carries a request's body to the upstream.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::future::{pending, poll_fn};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};

use super::exchange::{BodyBroken, Exchange};
use crate::net::upstream::PutBack;

/// The request's body, on its way to the upstream.
pub(super) struct RequestBody {
    exchange: Rc<Exchange>,
    size: SizeHint,
    /// Frames that the meter has already seen, and that are sent first.
    read_ahead: VecDeque<Frame<Bytes>>,
}

impl RequestBody {
    pub(super) fn new(exchange: Rc<Exchange>, size: SizeHint) -> Self {
        Self { exchange, size, read_ahead: VecDeque::new() }
    }

    /// Reads the start of the body while there is no connection to send it on. The body tells the
    /// request's class, and so which deadline runs meanwhile.
    pub(super) async fn read_ahead(&mut self) -> Infallible {
        // Even a small frame keeps a whole read buffer alive.
        let weight = |frame: &Frame<Bytes>| frame.data_ref().map_or(0, Bytes::len).max(8 << 10);
        while self.read_ahead.iter().map(weight).sum::<usize>() < MAX_READ_AHEAD
            && let Some(Ok(frame)) = poll_fn(|cx| self.exchange.poll_upload(cx)).await
        {
            self.read_ahead.push_back(frame);
        }
        pending().await
    }
}

impl PutBack for RequestBody {
    fn put_back(&mut self, frame: Frame<Bytes>) {
        self.read_ahead.push_front(frame);
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = BodyBroken;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyBroken>>> {
        if self.exchange.poll_upload_cancelled(cx) {
            return Poll::Ready(Some(Err(BodyBroken)));
        }
        match self.read_ahead.pop_front() {
            Some(frame) => {
                // Until the upstream has taken these frames, the upload waits for it.
                self.exchange.end_upload_wait();
                Poll::Ready(Some(Ok(frame)))
            }
            None => self.exchange.poll_upload(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.read_ahead.is_empty() && self.exchange.is_upload_complete()
    }

    /// This is the size of the whole body, because hyper asks only before the first frame.
    fn size_hint(&self) -> SizeHint {
        self.size
    }
}

const MAX_READ_AHEAD: usize = 64 << 10;

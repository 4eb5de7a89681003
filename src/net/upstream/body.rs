//! A response's body, as it comes from an upstream over either protocol.

use std::error::Error;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use h2::RecvStream;
use hyper::body::{Body, Frame, Incoming, SizeHint};

use super::task::Task;

/// The body of an upstream's response.
pub enum UpstreamBody {
    Http1(Incoming),
    Http2(Http2Body),
}

/// The body of an HTTP/2 response. Dropping it resets the stream, unless both sides have ended.
pub struct Http2Body {
    pub(super) stream: RecvStream,
    /// What is left of the stated length.
    pub(super) remaining: Option<u64>,
    /// Sends the rest of the request's body, if the response began before its end.
    pub(super) _upload: Option<Task<()>>,
}

type BodyError = Box<dyn Error + Send + Sync>;

impl Body for UpstreamBody {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        match self.get_mut() {
            Self::Http1(body) => Pin::new(body).poll_frame(cx).map_err(Into::into),
            Self::Http2(body) => body.poll_frame(cx).map_err(Into::into),
        }
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Http1(body) => body.is_end_stream(),
            Self::Http2(body) => body.stream.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Http1(body) => body.size_hint(),
            Self::Http2(body) => body.remaining.map(SizeHint::with_exact).unwrap_or_default(),
        }
    }
}

impl Http2Body {
    fn poll_frame(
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
}

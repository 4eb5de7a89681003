//! Reaches the upstreams: names, connections and a pool for each traffic thread.
//!
//! Nothing here knows what a request means, or that it is metered.

mod endpoint;
mod http1;
mod http2;
mod pool;

use std::error::Error;
use std::fmt::Display;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use hyper::Request;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::client::conn::TrySendError;

pub use endpoint::Endpoint;
pub use http1::Upgraded;
pub use pool::{ConnectionKind, Detached, Pool, PooledConnection, SocketBudget, UpstreamPool};

use crate::meter::record::ErrorCode;
use http2::Http2Body;

/// A request's body that can be sent again.
pub trait PutBack: Body<Data = Bytes, Error: Error + Send + Sync> + Unpin + 'static {
    /// Makes `frame` the next one to be read.
    fn put_back(&mut self, frame: Frame<Bytes>);
}

pub enum UpstreamBody {
    Http1(Incoming),
    Http2(Http2Body),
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
            Self::Http2(body) => body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Http1(body) => body.size_hint(),
            Self::Http2(body) => body.size_hint(),
        }
    }
}

/// A failure to get a response's head.
///
/// The client and the request log get only the reason. The detail is for the operator.
pub struct HeadError {
    pub reason: ErrorCode,
    pub detail: String,
}

impl HeadError {
    pub fn new(reason: ErrorCode, detail: impl Display) -> Self {
        Self { reason, detail: detail.to_string() }
    }
}

impl From<hyper::Error> for HeadError {
    fn from(error: hyper::Error) -> Self {
        let reason = if error.is_user() {
            ErrorCode::RequestNotSent
        } else if error.is_parse() {
            ErrorCode::InvalidResponse
        } else {
            ErrorCode::ClosedBeforeHead
        };
        Self::new(reason, error.source().unwrap_or(&error))
    }
}

impl From<h2::Error> for HeadError {
    fn from(error: h2::Error) -> Self {
        let reason = if error.is_remote() || error.is_io() {
            ErrorCode::ClosedBeforeHead
        } else if error.is_library() {
            ErrorCode::InvalidResponse
        } else {
            ErrorCode::RequestNotSent
        };
        Self::new(reason, error)
    }
}

/// A connection's failure to answer a request.
pub struct SendError<B> {
    pub failure: HeadError,
    pub unprocessed: Option<Unprocessed<B>>,
}

/// A whole request that the upstream provably did not process.
pub enum Unprocessed<B> {
    /// An HTTP/1.1 connection ended before any of the request was sent.
    Unsent(Request<B>),
    /// An HTTP/2 upstream refused the stream, or went away before it.
    Refused(Request<B>),
}

impl<B> SendError<B> {
    fn new(failure: impl Into<HeadError>, unprocessed: Option<Unprocessed<B>>) -> Box<Self> {
        Box::new(Self { failure: failure.into(), unprocessed })
    }
}

impl<B> From<TrySendError<Request<B>>> for Box<SendError<B>> {
    fn from(mut error: TrySendError<Request<B>>) -> Self {
        let unsent = error.take_message().map(Unprocessed::Unsent);
        SendError::new(error.into_error(), unsent)
    }
}

/// The limit on a response's head. This is twice what TensorRT-LLM's can reach.
const MAX_RESPONSE_HEAD: usize = 160 << 10;

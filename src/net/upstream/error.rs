//! The ways in which reaching an upstream fails.

use std::error::Error;
use std::fmt::Display;

use hyper::Request;
use hyper::client::conn::TrySendError;

use crate::meter::record::Cause;

/// A failure to get a response's head.
///
/// The client and the request log get only the cause. The detail is for the operator.
pub struct Failure {
    pub cause: Cause,
    pub detail: String,
}

impl Failure {
    pub fn new(cause: Cause, detail: impl Display) -> Self {
        Self { cause, detail: detail.to_string() }
    }
}

impl From<hyper::Error> for Failure {
    fn from(error: hyper::Error) -> Self {
        let cause = if error.is_user() {
            Cause::RequestNotSent
        } else if error.is_parse() {
            Cause::InvalidResponse
        } else {
            Cause::ClosedBeforeHead
        };
        Self::new(cause, error.source().unwrap_or(&error))
    }
}

impl From<h2::Error> for Failure {
    fn from(error: h2::Error) -> Self {
        let cause = if error.is_remote() || error.is_io() {
            Cause::ClosedBeforeHead
        } else if error.is_library() {
            Cause::InvalidResponse
        } else {
            Cause::RequestNotSent
        };
        Self::new(cause, error)
    }
}

/// A connection's failure to answer a request.
pub struct SendError<B> {
    pub failure: Failure,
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
    pub(super) fn new(
        failure: impl Into<Failure>,
        unprocessed: Option<Unprocessed<B>>,
    ) -> Box<Self> {
        Box::new(Self { failure: failure.into(), unprocessed })
    }
}

impl<B> From<TrySendError<Request<B>>> for Box<SendError<B>> {
    fn from(mut error: TrySendError<Request<B>>) -> Self {
        let unsent = error.take_message().map(Unprocessed::Unsent);
        SendError::new(error.into_error(), unsent)
    }
}

//! An HTTP/1.1 connection to an upstream.

use std::error::Error;
use std::future::poll_fn;
use std::time::Duration;

use bytes::Bytes;
use hyper::body::Body;
use hyper::client::conn::http1;
use hyper::header::{
    CONNECTION, CONTENT_ENCODING, CONTENT_LENGTH, HeaderMap, HeaderName, SERVER, TRAILER,
    TRANSFER_ENCODING,
};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;

use super::body::UpstreamBody;
use super::error::{Failure, SendError};
use super::head::MAX_RESPONSE_HEAD;
use super::head_gate::HeadGate;
use super::short_reads::ShortReads;
use super::task::Task;
use crate::net::{IgnoreWriteErrors, Stream};

/// A connection that carries one request at a time. Dropping it closes it at once.
pub(super) struct Http1Connection<B> {
    sender: http1::SendRequest<B>,
    task: ConnectionTask,
    gate: HeadGate,
    /// How long the upstream is sure to keep it open after a response.
    keep_alive: Duration,
}

impl<B> Http1Connection<B>
where
    B: Body<Data = Bytes, Error: Error + Send + Sync> + Unpin + 'static,
{
    pub(super) async fn handshake(stream: Stream) -> Result<Self, Failure> {
        let mut builder = http1::Builder::new();
        builder.preserve_header_case(true).max_buf_size(MAX_RESPONSE_HEAD).max_headers(MAX_HEADERS);
        let gate = HeadGate::new(stream);
        let io = TokioIo::new(ShortReads(IgnoreWriteErrors::new(gate.clone())));
        let (sender, connection) = builder.handshake(io).await?;
        // It has a task of its own, so that an upload goes on while the client reads nothing.
        let mut connection = Box::new(connection);
        let task = Task::spawn(async move {
            poll_fn(|cx| connection.poll_without_shutdown(cx)).await.ok()?;
            Some(connection.into_parts().read_buf)
        });
        Ok(Self { sender, task, gate, keep_alive: Duration::MAX })
    }

    /// Hands a stream back to hyper after a relay.
    pub(super) async fn reattach(stream: Stream, keep_alive: Duration) -> Option<Self> {
        let mut connection = Self::handshake(stream).await.ok()?;
        connection.sender.ready().await.ok()?;
        connection.keep_alive = keep_alive;
        Some(connection)
    }

    pub(super) async fn send(
        &mut self,
        request: Request<B>,
    ) -> Result<Response<UpstreamBody>, Box<SendError<B>>> {
        let response = self.sender.try_send_request(request).await?;
        if let Some(keep_alive) = keep_alive(response.headers()) {
            self.keep_alive = keep_alive;
        }
        if self.gate.stopped_at().is_none() || !is_plainly_chunked(response.headers()) {
            self.gate.open();
        } else if has_connection_close(response.headers()) {
            self.keep_alive = Duration::ZERO;
        }
        Ok(response.map(UpstreamBody::Http1))
    }
}

impl<B> Http1Connection<B> {
    pub(super) fn gate(&self) -> &HeadGate {
        &self.gate
    }

    pub(super) fn is_ready(&self) -> bool {
        self.sender.is_ready()
    }

    pub(super) fn keep_alive(&self) -> Duration {
        self.keep_alive
    }

    pub(super) async fn close(self) {
        self.task.stop().await;
    }

    pub(super) fn into_upgraded(self) -> Upgraded {
        Upgraded { task: self.task, gate: self.gate }
    }
}

/// The upstream's side of a connection that has answered with 101.
pub struct Upgraded {
    task: ConnectionTask,
    gate: HeadGate,
}

impl Upgraded {
    /// The stream, and the bytes that were read from it beyond the response's head.
    pub async fn into_stream(self) -> Option<(Stream, Bytes)> {
        let already_read = self.task.join().await??;
        Some((self.gate.take()?.0, already_read))
    }
}

/// The task in which hyper runs a connection. It returns what hyper has read and not used.
///
/// It must be aborted to close: hyper would first flush an upload, which a hung server never allows.
type ConnectionTask = Task<Option<Bytes>>;

/// Whether the body is chunked, and has nothing that the relay leaves to hyper.
fn is_plainly_chunked(headers: &HeaderMap) -> bool {
    headers.get_all(TRANSFER_ENCODING).iter().eq(["chunked"])
        && [CONTENT_ENCODING, CONTENT_LENGTH, TRAILER]
            .iter()
            .all(|name| !headers.contains_key(name))
}

fn has_connection_close(headers: &HeaderMap) -> bool {
    list_items(headers, &CONNECTION).any(|token| token.trim().eq_ignore_ascii_case("close"))
}

/// The comma-separated items of all headers with this name.
fn list_items<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = &'a str> + use<'a> {
    let lists = headers.get_all(name).into_iter().filter_map(|list| list.to_str().ok());
    lists.flat_map(|list| list.split(','))
}

/// How long the connection may safely be idle after a response, if its headers tell.
fn keep_alive(headers: &HeaderMap) -> Option<Duration> {
    if closes_unannounced(headers) {
        return Some(Duration::ZERO);
    }
    let mut parameters = list_items(headers, &KEEP_ALIVE).filter_map(|it| it.split_once('='));
    let (_, seconds) = parameters.find(|(name, _)| name.trim().eq_ignore_ascii_case("timeout"))?;
    let timeout = Duration::from_secs(seconds.trim_matches([' ', '"']).parse().ok()?);
    Some(timeout - KEEP_ALIVE_MARGIN.min(timeout / 2))
}

/// llama.cpp promises keep-alive and then closes after each stream. On a busy machine the close
/// comes late enough for the next request to be sent, and lost.
fn closes_unannounced(headers: &HeaderMap) -> bool {
    headers.contains_key(TRANSFER_ENCODING)
        && headers.get(SERVER).is_some_and(|server| server == "llama.cpp")
}

static KEEP_ALIVE: HeaderName = HeaderName::from_static("keep-alive");
/// The upstream's time starts before its response has arrived, and the next request travels too.
const KEEP_ALIVE_MARGIN: Duration = Duration::from_millis(1500);
/// For every head, hyper allocates two tables with 32 bytes for each possible header. A higher limit
/// would make a table reach 64 KiB, which glibc is slow to free.
const MAX_HEADERS: usize = 1024;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_keep_alive_timeout_is_shortened_by_a_margin() {
        for (value, milliseconds) in [
            ("timeout=5, max=100", Some(3500)),
            ("max=7,Timeout = \"2\"", Some(1000)),
            ("timeout=1", Some(500)),
            ("timeout=0", Some(0)),
            ("timeout=-1", None),
            ("max=1", None),
        ] {
            let headers = HeaderMap::from_iter([(KEEP_ALIVE.clone(), value.parse().unwrap())]);
            assert_eq!(keep_alive(&headers), milliseconds.map(Duration::from_millis), "{value}");
        }
    }
}

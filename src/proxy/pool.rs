//! One thread's connections to the upstreams.
//!
//! A request is given to a second connection only when hyper hands it back unsent.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::error::Error;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming};
use hyper::client::conn::http2;
use hyper::header::{SERVER, TRANSFER_ENCODING};
use hyper::rt::Executor;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::task::{JoinSet, spawn_local};

use super::body::Upload;
use super::endpoint::Endpoint;
use super::line::Line;
use super::stream::Stream;
use super::tls;
use crate::meter::Ending;

#[derive(Default)]
pub(super) struct Pool(RefCell<Vec<Rc<Shelf>>>);

impl Pool {
    pub(super) fn shelf(&self, endpoint: &Arc<Endpoint>) -> Rc<Shelf> {
        let mut shelves = self.0.borrow_mut();
        if let Some(shelf) = shelves.iter().find(|shelf| Arc::ptr_eq(&shelf.endpoint, endpoint)) {
            return shelf.clone();
        }
        let (idle, multiplexed, connecting) = Default::default();
        let shelf = Rc::new(Shelf { endpoint: endpoint.clone(), idle, multiplexed, connecting });
        shelves.push(shelf.clone());
        shelf
    }

    /// Closes what has been idle for too long, and forgets the upstreams of earlier configurations.
    pub(super) fn sweep(&self, now: Instant) {
        self.0.borrow_mut().retain(|shelf| {
            let (mut idle, mut multiplexed) =
                (shelf.idle.borrow_mut(), shelf.multiplexed.borrow_mut());
            idle.retain_mut(|idle| idle.is_usable(now));
            multiplexed.retain(|connection| Multiplexed::is_usable(connection, now));
            !idle.is_empty() || !multiplexed.is_empty() || Rc::strong_count(shelf) > 1
        });
    }
}

/// The connections to one upstream.
pub(super) struct Shelf {
    endpoint: Arc<Endpoint>,
    /// HTTP/1.1, the newest last.
    idle: RefCell<VecDeque<Idle>>,
    multiplexed: RefCell<Vec<Rc<Multiplexed>>>,
    /// Held while an HTTP/2 connection is made, which those who wait can then share.
    connecting: tokio::sync::Mutex<()>,
}

impl Shelf {
    /// The response's head, and the connection on which its body comes.
    pub(super) async fn send(
        self: Rc<Self>,
        mut request: Request<Upload>,
        now: Instant,
    ) -> Result<(Response<Incoming>, Lease), Ending> {
        let is_http2 = request.version() == hyper::Version::HTTP_2;
        loop {
            let reused = if is_http2 { self.share(now) } else { self.reuse(now) };
            let (is_new, mut connection) = match reused {
                Some(connection) => (false, connection),
                // Boxed, because a handshake is large and few requests need one.
                None => (true, Box::pin(self.connect(is_http2, request.body_mut())).await?),
            };
            let sent = match &mut connection {
                Connection::Http1(line) => line.send(request).await,
                Connection::Http2(connection) => {
                    connection.sender.clone().try_send_request(request).await
                }
            };
            let mut failure = match sent {
                Ok(response) => {
                    let shelf = (!is_closed_unannounced(&response)).then_some(self);
                    return Ok((response, Lease(Held::Direct(connection, shelf))));
                }
                Err(failure) => failure,
            };
            if let Connection::Http2(refusing) = &connection
                && failure.message().is_some()
            {
                self.multiplexed.borrow_mut().retain(|other| !Rc::ptr_eq(other, refusing));
            }
            request = match failure.take_message() {
                Some(unsent) if !is_new => unsent,
                _ => return Err(self.failure(&failure.into_error())),
            };
        }
    }

    fn reuse(&self, now: Instant) -> Option<Connection> {
        let mut idle = self.idle.borrow_mut();
        let mut newest_first = std::iter::from_fn(|| idle.pop_back());
        newest_first
            .find_map(|mut idle| idle.is_usable(now).then_some(Connection::Http1(idle.line)))
    }

    fn share(&self, now: Instant) -> Option<Connection> {
        let has_room = |connection: &&Rc<Multiplexed>| {
            Multiplexed::is_usable(connection, now) && Rc::strong_count(connection) <= MAX_STREAMS
        };
        self.multiplexed.borrow().iter().find(has_room).cloned().map(Connection::Http2)
    }

    /// Meanwhile the upload is read ahead, since only its end tells which deadline runs.
    async fn connect(&self, is_http2: bool, upload: &mut Upload) -> Result<Connection, Ending> {
        let connecting = self.endpoint.in_time(async {
            if is_http2 { self.connect_http2().await } else { self.connect_http1().await }
        });
        tokio::select! {
            biased;
            connection = connecting => connection,
            never = upload.read_ahead() => match never {},
        }
    }

    async fn connect_http1(&self) -> Result<Connection, Ending> {
        let line = Line::open(self.endpoint.connect(tls::HTTP1).await?, BUFFER).await;
        line.map(Connection::Http1).map_err(|error| self.failure(&error))
    }

    async fn connect_http2(&self) -> Result<Connection, Ending> {
        let _turn = self.connecting.lock().await;
        if let Some(connection) = self.share(Instant::now()) {
            return Ok(connection);
        }
        let stream = TokioIo::new(self.endpoint.connect(tls::HTTP2).await?);
        let mut builder = http2::Builder::new(Local);
        // The streams' windows bound the memory. That of the connection is out of their reach, so
        // that a few slow readers can neither starve the other streams nor have it closed.
        builder.initial_stream_window_size(64 << 10).initial_connection_window_size(1 << 30);
        builder.max_send_buf_size(BUFFER).max_header_list_size(BUFFER as u32);
        let (sender, connection) =
            builder.handshake(stream).await.map_err(|error| self.failure(&error))?;
        spawn_local(connection);
        let connection = Rc::new(Multiplexed { sender, last_used: Cell::new(Instant::now()) });
        self.multiplexed.borrow_mut().push(connection.clone());
        Ok(Connection::Http2(connection))
    }

    fn failure(&self, error: &hyper::Error) -> Ending {
        if error.is_user() {
            return Ending::Unreachable("request_not_sent");
        }
        let cause = if error.is_parse() { "invalid_response" } else { "closed_before_head" };
        self.endpoint.unreachable(cause, error.source().unwrap_or(error))
    }
}

/// llama.cpp promises keep-alive and then closes after each stream. On a busy machine that comes
/// late enough for the next request to be sent, and lost.
fn is_closed_unannounced(response: &Response<Incoming>) -> bool {
    let headers = response.headers();
    headers.contains_key(TRANSFER_ENCODING)
        && headers.get(SERVER).is_some_and(|server| server == "llama.cpp")
}

enum Connection {
    Http1(Box<Line>),
    Http2(Rc<Multiplexed>),
}

/// A connection in use. Dropping it closes the connection, or with HTTP/2 leaves it to the others.
pub(super) struct Lease(Held);

enum Held {
    /// With its shelf, if it may go back there.
    Direct(Connection, Option<Rc<Shelf>>),
    /// A line in a task of its own, which ends when this is dropped.
    Detached { _task: JoinSet<()> },
}

impl Lease {
    /// The next frame of the response's `body`.
    pub(super) fn poll_frame(
        &mut self,
        body: &mut Incoming,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        match &mut self.0 {
            Held::Direct(Connection::Http1(line), _) => {
                line.drive(cx, |cx| Pin::new(&mut *body).poll_frame(cx))
            }
            _ => Pin::new(body).poll_frame(cx),
        }
    }

    /// For an upload that goes on after the response's head. The response is not polled while its
    /// client has no room, and a client that writes before it reads would then wait for ever.
    pub(super) fn detach(self) -> Self {
        let Held::Direct(Connection::Http1(line), _) = self.0 else { return self };
        let mut task = JoinSet::new();
        task.spawn_local(async { drop(line.run().await) });
        Self(Held::Detached { _task: task })
    }

    /// For a connection on which both bodies have ended.
    pub(super) fn give_back(self, now: Instant) {
        match self.0 {
            Held::Direct(Connection::Http1(line), Some(shelf)) => {
                let mut idle = shelf.idle.borrow_mut();
                if idle.len() == MAX_IDLE {
                    idle.pop_front();
                }
                idle.push_back(Idle { line, since: now });
            }
            Held::Direct(Connection::Http2(connection), _) => connection.last_used.set(now),
            _ => {}
        }
    }

    /// After a 101: the socket, and what has already been read from it.
    pub(super) async fn into_tunnel(self) -> Option<(Stream, Bytes)> {
        let Held::Direct(Connection::Http1(line), _) = self.0 else { return None };
        line.run().await
    }
}

struct Idle {
    line: Box<Line>,
    since: Instant,
}

impl Idle {
    fn is_usable(&mut self, now: Instant) -> bool {
        now < self.since + IDLE_LIFE && self.line.is_ready()
    }
}

/// Its shelf and each of its streams hold a reference.
struct Multiplexed {
    sender: http2::SendRequest<Upload>,
    last_used: Cell<Instant>,
}

impl Multiplexed {
    fn is_usable(this: &Rc<Self>, now: Instant) -> bool {
        let is_busy = Rc::strong_count(this) > 1;
        !this.sender.is_closed() && (is_busy || now < this.last_used.get() + IDLE_LIFE)
    }
}

#[derive(Clone)]
struct Local;

impl<F: Future + 'static> Executor<F> for Local {
    fn execute(&self, future: F) {
        spawn_local(future);
    }
}

/// With a tick on top, still well ahead of the 5 s after which vLLM, SGLang and llama.cpp close.
const IDLE_LIFE: Duration = Duration::from_millis(3500);
const MAX_IDLE: usize = 1024;
/// What every server should allow (RFC 9113, section 6.5.2). More streams get another connection.
const MAX_STREAMS: usize = 100;
/// For each direction, and so the limit on a response's head.
const BUFFER: usize = 64 << 10;

//! One traffic thread's connections to the upstreams.
//!
//! It is our own because hyper-util's pool must be shared between threads, and cannot drop a
//! connection whose upload is blocked. `B` is the type of the requests' bodies.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use hyper::{Request, Response, Version};
use tokio::sync::{Notify, watch};

use super::endpoint::{Endpoint, PoolKey};
use super::http1::{Http1Connection, Socket, Upgraded};
use super::http2::{Http2Connection, MAX_STREAMS, has_large_head};
use super::{HeadError, PutBack, SendError, UpstreamBody};
use crate::base::counter::{CountGuard, SharedCounter, SharedGuard};
use crate::base::pause;
use crate::meter::record::ErrorCode;
use crate::net::{Received, tls};

/// All of a thread's connections, by upstream.
pub struct Pool<B> {
    upstreams: RefCell<Vec<Rc<Connections<B>>>>,
    budget: Arc<SocketBudget>,
}

impl<B> Pool<B> {
    pub fn new(budget: Arc<SocketBudget>) -> Self {
        Self { upstreams: RefCell::default(), budget }
    }

    pub fn upstream(&self, endpoint: &Endpoint) -> UpstreamPool<B> {
        let (mut upstreams, key) = (self.upstreams.borrow_mut(), endpoint.pool_key);
        UpstreamPool(match upstreams.iter().find(|known| known.key == key) {
            Some(known) => known.clone(),
            None => upstreams.push_mut(Rc::new(Connections::new(key, self.budget.clone()))).clone(),
        })
    }

    /// Closes what has been idle for too long, and forgets upstreams that nothing uses.
    pub fn sweep(&self, now: Instant) {
        self.upstreams.borrow_mut().retain(|connections| {
            let mut http1 = connections.idle_http1.borrow_mut();
            let mut http2 = connections.http2.borrow_mut();
            http1.retain(|idle| idle.is_usable(now));
            http2.retain(|connection| is_usable(connection, now));
            !http1.is_empty() || !http2.is_empty() || Rc::strong_count(connections) > 1
        });
    }

    /// Closes the idle connections whenever any thread finds the budget spent. It never returns.
    pub async fn give_back_on_demand(&self) {
        loop {
            self.budget.shortage.notified().await;
            self.sweep(Instant::now() + IDLE_TIMEOUT);
        }
    }
}

/// Limits the sockets that all threads together have to upstreams, whether busy or idle.
#[derive(Default)]
pub struct SocketBudget {
    limit: AtomicUsize,
    open: SharedCounter,
    shortage: Notify,
}

impl SocketBudget {
    pub fn set_limit(&self, sockets: usize) {
        self.limit.store(sockets, Relaxed);
    }

    /// Counts a new socket, for which idle ones may have to close.
    async fn take(&self) -> Result<SharedGuard, HeadError> {
        for _ in 0..SHORTAGE_TRIES {
            if let Some(counted) = self.open.increment_below(self.limit.load(Relaxed)) {
                return Ok(counted);
            }
            self.shortage.notify_waiters();
            pause::sleep(SHORTAGE_RETRY).await;
        }
        Err(HeadError::new(ErrorCode::Overloaded, "no file descriptor is left"))
    }
}

/// The kind of connection that a request needs.
#[derive(Clone, Copy)]
pub enum ConnectionKind {
    Http1,
    SharedHttp2,
    /// The upstream may hang up on this request, which must then cut no other.
    UnsharedHttp2,
}

impl ConnectionKind {
    pub fn of<B>(request: &Request<B>) -> Self {
        match request.version() {
            Version::HTTP_2 if has_large_head(request) => Self::UnsharedHttp2,
            Version::HTTP_2 => Self::SharedHttp2,
            _ => Self::Http1,
        }
    }
}

/// One request's access to the connections of its upstream.
pub struct UpstreamPool<B>(Rc<Connections<B>>);

impl<B: PutBack> UpstreamPool<B> {
    /// An open connection that can take a request now, if there is one.
    pub fn reuse(&self, kind: ConnectionKind, now: Instant) -> Option<PooledConnection<B>> {
        match kind {
            ConnectionKind::Http1 => loop {
                let idle = self.0.idle_http1.borrow_mut().pop_back()?;
                if idle.is_usable(now) {
                    return Some(self.lend(Connection::Http1(idle.connection), now));
                }
            },
            ConnectionKind::SharedHttp2 => {
                let http2 = self.0.http2.borrow();
                let shared = http2.iter().find(|it| it.has_room() && is_usable(it, now))?;
                Some(self.share(shared.clone(), now))
            }
            ConnectionKind::UnsharedHttp2 => None,
        }
    }

    /// Makes a new connection, within the upstream's `connect_timeout`.
    pub async fn connect(
        &self,
        endpoint: &Endpoint,
        kind: ConnectionKind,
    ) -> Result<PooledConnection<B>, HeadError> {
        let connecting = async {
            match kind {
                ConnectionKind::Http1 => {
                    let socket = self.open(endpoint, tls::HTTP1).await?;
                    let connection = Http1Connection::new(socket, Duration::MAX);
                    Ok(self.lend(Connection::Http1(connection), Instant::now()))
                }
                ConnectionKind::SharedHttp2 => Box::pin(self.connect_shared(endpoint)).await,
                ConnectionKind::UnsharedHttp2 => {
                    Ok(self.share(Box::pin(self.connect_http2(endpoint)).await?, Instant::now()))
                }
            }
        };
        let limit = endpoint.connect_timeout();
        pause::timeout(limit, connecting).await.unwrap_or_else(|| {
            Err(HeadError::new(
                ErrorCode::ConnectTimeout,
                format_args!("no connection within {limit:?}"),
            ))
        })
    }

    /// Waits for an HTTP/2 connection that is being made and will have room, or else makes one.
    async fn connect_shared(&self, endpoint: &Endpoint) -> Result<PooledConnection<B>, HeadError> {
        let connections = &self.0;
        while let Some(mut handshake) = connections.handshake_with_room() {
            _ = handshake.changed().await;
            if let Some(connection) = self.reuse(ConnectionKind::SharedHttp2, Instant::now()) {
                return Ok(connection);
            }
        }
        let handshake = Rc::new(watch::Sender::new(()));
        connections.handshakes.borrow_mut().push(Rc::downgrade(&handshake));
        let connection = self.connect_http2(endpoint).await?;
        connections.max_streams.set(connection.max_streams());
        connections.http2.borrow_mut().push(connection.clone());
        Ok(self.share(connection, Instant::now()))
    }

    async fn connect_http2(&self, endpoint: &Endpoint) -> Result<Rc<Http2Connection>, HeadError> {
        let socket = self.open(endpoint, tls::HTTP2).await?;
        Ok(Rc::new(Http2Connection::handshake(socket, endpoint.config.http2_ping).await?))
    }

    async fn open(&self, endpoint: &Endpoint, protocol: &[u8]) -> Result<Socket, HeadError> {
        let _counted = self.0.budget.take().await?;
        Ok(Socket { stream: endpoint.connect(protocol).await?, _counted })
    }

    fn share(&self, connection: Rc<Http2Connection>, now: Instant) -> PooledConnection<B> {
        self.lend(Connection::Http2 { _stream: connection.take_stream(), connection }, now)
    }

    fn lend(&self, connection: Connection<B>, now: Instant) -> PooledConnection<B> {
        let loan = Loan { earlier_pauses: pause::total_until(now), home: self.0.clone() };
        PooledConnection { connection, loan }
    }
}

/// A connection that a request is using.
///
/// Dropping it closes an HTTP/1.1 connection, and leaves an HTTP/2 connection to its other streams.
pub struct PooledConnection<B> {
    connection: Connection<B>,
    loan: Loan<B>,
}

/// What is needed to return a connection to its pool.
struct Loan<B> {
    /// The sum of the tap's pauses before the request got the connection.
    earlier_pauses: Duration,
    home: Rc<Connections<B>>,
}

enum Connection<B> {
    Http1(Http1Connection<B>),
    Http2 { connection: Rc<Http2Connection>, _stream: CountGuard },
}

impl<B: PutBack> PooledConnection<B> {
    /// Sends a request, and waits for the response's head.
    pub async fn send(
        &mut self,
        request: Request<B>,
    ) -> Result<Response<UpstreamBody>, Box<SendError<B>>> {
        match &mut self.connection {
            Connection::Http1(connection) => connection.send(request).await,
            Connection::Http2 { connection, .. } => {
                // Boxing keeps the size of this future out of every HTTP/1.1 request.
                let result = Box::pin(connection.send(request)).await;
                // A connection that has refused a request might refuse it again.
                if result.as_ref().is_err_and(|error| error.unprocessed.is_some()) {
                    self.loan
                        .home
                        .http2
                        .borrow_mut()
                        .retain(|other| !Rc::ptr_eq(other, connection));
                }
                result
            }
        }
    }

    /// Makes hyper stop after the next response's head, if its body is one that a relay can carry.
    pub fn stop_after_head(&self) {
        if let Connection::Http1(connection) = &self.connection {
            connection.stop_after_head();
        }
    }

    /// When the head arrived, if hyper has stopped after it. The caller must then call
    /// [`Self::detach`] or [`Self::resume`].
    pub fn stopped_at(&self) -> Option<Instant> {
        match &self.connection {
            Connection::Http1(connection) => connection.stopped_at(),
            Connection::Http2 { .. } => None,
        }
    }

    /// Lets hyper carry the body after all.
    pub fn resume(&self) {
        if let Connection::Http1(connection) = &self.connection {
            connection.resume();
        }
    }

    /// Takes the socket from hyper, whose state and buffers are freed.
    pub fn detach(self) -> Option<Detached<B>> {
        let Connection::Http1(connection) = self.connection else { return None };
        let (head_arrived, keep_alive) = (connection.stopped_at()?, connection.keep_alive());
        let (socket, body_start) = connection.detach()?;
        Some(Detached { socket, body_start, head_arrived, keep_alive, loan: self.loan })
    }

    /// Returns the connection to the pool. Both bodies must have ended.
    pub fn release(self, now: Instant) {
        // The upstream's idle time runs on while the tap is paused, and may have begun before that.
        let idle_since = now - pause::total_until(now).saturating_sub(self.loan.earlier_pauses);
        match self.connection {
            Connection::Http1(connection) if connection.keep_alive().is_zero() => {}
            Connection::Http1(connection) => {
                let mut idle = self.loan.home.idle_http1.borrow_mut();
                if idle.len() == MAX_IDLE {
                    idle.pop_front();
                }
                let until = idle_since + connection.keep_alive().min(IDLE_TIMEOUT);
                idle.push_back(Idle { connection, until });
            }
            Connection::Http2 { connection, .. } => connection.note_use(idle_since),
        }
    }

    /// Takes the connection out of the pool after a 101, which only HTTP/1.1 has.
    pub fn into_upgraded(self) -> Option<Upgraded> {
        match self.connection {
            Connection::Http1(connection) => connection.into_upgraded(),
            Connection::Http2 { .. } => None,
        }
    }
}

/// An HTTP/1.1 connection whose response's body is read without hyper. Dropping it closes it.
pub struct Detached<B> {
    socket: Socket,
    /// The bytes that came together with the head.
    body_start: Bytes,
    head_arrived: Instant,
    keep_alive: Duration,
    loan: Loan<B>,
}

impl<B: PutBack> Detached<B> {
    /// Reads the body, with its framing.
    pub fn poll_receive(
        &mut self,
        cx: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<Received>> {
        if self.body_start.is_empty() {
            return self.socket.stream.poll_receive(cx, buffer);
        }
        // They were read into this same buffer, so they fit.
        let bytes = std::mem::take(&mut self.body_start);
        buffer[..bytes.len()].copy_from_slice(&bytes);
        Poll::Ready(Ok(Received { length: bytes.len(), at: self.head_arrived }))
    }

    pub fn forbid_reuse(&mut self) {
        self.keep_alive = Duration::ZERO;
    }

    /// Returns the connection to the pool. The body must have ended.
    pub fn release(self, now: Instant) {
        let connection = Connection::Http1(Http1Connection::new(self.socket, self.keep_alive));
        PooledConnection { connection, loan: self.loan }.release(now);
    }
}

/// The connections to one upstream.
struct Connections<B> {
    key: PoolKey,
    /// The newest is last, and is used first.
    idle_http1: RefCell<VecDeque<Idle<B>>>,
    http2: RefCell<Vec<Rc<Http2Connection>>>,
    /// The HTTP/2 connections that are being made. Requests wait for one by subscribing to it.
    handshakes: RefCell<Vec<Weak<watch::Sender<()>>>>,
    /// The streams that the latest HTTP/2 connection allowed, and so the next probably will.
    max_streams: Cell<usize>,
    budget: Arc<SocketBudget>,
}

impl<B> Connections<B> {
    fn new(key: PoolKey, budget: Arc<SocketBudget>) -> Self {
        Self {
            key,
            idle_http1: RefCell::default(),
            http2: RefCell::default(),
            handshakes: RefCell::default(),
            max_streams: Cell::new(MAX_STREAMS),
            budget,
        }
    }

    /// The receiver is closed when the handshake has ended, in whatever way.
    fn handshake_with_room(&self) -> Option<watch::Receiver<()>> {
        let mut handshakes = self.handshakes.borrow_mut();
        handshakes.retain(|handshake| handshake.strong_count() > 0);
        let mut running = handshakes.iter().filter_map(Weak::upgrade);
        // The request that makes the connection takes a stream too.
        let with_room = running.find(|it| it.receiver_count() + 1 < self.max_streams.get())?;
        Some(with_room.subscribe())
    }
}

struct Idle<B> {
    connection: Http1Connection<B>,
    until: Instant,
}

impl<B> Idle<B> {
    fn is_usable(&self, now: Instant) -> bool {
        now < self.until && self.connection.is_ready()
    }
}

fn is_usable(connection: &Http2Connection, now: Instant) -> bool {
    !connection.is_closed()
        && connection.idle_since().is_none_or(|since| now < since + IDLE_TIMEOUT)
}

/// Even a tick later, this is well ahead of the 5 s after which vLLM, SGLang and llama.cpp close.
const IDLE_TIMEOUT: Duration = Duration::from_millis(3500);
/// The most idle HTTP/1.1 connections that a thread keeps for one upstream.
const MAX_IDLE: usize = 1024;
/// Every thread gets a second to close its idle connections.
const SHORTAGE_TRIES: u32 = 200;
const SHORTAGE_RETRY: Duration = Duration::from_millis(5);

//! The task of one client connection: its TLS handshake, and then HTTP/1.1 or HTTP/2.
//!
//! Over HTTP/1.1, hyper has the connection only for as long as it is needed. A relay, a tunnel and
//! an idle client do without it, and without its buffers.

use std::cell::Cell;
use std::convert::Infallible;
use std::future::{pending, poll_fn};
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::Poll;
use std::time::{Duration, Instant};

use hyper::body::Incoming;
use hyper::rt::Executor;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper::{Method, Request, Response};
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::task::spawn_local;
use tokio_rustls::TlsAcceptor;
use tracing::debug;

use super::body::ResponseBody;
use super::client::{Client, ClientState, poll_first_bytes};
use super::forward::forward;
use super::limits::{MIN_IDLE, Permit};
use super::local::Signal;
use super::relay::{AfterRelay, Relay, RelaySlot};
use super::worker::ThreadState;
use super::{Proxy, Stage, tunnel};
use crate::base::pause::{running_time, sleep, timeout};
use crate::net::{Stream, tls};

/// Serves a client until its connection closes.
///
/// Steps that are rare or short are boxed, because this future is as large as its largest step for
/// as long as the connection lives.
pub(super) async fn serve(
    thread: Rc<ThreadState>,
    socket: TcpStream,
    listen: Option<SocketAddr>,
    permit: Permit,
) {
    let Some(client) = Box::pin(admit(&thread.proxy, socket, listen, permit)).await else { return };
    let _registration = thread.clients.register(client.clone());
    let head_size = thread.proxy.loaded().config.limits.head_size;
    let serving = pin!(async {
        if client.is_http2() {
            Box::pin(serve_http2(&thread, &client, head_size)).await;
        } else {
            serve_http1(&thread, &client, head_size).await;
        }
    });
    client.kill_signal().run_until_fired(serving).await;
}

async fn admit(
    proxy: &Proxy,
    socket: TcpStream,
    listen: Option<SocketAddr>,
    permit: Permit,
) -> Option<Rc<Client>> {
    let accepted_at = running_time(Instant::now());
    let loaded = proxy.loaded();
    let idle_timeout = if permit.is_refused() {
        Some(REFUSED_TIMEOUT)
    } else {
        loaded.config.limits.client_timeout
    };
    let tls = loaded.tls.clone();
    drop(loaded);
    let opened = open_in_time(proxy, socket, tls, &permit, idle_timeout).await?;
    let is_http2 = opened.first_bytes.starts_with(HTTP2_PREFACE_START);
    let client = Client::new(opened.stream, listen, permit, idle_timeout, accepted_at, is_http2);
    client.put_back(opened.first_bytes);
    client.note_arrival(opened.arrived);
    Some(Rc::new(client))
}

/// A stream that has sent enough to tell HTTP/2 from HTTP/1.1.
struct Opened {
    stream: Stream,
    first_bytes: Vec<u8>,
    arrived: Instant,
}

/// Gives up on a connection that stays silent for too long, or whose place is needed.
async fn open_in_time(
    proxy: &Proxy,
    socket: TcpStream,
    tls: Option<TlsAcceptor>,
    permit: &Permit,
    limit: Option<Duration>,
) -> Option<Opened> {
    // A handshake may have had to wait for its turn, so it gets longer than a silent client.
    let patience = if tls.is_some() { HANDSHAKE_PATIENCE } else { MIN_IDLE };
    let unwanted = async {
        sleep(patience).await;
        if permit.is_refused() {
            return pending().await;
        }
        let (_entry, evicted) = proxy.limiter.idle().insert(Instant::now() - patience);
        tokio::select! {
            _ = evicted => {}
            () = proxy.reaches(Stage::Draining) => {}
        }
    };
    tokio::select! {
        biased;
        opened = timeout(limit.unwrap_or(Duration::MAX), open(socket, tls)) => opened?,
        () = unwanted => None,
    }
}

async fn open(socket: TcpStream, tls: Option<TlsAcceptor>) -> Option<Opened> {
    let mut stream = match tls {
        None => Stream::Plain(socket),
        Some(acceptor) => match Box::pin(tls::handshake(acceptor.accept(socket))).await {
            Ok(stream) => Stream::Tls(Box::new(stream.into())),
            Err(error) => {
                debug!("a client's TLS handshake failed: {error}");
                return None;
            }
        },
    };
    let mut first_bytes = Vec::new();
    loop {
        let arrived = poll_fn(|cx| poll_first_bytes(&mut stream, cx, &mut first_bytes)).await?;
        if !HTTP2_PREFACE_START.starts_with(&first_bytes) || first_bytes == HTTP2_PREFACE_START {
            return Some(Opened { stream, first_bytes, arrived });
        }
    }
}

/// Each step is boxed, so that a relay holds none of them.
async fn serve_http1(thread: &Rc<ThreadState>, client: &Rc<Client>, head_size: usize) {
    let served = loop {
        let after = match Box::pin(run_hyper(thread, client, head_size)).await {
            Stop::Relay(relay) => relay.run().await,
            Stop::Rest => AfterRelay::KeepAlive,
            Stop::Closed(served) => break served,
        };
        match after {
            AfterRelay::KeepAlive if has_next_request(client).await => {}
            AfterRelay::KeepAlive | AfterRelay::Close => break Ok(()),
            AfterRelay::Break => return,
        }
    };
    Box::pin(close_http1(thread, client, served)).await;
}

/// Why hyper has given the connection back.
enum Stop {
    Relay(Box<Relay>),
    /// It is between two requests.
    Rest,
    Closed(hyper::Result<()>),
}

async fn run_hyper(thread: &Rc<ThreadState>, client: &Rc<Client>, head_size: usize) -> Stop {
    let slot = Rc::<RelaySlot>::default();
    let has_served = Cell::new(false);
    let service = service_fn(|request| {
        has_served.set(true);
        let (kill, slot) = (client.kill_signal().clone(), Some(slot.clone()));
        Box::pin(forward(thread.clone(), client.clone(), kill, slot, request))
    });
    let mut connection = http1::Builder::new()
        .preserve_header_case(true)
        .auto_date_header(false)
        .header_read_timeout(None)
        // For one event, a copy and `send` cost less than `writev`.
        .writev(false)
        .max_header_size(head_size)
        .max_buf_size(head_size.max(BUFFER_SIZE))
        .serve_connection(TokioIo::new(client.io()), service);
    let mut is_closing = false;
    let stopping = poll_fn(|cx| {
        loop {
            let was_at_rest = has_served.get() && client.poll_rest(cx);
            // hyper goes first, so that a request which has already arrived is served.
            if let Poll::Ready(served) = connection.poll_without_shutdown(cx) {
                return Poll::Ready(Stop::Closed(served));
            }
            if let Some(relay) = slot.take_when_ready(cx) {
                return Poll::Ready(Stop::Relay(relay));
            }
            if is_closing {
                return Poll::Pending;
            }
            if client.close_signal().poll_fired(cx) {
                is_closing = true;
                Pin::new(&mut connection).graceful_shutdown();
            } else if !(has_served.get() && client.poll_rest(cx)) {
                return Poll::Pending;
            } else if was_at_rest {
                // hyper has had a whole turn since the response, in which to end the connection.
                return Poll::Ready(Stop::Rest);
            }
        }
    });
    let stop = stopping.await;
    // hyper documents this only for a finished connection. It drops what is unwritten, which is
    // why a relay waits for the flush of its head.
    client.put_back(connection.into_parts().read_buf.to_vec());
    stop
}

/// Waits for a request without holding a buffer. Returns false if the connection is to close.
async fn has_next_request(client: &Client) -> bool {
    let waiting = poll_fn(|cx| {
        let has_left = client.poll_has_left(cx);
        if client.has_unread() {
            Poll::Ready(true)
        } else if has_left || client.close_signal().poll_fired(cx) {
            Poll::Ready(false)
        } else {
            Poll::Pending
        }
    });
    waiting.await
}

async fn close_http1(thread: &Rc<ThreadState>, client: &Rc<Client>, served: hyper::Result<()>) {
    if let Err(error) = &served {
        debug!("a client's connection failed: {error}");
    }
    match (client.enter(ClientState::Serving), served) {
        (ClientState::Upgraded(upstream, handshake), Ok(())) => {
            tunnel::run(thread, client, upstream, handshake).await;
        }
        (ClientState::UploadUnread, _) => client.io().close_gently().await,
        (_, Ok(())) => _ = client.io().shutdown().await,
        (_, Err(error)) if error.is_parse() => client.io().close_gently().await,
        // TLS's `close_notify` would make a broken body look whole.
        (_, Err(_)) => {}
    }
}

async fn serve_http2(thread: &Rc<ThreadState>, client: &Rc<Client>, head_size: usize) {
    let executor = StreamExecutor::default();
    let service = service_fn(|request| {
        serve_stream(thread.clone(), client.clone(), executor.next_signal(), request)
    });
    let connection = http2::Builder::new(executor.clone())
        .auto_date_header(false)
        // Far beyond this limit hyper closes the whole connection, so `forward` checks `head_size`.
        .max_header_list_size((head_size.max(MAX_HTTP2_HEAD) + 1) as u32)
        // A client that is held at this limit queues its requests where the meter cannot see them.
        .max_concurrent_streams(10_000)
        // A gateway cancels many streams at once when its own clients leave.
        .max_pending_accept_reset_streams(1024)
        .initial_stream_window_size(256 << 10)
        .initial_connection_window_size(64 << 20)
        .max_send_buf_size(BUFFER_SIZE)
        .serve_connection(TokioIo::new(client.io()), service);
    let mut connection = pin!(connection);
    if client.close_signal().run_until_fired(connection.as_mut()).await.is_some() {
        return;
    }
    connection.as_mut().graceful_shutdown();
    // hyper waits for the answer to a ping, but many clients do not read an idle connection.
    while timeout(GOAWAY_TIMEOUT, connection.as_mut()).await.is_none() && client.is_busy() {}
    // A window update that came after the close would reset the bytes that are still on their way.
    client.io().close_gently().await;
}

async fn serve_stream(
    thread: Rc<ThreadState>,
    client: Rc<Client>,
    kill: Rc<Signal>,
    request: Request<Incoming>,
) -> Result<Response<ResponseBody>, Infallible> {
    let is_head = request.method() == Method::HEAD;
    let mut response = forward(thread, client, kill, None, request).await?;
    // Only over HTTP/1.1 does hyper itself leave out the body of the tap's own error.
    if is_head && let ResponseBody::Whole(bytes) = response.body_mut() {
        bytes.clear();
    }
    Ok(response)
}

/// Spawns each stream's task, and drops the task when the stream's signal fires.
///
/// hyper does not tell the executor which request a task belongs to. This relies on hyper calling
/// the executor straight after the service, which it does not promise. A test checks it.
#[derive(Clone, Default)]
pub(super) struct StreamExecutor(Rc<Cell<Option<Rc<Signal>>>>);

impl StreamExecutor {
    /// The signal for the stream whose service call is under way.
    pub(super) fn next_signal(&self) -> Rc<Signal> {
        let kill = Rc::<Signal>::default();
        self.0.set(Some(kill.clone()));
        kill
    }
}

impl<F: Future + 'static> Executor<F> for StreamExecutor {
    fn execute(&self, stream: F) {
        let kill = self.0.take().unwrap_or_default();
        let mut stream = Box::pin(stream);
        spawn_local(async move { _ = kill.run_until_fired(stream.as_mut()).await });
    }
}

/// No request of HTTP/1.1 begins like this.
const HTTP2_PREFACE_START: &[u8] = b"PRI ";
/// How long a connection beyond the limit may take to ask for its 503.
const REFUSED_TIMEOUT: Duration = Duration::from_secs(2);
const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(3);
/// Up to this size, a head that is too large fails only its own stream.
const MAX_HTTP2_HEAD: usize = 256 << 10;
const GOAWAY_TIMEOUT: Duration = Duration::from_secs(1);
/// The most that hyper holds of an upload, and of a response for a slow reader.
const BUFFER_SIZE: usize = 32 << 10;

//! The task of one client connection: TLS, HTTP/1.1 or HTTP/2, and then a tunnel or a clean close.

use std::cell::Cell;
use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use hyper::rt::Executor;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::TcpStream;
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tracing::debug;

use super::Stage;
use super::accept::Arrival;
use super::client::{Client, ClientIo};
use super::forward::forward;
use super::pool::Lease;
use super::stream::Stream;
use super::switch::Switch;
use super::worker::Worker;

pub(super) fn spawn(worker: &Rc<Worker>, arrival: Arrival<TcpStream>) {
    spawn_local(serve(worker.clone(), arrival));
}

// What is rare or short is boxed here, since this future stays as large as its largest step.
async fn serve(worker: Rc<Worker>, Arrival { socket, port, admission }: Arrival<TcpStream>) {
    let (accepted, plan) = (Instant::now(), worker.proxy.plan.load_full());
    let (limits, acceptor) = (plan.config.limits, plan.acceptor.clone());
    drop(plan);
    let idle_limit = if admission.is_refused { Some(REFUSED_LIFE) } else { limits.client_timeout };
    let Some((stream, opening)) = Box::pin(greet(&worker, socket, acceptor, idle_limit)).await
    else {
        return;
    };

    let mut entry = Entry { worker: &worker, key: 0 };
    let client = worker.clients.add(|key| {
        entry.key = key;
        Client::new(stream, port, admission.is_refused, idle_limit, accepted)
    });
    let is_http2 = opening == HTTP2_OPENING;
    client.replay(opening);
    let serving = pin!(async {
        match is_http2 {
            true => Box::pin(serve_http2(&worker, &client, limits.head_size)).await,
            false => serve_http1(&worker, &client, limits.head_size).await,
        }
    });
    client.kill.allows(serving).await;
}

/// Takes a client off its thread's roll, however its task ends.
struct Entry<'a> {
    worker: &'a Worker,
    key: usize,
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        self.worker.clients.remove(self.key);
    }
}

/// The TLS handshake, and as many bytes as tell HTTP/2 from HTTP/1.1.
async fn greet(
    worker: &Worker,
    socket: TcpStream,
    acceptor: Option<TlsAcceptor>,
    limit: Option<Duration>,
) -> Option<(Stream, Bytes)> {
    let greeting = async {
        let mut stream = match acceptor {
            Some(acceptor) => {
                let tls = Box::pin(acceptor.accept(socket)).await;
                Stream::Tls(Box::new(
                    tls.inspect_err(|error| debug!("a client's TLS handshake failed: {error}"))
                        .ok()?
                        .into(),
                ))
            }
            None => Stream::Plain(socket),
        };
        let (mut opening, mut length) = ([0; HTTP2_OPENING.len()], 0);
        while length < opening.len() && HTTP2_OPENING.starts_with(&opening[..length]) {
            length += stream.read(&mut opening[length..]).await.ok().filter(|&count| count > 0)?;
        }
        Some((stream, Bytes::copy_from_slice(&opening[..length])))
    };
    // A connection that came just before the drain may have its request on the way.
    let drained = async {
        worker.proxy.reaches(Stage::Draining).await;
        sleep(Duration::from_secs(1)).await;
    };
    tokio::select! {
        biased;
        greeted = timeout(limit.unwrap_or(Duration::MAX), greeting) => greeted.ok()?,
        () = drained => None,
    }
}

async fn serve_http1(worker: &Rc<Worker>, client: &Rc<Client>, head_size: usize) {
    let service = service_fn(|request| {
        Box::pin(forward(worker.clone(), client.clone(), client.kill.clone(), request))
    });
    let mut connection = http1::Builder::new()
        .preserve_header_case(true)
        .auto_date_header(false)
        .header_read_timeout(None)
        // For an event, a copy and `send` cost less than `writev`.
        .writev(false)
        .max_header_size(head_size)
        .max_buf_size(head_size.max(BUFFER))
        .serve_connection(TokioIo::new(ClientIo(client.clone())), service);
    let mut is_closing = false;
    let served = poll_fn(|cx| {
        let polled = connection.poll_without_shutdown(cx);
        if polled.is_ready() || is_closing || !client.close.poll_thrown(cx) {
            return polled;
        }
        is_closing = true;
        Pin::new(&mut connection).graceful_shutdown();
        connection.poll_without_shutdown(cx)
    });
    let served = served.await.inspect_err(|error| debug!("a client's connection failed: {error}"));
    let is_malformed = served.as_ref().is_err_and(hyper::Error::is_parse);
    client.replay(connection.into_parts().read_buf);

    let mut io = ClientIo(client.clone());
    match client.tunnel.take() {
        Some(upstream) if served.is_ok() => _ = Box::pin(tunnel(io, upstream)).await,
        _ if is_malformed || client.has_unread.get() => Box::pin(linger(io)).await,
        // A broken body gets no `close_notify`.
        _ if served.is_ok() => _ = io.shutdown().await,
        _ => {}
    }
}

async fn serve_http2(worker: &Rc<Worker>, client: &Rc<Client>, head_size: usize) {
    let streams = Streams::default();
    let service =
        service_fn(|request| forward(worker.clone(), client.clone(), streams.next(), request));
    let connection = http2::Builder::new(streams.clone())
        .auto_date_header(false)
        .max_header_list_size(head_size as u32)
        // A client that is held at this limit queues its requests where the meter cannot see them.
        .max_concurrent_streams(10_000)
        // A gateway cancels many streams at once when its own clients leave.
        .max_pending_accept_reset_streams(1024)
        .initial_stream_window_size(256 << 10)
        .initial_connection_window_size(64 << 20)
        .max_send_buf_size(BUFFER)
        .serve_connection(TokioIo::new(ClientIo(client.clone())), service);
    let mut connection = pin!(connection);
    if client.close.allows(connection.as_mut()).await.is_some() {
        return;
    }
    connection.as_mut().graceful_shutdown();
    // hyper awaits the answer to a ping, but many clients do not read a connection that is idle.
    while timeout(GOAWAY_WAIT, connection.as_mut()).await.is_err() && client.is_busy() {}
    // A window update that came after the close would reset what is still on its way.
    linger(ClientIo(client.clone())).await;
}

/// Runs each HTTP/2 stream under a switch of its own, so that a stuck one is dropped alone.
///
/// hyper calls the service and then, at once, the executor, which is how the switch gets there.
#[derive(Clone, Default)]
struct Streams(Rc<Cell<Option<Rc<Switch>>>>);

impl Streams {
    fn next(&self) -> Rc<Switch> {
        let switch = Rc::<Switch>::default();
        self.0.set(Some(switch.clone()));
        switch
    }
}

impl<F: Future + 'static> Executor<F> for Streams {
    fn execute(&self, stream: F) {
        let (switch, mut stream) = (self.0.take().unwrap_or_default(), Box::pin(stream));
        spawn_local(async move { _ = switch.allows(stream.as_mut()).await });
    }
}

async fn tunnel(mut client: ClientIo, upstream: Lease) -> io::Result<()> {
    client.0.is_tunnel.set(true);
    let (mut upstream, early) =
        upstream.into_tunnel().await.ok_or(io::ErrorKind::ConnectionAborted)?;
    client.write_all(&early).await?;
    client.flush().await?;
    copy_bidirectional(&mut client, &mut upstream).await.map(drop)
}

/// Reads on for a while after the last response. Closing with bytes unread sends a reset, and a
/// client that is still writing would see that and not the response.
async fn linger(mut client: ClientIo) {
    let discarding = async {
        let mut unwanted = vec![0; 16 << 10];
        _ = client.shutdown().await;
        while let Ok(Ok(1..)) = timeout(LINGER_SILENCE, client.read(&mut unwanted)).await {}
    };
    _ = timeout(LINGER, discarding).await;
}

/// The start of HTTP/2's preface, which is no method of HTTP/1.1.
const HTTP2_OPENING: &[u8] = b"PRI ";
/// The most that is held of an upload, and of a response for a slow reader.
const BUFFER: usize = 32 << 10;
const REFUSED_LIFE: Duration = Duration::from_secs(2);
const GOAWAY_WAIT: Duration = Duration::from_secs(1);
const LINGER: Duration = Duration::from_secs(30);
const LINGER_SILENCE: Duration = Duration::from_secs(2);

//! The task of one client connection: its TLS handshake, and the choice of its protocol.

use std::future::{pending, poll_fn};
use std::net::SocketAddr;
use std::pin::pin;
use std::rc::Rc;
use std::time::{Duration, Instant};

use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tracing::debug;

use super::client::Client;
use super::client_io::poll_first_bytes;
use super::idle::MIN_IDLE;
use super::limits::Permit;
use super::shared::{Proxy, Stage};
use super::thread_state::ThreadState;
use super::{http1, http2};
use crate::base::pause::{running_time, sleep, timeout};
use crate::net::{self, Stream};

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
        if client.is_http2 {
            Box::pin(http2::serve(&thread, &client, head_size)).await;
        } else {
            http1::serve(&thread, &client, head_size).await;
        }
    });
    client.kill.run_until_fired(serving).await;
}

async fn admit(
    proxy: &Proxy,
    socket: TcpStream,
    listen: Option<SocketAddr>,
    permit: Permit,
) -> Option<Rc<Client>> {
    let accepted_at = running_time(Instant::now());
    let loaded = proxy.loaded();
    let idle_timeout =
        if permit.is_refused { Some(REFUSED_TIMEOUT) } else { loaded.config.limits.client_timeout };
    let tls = loaded.tls.clone();
    drop(loaded);
    let opened = open_in_time(proxy, socket, tls, &permit, idle_timeout).await?;
    let is_http2 = opened.first_bytes.starts_with(HTTP2_PREFACE_START);
    let client = Client::new(opened.stream, listen, permit, idle_timeout, accepted_at, is_http2);
    client.put_back(&opened.first_bytes);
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
        if permit.is_refused {
            return pending().await;
        }
        let (_entry, evicted) = proxy.limiter.idle.insert(Instant::now() - patience);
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
        Some(acceptor) => match Box::pin(net::handshake(acceptor.accept(socket))).await {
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

/// No request of HTTP/1.1 begins like this.
const HTTP2_PREFACE_START: &[u8] = b"PRI ";
/// How long a connection beyond the limit may take to ask for its 503.
const REFUSED_TIMEOUT: Duration = Duration::from_secs(2);
const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(3);

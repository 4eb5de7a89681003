//! One configured upstream, and how a stream to it is opened.

use std::hash::{BuildHasher, Hash, Hasher, RandomState};
use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::path::Path;
use std::pin::pin;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http_body_util::Empty;
use hyper::Request;
use hyper::client::conn::http1;
use hyper::header::{HOST, HeaderValue};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use rustls::{CertificateError, ClientConfig};
use tokio::net::{TcpStream, UnixStream};
use tokio::task::{JoinHandle, spawn_blocking};
use tokio_rustls::TlsConnector;
use tracing::warn;

use super::HeadError;
use crate::base::pause;
use crate::config::{Error, Origin, Upstream};
use crate::meter::record::ErrorCode;
use crate::net::socket::connect;
use crate::net::{Stream, tls};

/// An upstream with its certificates loaded. All traffic threads share it.
pub struct Endpoint {
    pub config: Upstream,
    /// The value of `Host` in requests to it.
    pub host: HeaderValue,
    pub(super) pool_key: PoolKey,
    dialer: Dialer,
    tls: Option<(ClientConfig, ServerName<'static>)>,
    last_warning: Mutex<Option<Instant>>,
}

/// Endpoints with equal keys may use each other's connections, also across a reload.
///
/// It is a hash of all that a connection depends on, including the certificates.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct PoolKey(u64);

impl Endpoint {
    pub fn new(upstream: &Upstream) -> Result<Self, Error> {
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);

        let origin = &upstream.origin.value;
        let invalid_host = || {
            let problem = format!("{:?} is no valid host name; check its spelling", origin.host());
            upstream.origin.location.error(problem)
        };
        let first_hop = upstream.proxy.as_ref().unwrap_or(origin);
        let mut key = HASHER.build_hasher();
        (origin.is_secure, &origin.authority, &origin.unix_path, &first_hop.authority)
            .hash(&mut key);
        (upstream.proxy.is_some(), upstream.http2.then_some(upstream.http2_ping)).hash(&mut key);
        let tls = if origin.is_secure {
            let config = tls::client(upstream, &mut key)?;
            let name = origin.host().to_owned().try_into().map_err(|_| invalid_host())?;
            Some((config, name))
        } else {
            None
        };
        Ok(Self {
            config: upstream.clone(),
            host: origin.authority.as_str().parse().map_err(|_| invalid_host())?,
            pool_key: PoolKey(key.finish()),
            dialer: Dialer::new(first_hop.host(), first_hop.port()),
            tls,
            last_warning: Mutex::new(None),
        })
    }

    /// Tells the operator of a failure, at most once in ten seconds.
    pub fn warn_of(&self, HeadError { reason, detail }: &HeadError) {
        let mut last = self.last_warning.lock().unwrap_or_else(PoisonError::into_inner);
        if last.is_none_or(|last| last.elapsed() >= WARNING_INTERVAL) {
            *last = Some(Instant::now());
            let Upstream { name, origin, proxy, .. } = &self.config;
            let word = reason.log_word();
            let through = proxy.as_ref().map(|it| format!(" through {it}")).unwrap_or_default();
            warn!(
                "upstream {name:?} at {}{through} gave no answer ({word}): {detail}",
                origin.value
            );
        }
    }

    /// Opens a stream. `protocol` is the one that is offered in the TLS handshake.
    ///
    /// The steps that a plain connection skips are large, so they are boxed.
    pub async fn connect(&self, protocol: &[u8]) -> Result<Stream, HeadError> {
        if let Some(path) = &self.config.origin.value.unix_path {
            return connect_unix(path).await;
        }
        let mut tcp = self.dialer.dial(self.connect_timeout()).await?;
        if self.config.proxy.is_some() {
            Box::pin(connect_through_proxy(&mut tcp, &self.config.origin.value)).await?;
        }
        match &self.tls {
            Some((config, name)) => Box::pin(secure(tcp, config, name, protocol)).await,
            None => Ok(Stream::Plain(tcp)),
        }
    }

    pub(super) fn connect_timeout(&self) -> Duration {
        self.config.connect_timeout.unwrap_or(Duration::MAX)
    }
}

/// Connects to one host and port. All traffic threads share it, and so share its lookups.
struct Dialer {
    host: String,
    port: u16,
    lookup: tokio::sync::Mutex<Lookup>,
}

/// Only one lookup runs at a time, however many requests wait for it or give up on it.
#[derive(Default)]
struct Lookup {
    running: Option<JoinHandle<Answer>>,
    /// A failure is kept too. Otherwise each waiting request would run its own lookup in turn.
    latest: Option<Answer>,
}

struct Answer {
    addresses: io::Result<Vec<SocketAddr>>,
    /// When the resolver gave it, which may be long before a request comes to collect it.
    at: Instant,
}

impl Dialer {
    fn new(host: &str, port: u16) -> Self {
        Self { host: host.into(), port, lookup: Default::default() }
    }

    /// Tries the host's addresses in order. Each but the last gets an equal share of `limit`, so
    /// that a dead address does not hide a live one.
    async fn dial(&self, limit: Duration) -> Result<TcpStream, HeadError> {
        let addresses =
            self.resolve().await.map_err(|error| HeadError::new(ErrorCode::DnsFailed, error))?;
        let Some((&last, others)) = addresses.split_last() else {
            return Err(HeadError::new(ErrorCode::ConnectFailed, "the name has no address"));
        };
        let share = limit / addresses.len() as u32;
        for &address in others {
            if let Some(Ok(tcp)) = pause::timeout(share, connect(address)).await {
                return Ok(tcp);
            }
        }
        connect(last).await.map_err(|error| HeadError::new(ErrorCode::ConnectFailed, error))
    }

    async fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        if let Ok(ip) = self.host.parse::<IpAddr>() {
            return Ok(vec![(ip, self.port).into()]);
        }
        let mut lookup = self.lookup.lock().await;
        loop {
            if let Some(Answer { addresses, at }) = &lookup.latest
                && at.elapsed() < LOOKUP_LIFETIME
            {
                return match addresses {
                    Ok(addresses) => Ok(addresses.clone()),
                    Err(error) => Err(io::Error::other(error.to_string())),
                };
            }
            let name = (self.host.clone(), self.port);
            let running = lookup.running.get_or_insert_with(|| spawn_blocking(|| look_up(name)));
            let joined = running.await;
            lookup.running = None;
            lookup.latest = Some(joined?);
        }
    }
}

fn look_up(name: (String, u16)) -> Answer {
    let addresses = name.to_socket_addrs().map(|all| all.take(MAX_ADDRESSES).collect());
    Answer { addresses, at: Instant::now() }
}

/// A full queue refuses at once, where TCP would wait, so it is tried again.
async fn connect_unix(path: &Path) -> Result<Stream, HeadError> {
    loop {
        match UnixStream::connect(path).await {
            Ok(stream) => return Ok(Stream::Unix(stream)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                tokio::time::sleep(FULL_QUEUE_RETRY).await;
            }
            Err(error) => return Err(HeadError::new(ErrorCode::ConnectFailed, error)),
        }
    }
}

/// Sends CONNECT on a connection to the proxy, which from then on leads to `origin`.
///
/// No byte of the tunnel is lost, because a TLS server says nothing before its client has.
async fn connect_through_proxy(tcp: &mut TcpStream, origin: &Origin) -> Result<(), HeadError> {
    let target = format!("{}:{}", origin.authority.host(), origin.port());
    let request = Request::connect(&target).header(HOST, &target).body(Empty::<Bytes>::new());
    let request = request.map_err(|error| HeadError::new(ErrorCode::ConnectFailed, error))?;
    let answered = async {
        let mut builder = http1::Builder::new();
        builder.title_case_headers(true).max_buf_size(MAX_PROXY_HEAD);
        let (mut sender, connection) = builder.handshake(TokioIo::new(tcp)).await?;
        let mut response = pin!(sender.send_request(request));
        tokio::select! {
            response = &mut response => response,
            _ = connection.without_shutdown() => response.await,
        }
    };
    let detail = match answered.await {
        Ok(response) if response.status().is_success() => return Ok(()),
        Ok(response) => format!("the proxy answered CONNECT with {}", response.status()),
        Err(error) => format!("the proxy gave no valid answer to CONNECT: {error}"),
    };
    Err(HeadError::new(ErrorCode::ConnectFailed, detail))
}

async fn secure(
    tcp: TcpStream,
    config: &ClientConfig,
    name: &ServerName<'static>,
    protocol: &[u8],
) -> Result<Stream, HeadError> {
    let mut config = config.clone();
    config.alpn_protocols = vec![protocol.into()];
    let connector = TlsConnector::from(Arc::new(config));
    let name = name.clone();
    // `connect` makes its keys at once, so it too is called on the handshakes' thread.
    let tls = tls::handshake(async move { connector.connect(name, tcp).await }).await;
    let tls = tls.map_err(|error| tls_failure(&error))?;
    if protocol == tls::HTTP2 && tls.get_ref().1.alpn_protocol() != Some(tls::HTTP2) {
        let detail = "it does not offer HTTP/2; set http2 = false";
        return Err(HeadError::new(ErrorCode::TlsFailed, detail));
    }
    Ok(Stream::Tls(Box::new(tls.into())))
}

fn tls_failure(error: &io::Error) -> HeadError {
    let hint = match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer)) => {
            "; if you trust its issuer, name that in ca_file"
        }
        Some(rustls::Error::InvalidCertificate(CertificateError::Other(other)))
            if format!("{other:?}").contains("CaUsedAsEndEntity") =>
        {
            "; its certificate is an authority's, so make it with basicConstraints=CA:FALSE"
        }
        _ => "",
    };
    HeadError::new(ErrorCode::TlsFailed, format!("{error}{hint}"))
}

const WARNING_INTERVAL: Duration = Duration::from_secs(10);
const FULL_QUEUE_RETRY: Duration = Duration::from_millis(20);
const MAX_PROXY_HEAD: usize = 16 << 10;
const MAX_ADDRESSES: usize = 8;
/// Long enough to serve a burst of new connections with one lookup.
const LOOKUP_LIFETIME: Duration = Duration::from_secs(1);

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_old_answer_that_nobody_collected_is_not_used() {
        let dialer = Dialer::new("localhost", 80);
        let at = Instant::now() - LOOKUP_LIFETIME;
        let old = Answer { addresses: Err(io::Error::other("the resolver was down")), at };
        dialer.lookup.lock().await.running = Some(spawn_blocking(|| old));
        assert!(dialer.resolve().await.unwrap()[0].ip().is_loopback());
    }
}

//! One configured upstream, and how a stream to it is opened.

use std::hash::{BuildHasher, Hash, Hasher, RandomState};
use std::io;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};

use hyper::header::HeaderValue;
use rustls::pki_types::ServerName;
use rustls::{CertificateError, ClientConfig};
use tokio_rustls::TlsConnector;
use tracing::warn;

use super::dial::Dialer;
use super::error::Failure;
use super::forward_proxy::open_tunnel;
use crate::config::{Error, Upstream};
use crate::meter::record::Cause;
use crate::net::{self, Stream, tls};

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
        (origin.is_secure, &origin.authority, &first_hop.authority).hash(&mut key);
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

    /// Tells the operator of a failure, at most once in ten seconds, and returns its cause.
    pub fn warn_of(&self, Failure { cause, detail }: Failure) -> Cause {
        // This one follows from a client's broken upload, and says nothing about the upstream.
        if cause == Cause::RequestNotSent {
            return cause;
        }
        let mut last = self.last_warning.lock().unwrap_or_else(PoisonError::into_inner);
        if last.is_none_or(|last| last.elapsed() >= WARNING_INTERVAL) {
            *last = Some(Instant::now());
            let Upstream { name, origin, proxy, .. } = &self.config;
            let word = cause.log_word();
            let through = proxy.as_ref().map(|it| format!(" through {it}")).unwrap_or_default();
            warn!(
                "upstream {name:?} at {}{through} gave no answer ({word}): {detail}",
                origin.value
            );
        }
        cause
    }

    /// Opens a stream. `protocol` is the one that is offered in the TLS handshake.
    pub async fn connect(&self, protocol: &[u8]) -> Result<Stream, Failure> {
        let mut tcp = self.dialer.dial(self.connect_timeout()).await?;
        if self.config.proxy.is_some() {
            open_tunnel(&mut tcp, &self.config.origin.value).await?;
        }
        let Some((config, name)) = &self.tls else { return Ok(Stream::Plain(tcp)) };

        let mut config = config.clone();
        config.alpn_protocols = vec![protocol.into()];
        let connector = TlsConnector::from(Arc::new(config));
        let name = name.clone();
        // `connect` makes its keys at once, so it too is called on the handshakes' thread.
        let tls = net::handshake(async move { connector.connect(name, tcp).await }).await;
        let tls = tls.map_err(|error| tls_failure(&error))?;
        if protocol == tls::HTTP2 && tls.get_ref().1.alpn_protocol() != Some(tls::HTTP2) {
            let detail = "it does not offer HTTP/2; set http2 = false";
            return Err(Failure::new(Cause::TlsFailed, detail));
        }
        Ok(Stream::Tls(Box::new(tls.into())))
    }

    pub(super) fn connect_timeout(&self) -> Duration {
        self.config.connect_timeout.unwrap_or(Duration::MAX)
    }
}

fn tls_failure(error: &io::Error) -> Failure {
    let hint = match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer)) => {
            "; if you trust its issuer, name that in ca_file"
        }
        _ => "",
    };
    Failure::new(Cause::TlsFailed, format!("{error}{hint}"))
}

const WARNING_INTERVAL: Duration = Duration::from_secs(10);

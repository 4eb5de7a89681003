//! Certificates and handshakes for both sides. An upstream is always verified.

use std::cell::OnceCell;
use std::fs::File;
use std::future::pending;
use std::hash::{Hash, Hasher};
use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;

use encoding_rs::UTF_8;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{
    ClientConfig, ConfigBuilder, ConfigSide, InconsistentKeys, RootCertStore, ServerConfig,
    WantsVerifier, WantsVersions,
};
use tokio::runtime::{Builder, Handle};
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

use crate::config::{Error, Identity, Located, Tls, Upstream};

/// The names of the two protocols in a handshake (ALPN).
pub const HTTP1: &[u8] = b"http/1.1";
pub const HTTP2: &[u8] = b"h2";

/// The server's side of TLS, toward clients.
pub fn acceptor(tls: &Tls) -> Result<TlsAcceptor, Error> {
    let clients = match &tls.client_ca {
        None => WebPkiClientVerifier::no_client_auth(),
        Some(file) => WebPkiClientVerifier::builder_with_provider(roots(file)?.into(), provider())
            .build()
            .map_err(|error| problem(file, error))?,
    };
    let builder = with_versions(ServerConfig::builder_with_provider(provider()))
        .with_client_cert_verifier(clients);
    let mut config =
        with_identity(&tls.identity, |chain, key| builder.with_single_cert(chain, key))?;
    config.alpn_protocols = vec![HTTP2.into(), HTTP1.into()];
    Ok(Arc::new(config).into())
}

/// The client's side of TLS, toward one upstream. Its certificates are added to `fingerprint`.
pub fn client(upstream: &Upstream, fingerprint: &mut impl Hasher) -> Result<ClientConfig, Error> {
    let roots = match &upstream.ca_file {
        Some(file) => roots(file)?,
        None => system_roots().map_err(|problem| upstream.origin.location.error(problem))?,
    };
    roots.roots.hash(fingerprint);
    let builder = with_versions(ClientConfig::builder_with_provider(provider()))
        .with_root_certificates(roots);
    match &upstream.identity {
        Some(identity) => with_identity(identity, |chain, key| {
            chain.hash(fingerprint);
            builder.with_client_auth_cert(chain, key)
        }),
        None => Ok(builder.with_no_client_auth()),
    }
}

/// Runs a handshake on the caller's second thread. Dropping the future ends the handshake.
///
/// A signature can take several milliseconds, so a burst of handshakes would otherwise freeze every
/// stream of a traffic thread. The socket stays with the caller's runtime.
pub async fn handshake<T: Send + 'static>(
    work: impl Future<Output = io::Result<T>> + Send + 'static,
) -> io::Result<T> {
    thread_local! {
        /// Holds `None` if the system had no thread to spare.
        static RUNTIME: OnceCell<Option<Handle>> = const { OnceCell::new() };
    }
    match RUNTIME.with(|runtime| runtime.get_or_init(spawn_thread).clone()) {
        Some(runtime) => AbortOnDropHandle::new(runtime.spawn(work)).await?,
        None => work.await,
    }
}

fn spawn_thread() -> Option<Handle> {
    let runtime = Builder::new_current_thread().build().ok()?;
    let handle = runtime.handle().clone();
    let thread = thread::Builder::new().name("handshakes".into());
    thread.spawn(move || runtime.block_on(pending::<()>())).ok()?;
    Some(handle)
}

fn provider() -> Arc<CryptoProvider> {
    aws_lc_rs::default_provider().into()
}

fn with_versions<S: ConfigSide>(
    builder: ConfigBuilder<S, WantsVersions>,
) -> ConfigBuilder<S, WantsVerifier> {
    builder
        .with_safe_default_protocol_versions()
        .expect("aws-lc has cipher suites for TLS 1.2 and 1.3")
}

fn with_identity<T>(
    Identity { cert, key }: &Identity,
    build: impl FnOnce(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>) -> Result<T, rustls::Error>,
) -> Result<T, Error> {
    let chain = certificates(cert)?;
    let private = PrivateKeyDer::from_pem_slice(&read(key)?).map_err(|_| {
        problem(key, "it holds no private key; give a PEM file without a passphrase")
    })?;
    build(chain, private).map_err(|error| match error {
        rustls::Error::InconsistentKeys(InconsistentKeys::KeyMismatch) => problem(
            key,
            format!("it is not the key of {}; give the matching one", cert.value.display()),
        ),
        rustls::Error::InvalidCertificate(_) => {
            problem(cert, format!("{error}; give an X.509 v3 certificate"))
        }
        error => {
            problem(key, format!("{error}; give an RSA, ECDSA P-256 or P-384, or Ed25519 key"))
        }
    })
}

fn roots(file: &Located<PathBuf>) -> Result<RootCertStore, Error> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates(file)?);
    if roots.is_empty() {
        return Err(problem(file, "none of its certificates is valid; give the authority's"));
    }
    Ok(roots)
}

/// Some roots are enough, because a folder of them often holds a file that is private or no PEM.
fn system_roots() -> Result<RootCertStore, String> {
    let found = rustls_native_certs::load_native_certs();
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(found.certs);
    if !roots.is_empty() {
        return Ok(roots);
    }
    let problem = match found.errors.first() {
        Some(error) => format!(
            "the system's root certificates cannot be read ({error}); \
             check the path and its permissions"
        ),
        None => "this system has no root certificates; install the package ca-certificates".into(),
    };
    Err(problem + ", or set ca_file")
}

fn certificates(file: &Located<PathBuf>) -> Result<Vec<CertificateDer<'static>>, Error> {
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&read(file)?).collect();
    let all = all.ok().filter(|all| !all.is_empty());
    all.ok_or_else(|| problem(file, "it holds no certificate; give a PEM file (BEGIN CERTIFICATE)"))
}

fn read(file: &Located<PathBuf>) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    File::open(&file.value)
        .and_then(|opened| opened.take(MAX_FILE).read_to_end(&mut bytes))
        .map_err(|error| problem(file, format!("{error}; check the path and its permissions")))?;
    Ok(UTF_8.decode(&bytes).0.into_owned().into_bytes())
}

fn problem(file: &Located<PathBuf>, problem: impl std::fmt::Display) -> Error {
    file.location.error(format!("{}: {problem}", file.value.display()))
}

const MAX_FILE: u64 = 16 << 20;

//! What carries a request: TCP or TLS, and the version of HTTP on top of it.

use std::fs;
use std::io::{self, IoSlice};
use std::net::Ipv4Addr;
use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use rcgen::{CertificateParams, CertifiedKey, KeyPair, PKCS_ECDSA_P256_SHA256};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::PrivateKeyDer;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use crate::Result;

/// What one side of a proxy speaks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Protocol {
    pub tls: bool,
    pub http2: bool,
}

impl Protocol {
    pub const HTTP1: Self = Self { tls: false, http2: false };
    pub const HTTP1_TLS: Self = Self { tls: true, http2: false };
    pub const HTTP2: Self = Self { tls: false, http2: true };
    pub const HTTP2_TLS: Self = Self { tls: true, http2: true };
    pub const ALL: [Self; 4] = [Self::HTTP1, Self::HTTP1_TLS, Self::HTTP2, Self::HTTP2_TLS];

    pub fn name(self) -> &'static str {
        match self {
            Self::HTTP1 => "http1",
            Self::HTTP1_TLS => "http1-tls",
            Self::HTTP2 => "http2",
            Self::HTTP2_TLS => "http2-tls",
        }
    }

    pub fn scheme(self) -> &'static str {
        if self.tls { "https" } else { "http" }
    }

    fn alpn(self) -> Vec<Vec<u8>> {
        vec![if self.http2 { "h2" } else { "http/1.1" }.into()]
    }
}

/// A self-signed certificate for loopback, which every server shows and every client trusts.
pub struct Certificate(CertifiedKey<KeyPair>);

impl Certificate {
    pub fn generate() -> Result<Self> {
        let signing_key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        let names = ["localhost".into(), "127.0.0.1".into()];
        let cert = CertificateParams::new(names)?.self_signed(&signing_key)?;
        Ok(Self(CertifiedKey { cert, signing_key }))
    }

    pub fn write(&self, cert: &Path, key: &Path) -> io::Result<()> {
        fs::write(cert, self.0.cert.pem())?;
        fs::write(key, self.0.signing_key.serialize_pem())
    }

    /// Returns `None` for a protocol without TLS.
    pub fn acceptor(&self, protocol: Protocol) -> Result<Option<TlsAcceptor>> {
        if !protocol.tls {
            return Ok(None);
        }
        let key = PrivateKeyDer::Pkcs8(self.0.signing_key.serialize_der().into());
        let mut config = ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![self.0.cert.der().clone()], key)?;
        config.alpn_protocols = protocol.alpn();
        Ok(Some(Arc::new(config).into()))
    }

    /// Returns `None` for a protocol without TLS.
    pub fn connector(&self, protocol: Protocol) -> Result<Option<TlsConnector>> {
        if !protocol.tls {
            return Ok(None);
        }
        let mut roots = RootCertStore::empty();
        roots.add(self.0.cert.der().clone())?;
        let mut config = ClientConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        config.alpn_protocols = protocol.alpn();
        Ok(Some(Arc::new(config).into()))
    }
}

/// A TCP stream, with or without TLS.
pub enum Socket {
    Plain(TcpStream),
    Tls(Box<TlsStream<TcpStream>>),
}

impl Socket {
    pub async fn client(tcp: TcpStream, tls: Option<&TlsConnector>) -> io::Result<Self> {
        tcp.set_nodelay(true)?;
        let Some(tls) = tls else {
            return Ok(Self::Plain(tcp));
        };
        // A handshake is large, and is boxed so that plain connections do not carry its room.
        let stream = Box::pin(tls.connect(Ipv4Addr::LOCALHOST.into(), tcp)).await?;
        Ok(Self::Tls(Box::new(stream.into())))
    }

    pub async fn server(tcp: TcpStream, tls: Option<&TlsAcceptor>) -> io::Result<Self> {
        tcp.set_nodelay(true)?;
        let Some(tls) = tls else {
            return Ok(Self::Plain(tcp));
        };
        let stream = Box::pin(tls.accept(tcp)).await?;
        Ok(Self::Tls(Box::new(stream.into())))
    }

    pub fn tcp(&self) -> &TcpStream {
        match self {
            Self::Plain(tcp) => tcp,
            Self::Tls(tls) => tls.get_ref().0,
        }
    }

    fn writer(self: Pin<&mut Self>) -> Pin<&mut (dyn AsyncWrite + Unpin)> {
        match self.get_mut() {
            Self::Plain(tcp) => Pin::new(tcp),
            Self::Tls(tls) => Pin::new(tls),
        }
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        match self.get_mut() {
            Self::Plain(tcp) => Pin::new(tcp).poll_read(cx, buffer),
            Self::Tls(tls) => Pin::new(tls).poll_read(cx, buffer),
        }
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.writer().poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.writer().poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.writer().poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.writer().poll_shutdown(cx)
    }
}

//! Certificates, made for each test.

#![allow(deprecated, reason = "these builders take the one provider that the build has")]

use std::io;
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::{Peer, soon};

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

/// In PEM.
pub struct Identity {
    pub cert: String,
    pub key: String,
}

impl Authority {
    pub fn new(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    pub fn issue(&self, host: &str) -> Identity {
        let (params, key) =
            (CertificateParams::new([host.into()]).unwrap(), KeyPair::generate().unwrap());
        Identity { cert: params.signed_by(&key, &self.0).unwrap().pem(), key: key.serialize_pem() }
    }

    /// Its own certificate as a server's, which is what `openssl req -x509` makes.
    pub fn itself(&self) -> Identity {
        Identity { cert: self.pem(), key: self.0.key().serialize_pem() }
    }

    /// Secures a connection to `localhost`, trusting only this authority.
    pub async fn secure(
        &self,
        peer: Peer,
        protocol: &str,
        own: Option<&Identity>,
    ) -> io::Result<Peer> {
        let builder = ClientConfig::builder().with_root_certificates(self.roots());
        let mut config = match own.map(Identity::parts) {
            Some((chain, key)) => builder.with_client_auth_cert(chain, key).unwrap(),
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![protocol.into()];
        let handshake =
            TlsConnector::from(Arc::new(config)).connect("localhost".try_into().unwrap(), peer.0);
        let secured = soon("a handshake", handshake).await?;
        assert_eq!(secured.get_ref().1.alpn_protocol(), Some(protocol.as_bytes()));
        Ok(Peer::new(secured))
    }

    fn roots(&self) -> Arc<RootCertStore> {
        let mut roots = RootCertStore::empty();
        roots.add(self.0.der().clone()).unwrap();
        roots.into()
    }
}

impl Identity {
    /// With `clients`, a certificate of that authority is a must.
    pub fn acceptor(&self, protocols: &[&str], clients: Option<&Authority>) -> TlsAcceptor {
        let verifier = clients.map_or_else(WebPkiClientVerifier::no_client_auth, |authority| {
            WebPkiClientVerifier::builder(authority.roots()).build().unwrap()
        });
        let (builder, (chain, key)) =
            (ServerConfig::builder().with_client_cert_verifier(verifier), self.parts());
        let mut config = builder.with_single_cert(chain, key).unwrap();
        config.alpn_protocols = protocols.iter().map(|&protocol| protocol.into()).collect();
        Arc::new(config).into()
    }

    fn parts(&self) -> (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>) {
        let cert = CertificateDer::from_pem_slice(self.cert.as_bytes()).unwrap();
        (vec![cert], PrivateKeyDer::from_pem_slice(self.key.as_bytes()).unwrap())
    }
}

//! A configuration with the files that it names loaded.

use std::net::SocketAddr;
use std::sync::Arc;

use tokio_rustls::TlsAcceptor;

use super::discovery::Server;
use super::limits::EffectiveLimits;
use crate::config::{Config, Error};
use crate::net::tls;
use crate::net::upstream::Endpoint;
use crate::proxy::observe;
use crate::proxy::tokens::TokenizerCache;

/// A configuration that is ready to serve: its certificates and tokenizers are in memory.
pub struct LoadedConfig {
    pub config: Config,
    pub(super) limits: EffectiveLimits,
    pub(super) tls: Option<TlsAcceptor>,
    servers: Vec<Arc<Server>>,
    pub(super) observe: Arc<observe::Settings>,
}

impl LoadedConfig {
    pub fn load(mut config: Config, tokenizers: &mut TokenizerCache) -> Result<Self, Error> {
        let server = |upstream| Ok(Server::new(Endpoint::new(upstream)?.into()));
        Ok(Self {
            limits: EffectiveLimits::new(config.limits.max_connections),
            tls: config.tls.as_ref().map(tls::acceptor).transpose()?,
            servers: config.upstreams.iter().map(server).collect::<Result<_, Error>>()?,
            observe: Arc::new(observe::Settings::load(&mut config, tokenizers)?),
            config,
        })
    }

    /// One for each upstream, in the order of the configuration.
    pub fn servers(&self) -> &[Arc<Server>] {
        &self.servers
    }

    /// The first upstream that matches. `listen` is `None` for a request to the main port.
    pub(super) fn route(
        &self,
        listen: Option<SocketAddr>,
        host: &str,
        path: &str,
    ) -> Option<&Arc<Server>> {
        self.servers.iter().find(|server| {
            let upstream = &server.endpoint.config;
            upstream.listen == listen && upstream.matches_path(path) && upstream.matches_host(host)
        })
    }

    /// `max_connections`, or fewer if the limit on file descriptors demands it.
    pub fn max_connections(&self) -> usize {
        self.limits.connections
    }
}

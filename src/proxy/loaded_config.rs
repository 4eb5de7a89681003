//! A configuration with the files that it names loaded.

use std::sync::Arc;

use tokio_rustls::TlsAcceptor;

use super::endpoints::Endpoints;
use super::limits::EffectiveLimits;
use crate::config::{Config, Error};
use crate::net::tls;
use crate::proxy::observe;
use crate::proxy::tokens::TokenizerCache;

/// A configuration that is ready to serve: its certificates and tokenizers are in memory.
pub struct LoadedConfig {
    pub config: Config,
    pub(super) limits: EffectiveLimits,
    pub(super) tls: Option<TlsAcceptor>,
    pub(super) endpoints: Endpoints,
    pub(super) observe: Arc<observe::Settings>,
}

impl LoadedConfig {
    pub fn load(mut config: Config, tokenizers: &mut TokenizerCache) -> Result<Self, Error> {
        Ok(Self {
            limits: EffectiveLimits::new(config.limits.max_connections),
            tls: config.tls.as_ref().map(tls::acceptor).transpose()?,
            endpoints: Endpoints::load(&config.upstreams)?,
            observe: Arc::new(observe::Settings::load(&mut config, tokenizers)?),
            config,
        })
    }

    /// `max_connections`, or fewer if the limit on file descriptors demands it.
    pub fn max_connections(&self) -> usize {
        self.limits.connections
    }
}

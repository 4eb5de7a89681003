//! Moves traffic between clients and upstreams, and shows it to the meter.
//!
//! Each traffic thread is a [`worker`] with its own runtime, connections and pool, so nothing on the
//! path of a chunk is shared between threads. A request comes from [`accept`] to its [`connection`],
//! goes through [`forward`] to an upstream, and comes back through the [`relay`] or as a [`body`].
//! Its [`exchange`] follows each step. An upgrade becomes a [`tunnel`], which may be a metered
//! [`websocket`]. Whichever way a request comes, [`observe`] has it from its start to its record.

mod accept;
mod body;
mod client;
mod connection;
pub mod discovery;
mod exchange;
mod forward;
mod headers;
mod limits;
mod listing;
mod local;
pub mod observe;
mod relay;
mod stopwatch;
#[cfg(test)]
mod tests;
pub mod tokens;
mod tunnel;
mod unused;
mod websocket;
mod worker;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use arc_swap::ArcSwap;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

pub use accept::Listener;
pub use limits::raise_descriptor_limit;
pub use listing::{Lister, Listing};
pub use worker::Workers;

use crate::config::{Config, Error};
use crate::export::Sinks;
use crate::export::metrics::{ConnectionCounts, Metrics};
use crate::net::tls;
use crate::net::upstream::Endpoint;
use discovery::Server;
use limits::{EffectiveLimits, Limiter};
use observe::{Recorder, Rules};
use tokens::TokenizerCache;

/// The running proxy, as its threads, the admin port and a reload see it.
pub struct Proxy {
    loaded: ArcSwap<LoadedConfig>,
    metrics: Arc<Metrics>,
    recorder: Recorder,
    limiter: Limiter,
    stage: watch::Sender<Stage>,
}

impl Proxy {
    pub fn new(loaded: LoadedConfig, metrics: Arc<Metrics>, sinks: Sinks) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            limiter: Limiter::new(loaded.limits),
            loaded: ArcSwap::from_pointee(loaded),
            recorder: Recorder::spawn(metrics.clone(), sinks)?,
            metrics,
            stage: watch::Sender::new(Stage::Serving),
        }))
    }

    /// The current configuration. A request keeps the one that it started with.
    pub fn loaded(&self) -> Arc<LoadedConfig> {
        self.loaded.load_full()
    }

    pub fn reconfigure(&self, loaded: Arc<LoadedConfig>) {
        self.limiter.apply(loaded.limits);
        self.loaded.store(loaded);
    }

    pub fn connections(&self) -> ConnectionCounts {
        self.limiter.connections(self.loaded.load().limits)
    }

    /// Stops accepting, and lets the open requests finish.
    pub fn drain(&self) {
        self.enter(Stage::Draining);
    }

    pub fn is_draining(&self) -> bool {
        self.has_reached(Stage::Draining)
    }

    pub fn is_drained(&self) -> bool {
        self.limiter.is_empty()
    }

    fn enter(&self, stage: Stage) {
        self.stage.send_replace(stage);
    }

    async fn reaches(&self, stage: Stage) {
        _ = self.stage.subscribe().wait_for(|&current| current >= stage).await;
    }

    fn has_reached(&self, stage: Stage) -> bool {
        *self.stage.borrow() >= stage
    }
}

/// How far a shutdown has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Serving,
    /// The listeners are closed, and each connection closes when its requests have ended.
    Draining,
    /// Open requests are aborted, and the threads end.
    Stopping,
}

/// A configuration that is ready to serve: its certificates and tokenizers are in memory.
pub struct LoadedConfig {
    pub config: Config,
    limits: EffectiveLimits,
    tls: Option<TlsAcceptor>,
    servers: Vec<Arc<Server>>,
    rules: Arc<Rules>,
}

impl LoadedConfig {
    pub fn load(mut config: Config, tokenizers: &mut TokenizerCache) -> Result<Self, Error> {
        let server = |upstream| Ok(Server::new(Endpoint::new(upstream)?.into()));
        Ok(Self {
            limits: EffectiveLimits::new(config.limits.max_connections),
            tls: config.tls.as_ref().map(tls::acceptor).transpose()?,
            servers: config.upstreams.iter().map(server).collect::<Result<_, Error>>()?,
            rules: Arc::new(Rules::load(&mut config, tokenizers)?),
            config,
        })
    }

    /// One for each upstream, in the order of the configuration.
    pub fn servers(&self) -> &[Arc<Server>] {
        &self.servers
    }

    /// The upstream with the name and the URL of `other`, which is from another configuration.
    fn same_server(&self, other: &Server) -> Option<&Arc<Server>> {
        let other = &other.endpoint.config;
        self.servers.iter().find(|server| {
            let own = &server.endpoint.config;
            own.name == other.name && own.origin.value == other.origin.value
        })
    }

    /// The first upstream that matches. `listen` is `None` for a request to the main port.
    fn route(&self, listen: Option<SocketAddr>, host: &str, path: &str) -> Option<&Arc<Server>> {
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

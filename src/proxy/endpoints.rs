//! Chooses the upstream for a request.

use std::net::SocketAddr;
use std::sync::Arc;

use crate::config::{Error, Upstream};
use crate::net::upstream::Endpoint;

/// The upstreams, in the order of the configuration.
pub(super) struct Endpoints(Vec<Arc<Endpoint>>);

impl Endpoints {
    pub(super) fn load(upstreams: &[Upstream]) -> Result<Self, Error> {
        let endpoints = upstreams.iter().map(|upstream| Endpoint::new(upstream).map(Arc::new));
        endpoints.collect::<Result<_, _>>().map(Self)
    }

    /// The first upstream that matches. `listen` is `None` for a request to the main port.
    pub(super) fn find(
        &self,
        listen: Option<SocketAddr>,
        host: &str,
        path: &str,
    ) -> Option<&Arc<Endpoint>> {
        self.0.iter().find(|endpoint| {
            let upstream = &endpoint.config;
            upstream.listen == listen && upstream.matches_path(path) && upstream.matches_host(host)
        })
    }
}

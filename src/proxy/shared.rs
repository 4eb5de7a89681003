//! The state that all traffic threads share.

use std::io;
use std::sync::Arc;

use arc_swap::ArcSwap;
use tokio::sync::watch;

use super::limits::Limiter;
use super::loaded_config::LoadedConfig;
use crate::export::Sinks;
use crate::export::metrics::{ConnectionCounts, Metrics};
use crate::proxy::observe::Recorder;

/// The running proxy, as its threads, the admin port and a reload see it.
pub struct Proxy {
    loaded: ArcSwap<LoadedConfig>,
    pub(super) metrics: Arc<Metrics>,
    pub(super) recorder: Recorder,
    pub(super) limiter: Limiter,
    stage: watch::Sender<Stage>,
}

/// How far a shutdown has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    Serving,
    /// The listeners are closed, and each connection closes when its requests have ended.
    Draining,
    /// Open requests are aborted, and the threads end.
    Stopping,
}

impl Proxy {
    pub fn new(loaded: LoadedConfig, metrics: Arc<Metrics>, sinks: Sinks) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            loaded: ArcSwap::from_pointee(loaded),
            recorder: Recorder::spawn(metrics.clone(), sinks)?,
            metrics,
            limiter: Limiter::default(),
            stage: watch::Sender::new(Stage::Serving),
        }))
    }

    /// The current configuration. A request keeps the one that it started with.
    pub fn loaded(&self) -> Arc<LoadedConfig> {
        self.loaded.load_full()
    }

    pub fn reconfigure(&self, loaded: Arc<LoadedConfig>) {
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

    pub(super) fn enter(&self, stage: Stage) {
        self.stage.send_replace(stage);
    }

    pub(super) async fn reaches(&self, stage: Stage) {
        _ = self.stage.subscribe().wait_for(|&current| current >= stage).await;
    }

    pub(super) fn has_reached(&self, stage: Stage) -> bool {
        *self.stage.borrow() >= stage
    }
}

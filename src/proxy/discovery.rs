//! Learns each upstream's engine, limits and tokenizer from the server itself.
//!
//! It runs beside the admin port. Traffic only reads what is [`Known`], and never waits for it.

mod advice;
mod memory;
mod survey;

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use arc_swap::ArcSwap;
use tokio::sync::{Notify, Semaphore, watch};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{sleep, timeout};
use tracing::{debug, info};

pub use advice::Gap;

use super::LoadedConfig;
use super::tokens::{LoadError, Tokenizer, TokenizerCache};
use crate::base::queue;
use crate::config::Upstream;
use crate::export::metrics::Metrics;
use crate::meter::record::ServerFacts;
use crate::net::upstream::Endpoint;
use survey::{NotReady, Revealed, TokenizerName};

/// Keeps asking the upstreams of the running configuration, until it is dropped.
pub struct Discovery {
    running: watch::Sender<Arc<LoadedConfig>>,
    metrics: Arc<Metrics>,
}

impl Discovery {
    /// Runs on the current runtime.
    pub fn spawn(loaded: Arc<LoadedConfig>, metrics: Arc<Metrics>) -> Self {
        let (running, mut configs) = watch::channel(loaded);
        let shared = Shared::new(Some(metrics.clone()));
        tokio::spawn(async move {
            loop {
                let loaded = configs.borrow_and_update().clone();
                let mut watchers = JoinSet::new();
                for server in loaded.servers().iter().filter(|it| it.endpoint.config.discover) {
                    watchers.spawn(Inquiry::new(server, &shared).repeat());
                }
                if configs.changed().await.is_err() {
                    return;
                }
            }
        });
        Self { running, metrics }
    }

    /// Hands what is known to the upstreams of `next` that keep their name and URL. Call it before
    /// `next` gets any traffic.
    pub fn hand_over(&self, next: &LoadedConfig) {
        let running = self.running.borrow().clone();
        for new in next.servers().iter().filter(|new| new.endpoint.config.discover) {
            if let Some(old) = running.same_server(new).map(|old| old.known()) {
                new.learn(old.revealed.clone(), old.loaded());
            }
        }
    }

    /// Shows the facts of `next` in the metrics, and asks its upstreams from now on.
    pub fn follow(&self, next: Arc<LoadedConfig>) {
        next.servers().iter().for_each(|server| server.show_facts(&self.metrics));
        self.running.send_replace(next);
    }
}

/// What `tokentap check --probe` found at one upstream.
pub struct Probe {
    pub text: String,
    pub has_answered: bool,
}

/// Asks every upstream once, also those for which discovery is off.
pub async fn probe(loaded: &LoadedConfig) -> Vec<Probe> {
    let shared = Shared::new(None);
    let mut inquiries = JoinSet::new();
    for (index, server) in loaded.servers().iter().enumerate() {
        let inquiry = Inquiry::new(server, &shared);
        inquiries.spawn(async move {
            let result = inquiry.ask().await;
            let config = &inquiry.server.endpoint.config;
            let findings = match &result {
                Ok(()) => inquiry.server.known().describe(),
                Err(reason) => format!("  {reason}.\n"),
            };
            let text = format!("Upstream {:?} at {}\n{findings}", config.name, config.origin.value);
            (index, Probe { text, has_answered: !matches!(result, Err(NotReady::Silent(_))) })
        });
    }
    let mut probes = inquiries.join_all().await;
    probes.sort_by_key(|&(index, _)| index);
    probes.into_iter().map(|(_, probe)| probe).collect()
}

/// An upstream of one configuration, with what is known of the server behind it.
pub struct Server {
    pub endpoint: Arc<Endpoint>,
    known: ArcSwap<Known>,
    outage: Notify,
}

impl Server {
    /// Starts with the facts that are configured.
    pub fn new(endpoint: Arc<Endpoint>) -> Arc<Self> {
        let known = Known::new(&endpoint.config, Revealed::default(), None);
        Arc::new(Self { endpoint, known: ArcSwap::from_pointee(known), outage: Notify::new() })
    }

    /// Takes no lock, so each request may call it.
    pub fn known(&self) -> Arc<Known> {
        self.known.load_full()
    }

    /// Makes discovery ask again, since what comes back may be another server.
    pub fn report_outage(&self) {
        self.outage.notify_one();
    }

    fn learn(&self, revealed: Revealed, loaded: Option<Loaded>) {
        self.known.store(Known::new(&self.endpoint.config, revealed, loaded).into());
    }

    fn show_facts(&self, metrics: &Metrics) {
        metrics.set_facts(&self.endpoint.config.name, self.known().facts.clone());
    }
}

/// What is known of a server at one moment.
#[cfg_attr(test, derive(Default))]
pub struct Known {
    /// The configured facts, and the discovered ones where none is configured.
    pub facts: Arc<ServerFacts>,
    /// The tokenizer that the server named, for the models that no configured one matches.
    pub tokenizer: Option<Arc<Tokenizer>>,
    /// Why that tokenizer is absent, if loading it failed.
    failure: Option<LoadFailure>,
    /// Whether a configured tokenizer counts for every model, so that the server's is not needed.
    has_configured_tokenizer: bool,
    revealed: Revealed,
}

impl Known {
    fn new(upstream: &Upstream, revealed: Revealed, loaded: Option<Loaded>) -> Self {
        let declared = upstream.declared();
        let facts = ServerFacts {
            engine: declared.engine.or(revealed.engine.map(|it| <&str>::from(it).into())),
            engine_version: declared.engine_version.or(revealed.version.clone()),
            slots: declared.slots.or(revealed.slots.map(u64::from)),
            kv_tokens: declared.kv_tokens.or(revealed.kv_tokens.map(u64::from)),
        };
        Self {
            facts: facts.into(),
            failure: loaded.as_ref().and_then(|it| it.as_ref().err().copied()),
            tokenizer: loaded.and_then(Result::ok),
            has_configured_tokenizer: upstream.has_tokenizer,
            revealed,
        }
    }

    fn loaded(&self) -> Option<Loaded> {
        self.tokenizer.clone().map(Ok).or(self.failure.map(Err))
    }
}

/// What became of the tokenizer that a server named.
type Loaded = Result<Arc<Tokenizer>, LoadFailure>;

/// Unlike the loader's errors, these quote no file, since a server can name any file.
#[derive(Clone, Copy, PartialEq, Eq)]
enum LoadFailure {
    NotFound,
    TooLarge,
    Unusable,
}

/// The asking of one server.
struct Inquiry {
    server: Arc<Server>,
    shared: Arc<Shared>,
}

struct Shared {
    /// A probe has none.
    metrics: Option<Arc<Metrics>>,
    tokenizers: Mutex<TokenizerCache>,
    surveys: Semaphore,
}

impl Shared {
    fn new(metrics: Option<Arc<Metrics>>) -> Arc<Self> {
        let surveys = Semaphore::new(MAX_SURVEYS);
        Arc::new(Self { metrics, tokenizers: Mutex::default(), surveys })
    }
}

impl Inquiry {
    fn new(server: &Arc<Server>, shared: &Arc<Shared>) -> Self {
        Self { server: server.clone(), shared: shared.clone() }
    }

    async fn repeat(self) {
        loop {
            let result = self.ask().await;
            sleep(RETRY).await;
            match result {
                // No marker of a restart is common to all servers, so they are simply asked again.
                Ok(()) => _ = timeout(REFRESH - RETRY, self.server.outage.notified()).await,
                Err(reason) => debug!("upstream {:?}: {reason}", self.name()),
            }
        }
    }

    /// If the server is not ready, what was known of it stays.
    async fn ask(&self) -> Result<(), NotReady> {
        let before = self.server.known();
        let revealed = {
            let _permit = self.shared.surveys.acquire().await;
            survey::survey(&self.server.endpoint, &before.revealed).await?
        };
        // The facts do not wait for the tokenizer, which can take seconds to load.
        let name = revealed.tokenizer.clone().filter(|_| !before.has_configured_tokenizer);
        let loaded = before.loaded().filter(|_| name == before.revealed.tokenizer);
        self.server.learn(revealed.clone(), loaded);
        if let Some(metrics) = &self.shared.metrics {
            self.server.show_facts(metrics);
        }
        if let Some(name) = name {
            self.server.learn(revealed, Some(self.load(name).await));
        }
        let summary = self.server.known().summary();
        if summary != before.summary() {
            info!("upstream {:?} says: {summary}", self.name());
        }
        Ok(())
    }

    /// Files that have not changed are not read again.
    async fn load(&self, name: TokenizerName) -> Loaded {
        let shared = self.shared.clone();
        let load = move || {
            let mut cache = shared.tokenizers.lock().unwrap_or_else(PoisonError::into_inner);
            let TokenizerName { source, revision, uses_its_template } = name;
            cache.load_named(&source, revision.as_deref(), uses_its_template, memory::room())
        };
        match spawn_blocking(|| queue::in_background(load)).await {
            Ok(Ok(tokenizer)) => Ok(tokenizer),
            Ok(Err(LoadError::NotFound(_))) => Err(LoadFailure::NotFound),
            Ok(Err(LoadError::TooLarge)) => Err(LoadFailure::TooLarge),
            _ => Err(LoadFailure::Unusable),
        }
    }

    fn name(&self) -> &str {
        &self.server.endpoint.config.name
    }
}

/// The pause after any inquiry. Requests are estimated for about this long once a server is up.
const RETRY: Duration = Duration::from_secs(3);
const REFRESH: Duration = Duration::from_secs(60);
/// Each holds one connection and one page.
const MAX_SURVEYS: usize = 4;

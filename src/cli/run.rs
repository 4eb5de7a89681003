//! Start-up, signals and shutdown.

mod ports;
mod reload;
mod trim;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::net::TcpListener;
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::base::queue;
use crate::config::{Config, Flags, Shutdown};
use crate::export::log::{self, RequestLog};
use crate::export::metrics::{self, Metrics};
use crate::export::otlp::{Collector, SpanExporter};
use crate::export::{Forecaster, RecentMisses, Sinks};
use crate::proxy::tokens::TokenizerCache;
use crate::proxy::{self, LoadedConfig, Proxy, Workers};
use crate::view::admin::Admin;
use ports::{Closer, Ports};
use reload::Reloader;

/// Runs the proxy until a signal ends it.
pub fn run(flags: Flags) -> Result<(), String> {
    runtime()?.block_on(async {
        // The signals are caught before any port opens, so that whoever sees a port may send one.
        let mut signals = Signals::new().map_err(cannot_start)?;
        let mut hangups = signal(SignalKind::hangup()).map_err(cannot_start)?;
        // A log that reaches `ulimit -f` is like a full disk, and no reason to die.
        let _too_large = signal(SignalKind::from_raw(libc::SIGXFSZ)).map_err(cannot_start)?;
        let app = App::start(flags)?;
        app.announce();
        tokio::spawn(trim::keep_trimming(app.proxy.clone()));
        // From here on this thread only serves the admin port.
        queue::give_way();
        loop {
            tokio::select! {
                _ = hangups.recv() => app.reloader.request(),
                () = signals.next() => break,
            }
        }
        app.shut_down(signals.next()).await;
        Ok(())
    })
}

/// Loads all that a start would, and binds nothing. Returns a summary and the warnings.
pub fn check(flags: &Flags) -> Result<(String, Vec<String>), String> {
    let mut config =
        LoadedConfig::load(Config::load(flags)?, &mut TokenizerCache::default())?.config;
    config.otlp.as_ref().map(Collector::new).transpose()?;
    // This is only a warning, since a file is often checked on another host than the one that runs it.
    config
        .warnings
        .extend(config.request_log.as_ref().and_then(log::why_unwritable).map(String::from));
    let series = metrics::max_series(&config, Instant::now());
    let summary = format!(
        "The configuration is valid. It can cause at most {series} series, \
         and one for each upstream and HTTP status."
    );
    Ok((summary, config.warnings))
}

/// The runtime of the main thread, which serves the admin port.
pub fn runtime() -> Result<Runtime, String> {
    Builder::new_current_thread().enable_all().build().map_err(cannot_start)
}

/// A running proxy with its admin port.
pub struct App {
    pub metrics: Arc<Metrics>,
    /// The addresses for traffic, with the main one first.
    pub addresses: Vec<SocketAddr>,
    pub admin_address: SocketAddr,
    proxy: Arc<Proxy>,
    admin: Arc<Admin>,
    reloader: reload::Handle,
    workers: Workers,
    closer: Closer,
}

impl App {
    /// The admin port is served on the current runtime.
    pub fn start(flags: Flags) -> Result<Self, String> {
        proxy::raise_descriptor_limit();
        let mut tokenizers = TokenizerCache::default();
        let file = reload::fingerprint(flags.config.as_deref());
        let loaded = LoadedConfig::load(Config::load(&flags)?, &mut tokenizers)?;
        let config = &loaded.config;

        let metrics = Metrics::new(config, Instant::now());
        let log = RequestLog::spawn(metrics.clone()).map_err(cannot_start)?;
        log.open(config.request_log.as_ref())?;
        let collector = config.otlp.as_ref().map(Collector::new).transpose()?;
        let spans = collector.map(|it| SpanExporter::spawn(it, &config.instance, metrics.clone()));
        let spans = spans.transpose().map_err(cannot_start)?;

        // The ports come last, since a start that fails must not take another tap's connections.
        let Ports { traffic: listeners, admin: admin_socket, closer } = Ports::open(config)?;
        let addresses = listeners.iter().map(|listener| listener.socket.local_addr());
        let addresses = addresses.collect::<Result<_, _>>().map_err(cannot_start)?;
        let admin_address = admin_socket.local_addr().map_err(cannot_start)?;

        let spawn = || -> io::Result<Self> {
            let misses = RecentMisses::default();
            let forecaster = Forecaster::spawn(metrics.clone(), &loaded.config)?;
            let sinks = Sinks::new(log.clone(), misses.clone(), forecaster.clone(), spans);
            let proxy = Proxy::new(loaded, metrics.clone(), sinks)?;
            let admin_socket = TcpListener::from_std(admin_socket)?;
            let reloader = Reloader {
                flags,
                started: proxy.loaded().config.clone(),
                tokenizers,
                proxy: proxy.clone(),
                metrics: metrics.clone(),
                log,
                forecaster,
            };
            let reloader = reloader.spawn(file)?;
            let workers = Workers::spawn(proxy.clone(), listeners)?;
            let admin = Admin::new(proxy.clone(), metrics.clone(), workers.lister.clone(), misses);
            tokio::spawn(admin.clone().serve(admin_socket));
            Ok(Self { metrics, addresses, admin_address, proxy, admin, reloader, workers, closer })
        };
        spawn().map_err(cannot_start)
    }

    /// Runs the three stages of `[shutdown]`. Once `hurry` is ready, none of them waits.
    pub async fn shut_down(self, hurry: impl Future<Output = ()>) {
        let Self { proxy, admin, workers, reloader, mut closer, .. } = self;
        drop(reloader);
        let Shutdown { delay, drain, linger } = proxy.loaded().config.shutdown;
        info!("shutting down; a second signal skips the waiting");
        admin.set_unready();
        let draining = async {
            sleep(delay).await;
            closer.traffic.leave().await;
            proxy.drain();
            let drained = async {
                closer.traffic_closed().await;
                while !proxy.is_drained() {
                    sleep(Duration::from_millis(10)).await;
                }
            };
            if timeout(drain, drained).await.is_err() {
                warn!("the drain of {drain:?} is over, so what is still open is cut");
            }
        };
        let mut hurry = std::pin::pin!(hurry);
        let is_hurried = tokio::select! { () = draining => false, () = &mut hurry => true };
        // This blocks, so it runs on another thread, and the admin port goes on answering.
        _ = spawn_blocking(move || workers.stop()).await;
        if !is_hurried {
            let lingering = async {
                sleep(linger).await;
                closer.admin.leave().await;
            };
            tokio::select! { () = lingering => {}, () = hurry => {} }
        }
    }

    fn announce(&self) {
        let loaded = self.proxy.loaded();
        let config = &loaded.config;
        for warning in &config.warnings {
            warn!("{warning}");
        }
        if loaded.max_connections() < config.limits.max_connections {
            info!(
                "the limit on file descriptors allows {} connections; raise it for more",
                loaded.max_connections()
            );
        }
        for upstream in &config.upstreams {
            info!("upstream {:?} is {}", upstream.name, upstream.origin.value);
        }
        let scheme = if config.tls.is_some() { "https" } else { "http" };
        let version = env!("CARGO_PKG_VERSION");
        for address in &self.addresses {
            info!("tokentap {version} is listening on {scheme}://{address}");
        }
        info!("admin on http://{}", self.admin_address);
    }
}

/// A receiver of SIGTERM and SIGINT. Once one exists, those signals no longer end the process.
pub struct Signals([Signal; 2]);

impl Signals {
    pub fn new() -> io::Result<Self> {
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    pub async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    }
}

pub fn cannot_start(error: io::Error) -> String {
    format!("cannot start: {error}; check the limits on threads and file descriptors")
}

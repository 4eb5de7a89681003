//! The proxy itself: start-up, signals and shutdown.

mod ports;
mod reload;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use clap::Args;
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};
use tracing::level_filters::LevelFilter;
use tracing::{info, warn};

use crate::base::diagnostics::{Diagnostics, LogFormat};
use crate::base::memory;
use crate::config::{self, Config, Flags, Shutdown};
use crate::export::log::RequestLog;
use crate::export::metrics::{Metrics, resident_bytes};
use crate::export::otlp::{Collector, SpanExporter};
use crate::export::{Forecaster, Recent, Sinks};
use crate::net::systemd;
use crate::proxy::discovery::Discovery;
use crate::proxy::tokens::TokenizerCache;
use crate::proxy::{self, LoadedConfig, Proxy, Workers};
use crate::view::admin::Admin;
use ports::{CannotListen, Closer, Ports};
use reload::Reloader;

#[derive(Args)]
pub(super) struct RunArgs {
    /// How to write on standard error; json is one object a line, with time, level and message
    #[arg(long, env = super::LOG_FORMAT_VARIABLE, value_name = "FORMAT", display_order = 101)]
    #[arg(value_enum, default_value_t)]
    pub(super) log_format: LogFormat,
    #[command(flatten)]
    pub(super) flags: Flags,
}

/// Runs the proxy until a signal ends it.
pub(super) fn run(args: RunArgs, log_level: LevelFilter) -> Result<(), Error> {
    args.log_format.install();
    let _diagnostics = Diagnostics::start(log_level)?;
    block_on(async {
        // The signals are caught before any port opens, so that whoever sees a port may send one.
        let mut signals = Signals::new()?;
        let mut hangups = signal(SignalKind::hangup())?;
        // A log that reaches `ulimit -f` is like a full disk, and no reason to die.
        let _too_large = signal(SignalKind::from_raw(libc::SIGXFSZ))?;
        let app = App::start(args.flags)?;
        app.announce();
        tokio::spawn(keep_trimming(app.proxy.clone()));
        loop {
            tokio::select! {
                _ = hangups.recv() => app.reloader.request(),
                () = signals.next() => break,
            }
        }
        app.shut_down(signals.next()).await;
        Ok(())
    })?
}

/// Does not wait for blocking work that is left, such as a tokenizer's load or a stuck write.
pub(super) fn block_on<T>(work: impl Future<Output = T>) -> Result<T, Error> {
    let runtime = runtime()?;
    let result = runtime.block_on(work);
    runtime.shutdown_background();
    Ok(result)
}

pub fn runtime() -> Result<Runtime, Error> {
    Ok(Builder::new_current_thread().enable_all().build()?)
}

/// A running proxy with its admin port.
pub struct App {
    pub metrics: Arc<Metrics>,
    /// The addresses for traffic, with the main one first.
    pub addresses: Vec<SocketAddr>,
    pub admin_address: SocketAddr,
    proxy: Arc<Proxy>,
    pub admin: Arc<Admin>,
    reloader: reload::Handle,
    workers: Workers,
    closer: Closer,
}

impl App {
    /// The admin port and discovery run on the current runtime.
    pub fn start(mut flags: Flags) -> Result<Self, Error> {
        proxy::raise_descriptor_limit();
        let inherited = systemd::listeners().map_err(Error::Systemd)?;
        // The first socket is the main port, and so also gives the default instance its name.
        flags.listen = inherited.first().map(|it| it.local_addr()).transpose()?.or(flags.listen);
        let mut tokenizers = TokenizerCache::default();
        let file = reload::fingerprint(flags.config.as_deref());
        let loaded = LoadedConfig::load(Config::load(&flags)?, &mut tokenizers)?;
        let config = &loaded.config;

        let metrics = Metrics::new(config, Instant::now());
        let log = RequestLog::spawn(metrics.clone())?;
        log.open(config.request_log.as_ref())?;
        let collector = config.otlp.as_ref().map(Collector::new).transpose()?;
        let spans = collector.map(|it| SpanExporter::spawn(it, &config.instance, metrics.clone()));
        let spans = spans.transpose()?;

        // The ports come last, since a start that fails must not take another tap's connections.
        let Ports { traffic: listeners, admin: admin_socket, closer } =
            Ports::open(config, inherited)?;
        let addresses = listeners.iter().map(|listener| listener.socket.local_addr());
        let addresses = addresses.collect::<Result<_, _>>()?;
        let admin_address = admin_socket.local_addr()?;

        let recent = Recent::default();
        let forecaster = Forecaster::spawn(metrics.clone(), config)?;
        let sinks = Sinks::new(log.clone(), recent.clone(), forecaster.clone(), spans);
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
            discovery: Discovery::spawn(proxy.loaded(), metrics.clone()),
        };
        let reloader = reloader.spawn(file)?;
        let workers = Workers::spawn(proxy.clone(), listeners)?;
        let admin = Admin::new(proxy.clone(), metrics.clone(), workers.lister.clone(), recent);
        tokio::spawn(admin.clone().serve(admin_socket));
        Ok(Self { metrics, addresses, admin_address, proxy, admin, reloader, workers, closer })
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

/// Returns the memory that a peak of traffic took, whenever there is likely something to gain.
///
/// A trim holds the allocator's lock, and so delays traffic for a moment. So it waits for the end of
/// a burst, and a steady load causes none.
async fn keep_trimming(proxy: Arc<Proxy>) {
    let mut trimmed_size = resident_bytes().unwrap_or_default();
    let mut previous_size = trimmed_size;
    let mut most_connections = 0;
    loop {
        sleep(TRIM_INTERVAL).await;
        let Some(size) = resident_bytes() else { return };
        let connections = proxy.connections().open;
        most_connections = connections.max(most_connections);
        // Growth may be the buffers of requests that have since become streams.
        let has_grown = size > trimmed_size * 1.25 + SLACK_BYTES;
        let has_emptied = most_connections > 2 * connections + SLACK_CONNECTIONS;
        let is_growing = size > previous_size * 1.05;
        previous_size = size;
        if (has_grown && !is_growing) || has_emptied {
            memory::return_free();
            trimmed_size = resident_bytes().unwrap_or(size);
            most_connections = connections;
        }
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

/// Why the proxy cannot start.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Config(#[from] config::Error),
    #[error(transparent)]
    Listen(#[from] CannotListen),
    #[error(
        "cannot use the sockets from systemd: {0}; \
         give the socket unit only TCP ports in ListenStream=, and Accept=no"
    )]
    Systemd(#[source] io::Error),
    #[error("cannot start: {0}; check the limits on threads and file descriptors")]
    Resources(#[from] io::Error),
}

impl From<Error> for String {
    fn from(error: Error) -> Self {
        error.to_string()
    }
}

pub fn cannot_start(error: io::Error) -> String {
    Error::Resources(error).into()
}

const TRIM_INTERVAL: Duration = Duration::from_millis(500);
const SLACK_BYTES: f64 = 1e6;
const SLACK_CONNECTIONS: usize = 50;

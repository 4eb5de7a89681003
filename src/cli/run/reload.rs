//! Loads the configuration again, on SIGHUP and when its files change.
//!
//! The files' contents are polled, which also sees Kubernetes swap a symlink above them. It has a
//! thread of its own, since a tokenizer takes seconds to load.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::thread;
use std::time::Duration;

use tracing::{error, info, warn};

use crate::base::queue;
use crate::config::{Config, Error, Flags};
use crate::export::Forecaster;
use crate::export::log::RequestLog;
use crate::export::metrics::{Layout, Metrics};
use crate::proxy::discovery::Discovery;
use crate::proxy::tokens::TokenizerCache;
use crate::proxy::{LoadedConfig, Proxy};

pub(super) struct Reloader {
    pub(super) flags: Flags,
    /// The configuration at start, which the sockets and the metrics still follow. Only its
    /// labels follow each reload.
    pub(super) started: Config,
    pub(super) tokenizers: TokenizerCache,
    pub(super) proxy: Arc<Proxy>,
    pub(super) metrics: Arc<Metrics>,
    pub(super) log: RequestLog,
    pub(super) forecaster: Forecaster,
    pub(super) discovery: Discovery,
}

/// Asks for a reload. The thread ends when it is dropped.
pub(super) struct Handle(SyncSender<()>);

impl Handle {
    pub(super) fn request(&self) {
        // If one is already waiting, it will see the same files.
        _ = self.0.try_send(());
    }
}

/// Hashes of the watched files.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Fingerprints {
    config: Option<u64>,
    certificates: Option<u64>,
}

impl Reloader {
    /// `file` is the fingerprint from before the running configuration was read.
    pub(super) fn spawn(self, file: Option<u64>) -> io::Result<Handle> {
        let (sender, requests) = sync_channel(1);
        let loaded = Fingerprints { config: file, ..self.fingerprints(Fingerprints::default()) };
        thread::Builder::new()
            .name("reload".into())
            .spawn(move || self.watch(&requests, loaded))?;
        Ok(Handle(sender))
    }

    fn watch(mut self, requests: &Receiver<()>, mut loaded: Fingerprints) {
        let mut seen = loaded;
        loop {
            let is_asked = match requests.recv_timeout(POLL) {
                Ok(()) => true,
                Err(RecvTimeoutError::Timeout) => false,
                Err(RecvTimeoutError::Disconnected) => return,
            };
            let before = seen;
            seen = self.fingerprints(before);
            // A file that differs between two looks is still being written.
            if is_asked || (seen != loaded && seen == before) {
                loaded = self.reload(seen);
            }
        }
    }

    /// Returns the fingerprints of the files that it read, good or bad.
    fn reload(&mut self, mut files: Fingerprints) -> Fingerprints {
        let running = self.proxy.loaded();
        if let Err(problem) = self.replace_config() {
            // logrotate must work even while the file is wrong.
            _ = self.log.open(running.config.request_log.as_ref());
            self.metrics.count_reload(None);
            error!("the configuration stays as it was: {problem}");
        }
        // The new configuration may name other certificates than those that were looked at.
        if running.config.certificate_files().ne(self.proxy.loaded().config.certificate_files()) {
            files.certificates = self.fingerprints(files).certificates;
        }
        files
    }

    fn replace_config(&mut self) -> Result<(), Error> {
        let (loaded, fixed) = queue::in_background(|| {
            let mut config = self.started.reload(&self.flags)?;
            let fixed = config.keep_startup_settings(&self.started);
            LoadedConfig::load(config, &mut self.tokenizers).map(|it| (Arc::new(it), fixed))
        })?;
        self.log.open(loaded.config.request_log.as_ref())?;

        // A label that a later file leaves out must not go back to a form that was not hashed.
        self.started.labels = loaded.config.labels.clone();
        self.forecaster.configure(&loaded.config);
        self.discovery.hand_over(&loaded);
        self.proxy.reconfigure(loaded.clone());
        self.metrics.count_reload(Some(&loaded.config));
        self.discovery.follow(loaded.clone());

        for warning in &loaded.config.warnings {
            warn!("{warning}");
        }
        if !fixed.is_empty() {
            warn!("these settings need a restart, and stay as they were: {}", fixed.join(", "));
        }
        if !self.metrics.layout().has_edges_of(&Layout::new(&loaded.config)) {
            warn!("a new threshold judges from now on, but its bucket edge needs a restart");
        }
        info!("the configuration was reloaded");
        Ok(())
    }

    /// A file that cannot be read counts as unchanged since `before`.
    fn fingerprints(&self, before: Fingerprints) -> Fingerprints {
        let loaded = self.proxy.loaded();
        Fingerprints {
            config: fingerprint(self.flags.config.as_deref()).or(before.config),
            certificates: fingerprint(loaded.config.certificate_files()).or(before.certificates),
        }
    }
}

/// A hash of the files' contents. Anything but a plain file, such as a pipe, is left out.
///
/// Returns `None` if a file cannot be read.
pub(super) fn fingerprint<'a>(files: impl IntoIterator<Item = &'a Path>) -> Option<u64> {
    let mut hasher = DefaultHasher::new();
    for path in files.into_iter().filter(|path| fs::metadata(path).is_ok_and(|file| file.is_file()))
    {
        let mut bytes = Vec::new();
        File::open(path).ok()?.take(1 << 20).read_to_end(&mut bytes).ok()?;
        hasher.write(&bytes);
    }
    Some(hasher.finish())
}

const POLL: Duration = Duration::from_millis(500);

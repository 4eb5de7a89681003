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
use crate::net::{self, Spares};
use crate::proxy::tokens::TokenizerCache;
use crate::proxy::{LoadedConfig, Proxy};

/// The state of the thread that reloads the configuration.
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
}

/// A handle that asks for a reload. The thread ends when it is dropped.
pub(super) struct Handle(SyncSender<()>);

impl Handle {
    pub(super) fn request(&self) {
        // If one is already waiting, it will see the same files.
        _ = self.0.try_send(());
    }
}

/// Hashes of the watched files. `None` means that they could not be looked at.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Fingerprints {
    config: Option<u64>,
    certificates: Option<u64>,
}

impl Fingerprints {
    fn are_known(self) -> bool {
        self.config.is_some() && self.certificates.is_some()
    }
}

/// This is a configuration that is ready to replace the running one.
struct Reloaded {
    loaded: Arc<LoadedConfig>,
    /// The keys whose change needs a restart.
    fixed: Vec<&'static str>,
}

impl Reloader {
    /// `file` is the fingerprint from before the running configuration was read.
    pub(super) fn spawn(self, file: Option<u64>) -> io::Result<Handle> {
        let (sender, requests) = sync_channel(1);
        let loaded = Fingerprints { config: file, ..self.fingerprints() };
        let spares = Spares::new(SPARES);
        thread::Builder::new()
            .name("reload".into())
            .spawn(move || self.watch(&requests, loaded, spares))?;
        Ok(Handle(sender))
    }

    fn watch(mut self, requests: &Receiver<()>, mut loaded: Fingerprints, mut spares: Spares) {
        queue::give_way();
        let mut seen = loaded;
        let mut is_due = false;
        loop {
            let was_due = is_due;
            match requests.recv_timeout(POLL) {
                Ok(()) => is_due = true,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            let before = seen;
            seen = self.fingerprints();
            // A file that differs between two looks is still being written.
            is_due |= seen != loaded && seen == before && seen.are_known();
            if !is_due {
                continue;
            }
            if let Some(files) = self.reload(&mut spares) {
                loaded = files;
                is_due = false;
            } else if !was_due {
                warn!("no file descriptor is left, so the reload waits for one");
            }
        }
    }

    /// Returns the fingerprints of the files that it read, good or bad, or `None` if it lacked
    /// descriptors and must be tried again.
    fn reload(&mut self, spares: &mut Spares) -> Option<Fingerprints> {
        if !spares.refill() {
            return None;
        }
        spares.release_all();
        let mut files = self.fingerprints();
        let running = self.proxy.loaded();
        let result = self.load();
        if result.is_err() {
            // logrotate must work even while the file is wrong.
            _ = self.log.open(running.config.request_log.as_ref());
        }
        // If traffic took the descriptors meanwhile, even a success cannot be trusted: a chat
        // template or a root certificate that cannot be opened is simply left out.
        if !spares.refill() {
            self.tokenizers = TokenizerCache::default();
            return None;
        }
        match result {
            Ok(reloaded) => self.apply(reloaded),
            Err(problem) => {
                self.metrics.count_reload(None);
                error!("the configuration stays as it was: {problem}");
            }
        }
        // The new configuration may name other certificates than those that were looked at.
        if running.config.certificate_files().ne(self.proxy.loaded().config.certificate_files()) {
            files.certificates = self.fingerprints().certificates;
        }
        Some(files)
    }

    /// Does all the work that needs a descriptor.
    fn load(&mut self) -> Result<Reloaded, Error> {
        let mut config = self.started.reload(&self.flags)?;
        let fixed = config.keep_startup_settings(&self.started);
        let loaded = Arc::new(LoadedConfig::load(config, &mut self.tokenizers)?);
        self.log.open(loaded.config.request_log.as_ref())?;
        Ok(Reloaded { loaded, fixed })
    }

    fn apply(&mut self, Reloaded { loaded, fixed }: Reloaded) {
        // A label that a later file leaves out must not go back to a form that was not hashed.
        self.started.labels = loaded.config.labels.clone();
        self.forecaster.configure(&loaded.config);
        self.proxy.reconfigure(loaded.clone());
        self.metrics.count_reload(Some(&loaded.config));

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
    }

    fn fingerprints(&self) -> Fingerprints {
        let loaded = self.proxy.loaded();
        Fingerprints {
            config: fingerprint(self.flags.config.as_deref()),
            certificates: fingerprint(loaded.config.certificate_files()),
        }
    }
}

/// A hash of the files' contents. Anything but a plain file, such as a pipe, is left out.
///
/// Returns `None` while traffic has taken every descriptor, which says nothing about the files.
pub(super) fn fingerprint<'a>(files: impl IntoIterator<Item = &'a Path>) -> Option<u64> {
    let mut hasher = DefaultHasher::new();
    for path in files.into_iter().filter(|path| fs::metadata(path).is_ok_and(|file| file.is_file()))
    {
        let mut bytes = Vec::new();
        let read = File::open(path).and_then(|file| file.take(1 << 20).read_to_end(&mut bytes));
        if read.is_err_and(|error| net::is_out_of_descriptors(&error)) {
            return None;
        }
        hasher.write(&bytes);
    }
    Some(hasher.finish())
}

const POLL: Duration = Duration::from_millis(500);
/// A reload has at most a folder and a file open at once.
const SPARES: usize = 2;

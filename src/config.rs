//! Merges the file, the flags and the environment variables into one valid [`Config`].
//!
//! Nothing here opens a certificate or a tokenizer. Each such path keeps the [`Location`] where it was
//! set, so that the code that opens it can name the line in an error.

mod classes;
mod error;
mod flags;
mod keys;
mod labels;
mod limits;
mod log_target;
mod metrics;
mod origin;
mod otlp;
mod report;
mod routes;
mod section;
mod shadow;
mod slips;
mod source;
#[cfg(test)]
mod tests;
mod tls;
mod tokenizer;
mod upstream;
mod values;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::sync::Arc;

pub use error::{Error, Located, Location};
pub use flags::{Flags, ReplicaFlags, SloFlags};
pub use labels::{LabelConfig, LabelForm, LabelSource};
pub use limits::{Limits, Shutdown};
pub use log_target::LogTarget;
pub use metrics::{Buckets, Window};
pub use origin::Origin;
pub use otlp::Otlp;
pub use report::ReportConfig;
pub use routes::RouteConfig;
pub use tls::{Identity, Tls};
pub use tokenizer::TokenizerConfig;
pub use upstream::Upstream;
pub use values::{address as parse_address, parse_duration};

use crate::meter::slo::Classes;
use section::Section;
use source::Source;

/// The configuration holds every setting, validated and with its default filled in.
#[derive(Clone, Debug)]
pub struct Config {
    pub listen: SocketAddr,
    pub admin_listen: SocketAddr,
    pub request_log: Option<Located<LogTarget>>,
    /// This tap's name in the request log.
    pub instance: Arc<str>,
    pub threads: usize,
    /// Whether another tap may listen on the same ports, to replace this one.
    pub reuse_port: bool,
    pub upstreams: Vec<Upstream>,
    pub routes: Vec<RouteConfig>,
    pub classes: Classes,
    pub tokenizers: Vec<TokenizerConfig>,
    pub windows: Vec<Window>,
    pub labels: LabelConfig,
    pub buckets: Buckets,
    pub native_histograms: bool,
    pub otlp: Option<Otlp>,
    pub tls: Option<Tls>,
    pub limits: Limits,
    pub shutdown: Shutdown,
    /// Warnings about settings that are valid, but probably not what was meant.
    pub warnings: Vec<String>,
    /// The text of a file that can be read only once, such as a pipe.
    piped: Option<Arc<Source>>,
}

impl Config {
    pub fn load(flags: &Flags) -> Result<Self, Error> {
        match &flags.config {
            Some(path) => Self::read(&Source::open(Some(path))?, flags),
            None => Self::read(&Source::built_in(flags.built_in), flags),
        }
    }

    /// Loads the configuration again. Text that came through a pipe is used as it was.
    pub fn reload(&self, flags: &Flags) -> Result<Self, Error> {
        match &self.piped {
            Some(source) => Self::read(source, flags),
            None => Self::load(flags),
        }
    }

    fn read(source: &Source, flags: &Flags) -> Result<Self, Error> {
        let document = source.parse()?;
        let top = Section::top(source, &document)?;
        let localhost = |port| SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        let listen = flags.listen.or(top.text("listen", values::address)?);
        let listen = listen.unwrap_or(localhost(8400));
        let admin_listen = flags.admin_listen.or(top.text("admin_listen", values::address)?);
        let admin_listen = admin_listen.unwrap_or(localhost(8401));
        if admin_listen == listen && listen.port() != 0 {
            let problem = format!("{listen} is also the address for traffic; choose another port");
            return Err(top.location("admin_listen").error(problem));
        }

        let mut warnings = Vec::new();
        let upstreams = upstream::read_all(&top, flags, listen, admin_listen, &mut warnings)?;
        if upstreams.is_empty() {
            let problem = "there is no upstream; give --upstream http://127.0.0.1:8000, \
                           or an [[upstream]] table in the file that --config names";
            return Err(source.error(problem));
        }
        let labels = LabelConfig::read(&top.table("labels")?, &mut warnings)?;
        let defined = classes::Defined { upstreams: &upstreams, labels: &labels };
        let classes = classes::read_all(&top, &flags.slo, Some(defined), &mut warnings)?;
        let in_file = top.text("request_log", |path| LogTarget::new(path, source.folder()))?;
        let request_log = match &flags.request_log {
            Some(target) => Some(Location::flag("--request-log").with_value(target.clone())),
            None => in_file.map(|target| top.location("request_log").with_value(target)),
        };
        let instance = flags.instance.clone().or(top.text("instance", values::name)?);
        let threads = flags.threads.map(usize::from).or(top.integer("threads", 1..=256)?);
        let otlp = if top.has("otlp") {
            let own = [listen, admin_listen];
            Some(Otlp::read(&top.table("otlp")?, own, &mut warnings)?)
        } else {
            None
        };
        let host_name = || rustix::system::uname().nodename().to_string_lossy().into();
        let mut config = Self {
            instance: instance.unwrap_or_else(host_name).into(),
            listen,
            admin_listen,
            request_log,
            threads: threads.unwrap_or(1),
            reuse_port: top.boolean("reuse_port")?,
            routes: RouteConfig::read_all(&top, &mut warnings)?,
            tokenizers: TokenizerConfig::read_all(&top, flags, &mut warnings)?,
            windows: Window::read_all(&top)?,
            labels,
            buckets: Buckets::read(&top.table("buckets")?)?,
            native_histograms: top.table("metrics")?.boolean("native_histograms")?,
            otlp,
            tls: if top.has("tls") { Some(Tls::read(&top.table("tls")?)?) } else { None },
            limits: Limits::read(&top.table("limits")?)?,
            shutdown: Shutdown::read(&top.table("shutdown")?)?,
            upstreams,
            classes,
            warnings,
            piped: source.is_piped.then(|| Arc::new(source.clone())),
        };
        top.warn_of_slips(&mut config.warnings);
        Ok(config)
    }

    /// Resets the settings that a reload cannot change to those of `started`, the configuration
    /// that the process started with. Returns the keys whose change needs a restart.
    pub fn keep_startup_settings(&mut self, started: &Self) -> Vec<&'static str> {
        let mut changed = Vec::new();
        if self.listen != started.listen {
            self.listen = started.listen;
            changed.push("listen");
        }
        if self.admin_listen != started.admin_listen {
            self.admin_listen = started.admin_listen;
            changed.push("admin_listen");
        }
        let has_new_port = self.keep_upstream_ports(started);
        if has_new_port {
            changed.push("upstream.listen");
        }
        if self.threads != started.threads {
            self.threads = started.threads;
            changed.push("threads");
        }
        if self.reuse_port != started.reuse_port {
            self.reuse_port = started.reuse_port;
            changed.push("reuse_port");
        }
        if self.windows != started.windows {
            self.windows = started.windows.clone();
            changed.push("windows");
        }
        if self.buckets != started.buckets {
            self.buckets = started.buckets.clone();
            changed.push("buckets");
        }
        if self.native_histograms != started.native_histograms {
            self.native_histograms = started.native_histograms;
            changed.push("metrics.native_histograms");
        }
        if Otlp::keep_collector(&mut self.otlp, started.otlp.as_ref()) {
            changed.push("otlp");
        }
        // Only the labels' names are fixed. Each may have another source after a reload.
        changed.extend(self.labels.keep_names(&started.labels));
        changed
    }

    /// Gives each upstream the port that it started with. Returns whether any of them asked for
    /// another, or a new upstream asked for a port that is not open.
    fn keep_upstream_ports(&mut self, started: &Self) -> bool {
        let is_open = |port| started.upstreams.iter().any(|old| old.listen == Some(port));
        let mut has_new_port = false;
        for upstream in &mut self.upstreams {
            if let Some(old) = started.upstreams.iter().find(|old| old.name == upstream.name) {
                has_new_port |= upstream.listen != old.listen;
                upstream.listen = old.listen;
            } else if let Some(port) = upstream.listen {
                has_new_port |= !is_open(port);
            }
        }
        has_new_port
    }

    /// The paths of all certificates and keys. They can be renewed while this file stays the same.
    pub fn certificate_files(&self) -> impl Iterator<Item = &Path> {
        let mut files = Vec::new();
        if let Some(tls) = &self.tls {
            files.extend([&tls.identity.cert, &tls.identity.key]);
            files.extend(&tls.client_ca);
        }
        for upstream in &self.upstreams {
            if let Some(identity) = &upstream.identity {
                files.extend([&identity.cert, &identity.key]);
            }
            files.extend(&upstream.ca_file);
        }
        files.into_iter().map(|file| file.value.as_path())
    }
}

//! Merges the file, the flags and the environment variables into one valid [`Config`].
//!
//! Nothing here opens a certificate or a tokenizer. Each such path keeps the [`Location`] where it was
//! set, so that the code that opens it can name the line in an error.

mod classes;
mod flags;
mod labels;
mod origin;
mod otlp;
mod private;
mod source;
mod tables;
#[cfg(test)]
mod tests;
mod upstream;
mod values;

use std::mem;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::sync::Arc;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use toml::Spanned;

pub use flags::{DefaultAddresses, Flags, ReplicaFlags, SloFlags};
pub use labels::{LabelConfig, LabelForm, LabelSource};
pub use origin::Origin;
pub use otlp::Otlp;
pub use source::{Error, Located, Location};
pub use tables::{
    Buckets, Identity, Limits, LogTarget, RouteConfig, Shutdown, Tls, TokenizerConfig, Window,
};
pub use upstream::Upstream;
pub use values::{parse_address, parse_duration};

use crate::meter::slo::{Class, Classes};
use classes::{ClassTable, Defined};
use labels::LabelsTable;
use otlp::OtlpTable;
use source::Source;
use tables::{RouteTable, TlsTable, TokenizerTable};
use upstream::UpstreamTable;
use values::{Count, Name};

/// Every setting, validated and with its default filled in.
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
    /// What is valid, but probably not what was meant.
    pub warnings: Vec<String>,
    /// The text of a file that can be read only once, such as a pipe.
    piped: Option<Arc<Source>>,
}

/// The file's top level.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    // An address may be a name, which a report on another host could not look up.
    listen: Option<Spanned<Name>>,
    admin_listen: Option<Spanned<Name>>,
    request_log: Option<Spanned<Name>>,
    instance: Option<Name>,
    #[serde(default = "Window::defaults", deserialize_with = "Window::list")]
    windows: Vec<Window>,
    threads: Option<Count<1, 256>>,
    #[serde(default)]
    reuse_port: bool,
    #[serde(default, deserialize_with = "tables")]
    upstream: Vec<UpstreamTable>,
    #[serde(default, deserialize_with = "tables")]
    route: Vec<RouteTable>,
    #[serde(default, deserialize_with = "tables")]
    slo: Vec<ClassTable>,
    #[serde(default, deserialize_with = "tables")]
    tokenizer: Vec<TokenizerTable>,
    #[serde(default)]
    labels: LabelsTable,
    #[serde(default)]
    buckets: Buckets,
    #[serde(default)]
    metrics: MetricsTable,
    otlp: Option<OtlpTable>,
    tls: Option<TlsTable>,
    #[serde(default)]
    limits: Limits,
    #[serde(default)]
    shutdown: Shutdown,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct MetricsTable {
    native_histograms: bool,
}

impl Config {
    pub fn load(flags: &Flags) -> Result<Self, Error> {
        match &flags.config {
            Some(path) => Self::read(&Source::open(path)?, flags),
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
        let document = &source.parse()?;
        let file: File = document.deserialize()?;
        let address = |key: &Option<Spanned<Name>>| {
            let parse = |text: &Spanned<Name>| {
                parse_address(&text.get_ref().0).map_err(|it| document.locate(text).error(it))
            };
            key.as_ref().map(parse).transpose()
        };
        let DefaultAddresses { default_listen, default_admin_listen } = flags.defaults;
        let listen = flags.listen.or(address(&file.listen)?).or(default_listen);
        let listen = listen.unwrap_or((Ipv4Addr::LOCALHOST, DEFAULT_PORT).into());
        let admin = flags.admin_listen.or(address(&file.admin_listen)?).or(default_admin_listen);
        let admin_listen = admin.unwrap_or((Ipv4Addr::LOCALHOST, DEFAULT_PORT + 1).into());
        if admin_listen == listen && listen.port() != 0 {
            let key = file.admin_listen.filter(|_| flags.admin_listen.is_none());
            let location = key.map_or(Location::flag("--admin-listen"), |it| document.locate(&it));
            let problem = format!("{listen} is also the address for traffic; choose another port");
            return Err(location.error(problem));
        }
        let own = [listen, admin_listen];

        let warnings = &mut Vec::new();
        let instance = flags.instance.clone().or(file.instance);
        let instance = instance.map_or_else(|| default_instance(listen), |Name(name)| name.into());
        let mut upstreams =
            Upstream::read_all(file.upstream, flags, own, &instance, document, warnings)?;
        if upstreams.is_empty() {
            let problem = "there is no upstream; give --upstream http://127.0.0.1:8000, \
                           or an [[upstream]] table in the file that --config names";
            return Err(source.error(problem));
        }
        let labels = LabelConfig::read(file.labels, document, warnings)?;
        let defined = Some(Defined { upstreams: &upstreams, labels: &labels });
        let classes = classes::read_all(file.slo, &flags.slo, defined, document, warnings)?;
        let reach = classes.iter().map(|class| class.matches.upstreams.as_ref());
        let pairs: usize = reach.map(|names| names.map_or(upstreams.len(), Vec::len)).sum();
        if pairs > MAX_PAIRS {
            return Err(source.error(format!(
                "its upstreams and classes make {pairs} pairs, and a tap has metrics for at most \
                 {MAX_PAIRS}; give classes a match.upstream, or share the upstreams among more taps"
            )));
        }
        let request_log = match (&flags.request_log, file.request_log) {
            (Some(target), _) => Some(Location::flag("--request-log").with_value(target.clone())),
            (None, Some(path)) => {
                let Located { value: Name(path), location } = document.located(path);
                let target = LogTarget::new(&path, document.folder());
                Some(location.clone().with_value(target.map_err(|it| location.error(it))?))
            }
            (None, None) => None,
        };
        let tokenizer = flags.tokenizer.as_deref();
        let tokenizers = TokenizerConfig::read_all(file.tokenizer, tokenizer, document, warnings);
        for upstream in &mut upstreams {
            upstream.has_tokenizer = tokenizers.iter().any(|entry| entry.model.is_none());
        }
        Ok(Self {
            listen,
            admin_listen,
            request_log,
            instance,
            threads: flags.threads.map(usize::from).or(file.threads.map(Into::into)).unwrap_or(1),
            reuse_port: file.reuse_port,
            upstreams,
            routes: RouteConfig::read_all(file.route, document, warnings),
            classes,
            tokenizers,
            windows: file.windows,
            labels,
            buckets: file.buckets,
            native_histograms: file.metrics.native_histograms,
            otlp: file.otlp.map(|table| Otlp::read(table, own, document, warnings)).transpose()?,
            tls: file.tls.map(|table| Tls::read(table, document)),
            limits: file.limits,
            shutdown: file.shutdown,
            warnings: warnings.iter().map(Error::to_string).collect(),
            piped: source.is_piped.then(|| Arc::new(source.clone())),
        })
    }

    /// Resets the settings that a reload cannot change to those of `started`, the configuration
    /// that the process started with. Returns the keys whose change needs a restart.
    pub fn keep_startup_settings(&mut self, started: &Self) -> Vec<&'static str> {
        /// Returns whether it undid a change.
        fn keep<T: Clone + PartialEq>(new: &mut T, old: &T) -> bool {
            mem::replace(new, old.clone()) != *old
        }

        if self.instance == default_instance(self.listen) {
            self.instance = default_instance(started.listen);
        }
        let changes = [
            ("listen", keep(&mut self.listen, &started.listen)),
            ("admin_listen", keep(&mut self.admin_listen, &started.admin_listen)),
            ("upstream.listen", self.keep_upstream_ports(started)),
            ("threads", keep(&mut self.threads, &started.threads)),
            ("reuse_port", keep(&mut self.reuse_port, &started.reuse_port)),
            ("windows", keep(&mut self.windows, &started.windows)),
            ("buckets", keep(&mut self.buckets, &started.buckets)),
            (
                "metrics.native_histograms",
                keep(&mut self.native_histograms, &started.native_histograms),
            ),
            ("otlp", Otlp::keep_collector(&mut self.otlp, started.otlp.as_ref())),
        ];
        let keys = changes.into_iter().filter_map(|(key, has_changed)| has_changed.then_some(key));
        // Only the labels' names are fixed. Each may have another source after a reload.
        keys.chain(self.labels.keep_names(&started.labels)).collect()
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

/// What the commands that read logs take from the file and the flags.
pub struct ReportConfig {
    /// The classes that the file states. If `default` is among them, the flags are applied to it.
    pub defined: Vec<Class>,
    pub upstreams: Vec<Upstream>,
    /// What is valid about the objectives, but probably not what was meant.
    pub warnings: Vec<String>,
}

impl ReportConfig {
    /// The file need not be enough to run a proxy: its classes may name any upstream and label.
    pub fn load(path: Option<&Path>, slo: &SloFlags) -> Result<Self, Error> {
        let source = path.map(Source::open).transpose()?.unwrap_or_default();
        let document = &source.parse()?;
        let file: File = document.deserialize()?;
        let upstreams = file.upstream.into_iter().map(|table| Upstream::read(table, document));
        let mut warnings = Vec::new();
        // The default class comes last.
        let stated = file.slo.len();
        let classes = classes::read_all(file.slo, slo, None, document, &mut warnings)?;
        Ok(Self {
            defined: classes.iter().take(stated).map(|class| Class::clone(class)).collect(),
            upstreams: upstreams.collect::<Result<_, _>>()?,
            warnings: warnings.iter().map(Error::to_string).collect(),
        })
    }
}

/// Taps on one host differ in their ports. Port 0 would give a tap a new name at each start.
fn default_instance(listen: SocketAddr) -> Arc<str> {
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    match listen.port() {
        0 | DEFAULT_PORT => host.into(),
        port => format!("{host}:{port}").into(),
    }
}

fn tables<'de, D: Deserializer<'de>, T: Deserialize<'de>>(input: D) -> Result<Vec<T>, D::Error> {
    match Vec::deserialize(input)? {
        tables if tables.len() <= MAX_TABLES => Ok(tables),
        _ => Err(D::Error::custom(format!(
            "keep at most {MAX_TABLES} of these tables; a list of patterns can stand for several"
        ))),
    }
}

const DEFAULT_PORT: u16 = 8400;
/// A request is held against the tables of each kind one after another.
const MAX_TABLES: usize = 1000;
/// Each pair of an upstream and a class has series, and takes memory before its first request.
const MAX_PAIRS: usize = 20_000;

//! Reads `[[upstream]]`, and applies `--upstream`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use wildmatch::WildMatch;

use super::error::{Error, Located, Location};
use super::flags::Flags;
use super::origin::Origin;
use super::section::Section;
use super::tls::Identity;
use super::{shadow, values};
use crate::analysis::forecast::ReplicaLimits;
use crate::meter::record::ServerFacts;
use crate::meter::slo::Patterns;

/// An upstream is an inference server, with the rules for which requests go to it and how.
#[derive(Clone, Debug)]
pub struct Upstream {
    pub name: Arc<str>,
    pub origin: Located<Origin>,
    /// A port on which the proxy listens for this upstream. `None` means the main port.
    pub listen: Option<SocketAddr>,
    /// Patterns for the request's host, in lower case.
    pub host: Option<Patterns>,
    pub path_prefix: Option<String>,
    pub preserve_host: bool,
    /// Whether the client's address is appended to `X-Forwarded-For`.
    pub forwarded_for: bool,
    /// The forward proxy through which an https upstream is reached.
    pub proxy: Option<Origin>,
    pub ca_file: Option<Located<PathBuf>>,
    /// The client certificate that the proxy shows to the upstream.
    pub identity: Option<Identity>,
    pub http2: bool,
    /// How often an HTTP/2 connection is pinged, and how long the answer may take.
    pub http2_ping: Option<Duration>,
    pub connect_timeout: Option<Duration>,
    pub head_timeout: Option<Duration>,
    pub silence_timeout: Option<Duration>,
    pub accelerators: Option<f64>,
    pub cost_per_hour: Option<f64>,
    /// These are only declared, for the forecast. The tap does not enforce them.
    pub limits: ReplicaLimits,
    /// The labels of `tokentap_upstream_info`, as names and values.
    pub info: Vec<(String, String)>,
}

impl Upstream {
    /// The facts that the configuration states, which win over those that the server reveals.
    pub fn declared(&self) -> ServerFacts {
        let info = |key| self.info.iter().find(|it| it.0 == key).map(|it| it.1.as_str().into());
        ServerFacts {
            engine: info("engine"),
            engine_version: info("version"),
            slots: self.limits.slots.map(u64::from),
            kv_tokens: self.limits.kv_tokens.map(u64::from),
        }
    }

    pub(super) fn new(name: &str, origin: Located<Origin>) -> Self {
        Self {
            name: name.into(),
            origin,
            listen: None,
            host: None,
            path_prefix: None,
            preserve_host: false,
            forwarded_for: false,
            proxy: None,
            ca_file: None,
            identity: None,
            http2: false,
            http2_ping: Some(Duration::from_secs(10)),
            connect_timeout: Some(Duration::from_secs(5)),
            head_timeout: None,
            silence_timeout: None,
            accelerators: None,
            cost_per_hour: None,
            limits: ReplicaLimits::default(),
            info: Vec::new(),
        }
    }

    pub(super) fn read(table: &Section<'_>) -> Result<Self, Error> {
        let name = table.required("name", "\"default\"", values::name)?;
        let origin = table.required("url", "\"http://127.0.0.1:8000\"", Origin::parse)?;
        let tls_key = ["ca_file", "client_cert", "client_key", "proxy"]
            .into_iter()
            .find(|key| table.has(key));
        if let Some(key) = tls_key
            && !origin.is_secure
        {
            return Err(table.location(key).error("it needs a url that starts with https://"));
        }
        let info_table = table.table("info")?;
        let mut info = Vec::new();
        for key in info_table.keys() {
            values::label_name(key, &["upstream"])
                .map_err(|problem| info_table.location(key).error(problem))?;
            info.push((key.into(), info_table.required(key, "\"vllm\"", values::name)?));
        }
        let count = |key| -> Result<_, Error> {
            Ok(table.integer(key, 1..=u32::MAX as usize)?.map(|count| count as u32))
        };
        let defaults = Self::new(&name, table.location("url").with_value(origin));
        Ok(Self {
            listen: table.text("listen", values::address)?,
            host: table.one_or_more("host", host_pattern)?.map(Patterns),
            path_prefix: table.text("path_prefix", path_prefix)?,
            preserve_host: table.boolean("preserve_host")?,
            forwarded_for: table.boolean("forwarded_for")?,
            proxy: table.text("proxy", Origin::parse_proxy)?,
            ca_file: table.path("ca_file")?,
            identity: Identity::read(table, "client_cert", "client_key")?,
            http2: table.boolean("http2")?,
            http2_ping: table.text("http2_ping", values::limit)?.unwrap_or(defaults.http2_ping),
            connect_timeout: table
                .text("connect_timeout", values::limit)?
                .unwrap_or(defaults.connect_timeout),
            head_timeout: table.text("head_timeout", values::limit)?.flatten(),
            silence_timeout: table.text("silence_timeout", values::limit)?.flatten(),
            accelerators: table.number("accelerators", values::positive)?,
            cost_per_hour: table.number("cost_per_hour", cost)?,
            limits: ReplicaLimits { slots: count("slots")?, kv_tokens: count("kv_tokens")? },
            info,
            ..defaults
        })
    }

    pub fn matches_path(&self, path: &str) -> bool {
        self.path_prefix.as_ref().is_none_or(|prefix| path.starts_with(prefix))
    }

    /// A pattern may match the host with its port or without it.
    pub fn matches_host(&self, host: &str) -> bool {
        let Some(patterns) = &self.host else { return true };
        let host = host.to_ascii_lowercase();
        let without_port = host.rsplit_once(':').filter(|(_, port)| !port.ends_with(']'));
        patterns.matches(&host) || without_port.is_some_and(|(name, _)| patterns.matches(name))
    }

    /// Whether it matches every request that arrives on this port.
    fn is_catch_all_on(&self, listen: Option<SocketAddr>) -> bool {
        self.listen == listen && self.host.is_none() && self.path_prefix.is_none()
    }
}

/// The upstreams among `earlier` that together take all that `later` matches, if they do.
fn takers<'a>(later: &Upstream, earlier: &'a [Upstream]) -> Option<Vec<&'a Upstream>> {
    let mut cases = shadow::Cases::new(earlier);
    cases.split([later.listen], |upstream, &listen| upstream.listen == listen)?;
    let path = later.path_prefix.as_deref().unwrap_or("/");
    cases.split([path], |upstream, path| upstream.matches_path(path))?;
    let any = Patterns(vec![WildMatch::new("*")]);
    let others = earlier.iter().filter_map(|upstream| upstream.host.as_ref());
    let hosts = shadow::examples(later.host.as_ref().unwrap_or(&any), others)?;
    cases.split(hosts, |upstream, host| upstream.matches_host(host))?;
    Some(cases.takers())
}

fn path_prefix(prefix: &str) -> Result<String, String> {
    if !prefix.starts_with('/') {
        return Err(format!("a path starts with a slash: \"/{}\"", prefix.escape_debug()));
    }
    Ok(prefix.into())
}

fn host_pattern(host: &str) -> Result<WildMatch, String> {
    if host.contains('/') {
        return Err("write only the host's name, such as \"llm.example\"".into());
    }
    values::pattern(&host.to_ascii_lowercase())
}

fn cost(cost: f64) -> Result<f64, String> {
    if cost == 0.0 { Ok(cost) } else { values::positive(cost) }
}

/// `listen` and `admin` are the addresses of the main port and of the admin port.
pub(super) fn read_all(
    top: &Section<'_>,
    flags: &Flags,
    listen: SocketAddr,
    admin: SocketAddr,
    warnings: &mut Vec<String>,
) -> Result<Vec<Upstream>, Error> {
    let mut all: Vec<Upstream> = Vec::new();
    for table in top.tables("upstream")? {
        let mut upstream = Upstream::read(&table)?;
        let name = &upstream.name;
        if all.iter().any(|earlier| earlier.name == *name) {
            return Err(table
                .location("name")
                .error(format!("{name:?} is taken; choose another name")));
        }
        if upstream.listen == Some(admin) && admin.port() != 0 {
            return Err(table.location("listen").error("this is the admin port; choose another"));
        }
        // Naming the main port is the same as naming none. Port 0 is a new port each time.
        if upstream.listen == Some(listen) && listen.port() != 0 {
            upstream.listen = None;
        }
        if let Some(takers) = takers(&upstream, &all) {
            let warning = shadow::warning(name, takers.iter().map(|taker| &*taker.name));
            warnings.push(table.location("name").error(warning).into());
        }
        all.push(upstream);
    }

    apply_flags(&mut all, flags)?;
    for upstream in &all {
        let Located { value: origin, location } = &upstream.origin;
        if origin.is_at(upstream.listen.unwrap_or(listen)) {
            let problem =
                "this is the tap's own address; name the inference server's, or change --listen";
            return Err(location.error(problem));
        }
        if upstream.proxy.is_some() && !origin.is_secure {
            let problem = "this upstream has a proxy, so its URL must start with https://";
            return Err(location.error(problem));
        }
        if origin.had_v1 {
            let notice =
                format!("using {origin} without /v1, since each client sends its whole path");
            warnings.push(location.error(notice).into());
        }
    }
    Ok(all)
}

/// The flags are about the upstream named "default", or else the main port's catch-all. If there is
/// neither, `--upstream` adds one.
fn apply_flags(all: &mut Vec<Upstream>, flags: &Flags) -> Result<(), Error> {
    let named = all.iter().position(|upstream| &*upstream.name == "default");
    let index = named.or_else(|| all.iter().position(|upstream| upstream.is_catch_all_on(None)));
    let index = index.unwrap_or(all.len());
    if let Some(origin) = flags.origin()? {
        let origin = Location::flag("--upstream").with_value(origin);
        match all.get_mut(index) {
            Some(upstream) => upstream.origin = origin,
            None => all.push(Upstream::new("default", origin)),
        }
    }
    if let Some(upstream) = all.get_mut(index) {
        upstream.limits = flags.replica.over(upstream.limits);
    } else if !all.is_empty() && flags.replica.slots.or(flags.replica.kv_tokens).is_some() {
        let flag = if flags.replica.slots.is_some() { "--slots" } else { "--kv-tokens" };
        let problem = "no upstream is named \"default\" or takes every request; set `slots` and \
                       `kv_tokens` on each upstream in the file";
        return Err(Location::flag(flag).error(problem));
    }
    Ok(())
}

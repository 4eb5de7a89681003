//! Reads `[[upstream]]`, and applies the flags that are about upstreams.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use toml::Spanned;
use wildmatch::WildMatch;

use super::flags::Flags;
use super::origin::Origin;
use super::source::{Document, Error, Located, Location};
use super::tables::Identity;
use super::values::{self, Address, Count, Limit, List, Name, Pattern, from_text};
use crate::analysis::forecast::ReplicaLimits;
use crate::meter::record::ServerFacts;
use crate::meter::slo::Patterns;

/// An inference server, with the rules for which requests go to it and how.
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
    /// Only declared, for the forecast. The tap does not enforce them.
    pub limits: ReplicaLimits,
    /// Whether the tap asks the server about itself.
    pub discover: bool,
    /// Whether a configured tokenizer counts for every model.
    pub has_tokenizer: bool,
    /// The labels of `tokentap_upstream_info`, as names and values.
    pub info: Vec<(String, String)>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct UpstreamTable {
    name: Spanned<Name>,
    url: Spanned<Origin>,
    listen: Option<Spanned<Address>>,
    host: Option<List<Host>>,
    path_prefix: Option<PathPrefix>,
    #[serde(default)]
    preserve_host: bool,
    #[serde(default)]
    forwarded_for: bool,
    proxy: Option<Spanned<ForwardProxy>>,
    ca_file: Option<Spanned<Name>>,
    client_cert: Option<Spanned<Name>>,
    client_key: Option<Spanned<Name>>,
    #[serde(default)]
    http2: bool,
    http2_ping: Option<Limit>,
    connect_timeout: Option<Limit>,
    head_timeout: Option<Limit>,
    silence_timeout: Option<Limit>,
    accelerators: Option<Accelerators>,
    cost_per_hour: Option<Cost>,
    slots: Option<Count<1, { u32::MAX }>>,
    kv_tokens: Option<Count<1, { u32::MAX }>>,
    discover: Option<bool>,
    #[serde(default)]
    info: BTreeMap<Spanned<String>, Name>,
}

impl Upstream {
    /// As a name, this stands for the Kubernetes workload that the tap's pod belongs to.
    pub const WORKLOAD: &str = "{workload}";

    /// `listen` and `admin` are the addresses of the main port and of the admin port.
    pub(super) fn read_all(
        tables: Vec<UpstreamTable>,
        flags: &Flags,
        [listen, admin]: [SocketAddr; 2],
        instance: &str,
        document: &Document<'_>,
        warnings: &mut Vec<Error>,
    ) -> Result<Vec<Self>, Error> {
        let mut all: Vec<Self> = Vec::new();
        let stated_discover: Vec<_> = tables.iter().map(|table| table.discover).collect();
        for table in tables {
            let location = document.locate(&table.name);
            let is_admin =
                |port: &&Spanned<Address>| port.get_ref().0 == admin && admin.port() != 0;
            if let Some(port) = table.listen.as_ref().filter(is_admin) {
                return Err(document.locate(port).error("this is the admin port; choose another"));
            }
            let mut upstream = Self::read(table, document)?;
            if &*upstream.name == Self::WORKLOAD {
                upstream.name = workload(instance).into();
            }
            // Naming the main port is the same as naming none. Port 0 is a new port each time.
            upstream.listen.take_if(|port| *port == listen && listen.port() != 0);
            let name = &upstream.name;
            if all.iter().any(|earlier| earlier.name == *name) {
                return Err(location.error(format!("{name:?} is taken; choose another name")));
            }
            if let Some(earlier) = all.iter().find(|earlier| earlier.covers(&upstream)) {
                warnings.push(location.error(values::shadowed(name, &earlier.name)));
            }
            all.push(upstream);
        }

        apply_flags(&mut all, flags)?;
        for (index, upstream) in all.iter_mut().enumerate() {
            let Located { value: origin, location } = &upstream.origin;
            if origin.is_at(upstream.listen.unwrap_or(listen)) {
                let problem = "this is the tap's own address; name the inference server's, or change --listen";
                return Err(location.error(problem));
            }
            if upstream.proxy.is_some() && !origin.is_secure {
                let problem = "this upstream has a proxy, so its URL must start with https://";
                return Err(location.error(problem));
            }
            let stated = flags.discover.or(stated_discover.get(index).copied().flatten());
            upstream.discover = stated.unwrap_or(origin.is_local() && upstream.proxy.is_none());
        }
        Ok(all)
    }

    pub(super) fn read(table: UpstreamTable, document: &Document<'_>) -> Result<Self, Error> {
        let path = |path: Option<Spanned<Name>>| path.map(|path| document.path(path));
        let (ca_file, cert, key) =
            (path(table.ca_file), path(table.client_cert), path(table.client_key));
        let proxy = table.proxy.map(|proxy| document.located(proxy));
        let files = [&ca_file, &cert, &key].into_iter().flatten().map(|file| &file.location);
        if let Some(location) = files.chain(proxy.as_ref().map(|proxy| &proxy.location)).next()
            && !table.url.get_ref().is_secure
        {
            return Err(location.error("it needs a url that starts with https://"));
        }
        let identity = match (cert, key) {
            (Some(cert), Some(key)) => Some(Identity { cert, key }),
            (Some(cert), None) => return Err(cert.location.error("add its client_key")),
            (None, Some(key)) => return Err(key.location.error("add its client_cert")),
            (None, None) => None,
        };
        let mut info = Vec::new();
        for (key, Name(value)) in table.info {
            values::label_name(key.get_ref(), &["upstream"])
                .map_err(|problem| document.locate(&key).error(problem))?;
            info.push((key.into_inner(), value));
        }
        let defaults = Self::new(&table.name.get_ref().0, document.located(table.url));
        Ok(Self {
            listen: table.listen.map(|address| address.get_ref().0),
            host: table.host.map(Patterns::from),
            path_prefix: table.path_prefix.map(|PathPrefix(prefix)| prefix),
            preserve_host: table.preserve_host,
            forwarded_for: table.forwarded_for,
            proxy: proxy.map(|proxy| proxy.value.0),
            ca_file,
            identity,
            http2: table.http2,
            http2_ping: table.http2_ping.map_or(defaults.http2_ping, Into::into),
            connect_timeout: table.connect_timeout.map_or(defaults.connect_timeout, Into::into),
            head_timeout: table.head_timeout.and_then(Into::into),
            silence_timeout: table.silence_timeout.and_then(Into::into),
            accelerators: table.accelerators.map(|Accelerators(count)| count),
            cost_per_hour: table.cost_per_hour.map(|Cost(cost)| cost),
            limits: ReplicaLimits {
                slots: table.slots.map(|Count(count)| count),
                kv_tokens: table.kv_tokens.map(|Count(count)| count),
            },
            info,
            ..defaults
        })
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
            discover: false,
            has_tokenizer: false,
            info: Vec::new(),
        }
    }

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

    /// Whether it matches every request that `later` does.
    fn covers(&self, later: &Self) -> bool {
        // Unlike a model, a host is always there, so `*` matches every request.
        let is_choosy = |host: &&Patterns| host.0.iter().all(|it| it.pattern_chars() != ['*']);
        self.listen == later.listen
            && self.matches_path(later.path_prefix.as_deref().unwrap_or("/"))
            && values::covers(self.host.as_ref().filter(is_choosy), later.host.as_ref())
    }

    fn takes_all_of_main_port(&self) -> bool {
        self.listen.is_none() && self.host.is_none() && self.path_prefix.is_none()
    }
}

/// The name of a tap's pod, without the ending that its Deployment or StatefulSet gave it.
fn workload(instance: &str) -> &str {
    let pod = instance.split_once(':').map_or(instance, |(host, _port)| host);
    let is_generated = |part: &str| part.chars().all(|c| "bcdfghjklmnpqrstvwxz2456789".contains(c));
    // A long name loses the end of its hash, or more, to make room for the five random characters.
    let is_cut = pod.len() == 63;
    if let Some((name, ordinal)) = pod.rsplit_once('-')
        && ordinal.len() < 5
        && ordinal.parse::<u16>().is_ok()
    {
        return name;
    }
    let stem = match pod.split_at_checked(pod.len().saturating_sub(5)) {
        Some((stem, random)) if is_generated(random) && (is_cut || stem.ends_with('-')) => stem,
        _ => return pod,
    };
    let stem = stem.trim_end_matches('-');
    match stem.rsplit_once('-') {
        Some((name, hash)) if is_generated(hash) && (is_cut || hash.len() > 5) => name,
        _ => stem,
    }
}

/// The flags are about the upstream named "default", or else the main port's catch-all. If there is
/// neither, `--upstream` adds one.
fn apply_flags(all: &mut Vec<Upstream>, flags: &Flags) -> Result<(), Error> {
    let named = all.iter().position(|upstream| &*upstream.name == "default");
    let index = named.or_else(|| all.iter().position(Upstream::takes_all_of_main_port));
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

from_text!(Origin, ForwardProxy, Host, PathPrefix);

struct ForwardProxy(Origin);

impl FromStr for ForwardProxy {
    type Err = String;

    /// The error leaves the URL out, since it may hold a password.
    fn from_str(url: &str) -> Result<Self, String> {
        match url.parse::<Origin>() {
            Ok(origin) if !origin.is_secure && origin.unix_path.is_none() => Ok(Self(origin)),
            _ => Err("write http://HOST:PORT, with no user, password or path".into()),
        }
    }
}

struct Host(Pattern);

impl FromStr for Host {
    type Err = String;

    fn from_str(host: &str) -> Result<Self, String> {
        if host.contains('/') {
            return Err("write only the host's name, such as \"llm.example\"".into());
        }
        host.to_ascii_lowercase().parse().map(Self)
    }
}

impl From<Host> for WildMatch {
    fn from(Host(pattern): Host) -> Self {
        pattern.into()
    }
}

struct PathPrefix(String);

impl FromStr for PathPrefix {
    type Err = String;

    fn from_str(prefix: &str) -> Result<Self, String> {
        if !prefix.starts_with('/') {
            Err("a path starts with a slash, such as \"/v1\"".into())
        } else if prefix.contains('*') {
            Err("a prefix is no pattern; remove the *".into())
        } else {
            prefix.parse().map(|Name(prefix)| Self(prefix))
        }
    }
}

#[derive(Deserialize)]
#[serde(try_from = "f64")]
struct Accelerators(f64);

impl TryFrom<f64> for Accelerators {
    type Error = &'static str;

    fn try_from(count: f64) -> Result<Self, Self::Error> {
        let is_valid = count.is_finite() && count > 0.0;
        is_valid.then_some(Self(count)).ok_or("write a number that is more than zero")
    }
}

#[derive(Deserialize)]
#[serde(try_from = "f64")]
struct Cost(f64);

impl TryFrom<f64> for Cost {
    type Error = &'static str;

    fn try_from(cost: f64) -> Result<Self, Self::Error> {
        let is_valid = cost.is_finite() && cost >= 0.0;
        is_valid.then_some(Self(cost)).ok_or("write a number that is zero or more")
    }
}

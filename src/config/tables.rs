//! The smaller parts of the file: routes, tokenizers, TLS, limits, and the shape of the metrics.

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use strum::{IntoStaticStr, VariantArray};
use toml::Spanned;

use super::source::{Document, Error, Located, Location};
use super::values::{self, Count, Limit, List, Name, Pattern, Size, Wait, Word, from_text, via};
use crate::meter::record::Api;
use crate::meter::slo::Patterns;

from_text!(RoutePath, RouteApi, Window, Edge);

/// Names the API of some paths, and outranks the built-in paths.
#[derive(Clone, Debug)]
pub struct RouteConfig {
    /// Matched against the whole path, without the query.
    pub path: Patterns,
    /// `None` if the paths are not metered.
    pub api: Option<Api>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct RouteTable {
    path: Spanned<List<RoutePath>>,
    api: RouteApi,
}

impl RouteConfig {
    pub(super) fn read_all(
        tables: Vec<RouteTable>,
        document: &Document<'_>,
        warnings: &mut Vec<Error>,
    ) -> Vec<Self> {
        let mut routes: Vec<Self> = Vec::new();
        for RouteTable { path, api: RouteApi(api) } in tables {
            let Located { value: List(paths), location } = document.located(path);
            let path = List(paths.into_iter().map(|RoutePath(path)| path).collect()).into();
            let route = Self { path, api };
            let shadows = |earlier: &&Self| values::covers(Some(&earlier.path), Some(&route.path));
            if let Some(earlier) = routes.iter().find(shadows) {
                warnings.push(location.error(values::shadowed(&route.name(), &earlier.name())));
            }
            routes.push(route);
        }
        routes
    }

    fn name(&self) -> String {
        Vec::from_iter(self.path.0.iter().map(ToString::to_string)).join(", ")
    }
}

struct RoutePath(Name);

impl FromStr for RoutePath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if !text.starts_with(['/', '*']) {
            Err("write the whole path from its first slash, such as \"/my/llm/*\"".into())
        } else if text.split_once('?').is_some_and(|(_, query)| query.contains('=')) {
            Err("a route sees no query; remove the ? and all that follows it".into())
        } else {
            text.parse().map(Self)
        }
    }
}

struct RouteApi(Option<Api>);

impl FromStr for RouteApi {
    type Err = String;

    fn from_str(word: &str) -> Result<Self, String> {
        // A route is for POSTs, and this API has only a WebSocket.
        let apis = Api::VARIANTS.iter().filter(|&&api| api != Api::OpenaiRealtime);
        let words: Vec<&str> = apis.map(|api| api.log_word()).chain(["off"]).collect();
        values::one_of(word, &words).map(|_| Self(word.parse().ok()))
    }
}

/// Says which tokenizer counts for which models.
#[derive(Clone, Debug)]
pub struct TokenizerConfig {
    /// `None` matches every request, even one that names no model.
    pub model: Option<Patterns>,
    pub source: Located<String>,
    /// The folder that a relative `source` starts from.
    pub folder: PathBuf,
    /// Whether its count is used even when the server reports one.
    pub is_preferred: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct TokenizerTable {
    model: Option<List<Pattern>>,
    source: Spanned<Name>,
    prefer: Option<Word<Prefer>>,
}

#[derive(Clone, Copy, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "lowercase")]
enum Prefer {
    Usage,
    Tokenizer,
}

impl TokenizerConfig {
    /// `flag` replaces the file's entries that match every model, and keeps the others.
    pub(super) fn read_all(
        tables: Vec<TokenizerTable>,
        flag: Option<&str>,
        document: &Document<'_>,
        warnings: &mut Vec<Error>,
    ) -> Vec<Self> {
        let is_choosy = |List(all): &List<Pattern>| all.iter().all(|Pattern(text)| text != "*");
        let mut all = Vec::from_iter(tables.into_iter().map(|table| Self {
            model: table.model.filter(is_choosy).map(Patterns::from),
            source: document.locate(&table.source).with_value(table.source.into_inner().0),
            folder: document.folder().into(),
            is_preferred: matches!(table.prefer, Some(Word(Prefer::Tokenizer))),
        }));
        if let Some(source) = flag {
            let is_preferred = all.iter().any(|entry| entry.model.is_none() && entry.is_preferred);
            all.retain(|entry| entry.model.is_some());
            let source = Location::flag("--tokenizer").with_value(source.into());
            all.push(Self { model: None, source, folder: PathBuf::new(), is_preferred });
        }
        for (index, Self { model, source, .. }) in all.iter().enumerate() {
            let shadows = |earlier: &&Self| values::covers(earlier.model.as_ref(), model.as_ref());
            if let Some(earlier) = all[..index].iter().find(shadows) {
                let warning = values::shadowed(&source.value, &earlier.source.value);
                warnings.push(source.location.error(warning));
            }
        }
        all
    }
}

/// The files with which the proxy serves TLS to its clients.
#[derive(Clone, Debug)]
pub struct Tls {
    pub identity: Identity,
    /// If it is set, clients need a certificate that this authority has signed.
    pub client_ca: Option<Located<PathBuf>>,
}

/// The files of a certificate chain and of its private key.
#[derive(Clone, Debug)]
pub struct Identity {
    pub cert: Located<PathBuf>,
    pub key: Located<PathBuf>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct TlsTable {
    cert: Spanned<Name>,
    key: Spanned<Name>,
    client_ca: Option<Spanned<Name>>,
}

impl Tls {
    pub(super) fn read(table: TlsTable, document: &Document<'_>) -> Self {
        Self {
            identity: Identity { cert: document.path(table.cert), key: document.path(table.key) },
            client_ca: table.client_ca.map(|path| document.path(path)),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LogTarget {
    Stdout,
    File(PathBuf),
}

impl LogTarget {
    /// A relative `path` starts from `folder`.
    pub fn new(path: &str, folder: &Path) -> Result<Self, String> {
        match path {
            "" => Err("it is empty; give a path, or - for standard output".into()),
            "-" => Ok(Self::Stdout),
            path => Ok(Self::File(folder.join(path))),
        }
    }
}

/// Bounds what clients can make the proxy hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    #[serde(deserialize_with = "via::<_, Count<1, 10_000_000>, _>")]
    pub max_connections: usize,
    /// The largest head of a request, in bytes.
    #[serde(deserialize_with = "head_size")]
    pub head_size: usize,
    #[serde(deserialize_with = "via::<_, Limit, _>")]
    pub client_timeout: Option<Duration>,
}

impl Limits {
    pub const DEFAULT_MAX_CONNECTIONS: usize = 20_000;
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_connections: Self::DEFAULT_MAX_CONNECTIONS,
            head_size: 32 << 10,
            client_timeout: Some(Duration::from_secs(120)),
        }
    }
}

fn head_size<'de, D: Deserializer<'de>>(input: D) -> Result<usize, D::Error> {
    match Size::deserialize(input)? {
        Size(size @ 1024..=1_048_576) => Ok(size as usize),
        _ => Err(D::Error::custom("write a size from \"1KiB\" to \"1MiB\"")),
    }
}

/// The lengths of the three stages of a shutdown, in their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Shutdown {
    #[serde(deserialize_with = "via::<_, Wait, _>")]
    pub delay: Duration,
    #[serde(deserialize_with = "via::<_, Wait, _>")]
    pub drain: Duration,
    #[serde(deserialize_with = "via::<_, Wait, _>")]
    pub linger: Duration,
}

impl Default for Shutdown {
    fn default() -> Self {
        Self { delay: Duration::ZERO, drain: Duration::from_secs(25), linger: Duration::ZERO }
    }
}

/// A span of recent time over which rates are reported.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Window {
    /// The length as the file spells it, which is the value of the label `window`.
    pub label: String,
    pub length: Duration,
}

impl Window {
    pub(super) fn defaults() -> Vec<Self> {
        let window = |(label, seconds): (&str, u64)| Self {
            label: label.into(),
            length: Duration::from_secs(seconds),
        };
        [("10s", 10), ("1m", 60), ("5m", 300)].map(window).into()
    }

    pub(super) fn list<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Self>, D::Error> {
        let List::<Self, 8>(windows) = List::deserialize(input)?;
        match windows.iter().enumerate().find(|&(at, window)| windows[..at].contains(window)) {
            Some((_, Self { label, .. })) => {
                Err(D::Error::custom(format!("{label:?} is there twice; remove one")))
            }
            None => Ok(windows),
        }
    }
}

impl FromStr for Window {
    type Err = String;

    fn from_str(label: &str) -> Result<Self, String> {
        let length = values::parse_duration(label)?;
        if length < Duration::from_secs(1) {
            return Err("a window lasts at least \"1s\"".into());
        }
        Ok(Self { label: label.into(), length })
    }
}

/// The configured edges of the histograms. `None` keeps the built-in ones.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Buckets {
    #[serde(deserialize_with = "time_edges")]
    pub ttft: Option<Vec<Duration>>,
    #[serde(deserialize_with = "time_edges")]
    pub tpot: Option<Vec<Duration>>,
    #[serde(deserialize_with = "time_edges")]
    pub chunk_gap: Option<Vec<Duration>>,
    #[serde(deserialize_with = "time_edges")]
    pub duration: Option<Vec<Duration>>,
    #[serde(deserialize_with = "token_edges")]
    pub tokens: Option<Vec<usize>>,
}

struct Edge(Duration);

impl FromStr for Edge {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        values::positive_duration(text).map(Self)
    }
}

fn time_edges<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Vec<Duration>>, D::Error> {
    let List::<_, MAX_EDGES>(edges) = List::deserialize(input)?;
    Ok(Some(edges.into_iter().map(|Edge(edge)| edge).collect()))
}

fn token_edges<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Vec<usize>>, D::Error> {
    let List::<Count<0, { 1 << 30 }>, MAX_EDGES>(edges) = List::deserialize(input)?;
    let edges: Vec<usize> = edges.into_iter().map(Into::into).collect();
    // To TOML, `[500, 1,500]` is three numbers. Only their order gives it away.
    if !edges.is_sorted() {
        return Err(D::Error::custom("write the edges in rising order, with no comma inside one"));
    }
    Ok(Some(edges))
}

const MAX_EDGES: usize = 100;

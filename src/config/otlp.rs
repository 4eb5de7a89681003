//! Reads `[otlp]`, and the variables of OpenTelemetry that go with it.

use std::collections::BTreeMap;
use std::env;
use std::net::SocketAddr;

use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use hyper::http::uri::PathAndQuery;
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Deserializer};
use toml::Spanned;

use super::origin::Origin;
use super::source::{Document, Error, Located, Location};
use super::upstream::Upstream;
use super::values::{self, Name};

/// Where spans go, and which requests get one.
#[derive(Clone, Debug)]
pub struct Otlp {
    /// The collector is reached in the same way as an upstream.
    pub collector: Upstream,
    /// The endpoint's path, followed by `/v1/traces`.
    pub path: PathAndQuery,
    /// The share of requests without a `traceparent` that get a span even if they are no miss.
    pub sample: f64,
    /// They hold credentials, so their values are marked as sensitive, which `Debug` hides.
    pub headers: HeaderMap,
    /// The attributes of the resource that the environment sets.
    pub resource: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct OtlpTable {
    endpoint: Spanned<Endpoint>,
    sample: Option<Sample>,
    ca_file: Option<Spanned<Name>>,
}

impl Otlp {
    /// `own` are the tap's own addresses.
    pub(super) fn read(
        table: OtlpTable,
        own: [SocketAddr; 2],
        document: &Document<'_>,
        warnings: &mut Vec<Error>,
    ) -> Result<Self, Error> {
        let Located { value: Endpoint(origin, path), location } = document.located(table.endpoint);
        if own.into_iter().any(|address| origin.is_at(address)) {
            return Err(location.error("this is the tap's own address; name the collector's"));
        }
        let ca_file = table.ca_file.map(|path| document.path(path));
        if let Some(file) = ca_file.as_ref().filter(|_| !origin.is_secure) {
            return Err(file.location.error("it needs an endpoint that starts with https://"));
        }
        let collector = Upstream { ca_file, ..Upstream::new("otlp", location.with_value(origin)) };

        let headers = headers(&variable(HEADERS))
            .map_err(|problem| Location::flag(HEADERS).error(problem))?;
        // Operators inject this variable into whole pods, so a flaw in it must not stop traffic.
        let resource = pairs(&variable(ATTRIBUTES)).map(BTreeMap::from_iter);
        let mut resource = resource.unwrap_or_else(|problem| {
            warnings.push(Location::default().error(format!("{ATTRIBUTES} is ignored: {problem}")));
            BTreeMap::new()
        });
        let name = variable("OTEL_SERVICE_NAME");
        if !name.is_empty() {
            resource.insert("service.name".into(), name);
        }
        let sample = table.sample.map_or(0.01, |Sample(share)| share);
        Ok(Self { collector, path, sample, headers, resource })
    }

    /// Resets all but `sample` to what the process started with. Returns whether that undid a change.
    pub(super) fn keep_collector(new: &mut Option<Self>, started: Option<&Self>) -> bool {
        let destination = |otlp: &Self| {
            let Upstream { origin, ca_file, .. } = &otlp.collector;
            (origin.value.clone(), otlp.path.clone(), ca_file.clone().map(|file| file.value))
        };
        let has_changed = new.as_ref().map(destination) != started.map(destination);
        *new = started.map(|started| Self {
            sample: new.as_ref().unwrap_or(started).sample,
            ..started.clone()
        });
        has_changed
    }
}

/// To OpenTelemetry, a variable that is not set is the same as an empty one.
fn variable(name: &str) -> String {
    env::var_os(name).unwrap_or_default().to_string_lossy().into()
}

struct Endpoint(Origin, PathAndQuery);

impl<'de> Deserialize<'de> for Endpoint {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        values::text(input, endpoint).map(|(origin, path)| Self(origin, path))
    }
}

/// No error repeats a URL that may hold a credential.
fn endpoint(url: &str) -> Result<(Origin, PathAndQuery), String> {
    if url.contains(['@', '?', '#']) {
        return Err(format!(
            "write the URL without a user, password or query; credentials go in {HEADERS}"
        ));
    }
    let invalid = || "write an http or https URL, such as http://127.0.0.1:4318".to_owned();
    let url = url.trim().trim_end_matches('/');
    let path_start = url.match_indices('/').nth(2).map_or(url.len(), |(at, _)| at);
    let (origin, prefix) = url.split_at(path_start);
    let origin =
        origin.parse::<Origin>().ok().filter(|it| it.unix_path.is_none()).ok_or_else(invalid)?;
    if origin.port() == 4317 {
        return Err("4317 is the port of OTLP over gRPC, and the tap sends OTLP over HTTP; \
                    name that port, which is usually 4318"
            .into());
    }
    if prefix.ends_with(TRACES) {
        return Err(format!("the tap adds {TRACES} itself; remove it from the end"));
    }
    Ok((origin, format!("{prefix}{TRACES}").parse().map_err(|_| invalid())?))
}

#[derive(Deserialize)]
#[serde(try_from = "f64")]
struct Sample(f64);

impl TryFrom<f64> for Sample {
    type Error = String;

    fn try_from(share: f64) -> Result<Self, String> {
        let sample = (0.0..=1.0).contains(&share).then_some(Self(share));
        sample.ok_or_else(|| format!("{share} is not from 0 to 1; write 1% as 0.01"))
    }
}

/// An error names an entry by its number, since any of its text may be a credential.
fn headers(list: &str) -> Result<HeaderMap, String> {
    let mut headers = HeaderMap::new();
    for (number, (name, value)) in (1..).zip(pairs(list)?) {
        let (Ok(name), Ok(mut value)) = (HeaderName::try_from(name), HeaderValue::try_from(value))
        else {
            return Err(format!("entry {number} is no valid header; {FORMAT}"));
        };
        if RESERVED_HEADERS.contains(&name.as_str()) {
            return Err(format!("the tap decides {name} itself; remove entry {number}"));
        }
        value.set_sensitive(true);
        headers.append(name, value);
    }
    Ok(headers)
}

/// Reads `name=value,name=value`, in which both sides are percent-encoded.
fn pairs(list: &str) -> Result<Vec<(String, String)>, String> {
    let decode = |text: &str| Some(percent_decode_str(text.trim()).decode_utf8().ok()?.into());
    let pair = |entry: &str| {
        let (name, value) = entry.split_once('=').filter(|(name, _)| !name.trim().is_empty())?;
        decode(name).zip(decode(value))
    };
    let mut pairs = Vec::new();
    for (number, entry) in (1..).zip(list.split(',').filter(|entry| !entry.trim().is_empty())) {
        if number > MAX_ENTRIES {
            return Err(format!("it has more than {MAX_ENTRIES} entries; remove some"));
        }
        pairs.push(pair(entry).ok_or_else(|| format!("entry {number} is malformed; {FORMAT}"))?);
    }
    Ok(pairs)
}

const HEADERS: &str = "OTEL_EXPORTER_OTLP_HEADERS";
const ATTRIBUTES: &str = "OTEL_RESOURCE_ATTRIBUTES";
const FORMAT: &str = "write name=value,name=value, with %2C for a comma in a value";
const TRACES: &str = "/v1/traces";
const MAX_ENTRIES: usize = 128;
/// They say how a body is framed or encoded.
const RESERVED_HEADERS: [&str; 5] =
    ["accept-encoding", "content-encoding", "content-length", "content-type", "transfer-encoding"];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_path_of_traces_follows_the_endpoints_own() {
        for (url, expected) in [
            ("http://127.0.0.1:4318", "http://127.0.0.1:4318/v1/traces"),
            (" http://[::1]:4318/ ", "http://[::1]:4318/v1/traces"),
            ("https://traces.example/api/otlp/", "https://traces.example/api/otlp/v1/traces"),
        ] {
            let (origin, path) = endpoint(url).unwrap();
            assert_eq!(format!("{origin}{path}"), expected);
        }
    }

    #[test]
    fn a_mistake_in_the_endpoint_names_the_fix_and_no_credential() {
        for (url, fix) in [
            ("http://collector:4317", "usually 4318"),
            ("http://collector:4318/v1/traces/", "adds /v1/traces itself"),
            ("collector:4318", "http or https URL"),
            ("grpc://collector", "http or https URL"),
            ("http://collector/a secret", "http or https URL"),
            ("https://me:secret@collector", HEADERS),
            ("https://collector/?key=secret", HEADERS),
        ] {
            let error = endpoint(url).unwrap_err();
            assert!(error.contains(fix) && !error.contains("secret"), "{url}: {error}");
        }
    }

    #[test]
    fn headers_are_decoded_and_never_shown() {
        let read = headers(" Authorization = Basic%20secret== ,x-team=a%2Cb+c,").unwrap();
        assert_eq!(read["authorization"], "Basic secret==");
        assert_eq!(read["x-team"], "a,b+c");
        assert!(!format!("{read:?}").contains("secret"));

        for (list, problem) in [
            ("a=b,Authorization: secret", "entry 2 is malformed"),
            ("Authorization: Basic secret==", "entry 1 is no valid header"),
            ("a=secret%0D%0Ab: c", "entry 1 is no valid header"),
            ("=secret", "entry 1 is malformed"),
            ("Content-Length=1", "decides content-length itself"),
            (&"a=secret,".repeat(129), "more than 128"),
        ] {
            let error = headers(list).unwrap_err();
            assert!(error.contains(problem) && !error.contains("secret"), "{error}");
        }
    }
}

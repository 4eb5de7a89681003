//! The few changes that a proxy must make to a message's head.

use std::net::IpAddr;

use bytes::Bytes;
use hyper::body::Frame;
use hyper::header::{
    CONNECTION, CONTENT_LENGTH, COOKIE, HOST, HeaderMap, HeaderName, HeaderValue, LOCATION,
    PROXY_AUTHENTICATE, PROXY_AUTHORIZATION, TE, TRANSFER_ENCODING, UPGRADE,
};
use hyper::http::uri::{Authority, PathAndQuery, Scheme};
use hyper::http::{request, response};
use hyper::{Method, StatusCode, Uri, Version};
use memchr::memmem;

use crate::config::Origin;
use crate::meter::record::ErrorCode;
use crate::net::lists::{has_token, tokens};
use crate::net::upstream::Endpoint;

/// Whether a request asks to turn its connection into a tunnel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum RequestKind {
    Plain,
    Upgrade,
}

/// The host that the client asked for. It picks among the upstreams, and is never connected to.
pub(super) fn host(head: &request::Parts) -> &str {
    let in_header = || head.headers.get(HOST)?.to_str().ok();
    let in_target =
        head.uri.authority().and_then(|authority| authority.as_str().rsplit('@').next());
    in_target.or_else(in_header).unwrap_or_default()
}

/// Whether the head leaves no doubt about its host (RFC 9112, section 3.2). Two hops could otherwise
/// route it in two ways.
pub(super) fn names_one_host(head: &request::Parts) -> bool {
    let mut hosts = head.headers.get_all(HOST).iter();
    match (hosts.next(), hosts.next(), head.version, head.uri.authority()) {
        (_, Some(_), ..) => false,
        (Some(_), ..) | (.., Version::HTTP_10, _) | (.., Version::HTTP_2, Some(_)) => true,
        _ => false,
    }
}

/// Rewrites a client's head for the upstream. Some heads, such as CONNECT's, cannot be passed on.
pub(super) fn to_upstream(
    head: &mut request::Parts,
    has_body: bool,
    endpoint: &Endpoint,
) -> Result<RequestKind, ErrorCode> {
    let upstream = &endpoint.config;
    let host = if upstream.preserve_host && !host(head).is_empty() {
        host(head).parse().map_err(|_| ErrorCode::BadRequest)?
    } else {
        endpoint.host.clone()
    };
    let target = target(head).ok_or(ErrorCode::BadRequest)?;

    let headers = &mut head.headers;
    // A server that knows only a plain `chunked` would take the body for the next request.
    if !is_only_chunked(headers) {
        return Err(ErrorCode::BadRequest);
    }
    // Java and curl offer h2c unasked. A tunnel would hide all their requests from the meter.
    let is_upgrade = head.version == Version::HTTP_11
        && has_token(headers, &CONNECTION, "upgrade")
        && headers.contains_key(UPGRADE)
        && !has_token(headers, &UPGRADE, "h2c");
    let takes_trailers = has_token(headers, &TE, "trailers");
    drop_hop_by_hop(headers, is_upgrade);
    if takes_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    }

    if upstream.http2 && !is_upgrade {
        let scheme = if upstream.origin.value.is_secure { Scheme::HTTPS } else { Scheme::HTTP };
        head.uri = Uri::builder()
            .scheme(scheme)
            .authority(host.as_bytes())
            .path_and_query(target)
            .build()
            .map_err(|_| ErrorCode::BadRequest)?;
        head.version = Version::HTTP_2;
        headers.remove(HOST);
        return Ok(RequestKind::Plain);
    }
    if head.version == Version::HTTP_2 {
        join_cookies(headers);
    }
    if takes_trailers {
        headers.append(CONNECTION, HeaderValue::from_static("TE"));
    }
    // Without this, hyper would drop the body of a GET.
    if has_body && !headers.contains_key(CONTENT_LENGTH) {
        headers.entry(TRANSFER_ENCODING).or_insert(HeaderValue::from_static("chunked"));
    }
    headers.insert(HOST, host);
    head.uri = target.into();
    head.version = Version::HTTP_11;
    Ok(if is_upgrade { RequestKind::Upgrade } else { RequestKind::Plain })
}

/// The path and query that the upstream is asked for.
fn target(head: &request::Parts) -> Option<PathAndQuery> {
    if head.method == Method::CONNECT {
        return None;
    }
    let target = head.uri.path_and_query()?;
    // An absolute target may have no path in front of its query.
    if target.as_str().starts_with('?') {
        return PathAndQuery::try_from(format!("/{}", target.as_str())).ok();
    }
    Some(target.clone())
}

/// Rewrites an upstream's head for the client.
pub(super) fn to_client(head: &mut response::Parts, upstream: &Origin) {
    if let Some(location) = head.headers.get_mut(LOCATION)
        && let Some(relative) = without_origin(location.as_bytes(), upstream)
    {
        *location = relative;
    }
    drop_hop_by_hop(&mut head.headers, head.status == StatusCode::SWITCHING_PROTOCOLS);
    // hyper answers each client in that client's version.
    head.version = Version::HTTP_11;
}

/// Drops the hop-by-hop fields of trailers, for which HTTP/2 would refuse them all.
pub(super) fn clean_trailers(frame: &mut Frame<Bytes>) {
    if let Some(trailers) = frame.trailers_mut() {
        trailers.remove(TRANSFER_ENCODING);
        drop_hop_by_hop(trailers, false);
    }
}

/// Makes a URL relative if it names this origin, so that a client that follows it stays on its way
/// through the tap. A relative URL is right whatever scheme and host the client used.
fn without_origin(url: &[u8], origin: &Origin) -> Option<HeaderValue> {
    let slashes = memmem::find(url, b"//")?;
    let default_port = match &url[..slashes].to_ascii_lowercase()[..] {
        b"http:" => 80,
        b"https:" => 443,
        b"" if origin.is_secure => 443,
        b"" => 80,
        _ => return None,
    };
    let url = &url[slashes + 2..];
    let (authority, rest) =
        url.split_at(url.iter().position(|byte| b"/?#".contains(byte)).unwrap_or(url.len()));
    let authority = Authority::try_from(authority).ok()?;
    if authority.as_str().contains('@')
        || !authority.host().eq_ignore_ascii_case(origin.authority.host())
        || authority.port_u16().unwrap_or(default_port) != origin.port()
    {
        return None;
    }
    let prefix: &[u8] = match rest {
        // Without the dot, this path would read as another host.
        [b'/', b'/' | b'\\', ..] => b"/.",
        [b'/', ..] => b"",
        _ => b"/",
    };
    HeaderValue::from_bytes(&[prefix, rest].concat()).ok()
}

/// Appends the client's address to `X-Forwarded-For`. Many servers read only one such header, so
/// several become one.
pub(super) fn append_forwarded_for(headers: &mut HeaderMap, client: IpAddr) {
    let name = HeaderName::from_static("x-forwarded-for");
    let client = client.to_string();
    let mut addresses: Vec<&[u8]> = headers.get_all(&name).iter().map(|it| it.as_bytes()).collect();
    addresses.retain(|earlier| !earlier.is_empty());
    addresses.push(client.as_bytes());
    if let Ok(joined) = HeaderValue::from_bytes(&addresses.join(&b", "[..])) {
        headers.insert(name, joined);
    }
}

/// The size of a head as HTTP/2 counts it, with 32 bytes for each field (RFC 9113, section 6.5.2).
pub(super) fn http2_size(head: &request::Parts) -> usize {
    let target = head.uri.path_and_query().map_or(0, |target| target.as_str().len());
    let fields = head.headers.iter().map(|(name, value)| name.as_str().len() + value.len() + 32);
    4 * 32 + head.method.as_str().len() + host(head).len() + target + fields.sum::<usize>()
}

fn drop_hop_by_hop(headers: &mut HeaderMap, is_upgrade: bool) {
    let is_listed = |name: &HeaderName| has_token(headers, &CONNECTION, name.as_str());
    let lists_names =
        tokens(headers, &CONNECTION).any(|token| !is_any(token, ["keep-alive", "close"]));
    // hyper frames each hop itself. Any other coding is still on the body, so its name must pass.
    let has_coding = headers.contains_key(TRANSFER_ENCODING);
    let is_dropped = |name: &&HeaderName| match **name {
        CONNECTION | TE | PROXY_AUTHENTICATE | PROXY_AUTHORIZATION => true,
        UPGRADE => !is_upgrade,
        TRANSFER_ENCODING => is_only_chunked(headers),
        // With two lengths, the next hop might believe the other one.
        CONTENT_LENGTH => has_coding,
        _ => {
            matches!(name.as_str(), "keep-alive" | "proxy-connection")
                || (lists_names && is_listed(name))
        }
    };
    let dropped: Vec<HeaderName> = headers.keys().filter(is_dropped).cloned().collect();
    for name in dropped {
        headers.remove(name);
    }
    if is_upgrade {
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    }
}

fn is_only_chunked(headers: &HeaderMap) -> bool {
    tokens(headers, &TRANSFER_ENCODING).all(|coding| is_any(coding, ["chunked"]))
}

/// HTTP/2 may send cookies in several headers, but HTTP/1.1 allows only one.
fn join_cookies(headers: &mut HeaderMap) {
    let cookies: Vec<&[u8]> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if cookies.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&cookies.join(&b"; "[..]))
    {
        headers.insert(COOKIE, joined);
    }
}

fn is_any<const N: usize>(token: &[u8], words: [&str; N]) -> bool {
    words.iter().any(|word| token.eq_ignore_ascii_case(word.as_bytes()))
}

//! Parses an upstream's URL.

use std::fmt::{self, Display};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;

use hyper::Uri;
use hyper::http::uri::Authority;

/// An upstream's scheme, host and port. It has no path, since requests keep their own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    pub is_secure: bool,
    pub authority: Authority,
    /// The Unix socket to connect to in place of the authority, which is then `localhost`.
    pub unix_path: Option<PathBuf>,
}

impl FromStr for Origin {
    type Err = String;

    fn from_str(url: &str) -> Result<Self, String> {
        if let Some(path) = url.trim().strip_prefix("unix:") {
            return Self::unix(path);
        }
        if url.contains(['@', '?', '#']) {
            return Err(
                "write the URL without a user, password or query; clients send their own".into()
            );
        }
        let url = url.trim();
        if !url.contains("://") {
            return Err(match url.parse::<Authority>() {
                Ok(host) if host.port().is_some() => {
                    format!("the URL has no scheme; write http://{host}")
                }
                _ => "the URL has no scheme; start it with http://, https:// or unix:".into(),
            });
        }
        let invalid = || "this is no URL; write one such as http://127.0.0.1:8000".to_owned();
        let uri: Uri = url.parse().map_err(|_| invalid())?;
        let authority = uri.authority().ok_or_else(invalid)?.clone();
        let has_port = authority.as_str() != authority.host();
        let has_valid_port = authority.port_u16().is_some_and(|port| port > 0);
        if authority.host().is_empty() || (has_port && !has_valid_port) {
            return Err(invalid());
        }
        let is_secure = match uri.scheme_str() {
            Some("http") => false,
            Some("https") => true,
            _ => return Err(format!("the scheme must be http or https: http://{authority}")),
        };
        let path = uri.path().trim_end_matches('/');
        let origin = Self { is_secure, authority, unix_path: None };
        // The base URL of an SDK ends in `/v1`, which each client sends itself.
        if !matches!(path, "" | "/v1") {
            return Err(format!(
                "paths pass unchanged, so write {origin} and give {path} to the clients"
            ));
        }
        Ok(origin)
    }
}

impl Origin {
    /// Reads the rest of `unix:/path` or `unix:///path`.
    fn unix(path: &str) -> Result<Self, String> {
        let path = path.strip_prefix("//").unwrap_or(path);
        if !path.starts_with('/') || path.ends_with('/') || path.contains(char::is_control) {
            return Err("write the socket's whole path, such as unix:/run/vllm.sock".into());
        }
        if path.len() > MAX_UNIX_PATH {
            return Err(format!("a socket's path has at most {MAX_UNIX_PATH} bytes; shorten it"));
        }
        let authority = Authority::from_static("localhost");
        Ok(Self { is_secure: false, authority, unix_path: Some(path.into()) })
    }

    /// The host, without the brackets of an IPv6 address.
    pub fn host(&self) -> &str {
        self.authority.host().trim_matches(['[', ']'])
    }

    pub fn port(&self) -> u16 {
        self.authority.port_u16().unwrap_or(if self.is_secure { 443 } else { 80 })
    }

    pub(super) fn is_local(&self) -> bool {
        self.unix_path.is_some() || self.ip().is_some_and(|ip| ip.is_loopback())
    }

    /// Whether a connection to this origin would reach a local listener at `listen`.
    pub(super) fn is_at(&self, listen: SocketAddr) -> bool {
        let is_heard =
            |ip: IpAddr| ip == listen.ip() || (ip.is_loopback() && listen.ip().is_unspecified());
        self.unix_path.is_none() && self.port() == listen.port() && self.ip().is_some_and(is_heard)
    }

    /// The address that a connection reaches, where that is known without a lookup.
    fn ip(&self) -> Option<IpAddr> {
        match &*self.host().to_ascii_lowercase() {
            // Servers print `0.0.0.0` as their address, and a connection to it stays on the host.
            "localhost" | "0.0.0.0" => Some(Ipv4Addr::LOCALHOST.into()),
            "::" => Some(Ipv6Addr::LOCALHOST.into()),
            host => host.parse().ok().as_ref().map(IpAddr::to_canonical),
        }
    }
}

impl Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(path) = &self.unix_path {
            return write!(f, "unix:{}", path.display());
        }
        write!(f, "{}://{}", if self.is_secure { "https" } else { "http" }, self.authority)
    }
}

/// `sockaddr_un` has room for this many bytes and a NUL.
const MAX_UNIX_PATH: usize = 107;

//! The proxies that can be measured, and how each is configured.
//!
//! All get the same threads and protocols, room for the same number of connections, keep-alive on
//! both sides and no buffering of bodies. Buffer sizes and ciphers are each program's defaults.

use std::env;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::Result;
use crate::process::{Cores, stream_limit};
use crate::transport::Protocol;

/// A program to measure, which stands between the clients and the upstream.
#[derive(Clone)]
pub struct Proxy {
    pub name: String,
    pub kind: ProxyKind,
    program: PathBuf,
}

impl Proxy {
    /// nginx or HAProxy as installed, or no proxy at all.
    pub fn peer(kind: ProxyKind) -> Result<Self> {
        let name = kind.name();
        let program = match kind {
            ProxyKind::Direct => PathBuf::new(),
            // Debian puts both where only root's search path looks.
            _ => env::split_paths(&env::var_os("PATH").unwrap_or_default())
                .chain(["/usr/sbin".into()])
                .map(|folder| folder.join(name))
                .find(|path| path.is_file())
                .ok_or(format!(
                    "{name} is missing: install it, or choose others with --subjects"
                ))?,
        };
        Ok(Self { name: name.into(), kind, program })
    }

    pub fn tokentap(name: String, program: PathBuf) -> Self {
        Self { name, kind: ProxyKind::Tokentap, program }
    }

    /// Whether it can be set up in this way. nginx speaks HTTP/2 to an upstream only for gRPC.
    pub fn supports(&self, settings: &Settings) -> bool {
        self.kind != ProxyKind::Nginx || settings.upstreams.iter().all(|upstream| !upstream.http2)
    }

    /// The command that starts it, or `None` if the clients connect directly.
    pub fn command(&self, endpoints: &Endpoints, cores: Option<Cores>) -> Option<Command> {
        let mut command = match cores {
            Some(cores) => cores.command(&self.program),
            None => Command::new(&self.program),
        };
        match self.kind {
            ProxyKind::Direct => return None,
            ProxyKind::Nginx => {
                command.args(["-e", "stderr", "-p"]).arg(&endpoints.folder).arg("-c")
            }
            ProxyKind::Haproxy => command.args(["-db", "-f"]),
            // Clear the environment, since `TOKENTAP_*` variables would override the file.
            ProxyKind::Tokentap => command
                .env_clear()
                .env("TOKENTAP_DISCOVER", "false")
                .envs(env::var_os("PATH").map(|path| ("PATH", path)))
                .arg("--config"),
        };
        command.arg(endpoints.config_file());
        Some(command)
    }

    pub fn config(&self, endpoints: &Endpoints, settings: &Settings) -> String {
        match self.kind {
            ProxyKind::Direct => String::new(),
            ProxyKind::Nginx => nginx(endpoints, settings),
            ProxyKind::Haproxy => haproxy(endpoints, settings),
            ProxyKind::Tokentap => tokentap(endpoints, settings),
        }
    }
}

/// Which program a proxy is. `Direct` is none, as a baseline.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum ProxyKind {
    Direct,
    Nginx,
    Haproxy,
    Tokentap,
}

impl ProxyKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::Nginx => "nginx",
            Self::Haproxy => "haproxy",
            Self::Tokentap => "tokentap",
        }
    }
}

/// These say where one run of a proxy listens, where it forwards to, and where its files are.
pub struct Endpoints {
    pub listen: SocketAddr,
    pub admin: SocketAddr,
    /// One address for each of [`Settings::upstreams`].
    pub upstreams: Vec<SocketAddr>,
    pub folder: PathBuf,
}

impl Endpoints {
    pub fn config_file(&self) -> PathBuf {
        self.folder.join("config")
    }

    pub fn cert(&self) -> PathBuf {
        self.folder.join("cert.pem")
    }

    /// HAProxy looks for a certificate's key under this name.
    pub fn key(&self) -> PathBuf {
        self.folder.join("cert.pem.key")
    }

    pub fn request_log(&self) -> PathBuf {
        self.folder.join("requests.jsonl")
    }
}

/// These settings say how a proxy is set up. tokentap always meters and judges every request.
#[derive(Clone)]
pub struct Settings {
    pub clients: Protocol,
    /// The first gets every request whose path does not begin with another's name. Only tokentap
    /// is given the others.
    pub upstreams: Vec<Protocol>,
    pub threads: u32,
    /// Whether a line is written to a file for each request.
    pub request_log: bool,
    /// More TOML for the top of tokentap's configuration file.
    pub keys: String,
    /// More TOML for each of its upstreams.
    pub upstream_keys: String,
    /// More TOML tables for it.
    pub tables: String,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            clients: Protocol::HTTP1,
            upstreams: vec![Protocol::HTTP1],
            threads: 1,
            request_log: false,
            keys: String::new(),
            upstream_keys: String::new(),
            tables: String::new(),
        }
    }
}

/// A path as a TOML string, whose escapes are JSON's.
pub fn quoted(path: &Path) -> String {
    serde_json::Value::from(path.to_string_lossy()).to_string()
}

fn tokentap(endpoints: &Endpoints, settings: &Settings) -> String {
    let Endpoints { listen, admin, .. } = endpoints;
    let Settings { threads, keys, upstream_keys, tables, .. } = settings;
    let cert = quoted(&endpoints.cert());
    let mut config =
        format!("listen = \"{listen}\"\nadmin_listen = \"{admin}\"\nthreads = {threads}\n{keys}\n");
    if settings.request_log {
        config += &format!("request_log = {}\n", quoted(&endpoints.request_log()));
    }
    // The first match wins, so the upstream that takes any path is written last.
    for (index, protocol) in settings.upstreams.iter().enumerate().rev() {
        let name = protocol.name();
        let url = format!("{}://{}", protocol.scheme(), endpoints.upstreams[index]);
        config += &format!("[[upstream]]\nname = \"{name}\"\nurl = \"{url}\"\n{upstream_keys}\n");
        config += &format!("http2 = {}\n", protocol.http2);
        if protocol.tls {
            config += &format!("ca_file = {cert}\n");
        }
        if index > 0 {
            config += &format!("path_prefix = \"/{name}/\"\n");
        }
    }
    if settings.clients.tls {
        config += &format!("[tls]\ncert = {cert}\nkey = {}\n", quoted(&endpoints.key()));
    }
    config + tables
}

fn nginx(endpoints: &Endpoints, settings: &Settings) -> String {
    let listen = endpoints.listen;
    let upstream = endpoints.upstreams[0];
    let scheme = settings.upstreams[0].scheme();
    let threads = settings.threads;
    // nginx counts both sides of a stream, and allocates for all of them when it starts.
    let connections = 2 * stream_limit() + 64;
    let log = if settings.request_log { "access.log combined buffer=64k flush=1s" } else { "off" };
    let cert = quoted(&endpoints.cert());
    let mut options = String::new();
    let mut tls = String::new();
    if settings.clients.tls {
        options += " ssl";
        tls += &format!(
            "ssl_certificate {cert}; ssl_certificate_key {}; ssl_protocols TLSv1.3;\n",
            quoted(&endpoints.key())
        );
    }
    if settings.upstreams[0].tls {
        tls += &format!(
            "proxy_ssl_verify on; proxy_ssl_trusted_certificate {cert}; \
             proxy_ssl_name localhost; proxy_ssl_protocols TLSv1.3;"
        );
    }
    if settings.clients.http2 {
        options += " http2";
    }
    if threads > 1 {
        // Otherwise one worker would accept nearly every connection.
        options += " reuseport";
    }
    format!(
        "daemon off;
worker_processes {threads};
pid nginx.pid;
error_log stderr warn;
events {{ worker_connections {connections}; }}
http {{
    access_log {log};
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    client_max_body_size 0;
    keepalive_requests 1000000000;
    upstream model {{
        server {upstream};
        keepalive 1024;
        keepalive_requests 1000000000;
    }}
    server {{
        listen {listen} backlog=4096{options};
        {tls}
        location / {{
            proxy_pass {scheme}://model;
            proxy_http_version 1.1;
            proxy_set_header Connection \"\";
            proxy_buffering off;
            proxy_request_buffering off;
        }}
    }}
}}
"
    )
}

fn haproxy(endpoints: &Endpoints, settings: &Settings) -> String {
    let listen = endpoints.listen;
    let upstream = endpoints.upstreams[0];
    let threads = settings.threads;
    let connections = stream_limit();
    // Its standard output is a file.
    let log =
        if settings.request_log { "log stdout format raw local0\n    option httplog" } else { "" };
    let cert = quoted(&endpoints.cert());
    let options = |protocol, tls: String| match protocol {
        Protocol::HTTP1 => String::new(),
        Protocol::HTTP1_TLS => tls,
        Protocol::HTTP2 => "proto h2".into(),
        Protocol::HTTP2_TLS => tls + " alpn h2",
    };
    let bind = options(settings.clients, format!("ssl crt {cert}"));
    let server = options(settings.upstreams[0], format!("ssl verify required ca-file {cert}"));
    format!(
        "global
    nbthread {threads}
    maxconn {connections}
defaults
    mode http
    option http-keep-alive
    option http-no-delay
    http-reuse always
    timeout connect 5s
    timeout client 2m
    timeout server 2m
    {log}
listen model
    bind {listen} {bind}
    server model {upstream} {server}
"
    )
}

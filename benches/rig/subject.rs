//! What can stand between the clients and the upstream, and how each is configured.
//!
//! All get one thread for traffic, room for the same number of connections, keep-alive on both
//! sides and no buffering of bodies. Buffer sizes are each program's defaults.

use std::env;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::Result;
use crate::process::{Core, stream_limit};

#[derive(Clone)]
pub struct Subject {
    pub name: String,
    pub kind: Kind,
    program: PathBuf,
}

impl Subject {
    /// nginx or HAProxy as installed, or no proxy at all.
    pub fn peer(kind: Kind) -> Result<Self> {
        let name = kind.name();
        let program = match kind {
            Kind::Direct => PathBuf::new(),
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
        Self { name, kind: Kind::Tokentap, program }
    }

    pub fn command(&self, site: &Site, core: Option<Core>) -> Option<Command> {
        let mut command = match core {
            Some(core) => core.command(&self.program),
            None => Command::new(&self.program),
        };
        match self.kind {
            Kind::Direct => return None,
            Kind::Nginx => command.args(["-e", "stderr", "-p"]).arg(&site.folder).arg("-c"),
            Kind::Haproxy => command.args(["-db", "-f"]),
            // Its variables would win over the file.
            Kind::Tokentap => command
                .env_clear()
                .envs(env::var_os("PATH").map(|path| ("PATH", path)))
                .arg("--config"),
        };
        command.arg(site.config_file());
        Some(command)
    }

    pub fn config(&self, site: &Site, settings: &Settings) -> String {
        match self.kind {
            Kind::Direct => String::new(),
            Kind::Nginx => nginx(site),
            Kind::Haproxy => haproxy(site),
            Kind::Tokentap => tokentap(site, settings),
        }
    }
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Kind {
    Direct,
    Nginx,
    Haproxy,
    Tokentap,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::Nginx => "nginx",
            Self::Haproxy => "haproxy",
            Self::Tokentap => "tokentap",
        }
    }
}

/// Where one run of a subject listens, forwards to and keeps its files.
pub struct Site {
    pub listen: SocketAddr,
    pub admin: SocketAddr,
    pub upstream: SocketAddr,
    pub folder: PathBuf,
}

impl Site {
    pub fn config_file(&self) -> PathBuf {
        self.folder.join("config")
    }

    pub fn request_log(&self) -> PathBuf {
        self.folder.join("requests.jsonl")
    }
}

/// What tokentap does beyond its defaults, which already meter and judge every request.
#[derive(Clone, Default)]
pub struct Settings {
    pub request_log: bool,
    /// More tables for its file.
    pub tables: String,
}

/// A path as a TOML string, whose escapes are JSON's.
pub fn quoted(path: &Path) -> String {
    serde_json::Value::from(path.to_string_lossy()).to_string()
}

fn tokentap(site: &Site, settings: &Settings) -> String {
    let Site { listen, admin, upstream, .. } = site;
    let log = match settings.request_log {
        true => format!("request_log = {}", quoted(&site.request_log())),
        false => String::new(),
    };
    format!(
        r#"listen = "{listen}"
admin_listen = "{admin}"
threads = 1
{log}

[[upstream]]
name = "default"
url = "http://{upstream}"

{}"#,
        settings.tables
    )
}

fn nginx(site: &Site) -> String {
    let Site { listen, upstream, .. } = site;
    // It counts both sides of a stream, and allocates for all of them at start.
    let connections = 2 * stream_limit() + 64;
    format!(
        "daemon off;
worker_processes 1;
pid nginx.pid;
error_log stderr warn;
events {{ worker_connections {connections}; }}
http {{
    access_log off;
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
        listen {listen} backlog=4096;
        location / {{
            proxy_pass http://model;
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

fn haproxy(site: &Site) -> String {
    let Site { listen, upstream, .. } = site;
    let connections = stream_limit();
    format!(
        "global
    nbthread 1
    maxconn {connections}
defaults
    mode http
    option http-keep-alive
    option http-no-delay
    http-reuse always
    timeout connect 5s
    timeout client 2m
    timeout server 2m
listen model
    bind {listen}
    server model {upstream}
"
    )
}

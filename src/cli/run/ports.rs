//! Opens the ports, or takes them from systemd, and gives them up at shutdown.

use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;
use tracing::{debug, warn};

use crate::config::Config;
use crate::net::{self, reuse_port};
use crate::proxy::Listener;

/// All the listening sockets of the process.
pub(super) struct Ports {
    /// The main port is first.
    pub(super) traffic: Vec<Listener>,
    pub(super) admin: TcpListener,
    pub(super) closer: Closer,
}

impl Ports {
    /// `inherited` are the sockets from systemd, of which the first is the main port.
    pub(super) fn open(
        config: &Config,
        mut inherited: Vec<TcpListener>,
    ) -> Result<Self, CannotListen> {
        let main = if inherited.is_empty() { None } else { Some(inherited.remove(0)) };
        let mut opener = Opener { inherited, reuse_port: config.reuse_port };
        let mut closer = Closer::default();

        let socket = match main {
            Some(socket) => socket,
            None => opener.open(config.listen, "--listen", &mut closer.traffic)?,
        };
        let mut traffic = vec![Listener { socket, listen: None, open: closer.open.subscribe() }];
        for address in config.upstreams.iter().filter_map(|upstream| upstream.listen) {
            if traffic.iter().all(|listener| listener.listen != Some(address)) {
                let socket =
                    opener.open(address, "the upstream's listen key", &mut closer.traffic)?;
                let open = closer.open.subscribe();
                traffic.push(Listener { socket, listen: Some(address), open });
            }
        }
        let admin = opener.open(config.admin_listen, "--admin-listen", &mut closer.admin)?;
        for address in opener.inherited.iter().flat_map(TcpListener::local_addr) {
            warn!(
                "nothing answers on {address}, a socket from systemd; \
                 make it admin_listen or an upstream's listen"
            );
        }
        Ok(Self { traffic, admin, closer })
    }
}

/// Sees to it that no connection is reset when the ports close.
#[derive(Default)]
pub(super) struct Closer {
    pub(super) traffic: ReusedPorts,
    pub(super) admin: ReusedPorts,
    open: watch::Sender<()>,
}

impl Closer {
    /// Waits until the traffic ports have accepted their last connection.
    pub(super) async fn traffic_closed(&self) {
        self.open.closed().await;
    }
}

/// Second handles on the listeners that were bound with `reuse_port`.
#[derive(Default)]
pub(super) struct ReusedPorts(Vec<TcpListener>);

impl ReusedPorts {
    /// Lets no new connection begin on these listeners, and waits for those that have begun.
    pub(super) async fn leave(&mut self) {
        if self.0.is_empty() {
            return;
        }
        for listener in self.0.drain(..) {
            if let Err(error) = reuse_port::ignore_new_connections(&listener) {
                debug!("cannot keep new connections from a closing port: {error}");
            }
        }
        sleep(HANDSHAKE_TIME).await;
    }
}

struct Opener {
    /// The sockets from systemd that have no use yet.
    inherited: Vec<TcpListener>,
    reuse_port: bool,
}

impl Opener {
    /// Takes systemd's socket for this address, or else binds it.
    fn open(
        &mut self,
        address: SocketAddr,
        setting: &'static str,
        reused: &mut ReusedPorts,
    ) -> Result<TcpListener, CannotListen> {
        let has_address = |socket: &TcpListener| socket.local_addr().is_ok_and(|at| at == address);
        if let Some(index) = self.inherited.iter().position(has_address) {
            return Ok(self.inherited.remove(index));
        }
        let failed = |source| CannotListen { address, setting, source };
        let socket = net::listen(address, self.reuse_port).map_err(failed)?;
        if self.reuse_port {
            if let Err(error) = reuse_port::prefer_second(&socket) {
                warn!("on this system, replacing the tap on {address} may lose requests: {error}");
            }
            reused.0.push(socket.try_clone().map_err(failed)?);
        }
        Ok(socket)
    }
}

#[derive(Debug, thiserror::Error)]
pub struct CannotListen {
    address: SocketAddr,
    /// The flag or key that would choose another address.
    setting: &'static str,
    source: io::Error,
}

impl fmt::Display for CannotListen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { address, setting, source } = self;
        match source.kind() {
            ErrorKind::AddrInUse => write!(
                f,
                "{address} is in use; stop what listens there, or choose another port with \
                 {setting}. To replace a running tap, both need reuse_port = true"
            ),
            ErrorKind::PermissionDenied => write!(
                f,
                "not allowed to listen on {address}; choose a port above 1023 with {setting}"
            ),
            _ => write!(
                f,
                "cannot listen on {address}: {source}; give an address of this host with {setting}"
            ),
        }
    }
}

/// Longer than most round trips, and shorter than the second after which a client sends
/// its SYN again.
const HANDSHAKE_TIME: Duration = Duration::from_millis(500);

//! TCP sockets with the options that the proxy needs.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::net::sockopt;
use tokio::net::{TcpSocket, TcpStream};

/// Binds a port. It needs a runtime, though not the one that will accept.
///
/// Accepted sockets inherit the listener's options.
pub fn listen(address: SocketAddr, reuse_port: bool) -> io::Result<TcpListener> {
    let socket = socket_for(address)?;
    notice_vanished_peer(&socket)?;
    socket.set_reuseaddr(true)?;
    socket.set_reuseport(reuse_port)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)?.into_std()
}

/// Makes a listener that another process opened like one from [`listen`].
pub(super) fn adopt(listener: &TcpListener) -> io::Result<()> {
    // This also fails for a socket that is a connection.
    rustix::net::listen(listener, BACKLOG.cast_signed())?;
    listener.set_nonblocking(true)?;
    set_options(listener)?;
    notice_vanished_peer(listener)
}

/// Keeps the kernel from buffering megabytes for a peer that does not read.
pub fn limit_unsent(socket: &TcpStream) {
    #[cfg(target_os = "linux")]
    let _ = socket2::SockRef::from(socket).set_tcp_notsent_lowat(32 << 10);
    #[cfg(not(target_os = "linux"))]
    let _ = socket;
}

pub(super) async fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let socket = socket_for(address)?;
    // A peer on this host cannot vanish unnoticed, which saves a sidecar four system calls.
    if !address.ip().is_loopback() {
        notice_vanished_peer(&socket)?;
    }
    socket.connect(address).await
}

fn socket_for(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    set_options(&socket)?;
    Ok(socket)
}

/// Makes a socket send each write at once, and tell when received bytes arrived.
fn set_options(socket: &impl AsFd) -> io::Result<()> {
    sockopt::set_tcp_nodelay(socket, true)?;
    #[cfg(target_os = "linux")]
    super::arrival::enable(socket);
    Ok(())
}

/// Makes a socket give up on a silent host after two minutes. The system's default is two hours.
fn notice_vanished_peer(socket: &impl AsFd) -> io::Result<()> {
    sockopt::set_socket_keepalive(socket, true)?;
    sockopt::set_tcp_keepidle(socket, Duration::from_secs(60))?;
    sockopt::set_tcp_keepintvl(socket, Duration::from_secs(10))?;
    sockopt::set_tcp_keepcnt(socket, 6)?;
    Ok(())
}

/// The kernel lowers this to `somaxconn`.
const BACKLOG: u32 = 8192;

//! The mock inference server. It does what each request's exchange says.

mod http1;
mod http2;
mod response;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_rustls::TlsAcceptor;

use crate::Result;
use crate::control::Control;
use crate::http::Port;
use crate::transport::{Certificate, Protocol, Socket};

/// The mock server. Until it is dropped, it listens on a loopback port for each protocol.
pub struct Upstream {
    ports: Vec<(Port, Server)>,
    control: Arc<Control>,
    /// The tasks are in a set so that they end with this value.
    acceptors: JoinSet<()>,
}

impl Upstream {
    pub fn start(protocols: &[Protocol], certificate: &Certificate) -> Result<Self> {
        let control = Arc::<Control>::default();
        let mut ports = Vec::new();
        for &protocol in protocols {
            let tls = certificate.acceptor(protocol)?;
            ports.push((Port::reserve()?, Server { protocol, tls, control: control.clone() }));
        }
        let mut upstream = Self { ports, control, acceptors: JoinSet::new() };
        upstream.listen()?;
        Ok(upstream)
    }

    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.ports.iter().map(|(port, _)| port.address).collect()
    }

    pub fn control(&self) -> Arc<Control> {
        self.control.clone()
    }

    /// Closes the idle connections and the streams between two tokens, and refuses new connections
    /// for `outage`.
    pub async fn restart(&mut self, outage: Duration) -> io::Result<()> {
        self.acceptors.shutdown().await;
        self.control.crash.notify_waiters();
        sleep(outage).await;
        self.listen()
    }

    fn listen(&mut self) -> io::Result<()> {
        for (port, server) in &self.ports {
            self.acceptors.spawn(server.clone().accept(port.listen()?));
        }
        Ok(())
    }
}

/// A server serves the connections of one port.
#[derive(Clone)]
struct Server {
    protocol: Protocol,
    tls: Option<TlsAcceptor>,
    control: Arc<Control>,
}

impl Server {
    async fn accept(self, listener: TcpListener) {
        loop {
            match listener.accept().await {
                // A connection's error needs no report, since its client notices what is missing.
                Ok((tcp, _)) => drop(tokio::spawn(self.clone().serve(tcp))),
                Err(error) => {
                    eprintln!("the upstream cannot accept: {error}");
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }

    async fn serve(self, tcp: TcpStream) -> Result<()> {
        let socket = Socket::server(tcp, self.tls.as_ref()).await?;
        if self.protocol.http2 {
            Box::pin(http2::serve(socket, self.control)).await
        } else {
            http1::serve(socket, &self.control).await
        }
    }
}

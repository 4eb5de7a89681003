//! The server behind the proxy. Displayed, it is its `[[upstream]]` table, open for more keys.

use std::fmt::{self, Display};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tokio::net::{TcpListener, TcpSocket};
use tokio_rustls::TlsAcceptor;

use super::{Message, Peer, answer, soon};

#[derive(Clone)]
pub struct Upstream {
    pub address: SocketAddr,
    listener: Arc<TcpListener>,
    connections: Arc<AtomicUsize>,
    tls: Option<TlsAcceptor>,
}

impl Upstream {
    pub fn new() -> Self {
        Down::new().come_up()
    }

    pub fn with_tls(tls: TlsAcceptor) -> Self {
        Self { tls: Some(tls), ..Self::new() }
    }

    /// One that completes every request.
    pub fn healthy() -> Self {
        Self::new().serving(|_| answer())
    }

    /// Answers every request from now on.
    pub fn serving(self, reply: impl Fn(Message) -> String + Send + Sync + 'static) -> Self {
        let (upstream, reply) = (self.clone(), Arc::new(reply));
        tokio::spawn(async move {
            loop {
                let (mut peer, reply) = (upstream.next().await, reply.clone());
                tokio::spawn(async move {
                    while peer.has_more().await {
                        let response = reply(peer.message().await);
                        _ = peer.try_send(response).await;
                    }
                });
            }
        });
        self
    }

    pub async fn accept(&self) -> Peer {
        soon("the proxy to connect", self.next()).await
    }

    /// A new connection, and the whole request on it.
    pub async fn request(&self) -> (Peer, Message) {
        let mut peer = self.accept().await;
        let request = peer.message().await;
        (peer, request)
    }

    pub fn connections(&self) -> usize {
        self.connections.load(SeqCst)
    }

    pub fn url(&self) -> String {
        match self.tls {
            Some(_) => format!("https://localhost:{}", self.address.port()),
            None => format!("http://{}", self.address),
        }
    }

    pub fn named(&self, name: &str) -> String {
        table(name, &self.url())
    }

    pub(super) async fn next(&self) -> Peer {
        loop {
            let (socket, _) = self.listener.accept().await.unwrap();
            socket.set_nodelay(true).unwrap();
            self.connections.fetch_add(1, SeqCst);
            let Some(tls) = &self.tls else { return Peer::new(socket) };
            if let Ok(secured) = tls.accept(socket).await {
                return Peer::new(secured);
            }
        }
    }
}

impl Display for Upstream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.named("default"))
    }
}

/// A port that refuses connections, and that nobody else can take.
pub struct Down(TcpSocket);

impl Down {
    pub fn new() -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        Self(socket)
    }

    pub fn come_up(self) -> Upstream {
        let listener = Arc::new(self.0.listen(1024).unwrap());
        let address = listener.local_addr().unwrap();
        Upstream { address, listener, connections: Arc::default(), tls: None }
    }
}

impl Display for Down {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&table("default", &format!("http://{}", self.0.local_addr().unwrap())))
    }
}

/// Without a limit on connecting, which a starved machine could reach.
fn table(name: &str, url: &str) -> String {
    format!("[[upstream]]\nname = '{name}'\nurl = '{url}'\nconnect_timeout = 'off'\n")
}

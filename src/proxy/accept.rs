//! Accepts connections, and deals them out to the traffic threads.
//!
//! One thread does it for all. With `SO_REUSEPORT` a port that is in use would go unnoticed.

use std::cell::Cell;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::sleep;
use tracing::warn;

use super::endpoint::socket_for;
use super::gate::Admission;
use super::worker::Worker;
use super::{Stage, connection};

/// A bound port, not yet tied to a thread.
pub struct Listener {
    pub socket: std::net::TcpListener,
    /// An upstream's own address, as it is configured. `None` for the main one.
    pub port: Option<SocketAddr>,
}

impl Listener {
    /// Needs a runtime, though not the one that will accept.
    pub fn bind(address: SocketAddr, port: Option<SocketAddr>) -> io::Result<Self> {
        let socket = socket_for(address)?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        Ok(Self { socket: socket.listen(BACKLOG)?.into_std()?, port })
    }
}

/// A connection that has been accepted. Its socket has the listener's options.
pub(super) struct Arrival<S> {
    pub(super) socket: S,
    pub(super) port: Option<SocketAddr>,
    pub(super) admission: Admission,
}

impl<S> Arrival<S> {
    pub(super) fn convert<T>(self, convert: impl FnOnce(S) -> io::Result<T>) -> Option<Arrival<T>> {
        Some(Arrival {
            socket: convert(self.socket).ok()?,
            port: self.port,
            admission: self.admission,
        })
    }
}

pub(super) type Hand = UnboundedSender<Arrival<std::net::TcpStream>>;

pub(super) struct Dealer {
    worker: Rc<Worker>,
    /// One for each thread. The first is this thread's, which needs none.
    hands: Vec<Hand>,
    dealt: Cell<usize>,
}

impl Dealer {
    pub(super) fn new(worker: Rc<Worker>, hands: Vec<Hand>) -> Rc<Self> {
        Rc::new(Self { worker, hands, dealt: Cell::new(0) })
    }

    /// Runs until the drain begins.
    pub(super) async fn listen(
        self: Rc<Self>,
        Listener { socket, port }: Listener,
    ) -> io::Result<()> {
        let listener = TcpListener::from_std(socket)?;
        tokio::select! {
            // First, so that connections which the kernel has completed are served and not reset.
            biased;
            () = self.accept(&listener, port) => {}
            () = self.worker.proxy.reaches(Stage::Draining) => {}
        }
        Ok(())
    }

    async fn accept(&self, listener: &TcpListener, port: Option<SocketAddr>) {
        let (proxy, mut is_failing) = (&self.worker.proxy, false);
        loop {
            if !proxy.gate.has_room(proxy.plan.load().room) {
                sleep(PAUSE).await;
                continue;
            }
            match listener.accept().await {
                Ok((socket, _)) => {
                    is_failing = false;
                    self.deal(Arrival {
                        socket,
                        port,
                        admission: proxy.gate.admit(proxy.plan.load().room),
                    });
                }
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    if !std::mem::replace(&mut is_failing, true) {
                        warn!("cannot accept connections: {error}; they wait until others close");
                    }
                    sleep(PAUSE).await;
                }
            }
        }
    }

    fn deal(&self, arrival: Arrival<TcpStream>) {
        match self.dealt.replace(self.dealt.get().wrapping_add(1)) % self.hands.len() {
            0 => connection::spawn(&self.worker, arrival),
            thread => {
                _ = arrival
                    .convert(TcpStream::into_std)
                    .map(|arrival| self.hands[thread].send(arrival))
            }
        }
    }
}

/// The kernel lowers it to `somaxconn`.
const BACKLOG: u32 = 8192;
const PAUSE: Duration = Duration::from_millis(50);

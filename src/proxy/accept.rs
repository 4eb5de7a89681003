//! Accepts connections on the first traffic thread, and gives them to all threads in turn.

use std::cell::Cell;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::watch;
use tokio::task::spawn_local;
use tokio::time::sleep;
use tracing::warn;

use super::limits::Permit;
use super::worker::ThreadState;
use super::{Stage, connection};

/// A bound port for traffic.
pub struct Listener {
    pub socket: std::net::TcpListener,
    /// The `listen` of the upstreams that it belongs to, or `None` for the main port.
    pub listen: Option<SocketAddr>,
    /// It is dropped with the socket, which tells the shutdown that no connection will follow.
    pub open: watch::Receiver<()>,
}

/// A new connection on its way to another thread.
pub(super) struct Accepted {
    socket: std::net::TcpStream,
    listen: Option<SocketAddr>,
    permit: Permit,
}

impl Accepted {
    pub(super) fn serve(self, thread: &Rc<ThreadState>) {
        if let Ok(socket) = TcpStream::from_std(self.socket) {
            spawn_local(connection::serve(thread.clone(), socket, self.listen, self.permit));
        }
    }
}

/// The channel to a traffic thread. Each connection in it holds a permit, which bounds its length.
pub(super) type WorkerSender = UnboundedSender<Accepted>;

/// The accept loop, which all listeners share.
pub(super) struct Acceptor {
    thread: Rc<ThreadState>,
    /// One for each thread. The first is this thread's own, and is not used.
    workers: Vec<WorkerSender>,
    next_worker: Cell<usize>,
}

impl Acceptor {
    /// Accepts on every listener until the drain begins.
    pub(super) fn spawn(
        thread: Rc<ThreadState>,
        listeners: Vec<Listener>,
        workers: Vec<WorkerSender>,
    ) {
        let acceptor = Rc::new(Self { thread, workers, next_worker: Cell::new(0) });
        for listener in listeners {
            spawn_local(acceptor.clone().run(listener));
        }
    }

    async fn run(self: Rc<Self>, Listener { socket, listen, open }: Listener) -> io::Result<()> {
        let listener = TcpListener::from_std(socket)?;
        tokio::select! {
            () = self.accept(&listener, listen) => {}
            () = self.thread.proxy.reaches(Stage::Draining) => {}
        }
        self.accept_queued(listener.into_std()?, listen)?;
        drop(open);
        Ok(())
    }

    /// Empties the kernel's queue and closes the listener, which would reset what is left in it.
    ///
    /// It asks the kernel itself, since the runtime may not have heard of the newest connections.
    fn accept_queued(
        &self,
        listener: std::net::TcpListener,
        listen: Option<SocketAddr>,
    ) -> io::Result<()> {
        let proxy = &self.thread.proxy;
        let limits = proxy.loaded().limits;
        while proxy.limiter.can_accept(limits) {
            let socket = match listener.accept() {
                Ok((socket, _)) => socket,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => continue,
                Err(_) => break,
            };
            socket.set_nonblocking(true)?;
            let socket = TcpStream::from_std(socket)?;
            self.distribute(socket, listen, proxy.limiter.admit_connection(limits));
        }
        Ok(())
    }

    async fn accept(&self, listener: &TcpListener, listen: Option<SocketAddr>) {
        let proxy = &self.thread.proxy;
        let mut has_warned = false;
        loop {
            if !proxy.limiter.can_accept(proxy.loaded().limits) {
                sleep(RETRY_INTERVAL).await;
                continue;
            }
            match listener.accept().await {
                Ok((socket, _)) => {
                    has_warned = false;
                    let permit = proxy.limiter.admit_connection(proxy.loaded().limits);
                    self.distribute(socket, listen, permit);
                }
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    if !has_warned {
                        warn!("cannot accept connections: {error}; they wait until others close");
                        has_warned = true;
                    }
                    sleep(RETRY_INTERVAL).await;
                }
            }
        }
    }

    fn distribute(&self, socket: TcpStream, listen: Option<SocketAddr>, permit: Permit) {
        let worker = self.next_worker.get();
        self.next_worker.set((worker + 1) % self.workers.len());
        if worker == 0 {
            spawn_local(connection::serve(self.thread.clone(), socket, listen, permit));
        } else if let Ok(socket) = socket.into_std() {
            _ = self.workers[worker].send(Accepted { socket, listen, permit });
        }
    }
}

const RETRY_INTERVAL: Duration = Duration::from_millis(50);

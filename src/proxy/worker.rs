//! The traffic threads, and the tick on which each watches its connections and requests.
//!
//! Objectives and the timeouts of an open exchange are checked on the tick, so a chunk never
//! resets a timer.

use std::cell::RefCell;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tokio::runtime::{Builder, LocalOptions};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::task::spawn_local;
use tokio::time::{MissedTickBehavior, interval, sleep};

use super::accept::{Accepted, Acceptor, Listener, WorkerSender};
use super::client::Client;
use super::exchange::{Exchange, RequestBody};
use super::listing::{Lister, Queries};
use super::local::Registry;
use super::observe::Observation;
use super::websocket::WebSocket;
use super::{Proxy, Stage};
use crate::base::pause;
use crate::export::metrics::{OpenRequests, TICK};
use crate::meter::Ending;
use crate::meter::lifecycle::Event;
use crate::meter::record::ErrorCode;
use crate::net::upstream::Pool;
use crate::net::watch_wall_clock;

/// The running traffic threads.
pub struct Workers {
    pub lister: Lister,
    proxy: Arc<Proxy>,
    threads: Vec<JoinHandle<()>>,
}

impl Workers {
    /// Starts the configured number of threads. The first also accepts.
    pub fn spawn(proxy: Arc<Proxy>, listeners: Vec<Listener>) -> io::Result<Self> {
        let channels = (0..proxy.loaded().config.threads).map(|_| unbounded_channel());
        let (senders, inboxes): (Vec<_>, Vec<_>) = channels.unzip();
        let mut accepting = Some((listeners, senders));
        let mut threads = Vec::new();
        let mut lister = Lister::default();
        for (index, inbox) in inboxes.into_iter().enumerate() {
            let proxy = proxy.clone();
            let accepting = accepting.take();
            let queries = lister.add_thread();
            threads.push(spawn_thread(index, move || {
                Worker { index, state: ThreadState::new(proxy) }.run(accepting, inbox, queries)
            })?);
        }
        Ok(Self { lister, proxy, threads })
    }

    /// Aborts what is still open, and blocks until every request has been counted and logged.
    pub fn stop(self) {
        self.proxy.enter(Stage::Stopping);
        for thread in self.threads {
            _ = thread.join();
        }
        self.proxy.metrics.threads_ended();
        self.proxy.recorder.flush();
    }
}

/// Runs a future on a new thread with a runtime of its own. Returns once that runtime is up.
fn spawn_thread<F: Future>(
    index: usize,
    work: impl FnOnce() -> F + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    let (report_error, startup_error) = mpsc::channel();
    let thread = thread::Builder::new().name(format!("traffic-{index}")).spawn(move || {
        let runtime =
            Builder::new_current_thread().enable_all().build_local(LocalOptions::default());
        let runtime = match runtime {
            Ok(runtime) => runtime,
            Err(error) => {
                _ = report_error.send(error);
                return;
            }
        };
        watch_wall_clock();
        drop(report_error);
        if catch_unwind(AssertUnwindSafe(|| runtime.block_on(work()))).is_err() {
            // A process that lived on without this thread would not be restarted.
            crate::base::diagnostics::fatal("a traffic thread failed; please report it");
            std::process::exit(1);
        }
        // A name that is still being resolved must not hold up the exit.
        runtime.shutdown_background();
    })?;
    match startup_error.recv() {
        Ok(error) => Err(error),
        Err(mpsc::RecvError) => Ok(thread),
    }
}

/// What each traffic thread has to itself.
pub(super) struct ThreadState {
    pub(super) proxy: Arc<Proxy>,
    pub(super) clients: Registry<Client>,
    pub(super) exchanges: Registry<Exchange>,
    pub(super) websockets: Registry<WebSocket>,
    /// The metered requests of both the exchanges and the WebSockets.
    pub(super) requests: Registry<RefCell<Observation>>,
    pub(super) pool: Pool<RequestBody>,
}

impl ThreadState {
    fn new(proxy: Arc<Proxy>) -> Rc<Self> {
        Rc::new(Self {
            clients: Registry::new(),
            exchanges: Registry::new(),
            websockets: Registry::new(),
            requests: Registry::new(),
            pool: Pool::new(proxy.limiter.upstream_sockets()),
            proxy,
        })
    }
}

struct Worker {
    index: usize,
    state: Rc<ThreadState>,
}

impl Worker {
    async fn run(
        self,
        accepting: Option<(Vec<Listener>, Vec<WorkerSender>)>,
        mut inbox: UnboundedReceiver<Accepted>,
        queries: Queries,
    ) {
        if let Some((listeners, workers)) = accepting {
            Acceptor::spawn(self.state.clone(), listeners, workers);
        }
        let metrics = self.state.proxy.metrics.clone();
        spawn_local(pause::watch(move |length| metrics.count_pause(length)));
        let state = self.state.clone();
        spawn_local(async move { state.pool.give_back_on_demand().await });
        let state = self.state.clone();
        spawn_local(async move { queries.answer(&state).await });
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                due = ticks.tick() => self.tick(due.into_std()).await,
                Some(accepted) = inbox.recv() => accepted.serve(&self.state),
                () = self.state.proxy.reaches(Stage::Stopping) => break,
            }
        }
        self.stop().await;
    }

    async fn tick(&self, due: Instant) {
        let ThreadState { proxy, exchanges, requests, pool, .. } = &*self.state;
        let began = Instant::now();
        watch_wall_clock();
        proxy.recorder.make_room(proxy.limiter.open_requests());
        let visiting = exchanges.visit(|exchanges| {
            let now = Instant::now();
            for exchange in exchanges {
                exchange.tick(now);
            }
        });
        visiting.await;
        let mut open = OpenRequests::default();
        let visiting = requests.visit(|requests| {
            let now = Instant::now();
            let mut batch = proxy.metrics.batch(now);
            for request in requests {
                request.borrow_mut().tick(now, &mut batch, &mut open);
            }
        });
        visiting.await;
        self.tick_clients().await;
        pool.sweep(began);
        proxy.metrics.record_tick(self.index, due, began, open);
    }

    async fn tick_clients(&self) {
        let is_draining = self.state.proxy.has_reached(Stage::Draining);
        let visiting = self.state.clients.visit(|clients| {
            let now = Instant::now();
            for client in clients {
                client.tick(now, is_draining, self.state.proxy.limiter.idle());
            }
        });
        visiting.await;
    }

    async fn stop(&self) {
        let proxy = &self.state.proxy;
        proxy.recorder.make_room(proxy.limiter.open_requests());
        let began = Instant::now();
        while !self.state.clients.is_empty() && began.elapsed() < ABORT_TIMEOUT {
            self.tell_exchanges(Event::Shutdown).await;
            self.shut_down_websockets().await;
            let closing = self.state.clients.visit(|clients| {
                for client in clients {
                    client.close_signal().fire();
                }
            });
            closing.await;
            sleep(Duration::from_millis(10)).await;
        }
        self.shut_down_websockets().await;
        while !self.state.exchanges.is_empty() {
            self.tell_exchanges(Event::Close(Ending::Failed(ErrorCode::ShuttingDown))).await;
            self.tell_exchanges(Event::StopDiscarding).await;
        }
    }

    async fn shut_down_websockets(&self) {
        let visiting = self.state.websockets.visit(|websockets| {
            for websocket in websockets {
                websocket.shut_down();
            }
        });
        visiting.await;
    }

    async fn tell_exchanges(&self, event: Event) {
        let visiting = self.state.exchanges.visit(|exchanges| {
            for exchange in exchanges {
                exchange.handle(event);
            }
        });
        visiting.await;
    }
}

/// How long the 503s and last bytes of aborted requests get to reach their clients.
const ABORT_TIMEOUT: Duration = Duration::from_millis(250);

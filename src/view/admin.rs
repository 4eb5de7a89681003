//! The admin port: metrics, health, lists of requests and the status page. It has a thread apart
//! from traffic.

mod documents;
mod history;
mod lists;
mod status;
mod yielding;

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use enum_map::EnumMap;
use hyper::body::Incoming;
use hyper::header::{
    ACCEPT, ALLOW, CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, HeaderValue,
    X_CONTENT_TYPE_OPTIONS,
};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use jiff::Timestamp;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::{MissedTickBehavior, interval, sleep};

use crate::export::RecentMisses;
use crate::export::metrics::{self, Format, Metrics};
use crate::net::{self, Spares};
use crate::proxy::{Lister, Listing, Proxy};
use documents::{Documents, Latest, Reader};
use history::History;
use lists::ListingCache;
use yielding::YieldingBuffer;

/// The server on the admin port.
pub struct Admin {
    proxy: Arc<Proxy>,
    metrics: Arc<Metrics>,
    open: ListingCache,
    misses: RecentMisses,
    is_ready: AtomicBool,
    history: Mutex<History>,
    spares: Mutex<Spares>,
    documents: Documents,
    latest_page: Latest,
    latest_scrapes: EnumMap<Format, Latest>,
    json_turn: tokio::sync::Mutex<()>,
}

impl Admin {
    pub fn new(
        proxy: Arc<Proxy>,
        metrics: Arc<Metrics>,
        lister: Lister,
        misses: RecentMisses,
    ) -> Arc<Self> {
        Arc::new(Self {
            proxy,
            metrics,
            open: ListingCache::new(lister),
            misses,
            is_ready: AtomicBool::new(true),
            history: Mutex::default(),
            spares: Mutex::new(Spares::new(SPARES)),
            documents: Documents::default(),
            latest_page: Latest::default(),
            latest_scrapes: EnumMap::default(),
            json_turn: Default::default(),
        })
    }

    /// Makes `/readyz` fail from now on.
    pub fn set_unready(&self) {
        self.is_ready.store(false, Relaxed);
    }

    pub async fn serve(self: Arc<Self>, listener: TcpListener) {
        let mut connections = VecDeque::<JoinHandle<()>>::new();
        tokio::spawn(self.clone().tick());
        loop {
            let accepted = listener.accept().await.ok().map(|(socket, _)| socket);
            let Some(socket) = accepted.or_else(|| self.accept_with_spare(&listener)) else {
                sleep(Duration::from_millis(50)).await;
                continue;
            };
            connections.push_back(tokio::spawn(self.clone().connection(socket)));
            // The oldest makes room, so that idle connections cannot lock a probe out.
            connections.retain(|connection| !connection.is_finished());
            if connections.len() > MAX_CONNECTIONS
                && let Some(oldest) = connections.pop_front()
            {
                oldest.abort();
            }
        }
    }

    async fn tick(self: Arc<Self>) {
        let mut ticks = interval(history::INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            self.history().sample(&self.metrics.snapshot(Instant::now()));
            self.documents.sweep(Instant::now());
            self.open.sweep(Instant::now());
        }
    }

    fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn accept_with_spare(&self, listener: &TcpListener) -> Option<TcpStream> {
        if !self.spares().release_one() {
            return None;
        }
        let accepted = listener.poll_accept(&mut Context::from_waker(Waker::noop()));
        self.spares().refill();
        match accepted {
            Poll::Ready(Ok((socket, _))) => Some(socket),
            _ => None,
        }
    }

    fn spares(&self) -> MutexGuard<'_, Spares> {
        self.spares.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn connection(self: Arc<Self>, socket: TcpStream) {
        net::limit_unsent(&socket);
        let admin = &*self;
        let service =
            service_fn(
                move |request| async move { Ok::<_, Infallible>(admin.answer(request).await) },
            );
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_buf_size(32 << 10);
        _ = builder.serve_connection(TokioIo::new(socket), service).await;
        self.spares().refill();
    }

    async fn answer(&self, request: Request<Incoming>) -> Response<Reader> {
        if !matches!(*request.method(), Method::GET | Method::HEAD) {
            let mut response = plain(
                StatusCode::METHOD_NOT_ALLOWED,
                "This is the admin port; send traffic to --listen.",
            );
            response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
            return response;
        }
        let now = Instant::now();
        match request.uri().path() {
            "/" => {
                let open = self.open.get(status::MAX_ROWS).await;
                let page = self.documents.get(&self.latest_page, || self.page(&open)).await;
                respond(StatusCode::OK, "text/html; charset=utf-8", page)
            }
            "/status.css" => respond(StatusCode::OK, "text/css", Reader::short(status::style())),
            "/status.js" => {
                respond(StatusCode::OK, "text/javascript", Reader::short(status::SCRIPT))
            }
            "/metrics" => {
                let accept = request.headers().get_all(ACCEPT).iter().flat_map(HeaderValue::to_str);
                let format = Format::negotiate(accept, self.metrics.layout().has_native_histograms);
                let latest = &self.latest_scrapes[format];
                let scrape = self.documents.get(latest, || self.scrape(format)).await;
                respond(StatusCode::OK, format.content_type(), scrape)
            }
            "/api/requests" => match lists::limit(request.uri().query()) {
                Ok(limit) => {
                    self.json(async { lists::requests_json(&*self.open.get(limit).await, limit) })
                        .await
                }
                Err(problem) => plain(StatusCode::BAD_REQUEST, problem),
            },
            "/api/misses" => match lists::limit(request.uri().query()) {
                Ok(limit) => {
                    self.json(async { lists::misses_json(&self.misses.newest_first(), limit) })
                        .await
                }
                Err(problem) => plain(StatusCode::BAD_REQUEST, problem),
            },
            "/healthz" if self.metrics.is_responsive(now) => plain(StatusCode::OK, "ok"),
            "/healthz" => plain(StatusCode::SERVICE_UNAVAILABLE, "A traffic thread is stuck."),
            "/readyz" if self.is_ready.load(Relaxed) => plain(StatusCode::OK, "ok"),
            "/readyz" => plain(StatusCode::SERVICE_UNAVAILABLE, "Shutting down."),
            _ => plain(
                StatusCode::NOT_FOUND,
                "The admin port has /, /metrics, /api/requests, /api/misses, /healthz and /readyz.",
            ),
        }
    }

    async fn json(&self, render: impl Future<Output = Vec<u8>>) -> Response<Reader> {
        // Readers share no document, since each has its own limit. They still take turns, so that
        // only one document at a time waits for room.
        let _turn = self.json_turn.lock().await;
        let bytes = render.await;
        let body = self.documents.get(&Latest::default(), || bytes).await;
        respond(StatusCode::OK, "application/json", body)
    }

    fn page(&self, open: &Listing) -> String {
        let snapshot = self.metrics.snapshot(Instant::now());
        status::render(&status::Sources {
            snapshot: &snapshot,
            history: &self.history(),
            config: &self.proxy.loaded().config,
            open,
            misses: &self.misses.newest_first(),
            now: Timestamp::now(),
        })
    }

    fn scrape(&self, format: Format) -> Vec<u8> {
        let snapshot = self.metrics.snapshot(Instant::now());
        let mut out = YieldingBuffer::new();
        let config = &self.proxy.loaded().config;
        metrics::expose(&mut out, format, &snapshot, config, self.proxy.connections())
            .expect("writing to memory cannot fail");
        out.into_bytes()
    }
}

fn plain(status: StatusCode, line: &str) -> Response<Reader> {
    respond(status, "text/plain; charset=utf-8", Reader::short(format!("{line}\n")))
}

fn respond(status: StatusCode, content_type: &'static str, body: Reader) -> Response<Reader> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    for (name, value) in [
        (CONTENT_TYPE, content_type),
        (CACHE_CONTROL, "no-store"),
        (CONTENT_SECURITY_POLICY, status::POLICY),
        // Without this, /metrics, which holds clients' text, could be taken for a script of this origin.
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

const MAX_CONNECTIONS: usize = 64;
const SPARES: usize = 4;
const IDLE_TIMEOUT: Duration = Duration::from_secs(90);

//! The admin port: metrics, health, lists of requests and the status page. It has a thread apart
//! from traffic.

mod diagnosis;
mod documents;
mod history;
mod lists;
mod status;

use std::collections::{HashSet, VecDeque};
use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use bytes::Bytes;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::header::{
    ACCEPT, ALLOW, CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, HeaderValue, USER_AGENT,
    X_CONTENT_TYPE_OPTIONS,
};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{HeaderMap, Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use jiff::Timestamp;
use percent_encoding::percent_decode_str;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::{MissedTickBehavior, interval, sleep};
use tokio_util::sync::CancellationToken;
use tracing::warn;

use crate::analysis::diagnosis::Incident;
use crate::base::queue::in_background;
use crate::export::Recent;
use crate::export::metrics::{self, Format, Metrics, Scraper};
use crate::meter::record::Fault;
use crate::net;
use crate::proxy::discovery::Gap;
use crate::proxy::{Lister, Proxy};
use diagnosis::{Diagnoser, Diagnosis, Health};
use documents::{Documents, write_politely};
use history::History;
use lists::ListingCache;

/// The server on the admin port.
pub struct Admin {
    proxy: Arc<Proxy>,
    metrics: Arc<Metrics>,
    open: ListingCache,
    recent: Recent,
    is_ready: AtomicBool,
    history: Mutex<History>,
    diagnosis: ArcSwap<Diagnosis>,
    pages: Documents<()>,
    scrapes: Documents<Format>,
    lists: Documents<(List, usize)>,
}

#[derive(Clone, Copy, PartialEq)]
enum List {
    Requests,
    Misses,
}

impl Admin {
    pub fn new(
        proxy: Arc<Proxy>,
        metrics: Arc<Metrics>,
        lister: Lister,
        recent: Recent,
    ) -> Arc<Self> {
        let diagnosis = Diagnosis::healthy(&proxy.loaded().config);
        Arc::new(Self {
            proxy,
            metrics,
            open: ListingCache::new(lister),
            recent,
            is_ready: AtomicBool::new(true),
            history: Mutex::default(),
            diagnosis: ArcSwap::from_pointee(diagnosis),
            pages: Documents::default(),
            scrapes: Documents::default(),
            lists: Documents::default(),
        })
    }

    /// Makes `/readyz` fail from now on.
    pub fn set_unready(&self) {
        self.is_ready.store(false, Relaxed);
    }

    pub async fn serve(self: Arc<Self>, listener: TcpListener) {
        let mut connections = VecDeque::<JoinHandle<()>>::new();
        tokio::spawn(self.clone().tick());
        tokio::spawn(self.clone().diagnose());
        loop {
            let Ok((socket, peer)) = listener.accept().await else {
                sleep(Duration::from_millis(50)).await;
                continue;
            };
            connections.push_back(tokio::spawn(self.clone().connection(socket, peer.ip())));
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
            let unrouted = self.proxy.connections().unrouted;
            self.history().sample(&self.metrics.snapshot(Instant::now()), unrouted);
            self.open.sweep(Instant::now());
        }
    }

    async fn diagnose(self: Arc<Self>) {
        let mut diagnoser = Diagnoser::new(Instant::now());
        let mut warned = HashSet::new();
        let mut ticks = interval(diagnosis::INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            diagnoser.add(self.recent.take(), Instant::now());
            let is_needed = diagnoser.is_needed(self.history().troubled(), Instant::now());
            let open =
                if is_needed { self.open.get(diagnosis::MAX_OPEN).await } else { Arc::default() };
            let (loaded, now, wall) = (self.proxy.loaded(), Instant::now(), Timestamp::now());
            let look =
                move || (diagnoser.diagnose(&open.requests, &loaded.config, now, wall), diagnoser);
            let looked =
                if is_needed { spawn_blocking(|| in_background(look)).await } else { Ok(look()) };
            let diagnosis;
            (diagnosis, diagnoser) = looked.unwrap_or_else(|_| {
                self.metrics.count_fault(Fault::Panic);
                (Diagnosis::healthy(&self.proxy.loaded().config), Diagnoser::new(Instant::now()))
            });
            diagnosis.publish(&self.metrics);
            for Health { name, has_estimates, .. } in &diagnosis.upstreams {
                if *has_estimates && warned.insert(name.clone()) {
                    self.warn_of_estimates(name);
                }
            }
            self.diagnosis.store(diagnosis.into());
        }
    }

    fn warn_of_estimates(&self, upstream: &str) {
        let loaded = self.proxy.loaded();
        let server = loaded.servers().iter().find(|it| *it.endpoint.config.name == *upstream);
        if let Some(advice) = server.and_then(|server| server.known().advice(Gap::ExactCounts)) {
            warn!("upstream {upstream:?}: {advice}");
        }
    }

    /// The present incident of each upstream that has one.
    pub fn incidents(&self) -> Vec<Incident> {
        self.diagnosis.load().upstreams.iter().filter_map(|it| it.incident.clone()).collect()
    }

    fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn connection(self: Arc<Self>, socket: TcpStream, address: IpAddr) {
        net::limit_unsent(&socket);
        let reader = &Reader { address, close: CancellationToken::new(), scraper: OnceLock::new() };
        let admin = &*self;
        let service = service_fn(move |request| async move {
            Ok::<_, Infallible>(admin.answer(request, reader).await)
        });
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_buf_size(32 << 10);
        let served = builder.serve_connection(TokioIo::new(socket), service);
        reader.close.run_until_cancelled(served).await;
    }

    async fn answer(&self, request: Request<Incoming>, reader: &Reader) -> Answer {
        if !matches!(*request.method(), Method::GET | Method::HEAD) {
            let mut response = plain(
                StatusCode::METHOD_NOT_ALLOWED,
                "This is the admin port; send traffic to --listen.",
            );
            response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
            return response;
        }
        match request.uri().path() {
            "/" => {
                let page = self.pages.get(Some(()), &reader.close, self.page()).await;
                respond(StatusCode::OK, "text/html; charset=utf-8", page)
            }
            "/status.css" => respond(StatusCode::OK, "text/css", status::style()),
            "/status.js" => respond(StatusCode::OK, "text/javascript", status::SCRIPT),
            "/metrics" => self.scrape(&request, reader).await,
            "/api/requests" => self.list(List::Requests, request.uri().query(), reader).await,
            "/api/misses" => self.list(List::Misses, request.uri().query(), reader).await,
            "/api/diagnosis" => respond(
                StatusCode::OK,
                "application/json",
                lists::json_line(&**self.diagnosis.load()),
            ),
            "/healthz/upstream" => self.upstream_health(request.uri().query()),
            "/healthz" if self.metrics.is_responsive(Instant::now()) => plain(StatusCode::OK, "ok"),
            "/healthz" => plain(StatusCode::SERVICE_UNAVAILABLE, "A traffic thread is stuck."),
            "/readyz" if self.is_ready.load(Relaxed) => plain(StatusCode::OK, "ok"),
            "/readyz" => plain(StatusCode::SERVICE_UNAVAILABLE, "Shutting down."),
            _ => plain(
                StatusCode::NOT_FOUND,
                "The admin port has /, /metrics, /api/requests, /api/misses, /api/diagnosis, \
                 /healthz, /healthz/upstream and /readyz.",
            ),
        }
    }

    /// Goes by all upstreams, or by the one that the query names.
    fn upstream_health(&self, query: Option<&str>) -> Answer {
        let name =
            lists::parameter(query, "name").map(|it| percent_decode_str(it).decode_utf8_lossy());
        let is_meant = |upstream: &str| name.as_ref().is_none_or(|name| name == upstream);
        if !self.proxy.loaded().config.upstreams.iter().any(|it| is_meant(&it.name)) {
            return plain(StatusCode::NOT_FOUND, "No upstream has that name.");
        }
        match self.diagnosis.load().upstreams.iter().find(|it| it.is_hung && is_meant(&it.name)) {
            Some(hung) => {
                plain(StatusCode::SERVICE_UNAVAILABLE, &format!("Upstream {} hangs.", hung.name))
            }
            None => plain(StatusCode::OK, "ok"),
        }
    }

    async fn page(&self) -> Vec<u8> {
        let open = self.open.get(status::MAX_ROWS).await;
        let snapshot = self.metrics.snapshot(Instant::now());
        let loaded = self.proxy.loaded();
        let page = status::render(&status::Sources {
            snapshot: &snapshot,
            history: &self.history(),
            config: &loaded.config,
            diagnosis: &self.diagnosis.load(),
            servers: &Vec::from_iter(loaded.servers().iter().map(|server| server.known())),
            is_draining: self.proxy.is_draining() || !self.is_ready.load(Relaxed),
            open: &open,
            misses: &lists::public_misses(&self.recent),
            now: Timestamp::now(),
        });
        page.into_bytes()
    }

    async fn scrape(&self, request: &Request<Incoming>, reader: &Reader) -> Answer {
        let accept = request.headers().get_all(ACCEPT).iter().flat_map(HeaderValue::to_str);
        let format = Format::negotiate(accept, self.metrics.layout().has_native_histograms);
        let scraper = (request.method() == Method::GET).then(|| reader.scraper(request.headers()));
        let scraper = scraper.flatten();
        let render = async {
            let snapshot = match scraper {
                Some(scraper) => self.metrics.scrape(scraper, Instant::now()),
                None => self.metrics.snapshot(Instant::now()),
            };
            let (config, connections) = (&self.proxy.loaded().config, self.proxy.connections());
            write_politely(|out| metrics::expose(out, format, &snapshot, config, connections))
        };
        let key = scraper.is_none().then_some(format);
        let scrape = self.scrapes.get(key, &reader.close, render).await;
        respond(StatusCode::OK, format.content_type(), scrape)
    }

    async fn list(&self, list: List, query: Option<&str>, reader: &Reader) -> Answer {
        let limit = match lists::limit(query) {
            Ok(limit) => limit,
            Err(problem) => return plain(StatusCode::BAD_REQUEST, problem),
        };
        let render = async {
            match list {
                List::Requests => lists::requests_json(&*self.open.get(limit).await, limit),
                List::Misses => lists::misses_json(&lists::public_misses(&self.recent), limit),
            }
        };
        let json = self.lists.get(Some((list, limit)), &reader.close, render).await;
        respond(StatusCode::OK, "application/json", json)
    }
}

/// The other end of one connection.
struct Reader {
    address: IpAddr,
    close: CancellationToken,
    scraper: OnceLock<Scraper>,
}

impl Reader {
    /// Returns `None` unless the request says that it is from Prometheus. Agents that scrape in its
    /// place have other names, but send its timeout.
    fn scraper(&self, headers: &HeaderMap) -> Option<&Scraper> {
        let agent = headers.get(USER_AGENT).and_then(|it| it.to_str().ok()).unwrap_or_default();
        (agent.starts_with("Prometheus") || headers.contains_key(SCRAPE_TIMEOUT))
            .then(|| self.scraper.get_or_init(|| Scraper::new(self.address, agent)))
    }
}

type Answer = Response<Full<Bytes>>;

fn plain(status: StatusCode, line: &str) -> Answer {
    respond(status, "text/plain; charset=utf-8", format!("{line}\n"))
}

fn respond(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Answer {
    let mut response = Response::new(Full::new(body.into()));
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

const SCRAPE_TIMEOUT: &str = "x-prometheus-scrape-timeout-seconds";
const MAX_CONNECTIONS: usize = 64;
const IDLE_TIMEOUT: Duration = Duration::from_secs(90);

//! The limits on connections and open requests, and the one budget of file descriptors.
//!
//! A reserve is kept back. Of the rest, clients get at most half, and the connections to upstreams
//! get what is left, whether they are busy or idle. So traffic never takes the last descriptor.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::oneshot;
use tracing::warn;

use crate::base::counter::{SharedCounter, SharedGuard};
use crate::config::Limits;
use crate::export::metrics::ConnectionCounts;
use crate::net::upstream::SocketBudget;

/// The configured limits, lowered to what the process's file descriptors allow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct EffectiveLimits {
    pub(super) connections: usize,
    /// Connections beyond that limit, which stay open only to get their 503.
    refusals: usize,
    upstream_sockets: usize,
    /// Requests have their own limit, because one connection can carry many.
    requests: usize,
    /// The part of those that may come over HTTP, where each can need a socket to its upstream.
    http_requests: usize,
}

impl EffectiveLimits {
    pub(super) fn new(max_connections: usize) -> Self {
        Self::within(max_connections, getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX))
    }

    fn within(max_connections: usize, descriptors: u64) -> Self {
        let descriptors = usize::try_from(descriptors).unwrap_or(usize::MAX);
        // These are kept back for refusals, the admin port, the runtimes and files.
        let reserve = (descriptors / 4).clamp(40, 256);
        let for_traffic = descriptors.saturating_sub(reserve).max(2);
        let connections = max_connections.min(for_traffic / 2);
        let requests = max_connections.max(Limits::DEFAULT_MAX_CONNECTIONS);
        Self {
            connections,
            refusals: reserve / 4,
            upstream_sockets: for_traffic - connections,
            requests,
            http_requests: requests.min(for_traffic / 2),
        }
    }
}

/// Takes all the descriptors that the process may have.
pub fn raise_descriptor_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // macOS has no hard limit, and refuses more than OPEN_MAX.
    _ = setrlimit(Resource::Nofile, Rlimit { current: maximum.or(Some(10_240)), maximum });
}

/// Counts the open connections and requests of all threads against the limits.
#[derive(Default)]
pub(super) struct Limiter {
    connections: SharedCounter,
    refusals: SharedCounter,
    upstream_sockets: Arc<SocketBudget>,
    http_requests: SharedCounter,
    websocket_requests: SharedCounter,
    refused_requests: SharedCounter,
    idle: IdleConnections,
    refused_total: AtomicU64,
    unrouted_total: AtomicU64,
}

impl Limiter {
    pub(super) fn new(limits: EffectiveLimits) -> Self {
        let limiter = Self::default();
        limiter.apply(limits);
        limiter
    }

    pub(super) fn apply(&self, limits: EffectiveLimits) {
        self.upstream_sockets.set_limit(limits.upstream_sockets);
    }

    pub(super) fn upstream_sockets(&self) -> Arc<SocketBudget> {
        self.upstream_sockets.clone()
    }

    pub(super) fn idle(&self) -> &IdleConnections {
        &self.idle
    }

    /// While this is false, new connections wait in the kernel's queue.
    pub(super) fn can_accept(&self, limits: EffectiveLimits) -> bool {
        // A connection that is closing to make room uses up the reserve, as a refused one does.
        let open = self.connections.get();
        open < limits.connections
            || open - limits.connections + self.refusals.get() < limits.refusals
    }

    /// Counts a new connection. Only the accepting thread calls this, after [`Self::can_accept`].
    pub(super) fn admit_connection(&self, limits: EffectiveLimits) -> Permit {
        if self.connections.get() < limits.connections || self.idle.evict_oldest(Instant::now()) {
            return Permit::granted(self.connections.increment());
        }
        count_and_warn(
            &self.refused_total,
            "connections were beyond the limit and got a 503; raise max_connections",
        );
        Permit::refused(self.refusals.increment())
    }

    pub(super) fn admit_request(&self, limits: EffectiveLimits) -> Permit {
        let left = limits.requests.saturating_sub(self.websocket_requests.get());
        match self.http_requests.increment_below(limits.http_requests.min(left)) {
            Some(counted) => Permit::granted(counted),
            None => Permit::refused(self.refused_requests.increment()),
        }
    }

    /// A request on a WebSocket passes even if it is not admitted, and is then not metered. So these
    /// leave a tenth of the limit to HTTP, where a request that is not admitted fails.
    pub(super) fn admit_websocket_request(&self, limits: EffectiveLimits) -> Option<SharedGuard> {
        let taken = self.http_requests.get() + limits.requests / 10;
        self.websocket_requests.increment_below(limits.requests.saturating_sub(taken))
    }

    pub(super) fn open_requests(&self) -> usize {
        self.http_requests.get() + self.websocket_requests.get() + self.refused_requests.get()
    }

    pub(super) fn count_unrouted(&self) {
        count_and_warn(
            &self.unrouted_total,
            "requests matched no upstream and got a 502; check host and path_prefix",
        );
    }

    pub(super) fn is_empty(&self) -> bool {
        self.connections.get() + self.refusals.get() + self.open_requests() == 0
    }

    pub(super) fn connections(&self, limits: EffectiveLimits) -> ConnectionCounts {
        ConnectionCounts {
            open: self.connections.get(),
            limit: limits.connections,
            refused: self.refused_total.load(SeqCst),
            unrouted: self.unrouted_total.load(SeqCst),
        }
    }
}

/// Counts one connection or request as open, until it is dropped.
pub(super) struct Permit {
    _counted: SharedGuard,
    is_refused: bool,
}

impl Permit {
    fn granted(counted: SharedGuard) -> Self {
        Self { _counted: counted, is_refused: false }
    }

    fn refused(counted: SharedGuard) -> Self {
        Self { _counted: counted, is_refused: true }
    }

    /// Whether it came beyond the limit, and must get a 503.
    pub(super) fn is_refused(&self) -> bool {
        self.is_refused
    }
}

/// Warns at each power of ten, so that a flood stays a few lines.
fn count_and_warn(counter: &AtomicU64, what: &str) {
    let count = counter.fetch_add(1, SeqCst) + 1;
    if count == 10u64.pow(count.ilog10()) {
        warn!("{what} ({count} so far)");
    }
}

/// The connections that may be closed to make room, in the order in which they fell idle.
///
/// A connection is listed only after it has been idle for a while, so a busy one never takes this
/// lock. The limit on connections bounds the list.
#[derive(Clone, Default)]
pub(super) struct IdleConnections(Arc<Mutex<List>>);

#[derive(Default)]
struct List {
    entries: BTreeMap<Key, oneshot::Sender<()>>,
    next_id: u64,
}

/// When the connection fell idle, and a number that keeps equal times apart.
type Key = (Instant, u64);

impl IdleConnections {
    /// Lists a connection. The receiver gets a message if the connection must close.
    pub(super) fn insert(&self, since: Instant) -> (IdleEntry, oneshot::Receiver<()>) {
        let (evict, evicted) = oneshot::channel();
        let mut list = self.lock();
        let key = (since, list.next_id);
        list.next_id += 1;
        list.entries.insert(key, evict);
        (IdleEntry { list: self.clone(), key }, evicted)
    }

    /// Tells the longest-idle connection to close. Returns whether there was one.
    fn evict_oldest(&self, now: Instant) -> bool {
        let mut list = self.lock();
        while let Some(oldest) = list.entries.first_entry()
            && oldest.key().0 + MIN_IDLE <= now
        {
            if oldest.remove().send(()).is_ok() {
                return true;
            }
        }
        false
    }

    fn lock(&self) -> MutexGuard<'_, List> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Keeps a connection in [`IdleConnections`] until it is dropped.
pub(super) struct IdleEntry {
    list: IdleConnections,
    key: Key,
}

impl Drop for IdleEntry {
    fn drop(&mut self) {
        self.list.lock().entries.remove(&self.key);
    }
}

/// A client that was promised keep-alive may have its next request on the way. So no connection is
/// closed unannounced before it has been idle for this long.
pub(super) const MIN_IDLE: Duration = Duration::from_secs(1);

#[cfg(test)]
mod tests {
    use std::iter::from_fn;

    use super::*;

    #[test]
    fn a_stream_needs_two_descriptors_and_some_are_kept_back() {
        for (wanted, descriptors, connections, refusals, upstream_sockets, http_requests) in [
            (20_000, 50_256, 20_000, 64, 30_000, 20_000),
            (50_000, 200_256, 50_000, 64, 150_000, 50_000),
            (4, 50_256, 4, 64, 49_996, 20_000),
            (20_000, 1024, 384, 64, 384, 384),
            (20_000, 64, 12, 10, 12, 12),
            (20_000, 0, 1, 10, 1, 1),
        ] {
            let requests = wanted.max(20_000);
            assert_eq!(
                EffectiveLimits::within(wanted, descriptors),
                EffectiveLimits {
                    connections,
                    refusals,
                    upstream_sockets,
                    requests,
                    http_requests
                }
            );
        }
    }

    #[test]
    fn requests_on_websockets_share_the_limit_and_leave_room_for_http() {
        let limits = EffectiveLimits::within(20_000, u64::MAX);
        let limiter = Limiter::new(limits);
        let over_http = || Some(limiter.admit_request(limits)).filter(|it| !it.is_refused());
        let first: Vec<_> = from_fn(over_http).take(500).collect();
        let on_websockets: Vec<_> = from_fn(|| limiter.admit_websocket_request(limits)).collect();
        let last: Vec<_> = from_fn(over_http).collect();
        assert_eq!([first.len(), on_websockets.len(), last.len()], [500, 17_500, 2000]);
        drop((first, on_websockets, last));
        assert!(limiter.is_empty());
    }

    #[test]
    fn the_longest_idle_connection_goes_first_and_none_before_its_time() {
        let start = Instant::now();
        let at = |milliseconds| start + Duration::from_millis(milliseconds);
        let idle = IdleConnections::default();
        let [mut young, mut old, in_use_again] = [200, 100, 0].map(|since| idle.insert(at(since)));
        drop(in_use_again.0);
        assert!(!idle.evict_oldest(at(1099)));
        assert!(idle.evict_oldest(at(1200)));
        assert!(old.1.try_recv().is_ok() && young.1.try_recv().is_err());
        assert!(idle.evict_oldest(at(1200)) && !idle.evict_oldest(at(9000)));
    }
}

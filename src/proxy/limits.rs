//! The limits on connections and open requests, fitted to the available file descriptors.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::time::Instant;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing::warn;

use super::idle::IdleConnections;
use crate::config::Limits;
use crate::export::metrics::ConnectionCounts;

/// The configured limits, lowered to what the process's file descriptors allow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct EffectiveLimits {
    pub(super) connections: usize,
    /// Connections beyond that limit, which stay open only to get their 503.
    refusals: usize,
    /// Requests have their own limit, because one HTTP/2 client can need many upstream connections.
    requests: usize,
}

impl EffectiveLimits {
    pub(super) fn new(max_connections: usize) -> Self {
        Self::within(max_connections, getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX))
    }

    fn within(max_connections: usize, descriptors: u64) -> Self {
        let descriptors = usize::try_from(descriptors).unwrap_or(usize::MAX);
        // These are kept back for refusals, the admin port, the runtimes and files.
        let reserve = (descriptors / 4).clamp(40, 256);
        let streams = (descriptors.saturating_sub(reserve) / 2).max(1);
        Self {
            connections: max_connections.min(streams),
            refusals: reserve / 4,
            requests: max_connections.max(Limits::DEFAULT_MAX_CONNECTIONS).min(streams),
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
    requests: SharedCounter,
    refused_requests: SharedCounter,
    pub(super) idle: IdleConnections,
    refused_total: AtomicU64,
    unrouted_total: AtomicU64,
}

impl Limiter {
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
            return self.connections.admit();
        }
        count_and_warn(
            &self.refused_total,
            "connections were beyond the limit and got a 503; raise max_connections",
        );
        self.refusals.refuse()
    }

    pub(super) fn admit_request(&self, limits: EffectiveLimits) -> Permit {
        if self.requests.get() < limits.requests {
            self.requests.admit()
        } else {
            self.refused_requests.refuse()
        }
    }

    pub(super) fn count_unrouted(&self) {
        count_and_warn(
            &self.unrouted_total,
            "requests matched no upstream and got a 502; check host and path_prefix",
        );
    }

    pub(super) fn is_empty(&self) -> bool {
        let counters = [&self.connections, &self.refusals, &self.requests, &self.refused_requests];
        counters.iter().all(|counter| counter.get() == 0)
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
    count: Arc<AtomicUsize>,
    /// It came beyond the limit, and must get a 503.
    pub(super) is_refused: bool,
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.count.fetch_sub(1, SeqCst);
    }
}

#[derive(Default)]
struct SharedCounter(Arc<AtomicUsize>);

impl SharedCounter {
    fn get(&self) -> usize {
        self.0.load(SeqCst)
    }

    fn admit(&self) -> Permit {
        self.0.fetch_add(1, SeqCst);
        Permit { count: self.0.clone(), is_refused: false }
    }

    fn refuse(&self) -> Permit {
        self.0.fetch_add(1, SeqCst);
        Permit { count: self.0.clone(), is_refused: true }
    }
}

/// Warns at each power of ten, so that a flood stays a few lines.
fn count_and_warn(counter: &AtomicU64, what: &str) {
    let count = counter.fetch_add(1, SeqCst) + 1;
    if count == 10u64.pow(count.ilog10()) {
        warn!("{what} ({count} so far)");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_needs_two_descriptors_and_some_are_kept_back() {
        for (wanted, descriptors, connections, refusals, requests) in [
            (20_000, 1 << 20, 20_000, 64, 20_000),
            (50_000, u64::MAX, 50_000, 64, 50_000),
            (4, 1 << 20, 4, 64, 20_000),
            (20_000, 1024, 384, 64, 384),
            (20_000, 64, 12, 10, 12),
            (20_000, 0, 1, 10, 1),
        ] {
            assert_eq!(
                EffectiveLimits::within(wanted, descriptors),
                EffectiveLimits { connections, refusals, requests }
            );
        }
    }
}

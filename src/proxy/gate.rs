//! The limits on connections and open requests, fitted to the file descriptors that there are.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing::warn;

use crate::config::Limits;
use crate::metrics::Connections;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Room {
    pub connections: usize,
    /// Connections beyond those, which stay only for their 503.
    pub refusals: usize,
    /// Each may need a connection upstream, and over HTTP/2 a client can have many.
    pub requests: usize,
}

impl Room {
    pub(super) fn new(max_connections: usize) -> Self {
        Self::within(max_connections, getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX))
    }

    fn within(max_connections: usize, descriptors: u64) -> Self {
        let descriptors = usize::try_from(descriptors).unwrap_or(usize::MAX);
        // For refusals, the admin port, the runtimes and the files.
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

#[derive(Default)]
pub(super) struct Gate {
    connections: Count,
    refusals: Count,
    requests: Count,
    refused: AtomicU64,
    unrouted: AtomicU64,
}

/// A connection's place, among those served or those refused.
pub(super) struct Admission {
    pub(super) is_refused: bool,
    _permit: Permit,
}

impl Gate {
    /// While there is none, connections wait in the kernel's queue.
    pub(super) fn has_room(&self, room: Room) -> bool {
        self.connections.get() < room.connections || self.refusals.get() < room.refusals
    }

    /// For the one thread that accepts, after [`Self::has_room`].
    pub(super) fn admit(&self, room: Room) -> Admission {
        let is_refused = self.connections.get() >= room.connections;
        if is_refused {
            count_and_warn(
                &self.refused,
                "connections were beyond the limit and got a 503; raise max_connections",
            );
        }
        let count = if is_refused { &self.refusals } else { &self.connections };
        Admission { is_refused, _permit: count.take().0 }
    }

    /// A request's permit, and whether there is room to forward it.
    pub(super) fn request(&self, room: Room) -> (Permit, bool) {
        let (permit, others) = self.requests.take();
        (permit, others < room.requests)
    }

    pub(super) fn count_unrouted(&self) {
        count_and_warn(
            &self.unrouted,
            "requests matched no upstream and got a 502; check host and path_prefix",
        );
    }

    pub(super) fn is_empty(&self) -> bool {
        self.connections.get() + self.refusals.get() + self.requests.get() == 0
    }

    pub(super) fn connections(&self, room: Room) -> Connections {
        Connections {
            open: self.connections.get(),
            limit: room.connections,
            refused: self.refused.load(SeqCst),
            unrouted: self.unrouted.load(SeqCst),
        }
    }
}

/// Warns at each power of ten, so that a flood stays a few lines.
fn count_and_warn(counter: &AtomicU64, what: &str) {
    let count = counter.fetch_add(1, SeqCst) + 1;
    if count == 10u64.pow(count.ilog10()) {
        warn!("{what} ({count} so far)");
    }
}

#[derive(Default)]
struct Count(Arc<AtomicUsize>);

impl Count {
    fn get(&self) -> usize {
        self.0.load(SeqCst)
    }

    /// A permit, and how many others there are.
    fn take(&self) -> (Permit, usize) {
        (Permit(self.0.clone()), self.0.fetch_add(1, SeqCst))
    }
}

pub(super) struct Permit(Arc<AtomicUsize>);

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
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
            assert_eq!(Room::within(wanted, descriptors), Room { connections, refusals, requests });
        }
    }
}

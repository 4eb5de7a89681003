//! Lists the open requests of all traffic threads for the admin port.
//!
//! A thread does nothing for this until it is asked. Then it works in short turns, between which
//! traffic passes, and copies only its oldest requests.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use tokio::sync::{mpsc, oneshot};
use tokio::task::yield_now;
use tokio::time::timeout_at;

use super::observe::OpenRequest;
use super::worker::ThreadState;

/// The oldest open requests.
#[derive(Debug, Default)]
pub struct Listing {
    /// How many requests are open, listed or not.
    pub total: usize,
    /// The oldest is first.
    pub requests: Vec<OpenRequest>,
    /// How many threads gave no answer in time. Their requests are missing, from the total too.
    pub unresponsive_threads: usize,
}

/// A handle through which the admin port asks the traffic threads.
#[derive(Clone, Default)]
pub struct Lister(Vec<mpsc::Sender<Query>>);

/// One thread's end of a [`Lister`].
pub(super) struct Queries(mpsc::Receiver<Query>);

struct Query {
    limit: usize,
    /// All threads give their ages as of this time, so that their lists can be merged.
    asked: Instant,
    reply: oneshot::Sender<Listing>,
}

impl Lister {
    pub(super) fn add_thread(&mut self) -> Queries {
        let (sender, receiver) = mpsc::channel(1);
        self.0.push(sender);
        Queries(receiver)
    }

    /// Lists at most `limit` requests. Only one call at a time may run.
    pub async fn list(&self, limit: usize) -> Listing {
        let asked = Instant::now();
        let mut listing = Listing::default();
        let mut replies = Vec::new();
        for thread in &self.0 {
            let (reply, receiver) = oneshot::channel();
            match thread.try_send(Query { limit, asked, reply }) {
                Ok(()) => replies.push(receiver),
                Err(mpsc::error::TrySendError::Full(_)) => listing.unresponsive_threads += 1,
                // A thread that has ended has no requests.
                Err(mpsc::error::TrySendError::Closed(_)) => {}
            }
        }
        for reply in replies {
            match timeout_at((asked + PATIENCE).into(), reply).await {
                Ok(part) => listing.merge(part.unwrap_or_default(), limit),
                Err(_) => listing.unresponsive_threads += 1,
            }
        }
        listing
    }
}

impl Listing {
    fn merge(&mut self, other: Self, limit: usize) {
        self.total += other.total;
        self.requests.extend(other.requests);
        self.requests.sort_by_key(|request| Reverse(request.age_seconds.0));
        self.requests.truncate(limit);
    }
}

impl Queries {
    /// Answers for one thread, for as long as it runs.
    pub(super) async fn answer(mut self, thread: &ThreadState) {
        while let Some(Query { limit, asked, reply }) = self.0.recv().await {
            if !reply.is_closed() {
                _ = reply.send(list_thread(thread, limit, asked).await);
            }
        }
    }
}

/// Lists the requests that were open at the time `asked`, and still are.
async fn list_thread(thread: &ThreadState, limit: usize, asked: Instant) -> Listing {
    let mut oldest = Oldest::new(limit, asked);
    let visiting = thread.requests.visit(|requests| {
        for request in requests.iter().filter(|request| request.borrow().is_inference()) {
            // The reference is weak, so that a request that ends is recorded as usual.
            oldest.consider(request.borrow().arrival(), Rc::downgrade(request));
        }
    });
    visiting.await;
    let requests = oldest.copy(|request| Some(request.upgrade()?.borrow().describe(asked))).await;
    Listing { total: oldest.total, requests, unresponsive_threads: 0 }
}

/// Counts a thread's open requests, and holds the oldest of them as candidates for its list.
struct Oldest<T> {
    limit: usize,
    asked: Instant,
    total: usize,
    /// The count in a key keeps two requests of the same instant apart.
    candidates: BTreeMap<(Instant, usize), T>,
}

impl<T> Oldest<T> {
    fn new(limit: usize, asked: Instant) -> Self {
        Self { limit, asked, total: 0, candidates: BTreeMap::new() }
    }

    fn consider(&mut self, start: Instant, candidate: T) {
        if start > self.asked {
            return;
        }
        self.total += 1;
        self.candidates.insert((start, self.total), candidate);
        if self.candidates.len() > self.limit + EXTRA_CANDIDATES {
            self.candidates.pop_last();
        }
    }

    /// `describe` gives `None` for a request that has ended, which then leaves the total too.
    async fn copy<R>(&mut self, describe: impl Fn(&T) -> Option<R>) -> Vec<R> {
        let mut copies = Vec::with_capacity(self.candidates.len().min(self.limit));
        for (index, candidate) in self.candidates.values().enumerate() {
            if copies.len() == self.limit {
                break;
            }
            if index % COPIES_IN_A_TURN == 0 {
                yield_now().await;
            }
            match describe(candidate) {
                Some(copy) => copies.push(copy),
                None => self.total -= 1,
            }
        }
        copies
    }
}

const PATIENCE: Duration = Duration::from_secs(1);
/// The oldest requests are the likeliest to end before they are copied. This many more are chosen,
/// to take their places.
const EXTRA_CANDIDATES: usize = 256;
const COPIES_IN_A_TURN: usize = 16;

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn extra_candidates_take_the_places_of_the_oldest_requests_that_end_meanwhile() {
        let start = Instant::now();
        let at = |number: usize| start + Duration::from_secs(number as u64);
        for (ended, listed) in [
            (0, vec![0, 1]),
            (EXTRA_CANDIDATES, vec![EXTRA_CANDIDATES, EXTRA_CANDIDATES + 1]),
            (EXTRA_CANDIDATES + 1, vec![EXTRA_CANDIDATES + 1]),
        ] {
            // The last hundred began after the question.
            let mut oldest = Oldest::new(2, at(999));
            for number in (0..1100).rev() {
                oldest.consider(at(number), number);
            }
            let copies = oldest.copy(|&number| (number >= ended).then_some(number)).await;
            assert_eq!((copies, oldest.total), (listed, 1000 - ended));
        }
    }

    #[tokio::test]
    async fn a_stuck_thread_is_counted_and_one_that_has_ended_is_not() {
        let mut lister = Lister::default();
        let _stuck = lister.add_thread();
        drop(lister.add_thread());
        // The first call waits for the thread, and the second finds that query still unread.
        for _ in 0..2 {
            assert_eq!(lister.list(1).await.unresponsive_threads, 1);
        }
    }
}

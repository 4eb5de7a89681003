//! Counts the users of something, each for as long as it holds a guard.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

/// The number of [`CountGuard`]s that are alive, within one thread.
#[derive(Default)]
pub struct Counter(Rc<Cell<usize>>);

impl Counter {
    pub fn get(&self) -> usize {
        self.0.get()
    }

    pub fn increment(&self) -> CountGuard {
        self.0.update(|count| count + 1);
        CountGuard(self.0.clone())
    }
}

/// Counts as one in its [`Counter`] until it is dropped.
pub struct CountGuard(Rc<Cell<usize>>);

impl Drop for CountGuard {
    fn drop(&mut self) {
        self.0.update(|count| count - 1);
    }
}

/// Like [`Counter`], for all threads.
#[derive(Default)]
pub struct SharedCounter(Arc<AtomicUsize>);

impl SharedCounter {
    pub fn get(&self) -> usize {
        self.0.load(SeqCst)
    }

    pub fn increment(&self) -> SharedGuard {
        self.0.fetch_add(1, SeqCst);
        SharedGuard(self.0.clone())
    }

    /// Returns `None` if the count has reached `limit`.
    pub fn increment_below(&self, limit: usize) -> Option<SharedGuard> {
        self.0.fetch_update(SeqCst, SeqCst, |count| (count < limit).then_some(count + 1)).ok()?;
        Some(SharedGuard(self.0.clone()))
    }
}

/// Counts as one in its [`SharedCounter`] until it is dropped.
pub struct SharedGuard(Arc<AtomicUsize>);

impl Drop for SharedGuard {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

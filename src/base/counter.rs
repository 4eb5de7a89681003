//! Counts the users of something within one thread.

use std::cell::Cell;
use std::rc::Rc;

/// The number of [`CountGuard`]s that are alive.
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

//! A limit on memory that many requests share.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The bytes that are still available. Its clones draw on the same count.
#[derive(Clone, Debug)]
pub struct Budget(Arc<AtomicUsize>);

impl Budget {
    pub fn new(bytes: usize) -> Self {
        Self(Arc::new(AtomicUsize::new(bytes)))
    }

    /// Returns an empty share, which can then grow.
    pub fn share(&self) -> Share {
        Share { budget: self.clone(), bytes: 0 }
    }
}

/// Bytes of a [`Budget`], which return to it when this is dropped.
#[derive(Debug)]
pub struct Share {
    budget: Budget,
    bytes: usize,
}

impl Share {
    /// Makes the share at least this large. Returns `false` if the budget does not allow it.
    #[must_use]
    pub fn grow_to(&mut self, bytes: usize) -> bool {
        let more = bytes.saturating_sub(self.bytes);
        let left = &self.budget.0;
        if more > 0 && left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(more)).is_err() {
            return false;
        }
        self.bytes += more;
        true
    }

    /// Appends to `buffer`, and charges any growth to the budget. Returns `false`, and appends
    /// nothing, if the budget does not allow it.
    #[must_use]
    pub fn append(&mut self, buffer: &mut Vec<u8>, bytes: &[u8]) -> bool {
        let needed = buffer.len() + bytes.len();
        if needed > buffer.capacity() {
            // Growing by half keeps the total cost linear, and most appends avoid the shared
            // counter.
            let capacity = needed.max(buffer.capacity() * 3 / 2).max(64);
            if !self.grow_to(self.bytes + capacity - buffer.capacity()) {
                return false;
            }
            buffer.reserve_exact(capacity - buffer.len());
        }
        buffer.extend_from_slice(bytes);
        true
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.budget.0.fetch_add(self.bytes, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_never_exceed_the_budget_and_return_to_it() {
        let budget = Budget::new(100);
        let mut first = budget.share();
        let mut second = budget.share();
        assert!(first.grow_to(60) && first.grow_to(10));
        assert!(!second.grow_to(41) && second.grow_to(40));
        drop(first);
        assert!(second.grow_to(100) && !second.grow_to(101));
    }

    #[test]
    fn an_append_is_charged_for_its_capacity_or_changes_nothing() {
        let budget = Budget::new(150);
        let mut share = budget.share();
        let mut buffer = Vec::new();
        assert!(share.append(&mut buffer, &[1; 100]) && share.append(&mut buffer, &[2; 1]));
        assert!(!budget.share().grow_to(1));
        assert!(share.append(&mut buffer, &[3; 49]) && !share.append(&mut buffer, &[4]));
        assert_eq!(buffer.len(), 150);
    }
}

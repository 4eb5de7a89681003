//! Remembers which servers send finish reasons.
//!
//! Gateways add an end marker to a stream that broke off. From a server that is known to send a
//! finish reason, an end marker without one therefore means a cut. Some servers never send one.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::{PoisonError, RwLock};

/// The pairs of upstream and model for which a finish reason has been seen.
#[derive(Default)]
pub(super) struct FinishReasonSenders {
    /// Only hashes are kept, so that a lookup allocates nothing.
    known: RwLock<HashSet<u64>>,
    hasher: RandomState,
}

impl FinishReasonSenders {
    pub(super) fn contains(&self, upstream: &str, model: Option<&str>) -> bool {
        let known = self.known.read().unwrap_or_else(PoisonError::into_inner);
        known.contains(&self.hasher.hash_one((upstream, model)))
    }

    pub(super) fn insert(&self, upstream: &str, model: Option<&str>) {
        if self.contains(upstream, model) {
            return;
        }
        let mut known = self.known.write().unwrap_or_else(PoisonError::into_inner);
        // Clients choose the names. The models in real use are learnt again at their next answer.
        if known.len() == MAX_PAIRS {
            known.clear();
        }
        known.insert(self.hasher.hash_one((upstream, model)));
    }
}

const MAX_PAIRS: usize = 4096;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_upstream_and_model_is_apart_and_the_table_is_bounded() {
        let senders = FinishReasonSenders::default();
        senders.insert("a", Some("m"));
        let known = [("a", Some("m")), ("a", None), ("b", Some("m")), ("", Some("am"))]
            .map(|(upstream, model)| senders.contains(upstream, model));
        assert_eq!(known, [true, false, false, false]);

        for number in 0..3 * MAX_PAIRS {
            senders.insert("a", Some(&number.to_string()));
        }
        senders.insert("a", Some("m"));
        assert!(senders.known.read().unwrap().len() <= MAX_PAIRS);
        assert!(senders.contains("a", Some("m")));
    }
}

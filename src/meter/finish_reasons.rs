//! Remembers which servers send finish reasons.
//!
//! Gateways add an end marker to a stream that broke off. From a server that is known to send a
//! finish reason, an end marker without one therefore means a cut. Some servers never send one, or
//! only in some APIs, or only in whole answers.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::{PoisonError, RwLock};

use super::Meter;

/// The kinds of answer in which a finish reason has been seen.
#[derive(Default)]
pub struct FinishReasonSenders {
    /// Only hashes are kept, so that a lookup allocates nothing.
    known: RwLock<BTreeSet<u64>>,
    hasher: RandomState,
}

impl FinishReasonSenders {
    /// Learns from an answer that has a finish reason, and tells the meter whether earlier ones
    /// had one. It is called just before [`Meter::end`].
    pub fn consult(&self, upstream: &str, meter: &mut Meter) {
        let Some(dialect) = meter.answer().dialect().filter(|it| it.needs_finish_reason) else {
            return;
        };
        let is_streamed = meter.is_stream();
        let kind = (upstream, meter.model(), dialect.api as u8, is_streamed);
        if self.knows(kind, meter.has_finish_reason()) {
            meter.expect_finish_reason();
        }
    }

    /// Whether this kind of answer was known, and remembers it if it `has_reason`.
    fn knows(&self, kind: impl Hash, has_reason: bool) -> bool {
        let hash = self.hasher.hash_one(kind);
        let is_known = self.known.read().unwrap_or_else(PoisonError::into_inner).contains(&hash);
        if has_reason && !is_known {
            let mut known = self.known.write().unwrap_or_else(PoisonError::into_inner);
            // Clients choose the names. Models in real use are learnt again at their next answer.
            if known.len() == MAX_KINDS {
                known.clear();
            }
            known.insert(hash);
        }
        is_known
    }
}

const MAX_KINDS: usize = 4096;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_is_bounded() {
        let senders = FinishReasonSenders::default();
        for kind in 0..3 * MAX_KINDS {
            senders.knows(kind, true);
        }
        assert!(senders.known.read().unwrap().len() <= MAX_KINDS);
        assert!(senders.knows(3 * MAX_KINDS - 1, false));
    }
}

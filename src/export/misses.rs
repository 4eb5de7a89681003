//! Keeps the records of the latest misses for the admin port.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::meter::record::Record;

/// A handle on the records of the last missed requests that ended.
#[derive(Clone, Default)]
pub struct RecentMisses(Arc<Mutex<VecDeque<Arc<Record>>>>);

impl RecentMisses {
    pub const CAPACITY: usize = 200;

    pub(super) fn push(&self, record: Arc<Record>) {
        let mut records = self.lock();
        records.truncate(Self::CAPACITY - 1);
        records.push_front(record);
    }

    pub fn newest_first(&self) -> Vec<Arc<Record>> {
        self.lock().iter().cloned().collect()
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<Arc<Record>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

//! A table whose rows expire when no request has used them for an hour.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use slab::Slab;

/// A table finds a row by its key once, and from then on by its index, which needs no hashing.
///
/// An index is valid from [`Self::acquire`] until [`Self::release`].
pub(super) struct Table<K, V> {
    indices: HashMap<Arc<K>, usize>,
    rows: Slab<Row<K, V>>,
}

struct Row<K, V> {
    key: Arc<K>,
    value: V,
    /// How many requests have acquired the row and not yet released it.
    users: usize,
    last_released: Duration,
}

impl<K: Eq + Hash, V> Table<K, V> {
    pub(super) fn contains(&self, key: &K) -> bool {
        self.indices.contains_key(key)
    }

    pub(super) fn index_of(&self, key: &K) -> Option<usize> {
        self.indices.get(key).copied()
    }

    pub(super) fn key(&self, index: usize) -> &Arc<K> {
        &self.rows[index].key
    }

    pub(super) fn value_mut(&mut self, index: usize) -> &mut V {
        &mut self.rows[index].value
    }

    pub(super) fn iter(&self) -> impl ExactSizeIterator<Item = (&Arc<K>, &V)> {
        self.rows.iter().map(|(_, row)| (&row.key, &row.value))
    }

    /// Finds or adds the row of `key`, keeps it from expiring, and returns its index.
    pub(super) fn acquire(&mut self, key: K, new_value: impl FnOnce() -> V) -> usize {
        let index = match self.indices.get(&key) {
            Some(&index) => index,
            None => self.insert(key, new_value()),
        };
        self.rows[index].users += 1;
        index
    }

    pub(super) fn release(&mut self, index: usize, now: Duration) {
        let row = &mut self.rows[index];
        row.users -= 1;
        row.last_released = row.last_released.max(now);
    }

    pub(super) fn expire(&mut self, now: Duration) {
        self.rows.retain(|_, row| row.users > 0 || now < row.last_released + MAX_IDLE);
        self.indices.retain(|_, &mut index| self.rows.contains(index));
    }

    fn insert(&mut self, key: K, value: V) -> usize {
        let key = Arc::new(key);
        let row = Row { key: key.clone(), value, users: 0, last_released: Duration::ZERO };
        let index = self.rows.insert(row);
        self.indices.insert(key, index);
        index
    }
}

impl<K, V> Default for Table<K, V> {
    fn default() -> Self {
        Self { indices: HashMap::new(), rows: Slab::new() }
    }
}

const MAX_IDLE: Duration = Duration::from_hours(1);

//! The tables of names that the threads share, and what spares them a lock for each record.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use xxhash_rust::xxh3::xxh3_128;

use crate::analysis::row::{ClassCriteria, Profile, Table};
use crate::base::text;
use crate::meter::slo::{Class, Objectives};

pub struct Names {
    pub upstreams: Table<String>,
    pub instances: Table<String>,
    pub classes: Table<Terms<String>>,
    pub groups: Table<String>,
    pub profiles: Table<Profile>,
}

impl Names {
    pub fn new() -> Self {
        Self {
            upstreams: Table::new(MAX_NAMES),
            instances: Table::new(MAX_NAMES),
            classes: Table::new(MAX_NAMES),
            groups: Table::new(MAX_NAMES),
            profiles: Table::new(u16::MAX),
        }
    }

    pub fn class(&mut self, Terms { name, target_bits, bounds }: Terms<&str>) -> u16 {
        let terms = Terms { name: name.into(), target_bits, bounds };
        self.classes.number(terms, || Terms::new(OTHER.into(), Class::DEFAULT_TARGET, None))
    }

    pub fn criteria(&self) -> Vec<ClassCriteria> {
        let criteria = |Terms { name, target_bits, bounds }: &Terms<String>| ClassCriteria {
            name: name.clone(),
            target: f64::from_bits(*target_bits),
            objectives: bounds.map(|[ttft, ttft_per_1k_input_tokens, tpot, max_gap, e2e]| {
                Objectives { ttft, ttft_per_1k_input_tokens, tpot, max_gap, e2e }
            }),
        };
        self.classes.values().iter().map(criteria).collect()
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let limit = text::count(MAX_NAMES.into());
        [
            ("upstreams", self.upstreams.has_overflowed()),
            ("instances", self.instances.has_overflowed()),
            ("classes", self.classes.has_overflowed()),
            ("groups", self.groups.has_overflowed()),
        ]
        .into_iter()
        .filter(|&(_, has_overflowed)| has_overflowed)
        .map(move |(kind, _)| format!("{kind} after the first {limit} count as one, `{OTHER}`"))
    }
}

/// The number of a name. A record that has none gets that of the empty name.
pub fn number(table: &mut Table<String>, name: Option<&str>) -> u16 {
    table.number(name.unwrap_or_default().into(), || OTHER.into())
}

/// [`ClassCriteria`] in a form that can be sorted and hashed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Terms<Name> {
    name: Name,
    target_bits: u64,
    bounds: Option<[Option<Duration>; 5]>,
}

impl<Name> Terms<Name> {
    pub fn new(name: Name, target: f64, objectives: Option<Objectives>) -> Self {
        let bounds = objectives
            .map(|it| [it.ttft, it.ttft_per_1k_input_tokens, it.tpot, it.max_gap, it.e2e]);
        Self { name, target_bits: target.to_bits(), bounds }
    }
}

/// One thread's memory of the numbers that the shared tables gave it.
pub struct Memo<Numbers> {
    digest: Digest,
    known: HashMap<u128, Numbers>,
}

impl<Numbers: Copy> Memo<Numbers> {
    pub fn new() -> Self {
        Self { digest: Digest::default(), known: HashMap::new() }
    }

    pub fn get(&mut self, names: impl Hash, look_up: impl FnOnce() -> Numbers) -> Numbers {
        if self.known.len() == MAX_REMEMBERED {
            self.known.clear();
        }
        *self.known.entry(self.digest.of(names)).or_insert_with(look_up)
    }
}

/// Gathers bytes and hashes them at once, which is much faster than piece by piece.
#[derive(Default)]
pub struct Digest(Vec<u8>);

impl Digest {
    pub fn of(&mut self, value: impl Hash) -> u128 {
        value.hash(self);
        self.take()
    }

    /// The hash of what was written since the last one.
    pub fn take(&mut self) -> u128 {
        let hash = xxh3_128(&self.0);
        self.0.clear();
        hash
    }
}

impl Hasher for Digest {
    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    /// The tags of enums come this way. One byte for each keeps the hash on its path for short input.
    #[inline]
    fn write_isize(&mut self, tag: isize) {
        self.0.push(tag as u8);
    }

    fn finish(&self) -> u64 {
        xxh3_128(&self.0) as u64
    }
}

/// A thread's panic reaches the caller when it is joined, so the others may go on until then.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Clients choose the names of models and the values of labels, and each group takes memory.
const MAX_NAMES: u16 = 20_000;
const MAX_REMEMBERED: usize = 7000;
const OTHER: &str = "other";

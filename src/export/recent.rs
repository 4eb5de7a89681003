//! Keeps the newest requests for the admin port: the misses whole, and all of them in brief.

use std::collections::{HashMap, VecDeque};
use std::hash::BuildHasher;
use std::mem::take;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use crate::analysis::diagnosis::Request;
use crate::analysis::row::{Profile, Row};
use crate::meter::record::{Outcome, Record, TokenSource};

/// A handle on the requests that ended lately.
#[derive(Clone, Default)]
pub struct Recent(Arc<Mutex<Kept>>);

#[derive(Default)]
struct Kept {
    misses: VecDeque<Arc<Record>>,
    ended: Vec<Brief>,
    /// By their hash, so that a known sender costs a request no allocation.
    senders: HashMap<u64, Arc<Sender>>,
}

/// A request in brief.
pub struct Brief {
    pub sender: Arc<Sender>,
    pub arrival: Instant,
    pub request: Request,
    /// The status of a client's error.
    pub refusal: Option<u16>,
    /// Whether it completed, and the tap still had to estimate a count.
    pub is_estimated: bool,
}

/// The names that many requests share.
pub struct Sender {
    pub upstream: Arc<str>,
    pub class: Option<Arc<str>>,
    pub profile: Profile,
}

impl Recent {
    pub const MAX_MISSES: usize = 200;

    pub(super) fn add(&self, record: &Record, row: &Row, arrival: Instant) {
        let refusal = record.status.filter(|_| record.outcome == Outcome::ClientError);
        let is_estimated = record.outcome == Outcome::Completed
            && [record.input_tokens_source, record.output_tokens_source]
                .contains(&Some(TokenSource::Estimate));

        let mut kept = self.lock();
        if kept.ended.len() < MAX_ENDED {
            let sender = kept.sender(record);
            kept.ended.push(Brief { sender, arrival, request: row.into(), refusal, is_estimated });
        }
    }

    pub(super) fn add_miss(&self, record: Arc<Record>) {
        let mut kept = self.lock();
        kept.misses.truncate(Self::MAX_MISSES - 1);
        kept.misses.push_front(record);
    }

    /// The newest is first.
    pub fn misses(&self) -> Vec<Arc<Record>> {
        self.lock().misses.iter().cloned().collect()
    }

    /// The requests that ended since the last call.
    pub fn take(&self) -> Vec<Brief> {
        let mut kept = self.lock();
        let (ended, senders) = (take(&mut kept.ended), take(&mut kept.senders));
        // Traffic need not wait while the names are freed.
        drop((kept, senders));
        ended
    }

    fn lock(&self) -> MutexGuard<'_, Kept> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Kept {
    fn sender(&mut self, record: &Record) -> Arc<Sender> {
        if let Some(last) = self.ended.last().filter(|last| last.sender.has_sent(record)) {
            return last.sender.clone();
        }
        let hash = |is_named: bool| {
            let names = is_named.then_some((&record.model, &record.labels, &record.engine_version));
            self.senders.hasher().hash_one((&record.upstream, &record.slo, names))
        };
        let own = hash(true);
        let is_named = self.senders.len() < MAX_SENDERS || self.senders.contains_key(&own);
        let key = if is_named { own } else { hash(false) };
        let new = || Sender {
            upstream: record.upstream.clone(),
            class: record.slo.clone(),
            profile: if is_named { record.into() } else { Profile::default() },
        };
        self.senders.entry(key).or_insert_with(|| new().into()).clone()
    }
}

impl Sender {
    fn has_sent(&self, record: &Record) -> bool {
        let Profile { model, labels, engine_version } = &self.profile;
        let own = record.labels.iter().flatten();
        (&self.upstream, &self.class, model) == (&record.upstream, &record.slo, &record.model)
            && engine_version.as_deref() == record.engine_version.as_deref()
            && (own.filter_map(|(name, value)| Some((name, value.as_ref()?))))
                .eq(labels.iter().map(|(name, value)| (name, value)))
    }
}

/// Between two calls of `take`. More requests are left out, and more senders go unnamed.
const MAX_ENDED: usize = 8192;
const MAX_SENDERS: usize = 512;

//! The lists of open requests and of recent misses, and their JSON.

use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Serialize;
use tokio::sync::Mutex;

use super::documents::write_politely;
use crate::export::Recent;
use crate::export::metrics::public_id;
use crate::meter::record::Record;
use crate::proxy::observe::OpenRequest;
use crate::proxy::{Lister, Listing};

/// Keeps the latest listing for a moment, so that many readers cost the traffic no more than one.
pub(super) struct ListingCache {
    lister: Lister,
    /// Its lock lets one reader at a time ask the traffic threads.
    latest: Mutex<Option<Cached>>,
}

struct Cached {
    asked: Instant,
    limit: usize,
    listing: Arc<Listing>,
}

impl ListingCache {
    pub(super) fn new(lister: Lister) -> Self {
        Self { lister, latest: Mutex::default() }
    }

    /// Gives a listing with the oldest `limit` requests, and perhaps more. Its ids are public.
    pub(super) async fn get(&self, limit: usize) -> Arc<Listing> {
        let wanted = Instant::now();
        let mut latest = self.latest.lock().await;
        if let Some(cached) = &*latest
            && wanted < cached.asked + MAX_AGE
            && (cached.limit >= limit || cached.limit >= cached.listing.total)
        {
            return cached.listing.clone();
        }
        let asked = Instant::now();
        let mut listing = self.lister.list(limit).await;
        for request in &mut listing.requests {
            let ids = request.request_id.iter_mut().chain(&mut request.upstream_request_id);
            ids.for_each(|id| *id = public_id(id).into());
        }
        let listing = Arc::new(listing);
        *latest = Some(Cached { asked, limit, listing: listing.clone() });
        listing
    }

    /// Frees a listing that is too old to be used.
    pub(super) fn sweep(&self, now: Instant) {
        if let Ok(mut latest) = self.latest.try_lock() {
            latest.take_if(|cached| now >= cached.asked + MAX_AGE);
        }
    }
}

/// The recent misses, newest first, with their public ids.
pub(super) fn public_misses(recent: &Recent) -> Vec<Arc<Record>> {
    let mut misses = recent.misses();
    for record in &mut misses {
        let Record { request_id, upstream_request_id, .. } = Arc::make_mut(record);
        for id in request_id.iter_mut().chain(upstream_request_id) {
            id.truncate(public_id(id).len());
        }
    }
    misses
}

/// Reads `limit` from a query string. One above the maximum counts as the maximum.
pub(super) fn limit(query: Option<&str>) -> Result<usize, &'static str> {
    let Some(limit) = parameter(query, "limit") else { return Ok(DEFAULT_LIMIT) };
    let limit = limit.parse::<usize>().map(|limit| limit.min(MAX_LIMIT));
    limit.map_err(|_| "The limit is a whole number, as in ?limit=50.")
}

pub(super) fn parameter<'a>(query: Option<&'a str>, name: &str) -> Option<&'a str> {
    let mut parameters = query?.split('&').map(|it| it.split_once('=').unwrap_or((it, "")));
    parameters.find(|(key, _)| *key == name).map(|(_, value)| value)
}

pub(super) fn requests_json(listing: &Listing, limit: usize) -> Vec<u8> {
    #[derive(Serialize)]
    struct Body<'a> {
        total: usize,
        #[serde(skip_serializing_if = "Option::is_none")]
        unresponsive_threads: Option<usize>,
        requests: &'a [OpenRequest],
    }

    let mut text_bytes = 0;
    let fitting = listing.requests.iter().take(limit).take_while(|request| {
        text_bytes += request.text_bytes();
        text_bytes <= MAX_TEXT_BYTES
    });
    json_line(&Body {
        total: listing.total,
        unresponsive_threads: Some(listing.unresponsive_threads).filter(|&threads| threads > 0),
        requests: &listing.requests[..fitting.count()],
    })
}

pub(super) fn misses_json(misses: &[Arc<Record>], limit: usize) -> Vec<u8> {
    #[derive(Serialize)]
    struct Body<'a> {
        misses: &'a [Arc<Record>],
    }

    json_line(&Body { misses: &misses[..limit.min(misses.len())] })
}

pub(super) fn json_line(body: &(impl Serialize + Sync)) -> Vec<u8> {
    write_politely(|out| {
        serde_json::to_writer(&mut *out, body)?;
        writeln!(out)
    })
}

const DEFAULT_LIMIT: usize = 200;
const MAX_LIMIT: usize = 10_000;
/// The most text from clients and servers in one list. JSON can make it six times as long.
const MAX_TEXT_BYTES: usize = 2 << 20;
/// This leaves half of the promised second for making a listing and sending it.
const MAX_AGE: Duration = Duration::from_millis(500);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_is_a_bounded_whole_number() {
        assert_eq!(limit(None), Ok(200));
        for (query, wanted) in
            [("", 200), ("_=1", 200), ("limit=0", 0), ("a&limit=7", 7), ("limit=99999999", 10_000)]
        {
            assert_eq!(limit(Some(query)), Ok(wanted), "{query}");
        }
        for query in ["limit", "limit=", "limit=-1", "limit=1.5", "limit=all"] {
            assert!(limit(Some(query)).is_err(), "{query}");
        }
    }

    #[tokio::test]
    async fn readers_that_ask_together_share_a_listing_until_it_is_old() {
        let cache = ListingCache::new(Lister::default());
        let busy = cache.latest.lock().await;
        let (one, other, ()) =
            tokio::join!(biased; cache.get(1), cache.get(2), async { drop(busy) });
        assert!(Arc::ptr_eq(&one, &other));
        cache.sweep(Instant::now() + MAX_AGE);
        assert!(!Arc::ptr_eq(&one, &cache.get(1).await));
    }
}

//! Bounds the memory of the scrapes and pages that are on their way to a reader.
//!
//! A new document waits for room. Those that nobody reads are dropped to make it, and all requests
//! that waited meanwhile share one document, so that a crowd delays a scrape no longer than one does.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use hyper::body::{Body, Bytes, Frame, SizeHint};
use tokio::time::sleep;

/// This keeps track of the large documents that are still being sent.
#[derive(Default)]
pub(super) struct Documents(Mutex<Vec<Weak<Document>>>);

/// This remembers the last document of one path and format. Its lock lets one request at a time render.
#[derive(Default)]
pub(super) struct Latest(tokio::sync::Mutex<Rendered>);

#[derive(Default)]
struct Rendered {
    document: Weak<Document>,
    size: usize,
}

impl Documents {
    /// Gives a document that was rendered after this call began.
    pub(super) async fn get<T: Into<Vec<u8>>>(
        &self,
        latest: &Latest,
        render: impl FnOnce() -> T,
    ) -> Reader {
        let asked = Instant::now();
        let mut latest = latest.0.lock().await;
        if let Some(document) = latest.document.upgrade()
            && document.rendered > asked
            && document.held() > 0
        {
            return Reader { document, sent: 0 };
        }
        // The last size is the best guess, and the real one is known only afterwards.
        self.make_room(latest.size, asked).await;
        let document = Document::new(Instant::now(), render().into());
        self.make_room(document.size, asked).await;
        *latest = Rendered { document: Arc::downgrade(&document), size: document.size };
        if document.size > SMALL {
            document.state().last_read = Instant::now();
            lock(&self.0).push(Arc::downgrade(&document));
        }
        Reader { document, sent: 0 }
    }

    /// Drops a document that exceeds the limit by itself, once nobody reads it.
    pub(super) fn sweep(&self, now: Instant) {
        self.shrink_to(LIMIT, MAX_WAIT, now);
    }

    async fn make_room(&self, size: usize, asked: Instant) {
        if size <= SMALL {
            return;
        }
        loop {
            // A reader that only trickles must not keep the others waiting for ever.
            let patience = if asked.elapsed() < MAX_WAIT { PATIENCE } else { Duration::ZERO };
            if self.shrink_to(LIMIT.saturating_sub(size), patience, Instant::now()) {
                return;
            }
            sleep(Duration::from_millis(10)).await;
        }
    }

    /// Drops documents that were not read for `patience`, until the rest take at most `limit`.
    /// Returns whether they do.
    fn shrink_to(&self, limit: usize, patience: Duration, now: Instant) -> bool {
        let mut tracked = lock(&self.0);
        tracked.retain(|document| document.strong_count() > 0);
        let mut documents: Vec<_> = tracked.iter().filter_map(Weak::upgrade).collect();
        documents.sort_by_key(|document| document.state().last_read);
        let mut total: usize = documents.iter().map(|document| document.held()).sum();
        for document in documents {
            let unread = now.saturating_duration_since(document.state().last_read);
            if total > limit && unread >= patience {
                total -= document.held();
                document.state().bytes = None;
            }
        }
        total <= limit
    }
}

struct Document {
    rendered: Instant,
    size: usize,
    state: Mutex<State>,
}

struct State {
    /// `None` once it has been dropped to make room.
    bytes: Option<Box<[u8]>>,
    last_read: Instant,
}

impl Document {
    fn new(rendered: Instant, bytes: Vec<u8>) -> Arc<Self> {
        let size = bytes.len();
        let state = Mutex::new(State { bytes: Some(bytes.into()), last_read: rendered });
        Arc::new(Self { rendered, size, state })
    }

    /// How many bytes it takes now.
    fn held(&self) -> usize {
        if self.state().bytes.is_some() { self.size } else { 0 }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }
}

/// A reader is the body of one response. It breaks off if its document is dropped.
pub(super) struct Reader {
    document: Arc<Document>,
    sent: usize,
}

impl Reader {
    /// Makes the body of a short answer, which counts toward no limit.
    pub(super) fn short(text: impl Into<Vec<u8>>) -> Self {
        Self { document: Document::new(Instant::now(), text.into()), sent: 0 }
    }
}

impl Body for Reader {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let Self { document, sent } = self.get_mut();
        if *sent == document.size {
            return Poll::Ready(None);
        }
        let mut state = document.state();
        let Some(bytes) = &state.bytes else {
            return Poll::Ready(Some(Err(io::ErrorKind::TimedOut.into())));
        };
        // This is a copy, because a slice in hyper's buffer would keep the whole document alive.
        let end = bytes.len().min(*sent + PIECE);
        let piece = Bytes::copy_from_slice(&bytes[*sent..end]);
        *sent = end;
        state.last_read = Instant::now();
        Poll::Ready(Some(Ok(Frame::data(piece))))
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact((self.document.size - self.sent) as u64)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The memory for large documents. With a small one and the buffers on each of the admin port's 64
/// connections, that makes 32 MiB. A single document may be larger while it is being read.
const LIMIT: usize = 20 << 20;
/// A document up to this size never waits, and is never dropped.
const SMALL: usize = 128 << 10;
const PIECE: usize = 16 << 10;
/// A document that is not read for this long may be dropped for another.
const PATIENCE: Duration = Duration::from_secs(1);
const MAX_WAIT: Duration = Duration::from_secs(5);

#[cfg(test)]
mod tests {
    use http_body_util::BodyExt;

    use super::*;

    fn text(size: usize) -> impl FnOnce() -> String {
        move || "x".repeat(size)
    }

    async fn read(reader: Reader) -> Option<usize> {
        Some(reader.collect().await.ok()?.to_bytes().len())
    }

    #[tokio::test]
    async fn the_document_that_was_unread_longest_makes_room() {
        let (documents, latest) = (Documents::default(), Latest::default());
        let mut first = documents.get(&latest, text(LIMIT / 2)).await;
        let second = documents.get(&latest, text(LIMIT / 2)).await;
        first.frame().await.unwrap().unwrap();
        let third = documents.get(&latest, text(LIMIT / 2)).await;
        assert_eq!(read(first).await, Some(LIMIT / 2 - PIECE));
        assert_eq!(read(second).await, None);
        assert_eq!(read(third).await, Some(LIMIT / 2));
    }

    #[tokio::test]
    async fn a_document_beyond_the_limit_is_kept_only_while_it_is_read() {
        let (documents, latest) = (Documents::default(), Latest::default());
        let large = documents.get(&latest, text(2 * LIMIT)).await;
        let last_read = large.document.state().last_read;
        documents.get(&Latest::default(), text(SMALL)).await;
        assert!(!documents.shrink_to(0, PATIENCE, last_read));
        documents.sweep(last_read);
        assert_eq!(read(large).await, Some(2 * LIMIT));

        let unread = documents.get(&latest, text(2 * LIMIT)).await;
        documents.sweep(Instant::now() + MAX_WAIT);
        assert_eq!(read(unread).await, None);
    }

    #[tokio::test]
    async fn requests_that_waited_together_share_a_document() {
        let (documents, latest) = (Documents::default(), Latest::default());
        let busy = latest.0.lock().await;
        let get = || documents.get(&latest, text(LIMIT));
        let release = async {
            sleep(Duration::from_millis(1)).await;
            drop(busy);
        };
        let (one, other, ()) = tokio::join!(get(), get(), release);
        assert!(Arc::ptr_eq(&one.document, &other.document));
        assert_eq!((read(one).await, read(other).await), (Some(LIMIT), Some(LIMIT)));
    }
}

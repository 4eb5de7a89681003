//! Bounds the memory of the scrapes, lists and pages that are on their way to a reader.
//!
//! Readers take turns. A new document waits until the earlier ones are sent or have timed out. All
//! who asked meanwhile share it, so that a crowd delays a scrape no longer than one reader does.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{io, thread};

use bytes::Bytes;
use tokio::sync::Mutex;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::base::queue;

/// The documents of one kind that are being sent. Equal keys ask for the same document.
pub(super) struct Documents<K>(Mutex<Vec<Sending<K>>>);

struct Sending<K> {
    key: Option<K>,
    rendered: Instant,
    bytes: Weak<Vec<u8>>,
    /// Each closes the connection of a reader.
    readers: Vec<CancellationToken>,
}

impl<K: PartialEq> Documents<K> {
    /// Gives a document that was rendered after this call began. Without a key it is not shared.
    pub(super) async fn get(
        &self,
        key: Option<K>,
        reader: &CancellationToken,
        render: impl Future<Output = Vec<u8>>,
    ) -> Bytes {
        let asked = Instant::now();
        let mut sending = self.0.lock().await;
        let mut fresh = sending.iter_mut().filter(|document| document.rendered > asked);
        if let Some(document) = fresh.find(|document| key.is_some() && document.key == key)
            && let Some(bytes) = document.bytes.upgrade()
        {
            document.readers.push(reader.clone());
            return Bytes::from_owner(Shared(bytes));
        }
        while held_bytes(&mut sending) > ROOM {
            for late in sending.iter().filter(|it| it.rendered.elapsed() >= WRITE_TIMEOUT) {
                late.readers.iter().for_each(CancellationToken::cancel);
            }
            sleep(POLL).await;
        }
        let rendered = Instant::now();
        let bytes = Arc::new(render.await);
        let readers = vec![reader.clone()];
        sending.push(Sending { key, rendered, bytes: Arc::downgrade(&bytes), readers });
        Bytes::from_owner(Shared(bytes))
    }
}

impl<K> Default for Documents<K> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

struct Shared(Arc<Vec<u8>>);

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

fn held_bytes<K>(sending: &mut Vec<Sending<K>>) -> usize {
    sending.retain(|document| document.bytes.strong_count() > 0);
    sending.iter().filter_map(|document| document.bytes.upgrade()).map(|bytes| bytes.len()).sum()
}

/// Writes a long document without delaying the chunks that share its core.
pub(super) fn write_politely(
    write: impl FnOnce(&mut YieldingBuffer) -> io::Result<()> + Send,
) -> Vec<u8> {
    let deadline = Instant::now() + YIELD_FOR;
    let mut out = YieldingBuffer { bytes: Vec::new(), next_yield: YIELD_EVERY, deadline };
    queue::in_background(|| write(&mut out)).expect("writing to memory cannot fail");
    out.bytes
}

/// Offers the core to other threads after every few kilobytes. A low priority is not enough, since
/// Linux lets a thread finish its turn of some milliseconds even if a more urgent one has woken.
pub(super) struct YieldingBuffer {
    bytes: Vec<u8>,
    next_yield: usize,
    /// On a core that is always busy, each yield costs a whole turn. So they stop at this time.
    deadline: Instant,
}

impl io::Write for YieldingBuffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.bytes.extend_from_slice(bytes);
        if self.bytes.len() >= self.next_yield {
            self.next_yield = self.bytes.len() + YIELD_EVERY;
            if Instant::now() < self.deadline {
                thread::yield_now();
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// No document is rendered while the others of its kind take more than this.
const ROOM: usize = 4 << 20;
/// A reader that takes longer is cut off, if another waits. Prometheus allows a scrape 10 s.
const WRITE_TIMEOUT: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(10);
/// Encoding this much takes about 60 µs.
const YIELD_EVERY: usize = 8 << 10;
/// A probe of `/healthz` waits behind a scrape, and Kubernetes gives it a second.
const YIELD_FOR: Duration = Duration::from_millis(500);

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn those_who_wait_behind_a_stalled_reader_share_a_document_once_it_is_cut_off() {
        let documents = Documents::default();
        let (stalled, waiting) = (CancellationToken::new(), CancellationToken::new());
        let unread = documents.get(Some(1), &stalled, async { vec![0; ROOM + 1] }).await;
        documents.0.lock().await[0].rendered -= WRITE_TIMEOUT;
        let close = async {
            stalled.cancelled().await;
            drop(unread);
        };
        let get = |key, byte| documents.get(key, &waiting, async move { vec![byte] });
        let (a, b, c, d, e, ()) = tokio::join!(
            biased; get(Some(1), 1), get(Some(1), 2), get(Some(2), 3), get(None, 4), get(None, 5), close
        );
        assert_eq!([a, b, c, d, e].concat(), [1, 1, 3, 4, 5]);
        assert!(!waiting.is_cancelled());
    }
}

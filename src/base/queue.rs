//! A thread behind a bounded queue, which keeps slow work away from traffic.

use std::io;
use std::panic::resume_unwind;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Once};
use std::thread;
use std::time::{Duration, Instant};

/// Passes items to a thread of its own, which ends when the last clone is dropped.
pub struct Queue<T> {
    sender: Sender<T>,
    counts: Arc<Counts>,
    capacity: usize,
}

/// These enforce the limit, since a bounded channel would allocate all its capacity at once.
#[derive(Default)]
struct Counts {
    /// The items that wait or are being handled.
    pending: AtomicUsize,
    extra_room: AtomicUsize,
}

/// How a queue's thread gathers items.
#[derive(Clone, Copy)]
pub struct Batching {
    /// The most items in one batch.
    pub size: usize,
    /// The thread sleeps this long once it has caught up. Meanwhile, offering an item needs no
    /// system call to wake it.
    pub interval: Duration,
}

impl<T: Send + 'static> Queue<T> {
    /// Starts the thread. It calls `handle` with batches of items, and `handle` must not panic.
    pub fn spawn(
        name: &str,
        capacity: usize,
        handle: impl FnMut(Vec<T>) + Send + 'static,
    ) -> io::Result<Self> {
        Self::spawn_with(name, capacity, DEFAULT_BATCHING, handle)
    }

    /// Like [`Self::spawn`], for slow items. Each one counts as progress for [`Self::flush`], and the
    /// thread has a low priority, as in [`in_background`].
    pub fn spawn_slow(
        name: &str,
        capacity: usize,
        mut handle: impl FnMut(T) + Send + 'static,
    ) -> io::Result<Self> {
        let (batching, started) = (Batching { size: 1, ..DEFAULT_BATCHING }, Once::new());
        Self::spawn_with(name, capacity, batching, move |batch| {
            started.call_once(give_way);
            batch.into_iter().for_each(&mut handle)
        })
    }

    /// Like [`Self::spawn`], for a thread whose batches are costly.
    pub fn spawn_with(
        name: &str,
        capacity: usize,
        batching: Batching,
        mut handle: impl FnMut(Vec<T>) + Send + 'static,
    ) -> io::Result<Self> {
        let (sender, receiver) = channel();
        let counts = Arc::<Counts>::default();
        let queue = Self { sender, counts: counts.clone(), capacity };
        thread::Builder::new().name(name.into()).spawn(move || {
            while let Ok(first) = receiver.recv() {
                let batch: Vec<T> =
                    [first].into_iter().chain(receiver.try_iter()).take(batching.size).collect();
                let count = batch.len();
                handle(batch);
                let left = counts.pending.fetch_sub(count, SeqCst) - count;
                if count < batching.size || left == 0 {
                    thread::sleep(batching.interval);
                }
            }
        })?;
        Ok(queue)
    }

    /// From now on, at least `items` more fit than the queue's capacity.
    pub fn make_room(&self, items: usize) {
        self.counts.extra_room.fetch_max(items, SeqCst);
    }

    /// Adds an item without waiting, or returns it if the queue is full.
    pub fn offer(&self, item: T) -> Result<(), T> {
        let limit = self.capacity + self.counts.extra_room.load(SeqCst);
        let has_room = self.counts.pending.fetch_add(1, SeqCst) < limit;
        let sent =
            if has_room { self.sender.send(item).map_err(|unsent| unsent.0) } else { Err(item) };
        if sent.is_err() {
            self.counts.pending.fetch_sub(1, SeqCst);
        }
        sent
    }

    /// Waits until every item has been handled, or none has been for `patience`. Returns how many
    /// are left.
    pub fn flush(&self, patience: Duration) -> usize {
        let mut fewest = usize::MAX;
        let mut last_progress = Instant::now();
        loop {
            let left = self.counts.pending.load(SeqCst);
            if left == 0 {
                return 0;
            }
            if left < fewest {
                fewest = left;
                last_progress = Instant::now();
            } else if last_progress.elapsed() > patience {
                return left;
            } else {
                thread::sleep(POLL);
            }
        }
    }

    /// Waits until every item has been handled, but at most for `limit`. Returns how many are left.
    pub fn flush_within(&self, limit: Duration) -> usize {
        let began = Instant::now();
        while self.counts.pending.load(SeqCst) > 0 && began.elapsed() < limit {
            thread::sleep(POLL);
        }
        self.counts.pending.load(SeqCst)
    }
}

impl<T> Clone for Queue<T> {
    fn clone(&self) -> Self {
        Self { sender: self.sender.clone(), counts: self.counts.clone(), capacity: self.capacity }
    }
}

/// Runs heavy `work` on a thread of low priority, and waits for it.
///
/// Such a thread can lose its core for long, so `work` must take no lock that traffic needs.
pub fn in_background<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let mut work = Some(work);
    let done = thread::scope(|scope| {
        let thread = thread::Builder::new().name("background".into()).spawn_scoped(scope, || {
            give_way();
            work.take().map(|work| work())
        });
        thread.ok()?.join().unwrap_or_else(|panic| resume_unwind(panic))
    });
    done.or_else(|| work.map(|work| work())).expect("the work has run, or no thread took it")
}

/// Lowers the calling thread's priority for good, so that traffic goes first on a shared core.
fn give_way() {
    // On other systems this would lower the priority of the whole process.
    if cfg!(target_os = "linux") {
        _ = rustix::process::nice(10);
    }
}

const DEFAULT_BATCHING: Batching = Batching { size: 128, interval: Duration::from_millis(20) };
const POLL: Duration = Duration::from_millis(2);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_queue_hands_items_back_and_loses_none_that_it_took() {
        let (open, gate) = channel::<()>();
        let (done, handled) = channel();
        let handle = move |batch: Vec<u32>| {
            _ = gate.recv();
            for item in batch {
                done.send(item).unwrap();
            }
        };
        let queue = Queue::spawn("test", 3, handle).unwrap();
        assert_eq!([1, 2, 3, 4].map(|item| queue.offer(item)), [Ok(()), Ok(()), Ok(()), Err(4)]);
        queue.make_room(1);
        queue.make_room(0);
        assert_eq!([6, 7].map(|item| queue.offer(item)), [Ok(()), Err(7)]);
        assert_eq!(queue.flush(Duration::ZERO), 4);
        drop(open);
        assert_eq!(queue.flush(Duration::MAX), 0);
        assert_eq!(queue.offer(5), Ok(()));
        drop(queue);
        assert_eq!(handled.iter().collect::<Vec<_>>(), [1, 2, 3, 6, 5]);
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn only_the_background_work_gives_way() {
        let niceness = || rustix::process::getpriority_process(None).unwrap();
        let before = niceness();
        assert_eq!(in_background(niceness), (before + 10).min(19));
        assert_eq!(niceness(), before);
    }

    #[test]
    fn each_slow_item_counts_as_progress() {
        let (open, gate) = channel();
        let (begin, begun) = channel();
        let handle = move |item: usize| {
            _ = begin.send(item);
            _ = gate.recv();
        };
        let queue = Queue::spawn_slow("test", 4, handle).unwrap();
        for item in 0..4 {
            queue.offer(item).unwrap();
        }
        for item in 0..4 {
            assert_eq!(begun.recv(), Ok(item));
            assert_eq!(queue.flush(Duration::ZERO), 4 - item);
            open.send(()).unwrap();
        }
    }
}

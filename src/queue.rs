//! A thread behind a bounded queue, which keeps slow work away from traffic.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{Sender, channel};
use std::thread;
use std::time::{Duration, Instant};

/// The thread ends when the last clone is dropped.
pub struct Queue<T> {
    sender: Sender<T>,
    /// The items that wait or are being handled. Counting them here lets an idle queue stay empty.
    pending: Arc<AtomicUsize>,
    capacity: usize,
}

impl<T: Send + 'static> Queue<T> {
    /// `handle` gets the items in batches, and must not panic.
    pub fn spawn(
        name: &str,
        capacity: usize,
        mut handle: impl FnMut(Vec<T>) + Send + 'static,
    ) -> io::Result<Self> {
        let ((sender, receiver), pending) = (channel(), Arc::new(AtomicUsize::new(0)));
        let queue = Self { sender, pending: pending.clone(), capacity };
        thread::Builder::new().name(name.into()).spawn(move || {
            give_way();
            while let Ok(first) = receiver.recv() {
                let batch: Vec<T> =
                    [first].into_iter().chain(receiver.try_iter()).take(BATCH).collect();
                let count = batch.len();
                handle(batch);
                pending.fetch_sub(count, SeqCst);
                if count < BATCH {
                    thread::sleep(PAUSE);
                }
            }
        })?;
        Ok(queue)
    }

    /// Never waits: an item for which there is no room comes back.
    pub fn offer(&self, item: T) -> Result<(), T> {
        let has_room = self.pending.fetch_add(1, SeqCst) < self.capacity;
        let sent =
            if has_room { self.sender.send(item).map_err(|unsent| unsent.0) } else { Err(item) };
        sent.inspect_err(|_| _ = self.pending.fetch_sub(1, SeqCst))
    }

    /// Waits until every item has been handled, or none has been for `patience`. Returns how many
    /// are left.
    pub fn flush(&self, patience: Duration) -> usize {
        let (mut least, mut since) = (usize::MAX, Instant::now());
        loop {
            match self.pending.load(SeqCst) {
                0 => return 0,
                left if left < least => (least, since) = (left, Instant::now()),
                left if since.elapsed() > patience => return left,
                _ => thread::sleep(Duration::from_millis(2)),
            }
        }
    }
}

impl<T> Clone for Queue<T> {
    fn clone(&self) -> Self {
        Self { sender: self.sender.clone(), pending: self.pending.clone(), capacity: self.capacity }
    }
}

/// Lets traffic go first when the calling thread shares a core with it. A thread that this one
/// starts inherits that.
pub fn give_way() {
    // Elsewhere the priority is the whole process's.
    if cfg!(target_os = "linux") {
        _ = rustix::process::nice(10);
    }
}

const BATCH: usize = 128;
/// While the thread sleeps, offering an item costs no system call to wake it.
const PAUSE: Duration = Duration::from_millis(20);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_queue_hands_items_back_and_loses_none_that_it_took() {
        let ((open, gate), (done, handled)) = (channel::<()>(), channel());
        let handle = move |batch: Vec<u32>| {
            _ = gate.recv();
            batch.into_iter().for_each(|item| done.send(item).unwrap());
        };
        let queue = Queue::spawn("test", 3, handle).unwrap();
        assert_eq!([1, 2, 3, 4].map(|item| queue.offer(item)), [Ok(()), Ok(()), Ok(()), Err(4)]);
        assert_eq!(queue.flush(Duration::ZERO), 3);
        drop(open);
        assert_eq!(queue.flush(Duration::MAX), 0);
        assert_eq!(queue.offer(5), Ok(()));
        drop(queue);
        assert_eq!(handled.iter().collect::<Vec<_>>(), [1, 2, 3, 5]);
    }
}

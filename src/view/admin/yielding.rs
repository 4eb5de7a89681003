//! Keeps a long document from delaying chunks when it shares their core.
//!
//! A low priority is not enough. Linux lets a thread finish its turn of some milliseconds, even if a
//! thread with a higher priority has woken.

use std::time::{Duration, Instant};
use std::{io, thread};

/// A buffer that offers the core to other threads after every few kilobytes that are written.
pub(super) struct YieldingBuffer {
    bytes: Vec<u8>,
    next_yield: usize,
    /// On a core that is always busy, each yield costs a whole turn. So it stops at this time.
    deadline: Instant,
}

impl YieldingBuffer {
    pub(super) fn new() -> Self {
        Self { bytes: Vec::new(), next_yield: STEP, deadline: Instant::now() + PATIENCE }
    }

    pub(super) fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }
}

impl io::Write for YieldingBuffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.bytes.extend_from_slice(bytes);
        if self.bytes.len() >= self.next_yield {
            self.next_yield = self.bytes.len() + STEP;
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

/// Encoding this much takes about 60 µs.
const STEP: usize = 8 << 10;
/// A probe of `/healthz` waits behind a scrape, and Kubernetes gives it a second.
const PATIENCE: Duration = Duration::from_millis(500);

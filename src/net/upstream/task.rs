//! A task that ends with its owner.

use tokio::task::{JoinHandle, spawn_local};

/// A task on this thread, which is aborted when it is dropped.
pub(super) struct Task<T>(JoinHandle<T>);

impl<T: 'static> Task<T> {
    pub(super) fn spawn(work: impl Future<Output = T> + 'static) -> Self {
        Self(spawn_local(work))
    }

    pub(super) async fn join(mut self) -> Option<T> {
        (&mut self.0).await.ok()
    }

    /// Aborts it, and waits until all that it owns has been dropped.
    pub(super) async fn stop(self) {
        self.0.abort();
        self.join().await;
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}

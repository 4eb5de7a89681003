//! Returns the memory that a peak of traffic took.

use std::sync::Arc;
use std::time::Duration;

use crate::base::memory;
use crate::export::metrics::resident_bytes;
use crate::proxy::Proxy;

/// Trims whenever there is likely something to gain. It never returns.
///
/// A trim holds the allocator's lock, and so delays traffic for a moment. So it waits for the end of
/// a burst, and a steady load causes none.
pub(super) async fn keep_trimming(proxy: Arc<Proxy>) {
    let mut trimmed_size = resident_bytes().unwrap_or_default();
    let mut previous_size = trimmed_size;
    let mut most_connections = 0;
    loop {
        tokio::time::sleep(INTERVAL).await;
        let Some(size) = resident_bytes() else { return };
        let connections = proxy.connections().open;
        most_connections = connections.max(most_connections);
        // Growth may be the buffers of requests that have since become streams.
        let has_grown = size > trimmed_size * 1.25 + SLACK_BYTES;
        let has_emptied = most_connections > 2 * connections + SLACK_CONNECTIONS;
        let is_growing = size > previous_size * 1.05;
        previous_size = size;
        if (has_grown && !is_growing) || has_emptied {
            memory::return_free();
            trimmed_size = resident_bytes().unwrap_or(size);
            most_connections = connections;
        }
    }
}

const INTERVAL: Duration = Duration::from_millis(500);
const SLACK_BYTES: f64 = 1e6;
const SLACK_CONNECTIONS: usize = 50;

//! Reaches the upstreams: names, connections and a pool for each traffic thread.
//!
//! Nothing here knows what a request means, or that it is metered.

mod body;
mod descriptors;
mod dial;
mod endpoint;
mod error;
mod forward_proxy;
mod head;
mod head_gate;
mod http1;
mod http2;
mod pool;
mod short_reads;
mod task;
mod upload;

pub use body::UpstreamBody;
pub use descriptors::close_idle_connections;
pub use endpoint::Endpoint;
pub use error::{Failure, Unprocessed};
pub use http1::Upgraded;
pub use pool::{ConnectionKind, Detached, Pool, PooledConnection, UpstreamPool};
pub use upload::PutBack;

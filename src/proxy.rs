//! Moves traffic between clients and upstreams.
//!
//! Each traffic thread has its own runtime, connections and pool, so nothing on the path of a
//! chunk is shared between threads. A request comes from [`accept`] to its [`connection`], goes
//! through [`forward`] to an upstream, and comes back through the [`relay`] or as a [`body`], or
//! becomes a [`tunnel`]. Its [`exchange`] tells the life cycle and the observation of each step.
//! A tunnel that is a WebSocket to an inference API shows its bytes to a [`websocket`].

mod accept;
mod body;
mod client;
mod client_io;
mod connection;
pub mod discovery;
mod exchange;
mod flush;
mod forward;
mod headers;
mod http1;
mod http2;
mod idle;
mod limits;
mod listing;
mod loaded_config;
pub mod observe;
mod registry;
mod relay;
mod request_body;
mod send;
mod shared;
mod signal;
mod stopwatch;
mod stream_executor;
#[cfg(test)]
mod tests;
mod thread_state;
pub mod tokens;
mod tunnel;
mod websocket;
mod worker;

pub use accept::Listener;
pub use limits::raise_descriptor_limit;
pub use listing::{Lister, Listing};
pub use loaded_config::LoadedConfig;
pub use shared::Proxy;
pub use worker::Workers;

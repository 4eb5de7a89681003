//! Sockets, TLS, and the way to an upstream.

#[cfg(target_os = "linux")]
mod arrival;
pub mod lists;
pub mod reuse_port;
mod socket;
mod stream;
pub mod systemd;
pub mod tls;
pub mod upstream;

pub use socket::{limit_unsent, listen};
pub use stream::{Received, Stream, watch_wall_clock, with_read_buffer};

//! Sockets, TLS, and the way to an upstream.

mod handshake;
mod ignore_write_errors;
mod receive;
pub mod reuse_port;
mod socket;
mod spares;
mod stream;
pub mod systemd;
#[cfg(target_os = "linux")]
mod timestamps;
pub mod tls;
pub mod upstream;

pub use handshake::handshake;
pub use ignore_write_errors::IgnoreWriteErrors;
pub use receive::{Received, with_read_buffer};
pub use socket::{connect, limit_unsent, listen};
pub use spares::{Spares, is_out_of_descriptors};
pub use stream::Stream;

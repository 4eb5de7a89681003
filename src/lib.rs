//! A transparent metering reverse proxy for LLM inference servers.
//!
//! This crate is a program: its interface is its command line, its configuration, its metrics and
//! its request log. `docs/architecture.md` shows how the modules fit together.

// These lints ban the clocks and the I/O that `clippy.toml` lists.
#[deny(clippy::disallowed_methods, clippy::disallowed_types, clippy::disallowed_macros)]
mod analysis;
mod base;
mod cli;
mod config;
mod export;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals;
#[deny(clippy::disallowed_methods, clippy::disallowed_types, clippy::disallowed_macros)]
mod meter;
mod net;
mod proxy;
mod view;

pub use cli::main;

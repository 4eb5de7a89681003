//! A transparent metering reverse proxy for LLM inference servers.

mod budget;
mod config;
mod meter;
mod record;
mod report;
mod slo;
mod text;
mod tokens;
mod wire;

//! Writes the model of a scrape out, in the format that the scraper asks for.

mod format;
mod protobuf;
mod text;

use std::io::{self, Write};

pub use format::Format;

use super::collect::{ConnectionCounts, Scrape};
use super::families;
use super::snapshot::Snapshot;
use crate::config::Config;

/// Writes every metric.
pub fn expose(
    out: &mut impl Write,
    format: Format,
    snapshot: &Snapshot,
    config: &Config,
    connections: ConnectionCounts,
) -> io::Result<()> {
    let scrape = Scrape { snapshot, config, connections };
    for family in families::collect(&scrape) {
        match format {
            Format::Text => text::write_family(out, &family, text::Syntax::Prometheus)?,
            Format::OpenMetrics => text::write_family(out, &family, text::Syntax::OpenMetrics)?,
            Format::Protobuf => protobuf::write_family(out, &family)?,
        }
    }
    if format == Format::OpenMetrics {
        out.write_all(b"# EOF\n")?;
    }
    Ok(())
}

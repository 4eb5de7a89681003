//! `tokentap report`, and the way in which each command that reads logs prints its answer.

use std::io::{self, BufWriter, ErrorKind, Write};

use serde::Serialize;

use crate::base::text;
pub use crate::view::report::{ReportArgs, run};

/// Writes to standard output, and then the warnings to standard error, where they stay in sight.
pub fn print(
    warnings: &[String],
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<(), String> {
    let mut out = BufWriter::new(io::stdout().lock());
    let printed = write(&mut out).and_then(|()| out.flush());
    for warning in warnings {
        _ = writeln!(io::stderr(), "warning: {}", text::isolated(warning));
    }
    match printed {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(format!("cannot write the report: {error}"))
        }
        _ => Ok(()),
    }
}

pub fn write_json(out: &mut dyn Write, answer: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer_pretty(&mut *out, answer)?;
    writeln!(out)
}

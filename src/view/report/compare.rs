//! `tokentap compare`: whether a server became slower, from the logs of two sides.
//!
//! `sides` reads the logs and splits them. `analysis` pairs the upstreams and has `crate::analysis::compare`
//! compare them; serialized, that is the JSON format. `wording` and `html` are as in the report.

mod analysis;
mod args;
mod html;
mod sides;
mod wording;

use std::io::{self, Write};
use std::process::ExitCode;

pub use args::CompareArgs;

use super::args::Format;
use super::{output, terminal};
use crate::analysis::compare::Finding;
use analysis::CompareReport;

/// Fails with 1 if `--fail-above` is given and the second side is slower.
pub fn run(args: CompareArgs) -> Result<ExitCode, String> {
    let config = args.common.configuration()?;
    let (sides, mut warnings) = sides::read(&args, &config)?;
    warnings.extend(config.warnings);
    let report = CompareReport::new(sides, args.threshold(), warnings)?;
    output::print(&report.warnings, |out| match args.common.format {
        Format::Text => write_text(out, &report),
        Format::Html => html::write(out, &report),
        Format::Json => output::write_json(out, &report),
    })?;
    let fails = args.fail_above.is_some() && report.worst.comparison.finding == Finding::Slower;
    Ok(ExitCode::from(u8::from(fails)))
}

fn write_text(out: &mut impl Write, report: &CompareReport) -> io::Result<()> {
    for pair in report.pairs() {
        terminal::heading(out, &wording::title(pair))?;
        terminal::section(out, "", wording::answers(pair))?;
        terminal::section(out, wording::SIDE_BY_SIDE, wording::side_by_side(pair))?;
    }
    Ok(())
}

//! `tokentap report`: from request logs to statistics, a load curve, a capacity and a forecast.
//!
//! `source` finds the records in a file, and `log` turns each into a compact row. `analysis` builds
//! the report from the rows with the help of `crate::analysis::capacity`; serialized, that is the JSON format.
//! `wording` turns it into sentences and tables, which `terminal` and `html` lay out and escape.
//! `compare` is the command of that name, and is built from the same parts.

mod analysis;
mod args;
mod arrivals;
mod compare;
mod curve;
mod extract;
mod forecast;
mod html;
mod lenient;
mod log;
mod names;
mod objects;
mod output;
mod progress;
mod sizing;
mod source;
mod terminal;
mod wording;

pub use args::ReportArgs;
pub use compare::{CompareArgs, run as compare};

use analysis::Report;
use args::Format;
use log::LoadedLogs;

pub fn run(args: ReportArgs) -> Result<(), String> {
    let config = args.common.configuration()?;
    let log =
        LoadedLogs::read(&args.logs, args.by.as_ref(), &args.common, config.classes.as_ref())?;
    let mut report = Report::new(log, &args, &config.upstreams);
    report.warnings.extend(config.warnings);
    output::print(&report.warnings, |out| match args.common.format {
        Format::Text => terminal::write(out, &report),
        Format::Html => html::write(out, &report),
        Format::Json => output::write_json(out, &report),
    })
}

//! The command line of `tokentap compare`.

use std::path::PathBuf;

use crate::view::report::args::{CommonArgs, GroupBy, TimeBound};

/// These are the arguments of `tokentap compare`.
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct CompareArgs {
    /// The log before and the log after; with --at or --by, any number of logs
    #[arg(value_name = "LOG", required = true)]
    pub(super) logs: Vec<PathBuf>,

    /// Compare what arrived before TIME with what arrived from then on; TIME is as for --since
    #[arg(long, value_name = "TIME", value_parser = TimeBound::parse, conflicts_with = "by")]
    pub(super) at: Option<TimeBound>,

    /// Compare two values of `model`, `slo`, `instance`, `upstream` or a label
    #[arg(long, value_name = "KEY", value_parser = GroupBy::parse, requires = "values")]
    pub(super) by: Option<GroupBy>,

    /// The value that stands for before, and the one for after
    #[arg(long, value_name = "A,B", value_parser = two_values, requires = "by")]
    pub(super) values: Option<[String; 2]>,

    /// Count only a change of more than this, in place of 5%, and exit with 1 if it is slower
    #[arg(long, value_name = "PERCENT", value_parser = percentage)]
    pub(super) fail_above: Option<f64>,

    #[command(flatten)]
    pub(super) common: CommonArgs,
}

impl CompareArgs {
    pub(super) fn threshold(&self) -> f64 {
        self.fail_above.unwrap_or(0.05)
    }
}

fn two_values(text: &str) -> Result<[String; 2], &'static str> {
    match text.split(',').map(str::trim).collect::<Vec<_>>()[..] {
        [a, b] if a != b => Ok([a.into(), b.into()]),
        _ => Err("write two different values with a comma between them, such as stable,canary"),
    }
}

fn percentage(text: &str) -> Result<f64, &'static str> {
    let percent = text.strip_suffix('%').unwrap_or(text).parse::<f64>().ok();
    let percent = percent.filter(|&percent| percent >= 0.0 && percent.is_finite());
    percent.map(|percent| percent / 100.0).ok_or("write a percentage, such as 10%")
}

const EXAMPLES: &str = "\
Examples:
  tokentap compare old.jsonl new.jsonl
  tokentap compare requests.jsonl* --at 2026-01-05T14:30 --format html > compare.html
  tokentap compare *.jsonl --by instance --values stable-0,canary-0 --fail-above 10%";

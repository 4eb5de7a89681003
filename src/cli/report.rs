//! `tokentap report`, and the way in which each command that reads logs prints its answer.

use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::PathBuf;

use serde::Serialize;

use super::logs::LogArgs;
use crate::analysis::forecast::WhatIf;
use crate::analysis::report::{Questions, Subject, UpstreamReport};
use crate::base::text;
use crate::config::{ReplicaFlags, ReportConfig, Upstream};
use crate::export::reader::{self, Key};
use crate::view::report::Report;

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct ReportArgs {
    /// Request logs, plain or in gzip or zstd, in any order; `-` is standard input
    #[arg(value_name = "LOG", required = true)]
    paths: Vec<PathBuf>,

    /// Split the statistics by `model`, `slo`, `instance`, or a label such as `tenant`
    #[arg(long, value_name = "KEY")]
    by: Option<Key>,

    #[command(flatten)]
    shared: SharedArgs,

    #[command(flatten)]
    sizing: SizingArgs,
}

/// The flags that `compare` takes too.
#[derive(Debug, clap::Args)]
pub(super) struct SharedArgs {
    /// The form of the report
    #[arg(long, value_enum, default_value_t)]
    pub format: Format,

    #[command(flatten)]
    pub logs: LogArgs,

    #[command(flatten)]
    replica: ReplicaFlags,
}

impl SharedArgs {
    /// What the file and the flags for the limits tell of an upstream.
    pub fn questions(&self, config: &ReportConfig, name: &str) -> Questions {
        let named = |name: &str| config.upstreams.iter().find(|upstream| *upstream.name == *name);
        let upstream = named(name).or_else(|| named(Upstream::WORKLOAD));
        Questions {
            limits: self.replica.over(upstream.map(|it| it.limits).unwrap_or_default()),
            accelerators: upstream.and_then(|it| it.accelerators),
            cost_per_hour: upstream.and_then(|it| it.cost_per_hour),
            ..Questions::default()
        }
    }
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Sizing and cost")]
struct SizingArgs {
    /// The accelerators of one replica, for rates per accelerator
    #[arg(long, value_name = "COUNT", value_parser = positive)]
    accelerators: Option<f64>,

    /// What one replica costs an hour, in any currency, for the cost of a million tokens
    #[arg(long, value_name = "AMOUNT", value_parser = positive)]
    cost_per_hour: Option<f64>,

    /// Tell how many replicas this many requests a second need
    #[arg(long, value_name = "RATE", value_parser = rate)]
    demand: Option<f64>,

    /// Tell how long one replica takes for this many requests like the logged ones
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u64).range(1..))]
    batch: Option<u64>,

    /// Forecast, and size for --demand, with other requests: input=2x, output=2x or cached=50%;
    /// may be repeated
    #[arg(long, value_name = "CHANGE")]
    what_if: Vec<WhatIf>,
}

#[derive(Clone, Copy, Debug, Default, clap::ValueEnum)]
pub(super) enum Format {
    /// Tables for a terminal
    #[default]
    Text,
    /// Every figure, unrounded
    Json,
    /// One self-contained page with plots
    Html,
}

pub fn run(args: ReportArgs) -> Result<(), String> {
    let (query, config) = args.shared.logs.query(args.by.clone())?;
    let log = reader::read(&args.paths, &query)?;
    let SizingArgs { accelerators, cost_per_hour, demand, batch, ref what_if } = args.sizing;
    let upstreams = log.upstreams.iter().filter_map(|(name, upstream)| {
        let configured = args.shared.questions(&config, name);
        let questions = Questions {
            has_groups: args.by.is_some(),
            limits: configured.limits,
            accelerators: accelerators.or(configured.accelerators),
            cost_per_hour: cost_per_hour.or(configured.cost_per_hour),
            demand,
            batch,
            what_if: what_if.clone(),
        };
        let (rows, is_partial) = (&upstream.rows, upstream.is_partial);
        UpstreamReport::new(Subject { log: &log, name, rows, is_partial }, &questions)
    });
    let report = Report::new(&log, args.by.as_ref().map(Key::name), upstreams.collect());
    print(&log.warnings, |out| match args.shared.format {
        Format::Text => report.document(false).write_text(out),
        Format::Html => report.document(true).write_html(out),
        Format::Json => write_json(out, &report),
    })
}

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

fn positive(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|&number: &f64| number > 0.0 && number.is_finite());
    number.ok_or("write a number above 0, such as 8 or 2.5")
}

fn rate(text: &str) -> Result<f64, &'static str> {
    positive(text.strip_suffix("/s").unwrap_or(text))
}

const EXAMPLES: &str = "\
Examples:
  tokentap report requests.jsonl
  tokentap report requests.jsonl* --by model --format html > report.html
  tokentap report requests.jsonl --since 2h --slo-ttft 500ms --slo-tpot 30ms
  tokentap report requests.jsonl --accelerators 8 --cost-per-hour 24 --demand 150
  tokentap report requests.jsonl --demand 150 --what-if input=2x
  kubectl logs my-pod -c tokentap | tokentap report -";

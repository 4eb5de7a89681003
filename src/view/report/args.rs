//! The command line of `tokentap report`.

use std::path::PathBuf;
use std::time::Duration;

use jiff::tz::TimeZone;
use jiff::{Timestamp, civil};

use crate::analysis::capacity::Micros;
use crate::config::{self, ReplicaFlags, ReportConfig, SloFlags};
use crate::meter::record::Record;

/// These are the arguments of `tokentap report`.
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct ReportArgs {
    /// Request logs, plain or in gzip or zstd, in any order; `-` is standard input
    #[arg(value_name = "LOG", required = true)]
    pub(super) logs: Vec<PathBuf>,

    /// Split the statistics by `model`, `slo`, `instance`, or a label such as `tenant`
    #[arg(long, value_name = "KEY", value_parser = GroupBy::parse)]
    pub(super) by: Option<GroupBy>,

    #[command(flatten)]
    pub(super) sizing: SizingArgs,

    #[command(flatten)]
    pub(super) common: CommonArgs,
}

/// These arguments ask about hardware and cost.
#[derive(Debug, Default, clap::Args)]
pub struct SizingArgs {
    /// The accelerators of one replica, for rates per accelerator
    #[arg(long, value_name = "COUNT", value_parser = positive, help_heading = "Sizing and cost")]
    pub(super) accelerators: Option<f64>,

    /// What one replica costs an hour, in any currency, for the cost of a million tokens
    #[arg(long, value_name = "AMOUNT", value_parser = positive, help_heading = "Sizing and cost")]
    pub(super) cost_per_hour: Option<f64>,

    /// Tell how many replicas this many requests a second need
    #[arg(long, value_name = "RATE", value_parser = rate, help_heading = "Sizing and cost")]
    pub(super) demand: Option<f64>,

    /// Tell how long one replica takes for this many requests like the logged ones
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u64).range(1..))]
    #[arg(help_heading = "Sizing and cost")]
    pub(super) batch: Option<u64>,
}

/// These are the arguments that every command that reads logs takes.
#[derive(Debug, clap::Args)]
pub struct CommonArgs {
    /// The form of the report
    #[arg(long, value_enum, default_value_t)]
    pub(super) format: Format,

    /// Leave out what arrived before TIME: 2026-01-05, 2026-01-05T14:30 (UTC unless it has an
    /// offset), or a duration such as 2h, counted back from the last request of the logs
    #[arg(long, value_name = "TIME", value_parser = TimeBound::parse, help_heading = "Interval")]
    pub(super) since: Option<TimeBound>,

    /// Leave out what arrived at TIME or later
    #[arg(long, value_name = "TIME", value_parser = TimeBound::parse, help_heading = "Interval")]
    pub(super) until: Option<TimeBound>,

    /// Leave out this much of the start of each upstream's interval
    #[arg(long, value_name = "DURATION", value_parser = config::parse_duration)]
    #[arg(help_heading = "Interval")]
    pub(super) warm_up: Option<Duration>,

    /// Judge the requests again by this file's classes, found by their logged names, and take
    /// accelerators, costs and limits from its upstreams
    #[arg(long, value_name = "FILE")]
    pub(super) config: Option<PathBuf>,

    #[command(flatten)]
    pub(super) slo: SloFlags,

    #[command(flatten)]
    pub(super) replica: ReplicaFlags,
}

impl CommonArgs {
    pub fn configuration(&self) -> Result<ReportConfig, String> {
        Ok(ReportConfig::load(self.config.as_deref(), &self.slo)?)
    }
}

/// A format is one way to write the report.
#[derive(Clone, Copy, Debug, Default, clap::ValueEnum)]
pub enum Format {
    /// Tables for a terminal
    #[default]
    Text,
    /// Every figure, unrounded
    Json,
    /// One self-contained page with plots
    Html,
}

/// This is the field that `--by` splits the statistics by.
#[derive(Clone, Debug)]
pub enum GroupBy {
    Model,
    Slo,
    Instance,
    Upstream,
    Label(String),
}

impl GroupBy {
    pub fn parse(name: &str) -> Result<Self, String> {
        Ok(match name {
            "model" => Self::Model,
            "slo" => Self::Slo,
            "instance" => Self::Instance,
            "upstream" => Self::Upstream,
            label => Self::Label(label.into()),
        })
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Model => "model",
            Self::Slo => "slo",
            Self::Instance => "instance",
            Self::Upstream => "upstream",
            Self::Label(label) => label,
        }
    }

    pub fn value<'a>(&self, record: &'a Record) -> Option<&'a str> {
        match self {
            Self::Model => record.model.as_deref(),
            Self::Slo => record.slo.as_deref(),
            Self::Instance => record.instance.as_deref(),
            Self::Upstream => Some(&record.upstream),
            Self::Label(label) => record.labels.as_ref()?.get(&**label)?.as_deref(),
        }
    }
}

/// A time bound is one end of the interval, as given by `--since` or `--until`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TimeBound {
    At(Timestamp),
    /// This long before the last arrival in the logs.
    BeforeLast(Duration),
}

impl TimeBound {
    pub fn parse(text: &str) -> Result<Self, String> {
        let in_utc = || TimeZone::UTC.to_timestamp(text.parse::<civil::DateTime>()?);
        match text.parse().or_else(|_| in_utc()) {
            Ok(time) => Ok(Self::At(time)),
            Err(_) => config::parse_duration(text).map(Self::BeforeLast).map_err(|_| {
                "write a time such as 2026-01-05 or 2026-01-05T14:30:00Z, or a duration such as 2h"
                    .into()
            }),
        }
    }

    /// The time, unless it depends on a last arrival that is not known yet.
    pub fn resolve(self, last_arrival: Option<Micros>) -> Option<Micros> {
        match self {
            Self::At(time) => Some(time.into()),
            Self::BeforeLast(duration) => Some(last_arrival?.plus(-duration.as_secs_f64())),
        }
    }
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
  tokentap report requests.jsonl --slots 256 --kv-tokens 420000
  kubectl logs my-pod -c tokentap | tokentap report -";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bound_is_a_time_in_utc_or_a_duration() {
        let at = |time: &str| Ok(TimeBound::At(time.parse().unwrap()));
        assert_eq!(TimeBound::parse("2026-01-05"), at("2026-01-05T00:00:00Z"));
        assert_eq!(TimeBound::parse("2026-01-05 14:30"), at("2026-01-05T14:30:00Z"));
        assert_eq!(TimeBound::parse("2026-01-05T14:30:00+02:00"), at("2026-01-05T12:30:00Z"));
        assert_eq!(TimeBound::parse("2h"), Ok(TimeBound::BeforeLast(Duration::from_secs(7200))));
        assert!(TimeBound::parse("yesterday").is_err());
    }
}

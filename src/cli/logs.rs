//! The flags that choose and judge the records of request logs.

use std::path::PathBuf;
use std::time::Duration;

use jiff::tz::TimeZone;

use crate::config::{self, ReportConfig, SloFlags};
use crate::export::reader::{Condition, Interval, Judge, Key, Query, TimeBound};

#[derive(Debug, clap::Args)]
#[command(mut_args = for_logged_requests)]
pub struct LogArgs {
    /// Keep only the requests with this upstream, model, slo, instance or label, such as
    /// tenant=acme; repeat it for another value or another key
    #[arg(long = "where", value_name = "KEY=VALUE", help_heading = "Which requests")]
    filter: Vec<Condition>,

    /// Leave out what arrived before TIME: 2026-01-05, 2026-01-05T14:30, the same with an offset,
    /// or a duration such as 2h, counted back from the last request
    #[arg(long, value_name = "TIME", help_heading = "Which requests")]
    since: Option<TimeBound>,

    /// Leave out what arrived at TIME or later
    #[arg(long, value_name = "TIME", help_heading = "Which requests")]
    until: Option<TimeBound>,

    /// Leave out this much of the start of each upstream's interval
    #[arg(long, value_name = "DURATION", value_parser = config::parse_duration)]
    #[arg(help_heading = "Which requests")]
    pub warm_up: Option<Duration>,

    /// Judge the requests again by this file's classes, found by their logged names; a report also
    /// takes accelerators, costs and limits from its upstreams
    #[arg(long, value_name = "FILE", help_heading = JUDGING)]
    config: Option<PathBuf>,

    #[command(flatten)]
    slo: SloFlags,
}

impl LogArgs {
    /// The query's times are in UTC. The configuration's warnings come out among the log's.
    pub fn query(&self, by: Option<Key>) -> Result<(Query, ReportConfig), String> {
        let config = ReportConfig::load(self.config.as_deref(), &self.slo)
            .map_err(|error| error.to_string())?;
        let warm_up = self.warm_up.unwrap_or_default();
        let query = Query {
            by,
            filter: Condition::joined(&self.filter),
            interval: Interval {
                since: self.since,
                until: self.until,
                warm_up,
                zone: TimeZone::UTC,
            },
            judge: Judge { classes: config.defined.clone(), flags: self.slo.clone() },
            doubts: config.warnings.clone(),
            keeps_others: false,
        };
        Ok((query, config))
    }
}

/// The proxy's flags for objectives have no defaults here, and hold for every class.
fn for_logged_requests(arg: clap::Arg) -> clap::Arg {
    if !arg.get_id().as_str().starts_with("slo_") {
        return arg;
    }
    let help = arg.get_help().map(ToString::to_string).unwrap_or_default();
    let help = help.split(" [default:").next().unwrap_or_default().to_owned();
    arg.help(help).help_heading(JUDGING)
}

const JUDGING: &str = "Judging again (what is not given stays as it was logged)";

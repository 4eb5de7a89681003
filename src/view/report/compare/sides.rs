//! Reads the logs, and splits their requests into the two sides of a comparison.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::args::CompareArgs;
use crate::analysis::capacity::Row;
use crate::analysis::compare::Observations;
use crate::analysis::forecast::{Forecast, Unknown};
use crate::config::{self, ReportConfig};
use crate::view::report::analysis::{Settings, UpstreamReport};
use crate::view::report::args::{GroupBy, SizingArgs, TimeBound};
use crate::view::report::log::LoadedLogs;
use crate::view::report::source;

/// A side is what stands for before, or for after. It has at least one upstream.
pub struct Side {
    /// What the output calls it: a file, a time or a value.
    pub label: String,
    pub upstreams: Vec<SideUpstream>,
}

/// These are one side's requests to one upstream.
pub struct SideUpstream {
    pub report: UpstreamReport,
    pub observations: Observations,
    /// Whether its replicas served other requests meanwhile, so that its own show no capacity.
    pub shares_replicas: bool,
}

/// Returns the sides before and after, and the warnings from reading them.
pub fn read(args: &CompareArgs, config: &ReportConfig) -> Result<([Side; 2], Vec<String>), String> {
    let read = |paths: &[PathBuf]| {
        LoadedLogs::read(paths, args.by.as_ref(), &args.common, config.classes.as_ref())
    };
    let splitter = Splitter { args, configured: &config.upstreams };
    if let Some(at) = args.at {
        let log = read(&args.logs)?;
        return Ok((splitter.at(&log, at)?, log.warnings));
    }
    if let Some((key, values)) = args.by.as_ref().zip(args.values.as_ref()) {
        let log = read(&args.logs)?;
        let [before, after] = values.each_ref().map(|value| splitter.by(&log, key, value));
        return Ok(([before?, after?], log.warnings));
    }
    if args.logs.len() != 2 {
        return Err("give two logs, before and after, or split any number with --at or --by".into());
    }
    let mut warnings = Vec::new();
    let mut whole = |index: usize| {
        let log = read(&args.logs[index..=index])?;
        warnings.extend_from_slice(&log.warnings);
        Ok::<_, String>(splitter.side(&log, source::name(&args.logs[index]), |_| true))
    };
    Ok(([whole(0)?, whole(1)?], warnings))
}

struct Splitter<'a> {
    args: &'a CompareArgs,
    configured: &'a [config::Upstream],
}

impl Splitter<'_> {
    fn at(&self, log: &LoadedLogs, at: TimeBound) -> Result<[Side; 2], String> {
        let arrivals = log.upstreams.values().flatten().map(|row| row.arrival);
        let (Some(first), Some(last)) = (arrivals.clone().min(), arrivals.max()) else {
            return Err("the logs have no request".into());
        };
        let at = at.resolve(Some(last)).unwrap_or(last);
        // A server that was just replaced is as cold as one at the start of the log.
        let warm = at.plus(self.args.common.warm_up.unwrap_or_default().as_secs_f64());
        if at <= first || warm > last {
            return Err(format!(
                "--at leaves one side with no request: they arrived from {:.0} to {:.0}",
                first.timestamp(),
                last.timestamp()
            ));
        }
        Ok([
            self.side(log, format!("until {:.0}", at.timestamp()), |row| row.arrival < at),
            self.side(log, format!("from {:.0}", warm.timestamp()), |row| row.arrival >= warm),
        ])
    }

    fn by(&self, log: &LoadedLogs, key: &GroupBy, value: &str) -> Result<Side, String> {
        let key = key.name();
        let present: BTreeSet<_> =
            log.upstreams.values().flatten().map(|it| it.ids.group).collect();
        let Some(&group) = present.iter().find(|&&group| log.groups.name(group) == value) else {
            let names = present.iter().map(|&group| format!("`{}`", log.groups.name(group)));
            let names = names.take(MAX_NAMED).collect::<Vec<_>>().join(", ");
            return Err(format!(
                "no request has the {key} `{value}`: --values takes two of {names}"
            ));
        };
        Ok(self.side(log, format!("{key} {value}"), |row| row.ids.group == group))
    }

    fn side(&self, log: &LoadedLogs, label: String, includes: impl Fn(&Row) -> bool) -> Side {
        let upstream = |(name, rows): (&String, &Vec<Row>)| {
            let settings = Settings {
                criteria: &log.classes,
                objectives: &log.objectives,
                replica: self.args.common.replica,
                groups: None,
                sizing: &SizingArgs::default(),
                configured: self.configured.iter().find(|upstream| *upstream.name == **name),
            };
            let own = rows.iter().copied().filter(&includes).collect();
            let mut report = UpstreamReport::new(name.clone(), own, settings)?;
            let shares_replicas = shares_replicas(rows, &includes);
            if shares_replicas {
                (report.capacity, report.no_capacity) = (None, None);
                report.forecast = Forecast::from(Unknown::ModelDoesNotFit).into();
            }
            report.rows = Vec::new();
            let observations = Observations::new(rows, &includes);
            Some(SideUpstream { report, observations, shares_replicas })
        };
        Side { label, upstreams: log.upstreams.iter().filter_map(upstream).collect() }
    }
}

/// Whether any instance had other arrivals between its first and its last of this side.
fn shares_replicas(rows: &[Row], includes: impl Fn(&Row) -> bool) -> bool {
    rows.chunk_by(|a, b| a.ids.instance == b.ids.instance).any(|rows| {
        let own = rows.iter().filter(|row| includes(row)).map(|row| row.arrival);
        let Some((first, last)) = own.clone().min().zip(own.max()) else { return false };
        let mut others = rows.iter().filter(|row| row.is_judged() && !includes(row));
        others.any(|row| (first..=last).contains(&row.arrival))
    })
}

const MAX_NAMED: usize = 20;

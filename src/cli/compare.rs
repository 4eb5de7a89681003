//! `tokentap compare`: reads the logs, chooses the sides, and turns the finding into an exit code.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::ExitCode;

use jiff::tz::TimeZone;

use super::report::{Format, SharedArgs, print, write_json};
use crate::analysis::compare::{Finding, Member, Pair, Selection};
use crate::analysis::row::{Log, Row};
use crate::config::ReportConfig;
use crate::export::reader::{self, Key, TimeBound};
use crate::view::compare::{CompareReport, Findings};

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct CompareArgs {
    /// The log before and the log after; with --at or --by, any number of logs
    #[arg(value_name = "LOG", required = true)]
    paths: Vec<PathBuf>,

    /// Compare what arrived before TIME with what arrived from then on; TIME is as for --since
    #[arg(long, value_name = "TIME", conflicts_with = "by")]
    at: Option<TimeBound>,

    /// Compare each value of `instance`, `model`, `slo` or a label with the rest
    #[arg(long, value_name = "KEY")]
    by: Option<Key>,

    /// Compare only these two values of --by, as before and after; the key may then be `upstream`
    #[arg(long, value_name = "A,B", value_parser = two_values, requires = "by")]
    values: Option<[String; 2]>,

    /// Count only a change of more than this, in place of 5%. Exit with 1 if it is slower or
    /// worse, and with 3 if that is unknown
    #[arg(long, value_name = "PERCENT", value_parser = percentage)]
    fail_above: Option<f64>,

    #[command(flatten)]
    shared: SharedArgs,
}

pub fn run(args: CompareArgs) -> Result<ExitCode, String> {
    let (mut query, config) = args.shared.logs.query(args.by.clone())?;
    query.keeps_others = true;
    let inputs = match (args.at.is_some() || args.by.is_some(), args.paths.len()) {
        (true, all) => args.paths.chunks(all),
        (false, 2) => args.paths.chunks(1),
        _ => {
            return Err(
                "give two logs, before and after, or split any number with --at or --by".into()
            );
        }
    };
    let logs: Vec<_> = inputs.map(|paths| reader::read(paths, &query)).collect::<Result<_, _>>()?;
    let mut warnings = logs[0].warnings.clone();
    let later = logs[1..].iter().flat_map(|log| &log.warnings);
    warnings.extend(later.filter(|warning| !logs[0].warnings.contains(warning)).cloned());

    let threshold = args.fail_above.unwrap_or(0.05);
    let findings =
        Comparer { args: &args, config, threshold, warnings: &mut warnings }.find(&logs)?;
    let report = CompareReport { findings, filter: logs[0].filter.clone(), warnings };
    print(&report.warnings, |out| match args.shared.format {
        Format::Text => report.document().write_text(out),
        Format::Html => report.document().write_html(out),
        Format::Json => write_json(out, &report),
    })?;
    Ok(ExitCode::from(match args.fail_above.and(Some(report.finding())) {
        Some(Finding::Worse | Finding::Slower) => 1,
        Some(Finding::Unknown) => 3,
        Some(Finding::Same | Finding::Faster) | None => 0,
    }))
}

struct Comparer<'a> {
    args: &'a CompareArgs,
    config: ReportConfig,
    threshold: f64,
    warnings: &'a mut Vec<String>,
}

impl Comparer<'_> {
    fn find(self, logs: &[Log]) -> Result<Findings, String> {
        match self.args {
            CompareArgs { at: Some(at), .. } => self.at(&logs[0], *at),
            CompareArgs { by: Some(key), values: Some(values), .. } => {
                self.two(&logs[0], key, values)
            }
            CompareArgs { by: Some(key), .. } => self.fleet(&logs[0], key),
            CompareArgs { paths, .. } => self.pairs([0, 1].map(|side| Selection {
                label: reader::name(&paths[side]),
                log: &logs[side],
                includes: &|_| true,
            })),
        }
    }

    fn at(self, log: &Log, at: TimeBound) -> Result<Findings, String> {
        let arrivals = rows(log).map(|row| row.arrival);
        let ends = arrivals.clone().min().zip(arrivals.max());
        let (first, last) = ends.ok_or("the logs have no request")?;
        let at = at.resolve(&TimeZone::UTC, last);
        // A server that was just replaced is as cold as one at the start of the log.
        let warm = at.plus(self.args.shared.logs.warm_up.unwrap_or_default().as_secs_f64());
        if at <= first || warm > last {
            return Err(format!(
                "--at leaves one side with no request: they arrived from {:.0} to {:.0}",
                first.timestamp(),
                last.timestamp()
            ));
        }
        let [until, from] = [at, warm].map(|time| format!("{:.0}", time.timestamp()));
        self.pairs([
            Selection { label: format!("until {until}"), log, includes: &|row| row.arrival < at },
            Selection { label: format!("from {from}"), log, includes: &|row| row.arrival >= warm },
        ])
    }

    fn two(self, log: &Log, key: &Key, values: &[String; 2]) -> Result<Findings, String> {
        let present: BTreeSet<_> = rows(log).map(|row| row.ids.group).collect();
        let includes = |value: &String| {
            let Some(&group) = present.iter().find(|&&group| log.groups[group] == *value) else {
                let names = present.iter().map(|&group| format!("`{}`", log.groups[group]));
                let names = names.take(MAX_NAMED).collect::<Vec<_>>().join(", ");
                return Err(format!(
                    "no request has the {key} `{value}`: --values takes two of {names}"
                ));
            };
            Ok(move |row: &Row| row.ids.group == group)
        };
        let includes = [includes(&values[0])?, includes(&values[1])?];
        self.pairs([0, 1].map(|side| Selection {
            label: format!("{key} {}", values[side]),
            log,
            includes: &includes[side],
        }))
    }

    fn pairs(self, sides: [Selection<'_>; 2]) -> Result<Findings, String> {
        let questions = |name: &str| self.args.shared.questions(&self.config, name);
        let mut pairs = Pair::all(&sides, self.threshold, questions, self.warnings).into_iter();
        let worst = pairs.next().ok_or(
            "the two sides have no upstream in common: choose two with --by upstream --values A,B",
        )?;
        Ok(Findings::Pairs { worst: worst.into(), other_upstreams: pairs.collect() })
    }

    fn fleet(self, log: &Log, key: &Key) -> Result<Findings, String> {
        let groups = Member::all(log, self.threshold, self.warnings);
        let worst = groups.first().ok_or_else(|| {
            format!(
                "no {key} has another to be compared with, on the same upstream and model: give \
                 the logs of more replicas, or choose two with --values A,B"
            )
        })?;
        Ok(Findings::Fleet { finding: worst.comparison.finding, by: key.to_string(), groups })
    }
}

fn rows(log: &Log) -> impl Iterator<Item = &Row> + Clone {
    log.upstreams.values().flat_map(|upstream| &upstream.rows)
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

const MAX_NAMED: usize = 20;

const EXAMPLES: &str = "\
Examples:
  tokentap compare old.jsonl new.jsonl --fail-above 10%
  tokentap compare requests.jsonl* --at 2026-01-05T14:30 --format html > compare.html
  tokentap compare *.jsonl --by instance
  tokentap compare *.jsonl --by instance --values stable-0,canary-0";

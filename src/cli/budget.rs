//! `tokentap budget`.

use std::io::{self, Write};
use std::ops::Range;
use std::path::PathBuf;

use jiff::tz::{self, TimeZone};

use super::logs::LogArgs;
use super::report::{print, write_json};
use crate::analysis::row::Micros;
use crate::export::reader::{self, Key, TimeBound};
use crate::view::budget::{Json, document, exceptions, write_csv};

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct BudgetArgs {
    /// Request logs, plain or in gzip or zstd, in any order; `-` is standard input
    #[arg(value_name = "LOG", required = true)]
    paths: Vec<PathBuf>,

    /// Give each `model`, each `instance`, or each value of a label such as `tenant` its own budget
    #[arg(long, value_name = "KEY")]
    by: Option<Key>,

    /// The zone of the days, and of the times in flags that have no offset, such as Europe/Berlin
    #[arg(long, value_name = "ZONE", value_parser = time_zone, default_value = "UTC")]
    time_zone: TimeZone,

    /// Leave out agreed maintenance, such as 2026-01-10T02:00..2026-01-10T04:00; may be repeated
    #[arg(long, value_name = "FROM..UNTIL", value_parser = window)]
    except: Vec<Range<TimeBound>>,

    /// The form of the output
    #[arg(long, value_enum, default_value_t)]
    format: Format,

    #[command(flatten)]
    logs: LogArgs,
}

#[derive(Clone, Copy, Debug, Default, clap::ValueEnum)]
enum Format {
    /// Tables for a terminal
    #[default]
    Text,
    /// Every figure, unrounded
    Json,
    /// The rows of the JSON, for a spreadsheet
    Csv,
    /// One self-contained page, to send or to print
    Html,
}

pub fn run(args: BudgetArgs) -> Result<(), String> {
    // A bound that counts back is not known yet, but two of them keep their order.
    let resolve = |bound: TimeBound| bound.resolve(&args.time_zone, Micros(0));
    if args.except.iter().any(|window| resolve(window.start) >= resolve(window.end)) {
        return Err("--except ends before it begins: write FROM..UNTIL, the earlier first".into());
    }
    let (mut query, _) = args.logs.query(args.by)?;
    query.interval.zone = args.time_zone;
    let budget = reader::budget(&args.paths, &query, &args.except)?;
    print(&budget.warnings, |out| match args.format {
        Format::Text => document(&budget).write_text(out),
        Format::Html => document(&budget).write_html(out),
        Format::Json => write_json(out, &Json::new(&budget)),
        Format::Csv => write_csv(out, &budget),
    })?;
    // A table has no place to say so.
    if let Format::Csv = args.format {
        exceptions(&budget).for_each(|note| _ = writeln!(io::stderr(), "left out: {note}"));
    }
    Ok(())
}

fn time_zone(name: &str) -> Result<TimeZone, String> {
    TimeZone::get(name).map_err(|_| {
        let wanted = name.to_lowercase().replace(' ', "_");
        let mut zones: Vec<_> = tz::db().available().map(|zone| zone.to_string()).collect();
        zones.sort_by_cached_key(|zone| {
            let zone = zone.to_lowercase();
            let place = zone.rsplit('/').next().unwrap_or_default();
            strsim::levenshtein(&zone, &wanted).min(strsim::levenshtein(place, &wanted))
        });
        zones.truncate(3);
        format!("write UTC or a name from the IANA database; the nearest are {}", zones.join(", "))
    })
}

fn window(text: &str) -> Result<Range<TimeBound>, &'static str> {
    const HOW: &str = "write two times or two durations with .. between them, such as \
                       2026-01-10T02:00..2026-01-10T04:00";
    let (from, until) = text.split_once("..").ok_or(HOW)?;
    let (from, until) = from.parse().ok().zip(until.parse().ok()).ok_or(HOW)?;
    let counts_back = |bound| matches!(bound, TimeBound::BeforeLast(_));
    if counts_back(from) == counts_back(until) { Ok(from..until) } else { Err(HOW) }
}

const EXAMPLES: &str = "\
Examples:
  tokentap budget requests.jsonl* --by tenant
  tokentap budget logs/*.zst --since 2026-01-01 --until 2026-02-01 --time-zone Europe/Berlin \\
      --where tenant=acme --except 2026-01-10T02:00..2026-01-10T04:00 --format html > acme.html";

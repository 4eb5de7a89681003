//! A budget as rows for programs, in JSON and in CSV.

use std::io::{self, Write};

use jiff::Timestamp;
use jiff::civil::Date;
use serde::{Serialize, Serializer};

use super::zone_name;
use crate::analysis::budget::{Account, ErrorBudget};
use crate::analysis::row::InputSummary;
use crate::base::text;
use crate::meter::record::Verdict;

#[derive(Serialize)]
pub struct Json<'a> {
    input: &'a InputSummary,
    warnings: &'a [String],
    from: Timestamp,
    until: Timestamp,
    time_zone: &'a str,
    by: Option<&'a str>,
    r#where: &'a [String],
    except: Vec<Excepted>,
    #[serde(serialize_with = "each_row")]
    rows: &'a [Account],
}

#[derive(Serialize)]
struct Excepted {
    from: Timestamp,
    until: Timestamp,
    judged: u64,
    misses: u64,
}

impl<'a> Json<'a> {
    pub fn new(
        ErrorBudget { statement, by, filter, input, warnings, .. }: &'a ErrorBudget,
    ) -> Self {
        let except = statement.exceptions.iter().map(|exception| Excepted {
            from: exception.window.start.timestamp(),
            until: exception.window.end.timestamp(),
            judged: exception.tally.judged(),
            misses: exception.tally.misses,
        });
        Self {
            input,
            warnings,
            from: statement.interval.start.timestamp(),
            until: statement.interval.end.timestamp(),
            time_zone: zone_name(&statement.zone),
            by: by.as_deref(),
            r#where: filter,
            except: except.collect(),
            rows: &statement.accounts,
        }
    }
}

fn each_row<S: Serializer>(accounts: &[Account], to: S) -> Result<S::Ok, S::Error> {
    to.collect_seq(accounts.iter().flat_map(Line::all))
}

pub fn write_csv(out: &mut dyn Write, budget: &ErrorBudget) -> io::Result<()> {
    let mut csv = csv::Writer::from_writer(out);
    for account in &budget.statement.accounts {
        let [upstream, slo] = [&account.upstream, &account.class].map(|name| inert(name));
        let group = account.group.as_deref().map(inert);
        for line in Line::all(account) {
            let line = Line { upstream: &upstream, slo: &slo, group: group.as_deref(), ..line };
            // The caller must see a closed pipe for what it is.
            csv.serialize(line).map_err(|error| match error.into_kind() {
                csv::ErrorKind::Io(error) => error,
                _ => io::ErrorKind::InvalidData.into(),
            })?;
        }
    }
    csv.flush()
}

/// Puts an apostrophe before whatever a spreadsheet would take for a formula. In many countries, a
/// semicolon begins a new cell.
fn inert(name: &str) -> String {
    let guarded = |cell: &str| {
        let start = cell.trim_start_matches(|it: char| it.is_whitespace() || it == '"');
        let is_formula = start.starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
        format!("{}{cell}", if is_formula { "'" } else { "" })
    };
    text::printable(name).split(';').map(guarded).collect::<Vec<_>>().join(";")
}

/// One row of the JSON and of the CSV.
#[derive(Serialize)]
struct Line<'a> {
    upstream: &'a str,
    slo: &'a str,
    group: Option<&'a str>,
    day: Option<Date>,
    judged: u64,
    misses: u64,
    attainment: Option<f64>,
    target: Option<f64>,
    budget_used: Option<f64>,
    misses_allowed: f64,
    budget_left: Option<f64>,
    slow_start: u64,
    stalled: u64,
    slow_tokens: u64,
    slow_total: u64,
    failed: u64,
    excluded: u64,
}

impl<'a> Line<'a> {
    /// The whole interval, and then each day.
    fn all(account: &'a Account) -> impl Iterator<Item = Self> {
        let whole = (None, &account.whole, account.whole.used().map(|used| 1.0 - used));
        let days = account.days().map(|(day, counts, left)| (Some(day), counts, left));
        [whole].into_iter().chain(days).map(|(day, counts, budget_left)| Self {
            upstream: &account.upstream,
            slo: &account.class,
            group: account.group.as_deref(),
            day,
            judged: counts.tally().judged(),
            misses: counts.tally().misses,
            attainment: counts.tally().attainment(),
            target: counts.target(),
            budget_used: counts.used(),
            misses_allowed: counts.allowed(),
            budget_left,
            slow_start: counts.of(Verdict::SlowStart),
            stalled: counts.of(Verdict::Stalled),
            slow_tokens: counts.of(Verdict::SlowTokens),
            slow_total: counts.of(Verdict::SlowTotal),
            failed: counts.of(Verdict::Failed),
            excluded: counts.of(Verdict::Excluded),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_cell_becomes_a_formula() {
        for (name, cell) in [
            ("=1+1", "'=1+1"),
            (" @SUM(A1)", "' @SUM(A1)"),
            ("a;-2+3", "a;'-2+3"),
            ("\t=1", r"\t=1"),
            ("gpt-4+tools", "gpt-4+tools"),
        ] {
            assert_eq!(inert(name), cell);
        }
    }
}

//! Error budgets: how many misses a target allows, and how many there were, by day.

use std::collections::{BTreeMap, HashMap};
use std::ops::{AddAssign, Range};

use enum_map::EnumMap;
use jiff::civil::Date;
use jiff::tz::TimeZone;

use super::row::{ClassCriteria, InputSummary, Micros, Table};
use super::statistics::{Tally, ratio};
use crate::meter::record::Verdict;

/// Everything that `tokentap budget` prints.
pub struct ErrorBudget {
    pub statement: Statement,
    pub by: Option<String>,
    /// The conditions of `--where`, such as `tenant=a`.
    pub filter: Vec<String>,
    pub input: InputSummary,
    pub warnings: Vec<String>,
    /// The same, but naming no file, for a page that leaves the house.
    pub discreet_warnings: Vec<String>,
}

pub struct Statement {
    /// The bounds that were given, or else the first and the last arrival.
    pub interval: Range<Micros>,
    /// The first arrival and the last.
    pub arrivals: Range<Micros>,
    pub zone: TimeZone,
    pub exceptions: Vec<Exception>,
    /// Sorted by upstream, class and group.
    pub accounts: Vec<Account>,
}

impl Statement {
    /// Warns if the interval begins or ends with over a day of nothing, as when logs are missing.
    pub fn doubt(&self) -> Option<String> {
        let Self { interval, arrivals, zone, .. } = self;
        let gaps = [
            arrivals.start.seconds_since(interval.start),
            interval.end.seconds_since(arrivals.end),
        ];
        let [first, last] =
            [arrivals.start, arrivals.end].map(|time| zone.to_datetime(time.timestamp()).date());
        (gaps.iter().any(|&gap| gap > 86_400.0))
            .then(|| format!("the logs have requests only from {first} to {last}"))
    }
}

/// A time that does not count, and what arrived in it.
pub struct Exception {
    pub window: Range<Micros>,
    pub tally: Tally,
}

/// The budget of one upstream's class, or of one group within it.
#[derive(Default)]
pub struct Account {
    pub upstream: String,
    pub class: String,
    /// `None` without `--by`, and for the requests that have no value.
    pub group: Option<String>,
    /// What was promised, each with the day on which it came into force, oldest first.
    pub terms: Vec<(Date, ClassCriteria)>,
    pub whole: Counts,
    /// The days that had a request, in order.
    days: Vec<(Date, Counts)>,
    /// The numbers of the terms that held on the last of them.
    last_classes: Vec<u16>,
}

impl Account {
    /// Each day, with the share of the whole interval's budget that was left at its end.
    pub fn days(&self) -> impl Iterator<Item = (Date, &Counts, Option<f64>)> {
        self.days.iter().scan(0, |misses, (date, counts)| {
            *misses += counts.tally().misses;
            let used = ratio(*misses as f64, self.whole.allowed());
            Some((*date, counts, used.map(|used| 1.0 - used)))
        })
    }
}

#[derive(Clone, Copy, Default)]
pub struct Counts {
    verdicts: EnumMap<Verdict, u64>,
    /// Each judged request adds 1 − its own target. The sum is kept in whole billionths, so that
    /// exactly the allowed misses use exactly the whole budget.
    allowance: u64,
}

impl Counts {
    fn new(verdicts: EnumMap<Verdict, u64>, target: f64) -> Self {
        let judged = Self { verdicts, allowance: 0 }.tally().judged();
        let each = ((1.0 - target) * BILLION).round().max(1.0) as u64;
        Self { verdicts, allowance: judged.saturating_mul(each) }
    }

    pub fn of(&self, verdict: Verdict) -> u64 {
        self.verdicts[verdict]
    }

    pub fn tally(&self) -> Tally {
        let misses = self.verdicts.iter().filter(|(verdict, _)| verdict.is_miss());
        Tally { good: self.of(Verdict::Good), misses: misses.map(|(_, count)| count).sum() }
    }

    pub fn allowed(&self) -> f64 {
        self.allowance as f64 / BILLION
    }

    /// The mean of the judged requests' targets.
    pub fn target(&self) -> Option<f64> {
        let allowance = ratio(self.allowance as f64, self.tally().judged() as f64)?;
        Some((BILLION - allowance.round()) / BILLION)
    }

    /// The share of the budget that the misses used. Above 1, the target was missed.
    pub fn used(&self) -> Option<f64> {
        ratio(self.tally().misses as f64, self.allowed())
    }
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.verdicts.iter_mut().for_each(|(verdict, count)| *count += other.of(verdict));
        self.allowance = self.allowance.saturating_add(other.allowance);
    }
}

/// The numbers of a request's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Series {
    pub upstream: u16,
    pub class: u16,
    pub group: u16,
}

/// Counts requests, which must come in order of arrival, into accounts.
pub struct Ledger<'a> {
    zone: TimeZone,
    exceptions: Vec<Exception>,
    has_excepted: bool,
    classes: &'a [ClassCriteria],
    arrivals: Option<Range<Micros>>,
    /// The present day, and when it ends.
    today: (Date, Micros),
    /// Each series' first arrival of the present day, and its verdicts.
    open: HashMap<Series, (Micros, EnumMap<Verdict, u64>)>,
    /// By upstream, the name of the class, and group. They get their names at the end.
    accounts: BTreeMap<(u16, &'a str, u16), Account>,
}

impl<'a> Ledger<'a> {
    pub fn new(
        zone: TimeZone,
        exceptions: impl Iterator<Item = Range<Micros>>,
        classes: &'a [ClassCriteria],
    ) -> Self {
        let exception = |window| Exception { window, tally: Tally::default() };
        Self {
            zone,
            exceptions: exceptions.map(exception).collect(),
            has_excepted: false,
            classes,
            arrivals: None,
            today: (Date::MIN, Micros(i64::MIN)),
            open: HashMap::new(),
            accounts: BTreeMap::new(),
        }
    }

    pub fn add(&mut self, arrival: Micros, series: Series, verdict: Verdict) {
        self.arrivals.get_or_insert(arrival..arrival).end = arrival;
        if let Some(exception) = self.exceptions.iter_mut().find(|it| it.window.contains(&arrival))
        {
            self.has_excepted = true;
            return exception.tally.add(verdict);
        }
        if arrival >= self.today.1 {
            self.close_day();
            let date = self.zone.to_datetime(arrival.timestamp()).date();
            let end = date.tomorrow().and_then(|date| self.zone.to_timestamp(date.into()));
            self.today = (date, end.map_or(Micros(i64::MAX), Micros::from));
        }
        self.open.entry(series).or_insert((arrival, EnumMap::default())).1[verdict] += 1;
    }

    pub fn has_excepted(&self) -> bool {
        self.has_excepted
    }

    /// Returns `None` if no request was counted.
    pub fn close(
        mut self,
        upstreams: &Table<String>,
        groups: &Table<String>,
        since: Option<Micros>,
        until: Option<Micros>,
    ) -> Option<Statement> {
        self.close_day();
        let arrivals = self.arrivals.filter(|_| !self.accounts.is_empty())?;
        let named = |((upstream, class, group), account): ((u16, &str, u16), Account)| Account {
            class: class.into(),
            upstream: upstreams[upstream].clone(),
            group: Some(groups[group].clone()).filter(|name| !name.is_empty()),
            ..account
        };
        let mut accounts: Vec<_> = self.accounts.into_iter().map(named).collect();
        accounts.sort_by_cached_key(|it| (it.upstream.clone(), it.class.clone(), it.group.clone()));
        let interval = since.unwrap_or(arrivals.start)..until.unwrap_or(arrivals.end);
        Some(Statement {
            interval,
            arrivals,
            zone: self.zone,
            exceptions: self.exceptions,
            accounts,
        })
    }

    fn close_day(&mut self) {
        let classes = self.classes;
        let key = |it: &Series| (it.upstream, &*classes[usize::from(it.class)].name, it.group);
        let mut open: Vec<_> = self.open.drain().collect();
        open.sort_unstable_by_key(|(series, (first, _))| (key(series), *first));
        for parts in open.chunk_by(|(a, _), (b, _)| key(a) == key(b)) {
            let key = key(&parts[0].0);
            let account = self.accounts.entry(key).or_default();
            let mut day = Counts::default();
            for &(series, (_, verdicts)) in parts {
                let terms = &classes[usize::from(series.class)];
                day += Counts::new(verdicts, terms.target);
                // Replicas may differ in their terms for days, which is no change on each of them.
                if account.terms.last().is_none_or(|(_, last)| last != terms)
                    && (parts.len() == 1 || !account.last_classes.contains(&series.class))
                {
                    account.terms.push((self.today.0, terms.clone()));
                }
            }
            account.last_classes = parts.iter().map(|(series, _)| series.class).collect();
            account.whole += day;
            account.days.push((self.today.0, day));
        }
    }
}

const BILLION: f64 = 1e9;

//! Chooses requests by their arrival: within the interval, after the warm-up, and from a clock that
//! was set.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};
use std::time::Duration;

use jiff::Timestamp;

use super::Error;
use super::query::Query;
use crate::analysis::row::Micros;

/// Makes the last choice among the arrivals, which needs to know them all.
pub struct Selection {
    /// From the first arrival in the logs to the last.
    pub logged: RangeInclusive<Micros>,
    pub window: Range<Micros>,
    trusted: RangeInclusive<Micros>,
    warm_up: Duration,
    /// When each upstream's warm-up ends, by its number.
    warm: Vec<Option<Micros>>,
    /// How many records were left out for their time, and the first one's.
    pub strays: Option<(u64, Micros)>,
}

impl Selection {
    /// `within` are those of the `matching` arrivals that may be in the interval.
    pub fn new(matching: &Arrivals, within: &Arrivals, query: &Query) -> Self {
        let now = Timestamp::now().into();
        let logged = matching.trusted(now).unwrap_or(now..=now);
        Self {
            window: query.interval.window(Some(*logged.end())),
            // An interval may have been chosen to hold nothing but the strays.
            trusted: within.trusted(now).unwrap_or(logged.clone()),
            logged,
            warm_up: query.interval.warm_up,
            warm: Vec::new(),
            strays: None,
        }
    }

    /// Each upstream's arrivals must be given in order.
    pub fn admits(&mut self, upstream: u16, arrival: Micros) -> bool {
        if !self.trusted.contains(&arrival) {
            let (count, first) = self.strays.unwrap_or((0, arrival));
            self.strays = Some((count + 1, first.min(arrival)));
            return false;
        }
        let upstream = usize::from(upstream);
        self.warm.resize(self.warm.len().max(upstream + 1), None);
        let warm = || arrival.plus(self.warm_up.as_secs_f64());
        self.window.contains(&arrival) && arrival >= *self.warm[upstream].get_or_insert_with(warm)
    }

    /// `flags` are those that are to blame, with their verb.
    pub fn empty(&self, flags: &'static str, query: &Query) -> Error {
        let [first, last] = [self.logged.start(), self.logged.end()].map(|time| {
            let (time, zone) = (time.timestamp(), &query.interval.zone);
            match zone.to_offset(time) {
                offset if offset.is_zero() => format!("{time:.0}"),
                offset => format!("{:.0}", time.display_with_offset(offset)),
            }
        });
        Error::EmptyInterval { flags, first, last }
    }
}

/// Arrivals by the month, to find those from a clock that was not set.
#[derive(Default)]
pub struct Arrivals(BTreeMap<i64, Span>);

#[derive(Clone, Copy)]
struct Span {
    count: u64,
    first: Micros,
    last: Micros,
}

impl Arrivals {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, time: Micros) {
        self.add_span(time.0 / MONTH_MICROS, Span { count: 1, first: time, last: time });
    }

    pub fn merge(&mut self, other: Self) {
        other.0.into_iter().for_each(|(month, span)| self.add_span(month, span));
    }

    fn add_span(&mut self, month: i64, span: Span) {
        self.0.entry(month).and_modify(|own| *own = own.join(span)).or_insert(span);
    }

    /// From the first arrival to the last, without those that lie over a year from the others and
    /// cannot be true: in the future, before any such server existed, or a few long before the rest.
    fn trusted(&self, now: Micros) -> Option<RangeInclusive<Micros>> {
        let months: Vec<_> = self.0.values().copied().collect();
        let eras = months.chunk_by(|a, b| b.first.seconds_since(a.last) <= YEAR);
        let eras: Vec<_> = eras.filter_map(|era| era.iter().copied().reduce(Span::join)).collect();
        let is_possible = |era: &Span| era.last >= EARLIEST && era.first <= now.plus(YEAR);
        let possible: Vec<_> = eras.iter().copied().filter(is_possible).collect();
        let eras = if possible.is_empty() { eras } else { possible };

        let (newest, older) = eras.split_last()?;
        let few = (newest.count / 100).clamp(1, 1000).min(newest.count - 1);
        let first = older.iter().find(|era| era.count > few).unwrap_or(newest);
        Some(first.first..=newest.last)
    }
}

impl Span {
    fn join(self, other: Self) -> Self {
        let (first, last) = (self.first.min(other.first), self.last.max(other.last));
        Self { count: self.count + other.count, first, last }
    }
}

const YEAR: f64 = 365.0 * 86_400.0;
const MONTH_MICROS: i64 = 30 * 86_400_000_000;
/// The start of 2020.
const EARLIEST: Micros = Micros(1_577_836_800_000_000);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_time_that_cannot_be_true_is_distrusted() {
        let at = |day: &str| Micros::from(format!("{day}T00:00:00Z").parse::<Timestamp>().unwrap());
        for (days, first, last) in [
            (&[("1970-01-01", 900), ("2026-01-05", 3)][..], "2026-01-05", "2026-01-05"),
            (&[("2026-01-05", 900), ("2099-01-01", 2)], "2026-01-05", "2026-01-05"),
            (&[("2024-03-01", 2), ("2026-01-05", 900)], "2026-01-05", "2026-01-05"),
            (&[("2024-03-01", 900), ("2026-01-05", 1)], "2024-03-01", "2026-01-05"),
            (&[("2025-06-01", 1), ("2026-01-05", 900)], "2025-06-01", "2026-01-05"),
            (&[("2026-01-05", 900), ("2026-12-01", 1)], "2026-01-05", "2026-12-01"),
            (&[("1970-01-01", 900)], "1970-01-01", "1970-01-01"),
        ] {
            let mut arrivals = Arrivals::default();
            for &(day, count) in days {
                (0..count).for_each(|_| arrivals.add(at(day)));
            }
            assert_eq!(arrivals.trusted(at("2026-02-01")), Some(at(first)..=at(last)), "{days:?}");
        }
    }
}

//! Finds the time that a log is about, without the few records from a clock that was not set.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use crate::analysis::capacity::Micros;

/// This counts arrivals by the hour.
#[derive(Default)]
pub struct Arrivals(BTreeMap<i64, Hour>);

struct Hour {
    count: u64,
    first: Micros,
    last: Micros,
}

impl Arrivals {
    pub fn add(&mut self, time: Micros) {
        let number = time.timestamp().as_second().div_euclid(3600);
        let hour = self.0.entry(number).or_insert(Hour { count: 0, first: time, last: time });
        *hour =
            Hour { count: hour.count + 1, first: hour.first.min(time), last: hour.last.max(time) };
    }

    /// From the first arrival to the last, leaving out a few that are far from all the others.
    pub fn usual(&self) -> Option<RangeInclusive<Micros>> {
        let hours: Vec<_> = self.0.values().collect();
        let total: u64 = hours.iter().map(|hour| hour.count).sum();
        let few = match total {
            0..3 => 0,
            3..100 => (total / 10).max(1),
            _ => (total / 100).clamp(10, 1000),
        };
        let beyond_a_few = || {
            let mut seen = 0;
            move |hour: &&Hour| {
                seen += hour.count;
                seen > few
            }
        };
        let mut first = hours.iter().position(beyond_a_few())?;
        let mut last = hours.iter().rposition(beyond_a_few())?;

        let far = (FAR_SPANS * hours[last].last.seconds_since(hours[first].first)).max(DAY);
        let is_near_next =
            |hour: usize| hours[hour + 1].first.seconds_since(hours[hour].last) <= far;
        while first > 0 && is_near_next(first - 1) {
            first -= 1;
        }
        while last + 1 < hours.len() && is_near_next(last) {
            last += 1;
        }
        Some(hours[first].first..=hours[last].last)
    }
}

/// A gap is far if it is over a day, and this many times as long as the bulk of the log.
const FAR_SPANS: f64 = 10.0;
const DAY: f64 = 86_400.0;

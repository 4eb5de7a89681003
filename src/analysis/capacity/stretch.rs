//! Stretches of traffic: runs of consecutive arrivals that are long enough to show whether a
//! replica could sustain their load.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::Serialize;

use super::curve::{SpanTotals, TimeSlots};
use crate::analysis::row::{ClassCriteria, Micros, Row};
use crate::analysis::statistics::{Tally, mean};
use crate::meter::record::Outcome;

/// One instance's requests, in order of arrival, and their stretches.
pub(super) struct Replica<'a> {
    rows: &'a [Row],
    pub stretches: Vec<Stretch>,
    slots: TimeSlots,
}

impl<'a> Replica<'a> {
    pub fn new(rows: &'a [Row], length: StretchLength, classes: &[ClassCriteria]) -> Self {
        let starting_at = |start: usize| {
            let until = rows.get(start)?.arrival.plus(length.seconds);
            let by_time = rows.partition_point(|row| row.arrival < until);
            let end = by_time.max(start.saturating_add(length.requests));
            (end < rows.len()).then_some(start..end)
        };
        let ranges: Vec<_> = std::iter::successors(starting_at(0), |previous| {
            starting_at(previous.start + previous.len().div_ceil(OVERLAPPING))
        })
        .collect();

        let cuts = ranges.iter().flat_map(|range| [range.start, range.end]);
        let slots = TimeSlots::new(cuts.map(|index| rows[index].arrival).collect(), rows);
        let mut replica = Self { rows, stretches: Vec::new(), slots };
        let outages = outages(rows);
        let mut is_interrupted = false;
        for range in ranges {
            let totals = replica.totals(&range);
            let finding = Judgement::new(&rows[range.clone()], totals.ended, classes);
            let next = outages.get(outages.partition_point(|outage| outage.end <= range.start));
            is_interrupted |= next.is_some_and(|outage| outage.start < range.end);
            is_interrupted &= finding != Judgement::Held;
            let rate = range.len() as f64 / totals.seconds;
            let ended = totals.ended;
            replica.stretches.push(Stretch { rows: range, rate, ended, finding, is_interrupted });
        }
        replica
    }

    fn totals(&self, rows: &Range<usize>) -> SpanTotals {
        self.slots.during(self.rows[rows.start].arrival..self.rows[rows.end].arrival)
    }

    pub fn last_arrival(&self) -> Option<Micros> {
        Some(self.rows.last()?.arrival)
    }

    /// Whether it had a request within one stretch's time of `end`.
    pub fn runs_at(&self, end: Micros) -> bool {
        self.stretches.last().zip(self.last_arrival()).is_some_and(|(stretch, last)| {
            end.seconds_since(last) <= stretch.rows.len() as f64 / stretch.rate
        })
    }

    /// A time by which it had begun to fail for good at no more than `rate`, if it did.
    pub fn failing_since(&self, rate: f64) -> Option<Micros> {
        let last_held = self.stretches.iter().rposition(|it| it.finding == Judgement::Held);
        let run = &self.stretches[last_held.map_or(0, |index| index + 1)..];
        if !run.last()?.finding.has_failed() {
            return None;
        }
        let mut separate = 0;
        let mut covered = 0;
        for stretch in run.iter().filter(|stretch| stretch.contradicts(rate)) {
            if stretch.rows.start >= covered {
                separate += 1;
                covered = stretch.rows.end;
            }
        }
        // The trouble began within the first stretch that failed, so all that follows that stretch
        // is after the change. A replica that never held had the trouble from the start.
        let first = &run.iter().find(|stretch| stretch.finding.has_failed())?.rows;
        let row = if last_held.is_some() { first.end } else { first.start };
        (separate >= LASTING).then(|| self.rows[row].arrival)
    }

    /// The stretches at about this load, less those whose trouble had another cause: an outage, a
    /// storm of errors, a higher load, or a lasting change in the server.
    ///
    /// It takes `held` stretches at this load, in the whole fleet, to tell such a change from luck.
    fn telling_of(&self, rate: f64, held: usize) -> impl Iterator<Item = &Stretch> {
        let is_held = |stretch: &Stretch| stretch.finding == Judgement::Held;
        let mut stretches = &self.stretches[..];
        if held >= OVERLAPPING && self.failing_since(rate).is_some() {
            stretches =
                &stretches[..stretches.iter().rposition(is_held).map_or(0, |last| last + 1)];
        }
        let first_held = stretches.iter().position(is_held).unwrap_or(stretches.len());
        if held.min(first_held) >= (LASTING - 1) * OVERLAPPING {
            stretches = &stretches[first_held..];
        }

        let is_other_cause = move |it: &Stretch| {
            it.is_interrupted || it.rate > rate * (1.0 + SAME_LOAD) || self.has_storm(it)
        };
        let runs = stretches.chunk_by(move |a, b| is_held(a) == is_held(b));
        let telling = runs.flat_map(move |run| {
            let cause = (!is_held(&run[0])).then(|| run.iter().position(is_other_cause)).flatten();
            // A cause spoils the stretches that reach into it, before it shows in one.
            &run[..cause.map_or(run.len(), |index| index.saturating_sub(2 * OVERLAPPING))]
        });
        telling.filter(move |stretch| stretch.is_near(rate))
    }

    /// The rates at which it failed for its load. A stretch with a surge tells of no rate: its mean
    /// was never offered, and the surge was too short to count as a load. Nor does one that has the
    /// backlog of a higher load, or far longer prompts or answers than these `lengths`.
    pub fn failed_rates(&self, lengths: [f64; 2]) -> impl Iterator<Item = f64> + Clone {
        let is_heavier = move |stretch: &Stretch| {
            let own = mean_lengths(self.rows[stretch.rows.clone()].iter());
            own.into_iter().zip(lengths).any(|(own, usual)| own > HEAVIER * usual)
        };
        let mut highest = 0.0;
        let failed = self.stretches.iter().filter(move |it| {
            highest = if it.finding.has_failed() { it.rate.max(highest) } else { 0.0 };
            it.finding.has_failed() && it.is_near(highest)
        });
        failed
            .filter(move |it| !it.is_interrupted && !self.has_surge(it) && !is_heavier(it))
            .map(|it| it.rate)
    }

    /// Whether a tenth as many requests as it has arrived at far more than its mean rate. They may
    /// reach beyond its end, since they then delayed its last ones.
    fn has_surge(&self, stretch: &Stretch) -> bool {
        let part = stretch.rows.len() / 10;
        let rows = &self.rows[stretch.rows.start..(stretch.rows.end + part).min(self.rows.len())];
        let mut spans = rows.iter().zip(&rows[part..]);
        let shortest = part as f64 / (SURGE * stretch.rate);
        spans.any(|(first, last)| last.arrival.seconds_since(first.arrival) < shortest)
    }

    /// Whether a twentieth of its requests ended in errors that are no sign of load.
    fn has_storm(&self, stretch: &Stretch) -> bool {
        use Outcome::{Shutdown, Truncated, Unreachable, UpstreamError};
        let outcomes = self.rows[stretch.rows.clone()].iter().map(|row| row.outcome);
        let errors =
            outcomes.filter(|it| matches!(it, UpstreamError | Truncated | Unreachable | Shutdown));
        20 * errors.count() >= stretch.rows.len()
    }
}

/// The mean input and output tokens, or 0 where no row has them.
pub(super) fn mean_lengths<'a>(rows: impl Iterator<Item = &'a Row> + Clone) -> [f64; 2] {
    let inputs = mean(rows.clone().filter_map(|row| row.input.get().map(f64::from)));
    let outputs = mean(rows.filter_map(|row| row.output.get().map(f64::from)));
    [inputs, outputs].map(Option::unwrap_or_default)
}

/// The runs of rows that arrived while the replica was down or hung: it began no answer at all.
fn outages(rows: &[Row]) -> Vec<Range<usize>> {
    let first_output = |row: &Row| match row.ttft.get() {
        Some(ttft) => Some(row.arrival.plus(ttft.into())),
        None => row.is_completed().then(|| row.end()),
    };
    let ends = rows.first().into_iter().chain(rows.last()).map(|row| row.arrival);
    let mut signs: Vec<_> = rows.iter().filter_map(first_output).chain(ends).collect();
    signs.sort_unstable();
    let arrived_by = |time| rows.partition_point(|row| row.arrival < time);
    let silences = signs.windows(2).filter(|two| two[1].seconds_since(two[0]) >= OUTAGE.seconds);
    let arrivals = silences.map(|two| arrived_by(two[0])..arrived_by(two[1]));
    arrivals.filter(|rows| rows.len() >= OUTAGE.requests).collect()
}

#[derive(Clone, Debug)]
pub(super) struct Stretch {
    /// Indices into the replica's rows. The stretch lasts until the row after these arrives.
    pub rows: Range<usize>,
    /// Arrivals per second.
    pub rate: f64,
    /// How many requests ended during it, whenever they had arrived.
    pub ended: u64,
    pub finding: Judgement,
    /// Whether it met an outage, or nothing has held since one. It then says nothing about load.
    pub is_interrupted: bool,
}

impl Stretch {
    /// Whether its load is `rate`, or so little lower that it counts as the same.
    pub fn is_near(&self, rate: f64) -> bool {
        (rate * (1.0 - SAME_LOAD)..=rate).contains(&self.rate)
    }

    /// Whether it failed although `rate` should hold, and not from the backlog of an overload.
    fn contradicts(&self, rate: f64) -> bool {
        let is_catching_up = self.ended as f64 > CATCHING_UP * self.rows.len() as f64;
        let is_excused = is_catching_up || self.is_interrupted;
        self.finding.has_failed() && self.rate <= rate * ROUNDING && !is_excused
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct StretchLength {
    pub requests: usize,
    pub seconds: f64,
}

impl StretchLength {
    pub(super) const MIN_REQUESTS: usize = 1000;

    /// Outlasts the bursts that a queue absorbs, and lets the target allow at least ten misses.
    pub(super) fn for_target(target: f64) -> Self {
        let requests = (10.0 / (1.0 - target)).round() as usize;
        Self { requests: requests.max(Self::MIN_REQUESTS), seconds: 60.0 }
    }

    pub(super) fn of(rows: &[Row]) -> Self {
        let ends = rows.first().zip(rows.last());
        let seconds = ends.map_or(0.0, |(first, last)| last.arrival.seconds_since(first.arrival));
        Self { requests: rows.len(), seconds }
    }

    /// Shorter stretches, for a rough load curve of a log that is only `available` long.
    pub(super) fn rough(self, available: Self) -> Self {
        Self {
            requests: (available.requests / 10).clamp(20, self.requests),
            seconds: (available.seconds / 10.0).clamp(0.1, self.seconds),
        }
    }
}

/// Whether a replica sustained the load of a stretch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Judgement {
    Held,
    /// Within the target, but so narrowly that it may have been luck.
    Unsure,
    Missed,
    /// Within the target, but the queue grew.
    FellBehind,
}

impl Judgement {
    fn new(rows: &[Row], ended: u64, classes: &[ClassCriteria]) -> Self {
        let allowances = Allowances::new([rows], classes);
        if allowances.are_missed() {
            Self::Missed
        } else if (ended as f64) < MIN_ENDED_SHARE * rows.len() as f64 {
            Self::FellBehind
        } else if exceeds(allowances.total(), CHANCE_DEVIATIONS) {
            Self::Unsure
        } else {
            Self::Held
        }
    }

    pub fn has_failed(self) -> bool {
        matches!(self, Self::Missed | Self::FellBehind)
    }
}

/// Each class's misses, and the misses that its target allows.
struct Allowances(Vec<(f64, f64)>);

impl Allowances {
    fn new<'a>(parts: impl IntoIterator<Item = &'a [Row]>, classes: &[ClassCriteria]) -> Self {
        let mut tallies = BTreeMap::<u16, Tally>::new();
        for run in parts.into_iter().flat_map(|it| it.chunk_by(|a, b| a.ids.class == b.ids.class)) {
            *tallies.entry(run[0].ids.class).or_default() +=
                run.iter().map(|it| it.verdict).collect();
        }
        let of_class = |(class, tally): (u16, Tally)| {
            (tally.misses as f64, tally.allowed(classes[usize::from(class)].target))
        };
        Self(tallies.into_iter().map(of_class).collect())
    }

    fn total(&self) -> (f64, f64) {
        self.0.iter().fold((0.0, 0.0), |sum, class| (sum.0 + class.0, sum.1 + class.1))
    }

    /// A lenient class must not hide the misses of a strict one. But a class may have only a few
    /// requests, so alone it fails only if chance cannot explain its misses.
    fn are_missed(&self) -> bool {
        exceeds(self.total(), 0.0) || self.0.iter().any(|&it| exceeds(it, -CHANCE_DEVIATIONS))
    }
}

/// Whether there are too many misses, once this many standard deviations are added to them.
fn exceeds((misses, allowed): (f64, f64), deviations: f64) -> bool {
    // The margin covers rounding: in floating point, `1.0 - 0.9` is a little less than 0.1.
    misses + deviations * misses.sqrt() > allowed + 1e-6
}

/// A selection of stretches. A request or a moment that lies in several counts once.
#[derive(Default)]
pub(super) struct StretchSet<'a> {
    stretches: Vec<&'a Stretch>,
    /// The rows of each stretch that no earlier one covers.
    parts: Vec<(&'a Replica<'a>, Range<usize>)>,
}

impl<'a> StretchSet<'a> {
    pub fn new(replicas: &'a [Replica<'a>], includes: impl Fn(&Stretch) -> bool) -> Self {
        Self::chosen(replicas, |replica| replica.stretches.iter().filter(|it| includes(it)))
    }

    /// The stretches that show how the replicas fare at this load.
    pub fn telling_of(replicas: &'a [Replica<'a>], rate: f64) -> Self {
        let held = Self::new(replicas, |it| it.is_near(rate)).count(|it| it == Judgement::Held);
        Self::chosen(replicas, |replica| replica.telling_of(rate, held as usize))
    }

    fn chosen<Stretches: Iterator<Item = &'a Stretch>>(
        replicas: &'a [Replica<'a>],
        choose: impl Fn(&'a Replica<'a>) -> Stretches,
    ) -> Self {
        let mut set = Self::default();
        for replica in replicas {
            let mut covered = 0;
            for stretch in choose(replica) {
                set.stretches.push(stretch);
                set.parts.push((replica, stretch.rows.start.max(covered)..stretch.rows.end));
                covered = stretch.rows.end;
            }
        }
        set
    }

    fn parts(&self) -> impl Iterator<Item = &'a [Row]> + Clone {
        self.parts.iter().map(|(replica, range)| &replica.rows[range.clone()])
    }

    pub fn rows(&self) -> impl Iterator<Item = &'a Row> + Clone {
        self.parts().flatten()
    }

    pub fn has_missed(&self, classes: &[ClassCriteria]) -> bool {
        Allowances::new(self.parts(), classes).are_missed()
    }

    pub fn totals(&self) -> SpanTotals {
        self.parts.iter().map(|(replica, range)| replica.totals(range)).sum()
    }

    pub fn mean_rate(&self) -> f64 {
        self.stretches.iter().map(|stretch| stretch.rate).sum::<f64>() / self.stretches.len() as f64
    }

    pub fn count(&self, counts: impl Fn(Judgement) -> bool) -> u64 {
        self.stretches.iter().filter(|stretch| counts(stretch.finding)).count() as u64
    }
}

/// Rates that differ by less than this share are taken for the same load: the rate of 1,000 random
/// arrivals varies by 3%.
pub(super) const SAME_LOAD: f64 = 0.1;
/// By chance, the rate of 100 arrivals is hardly ever this many times the mean.
const SURGE: f64 = 1.6;
/// Requests that are this many times as long are other traffic.
const HEAVIER: f64 = 1.5;
/// Each request is in this many stretches.
const OVERLAPPING: usize = 10;
/// A count of misses may be off by this many standard deviations by chance alone.
const CHANCE_DEVIATIONS: f64 = 2.0;
/// If a smaller share of a stretch's arrivals ended within it, the queue was growing.
const MIN_ENDED_SHARE: f64 = 0.95;
/// A replica works off a backlog if over this many requests end for each that arrives.
const CATCHING_UP: f64 = 1.05;
/// A change lasts if this many stretches that do not overlap show it. A short one can spoil two.
const LASTING: usize = 3;
/// Under a steady load, rounding can put a stretch's rate just above the capacity.
const ROUNDING: f64 = 1.01;
/// Even an overloaded server begins some answer while this much traffic arrives.
const OUTAGE: StretchLength = StretchLength { requests: 20, seconds: 5.0 };

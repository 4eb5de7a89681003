//! What changed apart from the speed: failures, the cached share, and the traffic itself.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::AddAssign;

use serde::Serialize;

use crate::analysis::row::{Profile, Row};
use crate::analysis::statistics::{g_statistic, ratio};
use crate::meter::record::{Outcome, TokenSource, Verdict};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Shares {
    pub before: Option<f64>,
    pub after: Option<f64>,
}

/// Ratios of after to before: of the rate on one replica, and of the mean lengths.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct TrafficChange {
    pub requests_per_second: Option<f64>,
    pub input_tokens: Option<f64>,
    pub output_tokens: Option<f64>,
}

impl TrafficChange {
    pub(super) fn new(sides: [Counts; 2]) -> Self {
        let change =
            |figure: fn(Counts) -> Option<f64>| ratio(figure(sides[1])?, figure(sides[0])?);
        Self {
            requests_per_second: change(|it| ratio(it.requests, it.replica_seconds)),
            input_tokens: change(|it| ratio(it.input_tokens, it.completed)),
            output_tokens: change(|it| ratio(it.output_tokens, it.completed)),
        }
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Counts {
    requests: f64,
    failures: f64,
    unanswered: f64,
    completed: f64,
    /// This and the next are of the completed requests.
    input_tokens: f64,
    output_tokens: f64,
    replica_seconds: f64,
}

impl Counts {
    pub fn of_replica(rows: &[&Row]) -> Self {
        let count = |counts: fn(&Row) -> bool| rows.iter().filter(|row| counts(row)).count() as f64;
        let completed = rows.iter().filter(|row| row.is_completed());
        let arrivals = rows.iter().map(|row| row.arrival);
        let ends = arrivals.clone().min().zip(arrivals.max());
        Self {
            requests: rows.len() as f64,
            failures: count(|row| row.outcome.is_failure()),
            unanswered: count(|row| match row.outcome {
                Outcome::ClientError | Outcome::Abandoned | Outcome::Unreadable => true,
                outcome => outcome == Outcome::Cancelled && row.verdict == Verdict::Stalled,
            }),
            completed: count(Row::is_completed),
            input_tokens: completed.clone().map(|row| row.input.or_zero()).sum(),
            output_tokens: completed.map(|row| row.output.or_zero()).sum(),
            replica_seconds: ends.map_or(0.0, |(first, last)| last.seconds_since(first)),
        }
    }

    pub fn requests(self) -> u64 {
        self.requests as u64
    }

    pub fn failures(sides: [Self; 2], threshold: f64) -> (Shares, Rise) {
        Rise::find(sides.map(|side| (side.failures, side.requests)), threshold, 0.002)
    }

    /// Clients cause some of these, and more on one day than on another.
    pub fn unanswered(sides: [Self; 2], threshold: f64) -> (Shares, Rise) {
        Rise::find(sides.map(|side| (side.unanswered, side.requests)), threshold, 0.03)
    }
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.requests += other.requests;
        self.failures += other.failures;
        self.unanswered += other.unanswered;
        self.completed += other.completed;
        self.input_tokens += other.input_tokens;
        self.output_tokens += other.output_tokens;
        self.replica_seconds += other.replica_seconds;
    }
}

/// Whether a share rose by more than chance.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Rise {
    No,
    Possible,
    Clear,
}

impl Rise {
    /// Each side has a part and a whole. The share must rise by `threshold` of itself, and by
    /// `least` of the whole.
    pub fn find(sides: [(f64, f64); 2], threshold: f64, least: f64) -> (Shares, Self) {
        let [before, after] = sides.map(|(part, whole)| ratio(part, whole));
        let matters = |(was, is): (f64, f64)| is > was * (1.0 + threshold) && is - was >= least;
        let rise = match g_statistic(sides) {
            _ if !before.zip(after).is_some_and(matters) || sides[1].0 < 5.0 => Self::No,
            // Chance gives such a rise once in 6,000 times, so seldom even among 40 replicas.
            13.0.. => Self::Clear,
            // Once in 200 times.
            6.6.. => Self::Possible,
            _ => Self::No,
        };
        (Shares { before, after }, rise)
    }
}

/// One side's requests that could report cached tokens.
pub(super) struct Prompts<'a> {
    rows: Vec<&'a Row>,
    profiles: &'a [Profile],
}

/// A label and its value. The model has the empty name.
type Trait<'a> = (&'a str, &'a str);

impl<'a> Prompts<'a> {
    pub fn new(rows: Vec<&'a Row>, profiles: &'a [Profile]) -> Self {
        Self { rows, profiles }
    }

    /// Where the server counted the input, a missing count of cached tokens can mean none.
    pub fn takes(row: &Row) -> bool {
        let is_counted = row.input_source() == Some(TokenSource::Usage);
        row.input.or_zero() > 0.0 && (is_counted || row.cached_input.get().is_some())
    }

    fn traits(&self, row: &Row) -> impl Iterator<Item = Trait<'a>> + use<'a> {
        let profile = self.profiles.get(usize::from(row.ids.profile));
        profile.into_iter().flat_map(|Profile { model, labels, .. }| {
            let labels = labels.iter().map(|(name, value)| (&**name, &**value));
            model.as_deref().map(|model| ("", model)).into_iter().chain(labels)
        })
    }

    fn share(&self) -> Option<f64> {
        self.rows.iter().find_map(|row| row.cached_input.get())?;
        let cached = self.rows.iter().map(|row| row.cached_input.or_zero()).sum();
        ratio(cached, self.rows.iter().map(|row| row.input.or_zero()).sum())
    }
}

/// The share of the input that was cached on each side, if it reports any.
pub(super) struct CachedShares {
    pub shares: Shares,
    pub has_fallen: bool,
}

impl CachedShares {
    /// Compares only within cells of one model, the same labels and a like length, so that less
    /// traffic from a well-cached tenant is no fall.
    pub fn new(sides: [Prompts<'_>; 2]) -> Self {
        let [before, after] = sides.each_ref().map(Prompts::share);
        let unmatched = Self { shares: Shares { before, after }, has_fallen: false };
        if before.is_none() {
            return unmatched;
        }
        let shared = shared_labels(&sides);
        let mut cells = BTreeMap::<_, [Vec<&Row>; 2]>::new();
        for (index, side) in sides.iter().enumerate() {
            for &row in &side.rows {
                let traits: Vec<_> = side.traits(row).filter(|it| shared.contains(it.0)).collect();
                cells.entry((traits, row.input.or_zero().log2() as i32)).or_default()[index]
                    .push(row);
            }
        }

        let (mut sums, mut weights, mut variance, mut matched) = ([0.0; 2], 0.0, 0.0, 0.0);
        for cell in cells.values().filter(|cell| cell.iter().all(|rows| !rows.is_empty())) {
            let share = |row: &&Row| (row.cached_input.or_zero() / row.input.or_zero()).min(1.0);
            let both = cell.concat();
            let pairs = 1.0 / (1.0 / cell[0].len() as f64 + 1.0 / cell[1].len() as f64);
            let weight = pairs * mean(&both, |row| row.input.or_zero());
            let usual = mean(&both, share);
            for (sum, rows) in sums.iter_mut().zip(cell) {
                *sum += weight * mean(rows, share);
            }
            variance += weight.powi(2) * mean(&both, |row| (share(row) - usual).powi(2)) / pairs;
            weights += weight;
            matched += pairs;
        }
        if matched < MIN_MATCHED {
            return unmatched;
        }
        let [was, is] = sums.map(|sum| sum / weights);
        Self {
            shares: Shares { before: Some(was), after: after.and(Some(is)) },
            has_fallen: was - is - 3.0 * variance.sqrt() / weights > MIN_FALL,
        }
    }
}

/// The labels whose values recur from side to side. A version's name or a session's id does not,
/// and would leave no traffic to compare.
fn shared_labels<'a>([before, after]: &[Prompts<'a>; 2]) -> BTreeSet<&'a str> {
    let seen: BTreeSet<_> = before.rows.iter().flat_map(|row| before.traits(row)).collect();
    let mut recurring = BTreeMap::<&str, usize>::new();
    for (name, _) in
        after.rows.iter().flat_map(|it| after.traits(it)).filter(|it| seen.contains(it))
    {
        *recurring.entry(name).or_default() += 1;
    }
    recurring.retain(|_, times| 10 * *times >= after.rows.len());
    recurring.into_keys().collect()
}

fn mean(rows: &[&Row], value: impl Fn(&&Row) -> f64) -> f64 {
    rows.iter().map(value).sum::<f64>() / rows.len() as f64
}

/// The weight of 30 requests against 30.
const MIN_MATCHED: f64 = 15.0;
/// The cached share of one tenant's traffic moves by a few points from hour to hour.
const MIN_FALL: f64 = 0.05;

//! Finds when requests missed far more often than their targets allow.
//!
//! A miss raises a score and a good request lowers it, each by the log of how much likelier it is
//! at four times the allowed share of misses than at the allowed share. That is a CUSUM test.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::silence::MIN_SILENCE;
use super::{Names, Request};
use crate::analysis::statistics::Tally;
use crate::meter::record::Verdict;

/// A stretch of requests that begins and ends with a miss.
#[derive(Debug)]
pub struct Run {
    /// Its place among the requests.
    pub places: Range<usize>,
    pub from: f64,
    pub until: f64,
    pub misses: u64,
    pub classes: BTreeSet<u16>,
    /// A weak run has too few misses to prove anything, unless the upstream was down or hung.
    pub is_strong: bool,
    pub has_client_errors: bool,
    pub is_ongoing: bool,
}

/// The runs in order. None overlaps another.
pub fn find(requests: impl Iterator<Item = Request> + Clone, names: Names<'_>) -> Vec<Run> {
    let mut runs = Vec::new();
    let mut scores = BTreeMap::<Scope, Score>::new();
    for (place, request) in requests.clone().enumerate() {
        let mut add = |scope, step| {
            let score = scores.entry(scope).or_insert_with(|| Score::new(scope, names));
            runs.extend(score.add(step, place, &request));
        };
        add(Scope::ClientErrors, request.is_client_error());
        if request.verdict != Verdict::Excluded {
            add(Scope::Class(request.ids.class), request.is_miss());
            if names.instances.len() > 1 {
                add(Scope::Replica(request.ids.class, request.ids.instance), request.is_miss());
            }
        }
    }
    runs.extend(scores.values_mut().filter_map(|score| score.end(true)));
    runs.sort_by_key(|run| run.places.start);

    let mut joined = Vec::<Run>::new();
    for run in runs {
        match joined.last_mut() {
            Some(last) if run.from <= last.until + JOIN_SECONDS => last.join(run),
            _ => joined.push(run),
        }
    }
    let mut requests = requests.enumerate().peekable();
    for run in &mut joined {
        let mut tallies = BTreeMap::<u16, Tally>::new();
        let (mut starts, mut judged) = (Vec::new(), Judged::default());
        while let Some((place, request)) = requests.next_if(|(place, _)| *place < run.places.end) {
            if place < run.places.start || request.verdict == Verdict::Excluded {
                continue;
            }
            tallies.entry(request.ids.class).or_default().add(request.verdict);
            if request.is_miss() && starts.len() < MAX_STARTS {
                starts.push((place, request.arrival, judged));
            }
            judged.requests += 1.0;
            judged.misses += f64::from(u8::from(request.is_miss()));
            judged.allowed += 1.0 - names.classes[usize::from(request.ids.class)].1;
        }
        run.misses = judged.misses as u64;

        // Stray misses can keep a score up for long before the trouble. They are no part of it.
        starts.retain(|(.., earlier)| earlier.misses <= 3.0 * earlier.allowed);
        let evidence = |earlier: &Judged| judged.since(earlier).evidence();
        let best = starts.iter().max_by(|a, b| evidence(&a.2).total_cmp(&evidence(&b.2)));
        if let Some(&(place, arrival, earlier)) = best.filter(|_| !run.has_client_errors) {
            (run.places.start, run.from) = (place, arrival);
            run.misses -= earlier.misses as u64;
        }
        for (class, tally) in tallies {
            let allowed = tally.allowed(names.classes[usize::from(class)].1);
            if tally.misses as f64 >= (3.0 * allowed).max(10.0) {
                run.classes.insert(class);
            }
        }
    }
    joined
}

impl Run {
    fn join(&mut self, later: Self) {
        self.places.end = self.places.end.max(later.places.end);
        self.until = self.until.max(later.until);
        self.classes.extend(later.classes);
        self.is_strong |= later.is_strong;
        self.has_client_errors |= later.has_client_errors;
        self.is_ongoing |= later.is_ongoing;
    }
}

#[derive(Clone, Copy, Default)]
struct Judged {
    requests: f64,
    misses: f64,
    allowed: f64,
}

impl Judged {
    fn since(self, earlier: &Self) -> Self {
        Self {
            requests: self.requests - earlier.requests,
            misses: self.misses - earlier.misses,
            allowed: self.allowed - earlier.allowed,
        }
    }

    /// The log of how much likelier the misses are at their own share than at the allowed one.
    fn evidence(self) -> f64 {
        let part = |seen: f64, expected: f64| seen * (seen.max(1e-9) / expected.max(1e-9)).ln();
        part(self.misses, self.allowed)
            + part(self.requests - self.misses, self.requests - self.allowed)
    }
}

/// The requests that one score follows.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Scope {
    Class(u16),
    /// A class on one instance. In a large fleet, its misses are too few for the class's score.
    Replica(u16, u16),
    ClientErrors,
}

struct Score {
    scope: Scope,
    rise: f64,
    fall: f64,
    value: f64,
    climb: Option<Climb>,
}

/// The way from a score of zero to its peak so far.
struct Climb {
    first: (usize, f64),
    last: (usize, f64),
    peak: f64,
    seconds_with_misses: u32,
    newest_second: f64,
    /// The misses that got no answer at all, or sat through a long silence.
    unanswered: u32,
}

impl Score {
    fn new(scope: Scope, names: Names<'_>) -> Self {
        let (rise, fall) = match scope {
            Scope::Class(class) | Scope::Replica(class, _) => {
                let allowed = (1.0 - names.classes[usize::from(class)].1).clamp(1e-6, 0.999);
                let broken = (4.0 * allowed).min((1.0 + allowed) / 2.0);
                ((broken / allowed).ln(), ((1.0 - allowed) / (1.0 - broken)).ln())
            }
            Scope::ClientErrors => (1.0, 1.0),
        };
        Self { scope, rise, fall, value: 0.0, climb: None }
    }

    /// Returns the run that this request shows to be over.
    fn add(&mut self, is_bad: bool, place: usize, request: &Request) -> Option<Run> {
        let at = (place, request.arrival);
        if !is_bad {
            self.value -= self.fall;
            let climb = self.climb.as_ref()?;
            let has_recovered =
                self.value <= climb.peak - RECOVERY && at.1 > climb.last.1 + JOIN_SECONDS;
            return (self.value <= 0.0 || has_recovered).then(|| self.end(false)).flatten();
        }
        let climb = self.climb.get_or_insert_with(|| {
            self.value = 0.0;
            Climb {
                first: at,
                last: at,
                peak: 0.0,
                seconds_with_misses: 0,
                newest_second: -1.0,
                unanswered: 0,
            }
        });
        self.value += self.rise;
        if self.value > climb.peak {
            (climb.peak, climb.last) = (self.value, at);
        }
        if at.1.floor() != climb.newest_second {
            climb.newest_second = at.1.floor();
            climb.seconds_with_misses += 1;
        }
        let silence = request.ttft.unwrap_or(request.elapsed).max(request.max_gap);
        climb.unanswered +=
            u32::from(request.is_unreachable() || f64::from(silence) >= MIN_SILENCE);
        None
    }

    fn end(&mut self, is_ongoing: bool) -> Option<Run> {
        let Climb { first, last, peak, seconds_with_misses, unanswered, .. } = self.climb.take()?;
        let (class, needed) = match self.scope {
            Scope::Class(class) => (Some(class), STRONG),
            // There are many of these scores, so chance lifts one of them higher.
            Scope::Replica(class, _) => (Some(class), 3.0 * STRONG),
            Scope::ClientErrors => (None, STRONG),
        };
        // One hiccup of a busy server makes many misses within a second or two.
        let is_strong = peak >= needed && seconds_with_misses >= 8;
        let is_outage = class.is_some() && unanswered >= 3 && peak >= 2.5 * self.rise;
        (is_strong || is_outage).then(|| Run {
            places: first.0..last.0 + 1,
            from: first.1,
            until: last.1,
            misses: 0,
            classes: class.into_iter().collect(),
            is_strong,
            has_client_errors: class.is_none(),
            is_ongoing,
        })
    }
}

/// At a target of 99%, 15 misses in a row reach this score.
const STRONG: f64 = 20.0;
/// A run is over once its score has fallen by this much from a peak that is not recent.
const RECOVERY: f64 = 10.0;
/// A run may start at any of this many of its first misses.
const MAX_STARTS: usize = 200;
pub const JOIN_SECONDS: f64 = 60.0;

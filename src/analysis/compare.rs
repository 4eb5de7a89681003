//! Finds whether a server became slower or worse. The field names are those of the JSON format.

mod sides;
mod speed;
#[cfg(test)]
mod tests;
mod traffic;

use std::cell::OnceCell;
use std::collections::BTreeMap;

use serde::Serialize;

pub use sides::{Member, Pair, Selection, SideReport};
pub use speed::{Change, Level, Observations};
pub use traffic::{Shares, TrafficChange};

use super::forecast::{MAX_REQUESTS, Request};
use super::row::{Profile, Row, by_instance};
use traffic::{CachedShares, Counts, Prompts, Rise};

#[derive(Debug, Serialize)]
pub struct Comparison {
    pub finding: Finding,
    /// It has a reason exactly when the finding is unknown.
    pub unknown: Option<Unknown>,
    /// It has an entry exactly when the finding is worse.
    pub worse: Vec<Harm>,
    /// The change that counts, where 0.05 is 5%.
    pub threshold: f64,
    pub ttft: Option<Change>,
    pub tpot: Option<Change>,
    /// Shares of all requests.
    pub failures: Shares,
    pub unanswered: Shares,
    /// Shares of the input, for the traffic that both sides had.
    pub cached_input: Shares,
    pub traffic: TrafficChange,
    pub ttft_by_load: Vec<Level>,
    pub tpot_by_load: Vec<Level>,
}

impl Comparison {
    pub fn new(sides: [Side<'_>; 2], threshold: f64) -> Self {
        let counts = sides.each_ref().map(Side::counts);
        let cached = CachedShares::new(sides.each_ref().map(Side::prompts));
        let Shares { before: was_cached, after: is_cached } = cached.shares;
        let cache = match (was_cached, is_cached) {
            (Some(_), Some(_)) => Cache::Counted,
            _ => Cache::Ignored,
        };
        let [before, after] = sides.map(|side| side.observations(cache));
        let speed = Self::of_speed(&before, &after, threshold);

        let (failures, more_failures) = Counts::failures(counts, threshold);
        let (unanswered, more_unanswered) = Counts::unanswered(counts, threshold);
        // vLLM leaves out a count of zero, so only the TTFT tells a lost cache from a silent one.
        let starts_later =
            speed.ttft.is_some_and(|it| Finding::of(it, threshold) == Finding::Slower);
        let has_lost_cache = cached.has_fallen && (is_cached.is_some() || starts_later);
        let harms = [
            (more_failures == Rise::Clear).then_some(Harm::MoreFailures),
            has_lost_cache.then_some(Harm::LostCache),
        ];
        let worse: Vec<_> = harms.into_iter().flatten().collect();
        let (finding, unknown) = match speed.finding {
            _ if !worse.is_empty() => (Finding::Worse, None),
            Finding::Slower => (Finding::Slower, None),
            _ if more_unanswered == Rise::Clear => {
                (Finding::Unknown, Some(Unknown::MoreUnanswered))
            }
            _ if more_failures == Rise::Possible => {
                (Finding::Unknown, Some(Unknown::FailuresTooClose))
            }
            finding => (finding, speed.unknown),
        };
        let (cached_input, traffic) = (cached.shares, TrafficChange::new(counts));
        Self { finding, unknown, worse, failures, unanswered, cached_input, traffic, ..speed }
    }

    /// Compares the latencies alone.
    pub fn of_speed(before: &Observations, after: &Observations, threshold: f64) -> Self {
        let ttft = [&before.ttft[..], &after.ttft];
        let tpot = [&before.tpot[..], &after.tpot];
        let changes = [ttft, tpot].map(Change::new);
        let finding = Finding::of_both(
            changes.map(|change| change.map_or(Finding::Unknown, |it| Finding::of(it, threshold))),
        );
        let reason = match changes.iter().flatten().any(|change| change.has_more_outliers) {
            true => Unknown::MoreOutliers,
            false => changes.into_iter().find_map(Result::err).unwrap_or(Unknown::TooClose),
        };
        Self {
            finding,
            unknown: (finding == Finding::Unknown).then_some(reason),
            worse: Vec::new(),
            threshold,
            ttft: changes[0].ok(),
            tpot: changes[1].ok(),
            failures: Shares::default(),
            unanswered: Shares::default(),
            cached_input: Shares::default(),
            traffic: TrafficChange::default(),
            ttft_by_load: Level::all(ttft),
            tpot_by_load: Level::all(tpot),
        }
    }

    /// The loads count the requests of others too, of which `--where` must show nothing.
    fn hiding_loads(self, is_partial: bool) -> Self {
        match is_partial {
            true => Self { ttft_by_load: Vec::new(), tpot_by_load: Vec::new(), ..self },
            false => self,
        }
    }

    /// Sorts the most worrying first: by the finding, and then by the greatest rise.
    pub fn by_worry(&self, other: &Self) -> std::cmp::Ordering {
        let rise = |it: &Self| match it.finding {
            Finding::Worse => it.failures.after.unwrap_or_default(),
            _ => [it.ttft, it.tpot].iter().flatten().map(|it| it.ratio).fold(0.0, f64::max),
        };
        self.finding.cmp(&other.finding).then(rise(other).total_cmp(&rise(self)))
    }
}

/// How the second side stands to the first. The most worrying sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Finding {
    Worse,
    Slower,
    Unknown,
    /// Surely not slower, and not surely faster.
    Same,
    Faster,
}

impl Finding {
    pub fn of(Change { low, high, has_more_outliers, .. }: Change, threshold: f64) -> Self {
        if low > 1.0 + threshold {
            Self::Slower
        } else if high > 1.0 + threshold || high.is_nan() || has_more_outliers {
            Self::Unknown
        } else if high < 1.0 - threshold {
            Self::Faster
        } else {
            Self::Same
        }
    }

    /// A gain in one latency does not make up for a loss in the other, even a possible one.
    fn of_both(findings: [Self; 2]) -> Self {
        let by_precedence = [Self::Slower, Self::Unknown, Self::Faster];
        by_precedence.into_iter().find(|it| findings.contains(it)).unwrap_or(Self::Same)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Harm {
    MoreFailures,
    LostCache,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Unknown {
    TooFewStreams,
    LoadsDiffer,
    TooClose,
    FailuresTooClose,
    /// More requests were refused as the client's error, or given up. Either end may be to blame.
    MoreUnanswered,
    /// The typical request is no slower, but more are far slower than it.
    MoreOutliers,
}

/// One upstream's requests, sorted into groups from which sides are made.
pub struct Split<'a> {
    rows: &'a [Row],
    others: &'a [Row],
    profiles: &'a [Profile],
    group_of: Box<GroupOf<'a>>,
    groups: BTreeMap<u16, Group<'a>>,
    /// Indexed by [`Cache`].
    observed: [OnceCell<BTreeMap<u16, Observations>>; 2],
}

type GroupOf<'a> = dyn Fn(&Row) -> Option<u16> + 'a;

#[derive(Default)]
struct Group<'a> {
    counts: Counts,
    streams: usize,
    /// The requests that could report cached tokens.
    prompts: Vec<&'a Row>,
}

impl<'a> Split<'a> {
    /// The rows of an instance must be next to each other. A row without a group is only load, as
    /// are the `others`.
    pub fn new(
        rows: &'a [Row],
        others: &'a [Row],
        profiles: &'a [Profile],
        group_of: impl Fn(&Row) -> Option<u16> + 'a,
    ) -> Self {
        let mut groups = BTreeMap::<u16, Group<'_>>::new();
        for instance in by_instance(rows) {
            let mut members = BTreeMap::<u16, Vec<&Row>>::new();
            for (group, row) in instance.iter().filter_map(|row| Some((group_of(row)?, row))) {
                members.entry(group).or_default().push(row);
            }
            for (group, rows) in members {
                let group = groups.entry(group).or_default();
                group.counts += Counts::of_replica(&rows);
                group.streams += rows.iter().filter(|row| row.ttft.get().is_some()).count();
                group.prompts.extend(rows.into_iter().filter(|row| Prompts::takes(row)));
            }
        }
        let (group_of, observed) = (Box::new(group_of), Default::default());
        Self { rows, others, profiles, group_of, groups, observed }
    }

    /// Each group's number, and how many requests it has.
    pub fn groups(&self) -> impl Iterator<Item = (u16, u64)> {
        self.groups.iter().map(|(&number, group)| (number, group.counts.requests()))
    }

    pub fn side(&self, groups: Vec<u16>) -> Side<'_> {
        Side {
            members: groups.iter().filter_map(|it| self.groups.get(it)).collect(),
            groups,
            split: self,
        }
    }

    fn observe(&self, cache: Cache) -> BTreeMap<u16, Observations> {
        let most = (MAX_OBSERVED / self.groups.len().max(1)).max(MIN_KEPT);
        let turns = |(&number, group): (&u16, &Group<'_>)| {
            (number, (0..group.streams.div_ceil(most)).cycle())
        };
        let mut turns: BTreeMap<_, _> = self.groups.iter().map(turns).collect();
        let mut pick = |row: &Row| {
            let group = (self.group_of)(row).filter(|_| row.ttft.get().is_some())?;
            (turns.get_mut(&group)?.next() == Some(0)).then_some(group)
        };
        let mut others: Vec<_> = self.others.iter().collect();
        others.sort_by_key(|row| row.ids.instance);

        let mut observed = BTreeMap::new();
        for own in by_instance(self.rows) {
            let instance = own[0].ids.instance;
            let beside = &others[others.partition_point(|row| row.ids.instance < instance)..];
            let beside = beside.iter().take_while(|row| row.ids.instance == instance);
            let mut rows: Vec<_> =
                own.iter().map(|row| (row, true)).chain(beside.map(|&row| (row, false))).collect();
            rows.sort_by_key(|(row, _)| row.arrival);
            // A long log is taken in equal parts, which bounds the memory.
            for part in rows.chunks(rows.len().div_ceil(rows.len().div_ceil(MAX_REQUESTS))) {
                let (mut requests, mut groups) = (Vec::new(), Vec::new());
                for &(row, is_own) in part {
                    let Some(mut request) = Request::from_row(row) else { continue };
                    if cache == Cache::Ignored {
                        request.cached_input = 0;
                    }
                    requests.push(request);
                    groups.push(is_own.then(|| pick(row)).flatten());
                }
                Observations::add(&mut observed, &requests, &groups);
            }
        }
        observed
    }
}

/// What stands for before, or for after.
pub struct Side<'a> {
    split: &'a Split<'a>,
    groups: Vec<u16>,
    members: Vec<&'a Group<'a>>,
}

impl<'a> Side<'a> {
    fn counts(&self) -> Counts {
        let mut counts = Counts::default();
        self.members.iter().for_each(|group| counts += group.counts);
        counts
    }

    fn prompts(&self) -> Prompts<'a> {
        let rows = thinned(self.members.iter().map(|group| &group.prompts[..]), self.most());
        Prompts::new(rows.copied().collect(), self.split.profiles)
    }

    fn observations(&self, cache: Cache) -> Observations {
        let observed =
            self.split.observed[cache as usize].get_or_init(|| self.split.observe(cache));
        Observations::merged(self.groups.iter().filter_map(|it| observed.get(it)), self.most())
    }

    /// The rest of a fleet is made anew for each of its groups, so it is kept smaller.
    fn most(&self) -> usize {
        if self.groups.len() > 1 { MAX_OBSERVED / 5 } else { MAX_OBSERVED }
    }
}

/// Unless both sides report cached tokens, prompts are compared by their whole length.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Cache {
    Counted,
    Ignored,
}

/// Takes about `most` items, evenly from all the parts.
fn thinned<'a, T: 'a>(
    parts: impl Iterator<Item = &'a [T]> + Clone,
    most: usize,
) -> impl Iterator<Item = &'a T> {
    let stride = parts.clone().map(<[T]>::len).sum::<usize>().div_ceil(most);
    parts.flatten().step_by(stride.max(1))
}

/// More requests would not narrow an interval, so they are thinned out evenly.
const MAX_OBSERVED: usize = 100_000;
/// However many groups there are, each may keep this many.
const MIN_KEPT: usize = 4000;

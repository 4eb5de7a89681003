//! Compares one incident with healthy traffic, to find its cause and its culprit.
//!
//! The rules apply in this order: failures, a hang, giant prompts, the balance of replicas, and the
//! server's speed against its load. Only a change is ever blamed.

use std::collections::BTreeSet;
use std::ops::Range;

use super::cause::{Baseline, Change, Context, Evidence, Factor};
use super::group::Groups;
use super::load::{Surge, Suspects};
use super::runs::Run;
use super::silence::Silence;
use super::speed::Speed;
use super::{Cause, Culprit, Incident, Names, Request, request};
use crate::analysis::row::Micros;
use crate::analysis::statistics::{Tally, median, ratio};
use crate::meter::record::Outcome;

/// The requests of one incident, and those that it is compared with.
pub struct Scene<'a> {
    /// A stretch of healthy traffic. It is empty if there was none.
    before: Vec<Request>,
    /// Healthy traffic from long before that, if the server was healthy for so long.
    long_before: Vec<Request>,
    /// The incident's requests, after those that led up to it.
    window: Vec<Request>,
    /// Where the incident is in `window`.
    during: Range<usize>,
    baseline: Baseline,
    names: Names<'a>,
}

impl<'a> Scene<'a> {
    pub fn new<R: Copy + Into<Request>>(
        requests: &[R],
        run: &Run,
        runs: &[Run],
        names: Names<'a>,
    ) -> Self {
        let of = |places: Range<usize>| requests[places].iter().map(|&request| request.into());
        let Range { start, end } = run.places;
        let near = of(start.saturating_sub(BEFORE)..end.min(start + BEFORE));
        let replicas = BTreeSet::from_iter(near.map(|it: Request| it.ids.instance)).len();
        // A long log can have many weak runs, and each needs little.
        let most = if run.is_strong { (BEFORE * replicas).min(MAX_REQUESTS) } else { BEFORE };

        // A change precedes its misses, so the newest third of a healthy stretch is left out.
        let newest = |(first, end): (usize, usize)| {
            let first = first.max(end.saturating_sub(most));
            first..(end - (end - first) / 3).max(end.min(first + MIN_BEFORE))
        };
        let (earlier, later) = runs.split_at(runs.partition_point(|it| it.places.start < start));
        let strong = |run: &&Run| run.is_strong;
        let earlier = earlier.iter().rev().filter(strong).map(|run| &run.places);
        let stretches = (earlier.clone().map(|places| places.end).chain([0]))
            .zip([start].into_iter().chain(earlier.map(|places| places.start)))
            .take(MAX_STRETCHES);
        let earlier = Vec::from_iter(stretches.clone().map(newest));
        let lead_in = earlier.first().map_or(start, |before| before.end);
        // A lull between two incidents may have the trouble in it, so a long stretch is preferred.
        let longest = earlier.iter().map(Range::len).max().unwrap_or_default();
        let before = earlier.into_iter().find(|before| before.len() >= MIN_BEFORE.max(longest / 2));
        let later = || {
            let next =
                later.iter().skip(1).find(strong).map_or(requests.len(), |run| run.places.start);
            let length = (next - end).min(most);
            (length >= 2 * MIN_BEFORE).then_some(end + length / 3..end + length)
        };
        let long_before = before.as_ref().and_then(|before| {
            let oldest = |(first, end): (usize, usize)| {
                let first = first.max(start.saturating_sub(8 * most));
                (first + before.len() <= end.min(before.start))
                    .then_some(first..first + before.len())
            };
            stretches.filter_map(oldest).last()
        });
        let baseline = if before.is_some() { Baseline::Before } else { Baseline::After };
        let before = before.or_else(later);

        // The requests that came just after show what ran beside the incident's last ones.
        let last = (end + most / 4).min(start + MAX_REQUESTS).min(requests.len());
        let mut scene = Self {
            before: of(before.unwrap_or_default()).collect(),
            long_before: of(long_before.unwrap_or_default()).collect(),
            window: of(lead_in..last).collect(),
            during: start - lead_in..end.min(last) - lead_in,
            baseline,
            names,
        };
        if scene.before.len() < MIN_BEFORE * replicas
            && let Some((id, _)) = scene.odd_replica()
        {
            scene.before =
                scene.during().iter().filter(|it| it.ids.instance != id).copied().collect();
            scene.baseline = Baseline::OtherReplicas;
        }
        let all = scene.long_before.iter_mut().chain(&mut scene.before).chain(&mut scene.window);
        request::find_senders(all, names.profiles);
        request::fill_in_lengths(&mut scene.long_before, &mut [], 0);
        request::fill_in_lengths(&mut scene.before, &mut scene.window, scene.during.start);
        scene
    }

    /// Tells which healthy stretch it is compared with.
    pub fn baseline_start(&self) -> Option<f64> {
        self.before.first().map(|request| request.arrival)
    }

    /// Returns `None` for a few misses that prove no outage.
    pub fn incident(
        &self,
        run: &Run,
        evidence: &Evidence,
        culprit: Option<Culprit>,
    ) -> Option<Incident> {
        if !run.is_strong && !matches!(evidence.cause(), Cause::Down | Cause::Hang) {
            return None;
        }
        let context = Context {
            culprit: culprit.as_ref(),
            missed: self.change(|requests| Some(1.0 - tally(requests).attainment()?)),
            baseline: self.baseline,
            versions: self.versions(),
        };
        let first_refused = || self.during().iter().find(|request| request.is_unreachable());
        let start = match evidence {
            Evidence::Hang(Silence { start, .. }) | Evidence::GiantPrompts { start, .. } => {
                Some(*start)
            }
            Evidence::Down(_) => first_refused().map(|request| request.arrival),
            _ => None,
        };
        let timestamp = |seconds| Micros(0).plus(seconds).timestamp();
        let classes = run.classes.iter().map(|&class| self.names.classes[usize::from(class)].0);
        Some(Incident {
            from: timestamp(start.unwrap_or(run.from).clamp(run.from, run.until)),
            until: timestamp(run.until),
            classes: classes.map(String::from).collect(),
            misses: run.misses,
            cause: evidence.cause(),
            explanation: evidence.explanation(&context),
            culprit,
        })
    }

    pub fn diagnose(&self, run: &Run) -> (Evidence, Option<Culprit>) {
        if let Some(found) = self.failures(run) {
            return found;
        }
        let silence = Silence::find(&self.before, &self.window, &self.first_misses());
        let hang =
            |silence| (Evidence::Hang(silence), self.odd_replica().map(|(_, culprit)| culprit));
        if let Some(silence) = silence.filter(|silence| silence.is_certain) {
            return hang(silence);
        }
        if !run.is_strong {
            return (self.unknown(), None);
        }
        if self.before.is_empty() {
            return (Evidence::NeverHeld, None);
        }
        // A change can come long before its misses, and then only the oldest requests are healthy.
        let oldest = &self.before[..self.before.len() / 2];
        let explained = self.slowness(&self.before).or_else(|| {
            let is_usable = self.baseline == Baseline::Before && oldest.len() >= MIN_BEFORE / 2;
            // The rate drifts over such a time, so it alone proves little.
            let is_drift = |found: &(Evidence, Option<Culprit>)| {
                matches!(found, (Evidence::Load { main: (Factor::Rate, rate), .. }, None) if rate.ratio() < 1.5)
            };
            is_usable.then(|| self.slowness(oldest))?.filter(|found| !is_drift(found))
        });
        // Load that grows slowly, as on any morning, shows only against a much earlier time.
        let explained = explained.or_else(|| self.slowness(&self.long_before));
        match (explained, silence) {
            // What differs at the very start, such as a cold cache, is nobody's change.
            (Some((evidence @ Evidence::Load { .. }, _)), _) if run.places.start < MIN_BEFORE => {
                (evidence, None)
            }
            (Some(found), _) => found,
            (None, Some(silence)) if silence.is_likely => hang(silence),
            // A queue takes some time to fill, so a short healthy start proves nothing.
            _ if self.before.len() < (self.during.len() / 10).min(BEFORE / 4)
                && self.odd_replica().is_none() =>
            {
                (Evidence::NeverHeld, None)
            }
            // Any replica of a fleet can have one bad moment.
            _ if run.misses < 50 => (self.unknown(), None),
            _ => (self.unknown(), self.odd_replica().map(|(_, culprit)| culprit)),
        }
    }

    fn failures(&self, run: &Run) -> Option<(Evidence, Option<Culprit>)> {
        let during = self.during();
        let share = |is| self.share(is);
        let [misses, unreachable, errors] =
            [Request::is_miss, Request::is_unreachable, Request::is_error]
                .map(|is| count(during, is));
        if run.has_client_errors && count(during, Request::is_client_error) > misses {
            let culprit = Groups::all(self.names).standing_out(during, Request::is_client_error);
            Some((Evidence::ClientErrors(share(Request::is_client_error)), culprit))
        } else if 2 * count(during, Request::is_cut_by_the_tap) > misses {
            Some((Evidence::Shutdown(share(Request::is_cut_by_the_tap)), None))
        } else if 2 * (unreachable + errors) <= misses {
            None
        } else if unreachable > errors {
            let culprit =
                Groups::instances(self.names).standing_out(during, Request::is_unreachable);
            Some((Evidence::Down(share(Request::is_unreachable)), culprit))
        } else {
            let culprit = Groups::all(self.names).standing_out(during, Request::is_error);
            Some((Evidence::Errors(share(Request::is_error)), culprit))
        }
    }

    /// Explains the misses of a server that works, by what changed since the requests `before`.
    fn slowness(&self, before: &[Request]) -> Option<(Evidence, Option<Culprit>)> {
        let misses = self.first_misses();
        let (odd_one, instance) = self.odd_replica().unzip();
        let since = misses.get(9).or(misses.last())?.arrival;
        let speed = Speed::find(before, &self.window, since, odd_one);
        let suspects = Suspects {
            requests: &self.window[..self.during.end],
            first_miss: self.during.start,
            latest_start: misses.iter().take(20).map(|miss| miss.end()).fold(0.0, f64::max),
        };
        let surge = (self.baseline != Baseline::OtherReplicas)
            .then(|| {
                Surge::find(
                    before,
                    suspects,
                    speed.as_ref().map(|speed| speed.prompt_share),
                    self.names,
                )
            })
            .flatten();
        let factor = speed.as_ref().map_or(1.0, |speed| speed.factor);
        let has_culprit = surge.as_ref().is_some_and(|surge| surge.culprit.is_some());

        // The longest of many prompts that grew are no giants.
        if let Some(found) = self.giants(&misses)
            && !surge
                .as_ref()
                .is_some_and(|it| has_culprit && it.evidence.cause() == Cause::LongerPrompts)
        {
            return Some(found);
        }
        if let Some(share) = odd_one.and_then(|id| self.excess_share(id))
            && !has_culprit
        {
            return Some((Evidence::Imbalance(share), instance));
        }
        let growth = surge.as_ref().map_or(1.0, |surge| surge.growth);
        if let Some(speed) = speed.filter(Speed::is_slower)
            && (instance.is_some() || growth < factor && (!has_culprit || factor > 1.5))
        {
            let is_cache_reported = before.iter().any(|request| request.cached.is_some());
            let evidence = Evidence::SlowerServer { factor, tpot: speed.tpot, is_cache_reported };
            return Some((evidence, instance));
        }
        // The healthy costs are less true at a higher load, so some slowness is to be expected.
        let is_cause = |_: &Surge| match has_culprit {
            true => growth > factor * factor || factor <= 1.5,
            false => growth > factor * factor && instance.is_none(),
        };
        surge.filter(is_cause).map(|surge| (surge.evidence, surge.culprit))
    }

    /// The instance that stands out by its misses.
    fn odd_replica(&self) -> Option<(u16, Culprit)> {
        let culprit =
            Groups::instances(self.names).standing_out(self.during(), Request::is_miss)?;
        let id = self.names.instances.iter().position(|it| Some(it) == culprit.value.as_ref())?;
        Some((id as u16, culprit))
    }

    /// A few prompts that are far longer than any before can hold up all the other requests.
    fn giants(&self, misses: &[&Request]) -> Option<(Evidence, Option<Culprit>)> {
        let longest =
            |length: fn(&Request) -> f64| self.before.iter().map(length).fold(0.0, f64::max);
        let (fresh, input) = (longest(Request::fresh), longest(|request| request.input));
        let is_giant = |request: &Request| {
            request.is_load() && request.fresh() > 3.0 * fresh && request.input > input
        };
        let requests = &self.window[..self.during.end];
        let giants = Vec::from_iter(requests.iter().filter(|request| is_giant(request)));
        let is_held_up = |miss: &&&Request| {
            giants.iter().any(|giant| {
                let prefilled = giant.first_output().unwrap_or(giant.end());
                giant.ids.instance == miss.ids.instance
                    && miss.arrival < prefilled + 5.0
                    && miss.end() > giant.arrival
            })
        };
        // Where their senders have many prompts longer than any before, they are only the tail.
        let senders = BTreeSet::from_iter(giants.iter().map(|giant| giant.sender));
        let long = requests.iter().filter(|it| it.is_load() && it.input > input);
        let long = long.filter(|request| senders.contains(&request.sender));
        let long_tokens: f64 = long.map(Request::fresh).sum();
        if giants.len() * 10 > self.during.len()
            || 2.0 * giants.iter().map(|giant| giant.fresh()).sum::<f64>() < long_tokens
            || 2 * misses.iter().filter(is_held_up).count() <= misses.len()
        {
            return None;
        }
        let tokens =
            Change { before: Some(input), during: median(giants.iter().map(|it| it.input))? };
        let culprit = Groups::senders(self.names).standing_out(requests, is_giant);
        Some((
            Evidence::GiantPrompts { start: giants[0].arrival, count: giants.len() as u64, tokens },
            culprit,
        ))
    }

    /// An instance's share of the requests, if that is clearly above both its usual and a fair one.
    fn excess_share(&self, instance: u16) -> Option<Change> {
        let first_half = &self.during()[..self.during.len().div_ceil(2)];
        let share = |requests: &[Request]| {
            count(requests, |it| it.ids.instance == instance) as f64 / requests.len() as f64
        };
        let replicas = BTreeSet::from_iter(first_half.iter().map(|it| it.ids.instance)).len();
        let (before, during) = (share(&self.before), share(first_half));
        let usual = before.max(1.0 / replicas as f64);
        let error = (usual * (1.0 - usual) / first_half.len() as f64).sqrt();
        (during > (1.2 * usual).max(usual + 4.0 * error)).then_some(Change {
            before: (self.baseline != Baseline::OtherReplicas).then_some(before),
            during,
        })
    }

    pub fn unknown(&self) -> Evidence {
        let during = self.during();
        let refused = count(during, |request| request.outcome == Some(Outcome::Rejected));
        let replicas = self.change(|requests| {
            Some(BTreeSet::from_iter(requests.iter().map(|it| it.ids.instance)).len() as f64)
        });
        Evidence::Unknown { is_refused: 2 * refused > count(during, Request::is_miss), replicas }
    }

    /// The engine's commonest version before, and that among the misses, if they differ.
    fn versions(&self) -> Option<[&'a str; 2]> {
        let commonest = |requests: &mut dyn Iterator<Item = &Request>| {
            let profiles = requests.map(|it| &self.names.profiles[usize::from(it.ids.profile)]);
            let mut versions =
                Vec::from_iter(profiles.filter_map(|it| it.engine_version.as_deref()));
            versions.sort_unstable();
            versions.chunk_by(|a, b| a == b).max_by_key(|same| same.len()).map(|same| same[0])
        };
        let before = commonest(&mut self.before.iter())?;
        let during = commonest(&mut self.during().iter().filter(|request| request.is_miss()))?;
        let in_order =
            if self.baseline == Baseline::After { [during, before] } else { [before, during] };
        (before != during).then_some(in_order)
    }

    /// The first misses show the cause best. The later ones are often its backlog.
    fn first_misses(&self) -> Vec<&Request> {
        self.during().iter().filter(|request| request.is_miss()).take(40).collect()
    }

    pub fn share(&self, is: fn(&Request) -> bool) -> Change {
        self.change(|all| ratio(count(all, is) as f64, all.len() as f64))
    }

    fn change(&self, figure: impl Fn(&[Request]) -> Option<f64>) -> Change {
        Change { before: figure(&self.before), during: figure(self.during()).unwrap_or_default() }
    }

    fn during(&self) -> &[Request] {
        &self.window[self.during.clone()]
    }
}

fn tally(requests: &[Request]) -> Tally {
    requests.iter().map(|request| request.verdict).collect()
}

pub fn count(requests: &[Request], is_counted: impl Fn(&Request) -> bool) -> usize {
    requests.iter().filter(|request| is_counted(request)).count()
}

/// How many healthy requests of each replica an incident is compared with, at most.
pub const BEFORE: usize = 2000;
const MIN_BEFORE: usize = 80;
/// The cause of a longer incident is found from this many of its first requests.
const MAX_REQUESTS: usize = 100_000;
const MAX_STRETCHES: usize = 20;

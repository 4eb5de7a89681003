//! Makes the forecast for one replica: the estimate, and the range around it.
//!
//! The range's margins apply to the costs, and not to the rate. So it is wider where an objective
//! is close to the idle latency. After changing a constant here, run `benches/forecast.rs`.

use super::costs::{self, Costs};
use super::flood::{self, Floods};
use super::model::{Model, ReplicaLimits, Unseen, WorkModel};
use super::request::{Deadlines, Goal, Request, Shared, WhatIf};
use super::sample::{Batch, Sample};
use super::search::{Bracket, Calibration, Search};
use super::traffic::Traffic;
use super::{Forecast, MAX_REQUESTS, Unknown};
use crate::analysis::statistics::{mean, median};

/// `requests` may be in any order. `goals` must have an entry for the class of each.
pub(super) fn forecast(
    mut requests: Vec<Request>,
    goals: &[Goal],
    limits: ReplicaLimits,
    what_if: &[WhatIf],
) -> Forecast {
    // Every field breaks ties, so that the order in which the requests were given changes nothing.
    let tie_break = |it: &Request| {
        let (duration, ttft) = (it.duration.to_bits(), it.ttft.map(f32::to_bits));
        (duration, it.input, it.output, it.cached_input, ttft, it.streamed, it.class)
    };
    requests.sort_unstable_by(|a, b| {
        a.arrival.total_cmp(&b.arrival).then_with(|| tie_break(a).cmp(&tie_break(b)))
    });
    let arrivals = requests.iter().map(|request| (request.arrival, is_miss(request, goals)));
    let floods = Floods::find(arrivals, allowed(&requests, goals));
    let turned_away: Vec<_> = requests.extract_if(.., |request| request.is_turned_away).collect();
    let newest = &requests[requests.len().saturating_sub(MAX_REQUESTS)..];
    let replica = Replica::fit(newest, &turned_away, &floods, goals, limits);
    let found = replica.and_then(|replica| replica.forecast(what_if, floods.present_rate));
    Forecast {
        is_cache_unreported: !newest.iter().any(|request| request.is_cache_reported),
        ..found.unwrap_or_else(Forecast::from)
    }
}

/// A replica whose model has passed the check against its own requests.
struct Replica<'a> {
    goals: &'a [Goal],
    limits: ReplicaLimits,
    /// The requests that `traffic` repeats.
    mix: Vec<Request>,
    traffic: Traffic,
    /// Whether the mix met its targets by more than luck.
    has_held: bool,
    /// Whether the requests that were turned away missed them alone, for most of the mix's time.
    sheds_load: bool,
    model: Model,
    work: WorkModel,
    calibration: Calibration,
    /// The p95 of the batches that streams met.
    seen: Batch,
    /// A fit to the quarter of the streams that met the largest batches. A cost that has only begun
    /// to show is lost in the fit to all.
    busy_costs: Costs,
}

impl<'a> Replica<'a> {
    fn fit(
        requests: &[Request],
        turned_away: &[Request],
        floods: &Floods,
        goals: &'a [Goal],
        limits: ReplicaLimits,
    ) -> Result<Self, Unknown> {
        let without_objectives = requests.iter().filter(|it| goal(goals, it).objectives.is_none());
        if 2 * without_objectives.count() > requests.len() {
            return Err(Unknown::ObjectivesNotGiven);
        }
        let mut sample = long_enough(requests, goals)?;
        // Costs that are fitted to a flood alone fit no other time, as if the server had changed.
        let is_flood = |first: usize| {
            let (flood, newer) = (floods.incident(requests), &requests[first..]);
            let reaches_it = newer.first().is_some_and(|request| request.arrival < flood.end);
            !flood.is_empty() && reaches_it && floods.incident(newer).is_empty()
        };
        if let Some(first) = costs::first_after_change(&sample).filter(|&first| !is_flood(first)) {
            drop(sample);
            sample = long_enough(&requests[first..], goals).map_err(|_| Unknown::ServerChanged)?;
        }
        let costs = Costs::fit(sample.streams.iter());
        if costs.are_outdated(&sample) {
            return Err(Unknown::ServerChanged);
        }

        let deadlines = deadlines(sample.requests, goals);
        let model = Model::new(costs, limits, sample.shared);
        let calibration =
            Calibration::new(&sample, &deadlines, &model).ok_or(Unknown::ModelDoesNotFit)?;

        let batch = |percent| Batch::percentile(percent, sample.streams.iter().map(|it| it.batch));
        let largest = limits.or(sample.peak);
        let work = WorkModel { costs, largest, shared: sample.shared, usual: batch(50.0) };
        let incident = floods.incident(sample.requests);
        let turned_away = flood::without(&incident, during(sample.requests, turned_away));
        let mut mix = flood::without(&incident, sample.requests);
        let traffic = Traffic::new(&mix, &turned_away, |request| work.of(request))
            .ok_or(Unknown::ModelDoesNotFit)?;
        mix.drain(..traffic.mix_from);
        let busy_from = batch(75.0).sequences;
        let busy = sample.streams.iter().filter(|stream| stream.batch.sequences >= busy_from);
        Ok(Self {
            goals,
            limits,
            has_held: has_held(&mix, &turned_away, goals),
            sheds_load: sheds_load(&mix, &turned_away, goals),
            mix,
            traffic,
            model,
            work,
            calibration,
            seen: batch(95.0),
            busy_costs: Costs::fit(busy),
        })
    }

    fn forecast(&self, what_if: &[WhatIf], flood_rate: Option<f64>) -> Result<Forecast, Unknown> {
        let changed = |request: &Request| what_if.iter().fold(*request, |it, by| by.apply(it));
        let requests: Vec<_> = self.mix.iter().map(changed).collect();
        let deadlines = deadlines(&requests, self.goals);
        let search = self.search(&requests, &deadlines);
        let shared = what_if.iter().fold(self.model.shared, |it, by| by.apply_to_prefix(it));
        let model = Model { shared, ..self.model };

        let Traffic { own_rate, offered_rate, .. } = self.traffic;
        // No figure may be below a rate that these very requests held, whatever the model says.
        let floor = if self.has_held && requests == self.mix { own_rate } else { 0.0 };
        let bracket = search.capacity(&model, self.widest());
        let estimate = bracket.held.max(floor);
        if estimate == 0.0 {
            return Err(Unknown::MissedAtAnyLoad);
        }
        // The model has no limit that refuses requests, so it is wrong if it holds what they missed.
        if self.sheds_load && self.holds_as_logged(offered_rate) {
            return Err(Unknown::TurnsRequestsAway);
        }
        let low = self.low(&search, model, estimate).max(floor);
        let high = self.high(&search, model, estimate).max(estimate);
        let load = flood_rate.unwrap_or_default().max(offered_rate);
        let range = Forecast {
            low: Some(low),
            high: Some(high),
            headroom: Some(low / load),
            work: Some(self.work),
            mean_work: mean(self.mix.iter().map(|it| self.work.of(it))).unwrap_or_default(),
            ..Forecast::default()
        };
        if !self.limits.are_known() {
            // Without limits, a model whose costs do not grow may hold any rate.
            let high = range.high.filter(|_| bracket.failed < self.widest().failed);
            return Ok(Forecast { high, unknown: Some(Unknown::LimitsNotDeclared), ..range });
        }
        let point = |share| search.curve_point(&model, share * estimate);
        Ok(Forecast {
            requests_per_second: Some(estimate),
            limited_by: search.bottleneck(&model, bracket.failed),
            curve: CURVE.map(point).into(),
            ..range
        })
    }

    /// Searches again with a worse model, and keeps more in hand the further the estimate is from
    /// the load.
    fn low(&self, search: &Search<'_>, model: Model, estimate: f64) -> f64 {
        let nearness = (self.traffic.own_rate / estimate).sqrt();
        let most = estimate * nearness.clamp(USUAL_SHARE, 1.0).min(FAR_FACTOR * nearness);
        let worse = (1.0 + 4.0 * self.traffic.burstiness / self.root_of_count()).max(WORSE);
        let lower = |so_far: f64, model: Model| {
            search.capacity(&model, Bracket { failed: so_far, ..self.widest() }).held
        };
        [model.costs, self.busy_costs].into_iter().fold(most, |so_far, costs| {
            let per_sequence = UNSEEN_COST * costs.seconds(self.seen.into()) / self.seen.sequences;
            let unseen = Unseen { above_sequences: self.seen.sequences, per_sequence };
            let model = Model { costs: costs.times(worse), unseen, ..model };
            let low = lower(so_far, model);
            if self.limits.are_known() {
                return low;
            }
            // A limit that is not known may be absent, so that large batches slow the tokens. Or it
            // may lie just above what was in use, so that requests queue. Either can be the worse.
            lower(low, Model { largest: self.work.largest, ..model })
        })
    }

    /// Searches again with a better model, and adds more the further the estimate is from the load.
    fn high(&self, search: &Search<'_>, model: Model, estimate: f64) -> f64 {
        let costs = model.costs.times(1.0 / (1.0 + 4.5 / self.root_of_count()).max(BETTER));
        let shared = match model.shared {
            _ if !search.requests.iter().any(|request| request.is_cache_reported) => {
                Shared::AllInput
            }
            Shared::Prefix(0) => model.shared,
            _ => Shared::AllCached,
        };
        let bracket = Bracket { held: estimate, ..self.widest() };
        let held = search.capacity(&Model { costs, shared, ..model }, bracket).held;
        let reach = estimate / self.traffic.own_rate;
        held.max(estimate) * (reach / 1.5).max(1.0).powf(REACH_EXPONENT)
    }

    /// Whether the model holds the mix at this rate, without any what-if.
    fn holds_as_logged(&self, rate: f64) -> bool {
        let deadlines = deadlines(&self.mix, self.goals);
        self.search(&self.mix, &deadlines).holds(&self.model, rate)
    }

    fn search<'b>(&'b self, requests: &'b [Request], deadlines: &'b [Deadlines]) -> Search<'b> {
        Search { requests, deadlines, jobs: &self.traffic.jobs, calibration: self.calibration }
    }

    /// The rates between which a search goes.
    fn widest(&self) -> Bracket {
        let own_rate = self.traffic.own_rate;
        Bracket { held: own_rate / SPAN, failed: (own_rate * SPAN).max(BEYOND_ANY_REPLICA) }
    }

    fn root_of_count(&self) -> f64 {
        (self.mix.len() as f64).sqrt()
    }
}

/// A sample must be long enough for its targets to allow five misses.
fn long_enough<'a>(requests: &'a [Request], goals: &[Goal]) -> Result<Sample<'a>, Unknown> {
    let needed = (5.0 * requests.len() as f64 / allowed(requests, goals)).round() as usize;
    if requests.len() < needed.clamp(MIN_REQUESTS, MAX_REQUESTS) {
        return Err(Unknown::TooFewRequests);
    }
    let sample = Sample::trimmed(requests);
    sample.filter(|sample| sample.streams.len() >= MIN_STREAMS).ok_or(Unknown::TooFewStreams)
}

/// Whether the requests met their targets by more than luck.
fn has_held(requests: &[Request], turned_away: &[Request], goals: &[Goal]) -> bool {
    let late = requests.iter().filter(|request| is_miss(request, goals));
    let misses = (late.count() + during(requests, turned_away).len()) as f64;
    misses + 2.0 * misses.sqrt() <= allowed(requests, goals)
}

fn is_miss(request: &Request, goals: &[Goal]) -> bool {
    let ttft = request.ttft.unwrap_or_default();
    let (deadlines, decoding) = (goal(goals, request).deadlines(request), request.duration - ttft);
    request.is_turned_away || deadlines.miss(ttft.into(), decoding.into()).is_some()
}

/// Goes by the median run of requests, so that one outage or one flood does not count.
fn sheds_load(requests: &[Request], turned_away: &[Request], goals: &[Goal]) -> bool {
    let excess = |run: &[Request]| during(run, turned_away).len() as f64 - allowed(run, goals);
    median(requests.rchunks_exact(MIN_REQUESTS / 2).map(excess)) > Some(0.0)
}

/// Those of the `others` that arrived from the first of the requests to the last.
fn during<'a>(requests: &[Request], others: &'a [Request]) -> &'a [Request] {
    let [first, .., last] = requests else { return &[] };
    let before = |request: &Request| others.partition_point(|it| it.arrival < request.arrival);
    &others[before(first)..before(last)]
}

/// The misses that the targets allow.
fn allowed(requests: &[Request], goals: &[Goal]) -> f64 {
    requests.iter().map(|request| 1.0 - goal(goals, request).target).sum()
}

fn deadlines(requests: &[Request], goals: &[Goal]) -> Vec<Deadlines> {
    requests.iter().map(|request| goal(goals, request).deadlines(request)).collect()
}

fn goal<'a>(goals: &'a [Goal], request: &Request) -> &'a Goal {
    &goals[usize::from(request.class)]
}

const MIN_REQUESTS: usize = 500;
const MIN_STREAMS: usize = 250;
/// A search goes from this many times below the rate that was seen to as many above it.
const SPAN: f64 = 256.0;
/// It goes at least up to this rate, since an idle server may take far more than that many times.
const BEYOND_ANY_REPLICA: f64 = 1000.0;
/// The curve's rates as shares of the estimate. They lie closer together where it bends.
const CURVE: [f64; 10] = [0.2, 0.4, 0.6, 0.7, 0.8, 0.9, 0.95, 1.0, 1.05, 1.1];
/// The least factors on the costs for `low` and for `high`. A short log gets more.
const WORSE: f64 = 1.1;
const BETTER: f64 = 1.12;
/// For `low`, each sequence beyond the batches that were seen costs this share of a mean one more.
/// That is several times what an H100 lost as its clock fell under its power limit.
const UNSEEN_COST: f64 = 0.07;
/// `low` is at most this share of an estimate that is 1.8 to 3.5 times the load. Beyond that, it is
/// at most `FAR_FACTOR` times the geometric mean of the two.
const USUAL_SHARE: f64 = 0.75;
const FAR_FACTOR: f64 = 1.4;
/// This raises `high` by 9% each time the reach doubles.
const REACH_EXPONENT: f64 = 0.12;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::forecast::tests::parts::{goal, lone_streams};

    #[test]
    fn requests_have_held_only_with_room_for_luck() {
        // 15 misses are allowed, and 9 + 2√9 is 15.
        let goals = [Goal { target: 0.75, ..goal(1.0, 1.0) }];
        for (misses, expected) in [(9, true), (10, false)] {
            let requests = lone_streams(1.0, &[(misses, 20.0, 2.0), (60 - misses, 20.0, 1.0)]);
            assert_eq!(has_held(&requests, &[], &goals), expected);
        }
    }

    #[test]
    fn a_sample_needs_five_allowed_misses_and_250_streams() {
        let refusal = |requests: &[Request], target| {
            long_enough(requests, &[Goal { target, ..goal(1.0, 1.0) }]).err()
        };
        let mut requests = lone_streams(8.0, &[(20_000, 20.0, 1.0)]);
        for (count, target) in [(500, 0.9), (1250, 0.996), (20_000, 0.9999)] {
            assert_eq!(refusal(&requests[..count], target), None);
            assert_eq!(refusal(&requests[..count - 1], target), Some(Unknown::TooFewRequests));
        }
        // The last stream lies at the sample's edge, and does not count.
        requests[..749].iter_mut().for_each(|request| request.ttft = None);
        assert_eq!(refusal(&requests[..1000], 0.99), None);
        assert_eq!(refusal(&requests[..999], 0.99), Some(Unknown::TooFewStreams));
    }
}

//! Makes the forecast for one replica.

use super::answer::{CurvePoint, Forecast, Unknown};
use super::calibration::Calibration;
use super::change;
use super::fit::Costs;
use super::goal::{Deadlines, Goal};
use super::model::{Model, ReplicaLimits};
use super::range;
use super::request::Request;
use super::sample::{MAX_REQUESTS, Sample};
use super::search::Search;
use super::traffic::Traffic;

/// Forecasts from the newest of a replica's requests, which may be in any order. `goals` must have
/// an entry for the class of each.
pub fn for_replica(mut requests: Vec<Request>, goals: &[Goal], limits: ReplicaLimits) -> Forecast {
    // Every field breaks ties, so that the order in which the requests were given changes nothing.
    let tie_break = |it: &Request| {
        let (duration, ttft) = (it.duration.to_bits(), it.ttft.map(f32::to_bits));
        (duration, it.input, it.output, it.cached_input, ttft, it.streamed, it.class)
    };
    requests.sort_unstable_by(|a, b| {
        a.arrival.total_cmp(&b.arrival).then_with(|| tie_break(a).cmp(&tie_break(b)))
    });
    let newest = &requests[requests.len().saturating_sub(MAX_REQUESTS)..];
    forecast(newest, goals, limits).unwrap_or_else(Forecast::from)
}

fn forecast(
    requests: &[Request],
    goals: &[Goal],
    limits: ReplicaLimits,
) -> Result<Forecast, Unknown> {
    let goal = |request: &Request| &goals[usize::from(request.class)];
    let without_objectives = requests.iter().filter(|request| goal(request).objectives.is_none());
    if 2 * without_objectives.count() > requests.len() {
        return Err(Unknown::ObjectivesNotGiven);
    }
    let (sample, costs) = fit_since_last_change(requests, goals)?;
    let requests = sample.requests;
    let deadlines: Vec<_> =
        requests.iter().map(|request| goal(request).deadlines(request)).collect();
    let model = Model::new(costs, limits);
    let calibration = Calibration::new(&sample, &deadlines, &model)?;
    let traffic = Traffic::new(requests)?;
    let search = Search { requests, deadlines: &deadlines, traffic: &traffic, calibration };

    // If the requests met their targets, no figure may be below their rate, whatever the model says.
    let floor = if has_held(&sample, &deadlines) { traffic.own_rate } else { 0.0 };
    let bracket = search.capacity(&model);
    let estimate = bracket.held.max(floor);
    if estimate == 0.0 {
        return Err(Unknown::MissedAtAnyLoad);
    }
    let reach = (estimate / traffic.own_rate).max(1.0);
    if reach > MAX_REACH && limits.are_declared() {
        return Err(Unknown::LoadTooLight);
    }

    let low = range::low(&search, &sample, costs, limits).clamp(floor, estimate);
    let high = (reach <= MAX_REACH).then(|| range::high(&search, &model, reach).max(estimate));
    let headroom = Some(low / traffic.own_rate);
    let work = Some(super::WorkModel { costs, largest: limits.or(sample.peak) });
    if !limits.are_declared() {
        return Ok(Forecast {
            low: Some(low),
            high,
            headroom,
            work,
            ..Unknown::LimitsNotDeclared.into()
        });
    }
    Ok(Forecast {
        requests_per_second: Some(estimate),
        low: Some(low),
        high,
        headroom,
        work,
        limited_by: search.bottleneck(&model, bracket.failed),
        unknown: None,
        curve: curve(&search, &model, estimate),
    })
}

fn fit_since_last_change<'a>(
    requests: &'a [Request],
    goals: &[Goal],
) -> Result<(Sample<'a>, Costs), Unknown> {
    let mut sample = Sample::new(requests, goals)?;
    if let Some(first) = change::first_after(&sample) {
        sample = Sample::new(&requests[first..], goals).map_err(|_| Unknown::ServerChanged)?;
    }
    let costs = Costs::fit(&sample.streams);
    if change::is_under_way(&sample, &costs) {
        return Err(Unknown::ServerChanged);
    }
    Ok((sample, costs))
}

/// Whether the requests met their targets by more than luck.
fn has_held(sample: &Sample<'_>, deadlines: &[Deadlines]) -> bool {
    let (mut misses, mut allowed) = (0.0, 0.0);
    for (index, (span, deadlines)) in sample.spans.iter().zip(deadlines).enumerate() {
        misses += f64::from(deadlines.miss(sample.ttft(index), span.seconds()).is_some());
        allowed += deadlines.allowance;
    }
    misses + 2.0 * misses.sqrt() <= allowed
}

/// The points lie closer together around the estimate, where the curve bends.
fn curve(search: &Search<'_>, model: &Model, estimate: f64) -> Vec<CurvePoint> {
    let shares = [0.2, 0.4, 0.6, 0.7, 0.8, 0.9, 0.95, 1.0, 1.05, 1.1];
    shares.iter().map(|share| search.curve_point(model, share * estimate)).collect()
}

/// An estimate may be at most this many times the rate that was seen.
const MAX_REACH: f64 = 8.0;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::forecast::tests::parts::{goal, lone_streams};

    #[test]
    fn requests_have_held_only_with_room_for_luck() {
        // 15 misses are allowed, and 9 + 2√9 is 15.
        let goal = Goal { target: 0.75, ..goal(1.0, 1.0) };
        for (misses, expected) in [(9, true), (10, false)] {
            let requests = lone_streams(1.0, &[(misses, 20.0, 2.0), (60 - misses, 20.0, 1.0)]);
            let deadlines: Vec<_> = requests.iter().map(|it| goal.deadlines(it)).collect();
            assert_eq!(has_held(&Sample::of_any_length(&requests).unwrap(), &deadlines), expected);
        }
    }

    #[test]
    fn half_of_the_requests_must_have_objectives() {
        let goals = [goal(1.0, 1.0), Goal { objectives: None, target: 0.99 }];
        for (without, reason) in [(2, Unknown::TooFewRequests), (3, Unknown::ObjectivesNotGiven)] {
            let mut requests = lone_streams(1.0, &[(4, 20.0, 1.0)]);
            for request in &mut requests[..without] {
                request.class = 1;
            }
            assert_eq!(forecast(&requests, &goals, ReplicaLimits::default()), Err(reason));
        }
    }
}

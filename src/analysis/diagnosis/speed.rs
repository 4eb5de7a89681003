//! Finds whether the server became slower at the same load.
//!
//! The costs of a step are fitted to the healthy streams. They say what TPOT the incident's streams
//! should have had, beside the batches and prompts that those really met.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use super::Request;
use super::cause::Change;
use crate::analysis::forecast::{self, LinearFit, Sample};
use crate::analysis::statistics::{median, percentile};

#[derive(Debug)]
pub struct Speed {
    /// The TPOT that was seen, over the one that the healthy costs give.
    pub factor: f64,
    /// Whether the slowness may all be in prompts, whose cost grows faster than their length.
    may_be_prompts: bool,
    pub tpot: Change,
    /// The part of a healthy TPOT that other requests' prompts take.
    pub prompt_share: f64,
}

impl Speed {
    /// Goes by the streams from the time `since` on, and by one instance's if that is given.
    /// Returns `None` if too few streams were seen.
    pub fn find(
        before: &[Request],
        window: &[Request],
        since: f64,
        instance: Option<u16>,
    ) -> Option<Self> {
        // The streams at a sample's edges ran beside requests that are not in it. Those that are
        // still open stand in for that at the end.
        let edge = |requests: &[Request]| {
            let times = requests.iter().filter_map(|it| Some(f64::from(it.elapsed - it.ttft?)));
            percentile(80.0, times).unwrap_or_default()
        };
        let (first, last) = (before.first()?.arrival + edge(before), before.last()?.arrival);
        let follows =
            window.first().is_some_and(|next| (last..last + 60.0).contains(&next.arrival));
        let after = if follows { &window[..window.len().min(before.len())] } else { &[] };
        let mut healthy = streams(before.iter().chain(after));
        healthy
            .retain(|it| it.arrival >= first && it.arrival <= last && (follows || it.end <= last));

        let is_live = window.iter().any(|request| request.outcome.is_none());
        let known = Vec::from_iter(if follows { before } else { &[] }.iter().chain(window));
        let end = match last_with_its_neighbours(&known, instance) {
            _ if is_live => f64::MAX,
            Some(arrival) => arrival,
            None => window.last()?.arrival - edge(window) / 2.0,
        };
        let mut during = streams(known.into_iter());
        during.retain(|it| {
            it.arrival >= since && it.end <= end && instance.is_none_or(|id| id == it.instance)
        });
        during.truncate(100);
        if healthy.len() < 30 || during.len() < 10 {
            return None;
        }
        let prompt_of_a_token = |requests: &mut dyn Iterator<Item = &Request>| {
            let (sum, squares) = requests
                .map(Request::fresh)
                .fold((0.0, 0.0), |sums, it| (sums.0 + it, sums.1 + it * it));
            squares / sum
        };
        let have_prompts_grown = prompt_of_a_token(
            &mut window.iter().filter(|it| it.arrival >= since).take(before.len() / 2),
        ) > 1.4 * prompt_of_a_token(&mut before.iter());
        // Light traffic cannot tell the cost of a sequence from that of its context. The reading
        // that explains more of the slowness stands.
        let readings =
            [1, 2].map(|unused| Self::without(unused, &healthy, &during, have_prompts_grown));
        readings.into_iter().flatten().min_by(|a, b| a.factor.total_cmp(&b.factor))
    }

    pub fn is_slower(&self) -> bool {
        self.factor >= 1.15 && !self.may_be_prompts
    }

    fn without(
        unused: usize,
        healthy: &[Stream],
        during: &[Stream],
        have_prompts_grown: bool,
    ) -> Option<Self> {
        let work = |stream: &Stream| {
            let mut work = stream.work;
            work[unused] = 0.0;
            work
        };
        let costs = LinearFit::new(healthy.iter().map(|stream| (work(stream), stream.tpot)));
        let prompts = |stream: &Stream| costs.0[3] * stream.work[3];
        let expected = |stream: &Stream| costs.predict(work(stream));

        // Replicas on other hardware differ from the fleet's costs even when they are healthy.
        let mut ratios = BTreeMap::<u16, Vec<f64>>::new();
        for stream in healthy {
            ratios.entry(stream.instance).or_default().push(stream.tpot / expected(stream));
        }
        let usual = ratios.into_iter().filter(|(_, ratios)| ratios.len() >= 30);
        let usual = BTreeMap::from_iter(usual.map(|(id, ratios)| (id, median(ratios))));
        let seen =
            |it: &Stream| it.tpot / usual.get(&it.instance).copied().flatten().unwrap_or(1.0);

        let factor = median(during.iter().map(|stream| seen(stream) / expected(stream)))?;
        let parts = |it: &Stream| ([expected(it) - prompts(it), prompts(it), 0.0, 0.0], seen(it));
        let tpot = median(during.iter().map(|stream| stream.tpot))?;
        let sum = |part: &dyn Fn(&Stream) -> f64| healthy.iter().map(part).sum::<f64>();
        Some(Self {
            factor,
            may_be_prompts: have_prompts_grown
                && LinearFit::new(during.iter().map(parts)).0[0] < 1.1,
            tpot: Change { before: median(healthy.iter().map(|stream| stream.tpot)), during: tpot },
            prompt_share: sum(&prompts) / sum(&expected),
        })
    }
}

/// The last arrival at which nearly all the open requests are among those known. A log lacks those
/// that were open at its end. Returns `None` if the log does not count open requests.
fn last_with_its_neighbours(requests: &[&Request], instance: Option<u16>) -> Option<f64> {
    let instance = instance.or(requests.last().map(|request| request.ids.instance))?;
    let (mut ends, mut last) = (BinaryHeap::new(), None);
    for request in requests.iter().filter(|request| request.ids.instance == instance) {
        let micros = |seconds: f64| Reverse((seconds * 1e6) as i64);
        while ends.peek().is_some_and(|&end| end >= micros(request.arrival)) {
            ends.pop();
        }
        let is_whole = ends.len() as f64 + 1.0 >= 0.8 * f64::from(request.in_flight?);
        last = if is_whole { Some(request.arrival) } else { last.or(Some(f64::MIN)) };
        ends.push(micros(request.end()));
    }
    last
}

/// A stream's speed, with the load that it met.
struct Stream {
    arrival: f64,
    end: f64,
    instance: u16,
    work: [f64; 4],
    tpot: f64,
}

/// In order of arrival.
fn streams<'a>(requests: impl Iterator<Item = &'a Request>) -> Vec<Stream> {
    let mut replicas = BTreeMap::<u16, (Vec<forecast::Request>, Vec<bool>)>::new();
    for request in requests {
        // An open answer that is not streamed is taken to be running.
        let is_unseen = !request.streamed && request.outcome.is_none();
        let output = if is_unseen { request.answer } else { request.output };
        if output > 0.0 && (request.ttft.is_some() || !request.streamed) {
            let (requests, are_steady) = replicas.entry(request.ids.instance).or_default();
            // A stream that was put aside for a while does not show the speed of a step.
            let streaming = request.elapsed - request.ttft.unwrap_or_default();
            are_steady.push(request.streamed && request.max_gap < (streaming / 20.0).max(2.0));
            requests.push(forecast::Request {
                arrival: request.arrival,
                ttft: request.ttft,
                duration: request.elapsed,
                input: request.input as u32,
                cached_input: request.cached.unwrap_or_default() as u32,
                output: output as u32,
                streamed: request.streamed,
                ..forecast::Request::default()
            });
        }
    }
    let mut streams = Vec::new();
    for (instance, (requests, are_steady)) in replicas {
        let Some(sample) = Sample::untrimmed(&requests) else { continue };
        let streamed = sample.streams.iter().filter(|stream| are_steady[stream.index]);
        streams.extend(streamed.map(|stream| Stream {
            arrival: requests[stream.index].arrival,
            end: requests[stream.index].arrival + f64::from(requests[stream.index].duration),
            instance,
            work: stream.work(),
            tpot: stream.tpot,
        }));
    }
    streams.sort_by(|a, b| a.arrival.total_cmp(&b.arrival));
    streams
}

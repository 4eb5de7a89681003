//! Finds the floods that a replica could not take.
//!
//! One flood is an incident. Replayed as a usual burst, it would set the forecast by itself for as
//! long as it stayed in the log. Floods that recur are the traffic, even if they are too long or too
//! rare for a replay to hold them.

use std::ops::Range;

use super::request::Request;
use crate::analysis::statistics::median;

pub(super) struct Floods {
    piles: Vec<Pile>,
    /// Their rate, if the target was missed, and one is going on or another is to be expected.
    pub present_rate: Option<f64>,
}

/// Arrivals that piled up in front of a server that is [`SPARE`] times as fast as the usual ones.
struct Pile {
    /// From its first arrival until it was highest.
    time: Range<f64>,
    height: f64,
    requests: f64,
    misses: f64,
}

impl Floods {
    /// Takes each request's arrival and whether it missed, and the misses that the targets allow.
    pub fn find(arrivals: impl Iterator<Item = (f64, bool)>, allowed: f64) -> Self {
        let mut arrivals = Vec::from_iter(arrivals);
        arrivals.sort_by(|a, b| a.0.total_cmp(&b.0));
        let misses = |run: &[(f64, bool)]| run.iter().filter(|it| it.1).count() as f64;
        // Floods may be most of the requests, so only the runs that the server took are usual.
        let usual = arrivals.chunks_exact(RUN).filter(|run| misses(run) <= FLOODED * RUN as f64);
        let gaps = usual.map(|run| (run[RUN - 1].0 - run[0].0) / RUN as f64);
        let served = SPARE / median(gaps).unwrap_or_default();

        let mut piles = Vec::new();
        let mut rest = &arrivals[..];
        while let Some(&(start, _)) = rest.first() {
            let heights =
                (1..).zip(rest).map(|(count, it)| f64::from(count) - served * (it.0 - start));
            let (mut length, mut top, mut height) = (0, 0, 0.0);
            for reached in heights.take_while(|&height| height > 0.0) {
                if reached > height {
                    (top, height) = (length, reached);
                } else if reached < height - 2.0 * MIN_HEIGHT {
                    // A real server is faster, so the next flood does not meet the rest of this one.
                    break;
                }
                length += 1;
            }
            if height >= MIN_HEIGHT / STANDS_OUT {
                let misses = misses(&rest[..=top]);
                piles.push(Pile { time: start..rest[top].0, height, requests: top as f64, misses });
            }
            rest = &rest[length.max(1)..];
        }
        let end = arrivals.last().filter(|_| misses(&arrivals) > allowed);
        Self { present_rate: end.and_then(|&(end, _)| present_rate(&piles, end)), piles }
    }

    /// The time of the only flood, if it stands out from the bursts of these newest requests and
    /// leaves most of them. Otherwise it is empty.
    pub fn incident(&self, requests: &[Request]) -> Range<f64> {
        let is_new = |pile: &Pile| pile.time.end >= requests[0].arrival;
        let recurs = |pile: &Pile| pile.is_flood() && self.present_rate.is_some();
        let floods = self.piles.iter().filter(|pile| pile.is_flood() && is_new(pile));
        let highest = floods.max_by(|a, b| a.height.total_cmp(&b.height));
        let is_incident = |flood: &&Pile| {
            let like_it = self.piles.iter().filter(|it| STANDS_OUT * it.height >= flood.height);
            let rivals = like_it.filter(|it| is_new(it) || recurs(it));
            let flooded = requests.iter().filter(|it| flood.time.contains(&it.arrival));
            rivals.count() == 1 && 2 * flooded.count() < requests.len()
        };
        highest.filter(is_incident).map_or(0.0..0.0, |flood| flood.time.clone())
    }
}

impl Pile {
    fn is_flood(&self) -> bool {
        self.height >= MIN_HEIGHT && self.misses > FLOODED * self.requests
    }

    /// Requests that came all at once count as those of one second.
    fn rate(&self) -> f64 {
        self.requests / (self.time.end - self.time.start).max(1.0)
    }
}

fn present_rate(piles: &[Pile], now: f64) -> Option<f64> {
    let floods = Vec::from_iter(piles.iter().filter(|pile| pile.is_flood()));
    let (first, last) = (floods.first()?, floods.last()?);
    let period = (last.time.end - first.time.end) / (floods.len() - 1).max(1) as f64;
    let patience = (2.0 * period).max(RUN as f64 / last.rate());
    median(floods.iter().map(|flood| flood.rate())).filter(|_| now - last.time.end <= patience)
}

/// Cuts this time out, so that the later requests follow the earlier ones without a gap.
pub(super) fn without(time: &Range<f64>, requests: &[Request]) -> Vec<Request> {
    let kept = requests.iter().filter(|request| !time.contains(&request.arrival));
    let moved = |request: &Request| {
        let cut = if request.arrival < time.start { 0.0 } else { time.end - time.start };
        Request { arrival: request.arrival - cut, ..*request }
    };
    kept.map(moved).collect()
}

const SPARE: f64 = 1.5;
/// This many arrivals show a rate.
const RUN: usize = 100;
/// Independent arrivals hardly ever pile up a third as high.
const MIN_HEIGHT: f64 = 50.0;
/// The server did not take arrivals of which a greater share missed.
const FLOODED: f64 = 0.2;
/// An incident piles up this many times as high as any other burst.
const STANDS_OUT: f64 = 4.0;

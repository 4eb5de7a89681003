//! Turns logged arrivals into steady traffic that keeps their bursts but not their daily curve.

use super::answer::Unknown;
use super::model::Job;
use super::rank::percentile;
use super::request::Request;
use super::sample::MAX_REQUESTS;

/// This is traffic to replay at any rate.
pub(super) struct Traffic {
    /// The rate at which the logged requests arrived.
    pub own_rate: f64,
    /// They arrive at a mean rate of one a second.
    pub jobs: Vec<Job>,
    /// For each job, the index of the request that it repeats.
    pub sources: Vec<usize>,
}

impl Traffic {
    pub fn new(requests: &[Request]) -> Result<Self, Unknown> {
        let mut gaps: Vec<_> =
            requests.windows(2).map(|pair| pair[1].arrival - pair[0].arrival).collect();
        // The very longest gaps are outages and closed nights.
        let longest = percentile(99.8, gaps.iter().copied()).unwrap_or_default();
        for gap in &mut gaps {
            *gap = gap.min(longest);
        }
        let own_rate = gaps.len() as f64 / gaps.iter().sum::<f64>();
        let gaps = level(&gaps, ((60.0 * own_rate) as usize).max(1000));
        if !own_rate.is_finite() || is_uneven(&gaps) {
            return Err(Unknown::TrafficTooUneven);
        }

        // A short log is repeated, shifted so that its bursts meet other requests in each lap.
        let count = requests.len();
        let laps = (MAX_REQUESTS + count / 2) / count;
        let mut jobs = Vec::with_capacity(laps * gaps.len());
        let mut sources = Vec::with_capacity(laps * gaps.len());
        let mut arrival = 0.0;
        for lap in 0..laps {
            for (index, gap) in gaps.iter().enumerate() {
                let source = (index + 1 + lap * (count / laps)) % count;
                arrival += gap;
                jobs.push(Job { arrival, work: requests[source].work() });
                sources.push(source);
            }
        }
        Ok(Self { own_rate, jobs, sources })
    }
}

/// Divides each gap by the mean of the `window` gaps around it, and scales all to a mean of 1.
fn level(gaps: &[f64], window: usize) -> Vec<f64> {
    let window = window.min(gaps.len());
    let mut times = vec![0.0];
    for (index, gap) in gaps.iter().enumerate() {
        times.push(times[index] + gap);
    }
    let share = |(index, gap): (usize, &f64)| {
        let from = index.saturating_sub(window / 2).min(gaps.len() - window);
        gap / (times[from + window] - times[from]).max(f64::MIN_POSITIVE)
    };
    let shares: Vec<_> = gaps.iter().enumerate().map(share).collect();
    let mean = shares.iter().sum::<f64>() / shares.len() as f64;
    shares.into_iter().map(|share| share / mean).collect()
}

/// Whether the longest 1% of these gaps, whose mean is 1, hold over a third of the time.
fn is_uneven(gaps: &[f64]) -> bool {
    let mut gaps = gaps.to_vec();
    let count = gaps.len();
    let (longest, ..) = gaps.select_nth_unstable_by(count / 100, |a, b| b.total_cmp(a));
    longest.iter().sum::<f64>() > count as f64 / 3.0
}

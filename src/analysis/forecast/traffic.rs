//! Turns logged requests into steady traffic: the newest mix of lengths, with the log's bursts but
//! without its daily curve.

use std::ops::Range;

use super::MAX_REQUESTS;
use super::model::Job;
use super::request::Request;
use crate::analysis::statistics::percentile;

/// Traffic to replay at any rate.
pub(super) struct Traffic {
    /// The index of the oldest request that is like the newest. The mix is those from here on.
    pub mix_from: usize,
    /// The rate at which the mix arrived, and the same with the requests that were turned away.
    pub own_rate: f64,
    pub offered_rate: f64,
    /// They repeat the requests of the mix, at a mean rate of one a second.
    pub jobs: Vec<Job>,
    /// The deviation of the jobs' gaps, but at least 1, which is that of Poisson arrivals.
    pub burstiness: f64,
}

impl Traffic {
    /// Both kinds of request must be in order of arrival. Returns `None` if the mix arrived all at
    /// once.
    pub fn new(
        requests: &[Request],
        turned_away: &[Request],
        work: impl Fn(&Request) -> f64,
    ) -> Option<Self> {
        let mix_from = newest_mix(&requests.iter().map(work).collect::<Vec<_>>());
        let (mix, since) = (requests.len() - mix_from, requests[mix_from].arrival);
        // A server that sheds load sheds the bursts, so the answered requests alone look too even.
        let mut arrivals: Vec<_> =
            requests.iter().chain(turned_away).map(|it| it.arrival).collect();
        arrivals.sort_by(f64::total_cmp);
        let raw: Vec<_> = arrivals.windows(2).map(|two| two[1] - two[0]).collect();
        // The very longest gaps are outages and closed nights.
        let longest = percentile(99.8, raw.iter().copied())?;
        let cut: Vec<_> = raw.iter().map(|gap| gap.min(longest)).collect();
        // The server feels a change of load as a burst unless it lasts many requests' durations.
        let durations = requests.iter().map(|request| f64::from(request.duration)).sum::<f64>();
        let window = (20.0 * durations / cut.iter().sum::<f64>()) as usize;
        let levelled = level(&cut, window.max(MIN_WINDOW));
        let (own, gaps) = if is_uneven(&levelled) { (&raw, &raw) } else { (&cut, &levelled) };

        let offered = mix + turned_away.iter().filter(|it| it.arrival >= since).count();
        let offered_rate = 1.0 / mean(&own[arrivals.len() - offered..]);
        let own_rate = offered_rate * (mix as f64 / offered as f64);
        let gaps = &gaps[gaps.len().saturating_sub(MAX_REQUESTS)..];
        let mean_gap = mean(gaps);
        // A short log is repeated, shifted so that its bursts meet other requests in each lap.
        let laps = (MAX_REQUESTS + gaps.len().div_ceil(2)) / (gaps.len() + 1);
        let mut jobs = Vec::with_capacity(laps * gaps.len());
        let mut arrival = 0.0;
        for lap in 0..laps {
            jobs.extend(gaps.iter().enumerate().map(|(index, gap)| {
                arrival += gap / mean_gap;
                Job { arrival, request: (index + 1 + lap * mix / laps) % mix }
            }));
        }
        let burstiness = (deviation(gaps) / mean_gap).max(1.0);
        (own_rate.is_finite() && arrival.is_finite()).then_some(Self {
            mix_from,
            own_rate,
            offered_rate,
            jobs,
            burstiness,
        })
    }
}

/// Goes back from the newest requests until their work differs, by much and by more than chance.
fn newest_mix(work: &[f64]) -> usize {
    let deviation = deviation(work);
    let mut from = work.len().saturating_sub(2 * MIX_STEP);
    while from >= MIX_STEP {
        let (kept, older) = (mean(&work[from..]), mean(&work[from - MIX_STEP..from]));
        let chance = deviation * (1.0 / (work.len() - from) as f64 + 1.0 / MIX_STEP as f64).sqrt();
        // Heavier requests are the danger, so they are believed sooner than lighter ones.
        if !(older / 1.5..=older * 1.2).contains(&kept) && (kept - older).abs() > 4.0 * chance {
            return from;
        }
        from -= MIX_STEP;
    }
    0
}

/// Divides each gap by the mean of the `window` gaps around it. Where the rate differs on its two
/// sides, the load is on a ramp, which only the nearest gaps follow.
fn level(gaps: &[f64], window: usize) -> Vec<f64> {
    let mut times = vec![0.0];
    for (index, gap) in gaps.iter().enumerate() {
        times.push(times[index] + gap);
    }
    let mean = |Range { start, end }| (times[end] - times[start]) / (end - start) as f64;
    let around = |index: usize, count: usize| {
        let count = count.min(gaps.len());
        let start = index.saturating_sub(count / 2).min(gaps.len() - count);
        start..start + count
    };
    let share = |(index, gap): (usize, &f64)| {
        let nearest = around(index, NEAREST);
        let side =
            |range: Range<usize>| mean(if range.len() < NEAREST { nearest.clone() } else { range });
        let before = side(index.saturating_sub(window)..index);
        let after = side(index..index.saturating_add(window).min(gaps.len()));
        let (short, long) = (before.min(after), before.max(after));
        let usual = if long > RAMP * short {
            mean(nearest).max(short).min(long)
        } else {
            mean(around(index, window))
        };
        gap / usual.max(f64::MIN_POSITIVE)
    };
    gaps.iter().enumerate().map(share).collect()
}

/// Whether the longest 1% of the gaps hold over a third of the time: bursts between long silences.
fn is_uneven(gaps: &[f64]) -> bool {
    let (mut sorted, total) = (gaps.to_vec(), gaps.iter().sum::<f64>());
    let (longest, ..) = sorted.select_nth_unstable_by(gaps.len() / 100, |a, b| b.total_cmp(a));
    longest.iter().sum::<f64>() > total / 3.0
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

fn deviation(values: &[f64]) -> f64 {
    let mean = mean(values);
    (values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / values.len() as f64).sqrt()
}

const MIX_STEP: usize = 250;
/// A window of 400 gaps hid swells of load that real servers feel.
const MIN_WINDOW: usize = 1000;
const NEAREST: usize = 100;
const RAMP: f64 = 1.5;

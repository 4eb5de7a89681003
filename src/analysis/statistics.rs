//! Counts, rates, attainment and percentiles of a set of requests.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use serde::Serialize;
use strum::VariantArray;

use super::row::Row;
use crate::meter::record::{Outcome, TokenSource, Verdict};

/// The field names are those of the JSON report.
#[derive(Debug, Serialize)]
pub struct Statistics {
    pub requests: u64,
    pub attainment: Option<f64>,
    pub outcomes: BTreeMap<Outcome, u64>,
    pub verdicts: BTreeMap<Verdict, u64>,
    pub offered_requests_per_second: f64,
    pub throughput: Rates,
    pub goodput: Rates,
    pub ttft_seconds: Summary,
    pub tpot_seconds: Summary,
    pub duration_seconds: Summary,
    pub generation_tokens_per_second: Summary,
    pub end_to_end_tokens_per_second: Summary,
    pub input_tokens: Summary,
    pub output_tokens: Summary,
    pub workload: Workload,
}

impl Statistics {
    /// The rates are over an interval of `seconds`.
    pub fn new<'a>(rows: impl Iterator<Item = &'a Row> + Clone, seconds: f64) -> Self {
        let outcomes = count_each(rows.clone().map(|row| row.outcome));
        let verdicts = count_each(rows.clone().map(|row| row.verdict));
        let requests = outcomes.values().sum();
        let work: WorkTotals = rows.clone().collect();
        let summary = |quantity: Quantity| Summary::new(rows.clone(), quantity);
        Self {
            requests,
            attainment: rows.clone().map(|row| row.verdict).collect::<Tally>().attainment(),
            outcomes,
            verdicts,
            offered_requests_per_second: requests as f64 / seconds,
            throughput: work.all.per(seconds),
            goodput: work.good.per(seconds),
            ttft_seconds: summary(Quantity::Ttft),
            tpot_seconds: summary(Quantity::Tpot),
            duration_seconds: summary(Quantity::Duration),
            generation_tokens_per_second: summary(Quantity::GenerationSpeed),
            end_to_end_tokens_per_second: summary(Quantity::EndToEndSpeed),
            input_tokens: summary(Quantity::InputTokens),
            output_tokens: summary(Quantity::OutputTokens),
            workload: Workload::new(rows, seconds),
        }
    }

    pub fn misses(&self) -> u64 {
        self.verdicts.iter().filter(|(verdict, _)| verdict.is_miss()).map(|(_, count)| count).sum()
    }
}

/// Counts judged requests. An excluded request is neither good nor a miss.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub good: u64,
    pub misses: u64,
}

impl Tally {
    pub fn add(&mut self, verdict: Verdict) {
        self.good += u64::from(verdict == Verdict::Good);
        self.misses += u64::from(verdict.is_miss());
    }

    pub fn judged(self) -> u64 {
        self.good + self.misses
    }

    /// The share of the judged requests that were good.
    pub fn attainment(self) -> Option<f64> {
        ratio(self.good as f64, self.judged() as f64)
    }

    /// The misses that a target allows among this many requests.
    pub fn allowed(self, target: f64) -> f64 {
        self.judged() as f64 * (1.0 - target)
    }
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.good += other.good;
        self.misses += other.misses;
    }
}

impl FromIterator<Verdict> for Tally {
    fn from_iter<Verdicts: IntoIterator<Item = Verdict>>(verdicts: Verdicts) -> Self {
        let mut tally = Self::default();
        verdicts.into_iter().for_each(|verdict| tally.add(verdict));
        tally
    }
}

/// Something that can be measured of a single request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantity {
    Ttft,
    Tpot,
    Duration,
    GenerationSpeed,
    EndToEndSpeed,
    InputTokens,
    OutputTokens,
}

impl Quantity {
    /// The request's value, if it has one.
    pub fn of(self, row: &Row) -> Option<f32> {
        let value = match self {
            Self::Ttft => row.ttft.get()?,
            Self::Tpot => row.tpot.get()?,
            Self::GenerationSpeed => 1.0 / row.tpot.get()?,
            // The rest need a completed request, since one that was refused or cut off would look
            // quick and short.
            _ if !row.is_completed() => return None,
            Self::Duration => row.duration.get()?,
            Self::EndToEndSpeed => row.output.get()? / row.duration.get()?,
            Self::InputTokens => row.input.get()?,
            Self::OutputTokens => row.output.get()?,
        };
        value.is_finite().then_some(value)
    }
}

/// The distribution of one quantity.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Summary {
    pub count: u64,
    pub mean: Option<f32>,
    pub min: Option<f32>,
    pub p50: Option<f32>,
    pub p90: Option<f32>,
    pub p99: Option<f32>,
    pub max: Option<f32>,
}

impl Summary {
    pub fn new<'a>(rows: impl Iterator<Item = &'a Row>, quantity: Quantity) -> Self {
        Self::of_values(rows.filter_map(|row| quantity.of(row)).collect())
    }

    pub fn of_values(mut values: Vec<f32>) -> Self {
        let count = values.len();
        let mean = mean(values.iter().copied().map(f64::from));
        let [min, p50, p90, p99, max] = [0.0, 50.0, 90.0, 99.0, 100.0].map(|percent| {
            Some(*values.select_nth_unstable_by(rank(percent, count)?, f32::total_cmp).1)
        });
        Self { count: count as u64, mean: mean.map(|mean| mean as f32), min, p50, p90, p99, max }
    }
}

/// The kind of traffic that was measured, apart from its token counts.
#[derive(Debug, Serialize)]
pub struct Workload {
    pub streamed_share: Option<f64>,
    /// The share of input tokens that were cached, among the requests that report it.
    pub cached_input_share: Option<f64>,
    /// The share of output tokens that were reasoning, among the requests that report it.
    pub reasoning_share: Option<f64>,
    pub mean_in_flight: f64,
    pub input_tokens_sources: BTreeMap<TokenSource, u64>,
    pub output_tokens_sources: BTreeMap<TokenSource, u64>,
}

impl Workload {
    fn new<'a>(rows: impl Iterator<Item = &'a Row> + Clone, seconds: f64) -> Self {
        let share = |part_and_whole: fn(&Row) -> Option<(f32, f32)>| {
            let mut parts = 0.0;
            let mut wholes = 0.0;
            for (part, whole) in rows.clone().filter_map(part_and_whole) {
                parts += f64::from(part);
                wholes += f64::from(whole);
            }
            ratio(parts, wholes)
        };
        Self {
            streamed_share: share(|row| Some((row.streamed.into(), 1.0))),
            cached_input_share: share(|row| row.cached_input.get().zip(row.input.get())),
            reasoning_share: share(|row| row.reasoning.get().zip(row.output.get())),
            mean_in_flight: rows.clone().map(|row| f64::from(row.elapsed)).sum::<f64>() / seconds,
            input_tokens_sources: count_each(rows.clone().filter_map(Row::input_source)),
            output_tokens_sources: count_each(rows.filter_map(Row::output_source)),
        }
    }
}

/// Counts how often each variant occurs. Those that never occur get a count of zero.
fn count_each<Variant: VariantArray + Copy + Ord>(
    variants: impl Iterator<Item = Variant>,
) -> BTreeMap<Variant, u64> {
    let mut counts: BTreeMap<_, _> =
        Variant::VARIANTS.iter().map(|&variant| (variant, 0)).collect();
    for variant in variants {
        *counts.entry(variant).or_default() += 1;
    }
    counts
}

/// Gives the throughput (`all`) and the goodput (`good`) when divided by a time.
#[derive(Clone, Copy, Debug, Default)]
pub struct WorkTotals {
    /// The completed requests, and the tokens of all requests whatever their outcome.
    pub all: Amount,
    pub good: Amount,
}

impl WorkTotals {
    pub fn add(&mut self, row: &Row) {
        let amount = Amount {
            requests: row.is_completed().into(),
            input_tokens: row.input.or_zero(),
            output_tokens: row.output.or_zero(),
        };
        self.all.add(amount);
        if row.is_good() {
            self.good.add(Amount { requests: 1.0, ..amount });
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.all.add(other.all);
        self.good.add(other.good);
    }
}

impl<'a> FromIterator<&'a Row> for WorkTotals {
    fn from_iter<Rows: IntoIterator<Item = &'a Row>>(rows: Rows) -> Self {
        let mut work = Self::default();
        for row in rows {
            work.add(row);
        }
        work
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Amount {
    pub requests: f64,
    pub input_tokens: f64,
    pub output_tokens: f64,
}

impl Amount {
    fn add(&mut self, other: Self) {
        self.requests += other.requests;
        self.input_tokens += other.input_tokens;
        self.output_tokens += other.output_tokens;
    }

    pub fn per(self, seconds: f64) -> Rates {
        Rates {
            requests_per_second: self.requests / seconds,
            input_tokens_per_second: self.input_tokens / seconds,
            output_tokens_per_second: self.output_tokens / seconds,
        }
    }
}

/// Over an interval of no length rates are not finite, and are shown as `null` or a dash.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Rates {
    pub requests_per_second: f64,
    pub input_tokens_per_second: f64,
    pub output_tokens_per_second: f64,
}

impl Rates {
    pub fn times(self, factor: f64) -> Self {
        Self {
            requests_per_second: self.requests_per_second * factor,
            input_tokens_per_second: self.input_tokens_per_second * factor,
            output_tokens_per_second: self.output_tokens_per_second * factor,
        }
    }
}

/// The least of the values that covers `percent` of them, so one that some request had.
pub fn percentile(percent: f64, values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.into_iter().collect();
    let rank = rank(percent, values.len())?;
    Some(*values.select_nth_unstable_by(rank, f64::total_cmp).1)
}

pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    percentile(50.0, values)
}

pub fn mean(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.into_iter().fold((0.0, 0.0), |(sum, n), it| (sum + it, n + 1.0));
    ratio(sum, count)
}

/// The G statistic, which grows as chance explains less of the difference between two shares. Each
/// is a part and its whole. Unlike a normal approximation, it holds for small counts.
pub fn g_statistic(shares: [(f64, f64); 2]) -> f64 {
    let common = (shares[0].0 + shares[1].0) / (shares[0].1 + shares[1].1);
    let cells = shares
        .into_iter()
        .flat_map(|(part, whole)| [(part, whole * common), (whole - part, whole * (1.0 - common))]);
    let seen = cells.filter(|&(seen, _)| seen > 0.0);
    seen.map(|(seen, expected)| 2.0 * seen * (seen / expected).ln()).sum()
}

/// The index of a percentile among `count` sorted values, by the nearest rank.
fn rank(percent: f64, count: usize) -> Option<usize> {
    let nearest = (percent * count as f64 / 100.0).ceil() as usize;
    (count > 0).then(|| nearest.clamp(1, count) - 1)
}

/// A quotient, or `None` if `whole` is not above zero.
pub fn ratio(part: f64, whole: f64) -> Option<f64> {
    (whole > 0.0).then(|| part / whole)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::analysis::capacity::tests::row;

    #[test]
    fn a_percentile_is_the_least_value_that_covers_its_share() {
        let figures = |values: Vec<f32>| {
            let Summary { mean, min, p50, p90, p99, max, .. } = Summary::of_values(values);
            [mean, min, p50, p90, p99, max]
        };
        let falling = (1..=200u8).rev().map(f32::from).collect();
        assert_eq!(figures(falling), [100.5, 1.0, 100.0, 180.0, 198.0, 200.0].map(Some));
        assert_eq!(figures(vec![3.0, 1.0]), [2.0, 1.0, 1.0, 3.0, 3.0, 3.0].map(Some));
        assert_eq!(figures(vec![]), [None; 6]);
        assert_eq!((median([4.0, 1.0, 3.0, 2.0]), percentile(99.0, [])), (Some(2.0), None));
    }

    #[test]
    fn each_statistic_covers_the_requests_that_it_should() {
        let whole = json!({
            "ttft_seconds": 1, "tpot_seconds": 0.25, "duration_seconds": 4, "elapsed_seconds": 4,
            "input_tokens": 40, "cached_input_tokens": 10, "output_tokens": 12, "reasoning_tokens": 6,
        });
        let mut cut_off = row(0.0, whole.clone());
        (cut_off.outcome, cut_off.verdict) = (Outcome::Truncated, Verdict::Failed);
        let refused = row(0.0, json!({"outcome": "client_error", "verdict": "excluded"}));
        let instant =
            row(0.0, json!({"verdict": "slow_total", "tpot_seconds": 0, "input_tokens": 0}));
        let rows = [row(0.0, whole), cut_off, refused, instant];
        assert_eq!(rows.map(|row| row.is_judged()), [true, true, false, true]);
        let found = Statistics::new(rows.iter(), 2.0);

        assert_eq!((found.attainment, found.offered_requests_per_second), (Some(1.0 / 3.0), 2.0));
        assert_eq!(figures(found.throughput), [1.0, 40.0, 12.0]);
        assert_eq!(figures(found.goodput.times(4.0)), [2.0, 80.0, 24.0]);
        for (summary, count, mean) in [
            (found.generation_tokens_per_second, 2, 4.0),
            (found.end_to_end_tokens_per_second, 1, 3.0),
            (found.input_tokens, 2, 20.0),
        ] {
            assert_eq!((summary.count, summary.mean), (count, Some(mean)));
        }
        let load = found.workload;
        let shares = [load.streamed_share, load.cached_input_share, load.reasoning_share];
        assert_eq!((shares, load.mean_in_flight), ([0.5, 0.25, 0.5].map(Some), 5.0));
    }

    fn figures(rates: Rates) -> [f64; 3] {
        [rates.requests_per_second, rates.input_tokens_per_second, rates.output_tokens_per_second]
    }
}

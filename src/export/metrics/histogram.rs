//! Counts observations in classic and native buckets, and remembers a request for each bucket.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::layout::{Layout, Measure};
use super::public_id;
use crate::meter::record::Record;

/// One measure, in both kinds of bucket.
#[derive(Clone, Debug, Default)]
pub struct Observations {
    classic: Histogram,
    /// This stays empty without `native_histograms`.
    native: NativeHistogram,
}

impl Observations {
    pub fn classic(&self) -> &Histogram {
        &self.classic
    }

    pub fn native(&self) -> &NativeHistogram {
        &self.native
    }

    pub fn observe(&mut self, measure: Measure, value: u64, layout: &Layout) {
        self.classic.observe(layout.edges(measure), value);
        if layout.has_native_histograms {
            self.native.observe(measure.in_base_unit(value.into()));
        }
    }

    /// Adds the observations of `other`, and empties it without freeing its memory.
    pub fn take_from(&mut self, other: &mut Self) {
        self.classic.take_from(&mut other.classic);
        self.native.take_from(&mut other.native);
    }
}

/// Counts whole numbers, so that a value on an edge is never rounded across it.
///
/// It allocates on its first observation. It does not store its edges, so the caller must pass the
/// same ones every time.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Histogram {
    /// One count for each edge, and one for the values above the last edge. They are not
    /// cumulative.
    counts: Vec<u64>,
    count: u64,
    sum: u128,
}

impl Histogram {
    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn sum(&self) -> u128 {
        self.sum
    }

    /// Each edge, with the number of observations that were at most that edge.
    pub fn cumulative<'a>(&'a self, edges: &'a [u64]) -> impl Iterator<Item = (u64, u64)> + 'a {
        let mut total = 0;
        edges.iter().enumerate().map(move |(index, &edge)| {
            total += self.counts.get(index).unwrap_or(&0);
            (edge, total)
        })
    }

    /// Estimates a quantile as Prometheus does, by interpolating within its bucket.
    ///
    /// The result is never above the last edge, and is `None` for an empty histogram.
    pub fn quantile(&self, edges: &[u64], share: f64) -> Option<f64> {
        let rank = self.count as f64 * share;
        if rank <= 0.0 {
            return None;
        }
        let mut floor = 0.0;
        let mut below = 0.0;
        for (edge, up_to) in self.cumulative(edges) {
            let (edge, up_to) = (edge as f64, up_to as f64);
            if up_to >= rank {
                return Some(floor + (edge - floor) * (rank - below) / (up_to - below));
            }
            floor = edge;
            below = up_to;
        }
        Some(floor)
    }

    /// The observations that came after `earlier`, which is an older state of this histogram.
    pub fn since(&self, earlier: &Self) -> Self {
        let before = earlier.counts.iter().chain(std::iter::repeat(&0));
        Self {
            counts: self.counts.iter().zip(before).map(|(now, before)| now - before).collect(),
            count: self.count - earlier.count,
            sum: self.sum - earlier.sum,
        }
    }

    pub fn observe(&mut self, edges: &[u64], value: u64) {
        self.counts.resize(edges.len() + 1, 0);
        self.counts[edges.partition_point(|&edge| edge < value)] += 1;
        self.count += 1;
        self.sum += u128::from(value);
    }

    /// Adds the observations of `other`, and empties it without freeing its memory.
    pub fn take_from(&mut self, other: &mut Self) {
        self.counts.resize(self.counts.len().max(other.counts.len()), 0);
        for (count, more) in self.counts.iter_mut().zip(&mut other.counts) {
            *count += *more;
            *more = 0;
        }
        self.count += other.count;
        self.sum += other.sum;
        other.count = 0;
        other.sum = 0;
    }
}

/// A duration as a histogram holds it.
pub fn nanoseconds(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

/// Holds only the buckets that have observations, and at most 321.
///
/// The bucket with index `i` holds the values above 2^((i − 1) / 8) and up to 2^(i / 8), so each is
/// 9% wide.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NativeHistogram {
    /// Each bucket's index and count, in ascending order.
    counts: Vec<(i16, u64)>,
}

impl NativeHistogram {
    /// Prometheus's name for the resolution: a power of two is split into 2^SCHEMA buckets.
    pub const SCHEMA: i32 = 3;
    /// Values up to this one count as zero. As a time, it is 15 µs.
    pub const ZERO_THRESHOLD: f64 = 1.0 / 65_536.0;

    pub fn observe(&mut self, value: f64) {
        let index = (value.log2() * f64::from(1 << Self::SCHEMA)).ceil() as i16;
        self.add(index.clamp(ZERO_INDEX, MAX_INDEX), 1);
    }

    /// Adds the observations of `other`, and empties it without freeing its memory.
    pub fn take_from(&mut self, other: &mut Self) {
        for (index, count) in other.counts.drain(..) {
            self.add(index, count);
        }
    }

    pub fn zero_count(&self) -> u64 {
        match self.counts.first() {
            Some(&(ZERO_INDEX, count)) => count,
            _ => 0,
        }
    }

    /// The index and the count of each bucket above the zero threshold, in ascending order.
    pub fn positive(&self) -> impl Iterator<Item = (i16, u64)> {
        self.counts.iter().copied().filter(|&(index, _)| index != ZERO_INDEX)
    }

    fn add(&mut self, index: i16, count: u64) {
        match self.counts.binary_search_by_key(&index, |&(index, _)| index) {
            Ok(at) => self.counts[at].1 += count,
            Err(at) => self.counts.insert(at, (index, count)),
        }
    }
}

/// The index of the bucket that ends at the zero threshold.
const ZERO_INDEX: i16 = -16 << NativeHistogram::SCHEMA;
/// The last bucket ends at 2^24, and also takes all that is larger. No real request lasts that many
/// seconds, but a server can claim that many tokens.
const MAX_INDEX: i16 = 24 << NativeHistogram::SCHEMA;

/// The latest request in each classic bucket of one histogram.
#[derive(Clone, Debug, Default)]
pub struct Exemplars(Vec<Option<Exemplar>>);

#[derive(Clone, Debug)]
pub struct Exemplar {
    pub value: u64,
    pub request: Arc<RequestIds>,
}

/// What finds a request in the log and in its trace.
#[derive(Debug)]
pub struct RequestIds {
    pub request_id: Option<String>,
    pub trace_id: Option<String>,
    pub ended: Timestamp,
}

impl RequestIds {
    /// Returns `None` for a request without any id, since its exemplar would lead nowhere.
    pub fn of(record: &Record) -> Option<Arc<Self>> {
        if record.request_id.is_none() && record.trace_id.is_none() {
            return None;
        }
        Some(Arc::new(Self {
            request_id: record.request_id.as_deref().map(|id| public_id(id).into()),
            trace_id: record.trace_id.clone(),
            ended: record.time.checked_add(record.elapsed_seconds.0).ok()?,
        }))
    }
}

impl Exemplars {
    pub fn observe(&mut self, edges: &[u64], value: u64, request: &Arc<RequestIds>) {
        self.0.resize(edges.len() + 1, None);
        let latest = &mut self.0[edges.partition_point(|&edge| edge < value)];
        // A record that waited for the tokenizer comes late, and Prometheus refuses an exemplar
        // that is older than the one before.
        if latest.as_ref().is_none_or(|latest| latest.request.ended <= request.ended) {
            *latest = Some(Exemplar { value, request: request.clone() });
        }
    }

    /// The exemplar of the bucket with this index. The bucket after the last edge is `+Inf`.
    pub fn get(&self, bucket: usize) -> Option<&Exemplar> {
        self.0.get(bucket)?.as_ref()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quantile_lies_in_its_bucket_and_a_difference_forgets_the_past() {
        let edges = [10, 20];
        let mut histogram = Histogram::default();
        assert_eq!(histogram.quantile(&edges, 0.5), None);
        for value in [1, 15, 15] {
            histogram.observe(&edges, value);
        }
        let earlier = histogram.clone();
        histogram.observe(&edges, 99);
        let quantiles = [0.125, 0.5, 0.99].map(|share| histogram.quantile(&edges, share));
        assert_eq!(quantiles, [5.0, 15.0, 20.0].map(Some));
        assert_eq!(
            histogram.since(&earlier),
            Histogram { counts: vec![0, 0, 1], count: 1, sum: 99 }
        );
    }

    #[test]
    fn an_edge_is_inclusive_and_a_merge_moves_everything() {
        let edges = [10, 20];
        let mut local = Histogram::default();
        let mut shared = Histogram::default();
        assert_eq!(shared.cumulative(&edges).collect::<Vec<_>>(), [(10, 0), (20, 0)]);
        for _ in 0..2 {
            for value in [10, 11, 20, 21] {
                local.observe(&edges, value);
            }
            shared.take_from(&mut local);
            shared.take_from(&mut Histogram::default());
        }
        assert_eq!(shared.cumulative(&edges).collect::<Vec<_>>(), [(10, 2), (20, 6)]);
        assert_eq!((shared.count(), shared.sum(), local.count(), local.sum()), (8, 124, 0, 0));
    }

    fn of(values: impl IntoIterator<Item = f64>) -> NativeHistogram {
        let mut histogram = NativeHistogram::default();
        for value in values {
            histogram.observe(value);
        }
        histogram
    }

    #[test]
    fn a_bucket_includes_its_upper_edge() {
        let histogram = of([2.0, 1.0, 1.001, 1.09, 1.091, 0.5, 0.499]);
        assert_eq!(histogram.zero_count(), 0);
        assert_eq!(
            histogram.positive().collect::<Vec<_>>(),
            [(-8, 2), (0, 1), (1, 2), (2, 1), (8, 1)]
        );
    }

    #[test]
    fn the_zero_bucket_ends_at_its_threshold() {
        let threshold = NativeHistogram::ZERO_THRESHOLD;
        let histogram = of([0.0, 1e-9, threshold, threshold * 1.001]);
        assert_eq!(histogram.zero_count(), 3);
        assert_eq!(histogram.positive().collect::<Vec<_>>(), [(-127, 1)]);
    }

    #[test]
    fn no_values_make_more_buckets_than_the_limit() {
        let histogram = of((-1000..2000).map(|power| 1.03_f64.powi(power)));
        assert_eq!(histogram.counts.len(), 321);
    }

    #[test]
    fn a_merge_moves_everything() {
        let (mut shared, mut local) = (of([1.0, 4.0]), of([0.0, 1.0, 2.0]));
        shared.take_from(&mut local);
        assert_eq!((shared, local), (of([0.0, 1.0, 1.0, 2.0, 4.0]), of([])));
    }
}

//! The buckets of a native histogram, whose edges grow by a fixed factor.

/// A native histogram counts observations in the buckets that have any. It has at most 321.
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

#[cfg(test)]
mod tests {
    use super::*;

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

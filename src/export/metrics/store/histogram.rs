//! A histogram of whole numbers, so that a value on an edge is never rounded across it.

use std::time::Duration;

/// A histogram counts observations in buckets. It allocates on its first observation.
///
/// It does not store its edges, so the caller must pass the same ones every time.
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
}

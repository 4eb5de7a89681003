//! Counts one measure in classic buckets and, if they are switched on, in native ones.

use super::histogram::Histogram;
use super::native::NativeHistogram;
use crate::export::metrics::layout::{Layout, Measure};

/// These are the observations of one measure, in both kinds of bucket.
#[derive(Clone, Debug, Default)]
pub struct Observations {
    pub classic: Histogram,
    /// This stays empty without `native_histograms`.
    pub native: NativeHistogram,
}

impl Observations {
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

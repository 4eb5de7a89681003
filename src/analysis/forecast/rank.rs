//! Percentiles by the nearest rank.

/// `percent` must be above 0, and at most 100. Returns `None` if there are no values.
pub(super) fn percentile(percent: f64, values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.into_iter().collect();
    let rank = (percent * values.len() as f64 / 100.0).ceil() as usize;
    Some(*values.select_nth_unstable_by(rank.checked_sub(1)?, f64::total_cmp).1)
}

pub(super) fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    percentile(50.0, values)
}

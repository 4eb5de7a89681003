//! Splits requests by prompt length or by load, to show which of the two brings the misses.

use serde::Serialize;

use super::row::Row;
use crate::analysis::statistics::{Quantity, Summary, ratio};

/// A band sums up the requests whose value is at least `from`, and less than `until`.
#[derive(Debug, Serialize)]
pub struct Band {
    pub from: u64,
    pub until: u64,
    pub requests: u64,
    pub misses: u64,
    pub attainment: Option<f64>,
    pub ttft_seconds: Summary,
    pub tpot_seconds: Summary,
}

impl Band {
    pub fn by_input_tokens(rows: &[Row]) -> Vec<Self> {
        Self::doubling(rows, 256, |row| Some(row.input.get()? as u32))
    }

    /// Splits by how many other requests were open when each arrived.
    pub fn by_in_flight(rows: &[Row]) -> Vec<Self> {
        Self::doubling(rows, 1, |row| row.in_flight_at_start().map(u32::from))
    }

    /// The first band ends at `width`, and each other at twice its start. Empty bands, and requests
    /// with no value, are left out.
    fn doubling(rows: &[Row], width: u32, value: impl Fn(&Row) -> Option<u32>) -> Vec<Self> {
        let banded = rows.iter().filter_map(|row| {
            let band = u32::BITS - (value(row)? / width).leading_zeros();
            Some((band as usize, row))
        });
        let mut counts = [Counts::default(); BANDS];
        for (band, row) in banded.clone() {
            counts[band].requests += 1;
            counts[band].good += u64::from(row.is_good());
            counts[band].misses += u64::from(row.verdict.is_miss());
        }
        // Taking one quantity at a time needs no more memory than any other summary.
        let [ttft, tpot] = [Quantity::Ttft, Quantity::Tpot].map(|quantity| {
            let mut values = counts.map(|counts| Vec::with_capacity(counts.requests as usize));
            for (band, row) in banded.clone() {
                values[band].extend(quantity.of(row));
            }
            values.map(Summary::of_values)
        });
        let band = |band: usize| {
            let Counts { requests, good, misses } = counts[band];
            let until = u64::from(width) << band;
            Self {
                from: if band == 0 { 0 } else { until / 2 },
                until,
                requests,
                misses,
                attainment: ratio(good as f64, (good + misses) as f64),
                ttft_seconds: ttft[band],
                tpot_seconds: tpot[band],
            }
        };
        (0..BANDS).map(band).filter(|band| band.requests > 0).collect()
    }
}

#[derive(Clone, Copy, Default)]
struct Counts {
    requests: u64,
    good: u64,
    misses: u64,
}

const BANDS: usize = u32::BITS as usize + 1;

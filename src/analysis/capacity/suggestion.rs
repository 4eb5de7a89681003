//! Finds objectives that the logged traffic would have met.

use serde::Serialize;

use super::row::Row;
use crate::meter::record::Verdict;

/// This is a tight pair of round objectives that the requests would have met together.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct SuggestedObjectives {
    pub ttft_seconds: f64,
    pub tpot_seconds: f64,
}

impl SuggestedObjectives {
    /// Returns `None` if no request has a TPOT, or if failures alone miss the target.
    pub fn find(rows: &[Row], target: f64) -> Option<Self> {
        rows.iter().find(|row| row.tpot.get().is_some())?;
        let figures = round_figures();
        let loosest = *figures.last()?;
        let holds =
            |ttft_seconds, tpot_seconds| Self { ttft_seconds, tpot_seconds }.hold(rows, target);
        // Skip the figures that fail even when the other objective is at its loosest.
        let ttfts = &figures[figures.partition_point(|&ttft| !holds(ttft, loosest))..];
        let tpots = &figures[figures.partition_point(|&tpot| !holds(loosest, tpot))..];

        // The two share one allowance of misses, so the tightest of each may not hold together.
        // Take the pair that holds after the fewest steps down the two lists.
        let mut best = None;
        let mut fewest = usize::MAX;
        for (steps, &ttft_seconds) in ttfts.iter().enumerate() {
            let better = &tpots[..tpots.len().min(fewest.saturating_sub(steps))];
            let more = better.partition_point(|&tpot| !holds(ttft_seconds, tpot));
            if let Some(&tpot_seconds) = better.get(more) {
                best = Some(Self { ttft_seconds, tpot_seconds });
                fewest = steps + more;
            }
        }
        best
    }

    fn hold(self, rows: &[Row], target: f64) -> bool {
        let (mut good, mut judged) = (0u64, 0u64);
        for row in rows {
            let is_missed = self.are_missed_by(row);
            good += u64::from(row.is_completed() && !is_missed);
            judged += u64::from(row.is_completed() || is_missed);
        }
        good as f64 / judged as f64 >= target
    }

    /// This stands in for `Objectives::judge`, for which a row has too few facts. It is stricter,
    /// since it does not excuse the time spent waiting for the client.
    fn are_missed_by(self, row: &Row) -> bool {
        let (ttft, tpot) = (self.ttft_seconds as f32, self.tpot_seconds as f32);
        let is_slow = if row.streamed {
            row.waited > ttft || row.tpot.get().is_some_and(|own| own > tpot)
        } else if row.is_completed() {
            let steps = (row.output.or_zero() as f32 - 1.0).max(0.0);
            row.duration.get().unwrap_or(row.elapsed) > ttft + steps * tpot
        } else {
            row.verdict.is_miss()
        };
        is_slow || row.outcome.is_failure() || row.verdict == Verdict::Stalled
    }
}

/// Round numbers of seconds from 1 ms to over two hours, each at most a third above the last.
fn round_figures() -> Vec<f64> {
    const TENTHS: [u32; 10] = [10, 12, 15, 20, 25, 30, 40, 50, 60, 80];
    let decade = |power| TENTHS.map(|tenths| f64::from(tenths * 10u32.pow(power)) / 1e4);
    (0..7).flat_map(decade).collect()
}

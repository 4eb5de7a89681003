//! Finds objectives that the logged traffic would have met.

use serde::Serialize;

use crate::analysis::row::Row;
use crate::analysis::statistics::Tally;
use crate::meter::record::{Outcome, Verdict};

/// A tight pair of round objectives that the requests would have met together.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct SuggestedObjectives {
    pub ttft_seconds: f64,
    pub tpot_seconds: f64,
}

impl SuggestedObjectives {
    /// Returns `None` if no request has a TPOT, or if failures alone miss the target.
    pub fn find<'a>(rows: impl Iterator<Item = &'a Row> + Clone, target: f64) -> Option<Self> {
        rows.clone().find(|row| row.tpot.get().is_some())?;
        let figures = round_figures();
        let loosest = *figures.last()?;
        let holds = |ttft_seconds, tpot_seconds| {
            Self { ttft_seconds, tpot_seconds }.hold(rows.clone(), target)
        };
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

    fn hold<'a>(self, rows: impl Iterator<Item = &'a Row>, target: f64) -> bool {
        let mut tally = Tally::default();
        for row in rows {
            let is_missed = self.are_missed_by(row);
            tally.good += u64::from(row.is_completed() && !is_missed);
            tally.misses += u64::from(is_missed);
        }
        tally.attainment() >= Some(target)
    }

    /// Stands in for `Objectives::judge`, for which a row has too few facts. It is stricter,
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
        // A client that gave up on a late answer would not have been served by a looser objective.
        let was_given_up = row.outcome == Outcome::Abandoned && row.verdict.is_miss();
        is_slow || was_given_up || row.outcome.is_failure() || row.verdict == Verdict::Stalled
    }
}

/// Round numbers of seconds from 1 ms to over two hours, each at most a third above the last.
fn round_figures() -> Vec<f64> {
    const TENTHS: [u32; 10] = [10, 12, 15, 20, 25, 30, 40, 50, 60, 80];
    let decade = |power| TENTHS.map(|tenths| f64::from(tenths * 10u32.pow(power)) / 1e4);
    (0..7).flat_map(decade).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::analysis::capacity::tests::row;

    #[test]
    fn a_suggestion_judges_each_kind_of_request() {
        let stream = |ttft, tpot| json!({"ttft_seconds": ttft, "tpot_seconds": tpot});
        let left = |verdict| json!({"outcome": "cancelled", "verdict": verdict, "streamed": false});
        // The target allows no miss, so the other request decides.
        for (other, expected) in [
            (stream(0.5, 0.02), Some([0.5, 0.02])),
            (stream(0.51, 0.01), Some([0.6, 0.02])),
            (stream(7000.0, 0.021), Some([8000.0, 0.025])),
            (
                json!({"streamed": true, "outcome": "abandoned", "elapsed_seconds": 3}),
                Some([3.0, 0.02]),
            ),
            (json!({"output_tokens": 1, "duration_seconds": 2}), Some([2.0, 0.02])),
            (json!({"output_tokens": 11, "duration_seconds": 0.72}), Some([0.5, 0.025])),
            (left("excluded"), Some([0.5, 0.02])),
            (left("slow_total"), None),
            (json!({"streamed": true, "outcome": "abandoned", "verdict": "slow_start"}), None),
            (json!({"verdict": "stalled"}), None),
            (json!({"outcome": "unreachable"}), None),
        ] {
            let rows = [row(0.0, stream(0.5, 0.02)), row(0.0, other.clone())];
            let found = SuggestedObjectives::find(rows.iter(), 1.0);
            assert_eq!(found.map(|it| [it.ttft_seconds, it.tpot_seconds]), expected, "{other}");
        }
        assert_eq!(
            SuggestedObjectives::find([row(0.0, json!({}))].iter(), 0.5),
            None,
            "no request has a TPOT"
        );
    }

    #[test]
    fn a_suggestion_loosens_the_objective_that_takes_fewer_steps() {
        let suggestion = |late: f64, slow: f64| {
            let rows = [(0.1, 0.01), (0.1, 0.01), (late, 0.01), (0.1, slow)]
                .map(|(ttft, tpot)| row(0.0, json!({"ttft_seconds": ttft, "tpot_seconds": tpot})));
            SuggestedObjectives::find(rows.iter(), 0.75)
                .map(|it| [it.ttft_seconds, it.tpot_seconds])
        };
        assert_eq!(suggestion(0.15, 0.02), Some([0.15, 0.01]));
        assert_eq!(suggestion(0.2, 0.015), Some([0.1, 0.015]));
        assert_eq!(suggestion(0.15, 0.015), Some([0.1, 0.015]));
    }
}

//! The one measure of a request's work: the seconds that it takes of a full replica.

use super::fit::Costs;
use super::request::Work;
use super::sample::Batch;
use crate::analysis::capacity::Row;
use crate::meter::record::Outcome;

/// Weighs requests by one replica's fitted costs and its limits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WorkModel {
    pub(super) costs: Costs,
    pub(super) largest: Batch,
}

impl WorkModel {
    /// A client's error has no work. That of another request without counts is unknown.
    pub fn seconds(&self, row: &Row) -> Option<f64> {
        if row.outcome == Outcome::ClientError {
            return Some(0.0);
        }
        let (input, output) = (f64::from(row.input.get()?), row.output.or_zero());
        let Work { prompt, steps, size } = Work {
            prompt: (input - row.cached_input.or_zero()).max(1.0),
            steps: (output as u32).saturating_sub(1),
            size: input + output / 2.0,
        };
        let Costs { base, per_sequence, per_context_token, per_prompt_token } = self.costs;
        let share = (1.0 / self.largest.sequences).max(size / self.largest.tokens);
        let step = per_sequence + per_context_token * size + base * share;
        Some(per_prompt_token * prompt + f64::from(steps) * step)
    }
}

//! Warns the operator when a model's token counts are only estimates.

use std::collections::HashSet;
use std::sync::{Mutex, PoisonError};

use tracing::warn;

use crate::meter::record::{Outcome, Record, TokenSource};

/// The models that have had their one warning.
#[derive(Default)]
pub(super) struct EstimateWarnings(Mutex<HashSet<String>>);

impl EstimateWarnings {
    pub(super) fn check(&self, record: &Record) {
        // A request that was cut off lacks its usage whatever is configured.
        let sources = [record.input_tokens_source, record.output_tokens_source];
        if record.outcome != Outcome::Completed || !sources.contains(&Some(TokenSource::Estimate)) {
            return;
        }
        let Some(model) = &record.model else { return };
        let mut models = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if models.len() < MAX_MODELS && !models.contains(model) {
            models.insert(model.clone());
            warn!(
                "token counts for model {model:?} are estimates; for exact ones, have the server \
                 report usage (stream_options.include_usage), or set --tokenizer"
            );
        }
    }
}

/// Clients choose the names, so their number needs a limit.
const MAX_MODELS: usize = 100;

//! Fits the costs of a batching server's step to the speeds of its streams.

use super::linear::LinearFit;
use super::rank::median;
use super::sample::{Batch, Stream};

/// These are the seconds that a step takes, for each thing that makes it longer. None is negative.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Costs {
    pub base: f64,
    pub per_sequence: f64,
    /// For each token that the batch holds in the KV cache.
    pub per_context_token: f64,
    pub per_prompt_token: f64,
}

impl Costs {
    pub fn fit(streams: &[Stream]) -> Self {
        let LinearFit([base, per_sequence, per_context_token, per_prompt_token]) =
            LinearFit::new(streams.iter().map(|stream| (stream.work(), stream.tpot)));
        Self { base, per_sequence, per_context_token, per_prompt_token }
    }

    /// The time of a step that has no prompt.
    pub fn step(&self, batch: Batch) -> f64 {
        self.base + self.per_sequence * batch.sequences + self.per_context_token * batch.tokens
    }

    pub fn times(self, factor: f64) -> Self {
        Self {
            base: self.base * factor,
            per_sequence: self.per_sequence * factor,
            per_context_token: self.per_context_token * factor,
            per_prompt_token: self.per_prompt_token * factor,
        }
    }

    /// The median ratio of the streams' TPOT to what these costs predict.
    pub fn slowness(&self, streams: &[Stream]) -> f64 {
        median(streams.iter().map(|stream| self.ratio(stream))).unwrap_or(1.0)
    }

    /// The median error, where 0.1 is about 10%.
    pub fn scatter(&self, streams: &[Stream]) -> f64 {
        median(streams.iter().map(|stream| self.ratio(stream).ln().abs())).unwrap_or_default()
    }

    fn ratio(&self, stream: &Stream) -> f64 {
        stream.tpot / (self.step(stream.batch) + self.per_prompt_token * stream.prompts)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TRUE: Costs =
        Costs { base: 0.01, per_sequence: 2e-4, per_context_token: 5e-8, per_prompt_token: 6e-5 };

    fn streams(costs: Costs) -> Vec<Stream> {
        let stream = |index: usize| {
            let sequences = (1 + index % 31) as f64;
            let batch = Batch { sequences, tokens: sequences * (500 + index % 7 * 200) as f64 };
            let prompts = (index % 13 * 10) as f64;
            let tpot = costs.step(batch) + costs.per_prompt_token * prompts;
            Stream { index, tpot, batch, prompts }
        };
        (0..1000).map(stream).collect()
    }

    #[test]
    fn the_true_costs_are_found_in_spite_of_an_outage() {
        let mut streams = streams(TRUE);
        for stream in &mut streams[100..150] {
            stream.tpot *= 20.0;
        }
        let found = Costs::fit(&streams);
        for ratio in [
            found.base / TRUE.base,
            found.per_sequence / TRUE.per_sequence,
            found.per_context_token / TRUE.per_context_token,
            found.per_prompt_token / TRUE.per_prompt_token,
        ] {
            assert!((ratio - 1.0).abs() < 1e-5, "{found:?}");
        }
    }

    #[test]
    fn costs_that_are_twice_the_true_ones_show_a_server_that_is_twice_as_fast() {
        assert_eq!(TRUE.times(2.0).slowness(&streams(TRUE)), 0.5);
    }

    #[test]
    fn no_cost_is_negative() {
        let found = Costs::fit(&streams(Costs { per_prompt_token: -1e-5, ..TRUE }));
        assert_eq!(found.per_prompt_token, 0.0);
        assert!(found.base > 0.0 && found.per_sequence > 0.0, "{found:?}");
    }
}

//! The latency bounds that a class promises, and their presets.

use std::time::Duration;

use strum::{EnumString, IntoStaticStr, VariantArray};

use crate::meter::record::{ObjectivesSeconds, Seconds};

/// Objectives are inclusive upper bounds on a request's latencies. One that is `None` is always
/// met.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Objectives {
    pub ttft: Option<Duration>,
    pub ttft_per_1k_input_tokens: Option<Duration>,
    pub tpot: Option<Duration>,
    pub max_gap: Option<Duration>,
    pub e2e: Option<Duration>,
}

impl Objectives {
    /// The `max_gap` of a class that has a `tpot`. An average alone cannot notice a stream that
    /// hangs.
    pub const DEFAULT_MAX_GAP: Duration = Duration::from_secs(10);

    /// The objectives that are set, under their configuration keys.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, Duration)> {
        [
            ("ttft", self.ttft),
            ("ttft_per_1k_input_tokens", self.ttft_per_1k_input_tokens),
            ("tpot", self.tpot),
            ("max_gap", self.max_gap),
            ("e2e", self.e2e),
        ]
        .into_iter()
        .filter_map(|(name, bound)| Some((name, bound?)))
    }
}

impl From<Objectives> for ObjectivesSeconds {
    fn from(objectives: Objectives) -> Self {
        Self {
            ttft: objectives.ttft.map(Seconds),
            ttft_per_1k_input_tokens: objectives.ttft_per_1k_input_tokens.map(Seconds),
            tpot: objectives.tpot.map(Seconds),
            max_gap: objectives.max_gap.map(Seconds),
            e2e: objectives.e2e.map(Seconds),
        }
    }
}

impl From<ObjectivesSeconds> for Objectives {
    fn from(logged: ObjectivesSeconds) -> Self {
        let time = |seconds: Option<Seconds>| seconds.map(|Seconds(duration)| duration);
        Self {
            ttft: time(logged.ttft),
            ttft_per_1k_input_tokens: time(logged.ttft_per_1k_input_tokens),
            tpot: time(logged.tpot),
            max_gap: time(logged.max_gap),
            e2e: time(logged.e2e),
        }
    }
}

/// A preset stands for the latency constraints of one of MLPerf Inference's scenarios.
#[derive(EnumString, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Preset {
    MlperfInteractive,
    MlperfServer,
    MlperfReasoning,
    Offline,
}

impl Preset {
    pub fn objectives(self) -> Objectives {
        let (ttft, tpot) = match self {
            Self::MlperfInteractive => (500, 30),
            Self::MlperfServer => (2000, 100),
            Self::MlperfReasoning => (2000, 80),
            Self::Offline => return Objectives::default(),
        };
        Objectives {
            ttft: Some(Duration::from_millis(ttft)),
            tpot: Some(Duration::from_millis(tpot)),
            max_gap: Some(Objectives::DEFAULT_MAX_GAP),
            ..Objectives::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_preset_with_a_tpot_has_a_longest_gap() {
        for (name, expected) in [
            ("mlperf-interactive", &[("ttft", 500), ("tpot", 30), ("max_gap", 10_000)][..]),
            ("mlperf-server", &[("ttft", 2000), ("tpot", 100), ("max_gap", 10_000)]),
            ("mlperf-reasoning", &[("ttft", 2000), ("tpot", 80), ("max_gap", 10_000)]),
            ("offline", &[]),
        ] {
            let objectives = name.parse::<Preset>().unwrap().objectives();
            let set: Vec<_> =
                objectives.iter().map(|(key, bound)| (key, bound.as_millis())).collect();
            assert_eq!(set, expected, "{name}");
        }
    }
}

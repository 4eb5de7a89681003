//! Classes of requests, their objectives, and the verdict.

mod judge;

use std::sync::Arc;
use std::time::Duration;

use strum::{EnumString, IntoStaticStr, VariantArray, VariantNames};
use wildmatch::WildMatch;

pub use judge::Facts;

use crate::record::Operation;

/// The configured classes, in the order in which they are tried.
#[derive(Clone, Debug)]
pub struct Classes {
    listed: Vec<Arc<Class>>,
    default: Arc<Class>,
}

impl Classes {
    /// `default` takes what matches none of `listed`.
    pub fn new(listed: Vec<Class>, default: Class) -> Self {
        Self { listed: listed.into_iter().map(Arc::new).collect(), default: Arc::new(default) }
    }

    /// The first class that matches. `has_header` is asked for a lower-case name and a value.
    pub fn select(
        &self,
        upstream: &str,
        operation: Operation,
        model: Option<&str>,
        has_header: impl Fn(&str, &WildMatch) -> bool,
    ) -> &Arc<Class> {
        let matches =
            |Match { model: pattern, operation: kind, upstream: name, headers }: &Match| {
                name.as_ref().is_none_or(|name| name == upstream)
                    && kind.is_none_or(|kind| kind == operation)
                    && pattern
                        .as_ref()
                        .is_none_or(|pattern| model.is_some_and(|m| pattern.matches(m)))
                    && headers.iter().all(|(name, value)| has_header(name, value))
            };
        self.listed.iter().find(|class| matches(&class.matches)).unwrap_or(&self.default)
    }

    /// The class of what matches no other.
    pub fn fallback(&self) -> &Arc<Class> {
        &self.default
    }

    pub fn named(&self, name: &str) -> Option<&Arc<Class>> {
        self.iter().find(|class| &*class.name == name)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Class>> {
        self.listed.iter().chain([&self.default])
    }
}

#[derive(Clone, Debug)]
pub struct Class {
    pub name: Arc<str>,
    pub matches: Match,
    pub objectives: Objectives,
    /// The share of requests that should be good.
    pub target: f64,
}

impl Class {
    pub const DEFAULT_NAME: &str = "default";
    pub const DEFAULT_TARGET: f64 = 0.99;
}

/// The conditions of a class, all of which must hold.
#[derive(Clone, Debug, Default)]
pub struct Match {
    pub model: Option<WildMatch>,
    pub operation: Option<Operation>,
    pub upstream: Option<String>,
    pub headers: Vec<(String, WildMatch)>,
}

/// Inclusive bounds. One that is `None` is always met.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Objectives {
    pub ttft: Option<Duration>,
    pub ttft_per_1k_input_tokens: Option<Duration>,
    pub tpot: Option<Duration>,
    pub max_gap: Option<Duration>,
    pub e2e: Option<Duration>,
}

impl Objectives {
    /// TPOT is an average, so a class that has one also needs this to notice a stream that hangs.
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

/// The latency constraints of MLPerf Inference's language-model scenarios.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, EnumString, IntoStaticStr, VariantArray, VariantNames,
)]
#[strum(serialize_all = "kebab-case")]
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

    #[test]
    fn the_first_class_whose_conditions_all_hold_is_chosen() {
        let class = |name: &str, matches| Class {
            name: name.into(),
            matches,
            objectives: Objectives::default(),
            target: 0.99,
        };
        let big = || Match { model: Some(WildMatch::new("big-*")), ..Match::default() };
        let listed = vec![
            class(
                "gold",
                Match { headers: vec![("x-tier".into(), WildMatch::new("gold"))], ..big() },
            ),
            class("far", Match { upstream: Some("b".into()), ..Match::default() }),
            class("search", Match { operation: Some(Operation::Embedding), ..Match::default() }),
            class("big", big()),
        ];
        let classes = Classes::new(listed, class("default", Match::default()));
        for (upstream, operation, model, tier, expected) in [
            ("b", Operation::Chat, Some("big-1"), "gold", "gold"),
            ("b", Operation::Chat, Some("small"), "gold", "far"),
            ("a", Operation::Embedding, Some("big-1"), "", "search"),
            ("a", Operation::Chat, Some("big-1"), "golden", "big"),
            ("a", Operation::Chat, Some("not-big-1"), "", "default"),
            ("a", Operation::Chat, None, "gold", "default"),
        ] {
            let header = |name: &str, value: &WildMatch| name == "x-tier" && value.matches(tier);
            assert_eq!(&*classes.select(upstream, operation, model, header).name, expected);
        }
        assert_eq!(classes.named("default").map(|class| &*class.name), Some("default"));
        assert!(classes.named("none").is_none());
    }
}

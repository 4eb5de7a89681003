//! The classes into which requests are sorted, and their objectives.

mod judge;

use std::sync::Arc;
use std::time::Duration;

use strum::{EnumString, IntoStaticStr, VariantArray};
use wildmatch::WildMatch;

use super::record::{ObjectivesSeconds, Operation, Seconds};

pub use judge::{Facts, OutputSpan, Overrun};

/// Inclusive upper bounds on a request's latencies. One that is `None` is always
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

/// The latency constraints of one of MLPerf Inference's scenarios.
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

/// The configured classes, in the order in which they are tried.
#[derive(Clone, Debug)]
pub struct Classes {
    listed: Vec<Arc<Class>>,
    default: Arc<Class>,
}

impl Classes {
    /// A request that matches none of `listed` gets the class `default`.
    pub fn new(listed: Vec<Class>, default: Class) -> Self {
        Self { listed: listed.into_iter().map(Arc::new).collect(), default: Arc::new(default) }
    }

    /// Returns the first class that matches.
    pub fn select(&self, request: &Traits<'_>) -> &Arc<Class> {
        self.listed.iter().find(|class| class.matches.holds_for(request)).unwrap_or(&self.default)
    }

    /// The class of a request that matches no other.
    pub fn fallback(&self) -> &Arc<Class> {
        &self.default
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Class>> {
        self.listed.iter().chain([&self.default])
    }
}

/// A named group of requests that are held to the same objectives.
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

/// A request belongs to a class if it meets all of these conditions. A list is met by any item.
#[derive(Clone, Debug, Default)]
pub struct Match {
    pub model: Option<Patterns>,
    pub operations: Option<Vec<Operation>>,
    pub upstreams: Option<Vec<String>>,
    pub headers: Vec<(String, Patterns)>,
    pub labels: Vec<(String, Patterns)>,
    pub stream: Option<bool>,
    pub min_body_size: u64,
}

impl Match {
    pub fn allows_model(&self, model: Option<&str>) -> bool {
        self.model.as_ref().is_none_or(|patterns| model.is_some_and(|it| patterns.matches(it)))
    }

    pub fn allows_operation(&self, operation: Operation) -> bool {
        self.operations.as_ref().is_none_or(|operations| operations.contains(&operation))
    }

    pub fn allows_upstream(&self, upstream: &str) -> bool {
        self.upstreams.as_ref().is_none_or(|names| names.iter().any(|name| name == upstream))
    }

    pub fn allows_stream(&self, expects_stream: bool) -> bool {
        self.stream.is_none_or(|stream| stream == expects_stream)
    }

    fn holds_for(&self, request: &Traits<'_>) -> bool {
        self.allows_model(request.model)
            && self.allows_operation(request.operation)
            && self.allows_upstream(request.upstream)
            && self.allows_stream(request.expects_stream)
            && self.min_body_size <= request.body_size
            && self.headers.iter().all(|(name, patterns)| (request.has_header)(name, patterns))
            && self.labels.iter().all(|(name, patterns)| (request.has_label)(name, patterns))
    }
}

/// The traits of a request by which its class is chosen.
#[derive(Clone, Copy)]
pub struct Traits<'a> {
    pub upstream: &'a str,
    pub operation: Operation,
    pub model: Option<&'a str>,
    pub expects_stream: bool,
    pub body_size: u64,
    /// Whether a header with this lower-case name has a value that matches.
    pub has_header: &'a dyn Fn(&str, &Patterns) -> bool,
    /// Whether the label with this name has a value that matches.
    pub has_label: &'a dyn Fn(&str, &Patterns) -> bool,
}

/// A text matches these patterns if it matches any one of them.
#[derive(Clone, Debug)]
pub struct Patterns(pub Vec<WildMatch>);

impl Patterns {
    pub fn matches(&self, text: &str) -> bool {
        self.0.iter().any(|pattern| pattern.matches(text))
    }
}

#[cfg(test)]
impl Patterns {
    /// Makes a pattern of each word.
    pub fn of(words: &str) -> Self {
        Self(words.split(' ').map(WildMatch::new).collect())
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
        let any = Match::default;
        let big = || Match { model: Some(Patterns::of("big-* huge")), ..any() };
        let listed = vec![
            class(
                "gold",
                Match { headers: vec![("x-tier".into(), Patterns::of("gold"))], ..big() },
            ),
            class("vip", Match { labels: vec![("user".into(), Patterns::of("a vip-*"))], ..any() }),
            class("far", Match { upstreams: Some(vec!["b".into(), "c".into()]), ..any() }),
            class("search", Match { operations: Some(vec![Operation::Embedding]), ..any() }),
            class("batch", Match { stream: Some(false), ..any() }),
            class("long", Match { min_body_size: 100, ..any() }),
            class("big", big()),
        ];
        let classes = Classes::new(listed, class("default", any()));
        let plain = Traits {
            upstream: "a",
            operation: Operation::Chat,
            model: None,
            expects_stream: true,
            body_size: 99,
            has_header: &|_, _| false,
            has_label: &|_, _| false,
        };
        let gold = &|name: &str, value: &Patterns| name == "x-tier" && value.matches("gold");
        let vip = &|name: &str, value: &Patterns| name == "user" && value.matches("vip-2");
        for (request, expected) in [
            (Traits { model: Some("big-1"), has_header: gold, upstream: "b", ..plain }, "gold"),
            (Traits { model: Some("small"), has_header: gold, upstream: "c", ..plain }, "far"),
            (Traits { has_label: vip, ..plain }, "vip"),
            (Traits { model: Some("big-1"), operation: Operation::Embedding, ..plain }, "search"),
            (Traits { expects_stream: false, ..plain }, "batch"),
            (Traits { body_size: 100, ..plain }, "long"),
            (Traits { model: Some("huge"), has_label: gold, ..plain }, "big"),
            (Traits { model: Some("not-big-1"), has_header: vip, ..plain }, "default"),
            (Traits { has_header: gold, ..plain }, "default"),
        ] {
            assert_eq!(&*classes.select(&request).name, expected);
        }
    }
}

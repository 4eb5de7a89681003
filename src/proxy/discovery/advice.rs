//! Words what is known of a server, what is missing, and which flag supplies it.

use std::fmt::{Display, Write};

use super::survey::Engine;
use super::{Known, LoadFailure};
use crate::base::text;

/// Something that the tap lacks for its numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gap {
    ExactCounts,
    CachedCounts,
    ServerTimes,
    Slots,
    KvTokens,
}

impl Known {
    /// One sentence on what is missing and which flag supplies it. It is `None` if no flag is known
    /// to help. The caller decides whether the gap is there.
    pub fn advice(&self, gap: Gap) -> Option<String> {
        let engine = self.engine();
        Some(match gap {
            Gap::ExactCounts => {
                let by_tap = match (&self.tokenizer, self.failure) {
                    _ if self.can_count() => None,
                    (Some(_), _) => {
                        Some("give the tap a --tokenizer with the server's chat template")
                    }
                    (None, Some(LoadFailure::NotFound)) => {
                        Some("let the tap read the model's folder, or give it --tokenizer")
                    }
                    (None, Some(LoadFailure::TooLarge)) => {
                        Some("raise the tap's memory limit, so that it can load the tokenizer")
                    }
                    (None, _) => Some("give the tap --tokenizer"),
                };
                let by_server = match self.usage_flag() {
                    Some(flag) => format!("start the server with {flag}"),
                    None => "have clients ask for usage (stream_options.include_usage)".into(),
                };
                let ways = Vec::from_iter(by_tap.into_iter().chain([&*by_server])).join(", or ");
                format!("Token counts that the server does not report are estimates: {ways}.")
            }
            Gap::CachedCounts => {
                let flag = match engine? {
                    Engine::Vllm => "--enable-prompt-tokens-details",
                    Engine::Sglang => "--enable-cache-report",
                    _ => return None,
                };
                // The cached count is a part of the usage.
                let flag = (!self.revealed.reports_cached).then_some(flag);
                let flags = Vec::from_iter(flag.into_iter().chain(self.usage_flag())).join(" ");
                if flags.is_empty() {
                    return None;
                }
                format!("The cached part of each prompt is unknown unless the server has {flags}.")
            }
            Gap::ServerTimes if engine == Some(Engine::Vllm) => {
                "The time in the server's queue is unknown unless it has \
                 --enable-per-request-metrics."
                    .into()
            }
            Gap::ServerTimes => return None,
            Gap::Slots => {
                let source = match engine {
                    Some(Engine::Vllm) => {
                        "the server's --max-num-seqs, times its data-parallel ranks"
                    }
                    Some(Engine::Ollama) => "the server's OLLAMA_NUM_PARALLEL",
                    _ => "the most requests that the server runs at once",
                };
                format!("The forecast lacks a limit: give the tap --slots with {source}.")
            }
            Gap::KvTokens => "The forecast lacks a limit: give the tap --kv-tokens with the \
                              tokens that the server's KV cache holds."
                .into(),
        })
    }

    /// The lines of a probe.
    pub(super) fn describe(&self) -> String {
        let mut lines = String::new();
        let configured = self.has_configured_tokenizer.then(|| "configured".into());
        let tokenizer = configured.or_else(|| self.tokenizer_words());
        for (name, value) in self.fact_words().into_iter().chain([("tokenizer", tokenizer)]) {
            _ = writeln!(lines, "  {name:<10} {}", value.as_deref().unwrap_or("unknown"));
        }
        let gaps = [
            (Gap::ExactCounts, !self.can_count() && !self.revealed.streams_usage),
            (Gap::Slots, self.facts.slots.is_none()),
            (Gap::KvTokens, self.facts.kv_tokens.is_none()),
            (Gap::CachedCounts, true),
            (Gap::ServerTimes, true),
        ];
        let denial = self.revealed.denied.map(|status| {
            format!("Some pages need a key (status {}), and the tap sends none.", status.as_u16())
        });
        let advice =
            gaps.into_iter().filter_map(|(gap, is_there)| self.advice(gap).filter(|_| is_there));
        for sentence in denial.into_iter().chain(advice) {
            _ = writeln!(lines, "  - {sentence}");
        }
        lines
    }

    /// All that is known, in one line.
    pub(super) fn summary(&self) -> String {
        let facts = self.fact_words().into_iter().chain([("tokenizer", self.tokenizer_words())]);
        let known: Vec<_> =
            facts.filter_map(|(name, value)| Some(format!("{name} {}", value?))).collect();
        if known.is_empty() { "nothing".into() } else { known.join(", ") }
    }

    /// Whether no flag of the tap's would make more counts exact.
    fn can_count(&self) -> bool {
        self.has_configured_tokenizer
            || self.tokenizer.as_ref().is_some_and(|it| it.has_chat_template())
    }

    fn fact_words(&self) -> [(&'static str, Option<String>); 4] {
        fn word(value: Option<impl Display>) -> Option<String> {
            value.map(|value| value.to_string())
        }
        [
            ("engine", word(self.facts.engine.as_ref())),
            ("version", word(self.facts.engine_version.as_ref())),
            ("slots", word(self.facts.slots)),
            ("kv_tokens", word(self.facts.kv_tokens)),
        ]
    }

    fn tokenizer_words(&self) -> Option<String> {
        let state = match (&self.tokenizer, self.failure) {
            (Some(tokenizer), _) if tokenizer.has_chat_template() => "with its chat template",
            (Some(_), _) => "without the server's chat template",
            (None, Some(LoadFailure::NotFound)) => "not found on this host",
            (None, Some(LoadFailure::Unusable)) => "cannot be loaded; --tokenizer with it says why",
            (None, Some(LoadFailure::TooLarge)) => "too large for the tap's memory limit",
            (None, None) => return None,
        };
        Some(format!("{} ({state})", text::printable(&self.revealed.tokenizer.as_ref()?.source)))
    }

    /// The flag that puts counts into every stream, unless it is known to be set.
    fn usage_flag(&self) -> Option<&'static str> {
        match self.engine().filter(|_| !self.revealed.streams_usage)? {
            Engine::Vllm => Some("--enable-force-include-usage"),
            Engine::Sglang => Some("--stream-response-default-include-usage"),
            Engine::Dynamo => Some("DYN_ENABLE_FORCE_INCLUDE_USAGE=true"),
            _ => None,
        }
    }

    fn engine(&self) -> Option<Engine> {
        self.revealed.engine.or_else(|| self.facts.engine.as_ref()?.parse().ok())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;

    #[test]
    fn a_tap_that_has_a_tokenizer_is_not_told_to_get_one() {
        for (tables, is_told) in [
            ("", true),
            ("[[tokenizer]]\nmodel = 'm'\nsource = 't'", true),
            ("[[tokenizer]]\nsource = 't'", false),
        ] {
            let known = Known::new(&Config::of("", tables).upstreams[0], Default::default(), None);
            let advice = known.advice(Gap::ExactCounts).unwrap();
            assert_eq!(advice.contains("--tokenizer"), is_told, "{advice}");
        }
    }
}

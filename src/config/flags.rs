//! The command-line flags. Each can also be set by an environment variable, and overrides the file.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use clap::builder::BoolishValueParser;
use clap::{Args, ValueHint, value_parser};

use super::classes::{Objective, Target};
use super::origin::Origin;
use super::source::{Error, Location};
use super::tables::LogTarget;
use super::values::{self, Name};
use crate::analysis::forecast::ReplicaLimits;
use crate::meter::slo::{Objectives, Preset};

#[derive(Args, Clone, Debug, Default)]
pub struct Flags {
    /// The inference server, such as http://127.0.0.1:8000 or unix:/run/vllm.sock
    #[arg(long, env = "TOKENTAP_UPSTREAM", value_name = "URL")]
    pub upstream: Option<String>,
    /// A TOML file, reloaded when it changes. Flags and variables win over it
    #[arg(long, env = "TOKENTAP_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Where clients connect [default: 127.0.0.1:8400]
    #[arg(long, env = "TOKENTAP_LISTEN", value_name = "ADDRESS", value_parser = values::parse_address)]
    pub listen: Option<SocketAddr>,
    /// Where /metrics, /healthz, /readyz and the status page are [default: 127.0.0.1:8401]
    #[arg(long, env = "TOKENTAP_ADMIN_LISTEN", value_name = "ADDRESS", value_parser = values::parse_address)]
    pub admin_listen: Option<SocketAddr>,
    /// Counts where the server does not: a tokenizer.json, its folder, or a cached model's id
    #[arg(long, env = "TOKENTAP_TOKENIZER", value_name = "SOURCE", value_hint = ValueHint::AnyPath)]
    pub tokenizer: Option<String>,
    /// Whether to ask every upstream for its version, limits and tokenizer [default: if it is local]
    #[arg(long, env = "TOKENTAP_DISCOVER", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[arg(hide_possible_values = true)]
    pub discover: Option<bool>,
    /// Append one JSON line for each request; - is standard output
    #[arg(long, env = "TOKENTAP_REQUEST_LOG", value_name = "FILE", value_hint = ValueHint::FilePath)]
    #[arg(value_parser = |path: &str| LogTarget::new(path, Path::new("")))]
    pub request_log: Option<LogTarget>,
    /// This tap's name in the request log [default: the host's name, and the port unless it is 8400]
    #[arg(long, env = "TOKENTAP_INSTANCE", value_name = "NAME")]
    pub instance: Option<Name>,
    /// Threads for traffic [default: 1]
    #[arg(long, env = "TOKENTAP_THREADS", value_name = "N", value_parser = value_parser!(u16).range(1..=256))]
    pub threads: Option<u16>,
    #[command(flatten)]
    pub defaults: DefaultAddresses,
    #[command(flatten)]
    pub slo: SloFlags,
    #[command(flatten)]
    pub replica: ReplicaFlags,
    /// The TOML that is read if there is no file. Only the demo has any.
    #[arg(skip)]
    pub built_in: &'static str,
}

impl Flags {
    /// Parses `--upstream`. If clap did so, its error would print any password in the URL.
    pub(super) fn origin(&self) -> Result<Option<Origin>, Error> {
        let origin = self.upstream.as_deref().map(str::parse::<Origin>).transpose();
        origin.map_err(|problem| Location::flag("--upstream").error(problem))
    }
}

/// Addresses that rank below the file's. The image sets them, since nothing outside a container
/// can reach its loopback.
#[derive(Args, Clone, Copy, Debug, Default)]
pub struct DefaultAddresses {
    #[arg(long, env = "TOKENTAP_DEFAULT_LISTEN", hide = true, value_parser = values::parse_address)]
    pub default_listen: Option<SocketAddr>,
    #[arg(long, env = "TOKENTAP_DEFAULT_ADMIN_LISTEN", hide = true, value_parser = values::parse_address)]
    pub default_admin_listen: Option<SocketAddr>,
}

/// The objectives of the default class, for the proxy, the demo and the report.
#[derive(Args, Clone, Debug, Default)]
#[command(next_help_heading = "Objectives of the default class")]
pub struct SloFlags {
    /// mlperf-interactive (500ms, 30ms), mlperf-server (2s, 100ms), mlperf-reasoning (2s, 80ms)
    /// or offline [default: mlperf-server]
    #[arg(long, env = "TOKENTAP_SLO_PRESET", value_name = "NAME", value_parser = values::variant::<Preset>)]
    pub slo_preset: Option<Preset>,
    /// The longest time to the first token, such as 500ms
    #[arg(long, env = "TOKENTAP_SLO_TTFT", value_name = "DURATION")]
    pub slo_ttft: Option<Objective>,
    /// The longest time per output token, such as 50ms
    #[arg(long, env = "TOKENTAP_SLO_TPOT", value_name = "DURATION")]
    pub slo_tpot: Option<Objective>,
    /// The share of requests that should be good [default: 0.99]
    #[arg(long, env = "TOKENTAP_SLO_TARGET", value_name = "SHARE", value_parser = target)]
    pub slo_target: Option<f64>,
}

impl SloFlags {
    /// Replaces the objectives that a flag gives, and keeps the others. A preset gives all.
    pub fn over(&self, objectives: Objectives) -> Objectives {
        let objectives = self.slo_preset.map_or(objectives, Preset::objectives);
        Objectives {
            ttft: Objective::over(self.slo_ttft, objectives.ttft),
            tpot: Objective::over(self.slo_tpot, objectives.tpot),
            ..objectives
        }
    }
}

/// The limits of one replica, for the proxy and the report.
#[derive(Args, Clone, Copy, Debug, Default)]
#[command(next_help_heading = "The server's limits, for the forecast")]
pub struct ReplicaFlags {
    /// The most sequences that one replica runs at once, such as vLLM's --max-num-seqs
    #[arg(long, env = "TOKENTAP_SLOTS", value_name = "COUNT", value_parser = count)]
    pub slots: Option<u32>,
    /// The tokens that one replica's KV cache holds
    #[arg(long, env = "TOKENTAP_KV_TOKENS", value_name = "COUNT", value_parser = count)]
    pub kv_tokens: Option<u32>,
}

impl ReplicaFlags {
    /// Each flag that was given replaces its key.
    pub fn over(self, keys: ReplicaLimits) -> ReplicaLimits {
        ReplicaLimits {
            slots: self.slots.or(keys.slots),
            kv_tokens: self.kv_tokens.or(keys.kv_tokens),
        }
    }
}

/// vLLM prints the size of its cache with commas, so that is a likely mistake.
fn count(text: &str) -> Result<u32, &'static str> {
    let count = text.parse().ok().filter(|&count| count > 0);
    count.ok_or("write a whole number above 0, with no comma or unit, such as 65536")
}

fn target(text: &str) -> Result<f64, String> {
    let share: f64 = text.parse().map_err(|_| "write a share, such as 0.99")?;
    Target::try_from(share).map(|Target(share)| share)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_is_a_plain_number_above_zero() {
        assert_eq!(count("65536"), Ok(65_536));
        assert!(["65,536", "65k", "0", "-1"].into_iter().all(|text| count(text).is_err()));
    }
}

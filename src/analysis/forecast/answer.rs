//! What a forecast says. The field names are those of the report's JSON, and must not change.

use enum_map::Enum;
use serde::Serialize;

/// A forecast is the steady arrival rate at which one replica is expected to lose its target.
/// All its rates are in requests a second.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Forecast {
    /// The estimate. It is `None` exactly when `unknown` has a reason.
    pub requests_per_second: Option<f64>,
    /// The rate to plan with. It is given even without an estimate, if only the limits are missing.
    pub low: Option<f64>,
    pub high: Option<f64>,
    /// `low` as a multiple of the present load.
    pub headroom: Option<f64>,
    pub limited_by: Option<Bottleneck>,
    pub unknown: Option<Unknown>,
    /// What the model expects at rising rates. It is empty without an estimate.
    #[serde(skip)]
    pub curve: Vec<CurvePoint>,
    /// Known whenever `low` is.
    #[serde(skip)]
    pub work: Option<super::WorkModel>,
}

impl Forecast {
    /// One sentence on what to do about `unknown`, or else on what gives way first.
    pub fn explanation(&self) -> &'static str {
        let symptom = self.limited_by.map(Bottleneck::symptom);
        self.unknown.map(Unknown::advice).or(symptom).unwrap_or_default()
    }
}

/// The rates and the headroom, as a phrase without a full stop.
impl std::fmt::Display for Forecast {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        use crate::base::text;
        let Some(range) = text::range(self.low, self.requests_per_second, self.high) else {
            return f.write_str("unknown");
        };
        write!(f, "{range} requests/s for one replica")?;
        match self.headroom {
            Some(times) => write!(f, ", at least {} times the present load", text::number(times)),
            None => Ok(()),
        }
    }
}

impl From<Unknown> for Forecast {
    fn from(reason: Unknown) -> Self {
        Self { unknown: Some(reason), ..Self::default() }
    }
}

/// This is what the model expects at one arrival rate.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct CurvePoint {
    pub requests_per_second: f64,
    pub attainment: f64,
    pub ttft_p99_seconds: Option<f64>,
    pub tpot_p99_seconds: Option<f64>,
}

/// The bottleneck is what gives way first as the load rises.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enum, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Bottleneck {
    Prefill,
    Decode,
    Slots,
    KvTokens,
}

impl Bottleneck {
    fn symptom(self) -> &'static str {
        match self {
            Self::Prefill => {
                "Prefill gives way first: first tokens come late, behind other prompts."
            }
            Self::Decode => "Decoding gives way first: tokens come too slowly.",
            Self::Slots => "The slots give way first: requests wait for a free one.",
            Self::KvTokens => "The KV cache gives way first: requests wait for room in it.",
        }
    }
}

/// This is the reason why a forecast has no estimate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Unknown {
    ObjectivesNotGiven,
    TooFewRequests,
    TooFewStreams,
    ServerChanged,
    ModelDoesNotFit,
    TrafficTooUneven,
    MissedAtAnyLoad,
    LimitsNotDeclared,
    LoadTooLight,
}

impl Unknown {
    fn advice(self) -> &'static str {
        match self {
            Self::ObjectivesNotGiven => {
                "The log does not hold the objectives, so give them with --slo-ttft and \
                 --slo-tpot, or with --config."
            }
            Self::TooFewRequests => {
                "Collect more traffic: it takes 2,000 answered requests with token counts on one \
                 replica, and more for a target above 99.5%."
            }
            Self::TooFewStreams => {
                "Only streams show how fast the server runs, so collect over 1,000 streamed \
                 answers of 8 tokens or more."
            }
            Self::ServerChanged => {
                "The server's speed has just changed, so wait for about 2,500 requests at the new \
                 speed."
            }
            Self::ModelDoesNotFit => {
                "The load does not explain the latencies, so check that the upstream is one \
                 replica, that all its traffic passes the tap, and that its declared limits are \
                 right."
            }
            Self::TrafficTooUneven => {
                "Requests come in bursts between long silences, which no steady rate describes, \
                 so use a busy period alone or run a load test."
            }
            Self::MissedAtAnyLoad => {
                "Even a nearly idle server would miss the target, so loosen the objectives or use \
                 a faster server."
            }
            Self::LimitsNotDeclared => {
                "A limit that was never reached cannot be seen, so declare the server's own with \
                 --slots and --kv-tokens, or with those keys on the upstream."
            }
            Self::LoadTooLight => {
                "The load is under an eighth of what the model expects to hold, which is too far \
                 to forecast, so send this replica more of the traffic."
            }
        }
    }
}

//! What is fixed at start: bucket edges, windows and the names of custom labels.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use enum_map::{Enum, EnumMap};
use strum::VariantArray;

use super::histogram::nanoseconds;
use crate::config::{Config, Window};
use crate::meter::slo::Preset;

/// A quantity that has a histogram.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enum)]
pub enum Measure {
    Ttft,
    TimeToFirstAnswer,
    ChunkGap,
    Tpot,
    Duration,
    InputTokens,
    OutputTokens,
    ServerQueue,
    ServerPrefill,
}

impl Measure {
    /// Whether only some servers tell this measure. An empty histogram of it has no series.
    pub(super) fn is_optional(self) -> bool {
        matches!(self, Self::ServerQueue | Self::ServerPrefill)
    }

    /// Turns the store's nanoseconds into seconds, and leaves tokens as they are.
    pub(super) fn in_base_unit(self, value: u128) -> f64 {
        match self {
            Self::InputTokens | Self::OutputTokens => value as f64,
            _ => value as f64 / 1e9,
        }
    }
}

/// A reload cannot change the layout, since that would break series.
#[derive(Debug)]
pub struct Layout {
    pub windows: Vec<Window>,
    pub custom_labels: Vec<Arc<str>>,
    pub has_native_histograms: bool,
    edges: EnumMap<Measure, Vec<u64>>,
}

impl Layout {
    pub fn new(config: &Config) -> Self {
        let presets = Preset::VARIANTS.iter().map(|preset| preset.objectives());
        let objectives: Vec<_> =
            presets.chain(config.classes.iter().map(|class| class.objectives)).collect();
        let buckets = &config.buckets;
        let edges = EnumMap::from_fn(|measure| match measure {
            Measure::Ttft
            | Measure::TimeToFirstAnswer
            | Measure::ServerQueue
            | Measure::ServerPrefill => {
                time_edges(&buckets.ttft, TTFT, objectives.iter().filter_map(|o| o.ttft))
            }
            Measure::ChunkGap => time_edges(
                &buckets.chunk_gap,
                CHUNK_GAP,
                objectives.iter().filter_map(|o| o.max_gap),
            ),
            Measure::Tpot => {
                time_edges(&buckets.tpot, TPOT, objectives.iter().filter_map(|o| o.tpot))
            }
            Measure::Duration => {
                time_edges(&buckets.duration, DURATION, objectives.iter().filter_map(|o| o.e2e))
            }
            Measure::InputTokens | Measure::OutputTokens => match &buckets.tokens {
                Some(edges) => sorted(edges.iter().map(|&edge| edge as u64)),
                None => (0..=20).map(|power| 1 << power).collect(),
            },
        });
        let custom_labels = config.labels.names().cloned().collect();
        Self {
            windows: config.windows.clone(),
            custom_labels,
            has_native_histograms: config.native_histograms,
            edges,
        }
    }

    /// The upper bounds of a measure's buckets, in ascending nanoseconds or tokens.
    pub fn edges(&self, measure: Measure) -> &[u64] {
        &self.edges[measure]
    }

    /// Whether this layout has every edge that `other` has.
    pub fn has_edges_of(&self, other: &Self) -> bool {
        let mut pairs = self.edges.values().zip(other.edges.values());
        pairs.all(|(own, wanted)| wanted.iter().all(|edge| own.contains(edge)))
    }
}

/// The configured edges, or else the built-in ones, and an edge at each objective's bound. Those
/// make the share of requests within an objective exact.
fn time_edges(
    configured: &Option<Vec<Duration>>,
    built_in_seconds: &[f64],
    bounds: impl Iterator<Item = Duration>,
) -> Vec<u64> {
    let edges = match configured {
        Some(edges) => edges.clone(),
        None => built_in_seconds.iter().copied().map(Duration::from_secs_f64).collect(),
    };
    sorted(edges.into_iter().chain(bounds).map(nanoseconds))
}

fn sorted(edges: impl Iterator<Item = u64>) -> Vec<u64> {
    edges.collect::<BTreeSet<_>>().into_iter().collect()
}

// The built-in edges, in seconds. They are closest together where objectives are usually set, since
// a quantile is only as exact as its bucket.
const TTFT: &[f64] = &[
    0.001, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1., 1.5, 2., 3.,
    5., 7.5, 10., 20., 30., 60., 120., 300., 600.,
];
const TPOT: &[f64] = &[
    0.0005, 0.001, 0.002, 0.004, 0.006, 0.008, 0.01, 0.0125, 0.015, 0.02, 0.025, 0.03, 0.04, 0.05,
    0.06, 0.08, 0.1, 0.15, 0.2, 0.3, 0.5, 1., 2., 5.,
];
const CHUNK_GAP: &[f64] = &[
    0.0005, 0.001, 0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1.,
    2., 5., 10., 30., 60.,
];
const DURATION: &[f64] = &[
    0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1., 1.5, 2., 3., 5., 7.5, 10., 15., 20., 30., 45., 60.,
    120., 300., 600., 1800., 3600.,
];

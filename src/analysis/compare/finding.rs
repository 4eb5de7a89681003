//! What a comparison says. The field names are those of the JSON format, and must not change.

use serde::Serialize;

use super::change::Change;
use super::level::Level;
use super::observation::Observations;
use super::unknown::Unknown;

/// A comparison says how TTFT and TPOT changed, and what that amounts to.
#[derive(Debug, Serialize)]
pub struct Comparison {
    pub finding: Finding,
    /// It has a reason exactly when the finding is unknown.
    pub unknown: Option<Unknown>,
    /// The change that counts, where 0.05 is 5%.
    pub threshold: f64,
    pub ttft: Option<Change>,
    pub tpot: Option<Change>,
    pub ttft_by_load: Vec<Level>,
    pub tpot_by_load: Vec<Level>,
}

impl Comparison {
    pub fn new(before: &Observations, after: &Observations, threshold: f64) -> Self {
        let ttft = [&before.ttft[..], &after.ttft];
        let tpot = [&before.tpot[..], &after.tpot];
        let changes = [ttft, tpot].map(Change::new);
        let finding = Finding::of_both(
            changes.map(|change| change.map_or(Finding::Unknown, |it| Finding::of(it, threshold))),
        );
        let reason = changes.into_iter().find_map(Result::err).unwrap_or(Unknown::TooClose);
        Self {
            finding,
            unknown: (finding == Finding::Unknown).then_some(reason),
            threshold,
            ttft: changes[0].ok(),
            tpot: changes[1].ok(),
            ttft_by_load: Level::all(ttft),
            tpot_by_load: Level::all(tpot),
        }
    }
}

/// A finding says how the second side stands to the first. The most worrying sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Finding {
    Slower,
    Unknown,
    Same,
    Faster,
}

impl Finding {
    pub fn of(Change { low, high, .. }: Change, threshold: f64) -> Self {
        if low > 1.0 + threshold {
            Self::Slower
        } else if high < 1.0 - threshold {
            Self::Faster
        } else if low >= 1.0 - threshold && high <= 1.0 + threshold {
            Self::Same
        } else {
            Self::Unknown
        }
    }

    /// A gain in one latency does not make up for a loss in the other.
    pub(super) fn of_both(findings: [Self; 2]) -> Self {
        let by_precedence = [Self::Slower, Self::Faster, Self::Unknown];
        by_precedence.into_iter().find(|it| findings.contains(it)).unwrap_or(Self::Same)
    }
}

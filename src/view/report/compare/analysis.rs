//! A comparison's figures. The field names are those of the JSON format, and must not change.

use serde::Serialize;

use super::sides::{Side, SideUpstream};
use crate::analysis::compare::Comparison;
use crate::view::report::analysis::UpstreamReport;

/// This holds everything that `tokentap compare` prints, in any format.
#[derive(Debug, Serialize)]
pub struct CompareReport {
    /// The upstream with the most worrying finding, which is usually the only one.
    #[serde(flatten)]
    pub worst: Pair,
    pub other_upstreams: Vec<Pair>,
    pub warnings: Vec<String>,
}

/// A pair is an upstream before and after.
#[derive(Debug, Serialize)]
pub struct Pair {
    #[serde(flatten)]
    pub comparison: Comparison,
    pub before: SideReport,
    pub after: SideReport,
}

/// This is the report on one side of a pair.
#[derive(Debug, Serialize)]
pub struct SideReport {
    pub label: String,
    pub shares_replicas: bool,
    #[serde(flatten)]
    pub upstream: UpstreamReport,
}

impl CompareReport {
    /// Upstreams are paired by name, unless each side has only one.
    pub fn new(
        [before, mut after]: [Side; 2],
        threshold: f64,
        mut warnings: Vec<String>,
    ) -> Result<Self, String> {
        let is_one_each = before.upstreams.len() == 1 && after.upstreams.len() == 1;
        let mut pairs = Vec::new();
        let mut unpaired = Vec::new();
        for old in before.upstreams {
            let is_partner = |new: &SideUpstream| is_one_each || new.report.name == old.report.name;
            let Some(index) = after.upstreams.iter().position(is_partner) else {
                unpaired.push(old.report.name);
                continue;
            };
            let new = after.upstreams.remove(index);
            pairs.push(Pair {
                comparison: Comparison::new(&old.observations, &new.observations, threshold),
                before: SideReport::new(&before.label, old),
                after: SideReport::new(&after.label, new),
            });
        }
        unpaired.extend(after.upstreams.into_iter().map(|new| new.report.name));
        warnings.extend(
            unpaired.iter().map(|name| {
                format!("the upstream `{name}` is on one side only, and is not compared")
            }),
        );

        pairs.sort_by_key(|pair| pair.comparison.finding);
        let mut pairs = pairs.into_iter();
        let worst = pairs.next().ok_or(
            "the two sides have no upstream in common: choose two with --by upstream --values A,B",
        )?;
        Ok(Self { worst, other_upstreams: pairs.collect(), warnings })
    }

    pub fn pairs(&self) -> impl Iterator<Item = &Pair> {
        [&self.worst].into_iter().chain(&self.other_upstreams)
    }
}

impl SideReport {
    fn new(label: &str, side: SideUpstream) -> Self {
        Self { label: label.into(), shares_replicas: side.shares_replicas, upstream: side.report }
    }
}

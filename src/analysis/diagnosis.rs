//! Finds an upstream's incidents, and says what caused each and who.
//!
//! [`runs`] finds when requests missed, and a [`scene`] finds why. A [`Watch`] does so live.

mod cause;
mod group;
mod load;
mod request;
mod runs;
mod scene;
mod silence;
mod speed;
#[cfg(test)]
mod tests;
mod watch;

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde::Serialize;

use super::row::{Profile, Row};
use crate::base::text::plural;
use scene::Scene;

pub use cause::Cause;
pub use group::Culprit;
pub use request::Request;
pub use silence::MIN_SILENCE;
pub use watch::Watch;

/// A time in which an upstream missed its targets.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Incident {
    /// The arrival of the first miss, or the start of the hang or the giant prompt that caught it.
    pub from: Timestamp,
    /// The arrival of the last miss.
    pub until: Timestamp,
    /// The classes that missed their targets.
    pub classes: BTreeSet<String>,
    pub misses: u64,
    pub cause: Cause,
    pub culprit: Option<Culprit>,
    pub explanation: String,
}

impl Incident {
    /// Whether the request was open at some time of the incident.
    pub fn overlaps(&self, row: &Row) -> bool {
        row.end() >= self.from.into() && row.arrival <= self.until.into()
    }

    /// For a part of the traffic, where the cause may lie in the part that is not seen.
    pub fn without_cause(self) -> Self {
        let explanation = format!(
            "{} missed, and the cause cannot be told from this part of the traffic.",
            plural(self.misses, "request")
        );
        Self { cause: Cause::Unknown, culprit: None, explanation, ..self }
    }

    fn is_like(&self, later: &Self) -> bool {
        !self.cause.is_outage() && (self.cause, &self.culprit) == (later.cause, &later.culprit)
    }

    fn extend(&mut self, later: Self) {
        self.classes.extend(later.classes);
        self.misses += later.misses;
        self.until = later.until;
    }
}

/// What the numbers in a request's `ids` stand for.
#[derive(Clone, Copy)]
pub struct Names<'a> {
    /// Each class's name and target.
    pub classes: &'a [(&'a str, f64)],
    pub instances: &'a [String],
    pub profiles: &'a [Profile],
}

/// The incidents among one upstream's requests, which must be in order of arrival. The oldest is
/// first.
pub fn incidents<R: Copy + Into<Request>>(requests: &[R], names: Names<'_>) -> Vec<Incident> {
    let runs = runs::find(requests.iter().map(|&request| request.into()), names);
    let mut incidents = Vec::<Incident>::new();
    let mut last_before = None;
    for run in &runs {
        let scene = Scene::new(requests, run, &runs, names);
        let (evidence, culprit) = scene.diagnose(run);
        let Some(incident) = scene.incident(run, &evidence, culprit) else { continue };
        // Trouble that returns before the server has been healthy for long is the same trouble.
        let before = scene.baseline_start();
        match incidents.last_mut() {
            Some(last) if before == last_before && last.is_like(&incident) => last.extend(incident),
            _ => incidents.push(incident),
        }
        last_before = before;
    }
    incidents
}

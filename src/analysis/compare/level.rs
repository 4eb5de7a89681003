//! Both sides' latency at each level of load, for a plot.

use std::collections::BTreeMap;

use serde::Serialize;

use super::change::middle;
use super::observation::Observation;

/// A level sets both sides' requests at about one load against each other.
#[derive(Debug, Serialize)]
pub struct Level {
    /// The mean number of requests that shared the server.
    pub load: f64,
    pub before: Typical,
    pub after: Typical,
}

/// This is one side's part of a level.
#[derive(Debug, Serialize)]
pub struct Typical {
    /// The share of the side's requests that are at this level.
    pub share: f64,
    /// Its latency for a request that is typical of both sides. It is `None` with few requests.
    pub seconds: Option<f64>,
}

impl Level {
    pub(super) fn all(sides: [&[Observation]; 2]) -> Vec<Self> {
        if sides.iter().any(|side| side.is_empty()) {
            return Vec::new();
        }
        let fit = Observation::fit(sides[0]);
        let mut levels = BTreeMap::<_, [Vec<&Observation>; 2]>::new();
        for (side, observations) in sides.into_iter().enumerate() {
            for observation in observations {
                levels.entry(observation.level()).or_default()[side].push(observation);
            }
        }
        let level = |members: [Vec<&Observation>; 2]| {
            let both = members.concat();
            let expected = middle(both.iter().map(|it| fit.predict(it.work)));
            let [before, after] = [0, 1].map(|side| Typical {
                share: members[side].len() as f64 / sides[side].len() as f64,
                seconds: (members[side].len() >= MIN_SHOWN).then(|| {
                    expected * middle(members[side].iter().map(|it| it.excess(&fit))).exp()
                }),
            });
            let load = both.iter().map(|it| it.load).sum::<f64>() / both.len() as f64;
            Self { load, before, after }
        };
        levels.into_values().map(level).collect()
    }
}

const MIN_SHOWN: usize = 20;

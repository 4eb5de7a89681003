//! Gives the forecast a report's rows, and the objectives to judge them by.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use serde::Serialize;

use crate::analysis::capacity::{ClassCriteria, Row};
use crate::analysis::forecast::{self, Forecast, Goal, MAX_REQUESTS, ReplicaLimits, Request};
use crate::meter::record::{ObjectivesSeconds, Record};
use crate::meter::slo::Objectives;

/// This is the part of the report about an upstream's forecast.
#[derive(Debug, Serialize)]
pub struct ForecastReport {
    #[serde(flatten)]
    pub figures: Forecast,
    /// What to do about `unknown`, or else what gives way first.
    explanation: &'static str,
    /// The objectives that it goes by, if they are the same for all classes.
    #[serde(skip)]
    pub objectives: Option<Objectives>,
}

impl ForecastReport {
    /// Each instance has its judged rows first, and both kinds in order of arrival.
    pub fn new(instances: &[&[Row]], goals: &[Goal], limits: ReplicaLimits) -> Self {
        let replicas = instances.iter().map(|rows| {
            // A request that was not judged was load all the same.
            let (judged, excluded) = rows.split_at(rows.partition_point(Row::is_judged));
            newest(judged).chain(newest(excluded))
        });
        let figures = forecast::for_fleet(replicas, goals, limits);
        let mut known = goals.iter().filter_map(|goal| goal.objectives);
        let objectives = known.next().filter(|first| known.all(|other| other == *first));
        Self { objectives, ..figures.into() }
    }
}

impl From<Forecast> for ForecastReport {
    fn from(figures: Forecast) -> Self {
        Self { explanation: figures.explanation(), figures, objectives: None }
    }
}

fn newest(rows: &[Row]) -> impl Iterator<Item = Request> + Clone {
    rows.iter().rev().filter_map(Request::from_row).take(MAX_REQUESTS)
}

/// This holds the newest objectives that were logged, by upstream and by the index of the class's
/// criteria.
#[derive(Default)]
pub struct LoggedObjectives(BTreeMap<Arc<str>, BTreeMap<u16, (Timestamp, ObjectivesSeconds)>>);

impl LoggedObjectives {
    pub fn note(&mut self, class: u16, record: &Record) {
        let Some(objectives) = record.objectives_seconds else { return };
        let logged = (record.time, objectives);
        let Some(classes) = self.0.get_mut(&record.upstream) else {
            self.0.insert(record.upstream.clone(), [(class, logged)].into());
            return;
        };
        let newest = classes.entry(class).or_insert(logged);
        if record.time > newest.0 {
            *newest = logged;
        }
    }

    /// Returns a goal for each of the criteria. A forecast looks ahead, so unless objectives were
    /// given, it holds all of a class's requests to what that class promised last.
    pub fn goals(&self, upstream: &str, criteria: &[ClassCriteria]) -> Vec<Goal> {
        let mut logged: Vec<_> = self.0.get(upstream).into_iter().flatten().collect();
        logged.sort_by_key(|(_, (time, _))| time);
        let mut newest = BTreeMap::new();
        for (&class, &(_, objectives)) in logged {
            let ClassCriteria { name, target, .. } = &criteria[usize::from(class)];
            newest.insert(name, Goal { objectives: Some(objectives.into()), target: *target });
        }
        let goal = |class: &ClassCriteria| match newest.get(&class.name) {
            Some(&logged) if class.objectives.is_none() => logged,
            _ => Goal { objectives: class.objectives, target: class.target },
        };
        criteria.iter().map(goal).collect()
    }
}

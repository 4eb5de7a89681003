//! The figures of `tokentap report`. The field names are those of its JSON.

mod sizing;
mod splits;
mod suggestion;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use jiff::Timestamp;
use serde::Serialize;

pub use sizing::{Basis, Demand, Sizing};
pub use splits::{Band, Group, Groups, Share};
pub use suggestion::SuggestedObjectives;

use super::capacity::{Capacity, Load, LoadCurve, NoCapacity, Period};
use super::diagnosis::{self, Cause, Incident, Names};
use super::forecast::{
    self, CurvePoint, Forecast, Goal, MAX_HISTORY, ReplicaLimits, Request, Unknown, WhatIf,
};
use super::row::{ClassCriteria, Log, Micros, Profile, Row, Table, UpstreamLog, by_instance};
use super::statistics::{Quantity, Statistics, Summary, Tally, ratio};
use crate::meter::record::{Outcome, Seconds};
use crate::meter::slo::Objectives;

/// What the reader asks about one upstream, and tells of it.
#[derive(Clone, Debug, Default)]
pub struct Questions {
    pub has_groups: bool,
    /// Each wins over the one in the log.
    pub limits: ReplicaLimits,
    pub accelerators: Option<f64>,
    pub cost_per_hour: Option<f64>,
    pub demand: Option<f64>,
    pub batch: Option<u64>,
    pub what_if: Vec<WhatIf>,
}

/// The requests that a report is about: all of an upstream's, or some of them in the same order.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub log: &'a Log,
    pub name: &'a str,
    pub rows: &'a [Row],
    /// Whether other requests ran on the same replicas.
    pub is_partial: bool,
}

#[derive(Debug, Serialize)]
pub struct UpstreamReport {
    pub name: String,
    pub interval: Interval,
    pub instances: u64,
    /// How many instances ran at a time. Each counts from its first arrival to its last end.
    pub mean_replicas: f64,
    pub engines: Vec<Engine>,
    /// The classes' targets, averaged over the judged requests.
    pub target: Option<f64>,
    pub classes: Vec<ClassReport>,
    /// `None` unless the requests were judged again.
    pub verdicts_changed: Option<u64>,
    #[serde(flatten)]
    pub statistics: Statistics,
    pub incidents: Vec<Incident>,
    pub capacity: Option<Capacity>,
    pub no_capacity: Option<NoCapacity>,
    /// The judged requests that the capacity and the load curve leave out.
    pub not_counted_as_load: u64,
    pub forecast: ForecastReport,
    #[serde(flatten)]
    pub sizing: Sizing,
    pub suggested_objectives: Option<SuggestedObjectives>,
    pub by_input_tokens: Vec<Band>,
    pub by_in_flight: Vec<Band>,
    pub load_curve: LoadCurve,
    pub forecast_curve: Vec<CurvePoint>,
    pub groups: Groups,
    pub timeline: Vec<Period>,
    /// The objectives, if they are the same for all classes.
    #[serde(skip)]
    pub objectives: Option<Objectives>,
    #[serde(skip)]
    pub obstacle: Option<Obstacle>,
}

impl UpstreamReport {
    /// Returns `None` if there are no requests.
    pub fn new(subject: Subject<'_>, questions: &Questions) -> Option<Self> {
        let Subject { log, name, rows, is_partial } = subject;
        let upstream = log.upstreams.get(name)?;
        let span = span_of(rows)?;
        let interval = Interval::from(span.clone());
        let statistics = Statistics::new(rows.iter(), interval.seconds);

        let instances: Vec<_> = by_instance(rows).collect();
        let spans = instances.iter().filter_map(|rows| span_of(rows));
        let replica_seconds: f64 = spans.map(|span| span.end.seconds_since(span.start)).sum();
        let mean_replicas = ratio(replica_seconds, interval.seconds).unwrap_or(1.0);
        let engines: Vec<_> = instances
            .iter()
            .map(|it| Engine::new(upstream, it[0].ids.instance, questions))
            .collect();

        let classes = ClassReport::all(rows, &log.classes, &upstream.promised);
        let target = ClassReport::mean_target(&classes);
        let obstacle = Obstacle::find(rows, target);
        let incidents = incidents(log, rows);
        let suggested_objectives = target.and_then(|it| suggestion(rows, &incidents, it));
        // The cause of any other incident may lie in the traffic that is not seen.
        let told = |incident: Incident| match incident.cause {
            Cause::Down | Cause::Errors | Cause::ClientErrors => incident,
            _ if is_partial => incident.without_cause(),
            _ => incident,
        };
        let load = Load::new(&instances);
        let (mut capacity, mut load_curve) = load.measure(target, &log.classes);
        let forecast = match not_one_server(subject) {
            Some((reason, unknown)) => {
                capacity = Err(reason);
                load_curve.levels.clear();
                unknown.into()
            }
            None => forecast(&instances, &engines, &upstream.promised, &questions.what_if),
        };

        let served = [statistics.throughput, statistics.goodput];
        let lengths = [Quantity::InputTokens, Quantity::OutputTokens];
        let replica = sizing::Replica {
            served: (!is_partial).then(|| served.map(|all| all.times(1.0 / mean_replicas))),
            capacity: capacity.as_ref().ok(),
            forecast: &forecast,
            lengths: lengths.map(|length| Summary::new(load.rows(), length).mean),
        };
        let sizing = Sizing::new(questions, replica);
        let hourly = questions.cost_per_hour.filter(|_| !is_partial);
        let cost = hourly.map(|hourly| hourly * replica_seconds / sizing::HOUR);
        let groups = questions.has_groups.then(|| {
            Groups::new(rows, &log.groups, interval.seconds, forecast.work.as_ref(), cost)
        });
        let (capacity, no_capacity) = match capacity {
            Ok(capacity) => (Some(capacity), None),
            Err(reason) => (None, Some(reason)),
        };
        let was_judged_again = classes.iter().any(|class| class.objectives_seconds.is_some());
        let mut objectives = classes.iter().map(|class| class.objectives);
        Some(Self {
            name: name.into(),
            instances: instances.len() as u64,
            mean_replicas,
            engines: Engine::distinct(engines),
            target,
            objectives: objectives
                .next()
                .filter(|first| objectives.all(|it| it == *first))
                .flatten(),
            classes,
            verdicts_changed: was_judged_again
                .then(|| rows.iter().filter(|row| row.is_verdict_changed()).count() as u64),
            statistics,
            incidents: incidents.into_iter().map(told).collect(),
            capacity,
            no_capacity,
            not_counted_as_load: load.left_out,
            forecast_curve: forecast.curve.clone(),
            forecast: ForecastReport::new(forecast, obstacle, &questions.what_if),
            sizing,
            suggested_objectives,
            by_input_tokens: Band::by_input_tokens(rows),
            // The count of the requests in flight takes in those of others.
            by_in_flight: if is_partial { Vec::new() } else { Band::by_in_flight(rows) },
            load_curve,
            groups: groups.unwrap_or_default(),
            timeline: Period::timeline(rows, span),
            interval,
            obstacle,
        })
    }
}

fn incidents(log: &Log, rows: &[Row]) -> Vec<Incident> {
    let mut by_arrival = Vec::from_iter(rows);
    by_arrival.sort_by_key(|row| row.arrival);
    let classes: Vec<_> = log.classes.iter().map(|class| (&*class.name, class.target)).collect();
    let (instances, profiles) = (log.instances.values(), log.profiles.values());
    diagnosis::incidents(&by_arrival, Names { classes: &classes, instances, profiles })
}

/// No objective is loosened to cover an outage.
fn suggestion(rows: &[Row], incidents: &[Incident], target: f64) -> Option<SuggestedObjectives> {
    let outages: Vec<_> = incidents.iter().filter(|it| it.cause.is_outage()).collect();
    let is_spared = |row: &&Row| {
        let next = outages.partition_point(|outage| row.arrival > outage.until.into());
        !outages.get(next).is_some_and(|outage| outage.overlaps(row))
    };
    let spared: Vec<_> = rows.iter().filter(is_spared).collect();
    SuggestedObjectives::find(spared.iter().copied(), target)
}

/// Why the requests are not the whole load of one kind of server, if they are not.
fn not_one_server(subject: Subject<'_>) -> Option<(NoCapacity, Unknown)> {
    if subject.is_partial {
        return Some((NoCapacity::PartOfTraffic, Unknown::PartOfTraffic));
    }
    let kinds = Kind::all(subject.rows, &subject.log.profiles);
    let models = kinds.iter().map(|kind| kind.model.into()).collect();
    (kinds.len() > 1).then_some((NoCapacity::ModelsDiffer { models }, Unknown::ModelsDiffer))
}

/// Each instance has its judged rows first, and both kinds in order of arrival.
fn forecast(
    instances: &[&[Row]],
    engines: &[Engine],
    promised: &[ClassCriteria],
    what_if: &[WhatIf],
) -> Forecast {
    fn newest(rows: &[Row]) -> impl Iterator<Item = Request> + Clone {
        let of = |kind: fn(&Row) -> _| rows.iter().rev().filter_map(kind).take(MAX_HISTORY);
        of(Request::from_row).chain(of(Request::turned_away))
    }
    let replicas = instances.iter().zip(engines).map(|(rows, &Engine { slots, kv_tokens, .. })| {
        // A request that was not judged was load all the same.
        let (judged, excluded) = rows.split_at(rows.partition_point(Row::is_judged));
        (ReplicaLimits { slots, kv_tokens }, newest(judged).chain(newest(excluded)))
    });
    let goal = |class: &ClassCriteria| Goal { objectives: class.objectives, target: class.target };
    forecast::for_replicas(replicas, &Vec::from_iter(promised.iter().map(goal)), what_if)
}

/// The time from the first arrival to the last end.
fn span_of(rows: &[Row]) -> Option<Range<Micros>> {
    Some(rows.iter().map(|row| row.arrival).min()?..rows.iter().map(Row::end).max()?)
}

#[derive(Debug, Serialize)]
pub struct Interval {
    pub from: Timestamp,
    pub until: Timestamp,
    pub seconds: f64,
}

impl From<Range<Micros>> for Interval {
    fn from(Range { start, end }: Range<Micros>) -> Self {
        Self { from: start.timestamp(), until: end.timestamp(), seconds: end.seconds_since(start) }
    }
}

/// What some instances ran last, with the limits that the forecast goes by.
#[derive(Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Engine {
    pub name: Option<String>,
    pub version: Option<String>,
    pub slots: Option<u32>,
    pub kv_tokens: Option<u32>,
    pub instances: u64,
}

impl Engine {
    fn new(upstream: &UpstreamLog, instance: u16, questions: &Questions) -> Self {
        let logged = upstream.engines.get(&instance).cloned().unwrap_or_default();
        let limit = |logged: Option<u64>| u32::try_from(logged?).ok().filter(|&it| it > 0);
        Self {
            name: logged.engine.as_deref().map(Into::into),
            version: logged.engine_version.as_deref().map(Into::into),
            slots: questions.limits.slots.or(limit(logged.slots)),
            kv_tokens: questions.limits.kv_tokens.or(limit(logged.kv_tokens)),
            instances: 0,
        }
    }

    /// Counts the instances of each that is known, and puts the commonest first.
    fn distinct(of_instances: Vec<Self>) -> Vec<Self> {
        let mut counts = BTreeMap::new();
        for engine in of_instances.into_iter().filter(|engine| *engine != Self::default()) {
            *counts.entry(engine).or_default() += 1;
        }
        let mut all: Vec<_> =
            counts.into_iter().map(|(it, instances)| Self { instances, ..it }).collect();
        all.sort_by_key(|engine| Reverse(engine.instances));
        all
    }
}

/// Replicas that serve the same model. Replicas of different kinds are never pooled or compared.
pub struct Kind<'a> {
    /// The commonest model of the busiest of them.
    pub model: &'a str,
    pub instances: Vec<u16>,
}

impl<'a> Kind<'a> {
    /// One replica may serve many names, such as adapters. So it is of another kind only if it
    /// served the kind's model a tenth as often as expected.
    pub fn all(rows: &[Row], profiles: &'a Table<Profile>) -> Vec<Self> {
        let served = |rows: &[Row]| {
            let mut models = BTreeMap::<&str, f64>::new();
            let answers = rows.iter().filter(|row| row.is_completed());
            for model in answers.filter_map(|row| profiles[row.ids.profile].model.as_deref()) {
                *models.entry(model).or_default() += 1.0;
            }
            (rows[0].ids.instance, models.values().sum::<f64>(), models)
        };
        let mut left: Vec<_> = by_instance(rows).map(served).collect();
        left.sort_by(|a, b| b.1.total_cmp(&a.1));
        let mut kinds = Vec::new();
        while let Some((_, answers, models)) = left.first() {
            let commonest = models.iter().max_by(|a, b| a.1.total_cmp(b.1));
            let (model, share) = commonest.map_or(("", 0.0), |(&it, times)| (it, times / answers));
            let alike = left.extract_if(.., |(_, answers, models)| {
                let expected = share * *answers;
                expected < 20.0 || models.get(model).is_some_and(|times| 10.0 * times >= expected)
            });
            kinds.push(Self { model, instances: alike.map(|(instance, ..)| instance).collect() });
        }
        kinds
    }
}

#[derive(Debug, Serialize)]
pub struct ClassReport {
    pub name: String,
    pub target: f64,
    /// `None` if the logged verdicts were kept.
    pub objectives_seconds: Option<BTreeMap<&'static str, f64>>,
    /// The newest in the log, if its verdicts were kept.
    pub logged_objectives_seconds: Option<BTreeMap<&'static str, f64>>,
    pub judged_requests: u64,
    pub attainment: Option<f64>,
    #[serde(skip)]
    pub objectives: Option<Objectives>,
}

impl ClassReport {
    fn all(rows: &[Row], criteria: &[ClassCriteria], promised: &[ClassCriteria]) -> Vec<Self> {
        let mut tallies = BTreeMap::<usize, Tally>::new();
        for row in rows {
            tallies.entry(row.ids.class.into()).or_default().add(row.verdict);
        }
        let in_seconds = |objectives: Objectives| {
            objectives.iter().map(|(name, bound)| (name, Seconds(bound).into())).collect()
        };
        let class = |(number, tally): (usize, Tally)| {
            let ClassCriteria { name, target, objectives: given } = criteria[number].clone();
            let logged = promised[number].objectives.filter(|_| given.is_none());
            Self {
                name,
                target,
                objectives_seconds: given.map(in_seconds),
                logged_objectives_seconds: logged.map(in_seconds),
                judged_requests: tally.judged(),
                attainment: tally.attainment(),
                objectives: given.or(logged),
            }
        };
        let mut classes: Vec<_> = tallies.into_iter().map(class).collect();
        classes.sort_by(|a, b| a.name.cmp(&b.name).then(a.target.total_cmp(&b.target)));
        classes
    }

    fn mean_target(classes: &[Self]) -> Option<f64> {
        let judged: u64 = classes.iter().map(|class| class.judged_requests).sum();
        let share = |class: &Self| ratio(class.judged_requests as f64, judged as f64);
        classes.iter().map(|class| Some(share(class)? * class.target)).sum()
    }

    pub fn has_missed(&self) -> bool {
        self.attainment.is_some_and(|attainment| attainment < self.target)
    }
}

#[derive(Debug, Serialize)]
pub struct ForecastReport {
    #[serde(flatten)]
    pub figures: Forecast,
    /// What to do about `unknown`, or else what gives way first.
    pub explanation: &'static str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub what_if: Vec<String>,
}

impl ForecastReport {
    /// The forecast sees only answered text, so it cannot know why there was little of that.
    fn new(figures: Forecast, obstacle: Option<Obstacle>, what_if: &[WhatIf]) -> Self {
        use Unknown::{ObjectivesNotGiven, TooFewRequests, TooFewStreams};
        let lacks_requests =
            matches!(figures.unknown, Some(TooFewRequests | TooFewStreams | ObjectivesNotGiven));
        let explanation = match obstacle.filter(|_| lacks_requests) {
            Some(Obstacle::Errors) => "Most requests ended in errors, so mend those first.",
            Some(Obstacle::NoText) => {
                "Only chats and completions can be forecast, so go by the measured capacity."
            }
            _ => figures.explanation(),
        };
        Self { figures, explanation, what_if: what_if.iter().map(WhatIf::to_string).collect() }
    }
}

/// Why more of the same traffic would tell no more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// Most requests ended in errors, or with no answer at all.
    Errors,
    /// No request was a chat or a completion.
    NoText,
    /// Errors that are no sign of load miss the target by themselves.
    SomeErrors,
}

impl Obstacle {
    fn find(rows: &[Row], target: Option<f64>) -> Option<Self> {
        use Outcome::*;
        let share = |counts: fn(&Row) -> bool| {
            rows.iter().filter(|row| counts(row)).count() as f64 / rows.len() as f64
        };
        if share(|row| !matches!(row.outcome, Completed | Cancelled)) > 0.5 {
            Some(Self::Errors)
        } else if share(Row::is_text) == 0.0 {
            Some(Self::NoText)
        } else {
            let errors =
                share(|row| matches!(row.outcome, UpstreamError | Truncated | Unreachable));
            (errors > 1.0 - target?).then_some(Self::SomeErrors)
        }
    }
}

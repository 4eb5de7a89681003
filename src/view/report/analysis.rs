//! The report's figures. The field names are those of the JSON format, and must not change.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use jiff::Timestamp;
use serde::Serialize;

use super::args::{ReportArgs, SizingArgs};
use super::curve::{LoadCurve, TimelinePeriod};
use super::forecast::{ForecastReport, LoggedObjectives};
use super::log::{InputSummary, LoadedLogs};
use super::names::NameTable;
use super::sizing::{HOUR, Sizing};
use crate::analysis::capacity::{
    Band, Capacity, ClassCriteria, Micros, NoCapacity, Replica, Row, Statistics, StretchLength,
    SuggestedObjectives, ratio,
};
use crate::analysis::forecast::CurvePoint;
use crate::config::{self, ReplicaFlags};
use crate::meter::record::Seconds;

/// A report holds everything that `tokentap report` prints, in any format.
#[derive(Debug, Serialize)]
pub struct Report {
    pub input: InputSummary,
    pub warnings: Vec<String>,
    /// The key that `--by` named.
    pub by: Option<String>,
    pub upstreams: Vec<UpstreamReport>,
}

impl Report {
    pub fn new(log: LoadedLogs, args: &ReportArgs, configured: &[config::Upstream]) -> Self {
        let LoadedLogs { upstreams, classes, objectives, groups, input, warnings } = log;
        let groups = args.by.is_some().then_some(&groups);
        let upstreams = upstreams.into_iter().filter_map(|(name, rows)| {
            let configured = configured.iter().find(|upstream| *upstream.name == *name);
            let settings = Settings {
                criteria: &classes,
                objectives: &objectives,
                replica: args.common.replica,
                groups,
                sizing: &args.sizing,
                configured,
            };
            UpstreamReport::new(name, rows, settings)
        });
        let by = args.by.as_ref().map(|key| key.name().into());
        Self { input, warnings, by, upstreams: upstreams.collect() }
    }
}

/// These settings are all that the report on an upstream needs, apart from its requests.
#[derive(Clone, Copy)]
pub struct Settings<'a> {
    pub criteria: &'a [ClassCriteria],
    pub objectives: &'a LoggedObjectives,
    pub replica: ReplicaFlags,
    /// The names of the groups, if the statistics are to be split.
    pub groups: Option<&'a NameTable>,
    pub sizing: &'a SizingArgs,
    pub configured: Option<&'a config::Upstream>,
}

/// This is the part of the report about one upstream.
#[derive(Debug, Serialize)]
pub struct UpstreamReport {
    pub name: String,
    pub interval: Interval,
    pub instances: u64,
    /// How many instances ran at a time. Each counts from its first arrival to its last end.
    pub mean_replicas: f64,
    /// The classes' targets, averaged over the judged requests.
    pub target: Option<f64>,
    pub classes: Vec<ClassReport>,
    /// `None` unless the requests were judged again.
    pub verdicts_changed: Option<u64>,
    #[serde(flatten)]
    pub statistics: Statistics,
    pub capacity: Option<Capacity>,
    pub no_capacity: Option<NoCapacity>,
    pub forecast: ForecastReport,
    #[serde(flatten)]
    pub sizing: Sizing,
    pub suggested_objectives: Option<SuggestedObjectives>,
    pub by_input_tokens: Vec<Band>,
    pub by_in_flight: Vec<Band>,
    pub load_curve: LoadCurve,
    pub forecast_curve: Vec<CurvePoint>,
    /// The groups, with the busiest first.
    pub groups: Vec<GroupReport>,
    pub timeline: Vec<TimelinePeriod>,
    #[serde(skip)]
    pub rows: Vec<Row>,
}

impl UpstreamReport {
    /// `rows` must be in the order of [`LoadedLogs::upstreams`]. Returns `None` if there are none.
    pub fn new(name: String, rows: Vec<Row>, settings: Settings<'_>) -> Option<Self> {
        let Settings { criteria, objectives, replica, groups, sizing, configured } = settings;
        let span = span_of(&rows)?;
        let interval = Interval::from(span.clone());
        let statistics = Statistics::new(rows.iter(), interval.seconds);

        let instances: Vec<_> = rows.chunk_by(|a, b| a.ids.instance == b.ids.instance).collect();
        let spans = instances.iter().filter_map(|rows| span_of(rows));
        let replica_seconds: f64 = spans.map(|span| span.end.seconds_since(span.start)).sum();
        let mean_replicas = ratio(replica_seconds, interval.seconds).unwrap_or(1.0);

        let classes = ClassReport::all(&rows, criteria);
        let target = ClassReport::mean_target(&classes);
        let (capacity, load_curve) = capacity_and_curve(&instances, target, criteria);
        let limits = replica.over(configured.map(|upstream| upstream.limits).unwrap_or_default());
        let forecast = ForecastReport::new(&instances, &objectives.goals(&name, criteria), limits);
        let sizing = Sizing::new(
            sizing,
            configured,
            &statistics,
            mean_replicas,
            capacity.as_ref().ok(),
            forecast.figures.low,
        );
        let (capacity, no_capacity) = match capacity {
            Ok(capacity) => (Some(capacity), None),
            Err(reason) => (None, Some(reason)),
        };
        let cost = sizing.cost.as_ref().map(|cost| cost.per_replica_hour * replica_seconds / HOUR);
        let groups = groups.map(|names| GroupReport::all(&rows, names, interval.seconds, cost));
        let was_judged_again = classes.iter().any(|class| class.objectives_seconds.is_some());
        Some(Self {
            name,
            instances: instances.len() as u64,
            mean_replicas,
            target,
            classes,
            verdicts_changed: was_judged_again
                .then(|| rows.iter().filter(|row| row.is_verdict_changed()).count() as u64),
            statistics,
            capacity,
            no_capacity,
            forecast_curve: forecast.figures.curve.clone(),
            forecast,
            sizing,
            suggested_objectives: target
                .and_then(|target| SuggestedObjectives::find(&rows, target)),
            by_input_tokens: Band::by_input_tokens(&rows),
            by_in_flight: Band::by_in_flight(&rows),
            load_curve,
            groups: groups.unwrap_or_default(),
            timeline: TimelinePeriod::timeline(&rows, span),
            interval,
            rows,
        })
    }
}

/// Finds the capacity and the load curve. If the log is too short for full stretches, the curve is
/// a rough one from shorter stretches.
fn capacity_and_curve(
    instances: &[&[Row]],
    target: Option<f64>,
    criteria: &[ClassCriteria],
) -> (Result<Capacity, NoCapacity>, LoadCurve) {
    let judged = instances.iter().map(|rows| &rows[..rows.partition_point(Row::is_judged)]);
    let cut = |length| -> Vec<_> {
        judged.clone().map(|rows| Replica::new(rows, length, criteria)).collect()
    };
    let needed =
        StretchLength::for_target(target.unwrap_or(crate::meter::slo::Class::DEFAULT_TARGET));
    let replicas = cut(needed);
    let capacity = Capacity::find(&replicas, needed);
    if replicas.iter().any(|replica| !replica.stretches.is_empty()) {
        return (capacity, LoadCurve::new(&replicas, needed, false));
    }
    let busiest = judged.clone().max_by_key(|rows| rows.len()).unwrap_or_default();
    let rough = needed.rough(StretchLength::of(busiest));
    (capacity, LoadCurve::new(&cut(rough), rough, true))
}

/// The time from the first arrival to the last end.
fn span_of(rows: &[Row]) -> Option<Range<Micros>> {
    Some(rows.iter().map(|row| row.arrival).min()?..rows.iter().map(Row::end).max()?)
}

/// An interval is the time that an upstream's requests cover.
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

/// This is the part of the report about one class of an upstream.
#[derive(Debug, Serialize)]
pub struct ClassReport {
    pub name: String,
    pub target: f64,
    /// `None` if the logged verdicts were kept.
    pub objectives_seconds: Option<BTreeMap<&'static str, f64>>,
    pub judged_requests: u64,
    pub attainment: Option<f64>,
}

impl ClassReport {
    fn all(rows: &[Row], criteria: &[ClassCriteria]) -> Vec<Self> {
        let mut counts = BTreeMap::<u16, Counts>::new();
        for row in rows {
            let Counts { good, judged } = counts.entry(row.ids.class).or_default();
            *good += u64::from(row.is_good());
            *judged += u64::from(row.is_judged());
        }
        let class = |(number, Counts { good, judged })| {
            let ClassCriteria { name, target, objectives } = criteria[usize::from(number)].clone();
            let objectives_seconds = objectives.map(|objectives| {
                objectives.iter().map(|(name, bound)| (name, Seconds(bound).into())).collect()
            });
            let attainment = ratio(good as f64, judged as f64);
            Self { name, target, objectives_seconds, judged_requests: judged, attainment }
        };
        let mut classes: Vec<_> = counts.into_iter().map(class).collect();
        classes.sort_by(|a, b| a.name.cmp(&b.name).then(a.target.total_cmp(&b.target)));
        classes
    }

    fn mean_target(classes: &[Self]) -> Option<f64> {
        let judged: u64 = classes.iter().map(|class| class.judged_requests).sum();
        let share = |class: &Self| ratio(class.judged_requests as f64, judged as f64);
        classes.iter().map(|class| Some(share(class)? * class.target)).sum()
    }
}

/// These are the requests of one class that were good, and that were judged.
#[derive(Default)]
struct Counts {
    good: u64,
    judged: u64,
}

/// This is the part of the report about one value of the `--by` key. Its rates are over the
/// upstream's whole interval, so that the groups add up to the upstream.
#[derive(Debug, Serialize)]
pub struct GroupReport {
    /// `None` for the requests that have no value.
    pub name: Option<String>,
    #[serde(flatten)]
    pub statistics: Statistics,
    pub share: Share,
    /// The part of the replicas' cost over the interval that goes with `share.seconds`.
    pub cost: Option<f64>,
}

impl GroupReport {
    fn all(rows: &[Row], names: &NameTable, seconds: f64, cost: Option<f64>) -> Vec<Self> {
        let whole = Share::totals(rows.iter());
        let mut members = BTreeMap::<u16, Vec<&Row>>::new();
        for row in rows {
            members.entry(row.ids.group).or_default().push(row);
        }
        let group = |(number, rows): (u16, Vec<&Row>)| {
            let share = Share::new(Share::totals(rows.iter().copied()), whole);
            Self {
                name: Some(names.name(number)).filter(|name| !name.is_empty()).map(Into::into),
                statistics: Statistics::new(rows.iter().copied(), seconds),
                cost: cost.zip(share.seconds).map(|(cost, share)| cost * share),
                share,
            }
        };
        let mut groups: Vec<_> = members.into_iter().map(group).collect();
        groups.sort_by_cached_key(|group| (Reverse(group.statistics.requests), group.name.clone()));
        groups
    }
}

/// This is a group's part of its upstream's work. A part of nothing is `None`.
#[derive(Debug, Serialize)]
pub struct Share {
    pub requests: Option<f64>,
    pub input_tokens: Option<f64>,
    pub output_tokens: Option<f64>,
    /// Of the time that requests were open.
    pub seconds: Option<f64>,
}

impl Share {
    fn new(part: [f64; 4], whole: [f64; 4]) -> Self {
        let [requests, input_tokens, output_tokens, seconds] =
            std::array::from_fn(|index| ratio(part[index], whole[index]));
        Self { requests, input_tokens, output_tokens, seconds }
    }

    /// The sums over the rows, in the order of the fields.
    fn totals<'a>(rows: impl Iterator<Item = &'a Row>) -> [f64; 4] {
        let mut totals = [0.0; 4];
        for row in rows {
            let amounts = [1.0, row.input.or_zero(), row.output.or_zero(), row.elapsed.into()];
            totals = std::array::from_fn(|index| totals[index] + amounts[index]);
        }
        totals
    }
}

//! Which records a command wants, how they are grouped, and what they are judged by.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;
use std::time::Duration;

use jiff::tz::TimeZone;
use jiff::{Timestamp, civil};

use crate::analysis::row::Micros;
use crate::config::{self, SloFlags};
use crate::meter::record::{Record, Verdict};
use crate::meter::slo::{Class, Objectives, Preset};

pub struct Query {
    pub by: Option<Key>,
    /// A record must meet all of these.
    pub filter: Vec<Condition>,
    pub interval: Interval,
    pub judge: Judge,
    /// What is doubtful about the objectives that were given.
    pub doubts: Vec<String>,
    /// Whether to keep what the filter leaves out as well, without its names, since it was load.
    pub keeps_others: bool,
}

impl Query {
    pub(super) fn group<'a>(&self, record: &'a Record) -> Option<&'a str> {
        self.by.as_ref()?.value(record)
    }

    pub(super) fn conditions(&self) -> Vec<String> {
        self.filter.iter().map(Condition::to_string).collect()
    }
}

/// What `--by` and `--where` can name.
#[derive(Clone, Debug, PartialEq)]
pub enum Key {
    Upstream,
    Model,
    Slo,
    Instance,
    Label(String),
}

impl Key {
    pub(super) const BUILT_IN: [Self; 4] = [Self::Upstream, Self::Model, Self::Slo, Self::Instance];

    pub fn name(&self) -> &str {
        match self {
            Self::Upstream => "upstream",
            Self::Model => "model",
            Self::Slo => "slo",
            Self::Instance => "instance",
            Self::Label(label) => label,
        }
    }

    pub(super) fn value<'a>(&self, record: &'a Record) -> Option<&'a str> {
        match self {
            Self::Upstream => Some(&record.upstream),
            Self::Model => record.model.as_deref(),
            Self::Slo => Some(class_name(record)),
            Self::Instance => record.instance.as_deref(),
            Self::Label(label) => record.labels.as_ref()?.get(&**label)?.as_deref(),
        }
    }
}

impl FromStr for Key {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name.trim() {
            "" => Err("write upstream, model, slo, instance or the name of a label"),
            name => Ok((Self::BUILT_IN.into_iter().find(|key| key.name() == name))
                .unwrap_or_else(|| Self::Label(name.into()))),
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A key, and the values of which it must have one. The empty value stands for none.
#[derive(Clone, Debug)]
pub struct Condition {
    pub(super) key: Key,
    pub(super) values: Vec<String>,
}

impl Condition {
    /// Joins the conditions on each key, since no record could meet two of them.
    pub fn joined(conditions: &[Self]) -> Vec<Self> {
        let mut joined: Vec<Self> = Vec::new();
        for condition in conditions {
            match joined.iter_mut().find(|earlier| earlier.key == condition.key) {
                Some(earlier) => earlier.values.extend_from_slice(&condition.values),
                None => joined.push(condition.clone()),
            }
        }
        joined
    }

    pub(super) fn value<'a>(&self, record: &'a Record) -> &'a str {
        self.key.value(record).unwrap_or_default()
    }

    pub(super) fn holds_for(&self, record: &Record) -> bool {
        let value = self.value(record);
        self.values.iter().any(|wanted| wanted == value)
    }
}

impl FromStr for Condition {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (key, value) = text.split_once('=').ok_or("write KEY=VALUE, such as tenant=acme")?;
        Ok(Self { key: key.parse()?, values: vec![value.into()] })
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.key, self.values.join(" or "))
    }
}

/// The arrivals that count.
pub struct Interval {
    pub since: Option<TimeBound>,
    pub until: Option<TimeBound>,
    /// How much of each upstream's start is left out.
    pub warm_up: Duration,
    /// The zone of the times that have no offset.
    pub zone: TimeZone,
}

impl Interval {
    /// Until the last arrival is known, a bound that counts back from it excludes nothing.
    pub(super) fn window(&self, last: Option<Micros>) -> Range<Micros> {
        let resolve = |bound| match (bound?, last) {
            (TimeBound::BeforeLast(_), None) => None,
            (bound, last) => Some(bound.resolve(&self.zone, last.unwrap_or(Micros(0)))),
        };
        resolve(self.since).unwrap_or(Micros(i64::MIN))
            ..resolve(self.until).unwrap_or(Micros(i64::MAX))
    }
}

/// A time on the command line.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TimeBound {
    At(Timestamp),
    Local(civil::DateTime),
    /// This long before the last arrival in the logs.
    BeforeLast(Duration),
}

impl TimeBound {
    pub fn resolve(self, zone: &TimeZone, last: Micros) -> Micros {
        match self {
            Self::At(time) => time.into(),
            Self::Local(time) => {
                let limit = if time.year() < 0 { Timestamp::MIN } else { Timestamp::MAX };
                zone.to_timestamp(time).unwrap_or(limit).into()
            }
            Self::BeforeLast(duration) => last.plus(-duration.as_secs_f64()),
        }
    }
}

impl FromStr for TimeBound {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let days =
            || Some(Duration::from_hours(24) * text.strip_suffix('d')?.parse::<u8>().ok()?.into());
        (text.parse().map(Self::At).or_else(|_| text.parse().map(Self::Local)).ok())
            .or_else(|| config::parse_duration(text).ok().or_else(days).map(Self::BeforeLast))
            .ok_or(
                "write a time such as 2026-01-05 or 2026-01-05T14:30:00Z, or a duration such as 2h",
            )
    }
}

/// Judges records again by what the file and the flags give. All else stays as it was logged.
pub struct Judge {
    /// The classes that the file states. If it states `default`, the flags are already in it.
    pub classes: Vec<Class>,
    pub flags: SloFlags,
}

pub(super) struct Judgement<'a> {
    pub class: &'a str,
    pub target: f64,
    /// `None` if the logged verdict was kept.
    pub objectives: Option<Objectives>,
    pub verdict: Verdict,
    pub doubt: Option<Doubt>,
}

#[derive(Clone, Copy)]
pub(super) enum Doubt {
    /// The file lacks the record's class, so its `default` was applied.
    UnknownClass,
    /// The record does not state its objectives, and the flags give only some.
    UnknownObjectives,
}

impl Judge {
    pub(super) fn judge<'a>(&'a self, record: &'a Record) -> Judgement<'a> {
        let name = class_name(record);
        let named = |name| self.classes.iter().find(|class| &*class.name == name);
        // As in the proxy, the default class takes the requests that belong to no other.
        if let Some(class) = named(name).or_else(|| named(Class::DEFAULT_NAME)) {
            return Judgement {
                class: &class.name,
                target: class.target,
                objectives: Some(class.objectives),
                verdict: class.objectives.judge_again(record),
                doubt: (*class.name != *name).then_some(Doubt::UnknownClass),
            };
        }
        let SloFlags { slo_preset, slo_ttft, slo_tpot, slo_target } = &self.flags;
        let logged_target = record.slo_target.filter(|&target| target > 0.0 && target < 1.0);
        let logged = Judgement {
            class: name,
            target: slo_target.or(logged_target).unwrap_or(Class::DEFAULT_TARGET),
            objectives: None,
            verdict: record.verdict,
            doubt: None,
        };
        if slo_preset.is_none() && slo_ttft.is_none() && slo_tpot.is_none() {
            return logged;
        }
        let stated = record.objectives_seconds.map(Objectives::from);
        let objectives = self.flags.over(stated.unwrap_or(Preset::MlperfServer.objectives()));
        let judged = Judgement { objectives: Some(objectives), ..logged };
        if stated.is_some() || slo_preset.is_some() {
            return Judgement { verdict: objectives.judge_again(record), ..judged };
        }

        // The first release logged no objectives. Its verdicts still tell which ones were met.
        let has_both = slo_ttft.is_some() && slo_tpot.is_some();
        let verdict = match record.verdict {
            Verdict::Stalled => Verdict::Stalled,
            _ if has_both => objectives.judge_again(record),
            Verdict::SlowStart if slo_ttft.is_some() => objectives.judge_again(record),
            Verdict::SlowTokens if slo_tpot.is_some() => objectives.judge_again(record),
            miss if miss.is_miss() => miss,
            met => match self.flags.over(Objectives::default()).judge_again(record) {
                miss if miss.is_miss() => miss,
                _ => met,
            },
        };
        Judgement { verdict, doubt: (!has_both).then_some(Doubt::UnknownObjectives), ..judged }
    }
}

pub(super) fn class_name(record: &Record) -> &str {
    record.slo.as_deref().unwrap_or(Class::DEFAULT_NAME)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_in_the_zone_unless_it_has_an_offset() {
        let at = |time: &str| Micros::from(time.parse::<Timestamp>().unwrap());
        let zone = TimeZone::fixed(jiff::tz::offset(-5));
        for (text, expected) in [
            ("2026-01-05", "2026-01-05T05:00:00Z"),
            ("2026-01-05 14:30", "2026-01-05T19:30:00Z"),
            ("2026-01-05T14:30:00+02:00", "2026-01-05T12:30:00Z"),
            ("2h", "2026-01-31T22:00:00Z"),
            ("30d", "2026-01-02T00:00:00Z"),
        ] {
            let bound: TimeBound = text.parse().unwrap();
            assert_eq!(bound.resolve(&zone, at("2026-02-01T00:00:00Z")), at(expected));
        }
        assert!("yesterday".parse::<TimeBound>().is_err());
    }
}

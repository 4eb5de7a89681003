//! Chooses the two sides from logs: one against another, or each group against the rest.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use super::{Comparison, Split};
use crate::analysis::report::{Kind, Questions, Subject, UpstreamReport};
use crate::analysis::row::{Log, Row, UpstreamLog, by_instance};

/// The requests of a log that stand for before, or for after.
pub struct Selection<'a> {
    /// What the output calls it: a file, a time or a value.
    pub label: String,
    pub log: &'a Log,
    pub includes: &'a dyn Fn(&Row) -> bool,
}

impl<'a> Selection<'a> {
    fn upstreams(&self) -> Vec<&'a str> {
        let used = self.log.upstreams.iter().filter(|(_, it)| it.rows.iter().any(self.includes));
        used.map(|(name, _)| &**name).collect()
    }

    fn split(&self, name: &str) -> Split<'a> {
        let includes = self.includes;
        split(self.log, &self.log.upstreams[name], move |row| includes(row).then_some(0))
    }

    fn report(&self, name: &str, questions: &Questions) -> Option<SideReport> {
        let upstream = &self.log.upstreams[name];
        let rows: Vec<_> = upstream.rows.iter().copied().filter(self.includes).collect();
        let is_partial = upstream.is_partial || self.shares_replicas(&upstream.rows);
        let subject = Subject { log: self.log, name, rows: &rows, is_partial };
        let upstream = UpstreamReport::new(subject, questions)?;
        Some(SideReport { label: self.label.clone(), shares_replicas: is_partial, upstream })
    }

    /// Whether any instance had other arrivals between its first and its last of this side.
    fn shares_replicas(&self, rows: &[Row]) -> bool {
        by_instance(rows).any(|rows| {
            let own = rows.iter().filter(|row| (self.includes)(row)).map(|row| row.arrival);
            let Some((first, last)) = own.clone().min().zip(own.max()) else { return false };
            let mut others = rows.iter().filter(|row| row.is_judged() && !(self.includes)(row));
            others.any(|row| (first..=last).contains(&row.arrival))
        })
    }
}

/// An upstream before and after.
#[derive(Debug, Serialize)]
pub struct Pair {
    #[serde(flatten)]
    pub comparison: Comparison,
    pub before: SideReport,
    pub after: SideReport,
}

#[derive(Debug, Serialize)]
pub struct SideReport {
    pub label: String,
    pub shares_replicas: bool,
    #[serde(flatten)]
    pub upstream: UpstreamReport,
}

impl Pair {
    /// Pairs the upstreams by name, unless each side has only one. The worst comes first.
    pub fn all(
        sides: &[Selection<'_>; 2],
        threshold: f64,
        questions: impl Fn(&str) -> Questions,
        warnings: &mut Vec<String>,
    ) -> Vec<Self> {
        let [old, new] = sides.each_ref().map(Selection::upstreams);
        let mut names = Vec::new();
        if let ([old], [new]) = (&old[..], &new[..]) {
            names.push([*old, *new]);
        } else {
            names.extend(old.iter().filter(|name| new.contains(name)).map(|&name| [name; 2]));
            let unpaired = old.iter().chain(&new).filter(|&&name| !names.contains(&[name; 2]));
            warnings.extend(unpaired.map(|name| {
                format!("the upstream `{name}` is on one side only, and is not compared")
            }));
        }
        let pair = |names: [&str; 2]| {
            let splits = [0, 1].map(|side| sides[side].split(names[side]));
            let report = |side: usize| sides[side].report(names[side], &questions(names[side]));
            let is_partial = (0..2).any(|side| sides[side].log.upstreams[names[side]].is_partial);
            let comparison =
                Comparison::new(splits.each_ref().map(|it| it.side(vec![0])), threshold)
                    .hiding_loads(is_partial);
            Some(Self { comparison, before: report(0)?, after: report(1)? })
        };
        let mut pairs: Vec<_> = names.into_iter().filter_map(pair).collect();
        pairs.sort_by(|a, b| a.comparison.by_worry(&b.comparison));
        pairs
    }
}

/// One group as the side after, against the rest of its upstream as the side before.
#[derive(Debug, Serialize)]
pub struct Member {
    /// `None` for the requests that have no value.
    pub name: Option<String>,
    pub upstream: String,
    pub requests: u64,
    #[serde(flatten)]
    pub comparison: Comparison,
}

impl Member {
    /// A replica is compared only with those that serve the same model. The worst comes first.
    pub fn all(log: &Log, threshold: f64, warnings: &mut Vec<String>) -> Vec<Self> {
        let mut members = Vec::new();
        for (upstream_name, upstream) in &log.upstreams {
            let split = split(log, upstream, |row| Some(row.ids.group));
            let kinds = kinds(log, &upstream.rows);
            let mut groups: Vec<_> = split.groups().collect();
            groups.sort_by_key(|&(_, requests)| Reverse(requests));
            if groups.len() > MAX_MEMBERS {
                warnings.push(format!(
                    "only the {MAX_MEMBERS} busiest groups of the upstream `{upstream_name}` are \
                     compared: choose others with --where"
                ));
            }
            for &(group, requests) in groups.iter().take(MAX_MEMBERS) {
                let name = &log.groups[group];
                let is_peer = |other: &u16| *other != group && kinds[other] == kinds[&group];
                let rest: Vec<_> = groups.iter().map(|&(other, _)| other).filter(is_peer).collect();
                if rest.is_empty() {
                    warnings.push(format!(
                        "`{name}` is not compared: no other group of the upstream \
                         `{upstream_name}` serves its model"
                    ));
                    continue;
                }
                let sides = [rest, vec![group]].map(|groups| split.side(groups));
                members.push(Self {
                    name: (!name.is_empty()).then(|| name.clone()),
                    upstream: upstream_name.clone(),
                    requests,
                    comparison: Comparison::new(sides, threshold).hiding_loads(upstream.is_partial),
                });
            }
        }
        members.sort_by(|a, b| a.comparison.by_worry(&b.comparison));
        members
    }
}

/// For each group, the kind of replica that it ran on. One that ran on several gets the first.
fn kinds(log: &Log, rows: &[Row]) -> BTreeMap<u16, usize> {
    let kinds = Kind::all(rows, &log.profiles).into_iter().enumerate();
    let of_instance: BTreeMap<_, _> =
        kinds.flat_map(|(kind, it)| it.instances.into_iter().map(move |it| (it, kind))).collect();
    let mut of_group = BTreeMap::new();
    for run in rows.chunk_by(|a, b| (a.ids.instance, a.ids.group) == (b.ids.instance, b.ids.group))
    {
        let kind = of_instance[&run[0].ids.instance];
        let first = of_group.entry(run[0].ids.group).or_insert(kind);
        *first = kind.min(*first);
    }
    of_group
}

fn split<'a>(
    log: &'a Log,
    upstream: &'a UpstreamLog,
    group_of: impl Fn(&Row) -> Option<u16> + 'a,
) -> Split<'a> {
    Split::new(&upstream.rows, &upstream.others, log.profiles.values(), group_of)
}

/// Each takes about a twentieth of a second.
const MAX_MEMBERS: usize = 1000;

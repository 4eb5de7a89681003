//! Reads logs into rows, for the commands that need every request at hand.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Mutex;

use super::names::{self, Digest, Memo, Names, Terms, lock};
use super::query::{Judgement, Query};
use super::scan::fingerprint;
use super::{Collector, Error};
use crate::analysis::row::{
    ClassCriteria, Log, Micros, NameIds, Profile, Row, UpstreamLog, by_instance,
};
use crate::meter::record::{ObjectivesSeconds, Outcome, Record, ServerFacts};

pub fn read(paths: &[PathBuf], query: &Query) -> Result<Log, Error> {
    let (names, gathered) = (Mutex::new(Names::new()), Mutex::new(Gathered::default()));
    let collector = |_| RowCollector {
        query,
        names: &names,
        shared: &gathered,
        own: Gathered::default(),
        memo: Memo::new(),
        digest: Digest::default(),
    };
    let mut collectors: Vec<_> = (0..super::thread_count()).map(collector).collect();
    let census = super::collect(paths, query, &mut collectors)?;
    let (mut names, mut gathered) = (lock(&names), lock(&gathered));
    let mut selection = census.selection(query);

    // The threads numbered the names as they met them, which must not show in a report.
    let instances = names.instances.sort();
    let (classes, groups) = (names.classes.sort(), names.groups.sort());
    let profiles = names.profiles.sort();
    let renumbered = |ids: NameIds| NameIds {
        instance: instances[usize::from(ids.instance)],
        class: classes[usize::from(ids.class)],
        group: groups[usize::from(ids.group)],
        profile: profiles[usize::from(ids.profile)],
    };
    let criteria = names.criteria();

    let mut upstreams = BTreeMap::new();
    let mut copies = 0;
    for (number, upstream) in std::mem::take(&mut gathered.upstreams) {
        let records = upstream.rows.len();
        let mut rows = distinct(upstream.rows);
        copies += (records - rows.len()) as u64;
        rows.retain(|(row, _)| selection.admits(number, row.arrival));
        rows.iter_mut().for_each(|(row, _)| row.ids = renumbered(row.ids));
        rows.sort_unstable_by_key(|(row, fingerprint)| {
            (row.ids.instance, !row.is_judged(), row.arrival, *fingerprint)
        });
        let promises = upstream.promises.0.into_iter();
        let engines = upstream.engines.0.into_iter();
        let mut log = UpstreamLog {
            rows: rows.into_iter().map(|(row, _)| row).collect(),
            promised: promised(&criteria, promises.map(|(id, it)| (classes[usize::from(id)], it))),
            engines: engines.map(|(id, (_, facts))| (instances[usize::from(id)], facts)).collect(),
            is_partial: false,
            others: Vec::new(),
        };
        let name = &names.upstreams[number];
        gathered.add_others(&mut log, |instance| {
            replica(&mut Digest::default(), name, &names.instances[instance])
        });
        if !log.rows.is_empty() {
            upstreams.insert(name.clone(), log);
        }
    }
    if upstreams.is_empty() {
        return Err(selection.empty("--since, --until and --warm-up leave", query));
    }
    let warnings = census.warnings(query, &selection).into_iter().chain(names.warnings()).collect();
    let Names { instances, groups, profiles, .. } = std::mem::replace(&mut *names, Names::new());
    let (input, filter) = (census.summary(query, copies), query.conditions());
    Ok(Log { upstreams, classes: criteria, instances, groups, profiles, input, warnings, filter })
}

/// Sorts rows by arrival, and leaves out the copies.
fn distinct(mut rows: Vec<(Row, u64)>) -> Vec<(Row, u64)> {
    rows.sort_unstable_by_key(|(row, fingerprint)| (row.arrival, *fingerprint));
    rows.dedup_by_key(|(row, fingerprint)| (row.arrival, *fingerprint));
    rows
}

/// For each of the criteria, the newest terms of the class of that name.
fn promised(
    criteria: &[ClassCriteria],
    logged: impl Iterator<Item = (u16, (Micros, ObjectivesSeconds))>,
) -> Vec<ClassCriteria> {
    let mut logged: Vec<_> = logged.collect();
    logged.sort_by_key(|&(class, (time, _))| (time, class));
    let newest: BTreeMap<_, _> = (logged.into_iter())
        .map(|(class, (_, stated))| {
            let class = &criteria[usize::from(class)];
            let objectives = class.objectives.or(Some(stated.into()));
            (&class.name, ClassCriteria { objectives, ..class.clone() })
        })
        .collect();
    criteria.iter().map(|class| newest.get(&class.name).unwrap_or(class).clone()).collect()
}

/// Stands for an upstream's instance, without putting the name of another's into a table.
fn replica(digest: &mut Digest, upstream: &str, instance: &str) -> u128 {
    digest.of((upstream, instance))
}

struct RowCollector<'a> {
    query: &'a Query,
    names: &'a Mutex<Names>,
    shared: &'a Mutex<Gathered>,
    /// What the present block has brought.
    own: Gathered,
    memo: Memo<(u16, NameIds)>,
    digest: Digest,
}

impl Collector for RowCollector<'_> {
    fn keep(&mut self, record: &Record, judgement: &Judgement<'_>) {
        let terms = Terms::new(judgement.class, judgement.target, judgement.objectives);
        let Record { upstream, instance, model, slo, labels, engine_version, .. } = record;
        let key = (upstream, instance, model, slo, labels, engine_version, terms);
        let (number, ids) = self.memo.get(key, || {
            let tables = &mut *lock(self.names);
            let ids = NameIds {
                instance: names::number(&mut tables.instances, instance.as_deref()),
                class: tables.class(terms),
                group: names::number(&mut tables.groups, self.query.group(record)),
                profile: tables.profiles.number(record.into(), Profile::default),
            };
            (names::number(&mut tables.upstreams, Some(upstream)), ids)
        });
        let row = Row::new(record, judgement.verdict, ids);
        let upstream = self.own.upstreams.entry(number).or_default();
        upstream.rows.push((row, fingerprint(record, &mut self.digest)));
        if let Some(objectives) = record.objectives_seconds {
            upstream.promises.add(ids.class, (row.arrival, objectives));
        }
        let facts = ServerFacts {
            engine: record.engine.clone(),
            engine_version: engine_version.clone(),
            slots: record.slots,
            kv_tokens: record.kv_tokens,
        };
        if facts != ServerFacts::default() {
            upstream.engines.add(ids.instance, (row.arrival, facts));
        }
    }

    fn leave_out(&mut self, record: &Record) {
        // A request that was refused for a misspelt model was no load.
        if record.outcome == Outcome::ClientError {
            return;
        }
        let instance = record.instance.as_deref().unwrap_or_default();
        let replica = replica(&mut self.digest, &record.upstream, instance);
        let others = self.own.others.entry(replica).or_default();
        *others.counts.entry(period(record.time.into())).or_default() += 1;
        if self.query.keeps_others {
            let row = Row::new(record, record.verdict, NameIds::default());
            others.rows.push((row, fingerprint(record, &mut self.digest)));
        }
    }

    fn end_block(&mut self) -> Result<(), Error> {
        lock(self.shared).merge(std::mem::take(&mut self.own));
        Ok(())
    }
}

/// Each row has its record's fingerprint beside it.
#[derive(Default)]
struct Gathered {
    upstreams: BTreeMap<u16, Upstream>,
    /// What the filter left out, by [`replica`].
    others: HashMap<u128, Others>,
}

#[derive(Default)]
struct Upstream {
    rows: Vec<(Row, u64)>,
    /// By class.
    promises: Newest<ObjectivesSeconds>,
    /// By instance.
    engines: Newest<ServerFacts>,
}

#[derive(Default)]
struct Others {
    /// By [`period`].
    counts: BTreeMap<i64, usize>,
    rows: Vec<(Row, u64)>,
}

impl Gathered {
    fn merge(&mut self, other: Self) {
        for (number, new) in other.upstreams {
            let own = self.upstreams.entry(number).or_default();
            own.rows.extend(new.rows);
            new.promises.0.into_iter().for_each(|(class, it)| own.promises.add(class, it));
            new.engines.0.into_iter().for_each(|(instance, it)| own.engines.add(instance, it));
        }
        for (replica, new) in other.others {
            let own = self.others.entry(replica).or_default();
            own.rows.extend(new.rows);
            new.counts
                .into_iter()
                .for_each(|(at, count)| *own.counts.entry(at).or_default() += count);
        }
    }

    /// Tells an upstream what else its replicas served meanwhile.
    fn add_others(&mut self, log: &mut UpstreamLog, replica: impl Fn(u16) -> u128) {
        for rows in by_instance(&log.rows) {
            let instance = rows[0].ids.instance;
            let Some(others) = self.others.remove(&replica(instance)) else { continue };
            let (first, last) = (rows.iter())
                .fold((rows[0].arrival, rows[0].end()), |span, row| {
                    (span.0.min(row.arrival), span.1.max(row.end()))
                });
            let meanwhile = others.counts.range(period(first)..=period(last));
            log.is_partial |= meanwhile.map(|(_, count)| count).sum::<usize>() * 100 >= rows.len();
            let others = distinct(others.rows).into_iter().map(|(row, _)| row);
            let others = others.filter(|row| row.end() >= first && row.arrival <= last);
            log.others.extend(others.map(|mut row| {
                row.ids.instance = instance;
                row
            }));
        }
    }
}

/// The value that was logged last, for each number.
#[derive(Default)]
struct Newest<T>(BTreeMap<u16, (Micros, T)>);

impl<T> Newest<T> {
    fn add(&mut self, number: u16, logged: (Micros, T)) {
        if self.0.get(&number).is_none_or(|(time, _)| *time < logged.0) {
            self.0.insert(number, logged);
        }
    }
}

/// Others' requests are counted by the ten minutes, so that a month of them takes little memory.
fn period(time: Micros) -> i64 {
    time.0 / 600_000_000
}

//! Reads request logs into sorted rows. It drops the requests outside the interval, and judges the
//! others again if asked to.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Serialize;

use super::args::{CommonArgs, GroupBy};
use super::arrivals::Arrivals;
use super::forecast::LoggedObjectives;
use super::names::{MAX_NAMES, NameTable, OTHER};
use super::source;
use crate::analysis::capacity::{ClassCriteria, Micros, NameIds, Row};
use crate::base::text;
use crate::meter::record::Record;
use crate::meter::slo::{Class, Classes};

/// This holds the requests of all the logs, ready for analysis.
pub struct LoadedLogs {
    /// Each upstream has at least one row. Its rows are sorted by instance, then with the judged
    /// ones first, then by arrival.
    pub upstreams: BTreeMap<String, Vec<Row>>,
    /// Indexed by [`NameIds::class`].
    pub classes: Vec<ClassCriteria>,
    pub objectives: LoggedObjectives,
    /// Indexed by [`NameIds::group`]. Requests that have no value share the empty name.
    pub groups: NameTable,
    pub input: InputSummary,
    pub warnings: Vec<String>,
}

/// This summary says which files were read and how much they held.
#[derive(Debug, Default, Serialize)]
pub struct InputSummary {
    pub files: Vec<String>,
    /// Every record that was read, even outside the interval.
    pub records: u64,
    pub unreadable_lines: u64,
}

impl LoadedLogs {
    /// Reads the logs. If `classes` is given, every request is judged again.
    pub fn read(
        paths: &[PathBuf],
        by: Option<&GroupBy>,
        args: &CommonArgs,
        classes: Option<&Classes>,
    ) -> Result<Self, String> {
        let mut reader = Reader { by, args, classes, collected: Collected::default() };
        for path in paths {
            reader.read_file(path)?;
        }
        reader.finish()
    }
}

/// A reader turns records into rows, one file after another.
struct Reader<'a> {
    by: Option<&'a GroupBy>,
    args: &'a CommonArgs,
    classes: Option<&'a Classes>,
    collected: Collected,
}

/// This is what a reader has gathered so far.
#[derive(Default)]
struct Collected {
    input: InputSummary,
    /// Indexed by the number in `upstreams`.
    rows: Vec<Vec<Row>>,
    upstreams: NameTable,
    instances: NameTable,
    groups: NameTable,
    /// A class whose target was changed while the log was written is here once for each target.
    classes: NameTable,
    criteria: Vec<ClassCriteria>,
    objectives: LoggedObjectives,
    /// Every record's arrival, even outside the interval.
    arrivals: Arrivals,
    /// How many requests were left out for being far in time from the others, and one's arrival.
    strays: Option<(u64, Micros)>,
    latest_version: u32,
    /// This and the next two are for messages, and each holds up to [`MAX_NAMED`] items.
    unreadable: Vec<String>,
    unknown_classes: BTreeSet<Arc<str>>,
    labels: BTreeSet<Arc<str>>,
    /// Whether any record has the label that `--by` names.
    has_group_label: bool,
    /// What to say of each file with no record. An idle pod's log is one, so it is only a warning.
    idle_files: Vec<String>,
    lines_of_idle_files: u64,
}

impl<'a> Reader<'a> {
    fn read_file(&mut self, path: &Path) -> Result<(), String> {
        let name = source::name(path);
        let records_before = self.collected.input.records;
        let lines_before = self.collected.input.unreadable_lines;
        let named_before = self.collected.unreadable.len();
        let mut first_unreadable = None;
        source::read(path, |number, line| match line {
            Ok(record) => self.add_record(&record),
            Err(reason) => {
                self.collected.input.unreadable_lines += 1;
                if self.collected.unreadable.len() < MAX_NAMED {
                    self.collected.unreadable.push(format!("{name}, line {number}: {reason}"));
                }
                if first_unreadable.is_none() {
                    first_unreadable = Some(format!("line {number}: {reason}"));
                }
            }
        })
        .map_err(|error| format!("cannot read {name}: {error}"))?;

        if self.collected.input.records == records_before {
            self.collected.unreadable.truncate(named_before);
            let found = first_unreadable.as_deref().unwrap_or("it is empty");
            self.collected.idle_files.push(format!("{name} has no request record ({found})"));
            self.collected.lines_of_idle_files +=
                self.collected.input.unreadable_lines - lines_before;
        }
        self.collected.input.files.push(name);
        Ok(())
    }

    fn add_record(&mut self, record: &Record) {
        self.collected.count_record(record, self.by);
        // Drop the record now if it is already known to lie outside, so that a short interval of a
        // long log needs little memory. `finish` applies the bounds that count back from the end.
        if !self.is_within(record.time.into(), None) {
            return;
        }
        let class = self.class_of(record);
        let verdict = class.map_or(record.verdict, |class| class.objectives.judge_again(record));
        let criteria = self.collected.criteria(record, class);
        self.collected.objectives.note(criteria, record);
        let group = self.by.and_then(|key| key.value(record));
        let ids = NameIds {
            instance: self
                .collected
                .instances
                .number(record.instance.as_deref().unwrap_or_default()),
            class: criteria,
            group: self.collected.groups.number(group.unwrap_or_default()),
            profile: 0,
        };
        let upstream = usize::from(self.collected.upstreams.number(&record.upstream));
        if upstream == self.collected.rows.len() {
            self.collected.rows.push(Vec::new());
        }
        self.collected.rows[upstream].push(Row::new(record, verdict, ids));
    }

    /// The class to judge a record by, if it is judged again. As in the proxy, the default class
    /// takes the requests that belong to no other.
    fn class_of(&mut self, record: &Record) -> Option<&'a Class> {
        let classes = self.classes?;
        if let Some(name) = &record.slo {
            if let Some(class) = classes.named(name) {
                return Some(class);
            }
            if self.collected.unknown_classes.len() < MAX_NAMED {
                self.collected.unknown_classes.insert(name.clone());
            }
        }
        classes.named(Class::DEFAULT_NAME).map(|class| &**class)
    }

    fn is_within(&self, arrival: Micros, last_arrival: Option<Micros>) -> bool {
        let [since, until] =
            [self.args.since, self.args.until].map(|bound| bound?.resolve(last_arrival));
        since.is_none_or(|since| arrival >= since) && until.is_none_or(|until| arrival < until)
    }

    fn finish(mut self) -> Result<LoadedLogs, String> {
        let Some(usual) = self.collected.arrivals.usual() else {
            return Err(no_record_error(&self.collected.idle_files));
        };
        self.collected.check_label(self.by)?;
        self.collected.drop_strays(&usual);
        let (first, last) = usual.into_inner();
        let instance_ranks = self.collected.instances.ranks();
        let mut upstreams = BTreeMap::new();
        for (mut rows, name) in
            take(&mut self.collected.rows).into_iter().zip(self.collected.upstreams.iter())
        {
            rows.retain(|row| self.is_within(row.arrival, Some(last)));
            let start = rows.iter().map(|row| row.arrival).min();
            if let Some((start, warm_up)) = start.zip(self.args.warm_up) {
                rows.retain(|row| row.arrival >= start.plus(warm_up.as_secs_f64()));
            }
            // Sort by the instance's name, not its number, and break ties, so that the order of the
            // lines does not change the report.
            rows.sort_unstable_by_key(|row| {
                let tie_break = (row.elapsed.to_bits(), row.verdict, row.ids);
                let instance = instance_ranks[usize::from(row.ids.instance)];
                (instance, !row.is_judged(), row.arrival, tie_break)
            });
            if !rows.is_empty() {
                upstreams.insert(name.to_owned(), rows);
            }
        }
        if upstreams.is_empty() {
            return Err(format!(
                "--since, --until and --warm-up leave no request: the logged ones arrived from \
                 {:.0} to {:.0}",
                first.timestamp(),
                last.timestamp()
            ));
        }
        let warnings = self.collected.warnings(&upstreams);
        let Collected { criteria: classes, objectives, groups, input, .. } = self.collected;
        Ok(LoadedLogs { upstreams, classes, objectives, groups, input, warnings })
    }
}

impl Collected {
    fn count_record(&mut self, record: &Record, by: Option<&GroupBy>) {
        self.arrivals.add(record.time.into());
        self.input.records += 1;
        self.latest_version = self.latest_version.max(record.v);
        if let Some(GroupBy::Label(label)) = by
            && let Some(labels) = &record.labels
            && !self.has_group_label
        {
            self.has_group_label = labels.contains_key(&**label);
            self.labels.extend(labels.keys().take(MAX_NAMED - self.labels.len()).cloned());
        }
    }

    /// Drops the rows outside `usual`, unless the interval was chosen to hold only those.
    fn drop_strays(&mut self, usual: &RangeInclusive<Micros>) {
        let is_usual = |row: &Row| usual.contains(&row.arrival);
        let mut strays = self.rows.iter().flatten().filter(|row| !is_usual(row));
        if let Some(example) = strays.next()
            && self.rows.iter().flatten().any(is_usual)
        {
            self.strays = Some((1 + strays.count() as u64, example.arrival));
            self.rows.iter_mut().for_each(|rows| rows.retain(is_usual));
        }
    }

    /// The index of the record's class in `self.criteria`, to which a new class is added.
    fn criteria(&mut self, record: &Record, judged_by: Option<&Class>) -> u16 {
        let (name, target) = match judged_by {
            Some(class) => (&*class.name, class.target),
            None => (
                record.slo.as_deref().unwrap_or(Class::DEFAULT_NAME),
                (record.slo_target.filter(|&target| target > 0.0 && target < 1.0))
                    .unwrap_or(Class::DEFAULT_TARGET),
            ),
        };
        let number = self.classes.number(&format!("{name} {:x}", target.to_bits()));
        if usize::from(number) == self.criteria.len() {
            let objectives = judged_by.map(|class| class.objectives);
            self.criteria.push(ClassCriteria { name: name.into(), target, objectives });
        }
        number
    }

    fn check_label(&self, by: Option<&GroupBy>) -> Result<(), String> {
        let Some(GroupBy::Label(label)) = by.filter(|_| !self.has_group_label) else {
            return Ok(());
        };
        let keys: Vec<_> = ["model", "slo", "instance"]
            .into_iter()
            .chain(self.labels.iter().map(|name| &**name))
            .collect();
        Err(format!("no request has the label `{label}`: --by takes one of {}", keys.join(", ")))
    }

    fn warnings(&self, upstreams: &BTreeMap<String, Vec<Row>>) -> Vec<String> {
        let mut warnings: Vec<_> =
            self.unreadable.iter().map(|line| format!("skipped {line}")).collect();
        let more =
            self.input.unreadable_lines - self.lines_of_idle_files - self.unreadable.len() as u64;
        if more > 0 {
            warnings.push(format!("more unreadable lines were skipped: {}", text::count(more)));
        }
        warnings.extend(self.idle_files.iter().cloned());
        if let Some((count, example)) = self.strays {
            warnings.push(format!(
                "records left out for being far in time from all the others: {}, such as one of \
                 {:.0}. Was a clock not set?",
                text::count(count),
                example.timestamp()
            ));
        }
        if self.latest_version > Record::VERSION {
            warnings.push(format!(
                "a later tokentap wrote records of version {}; this one reads them as version {}",
                self.latest_version,
                Record::VERSION
            ));
        }
        warnings.extend(self.unknown_classes.iter().map(|name| {
            format!("no objectives were given for the class `{name}`, so those of `default` apply")
        }));
        let pairs = upstreams.values().flat_map(|rows| rows.windows(2));
        let copies = pairs.filter(|pair| pair[0] == pair[1]).count();
        if copies > 0 {
            warnings.push(format!(
                "records that repeat another: {}. Each is counted, so logs that overlap overstate \
                 every rate",
                text::count(copies as u64)
            ));
        }
        for (names, kind) in [
            (&self.upstreams, "upstreams"),
            (&self.instances, "instances"),
            (&self.classes, "classes"),
            (&self.groups, "groups"),
        ] {
            if names.has_overflowed {
                let limit = text::count(MAX_NAMES as u64);
                warnings.push(format!("{kind} after the first {limit} count as one, `{OTHER}`"));
            }
        }
        warnings
    }
}

fn no_record_error(files: &[String]) -> String {
    let named = files[..files.len().min(MAX_NAMED)].join("; ");
    format!("{named}: give logs that `tokentap --request-log` has written a request to")
}

/// Messages name at most this many lines, files, classes or labels.
const MAX_NAMED: usize = 20;

//! What was seen while reading, from which come the warnings and the errors.
//!
//! With a filter, the output may go to a customer. Only an error then tells of what was left out.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::blocks::DAMAGED;
use super::query::{Doubt, Judgement, Key, Query, class_name};
use super::selection::{Arrivals, Selection};
use super::{Error, name};
use crate::analysis::row::InputSummary;
use crate::base::text;
use crate::meter::record::Record;

#[derive(Default)]
pub struct Census {
    files: BTreeMap<usize, FileNotes>,
    /// Filled in once all is read.
    file_names: Vec<String>,
    /// The records that match, and those of them that may be in the interval.
    matching: Arrivals,
    within: Arrivals,
    latest_version: u32,
    /// The labels of all records, until one matches and has the label of `--by`.
    labels: Sample,
    has_group: bool,
    /// For each condition, its key's values in all records until one matches, and then only the
    /// values that it gives.
    values: Vec<Sample>,
    unknown_classes: Sample,
    without_objectives: u64,
}

#[derive(Default)]
struct FileNotes {
    matching: u64,
    left_out: u64,
    unreadable: u64,
    ends_early: bool,
    /// The first few, by line.
    reasons: Vec<(u64, String)>,
}

impl Census {
    pub fn new(query: &Query) -> Self {
        Self { values: vec![Sample::default(); query.filter.len()], ..Self::default() }
    }

    pub fn add_unreadable(&mut self, file: usize, line: u64, reason: &str) {
        let notes = self.files.entry(file).or_default();
        notes.unreadable += 1;
        notes.ends_early |= reason == DAMAGED;
        if notes.reasons.len() < MAX_NAMED {
            notes.reasons.push((line, reason.into()));
        }
    }

    pub fn add_left_out(&mut self, file: usize, record: &Record, query: &Query) {
        self.files.entry(file).or_default().left_out += 1;
        let may_fail = self.matching.is_empty();
        if may_fail {
            self.add_labels(record);
        }
        for (condition, values) in query.filter.iter().zip(&mut self.values) {
            let was_given = condition.holds_for(record);
            if may_fail || was_given {
                values.add(condition.value(record), was_given);
            }
        }
    }

    pub fn add_match(&mut self, file: usize, record: &Record, query: &Query) {
        self.files.entry(file).or_default().matching += 1;
        self.matching.add(record.time.into());
        self.latest_version = self.latest_version.max(record.v);
        for (condition, values) in query.filter.iter().zip(&mut self.values) {
            values.add(condition.value(record), true);
        }
        if let (Some(Key::Label(label)), false) = (&query.by, self.has_group) {
            self.has_group = record.labels.as_ref().is_some_and(|it| it.contains_key(&**label));
            self.add_labels(record);
        }
    }

    pub fn add_judged(&mut self, record: &Record, judgement: &Judgement<'_>) {
        self.within.add(record.time.into());
        match judgement.doubt {
            Some(Doubt::UnknownClass) => self.unknown_classes.add(class_name(record), false),
            Some(Doubt::UnknownObjectives) => self.without_objectives += 1,
            None => {}
        }
    }

    fn add_labels(&mut self, record: &Record) {
        record.labels.iter().flatten().for_each(|(label, _)| self.labels.add(label, false));
    }

    pub fn merge(&mut self, other: Self) {
        for (file, other) in other.files {
            let notes = self.files.entry(file).or_default();
            notes.matching += other.matching;
            notes.left_out += other.left_out;
            notes.unreadable += other.unreadable;
            notes.ends_early |= other.ends_early;
            notes.reasons.extend(other.reasons);
            notes.reasons.sort_by_key(|&(line, _)| line);
            notes.reasons.truncate(MAX_NAMED);
        }
        self.matching.merge(other.matching);
        self.within.merge(other.within);
        self.latest_version = self.latest_version.max(other.latest_version);
        self.labels.0.extend(other.labels.0);
        self.has_group |= other.has_group;
        self.values.iter_mut().zip(other.values).for_each(|(own, other)| own.0.extend(other.0));
        self.unknown_classes.0.extend(other.unknown_classes.0);
        self.without_objectives += other.without_objectives;
    }

    /// Fails unless some record matches, and has the key that they are grouped by.
    pub fn check(&mut self, paths: &[&Path], query: &Query) -> Result<(), Error> {
        self.file_names = paths.iter().map(|path| name(path)).collect();
        (0..paths.len()).for_each(|file| _ = self.files.entry(file).or_default());
        if self.files.values().all(FileNotes::is_idle) {
            let files: Vec<_> = self.idle_files().take(MAX_NAMED).collect();
            return Err(Error::NoRecord(files.join("; ")));
        }
        if self.matching.is_empty() {
            return Err(self.no_match(query));
        }
        match &query.by {
            Some(Key::Label(label)) if !self.has_group => Err(self.unknown_key("--by", label)),
            _ => Ok(()),
        }
    }

    fn no_match(&self, query: &Query) -> Error {
        let mut conditions: Vec<_> = query.filter.iter().zip(&self.values).collect();
        for (condition, _) in &conditions {
            if let Key::Label(label) = &condition.key
                && !self.labels.0.contains(label)
            {
                return self.unknown_key("--where", label);
            }
        }
        // If each condition is met by some record, they fail only together.
        let never_met = (conditions.iter())
            .find(|(condition, values)| !condition.values.iter().any(|it| values.0.contains(it)));
        if let Some(&only) = never_met {
            conditions = vec![only];
        }
        let wanted: Vec<_> = conditions.iter().map(|(it, _)| format!("`{it}`")).collect();
        let existing: Vec<_> = (conditions.iter())
            .map(|(it, values)| format!("{} is one of {}", it.key, values.nearest(&it.values[0])))
            .collect();
        Error::NoMatch { wanted: wanted.join(" and "), existing: existing.join("; ") }
    }

    fn unknown_key(&self, flag: &'static str, label: &str) -> Error {
        let built_in = Key::BUILT_IN.map(|key| key.to_string());
        let keys: Vec<_> = built_in.iter().chain(&self.labels.0).take(MAX_NAMED).cloned().collect();
        Error::UnknownKey { flag, label: label.into(), keys: keys.join(", ") }
    }

    pub fn selection(&self, query: &Query) -> Selection {
        Selection::new(&self.matching, &self.within, query)
    }

    /// `copies` is the number of records that repeated another.
    pub fn summary(&self, query: &Query, copies: u64) -> InputSummary {
        let files = self.file_names.iter().zip(self.files.values());
        let files = files.filter(|(_, notes)| query.filter.is_empty() || notes.matching > 0);
        InputSummary {
            files: files.map(|(name, _)| name.clone()).collect(),
            records: self.files.values().map(|notes| notes.matching).sum(),
            repeated_records: copies,
            unreadable_lines: self.files.values().map(|notes| notes.unreadable).sum(),
        }
    }

    pub fn warnings(&self, query: &Query, selection: &Selection) -> Vec<String> {
        if !query.filter.is_empty() {
            return self.discreet_warnings(query, selection);
        }
        [self.file_warnings(), query.doubts.clone(), self.record_warnings(selection)].concat()
    }

    fn record_warnings(&self, selection: &Selection) -> Vec<String> {
        let mut warnings = Vec::new();
        if let Some((count, example)) = selection.strays {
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
        warnings.extend(self.unknown_classes.0.iter().take(MAX_NAMED).map(|name| {
            format!("no objectives were given for the class `{name}`, so those of `default` apply")
        }));
        if self.without_objectives > 0 {
            warnings.push(format!(
                "records that do not state their objectives: {}. Where neither a flag nor the \
                 logged verdict tells one, that of mlperf-server stands in",
                text::count(self.without_objectives)
            ));
        }
        warnings
    }

    fn file_warnings(&self) -> Vec<String> {
        let files = self.file_names.iter().zip(self.files.values());
        let files = files.filter(|(_, notes)| !notes.is_idle());
        let named = files.clone().flat_map(|(name, notes)| {
            notes
                .reasons
                .iter()
                .map(move |(line, why)| format!("skipped {name}, line {line}: {why}"))
        });
        let mut warnings: Vec<_> = named.take(MAX_NAMED).collect();
        let more =
            files.clone().map(|(_, notes)| notes.unreadable).sum::<u64>() - warnings.len() as u64;
        if more > 0 {
            warnings.push(format!("more unreadable lines were skipped: {}", text::count(more)));
        }
        // A damaged end may have cost most of a file, so it is named even after many other lines.
        let damaged = files.filter(|(_, notes)| notes.ends_early && more > 0);
        warnings
            .extend(damaged.map(|(name, _)| format!("{name} ends early, so requests are missing")));
        warnings.extend(self.idle_files());
        warnings
    }

    /// The name of a file or a class, or the reason why a line is unreadable, may give away another
    /// customer. So these warnings only count.
    pub fn discreet_warnings(&self, query: &Query, selection: &Selection) -> Vec<String> {
        let damaged = self.files.values().filter(|notes| notes.ends_early).count();
        let counts = [
            ("logs that end early, so that requests are missing", damaged as u64),
            ("unreadable lines", self.files.values().map(|notes| notes.unreadable).sum()),
            ("files with no request record", self.idle_files().count() as u64),
            ("doubtful objectives", query.doubts.len() as u64),
        ];
        let counts = counts
            .into_iter()
            .filter(|&(_, count)| count > 0)
            .map(|(what, count)| format!("{what}: {}", text::count(count)));
        let unmet = query.filter.iter().zip(&self.values).flat_map(|(condition, values)| {
            let unmet = condition.values.iter().filter(|&value| !values.0.contains(value));
            unmet.map(|value| format!("no request has `{}={value}`", condition.key))
        });
        counts.chain(unmet).chain(self.record_warnings(selection)).collect()
    }

    /// An idle pod's log has no record, so that is only a warning.
    fn idle_files(&self) -> impl Iterator<Item = String> {
        let files = self.file_names.iter().zip(self.files.values());
        files.filter(|(_, notes)| notes.is_idle()).map(|(name, notes)| {
            match notes.reasons.first() {
                Some((line, reason)) => {
                    format!("{name} has no request record (line {line}: {reason})")
                }
                None => format!("{name} has no request record (it is empty)"),
            }
        })
    }
}

impl FileNotes {
    fn is_idle(&self) -> bool {
        self.matching + self.left_out == 0
    }
}

/// Some of the distinct names that were seen.
#[derive(Clone, Default)]
struct Sample(BTreeSet<String>);

impl Sample {
    /// A name that the command line gave is always kept.
    fn add(&mut self, name: &str, was_given: bool) {
        if (was_given || self.0.len() < MAX_SAMPLED) && !self.0.contains(name) {
            self.0.insert(name.into());
        }
    }

    /// Lists the names that are most like `wanted` first.
    fn nearest(&self, wanted: &str) -> String {
        let mut names: Vec<_> = self.0.iter().collect();
        names.sort_by_cached_key(|name| strsim::levenshtein(&text::clipped(name, 256), wanted));
        let mut listed: Vec<_> = (names.iter().take(MAX_NAMED))
            .map(|name| format!("`{}`", text::printable(&text::clipped(name, 256))))
            .collect();
        listed.extend((names.len() > MAX_NAMED).then(|| "and more".into()));
        listed.join(", ")
    }
}

/// Messages name at most this many lines, files, classes, labels or values.
const MAX_NAMED: usize = 20;
const MAX_SAMPLED: usize = 5000;

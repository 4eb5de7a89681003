//! Request logs that have been read into rows.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{Profile, Row, Table};
use crate::meter::record::ServerFacts;
use crate::meter::slo::Objectives;

/// The chosen requests of some logs, each once. Every table is numbered in the order of its names.
pub struct Log {
    /// Each has at least one row.
    pub upstreams: BTreeMap<String, UpstreamLog>,
    /// Indexed by `ids.class`. A class whose terms changed is here once for each. Its objectives
    /// are `None` unless its requests were judged again.
    pub classes: Vec<ClassCriteria>,
    pub instances: Table<String>,
    /// Requests that have no value share the empty name.
    pub groups: Table<String>,
    pub profiles: Table<Profile>,
    pub input: InputSummary,
    pub warnings: Vec<String>,
    /// The conditions of `--where`, such as `tenant=a`.
    pub filter: Vec<String>,
}

pub struct UpstreamLog {
    /// Sorted by instance, then with the judged ones first, then by arrival.
    pub rows: Vec<Row>,
    /// Indexed by `ids.class`: the terms that were given, or else those that the class promised
    /// last. A forecast looks ahead, so it goes by these.
    pub promised: Vec<ClassCriteria>,
    /// What each instance logged last about its server, by `ids.instance`.
    pub engines: BTreeMap<u16, ServerFacts>,
    /// Whether `--where` left out load that these replicas bore at the same time.
    pub is_partial: bool,
    /// That load, if it was asked for. Of its ids, only the instance means anything.
    pub others: Vec<Row>,
}

/// What the requests of one class are judged by.
#[derive(Clone, Debug, PartialEq)]
pub struct ClassCriteria {
    pub name: String,
    pub target: f64,
    pub objectives: Option<Objectives>,
}

/// What was read. With `--where`, it covers only the files and the records that match.
#[derive(Debug, Default, Serialize)]
pub struct InputSummary {
    pub files: Vec<String>,
    /// Every record, even a copy or one outside the interval.
    pub records: u64,
    /// The copies within the interval, which were not counted.
    pub repeated_records: u64,
    pub unreadable_lines: u64,
}

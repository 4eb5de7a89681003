//! The series whose labels clients choose.
//!
//! A *group* is the series that share an upstream, a model, an operation and a class. A *label
//! set* is the series of a group that also share the values of the custom labels.
//!
//! Clients must not be able to fill the memory with made-up names. So a new model or label set
//! gets a label only from a 2xx answer, and only while its cap has room. Otherwise it counts as
//! `other`. Idle series expire, which makes room again.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use enum_map::{Enum, EnumMap};
use slab::Slab;
use strum::IntoStaticStr;

use super::histogram::{Exemplars, Observations, RequestIds, nanoseconds};
use super::layout::{Layout, Measure};
use super::scrapers::{Birth, View};
use super::snapshot::{GroupSnapshot, LabelSetSnapshot, Rates};
use super::window::Window;
use crate::config;
use crate::meter::record::{
    FinishReason, Operation, Outcome, Record, Seconds, TokenSource, Verdict,
};

/// The labels that a request asks for. A cap may turn some of them into `other`.
pub struct RequestLabels<'a> {
    pub model: Option<&'a str>,
    pub operation: Operation,
    pub slo: &'a Arc<str>,
    /// A value for each custom label, or `None` where the request lacks its source.
    pub custom: &'a [Option<String>],
    /// Whether the answer was a 2xx. Only then may the request create a new label.
    pub is_accepted: bool,
}

impl RequestLabels<'_> {
    fn group_key(&self, upstream: &Arc<str>, model: Arc<str>) -> GroupKey {
        GroupKey {
            upstream: upstream.clone(),
            model,
            operation: self.operation,
            slo: self.slo.clone(),
        }
    }

    fn label_set_key(&self, group: usize) -> LabelSetKey {
        let values = self.custom.iter().map(|value| value.as_deref().unwrap_or(UNKNOWN).into());
        LabelSetKey { group, values: values.collect() }
    }
}

/// The labels that all series of a group carry.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GroupKey {
    pub upstream: Arc<str>,
    pub model: Arc<str>,
    pub operation: Operation,
    pub slo: Arc<str>,
}

/// The series of a group that have no custom labels.
pub(super) struct Group {
    totals: GroupTotals,
    /// One for each configured window.
    windows: Vec<Window<WindowCounter>>,
    /// A histogram of what only some servers tell begins with its first observation.
    optional_births: EnumMap<Measure, Birth>,
}

impl Group {
    fn new(layout: &Layout) -> Self {
        let windows = layout.windows.iter().map(|window| Window::new(window.length)).collect();
        Self { totals: GroupTotals::default(), windows, optional_births: EnumMap::default() }
    }

    /// Adds `amount` to a counter in every window.
    pub(super) fn add(&mut self, now: Duration, counter: WindowCounter, amount: u64) {
        for window in &mut self.windows {
            window.add(now, counter, amount);
        }
    }

    pub(super) fn observe(&mut self, measure: Measure, value: u64, layout: &Layout) {
        self.totals.observations[measure].observe(measure, value, layout);
    }

    pub(super) fn take_gaps(&mut self, gaps: &mut Observations) {
        self.totals.observations[Measure::ChunkGap].take_from(gaps);
    }

    /// Counts the parts of a record that have no custom labels and no window.
    pub(super) fn count_record(&mut self, record: &Record, layout: &Layout) {
        if let Some(source) = record.input_tokens_source {
            self.totals.input_sources[source] += 1;
        }
        if let Some(source) = record.output_tokens_source {
            self.totals.output_sources[source] += 1;
        }
        if let Some(reason) = record.finish_reason {
            self.totals.finish_reasons[reason] += 1;
        }

        let time = |time: Option<Seconds>| time.map(|Seconds(time)| nanoseconds(time));
        let if_completed =
            |value: Option<u64>| value.filter(|_| record.outcome == Outcome::Completed);
        let tpot = (Measure::Tpot, if_completed(time(record.tpot_seconds)));
        let duration = (Measure::Duration, if_completed(time(record.duration_seconds)));
        for (measure, value) in [
            tpot,
            duration,
            (Measure::InputTokens, if_completed(record.input_tokens)),
            (Measure::OutputTokens, if_completed(record.output_tokens)),
            (Measure::ServerQueue, time(record.queue_seconds)),
            (Measure::ServerPrefill, time(record.prefill_seconds)),
        ] {
            if let Some(value) = value {
                self.observe(measure, value, layout);
            }
        }

        // Even TTFT gets its exemplar only now, when the request has all its ids and a line in the
        // log for the exemplar to lead to.
        let Some(request) = RequestIds::of(record) else { return };
        for (measure, value) in [(Measure::Ttft, time(record.ttft_seconds)), tpot, duration] {
            if let Some(value) = value {
                self.totals.exemplars[measure].observe(layout.edges(measure), value, &request);
            }
        }
    }

    fn snapshot(&mut self, key: &Arc<GroupKey>, is_new: bool, view: View) -> GroupSnapshot {
        let mut totals = if is_new { GroupTotals::default() } else { self.totals.clone() };
        let mut has_series = EnumMap::from_fn(|measure: Measure| !measure.is_optional());
        for (measure, birth) in &mut self.optional_births {
            if measure.is_optional() && self.totals.observations[measure].classic().count() > 0 {
                has_series[measure] = true;
                if birth.is_new(view) {
                    totals.observations[measure] = Observations::default();
                }
            }
        }
        let rates = self.windows.iter().map(|window| Rates::from(window.rates(view.now)));
        GroupSnapshot { key: key.clone(), totals, has_series, rates: rates.collect() }
    }
}

#[derive(Clone, Debug, Default)]
pub struct GroupTotals {
    pub observations: EnumMap<Measure, Observations>,
    pub exemplars: EnumMap<Measure, Exemplars>,
    /// Requests by who counted their input tokens.
    pub input_sources: EnumMap<TokenSource, u64>,
    /// Requests by who counted their output tokens.
    pub output_sources: EnumMap<TokenSource, u64>,
    pub finish_reasons: EnumMap<FinishReason, u64>,
}

#[derive(Clone, Copy, Enum)]
pub enum WindowCounter {
    Completed,
    InputTokens,
    OutputTokens,
    Good,
    GoodTokens,
    Missed,
}

#[derive(PartialEq, Eq, Hash)]
struct LabelSetKey {
    group: usize,
    values: Arc<[String]>,
}

/// The only series that carry the custom labels.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    pub outcomes: EnumMap<Outcome, u64>,
    pub verdicts: EnumMap<Verdict, u64>,
    pub input_tokens: u64,
    pub cached_input_tokens: u64,
    pub output_tokens: u64,
    pub reasoning_tokens: u64,
    pub good_output_tokens: u64,
    /// The time that requests have been open, added up.
    pub occupancy: Duration,
    /// By how much `output_tokens` is too high, because a final count was below a running one.
    overcounted_tokens: u64,
}

impl Counters {
    /// Replaces one request's `old` count of output tokens by `new`, and returns the rise.
    ///
    /// A counter must never fall. If `new` is lower, the difference is taken off later rises.
    /// That debt has a limit, so that one wild estimate cannot hide real traffic.
    pub(super) fn update_output_tokens(&mut self, old: u64, new: u64) -> u64 {
        let already_counted = old + self.overcounted_tokens;
        let added = new.saturating_sub(already_counted);
        self.overcounted_tokens = already_counted.saturating_sub(new).min(MAX_OVERCOUNT);
        self.output_tokens += added;
        added
    }
}

/// A limit on the number of models, or of label sets, that have labels of their own.
#[derive(Clone, Copy, Enum, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Cap {
    Model,
    Headers,
}

/// Points to a request's series, which do not expire until it is released.
#[derive(Clone, Copy)]
pub(super) struct SeriesHandle {
    group: usize,
    label_set: usize,
}

/// Holds all groups and label sets, and decides which labels a request gets.
pub(super) struct Series {
    config: config::LabelConfig,
    groups: Table<GroupKey, Group>,
    label_sets: Table<LabelSetKey, Counters>,
    /// How many requests each cap has turned into `other`.
    overflows: EnumMap<Cap, u64>,
    /// The models that count against `max_models`.
    models: HashSet<Arc<str>>,
    /// How many label sets count against `max_header_sets`.
    capped_label_sets: usize,
    unknown: Placeholder,
    other: Placeholder,
}

/// `unknown` or `other` as a label's value. It counts against no cap.
struct Placeholder {
    model: Arc<str>,
    /// The same word, once for each custom label.
    custom: Arc<[String]>,
}

impl Placeholder {
    fn new(word: &str, config: &config::LabelConfig) -> Self {
        Self { model: word.into(), custom: vec![word.to_owned(); config.custom.len()].into() }
    }
}

impl Series {
    pub(super) fn new(config: config::LabelConfig) -> Self {
        Self {
            groups: Table::default(),
            label_sets: Table::default(),
            overflows: EnumMap::default(),
            models: HashSet::new(),
            capped_label_sets: 0,
            unknown: Placeholder::new(UNKNOWN, &config),
            other: Placeholder::new(OTHER, &config),
            config,
        }
    }

    pub(super) fn configure(&mut self, config: config::LabelConfig) {
        self.config = config;
    }

    pub(super) fn key(&self, handle: SeriesHandle) -> &GroupKey {
        self.groups.key(handle.group)
    }

    pub(super) fn group(&mut self, handle: SeriesHandle) -> &mut Group {
        self.groups.value_mut(handle.group)
    }

    pub(super) fn counters(&mut self, handle: SeriesHandle) -> &mut Counters {
        self.label_sets.value_mut(handle.label_set)
    }

    pub(super) fn overflows(&self) -> EnumMap<Cap, u64> {
        self.overflows
    }

    pub(super) fn group_snapshots(&mut self, view: View) -> Vec<GroupSnapshot> {
        let rows = self.groups.rows.iter_mut();
        rows.map(|(_, row)| row.value.snapshot(&row.key, row.birth.is_new(view), view)).collect()
    }

    pub(super) fn label_set_snapshots(&mut self, view: View) -> Vec<LabelSetSnapshot> {
        let snapshots = self.label_sets.rows.iter_mut().map(|(_, row)| LabelSetSnapshot {
            key: self.groups.key(row.key.group).clone(),
            values: row.key.values.clone(),
            counters: row.birth.show(&row.value, view),
        });
        snapshots.collect()
    }

    /// Finds or creates a request's series, and keeps them until [`Self::release`].
    pub(super) fn acquire(
        &mut self,
        upstream: &Arc<str>,
        labels: &RequestLabels<'_>,
        layout: &Layout,
    ) -> SeriesHandle {
        let model = self.choose_model_label(labels);
        let group = self.groups.acquire(labels.group_key(upstream, model), || Group::new(layout));
        let key = self.choose_label_set(group, labels);
        let label_set = self.label_sets.acquire(key, Counters::default);
        SeriesHandle { group, label_set }
    }

    /// Whether a request would get the same series now as at its end. It would not if its answer
    /// may still name its model, or earn it a new label.
    pub(super) fn are_labels_final(&self, upstream: &Arc<str>, labels: &RequestLabels<'_>) -> bool {
        if labels.model.is_none() {
            return false;
        }
        if labels.is_accepted {
            return true;
        }
        let Some(model) = self.existing_model_label(labels.model) else { return false };
        if labels.custom.iter().all(Option::is_none) {
            return true;
        }
        let group = self.groups.indices.get(&labels.group_key(upstream, model.clone()));
        group.is_some_and(|&group| self.label_sets.contains(&labels.label_set_key(group)))
    }

    pub(super) fn release(&mut self, handle: SeriesHandle, now: Duration) {
        self.groups.release(handle.group, now);
        self.label_sets.release(handle.label_set, now);
    }

    /// The label of a model, or `other` while it has none. This never creates a label.
    pub(super) fn model_label(&self, model: Option<&str>) -> &Arc<str> {
        self.existing_model_label(model).unwrap_or(&self.other.model)
    }

    /// The label of a model, or `None` if the model is allowed one of its own but has none yet.
    fn existing_model_label(&self, model: Option<&str>) -> Option<&Arc<str>> {
        match model {
            None | Some(UNKNOWN) => Some(&self.unknown.model),
            Some(name) if name == OTHER || !self.is_allowed(name) => Some(&self.other.model),
            Some(name) => self.config.named_models.get(name).or_else(|| self.models.get(name)),
        }
    }

    /// Drops idle series, and gives their room under the caps back.
    ///
    /// Every use of a label set is also a use of its group, so no set outlives its group.
    pub(super) fn expire(&mut self, now: Duration) {
        self.label_sets.expire(now);
        self.groups.expire(now);
        self.capped_label_sets =
            self.label_sets.indices.keys().filter(|key| !self.is_placeholder(&key.values)).count();
        let in_use = self.groups.indices.keys().map(|key| &key.model);
        self.models = in_use.filter(|&model| self.models.contains(model)).cloned().collect();
    }

    fn choose_model_label(&mut self, labels: &RequestLabels<'_>) -> Arc<str> {
        if let Some(label) = self.existing_model_label(labels.model) {
            return label.clone();
        }
        if let Some(name) = labels.model
            && labels.is_accepted
        {
            if self.models.len() < self.config.max_models {
                let label = Arc::from(name);
                self.models.insert(Arc::clone(&label));
                return label;
            }
            self.overflows[Cap::Model] += 1;
        }
        self.other.model.clone()
    }

    fn choose_label_set(&mut self, group: usize, labels: &RequestLabels<'_>) -> LabelSetKey {
        if labels.custom.iter().all(Option::is_none) {
            return LabelSetKey { group, values: self.unknown.custom.clone() };
        }
        let key = labels.label_set_key(group);
        if self.is_placeholder(&key.values) || self.label_sets.contains(&key) {
            return key;
        }
        if labels.is_accepted {
            if self.capped_label_sets < self.config.max_header_sets {
                self.capped_label_sets += 1;
                return key;
            }
            self.overflows[Cap::Headers] += 1;
        }
        LabelSetKey { group, values: self.other.custom.clone() }
    }

    /// Whether the configuration lets this model have a label of its own.
    fn is_allowed(&self, model: &str) -> bool {
        match &self.config.models {
            Some(patterns) => patterns.iter().any(|pattern| pattern.matches(model)),
            None => true,
        }
    }

    fn is_placeholder(&self, values: &Arc<[String]>) -> bool {
        *values == self.unknown.custom || *values == self.other.custom
    }
}

/// Finds a row by its key once, and from then on by its index, which needs no hashing.
///
/// An index is valid from [`Self::acquire`] until [`Self::release`]. A row expires when no request
/// has used it for an hour.
struct Table<K, V> {
    indices: HashMap<Arc<K>, usize>,
    rows: Slab<Expiring<K, V>>,
}

struct Expiring<K, V> {
    key: Arc<K>,
    value: V,
    birth: Birth,
    /// How many requests have acquired the row and not yet released it.
    users: usize,
    last_released: Duration,
}

impl<K: Eq + Hash, V> Table<K, V> {
    fn contains(&self, key: &K) -> bool {
        self.indices.contains_key(key)
    }

    fn key(&self, index: usize) -> &Arc<K> {
        &self.rows[index].key
    }

    fn value_mut(&mut self, index: usize) -> &mut V {
        &mut self.rows[index].value
    }

    /// Finds or adds the row of `key`, keeps it from expiring, and returns its index.
    fn acquire(&mut self, key: K, new_value: impl FnOnce() -> V) -> usize {
        let index = match self.indices.get(&key) {
            Some(&index) => index,
            None => self.insert(key, new_value()),
        };
        self.rows[index].users += 1;
        index
    }

    fn release(&mut self, index: usize, now: Duration) {
        let row = &mut self.rows[index];
        row.users -= 1;
        row.last_released = row.last_released.max(now);
    }

    fn expire(&mut self, now: Duration) {
        self.rows.retain(|_, row| row.users > 0 || now < row.last_released + MAX_IDLE);
        self.indices.retain(|_, &mut index| self.rows.contains(index));
    }

    fn insert(&mut self, key: K, value: V) -> usize {
        let key = Arc::new(key);
        let birth = Birth::default();
        let row =
            Expiring { key: key.clone(), value, birth, users: 0, last_released: Duration::ZERO };
        let index = self.rows.insert(row);
        self.indices.insert(key, index);
        index
    }
}

impl<K, V> Default for Table<K, V> {
    fn default() -> Self {
        Self { indices: HashMap::new(), rows: Slab::new() }
    }
}

const MAX_OVERCOUNT: u64 = 1000;
const UNKNOWN: &str = "unknown";
const OTHER: &str = "other";
const MAX_IDLE: Duration = Duration::from_hours(1);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_overshoot_is_paid_back_up_to_its_limit() {
        for (overshoot, later_rise) in [(3, 4997), (1000, 4000), (20_000, 4000)] {
            let mut counters = Counters::default();
            counters.update_output_tokens(0, overshoot + 1);
            assert_eq!(counters.update_output_tokens(overshoot + 1, 1), 0);
            assert_eq!(counters.update_output_tokens(0, 5000), later_rise);
        }
    }
}

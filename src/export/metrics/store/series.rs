//! The series whose labels clients choose.
//!
//! A *group* is the series that share an upstream, a model, an operation and a class. A *label
//! set* is the series of a group that also share the values of the custom labels.
//!
//! Clients must not be able to fill the memory with made-up names. So a new model or label set
//! gets a label only from a 2xx answer, and only while its cap has room. Otherwise it counts as
//! `other`. Idle series expire, which makes room again.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use enum_map::{Enum, EnumMap};
use strum::IntoStaticStr;

use super::exemplars::Exemplars;
use super::observations::Observations;
use super::table::Table;
use super::window::Window;
use crate::config;
use crate::export::metrics::layout::{Layout, Measure};
use crate::meter::record::{FinishReason, Operation, Outcome, TokenSource, Verdict};

/// These are the labels that a request asks for. A cap may turn some of them into `other`.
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

/// A group is identified by these labels, which all of its series carry.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GroupKey {
    pub upstream: Arc<str>,
    pub model: Arc<str>,
    pub operation: Operation,
    pub slo: Arc<str>,
}

/// A group holds the series that carry the labels of a [`GroupKey`] and no custom labels.
pub(super) struct Group {
    pub(super) totals: GroupTotals,
    /// One for each configured window.
    pub(super) windows: Vec<Window<WindowCounter>>,
}

impl Group {
    fn new(layout: &Layout) -> Self {
        let windows = layout.windows.iter().map(|window| Window::new(window.length)).collect();
        Self { totals: GroupTotals::default(), windows }
    }

    /// Adds `amount` to a counter in every window.
    pub(super) fn add(&mut self, now: Duration, counter: WindowCounter, amount: u64) {
        for window in &mut self.windows {
            window.add(now, counter, amount);
        }
    }
}

/// These are a group's histograms and counters since the group was created.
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

impl GroupTotals {
    pub(super) fn observe(&mut self, measure: Measure, value: u64, layout: &Layout) {
        self.observations[measure].observe(measure, value, layout);
    }
}

/// Each of a group's sliding windows counts these things.
#[derive(Clone, Copy, Enum)]
pub enum WindowCounter {
    Completed,
    InputTokens,
    OutputTokens,
    Good,
    GoodTokens,
    Missed,
}

/// A label set is identified by its group's index and the values of the custom labels.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct LabelSetKey {
    pub(super) group: usize,
    pub(super) values: Arc<[String]>,
}

/// These are the counters of a label set. Only they carry the custom labels.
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

/// A cap limits the number of models, or of label sets, that have labels of their own.
#[derive(Clone, Copy, Enum, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Cap {
    Model,
    Headers,
}

/// A handle points to a request's series, which do not expire until it is released.
#[derive(Clone, Copy)]
pub(super) struct SeriesHandle {
    pub(super) group: usize,
    pub(super) label_set: usize,
}

/// This holds all groups and label sets, and decides which labels a request gets.
pub(super) struct Series {
    pub(super) config: config::LabelConfig,
    pub(super) groups: Table<GroupKey, Group>,
    pub(super) label_sets: Table<LabelSetKey, Counters>,
    /// How many requests each cap has turned into `other`.
    pub(super) overflows: EnumMap<Cap, u64>,
    /// The models that count against `max_models`.
    models: HashSet<Arc<str>>,
    /// How many label sets count against `max_header_sets`.
    capped_label_sets: usize,
    unknown: Placeholder,
    other: Placeholder,
}

/// A placeholder is `unknown` or `other` as a label's value. It counts against no cap.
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
        let group = self.groups.index_of(&labels.group_key(upstream, model.clone()));
        group.is_some_and(|group| self.label_sets.contains(&labels.label_set_key(group)))
    }

    pub(super) fn release(&mut self, handle: SeriesHandle, now: Duration) {
        self.groups.release(handle.group, now);
        self.label_sets.release(handle.label_set, now);
    }

    /// The label of a model, or `None` if the model is allowed one of its own but has none yet.
    pub(super) fn existing_model_label(&self, model: Option<&str>) -> Option<&Arc<str>> {
        match model {
            None | Some(UNKNOWN) => Some(&self.unknown.model),
            Some(name) if name == OTHER || !self.is_allowed(name) => Some(&self.other.model),
            Some(name) => self.config.named_models.get(name).or_else(|| self.models.get(name)),
        }
    }

    pub(super) fn other_model(&self) -> &Arc<str> {
        &self.other.model
    }

    /// Drops idle series, and gives their room under the caps back.
    ///
    /// Every use of a label set is also a use of its group, so no set outlives its group.
    pub(super) fn expire(&mut self, now: Duration) {
        self.label_sets.expire(now);
        self.groups.expire(now);
        self.capped_label_sets =
            self.label_sets.iter().filter(|(key, _)| !self.is_placeholder(&key.values)).count();
        let in_use = self.groups.iter().map(|(key, _)| &key.model);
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

const MAX_OVERCOUNT: u64 = 1000;
const UNKNOWN: &str = "unknown";
const OTHER: &str = "other";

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

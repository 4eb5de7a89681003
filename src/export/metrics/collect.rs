//! Builds one family of the model from its definition and a snapshot.

use enum_map::{Enum, EnumMap};

use super::layout::{Layout, Measure};
use super::model::{Bucket, Distribution, Exemplar, Family, Label, Metadata, Sample, Value};
use super::snapshot::{Rates, Snapshot, UpstreamSnapshot};
use super::store::exemplars::RequestIds;
use super::store::observations::Observations;
use super::store::series::{Counters, GroupKey, GroupTotals};
use crate::config::{self, Config};

/// A scrape is everything that the metrics are read from.
pub(super) struct Scrape<'a> {
    pub(super) snapshot: &'a Snapshot,
    pub(super) config: &'a Config,
    pub(super) connections: ConnectionCounts,
}

/// These are the counts of client connections, which the proxy keeps and hands to each scrape.
#[derive(Clone, Copy, Debug, Default)]
pub struct ConnectionCounts {
    pub open: usize,
    pub limit: usize,
    pub refused: u64,
    /// How many requests matched no upstream.
    pub unrouted: u64,
}

/// A definition says what a family is, and where its values come from.
pub(super) struct Definition {
    pub(super) metadata: Metadata,
    pub(super) source: Source,
}

/// A source says which part of a scrape a family is read from, and so which labels it starts with.
///
/// Its function is called once for each such part, and adds the samples of that part.
pub(super) enum Source {
    /// The whole scrape, with no labels.
    Global(for<'a> fn(&Scrape<'a>, &mut Samples<'a>)),
    /// Each upstream that was ever configured, with the label `upstream`.
    PerUpstream(for<'a> fn(&'a UpstreamSnapshot, &Scrape<'a>, &mut Samples<'a>)),
    /// Each upstream of the current configuration, with the label `upstream`.
    PerConfiguredUpstream(for<'a> fn(&'a config::Upstream, &'a UpstreamSnapshot, &mut Samples<'a>)),
    /// Each group, with the labels `upstream`, `model`, `operation` and `slo`.
    PerGroup(fn(&GroupTotals, &mut Samples<'_>)),
    /// Each window of each group, with the group's labels and `window`.
    PerWindow(fn(&Rates, &mut Samples<'_>)),
    /// Each label set, with its group's labels and the custom labels.
    PerLabelSet(fn(&Counters, &mut Samples<'_>)),
    /// One histogram of each group, with the group's labels.
    Histogram(Measure),
}

impl Definition {
    pub(super) fn collect<'a>(&'a self, scrape: &Scrape<'a>) -> Family<'a> {
        let Snapshot { layout, upstreams, groups, label_sets, .. } = scrape.snapshot;
        let mut samples = Samples::default();
        match self.source {
            Source::Global(read) => read(scrape, &mut samples),
            Source::PerUpstream(read) => {
                for upstream in upstreams {
                    samples.set_common_labels([Label::new("upstream", &upstream.totals.name)]);
                    read(upstream, scrape, &mut samples);
                }
            }
            Source::PerConfiguredUpstream(read) => {
                for upstream in &scrape.config.upstreams {
                    let counted = upstreams.iter().find(|it| it.totals.name == upstream.name);
                    let Some(counted) = counted else { continue };
                    samples.set_common_labels([Label::new("upstream", &upstream.name)]);
                    read(upstream, counted, &mut samples);
                }
            }
            Source::PerGroup(read) => {
                for group in groups {
                    samples.set_common_labels(group_labels(&group.key));
                    read(&group.totals, &mut samples);
                }
            }
            Source::PerWindow(read) => {
                for group in groups {
                    for (window, rates) in layout.windows.iter().zip(&group.rates) {
                        let window = Label::new("window", &window.label);
                        samples.set_common_labels(group_labels(&group.key).chain([window]));
                        read(rates, &mut samples);
                    }
                }
            }
            Source::PerLabelSet(read) => {
                for set in label_sets {
                    let custom = layout.custom_labels.iter().zip(&*set.values);
                    let custom = custom.map(|(name, value)| Label::new(name, value));
                    samples.set_common_labels(group_labels(&set.key).chain(custom));
                    read(&set.counters, &mut samples);
                }
            }
            Source::Histogram(measure) => {
                for group in groups {
                    let value = distribution(&group.totals, measure, layout);
                    if measure.is_optional() && value.count == 0 {
                        continue;
                    }
                    samples.set_common_labels(group_labels(&group.key));
                    samples.push([], Value::Distribution(value));
                }
            }
        }
        Family { metadata: &self.metadata, samples: samples.list }
    }
}

/// This gathers a family's samples, and puts the labels of their [`Source`] in front of their own.
#[derive(Default)]
pub(super) struct Samples<'a> {
    common_labels: Vec<Label<'a>>,
    list: Vec<Sample<'a>>,
}

impl<'a> Samples<'a> {
    /// Adds a sample that has no labels of its own.
    pub(super) fn add(&mut self, value: f64) {
        self.add_with([], value);
    }

    pub(super) fn add_if_some(&mut self, value: Option<impl Into<f64>>) {
        if let Some(value) = value {
            self.add(value.into());
        }
    }

    pub(super) fn add_with(&mut self, labels: impl IntoIterator<Item = Label<'a>>, value: f64) {
        self.push(labels, Value::Number(value));
    }

    /// Adds a sample for each variant of an enum, with the variant's name as the value of `label`.
    pub(super) fn add_each<K>(&mut self, label: &'a str, counts: &EnumMap<K, u64>)
    where
        K: Enum + Into<&'static str>,
    {
        for (variant, &count) in counts {
            self.add_with([Label::new(label, variant.into())], count as f64);
        }
    }

    pub(super) fn count(&self) -> usize {
        self.list.len()
    }

    fn set_common_labels(&mut self, labels: impl IntoIterator<Item = Label<'a>>) {
        self.common_labels.clear();
        self.common_labels.extend(labels);
    }

    fn push(&mut self, labels: impl IntoIterator<Item = Label<'a>>, value: Value<'a>) {
        let labels = self.common_labels.iter().cloned().chain(labels).collect();
        self.list.push(Sample { labels, value });
    }
}

fn group_labels(key: &GroupKey) -> impl Iterator<Item = Label<'_>> {
    let labels = [
        Label::new("upstream", &key.upstream),
        Label::new("model", &key.model),
        Label::new("operation", key.operation.into()),
        Label::new("slo", &key.slo),
    ];
    labels.into_iter()
}

fn distribution<'a>(group: &'a GroupTotals, measure: Measure, layout: &Layout) -> Distribution<'a> {
    let Observations { classic, native } = &group.observations[measure];
    let finite = classic.cumulative(layout.edges(measure));
    let finite = finite.map(|(edge, count)| (measure.in_base_unit(edge.into()), count));
    let bounds = finite.chain([(f64::INFINITY, classic.count())]);
    let buckets = bounds.enumerate().map(|(index, (upper_bound, cumulative_count))| {
        let exemplar = group.exemplars[measure].get(index).and_then(|latest| {
            let RequestIds { request_id, trace_id, ended } = &*latest.request;
            let value = measure.in_base_unit(latest.value.into());
            Exemplar::new(
                request_id.as_deref().map(super::public_id),
                trace_id.as_deref(),
                value,
                *ended,
            )
        });
        Bucket { upper_bound, cumulative_count, exemplar }
    });
    Distribution {
        buckets: buckets.collect(),
        native: layout.has_native_histograms.then_some(native),
        sum: measure.in_base_unit(classic.sum()),
        count: classic.count(),
    }
}

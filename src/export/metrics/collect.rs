//! Builds a family of typed samples, in no particular format, from its definition and a snapshot.

use std::borrow::Cow;

use aws_lc_rs::digest::{SHA256, digest};
use enum_map::{Enum, EnumMap};
use jiff::Timestamp;

use super::histogram::{NativeHistogram, RequestIds};
use super::layout::{Layout, Measure};
use super::series::{Counters, GroupKey, GroupTotals};
use super::snapshot::{Rates, Snapshot, UpstreamSnapshot};
use crate::config::{self, Config};

/// Everything that the metrics are read from.
pub(super) struct Scrape<'a> {
    pub(super) snapshot: &'a Snapshot,
    pub(super) config: &'a Config,
    pub(super) connections: ConnectionCounts,
}

/// The counts of client connections, which the proxy keeps and hands to each scrape.
#[derive(Clone, Copy, Debug, Default)]
pub struct ConnectionCounts {
    pub open: usize,
    pub limit: usize,
    pub refused: u64,
    /// How many requests matched no upstream.
    pub unrouted: u64,
}

/// What a family is, and where its values come from.
pub(super) struct Definition {
    pub(super) metadata: Metadata,
    pub(super) source: Source,
}

/// Which part of a scrape a family is read from, and so which labels it starts with.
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
                for group in groups.iter().filter(|group| group.has_series[measure]) {
                    let value = distribution(&group.totals, measure, layout);
                    samples.set_common_labels(group_labels(&group.key));
                    samples.push([], Value::Distribution(value));
                }
            }
        }
        Family { metadata: &self.metadata, samples: samples.list }
    }
}

/// Gathers a family's samples, and puts the labels of their [`Source`] in front of their own.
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
    let observations = &group.observations[measure];
    let classic = observations.classic();
    let finite = classic.cumulative(layout.edges(measure));
    let finite = finite.map(|(edge, count)| (measure.in_base_unit(edge.into()), count));
    let bounds = finite.chain([(f64::INFINITY, classic.count())]);
    let buckets = bounds.enumerate().map(|(index, (upper_bound, cumulative_count))| {
        let exemplar = group.exemplars[measure].get(index).and_then(|latest| {
            let RequestIds { request_id, trace_id, ended } = &*latest.request;
            let value = measure.in_base_unit(latest.value.into());
            Exemplar::new(request_id.as_deref(), trace_id.as_deref(), value, *ended)
        });
        Bucket { upper_bound, cumulative_count, exemplar }
    });
    Distribution {
        buckets: buckets.collect(),
        native: layout.has_native_histograms.then_some(observations.native()),
        sum: measure.in_base_unit(classic.sum()),
        count: classic.count(),
    }
}

/// One metric with all of its series.
pub(super) struct Family<'a> {
    pub(super) metadata: &'a Metadata,
    pub(super) samples: Vec<Sample<'a>>,
}

pub(super) struct Metadata {
    /// The whole name, with its unit and a counter's `_total`.
    pub(super) name: &'static str,
    pub(super) kind: Kind,
    pub(super) help: &'static str,
}

/// What Prometheus calls a metric's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Counter,
    Gauge,
    Histogram,
}

pub(super) struct Sample<'a> {
    pub(super) labels: Vec<Label<'a>>,
    pub(super) value: Value<'a>,
}

/// The value may be a client's text, but has no control character.
#[derive(Clone)]
pub(super) struct Label<'a> {
    pub(super) name: &'a str,
    pub(super) value: Cow<'a, str>,
}

impl<'a> Label<'a> {
    pub(super) fn new(name: &'a str, value: &'a str) -> Self {
        Self { name, value: spell_out_controls(value) }
    }
}

/// Writes each control character as its code, such as `\u{1b}`.
///
/// A backslash that would look like the start of such a code is written as one too. So different
/// values stay different, and with them their series.
fn spell_out_controls(value: &str) -> Cow<'_, str> {
    // Scrapers in Python also end a line at Unicode's line and paragraph separators.
    let is_control = |c: char| c.is_control() || matches!(c, '\u{2028}' | '\u{2029}');
    let needs_code =
        |(at, c): (usize, char)| is_control(c) || (c == '\\' && value[at..].starts_with(r"\u{"));
    if !value.char_indices().any(needs_code) {
        return value.into();
    }
    let mut spelt = String::new();
    for (at, character) in value.char_indices() {
        if needs_code((at, character)) {
            spelt.extend(character.escape_unicode());
        } else {
            spelt.push(character);
        }
    }
    if spelt.len() > MAX_LABEL_BYTES {
        // No other value is spelt with `\u{#`, and the hash keeps the cut ones apart.
        let hash = digest(&SHA256, value.as_bytes());
        let hash = hash.as_ref()[..16].iter().fold(0, |all, &byte| all << 8 | u128::from(byte));
        let end = format!(r"\u{{#{hash:032x}}}");
        spelt.truncate(spelt.floor_char_boundary(MAX_LABEL_BYTES - end.len()));
        spelt.push_str(&end);
    }
    spelt.into()
}

pub(super) enum Value<'a> {
    Number(f64),
    Distribution(Distribution<'a>),
}

/// The value of one histogram, in seconds or tokens.
pub(super) struct Distribution<'a> {
    /// The classic buckets in ascending order, of which the last is that for `+Inf`.
    pub(super) buckets: Vec<Bucket<'a>>,
    pub(super) native: Option<&'a NativeHistogram>,
    pub(super) sum: f64,
    pub(super) count: u64,
}

pub(super) struct Bucket<'a> {
    pub(super) upper_bound: f64,
    pub(super) cumulative_count: u64,
    pub(super) exemplar: Option<Exemplar<'a>>,
}

/// One observation, with labels that say which request it came from.
pub(super) struct Exemplar<'a> {
    pub(super) labels: Vec<Label<'a>>,
    pub(super) value: f64,
    pub(super) time: Timestamp,
}

impl<'a> Exemplar<'a> {
    /// Returns `None` if no id fits. One that is too long is left out, since a part finds nothing.
    pub(super) fn new(
        request_id: Option<&'a str>,
        trace_id: Option<&'a str>,
        value: f64,
        time: Timestamp,
    ) -> Option<Self> {
        let mut labels = Vec::new();
        let mut room = MAX_EXEMPLAR_CHARACTERS;
        for (name, id) in [("trace_id", trace_id), ("request_id", request_id)] {
            let Some(id) = id else { continue };
            let label = Label::new(name, id);
            // Prometheus also counts the backslashes that the text format adds.
            let escapes = label.value.matches(['\\', '"']).count();
            let length = name.len() + label.value.chars().count() + escapes;
            if length <= room {
                room -= length;
                labels.push(label);
            }
        }
        (!labels.is_empty()).then_some(Self { labels, value, time })
    }
}

/// As long as a name from a client can be before it is spelt out.
const MAX_LABEL_BYTES: usize = 256;
/// OpenMetrics' limit on the names and values of an exemplar's labels together.
const MAX_EXEMPLAR_CHARACTERS: usize = 128;

//! Describes a scrape as typed families and samples, in no particular format.

use std::borrow::Cow;

use jiff::Timestamp;

use super::store::native::NativeHistogram;

/// A family is one metric with all of its series.
pub(super) struct Family<'a> {
    pub(super) metadata: &'a Metadata,
    pub(super) samples: Vec<Sample<'a>>,
}

/// The metadata is what a family says about itself, the same in every scrape.
pub(super) struct Metadata {
    /// The whole name, with its unit and a counter's `_total`.
    pub(super) name: &'static str,
    pub(super) kind: Kind,
    pub(super) help: &'static str,
}

/// The kind is what Prometheus calls a metric's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Counter,
    Gauge,
    Histogram,
}

/// A sample is the current value of one series.
pub(super) struct Sample<'a> {
    pub(super) labels: Vec<Label<'a>>,
    pub(super) value: Value<'a>,
}

/// A label is a name and a value. The value may be a client's text, but has no control character.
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
    spelt.into()
}

/// A value is a number for a counter or a gauge, and a distribution for a histogram.
pub(super) enum Value<'a> {
    Number(f64),
    Distribution(Distribution<'a>),
}

/// A distribution is the value of one histogram, in seconds or tokens.
pub(super) struct Distribution<'a> {
    /// The classic buckets in ascending order, of which the last is that for `+Inf`.
    pub(super) buckets: Vec<Bucket<'a>>,
    pub(super) native: Option<&'a NativeHistogram>,
    pub(super) sum: f64,
    pub(super) count: u64,
}

/// A bucket counts all observations that were at most its upper bound.
pub(super) struct Bucket<'a> {
    pub(super) upper_bound: f64,
    pub(super) cumulative_count: u64,
    pub(super) exemplar: Option<Exemplar<'a>>,
}

/// An exemplar is one observation, with labels that say which request it came from.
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

/// OpenMetrics' limit on the names and values of an exemplar's labels together.
const MAX_EXEMPLAR_CHARACTERS: usize = 128;

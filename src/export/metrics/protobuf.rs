//! Prometheus's protobuf format: a `MetricFamily` message for each family, after its length.

use std::io::{self, Write};

use prost::Message;

use super::collect::{self, Distribution, Family, Kind, Label, Value};
use super::histogram::NativeHistogram;

pub(super) fn write_family(out: &mut impl Write, family: &Family<'_>) -> io::Result<()> {
    let kind = family.metadata.kind;
    let message = MetricFamily {
        name: family.metadata.name.into(),
        help: family.metadata.help.into(),
        r#type: match kind {
            Kind::Counter => 0,
            Kind::Gauge => 1,
            Kind::Histogram => 4,
        },
        metric: family.samples.iter().map(|sample| metric(sample, kind)).collect(),
    };
    out.write_all(&message.encode_length_delimited_to_vec())
}

fn metric(sample: &collect::Sample<'_>, kind: Kind) -> Metric {
    let mut metric = Metric { label: label_pairs(&sample.labels), ..Metric::default() };
    match &sample.value {
        &Value::Number(value) if kind == Kind::Counter => metric.counter = Some(Number { value }),
        &Value::Number(value) => metric.gauge = Some(Number { value }),
        Value::Distribution(distribution) => metric.histogram = Some(histogram(distribution)),
    }
    metric
}

fn histogram(distribution: &Distribution<'_>) -> Histogram {
    let buckets = distribution.buckets.iter().map(|bucket| Bucket {
        cumulative_count: bucket.cumulative_count,
        upper_bound: bucket.upper_bound,
        exemplar: bucket.exemplar.as_ref().map(exemplar),
    });
    let mut histogram = Histogram {
        sample_count: distribution.count,
        sample_sum: distribution.sum,
        bucket: buckets.collect(),
        ..Histogram::default()
    };
    // Prometheus gives a native histogram the exemplars of the classic buckets.
    if let Some(native) = distribution.native {
        add_native_buckets(&mut histogram, native);
    }
    histogram
}

fn add_native_buckets(histogram: &mut Histogram, native: &NativeHistogram) {
    histogram.schema = Some(NativeHistogram::SCHEMA);
    // The threshold also marks a histogram as native while it is empty.
    histogram.zero_threshold = Some(NativeHistogram::ZERO_THRESHOLD);
    histogram.zero_count = Some(native.zero_count());

    // A span is a run of neighbours, and its offset counts from the end of the span before it.
    let mut next_index = 0;
    let mut last_count = 0;
    for (index, count) in native.positive() {
        let offset = i32::from(index) - next_index;
        match histogram.positive_span.last_mut() {
            Some(span) if offset == 0 => span.length += 1,
            _ => histogram.positive_span.push(BucketSpan { offset, length: 1 }),
        }
        histogram.positive_delta.push(count as i64 - last_count);
        next_index = i32::from(index) + 1;
        last_count = count as i64;
    }
}

fn exemplar(exemplar: &collect::Exemplar<'_>) -> Exemplar {
    let time = exemplar.time;
    Exemplar {
        label: label_pairs(&exemplar.labels),
        value: exemplar.value,
        timestamp: Some(Timestamp { seconds: time.as_second(), nanos: time.subsec_nanosecond() }),
    }
}

fn label_pairs(labels: &[Label<'_>]) -> Vec<LabelPair> {
    let pair = |label: &Label<'_>| LabelPair {
        name: label.name.into(),
        value: label.value.as_ref().into(),
    };
    labels.iter().map(pair).collect()
}

// These messages have the names and field numbers of Prometheus's `io.prometheus.client`. That is
// proto2, whose readers tell a zero from an absent field, so `required` makes prost write zeros.

#[derive(PartialEq, Message)]
struct MetricFamily {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    help: String,
    #[prost(int32, required, tag = "3")]
    r#type: i32,
    #[prost(message, repeated, tag = "4")]
    metric: Vec<Metric>,
}

#[derive(PartialEq, Message)]
struct Metric {
    #[prost(message, repeated, tag = "1")]
    label: Vec<LabelPair>,
    #[prost(message, optional, tag = "2")]
    gauge: Option<Number>,
    #[prost(message, optional, tag = "3")]
    counter: Option<Number>,
    #[prost(message, optional, tag = "7")]
    histogram: Option<Histogram>,
}

#[derive(PartialEq, Message)]
struct LabelPair {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, required, tag = "2")]
    value: String,
}

/// Stands for both `Gauge` and `Counter`.
#[derive(PartialEq, Message)]
struct Number {
    #[prost(double, required, tag = "1")]
    value: f64,
}

#[derive(PartialEq, Message)]
struct Histogram {
    #[prost(uint64, required, tag = "1")]
    sample_count: u64,
    #[prost(double, required, tag = "2")]
    sample_sum: f64,
    #[prost(message, repeated, tag = "3")]
    bucket: Vec<Bucket>,
    #[prost(sint32, optional, tag = "5")]
    schema: Option<i32>,
    #[prost(double, optional, tag = "6")]
    zero_threshold: Option<f64>,
    #[prost(uint64, optional, tag = "7")]
    zero_count: Option<u64>,
    #[prost(message, repeated, tag = "12")]
    positive_span: Vec<BucketSpan>,
    /// Each bucket's count, less that of the bucket before it.
    #[prost(sint64, repeated, tag = "13")]
    positive_delta: Vec<i64>,
}

#[derive(PartialEq, Message)]
struct Bucket {
    #[prost(uint64, required, tag = "1")]
    cumulative_count: u64,
    #[prost(double, required, tag = "2")]
    upper_bound: f64,
    #[prost(message, optional, tag = "3")]
    exemplar: Option<Exemplar>,
}

#[derive(PartialEq, Message)]
struct BucketSpan {
    #[prost(sint32, required, tag = "1")]
    offset: i32,
    #[prost(uint32, required, tag = "2")]
    length: u32,
}

#[derive(PartialEq, Message)]
struct Exemplar {
    #[prost(message, repeated, tag = "1")]
    label: Vec<LabelPair>,
    #[prost(double, required, tag = "2")]
    value: f64,
    #[prost(message, optional, tag = "3")]
    timestamp: Option<Timestamp>,
}

#[derive(PartialEq, Message)]
struct Timestamp {
    #[prost(int64, tag = "1")]
    seconds: i64,
    #[prost(int32, tag = "2")]
    nanos: i32,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::export::metrics::collect::{Metadata, Sample};

    #[test]
    fn a_counter_at_zero_has_its_type_and_its_value() {
        let metadata = Metadata { name: "m", kind: Kind::Counter, help: "H" };
        let samples = vec![Sample { labels: vec![Label::new("a", "")], value: Value::Number(0.0) }];
        let mut out = Vec::new();
        write_family(&mut out, &Family { metadata: &metadata, samples }).unwrap();
        let label = b"\x0a\x05\x0a\x01a\x12\0";
        let counter = b"\x1a\x09\x09\0\0\0\0\0\0\0\0";
        assert_eq!(out, [&b"\x1c\x0a\x01m\x12\x01H\x18\0\x22\x12"[..], label, counter].concat());
    }

    #[test]
    fn neighbours_share_a_span_and_counts_are_differences() {
        let mut native = NativeHistogram::default();
        for value in [0.0, 0.5, 0.5, 0.5, 1.0, 1.05, 1.05, 2.0] {
            native.observe(value);
        }
        let mut histogram = Histogram::default();
        add_native_buckets(&mut histogram, &native);
        let spans = [(-8, 1), (7, 2), (6, 1)].map(|(offset, length)| BucketSpan { offset, length });
        assert_eq!(histogram.positive_span, spans);
        assert_eq!(histogram.positive_delta, [3, -2, 1, -1]);
        assert_eq!((histogram.schema, histogram.zero_count), (Some(3), Some(1)));
    }
}

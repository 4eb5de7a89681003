//! Chooses a scrape's format, and writes the two that are text.

use std::io::{self, Write};

use super::collect::{
    ConnectionCounts, Distribution, Exemplar, Family, Kind, Label, Metadata, Scrape, Value,
};
use super::snapshot::Snapshot;
use super::{families, protobuf};
use crate::config::Config;

/// Writes every metric.
pub fn expose(
    out: &mut impl Write,
    format: Format,
    snapshot: &Snapshot,
    config: &Config,
    connections: ConnectionCounts,
) -> io::Result<()> {
    let scrape = Scrape { snapshot, config, connections };
    for family in families::collect(&scrape) {
        match format {
            Format::Text | Format::OpenMetrics => write_family(out, &family, format)?,
            Format::Protobuf => protobuf::write_family(out, &family)?,
        }
    }
    if format == Format::OpenMetrics {
        out.write_all(b"# EOF\n")?;
    }
    Ok(())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Prometheus's own text, version 0.0.4.
    Text,
    /// Adds exemplars.
    OpenMetrics,
    /// Adds exemplars and native histograms.
    Protobuf,
}

impl Format {
    /// The format with the highest `q` in these `Accept` headers, and among equals the first.
    ///
    /// Without native histograms, protobuf is the last choice. It would add nothing, and
    /// Prometheus 2 turns its edge of 1 into `le="1.0"`, which is another series than `le="1"`.
    pub fn negotiate<'a>(
        accept: impl IntoIterator<Item = &'a str>,
        has_native_histograms: bool,
    ) -> Self {
        let mut best = (Self::Text, 0.0);
        for range in accept.into_iter().flat_map(|header| header.split(',')) {
            let Some((format, mut quality)) = Self::parse(range) else { continue };
            if format == Self::Protobuf && !has_native_histograms && quality > 0.0 {
                quality = f64::MIN_POSITIVE;
            }
            if quality > best.1 {
                best = (format, quality);
            }
        }
        best.0
    }

    pub fn content_type(self) -> &'static str {
        match self {
            Self::Text => "text/plain; version=0.0.4; charset=utf-8",
            Self::OpenMetrics => "application/openmetrics-text; version=1.0.0; charset=utf-8",
            Self::Protobuf => {
                "application/vnd.google.protobuf; proto=io.prometheus.client.MetricFamily; \
                 encoding=delimited"
            }
        }
    }

    /// Reads one media range, such as `text/plain;version=0.0.4;q=0.5`, into a format and its `q`.
    fn parse(range: &str) -> Option<(Self, f64)> {
        let range = range.to_ascii_lowercase();
        let parameter = |name: &str| {
            let mut pairs = range.split(';').filter_map(|pair| pair.trim().split_once('='));
            pairs.find(|&(key, _)| key == name).map(|(_, value)| value.trim_matches('"'))
        };
        let format = match range.split(';').next()?.trim() {
            "text/plain" | "text/*" | "*/*" => Self::Text,
            "application/openmetrics-text" => match parameter("version") {
                None | Some("1.0.0" | "0.0.1") => Self::OpenMetrics,
                Some(_) => return None,
            },
            "application/vnd.google.protobuf" => match parameter("encoding") {
                None | Some("delimited") => Self::Protobuf,
                Some(_) => return None,
            },
            _ => return None,
        };
        Some((format, parameter("q").unwrap_or("1").parse().ok()?))
    }
}

fn write_family(out: &mut impl Write, family: &Family<'_>, format: Format) -> io::Result<()> {
    let Metadata { name, help, .. } = *family.metadata;
    let kind = match family.metadata.kind {
        Kind::Counter => "counter",
        Kind::Gauge => "gauge",
        Kind::Histogram => "histogram",
    };
    let family_name =
        if format == Format::OpenMetrics { name.trim_end_matches("_total") } else { name };
    // The help is our own text, and a test checks that it needs no escaping. OpenMetrics' `UNIT` is
    // left out, because collectors that know a unit may add it to the name or to the labels.
    writeln!(out, "# HELP {family_name} {help}\n# TYPE {family_name} {kind}")?;

    // A histogram repeats its labels on every line, so they are escaped once, into this buffer.
    let mut labels = String::new();
    for sample in &family.samples {
        labels.clear();
        write_labels(&mut labels, &sample.labels);
        match &sample.value {
            Value::Number(number) => write_line(out, name, "", &labels, *number)?,
            Value::Distribution(histogram) => {
                write_histogram(out, name, &labels, histogram, format)?;
            }
        }
    }
    Ok(())
}

fn write_histogram(
    out: &mut impl Write,
    name: &str,
    labels: &str,
    histogram: &Distribution<'_>,
    format: Format,
) -> io::Result<()> {
    let comma = if labels.is_empty() { "" } else { "," };
    let start = format!("{name}_bucket{{{labels}{comma}le=");
    for bucket in &histogram.buckets {
        // OpenMetrics prefers `1.0` to `1`, but Prometheus 2 would take that for another series.
        if bucket.upper_bound.is_finite() {
            write!(out, "{start}\"{}\"}} {}", bucket.upper_bound, bucket.cumulative_count)?;
        } else {
            write!(out, "{start}\"+Inf\"}} {}", bucket.cumulative_count)?;
        }
        if let (Some(exemplar), Format::OpenMetrics) = (&bucket.exemplar, format) {
            write_exemplar(out, exemplar)?;
        }
        writeln!(out)?;
    }
    write_line(out, name, "_sum", labels, histogram.sum)?;
    write_line(out, name, "_count", labels, histogram.count as f64)
}

fn write_exemplar(out: &mut impl Write, exemplar: &Exemplar<'_>) -> io::Result<()> {
    let mut labels = String::new();
    write_labels(&mut labels, &exemplar.labels);
    let seconds = exemplar.time.as_millisecond() as f64 / 1e3;
    write!(out, " # {{{labels}}} {} {seconds}", exemplar.value)
}

fn write_line(
    out: &mut impl Write,
    name: &str,
    suffix: &str,
    labels: &str,
    value: f64,
) -> io::Result<()> {
    if labels.is_empty() {
        writeln!(out, "{name}{suffix} {value}")
    } else {
        writeln!(out, "{name}{suffix}{{{labels}}} {value}")
    }
}

/// Writes `a="1",b="2"`, without the braces.
fn write_labels(out: &mut String, labels: &[Label<'_>]) {
    for (index, label) in labels.iter().enumerate() {
        if index > 0 {
            out.push(',');
        }
        out.push_str(label.name);
        out.push_str("=\"");
        write_escaped(out, &label.value);
        out.push('"');
    }
}

/// Escapes a label's value, so that a client's text cannot end the label or the line.
fn write_escaped(out: &mut String, mut text: &str) {
    while let Some(at) = memchr::memchr2(b'\\', b'"', text.as_bytes()) {
        out.push_str(&text[..at]);
        out.push('\\');
        out.push_str(&text[at..=at]);
        text = &text[at + 1..];
    }
    out.push_str(text);
}

#[cfg(test)]
mod tests {
    use super::Format::*;
    use super::*;
    use crate::export::metrics::collect::{Bucket, Sample};

    const PROTOBUF: &str = "application/vnd.google.protobuf;\
                            proto=io.prometheus.client.MetricFamily;encoding=delimited";
    const PROMETHEUS: &str = "application/openmetrics-text;version=1.0.0;escaping=allow-utf-8;q=0.5,\
                              text/plain;version=0.0.4;q=0.3,*/*;q=0.2";

    #[test]
    fn the_best_known_format_wins_and_text_is_the_default() {
        for (accept, format) in [
            ("", Text),
            ("*/*", Text),
            ("application/json", Text),
            ("text/html,application/xml;q=0.9,*/*;q=0.8", Text),
            (PROMETHEUS, OpenMetrics),
            ("Application/OpenMetrics-Text; version=\"0.0.1\", text/plain", OpenMetrics),
            ("text/plain, application/openmetrics-text", Text),
            ("application/openmetrics-text;q=0.4, text/plain;q=0.5", Text),
            ("application/openmetrics-text;q=0", Text),
            ("application/openmetrics-text;q=high", Text),
            ("application/openmetrics-text;version=2.0.0, text/plain;q=0.1", Text),
            ("application/vnd.google.protobuf;encoding=text", Text),
            ("application/vnd.google.protobuf;q=0", Text),
            (PROTOBUF, Protobuf),
        ] {
            for has_native_histograms in [false, true] {
                assert_eq!(Format::negotiate([accept], has_native_histograms), format, "{accept}");
            }
        }
    }

    #[test]
    fn protobuf_wins_over_text_only_with_native_histograms() {
        assert_eq!(Format::negotiate([PROTOBUF, PROMETHEUS], true), Protobuf);
        assert_eq!(Format::negotiate([PROTOBUF, PROMETHEUS], false), OpenMetrics);
    }

    fn text(name: &'static str, kind: Kind, samples: Vec<Sample<'_>>, format: Format) -> String {
        let metadata = Metadata { name, kind, help: "Help." };
        let mut out = Vec::new();
        write_family(&mut out, &Family { metadata: &metadata, samples }, format).unwrap();
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn a_number_is_one_line_with_its_labels_escaped() {
        let labels = vec![Label::new("a", "é\\\"\n"), Label::new("b", "")];
        let samples = vec![
            Sample { labels: Vec::new(), value: Value::Number(3.0) },
            Sample { labels, value: Value::Number(1e-7) },
        ];
        assert_eq!(
            text("m", Kind::Gauge, samples, Format::Text),
            "# HELP m Help.\n# TYPE m gauge\nm 3\nm{a=\"é\\\\\\\"\\\\u{a}\",b=\"\"} 0.0000001\n"
        );
    }

    #[test]
    fn no_character_that_ends_a_line_somewhere_reaches_a_label() {
        for character in "\n\r\x0b\x0c\x1c\x1d\x1e\u{85}\u{2028}\u{2029}".chars() {
            let code = character.escape_unicode().to_string();
            assert_eq!(Label::new("a", &character.to_string()).value, code);
        }
    }

    #[test]
    fn values_that_are_cut_after_they_are_spelt_out_stay_apart() {
        let spelt = |value: &str| Label::new("a", value).value.into_owned();
        let [one, other] = ["1", "2"].map(|end| spelt(&("\x1b".repeat(200) + end)));
        assert_eq!([one.len(), other.len()], [256, 256]);
        assert!(one != other && one != spelt(&one));
    }

    #[test]
    fn only_a_counters_samples_end_in_total_in_openmetrics() {
        let samples = vec![Sample { labels: Vec::new(), value: Value::Number(3.0) }];
        assert_eq!(
            text("m_total", Kind::Counter, samples, Format::OpenMetrics),
            "# HELP m Help.\n# TYPE m counter\nm_total 3\n"
        );
    }

    #[test]
    fn a_histogram_has_its_exemplars_only_in_openmetrics() {
        for (format, suffix) in [
            (Format::Text, ""),
            (Format::OpenMetrics, r#" # {request_id="\"r"} 1.75 1767225600.25"#),
        ] {
            let time = "2026-01-01T00:00:00.25Z".parse().unwrap();
            let exemplar = Exemplar::new(Some("\"r"), None, 1.75, time);
            let buckets = vec![
                Bucket { upper_bound: 1.0, cumulative_count: 1, exemplar: None },
                Bucket { upper_bound: f64::INFINITY, cumulative_count: 2, exemplar },
            ];
            let histogram = Distribution { buckets, native: None, sum: 2.25, count: 2 };
            let labels = vec![Label::new("a", "x")];
            let samples = vec![Sample { labels, value: Value::Distribution(histogram) }];
            let expected = [
                "# HELP m Help.",
                "# TYPE m histogram",
                r#"m_bucket{a="x",le="1"} 1"#,
                &format!(r#"m_bucket{{a="x",le="+Inf"}} 2{suffix}"#),
                r#"m_sum{a="x"} 2.25"#,
                r#"m_count{a="x"} 2"#,
            ];
            let text = text("m", Kind::Histogram, samples, format);
            assert_eq!(text.lines().collect::<Vec<_>>(), expected);
        }
    }
}

//! Prometheus's text format, version 0.0.4, and OpenMetrics 1.0, which differs in a few places.

use std::io::{self, Write};

use crate::export::metrics::model::{Distribution, Exemplar, Family, Kind, Label, Metadata, Value};

/// The syntax says which of the two text formats is written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Syntax {
    Prometheus,
    OpenMetrics,
}

pub(super) fn write_family(
    out: &mut impl Write,
    family: &Family<'_>,
    syntax: Syntax,
) -> io::Result<()> {
    let Metadata { name, help, .. } = *family.metadata;
    let kind = match family.metadata.kind {
        Kind::Counter => "counter",
        Kind::Gauge => "gauge",
        Kind::Histogram => "histogram",
    };
    let family_name = match syntax {
        Syntax::Prometheus => name,
        Syntax::OpenMetrics => name.trim_end_matches("_total"),
    };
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
                write_histogram(out, name, &labels, histogram, syntax)?;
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
    syntax: Syntax,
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
        if let (Some(exemplar), Syntax::OpenMetrics) = (&bucket.exemplar, syntax) {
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
    use super::*;
    use crate::export::metrics::model::{Bucket, Sample};

    fn text(name: &'static str, kind: Kind, samples: Vec<Sample<'_>>, syntax: Syntax) -> String {
        let metadata = Metadata { name, kind, help: "Help." };
        let mut out = Vec::new();
        write_family(&mut out, &Family { metadata: &metadata, samples }, syntax).unwrap();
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
            text("m", Kind::Gauge, samples, Syntax::Prometheus),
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
    fn only_a_counters_samples_end_in_total_in_openmetrics() {
        let samples = vec![Sample { labels: Vec::new(), value: Value::Number(3.0) }];
        assert_eq!(
            text("m_total", Kind::Counter, samples, Syntax::OpenMetrics),
            "# HELP m Help.\n# TYPE m counter\nm_total 3\n"
        );
    }

    #[test]
    fn a_histogram_has_its_exemplars_only_in_openmetrics() {
        for (syntax, suffix) in [
            (Syntax::Prometheus, ""),
            (Syntax::OpenMetrics, r#" # {request_id="\"r"} 1.75 1767225600.25"#),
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
            let text = text("m", Kind::Histogram, samples, syntax);
            assert_eq!(text.lines().collect::<Vec<_>>(), expected);
        }
    }
}

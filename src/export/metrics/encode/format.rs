//! Chooses a scrape's format from the scraper's `Accept` header.

use enum_map::Enum;

/// A format is one way to write a scrape.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enum)]
pub enum Format {
    /// Prometheus's own text, version 0.0.4.
    Text,
    /// This adds exemplars.
    OpenMetrics,
    /// This adds exemplars and native histograms.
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

#[cfg(test)]
mod tests {
    use super::Format::*;
    use super::*;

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
}

//! Reads W3C Trace Context, and decides which requests get a span.

use std::num::NonZeroU64;

use hyper::header::{HeaderMap, HeaderName};

use crate::export::otlp::SpanOrigin;
use crate::meter::record::Verdict;

/// Whether a request gets a span.
///
/// The tap makes up a trace's id only once the span is sure, so that no line of the log and no
/// exemplar leads to a trace that the tap never meant to send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sampling {
    /// There is no collector.
    Off,
    OnlyIfMissed(SpanOrigin),
    Sampled(SpanOrigin),
}

impl Sampling {
    /// Decides at a request's start, and also returns the id of its trace if it has one.
    ///
    /// `share` is that of the requests without a parent to sample, or `None` without a collector.
    pub(super) fn start(headers: &HeaderMap, share: Option<f64>) -> (Self, Option<Box<str>>) {
        let parent = TraceParent::of(headers);
        let trace_id = parent.map(|parent| parent.trace_id.into());
        let Some(share) = share else { return (Self::Off, trace_id) };
        match parent {
            Some(TraceParent { span_id, is_sampled: true, .. }) => {
                (Self::Sampled(SpanOrigin::ChildOf(span_id)), trace_id)
            }
            Some(parent) => (Self::OnlyIfMissed(SpanOrigin::ChildOf(parent.span_id)), trace_id),
            None if fastrand::f64() < share => {
                (Self::Sampled(SpanOrigin::Root), Some(new_trace_id().into()))
            }
            None => (Self::OnlyIfMissed(SpanOrigin::Root), None),
        }
    }

    /// Samples a request that has turned out to be a miss, and starts its trace if it has none.
    pub(super) fn take_verdict(
        &mut self,
        verdict: Verdict,
        trace_id: &mut Option<impl From<String>>,
    ) {
        if let Self::OnlyIfMissed(origin) = *self
            && verdict.is_miss()
        {
            *self = Self::Sampled(origin);
            trace_id.get_or_insert_with(|| new_trace_id().into());
        }
    }

    pub(super) fn span(self) -> Option<SpanOrigin> {
        match self {
            Self::Sampled(origin) => Some(origin),
            Self::Off | Self::OnlyIfMissed(_) => None,
        }
    }
}

fn new_trace_id() -> String {
    format!("{:032x}", fastrand::u128(1..))
}

/// A valid `traceparent` header, which reads `version-trace-span-flags`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct TraceParent<'a> {
    trace_id: &'a str,
    span_id: NonZeroU64,
    is_sampled: bool,
}

impl<'a> TraceParent<'a> {
    /// A request with two of these headers has no parent.
    fn of(headers: &'a HeaderMap) -> Option<Self> {
        let mut values = headers.get_all(&TRACEPARENT).iter();
        let only = values.next().filter(|_| values.next().is_none())?;
        Self::parse(only.to_str().ok()?)
    }

    fn parse(text: &'a str) -> Option<Self> {
        let mut fields = text.trim_ascii().split('-');
        let mut hex = |length| {
            let is_digit = |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
            fields.next().filter(|field| field.len() == length && field.bytes().all(is_digit))
        };
        let (version, trace_id, span_id, flags) = (hex(2)?, hex(32)?, hex(16)?, hex(2)?);
        // Only a later version may have more fields.
        let is_valid_version = version != "ff" && (version != "00" || fields.next().is_none());
        if !is_valid_version || trace_id.bytes().all(|digit| digit == b'0') {
            return None;
        }
        Some(Self {
            trace_id,
            span_id: NonZeroU64::new(u64::from_str_radix(span_id, 16).ok()?)?,
            is_sampled: u8::from_str_radix(flags, 16).ok()? & 1 == 1,
        })
    }
}

static TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");

#[cfg(test)]
mod tests {
    use super::*;

    const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";
    const SPAN: &str = "00000000000000f7";

    fn headers(values: &[&str]) -> HeaderMap {
        values
            .iter()
            .map(|value| ("traceparent".parse().unwrap(), value.parse().unwrap()))
            .collect()
    }

    #[test]
    fn only_a_valid_traceparent_is_a_parent() {
        for (text, is_sampled) in [
            (format!("00-{TRACE}-{SPAN}-01"), Some(true)),
            (format!("00-{TRACE}-{SPAN}-03"), Some(true)),
            (format!("00-{TRACE}-{SPAN}-02"), Some(false)),
            (format!("cc-{TRACE}-{SPAN}-01-more"), Some(true)),
            (format!("cc-{TRACE}-{SPAN}-01.more"), None),
            (format!("00-{TRACE}-{SPAN}-01-more"), None),
            (format!("ff-{TRACE}-{SPAN}-01"), None),
            (format!("00-{TRACE}-{SPAN}"), None),
            (format!("00-{TRACE}-{SPAN}-+1"), None),
            (format!("00-{}-{SPAN}-01", TRACE.to_uppercase()), None),
            (format!("00-{:032}-{SPAN}-01", 0), None),
            (format!("00-{TRACE}-{:016}-01", 0), None),
        ] {
            let parent = TraceParent::parse(&text);
            assert_eq!(parent.map(|parent| parent.is_sampled), is_sampled, "{text}");
        }
        let valid = format!("00-{TRACE}-{SPAN}-01");
        assert_eq!(TraceParent::of(&headers(&[&valid, &valid])), None);
    }

    #[test]
    fn a_parent_decides_before_the_share_and_a_miss_before_both() {
        let child = Some(SpanOrigin::ChildOf(NonZeroU64::new(0xf7).unwrap()));
        let root = Some(SpanOrigin::Root);
        for (flags, share, if_good, if_missed) in [
            (Some("01"), None, None, None),
            (Some("01"), Some(0.0), child, child),
            (Some("00"), Some(1.0), None, child),
            (None, None, None, None),
            (None, Some(0.0), None, root),
            (None, Some(1.0), root, root),
        ] {
            let parent = flags.map(|flags| format!("00-{TRACE}-{SPAN}-{flags}"));
            let headers = headers(parent.as_deref().as_slice());
            for (verdict, span) in [(Verdict::Good, if_good), (Verdict::Stalled, if_missed)] {
                let (mut sampling, mut id) = Sampling::start(&headers, share);
                sampling.take_verdict(verdict, &mut id);
                assert_eq!(sampling.span(), span, "{flags:?} {share:?} {verdict:?}");
                match flags {
                    Some(_) => assert_eq!(id.as_deref(), Some(TRACE)),
                    None => assert_eq!(id.map(|id| id.len()), span.map(|_| 32)),
                }
            }
        }
    }

    #[test]
    fn about_the_share_is_sampled() {
        fastrand::seed(1);
        let spans = (0..10_000).filter_map(|_| Sampling::start(&headers(&[]), Some(0.1)).0.span());
        assert!((900..1100).contains(&spans.count()));
    }
}

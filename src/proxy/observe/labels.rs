//! Chooses a request's class and labels.

use std::collections::BTreeMap;
use std::sync::Arc;

use hyper::HeaderMap;

use super::label_value;
use super::settings::Settings;
use crate::config::LabelSource;
use crate::export::metrics::RequestLabels;
use crate::meter::Meter;
use crate::meter::record::name_from;
use crate::meter::slo::{Class, Patterns, Traits};
use crate::meter::wire::Request;

/// The values that a client sent which are labels, or which a class matches on.
///
/// They are copies, because the originals would keep the connection's read buffer alive.
pub(super) struct ClientValues {
    /// One for each configured label, in order.
    labels: Box<[Option<String>]>,
    /// Each has the index of its name in [`Settings::class_headers`].
    for_classes: Box<[(usize, String)]>,
    /// The `Content-Length`, if a class matches on the size. It stands in for a body that is not
    /// read to its end.
    announced_size: u64,
}

/// This says how far the request's body can be trusted when a class is chosen.
#[derive(Clone, Copy)]
pub(super) enum Upload {
    /// It has been read as far as it will be.
    Read,
    /// The upstream does not take it, so the request counts as a stream without a model.
    Stuck,
}

impl ClientValues {
    pub(super) fn new(headers: &HeaderMap, settings: &Settings) -> Self {
        let labels = settings.labels.custom.iter().map(|label| match &label.source {
            LabelSource::Header(header) => {
                label_value::of_header(&label.form, non_empty(headers, header.as_str())?)
            }
            LabelSource::Claim { header, claim } => {
                label_value::of_claim(&label.form, non_empty(headers, header.as_str())?, claim)
            }
            LabelSource::Field(_) => None,
        });
        let mut for_classes = Vec::new();
        for (index, name) in settings.class_headers.iter().enumerate() {
            for value in headers.get_all(name) {
                for_classes.push((index, name_from(value.as_bytes())));
            }
        }
        let length = || headers.get("content-length")?.to_str().ok()?.parse().ok();
        let announced_size = if settings.matches_size { length().unwrap_or(0) } else { 0 };
        Self { labels: labels.collect(), for_classes: for_classes.into(), announced_size }
    }

    /// Fills in the labels whose fields the meter has found since the last call.
    pub(super) fn take_fields(&mut self, meter: &mut Meter, settings: &Settings) {
        for (index, value) in meter.take_fields() {
            let all = settings.labels.custom.iter().zip(&mut self.labels);
            let mut fields = all.filter(|(label, _)| matches!(label.source, LabelSource::Field(_)));
            if let Some((label, slot)) = fields.nth(index) {
                *slot = Some(label_value::of_field(&label.form, value));
            }
        }
    }

    /// The first class that matches the request.
    pub(super) fn select_class<'a>(
        &self,
        settings: &'a Settings,
        upstream: &str,
        request: &Request,
        upload: Upload,
    ) -> &'a Arc<Class> {
        let (model, expects_stream) = match upload {
            Upload::Read => (request.model(), request.expects_stream()),
            Upload::Stuck => (None, true),
        };
        let has_header = |name: &str, patterns: &Patterns| {
            self.for_classes.iter().any(|(index, value)| {
                settings.class_headers[*index] == name && patterns.matches(value)
            })
        };
        let has_label = |name: &str, patterns: &Patterns| {
            settings.labels.names().zip(&self.labels).any(|(label, value)| {
                &**label == name && value.as_ref().is_some_and(|value| patterns.matches(value))
            })
        };
        settings.classes.select(&Traits {
            upstream,
            operation: request.operation(),
            model,
            expects_stream,
            body_size: request.body_bytes().max(self.announced_size),
            has_header: &has_header,
            has_label: &has_label,
        })
    }

    /// The labels that the request asks for in the metrics.
    pub(super) fn for_metrics<'a>(
        &'a self,
        meter: &'a Meter,
        class: &'a Class,
    ) -> RequestLabels<'a> {
        RequestLabels {
            model: meter.model(),
            operation: meter.request().operation(),
            slo: &class.name,
            custom: &self.labels,
            is_accepted: meter.is_accepted(),
        }
    }

    /// The labels by name, for the record.
    pub(super) fn for_record(self, settings: &Settings) -> BTreeMap<Arc<str>, Option<String>> {
        settings.labels.names().cloned().zip(self.labels).collect()
    }
}

/// The first value of a request's header. An empty one counts as absent.
pub(super) fn non_empty<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a [u8]> {
    first_value(headers, name).filter(|value| !value.is_empty())
}

/// `name` must be in lower case. A head has few headers, so a scan costs less than the map's own
/// lookup, which parses and hashes the name.
pub(super) fn first_value<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a [u8]> {
    let key = headers.keys().find(|key| key.as_str() == name)?;
    headers.get(key).map(|value| value.as_bytes())
}

//! Chooses a request's class and labels. A value that cannot be read counts as absent.

use std::collections::BTreeMap;
use std::sync::Arc;

use aws_lc_rs::digest::{Digest, SHA256, digest};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD};
use hyper::HeaderMap;
use serde_json::value::RawValue;

use super::rules::Rules;
use crate::config::{LabelForm, LabelSource};
use crate::export::metrics::RequestLabels;
use crate::meter::Meter;
use crate::meter::record::name_from;
use crate::meter::slo::{Class, Patterns, Traits};
use crate::meter::wire::{FieldValue, Request};

/// The values that a client sent which are labels, or which a class matches on.
///
/// They are copies, because the originals would keep the connection's read buffer alive.
#[derive(Clone)]
pub struct ClientValues {
    /// One for each configured label, in order.
    labels: Box<[Option<String>]>,
    /// Each has the index of its name in [`Rules::class_headers`].
    for_classes: Box<[(usize, String)]>,
    /// The `Content-Length`, if a class matches on the size. It stands in for a body that is not
    /// read to its end.
    announced_size: u64,
}

/// How far the request's body can be trusted when a class is chosen.
#[derive(Clone, Copy)]
pub(super) enum BodyState {
    /// It has been read as far as it will be.
    Read,
    /// The upstream does not take it, so the request counts as a stream without a model.
    Stuck,
}

impl ClientValues {
    pub fn new(headers: &HeaderMap, rules: &Rules) -> Self {
        let labels = rules.labels.custom.iter().map(|label| match &label.source {
            LabelSource::Header(header) => {
                of_header(&label.form, non_empty(headers, header.as_str())?)
            }
            LabelSource::Claim { header, claim } => {
                of_claim(&label.form, non_empty(headers, header.as_str())?, claim)
            }
            LabelSource::Field(_) => None,
        });
        let mut for_classes = Vec::new();
        for (index, name) in rules.class_headers.iter().enumerate() {
            for value in headers.get_all(name) {
                for_classes.push((index, name_from(value.as_bytes())));
            }
        }
        let length = || headers.get("content-length")?.to_str().ok()?.parse().ok();
        let announced_size = if rules.matches_size { length().unwrap_or(0) } else { 0 };
        Self { labels: labels.collect(), for_classes: for_classes.into(), announced_size }
    }

    /// Fills in the labels whose fields the meter has found since the last call.
    pub(super) fn take_fields(&mut self, meter: &mut Meter, rules: &Rules) {
        for (index, value) in meter.take_fields() {
            let all = rules.labels.custom.iter().zip(&mut self.labels);
            let mut fields = all.filter(|(label, _)| matches!(label.source, LabelSource::Field(_)));
            if let Some((label, slot)) = fields.nth(index) {
                *slot = Some(of_field(&label.form, value));
            }
        }
    }

    /// The first class that matches the request.
    pub(super) fn select_class<'a>(
        &self,
        rules: &'a Rules,
        upstream: &str,
        request: &Request,
        body: BodyState,
    ) -> &'a Arc<Class> {
        let (model, expects_stream) = match body {
            BodyState::Read => (request.model(), request.expects_stream()),
            BodyState::Stuck => (None, true),
        };
        let has_header = |name: &str, patterns: &Patterns| {
            self.for_classes.iter().any(|(index, value)| {
                rules.class_headers[*index] == name && patterns.matches(value)
            })
        };
        let has_label = |name: &str, patterns: &Patterns| {
            rules.labels.names().zip(&self.labels).any(|(label, value)| {
                &**label == name && value.as_ref().is_some_and(|value| patterns.matches(value))
            })
        };
        rules.classes.select(&Traits {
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
    pub(super) fn for_record(self, rules: &Rules) -> BTreeMap<Arc<str>, Option<String>> {
        rules.labels.names().cloned().zip(self.labels).collect()
    }
}

/// The first value of a request's header. An empty one counts as absent.
pub(super) fn non_empty<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a [u8]> {
    first_value(headers, name).filter(|value| !value.is_empty())
}

/// `name` must be in lower case. A head has few headers, so a scan costs less than the map's own
/// lookup, which parses and hashes the name.
pub(super) fn first_value<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a [u8]> {
    headers.iter().find(|(key, _)| key.as_str() == name).map(|(_, value)| value.as_bytes())
}

fn of_header(form: &LabelForm, value: &[u8]) -> Option<String> {
    match form {
        LabelForm::Plain => Some(unless_credential(value)),
        LabelForm::Hashed { .. } => Some(show_hash(form, hash_credential(value)?)),
    }
}

/// Reads a string from the JWT in a header's value. The signature is not verified.
fn of_claim(form: &LabelForm, value: &[u8], claim: &str) -> Option<String> {
    // The token comes last, after any scheme.
    let token = str::from_utf8(value).ok()?.split_ascii_whitespace().next_back()?;
    let [_, payload, _] = token.splitn(4, '.').collect::<Vec<_>>()[..] else { return None };
    let payload = URL_SAFE_NO_PAD.decode(payload.trim_end_matches('=')).ok()?;
    let claims = str::from_utf8(&payload).ok()?;
    // A claim's own name is often a URL, so its dots are a path only if there is no such name.
    let nested = || claim.split('.').try_fold(claims, member);
    let text = member(claims, claim).or_else(nested)?;
    let text = serde_json::from_str(text).ok().filter(|text: &String| !text.is_empty())?;
    Some(match form {
        LabelForm::Plain => unless_credential(text.as_bytes()),
        LabelForm::Hashed { .. } => show_hash(form, digest(&SHA256, text.as_bytes())),
    })
}

/// The JSON of an object's member. The others are only skipped, which costs far less than a tree.
fn member<'a>(object: &'a str, key: &str) -> Option<&'a str> {
    let members: BTreeMap<String, &RawValue> = serde_json::from_str(object).ok()?;
    members.get(key).map(|value| value.get())
}

fn of_field(form: &LabelForm, value: FieldValue) -> String {
    match value {
        FieldValue::Text(text) => unless_credential(text.as_bytes()),
        FieldValue::Hash(hash) => show_hash(form, hash),
    }
}

/// Shows a value as it is, unless it begins like a credential: then it is hashed unasked.
fn unless_credential(value: &[u8]) -> String {
    let (scheme, rest) = split_scheme(value);
    // "Basic plan" is no credential.
    let is_basic = || decode_basic(rest).is_some_and(|pair| str::from_utf8(&pair).is_ok());
    let is_credential = !rest.is_empty()
        && (scheme.eq_ignore_ascii_case(b"bearer")
            || scheme.eq_ignore_ascii_case(b"basic") && is_basic());
    match is_credential.then(|| hash_credential(value)) {
        Some(Some(hash)) => show_hash(&LabelForm::Plain, hash),
        Some(None) => "hidden".into(),
        None => name_from(value),
    }
}

/// Hashes a bearer's token, the user's name of `Basic`, or else the whole value.
///
/// A password stays out, because a weak one could be guessed from its hash.
fn hash_credential(value: &[u8]) -> Option<Digest> {
    let hash = |bytes: &[u8]| (!bytes.is_empty()).then(|| digest(&SHA256, bytes));
    let (scheme, rest) = split_scheme(value);
    if scheme.eq_ignore_ascii_case(b"bearer") {
        hash(rest)
    } else if scheme.eq_ignore_ascii_case(b"basic") {
        let pair = decode_basic(rest)?;
        hash(&pair[..memchr::memchr(b':', &pair)?])
    } else {
        hash(value.trim_ascii())
    }
}

fn split_scheme(value: &[u8]) -> (&[u8], &[u8]) {
    let value = value.trim_ascii();
    let (scheme, rest) =
        value.split_at(value.iter().position(u8::is_ascii_whitespace).unwrap_or(value.len()));
    (scheme, rest.trim_ascii())
}

fn decode_basic(encoded: &[u8]) -> Option<Vec<u8>> {
    STANDARD_NO_PAD.decode(encoded.split(|&byte| byte == b'=').next()?).ok()
}

/// The first hex digits of the hash, or the name that `form` has for them.
fn show_hash(form: &LabelForm, hash: Digest) -> String {
    let start = &hash.as_ref()[..LabelForm::HASH_DIGITS / 2];
    let digits: String = start.iter().map(|byte| format!("{byte:02x}")).collect();
    match form {
        LabelForm::Hashed { names } if let Some(name) = names.get(&digits) => {
            name_from(name.as_bytes())
        }
        _ => digits,
    }
}

#[cfg(test)]
mod tests {
    use base64::engine::general_purpose::STANDARD;

    use super::*;

    /// The first example of the SHA-256 standard, "abc".
    const ABC: &str = "ba7816bf8f01";

    fn hashed() -> LabelForm {
        LabelForm::Hashed { names: Default::default() }
    }

    #[test]
    fn a_hash_leaves_out_the_scheme_and_the_password() {
        let basic = |pair: &str| format!("Basic {}", STANDARD.encode(pair));
        for value in ["abc", "Bearer abc", "bEARER \t abc ", &basic("abc:a"), &basic("abc:b:c")] {
            assert_eq!(of_header(&hashed(), value.as_bytes()).unwrap(), ABC, "{value}");
        }
        for value in ["Bearer", "Bearer ", "Basic", "Basic ?", &basic("abc"), &basic(":a"), " "] {
            assert_eq!(of_header(&hashed(), value.as_bytes()), None, "{value}");
        }
    }

    #[test]
    fn a_basic_credential_without_a_user_is_hidden() {
        for (value, shown) in [
            ("Basic OnNlY3JldA==", "hidden"),
            ("Basic c2stc2VjcmV0a2V5", "hidden"),
            ("Basic YWJjOnNlY3JldA", ABC),
            ("Basic plan", "Basic plan"),
        ] {
            assert_eq!(unless_credential(value.as_bytes()), shown);
        }
    }

    #[test]
    fn a_credential_is_hashed_unasked_wherever_it_comes_from() {
        let basic = format!("Basic {}", STANDARD.encode("abc:secret"));
        for (value, shown) in [
            ("Bearer abc", ABC),
            (" bearer\tabc", ABC),
            (&basic, ABC),
            ("Basic plan", "Basic plan"),
            ("Bearers abc", "Bearers abc"),
        ] {
            let claims = serde_json::json!({ "org": value }).to_string();
            let token = format!("h.{}.s", URL_SAFE_NO_PAD.encode(claims));
            let labels = [
                of_header(&LabelForm::Plain, value.as_bytes()).unwrap(),
                of_claim(&LabelForm::Plain, token.as_bytes(), "org").unwrap(),
                of_field(&LabelForm::Plain, FieldValue::Text(value.into())),
            ];
            assert_eq!(labels, [shown; 3], "{value}");
        }
    }

    #[test]
    fn values_that_differ_only_far_from_their_start_have_different_hashes() {
        let hash = |end: &str| of_header(&hashed(), ("a".repeat(1000) + end).as_bytes());
        assert_ne!(hash("1"), hash("2"));
    }

    #[test]
    fn a_claim_is_a_string_in_the_middle_part_of_a_token() {
        let claims = r#"{"org":"é?>>","https://a.example/t":"url","a":{"b":"abc"},"n":1,"e":""}"#;
        let payload = URL_SAFE_NO_PAD.encode(claims);
        let read = |value: &str, claim| of_claim(&LabelForm::Plain, value.as_bytes(), claim);
        let token = format!("Bearer h.{payload}.s");
        for value in [&token, &format!("h.{payload}.s"), &format!("bearer  h.{payload}==.")] {
            assert_eq!(read(value, "org").unwrap(), "é?>>", "{value}");
        }
        assert_eq!(read(&token, "https://a.example/t").unwrap(), "url");
        assert_eq!(read(&token, "a.b").unwrap(), "abc");
        assert_eq!(of_claim(&hashed(), token.as_bytes(), "a.b").unwrap(), ABC);
        for claim in ["a", "n", "e", "none", "org.a"] {
            assert_eq!(read(&token, claim), None, "{claim}");
        }
        let deep = format!("h.{}.s", URL_SAFE_NO_PAD.encode("[".repeat(20_000)));
        for value in ["Bearer", "a.b.c", &payload, &format!("{token}.x.y"), &deep] {
            assert_eq!(read(value, "org"), None);
        }
    }
}

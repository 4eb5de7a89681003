//! Works out what a label shows of a header, a claim or a field. A value that cannot be read
//! counts as absent.

use aws_lc_rs::digest::{Digest, SHA256, digest};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use serde_json::Value;

use crate::config::LabelForm;
use crate::meter::record::name_from;
use crate::meter::wire::FieldValue;

pub(super) fn of_header(form: &LabelForm, value: &[u8]) -> Option<String> {
    match form {
        LabelForm::Plain => Some(name_from(value)),
        LabelForm::Hashed { .. } => Some(show_hash(form, hash_credential(value)?)),
    }
}

/// Reads a string from the JWT in a header's value. The signature is not verified.
pub(super) fn of_claim(form: &LabelForm, value: &[u8], claim: &str) -> Option<String> {
    // The token comes last, after any scheme.
    let token = str::from_utf8(value).ok()?.split_ascii_whitespace().next_back()?;
    let [_, payload, _] = token.splitn(4, '.').collect::<Vec<_>>()[..] else { return None };
    let payload = URL_SAFE_NO_PAD.decode(payload.trim_end_matches('=')).ok()?;
    let claims: Value = serde_json::from_slice(&payload).ok()?;
    // A claim's own name is often a URL, so its dots are a path only if there is no such name.
    let nested = || claim.split('.').try_fold(&claims, |object, key| object.get(key));
    let text = claims.get(claim).or_else(nested)?.as_str().filter(|text| !text.is_empty())?;
    Some(match form {
        LabelForm::Plain => name_from(text.as_bytes()),
        LabelForm::Hashed { .. } => show_hash(form, digest(&SHA256, text.as_bytes())),
    })
}

pub(super) fn of_field(form: &LabelForm, value: FieldValue) -> String {
    match value {
        FieldValue::Text(text) => text,
        FieldValue::Hash(hash) => show_hash(form, hash),
    }
}

/// Hashes a bearer's token, the user's name of `Basic`, or else the whole value.
///
/// A password stays out, because a weak one could be guessed from its hash.
fn hash_credential(value: &[u8]) -> Option<Digest> {
    let hash = |bytes: &[u8]| (!bytes.is_empty()).then(|| digest(&SHA256, bytes));
    let value = value.trim_ascii();
    let scheme = value.split(u8::is_ascii_whitespace).next()?;
    let rest = value[scheme.len()..].trim_ascii();
    if scheme.eq_ignore_ascii_case(b"bearer") {
        hash(rest)
    } else if scheme.eq_ignore_ascii_case(b"basic") {
        let pair = STANDARD.decode(rest).ok()?;
        hash(&pair[..memchr::memchr(b':', &pair)?])
    } else {
        hash(value)
    }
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
    use super::*;

    /// This is the first example of the SHA-256 standard, "abc".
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

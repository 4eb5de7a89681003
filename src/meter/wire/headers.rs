//! Access to HTTP headers that depends on no HTTP library.

use memchr::memchr;

/// A function that returns a header's value, given its name in lower case.
pub type Headers<'a> = &'a dyn Fn(&str) -> Option<&'a [u8]>;

/// Whether a `Content-Type` names this media type, with any parameters.
pub(super) fn has_media_type(content_type: &[u8], name: &str) -> bool {
    let media_type = content_type.split(|&byte| byte == b';').next().unwrap_or_default();
    media_type.trim_ascii().eq_ignore_ascii_case(name.as_bytes())
}

/// The value of a parameter in a header such as `form-data; name="model"`, without its quotes.
pub(super) fn parameter<'a>(header: &'a [u8], wanted: &str) -> Option<&'a [u8]> {
    split_outside_quotes(header, b';').find_map(|parameter| {
        let (name, value) = parameter.split_at(memchr(b'=', parameter)?);
        let value = value[1..].trim_ascii();
        let unquoted = value.strip_prefix(b"\"").and_then(|value| value.strip_suffix(b"\""));
        name.trim_ascii().eq_ignore_ascii_case(wanted.as_bytes()).then(|| unquoted.unwrap_or(value))
    })
}

/// Splits a header's value at each `separator` that is not in a quoted string, and trims the parts.
pub(super) fn split_outside_quotes(value: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let (mut is_quoted, mut is_escaped) = (false, false);
    let parts = value.split(move |&byte| {
        is_quoted ^= byte == b'"' && !is_escaped;
        is_escaped = is_quoted && byte == b'\\' && !is_escaped;
        byte == separator && !is_quoted
    });
    parts.map(<[u8]>::trim_ascii)
}

//! Newline-delimited JSON, in which each line is one document.

use memchr::memchr;

use crate::meter::wire::documents::{Documents, Item};

pub(super) const MEDIA_TYPES: [&str; 3] =
    ["application/x-ndjson", "application/ndjson", "application/jsonl"];

pub(super) fn feed(mut input: &[u8], documents: &mut Documents, emit: &mut impl FnMut(Item<'_>)) {
    while let Some(end) = memchr(b'\n', input) {
        documents.feed(&input[..end]);
        documents.end(emit);
        input = &input[end + 1..];
    }
    documents.feed(input);
}

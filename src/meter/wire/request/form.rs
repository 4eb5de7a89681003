//! Picks what a request asks for out of an upload, which is a form and not JSON.

use crate::meter::record::MAX_RAW_NAME;
use crate::meter::wire::json::Value;
use crate::meter::wire::multipart::{FieldPiece, Multipart};

/// Reads the few short fields of a form that matter, as the values that JSON would have.
pub(super) struct FormReader<F: 'static> {
    multipart: Multipart,
    wanted: &'static [(&'static str, F)],
    /// The meaning of the field that is being read, if it is wanted.
    field: Option<F>,
    /// The start of that field's value.
    value: Vec<u8>,
}

impl<F: Copy> FormReader<F> {
    pub(super) fn new(multipart: Multipart, wanted: &'static [(&'static str, F)]) -> Self {
        Self { multipart, wanted, field: None, value: Vec::new() }
    }

    pub(super) fn is_done(&self) -> bool {
        self.multipart.is_done()
    }

    /// Passes each wanted field to `found`, and the pieces of all text fields to `copy`.
    pub(super) fn feed(
        &mut self,
        input: &[u8],
        mut found: impl FnMut(F, Value<'_>),
        mut copy: impl FnMut(FieldPiece<'_>),
    ) {
        self.multipart.feed(input, &mut |piece| {
            copy(piece);
            match (piece, self.field) {
                (FieldPiece::Name(name), _) => {
                    let wanted = self.wanted.iter().find(|(key, _)| key.as_bytes() == name);
                    self.field = wanted.map(|&(_, field)| field);
                    self.value.clear();
                }
                (FieldPiece::Text(text), Some(_)) => {
                    self.value.extend(text.iter().take(MAX_RAW_NAME - self.value.len()));
                }
                (FieldPiece::End, Some(field)) => found(field, Value::String(&self.value)),
                (_, None) => {}
            }
        });
    }
}

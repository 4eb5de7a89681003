//! Plain JSON, in which only the syntax shows where a document ends.

use super::streaming::Streaming;
use crate::meter::wire::documents::{DocumentKind, DocumentState, Documents, Item};

/// Splits a body that is plain JSON into documents.
pub(super) enum JsonValues {
    /// The body is one object, or several in a row.
    Objects,
    /// The body is an array whose `[` has been read: Gemini's stream, or a batch of answers.
    Array { elements: u32 },
    /// The array has ended or a document was malformed, so the rest is ignored.
    Ended,
}

impl JsonValues {
    pub(super) fn feed(
        &mut self,
        mut input: &[u8],
        streaming: &mut Streaming,
        documents: &mut Documents,
        emit: &mut impl FnMut(Item<'_>),
    ) {
        while let Some(&first) = input.first() {
            let is_between = documents.state() == DocumentState::Empty;
            match self {
                Self::Ended => return,
                _ if is_between && first.is_ascii_whitespace() => input = input.trim_ascii_start(),
                Self::Array { .. } if is_between && first == b',' => input = &input[1..],
                Self::Array { .. } if is_between && first == b']' => {
                    emit(Item::End);
                    *self = Self::Ended;
                }
                Self::Objects | Self::Array { .. } => {
                    documents.parse(&mut input);
                    if documents.state() == DocumentState::Open {
                        return;
                    }
                    self.end_document(streaming, documents, emit);
                }
            }
        }
    }

    fn end_document(
        &mut self,
        streaming: &mut Streaming,
        documents: &mut Documents,
        emit: &mut impl FnMut(Item<'_>),
    ) {
        let is_malformed = documents.state() == DocumentState::Malformed;
        if streaming.allows_bytes && !streaming.is_streamed {
            documents.allow_anything();
        }
        if let Self::Array { elements } = self {
            documents.batch_index = if streaming.is_streamed { None } else { Some(*elements) };
            *elements = elements.saturating_add(1);
            documents.end(emit);
        } else if streaming.is_streamed {
            documents.end(emit);
        } else {
            match documents.end(emit) {
                // The server sends a stream of lines under the content type of a whole body.
                DocumentKind::Partial if streaming.is_expected => streaming.is_streamed = true,
                DocumentKind::Partial | DocumentKind::Final => emit(Item::End),
                DocumentKind::NoEvent => {}
            }
        }
        if is_malformed {
            *self = Self::Ended;
        }
    }
}

//! Finds where each document of a response begins and ends.

mod amazon;
pub mod event_stream;
pub mod sse;

use memchr::memchr;

use super::dialect::{self, Body};
use super::documents::{DocumentKind, DocumentState, Documents, Item};
use super::request::Request;
use super::{Headers, has_media_type};
use crate::meter::record::Fault;
use amazon::Payloads;
use event_stream::EventStream;
use sse::Sse;

/// Splits a decoded body into documents, in whichever framing the response uses.
pub(super) struct Framer {
    framing: Framing,
    streaming: Streaming,
    has_had_bytes: bool,
}

enum Framing {
    /// The first byte of the body will decide, since content types are often wrong.
    Undetected,
    Sse(Sse),
    Lines,
    Json(JsonValues),
    Amazon(Box<AmazonStream>),
    /// The body has no documents. In a stream, each of its pieces is output.
    Bytes,
    /// The rest of the body is ignored.
    Closed,
}

/// Amazon's event stream, which can hold another framing.
struct AmazonStream {
    messages: EventStream,
    payloads: Payloads,
    /// Never another event stream.
    inner: Framer,
}

impl Framer {
    /// Chooses the framing by the response's `Content-Type`.
    pub(super) fn new(headers: Headers<'_>, request: &Request) -> Self {
        let content_type = headers("content-type").unwrap_or_default();
        let framer = Self::of_type(content_type, request);
        if !has_media_type(content_type, event_stream::MEDIA_TYPE) || !framer.reads_content() {
            return framer;
        }
        let mut inner =
            Self::of_type(headers(amazon::INNER_CONTENT_TYPE).unwrap_or_default(), request);
        if !request.operation().generates() {
            // Such an answer is one document, in however many pieces it comes.
            inner.streaming.is_streamed = false;
            inner.streaming.is_expected = false;
        }
        let stream =
            AmazonStream { messages: EventStream::default(), payloads: Payloads::default(), inner };
        Self { framing: Framing::Amazon(Box::new(stream)), ..framer }
    }

    /// Chooses among the framings that hold no other.
    fn of_type(content_type: &[u8], request: &Request) -> Self {
        let is = |name: &str| has_media_type(content_type, name);
        let body = match dialect::of(request.api()).body {
            // Audio can stream as bare bytes, but tokens cannot.
            Body::DocumentsOrBytes
                if request.always_streams() && request.operation().is_countable() =>
            {
                Body::Documents
            }
            body => body,
        };
        let (framing, is_streamed) = if body == Body::Bytes {
            let is_stream = is("text/event-stream")
                || LINES_TYPES.into_iter().any(is)
                || is(event_stream::MEDIA_TYPE);
            (Framing::Bytes, is_stream)
        } else if is("text/event-stream") {
            (Framing::Sse(Sse::default()), true)
        } else if LINES_TYPES.into_iter().any(is) {
            (Framing::Lines, true)
        } else if is(event_stream::MEDIA_TYPE) {
            (Framing::Undetected, true)
        } else if is("application/json") {
            (Framing::Undetected, request.always_streams())
        } else if body == Body::DocumentsOrBytes {
            (Framing::Bytes, request.always_streams())
        } else if !request.operation().generates() && VECTOR_TYPES.into_iter().any(is) {
            (Framing::Bytes, false)
        } else {
            (Framing::Undetected, request.expects_stream())
        };
        let streaming = Streaming {
            is_streamed,
            is_expected: request.expects_stream(),
            allows_bytes: body != Body::Documents,
        };
        Self { framing, streaming, has_had_bytes: false }
    }

    pub(super) fn is_streamed(&self) -> bool {
        self.streaming.is_streamed
    }

    /// Whether the body's content matters, and not only when it comes.
    pub(super) fn reads_content(&self) -> bool {
        !matches!(self.framing, Framing::Bytes)
    }

    /// Reads the next piece of the body. After an error, nothing more can be read.
    pub(super) fn feed(
        &mut self,
        input: &[u8],
        documents: &mut Documents,
        emit: &mut impl FnMut(Item<'_>),
    ) -> Result<(), Fault> {
        match &mut self.framing {
            Framing::Amazon(stream) => return stream.feed(input, documents, emit),
            _ => self.feed_documents(input, documents, emit),
        }
        Ok(())
    }

    fn feed_documents(
        &mut self,
        mut input: &[u8],
        documents: &mut Documents,
        emit: &mut impl FnMut(Item<'_>),
    ) {
        if matches!(self.framing, Framing::Undetected) {
            self.detect(&mut input, emit);
        }
        match &mut self.framing {
            Framing::Sse(sse) => sse.feed(input, &mut |piece| piece.deliver(documents, emit)),
            Framing::Lines => feed_lines(input, documents, emit),
            Framing::Json(values) => values.feed(input, &mut self.streaming, documents, emit),
            Framing::Bytes if !input.is_empty() => {
                self.has_had_bytes = true;
                documents.emit_bytes(self.is_streamed(), emit);
            }
            Framing::Amazon(_) | Framing::Bytes | Framing::Undetected | Framing::Closed => {}
        }
    }

    /// Ends the body, which may have stopped in the middle of a document.
    pub(super) fn finish(&mut self, documents: &mut Documents, emit: &mut impl FnMut(Item<'_>)) {
        match &mut self.framing {
            Framing::Sse(sse) => sse.finish(&mut |piece| piece.deliver(documents, emit)),
            Framing::Amazon(stream) => {
                stream.payloads.finish(documents);
                return stream.inner.finish(documents, emit);
            }
            _ => {}
        }
        documents.finish(emit);
    }

    /// Completes an answer that needs no more than a clean end of its body.
    pub(super) fn end_cleanly(&self, documents: &mut Documents, emit: &mut impl FnMut(Item<'_>)) {
        let is_complete = match self.framing {
            Framing::Bytes => self.streaming.allows_bytes || self.has_had_bytes,
            Framing::Amazon(ref stream)
                if !stream.inner.reads_content() && !stream.inner.is_streamed() =>
            {
                return stream.inner.end_cleanly(documents, emit);
            }
            Framing::Undetected | Framing::Json(_) => {
                self.streaming.allows_bytes && documents.state() != DocumentState::Open
            }
            _ => false,
        };
        if is_complete {
            documents.emit_terminal(emit);
        }
    }

    pub(super) fn close(&mut self) {
        self.framing = Framing::Closed;
    }

    /// Chooses the framing by the first byte that is not whitespace, if `input` has one.
    fn detect(&mut self, input: &mut &[u8], emit: &mut impl FnMut(Item<'_>)) {
        *input = input.trim_ascii_start();
        let Streaming { is_expected, allows_bytes, .. } = self.streaming;
        match input.first() {
            None => {}
            Some(b'{') => self.framing = Framing::Json(JsonValues::Objects),
            Some(b'[') => {
                self.framing = Framing::Json(JsonValues::Array { elements: 0 });
                *input = &input[1..];
            }
            // These begin `data`, `event`, `id`, `retry` and a comment.
            Some(b'd' | b'e' | b'i' | b'r' | b':') if is_expected || !allows_bytes => {
                self.framing = Framing::Sse(Sse::default());
                self.streaming.is_streamed = true;
            }
            Some(_) if allows_bytes => self.framing = Framing::Bytes,
            Some(_) => {
                emit(Item::Skipped(Fault::UnknownShape));
                self.close();
            }
        }
    }
}

impl AmazonStream {
    #[cold]
    fn feed(
        &mut self,
        input: &[u8],
        documents: &mut Documents,
        emit: &mut impl FnMut(Item<'_>),
    ) -> Result<(), Fault> {
        self.messages.feed(input, &mut |piece| {
            if let Some(part) = self.payloads.deliver(piece, documents, emit) {
                self.inner.feed_documents(part, documents, emit);
            }
        })
    }
}

/// The media types in which servers send vectors as bytes.
const VECTOR_TYPES: [&str; 4] = [
    "application/octet-stream",
    "application/x-npy",
    "application/msgpack",
    "application/x-msgpack",
];

/// What is known about whether a response is a stream. A framing may find out that it is one.
struct Streaming {
    is_streamed: bool,
    /// Whether the request asked for a stream.
    is_expected: bool,
    /// Whether the API's answer can be anything, unless it is a stream of events.
    allows_bytes: bool,
}

/// Splits a body that is plain JSON into documents.
enum JsonValues {
    /// The body is one object, or several in a row.
    Objects,
    /// The body is an array whose `[` has been read: Gemini's stream, or a batch of answers.
    Array { elements: u32 },
    /// The array has ended or a document was malformed, so the rest is ignored.
    Ended,
}

impl JsonValues {
    fn feed(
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

const LINES_TYPES: [&str; 3] = ["application/x-ndjson", "application/ndjson", "application/jsonl"];

/// Splits newline-delimited JSON, in which each line is one document.
fn feed_lines(mut input: &[u8], documents: &mut Documents, emit: &mut impl FnMut(Item<'_>)) {
    while let Some(end) = memchr(b'\n', input) {
        documents.feed(&input[..end]);
        documents.end(emit);
        input = &input[end + 1..];
    }
    documents.feed(input);
}

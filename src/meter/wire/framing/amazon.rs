//! What Bedrock and SageMaker put into the messages of Amazon's event stream.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::event_stream::Piece;
use crate::meter::wire::documents::{Documents, Item};
use crate::meter::wire::event::Failure;
use crate::meter::wire::json::{Parser, Shape, Value, Visitor};

/// The header in which SageMaker names the framing inside its stream.
pub(super) const INNER_CONTENT_TYPE: &str = "x-amzn-sagemaker-content-type";

/// Reads each event's payload in the way that the event's type calls for.
#[derive(Default)]
pub(super) struct Payloads {
    current: Payload,
    /// Whether the stream is SageMaker's, in which a document can be open between two events.
    has_had_parts: bool,
    /// Whether an exception has come. Clients read nothing after it.
    has_failed: bool,
    encoded: EncodedDocument,
}

/// What the current event's payload is.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Payload {
    #[default]
    Ignored,
    /// It is JSON whose meaning is in the event's type. Dialects get it as `{"TYPE": PAYLOAD}`,
    /// which is also how Nova writes Converse's events into a chunk.
    Named,
    /// It is JSON with one document in base64.
    Encoded,
    /// It is a piece of a body in another framing.
    Part,
}

impl Payloads {
    /// Passes the piece on to the reader of documents, or returns it if it is for the framing
    /// inside the stream.
    pub(super) fn deliver<'a>(
        &mut self,
        piece: Piece<'a>,
        documents: &mut Documents,
        emit: &mut impl FnMut(Item<'_>),
    ) -> Option<&'a [u8]> {
        match (piece, self.current) {
            _ if self.has_failed => {}
            (Piece::Event(b"PayloadPart"), _) => {
                self.current = Payload::Part;
                self.has_had_parts = true;
            }
            (Piece::Event(_), _) if self.has_had_parts => self.current = Payload::Ignored,
            (Piece::Event(b"chunk"), _) => self.current = Payload::Encoded,
            (Piece::Event(name), _) => {
                self.current = Payload::Named;
                for bytes in [b"{\"", name, b"\":"] {
                    documents.stage(bytes);
                }
            }
            (Piece::Payload(bytes), Payload::Part) => return Some(bytes),
            (Piece::Payload(bytes), Payload::Named) => documents.stage(bytes),
            (Piece::Payload(bytes), Payload::Encoded) => self.encoded.feed(bytes, documents),
            (Piece::End, Payload::Named) => {
                documents.stage(b"}");
                self.end_document(documents, emit);
            }
            (Piece::End, Payload::Encoded) => {
                self.encoded.end(documents);
                self.end_document(documents, emit);
            }
            (Piece::Payload(_) | Piece::End, _) => {}
            (Piece::Error(name), _) => {
                self.has_failed = true;
                documents.emit_failure(Failure::of_code(Value::String(name)), emit);
            }
        }
        None
    }

    /// Ends the body. The document of a message that was cut short never reached the client.
    pub(super) fn finish(&self, documents: &mut Documents) {
        if matches!(self.current, Payload::Named | Payload::Encoded) {
            documents.discard();
        }
    }

    fn end_document(&mut self, documents: &mut Documents, emit: &mut impl FnMut(Item<'_>)) {
        self.current = Payload::Ignored;
        documents.end(emit);
    }
}

/// Decodes the document in `{"bytes": BASE64}` as it arrives.
struct EncodedDocument {
    parser: Parser<()>,
    /// The text that is not decoded yet, which is less than a [`BLOCK`].
    encoded: Vec<u8>,
}

impl Default for EncodedDocument {
    fn default() -> Self {
        static SHAPE: Shape<()> = Shape::Object(&[("bytes", Shape::Text(()))]);
        Self { parser: Parser::new(&SHAPE), encoded: Vec::new() }
    }
}

impl EncodedDocument {
    fn feed(&mut self, input: &[u8], documents: &mut Documents) {
        self.parser.push(input, &mut Base64 { encoded: &mut self.encoded, documents });
    }

    fn end(&mut self, documents: &mut Documents) {
        if !self.parser.is_done() {
            documents.mark_malformed();
        }
        self.parser.reset();
        self.encoded.clear();
    }
}

/// Decodes a string into the current document. It works in blocks of a fixed size, so that the
/// result does not depend on where the string was cut.
struct Base64<'a> {
    encoded: &'a mut Vec<u8>,
    documents: &'a mut Documents,
}

impl Base64<'_> {
    fn decode_block(&mut self) {
        let mut decoded = [0; BLOCK];
        match BASE64_STANDARD.decode_slice(&self.encoded, &mut decoded) {
            Ok(length) => self.documents.stage(&decoded[..length]),
            Err(_) => self.documents.mark_malformed(),
        }
        self.encoded.clear();
    }
}

impl Visitor<()> for Base64<'_> {
    fn value(&mut self, (): (), _: Value<'_>) {}

    fn text(&mut self, (): (), mut piece: &[u8]) {
        while let Some((head, rest)) = piece.split_at_checked(BLOCK - self.encoded.len()) {
            self.encoded.extend_from_slice(head);
            self.decode_block();
            piece = rest;
        }
        self.encoded.extend_from_slice(piece);
    }

    fn end(&mut self, (): ()) {
        self.decode_block();
    }
}

/// So many characters are decoded at once. It must be a multiple of four.
const BLOCK: usize = 256;

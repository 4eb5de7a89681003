//! Reads a request's body as it passes, whether it is JSON or a form, and compressed or not.

use std::sync::Arc;

use super::Request;
use super::fields::{FieldReader, FieldValue, WantedField};
use super::form::FormReader;
use super::table::{DOCUMENT, FORM, Field};
use crate::base::budget::Budget;
use crate::meter::record::{Fault, Operation};
use crate::meter::wire::bom::Bom;
use crate::meter::wire::decode::{Decoder, InflationLimit};
use crate::meter::wire::json::{Parser, Visitor};
use crate::meter::wire::multipart::{FieldPiece, Multipart};
use crate::meter::wire::route::Route;

/// Reads a request's body in pieces of any size, and fills in a [`Request`].
pub struct RequestReader {
    pub(super) request: Request,
    /// This is `None` once the body has ended or turned out to be unreadable.
    syntax: Option<Syntax>,
    decoder: Result<Option<Box<Decoder>>, Fault>,
    fields: Option<Box<FieldReader>>,
    bom: Bom,
    is_cut_short: bool,
}

/// How a request's body is written.
enum Syntax {
    Json(Parser<Field>),
    Form(Box<FormReader<Field>>),
}

impl Syntax {
    fn feed(
        &mut self,
        mut piece: &[u8],
        request: &mut Request,
        mut fields: Option<&mut FieldReader>,
    ) -> Result<(), Fault> {
        match self {
            Self::Json(parser) => {
                if let Some(fields) = fields {
                    fields.feed(piece);
                }
                parser.feed(&mut piece, request).map_err(|_| Fault::MalformedRequest)
            }
            Self::Form(form) => {
                let copy = |piece: FieldPiece<'_>| {
                    if let Some(fields) = &mut fields {
                        fields.feed_form(piece);
                    }
                };
                form.feed(piece, |field, value| request.value(field, value), copy);
                Ok(())
            }
        }
    }

    fn is_done(&self) -> bool {
        match self {
            Self::Json(parser) => parser.is_done(),
            Self::Form(form) => form.is_done(),
        }
    }
}

impl RequestReader {
    pub fn new(route: Route, content_encoding: Option<&[u8]>, decoder_budget: &Budget) -> Self {
        Self {
            request: Request::new(route),
            syntax: Some(Syntax::Json(Parser::new(&DOCUMENT))),
            decoder: Decoder::new(content_encoding, InflationLimit::REQUEST, decoder_budget),
            fields: None,
            bom: Bom::new(),
            is_cut_short: true,
        }
    }

    pub fn request(&self) -> &Request {
        &self.request
    }

    /// Reads the body as a form, if its content type is that of one. It must be called before the
    /// body's first piece.
    pub fn allow_form(&mut self, content_type: &[u8]) {
        if let Some(multipart) = Multipart::new(content_type) {
            self.syntax = Some(Syntax::Form(Box::new(FormReader::new(multipart, FORM))));
        }
    }

    /// Names the model, unless the path has. One in the body still comes first.
    pub fn suggest_model(&mut self, model: &str) {
        self.request.route.model.get_or_insert_with(|| model.into());
    }

    /// Takes the operation that the answer shows, where the request could not tell it.
    pub fn answered_as(&mut self, operation: Operation) {
        if self.request.may_be_for_tei() {
            self.request.operation = operation;
        }
    }

    /// Also looks for these fields. It must be called before the body's first piece.
    pub fn look_for(&mut self, fields: Arc<[WantedField]>) {
        self.fields = Some(Box::new(FieldReader::new(fields)));
    }

    /// Takes the fields that were found since the last call, each with its index.
    pub fn take_fields(&mut self) -> impl Iterator<Item = (usize, FieldValue)> {
        self.fields.iter_mut().flat_map(|fields| fields.take())
    }

    /// Reads the next piece of the body, and passes the decoded bytes to `copy`. After a fault, it
    /// only counts bytes, so each request has at most one fault.
    pub fn feed(&mut self, bytes: &[u8], mut copy: impl FnMut(&[u8])) -> Result<(), Fault> {
        let Some(syntax) = &mut self.syntax else {
            self.request.body_bytes += bytes.len() as u64;
            return Ok(());
        };
        let mut result = Ok(());
        let mut read = |piece: &[u8]| {
            copy(piece);
            self.request.body_bytes += piece.len() as u64;
            if result.is_ok() {
                let fields = self.fields.as_deref_mut();
                result = syntax.feed(self.bom.strip(piece), &mut self.request, fields);
            }
        };
        let decoded = match &mut self.decoder {
            Ok(None) => {
                read(bytes);
                Ok(())
            }
            Ok(Some(decoder)) => decoder.feed(bytes, &mut read),
            Err(fault) => Err(*fault),
        };
        let result = decoded.and(result);
        self.is_cut_short = result.is_ok() && !syntax.is_done();
        if result.is_err() {
            self.stop_parsing();
        }
        // The body of an unknown API may be anything.
        if self.request.operation == Operation::Other { Ok(()) } else { result }
    }

    /// Whether the document has not reached its end. It is `false` for an unreadable body.
    pub fn is_cut_short(&self) -> bool {
        self.is_cut_short
    }

    /// Frees all but the [`Request`], including any field that was not taken.
    pub fn close(&mut self) {
        self.stop_parsing();
        self.fields = None;
    }

    fn stop_parsing(&mut self) {
        self.syntax = None;
        self.decoder = Ok(None);
    }
}

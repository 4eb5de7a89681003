//! Turns the body of a 2xx response into events.

use super::decode::{Bom, Decoder, InflationLimit};
use super::documents::{Documents, Item};
use super::event::Failure;
use super::framing::Framer;
use super::json::{Parser, Shape, Value, Visitor};
use super::request::Request;
use super::usage::{Counter, Usage};
use super::{Headers, dialect};
use crate::base::budget::Budget;
use crate::meter::record::Fault;

/// Reads a response's body in pieces of any size, and emits the items that it finds.
pub struct ResponseReader {
    decoder: Option<Box<Decoder>>,
    bom: Bom,
    framer: Framer,
    documents: Documents,
}

impl ResponseReader {
    /// With a `text_budget`, events carry their text and not only its length.
    pub fn new(
        request: &Request,
        headers: Headers<'_>,
        decoder_budget: &Budget,
        text_budget: Option<&Budget>,
    ) -> Result<Self, Fault> {
        let framer = Framer::new(headers, request);
        let encoding = headers("content-encoding").filter(|_| framer.reads_content());
        Ok(Self {
            decoder: Decoder::new(encoding, InflationLimit::RESPONSE, decoder_budget)?,
            bom: Bom::new(),
            framer,
            documents: Documents::new(request, text_budget),
        })
    }

    /// Reads the next piece of the body. After an error, nothing more can be read.
    pub fn feed(&mut self, bytes: &[u8], emit: &mut impl FnMut(Item<'_>)) -> Result<(), Fault> {
        let mut result = Ok(());
        let mut read = |decoded: &[u8]| {
            let piece = if self.framer.reads_content() { self.bom.strip(decoded) } else { decoded };
            result = result.and_then(|()| self.framer.feed(piece, &mut self.documents, emit));
        };
        match &mut self.decoder {
            Some(decoder) => decoder.feed_in_turns(bytes, &mut read)?,
            None => read(bytes),
        }
        result
    }

    /// Whether `feed` has stopped before the end of its piece, and must be called again.
    pub fn has_backlog(&self) -> bool {
        self.decoder.as_ref().is_some_and(|decoder| decoder.has_backlog())
    }

    /// Ends the body. An event that lacks only its last line ending still counts.
    pub fn finish(&mut self, emit: &mut impl FnMut(Item<'_>)) {
        self.framer.finish(&mut self.documents, emit);
    }

    /// Notes that the body was whole, which is all that some answers need. It follows `finish`.
    pub fn end_cleanly(&mut self, emit: &mut impl FnMut(Item<'_>)) {
        self.framer.end_cleanly(&mut self.documents, emit);
    }

    /// Stops reading, and returns the decoder's memory to its budget.
    pub fn close(&mut self) {
        self.decoder = None;
        self.framer.close();
    }

    pub fn is_streamed(&self) -> bool {
        self.framer.is_streamed()
    }

    /// The response's own id, once it has given one.
    pub fn id(&self) -> Option<&str> {
        self.documents.response().id.as_deref()
    }

    /// The response's model, once it has named one.
    pub fn model(&self) -> Option<&str> {
        self.documents.response().model.as_deref()
    }

    /// Whether the response has named a class, as a classifier does.
    pub fn has_labels(&self) -> bool {
        self.documents.response().has_labels
    }

    /// Stops keeping text, once it is known that no tokenizer will count it.
    pub fn keep_no_text(&mut self) {
        self.documents.keep_no_text();
    }
}

/// The token counts in a response's headers, for each API in which the response may come.
pub fn usage_in_headers(headers: Headers<'_>, request: &Request) -> Usage {
    let mut usage = Usage::default();
    for &api in request.apis() {
        for &(name, counter) in dialect::of(api).headers {
            let count = headers(name).and_then(|value| str::from_utf8(value).ok()?.parse().ok());
            usage.report(counter, count);
        }
    }
    // vLLM puts what would stand beside binary vectors into a header.
    if !request.operation().generates()
        && let Some(Ok(metadata)) =
            headers("metadata").map(serde_json::from_slice::<serde_json::Value>)
    {
        let count = metadata["usage"]["prompt_tokens"].as_u64();
        usage.report(Counter::Input, count.and_then(|count| count.try_into().ok()));
    }
    usage
}

/// A response whose status is no success.
pub struct Refusal {
    status: u16,
    /// Reads the body for as long as that may hold the model's own status.
    body: Option<Box<Parser<()>>>,
}

impl Refusal {
    pub fn new(status: u16, headers: Headers<'_>) -> Self {
        // The error's name may be followed by a colon and a URL.
        let name = headers("x-amzn-errortype").and_then(|it| it.split(|&byte| byte == b':').next());
        let is_overload =
            name.is_some_and(|it| Failure::of_code(Value::String(it)) == Failure::Overload);
        Self {
            status: if status == 400 && is_overload { 429 } else { status },
            body: (status == 424).then(|| Box::new(Parser::new(&MODEL_ERROR))),
        }
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        let Some(mut parser) = self.body.take() else { return };
        parser.push(bytes, self);
        if !parser.is_done() && !parser.is_malformed() {
            self.body = Some(parser);
        }
    }

    /// The status by which the outcome goes.
    pub fn status(&self) -> u16 {
        self.status
    }

    /// Whether more of the body can still change the status.
    pub fn is_open(&self) -> bool {
        self.body.is_some()
    }

    pub fn close(&mut self) {
        self.body = None;
    }
}

impl Visitor<()> for Refusal {
    fn value(&mut self, (): (), value: Value<'_>) {
        let status = value.count().filter(|status| (400..600).contains(status));
        self.status = status.map_or(self.status, |status| status as u16);
    }

    fn text(&mut self, (): (), _: &[u8]) {}

    fn end(&mut self, (): ()) {}
}

/// SageMaker and Bedrock answer 424 for any error of the model, even for a 400.
static MODEL_ERROR: Shape<()> = Shape::Object(&[
    ("OriginalStatusCode", Shape::Value(())),
    ("originalStatusCode", Shape::Value(())),
]);

//! Turns the body of a 2xx response into events.

use super::bom::Bom;
use super::decode::{Decoder, InflationLimit};
use super::dialect;
use super::documents::{Documents, Item};
use super::framing::Framer;
use super::headers::Headers;
use super::request::Request;
use super::usage::{Counter, Usage};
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

//! Turns a server's message on a WebSocket into an event of the response that it belongs to.

use std::mem;

use super::builder::EventBuilder;
use super::dialect::{self, Dialect};
use super::documents::Item;
use super::envelope::ResponseStatus;
use super::field::Field;
use super::finish::Failure;
use super::json::Parser;
use super::response_state::ResponseState;
use super::text::TextRetention;
use crate::base::budget::Budget;
use crate::meter::record::{Api, Fault};

/// Reads one message in pieces of any size, before it is known whose it is.
pub struct MessageReader {
    dialect: &'static Dialect,
    parser: Parser<Field>,
    builder: EventBuilder,
}

impl MessageReader {
    /// With a `text_budget`, the event carries its text and not only its length.
    pub fn new(api: Api, text_budget: Option<&Budget>) -> Self {
        let dialect = dialect::of(api);
        let retention = TextRetention::new(text_budget.map(Budget::share), dialect.text_prefix);
        let parser = Parser::new(&dialect.shape);
        Self { dialect, parser, builder: EventBuilder::new(retention) }
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        self.parser.push(bytes, &mut self.builder);
    }

    /// Ends the message, as the next event of the response that has this `state`.
    pub fn finish(
        &mut self,
        state: &mut ResponseState,
        status: Option<ResponseStatus>,
    ) -> Item<'_> {
        if !self.parser.is_done() {
            return Item::Skipped(Fault::MalformedEvent);
        }
        let builder = &mut self.builder;
        mem::swap(&mut builder.response, state);
        (self.dialect.finish_event)(builder);
        mem::swap(&mut builder.response, state);
        builder.classify_error();

        let event = &mut builder.event;
        // With either status, a reason such as `client_cancelled` is no failure of the server.
        if status.is_some() && event.failure == Some(Failure::BrokenOff) {
            event.failure = None;
        }
        if status == Some(ResponseStatus::Cancelled) {
            event.done = false;
            for delta in event.deltas_mut() {
                delta.finish = None;
            }
        }
        Item::Event(event, self.dialect)
    }
}

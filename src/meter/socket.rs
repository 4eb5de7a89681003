//! Meters a response that has no head and no body of its own, because it shares a WebSocket.

use std::time::Duration;

use super::observer::Observer;
use super::open::{Meter, ResponseHead};
use super::wait::Moment;
use crate::meter::wire::Item;

impl Meter {
    /// The socket's 101 stands for the response's head.
    pub fn accept_on_socket(&mut self) {
        let streamed = self.request().expects_stream();
        self.head = Some(ResponseHead { at: Duration::ZERO, status: 101, streamed });
    }

    /// Names the model, unless the request has.
    pub fn suggest_model(&mut self, model: &str) {
        self.request.suggest_model(model);
    }

    pub fn response_item(&mut self, at: Moment, item: Item<'_>, observer: &mut impl Observer) {
        self.answer.bytes_arrived(at);
        self.answer.read(at, item, self.request.request(), observer);
    }
}

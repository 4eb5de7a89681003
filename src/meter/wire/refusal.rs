//! Finds the status that an error response stands for, where Amazon gives it another.

use super::finish::Failure;
use super::headers::Headers;
use super::json::{Parser, Shape, Value, Visitor};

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

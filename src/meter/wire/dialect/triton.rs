//! Triton's generate extension, with the fields of its vLLM backend.

use super::prelude::*;
use crate::meter::wire::echo;

pub static TRITON: Dialect = Dialect {
    ends_with_body: true,
    text_prefix: echo::PREFIX,
    ..Dialect::new(Api::Triton, DOCUMENT, EventBuilder::close_choice)
};

const DOCUMENT: Shape<Field> = Object(&[
    ("model_name", Value(Model)),
    ("text_output", Either(&[Text(EchoedAnswer), Array(&Text(EchoedAnswer))])),
    ("finish_reason", Either(&[Array(&Value(Finish)), Value(Finish)])),
    ("num_input_tokens", count(Counter::Input)),
    ("num_output_tokens", Either(&[Array(&STEP), STEP])),
    ("id", Value(Id)),
    ("error", ERROR),
]);

const STEP: Shape<Field> = count(Counter::OutputStep);

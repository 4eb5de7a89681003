//! OpenAI Realtime, and vLLM's transcription on the same path.

use super::prelude::*;
use super::responses::{self, ITEM, PART};

pub static REALTIME: Dialect = Dialect {
    stops_after_tools: true,
    ..Dialect::new(Api::OpenaiRealtime, DOCUMENT, finish_event)
};

const DOCUMENT: Shape<Field> = Object(&[
    ("type", Value(Type)),
    ("delta", Text(Pending)),
    ("output_index", Value(ItemIndex)),
    ("text", Text(PendingWhole)),
    ("transcript", Text(PendingWhole)),
    ("arguments", Text(PendingWhole)),
    ("part", PART),
    ("item", ITEM),
    (
        "response",
        Object(&[
            ("status", Value(Finish)),
            ("status_details", Object(&[("reason", Value(Finish)), ("error", ERROR)])),
            ("usage", USAGE),
        ]),
    ),
    // xAI and vLLM have the counts at the top.
    ("usage", USAGE),
    ("error", ERROR),
    ("code", Value(Code)),
]);

const USAGE: Shape<Field> = Object(&[
    ("input_tokens", count(Counter::Input)),
    ("output_tokens", count(Counter::Output)),
    ("input_token_details", Object(&[("cached_tokens", count(Counter::CachedInput))])),
    ("output_token_details", Object(&[("reasoning_tokens", count(Counter::Reasoning))])),
    ("prompt_tokens", count(Counter::Input)),
    ("completion_tokens", count(Counter::Output)),
]);

fn finish_event(builder: &mut EventBuilder) {
    builder.event.done = matches!(&builder.type_name[..], b"response.done" | b"transcription.done");
    builder.is_recognised |= builder.event.done || builder.type_name.starts_with(b"response.");
    builder.delta.finish = builder.delta.finish.filter(|_| builder.event.done);
    responses::close_with_new_content(builder);
}

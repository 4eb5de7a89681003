//! Anthropic Messages.

use super::prelude::*;

pub static MESSAGES: Dialect = Dialect {
    needs_finish_reason: true,
    ..Dialect::new(Api::AnthropicMessages, DOCUMENT, finish_event)
};

const DOCUMENT: Shape<Field> = Object(&[
    ("type", Value(Type)),
    ("delta", DELTA),
    ("content_block", BLOCK_START),
    ("message", MESSAGE_START),
    ("usage", USAGE),
    ("error", ERROR),
    ("code", Value(Code)),
    // The keys below are those of an answer that is not streamed.
    ("id", Value(Id)),
    ("model", Value(Model)),
    ("content", Array(&BLOCK)),
    ("stop_reason", Value(Finish)),
]);

pub const DELTA: Shape<Field> = Object(&[
    ("text", Text(Answer)),
    ("thinking", Text(Reasoning(0))),
    ("partial_json", Text(Tool)),
    ("stop_reason", Value(Finish)),
]);

pub const BLOCK_START: Shape<Field> =
    Object(&[("text", Text(Answer)), ("thinking", Text(Reasoning(0))), ("name", Text(ToolName))]);

pub const MESSAGE_START: Shape<Field> =
    Object(&[("id", Value(Id)), ("model", Value(Model)), ("usage", USAGE)]);

pub const BLOCK: Shape<Field> = Object(&[
    ("text", Text(Answer)),
    ("thinking", Text(Reasoning(0))),
    ("name", Text(ToolName)),
    ("input", Raw(Tool)),
]);

const USAGE: Shape<Field> = Object(&[
    ("input_tokens", count(Counter::UncachedInput)),
    ("cache_read_input_tokens", count(Counter::CachedInput)),
    ("cache_creation_input_tokens", count(Counter::ExtraInput)),
    ("output_tokens", count(Counter::Output)),
    ("output_tokens_details", OUTPUT_DETAILS),
]);

pub const OUTPUT_DETAILS: Shape<Field> = Object(&[("thinking_tokens", count(Counter::Reasoning))]);

fn finish_event(builder: &mut EventBuilder) {
    read_type(builder);
    builder.close_choice();
}

/// Works out what follows from the type of an event.
pub fn read_type(builder: &mut EventBuilder) {
    let kind = &builder.type_name[..];
    builder.event.done |= kind == b"message_stop";
    builder.is_unstreamed = kind == b"message";
    builder.is_recognised |= kind.starts_with(b"message")
        || kind.starts_with(b"content_block")
        || builder.delta.finish.is_some();
    if kind == b"message_start" {
        // This count comes before any output, and is not a running one: it ranges from 1 to 88.
        builder.event.usage.set(Counter::Output, None);
    }
}

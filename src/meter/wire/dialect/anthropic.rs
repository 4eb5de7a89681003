//! Anthropic Messages.

use super::*;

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
    // The summary of a compaction.
    ("content", Text(Answer)),
    ("signature", Value(Sealed)),
    ("partial_json", Text(Tool)),
    ("stop_reason", Value(Finish)),
]);

pub const BLOCK_START: Shape<Field> = Object(&[
    ("type", Value(BlockType)),
    ("text", Text(Answer)),
    ("thinking", Text(Reasoning(0))),
    ("name", Text(ToolName)),
]);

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
    ("iterations", PASSES),
]);

/// The totals cover the passes that wrote the message. An advisor's are another model's tokens.
pub const PASSES: Shape<Field> = Array(&Group(
    Pass,
    &[
        ("type", Value(PassType)),
        ("input_tokens", count(Counter::UncachedInput)),
        ("cache_read_input_tokens", count(Counter::CachedInput)),
        ("cache_creation_input_tokens", count(Counter::ExtraInput)),
        ("output_tokens", count(Counter::Output)),
    ],
));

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
    add_compaction(builder);
}

/// Adds the pass that read the whole conversation to an event's counts.
fn add_compaction(builder: &mut EventBuilder) {
    let (event, response) = (&mut builder.event, &mut builder.response);
    if let Some(usage) = builder.compaction_usage.take() {
        response.compaction_usage = Some(usage);
    } else if event.usage.is_empty() {
        return;
    }
    // Nothing says whether the counts that Bedrock adds to the last event have that pass.
    if !(event.done && response.compaction_usage.is_some()) {
        response.usage_sum.update(&event.usage);
    }
    if let Some(compaction) = &response.compaction_usage {
        event.usage = response.usage_sum;
        event.usage.add(compaction);
    }
}

//! Cohere's chat, in version 2 of its API.

use super::openai::FUNCTION;
use super::*;

pub static CHAT: Dialect =
    Dialect { needs_finish_reason: true, ..Dialect::new(Api::CohereChat, DOCUMENT, finish_event) };

/// An event's `index` numbers the parts of the one answer, so it is left out.
const DOCUMENT: Shape<Field> = Object(&[
    ("type", Value(Type)),
    (
        "delta",
        Object(&[
            ("message", MESSAGE),
            ("finish_reason", Value(Finish)),
            ("usage", USAGE),
            ("error", ERROR),
        ]),
    ),
    ("id", Value(Id)),
    ("error", ERROR),
    // The keys below are those of an answer that is not streamed.
    ("message", MESSAGE),
    ("finish_reason", Value(Finish)),
    ("usage", USAGE),
]);

/// An event has one part or call where a whole answer has a list.
const MESSAGE: Shape<Field> = Object(&[
    ("content", Either(&[PART, Array(&PART)])),
    ("tool_plan", Text(Reasoning(0))),
    ("tool_calls", Either(&[CALL, Array(&CALL)])),
]);

const PART: Shape<Field> = Object(&[("text", Text(Answer)), ("thinking", Text(Reasoning(0)))]);
const CALL: Shape<Field> = Object(&[("function", FUNCTION)]);

/// `billed_units` is left out, because it lacks the tokens of the template.
const USAGE: Shape<Field> = Object(&[
    (
        "tokens",
        Object(&[
            ("input_tokens", count(Counter::Input)),
            ("output_tokens", count(Counter::Output)),
        ]),
    ),
    ("cached_tokens", count(Counter::CachedInput)),
]);

fn finish_event(builder: &mut EventBuilder) {
    let kind = &builder.type_name[..];
    builder.event.done = kind == b"message-end";
    builder.is_unstreamed = kind.is_empty();
    builder.is_recognised |= builder.delta.finish.is_some()
        || EVENT_PREFIXES.iter().any(|prefix| kind.starts_with(prefix));
    builder.close_choice();
}

const EVENT_PREFIXES: [&[u8]; 5] = [b"content-", b"message-", b"tool-", b"citation-", b"debug"];

//! Gemini's `generateContent` and Interactions, on Google's own API and on Vertex.

use super::*;

pub static GEMINI: Dialect = Dialect {
    stops_after_tools: true,
    needs_finish_reason: true,
    ..Dialect::new(Api::Gemini, DOCUMENT, finish_event)
};

pub static INTERACTIONS: Dialect = Dialect {
    needs_finish_reason: true,
    ..Dialect::new(Api::GeminiInteractions, INTERACTION_EVENT, finish_interaction)
};

const DOCUMENT: Shape<Field> = Object(&[
    ("candidates", Array(&CANDIDATE)),
    ("usageMetadata", USAGE),
    ("modelVersion", Value(Model)),
    ("responseId", Value(Id)),
    ("promptFeedback", Object(&[("blockReason", Value(Done))])),
    ("error", ERROR),
]);

const CANDIDATE: Shape<Field> = Group(
    Choice,
    &[
        ("content", Object(&[("parts", Array(&PART))])),
        ("finishReason", Value(Finish)),
        ("index", Value(Index)),
    ],
);

const PART: Shape<Field> = Group(
    Part,
    &[
        ("text", Text(Pending)),
        ("thought", Value(Flag)),
        ("functionCall", CALL),
        ("executableCode", Object(&[("code", Text(Answer))])),
        ("inlineData", Object(&[("data", Raw(Media))])),
    ],
);

const CALL: Shape<Field> =
    Object(&[("name", Text(ToolName)), ("args", Raw(Tool)), ("partialArgs", Array(&ARGUMENT))]);

const ARGUMENT: Shape<Field> = Object(&[
    ("stringValue", Text(Tool)),
    ("numberValue", Value(Tool)),
    ("boolValue", Value(Tool)),
    ("nullValue", Value(Tool)),
]);

const USAGE: Shape<Field> = Object(&[
    ("promptTokenCount", count(Counter::Input)),
    ("cachedContentTokenCount", count(Counter::CachedInput)),
    ("toolUsePromptTokenCount", count(Counter::ExtraInput)),
    ("candidatesTokenCount", count(Counter::VisibleOutput)),
    ("thoughtsTokenCount", count(Counter::Reasoning)),
]);

fn finish_event(builder: &mut EventBuilder) {
    builder.is_recognised |= !builder.event.usage.is_empty();
    // A blocked prompt is a whole answer with no candidate.
    if builder.event.done && builder.event.deltas().is_empty() {
        builder.delta.finish = Some(FinishReason::ContentFilter);
        builder.close_choice();
    }
}

/// An event's `index` numbers the steps of the one answer, so it is left out.
const INTERACTION_EVENT: Shape<Field> = Object(&[
    ("event_type", Value(Type)),
    ("delta", STEP_DELTA),
    ("step", STEP),
    (
        "interaction",
        Object(&[
            ("id", Value(Id)),
            ("model", Value(Model)),
            ("status", Value(Finish)),
            ("usage", INTERACTION_USAGE),
        ]),
    ),
    ("status", Value(Finish)),
    ("error", ERROR),
    // The keys below are those of an answer that is not streamed.
    ("id", Value(Id)),
    ("model", Value(Model)),
    ("steps", Array(&STEP)),
    ("outputs", Array(&STEP_DELTA)),
    ("usage", INTERACTION_USAGE),
]);

const STEP: Shape<Field> = Object(&[
    ("type", Value(BlockType)),
    ("content", Array(&Object(&[("text", Text(Answer)), ("data", Raw(Media))]))),
    ("summary", Array(&THOUGHT)),
    ("name", Text(ToolName)),
    ("arguments", Raw(PendingWhole)),
]);

const STEP_DELTA: Shape<Field> = Object(&[
    ("text", Text(Answer)),
    ("content", THOUGHT),
    ("name", Text(ToolName)),
    ("arguments", Either(&[Text(Tool), Raw(Tool)])),
    ("data", Raw(Media)),
]);

const THOUGHT: Shape<Field> = Object(&[("text", Text(Reasoning(0)))]);

const INTERACTION_USAGE: Shape<Field> = Object(&[
    ("total_input_tokens", count(Counter::Input)),
    ("total_cached_tokens", count(Counter::CachedInput)),
    ("total_tool_use_tokens", count(Counter::ExtraInput)),
    ("total_output_tokens", count(Counter::VisibleOutput)),
    ("total_thought_tokens", count(Counter::Reasoning)),
]);

fn finish_interaction(builder: &mut EventBuilder) {
    let kind = &builder.type_name[..];
    let prefixes: [&[u8]; 3] = [b"interaction.", b"step.", b"content."];
    builder.is_recognised |= prefixes.iter().any(|prefix| kind.starts_with(prefix));
    builder.event.done = matches!(kind, b"interaction.completed" | b"interaction.complete");
    // A streamed call begins with empty arguments, and deltas bring the real ones.
    if kind.is_empty() {
        builder.is_recognised |= builder.delta.finish.is_some();
        builder.is_unstreamed = true;
        builder.assign_pending_whole(Tool);
        builder.acknowledge_if_pending();
    }
    builder.close_choice();
}

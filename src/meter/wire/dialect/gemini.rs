//! Gemini's `generateContent`, on Google's own API and on Vertex.

use super::prelude::*;

pub static GEMINI: Dialect = Dialect {
    stops_after_tools: true,
    needs_finish_reason: true,
    ..Dialect::new(Api::Gemini, DOCUMENT, finish_event)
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

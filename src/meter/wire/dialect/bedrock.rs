//! Bedrock's Converse, and its Invoke, which passes on the JSON of each model family.

use super::*;
use super::{anthropic, openai};
use crate::meter::wire::json::Keys;

pub static CONVERSE: Dialect = Dialect {
    body: Body::DocumentsOrBytes,
    ..Dialect::new(Api::BedrockConverse, Object(CONVERSE_KEYS), finish_converse)
};

pub static INVOKE: Dialect = Dialect {
    body: Body::DocumentsOrBytes,
    headers: &[
        ("x-amzn-bedrock-input-token-count", Counter::UncachedInput),
        ("x-amzn-bedrock-cache-read-input-token-count", Counter::CachedInput),
        ("x-amzn-bedrock-cache-write-input-token-count", Counter::ExtraInput),
        ("x-amzn-bedrock-output-token-count", Counter::Output),
    ],
    ..Dialect::new(Api::BedrockInvoke, Object(KEYS), finish_invoke)
};

/// A stream has no terminal event. It ends with `messageStop`, but its counts come after that.
const CONVERSE_KEYS: Keys<Field> = KEYS.split_at(9).0;

/// No two families give a key different meanings, so one table serves them all.
const KEYS: Keys<Field> = &[
    // The nine keys of Converse, in which Nova speaks too.
    ("contentBlockDelta", BLOCK_EVENT),
    ("contentBlockStart", BLOCK_EVENT),
    ("contentBlockStop", Value(Marker)),
    ("messageStart", Value(Marker)),
    ("messageStop", Group(Marker, &[("stopReason", Value(Finish))])),
    ("metadata", Group(Marker, &[("usage", USAGE)])),
    ("output", Object(&[("message", Object(&[("content", Array(&BLOCK))]))])),
    ("stopReason", Value(Finish)),
    ("usage", USAGE),
    // Anthropic.
    ("type", Value(Type)),
    ("delta", anthropic::DELTA),
    ("content_block", anthropic::BLOCK_START),
    ("message", anthropic::MESSAGE_START),
    ("content", Array(&anthropic::BLOCK)),
    ("completion", Text(Answer)),
    // OpenAI, and those that imitate it.
    ("choices", List(Marker, &CHOICE)),
    // Llama.
    ("generation", Text(Answer)),
    ("prompt_token_count", count(Counter::UncachedInput)),
    ("generation_token_count", count(Counter::Output)),
    // Mistral.
    ("outputs", Array(&GENERATION)),
    // Titan.
    ("outputText", Text(Answer)),
    ("completionReason", Value(Finish)),
    ("inputTextTokenCount", count(Counter::UncachedInput)),
    ("totalOutputTextTokenCount", count(Counter::Output)),
    ("results", Array(&GENERATION)),
    // Cohere.
    ("text", Text(Answer)),
    ("is_finished", Value(Marker)),
    ("finish_reason", Value(Finish)),
    ("generations", Array(&GENERATION)),
    // Several families, and Bedrock itself.
    ("id", Value(Id)),
    ("stop_reason", Value(Finish)),
    ("error", ERROR),
    ("amazon-bedrock-guardrailAction", Value(Finish)),
    ("amazon-bedrock-invocationMetrics", METRICS),
];

const BLOCK_EVENT: Shape<Field> = Group(Marker, &[("delta", BLOCK), ("start", BLOCK)]);

/// A block of content: its start, a delta, or the whole of it.
const BLOCK: Shape<Field> = Object(&[
    ("text", Text(Answer)),
    ("toolUse", Object(&[("name", Text(ToolName)), ("input", Either(&[Text(Tool), Raw(Tool)]))])),
    (
        "reasoningContent",
        Object(&[
            ("text", Text(Reasoning(0))),
            ("signature", Value(Sealed)),
            ("redactedContent", Value(Sealed)),
            ("reasoningText", Object(&[("text", Text(Reasoning(0)))])),
        ]),
    ),
    ("image", Object(&[("source", Raw(Media))])),
]);

const CHOICE: Shape<Field> = Group(
    Choice,
    &[
        ("index", Value(Index)),
        ("delta", Object(openai::MESSAGE)),
        ("message", Group(Message, openai::MESSAGE)),
        ("text", Text(Answer)),
        ("finish_reason", Value(Finish)),
        ("stop_reason", Value(Finish)),
    ],
);

const GENERATION: Shape<Field> = Object(&[
    ("text", Text(Answer)),
    ("outputText", Text(Answer)),
    ("stop_reason", Value(Finish)),
    ("finish_reason", Value(Finish)),
    ("completionReason", Value(Finish)),
]);

const USAGE: Shape<Field> = Object(&[
    ("inputTokens", count(Counter::UncachedInput)),
    ("cacheReadInputTokens", count(Counter::CachedInput)),
    ("cacheReadInputTokenCount", count(Counter::CachedInput)),
    ("cacheWriteInputTokens", count(Counter::ExtraInput)),
    ("cacheWriteInputTokenCount", count(Counter::ExtraInput)),
    ("outputTokens", count(Counter::Output)),
    // Anthropic's and OpenAI's bodies keep their own names.
    ("input_tokens", count(Counter::UncachedInput)),
    ("cache_read_input_tokens", count(Counter::CachedInput)),
    ("cache_creation_input_tokens", count(Counter::ExtraInput)),
    ("output_tokens", count(Counter::Output)),
    ("output_tokens_details", anthropic::OUTPUT_DETAILS),
    ("iterations", anthropic::PASSES),
    ("prompt_tokens", count(Counter::Input)),
    ("prompt_tokens_details", openai::INPUT_DETAILS),
    ("completion_tokens", count(Counter::Output)),
    ("completion_tokens_details", openai::OUTPUT_DETAILS),
]);

/// Bedrock adds this to the last event of a stream.
const METRICS: Shape<Field> = Group(
    Done,
    &[
        ("inputTokenCount", count(Counter::UncachedInput)),
        ("cacheReadInputTokenCount", count(Counter::CachedInput)),
        ("cacheWriteInputTokenCount", count(Counter::ExtraInput)),
        ("outputTokenCount", count(Counter::Output)),
    ],
);

fn finish_converse(builder: &mut EventBuilder) {
    builder.is_recognised |= builder.delta.finish.is_some() || !builder.event.usage.is_empty();
    builder.close_choice();
}

fn finish_invoke(builder: &mut EventBuilder) {
    anthropic::read_type(builder);
    builder.is_recognised |= !builder.event.usage.is_empty();
    if !builder.is_recognised && builder.type_name.is_empty() && !builder.has_error {
        // A family that the table lacks. Bedrock still counts it, and its events are timed.
        builder.is_recognised = true;
        builder.delta.media = true;
    }
    if builder.event.deltas().is_empty() {
        builder.close_choice();
    }
}

//! OpenAI chat and completions, with what the servers that imitate them add.

use super::native::{E2E_LATENCY, FIRST_TOKEN_LATENCY, PREFILL_LATENCY, QUEUE_TIME, TIMINGS};
use super::*;
use crate::meter::wire::json::Keys;

pub static CHAT: Dialect = dialect(Api::OpenaiChat);
pub static COMPLETIONS: Dialect = Dialect { batches: true, ..dialect(Api::OpenaiCompletions) };

const fn dialect(api: Api) -> Dialect {
    Dialect {
        ends_with_done: true,
        needs_finish_reason: true,
        ..Dialect::new(api, DOCUMENT, finish_event)
    }
}

// Keys are searched in order, so those of every event come first.
const DOCUMENT: Shape<Field> = Object(&[
    ("id", Value(Id)),
    ("object", Value(Type)),
    ("model", Value(Model)),
    ("choices", List(Marker, &CHOICE)),
    ("usage", USAGE),
    ("timings", TIMINGS),
    ("x_groq", Object(&[("usage", USAGE), ("error", ERROR)])),
    ("error", ERROR),
    ("code", Value(Code)),
    ("error_type", Value(Code)),
    ("type", Value(Type)),
    ("metrics", VLLM_TIMES),
    ("nvext", Object(&[("timing", DYNAMO_TIMES)])),
    ("time_info", CEREBRAS_TIMES),
    ("perf_metrics", FIREWORKS_TIMES),
]);

const CHOICE: Shape<Field> = Group(
    Choice,
    &[
        ("index", Value(Index)),
        ("delta", Object(MESSAGE)),
        ("finish_reason", Value(Finish)),
        ("message", Group(Message, MESSAGE)),
        ("text", Text(Answer)),
        ("token_ids", Raw(TokenIds)),
        ("usage", Group(ChoiceUsage, COUNTS)),
        ("error", ERROR),
        ("meta_info", Object(&[QUEUE_TIME, PREFILL_LATENCY, FIRST_TOKEN_LATENCY, E2E_LATENCY])),
    ],
);

pub const MESSAGE: Keys<Field> = &[
    ("content", Either(&[Text(Answer), Array(&PART)])),
    ("reasoning", Text(Reasoning(0))),
    ("reasoning_content", Text(Reasoning(1))),
    (
        "reasoning_details",
        Array(&Object(&[
            ("text", Text(Reasoning(2))),
            ("summary", Text(Reasoning(2))),
            ("data", Value(Sealed)),
            ("signature", Value(Sealed)),
        ])),
    ),
    ("thinking_blocks", Array(&Value(Sealed))),
    ("thinking", Either(&[Text(Reasoning(3)), Object(&[("content", Text(Reasoning(3)))])])),
    ("refusal", Text(Answer)),
    ("tool_calls", TOOL_CALLS),
    ("function_call", FUNCTION),
    ("images", Array(&Raw(Media))),
    ("token_ids", Raw(TokenIds)),
    ("audio", Object(&[("data", Raw(Media)), ("transcript", Text(Answer))])),
];

const PART: Shape<Field> = Object(&[
    ("text", Text(Answer)),
    ("thinking", Either(&[Text(Reasoning(0)), Array(&Object(&[("text", Text(Reasoning(0)))]))])),
    ("image_url", Raw(Media)),
]);

pub const TOOL_CALLS: Shape<Field> = Array(&Object(&[
    ("function", FUNCTION),
    ("custom", Object(&[("name", Text(ToolName)), ("input", Text(Tool))])),
]));

pub const FUNCTION: Shape<Field> =
    Object(&[("name", Text(ToolName)), ("arguments", Either(&[Text(Tool), Raw(Tool)]))]);

/// The counts of a chat or of a Responses answer. Some servers use the names of one in the other.
pub const USAGE: Shape<Field> = Object(COUNTS);

const COUNTS: Keys<Field> = &[
    ("prompt_tokens", count(Counter::Input)),
    ("completion_tokens", count(Counter::Output)),
    ("total_tokens", count(Counter::Total)),
    ("prompt_tokens_details", INPUT_DETAILS),
    ("completion_tokens_details", OUTPUT_DETAILS),
    ("input_tokens", count(Counter::Input)),
    ("output_tokens", count(Counter::Output)),
    ("input_tokens_details", INPUT_DETAILS),
    ("output_tokens_details", OUTPUT_DETAILS),
    ("cached_tokens", count(Counter::CachedInput)),
    ("prompt_cache_hit_tokens", count(Counter::CachedInput)),
    ("reasoning_tokens", count(Counter::Reasoning)),
    // Groq puts its times among the counts.
    ("queue_time", time(Timing::Queue, Seconds)),
    ("prompt_time", time(Timing::Prefill, Seconds)),
    ("completion_time", time(Timing::Decode, Seconds)),
];

pub const INPUT_DETAILS: Shape<Field> = Object(&[("cached_tokens", count(Counter::CachedInput))]);
pub const OUTPUT_DETAILS: Shape<Field> = Object(&[("reasoning_tokens", count(Counter::Reasoning))]);

/// vLLM's time to the first token starts when the request is first scheduled.
pub const VLLM_TIMES: Shape<Field> = Object(&[
    ("queue_time_ms", time(Timing::Queue, Milliseconds)),
    ("time_to_first_token_ms", time(Timing::Prefill, Milliseconds)),
    ("generation_time_ms", time(Timing::Decode, Milliseconds)),
]);

/// Dynamo's `prefill_time_ms` is left out. It is measured at the router, and so holds the engine's
/// queue.
const DYNAMO_TIMES: Shape<Field> = Object(&[
    ("ttft_ms", time(Timing::UntilFirstToken, Milliseconds)),
    ("total_time_ms", time(Timing::UntilLastToken, Milliseconds)),
]);

const CEREBRAS_TIMES: Shape<Field> = Object(&[
    ("queue_time", time(Timing::Queue, Seconds)),
    ("prompt_time", time(Timing::Prefill, Seconds)),
    ("completion_time", time(Timing::Decode, Seconds)),
]);

const FIREWORKS_TIMES: Shape<Field> = Object(&[
    ("prefill-queue-duration", Value(QuotedTime(Timing::Queue, Seconds))),
    ("prefill-duration", Value(QuotedTime(Timing::Prefill, Seconds))),
    ("generation-duration", Value(QuotedTime(Timing::Decode, Seconds))),
]);

fn finish_event(builder: &mut EventBuilder) {
    if builder.event.usage.is_empty() && !builder.choice_usage.is_empty() {
        builder.event.usage = builder.choice_usage;
    }
    builder.is_recognised |= builder.event.usage.get(Counter::Output).is_some()
        || &builder.type_name[..] == b"chat.completion.chunk";
    // A whole completion looks like an event of a streamed one, but events seldom have counts.
    builder.is_unstreamed |=
        &builder.type_name[..] == b"text_completion" && builder.event.usage.output().is_some();

    // llama.cpp, which alone sends `timings`, counts one choice and never the sum over all.
    let counts_one_choice = builder.event.usage.get(Counter::UncachedInput).is_some();
    match builder.event.deltas().len() {
        0 if !counts_one_choice => {}
        0 | 1 => builder.event.usage_choice = Some(builder.response.last_choice),
        // With several choices in the event, it is unknown which one was counted.
        _ if counts_one_choice => {
            builder.event.usage.set(Counter::Output, None);
            builder.event.usage.set(Counter::VisibleOutput, None);
        }
        _ => {}
    }
}

//! The APIs of their own that llama.cpp, Ollama, SGLang, TGI and Triton have.

use super::openai::TOOL_CALLS;
use super::*;
use crate::meter::wire::event::MAX_CHOICES;
use crate::meter::wire::text::ECHO_PREFIX;

pub static LLAMA_CPP: Dialect =
    Dialect { batches: true, ..Dialect::new(Api::LlamaCpp, LLAMA_CPP_EVENT, finish_llama_cpp) };

// `tokens_cached` is left out: it is what the slot holds afterwards, not the cache hit.
const LLAMA_CPP_EVENT: Shape<Field> = Object(&[
    ("index", Value(Index)),
    ("content", Text(Answer)),
    ("tokens", Raw(TokenIds)),
    ("stop", Value(Done)),
    ("tokens_predicted", count(Counter::Output)),
    ("tokens_evaluated", count(Counter::Input)),
    ("stop_type", Value(Finish)),
    ("timings", TIMINGS),
    ("model", Value(Model)),
    ("error", ERROR),
    ("code", Value(Code)),
]);

/// llama.cpp also adds this object to the last event of a chat, even if no usage was asked for.
pub const TIMINGS: Shape<Field> = Object(&[
    ("prompt_n", count(Counter::UncachedInput)),
    ("cache_n", count(Counter::CachedInput)),
    ("predicted_n", count(Counter::VisibleOutput)),
    ("prompt_ms", time(Timing::Prefill, Milliseconds)),
    ("predicted_ms", time(Timing::Decode, Milliseconds)),
]);

fn finish_llama_cpp(builder: &mut EventBuilder) {
    // `stop` ends one choice, not the response.
    if builder.event.done {
        builder.event.done = false;
        builder.delta.finish.get_or_insert(FinishReason::Other);
    }
    builder.close_choice_with_usage();
}

pub static OLLAMA_CHAT: Dialect = ollama(Api::OllamaChat);
pub static OLLAMA_GENERATE: Dialect = ollama(Api::OllamaGenerate);

const fn ollama(api: Api) -> Dialect {
    Dialect {
        stops_after_tools: true,
        ..Dialect::new(api, OLLAMA_EVENT, EventBuilder::close_choice)
    }
}

const OLLAMA_EVENT: Shape<Field> = Object(&[
    ("model", Value(Model)),
    (
        "message",
        Object(&[
            ("content", Text(Answer)),
            ("thinking", Text(Reasoning(0))),
            ("tool_calls", TOOL_CALLS),
            ("images", Array(&Raw(Media))),
        ]),
    ),
    ("response", Text(Answer)),
    ("thinking", Text(Reasoning(0))),
    ("tool_calls", TOOL_CALLS),
    ("image", Raw(Media)),
    ("done", Value(Done)),
    ("done_reason", Value(Finish)),
    ("prompt_eval_count", count(Counter::Input)),
    ("prompt_eval_cached_count", count(Counter::CachedInput)),
    ("eval_count", count(Counter::Output)),
    // `load_duration` is no queue: it is the wait for the model, not for a free slot.
    ("prompt_eval_duration", time(Timing::Prefill, Nanoseconds)),
    ("eval_duration", time(Timing::Decode, Nanoseconds)),
    ("error", ERROR),
]);

pub static SGLANG: Dialect = Dialect {
    batches: true,
    ends_with_done: true,
    needs_finish_reason: true,
    text_prefix: PREFIX,
    ..Dialect::new(Api::Sglang, SGLANG_EVENT, finish_sglang)
};

const SGLANG_EVENT: Shape<Field> = Object(&[
    ("text", Text(Answer)),
    ("output_ids", Raw(TokenIds)),
    ("index", Value(Index)),
    (
        "meta_info",
        Group(
            Marker,
            &[
                ("id", Value(Id)),
                // An abort has a status code if the request was refused or failed.
                (
                    "finish_reason",
                    Object(&[("type", Value(Finish)), ("status_code", Value(ErrorCode))]),
                ),
                ("prompt_tokens", count(Counter::Input)),
                ("cached_tokens", count(Counter::CachedInput)),
                ("completion_tokens", count(Counter::Output)),
                ("reasoning_tokens", count(Counter::Reasoning)),
                QUEUE_TIME,
                PREFILL_LATENCY,
                FIRST_TOKEN_LATENCY,
                E2E_LATENCY,
            ],
        ),
    ),
    ("error", ERROR),
    // TGI has the same path, and an error alone does not show which server sent it.
    ("error_type", Value(Code)),
]);

/// One key of `meta_info`. SGLang's chat and embeddings have that object too.
type Key = (&'static str, Shape<Field>);

pub const QUEUE_TIME: Key = ("queue_time", time(Timing::Queue, Seconds));
pub const PREFILL_LATENCY: Key = ("prefill_latency", time(Timing::Prefill, Seconds));
pub const FIRST_TOKEN_LATENCY: Key =
    ("first_token_latency", time(Timing::UntilFirstToken, Seconds));
pub const E2E_LATENCY: Key = ("e2e_latency", time(Timing::UntilLastToken, Seconds));

fn finish_sglang(builder: &mut EventBuilder) {
    drop_repeated_text(builder);
    builder.close_choice_with_usage();
}

/// Removes the part of the text that earlier events already had.
///
/// By default each event repeats the whole text so far. A server flag turns that off, and the
/// response does not say so. A text is therefore taken as a repeat if it starts like the previous
/// one and is longer.
fn drop_repeated_text(builder: &mut EventBuilder) {
    let index = builder.delta.index() as usize;
    if index >= MAX_CHOICES || builder.delta.answer.bytes() == 0 {
        return;
    }
    if index >= builder.response.previous_texts.len() {
        builder.response.previous_texts.resize_with(index + 1, Default::default);
    }
    let text = &mut builder.delta.answer;
    let previous = &mut builder.response.previous_texts[index];
    // The same short text twice may be two equal tokens. It is a repeat if it is too long for a
    // token, or if it comes with the finish reason, since the end token adds no text.
    let equal_is_repeat = builder.delta.finish.is_some() || text.bytes() > PREFIX as u64;
    let continues = text.kept.starts_with(&previous.kept)
        && (text.bytes() > previous.bytes() || text.bytes() == previous.bytes() && equal_is_repeat);
    let repeated = if continues { previous.bytes() } else { 0 };

    previous.size = text.size;
    text.kept[..text.kept.len().min(PREFIX)].clone_into(&mut previous.kept);
    text.remove_start(repeated);
}

/// How many bytes of two texts are compared. Nearly every token is shorter.
const PREFIX: usize = 24;

pub static TGI: Dialect = Dialect {
    headers: &[("x-prompt-tokens", Counter::Input), ("x-generated-tokens", Counter::Output)],
    ..Dialect::new(Api::Tgi, TGI_EVENT, finish_tgi)
};

const TGI_EVENT: Shape<Field> = Object(&[
    // `index` numbers the tokens from 1, so it is a running count.
    ("index", count(Counter::VisibleOutput)),
    ("token", Object(&[("text", Text(Answer)), ("special", Value(Flag))])),
    ("generated_text", Text(PendingFinal)),
    (
        "details",
        Object(&[
            ("finish_reason", Value(Finish)),
            ("generated_tokens", count(Counter::Output)),
            ("input_length", count(Counter::Input)),
        ]),
    ),
    ("error", ERROR),
    ("error_type", Value(Code)),
]);

fn finish_tgi(builder: &mut EventBuilder) {
    // `generated_text` counts only when it stands alone. In a stream it repeats the tokens.
    if !builder.is_recognised && builder.event.done {
        builder.is_recognised = true;
        builder.assign_pending_text(Answer);
    } else if builder.flag {
        // A special token is not output.
        builder.delta.clear_output();
    }
    builder.close_choice_with_usage();
}

pub static TRITON: Dialect = Dialect {
    ends_with_body: true,
    text_prefix: ECHO_PREFIX,
    ..Dialect::new(Api::Triton, TRITON_EVENT, EventBuilder::close_choice)
};

const TRITON_EVENT: Shape<Field> = Object(&[
    ("model_name", Value(Model)),
    ("text_output", Either(&[Text(EchoedAnswer), Array(&Text(EchoedAnswer))])),
    ("finish_reason", Either(&[Array(&Value(Finish)), Value(Finish)])),
    ("num_input_tokens", count(Counter::Input)),
    ("num_output_tokens", Either(&[Array(&STEP), STEP])),
    ("id", Value(Id)),
    ("error", ERROR),
]);

const STEP: Shape<Field> = count(Counter::OutputStep);

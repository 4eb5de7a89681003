//! Ollama's `/api/chat` and `/api/generate`.

use super::openai::TOOL_CALLS;
use super::prelude::*;

pub static CHAT: Dialect = dialect(Api::OllamaChat);
pub static GENERATE: Dialect = dialect(Api::OllamaGenerate);

const fn dialect(api: Api) -> Dialect {
    Dialect { stops_after_tools: true, ..Dialect::new(api, DOCUMENT, EventBuilder::close_choice) }
}

const DOCUMENT: Shape<Field> = Object(&[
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

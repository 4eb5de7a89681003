//! llama.cpp's `/completion` and `/infill`.

use super::prelude::*;

pub static LLAMA_CPP: Dialect =
    Dialect { batches: true, ..Dialect::new(Api::LlamaCpp, DOCUMENT, finish_event) };

// `tokens_cached` is left out: it is what the slot holds afterwards, not the cache hit.
const DOCUMENT: Shape<Field> = Object(&[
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

/// llama.cpp also adds this object to the last chunk of a chat, even if no usage was asked for.
pub const TIMINGS: Shape<Field> = Object(&[
    ("prompt_n", count(Counter::UncachedInput)),
    ("cache_n", count(Counter::CachedInput)),
    ("predicted_n", count(Counter::VisibleOutput)),
    ("prompt_ms", time(Timing::Prefill, Milliseconds)),
    ("predicted_ms", time(Timing::Decode, Milliseconds)),
]);

fn finish_event(builder: &mut EventBuilder) {
    // `stop` ends one choice, not the response.
    if builder.event.done {
        builder.event.done = false;
        builder.delta.finish.get_or_insert(FinishReason::Other);
    }
    builder.close_choice_with_usage();
}

//! Embeddings, rerank and classification on every server. Only the input count and SGLang's times
//! are read.

use super::prelude::*;
use super::sglang::{PREFILL_LATENCY, QUEUE_TIME};

pub static EMBEDDINGS: Dialect = dialect(Api::Embeddings);
pub static RERANK: Dialect = dialect(Api::Rerank);
pub static CLASSIFY: Dialect = dialect(Api::Classify);

const fn dialect(api: Api) -> Dialect {
    Dialect {
        headers: &[("x-compute-tokens", Counter::Input)],
        ..Dialect::new(api, Either(&[DOCUMENT, Value(Marker)]), finish_event)
    }
}

/// A whole body, or one element of a body that is an array. TEI's elements are vectors instead,
/// which `dialect` takes as mere markers.
const DOCUMENT: Shape<Field> = Object(&[
    ("data", Value(Marker)),
    ("embedding", Value(Marker)),
    ("embeddings", Value(Marker)),
    ("results", Value(Marker)),
    ("score", Value(Marker)),
    ("label", Value(Label)),
    ("scores", Value(Marker)),
    ("id", Value(Id)),
    ("model", Value(Model)),
    (
        "usage",
        Object(&[
            ("prompt_tokens", count(Counter::Input)),
            ("input_tokens", count(Counter::Input)),
            ("cached_tokens", count(Counter::CachedInput)),
            ("total_tokens", count(Counter::Total)),
            ("prompt_tokens_details", Object(&[("cached_tokens", count(Counter::CachedInput))])),
        ]),
    ),
    ("prompt_eval_count", count(Counter::Input)),
    ("usageMetadata", Object(&[("promptTokenCount", count(Counter::Input))])),
    ("meta", Object(&[("billed_units", COHERE_TOKENS), ("tokens", COHERE_TOKENS)])),
    ("meta_info", Object(&[("prompt_tokens", count(Counter::Input)), QUEUE_TIME, PREFILL_LATENCY])),
    ("error", ERROR),
    ("error_type", Value(Code)),
]);

const COHERE_TOKENS: Shape<Field> = Object(&[("input_tokens", count(Counter::Input))]);

fn finish_event(builder: &mut EventBuilder) {
    builder.event.usage = builder.event.usage.without_zero_input();
    builder.event.usage.fall_back(Counter::Input, Counter::Total);
    if !builder.event.usage.is_empty() {
        builder.is_recognised = true;
        // Each element of an array counts only itself.
        builder.response.usage_sum.add(&builder.event.usage);
        builder.event.usage = builder.response.usage_sum;
    }
}

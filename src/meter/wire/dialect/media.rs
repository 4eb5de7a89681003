//! The APIs that do not chat: embeddings, rerank and classification on every server, audio, images,
//! and those whose responses are only timed.

use super::native::{PREFILL_LATENCY, QUEUE_TIME};
use super::openai::{INPUT_DETAILS, USAGE};
use super::*;

pub static EMBEDDINGS: Dialect = vectors(Api::Embeddings);
pub static RERANK: Dialect = vectors(Api::Rerank);
pub static CLASSIFY: Dialect = vectors(Api::Classify);

const fn vectors(api: Api) -> Dialect {
    Dialect {
        headers: &[("x-compute-tokens", Counter::Input)],
        ..Dialect::new(api, Either(&[VECTORS, Value(Marker)]), finish_vectors)
    }
}

/// A whole body, or one element of a body that is an array. TEI's elements are vectors instead,
/// which `vectors` takes as mere markers.
const VECTORS: Shape<Field> = Object(&[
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
            ("prompt_tokens_details", INPUT_DETAILS),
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

fn finish_vectors(builder: &mut EventBuilder) {
    builder.event.usage = builder.event.usage.without_zero_input();
    builder.event.usage.fall_back(Counter::Input, Counter::Total);
    if !builder.event.usage.is_empty() {
        builder.is_recognised = true;
        // Each element of an array counts only itself.
        builder.response.usage_sum.add(&builder.event.usage);
        builder.event.usage = builder.response.usage_sum;
    }
}

pub static TRANSCRIPTION: Dialect = Dialect {
    body: Body::DocumentsOrBytes,
    ends_with_done: true,
    ..Dialect::new(Api::OpenaiTranscription, TRANSCRIPT, finish_transcript)
};

pub static SPEECH: Dialect = Dialect {
    body: Body::DocumentsOrBytes,
    ..Dialect::new(Api::OpenaiSpeech, SOUND, finish_sound)
};

const TRANSCRIPT: Shape<Field> = Object(&[
    ("type", Value(Type)),
    ("object", Value(Type)),
    ("id", Value(Id)),
    ("model", Value(Model)),
    ("delta", Text(Answer)),
    ("text", Text(PendingWhole)),
    ("choices", List(Marker, &CHOICE)),
    ("usage", USAGE),
    ("error", ERROR),
    ("code", Value(Code)),
]);

const CHOICE: Shape<Field> =
    Object(&[("delta", Object(&[("content", Text(Answer))])), ("finish_reason", Value(Finish))]);

fn finish_transcript(builder: &mut EventBuilder) {
    let has_text = match &builder.type_name[..] {
        b"transcript.text.delta" | b"transcript.text.segment" => {
            // Only `transcript.text.done` ends such a stream, and not a gateway's `[DONE]`.
            builder.event.continues = true;
            true
        }
        b"transcript.text.done" => {
            builder.event.done = true;
            !builder.response.has_had_deltas
        }
        _ => {
            builder.is_unstreamed = builder.type_name.is_empty();
            true
        }
    };
    if has_text {
        builder.assign_pending_whole(Answer);
    }
    builder.is_recognised |= builder.type_name.starts_with(b"transcript.")
        || builder.delta.has_output()
        || !builder.event.usage.is_empty();
    // vLLM cuts long audio into pieces, and gives each a finish reason.
    builder.delta.finish = None;
    builder.close_choice();
}

const SOUND: Shape<Field> = Object(&[
    ("type", Value(Type)),
    ("audio", Text(Media)),
    ("usage", USAGE),
    ("error", ERROR),
    ("code", Value(Code)),
]);

fn finish_sound(builder: &mut EventBuilder) {
    builder.is_recognised |= builder.type_name.starts_with(b"speech.");
    builder.event.done = &builder.type_name[..] == b"speech.audio.done";
    builder.close_choice();
}

pub static IMAGES: Dialect = Dialect::new(Api::OpenaiImages, IMAGE, finish_image);

const IMAGE: Shape<Field> = Object(&[
    ("type", Value(Type)),
    ("b64_json", Text(Media)),
    ("data", Value(Marker)),
    ("id", Value(Id)),
    ("model", Value(Model)),
    ("usage", USAGE),
    ("error", ERROR),
    ("code", Value(Code)),
]);

/// Each image of a stream is a choice, which its `.completed` event finishes.
fn finish_image(builder: &mut EventBuilder) {
    let name = &builder.type_name[..];
    let is_completed = matches!(name, b"image_generation.completed" | b"image_edit.completed");
    builder.is_recognised |= name.starts_with(b"image_");
    builder.is_unstreamed = name.is_empty();
    builder.delta.index = Some(builder.response.last_choice);
    builder.delta.finish = is_completed.then_some(FinishReason::Stop);
    builder.close_choice();
    if is_completed {
        builder.response.last_choice = builder.response.last_choice.saturating_add(1);
    }
}

pub static OPAQUE: Dialect = unread(Api::Opaque);
/// Raw tensors can follow the JSON, which has no counts.
pub static TENSORS: Dialect = unread(Api::Tensors);

const fn unread(api: Api) -> Dialect {
    Dialect { body: Body::Bytes, ..Dialect::new(api, Object(&[]), |_| ()) }
}

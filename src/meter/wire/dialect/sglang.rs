//! SGLang's `/generate`.

use super::prelude::*;
use crate::meter::wire::event::MAX_CHOICES;

pub static SGLANG: Dialect = Dialect {
    batches: true,
    ends_with_done: true,
    needs_finish_reason: true,
    text_prefix: PREFIX,
    ..Dialect::new(Api::Sglang, DOCUMENT, finish_event)
};

const DOCUMENT: Shape<Field> = Object(&[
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

fn finish_event(builder: &mut EventBuilder) {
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

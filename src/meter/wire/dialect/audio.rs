//! OpenAI's transcription and speech, and the chat chunks in which vLLM and SGLang transcribe.

use super::openai::USAGE;
use super::prelude::*;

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

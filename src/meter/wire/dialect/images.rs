//! OpenAI's generation and editing of images.

use super::openai::USAGE;
use super::prelude::*;

pub static IMAGES: Dialect = Dialect::new(Api::OpenaiImages, DOCUMENT, finish_event);

const DOCUMENT: Shape<Field> = Object(&[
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
fn finish_event(builder: &mut EventBuilder) {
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

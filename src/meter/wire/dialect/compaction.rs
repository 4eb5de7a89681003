//! OpenAI's compaction of a Responses conversation, whose answer has no status.

use super::openai::USAGE;
use super::prelude::*;

pub static COMPACTION: Dialect = Dialect::new(Api::OpenaiCompaction, DOCUMENT, finish_event);

const DOCUMENT: Shape<Field> = Object(&[
    ("id", Value(Id)),
    // It repeats the user's messages, and what the model wrote is encrypted.
    ("output", Value(Marker)),
    ("usage", USAGE),
    ("error", ERROR),
]);

fn finish_event(builder: &mut EventBuilder) {
    builder.is_unstreamed = true;
}

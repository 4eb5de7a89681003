//! Text Generation Inference's `/generate` and `/generate_stream`.

use super::prelude::*;

pub static TGI: Dialect = Dialect {
    headers: &[("x-prompt-tokens", Counter::Input), ("x-generated-tokens", Counter::Output)],
    ..Dialect::new(Api::Tgi, DOCUMENT, finish_event)
};

const DOCUMENT: Shape<Field> = Object(&[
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

fn finish_event(builder: &mut EventBuilder) {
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

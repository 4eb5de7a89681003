//! OpenAI Responses.

use super::openai::{USAGE, VLLM_TIMES};
use super::prelude::*;
use crate::meter::wire::repeats::{Place, Unit};

pub static RESPONSES: Dialect = Dialect {
    stops_after_tools: true,
    needs_finish_reason: true,
    ..Dialect::new(Api::OpenaiResponses, DOCUMENT, finish_event)
};

const DOCUMENT: Shape<Field> = Object(&[
    ("type", Value(Type)),
    ("delta", Text(Pending)),
    ("partial_image_b64", Raw(Media)),
    ("output_index", Value(ItemIndex)),
    ("text", Text(PendingWhole)),
    ("refusal", Text(PendingWhole)),
    ("arguments", Text(PendingWhole)),
    ("input", Text(PendingWhole)),
    ("part", PART),
    ("item", ITEM),
    (
        // `response.output` is left out, because it repeats the text of the deltas.
        "response",
        Object(&[
            ("id", Value(Id)),
            ("model", Value(Model)),
            ("status", Value(Finish)),
            ("incomplete_details", INCOMPLETE),
            ("usage", USAGE),
            ("metrics", VLLM_TIMES),
            ("error", ERROR),
        ]),
    ),
    ("error", ERROR),
    ("code", Value(Code)),
    // The keys below are those of an answer that is not streamed.
    ("id", Value(Id)),
    ("model", Value(Model)),
    ("status", Value(Finish)),
    ("incomplete_details", INCOMPLETE),
    ("output", Array(&ITEM)),
    ("usage", USAGE),
    ("metrics", VLLM_TIMES),
]);

pub const ITEM: Shape<Field> = Object(&[
    ("type", Value(BlockType)),
    ("action", Raw(PendingWhole)),
    ("actions", Raw(PendingWhole)),
    ("content", Array(&PART)),
    ("summary", Array(&Object(&[("text", Text(Reasoning(0)))]))),
    ("name", Text(ToolName)),
    ("arguments", Text(Tool)),
    ("input", Text(Tool)),
    ("result", Raw(Media)),
    ("operation", Object(&[("diff", Text(Tool))])),
]);

pub const PART: Shape<Field> =
    Group(Part, &[("type", Value(PartType)), ("text", Text(Pending)), ("refusal", Text(Pending))]);

const INCOMPLETE: Shape<Field> = Object(&[("reason", Value(Finish))]);

fn finish_event(builder: &mut EventBuilder) {
    let Some(kind) = builder.type_name.strip_prefix(b"response.") else {
        builder.is_recognised |= builder.delta.finish.is_some() || !builder.event.usage.is_empty();
        builder.is_unstreamed = true;
        builder.acknowledge_if_pending();
        builder.close_choice();
        return;
    };
    builder.is_recognised = true;
    builder.has_error |= kind == b"failed";
    builder.event.done = matches!(kind, b"completed" | b"incomplete");
    builder.delta.finish = match kind {
        b"completed" => builder.delta.finish.or(Some(FinishReason::Stop)),
        b"incomplete" => builder.delta.finish.or(Some(FinishReason::Other)),
        _ => None,
    };
    close_with_new_content(builder);
}

/// Closes a streamed event's choice, with only the content that no earlier event gave.
pub fn close_with_new_content(builder: &mut EventBuilder) {
    match read_content(builder) {
        Some(unit) => {
            let place = Place { unit, item: builder.item_index };
            builder.response.repeats.remove_from(&mut builder.delta, place);
        }
        None => builder.delta.clear_output(),
    }
    builder.close_choice();
}

/// Leaves a streamed event's content in the current choice, and returns the unit in which it came.
/// Returns `None` for a type of event that has no output.
fn read_content(builder: &mut EventBuilder) -> Option<Unit> {
    let kind = builder.type_name.strip_prefix(b"response.")?;
    if let Some(field) = kind.strip_suffix(b".delta").and_then(field_of) {
        builder.assign_pending_text(field);
        return Some(Unit::Delta);
    }
    if let Some(field) = kind.strip_suffix(b".done").and_then(field_of) {
        builder.assign_pending_whole(field);
        return Some(Unit::Whole);
    }
    match kind {
        b"output_item.added" => {
            // Only a tool's name is final here. Deltas follow for the rest.
            builder.delta.answer.clear();
            builder.delta.reasoning.clear();
            builder.delta.tool.clear();
            Some(Unit::Delta)
        }
        b"content_part.done" | b"reasoning_part.done" | b"reasoning_summary_part.done" => {
            Some(Unit::Part)
        }
        b"output_item.done" => {
            if builder.has_action {
                builder.assign_pending_whole(Tool);
            }
            Some(Unit::Item)
        }
        _ if kind.ends_with(b".partial_image") => Some(Unit::Delta),
        _ => None,
    }
}

/// The kind of output in the events `response.NAME.delta` and `response.NAME.done`.
fn field_of(name: &[u8]) -> Option<Field> {
    match name {
        b"output_text" | b"refusal" | b"audio.transcript" => Some(Answer),
        // These are Realtime's names, of which the last two are from its beta.
        b"output_audio_transcript" | b"audio_transcript" | b"text" => Some(Answer),
        b"reasoning_text" | b"reasoning_summary_text" | b"reasoning" => Some(Reasoning(0)),
        b"function_call_arguments"
        | b"custom_tool_call_input"
        | b"mcp_call_arguments"
        | b"code_interpreter_call_code"
        | b"shell_call_command"
        | b"apply_patch_call_operation_diff" => Some(Tool),
        b"audio" | b"output_audio" => Some(Media),
        _ => None,
    }
}

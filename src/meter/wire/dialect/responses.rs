//! OpenAI's Responses, with its compaction, and Realtime, which has the same events.
//!
//! A stream gives the same content up to four times, each time in a larger unit. Some servers leave
//! out the smaller units, so the content counts wherever it first appears.

use super::openai::{INPUT_DETAILS, OUTPUT_DETAILS, USAGE, VLLM_TIMES};
use super::*;
use crate::meter::wire::event::{Delta, Unseen};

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

const ITEM: Shape<Field> = Object(&[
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
fn close_with_new_content(builder: &mut EventBuilder) {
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
        b"reasoning_summary_part.added" => {
            builder.event.unseen = Some(Unseen::SummarisedThinking);
            None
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
        // Realtime's names, of which the last two are from its beta.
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

pub static REALTIME: Dialect = Dialect {
    stops_after_tools: true,
    ..Dialect::new(Api::OpenaiRealtime, REALTIME_EVENT, finish_realtime)
};

const REALTIME_EVENT: Shape<Field> = Object(&[
    ("type", Value(Type)),
    ("delta", Text(Pending)),
    ("output_index", Value(ItemIndex)),
    ("text", Text(PendingWhole)),
    ("transcript", Text(PendingWhole)),
    ("arguments", Text(PendingWhole)),
    ("part", PART),
    ("item", ITEM),
    (
        "response",
        Object(&[
            ("status", Value(Finish)),
            ("status_details", Object(&[("reason", Value(Finish)), ("error", ERROR)])),
            ("usage", REALTIME_USAGE),
        ]),
    ),
    // xAI and vLLM have the counts at the top.
    ("usage", REALTIME_USAGE),
    ("error", ERROR),
    ("code", Value(Code)),
]);

const REALTIME_USAGE: Shape<Field> = Object(&[
    ("input_tokens", count(Counter::Input)),
    ("output_tokens", count(Counter::Output)),
    ("input_token_details", INPUT_DETAILS),
    ("output_token_details", OUTPUT_DETAILS),
    ("prompt_tokens", count(Counter::Input)),
    ("completion_tokens", count(Counter::Output)),
]);

fn finish_realtime(builder: &mut EventBuilder) {
    builder.event.done = matches!(&builder.type_name[..], b"response.done" | b"transcription.done");
    builder.is_recognised |= builder.event.done || builder.type_name.starts_with(b"response.");
    builder.delta.finish = builder.delta.finish.filter(|_| builder.event.done);
    close_with_new_content(builder);
}

pub static COMPACTION: Dialect = Dialect::new(Api::OpenaiCompaction, COMPACTED, finish_compaction);

const COMPACTED: Shape<Field> = Object(&[
    ("id", Value(Id)),
    // It repeats the user's messages, and what the model wrote is encrypted.
    ("output", Value(Marker)),
    ("usage", USAGE),
    ("error", ERROR),
]);

fn finish_compaction(builder: &mut EventBuilder) {
    builder.is_unstreamed = true;
}

/// The unit in which an event gives its content.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Unit {
    Delta,
    /// The whole text, or all the arguments.
    Whole,
    Part,
    Item,
}

/// Where in a stream some content was.
#[derive(Clone, Copy, Debug)]
struct Place {
    unit: Unit,
    /// The index of the output item, if the server gives one.
    item: Option<u32>,
}

impl Place {
    /// Whether content here is new, if the latest content of its kind was at `latest`.
    fn is_new_after(self, latest: Self) -> bool {
        match (self.item, latest.item) {
            _ if self.unit == Unit::Delta => true,
            (Some(item), Some(latest_item)) if item != latest_item => item > latest_item,
            _ => self.unit == latest.unit,
        }
    }
}

/// Remembers where new content of each kind last was.
#[derive(Debug, Default)]
pub struct Repeats([Option<Place>; 4]);

impl Repeats {
    /// Removes from `delta` what earlier events have given.
    fn remove_from(&mut self, delta: &mut Delta, place: Place) {
        let texts =
            [&mut delta.answer, &mut delta.reasoning, &mut delta.tool_name, &mut delta.tool];
        for (latest, text) in self.0.iter_mut().zip(texts) {
            if text.bytes() > 0 && latest.is_none_or(|latest| place.is_new_after(latest)) {
                *latest = Some(place);
            } else {
                text.clear();
            }
        }
        if delta.tool_name.bytes() == 0 {
            delta.tool_names = 0;
        }
    }
}

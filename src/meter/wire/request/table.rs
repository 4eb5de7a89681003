//! The keys of a request that matter.
//!
//! One table serves every API, since no two give a key different meanings.

use crate::meter::record::Operation;
use crate::meter::wire::json::Keys;
use crate::meter::wire::json::Shape::{self, Array, Either, Group, List, Object, Raw};
use Field::*;

/// What a value in a request means.
#[derive(Clone, Copy)]
pub(super) enum Field {
    Model,
    Stream,
    Choices,
    /// The same in a form, where every value is text.
    QuotedChoices,
    MaxTokens,
    /// Text that the model reads.
    Input,
    /// Triton's input.
    TextInput,
    /// Whether Triton is told not to repeat its input.
    ExcludesInput,
    /// TGI's input.
    Inputs,
    /// TGI's sampling parameters.
    Parameters,
    /// The input against which others are scored.
    Query,
    /// The inputs that are scored against the query.
    Candidates,
    /// One message of a chat.
    Message,
    /// One chat of a batch, which gets choices of its own.
    Conversation,
    /// A part of the input, which may hold no text at all.
    Item,
    ItemType,
    /// The documents of a rerank, or those that a chat may cite.
    Documents,
    /// Gemini's name for a model with tools of its own.
    Agent,
    /// What Amazon's models for images and embeddings are to do.
    TaskType,
    /// Whether another server is to decode.
    RemoteDecode,
    Background,
    Generate,
    /// One prompt of a batch, which gets choices of its own.
    Prompt,
    TokenId,
    /// A token id directly in the list of prompts, which makes that list a single prompt.
    TopLevelTokenId,
    /// Input whose key tells the operation, where the path does not.
    Implies(Operation),
}

pub(super) static DOCUMENT: Shape<Field> = Object(&[
    ("model", Shape::Value(Model)),
    ("stream", Shape::Value(Stream)),
    ("messages", Array(&Either(&[CHAT_MESSAGE, List(Conversation, &CHAT_MESSAGE)]))),
    ("prompt", PROMPTS),
    ("text", Either(&[Object(&[]), PROMPTS])),
    ("input_ids", PROMPTS),
    ("token_ids", PROMPTS),
    ("input", Either(&[Array(&INPUT_ITEM), ITEM, Raw(Implies(Operation::Embedding))])),
    ("contents", Array(&PARTS)),
    ("content", Either(&[PARTS, Raw(Input)])),
    ("requests", Array(&Object(&[("content", PARTS)]))),
    ("systemInstruction", PARTS),
    ("system_instruction", Either(&[PARTS, Raw(Input)])),
    ("system", CONTENT),
    ("instructions", Raw(Input)),
    ("tools", Raw(Input)),
    ("inputs", Raw(Inputs)),
    ("text_input", Either(&[Shape::Text(TextInput), Raw(Input)])),
    ("exclude_input_in_output", Shape::Value(ExcludesInput)),
    ("input_prefix", Raw(Input)),
    ("input_suffix", Raw(Input)),
    ("texts", Raw(Candidates)),
    ("query", Raw(Query)),
    ("queries", Raw(Query)),
    ("text_1", Raw(Query)),
    ("data_1", Raw(Query)),
    ("text_2", Raw(Candidates)),
    ("data_2", Raw(Candidates)),
    ("items", Raw(Candidates)),
    ("documents", Raw(Documents)),
    ("n", Shape::Value(Choices)),
    ("n_cmpl", Shape::Value(Choices)),
    ("max_tokens", Shape::Value(MaxTokens)),
    ("max_completion_tokens", Shape::Value(MaxTokens)),
    ("max_output_tokens", Shape::Value(MaxTokens)),
    ("n_predict", Shape::Value(MaxTokens)),
    ("options", SAMPLING),
    ("response", SAMPLING),
    ("parameters", Group(Parameters, SAMPLING_KEYS)),
    ("sampling_params", Either(&[SAMPLING, Array(&SAMPLING)])),
    ("generationConfig", SAMPLING),
    ("generation_config", SAMPLING),
    ("agent", Shape::Value(Agent)),
    ("background", Shape::Value(Background)),
    ("generate", Shape::Value(Generate)),
    ("kv_transfer_params", Object(&[("do_remote_decode", Shape::Value(RemoteDecode))])),
    ("disaggregated_params", Object(&[("request_type", Shape::Value(RemoteDecode))])),
    // These are the keys of Bedrock and of its model families.
    ("inferenceConfig", SAMPLING),
    ("textGenerationConfig", SAMPLING),
    ("max_gen_len", Shape::Value(MaxTokens)),
    ("max_tokens_to_sample", Shape::Value(MaxTokens)),
    ("inputText", Raw(Input)),
    ("toolConfig", Raw(Input)),
    ("taskType", Shape::Value(TaskType)),
    ("text_prompts", Raw(Implies(Operation::Image))),
]);

pub(super) const FORM: &[(&str, Field)] =
    &[("model", Model), ("stream", Stream), ("n", QuotedChoices)];

const CHAT_MESSAGE: Shape<Field> = Group(Message, MESSAGE);
const ITEM: Shape<Field> = Group(Item, MESSAGE);

const MESSAGE: Keys<Field> = &[
    ("content", CONTENT),
    ("type", Shape::Value(ItemType)),
    ("text", Raw(Input)),
    ("tool_calls", Raw(Input)),
    ("arguments", Raw(Input)),
    ("output", CONTENT),
    // As a string, this is a generated image.
    ("result", Array(&TEXT)),
];

/// Only the keys that hold text are named, so that pictures, sound and files are left out.
const CONTENT: Shape<Field> = Either(&[Array(&Either(&[BLOCK, Raw(Input)])), BLOCK, Raw(Input)]);

const BLOCK: Shape<Field> = Object(&[
    ("text", Raw(Input)),
    ("input", Raw(Input)),
    ("content", Either(&[Array(&TEXT), Raw(Input)])),
    ("stdout", Raw(Input)),
    ("stderr", Raw(Input)),
    ("toolUse", Object(&[("input", Raw(Input))])),
    (
        "toolResult",
        Object(&[("content", Array(&Object(&[("text", Raw(Input)), ("json", Raw(Input))])))]),
    ),
]);

const INPUT_ITEM: Shape<Field> =
    Either(&[ITEM, Array(&TOKEN_ID), Raw(Implies(Operation::Embedding)), TOKEN_ID]);
const PROMPTS: Shape<Field> = Either(&[Array(&PROMPT), Raw(Prompt)]);
const PROMPT: Shape<Field> =
    Either(&[List(Prompt, &TOKEN_ID), Raw(Prompt), Shape::Value(TopLevelTokenId)]);
const TOKEN_ID: Shape<Field> = Shape::Value(TokenId);
const PARTS: Shape<Field> = Group(Item, &[("parts", Array(&PART))]);
const PART: Shape<Field> = Object(&[
    ("text", Raw(Input)),
    ("functionCall", Object(&[("args", Raw(Input))])),
    ("functionResponse", Object(&[("response", Raw(Input))])),
]);
const TEXT: Shape<Field> = Object(&[("text", Raw(Input))]);

const SAMPLING: Shape<Field> = Object(SAMPLING_KEYS);
const SAMPLING_KEYS: Keys<Field> = &[
    ("max_tokens", Shape::Value(MaxTokens)),
    ("max_new_tokens", Shape::Value(MaxTokens)),
    ("num_predict", Shape::Value(MaxTokens)),
    ("maxTokens", Shape::Value(MaxTokens)),
    ("maxTokenCount", Shape::Value(MaxTokens)),
    ("maxOutputTokens", Shape::Value(MaxTokens)),
    ("max_output_tokens", Shape::Value(MaxTokens)),
    ("n", Shape::Value(Choices)),
    ("exclude_input_in_output", Shape::Value(ExcludesInput)),
    ("candidateCount", Shape::Value(Choices)),
    ("candidate_count", Shape::Value(Choices)),
];

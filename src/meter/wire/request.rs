//! What a request asks for, filled in as the body passes. One table of keys serves every API.

mod fields;
mod reader;

use super::json::Shape::{self, Array, Either, Group, List, Object, Raw};
use super::json::{Keys, Value, Visitor};
use super::route::{Apis, Condition, INVOKED, Route, StreamMode, TGI_OR_TEI};
use super::text::{Fingerprint, JsonTextSize};
use crate::meter::record::{Api, Operation, Purpose, name_from};
use Field::*;

pub use fields::{FieldValue, WantedField};
pub use reader::RequestReader;

/// What is known of a request so far.
pub struct Request {
    route: Route,
    model: Option<String>,
    stream: Option<bool>,
    operation: Operation,
    choices_per_prompt: u32,
    prompts: u64,
    /// Whether `prompt` is a single list of token ids, and no batch. llama.cpp allows strings
    /// among the ids.
    is_one_prompt: bool,
    max_tokens: Option<u32>,
    prompt_size: JsonTextSize,
    token_ids: u64,
    body_bytes: u64,
    keys: SeenKeys,
    /// Triton's prompt, which its answer may repeat.
    text_input: Option<Fingerprint>,
    excludes_input: bool,
    /// Whether another server is to decode.
    is_prefill: bool,
    purpose: Option<Purpose>,
    /// Whether the latest source of a document holds plain text, and not Base64.
    is_text_source: bool,
}

/// Which of the keys that tell the kind of a request the body has had.
#[derive(Default)]
struct SeenKeys {
    inputs: bool,
    parameters: bool,
    query: bool,
    candidates: bool,
    /// A prompt that is not empty, or a message.
    prompt: bool,
    /// An `input`, a message, or any other part of a conversation.
    item: bool,
}

impl Request {
    fn new(route: Route) -> Self {
        Self {
            operation: route.operation(),
            route,
            model: None,
            stream: None,
            choices_per_prompt: 1,
            prompts: 0,
            is_one_prompt: false,
            max_tokens: None,
            prompt_size: JsonTextSize::default(),
            token_ids: 0,
            body_bytes: 0,
            keys: SeenKeys::default(),
            text_input: None,
            excludes_input: false,
            is_prefill: false,
            purpose: None,
            is_text_source: false,
        }
    }

    /// Whether the request, as far as it has been read, is to be metered. Once true, it stays so.
    pub fn is_inference(&self) -> bool {
        let keys = &self.keys;
        match self.route.condition() {
            Condition::None => true,
            Condition::TgiBody => keys.inputs && (keys.parameters || self.stream.is_some()),
            Condition::Query => keys.query,
            Condition::Prompt => keys.prompt,
            Condition::Input => keys.item,
        }
    }

    /// The model that the body names, or else the one in the path.
    pub fn model(&self) -> Option<&str> {
        // Gemini's embedding requests repeat the path's name with a prefix.
        let in_body = self.model.as_deref();
        let repeats = in_body.and_then(|model| model.strip_prefix("models/"));
        match self.route.model.as_deref() {
            Some(in_path) if in_body.is_none() || repeats == Some(in_path) => Some(in_path),
            _ => in_body,
        }
    }

    pub fn operation(&self) -> Operation {
        match self.operation {
            Operation::Chat | Operation::Completion if self.is_prefill => Operation::Prefill,
            operation => operation,
        }
    }

    /// What the request is for, if not for an answer that somebody waits to read.
    pub fn purpose(&self) -> Option<Purpose> {
        // Other APIs ignore these keys, or mean something else by them.
        self.purpose
            .filter(|_| matches!(self.api(), Api::OpenaiResponses | Api::GeminiInteractions))
    }

    /// The API in which the response will most likely come.
    pub fn api(&self) -> Api {
        self.apis()[0]
    }

    pub fn expects_stream(&self) -> bool {
        match self.route.stream_mode() {
            StreamMode::Always => true,
            StreamMode::ByDefault => self.stream.unwrap_or(true),
            StreamMode::OnRequest => self.stream.unwrap_or(false),
            StreamMode::Never => false,
        }
    }

    /// Whether its path has streams at all.
    pub fn can_ask_for_stream(&self) -> bool {
        self.route.stream_mode() != StreamMode::Never
    }

    pub fn choices_per_prompt(&self) -> u32 {
        self.choices_per_prompt
    }

    pub fn prompts(&self) -> u64 {
        if self.is_one_prompt { 1 } else { self.prompts.max(1) }
    }

    /// How many choices a whole answer has.
    pub fn choices(&self) -> u64 {
        self.prompts().saturating_mul(self.choices_per_prompt.into())
    }

    /// The request's own limit on the tokens of each choice.
    pub fn max_tokens(&self) -> Option<u64> {
        self.max_tokens.map(u64::from)
    }

    pub fn body_bytes(&self) -> u64 {
        self.body_bytes
    }

    /// Estimates the input as one token for every four bytes of the prompt's text, without images.
    /// If no prompt was found, the whole body counts.
    pub fn estimated_tokens(&self) -> u64 {
        match (self.prompt_size.bytes(), self.token_ids) {
            (0, 0) if !self.keys.item => self.body_bytes.div_ceil(4),
            (bytes, ids) => (bytes.div_ceil(4) + ids).max(1),
        }
    }

    pub(super) fn apis(&self) -> Apis {
        if self.may_be_for_tei() { TGI_OR_TEI } else { self.route.apis(self.operation) }
    }

    /// TEI takes the same `inputs` on the same paths as TGI, so only the answer tells them apart.
    fn may_be_for_tei(&self) -> bool {
        self.keys.inputs
            && self.operation == Operation::Completion
            && self.route.apis(self.operation) == INVOKED
            && !self.expects_stream()
    }

    /// The prompt, if the server may repeat it before the answer.
    pub(super) fn echo(&self) -> Option<Fingerprint> {
        self.text_input.filter(|_| !self.excludes_input)
    }

    /// Whether the path always streams, in which case a JSON array is a stream and not a batch.
    pub(super) fn always_streams(&self) -> bool {
        self.route.stream_mode() == StreamMode::Always
    }

    /// Takes the operation that a key implies, if the path leaves it open. A chat can have
    /// documents too, so its messages outrank every other key.
    fn imply(&mut self, operation: Operation) {
        if self.operation != Operation::Chat && self.route.allows(operation) {
            self.operation = operation;
        }
    }
}

impl Visitor<Field> for Request {
    fn value(&mut self, field: Field, value: Value<'_>) {
        match (field, value) {
            (Field::Model, Value::String(model @ [_, ..])) => self.model = Some(name_from(model)),
            (Field::Stream, Value::Bool(stream)) => self.stream = Some(stream),
            // Servers written in Python take the string for the flag.
            (Field::Stream, Value::String(word)) => {
                self.stream = Some(word.eq_ignore_ascii_case(b"true"));
            }
            (Field::Agent, _) if self.model.is_none() && self.api() == Api::GeminiInteractions => {
                self.value(Field::Model, value);
            }
            (Field::RemoteDecode, Value::Bool(true) | Value::String(b"context_only")) => {
                self.is_prefill = true;
            }
            (Field::Background, Value::Bool(true)) => self.purpose = Some(Purpose::Background),
            (Field::Generate, Value::Bool(false)) => self.purpose = Some(Purpose::WarmUp),
            (Field::ItemType, Value::String(b"compaction_trigger")) => {
                self.purpose.get_or_insert(Purpose::Compaction);
            }
            (Field::SourceType, Value::String(kind)) => self.is_text_source = kind == b"text",
            (Field::TaskType, Value::String(task)) if self.api() == Api::BedrockInvoke => {
                let embeds = task.ends_with(b"EMBEDDING");
                self.imply(if embeds { Operation::Embedding } else { Operation::Image });
            }
            (Field::ExcludesInput, Value::Bool(excludes)) => self.excludes_input = excludes,
            (Field::QuotedChoices, Value::String(n)) => {
                self.value(Field::Choices, Value::Number(n))
            }
            (Field::Choices, _) => self.choices_per_prompt = value.count().unwrap_or(1).max(1),
            // If there are two limits, take the larger, which can only make a deadline later.
            (Field::MaxTokens, _) => {
                self.max_tokens = self.max_tokens.max(value.count().filter(|&n| n > 0))
            }
            (Field::TokenId | Field::TopLevelTokenId, Value::Number(_)) => {
                self.token_ids += 1;
                self.is_one_prompt |= matches!(field, Field::TopLevelTokenId);
            }
            _ => {}
        }
    }

    fn text(&mut self, field: Field, piece: &[u8]) {
        match field {
            Field::Prompt => self.keys.prompt |= !piece.is_empty(),
            Field::SourceData if !self.is_text_source => return,
            Field::TextInput => self.text_input.get_or_insert_default().push(piece),
            _ => {}
        }
        self.prompt_size.push(piece);
    }

    fn end(&mut self, field: Field) {
        match field {
            Field::Prompt | Field::Conversation => self.prompts += 1,
            Field::Inputs => self.keys.inputs = true,
            Field::Parameters => self.keys.parameters = true,
            Field::Query | Field::Candidates | Field::Documents => {
                self.keys.query |= matches!(field, Field::Query);
                self.keys.candidates |= !matches!(field, Field::Query);
                // Either key alone has other uses: Cohere embeds `texts`, and on Bedrock its chat
                // has `documents` and no `messages`.
                let is_enough =
                    matches!(field, Field::Documents) && self.api() != Api::BedrockInvoke;
                if is_enough || (self.keys.query && self.keys.candidates) {
                    self.imply(Operation::Rerank);
                }
            }
            Field::Message => {
                self.keys.prompt = true;
                self.keys.item = true;
                self.imply(Operation::Chat);
            }
            Field::Item => self.keys.item = true,
            Field::Source => self.is_text_source = false,
            // On Bedrock an `input` need not be a text to embed.
            Field::Implies(Operation::Embedding) if self.api() == Api::BedrockInvoke => {}
            Field::Implies(operation) => {
                self.keys.item = true;
                self.imply(operation);
            }
            _ => {}
        }
    }
}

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
    /// What Anthropic's picture or document is made of.
    Source,
    SourceType,
    SourceData,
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
    // The keys of Bedrock and of its model families.
    ("inferenceConfig", SAMPLING),
    ("textGenerationConfig", SAMPLING),
    ("max_gen_len", Shape::Value(MaxTokens)),
    ("max_tokens_to_sample", Shape::Value(MaxTokens)),
    ("inputText", Raw(Input)),
    ("toolConfig", Raw(Input)),
    ("taskType", Shape::Value(TaskType)),
    ("text_prompts", Raw(Implies(Operation::Image))),
]);

const FORM: &[(&str, Field)] = &[("model", Model), ("stream", Stream), ("n", QuotedChoices)];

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
    ("source", Group(Source, SOURCE)),
    ("stdout", Raw(Input)),
    ("stderr", Raw(Input)),
    ("toolUse", Object(&[("input", Raw(Input))])),
    (
        "toolResult",
        Object(&[("content", Array(&Object(&[("text", Raw(Input)), ("json", Raw(Input))])))]),
    ),
]);

const SOURCE: Keys<Field> = &[
    ("type", Shape::Value(SourceType)),
    ("data", Raw(SourceData)),
    ("content", Either(&[Array(&TEXT), Raw(Input)])),
];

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

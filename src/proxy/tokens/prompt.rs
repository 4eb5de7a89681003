//! Works out from a request's body what the server will hand to its tokenizer.
//!
//! In this module `None` means that the prompt cannot be known: the request has an image, refers
//! to something that the server stores, or has a shape that is not understood. Where servers
//! differ, this follows vLLM.
//!
//! The body is read straight into the template engine's values, which keep the order of keys.

mod anthropic;
mod chat;
mod gemini;
mod json;
mod ollama;
mod openai;
mod responses;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use minijinja::Value;

pub use chat::{Chat, Message, PromptSuffix, call, tool};

use crate::meter::record::Api;
use json::Json;

/// A prompt is everything that one request gives to the model.
pub struct Prompt {
    /// There are several if the request is a batch.
    pub inputs: Vec<Input>,
    /// Whether the tokenizer puts its start and end tokens around each text.
    pub add_special_tokens: bool,
}

/// An input is one text, list of token ids or conversation.
pub enum Input {
    Text(Arc<str>),
    /// The request gave token ids, and this is how many.
    Ids(u64),
    Chat(Chat),
}

impl Prompt {
    pub fn read(api: Api, body: &[u8]) -> Option<Self> {
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        let body: Value = serde_json::from_slice(body).ok()?;
        if body.has_any(SERVER_SIDE_KEYS) {
            return None;
        }
        let inputs = match api {
            Api::OpenaiChat => conversation(openai::chat(&body)),
            Api::OpenaiResponses => conversation(responses::chat(&body)),
            Api::AnthropicMessages => conversation(anthropic::chat(&body)),
            Api::Gemini => conversation(gemini::chat(&body)),
            Api::OllamaChat => conversation(ollama::chat(&body)),
            Api::OllamaGenerate if body.flag("raw") != Some(true) => {
                conversation(ollama::generate(&body))
            }
            // Each model joins a query and a document in its own way.
            Api::Rerank => None,
            // The templates of these hosted models are not known.
            Api::BedrockConverse
            | Api::BedrockInvoke
            | Api::GeminiInteractions
            | Api::CohereChat
            | Api::OpenaiCompaction => None,
            // Only the server can count these.
            Api::Classify
            | Api::OpenaiRealtime
            | Api::OpenaiTranscription
            | Api::OpenaiSpeech
            | Api::OpenaiImages
            | Api::Tensors
            | Api::Opaque => None,
            Api::OpenaiCompletions
            | Api::OllamaGenerate
            | Api::LlamaCpp
            | Api::Sglang
            | Api::Tgi
            | Api::Triton
            | Api::Embeddings => plain(&body),
        }?;
        // A chat template writes the special tokens itself.
        let is_plain = !matches!(inputs[..], [Input::Chat(_)]);
        Some(Self {
            inputs,
            add_special_tokens: body.flag("add_special_tokens").unwrap_or(is_plain),
        })
    }
}

/// Makes a chat the only input. A chat without messages has no known prompt.
fn conversation(chat: Option<Chat>) -> Option<Vec<Input>> {
    let chat = chat.filter(|chat| !chat.messages.is_empty())?;
    Some(vec![Input::Chat(chat)])
}

/// Reads the prompts of a completion, or the texts to embed.
fn plain(body: &Value) -> Option<Vec<Input>> {
    if body.field("parameters").unwrap_or_default().has_any(&["truncate"]) {
        return None;
    }
    let keys = ["prompt", "input", "inputs", "text", "input_ids", "text_input", "content"];
    let (key, prompt) = keys.into_iter().find_map(|key| Some((key, body.field(key)?)))?;
    let single = |prompt: &Value| match prompt.text() {
        // TGI takes images as Markdown.
        Some(text) if key == "inputs" && text.contains("![](") => None,
        Some(text) => Some(Input::Text(text)),
        None => {
            let ids = prompt.list()?;
            ids.iter().all(Value::is_integer).then_some(Input::Ids(ids.len() as u64))
        }
    };
    match single(&prompt) {
        Some(input) => Some(vec![input]),
        None => prompt.list()?.iter().map(single).collect(),
    }
}

/// Keys that add to the prompt, cut it or reshape it, in a way that only the server knows.
const SERVER_SIDE_KEYS: &[&str] = &[
    // Media.
    "images",
    "image_data",
    "audio_data",
    "video_data",
    "prompt_embeds",
    "input_embeds",
    // What the server stores.
    "previous_response_id",
    "conversation",
    "context",
    "cachedContent",
    "cached_content",
    "session_params",
    "prompt_name",
    // Another template, or filling in the middle.
    "chat_template",
    "template",
    "suffix",
    "input_prefix",
    "input_suffix",
    "input_extra",
    // Tools that the server describes.
    "functions",
    "mcp_servers",
    "web_search_options",
    "truncate_prompt_tokens",
];

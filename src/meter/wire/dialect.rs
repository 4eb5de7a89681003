//! Each API by a table from its JSON to the fields that the meter knows.

mod anthropic;
mod bedrock;
mod cohere;
mod gemini;
mod media;
mod native;
mod openai;
mod responses;

use super::builder::EventBuilder;
use super::builder::Field::{self, *};
use super::json::OTHER_KEYS;
use super::json::Shape::{self, *};
use super::usage::TimeUnit::{self, *};
use super::usage::{Counter, Timing};
use crate::meter::record::{Api, FinishReason};

pub(super) use responses::Repeats;

/// The dialect in which an API responds.
pub(super) fn of(api: Api) -> &'static Dialect {
    match api {
        Api::OpenaiChat => &openai::CHAT,
        Api::OpenaiCompletions => &openai::COMPLETIONS,
        Api::OpenaiResponses => &responses::RESPONSES,
        Api::OpenaiRealtime => &responses::REALTIME,
        Api::AnthropicMessages => &anthropic::MESSAGES,
        Api::Gemini => &gemini::GEMINI,
        Api::GeminiInteractions => &gemini::INTERACTIONS,
        Api::BedrockConverse => &bedrock::CONVERSE,
        Api::BedrockInvoke => &bedrock::INVOKE,
        Api::CohereChat => &cohere::CHAT,
        Api::OpenaiCompaction => &responses::COMPACTION,
        Api::OllamaChat => &native::OLLAMA_CHAT,
        Api::OllamaGenerate => &native::OLLAMA_GENERATE,
        Api::LlamaCpp => &native::LLAMA_CPP,
        Api::Sglang => &native::SGLANG,
        Api::Tgi => &native::TGI,
        Api::Triton => &native::TRITON,
        Api::Embeddings => &media::EMBEDDINGS,
        Api::Rerank => &media::RERANK,
        Api::Classify => &media::CLASSIFY,
        Api::OpenaiTranscription => &media::TRANSCRIPTION,
        Api::OpenaiSpeech => &media::SPEECH,
        Api::OpenaiImages => &media::IMAGES,
        Api::Tensors => &media::TENSORS,
        Api::Opaque => &media::OPAQUE,
    }
}

/// How to read the responses of one API.
pub struct Dialect {
    pub api: Api,
    pub body: Body,
    /// Where each field is in the API's JSON.
    pub shape: Shape<Field>,
    /// Runs after each document, to work out whatever depends on several of its fields.
    pub finish_event: fn(&mut EventBuilder),
    /// How many bytes at the start of each text `finish_event` needs to see.
    pub text_prefix: usize,
    /// Whether a request can hold several prompts, each with its own choices and input count.
    pub batches: bool,
    /// Whether the API's finish reason after a tool call is an ordinary "stop".
    pub stops_after_tools: bool,
    /// Whether the API has no terminal event, so that a body that ends cleanly is complete.
    pub ends_with_body: bool,
    /// Whether `[DONE]` is the API's terminal event.
    pub ends_with_done: bool,
    /// Whether the API's end marker should follow a finish reason, so that it proves little alone.
    pub needs_finish_reason: bool,
    /// The response headers that hold token counts.
    pub headers: &'static [(&'static str, Counter)],
}

/// What the body of an API's response can be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Body {
    /// It is made of the dialect's documents, and is otherwise unreadable.
    Documents,
    /// Outside a stream of events it can be anything, such as audio or plain text, and is complete
    /// if it ends cleanly. JSON is still read for what the dialect knows.
    DocumentsOrBytes,
    /// It is never read, and is complete if it ends cleanly.
    Bytes,
}

impl Dialect {
    const fn new(api: Api, shape: Shape<Field>, finish_event: fn(&mut EventBuilder)) -> Self {
        Self {
            api,
            body: Body::Documents,
            shape,
            finish_event,
            text_prefix: 0,
            batches: false,
            stops_after_tools: false,
            ends_with_body: false,
            ends_with_done: false,
            needs_finish_reason: false,
            headers: &[],
        }
    }
}

/// The shape of an `error` in any API. TGI's `http_status_code` is no code, since it is always 422.
const ERROR: Shape<Field> = Either(&[
    Object(&[
        ("code", Value(ErrorCode)),
        ("type", Value(ErrorCode)),
        ("error_type", Value(ErrorCode)),
        ("status", Value(ErrorCode)),
        ("status_code", Value(ErrorCode)),
        (OTHER_KEYS, ERROR_DETAIL),
    ]),
    ERROR_DETAIL,
]);

/// Any value. An object or an array is entered, since it may hold only blanks.
const ERROR_DETAIL: Shape<Field> =
    Either(&[Object(&[(OTHER_KEYS, Value(Error))]), Array(&Value(Error)), Value(Error)]);

/// The shape of a number of tokens.
const fn count(counter: Counter) -> Shape<Field> {
    Value(Count(counter))
}

/// The shape of a length of time that the server measured.
const fn time(timing: Timing, unit: TimeUnit) -> Shape<Field> {
    Value(Time(timing, unit))
}

#[cfg(test)]
mod tests {
    use strum::VariantArray;

    use super::*;

    #[test]
    fn each_api_has_its_own_dialect() {
        for &api in Api::VARIANTS {
            assert_eq!(of(api).api, api);
        }
    }
}

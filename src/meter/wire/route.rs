//! Which paths are inference APIs, and what can be known from the path alone.

use std::borrow::Cow;
use std::slice;

use percent_encoding::percent_decode_str;

use super::dialect;
use crate::meter::record::Api::{self, *};
use crate::meter::record::Operation::{self, Chat, Completion, Embedding, Image, Transcription};
use crate::meter::record::name_from;
use StreamMode::*;

/// What the path of a metered request says about it.
pub struct Route {
    row: &'static RouteRule,
    /// The API, if the configuration names it. The row then gives only its operation.
    api: Option<Api>,
    stream_mode: StreamMode,
    /// The model, if the path names one.
    pub(super) model: Option<String>,
}

impl Route {
    /// The route of a POST to an inference API, or `None` if the request is not metered.
    ///
    /// Only the end of the path is compared, since gateways add prefixes of their own.
    pub fn find(path: &str) -> Option<Self> {
        let path = path.strip_suffix('/').unwrap_or(path);
        if LOOK_ALIKES.iter().any(|end| path.ends_with(end)) {
            return None;
        }
        let (row, model) = ROWS.iter().find_map(|row| Some((row, row.model_in(path)?)))?;
        Some(Self { row, api: None, stream_mode: row.stream_mode, model: model_from(model) })
    }

    /// The route of a POST to a path whose API the configuration names.
    pub fn of_api(api: Api, path: &str) -> Self {
        let built_in = Self::find(path);
        let rows = || ROWS.iter().filter(move |row| row.apis[0] == api);
        let own = built_in.as_ref().map(|route| route.row).filter(|row| row.apis.contains(&api));
        let row = own.or_else(|| rows().next()).unwrap_or(&OPAQUE);
        // Where an API has one path that streams and one that does not, this could be either.
        let is_known = own.is_some() || rows().all(|other| other.stream_mode == row.stream_mode);
        let stream_mode = if is_known { row.stream_mode } else { StreamMode::OnRequest };
        let model = match built_in {
            Some(route) => route.model,
            None => after_models(path).split(['/', ':']).next().and_then(model_from),
        };
        Self { row, api: Some(api), stream_mode, model }
    }

    /// The route of one request on a WebSocket of this API.
    pub fn on_websocket(api: Api, operation: Operation, model: Option<String>) -> Self {
        // A transcription's deltas come at the speaker's pace, so only its end is timed.
        let (over_http, stream_mode) = match operation {
            Operation::Transcription => (Api::OpenaiTranscription, StreamMode::Never),
            _ => (Api::OpenaiResponses, StreamMode::Always),
        };
        let row = ROWS.iter().find(|row| row.apis[0] == over_http).unwrap_or(&OPAQUE);
        Self { row, api: Some(api), stream_mode, model }
    }

    /// The operation, unless the body implies another.
    pub fn operation(&self) -> Operation {
        self.row.operation
    }

    /// Whether the body can make this the request's operation.
    pub(super) fn allows(&self, operation: Operation) -> bool {
        self.row.by_body.iter().any(|&(allowed, apis)| {
            allowed == operation && self.api.is_none_or(|api| apis.contains(&api))
        })
    }

    pub(super) fn stream_mode(&self) -> StreamMode {
        self.stream_mode
    }

    pub(super) fn condition(&self) -> Condition {
        if self.api.is_some() { Condition::None } else { self.row.condition }
    }

    /// The APIs in which the response to this operation may come.
    pub(super) fn apis(&self, operation: Operation) -> Apis {
        if let Some(api) = self.api {
            return slice::from_ref(&dialect::of(api).api);
        }
        let by_body = self.row.by_body.iter().find(|&&(allowed, _)| allowed == operation);
        by_body.map_or(self.row.apis, |&(_, apis)| apis)
    }
}

/// What the target of a metered WebSocket says about it.
pub struct WebSocketRoute {
    pub api: Api,
    /// The model, if the query names one.
    pub model: Option<String>,
}

impl WebSocketRoute {
    /// Returns `None` if the WebSocket is not metered.
    pub fn find(path: &str, query: Option<&str>) -> Option<Self> {
        let api = match path.strip_suffix('/').unwrap_or(path).rsplit('/').next()? {
            "responses" => Api::OpenaiResponses,
            "realtime" => Api::OpenaiRealtime,
            _ => return None,
        };
        let value = |key| query?.split('&').find_map(|pair| pair.strip_prefix(key));
        // Azure names a deployment.
        let model = value("model=").or_else(|| value("deployment="));
        Some(Self { api, model: model.and_then(model_from) })
    }
}

/// The name of the model that a part of a path stands for.
fn model_from(part: &str) -> Option<String> {
    if part.is_empty() {
        return None;
    }
    let model = part.split_once("/versions/").map_or(part, |(model, _)| model);
    (!model.is_empty()).then(|| name_from(&Cow::from(percent_decode_str(model))))
}

/// The first row that matches is used.
static ROWS: &[RouteRule] = &[
    row("/chat/completions", Chat, OnRequest, &[OpenaiChat]),
    row("/chat/completions/batch", Chat, Never, &[OpenaiChat]),
    row("/v1/completions", Completion, OnRequest, &[OpenaiCompletions]),
    row("/completions", Completion, OnRequest, &[OpenaiCompletions, LlamaCpp]),
    row("/responses", Chat, OnRequest, &[OpenaiResponses]),
    // The `/v1` keeps out `/threads/{id}/messages`, which generates nothing.
    row("/v1/messages", Chat, OnRequest, &[AnthropicMessages]),
    row(":streamGenerateContent", Chat, Always, &[Gemini]),
    row(":generateContent", Chat, Never, &[Gemini]),
    row("/interactions", Chat, OnRequest, &[GeminiInteractions]).only_with(Condition::Input),
    row("/api/chat", Chat, ByDefault, &[OllamaChat, OpenaiChat]).only_with(Condition::Prompt),
    row("/api/generate", Completion, ByDefault, &[OllamaGenerate]).only_with(Condition::Prompt),
    // Triton's paths end like those of TGI and SGLang, but it ignores `stream` in the body.
    row("/v2/models/*/generate_stream", Completion, Always, &[Triton]),
    row("/v2/models/*/generate", Completion, Never, &[Triton]),
    row("/generate_stream", Completion, Always, &[Tgi]),
    // vLLM's token API answers like a completion, with token ids in place of text.
    row("/inference/v1/generate", Completion, OnRequest, &[OpenaiCompletions]),
    row("/generate", Completion, OnRequest, &[Sglang, Tgi]),
    row("/completion", Completion, OnRequest, &[LlamaCpp]),
    row("/infill", Completion, OnRequest, &[LlamaCpp]),
    row("/embeddings", Embedding, Never, &[Embeddings]),
    row("/embedding", Embedding, Never, &[Embeddings]),
    row("/embed", Embedding, Never, &[Embeddings]),
    row(":embedContent", Embedding, Never, &[Embeddings]),
    row(":batchEmbedContents", Embedding, Never, &[Embeddings]),
    row("/pooling", Embedding, Never, &[Embeddings]),
    row("/encode", Embedding, Never, &[Embeddings]),
    row("/rerank", Operation::Rerank, Never, &[Api::Rerank]),
    row("/reranking", Operation::Rerank, Never, &[Api::Rerank]),
    row("/score", Operation::Rerank, Never, &[Api::Rerank]).only_with(Condition::Query),
    row("/classify", Operation::Classify, Never, &[Api::Classify]),
    row("/moderations", Operation::Classify, Never, &[Api::Classify]),
    row("/audio/transcriptions", Transcription, OnRequest, &[OpenaiTranscription]),
    row("/audio/translations", Transcription, OnRequest, &[OpenaiTranscription]),
    row("/audio/speech", Operation::Speech, Always, &[OpenaiSpeech]),
    row("/images/generations", Image, OnRequest, &[OpenaiImages]),
    row("/images/edits", Image, OnRequest, &[OpenaiImages]),
    row("/images/variations", Image, OnRequest, &[OpenaiImages]),
    row("/v2/models/*/infer", Operation::Other, Never, &[Tensors]),
    row("/responses/compact", Chat, Never, &[OpenaiCompaction]),
    row("/v2/chat", Chat, OnRequest, &[CohereChat]),
    row("/model/*/converse", Chat, Never, &[BedrockConverse]),
    row("/model/*/converse-stream", Chat, Always, &[BedrockConverse]),
    row("/model/*/invoke-with-response-stream", Completion, Always, &[BedrockInvoke])
        .or_by_body(BEDROCK_BY_BODY),
    row("/model/*/invoke", Embedding, Never, &[BedrockInvoke])
        .or_by_body(&[(Chat, &[BedrockInvoke])])
        .only_for(|model| model.contains("embed")),
    row("/model/*/invoke", Operation::Rerank, Never, &[BedrockInvoke])
        .only_for(|model| model.contains("rerank")),
    row("/model/*/invoke", Image, Never, &[BedrockInvoke]).only_for(|model| {
        ["canvas", "image-generator", "stability."].iter().any(|it| model.contains(it))
    }),
    row("/model/*/invoke", Completion, Never, &[BedrockInvoke]).or_by_body(BEDROCK_BY_BODY),
    // Vertex passes on the APIs of its partners.
    row("/models/*:streamRawPredict", Completion, Always, &[OpenaiCompletions])
        .or_by_body(VERTEX_BY_BODY),
    row("/models/*:rawPredict", Completion, Never, &[OpenaiCompletions])
        .or_by_body(VERTEX_BY_BODY)
        .only_for(|model| model != "count-tokens"),
    // SageMaker has one path for every operation, and TGI generates at its root.
    row("/invocations", Completion, OnRequest, INVOKED).or_by_body(INVOKED_BY_BODY),
    row("/invocations-response-stream", Completion, Always, INVOKED).or_by_body(INVOKED_BY_BODY),
    row("", Completion, OnRequest, INVOKED)
        .or_by_body(INVOKED_BY_BODY)
        .only_with(Condition::TgiBody),
];

/// These paths end like a row's, but run no model.
const LOOK_ALIKES: [&str; 2] = ["/token/encode", "/tokenizer/encode"];

/// Only the configuration gives this API a path.
static OPAQUE: RouteRule = row("", Operation::Other, OnRequest, &[Opaque]);

/// The id of a profile or of provisioned throughput does not name its model.
const BEDROCK_BY_BODY: &[(Operation, Apis)] = &[
    (Chat, &[BedrockInvoke]),
    (Image, &[BedrockInvoke]),
    (Embedding, &[BedrockInvoke]),
    (Operation::Rerank, &[BedrockInvoke]),
];
const VERTEX_BY_BODY: &[(Operation, Apis)] = &[(Chat, &[AnthropicMessages, OpenaiChat])];
pub const INVOKED: Apis = &[Tgi, OpenaiCompletions, Sglang];
pub const TGI_OR_TEI: Apis = &[Tgi, OpenaiCompletions, Sglang, Embeddings];
const INVOKED_BY_BODY: &[(Operation, Apis)] =
    &[(Chat, &[OpenaiChat]), (Embedding, &[Embeddings]), (Operation::Rerank, &[Api::Rerank])];

/// One metered path.
struct RouteRule {
    /// How the path ends. A `*` stands for the model, and an empty pattern for the root.
    pattern: &'static str,
    operation: Operation,
    stream_mode: StreamMode,
    apis: Apis,
    /// The other operations that the body can imply, each with its APIs.
    by_body: &'static [(Operation, Apis)],
    condition: Condition,
    /// Whether the row applies to what stands in the pattern's `*`.
    takes_model: fn(&str) -> bool,
}

/// What the body must hold for a request to be metered, where the path has other uses too.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Condition {
    None,
    /// TGI's `inputs`, with `parameters` or `stream`.
    TgiBody,
    /// A query to score against.
    Query,
    /// A prompt or a message. Without one, Ollama only loads or unloads a model.
    Prompt,
    /// An `input`.
    Input,
}

/// When the response on a path is a stream.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StreamMode {
    Always,
    /// It is a stream unless the body says `"stream": false`.
    ByDefault,
    /// It is a stream if the body says `"stream": true`.
    OnRequest,
    Never,
}

/// The APIs that servers offer on one path, the likeliest first. The response shows which it is.
pub type Apis = &'static [Api];

const fn row(
    pattern: &'static str,
    operation: Operation,
    stream_mode: StreamMode,
    apis: Apis,
) -> RouteRule {
    RouteRule {
        pattern,
        operation,
        stream_mode,
        apis,
        by_body: &[],
        condition: Condition::None,
        takes_model: |_| true,
    }
}

impl RouteRule {
    const fn or_by_body(self, by_body: &'static [(Operation, Apis)]) -> Self {
        Self { by_body, ..self }
    }

    const fn only_with(self, condition: Condition) -> Self {
        Self { condition, ..self }
    }

    const fn only_for(self, takes_model: fn(&str) -> bool) -> Self {
        Self { takes_model, ..self }
    }

    /// The part of `path` that names the model, which may be empty. It is `None` if the path is not
    /// this row's.
    fn model_in<'a>(&self, path: &'a str) -> Option<&'a str> {
        if self.pattern.is_empty() {
            return path.is_empty().then_some("");
        }
        if let Some(prefix) = path.strip_suffix(self.pattern) {
            return Some(after_models(prefix));
        }
        let (before, after) = self.pattern.split_once('*')?;
        let (_, model) = path.strip_suffix(after)?.rsplit_once(before)?;
        (!model.is_empty() && (self.takes_model)(model)).then_some(model)
    }
}

/// The rest of a path from where Gemini, KServe or Azure would name a model. It may be empty.
fn after_models(path: &str) -> &str {
    // A search for a string would first build a table, which costs more than all of routing.
    let after = |name| path.rmatch_indices('/').find_map(|(at, _)| path[at..].strip_prefix(name));
    after("/models/").or_else(|| after("/deployments/")).unwrap_or("")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(path: &str) -> Option<(&'static str, Option<String>)> {
        Route::find(path).map(|route| (route.row.apis[0].log_word(), route.model))
    }

    #[test]
    fn the_end_of_the_path_names_the_api() {
        for (path, api, model) in [
            ("/v1/chat/completions", "openai_chat", None),
            ("/api/v1/chat/completions/", "openai_chat", None),
            ("/openai/deployments/gpt/chat/completions", "openai_chat", Some("gpt")),
            ("/v1/completions", "openai_completions", None),
            ("/v1/responses", "openai_responses", None),
            ("/anthropic/v1/messages", "anthropic_messages", None),
            ("/v1/publishers/google/models/gem:streamGenerateContent", "gemini", Some("gem")),
            ("/v1beta/models/emb:batchEmbedContents", "embeddings", Some("emb")),
            ("/api/generate", "ollama_generate", None),
            ("/generate", "sglang", None),
            ("/inference/v1/generate", "openai_completions", None),
            ("/", "tgi", None),
            ("/v2/models/m/versions/2/generate_stream", "triton", Some("m")),
            ("/v2/models/m/generate", "triton", Some("m")),
            ("/infill", "llama_cpp", None),
            ("/v2/rerank", "rerank", None),
            ("/v1/moderations", "classify", None),
            ("/pooling", "embeddings", None),
            ("/encode", "embeddings", None),
            ("/openai/deployments/w/audio/translations", "openai_transcription", Some("w")),
            ("/v1/audio/speech", "openai_speech", None),
            ("/v1/images/edits", "openai_images", None),
            ("/v2/models/m/versions/2/infer", "tensors", Some("m")),
            ("/v2/models/a%2Fb%3a0%/infer", "tensors", Some("a/b:0%")),
            ("/models/%FF+%E5%A5%BD:generateContent", "gemini", Some("\u{fffd}+好")),
        ] {
            assert_eq!(read(path), Some((api, model.map(String::from))), "{path}");
        }
    }

    #[test]
    fn a_configured_api_brings_its_operation_and_its_habit_of_streaming() {
        use Operation::*;
        use StreamMode::*;
        for (api, path, operation, stream_mode, model) in [
            (Api::OpenaiChat, "/mine", Chat, OnRequest, None),
            (Api::OllamaGenerate, "/mine", Completion, ByDefault, None),
            (Api::Embeddings, "/embed_sparse", Embedding, Never, None),
            (Api::OpenaiSpeech, "/tts", Speech, Always, None),
            (Api::Tgi, "/v1/completions", Completion, OnRequest, None),
            (Api::Tgi, "/generate_stream", Completion, Always, None),
            (Api::Rerank, "/score", Rerank, Never, None),
            (Api::Opaque, "/v1/models/m%2F1:predict", Other, OnRequest, Some("m/1")),
            (Api::Opaque, "/deployments/d/chat/completions", Other, OnRequest, Some("d")),
        ] {
            let route = Route::of_api(api, path);
            assert_eq!(route.apis(operation), [api], "{path}");
            assert_eq!((route.operation(), route.model.as_deref()), (operation, model), "{path}");
            assert!(route.stream_mode() == stream_mode, "{path}");
            assert!(route.condition() == Condition::None, "{path}");
        }
    }

    #[test]
    fn look_alikes_are_not_metered() {
        for path in [
            "/v1/models",
            "/v1/messages/count_tokens",
            "/v1/messages/batches",
            "/v1/threads/t/messages",
            "/v1/responses/resp_1/cancel",
            "/v1/responses/input_tokens",
            "/v1/chat/completions/render",
            "/v1beta/models/gem:countTokens",
            "/api/pull",
            "/v1/token/encode",
            "/tokenizer/encode/",
            "/infer",
            "/v2/models//infer",
            "/v1/audio/voices",
        ] {
            assert_eq!(read(path), None, "{path}");
        }
    }
}

//! The paths that are metered without any configuration.

use super::row::StreamMode::*;
use super::row::{Apis, Condition, Row, row};
use crate::meter::record::Api::{self, *};
use crate::meter::record::Operation::{self, Chat, Completion, Embedding, Image, Transcription};

/// The first row that matches is used.
pub(super) static ROWS: &[Row] = &[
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
pub(super) const LOOK_ALIKES: [&str; 2] = ["/token/encode", "/tokenizer/encode"];

/// Only the configuration gives this API a path.
pub(super) static OPAQUE: Row = row("", Operation::Other, OnRequest, &[Opaque]);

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

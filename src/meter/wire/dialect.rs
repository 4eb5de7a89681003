//! Has one file for each API, with a table from the API's JSON to the fields that the meter knows.

mod anthropic;
mod audio;
mod bedrock;
mod cohere;
mod compaction;
mod embedding;
mod gemini;
mod images;
mod llama_cpp;
mod ollama;
mod opaque;
mod openai;
mod prelude;
mod realtime;
mod responses;
mod sglang;
mod table;
mod tgi;
mod triton;

pub use table::{Body, Dialect};

use crate::meter::record::Api;

/// The dialect in which an API responds.
pub(super) fn of(api: Api) -> &'static Dialect {
    match api {
        Api::OpenaiChat => &openai::CHAT,
        Api::OpenaiCompletions => &openai::COMPLETIONS,
        Api::OpenaiResponses => &responses::RESPONSES,
        Api::OpenaiRealtime => &realtime::REALTIME,
        Api::AnthropicMessages => &anthropic::MESSAGES,
        Api::Gemini => &gemini::GEMINI,
        Api::GeminiInteractions => &gemini::INTERACTIONS,
        Api::BedrockConverse => &bedrock::CONVERSE,
        Api::BedrockInvoke => &bedrock::INVOKE,
        Api::CohereChat => &cohere::CHAT,
        Api::OpenaiCompaction => &compaction::COMPACTION,
        Api::OllamaChat => &ollama::CHAT,
        Api::OllamaGenerate => &ollama::GENERATE,
        Api::LlamaCpp => &llama_cpp::LLAMA_CPP,
        Api::Sglang => &sglang::SGLANG,
        Api::Tgi => &tgi::TGI,
        Api::Triton => &triton::TRITON,
        Api::Embeddings => &embedding::EMBEDDINGS,
        Api::Rerank => &embedding::RERANK,
        Api::Classify => &embedding::CLASSIFY,
        Api::OpenaiTranscription => &audio::TRANSCRIPTION,
        Api::OpenaiSpeech => &audio::SPEECH,
        Api::OpenaiImages => &images::IMAGES,
        Api::Tensors => &opaque::TENSORS,
        Api::Opaque => &opaque::OPAQUE,
    }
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

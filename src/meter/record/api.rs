//! The inference APIs that the tap can meter.

use strum::{EnumString, IntoStaticStr, VariantArray};

/// An inference API: the shape of its requests and of its responses.
///
/// Its name in snake case is the request log's `api`. That field is read back as free text, so
/// that a log with an API of a later version still opens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Api {
    OpenaiChat,
    OpenaiCompletions,
    OpenaiResponses,
    /// It is served only on a WebSocket.
    OpenaiRealtime,
    AnthropicMessages,
    Gemini,
    GeminiInteractions,
    BedrockConverse,
    BedrockInvoke,
    CohereChat,
    OpenaiCompaction,
    OllamaChat,
    OllamaGenerate,
    LlamaCpp,
    Sglang,
    Tgi,
    Triton,
    Embeddings,
    Rerank,
    Classify,
    OpenaiTranscription,
    OpenaiSpeech,
    OpenaiImages,
    /// The Open Inference Protocol of KServe and Triton.
    Tensors,
    /// Any API whose responses are timed and not read.
    Opaque,
}

impl Api {
    /// The request log's `api`.
    pub fn log_word(self) -> &'static str {
        self.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_released_words_keep_their_spelling() {
        let released = "openai_chat openai_completions openai_responses anthropic_messages gemini \
            ollama_chat ollama_generate llama_cpp sglang tgi triton embeddings rerank";
        for word in released.split(' ') {
            assert_eq!(word.parse().map(Api::log_word), Ok(word));
        }
    }
}

//! The enums whose names are label values in the metrics and values in the request log.

use serde::{Deserialize, Serialize};
use strum::{EnumString, IntoStaticStr, VariantArray};

/// Declares an enum whose snake-case names are label values and log values.
macro_rules! label_enums {
    ($($(#[$doc:meta])* $name:ident { $($(#[$note:meta])* $word:ident,)+ })+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[derive(enum_map::Enum, EnumString, IntoStaticStr, VariantArray)]
        #[serde(rename_all = "snake_case")]
        #[strum(serialize_all = "snake_case")]
        pub enum $name { $($(#[$note])* $word,)+ }
    )+};
}

label_enums! {
    /// The kind of work that a request asks for.
    Operation {
        Chat,
        Completion,
        Embedding,
        Rerank,
        Transcription,
        Speech,
        Image,
        Classify,
        /// The prompt alone, of a request that another server decodes.
        Prefill,
        /// Work of which the tap knows only how long it takes.
        Other,
    }

    /// What a request is for, where that changes how it is judged.
    Purpose {
        /// The server summarises the conversation first, or does only that.
        Compaction,
        /// The server only reads the prompt, for a later request.
        WarmUp,
        /// The server queues the request, and promises no time.
        Background,
    }

    /// How a request ended.
    Outcome {
        Completed,
        ClientError,
        Rejected,
        UpstreamError,
        Truncated,
        Unreachable,
        Timeout,
        Abandoned,
        Cancelled,
        Shutdown,
        Unreadable,
    }

    /// Whether a request met the objectives of its class, and if not, the first that it missed.
    Verdict {
        Good,
        SlowStart,
        Stalled,
        SlowTokens,
        SlowTotal,
        Failed,
        Excluded,
    }

    /// Why the model stopped.
    FinishReason {
        Stop,
        Length,
        ToolCalls,
        ContentFilter,
        Other,
    }

    /// Who counted the tokens.
    TokenSource {
        Usage,
        Tokenizer,
        Estimate,
    }

    /// What an open request is doing.
    Phase {
        /// A stream has had no output yet.
        Waiting,
        Streaming,
        /// The answer will come all at once.
        Unstreamed,
    }

    /// Something that the tap skipped or dropped. No fault affects traffic.
    Fault {
        MalformedRequest,
        MalformedEvent,
        UnknownShape,
        TooManyChoices,
        TooManyResponses,
        UnknownEncoding,
        CorruptEncoding,
        CorruptFraming,
        InflationLimit,
        DecoderBudget,
        TextLimit,
        TextBudget,
        TokenizerQueueFull,
        TokenizerFailed,
        TemplateFailed,
        LogQueueFull,
        LogWriteFailed,
        SpanQueueFull,
        SpanExportFailed,
        Panic,
    }
}

impl Operation {
    /// Whether the operation can have output tokens, and a stream.
    pub fn generates(self) -> bool {
        !matches!(self, Self::Embedding | Self::Rerank | Self::Classify | Self::Prefill)
    }

    /// Whether the tap counts or estimates the tokens that the server does not report.
    pub fn is_countable(self) -> bool {
        use Operation::*;
        matches!(self, Chat | Completion | Embedding | Rerank | Prefill)
    }
}

impl Outcome {
    /// The outcome that follows from a status alone. It is `None` for a 2xx or a WebSocket's
    /// 101, where what follows decides.
    pub fn of_status(status: u16) -> Option<Self> {
        match status {
            101 | 200..=299 => None,
            429 | 503 | 529 => Some(Self::Rejected),
            // TGI, TEI and Bedrock answer 424 when the model fails.
            408 | 424 | 500.. => Some(Self::UpstreamError),
            _ => Some(Self::ClientError),
        }
    }

    /// Whether the service, and not the client, is to blame for this outcome.
    pub fn is_failure(self) -> bool {
        use Outcome::*;
        matches!(self, Rejected | UpstreamError | Truncated | Unreachable | Timeout | Shutdown)
    }
}

impl Verdict {
    /// Whether the verdict counts against the class's target.
    pub fn is_miss(self) -> bool {
        !matches!(self, Self::Good | Self::Excluded)
    }
}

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
    fn a_status_decides_its_outcome() {
        use Outcome::*;
        for (statuses, outcome) in [
            (&[200, 204, 299][..], None),
            (&[301, 400, 404, 499], Some(ClientError)),
            (&[429, 503, 529], Some(Rejected)),
            (&[408, 424, 500, 502, 504], Some(UpstreamError)),
        ] {
            for &status in statuses {
                assert_eq!(Outcome::of_status(status), outcome, "{status}");
            }
        }
    }

    #[test]
    fn the_released_words_keep_their_spelling() {
        let released = "openai_chat openai_completions openai_responses anthropic_messages gemini \
            ollama_chat ollama_generate llama_cpp sglang tgi triton embeddings rerank";
        for word in released.split(' ') {
            assert_eq!(word.parse().map(Api::log_word), Ok(word));
        }
    }
}

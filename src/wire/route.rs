//! Which paths are inference APIs, and what can be known from the path alone.

use super::dialect::{
    Dialect, anthropic, embedding, gemini, llama_cpp, ollama, openai, responses, sglang, tgi,
    triton,
};
use crate::record::{Operation, name_from};

/// What the path of a metered request says.
pub struct Route {
    /// `None` where only the body can tell.
    pub(super) operation: Option<Operation>,
    pub(super) streams: Streams,
    pub(super) model: Option<String>,
    dialects: Dialects,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Streams {
    Always,
    ByDefault,
    OnRequest,
    Never,
}

/// The dialects that servers speak on a path, the likeliest first. The response decides.
type Dialects = &'static [&'static Dialect];

impl Route {
    /// The route of a POST to `path`, if that is an inference API. Prefixes vary, so the end counts.
    pub fn of(path: &str) -> Option<Self> {
        let path = path.strip_suffix('/').unwrap_or(path);
        // TGI serves its root, and SageMaker has one path for everything.
        if path.is_empty() || path.ends_with("/invocations") {
            let (streams, dialects) = (Streams::OnRequest, ANY_COMPLETION);
            return Some(Self { operation: None, streams, model: None, dialects });
        }
        let &(end, operation, streams, dialects) = APIS.iter().find(|api| path.ends_with(api.0))?;
        let start = &path[..path.len() - end.len()];
        let named = start.rsplit_once("/models/").or_else(|| start.rsplit_once("/deployments/"));
        let model = named.map(|(_, rest)| rest.split("/versions/").next().unwrap_or(rest));
        let is_triton = end.starts_with("/generate") && start.contains("/v2/models/");
        Some(Self {
            operation: Some(operation),
            streams: if is_triton && streams != Streams::Always { Streams::Never } else { streams },
            model: model.filter(|model| !model.is_empty()).map(|model| name_from(model.as_bytes())),
            dialects: if is_triton { TRITON } else { dialects },
        })
    }

    pub(super) fn dialects(&self, operation: Operation) -> Dialects {
        match (self.operation, operation) {
            (None, Operation::Chat) => CHAT,
            (None, Operation::Embedding) => EMBEDDINGS,
            (None, Operation::Rerank) => RERANK,
            _ => self.dialects,
        }
    }
}

/// The first whose end fits wins.
static APIS: &[(&str, Operation, Streams, Dialects)] = {
    use Operation::*;
    use Streams::*;
    &[
        ("/chat/completions", Chat, OnRequest, CHAT),
        ("/v1/completions", Completion, OnRequest, &[&openai::COMPLETIONS]),
        ("/completions", Completion, OnRequest, &[&openai::COMPLETIONS, &llama_cpp::LLAMA_CPP]),
        ("/responses", Chat, OnRequest, &[&responses::RESPONSES]),
        // With `/v1`, because a thread's `/messages` generates nothing.
        ("/v1/messages", Chat, OnRequest, &[&anthropic::MESSAGES]),
        (":streamGenerateContent", Chat, Always, &[&gemini::GEMINI]),
        (":generateContent", Chat, Never, &[&gemini::GEMINI]),
        ("/api/chat", Chat, ByDefault, &[&ollama::CHAT, &openai::CHAT]),
        ("/api/generate", Completion, ByDefault, &[&ollama::GENERATE]),
        ("/generate_stream", Completion, Always, &[&tgi::TGI]),
        ("/generate", Completion, OnRequest, &[&sglang::SGLANG, &tgi::TGI]),
        ("/completion", Completion, OnRequest, &[&llama_cpp::LLAMA_CPP]),
        ("/infill", Completion, OnRequest, &[&llama_cpp::LLAMA_CPP]),
        ("/embeddings", Embedding, Never, EMBEDDINGS),
        ("/embedding", Embedding, Never, EMBEDDINGS),
        ("/embed", Embedding, Never, EMBEDDINGS),
        (":embedContent", Embedding, Never, EMBEDDINGS),
        (":batchEmbedContents", Embedding, Never, EMBEDDINGS),
        ("/rerank", Rerank, Never, RERANK),
        ("/reranking", Rerank, Never, RERANK),
        ("/score", Rerank, Never, RERANK),
    ]
};

static CHAT: Dialects = &[&openai::CHAT];
static ANY_COMPLETION: Dialects = &[&tgi::TGI, &openai::COMPLETIONS, &sglang::SGLANG];
static TRITON: Dialects = &[&triton::TRITON];
static EMBEDDINGS: Dialects = &[&embedding::EMBEDDINGS];
static RERANK: Dialects = &[&embedding::RERANK];

#[cfg(test)]
mod tests {
    use super::*;

    fn read(path: &str) -> Option<(&'static str, Option<String>)> {
        Route::of(path).map(|route| (route.dialects[0].name, route.model))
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
            ("/", "tgi", None),
            ("/v2/models/m/versions/2/generate_stream", "triton", Some("m")),
            ("/v2/models/m/generate", "triton", Some("m")),
            ("/infill", "llama_cpp", None),
            ("/v2/rerank", "rerank", None),
        ] {
            assert_eq!(read(path), Some((api, model.map(String::from))), "{path}");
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
        ] {
            assert_eq!(read(path), None, "{path}");
        }
    }
}

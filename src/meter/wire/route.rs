//! Which paths are inference APIs, and what can be known from the path alone.

mod row;
mod table;

use std::borrow::Cow;
use std::slice;

use percent_encoding::percent_decode_str;

pub(super) use row::{Apis, Condition, StreamMode};
pub(super) use table::{INVOKED, TGI_OR_TEI};

use super::dialect;
use crate::meter::record::{Api, Operation, name_from};
use row::{Row, after_models};
use table::{LOOK_ALIKES, OPAQUE, ROWS};

/// What the path of a metered request says about it.
pub struct Route {
    row: &'static Row,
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
    pub fn on_socket(api: Api, operation: Operation, model: Option<String>) -> Self {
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
pub struct SocketRoute {
    pub api: Api,
    /// The model, if the query names one.
    pub model: Option<String>,
}

impl SocketRoute {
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
    let model = part.split_once("/versions/").map_or(part, |(model, _)| model);
    if model.is_empty() {
        return None;
    }
    Some(name_from(&Cow::from(percent_decode_str(model))))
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

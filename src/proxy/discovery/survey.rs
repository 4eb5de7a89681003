//! Asks one server, and reads each engine's answers.
//!
//! Not every GET is harmless. `/health` can run the model on SGLang and TGI, `/metrics` wakes a
//! llama.cpp that sleeps and empties TensorRT-LLM's statistics, and Dynamo logs each 404 as an
//! error. So `/v1/models` comes first, and an engine that it names is asked only for its own pages.
//!
//! Pages may hold the server's keys. Only the named fields are kept, and no error quotes a page.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Empty};
use hyper::client::conn::http1;
use hyper::header::{CONNECTION, HOST, USER_AGENT};
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use serde::de::{DeserializeOwned, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use strum::{EnumString, IntoStaticStr};
use tokio::time::{Instant, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use crate::base::text;
use crate::net::tls;
use crate::net::upstream::Endpoint;

/// What a server told of itself. Nothing here is guessed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Revealed {
    pub(super) engine: Option<Engine>,
    pub(super) version: Option<Arc<str>>,
    pub(super) slots: Option<u32>,
    pub(super) kv_tokens: Option<u32>,
    pub(super) tokenizer: Option<TokenizerName>,
    /// Whether it is known to send counts in a stream whose client asks for none.
    pub(super) streams_usage: bool,
    /// Whether it is known to say how much of a prompt was cached.
    pub(super) reports_cached: bool,
    /// The status with which it refused a page for lack of a key.
    pub(super) denied: Option<StatusCode>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub(super) enum Engine {
    Vllm,
    Sglang,
    Dynamo,
    #[strum(serialize = "llama.cpp")]
    LlamaCpp,
    Ollama,
    Tgi,
    TensorrtLlm,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct TokenizerName {
    /// A folder, or a model's id.
    pub(super) source: Box<str>,
    pub(super) revision: Option<Box<str>>,
    /// It is false if the server builds its prompts otherwise than the folder's template says.
    pub(super) uses_its_template: bool,
}

impl TokenizerName {
    fn new(source: Box<str>, revision: Option<Box<str>>) -> Option<Self> {
        let is_name = |name: &str| name.len() <= MAX_NAME && !name.contains(char::is_control);
        let are_names = is_name(&source) && revision.as_deref().is_none_or(is_name);
        are_names.then_some(Self { source, revision, uses_its_template: true })
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum NotReady {
    #[error("It does not answer: {0}")]
    Silent(String),
    #[error("It answers, but has no model ready yet")]
    Loading,
}

/// `before` fills in for the pages that fail, as they do in an overload.
pub(super) async fn survey(endpoint: &Endpoint, before: &Revealed) -> Result<Revealed, NotReady> {
    Survey::new(endpoint).run(before).await
}

/// Where pages come from. Tests give recorded ones.
trait Site {
    fn get(&self, path: &'static str) -> impl Future<Output = Result<Vec<u8>, NoPage>> + Send;
}

enum NoPage {
    NotConnected(String),
    /// The answer was late, broken or too long.
    Failed,
    Status(StatusCode),
}

struct Survey<'a, S> {
    site: &'a S,
    found: Revealed,
    has_answer: bool,
    /// Whether a page failed in a way that may pass.
    is_partial: bool,
}

impl<'a, S: Site> Survey<'a, S> {
    fn new(site: &'a S) -> Self {
        Self { site, found: Revealed::default(), has_answer: false, is_partial: false }
    }

    async fn run(mut self, before: &Revealed) -> Result<Revealed, NotReady> {
        let page = self.site.get("/v1/models").await;
        let is_busy = match &page {
            Err(NoPage::Status(status)) => matches!(status.as_u16(), 408 | 429),
            page => matches!(page, Err(NoPage::Failed)),
        };
        let page = match page {
            Err(NoPage::NotConnected(why)) => return Err(NotReady::Silent(why)),
            Err(NoPage::Status(status)) if matches!(status.as_u16(), 502..=504) => {
                return Err(NotReady::Loading);
            }
            page => self.note(page),
        };
        let models = match page.field::<Vec<Model>>("data") {
            Some(models) if models.is_empty() => return Err(NotReady::Loading),
            models => models.unwrap_or_default(),
        };
        drop(page);
        let owner = models.first().and_then(|model| model.owned_by.as_deref());
        let engine = match owner {
            Some("vllm" | "vllm-frontend-rs") => Some(Engine::Vllm),
            Some("sglang") => Some(Engine::Sglang),
            Some("nvidia") => Some(Engine::Dynamo),
            Some("llamacpp") => Some(Engine::LlamaCpp),
            Some("tensorrt_llm") => Some(Engine::TensorrtLlm),
            _ => before.engine.filter(|_| self.is_partial),
        };
        match engine {
            Some(Engine::Vllm) => self.vllm(&models).await,
            Some(Engine::Sglang) => self.sglang().await,
            Some(Engine::LlamaCpp) => self.llama_cpp().await,
            Some(Engine::TensorrtLlm) => self.tensorrt_llm().await,
            // Other servers of NVIDIA's have the same owner.
            Some(Engine::Dynamo) => self.by_metrics().await,
            Some(Engine::Ollama | Engine::Tgi) | None => self.unnamed(is_busy).await,
        }
        self.finish(before)
    }

    fn finish(self, before: &Revealed) -> Result<Revealed, NotReady> {
        let Self { found, has_answer, is_partial, .. } = self;
        if !has_answer {
            return Err(NotReady::Silent(format!("no page came within {TIMEOUT:?}")));
        }
        let is_same_server = (found.engine.is_none() || found.engine == before.engine)
            && (found.version.is_none() || found.version == before.version);
        if !is_partial || !is_same_server {
            return Ok(found);
        }
        let before = before.clone();
        Ok(Revealed {
            slots: found.slots.or(before.slots),
            kv_tokens: found.kv_tokens.or(before.kv_tokens),
            tokenizer: found.tokenizer.or(before.tokenizer),
            denied: found.denied,
            ..before
        })
    }

    /// vLLM serves no `max_num_seqs`, and its default follows the hardware, which no page names.
    async fn vllm(&mut self, models: &[Model]) {
        self.found.engine = Some(Engine::Vllm);
        self.found.version = self.get("/version").await.version("version");
        self.found.kv_tokens = self.get("/metrics").await.vllm_cache();
        // A model with a parent is an adapter. Several roots mean a router before several servers.
        let mut roots = models.iter().filter(|it| it.parent.is_none()).map(|it| &it.root);
        if let Some(Some(root)) = roots.next().filter(|&first| roots.all(|root| root == first)) {
            self.found.tokenizer = TokenizerName::new(root.clone(), None);
        }
    }

    async fn sglang(&mut self) {
        #[derive(Deserialize)]
        struct Rank {
            effective_max_running_requests_per_dp: Option<NonZeroU32>,
        }

        let page = self.get("/server_info").await;
        let ranks: Vec<Rank> = page.field("internal_states").unwrap_or_default();
        let is_set = |name| page.field::<Option<IgnoredAny>>(name).flatten().is_some();
        let tokenizer = page.field("tokenizer_path");
        let tokenizer = tokenizer.and_then(|it| TokenizerName::new(it, page.field("revision")));
        let uses_its_template = !SGLANG_PROMPT_SETTINGS.into_iter().any(is_set);
        let cache = page.field("max_total_num_tokens");
        self.found = Revealed {
            engine: Some(Engine::Sglang),
            version: page.version("version"),
            slots: total(ranks.iter().map(|rank| rank.effective_max_running_requests_per_dp)),
            kv_tokens: total(ranks.iter().map(|_| cache)),
            tokenizer: tokenizer.map(|name| TokenizerName { uses_its_template, ..name }),
            streams_usage: page.field("stream_response_default_include_usage") == Some(true),
            reports_cached: page.field("enable_cache_report") == Some(true),
            denied: self.found.denied,
        };
    }

    /// Its `n_ctx` reads the same for one shared cache and for one cache in each slot.
    async fn llama_cpp(&mut self) {
        let page = self.get("/props").await;
        self.found.engine = Some(Engine::LlamaCpp);
        self.found.version = page.version("build_info");
        self.found.slots = total([page.field("total_slots")]);
        (self.found.streams_usage, self.found.reports_cached) = (true, true);
    }

    async fn tensorrt_llm(&mut self) {
        self.found.engine = Some(Engine::TensorrtLlm);
        self.found.version = self.get("/version").await.version("version");
        self.found.slots = total([self.get("/server_info").await.field("max_batch_size")]);
    }

    /// For a server whose list of models names no engine, or needs a key.
    ///
    /// One that was too busy to list them may be an engine that a GET of `/metrics` disturbs.
    async fn unnamed(&mut self, is_busy: bool) {
        if let Some(version) = self.get("/api/version").await.version("version") {
            (self.found.engine, self.found.version) = (Some(Engine::Ollama), Some(version));
            return;
        }
        let info = self.get("/info").await;
        if info.field::<String>("router").is_none_or(|name| name != "text-generation-router") {
            drop(info);
            if !is_busy {
                self.by_metrics().await;
            }
            return;
        }
        // TGI's `max_concurrent_requests` includes the queue, so it is no count of slots.
        self.found.engine = Some(Engine::Tgi);
        self.found.version = info.version("version");
        self.found.tokenizer =
            info.field("model_id").and_then(|id| TokenizerName::new(id, info.field("model_sha")));
        drop(info);
        let metrics = self.get("/metrics").await;
        let value = metrics.samples("tgi_batch_max_total_tokens ").next();
        self.found.kv_tokens = total([value.and_then(|value| value.trim().parse().ok())]);
    }

    /// Dynamo's limits are those of one worker, of an unknown number.
    async fn by_metrics(&mut self) {
        let metrics = self.get("/metrics").await;
        if metrics.samples("dynamo_frontend_").next().is_some() {
            self.found.engine = Some(Engine::Dynamo);
        } else if metrics.samples("vllm:").next().is_some() {
            self.found.engine = Some(Engine::Vllm);
            self.found.kv_tokens = metrics.vllm_cache();
            drop(metrics);
            self.found.version = self.get("/version").await.version("version");
        }
    }

    async fn get(&mut self, path: &'static str) -> Page {
        let page = self.site.get(path).await;
        self.note(page)
    }

    /// A page that is missing reads as an empty one, and so costs only its own facts.
    fn note(&mut self, page: Result<Vec<u8>, NoPage>) -> Page {
        self.has_answer |= matches!(page, Ok(_) | Err(NoPage::Status(_)));
        match page {
            Ok(bytes) => return Page(String::from_utf8(bytes).unwrap_or_default()),
            Err(NoPage::Status(status)) => match status.as_u16() {
                401 | 403 => self.found.denied = Some(status),
                408 | 429 | 500 | 502.. => self.is_partial = true,
                _ => {}
            },
            Err(_) => self.is_partial = true,
        }
        Page(String::new())
    }
}

#[derive(Deserialize)]
struct Model {
    /// Demanding it keeps a page of `{}` from taking many times its size in memory.
    #[serde(rename = "id")]
    _id: IgnoredAny,
    owned_by: Option<Box<str>>,
    root: Option<Box<str>>,
    parent: Option<IgnoredAny>,
}

struct Page(String);

impl Page {
    /// One field of a JSON object. No other field can spoil it, and none is kept.
    fn field<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        let mut json = serde_json::Deserializer::from_str(&self.0);
        json.deserialize_map(Field(name, PhantomData)).ok()?
    }

    fn version(&self, name: &str) -> Option<Arc<str>> {
        let is_valid = |c: char| c.is_ascii_alphanumeric() || ".+-_".contains(c);
        self.field::<Arc<str>>(name)
            .filter(|version| (1..=64).contains(&version.len()) && version.chars().all(is_valid))
    }

    /// The rest of each line of a page of metrics that begins with `start`.
    fn samples(&self, start: &str) -> impl Iterator<Item = &str> {
        self.0.lines().filter_map(move |line| line.strip_prefix(start))
    }

    /// The sum over the data-parallel ranks. Blocks times their size would be wrong for a hybrid
    /// model. With several front ends, a rank can have several series.
    fn vllm_cache(&self) -> Option<u32> {
        let ranks = self.samples("vllm:cache_config_info").map(|labels| {
            (label(labels, "engine"), label(labels, "kv_cache_size_tokens")?.parse().ok()).into()
        });
        total(ranks.collect::<Option<BTreeMap<_, _>>>()?.into_values())
    }
}

/// The value of a label in `{a="1",b="2"}`.
fn label<'a>(labels: &'a str, name: &str) -> Option<&'a str> {
    let value = |pair: &'a str| pair.strip_prefix(name)?.strip_prefix("=\"")?.split('"').next();
    labels.split(['{', ',']).find_map(value)
}

/// The sum of the ranks' sizes, if there is a rank and each has one.
fn total(sizes: impl IntoIterator<Item = Option<NonZeroU32>>) -> Option<u32> {
    let sum = sizes.into_iter().try_fold(0_u32, |sum, size| sum.checked_add(size?.get()));
    sum.filter(|&sum| sum > 0)
}

struct Field<'a, T>(&'a str, PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for Field<'_, T> {
    type Value = Option<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<Option<T>, A::Error> {
        let mut found = None;
        while let Some(key) = object.next_key::<String>()? {
            if key == self.0 {
                found = Some(object.next_value()?);
            } else {
                object.next_value::<IgnoredAny>()?;
            }
        }
        Ok(found)
    }
}

impl Site for Endpoint {
    /// Sends no credential, follows no redirect, and accepts no compression.
    async fn get(&self, path: &'static str) -> Result<Vec<u8>, NoPage> {
        let deadline = Instant::now() + TIMEOUT;
        let stream = match timeout_at(deadline, self.connect(tls::HTTP1)).await {
            Ok(Ok(stream)) => stream,
            Ok(Err(failure)) => {
                return Err(NoPage::NotConnected(text::printable(&failure.detail).to_string()));
            }
            Err(_) => return Err(NoPage::NotConnected(format!("no connection in {TIMEOUT:?}"))),
        };
        let request = Request::get(path)
            .header(HOST, &self.host)
            .header(USER_AGENT, concat!("tokentap/", env!("CARGO_PKG_VERSION")))
            .header(CONNECTION, "close")
            .body(Empty::<Bytes>::new());
        let exchange = async {
            let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await.ok()?;
            let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
            let (head, mut body) = sender.send_request(request.ok()?).await.ok()?.into_parts();
            if head.status != StatusCode::OK {
                return Some(Err(NoPage::Status(head.status)));
            }
            let mut page = Vec::new();
            while let Some(frame) = body.frame().await {
                let chunk = frame.ok()?.into_data().unwrap_or_default();
                if page.len() + chunk.len() > MAX_PAGE {
                    return None;
                }
                page.extend_from_slice(&chunk);
            }
            Some(Ok(page))
        };
        timeout_at(deadline, exchange).await.ok().flatten().unwrap_or(Err(NoPage::Failed))
    }
}

/// With any of these, SGLang's prompt is not what the folder's default template gives.
const SGLANG_PROMPT_SETTINGS: [&str; 3] =
    ["chat_template", "hf_chat_template_name", "default_chat_template_kwargs"];
const TIMEOUT: Duration = Duration::from_secs(5);
/// The metrics of an idle vLLM take 51 kB, and grow with its ranks.
const MAX_PAGE: usize = 4 << 20;
const MAX_NAME: usize = 1024;

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use serde_json::{Value, json};

    use super::*;

    /// A real server's answers by path, with `*` for any other. The status 0 stands for no answer.
    struct Recording {
        recorded: Value,
        asked: Mutex<Vec<&'static str>>,
    }

    impl Recording {
        fn of(name: &str) -> Self {
            let path = format!("{}/tests/data/discovery/{name}.json", env!("CARGO_MANIFEST_DIR"));
            let recorded = std::fs::read_to_string(path).unwrap().parse().unwrap();
            Self { recorded, asked: Mutex::default() }
        }

        fn with(mut self, path: &str, status: u16, body: impl ToString) -> Self {
            self.recorded["answers"][path] = json!({"status": status, "body": body.to_string()});
            self
        }

        fn replacing(self, path: &str, old: &str, new: &str) -> Self {
            let body = self.recorded["answers"][path]["body"].as_str().unwrap().to_owned();
            assert!(body.contains(old), "{old}");
            self.with(path, 200, body.replace(old, new))
        }

        async fn after(&self, before: &Revealed) -> Result<Revealed, NotReady> {
            Survey::new(self).run(before).await
        }

        async fn reveals(&self) -> Revealed {
            self.after(&Revealed::default()).await.unwrap()
        }
    }

    impl Site for Recording {
        async fn get(&self, path: &'static str) -> Result<Vec<u8>, NoPage> {
            self.asked.lock().unwrap().push(path);
            let answers = &self.recorded["answers"];
            let answer = answers.get(path).unwrap_or(&answers["*"]);
            match answer["status"].as_u64().unwrap() as u16 {
                0 => Err(NoPage::Failed),
                200 => Ok(answer["body"].as_str().unwrap().into()),
                status => Err(NoPage::Status(status.try_into().unwrap())),
            }
        }
    }

    fn facts(found: &Revealed) -> Value {
        json!({
            "engine": found.engine.map(<&str>::from),
            "version": found.version,
            "slots": found.slots,
            "kv_tokens": found.kv_tokens,
            "tokenizer": found.tokenizer.as_ref().map(|name| &name.source),
        })
    }

    #[tokio::test]
    async fn each_real_server_is_asked_only_its_own_pages_and_nothing_is_guessed() {
        for (names, pages) in [
            ("vllm vllm-rust", "/version /metrics"),
            ("vllm-api-key-two-ranks vllm-rust-api-key", "/api/version /info /metrics /version"),
            ("sglang sglang-rust", "/server_info"),
            ("sglang-api-key", "/api/version /info /metrics"),
            ("dynamo", "/metrics"),
            ("llama llama-api-key llama-router", "/props"),
            ("ollama", "/api/version"),
        ] {
            for name in names.split(' ') {
                let server = Recording::of(name);
                assert_eq!(facts(&server.reveals().await), server.recorded["revealed"], "{name}");
                assert_eq!(server.asked.lock().unwrap().join(" "), format!("/v1/models {pages}"));
            }
        }
    }

    /// The answers follow the servers' source.
    #[tokio::test]
    async fn tgi_and_tensorrt_llm_are_known() {
        let owned_by = |owner| {
            let models = json!({"data": [{"id": "m", "owned_by": owner}]});
            Recording::of("ollama").with("/v1/models", 200, models).with("/api/version", 404, "")
        };
        let info = json!({"router": "text-generation-router", "version": "3.3", "model_id": "o/m", "model_sha": "5f"});
        let tgi = owned_by("o/m").with("/info", 200, info);
        let found = tgi.with("/metrics", 200, "tgi_batch_max_total_tokens 900\n").reveals().await;
        assert_eq!(
            facts(&found),
            json!({"engine": "tgi", "version": "3.3", "slots": null, "kv_tokens": 900, "tokenizer": "o/m"})
        );
        assert_eq!(found.tokenizer.unwrap().revision.as_deref(), Some("5f"));

        let server =
            owned_by("tensorrt_llm").with("/server_info", 200, r#"{"max_batch_size": 64}"#);
        let found = server.reveals().await;
        assert_eq!((found.engine, found.slots), (Some(Engine::TensorrtLlm), Some(64)));
        // Nor are its statistics taken away once its list of models fails.
        let server = server.with("/v1/models", 0, "");
        assert_eq!(server.after(&found).await, Ok(found));
        _ = server.after(&Revealed::default()).await;
        assert!(!server.asked.lock().unwrap().contains(&"/metrics"));
    }

    #[tokio::test]
    async fn a_failed_page_keeps_its_facts_unless_the_server_is_another() {
        let before = Recording::of("vllm").reveals().await;
        for (path, status) in [("/metrics", 0), ("/version", 500), ("/v1/models", 429)] {
            let server = Recording::of("vllm").with(path, status, "");
            assert_eq!(server.after(&before).await.as_ref(), Ok(&before), "{path}");
        }
        let newer = Recording::of("vllm").replacing("/version", "0.35.0", "0.36.0");
        for server in
            [newer.with("/metrics", 0, ""), Recording::of("vllm").with("/metrics", 404, "")]
        {
            assert_eq!(server.after(&before).await.unwrap().kv_tokens, None);
        }
    }

    #[tokio::test]
    async fn a_server_that_loads_is_asked_nothing_more() {
        for (status, body) in [(503, ""), (200, r#"{"data": []}"#)] {
            let server = Recording::of("llama").with("/v1/models", status, body);
            assert_eq!(server.after(&Revealed::default()).await, Err(NotReady::Loading));
            assert_eq!(server.asked.lock().unwrap().len(), 1);
        }
    }

    #[tokio::test]
    async fn a_value_that_cannot_be_right_is_unknown_and_spoils_no_other() {
        let whole = Recording::of("vllm").reveals().await;
        for size in ["None", "0", "-1", "1e5", "4294967296"] {
            let server = Recording::of("vllm").replacing("/metrics", "65536", size);
            assert_eq!(server.reveals().await, Revealed { kv_tokens: None, ..whole.clone() });
        }
        for version in [json!(""), json!("1\"}\n"), json!("9".repeat(65)), json!([1])] {
            let server = Recording::of("vllm").with("/version", 200, json!({"version": version}));
            assert_eq!(server.reveals().await, Revealed { version: None, ..whole.clone() });
        }
        let key = "\"max_total_num_tokens\":";
        let server =
            Recording::of("sglang").replacing("/server_info", key, &format!("{key}{{}},\"x\":"));
        let found = server.reveals().await;
        assert_eq!((found.kv_tokens, found.slots), (None, Some(4096)));
    }

    #[tokio::test]
    async fn a_tokenizer_is_that_of_the_one_base_model() {
        let model = |root, parent: Option<&str>| json!({"id": "m", "owned_by": "vllm", "root": root, "parent": parent});
        for (second, expected) in [
            (model("/base", None), Some("/base")),
            (model("/adapter", Some("m")), Some("/base")),
            (model("/other", None), None),
        ] {
            let models = json!({"data": [model("/base", None), second]});
            let found = Recording::of("vllm").with("/v1/models", 200, models).reveals().await;
            assert_eq!(found.tokenizer.map(|name| name.source).as_deref(), expected);
        }
    }

    #[tokio::test]
    async fn sglangs_own_template_is_not_the_folders() {
        let uses_it =
            async |server: Recording| server.reveals().await.tokenizer.unwrap().uses_its_template;
        assert!(uses_it(Recording::of("sglang")).await);
        let (unset, set) = ("\"chat_template\":null", "\"chat_template\":\"chatml\"");
        assert!(!uses_it(Recording::of("sglang").replacing("/server_info", unset, set)).await);
    }
}

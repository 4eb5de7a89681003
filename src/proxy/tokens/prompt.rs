//! Works out from a request's body what the server will hand to its tokenizer.
//!
//! In this module `None` means that the prompt cannot be known: the request has an image, refers
//! to something that the server stores, or has a shape that is not understood. Where servers
//! differ, this follows vLLM.
//!
//! The body is read straight into the template engine's values, which keep the order of keys.

mod apis;

use std::collections::BTreeMap;
use std::sync::Arc;

use minijinja::Value;
use minijinja::value::ValueKind;

use crate::meter::record::Api;

/// Everything that one request gives to the model.
pub struct Prompt {
    /// There are several if the request is a batch.
    pub inputs: Vec<Input>,
    /// Whether the tokenizer puts its start and end tokens around each text.
    pub add_special_tokens: bool,
}

/// One text, list of token ids or conversation.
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
            Api::OpenaiChat => conversation(apis::openai_chat(&body)),
            Api::OpenaiResponses => conversation(apis::responses_chat(&body)),
            Api::AnthropicMessages => conversation(apis::anthropic_chat(&body)),
            Api::Gemini => conversation(apis::gemini_chat(&body)),
            Api::OllamaChat => conversation(apis::ollama_chat(&body)),
            Api::OllamaGenerate if body.flag("raw") != Some(true) => {
                conversation(apis::ollama_generate(&body))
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

/// A conversation, ready to be rendered by a chat template.
#[derive(Default)]
pub struct Chat {
    pub messages: Vec<Message>,
    /// The other variables of the template, such as `tools` and `enable_thinking`.
    pub variables: BTreeMap<String, Value>,
    pub suffix: PromptSuffix,
}

/// What follows the text of the last message in the prompt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PromptSuffix {
    /// The message is closed, and the assistant's turn is opened.
    #[default]
    NewTurn,
    /// The message is closed, and no turn is opened.
    Closed,
    /// The message stays open, since the model is to continue it.
    Continued,
}

pub struct Message {
    pub role: Arc<str>,
    /// The parts of the content.
    pub texts: Vec<Arc<str>>,
    /// Its keys other than `role` and `content`, such as `tool_calls`.
    pub fields: Vec<(&'static str, Value)>,
}

impl Chat {
    /// Also reads `chat_template_kwargs`, which has the same name in every API.
    pub(super) fn new(body: &Value, messages: Vec<Message>, tools: Vec<Value>) -> Option<Self> {
        let mut chat = Self { messages, ..Self::default() };
        if !tools.is_empty() {
            chat.variables.insert("tools".into(), tools.into());
        }
        if let Some(arguments) = body.field("chat_template_kwargs") {
            for (name, value) in arguments.as_object()?.try_iter_pairs()? {
                chat.variables.insert(name.as_str()?.into(), value);
            }
        }
        Some(chat)
    }

    /// Sets a variable, unless `chat_template_kwargs` has already set it.
    pub(super) fn set(&mut self, name: &str, value: Option<Value>) {
        if let Some(value) = value {
            self.variables.entry(name.into()).or_insert(value);
        }
    }

    /// If the last message is the assistant's, takes it as the start of the answer, as some APIs
    /// do.
    fn with_prefill(mut self) -> Self {
        if self.messages.last().is_some_and(|last| &*last.role == "assistant") {
            self.suffix = PromptSuffix::Continued;
        }
        self
    }
}

impl Message {
    pub fn new(role: &str, texts: Vec<Arc<str>>) -> Self {
        Self { role: role.into(), texts, fields: Vec::new() }
    }

    /// Adds a field, if there is a value.
    pub(super) fn with(mut self, name: &'static str, value: Option<Value>) -> Self {
        if let Some(value) = value {
            self.fields.push((name, value));
        }
        self
    }

    /// Adds the reasoning under each of the names that templates use for it.
    pub fn with_reasoning(mut self, text: Option<Value>) -> Self {
        for name in REASONING {
            self = self.with(name, text.clone());
        }
        self
    }

    /// Adds tool calls. An empty list is left out, since templates would take it for a call.
    pub fn with_calls(self, calls: Vec<Value>) -> Self {
        self.with("tool_calls", (!calls.is_empty()).then(|| calls.into()))
    }
}

/// Reads content that is missing, a string, or a list of text parts. Any other part gives `None`.
pub fn texts(content: Option<Value>) -> Option<Vec<Arc<str>>> {
    let Some(content) = content else { return Some(Vec::new()) };
    if let Some(text) = content.text() {
        return Some(vec![text]);
    }
    let text = |part: &Value| match part.string("type").as_deref() {
        None => part.text().or_else(|| part.string("text")),
        Some("text" | "input_text" | "output_text" | "reasoning_text") => part.string("text"),
        Some("refusal") => part.string("refusal"),
        Some(_) => None,
    };
    content.list()?.iter().map(text).collect()
}

/// Builds a tool's definition, with its keys in the order in which servers pass them on.
pub fn tool(function: &Value, parameters: Option<Value>) -> Option<Value> {
    let function = object([
        ("name", Some(function.field("name")?)),
        ("description", function.field("description")),
        ("parameters", parameters),
    ]);
    Some(object([("type", Some("function".into())), ("function", Some(function))]))
}

/// Builds a tool call. Most APIs send the arguments as a string of JSON, but templates want an
/// object.
pub fn call(id: Option<Value>, name: Value, arguments: Option<Value>) -> Option<Value> {
    let arguments = match arguments.filter(Value::is_true) {
        Some(json) if json.kind() == ValueKind::String => {
            serde_json::from_str(json.as_str()?).ok()?
        }
        Some(arguments) => arguments,
        None => object([]),
    };
    let function = object([("name", Some(name)), ("arguments", Some(arguments))]);
    Some(object([("id", id), ("type", Some("function".into())), ("function", Some(function))]))
}

fn object<const N: usize>(fields: [(&str, Option<Value>); N]) -> Value {
    Value::from_pairs(fields.into_iter().filter_map(|(key, value)| Some((key, value?))))
}

/// The names that APIs and templates use for a message's reasoning.
const REASONING: [&str; 3] = ["reasoning", "reasoning_content", "thinking"];

/// Reads a template value as the JSON that it was parsed from.
trait Json {
    /// Gives `None` for a key that is missing or null.
    fn field(&self, key: &str) -> Option<Value>;
    fn text(&self) -> Option<Arc<str>>;
    fn list(&self) -> Option<Vec<Value>>;

    fn string(&self, key: &str) -> Option<Arc<str>> {
        self.field(key)?.text()
    }

    /// Whether the key's value is true, as Python would judge it.
    fn flag(&self, key: &str) -> Option<bool> {
        self.field(key).map(|flag| flag.is_true())
    }

    /// Reads a list. A missing key gives an empty list, and any other type gives `None`.
    fn items(&self, key: &str) -> Option<Vec<Value>> {
        self.field(key).map_or(Some(Vec::new()), |items| items.list())
    }

    /// Whether any of these keys has a value that is not null, false, zero or empty.
    fn has_any(&self, keys: &[&str]) -> bool {
        keys.iter().any(|key| self.flag(key) == Some(true))
    }
}

impl Json for Value {
    fn field(&self, key: &str) -> Option<Value> {
        self.get_attr(key).ok().filter(|value| !value.is_undefined() && !value.is_none())
    }

    fn text(&self) -> Option<Arc<str>> {
        self.to_str()
    }

    fn list(&self) -> Option<Vec<Value>> {
        (self.kind() == ValueKind::Seq).then(|| self.try_iter().into_iter().flatten().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_api_gives_the_same_conversation() {
        let expected = r#"system["s"] user["a"] assistant["b"] user["c"] {} NewTurn"#;
        let messages = r#"{"role":"user","content":"a"},{"role":"assistant","content":"b"},{"role":"user","content":"c"}"#;
        let with_system =
            format!(r#"{{"messages":[{{"role":"system","content":"s"}},{messages}],"tools":[]}}"#);
        let gemini = r#"{"systemInstruction":{"parts":[{"text":"s"}]},"contents":[{"parts":[{"text":"a"}]},
        {"role":"model","parts":[{"text":"b"}]},{"role":"user","parts":[{"text":"c"}]}]}"#;
        for (api, body) in [
            ("openai_chat", format!("\u{feff}{with_system}")),
            ("ollama_chat", with_system),
            ("anthropic_messages", format!(r#"{{"system":"s","messages":[{messages}]}}"#)),
            ("openai_responses", format!(r#"{{"instructions":"s","input":[{messages}]}}"#)),
            ("gemini", gemini.into()),
        ] {
            assert_eq!(read(api, &body).unwrap(), expected, "{api}");
        }
    }

    #[test]
    fn every_api_gives_the_same_tools_and_calls() {
        let expected = concat!(
            r#"user["q"] assistant["t"]"#,
            r#" tool_calls=[{'id': '1', 'type': 'function', 'function': {'name': 'f', 'arguments': {'z': 1, 'a': 2}}}]"#,
            r#" reasoning=r reasoning_content=r thinking=r tool["ok"] tool_call_id=1"#,
            r#" {"tools": [{'type': 'function', 'function': {'name': 'f', 'description': 'd', 'parameters': {'type': 'object'}}}]}"#,
            " NewTurn",
        );
        let openai = r#"{"tools":[{"function":{"parameters":{"type":"object"},"description":"d","name":"f"},"type":"function"}],
        "messages":[{"role":"user","content":"q"},
        {"role":"assistant","content":"t","reasoning":"r","tool_calls":[{"id":"1","function":{"name":"f","arguments":"{\"z\":1,\"a\":2}"}}]},
        {"role":"tool","tool_call_id":"1","content":"ok","tool_calls":[]}]}"#;
        let ollama = openai
            .replace(r#""{\"z\":1,\"a\":2}""#, r#"{"z":1,"a":2}"#)
            .replace("reasoning", "thinking");
        let anthropic = r#"{"tools":[{"name":"f","description":"d","input_schema":{"type":"object"}}],
        "messages":[{"role":"user","content":[{"type":"text","text":"q"}]},
        {"role":"assistant","content":[{"type":"thinking","thinking":"r"},{"type":"text","text":"t"},
            {"type":"tool_use","id":"1","name":"f","input":{"z":1,"a":2}}]},
        {"role":"user","content":[{"type":"tool_result","tool_use_id":"1","content":"ok"}]}]}"#;
        let responses = r#"{"tools":[{"type":"function","name":"f","description":"d","parameters":{"type":"object"}}],
        "input":[{"role":"user","content":[{"type":"input_text","text":"q"}]},
        {"type":"reasoning","content":[{"type":"reasoning_text","text":"r"}]},
        {"type":"message","role":"assistant","content":[{"type":"output_text","text":"t"}]},
        {"type":"function_call","call_id":"1","name":"f","arguments":"{\"z\":1,\"a\":2}"},
        {"type":"function_call_output","call_id":"1","output":"ok"}]}"#;
        for (api, body) in [
            ("openai_chat", openai),
            ("ollama_chat", &ollama),
            ("anthropic_messages", anthropic),
            ("openai_responses", responses),
        ] {
            assert_eq!(read(api, body).unwrap(), expected, "{api}");
        }
    }

    #[test]
    fn each_api_follows_its_own_rules() {
        let prefill = r#"{"messages":[{"role":"assistant","content":"a"}]}"#;
        for (api, body, expected) in [
            ("openai_chat", prefill, r#"assistant["a"] {} NewTurn"#),
            ("anthropic_messages", prefill, r#"assistant["a"] {} Continued"#),
            ("ollama_chat", prefill, r#"assistant["a"] {} Continued"#),
            (
                "ollama_chat",
                r#"{"think":false,"messages":[{"role":"user","content":"a"},{"role":"user","content":"b"}]}"#,
                r#"user["a\n\nb"] {"enable_thinking": False} NewTurn"#,
            ),
            (
                "ollama_generate",
                r#"{"system":"s","prompt":"a","suffix":""}"#,
                r#"system["s"] user["a"] {} NewTurn"#,
            ),
            ("ollama_generate", r#"{"system":"s","prompt":"a","raw":true}"#, r#""a" +specials"#),
            (
                "openai_responses",
                r#"{"input":"a","reasoning":{"effort":"low"}}"#,
                r#"user["a"] {"reasoning_effort": 'low'} NewTurn"#,
            ),
        ] {
            assert_eq!(read(api, body).unwrap(), expected, "{api} {body}");
        }
    }

    #[test]
    fn plain_prompts_are_texts_or_ids_alone_or_in_batches() {
        for (api, body, expected) in [
            ("openai_completions", r#"{"prompt":"a"}"#, r#""a" +specials"#),
            (
                "openai_completions",
                r#"{"prompt":["a","b"],"add_special_tokens":false}"#,
                r#""a" "b""#,
            ),
            ("openai_completions", r#"{"prompt":[7,8,9]}"#, "3 +specials"),
            ("sglang", r#"{"text":null,"input_ids":[[7,8],[9]]}"#, "2 1 +specials"),
            ("tgi", r#"{"inputs":"a","parameters":{"truncate":null}}"#, r#""a" +specials"#),
            ("triton", r#"{"text_input":"a"}"#, r#""a" +specials"#),
            ("embeddings", r#"{"input":["a",[1,2]]}"#, r#""a" 2 +specials"#),
        ] {
            assert_eq!(read(api, body).unwrap(), expected, "{api} {body}");
        }
    }

    #[test]
    fn what_only_the_server_knows_is_not_guessed() {
        let user =
            |content: &str| format!(r#"{{"messages":[{{"role":"user","content":{content}}}]}}"#);
        let with = |entry: &str| {
            format!(
                r#"{{"messages":[{{"role":"user","content":"a"}}],"input":"a","prompt":null,{entry}}}"#
            )
        };
        for api in ["openai_chat", "anthropic_messages", "openai_responses"] {
            assert!(read(api, &with(r#""model":"m""#)).is_some());
        }
        for (api, body) in [
            ("openai_chat", &*user(r#"[{"type":"image_url","image_url":{"url":"u"}}]"#)),
            ("openai_chat", &user("7")),
            (
                "openai_chat",
                &user(r#""a","tool_calls":[{"function":{"name":"f","arguments":"{"}}]"#),
            ),
            ("openai_chat", &with(r#""chat_template":"other""#)),
            ("openai_chat", &with(r#""truncate_prompt_tokens":5"#)),
            ("openai_chat", &with(r#""tools":[{"type":"custom","custom":{"name":"f"}}]"#)),
            ("openai_chat", r#"{"messages":[]}"#),
            ("openai_chat", r#"{"messages":["#),
            ("openai_chat", "[]"),
            ("ollama_chat", &user(r#""a","images":["AAAA"]"#)),
            ("ollama_generate", r#"{"prompt":"a","context":[1,2]}"#),
            ("ollama_generate", r#"{"prompt":""}"#),
            ("anthropic_messages", &user(r#"[{"type":"document","source":{}}]"#)),
            (
                "anthropic_messages",
                &user(r#"[{"type":"tool_result","content":[{"type":"image"}]}]"#),
            ),
            ("anthropic_messages", &with(r#""tools":[{"type":"bash_1","name":"bash"}]"#)),
            ("openai_responses", &with(r#""previous_response_id":"r""#)),
            ("openai_responses", &with(r#""tools":[{"type":"web_search"}]"#)),
            ("openai_responses", r#"{"input":"a","prompt":{"id":"p"}}"#),
            ("openai_responses", r#"{"input":[{"type":"item_reference","id":"i"}]}"#),
            ("openai_responses", r#"{"input":[{"type":"reasoning","encrypted_content":"x"}]}"#),
            ("gemini", r#"{"contents":[{"parts":[{"inlineData":{}}]}]}"#),
            ("gemini", r#"{"contents":[{"parts":[{"text":"a"}]}],"cachedContent":"c"}"#),
            ("llama_cpp", r#"{"prompt":[1,"a",2]}"#),
            ("llama_cpp", r#"{"prompt":"a","input_prefix":"b"}"#),
            ("sglang", r#"{"text":"a","image_data":"u"}"#),
            ("tgi", r#"{"inputs":"![](u) a"}"#),
            ("tgi", r#"{"inputs":"a","parameters":{"truncate":5}}"#),
            ("rerank", r#"{"query":"q","text":"a"}"#),
        ] {
            assert_eq!(read(api, body), None, "{api} {body}");
        }
    }

    /// The prompt in a short notation.
    fn read(api: &str, body: &str) -> Option<String> {
        let prompt = Prompt::read(api.parse().unwrap(), body.as_bytes())?;
        let mut words = Vec::new();
        for input in prompt.inputs {
            match input {
                Input::Text(text) => words.push(format!("{text:?}")),
                Input::Ids(ids) => words.push(ids.to_string()),
                Input::Chat(chat) => {
                    for Message { role, texts, fields } in chat.messages {
                        words.push(format!("{role}{texts:?}"));
                        words.extend(fields.iter().map(|(name, value)| format!("{name}={value}")));
                    }
                    words.push(format!("{:?} {:?}", chat.variables, chat.suffix));
                }
            }
        }
        words.extend(prompt.add_special_tokens.then(|| "+specials".into()));
        Some(words.join(" "))
    }
}

//! A conversation in the one form that chat templates know, whichever API carried it.

use std::collections::BTreeMap;
use std::sync::Arc;

use minijinja::Value;
use minijinja::value::ValueKind;

use super::json::Json;

/// A chat is a conversation, ready to be rendered by a chat template.
#[derive(Default)]
pub struct Chat {
    pub messages: Vec<Message>,
    /// The other variables of the template, such as `tools` and `enable_thinking`.
    pub variables: BTreeMap<String, Value>,
    pub suffix: PromptSuffix,
}

/// The suffix is what follows the text of the last message in the prompt.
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

/// A message is one turn of a chat.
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
    pub(super) fn with_prefill(mut self) -> Self {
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
pub const REASONING: [&str; 3] = ["reasoning", "reasoning_content", "thinking"];

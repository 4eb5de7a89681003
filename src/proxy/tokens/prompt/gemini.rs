//! Reads the prompt of a Gemini request, unless it has tools, which no chat template knows.

use minijinja::Value;

use super::chat::{Chat, Message};
use super::json::Json;

pub fn chat(body: &Value) -> Option<Chat> {
    if body.has_any(&["tools"]) {
        return None;
    }
    let mut messages = Vec::new();
    if let Some(system) = body.field("systemInstruction").or(body.field("system_instruction")) {
        messages.push(message("system", &system)?);
    }
    for content in body.items("contents")? {
        let is_from_model = content.string("role").as_deref() == Some("model");
        messages.push(message(if is_from_model { "assistant" } else { "user" }, &content)?);
    }
    Chat::new(body, messages, Vec::new())
}

fn message(role: &str, content: &Value) -> Option<Message> {
    let text = |part: &Value| if part.has_any(&["thought"]) { None } else { part.string("text") };
    let texts = content.field("parts")?.list()?.iter().map(text).collect::<Option<_>>()?;
    Some(Message::new(role, texts))
}

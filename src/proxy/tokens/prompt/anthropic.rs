//! Reads the prompt of an Anthropic Messages request, as servers for open models translate it.

use minijinja::Value;

use super::chat::{Chat, Message, call, texts, tool};
use super::json::Json;

pub fn chat(body: &Value) -> Option<Chat> {
    let mut messages = Vec::new();
    let system = texts(body.field("system"))?.concat();
    if !system.is_empty() {
        messages.push(Message::new("system", vec![system.into()]));
    }
    for message in body.items("messages")? {
        read_message(&message, &mut messages)?;
    }
    // A tool without a schema is built into the server, so its text cannot be known.
    let read_tool = |entry: &Value| tool(entry, Some(entry.field("input_schema")?));
    let tools = body.items("tools")?.iter().map(read_tool).collect::<Option<_>>()?;
    let mut chat = Chat::new(body, messages, tools)?;
    let thinking = body.field("thinking").and_then(|thinking| thinking.string("type"));
    chat.set("enable_thinking", thinking.map(|kind| (&*kind != "disabled").into()));
    Some(chat.with_prefill())
}

/// Appends a message. Each tool result in it becomes a message of its own, which comes first.
fn read_message(message: &Value, messages: &mut Vec<Message>) -> Option<()> {
    let role = message.string("role")?;
    let content = message.field("content")?;
    if let Some(text) = content.text() {
        messages.push(Message::new(&role, vec![text]));
        return Some(());
    }
    let mut parts = Vec::new();
    let mut calls = Vec::new();
    let mut reasoning = String::new();
    for block in content.list()? {
        match &*block.string("type")? {
            "text" => parts.push(block.string("text")?),
            "thinking" => reasoning += &block.string("thinking")?,
            "tool_use" => {
                calls.push(call(block.field("id"), block.field("name")?, block.field("input"))?);
            }
            "tool_result" => {
                let result = Message::new("tool", texts(block.field("content"))?);
                messages.push(result.with("tool_call_id", block.field("tool_use_id")));
            }
            _ => return None,
        }
    }
    if !(parts.is_empty() && calls.is_empty() && reasoning.is_empty()) {
        let reasoning = (!reasoning.is_empty()).then(|| reasoning.into());
        messages.push(Message::new(&role, parts).with_calls(calls).with_reasoning(reasoning));
    }
    Some(())
}

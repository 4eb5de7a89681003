//! Reads the prompt of an OpenAI Responses request, as servers for open models translate it.

use minijinja::Value;

use super::chat::{Chat, Message, call, texts, tool};
use super::json::Json;

pub fn chat(body: &Value) -> Option<Chat> {
    // In this API, `prompt` names a prompt that the server stores.
    if body.has_any(&["prompt"]) {
        return None;
    }
    let mut messages = Vec::new();
    if let Some(text) = body.string("instructions")
        && !text.is_empty()
    {
        messages.push(Message::new("system", vec![text]));
    }
    match body.string("input") {
        Some(text) => messages.push(Message::new("user", vec![text])),
        None => read_items(&body.items("input")?, &mut messages)?,
    }
    let read_tool = |entry: &Value| match entry.string("type").as_deref() {
        Some("function") => tool(entry, entry.field("parameters")),
        _ => None,
    };
    let tools = body.items("tools")?.iter().map(read_tool).collect::<Option<_>>()?;
    let mut chat = Chat::new(body, messages, tools)?;
    chat.set("reasoning_effort", body.field("reasoning").and_then(|it| it.field("effort")));
    Some(chat)
}

/// Appends a message for each turn. An assistant's turn comes as several items: its reasoning, its
/// text and each of its calls.
fn read_items(items: &[Value], messages: &mut Vec<Message>) -> Option<()> {
    let is_from_assistant = |item: &Value| {
        matches!(item.string("type").as_deref(), Some("reasoning" | "function_call"))
            || item.string("role").as_deref() == Some("assistant")
    };
    let is_same_turn = |item: &Value, next: &Value| {
        let continues_turn = match next.string("type").as_deref() {
            Some("function_call") => true,
            _ => item.string("type").as_deref() == Some("reasoning"),
        };
        is_from_assistant(item) && is_from_assistant(next) && continues_turn
    };
    for turn in items.chunk_by(is_same_turn) {
        let mut message = Message::new("assistant", Vec::new());
        let mut calls = Vec::new();
        let mut reasoning = String::new();
        for item in turn {
            let id = item.field("call_id");
            match item.string("type").as_deref().unwrap_or("message") {
                "message" => {
                    message = Message::new(&item.string("role")?, texts(item.field("content"))?);
                }
                "reasoning" => {
                    if item.has_any(&["encrypted_content"]) {
                        return None;
                    }
                    reasoning += &texts(Some(item.field("content")?))?.concat();
                }
                "function_call" => {
                    calls.push(call(id, item.field("name")?, item.field("arguments"))?)
                }
                "function_call_output" => {
                    message =
                        Message::new("tool", texts(item.field("output"))?).with("tool_call_id", id);
                }
                _ => return None,
            }
        }
        let reasoning = (!reasoning.is_empty()).then(|| reasoning.into());
        messages.push(message.with_calls(calls).with_reasoning(reasoning));
    }
    Some(())
}

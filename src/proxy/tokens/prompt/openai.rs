//! Reads the prompt of an OpenAI chat request, with what vLLM, SGLang and llama.cpp add to it.

use minijinja::Value;

use super::chat::{Chat, Message, PromptSuffix, REASONING, call, texts, tool};
use super::json::Json;

pub fn chat(body: &Value) -> Option<Chat> {
    let messages = body.items("messages")?.iter().map(message).collect::<Option<_>>()?;
    let mut chat = Chat::new(body, messages, tools(body)?)?;
    chat.set("documents", body.field("documents"));
    chat.set("reasoning_effort", body.field("reasoning_effort"));
    chat.suffix = match (body.flag("continue_final_message"), body.flag("add_generation_prompt")) {
        (Some(true), _) => PromptSuffix::Continued,
        (_, Some(false)) => PromptSuffix::Closed,
        _ => PromptSuffix::NewTurn,
    };
    Some(chat)
}

pub fn tools(body: &Value) -> Option<Vec<Value>> {
    let read = |entry: &Value| {
        let function = entry.field("function")?;
        tool(&function, function.field("parameters"))
    };
    body.items("tools")?.iter().map(read).collect()
}

/// Also reads Ollama's messages, which differ only in the names of some keys.
pub fn message(message: &Value) -> Option<Message> {
    if message.has_any(&["images", "audio", "function_call"]) {
        return None;
    }
    let first_of = |keys: &[&str]| keys.iter().find_map(|key| message.field(key));
    let read_call = |entry: &Value| {
        let function = entry.field("function")?;
        call(entry.field("id"), function.field("name")?, function.field("arguments"))
    };
    let calls = message.items("tool_calls")?.iter().map(read_call).collect::<Option<_>>()?;
    Some(
        Message::new(&message.string("role")?, texts(message.field("content"))?)
            .with_calls(calls)
            .with_reasoning(first_of(&REASONING))
            .with("tool_call_id", message.field("tool_call_id"))
            .with("name", first_of(&["name", "tool_name"])),
    )
}

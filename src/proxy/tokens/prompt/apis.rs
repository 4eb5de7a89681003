//! Reads the conversation of each chat API, as servers for open models translate it.

use minijinja::Value;

use super::{Chat, Json, Message, PromptSuffix, REASONING, call, texts, tool};

pub fn openai_chat(body: &Value) -> Option<Chat> {
    let messages = body.items("messages")?.iter().map(openai_message).collect::<Option<_>>()?;
    let mut chat = Chat::new(body, messages, openai_tools(body)?)?;
    chat.set("documents", body.field("documents"));
    chat.set("reasoning_effort", body.field("reasoning_effort"));
    chat.suffix = match (body.flag("continue_final_message"), body.flag("add_generation_prompt")) {
        (Some(true), _) => PromptSuffix::Continued,
        (_, Some(false)) => PromptSuffix::Closed,
        _ => PromptSuffix::NewTurn,
    };
    Some(chat)
}

fn openai_tools(body: &Value) -> Option<Vec<Value>> {
    let read = |entry: &Value| {
        let function = entry.field("function")?;
        tool(&function, function.field("parameters"))
    };
    body.items("tools")?.iter().map(read).collect()
}

/// Also reads Ollama's messages, which differ only in the names of some keys.
fn openai_message(message: &Value) -> Option<Message> {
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

pub fn responses_chat(body: &Value) -> Option<Chat> {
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

pub fn anthropic_chat(body: &Value) -> Option<Chat> {
    let mut messages = Vec::new();
    let system = texts(body.field("system"))?.concat();
    if !system.is_empty() {
        messages.push(Message::new("system", vec![system.into()]));
    }
    for message in body.items("messages")? {
        read_anthropic_message(&message, &mut messages)?;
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
fn read_anthropic_message(message: &Value, messages: &mut Vec<Message>) -> Option<()> {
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

pub fn ollama_chat(body: &Value) -> Option<Chat> {
    let mut messages = Vec::<Message>::new();
    for message in body.items("messages")? {
        let message = openai_message(&message)?;
        match messages.last_mut() {
            // Ollama joins consecutive messages of the same role into one.
            Some(last) if last.role == message.role && &*last.role != "tool" => {
                last.texts.extend(message.texts);
            }
            _ => messages.push(message),
        }
    }
    for message in messages.iter_mut().filter(|message| message.texts.len() > 1) {
        message.texts = vec![message.texts.join("\n\n").into()];
    }
    with_ollama_options(body, messages).map(Chat::with_prefill)
}

pub fn ollama_generate(body: &Value) -> Option<Chat> {
    let message = |role, key| {
        body.string(key).filter(|text| !text.is_empty()).map(|text| Message::new(role, vec![text]))
    };
    // Without a prompt, the request only loads the model.
    let prompt = message("user", "prompt")?;
    with_ollama_options(body, message("system", "system").into_iter().chain([prompt]).collect())
}

fn with_ollama_options(body: &Value, messages: Vec<Message>) -> Option<Chat> {
    let mut chat = Chat::new(body, messages, openai_tools(body)?)?;
    chat.set("enable_thinking", body.flag("think").map(Value::from));
    chat.set("reasoning_effort", body.string("think").map(Value::from));
    Some(chat)
}

pub fn gemini_chat(body: &Value) -> Option<Chat> {
    if body.has_any(&["tools"]) {
        return None;
    }
    let mut messages = Vec::new();
    if let Some(system) = body.field("systemInstruction").or(body.field("system_instruction")) {
        messages.push(gemini_message("system", &system)?);
    }
    for content in body.items("contents")? {
        let is_from_model = content.string("role").as_deref() == Some("model");
        messages.push(gemini_message(if is_from_model { "assistant" } else { "user" }, &content)?);
    }
    Chat::new(body, messages, Vec::new())
}

fn gemini_message(role: &str, content: &Value) -> Option<Message> {
    let text = |part: &Value| if part.has_any(&["thought"]) { None } else { part.string("text") };
    let texts = content.field("parts")?.list()?.iter().map(text).collect::<Option<_>>()?;
    Some(Message::new(role, texts))
}

//! Reads the prompts of Ollama's `/api/chat` and `/api/generate`.

use minijinja::Value;

use super::chat::{Chat, Message};
use super::json::Json;
use super::openai;

pub fn chat(body: &Value) -> Option<Chat> {
    let mut messages = Vec::<Message>::new();
    for message in body.items("messages")? {
        let message = openai::message(&message)?;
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
    with_options(body, messages).map(Chat::with_prefill)
}

pub fn generate(body: &Value) -> Option<Chat> {
    let message = |role, key| {
        body.string(key).filter(|text| !text.is_empty()).map(|text| Message::new(role, vec![text]))
    };
    // Without a prompt, the request only loads the model.
    let prompt = message("user", "prompt")?;
    with_options(body, message("system", "system").into_iter().chain([prompt]).collect())
}

fn with_options(body: &Value, messages: Vec<Message>) -> Option<Chat> {
    let mut chat = Chat::new(body, messages, openai::tools(body)?)?;
    chat.set("enable_thinking", body.flag("think").map(Value::from));
    chat.set("reasoning_effort", body.string("think").map(Value::from));
    Some(chat)
}

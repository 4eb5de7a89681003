//! Renders a conversation through a model's chat template, as Python's `transformers` does.

mod limits;
mod python;
#[cfg(test)]
mod tests;
mod tojson;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use jiff::Timestamp;
use minijinja::{Environment, Error, Value};

use super::files::Templates;
use super::prompt::{Chat, Message, PromptSuffix};
use limits::BoundedOutput;
use python::failure;

/// A template is a model's compiled chat template, with the forms of message that it accepts.
pub struct Template {
    environment: Environment<'static>,
    /// Whether there is a second template for requests with tools.
    has_tool_use: bool,
    /// Whether a message's content may be a string.
    takes_string: bool,
    /// Whether a message's content may be a list of parts.
    takes_parts: bool,
    /// Whether it knows the role `developer`. If not, such messages get the role `system`.
    knows_developer: bool,
}

impl Template {
    /// Gives `None` if the model has no chat template.
    ///
    /// A template that does not compile causes a warning now and an error at each use, so that
    /// answers and plain prompts are still counted.
    pub fn new(templates: Templates, special_tokens: BTreeMap<String, String>) -> Option<Self> {
        let Templates { default, tool_use } = templates;
        let knows_developer = default.as_ref().or(tool_use.as_ref())?.text.contains("developer");
        let has_tool_use = tool_use.is_some();
        let mut environment = python::environment();
        environment.add_filter("tojson", tojson::tojson);
        environment.add_function(limits::CHECK, limits::check);
        for (name, token) in special_tokens {
            environment.add_global(name, token);
        }
        for (name, file) in [(DEFAULT, default), (TOOL_USE, tool_use)] {
            let Some(file) = file else { continue };
            let source = limits::insert_checks(&python::adapt(&file.text));
            if let Err(error) = environment.add_template_owned(name, source) {
                tracing::warn!(
                    "the chat template in {} does not compile, so chat prompts are estimated: {} in its line {}",
                    file.path.display(),
                    error.kind(),
                    error.line().unwrap_or(1)
                );
            }
        }
        let mut template = Self {
            environment,
            has_tool_use,
            takes_string: true,
            takes_parts: true,
            knows_developer,
        };
        // No file says which form of content a template takes, so try both.
        let renders_string = template.renders_as_text(&[MARK]);
        let renders_parts = template.renders_as_text(&[MARK, MARK]);
        template.takes_string = renders_string || !renders_parts;
        template.takes_parts = renders_parts;
        Some(template)
    }

    /// Renders the prompt. A larger request, by `body_bytes`, may take more work.
    pub fn render(&self, chat: &Chat, body_bytes: usize, now: Timestamp) -> Result<String, Error> {
        let is_continued = chat.suffix == PromptSuffix::Continued;
        let messages = chat.messages.iter().enumerate().map(|(index, message)| {
            self.message(message, is_continued && index + 1 == chat.messages.len())
        });
        let defaults = [("tools", Value::from(())), ("documents", Value::from(()))];
        let fixed = [
            ("messages", messages.collect()),
            ("add_generation_prompt", Value::from(chat.suffix == PromptSuffix::NewTurn)),
            ("strftime_now", python::strftime(now)),
        ];
        let variables = chat.variables.iter().map(|(name, value)| (name.as_str(), value.clone()));
        let context = Value::from_pairs(defaults.into_iter().chain(variables).chain(fixed));

        let environment = limits::for_request(&self.environment, body_bytes);
        let uses_tools = self.has_tool_use && chat.variables.contains_key("tools");
        let template = environment.get_template(if uses_tools { TOOL_USE } else { DEFAULT })?;
        let mut output = BoundedOutput(Vec::with_capacity(body_bytes + 512));
        let render = AssertUnwindSafe(|| template.render_captured_to(context, &mut output));
        let Ok(result) = catch_unwind(render) else {
            return Err(failure("the template engine panicked"));
        };
        result?;
        let mut text = String::from_utf8(output.0).map_err(failure)?;

        // The model continues the last message, so the prompt ends where that message's text does.
        if is_continued {
            let (before, after) =
                text.rsplit_once(MARK).ok_or_else(|| failure("the last message is left out"))?;
            // A template that trimmed the space after the mark would have trimmed the message.
            let end = if after.starts_with(' ') { before.len() } else { before.trim_end().len() };
            text.truncate(end);
        }
        Ok(text)
    }

    /// Puts a message in the form that this template takes. With `is_marked`, [`MARK`] and a space
    /// follow its text, so that the end of that text can be found in the output.
    fn message(&self, message: &Message, is_marked: bool) -> Value {
        let mut texts = message.texts.clone();
        if is_marked {
            let last = texts.pop().unwrap_or_default();
            texts.push(format!("{last}{MARK} ").into());
        }
        let has_parts = self.takes_parts && texts.len() > 1 && &*message.role != "tool";
        let content = if has_parts || !self.takes_string {
            let part = |text| Value::from_pairs([("type", Value::from("text")), ("text", text)]);
            texts.iter().map(Value::from).map(part).collect()
        } else if let [text] = &texts[..] {
            Value::from(text)
        } else {
            Value::from(texts.join("\n"))
        };
        let role = match &*message.role {
            "developer" if !self.knows_developer => "system",
            role => role,
        };
        let fields = [("role", Value::from(role)), ("content", content)];
        Value::from_pairs(fields.into_iter().chain(message.fields.iter().cloned()))
    }

    /// Whether a message with these texts comes out as text, and not as a printed list.
    fn renders_as_text(&self, texts: &[&str]) -> bool {
        let message = Message::new("user", texts.iter().map(|&text| text.into()).collect());
        let chat = Chat { messages: vec![message], ..Chat::default() };
        self.render(&chat, 0, Timestamp::UNIX_EPOCH).is_ok_and(|text| {
            let is_quoted = ["'}", "\"}"].iter().any(|end| text.contains(&format!("{MARK}{end}")));
            text.matches(MARK).count() >= texts.len() && !is_quoted
        })
    }
}

const DEFAULT: &str = "default";
const TOOL_USE: &str = "tool_use";

/// A word that no template treats specially, and that can be found again in the output.
const MARK: &str = "tokentap0mark";

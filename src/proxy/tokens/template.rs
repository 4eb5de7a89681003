//! Renders a conversation through a model's chat template, as Python's `transformers` does.

mod python;

use std::collections::BTreeMap;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use jiff::Timestamp;
use minijinja::{Environment, Error, Value};

use super::loader::Templates;
use super::prompt::{Chat, Message, PromptSuffix};
use crate::meter::wire::MAX_TEXT;
use python::{failure, to_str};

/// A model's compiled chat template, with the forms of message that it accepts.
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
        environment.add_filter("tojson", python::tojson);
        environment.add_function(CHECK, check);
        for (name, token) in special_tokens {
            environment.add_global(name, token);
        }
        for (name, file) in [(DEFAULT, default), (TOOL_USE, tool_use)] {
            let Some(file) = file else { continue };
            let source = insert_checks(&python::adapt(&file.text));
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

        let environment = limited_environment(&self.environment, body_bytes);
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

/// Makes an environment with the limits for one rendering. It shares the compiled templates.
fn limited_environment(shared: &Environment<'static>, body_bytes: usize) -> Environment<'static> {
    let mut environment = shared.clone();
    environment.set_fuel(Some((BASE_FUEL + FUEL_PER_BYTE * body_bytes as u64).min(MAX_FUEL)));
    // Count in the formatter, since what macros and blocks print may never reach the output.
    let printed = AtomicUsize::new(0);
    environment.set_formatter(move |output, _, value| {
        let text = to_str(value);
        let printed_before = printed.fetch_add(text.len(), Relaxed);
        if printed_before > MAX_PRINTED {
            return Err(failure("the template prints too much"));
        }
        Ok(output.write_str(&text)?)
    });
    environment
}

/// Rewrites a template to call [`check`] before each assignment to a field of a namespace.
///
/// Only such a field can grow from one round of a loop to the next. The limit on instructions does
/// not stop that, since doubling a text takes a single one.
fn insert_checks(source: &str) -> String {
    let mut pieces = source.split("{%");
    let mut checked = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        checked += "{%";
        let statement = piece.trim_start_matches(['-', '+']);
        let whitespace_control = &piece[..piece.len() - statement.len()];
        match namespace_target(statement) {
            Some(target) => {
                checked += &format!("{whitespace_control} do {CHECK}({target}) %}}{{%{statement}");
            }
            None => checked += piece,
        }
    }
    checked
}

/// Finds the `a.b` of a statement `set a.b = …`.
fn namespace_target(statement: &str) -> Option<&str> {
    let target = statement.trim_start().strip_prefix("set ")?.split_once('=')?.0.trim();
    let is_path = target.chars().all(|c| c.is_ascii_alphanumeric() || c == '_' || c == '.');
    (is_path && target.contains('.')).then_some(target)
}

/// Fails if a variable has grown too large.
fn check(value: &Value) -> Result<(), Error> {
    let is_too_large = match value.as_str() {
        Some(text) => text.len() > MAX_RENDERED,
        None => value.len().is_some_and(|items| items > MAX_ITEMS),
    };
    if is_too_large { Err(failure("a variable grows too large")) } else { Ok(()) }
}

/// Collects the rendered prompt, and fails once it would exceed [`MAX_RENDERED`].
struct BoundedOutput(Vec<u8>);

impl io::Write for BoundedOutput {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_RENDERED {
            return Err(io::Error::other("the prompt is too long"));
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The name of [`check`] in a template.
const CHECK: &str = "tokentap_check";

/// The longest prompt. It exceeds the longest request, because templates indent tool schemas.
const MAX_RENDERED: usize = 4 * MAX_TEXT;
/// The most that may be printed in all. Text is printed once more for each macro around it.
const MAX_PRINTED: usize = 4 * MAX_RENDERED;
/// The longest list in a variable. The largest request has fewer messages than this.
const MAX_ITEMS: usize = MAX_TEXT / 8;

/// The number of instructions that the template engine may run. A small request gets
/// little, so that a template that loops does not delay the requests behind it.
const BASE_FUEL: u64 = 50_000;
const FUEL_PER_BYTE: u64 = 50;
const MAX_FUEL: u64 = 10_000_000;

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use super::*;
    use crate::meter::record::Api;
    use crate::proxy::tokens::loader::File;
    use crate::proxy::tokens::prompt::{Input, Prompt};

    #[test]
    fn prompts_equal_those_of_transformers() {
        let (compared, differences) = compare(&Path::new(ROOT).join("tests/templates"));
        assert_eq!(differences, Vec::<String>::new());
        assert_eq!(compared, 50);
    }

    #[test]
    fn content_comes_in_the_form_that_the_template_takes() {
        let one = r#"{"messages":[{"role":"user","content":[{"type":"text","text":"a"}]}]}"#;
        let two = r#"{"messages":[{"role":"user","content":[{"type":"text","text":"a"},"b"]}]}"#;
        let string = r#"{"messages":[{"role":"user","content":"a"}]}"#;
        for (source, expected) in [
            ("{{ messages[0].content }}", ["a", "a\nb", "a"]),
            ("{{ messages[0].content | tojson }}", [r#""a""#, r#""a\nb""#, r#""a""#]),
            ("{{ '>' + messages[0].content }}", [">a", ">a\nb", ">a"]),
            (
                "{% if messages[0].content is string %}{{ messages[0].content }}{% endif %}",
                ["a", "a\nb", "a"],
            ),
            (
                "{% for part in messages[0].content %}{{ part.text }};{% endfor %}",
                ["a;", "a;b;", "a;"],
            ),
        ] {
            assert_eq!(
                [one, two, string].map(|body| render(source, body).unwrap()),
                expected,
                "{source}"
            );
        }
    }

    #[test]
    fn the_developer_role_becomes_system_unless_the_template_knows_it() {
        let body = r#"{"messages":[{"role":"developer","content":"a"}]}"#;
        assert_eq!(render("{{ messages[0].role }}", body).unwrap(), "system");
        assert_eq!(render("{{ messages[0].role == 'developer' }}", body).unwrap(), "True");
    }

    #[test]
    fn a_request_cannot_replace_its_messages_by_a_variable() {
        let body = r#"{"messages":[{"role":"user","content":"a"}],"chat_template_kwargs":{"messages":[]}}"#;
        assert_eq!(render("{{ messages | length }}", body).unwrap(), "1");
    }

    #[test]
    fn line_ends_are_read_as_jinja_reads_them() {
        assert_eq!(render("a\r\n{% if true %}\r\nb\rc{% endif %}\r\n", HELLO).unwrap(), "a\nb\nc");
    }

    #[test]
    fn runaway_templates_are_stopped() {
        for source in [
            "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
            "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
            "{% for a in range(5) %}{{ 'x' * 1000000 }}{% endfor %}",
            "{{ (['x' * 1000000] * 9) | tojson | length }}",
            "{% set x %}{% for a in range(99) %}{{ 'x' * 1000000 }}{% endfor %}{% endset %}",
            "{% set n = namespace(s='x') %}{% for a in range(25) %}{%-set n.s=n.s~n.s%}{% endfor %}",
            "{% set n = namespace(s=[1]) %}{% for a in range(25) %}{% set n.s = n.s + n.s %}{% endfor %}",
            "{{ messages | tojson(indent=1000000000000) }}",
        ] {
            assert!(render(source, HELLO).is_err(), "{source}");
        }
    }

    #[test]
    fn a_long_conversation_has_enough_fuel() {
        let turns =
            r#"{"role":"user","content":"a"},{"role":"assistant","content":"b"},"#.repeat(5000);
        let body = format!(r#"{{"messages":[{turns}{{"role":"user","content":"a"}}]}}"#);
        let source =
            fs::read_to_string(Path::new(ROOT).join("tests/templates/turns.jinja")).unwrap();
        assert_eq!(render(&source, &body).unwrap().matches("<turn>").count(), 10_002);
    }

    /// How many renderings in the folder's `expected.json` were compared, and those that differ.
    fn compare(folder: &Path) -> (usize, Vec<String>) {
        let read = |path: &Path| fs::read_to_string(path).unwrap();
        let cases: BTreeMap<String, Value> =
            serde_json::from_str(&read(&Path::new(ROOT).join("tests/templates/cases.json")))
                .unwrap();
        let expected: BTreeMap<String, BTreeMap<String, Option<String>>> =
            serde_json::from_str(&read(&folder.join("expected.json"))).unwrap();
        let mut differences = Vec::new();
        for (file, renderings) in &expected {
            for (case, body) in &cases {
                let ours = render(&read(&folder.join(file)), &serde_json::to_string(body).unwrap());
                if ours.as_ref().ok() != renderings[case].as_ref() {
                    differences
                        .push(format!("{file}, {case}: {ours:?}, not {:?}", renderings[case]));
                }
            }
        }
        (expected.len() * cases.len(), differences)
    }

    fn render(source: &str, body: &str) -> Result<String, Error> {
        let default = Some(File { path: "test.jinja".into(), text: source.into() });
        let tokens =
            [("bos_token", "<s>"), ("eos_token", "</s>")].map(|(k, v)| (k.into(), v.into()));
        let template = Template::new(Templates { default, tool_use: None }, tokens.into()).unwrap();
        let prompt = Prompt::read(Api::OpenaiChat, body.as_bytes()).unwrap();
        let [Input::Chat(chat)] = &prompt.inputs[..] else { panic!("{body} is no chat") };
        template.render(chat, body.len(), "2026-03-07T09:05:01Z".parse().unwrap())
    }

    const ROOT: &str = env!("CARGO_MANIFEST_DIR");
    const HELLO: &str = r#"{"messages":[{"role":"user","content":"Hello"}]}"#;
}

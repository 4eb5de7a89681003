//! Counts an answer, with the markers that a server strips from its reasoning and tool calls.

use std::ops::Range;

use jiff::Timestamp;
use minijinja::Value;

use super::encoder::Encoder;
use super::prompt::{Chat, Message, PromptSuffix, call, tool};
use super::template::Template;
use crate::meter::record::Fault;
use crate::meter::{ChoiceText, OutputRecount};

/// Counts one choice, without its end token.
pub fn count(
    choice: &ChoiceText,
    encoder: &Encoder,
    template: Option<&Template>,
) -> Result<OutputRecount, Fault> {
    let count = |text: &str| encoder.count(text, false);
    let reasoning_text = String::from_utf8_lossy(&choice.reasoning);
    let text = String::from_utf8_lossy(&choice.answer);
    let names = String::from_utf8_lossy(&choice.tool_names);
    let arguments = String::from_utf8_lossy(&choice.tool_arguments);
    let answer =
        Answer { reasoning: &reasoning_text, text: &text, names: &names, arguments: &arguments };

    let reasoning = count(answer.reasoning)?;
    if answer.reasoning.is_empty() && !answer.has_calls() {
        return Ok(OutputRecount { reasoning, answer: count(answer.text)?, is_estimate: false });
    }
    if let Some((generated, is_estimate)) =
        template.and_then(|template| answer.as_generated(template))
    {
        let end_token = u64::from(answer.has_calls());
        let rest = count(&generated)?.saturating_sub(reasoning + end_token);
        return Ok(OutputRecount { reasoning, answer: rest, is_estimate });
    }
    let mut rest = count(answer.text)? + count(answer.arguments)?;
    for name in answer.names.lines() {
        rest += count(name)? + USUAL_CALL_MARKERS;
    }
    if reasoning > 0 {
        rest += USUAL_REASONING_MARKERS;
    }
    Ok(OutputRecount { reasoning, answer: rest, is_estimate: true })
}

/// A [`ChoiceText`] as strings.
struct Answer<'a> {
    reasoning: &'a str,
    text: &'a str,
    names: &'a str,
    arguments: &'a str,
}

impl Answer<'_> {
    fn has_calls(&self) -> bool {
        !self.names.is_empty() || !self.arguments.is_empty()
    }

    /// Gives what the model wrote, as its template tells it, and whether that is a guess. It is
    /// `None` if the template cannot tell.
    /// The end token is included only after tool calls, where nothing shows where it begins.
    ///
    /// The question is a stand-in, since the markers do not depend on it and the request's own may
    /// be long, or no longer held.
    fn as_generated(&self, template: &Template) -> Option<(String, bool)> {
        let (calls, written) = self.calls()?;
        let mut chat = Chat::default();
        chat.messages.push(Message::new("user", vec!["Hello".into()]));
        // With reasoning off, a template puts its empty block of reasoning into the prompt.
        for switch in ["enable_thinking", "thinking"] {
            chat.variables.insert(switch.into(), Value::from(!self.reasoning.is_empty()));
        }
        if self.has_calls() {
            let function = Value::from_pairs([("name", "f"), ("description", "")]);
            let schema = serde_json::from_str(r#"{"type": "object", "properties": {}}"#).ok();
            chat.variables.insert("tools".into(), vec![tool(&function, schema)?].into());
        }
        let prompt = template.render(&chat, 0, Timestamp::UNIX_EPOCH).ok()?;

        let reasoning = (!self.reasoning.is_empty()).then(|| self.reasoning.into());
        let message = Message::new("assistant", vec![self.text.trim_start_matches('\n').into()]);
        chat.messages.push(message.with_reasoning(reasoning).with_calls(calls));
        chat.suffix = PromptSuffix::Closed;
        let bytes =
            self.reasoning.len() + self.text.len() + self.names.len() + self.arguments.len();
        let whole = template.render(&chat, bytes, Timestamp::UNIX_EPOCH).ok()?;
        let turn = whole.strip_prefix(&prompt)?;

        // Each part must follow the one before it, or the template has dropped it.
        let mut end = 0;
        for part in [self.reasoning, self.text].into_iter().chain(self.names.lines()) {
            end += turn[end..].find(part.trim())? + part.trim().len();
        }
        if self.has_calls() {
            return Some(self.with_written_arguments(turn.trim_end(), &written));
        }
        // The answer may have been cut, so nothing that closes it is counted.
        let last = if self.text.is_empty() { self.reasoning } else { self.text };
        Some((format!("{}{}", &turn[..end], &last[last.trim_end().len()..]), false))
    }

    /// Puts the arguments into `turn` as they came, and says whether the template had them
    /// otherwise. The model may then have written either, since some servers print them anew.
    fn with_written_arguments(&self, mut turn: &str, written: &[&str]) -> (String, bool) {
        let mut generated = String::with_capacity(turn.len());
        let mut differs = false;
        for (name, &arguments) in self.names.lines().zip(written) {
            let Some(printed) = printed_arguments(turn, name, arguments) else {
                return (generated + turn, true);
            };
            differs |= turn[printed.clone()] != *arguments;
            generated.extend([&turn[..printed.start], arguments]);
            turn = &turn[printed.end..];
        }
        (generated + turn, differs)
    }

    /// Gives the calls and the text of their arguments. It is `None` if a call was cut off, or the
    /// arguments cannot be matched with the names.
    fn calls(&self) -> Option<(Vec<Value>, Vec<&str>)> {
        let mut arguments = serde_json::Deserializer::from_str(self.arguments).into_iter::<Value>();
        let (mut calls, mut written) = (Vec::new(), Vec::new());
        for name in self.names.lines() {
            if calls.len() == MAX_CALLS {
                return None;
            }
            let start = arguments.byte_offset();
            let value = arguments.next().transpose().ok()?;
            if value.is_some() {
                written.push(self.arguments[start..arguments.byte_offset()].trim_start());
            }
            calls.push(call(Some(CALL_ID.into()), name.into(), value)?);
        }
        arguments.next().is_none().then_some((calls, written))
    }
}

/// Where the JSON object that follows `name` is in `turn`, if it has the value of `arguments`.
fn printed_arguments(turn: &str, name: &str, arguments: &str) -> Option<Range<usize>> {
    let arguments: serde_json::Value = serde_json::from_str(arguments).ok()?;
    // The name may also stand in the text before the call.
    turn.match_indices(name).take(MAX_MENTIONS).find_map(|(at, _)| {
        let start = at + turn[at..].find('{')?;
        let mut values =
            serde_json::Deserializer::from_str(&turn[start..]).into_iter::<serde_json::Value>();
        (values.next()?.ok()? == arguments).then(|| start..start + values.byte_offset())
    })
}

const MAX_MENTIONS: usize = 16;
/// Some templates insist on an id of nine letters and digits.
const CALL_ID: &str = "callabcde";
/// The most calls of one choice that are rendered.
const MAX_CALLS: usize = 1024;

/// The tokens of `<tool_call>`, its end and the JSON between them, besides name and arguments.
const USUAL_CALL_MARKERS: u64 = 12;
/// The tokens of `<think>`, its end and their line breaks.
const USUAL_REASONING_MARKERS: u64 = 4;

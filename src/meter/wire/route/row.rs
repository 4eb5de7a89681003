//! What the table of paths can say about one path.

use crate::meter::record::{Api, Operation};

/// Describes one metered path.
pub(super) struct Row {
    /// How the path ends. A `*` stands for the model, and an empty pattern for the root.
    pattern: &'static str,
    pub(super) operation: Operation,
    pub(super) stream_mode: StreamMode,
    pub(super) apis: Apis,
    /// The other operations that the body can imply, each with its APIs.
    pub(super) by_body: &'static [(Operation, Apis)],
    pub(super) condition: Condition,
    /// Whether the row applies to what stands in the pattern's `*`.
    takes_model: fn(&str) -> bool,
}

/// What the body must hold for a request to be metered, where the path has other uses too.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Condition {
    None,
    /// TGI's `inputs`, with `parameters` or `stream`.
    TgiBody,
    /// A query to score against.
    Query,
    /// A prompt or a message. Without one, Ollama only loads or unloads a model.
    Prompt,
    /// An `input`.
    Input,
}

/// When the response on a path is a stream.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StreamMode {
    Always,
    /// It is a stream unless the body says `"stream": false`.
    ByDefault,
    /// It is a stream if the body says `"stream": true`.
    OnRequest,
    Never,
}

/// The APIs that servers offer on one path, the likeliest first. The response shows which it is.
pub type Apis = &'static [Api];

pub(super) const fn row(
    pattern: &'static str,
    operation: Operation,
    stream_mode: StreamMode,
    apis: Apis,
) -> Row {
    Row {
        pattern,
        operation,
        stream_mode,
        apis,
        by_body: &[],
        condition: Condition::None,
        takes_model: |_| true,
    }
}

impl Row {
    pub(super) const fn or_by_body(self, by_body: &'static [(Operation, Apis)]) -> Self {
        Self { by_body, ..self }
    }

    pub(super) const fn only_with(self, condition: Condition) -> Self {
        Self { condition, ..self }
    }

    pub(super) const fn only_for(self, takes_model: fn(&str) -> bool) -> Self {
        Self { takes_model, ..self }
    }

    /// The part of `path` that names the model, which may be empty. It is `None` if the path is not
    /// this row's.
    pub(super) fn model_in<'a>(&self, path: &'a str) -> Option<&'a str> {
        if self.pattern.is_empty() {
            return path.is_empty().then_some("");
        }
        if let Some(prefix) = path.strip_suffix(self.pattern) {
            return Some(after_models(prefix));
        }
        let (before, after) = self.pattern.split_once('*')?;
        let (_, model) = path.strip_suffix(after)?.rsplit_once(before)?;
        (!model.is_empty() && (self.takes_model)(model)).then_some(model)
    }
}

/// The rest of a path from where Gemini, KServe or Azure would name a model. It may be empty.
pub(super) fn after_models(path: &str) -> &str {
    let named = path.rsplit_once("/models/").or_else(|| path.rsplit_once("/deployments/"));
    named.map_or("", |(_, rest)| rest)
}

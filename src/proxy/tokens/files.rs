//! Reads a tokenizer's files, as a model's repository lays them out.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io};

use serde_json::{Map, Value};

/// Why a tokenizer was not loaded. Its text is one line that names the file and the fix.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("{0}")]
    NotFound(String),
    /// The system would not read a file. It may do so later.
    #[error("{0}")]
    Unreadable(String),
    #[error("{0}")]
    Unusable(String),
}

const COMPANIONS: [&str; 5] = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "chat_template.json",
];

/// A `tokenizer.json` and the optional files beside it. The hash covers their text and
/// not their paths.
#[derive(Hash)]
pub struct Files {
    pub tokenizer: File,
    config: Option<File>,
    special_tokens: Option<File>,
    template: Option<File>,
    tool_template: Option<File>,
    template_json: Option<File>,
}

/// These are the settings from the files beside a `tokenizer.json`.
pub struct Settings {
    pub templates: Templates,
    /// The text of each special token, by its name in templates, such as `bos_token`.
    pub special_tokens: BTreeMap<String, String>,
    pub max_length: Option<u64>,
}

/// These are the two chat templates that a server picks by itself. A model may name others.
#[derive(Default)]
pub struct Templates {
    pub default: Option<File>,
    pub tool_use: Option<File>,
}

/// This is a file's text, with its path for error messages.
#[derive(Clone)]
pub struct File {
    pub path: PathBuf,
    pub text: String,
}

impl Files {
    pub fn read(tokenizer: &Path) -> Result<Self, LoadError> {
        let main = File::read(tokenizer.into())?.ok_or_else(|| {
            LoadError::NotFound(format!(
                "{} does not exist; download it with the model, or make it with \
                 `AutoTokenizer.save_pretrained` of Python's transformers",
                tokenizer.display()
            ))
        })?;
        let [config, special_tokens, template, tool_template, template_json] =
            COMPANIONS.map(|name| File::read(tokenizer.with_file_name(name)));
        Ok(Self {
            tokenizer: main,
            config: config?,
            special_tokens: special_tokens?,
            template: template?,
            tool_template: tool_template?,
            template_json: template_json?,
        })
    }

    /// What changes when any of the files does.
    pub fn stamps(tokenizer: &Path) -> Vec<Option<(u64, u64, SystemTime)>> {
        let companions = COMPANIONS.map(|name| tokenizer.with_file_name(name));
        let stamp = |path| {
            let file = fs::metadata(path).ok()?;
            Some((file.ino(), file.len(), file.modified().ok()?))
        };
        companions.into_iter().chain([tokenizer.into()]).map(stamp).collect()
    }

    pub fn settings(&self) -> Result<Settings, String> {
        let object = |file: &Option<File>| file.as_ref().map_or(Ok(Map::new()), File::object);
        let config = object(&self.config)?;

        // Template files come first, then `chat_template.json`, then `tokenizer_config.json`.
        let mut templates =
            Templates { default: self.template.clone(), tool_use: self.tool_template.clone() };
        for file in [&self.template_json, &self.config].into_iter().flatten() {
            if templates.default.is_none() && templates.tool_use.is_none() {
                templates = file.templates()?;
            }
        }

        // A later entry replaces an earlier one, so the older file comes first.
        let older = object(&self.special_tokens)?;
        let extra = config.get("extra_special_tokens").and_then(Value::as_object);
        let mut special_tokens = BTreeMap::new();
        for (name, token) in older.iter().chain(&config).chain(extra.into_iter().flatten()) {
            if name.ends_with("_token")
                && let Some(text) = token.get("content").unwrap_or(token).as_str()
            {
                special_tokens.insert(name.clone(), text.to_owned());
            }
        }
        Ok(Settings {
            templates,
            special_tokens,
            max_length: config.get("model_max_length").and_then(Value::as_u64),
        })
    }
}

impl File {
    /// Gives `None` if there is no such file.
    fn read(path: PathBuf) -> Result<Option<Self>, LoadError> {
        match read_text(&path) {
            Ok(mut text) => {
                text.drain(..text.len() - text.trim_start_matches('\u{feff}').len());
                Ok(Some(Self { path, text }))
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => {
                let kind = if error.raw_os_error().is_some() {
                    LoadError::Unreadable
                } else {
                    LoadError::Unusable
                };
                Err(kind(format!(
                    "cannot read {}: {error}; a tokenizer is a readable tokenizer.json in UTF-8, \
                     with its companions beside it",
                    path.display()
                )))
            }
        }
    }

    fn object(&self) -> Result<Map<String, Value>, String> {
        serde_json::from_str(&self.text).map_err(|error| {
            let (path, line) = (self.path.display(), error.line());
            format!("{path}:{line} is not a valid JSON object; correct it or download it again")
        })
    }

    /// Reads the file's `chat_template`, which is a string or a list of named templates.
    fn templates(&self) -> Result<Templates, String> {
        let found = self.object()?.remove("chat_template").unwrap_or_default();
        let file =
            |text: &Value| Some(Self { path: self.path.clone(), text: text.as_str()?.into() });
        let named = |name: &str| {
            file(&found.as_array()?.iter().find(|entry| entry["name"] == name)?["template"])
        };
        Ok(Templates { default: file(&found).or(named("default")), tool_use: named("tool_use") })
    }
}

pub fn read_text(path: &Path) -> io::Result<String> {
    let metadata = fs::metadata(path)?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    if metadata.len() > MAX_FILE {
        return Err(io::Error::other(format!("it is larger than {} MiB", MAX_FILE >> 20)));
    }
    fs::read_to_string(path)
}

impl Hash for File {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.text.hash(state);
    }
}

/// This is several times the largest tokenizer, but refuses most files of weights given by mistake.
const MAX_FILE: u64 = 128 << 20;

//! A tokenizer's files, as a model's repository lays them out.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde_json::{Map, Value};

/// A `tokenizer.json` and its companions. The hash covers their text and not their paths.
#[derive(Hash)]
pub struct Files {
    pub tokenizer: File,
    config: Option<File>,
    special_tokens: Option<File>,
    template: Option<File>,
    tool_template: Option<File>,
    template_json: Option<File>,
}

/// What the companions say.
pub struct Settings {
    pub templates: Templates,
    /// By the names under which templates know them, such as `bos_token`.
    pub special_tokens: BTreeMap<String, String>,
    pub max_length: Option<u64>,
}

/// Of a model's named chat templates, those that a server picks by itself.
#[derive(Default)]
pub struct Templates {
    pub default: Option<File>,
    pub tool_use: Option<File>,
}

#[derive(Clone)]
pub struct File {
    pub path: PathBuf,
    pub text: String,
}

impl Files {
    pub fn read(tokenizer: &Path) -> Result<Self, String> {
        let beside = |name| File::read(tokenizer.with_file_name(name));
        Ok(Self {
            tokenizer: File::read(tokenizer.into())?.ok_or_else(|| {
                format!(
                    "{} does not exist; download it with the model, or make it with \
                     `AutoTokenizer.save_pretrained` of Python's transformers",
                    tokenizer.display()
                )
            })?,
            config: beside("tokenizer_config.json")?,
            special_tokens: beside("special_tokens_map.json")?,
            template: beside("chat_template.jinja")?,
            tool_template: beside("additional_chat_templates/tool_use.jinja")?,
            template_json: beside("chat_template.json")?,
        })
    }

    pub fn settings(&self) -> Result<Settings, String> {
        let object = |file: &Option<File>| file.as_ref().map_or(Ok(Map::new()), File::object);
        let config = object(&self.config)?;

        let mut templates =
            Templates { default: self.template.clone(), tool_use: self.tool_template.clone() };
        for file in [&self.template_json, &self.config].into_iter().flatten() {
            if templates.default.is_none() && templates.tool_use.is_none() {
                templates = file.templates()?;
            }
        }

        let older = object(&self.special_tokens)?;
        let extra = config.get("extra_special_tokens").and_then(Value::as_object);
        let entries = older.iter().chain(&config).chain(extra.into_iter().flatten());
        let special_tokens = entries.filter_map(|(name, token)| {
            let text = token.get("content").unwrap_or(token).as_str()?;
            name.ends_with("_token").then(|| (name.clone(), text.to_owned()))
        });
        Ok(Settings {
            templates,
            special_tokens: special_tokens.collect(),
            max_length: config.get("model_max_length").and_then(Value::as_u64),
        })
    }
}

impl File {
    /// `None` if there is no such file.
    fn read(path: PathBuf) -> Result<Option<Self>, String> {
        let text = fs::metadata(&path).and_then(|found| match found.len() {
            _ if !found.is_file() => Err(io::Error::other("it is not a regular file")),
            0..=MAX_FILE => fs::read_to_string(&path),
            _ => Err(io::Error::other(format!("it is larger than {} MiB", MAX_FILE >> 20))),
        });
        match text {
            Ok(mut text) => {
                text.drain(..text.len() - text.trim_start_matches('\u{feff}').len());
                Ok(Some(Self { path, text }))
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(format!(
                "cannot read {}: {error}; a tokenizer is a readable tokenizer.json in UTF-8, \
                 with its companions beside it",
                path.display()
            )),
        }
    }

    fn object(&self) -> Result<Map<String, Value>, String> {
        serde_json::from_str(&self.text).map_err(|error| {
            let (path, line) = (self.path.display(), error.line());
            format!("{path}:{line} is not a valid JSON object; correct it or download it again")
        })
    }

    /// The file's `chat_template`: a string, or a list of named ones.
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

impl Hash for File {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.text.hash(state);
    }
}

/// Several times the largest tokenizers, and less than most weights that are named by mistake.
const MAX_FILE: u64 = 128 << 20;

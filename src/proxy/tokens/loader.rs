//! Finds a tokenizer's files, as a model's repository lays them out, and loads each only once.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::SystemTime;
use std::{env, fs, io};

use serde_json::{Map, Value};

use super::Tokenizer;

/// Finds the tokenizers that are in use by the hash of their files, so that a reload does not load
/// them again. It does not keep an unused one alive.
#[derive(Default)]
pub struct TokenizerCache {
    by_hash: HashMap<u64, Weak<Tokenizer>>,
    /// What came of the files that servers have named, by their stamp. `None` marks unusable ones.
    by_stamp: HashMap<u64, Option<Weak<Tokenizer>>>,
}

impl TokenizerCache {
    /// Loads a tokenizer, unless one with the same files is in use.
    ///
    /// `source` is a `tokenizer.json` or its folder, relative to `base`, or else the id of a model
    /// in the local Hugging Face cache. The error is one line that names the file and the fix.
    pub fn load(&mut self, source: &str, base: &Path) -> Result<Arc<Tokenizer>, String> {
        let path = locate(source, base, &variable)?;
        self.find_or_load(&path, true, u64::MAX).map_err(|error| error.to_string())
    }

    /// Loads the tokenizer that a server names, by an absolute path or by a model's id. Files that
    /// have not changed are not read again, so it can be called often. Loading may take `room` bytes.
    pub fn load_named(
        &mut self,
        name: &str,
        revision: Option<&str>,
        with_template: bool,
        room: u64,
    ) -> Result<Arc<Tokenizer>, LoadError> {
        let path = locate_named(name, revision, &variable)
            .ok_or_else(|| LoadError::NotFound(format!("{name} is not on this host")))?;
        let stamp = self.by_stamp.hasher().hash_one((&path, with_template, Files::stamps(&path)));
        match self.by_stamp.get(&stamp) {
            Some(None) => return Err(LoadError::Unusable(format!("{name} is still unusable"))),
            Some(Some(known)) if let Some(tokenizer) = known.upgrade() => return Ok(tokenizer),
            _ => {}
        }
        let loaded = self.find_or_load(&path, with_template, room);
        if let Ok(_) | Err(LoadError::Unusable(_)) = loaded {
            if self.by_stamp.len() == MAX_STAMPS {
                self.by_stamp.clear();
            }
            self.by_stamp.insert(stamp, loaded.as_ref().ok().map(Arc::downgrade));
        }
        loaded
    }

    fn find_or_load(
        &mut self,
        path: &Path,
        with_template: bool,
        room: u64,
    ) -> Result<Arc<Tokenizer>, LoadError> {
        self.by_hash.retain(|_, tokenizer| tokenizer.strong_count() > 0);
        if fs::metadata(path).is_ok_and(|file| file.len() > room / 2) {
            return Err(LoadError::TooLarge);
        }
        let files = Files::read(path)?;
        let hash = self.by_hash.hasher().hash_one((&files, with_template));
        if let Some(tokenizer) = self.by_hash.get(&hash).and_then(Weak::upgrade) {
            return Ok(tokenizer);
        }
        if peak_memory(&files.tokenizer.text) > room {
            return Err(LoadError::TooLarge);
        }
        let tokenizer = Tokenizer::new(files, with_template).map(Arc::new);
        // Loading a tokenizer needs ten times the memory that it keeps afterwards.
        crate::base::memory::return_free();
        let tokenizer = tokenizer.map_err(LoadError::Unusable)?;
        self.by_hash.insert(hash, Arc::downgrade(&tokenizer));
        Ok(tokenizer)
    }
}

const MAX_STAMPS: usize = 1024;

/// The most memory that loading this `tokenizer.json` takes.
///
/// It follows the number of strings, since indentation can triple a file's size. Published
/// tokenizers took up to 340 bytes for each, and Unigram ones, which have an `unk_id`, up to 1,280.
fn peak_memory(json: &str) -> u64 {
    let strings = memchr::memchr_iter(b'"', json.as_bytes()).count() / 2;
    let bytes_each = if json.contains("\"unk_id\"") { 1500 } else { 400 };
    (2 * json.len() + strings * bytes_each) as u64
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// Looks up an environment variable. Tests pass their own.
type GetVariable<'a> = &'a dyn Fn(&str) -> Option<PathBuf>;

/// Finds the `tokenizer.json`. It does not resolve symbolic links, because in the Hugging Face
/// cache the other files lie beside the link and not beside its target.
fn locate(source: &str, base: &Path, variable: GetVariable<'_>) -> Result<PathBuf, String> {
    if source.is_empty() {
        return Err(format!("the tokenizer's source is empty; {SOURCES}"));
    }
    let path = base.join(expand_home(source.into(), variable));
    let folder = match fs::metadata(&path) {
        Ok(found) if found.is_dir() => path,
        Ok(_) => return Ok(path),
        Err(error) => match hub_cache(variable) {
            Some(cache) if is_model_id(source) => revision_folder(&cache, source, None).ok_or_else(|| {
                format!(
                    "{} does not exist, and {source} is not in the Hugging Face cache {}; correct \
                     the path, or run `hf download {source} --include '*.json' --include '*.jinja'`",
                    path.display(),
                    cache.display(),
                )
            })?,
            _ => return Err(format!("cannot read {}: {error}; {SOURCES}", path.display())),
        },
    };
    Ok(folder.join("tokenizer.json"))
}

/// A relative path is the server's own, and would mean another file here.
fn locate_named(name: &str, revision: Option<&str>, variable: GetVariable<'_>) -> Option<PathBuf> {
    let path = if Path::new(name).is_absolute() {
        PathBuf::from(name)
    } else if is_model_id(name) && revision.is_none_or(|it| it.split('/').all(is_model_id)) {
        revision_folder(&hub_cache(variable)?, name, revision)?
    } else {
        return None;
    };
    // A file that a server names is its weights, unless it is JSON.
    let is_json = path.extension().is_some_and(|extension| extension == "json");
    Some(if is_json { path } else { path.join("tokenizer.json") }).filter(|path| path.exists())
}

fn is_model_id(source: &str) -> bool {
    let is_name = |name: &str| {
        name.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    source.splitn(2, '/').all(is_name) && !source.ends_with(".json")
}

/// The folder in which Hugging Face's own tools keep models.
fn hub_cache(variable: GetVariable<'_>) -> Option<PathBuf> {
    let places = [
        ("HF_HUB_CACHE", None),
        ("HUGGINGFACE_HUB_CACHE", None),
        ("HF_HOME", Some("hub")),
        ("XDG_CACHE_HOME", Some("huggingface/hub")),
        ("HOME", Some(".cache/huggingface/hub")),
    ];
    places.into_iter().find_map(|(name, below)| {
        let mut cache = expand_home(variable(name)?, variable);
        cache.extend(below);
        Some(cache)
    })
}

/// The folder of a branch, a tag or a commit. Without one it is that of `main`, or of the only
/// revision that was downloaded.
fn revision_folder(cache: &Path, id: &str, revision: Option<&str>) -> Option<PathBuf> {
    let model = cache.join(format!("models--{}", id.replace('/', "--")));
    let commit = read_text(&model.join("refs").join(revision.unwrap_or("main"))).ok();
    if let Some(commit) = commit.as_deref().or(revision) {
        return Some(model.join("snapshots").join(commit.trim()));
    }
    let mut snapshots = fs::read_dir(model.join("snapshots")).ok()?.flatten();
    let first = snapshots.next()?;
    if snapshots.next().is_some() {
        return None;
    }
    Some(first.path())
}

/// Expands a leading `~`, since no shell does so for a path in the configuration file.
fn expand_home(path: PathBuf, variable: GetVariable<'_>) -> PathBuf {
    match (path.strip_prefix("~"), variable("HOME")) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    }
}

const SOURCES: &str = "give a tokenizer.json, its folder, or the id of a downloaded model";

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
    #[error("loading the tokenizer would take more memory than the tap may use")]
    TooLarge,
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

/// The settings from the files beside a `tokenizer.json`.
pub struct Settings {
    pub templates: Templates,
    /// The text of each special token, by its name in templates, such as `bos_token`.
    pub special_tokens: BTreeMap<String, String>,
    pub max_length: Option<u64>,
}

/// The two chat templates that a server picks by itself. A model may name others.
#[derive(Default)]
pub struct Templates {
    pub default: Option<File>,
    pub tool_use: Option<File>,
}

/// A file's text, with its path for error messages.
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
    fn stamps(tokenizer: &Path) -> Vec<Option<(u64, u64, SystemTime)>> {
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

fn read_text(path: &Path) -> io::Result<String> {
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

/// Several times the largest tokenizer, but refuses most files of weights given by mistake.
const MAX_FILE: u64 = 128 << 20;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_variable_that_is_set_names_the_cache() {
        let all = [
            ("HF_HUB_CACHE", "/a", "/a"),
            ("HUGGINGFACE_HUB_CACHE", "/b", "/b"),
            ("HF_HOME", "~/c", "/home/hub-user/c/hub"),
            ("XDG_CACHE_HOME", "/d", "/d/huggingface/hub"),
            ("HOME", "/home/hub-user", "/home/hub-user/.cache/huggingface/hub"),
        ];
        for first in 0..=all.len() {
            let set = &all[first..];
            let variable = |name: &str| set.iter().find(|v| v.0 == name).map(|v| v.1.into());
            assert_eq!(hub_cache(&variable), set.first().map(|v| v.2.into()));
        }
    }

    #[test]
    fn a_model_id_is_looked_up_in_the_cache_unless_it_is_a_path() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        let model = root.join("hub/models--org--name");
        let find = |source| locate(source, root, &|name| (name == "HF_HOME").then(|| root.into()));
        let error = find("org/name").unwrap_err();
        assert!(error.contains("hf download org/name") && error.contains("/hub;"), "{error}");

        fs::create_dir_all(model.join("snapshots/old")).unwrap();
        assert_eq!(find("org/name"), Ok(model.join("snapshots/old/tokenizer.json")));
        fs::create_dir_all(model.join("snapshots/new")).unwrap();
        assert_eq!(find("org/name"), Err(error));
        fs::create_dir_all(model.join("refs")).unwrap();
        fs::write(model.join("refs/main"), "new\n").unwrap();
        assert_eq!(find("org/name"), Ok(model.join("snapshots/new/tokenizer.json")));

        fs::create_dir_all(root.join("org/name")).unwrap();
        assert_eq!(find("org/name"), Ok(root.join("org/name/tokenizer.json")));
    }

    #[test]
    fn a_server_names_an_absolute_path_or_a_revision_in_the_cache() {
        let root = tempfile::tempdir().unwrap();
        let model = root.path().join("hub/models--org--name");
        let file = |commit: &str| model.join("snapshots").join(commit).join("tokenizer.json");
        for path in [file("a1"), file("b2"), model.join("refs/main")] {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "a1").unwrap();
        }
        let home = |name: &str| (name == "HF_HOME").then(|| root.path().into());
        for (name, revision, expected) in [
            ("org/name", None, Some(file("a1"))),
            ("org/name", Some("b2"), Some(file("b2"))),
            ("org/name", Some("c3"), None),
            ("org/name", Some("../snapshots/b2"), None),
            (model.join("snapshots/b2").to_str().unwrap(), None, Some(file("b2"))),
            ("./org/name", None, None),
        ] {
            assert_eq!(locate_named(name, revision, &home), expected, "{name} {revision:?}");
        }
    }

    #[test]
    fn a_named_tokenizer_needs_room_for_its_strings_and_a_unigram_one_more() {
        let folder = tempfile::tempdir().unwrap();
        for (key, room, is_refused) in
            [("a", 300_000, true), ("a", 500_000, false), ("unk_id", 1_300_000, true)]
        {
            let json = format!(r#"{{"{key}":[{}0]}}"#, r#""t","#.repeat(1000));
            fs::write(folder.path().join("tokenizer.json"), json).unwrap();
            let name = folder.path().to_str().unwrap();
            let loaded = TokenizerCache::default().load_named(name, None, true, room);
            assert_eq!(matches!(loaded, Err(LoadError::TooLarge)), is_refused, "{key} {room}");
        }
    }

    #[test]
    fn what_looks_like_a_path_is_no_model_id() {
        assert!(["gpt2", "Org/name-3.1_b"].into_iter().all(is_model_id));
        assert!(
            !["/a", "./a", "../a", "a/b/c", "a/", "a/tokenizer.json"].into_iter().any(is_model_id)
        );
    }
}

//! Finds tokenizers, and loads each only once.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::{env, fs};

use super::Tokenizer;
use super::files::Files;

/// The cache finds the tokenizers that are in use by the hash of their files, so that a reload does
/// not load them again. It does not keep an unused one alive.
#[derive(Default)]
pub struct TokenizerCache {
    by_hash: HashMap<u64, Weak<Tokenizer>>,
}

impl TokenizerCache {
    /// Loads a tokenizer, unless one with the same files is in use.
    ///
    /// `source` is a `tokenizer.json` or its folder, relative to `base`, or else the id of a model
    /// in the local Hugging Face cache. The error is one line that names the file and the fix.
    pub fn load(&mut self, source: &str, base: &Path) -> Result<Arc<Tokenizer>, String> {
        let variable = |name: &str| env::var_os(name).filter(|v| !v.is_empty()).map(PathBuf::from);
        let tokenizer = locate(source, base, &variable).and_then(|path| self.find_or_load(&path));
        // Loading a tokenizer needs ten times the memory that it keeps afterwards.
        crate::base::memory::return_free();
        tokenizer
    }

    fn find_or_load(&mut self, path: &Path) -> Result<Arc<Tokenizer>, String> {
        self.by_hash.retain(|_, tokenizer| tokenizer.strong_count() > 0);
        let files = Files::read(path)?;
        let hash = self.by_hash.hasher().hash_one(&files);
        if let Some(tokenizer) = self.by_hash.get(&hash).and_then(Weak::upgrade) {
            return Ok(tokenizer);
        }
        let tokenizer = Arc::new(Tokenizer::new(files)?);
        self.by_hash.insert(hash, Arc::downgrade(&tokenizer));
        Ok(tokenizer)
    }
}

/// This looks up an environment variable. Tests pass their own.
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
            Some(cache) if is_model_id(source) => revision_folder(&cache, source).ok_or_else(|| {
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

/// The folder of the model's `main` revision, or of the only revision that was downloaded.
fn revision_folder(cache: &Path, id: &str) -> Option<PathBuf> {
    let model = cache.join(format!("models--{}", id.replace('/', "--")));
    if let Ok(revision) = fs::read_to_string(model.join("refs/main")) {
        return Some(model.join("snapshots").join(revision.trim()));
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
    fn what_looks_like_a_path_is_no_model_id() {
        assert!(["gpt2", "Org/name-3.1_b"].into_iter().all(is_model_id));
        assert!(
            !["/a", "./a", "../a", "a/b/c", "a/", "a/tokenizer.json"].into_iter().any(is_model_id)
        );
    }
}

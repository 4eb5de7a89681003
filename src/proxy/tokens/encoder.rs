//! Counts the tokens of a text. Only this file uses the `tokenizers` crate.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use serde_json::Value;
use tokenizers::pipeline::{EncodeOptions, Override, PipelineToken, PipelineTokenizer};
use tokenizers::utils::byte_level::BYTES_CHAR_LOOKUP;

use super::loader::File;
use crate::meter::record::Fault;

/// A loaded `tokenizer.json`. A panic in the crate becomes an error here.
pub struct Encoder(PipelineTokenizer);

impl Encoder {
    pub fn new(File { path, text }: File) -> Result<Self, String> {
        let path = path.display();
        if text.starts_with("version https://git-lfs") {
            return Err(format!("{path} is only a Git LFS pointer; fetch it with `git lfs pull`"));
        }
        match catch_unwind(|| load(text)).unwrap_or_else(|_| Err("it is inconsistent".into())) {
            Ok(tokenizer) => Ok(Self(tokenizer)),
            Err(cause) => {
                // The cause may quote the file, so it is cut to one short line.
                let cause: String =
                    cause.to_string().chars().filter(|c| !c.is_control()).take(200).collect();
                Err(format!(
                    "{path} is not a usable tokenizer ({cause}); \
                     give the tokenizer.json that is published with the model"
                ))
            }
        }
    }

    /// Encodes the text in one piece, since splitting it could change the count. The meter has
    /// already limited its length.
    pub fn count(&self, text: &str, add_special_tokens: bool) -> Result<u64, Fault> {
        if text.is_empty() && !add_special_tokens {
            return Ok(0);
        }
        // A file's own padding and truncation would give every text the same length.
        let options = EncodeOptions {
            add_special_tokens,
            padding: Override::Off,
            truncation: Override::Off,
            ..EncodeOptions::default()
        };
        IDS.with_borrow_mut(|ids| {
            let result = catch_unwind(AssertUnwindSafe(|| self.0.encode_into(text, &options, ids)));
            let count = ids.len() as u64;
            ids.clear();
            ids.shrink_to(IDS_KEPT);
            match result {
                Ok(Ok(())) => Ok(count),
                _ => Err(Fault::TokenizerFailed),
            }
        })
    }
}

/// Converts the file in steps, and drops each form as soon as it can, to lower the peak of memory.
fn load(text: String) -> tokenizers::Result<PipelineTokenizer> {
    let mut document: Value = serde_json::from_str(&text)?;
    drop(text);
    tokenizers::canonicalize_value(&mut document)?;
    if document["model"]["byte_level"] == true {
        add_missing_bytes(&mut document);
    }
    let canonical = document.to_string();
    drop(document);
    tokenizers::from_json(&canonical)
}

/// Gives every byte a token. Some byte-level vocabularies lack the bytes that never occurred in
/// training, and the crate refuses those.
fn add_missing_bytes(document: &mut Value) {
    let added = document["added_tokens"].as_array().into_iter().flatten();
    let last_added = added.filter_map(|token| token["id"].as_u64()).max();
    let Some(vocabulary) = document["model"]["vocab"].as_object_mut() else { return };
    let mut last_id =
        vocabulary.values().filter_map(Value::as_u64).max().max(last_added).unwrap_or(0);
    for byte in BYTES_CHAR_LOOKUP.iter() {
        let token = byte.to_string();
        if !vocabulary.contains_key(&token) {
            last_id = last_id.saturating_add(1);
            vocabulary.insert(token, last_id.into());
        }
    }
}

thread_local! {
    /// The buffer for token ids, which each count reuses.
    static IDS: RefCell<Vec<PipelineToken>> = const { RefCell::new(Vec::new()) };
}

/// How many ids the buffer keeps room for between counts. That is 256 KiB, and fits most prompts.
const IDS_KEPT: usize = 1 << 16;

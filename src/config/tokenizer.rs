//! Reads `[[tokenizer]]`, and applies `--tokenizer`.

use std::path::PathBuf;

use super::error::{Error, Located, Location};
use super::flags::Flags;
use super::section::Section;
use super::{shadow, values};
use crate::meter::slo::Patterns;

/// This says which tokenizer counts for which models.
#[derive(Clone, Debug)]
pub struct TokenizerConfig {
    /// `None` matches every request, even one that names no model.
    pub model: Option<Patterns>,
    pub source: Located<String>,
    /// The folder that a relative `source` starts from.
    pub folder: PathBuf,
    /// Whether its count is used even when the server reports one.
    pub is_preferred: bool,
}

impl TokenizerConfig {
    /// `--tokenizer` replaces the file's entries that match every model, and keeps the others.
    pub(super) fn read_all(
        top: &Section<'_>,
        flags: &Flags,
        warnings: &mut Vec<String>,
    ) -> Result<Vec<Self>, Error> {
        let mut all = Vec::new();
        for table in top.tables("tokenizer")? {
            let source = table.required("source", "\"/models/llama\"", values::name)?;
            let prefer =
                table.text("prefer", |word| values::one_of(word, &["usage", "tokenizer"]))?;
            all.push(Self {
                model: table
                    .patterns("model")?
                    .filter(|Patterns(all)| all.iter().all(|pattern| pattern.pattern() != "*")),
                source: table.location("source").with_value(source),
                folder: table.folder().into(),
                is_preferred: prefer == Some("tokenizer"),
            });
        }
        if let Some(source) = &flags.tokenizer {
            let is_preferred = all.iter().any(|entry| entry.model.is_none() && entry.is_preferred);
            all.retain(|entry| entry.model.is_some());
            let source = Location::flag("--tokenizer").with_value(source.clone());
            all.push(Self { model: None, source, folder: PathBuf::new(), is_preferred });
        }
        for (index, entry) in all.iter().enumerate() {
            let mut cases = shadow::Cases::new(&all[..index]);
            if cases.split_by_text(entry.model.as_ref(), |earlier| earlier.model.as_ref()).is_some()
            {
                let takers = cases.takers().into_iter().map(|taker| taker.source.value.as_str());
                let warning = shadow::warning(&entry.source.value, takers);
                warnings.push(entry.source.location.error(warning).into());
            }
        }
        Ok(all)
    }
}

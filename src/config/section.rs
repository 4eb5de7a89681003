//! Reads one table of the file, so that every error has its line and key.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::slice;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::error::{Error, Located, Location};
use super::source::Source;
use super::{keys, slips, values};
use crate::meter::slo::Patterns;

/// A section is one table of the file. Creating it checks that it has no unknown key.
///
/// Its readers return `None` for a key that is not set.
pub(super) struct Section<'a> {
    source: &'a Source,
    /// The table's dotted name, such as `slo.match`. It is empty for the top level.
    path: String,
    /// Where the table starts in the file's text.
    offset: Option<usize>,
    /// `None` for a table that is left out, which reads as an empty one.
    table: Option<&'a DeTable<'a>>,
}

impl<'a> Section<'a> {
    pub(super) fn top(source: &'a Source, table: &'a DeTable<'a>) -> Result<Self, Error> {
        Self { source, path: String::new(), offset: None, table: Some(table) }.checked()
    }

    /// Reads `[key]`.
    pub(super) fn table(&self, key: &str) -> Result<Self, Error> {
        match self.entry(key) {
            Some(value) => self.child(key, value),
            None => Ok(self.empty_table(key)),
        }
    }

    /// Stands in for a `[key]` that sets nothing.
    pub(super) fn empty_table(&self, key: &str) -> Self {
        Self { path: self.path_of(key), table: None, ..*self }
    }

    /// Reads every `[[key]]`.
    pub(super) fn tables(&self, key: &str) -> Result<Vec<Self>, Error> {
        match self.entry(key).map(Spanned::get_ref) {
            None => Ok(Vec::new()),
            Some(DeValue::Array(tables)) => {
                tables.iter().map(|table| self.child(key, table)).collect()
            }
            Some(_) => Err(self
                .location(key)
                .error(format!("write a table in double brackets: [[{key}]]"))),
        }
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.table.into_iter().flat_map(|table| table.keys()).map(|key| &**key.get_ref())
    }

    /// The location of a key, without its text.
    pub(super) fn line_of(&self, key: &str) -> Location {
        let offset = self.entry(key).map(|value| value.span().start);
        self.source.location(offset.or(self.offset), &self.path)
    }

    pub(super) fn has(&self, key: &str) -> bool {
        self.entry(key).is_some()
    }

    pub(super) fn is_table(&self, key: &str) -> bool {
        self.entry(key).is_some_and(|value| value.get_ref().is_table())
    }

    /// Reads a string, and parses it.
    pub(super) fn text<T>(
        &self,
        key: &str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Option<T>, Error> {
        self.value(key, |value| text(value, &parse))
    }

    /// Like [`Self::text`], but a missing key is an error that suggests `example`.
    pub(super) fn required<T>(
        &self,
        key: &str,
        example: &str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<T, Error> {
        self.text(key, parse)?.ok_or_else(|| self.missing(key, example))
    }

    /// Reads a path. A relative one starts from the file's folder.
    pub(super) fn path(&self, key: &str) -> Result<Option<Located<PathBuf>>, Error> {
        Ok(self
            .text(key, values::name)?
            .map(|path| self.location(key).with_value(self.folder().join(path))))
    }

    /// Reads a string or a list of strings, and parses each.
    pub(super) fn one_or_more<T>(
        &self,
        key: &str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Option<Vec<T>>, Error> {
        if self.entry(key).is_some_and(|value| value.get_ref().is_array()) {
            self.list(key, MAX_ITEMS, |value| text(value, &parse))
        } else {
            Ok(self.text(key, parse)?.map(|one| vec![one]))
        }
    }

    /// Reads a pattern or a list of patterns.
    pub(super) fn patterns(&self, key: &str) -> Result<Option<Patterns>, Error> {
        Ok(self.one_or_more(key, values::pattern)?.map(Patterns))
    }

    /// Reads `true` or `false`. A key that is not set is false.
    pub(super) fn boolean(&self, key: &str) -> Result<bool, Error> {
        Ok(self.optional_boolean(key)?.unwrap_or(false))
    }

    pub(super) fn optional_boolean(&self, key: &str) -> Result<Option<bool>, Error> {
        self.value(key, |value| value.as_bool().ok_or("write true or false, without quotes".into()))
    }

    pub(super) fn integer(
        &self,
        key: &str,
        range: RangeInclusive<usize>,
    ) -> Result<Option<usize>, Error> {
        self.value(key, |value| integer(value, &range))
    }

    pub(super) fn number(
        &self,
        key: &str,
        check: impl Fn(f64) -> Result<f64, String>,
    ) -> Result<Option<f64>, Error> {
        self.value(key, |value| check(number(value).ok_or("write a number, without quotes")?))
    }

    /// Reads a list of 1 to `most` items.
    pub(super) fn list<T>(
        &self,
        key: &str,
        most: usize,
        item: impl Fn(&DeValue<'_>) -> Result<T, String>,
    ) -> Result<Option<Vec<T>>, Error> {
        self.value(key, |value| match value.as_array() {
            Some(list) if (1..=most).contains(&list.len()) => {
                list.iter().map(|value| item(value.get_ref())).collect()
            }
            _ => Err(format!("write a list of 1 to {most} items, in brackets")),
        })
    }

    /// Warns of slips in the text of this table, and of all tables inside it. Call it once they
    /// have been read, since a key that was not checked may be a credential.
    pub(super) fn warn_of_slips(&self, warnings: &mut Vec<String>) {
        for key in self.keys() {
            let Some(value) = self.entry(key) else { continue };
            let items = value.get_ref().as_array().map_or(slice::from_ref(value), |list| list);
            let mut texts = items.iter().filter_map(|item| item.get_ref().as_str());
            if let Some(slip) = texts.find_map(|text| slips::in_text(key, text)) {
                warnings.push(self.location(key).error(slip).into());
            }
            for item in items.iter().filter(|item| item.get_ref().is_table()) {
                if let Ok(table) = self.child(key, item) {
                    table.warn_of_slips(warnings);
                }
            }
        }
    }

    pub(super) fn folder(&self) -> &'a Path {
        self.source.folder()
    }

    /// The location of the key, or of this table if the key is not set.
    pub(super) fn location(&self, key: &str) -> Location {
        let offset = self.entry(key).map(|value| value.span().start);
        self.source.location(offset.or(self.offset), &self.path_of(key))
    }

    pub(super) fn missing(&self, key: &str, example: &str) -> Error {
        self.location(key).error(format!("it is missing; add a line such as {key} = {example}"))
    }

    fn value<T>(
        &self,
        key: &str,
        read: impl Fn(&DeValue<'_>) -> Result<T, String>,
    ) -> Result<Option<T>, Error> {
        let value = self.entry(key).map(|value| read(value.get_ref()));
        value.transpose().map_err(|problem| self.location(key).error(problem))
    }

    fn entry(&self, key: &str) -> Option<&'a Spanned<DeValue<'a>>> {
        self.table?.get(key)
    }

    fn child(&self, key: &str, value: &'a Spanned<DeValue<'a>>) -> Result<Self, Error> {
        let path = self.path_of(key);
        let Some(table) = value.get_ref().as_table() else {
            return Err(self
                .location(key)
                .error(format!("write a table: [{path}], or {key} = {{ … }}")));
        };
        Self { source: self.source, path, offset: Some(value.span().start), table: Some(table) }
            .checked()
    }

    fn checked(self) -> Result<Self, Error> {
        for key in self.keys() {
            if let Err(problem) = keys::check(&self.path, key) {
                // A stray key beside a label's `names` may be the credential that was to be named.
                let is_in_label = self.path.starts_with("labels.");
                let location = if is_in_label { self.line_of(key) } else { self.location(key) };
                return Err(location.error(problem));
            }
        }
        Ok(self)
    }

    fn path_of(&self, key: &str) -> String {
        if self.path.is_empty() { key.into() } else { format!("{}.{key}", self.path) }
    }
}

pub(super) fn text<T>(
    value: &DeValue<'_>,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<T, String> {
    match (value.as_str(), number(value)) {
        (Some(text), _) => parse(text),
        (None, Some(number)) => {
            // If quotes alone would not fix it, the parser says why, such as a missing unit.
            parse(&number.to_string())?;
            Err(format!("write it in quotes: \"{number}\""))
        }
        (None, None) => Err(format!("write text in quotes, not this {}", value.type_str())),
    }
}

pub(super) fn integer(value: &DeValue<'_>, range: &RangeInclusive<usize>) -> Result<usize, String> {
    let whole = value.as_integer().and_then(|n| usize::from_str_radix(n.as_str(), n.radix()).ok());
    whole.filter(|whole| range.contains(whole)).ok_or_else(|| {
        format!("write a whole number from {} to {}, without quotes", range.start(), range.end())
    })
}

fn number(value: &DeValue<'_>) -> Option<f64> {
    match value {
        DeValue::Integer(n) => i64::from_str_radix(n.as_str(), n.radix()).ok().map(|n| n as f64),
        DeValue::Float(n) => n.as_str().parse().ok(),
        _ => None,
    }
}

const MAX_ITEMS: usize = 1000;

//! Reads `[labels]`: which labels come from clients, how many values they may have, and how a
//! credential is hidden.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use hyper::header::HeaderName;
use serde::Deserialize;
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, Deserializer, MapAccess, Visitor};
use toml::Spanned;
use wildmatch::WildMatch;

use super::private::{CREDENTIAL_HEADERS, NESTED_PROMPT_FIELDS, PROMPT_FIELDS, is_credential};
use super::source::{Document, Error, Located};
use super::values::{self, Count, Header, List, Name, Pattern, from_text};
use crate::meter::slo::Patterns;

#[derive(Clone, Debug)]
pub struct LabelConfig {
    pub max_models: usize,
    pub max_header_sets: usize,
    /// The labels of `headers` and `fields` together, sorted by name.
    pub custom: Vec<Label>,
    /// The models that may have a label of their own. `None` allows every model.
    pub models: Option<Vec<WildMatch>>,
    /// Those of `models` without a wildcard. They need not earn their label, and have no cap.
    pub named_models: HashSet<Arc<str>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct LabelsTable {
    max_models: Option<Count<0, 100_000>>,
    max_header_sets: Option<Count<0, 1_000_000>>,
    headers: BTreeMap<Spanned<String>, Entry<false>>,
    fields: BTreeMap<Spanned<String>, Entry<true>>,
    models: Option<List<Pattern>>,
}

impl LabelConfig {
    pub(super) fn read(
        table: LabelsTable,
        document: &Document<'_>,
        warnings: &mut Vec<Error>,
    ) -> Result<Self, Error> {
        let headers = table.headers.into_iter().map(|(name, Entry(it))| (name, it, false));
        let fields = table.fields.into_iter().map(|(name, Entry(it))| (name, it, true));
        let mut custom: Vec<Label> = Vec::new();
        for (name, table, is_field) in headers.chain(fields) {
            let name = document.located(name);
            if custom.iter().any(|label| *label.name == name.value) {
                let problem = "a label in `headers` has this name too; choose another name";
                return Err(name.location.error(problem));
            }
            if custom.len() == MAX_LABELS {
                let problem =
                    format!("keep at most {MAX_LABELS} labels, from headers and fields together");
                return Err(name.location.error(problem));
            }
            custom.push(Label::read(name, table, is_field, warnings)?);
        }
        custom.sort_by(|one, other| one.name.cmp(&other.name));
        let models = table.models.map(|models| Patterns::from(models).0);
        let patterns = models.iter().flatten().map(WildMatch::pattern);
        Ok(Self {
            named_models: patterns.filter(|it| !it.contains(['*', '?'])).map(Arc::from).collect(),
            max_models: table.max_models.map_or(20, Into::into),
            max_header_sets: table.max_header_sets.map_or(500, Into::into),
            custom,
            models,
        })
    }

    pub fn names(&self) -> impl Iterator<Item = &Arc<str>> {
        self.custom.iter().map(|label| &label.name)
    }

    fn named(&self, name: &str) -> Option<&Label> {
        self.custom.iter().find(|label| &*label.name == name)
    }

    /// Goes back to the label names of `running`, which a reload cannot change. Returns the keys
    /// of the tables that asked for other names.
    ///
    /// A value that these settings hash is still hashed, even if its label was renamed.
    pub(super) fn keep_names(&mut self, running: &Self) -> Vec<&'static str> {
        let added = self.custom.iter().filter(|new| running.named(&new.name).is_none());
        let removed = running.custom.iter().filter(|old| self.named(&old.name).is_none());
        let mut keys: Vec<_> = added.chain(removed).map(|label| label.source.table()).collect();
        keys.sort_unstable();
        keys.dedup();

        let keep = |old: &Label| {
            let hashes_it = |new: &&Label| new.source == old.source && new.form != LabelForm::Plain;
            let kept = self.named(&old.name).or(self.custom.iter().find(hashes_it)).unwrap_or(old);
            Label { name: old.name.clone(), ..kept.clone() }
        };
        self.custom = running.custom.iter().map(keep).collect();
        keys
    }
}

/// A label that takes its value from the request.
#[derive(Clone, Debug)]
pub struct Label {
    pub name: Arc<str>,
    pub source: LabelSource,
    pub form: LabelForm,
}

impl Label {
    fn read(
        Located { value: name, location }: Located<String>,
        LabelTable { header, claim, field, hash, plain, names }: LabelTable,
        is_field: bool,
        warnings: &mut Vec<Error>,
    ) -> Result<Self, Error> {
        values::label_name(&name, OWN_LABELS).map_err(|problem| location.error(problem))?;
        let source = match (is_field, header, claim, field) {
            (false, Some(Header(header)), None, None) => LabelSource::Header(header),
            (false, Some(Header(header)), Some(Name(claim)), None) => {
                LabelSource::Claim { header, claim }
            }
            (true, None, None, Some(FieldPath(path))) => LabelSource::Field(path),
            (false, ..) => {
                return Err(location.error("give it a `header`, and no `field`"));
            }
            (true, ..) => {
                return Err(location.error("give it a `field`, and no `header` or `claim`"));
            }
        };
        if hash && plain {
            return Err(location.error("hash and plain contradict each other; remove one"));
        }
        if let LabelSource::Header(header) = &source
            && CREDENTIAL_HEADERS.contains(&header.as_str())
            && !hash
        {
            return Err(location.error(format!(
                "{header} holds a credential, which must not be exposed; \
                 write {{ header = \"{header}\", hash = true }}, or name a claim of its JWT"
            )));
        }
        let suspect = source.credential_name().filter(|_| !hash && !plain);
        warnings.extend(suspect.map(|name| {
            location.error(format!(
                "{name} looks like a credential, so the label shows its hash; \
                 give the label a table with hash = true, or with plain = true if it is no secret"
            ))
        }));
        let form = if hash || suspect.is_some() {
            let names = names.into_iter().map(|(Hash(hash), Name(name))| (hash, name));
            LabelForm::Hashed { names: names.collect() }
        } else if names.is_empty() {
            LabelForm::Plain
        } else {
            return Err(location.error("`names` gives names to hashes; add hash = true"));
        };
        Ok(Self { name: name.into(), source, form })
    }
}

/// Where in a request a label's value is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LabelSource {
    Header(HeaderName),
    /// A claim of the JWT in a header.
    Claim {
        header: HeaderName,
        claim: String,
    },
    /// A value in the body's JSON, given by the keys that lead to it.
    Field(Vec<String>),
}

impl LabelSource {
    /// The table of the file in which a label with this source stands.
    fn table(&self) -> &'static str {
        match self {
            Self::Header(_) | Self::Claim { .. } => "labels.headers",
            Self::Field(_) => "labels.fields",
        }
    }

    /// The name that makes this source look like a credential, if any does.
    fn credential_name(&self) -> Option<&str> {
        match self {
            Self::Header(header) => Some(header.as_str()).filter(|name| is_credential(name)),
            Self::Claim { claim, .. } => Some(claim.as_str()).filter(|name| is_credential(name)),
            Self::Field(path) => path.iter().map(String::as_str).find(|key| is_credential(key)),
        }
    }
}

/// What a label shows of the value that the client sent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LabelForm {
    Plain,
    /// The label shows the value's hash, or the name that `names` has for that hash.
    Hashed {
        names: HashMap<String, String>,
    },
}

impl LabelForm {
    /// How many hex digits a hash has.
    pub const HASH_DIGITS: usize = 12;

    /// Whether a label of this form can ever have this value.
    pub(super) fn can_show(&self, value: &str) -> bool {
        let Self::Hashed { names } = self else { return true };
        let is_hash = value.len() == Self::HASH_DIGITS
            && value.chars().all(|c| matches!(c, '0'..='9' | 'a'..='f'));
        (is_hash && !names.contains_key(value)) || names.values().any(|name| name == value)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct LabelTable {
    header: Option<Header>,
    claim: Option<Name>,
    field: Option<FieldPath>,
    hash: bool,
    plain: bool,
    names: BTreeMap<Hash, Name>,
}

/// A label's table, for which the text of its `header` or `field` may stand.
struct Entry<const IS_FIELD: bool>(LabelTable);

impl<'de, const IS_FIELD: bool> Deserialize<'de> for Entry<IS_FIELD> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(EntryVisitor { is_field: IS_FIELD }).map(Self)
    }
}

struct EntryVisitor {
    is_field: bool,
}

impl<'de> Visitor<'de> for EntryVisitor {
    type Value = LabelTable;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = if self.is_field { "field" } else { "header" };
        write!(f, "the {key} in quotes, or a table with the key `{key}`")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<LabelTable, E> {
        let mut table = LabelTable::default();
        if self.is_field {
            table.field = Some(text.parse().map_err(E::custom)?);
        } else {
            table.header = Some(text.parse().map_err(E::custom)?);
        }
        Ok(table)
    }

    fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<LabelTable, A::Error> {
        LabelTable::deserialize(MapAccessDeserializer::new(table))
    }
}

from_text!(FieldPath, Hash);

struct FieldPath(Vec<String>);

impl FromStr for FieldPath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let path: Vec<String> = text.parse::<Name>()?.0.split('.').map(String::from).collect();
        // These would be read as parts of a key, and the label would silently stay empty.
        let is_key = |key: &String| {
            !key.is_empty() && key.trim() == key && key != "$" && !key.contains(['[', ']', '*'])
        };
        let first = text.split(['.', '[']).next().unwrap_or_default();
        let last = text.rsplit('.').next().unwrap_or_default();
        let prompt = [(first, PROMPT_FIELDS), (last, NESTED_PROMPT_FIELDS)];
        if let Some((key, _)) = prompt.iter().find(|(key, fields)| fields.contains(key)) {
            Err(format!(
                "`{key}` holds the prompt, which must not be exposed; \
                 name a field such as \"user\" or {FIELD_EXAMPLE}"
            ))
        } else if text.len() > MAX_PATH || !path.iter().all(is_key) {
            Err(format!(
                "write the keys of nested objects with dots between them, such as {FIELD_EXAMPLE}, \
                 in at most {MAX_PATH} bytes; a path cannot lead into a list"
            ))
        } else {
            Ok(Self(path))
        }
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Hash(String);

impl FromStr for Hash {
    type Err = String;

    /// The error leaves the text out, since it may be the credential itself.
    fn from_str(text: &str) -> Result<Self, String> {
        if text.len() != LabelForm::HASH_DIGITS || !text.chars().all(|c| c.is_ascii_hexdigit()) {
            return Err(
                "a key here is no hash; write the 12 hex digits that the label shows".into()
            );
        }
        Ok(Self(text.to_ascii_lowercase()))
    }
}

const MAX_LABELS: usize = 8;
const FIELD_EXAMPLE: &str = "\"metadata.team\"";
/// The JSON pass cuts a key that is longer.
const MAX_PATH: usize = 256;
/// The labels that the metrics already use, which no other may be named after.
const OWN_LABELS: &[&str] = &[
    "upstream",
    "model",
    "operation",
    "slo",
    "outcome",
    "verdict",
    "direction",
    "source",
    "reason",
    "phase",
    "window",
];

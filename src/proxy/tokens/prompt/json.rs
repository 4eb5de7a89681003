//! Helpers for reading a request's JSON once it is in the template engine's values.

use std::sync::Arc;

use minijinja::Value;
use minijinja::value::ValueKind;

/// This trait reads a template value as the JSON that it was parsed from.
pub(super) trait Json {
    /// Gives `None` for a key that is missing or null.
    fn field(&self, key: &str) -> Option<Value>;
    fn text(&self) -> Option<Arc<str>>;
    fn list(&self) -> Option<Vec<Value>>;

    fn string(&self, key: &str) -> Option<Arc<str>> {
        self.field(key)?.text()
    }

    /// Whether the key's value is true, as Python would judge it.
    fn flag(&self, key: &str) -> Option<bool> {
        self.field(key).map(|flag| flag.is_true())
    }

    /// Reads a list. A missing key gives an empty list, and any other type gives `None`.
    fn items(&self, key: &str) -> Option<Vec<Value>> {
        self.field(key).map_or(Some(Vec::new()), |items| items.list())
    }

    /// Whether any of these keys has a value that is not null, false, zero or empty.
    fn has_any(&self, keys: &[&str]) -> bool {
        keys.iter().any(|key| self.flag(key) == Some(true))
    }
}

impl Json for Value {
    fn field(&self, key: &str) -> Option<Value> {
        self.get_attr(key).ok().filter(|value| !value.is_undefined() && !value.is_none())
    }

    fn text(&self) -> Option<Arc<str>> {
        self.to_str()
    }

    fn list(&self) -> Option<Vec<Value>> {
        (self.kind() == ValueKind::Seq).then(|| self.try_iter().into_iter().flatten().collect())
    }
}

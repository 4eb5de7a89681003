//! Lists of patterns, in which `*` stands for any text and `?` for one character.

use wildmatch::WildMatch;

/// A text matches these patterns if it matches any one of them.
#[derive(Clone, Debug)]
pub struct Patterns(pub Vec<WildMatch>);

impl Patterns {
    pub fn matches(&self, text: &str) -> bool {
        self.0.iter().any(|pattern| pattern.matches(text))
    }
}

#[cfg(test)]
impl Patterns {
    /// Makes a pattern of each word.
    pub fn of(words: &str) -> Self {
        Self(words.split(' ').map(WildMatch::new).collect())
    }
}

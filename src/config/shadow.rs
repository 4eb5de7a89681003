//! Finds the entries that can get no request, in the lists whose first match wins.
//!
//! The requests that an entry matches are split into cases, one condition after another. The entry
//! is shadowed if every case has an earlier entry that takes it, though no single one need take
//! all. Where there would be too many cases, the entry counts as not shadowed.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use wildmatch::WildMatch;

use crate::meter::slo::Patterns;

/// Words the warning for the entry `name`, whose requests go to the entries `takers`.
pub(super) fn warning<'a>(name: &str, takers: impl IntoIterator<Item = &'a str>) -> String {
    let takers: Vec<String> = takers.into_iter().map(|name| format!("{name:?}")).collect();
    format!(
        "{name:?} gets no request, since all that it matches goes to {} first; \
         put the narrower entry first, or remove one",
        takers.join(" or ")
    )
}

/// The cases into which an entry's requests have been split so far.
///
/// A method returns `None` once the entry is not known to be shadowed.
pub(super) struct Cases<'a, T> {
    earlier: &'a [T],
    /// For each case, the indices of the earlier entries that may still match it.
    candidates: BTreeSet<Vec<usize>>,
}

impl<'a, T> Cases<'a, T> {
    pub(super) fn new(earlier: &'a [T]) -> Self {
        Self { earlier, candidates: [(0..earlier.len()).collect()].into() }
    }

    /// Splits each case by the `values` that one trait of the entry's requests can have.
    pub(super) fn split<V>(
        &mut self,
        values: impl IntoIterator<Item = V>,
        allows: impl Fn(&'a T, &V) -> bool,
    ) -> Option<()> {
        let mut split = BTreeSet::new();
        for value in values {
            for case in &self.candidates {
                let mut left = case.clone();
                left.retain(|&index| allows(&self.earlier[index], &value));
                if left.is_empty() || split.len() > MAX_CASES {
                    return None;
                }
                split.insert(left);
            }
        }
        self.candidates = split;
        Some(())
    }

    /// Splits by a text that a request may lack. `own` is the entry's condition on it.
    pub(super) fn split_by_text(
        &mut self,
        own: Option<&Patterns>,
        condition: impl Fn(&'a T) -> Option<&'a Patterns>,
    ) -> Option<()> {
        // Whatever takes a request without the text also takes one with any text.
        let Some(own) = own else {
            return self.split([()], |entry, ()| condition(entry).is_none());
        };
        let texts = examples(own, self.earlier.iter().filter_map(&condition))?;
        self.split(texts, |entry, text| condition(entry).is_none_or(|it| it.matches(text)))
    }

    /// The first entry of each case, in the order of the file.
    pub(super) fn takers(&self) -> Vec<&'a T> {
        let firsts: BTreeSet<_> = self.candidates.iter().filter_map(|case| case.first()).collect();
        firsts.into_iter().map(|&index| &self.earlier[index]).collect()
    }
}

/// Texts that `own` matches, and that stand for all such: `others` match all if they match these.
///
/// Each wildcard is filled with a character that no pattern can name, so only a wildcard matches it.
/// A pattern can tell the length of such a run only up to its number of `?`, so one more is enough.
pub(super) fn examples<'a>(
    own: &Patterns,
    others: impl Iterator<Item = &'a Patterns>,
) -> Option<Vec<String>> {
    let marks = |it: &WildMatch| it.pattern_chars().iter().filter(|&&c| c == '?').count();
    let longest_run = 1 + others.flat_map(|Patterns(all)| all).map(marks).max().unwrap_or(0);
    let mut all = Vec::new();
    for pattern in &own.0 {
        let mut texts = vec![String::new()];
        for &character in pattern.pattern_chars() {
            let ends = match character {
                '*' => (0..=longest_run).map(|length| FILLER.repeat(length)).collect(),
                '?' => vec![FILLER.to_owned()],
                _ => vec![character.to_string()],
            };
            if all.len() + texts.len() * ends.len() > MAX_CASES {
                return None;
            }
            texts = texts.iter().flat_map(|it| ends.iter().map(|end| it.clone() + end)).collect();
        }
        all.append(&mut texts);
    }
    Some(all)
}

/// No pattern may have a control character.
const FILLER: &str = "\0";
const MAX_CASES: usize = 10_000;

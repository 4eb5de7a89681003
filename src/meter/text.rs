//! The text that is held for a tokenizer: within a limit and a budget, and no longer than needed.

use crate::budget::{Budget, Share};
use crate::record::Fault;
use crate::wire::{Delta, MAX_TEXT};

/// Which text a request's tokenizer may need.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keep {
    Nothing,
    /// What the server turns out not to count.
    UnlessReported,
    Everything,
}

/// A copy of the request's body.
pub struct Prompt {
    pub(super) keep: Keep,
    /// `None` when it is not needed, and the fault when it is needed and could not be held.
    held: Option<Result<(Vec<u8>, Share), Fault>>,
}

impl Prompt {
    /// A body of known `length` gets its room at once, or none.
    pub(super) fn new(budget: Option<&Budget>, length: Option<usize>) -> Self {
        let length = length.unwrap_or(0);
        let held = budget.map(Budget::share).map(|mut share| match length {
            _ if length > MAX_TEXT => Err(Fault::TextLimit),
            _ if !share.grow_to(length) => Err(Fault::TextBudget),
            _ => Ok((Vec::with_capacity(length), share)),
        });
        Self { keep: Keep::Everything, held }
    }

    pub fn body(&self) -> Option<Result<&[u8], Fault>> {
        Some(self.held.as_ref()?.as_ref().map(|(body, _)| &body[..]).map_err(|&fault| fault))
    }

    pub(super) fn push(&mut self, bytes: &[u8]) {
        let Some(Ok((body, share))) = &mut self.held else { return };
        if body.len() + bytes.len() > MAX_TEXT {
            self.held = Some(Err(Fault::TextLimit));
        } else if !share.append(body, bytes) {
            self.held = Some(Err(Fault::TextBudget));
        }
    }

    pub(super) fn release(&mut self) {
        self.held = None;
    }
}

/// The joined output of each choice.
pub struct Transcript {
    /// Reasoning, answer and tool calls apart, since the model puts markers between them.
    choices: Vec<[Vec<u8>; 3]>,
    bytes: usize,
    share: Share,
}

impl Transcript {
    pub(super) fn new(budget: &Budget) -> Self {
        Self { choices: Vec::new(), bytes: 0, share: budget.share() }
    }

    pub fn reasoning(&self) -> impl Iterator<Item = &[u8]> {
        self.choices.iter().map(|[reasoning, ..]| &reasoning[..])
    }

    pub fn answers(&self) -> impl Iterator<Item = &[u8]> {
        self.choices.iter().flat_map(|[_, answer, tool]| [&answer[..], &tool[..]])
    }

    pub(super) fn push(&mut self, delta: &Delta) -> Result<(), Fault> {
        let index = delta.index() as usize;
        if index >= self.choices.len() {
            self.choices.resize_with(index + 1, Default::default);
        }
        let texts = [&delta.reasoning, &delta.answer, &delta.tool];
        for (joined, text) in self.choices[index].iter_mut().zip(texts) {
            self.bytes = self.bytes.saturating_add(text.len as usize);
            if self.bytes > MAX_TEXT {
                return Err(Fault::TextLimit);
            }
            if !text.whole().is_some_and(|text| self.share.append(joined, text)) {
                return Err(Fault::TextBudget);
            }
        }
        Ok(())
    }
}

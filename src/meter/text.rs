//! Holds text for a tokenizer, within a limit and a budget, and no longer than it is needed.

use crate::base::budget::{Budget, Share};
use crate::meter::record::Fault;
use crate::meter::wire::{Delta, MAX_TEXT};

/// Which text a request's tokenizer may need.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keep {
    Nothing,
    /// Only the text for which the server reports no count.
    UnlessReported,
    Everything,
}

/// A copy of the request's body for a tokenizer.
pub(super) struct PromptCopy {
    keep: Keep,
    /// `None` if the copy is not needed, and an error if it is needed but did not fit.
    held: Option<Result<HeldBody, Fault>>,
}

struct HeldBody {
    bytes: Vec<u8>,
    share: Share,
}

impl PromptCopy {
    /// An announced `length` reserves nothing, or clients that send no body could use up the budget.
    pub(super) fn new(budget: Option<&Budget>, length: Option<usize>) -> Self {
        let held = budget.map(|budget| match length {
            Some(length) if length > MAX_TEXT => Err(Fault::TextLimit),
            _ => Ok(HeldBody { bytes: Vec::new(), share: budget.share() }),
        });
        Self { keep: Keep::Everything, held }
    }

    pub(super) fn keep(&self) -> Keep {
        self.keep
    }

    pub(super) fn set_keep(&mut self, keep: Keep) {
        self.keep = keep;
    }

    pub(super) fn body(&self) -> Option<Result<&[u8], Fault>> {
        match self.held.as_ref()? {
            Ok(body) => Some(Ok(&body.bytes)),
            Err(fault) => Some(Err(*fault)),
        }
    }

    pub(super) fn push(&mut self, bytes: &[u8]) {
        let Some(Ok(body)) = &mut self.held else { return };
        if body.bytes.len() + bytes.len() > MAX_TEXT {
            self.held = Some(Err(Fault::TextLimit));
        } else if !body.share.append(&mut body.bytes, bytes) {
            self.held = Some(Err(Fault::TextBudget));
        }
    }

    pub(super) fn release(&mut self) {
        self.held = None;
    }
}

/// The whole output of each choice, joined from its events.
pub struct Transcript {
    choices: Vec<ChoiceText>,
    bytes: usize,
    share: Share,
}

/// The output of one choice. The model puts markers between these parts.
#[derive(Default)]
pub struct ChoiceText {
    pub reasoning: Vec<u8>,
    pub answer: Vec<u8>,
    /// There is a line for each call. Names that came in one event share the first of their lines.
    pub tool_names: Vec<u8>,
    /// The arguments of all calls, one after another.
    pub tool_arguments: Vec<u8>,
}

impl Transcript {
    pub(super) fn new(budget: &Budget) -> Self {
        Self { choices: Vec::new(), bytes: 0, share: budget.share() }
    }

    pub fn choices(&self) -> &[ChoiceText] {
        &self.choices
    }

    pub(super) fn push(&mut self, delta: &Delta) -> Result<(), Fault> {
        let added = delta.text_bytes() as usize + delta.tool_names as usize;
        self.bytes = self.bytes.saturating_add(added);
        if self.bytes > MAX_TEXT {
            return Err(Fault::TextLimit);
        }
        let index = delta.index() as usize;
        if index >= self.choices.len() {
            self.choices.resize_with(index + 1, Default::default);
        }
        let choice = &mut self.choices[index];
        for (joined, text) in [
            (&mut choice.reasoning, &delta.reasoning),
            (&mut choice.answer, &delta.answer),
            (&mut choice.tool_names, &delta.tool_name),
            (&mut choice.tool_arguments, &delta.tool),
        ] {
            if !text.whole().is_some_and(|text| self.share.append(joined, text)) {
                return Err(Fault::TextBudget);
            }
        }
        for _ in 0..delta.tool_names {
            if !self.share.append(&mut choice.tool_names, b"\n") {
                return Err(Fault::TextBudget);
            }
        }
        Ok(())
    }
}

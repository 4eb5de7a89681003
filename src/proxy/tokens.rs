//! Counts tokens with the model's own tokenizer and chat template.
//!
//! Everything here is synchronous and may take milliseconds, so it never runs on a traffic thread.

mod answer;
mod encoder;
mod loader;
mod prompt;
mod template;
#[cfg(test)]
mod tests;

use jiff::Timestamp;

use crate::meter::record::{Fault, Operation};
use crate::meter::wire::Request;
use crate::meter::{Ended, OutputRecount, Recount, Transcript};
use encoder::Encoder;
use loader::Files;
use prompt::{Input, Prompt};
use template::Template;

pub use loader::{LoadError, TokenizerCache};

/// Counts prompts and answers as one model's server would.
pub struct Tokenizer {
    encoder: Encoder,
    template: Option<Template>,
    /// The most tokens that the model takes, if its files say so.
    max_length: Option<u64>,
}

impl Tokenizer {
    fn new(files: Files, with_template: bool) -> Result<Self, String> {
        let settings = files.settings()?;
        Ok(Self {
            encoder: Encoder::new(files.tokenizer)?,
            template: with_template
                .then(|| Template::new(settings.templates, settings.special_tokens))
                .flatten(),
            max_length: settings.max_length,
        })
    }

    /// Counts the text that `ended` has kept. The caller reports text that could not be kept.
    ///
    /// A part that cannot be counted exactly stays `None`, so that it is labelled an estimate.
    /// `now` is the time that a chat template may write into the prompt.
    pub fn count(&self, ended: &Ended, now: Timestamp, fault: &mut dyn FnMut(Fault)) -> Recount {
        let mut recount = Recount::default();
        if let Some(Ok(body)) = ended.prompt_to_count() {
            match self.count_input(ended.request(), body, now) {
                Ok(tokens) => recount.input = tokens,
                Err(reason) => fault(reason),
            }
        }
        if let Some(Ok(transcript)) = ended.output_to_count() {
            match self.count_output(transcript) {
                Ok(tokens) => recount.output = Some(tokens),
                Err(reason) => fault(reason),
            }
        }
        recount
    }

    pub fn has_chat_template(&self) -> bool {
        self.template.is_some()
    }

    /// Gives `Ok(None)` if the prompt that the server builds cannot be known from the request.
    fn count_input(
        &self,
        request: &Request,
        body: &[u8],
        now: Timestamp,
    ) -> Result<Option<u64>, Fault> {
        let Some(Prompt { inputs, add_special_tokens }) = Prompt::read(request.api(), body) else {
            return Ok(None);
        };
        let mut total = 0;
        for input in inputs {
            let tokens = match (input, &self.template) {
                (Input::Ids(ids), _) => ids,
                (Input::Text(text), _) => self.encoder.count(&text, add_special_tokens)?,
                (Input::Chat(chat), Some(template)) => {
                    let text = template.render(&chat, body.len(), now);
                    let text = text.map_err(|_| Fault::TemplateFailed)?;
                    self.encoder.count(&text, add_special_tokens)?
                }
                (Input::Chat(_), None) => return Ok(None),
            };
            // An embedding server may truncate such a text, to a length that only it knows.
            let is_too_long = self.max_length.is_some_and(|max| tokens > max);
            if is_too_long && request.operation() == Operation::Embedding {
                return Ok(None);
            }
            total += tokens;
        }
        Ok(Some(total))
    }

    fn count_output(&self, transcript: &Transcript) -> Result<OutputRecount, Fault> {
        let mut total = OutputRecount::default();
        for choice in transcript.choices() {
            let count = answer::count(choice, &self.encoder, self.template.as_ref())?;
            total.reasoning += count.reasoning;
            total.answer += count.answer;
            total.is_estimate |= count.is_estimate;
        }
        Ok(total)
    }
}

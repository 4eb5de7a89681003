//! What is remembered of a response from one event to the next.

use super::echo::Fingerprint;
use super::repeats::Repeats;
use super::text::Text;
use super::usage::Usage;

/// The state of a whole response, which outlasts each of its events.
#[derive(Debug, Default)]
pub struct ResponseState {
    /// The first id that the response gave.
    pub id: Option<Box<str>>,
    /// The first model that the response named.
    pub model: Option<Box<str>>,
    /// The index of the choice that the response named last.
    pub last_choice: u32,
    /// Whether any event had text.
    pub has_had_text: bool,
    /// Whether any event had output outside a whole message.
    pub has_had_deltas: bool,
    /// The prompt, if the server may repeat it before the answer.
    pub(super) echo: Option<Fingerprint>,
    pub(super) repeats: Repeats,
    /// Whether the request asked to be run in the background.
    pub(super) is_background: bool,
    pub(super) has_labels: bool,
    /// The counts so far, for a dialect that must add to them.
    pub usage_sum: Usage,
    /// The counts of a compaction, which Anthropic's totals leave out.
    pub compaction_usage: Option<Box<Usage>>,
    /// Each choice's previous text, for a dialect whose events may repeat it.
    pub previous_texts: Vec<Text>,
}

//! Turns one request's bytes, and the moments at which they came, into progress and a record.
//!
//! A [`Meter`] follows the request while it is open. [`Meter::end`] decides the outcome and gives
//! an [`Ended`], whose `finish` makes the record once a tokenizer has had its turn. There is no I/O
//! and no clock here.

mod answer;
mod choices;
mod ended;
mod exchange;
mod finish_reasons;
pub mod lifecycle;
pub mod record;
pub mod slo;
#[cfg(test)]
mod tests;
mod text;
mod wait;
pub mod wire;

pub use ended::{Context, Ended, OutputRecount, Recount};
pub use exchange::{Ending, Meter, Metered, Observer};
pub use finish_reasons::FinishReasonSenders;
pub use text::{ChoiceText, Keep, Transcript};
pub use wait::{ClientWait, Moment, Wait};

//! Turns one request's bytes, and the moments at which they came, into progress and a record.
//!
//! A [`Meter`] follows the request while it is open. [`Meter::end`] decides the outcome and gives
//! an [`Ended`], whose `finish` makes the record once a tokenizer has had its turn. There is no I/O
//! and no clock here.

mod answer;
mod ended;
mod ending;
mod final_counts;
mod finish_reasons;
pub mod lifecycle;
mod observer;
mod open;
mod outcome;
pub mod record;
pub mod slo;
mod socket;
#[cfg(test)]
mod tests;
mod text;
mod wait;
pub mod wire;

pub use ended::{Context, Ended};
pub use ending::Ending;
pub use final_counts::{OutputRecount, Recount};
pub use finish_reasons::FinishReasonSenders;
pub use observer::Observer;
pub use open::{Meter, Metered};
pub use text::{ChoiceText, Keep, Transcript};
pub use wait::{ClientWait, Moment, Wait};

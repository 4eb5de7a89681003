//! Holds [`Record`], which is one line of the request log, and the types that every module shares.

mod api;
mod cause;
mod enums;
mod line;
mod name;
mod progress;

pub use api::Api;
pub use cause::{Cause, Party};
pub use enums::{Fault, FinishReason, Operation, Outcome, Phase, Purpose, TokenSource, Verdict};
pub use line::{ObjectivesSeconds, Record, Seconds, ServerFacts};
pub use name::{MAX_RAW_NAME, name_from};
pub use progress::{Count, Progress};

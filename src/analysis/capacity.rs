//! Statistics and capacity from finished requests, with no I/O and no clock.
//!
//! - `row` keeps a request in a compact form.
//! - `statistics` sums up any set of rows, and `spans` sums up a span of time.
//! - `stretch` cuts one replica's rows into stretches, and finds whether each held its target.
//! - `measured` takes the capacity from the busiest stretches that held.
//! - `outdated` finds whether the server has since lost that capacity.
//! - `bands` shows where the misses are.
//! - `suggestion` finds objectives that would have been met.

mod bands;
mod measured;
mod outdated;
mod row;
mod spans;
mod stretch;
mod suggestion;
#[cfg(test)]
pub mod tests;

pub use super::statistics::{Quantity, Rates, Statistics, Summary, ratio};
pub use bands::Band;
pub use measured::{Capacity, CapacityBound, NoCapacity, SAME_LOAD};
pub use row::{Micros, NameIds, Row};
pub use spans::{SpanTotals, TimeSlots};
pub use stretch::{ClassCriteria, Finding, Replica, Stretch, StretchLength, StretchSet};
pub use suggestion::SuggestedObjectives;

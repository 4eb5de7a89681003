//! Finds how a server's speed changed at equal load and equal lengths, with no I/O and no clock.
//!
//! - `observation` pairs each request's latencies with the work that explains them.
//! - `change` finds the ratio between the two sides, from requests that are alike.
//! - `finding` says what the ratios mean, and `unknown` why they may mean nothing.
//! - `level` gives the points of a plot.

mod change;
mod finding;
mod level;
mod observation;
#[cfg(test)]
mod tests;
mod unknown;

pub use change::Change;
pub use finding::{Comparison, Finding};
pub use level::Level;
pub use observation::Observations;

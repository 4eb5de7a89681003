//! Forecasts the arrival rate at which a replica will lose its target, with no I/O and no clock.
//!
//! `replica` takes these steps, of which none is random:
//!
//! 1. `sample` works out what else ran during each request.
//! 2. `change` leaves out the time before the server last changed.
//! 3. `fit` finds the costs of a batching server that explain the requests' speeds.
//! 4. `calibration` compares a `model` that has those costs with what was seen.
//! 5. `search` replays the `traffic` through the model, faster and faster.
//! 6. `range` searches again, with a worse model and a better one.
//!
//! `fleet` makes one answer for several replicas.

mod answer;
mod calibration;
mod change;
mod fit;
mod fleet;
mod goal;
mod linear;
mod model;
mod range;
mod rank;
mod replica;
mod request;
mod sample;
mod search;
#[cfg(any(test, feature = "internals"))]
pub mod simulation;
#[cfg(test)]
mod tests;
mod traffic;
mod what_if;
mod work;

pub use answer::{CurvePoint, Forecast, Unknown};
pub use fleet::{for_fleet, for_replicas};
pub use goal::Goal;
pub use linear::LinearFit;
pub use model::ReplicaLimits;
pub use replica::for_replica;
pub use request::{Request, is_probe};
pub use sample::{MAX_REQUESTS, Sample};
pub use what_if::WhatIf;
pub use work::WorkModel;

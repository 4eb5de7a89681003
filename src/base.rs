//! What every other module may use: bounded queues and memory, a clock, and text for people.

pub mod budget;
pub mod counter;
pub mod diagnostics;
pub mod memory;
pub mod pause;
pub mod queue;
pub mod text;

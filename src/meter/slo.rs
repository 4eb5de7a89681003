//! Holds the classes of requests, their objectives, and the rules that give a verdict.

mod class;
mod facts;
mod judge;
mod objectives;
mod patterns;

pub use class::{Class, Classes, Match, Traits};
pub use facts::{Facts, OutputSpan};
pub use judge::Overrun;
pub use objectives::{Objectives, Preset};
pub use patterns::Patterns;

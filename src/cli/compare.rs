//! `tokentap compare`.

pub use crate::view::report::{CompareArgs, compare as run};

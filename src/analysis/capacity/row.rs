pub use crate::analysis::row::{Micros, NameIds, Row};

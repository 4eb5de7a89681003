//! Merged into `reload`.

//! Words a comparison.

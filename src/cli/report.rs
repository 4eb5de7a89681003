//! `tokentap report`.

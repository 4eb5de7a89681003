//! `tokentap budget`.

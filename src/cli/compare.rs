//! `tokentap compare`.

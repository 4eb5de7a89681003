//! The metering core, built from its source: tokentap's library exports none of it.

#![allow(dead_code, clippy::duplicate_mod)]

#[path = "../src"]
mod source {
    pub mod budget;
    pub mod meter;
    pub mod record;
    pub mod slo;
    pub mod wire;
}

/// The parsers that `wire` keeps to itself.
#[path = "../src/wire"]
pub mod parsers {
    pub mod decode;
    pub mod json;
    pub mod sse;
}

pub use source::{budget, meter, record, slo, wire};

/// Reads `bytes` whole and in pieces whose size `cut` chooses, and asserts that both agree.
pub fn however_cut<T: PartialEq + std::fmt::Debug>(
    bytes: &[u8],
    cut: u8,
    read: impl Fn(std::slice::Chunks<'_, u8>) -> T,
) -> T {
    let whole = read(bytes.chunks(usize::MAX));
    assert_eq!(read(bytes.chunks(usize::from(cut % 16) + 1)), whole);
    whole
}

//! Who sends the demo's requests, and how long those are.
//!
//! The mix is the same at every load, so what a light load shows of the server also holds for a
//! heavy one.

use std::ops::RangeInclusive;

/// One request of a tenant.
pub struct Order {
    pub tenant: &'static str,
    pub input_tokens: u32,
    pub output_tokens: u32,
}

impl Order {
    pub fn random(random: &mut fastrand::Rng) -> Self {
        let (tenant, prompt): (_, RangeInclusive<u32>) = match random.u32(..100) {
            0..48 => ("chat", 100..=400),
            48..76 => ("search", 50..=250),
            76..90 => ("support", 200..=600),
            _ => (HEAVY, 5_000..=7_000),
        };
        Self { tenant, input_tokens: random.u32(prompt), output_tokens: random.u32(12..=20) }
    }
}

/// This tenant sends the fewest requests. Without its prompts, the server would never fall behind.
pub const HEAVY: &str = "contracts";
pub const HEADER: &str = "x-tenant-id";
pub const CONFIG: &str = "labels.headers.tenant = 'x-tenant-id'";

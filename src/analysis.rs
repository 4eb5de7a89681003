//! Turns records into answers. There is no I/O and no clock here.

pub mod capacity;
pub mod compare;
pub mod forecast;

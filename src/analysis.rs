//! Turns records into answers. There is no I/O and no clock here.

pub mod budget;
pub mod capacity;
pub mod compare;
pub mod diagnosis;
pub mod forecast;
pub mod report;
pub mod row;
pub mod statistics;

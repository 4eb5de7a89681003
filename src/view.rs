//! What people read: the admin port, the status page and the reports.

pub mod admin;
pub mod budget;
mod page;
pub mod report;

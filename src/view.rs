//! What people read: the admin port, the status page and the reports.

pub mod admin;
mod page;
pub mod report;

//! What people read: the admin port, the status page and the reports.

pub mod admin;
pub mod budget;
pub mod compare;
pub mod page;
pub mod report;

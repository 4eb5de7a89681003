//! Reads request logs.

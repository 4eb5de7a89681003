//! The compact form in which a request is kept for analysis.

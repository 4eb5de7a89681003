//! Counts requests against their error budget.

//! Words the error budget.

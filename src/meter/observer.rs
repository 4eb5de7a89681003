//! The reports that a meter makes while it reads.

use std::time::Duration;

use crate::meter::record::Fault;

/// Receives gaps and faults as they occur, so that the meter need not store them.
pub trait Observer {
    /// Takes the time between two outputs of one choice.
    fn gap(&mut self, gap: Duration);
    fn fault(&mut self, fault: Fault);
}

//! The ways in which the transport can end an exchange.

use crate::meter::record::Cause;

/// How an exchange ended, as the transport saw it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The response's body reached its end.
    Clean,
    ClientLeft,
    Failed(Cause),
}

impl Ending {
    /// The status with which the tap itself answers, if the upstream has not.
    pub fn status(self) -> Option<u16> {
        match self {
            // A client that is stuck is dropped without an answer.
            Self::Clean | Self::ClientLeft | Self::Failed(Cause::ClientTimeout) => None,
            Self::Failed(cause) => Some(cause.status()),
        }
    }
}

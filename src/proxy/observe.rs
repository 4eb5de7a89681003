//! Watches requests: it chooses their class and labels, runs the meter, and publishes the results.
//!
//! It is shown heads, bytes and times. It knows nothing of sockets, pools or hyper's bodies.

mod finish_reasons;
mod label_value;
mod labels;
mod observation;
mod open_request;
mod recorder;
mod settings;
mod socket;
mod trace;

pub use observation::Observation;
pub use open_request::OpenRequest;
pub use recorder::Recorder;
pub use settings::Settings;
pub use socket::{Handshake, Side, SocketContext, SocketEnd, SocketObservation};

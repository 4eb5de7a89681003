//! Whether a response is a stream.

/// What is known about whether a response is a stream. A framing may find out that it is one.
pub(super) struct Streaming {
    pub(super) is_streamed: bool,
    /// Whether the request asked for a stream.
    pub(super) is_expected: bool,
    /// Whether the API's answer can be anything, unless it is a stream of events.
    pub(super) allows_bytes: bool,
}

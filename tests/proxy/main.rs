//! What the proxy guarantees, checked against the built binary over real sockets.
//!
//! Most tests play both the client and the upstream, a step at a time, so they wait for events and
//! not for the clock. Where time is the subject, they assert only that something took long enough.

mod admin_port;
mod broken_bodies;
mod closing;
mod command_line;
mod counting;
mod diagnosis;
mod discovery;
mod early_answers;
mod forward_proxy;
mod forwarding;
mod framing;
mod http2_clients;
mod http2_upstreams;
mod labels;
mod leaving;
mod limits;
mod lists;
mod pauses;
mod pooling;
mod relay;
mod reload;
#[cfg(target_os = "linux")]
mod replacing;
mod request_log;
mod resending;
#[cfg(target_os = "linux")]
mod resources;
mod routes;
mod routing;
mod shutdown;
mod sockets;
mod spans;
mod support;
mod tls;
mod tokenizer;
mod totals;
mod tunnels;
mod unix_sockets;
mod verdicts;
mod waits;

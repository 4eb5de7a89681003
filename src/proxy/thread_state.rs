//! The state that each traffic thread has to itself.

use std::rc::Rc;
use std::sync::Arc;

use super::client::Client;
use super::exchange::Exchange;
use super::registry::Registry;
use super::request_body::RequestBody;
use super::shared::Proxy;
use super::websocket::WebSocket;
use crate::net::upstream::Pool;

/// One traffic thread's clients, exchanges, metered WebSockets and upstream connections.
pub(super) struct ThreadState {
    pub(super) proxy: Arc<Proxy>,
    pub(super) clients: Registry<Client>,
    pub(super) exchanges: Registry<Exchange>,
    pub(super) websockets: Registry<WebSocket>,
    pub(super) pool: Pool<RequestBody>,
}

impl ThreadState {
    pub(super) fn new(proxy: Arc<Proxy>) -> Rc<Self> {
        let (clients, exchanges) = (Registry::new(), Registry::new());
        Rc::new(Self { proxy, clients, exchanges, websockets: Registry::new(), pool: Pool::new() })
    }
}

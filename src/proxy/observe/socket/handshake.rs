//! What the opening of a WebSocket says about all the responses on it.

use std::sync::Arc;

use hyper::header::{
    CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, HeaderMap, HeaderValue,
    SEC_WEBSOCKET_EXTENSIONS, UPGRADE,
};
use hyper::http::{Method, request, response};

use crate::meter::record::Api;
use crate::meter::wire::SocketRoute;
use crate::proxy::observe::observation::upstream_request_id;

/// A client's offer of a WebSocket to an inference API, and then the server's answer.
pub struct Handshake {
    pub(super) upstream: Arc<str>,
    pub(super) api: Api,
    pub(super) query_model: Option<String>,
    /// The request's headers. All are kept, because a reload may take labels from other ones.
    pub(super) headers: HeaderMap,
    pub(super) upstream_request_id: Option<Box<str>>,
    pub(super) is_compressed: bool,
}

impl Handshake {
    /// Returns `None` unless the request offers a WebSocket that is metered.
    pub fn offer(upstream: &Arc<str>, head: &request::Parts) -> Option<Box<Self>> {
        if head.method != Method::GET || !head.headers.contains_key(UPGRADE) {
            return None;
        }
        let SocketRoute { api, model } = SocketRoute::find(head.uri.path(), head.uri.query())?;
        let mut headers = HeaderMap::new();
        for (name, value) in &head.headers {
            // The messages are not this request's body. The values are copied, because the
            // originals would keep the connection's read buffer alive.
            if ![CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE].contains(name) {
                headers.try_append(name, HeaderValue::from_bytes(value.as_bytes()).ok()?).ok()?;
            }
        }
        Some(Box::new(Self {
            upstream: upstream.clone(),
            api,
            query_model: model,
            headers,
            upstream_request_id: None,
            is_compressed: false,
        }))
    }

    /// Takes the server's 101. Returns `None` if it switches to another protocol.
    pub fn accept(mut self: Box<Self>, head: &response::Parts) -> Option<Box<Self>> {
        let lists = head.headers.get_all(SEC_WEBSOCKET_EXTENSIONS).iter();
        let mut words = lists.flat_map(|list| list.as_bytes().split(|byte| b",;".contains(byte)));
        self.is_compressed =
            words.any(|word| word.trim_ascii().eq_ignore_ascii_case(b"permessage-deflate"));
        self.upstream_request_id = upstream_request_id(&head.headers);
        head.headers.get(UPGRADE)?.as_bytes().eq_ignore_ascii_case(b"websocket").then_some(self)
    }
}

//! The sizes of heads.

use hyper::{HeaderMap, Request};

/// Whether a request's head is so large that a server may close a whole HTTP/2 connection for it.
/// nginx does, beyond 8 KiB.
pub(super) fn is_large<B>(request: &Request<B>) -> bool {
    let uri = request.uri();
    let authority = uri.authority().map_or(0, |authority| authority.as_str().len());
    let target = uri.path_and_query().map_or(0, |target| target.as_str().len());
    authority + target + size(request.headers()) > 8 << 10
}

/// The bytes that headers take in HTTP/1.1.
pub(super) fn size(headers: &HeaderMap) -> usize {
    headers.iter().map(|(name, value)| name.as_str().len() + value.len() + ": \r\n".len()).sum()
}

/// The limit on a response's head. This is twice what TensorRT-LLM's can reach.
pub(super) const MAX_RESPONSE_HEAD: usize = 160 << 10;

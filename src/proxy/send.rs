//! Finds a connection for a request, and sends the request on it.

use std::rc::Rc;
use std::time::Instant;

use hyper::{Request, Response};

use super::exchange::Exchange;
use super::request_body::RequestBody;
use crate::meter::lifecycle::{Action, Event};
use crate::meter::record::Cause;
use crate::net::upstream::{
    ConnectionKind, PooledConnection, Unprocessed, UpstreamBody, UpstreamPool,
};

/// Returns the response's head, and the connection on which its body comes.
pub(super) async fn send(
    exchange: &Rc<Exchange>,
    pool: UpstreamPool<RequestBody>,
    mut request: Request<RequestBody>,
    may_relay: bool,
) -> Result<(Response<UpstreamBody>, PooledConnection<RequestBody>), Cause> {
    let kind = ConnectionKind::of(&request);
    loop {
        // The clock is read anew, since the tap may have been paused since the request began.
        let idle = pool.reuse(kind, Instant::now());
        let reused = idle.is_some();
        let mut connection = match idle {
            Some(connection) => connection,
            // A handshake's future is large and few requests need one, so it is boxed.
            None => Box::pin(connect(exchange, &pool, kind, request.body_mut())).await?,
        };
        if may_relay {
            connection.stop_after_head();
        }
        exchange.handle(Event::Send { reused });
        let error = match connection.send(request).await {
            Ok(response) => return Ok((response, connection)),
            Err(error) => *error,
        };
        let fail = || exchange.context.endpoint.warn_of(error.failure);
        let (event, returned) = match error.unprocessed {
            Some(Unprocessed::Unsent(request)) => (Event::ReturnedUnsent, request),
            Some(Unprocessed::Refused(request)) => (Event::Refused, request),
            None => return Err(fail()),
        };
        if exchange.handle(event) != Some(Action::Resend) {
            return Err(fail());
        }
        request = returned;
    }
}

async fn connect(
    exchange: &Rc<Exchange>,
    pool: &UpstreamPool<RequestBody>,
    kind: ConnectionKind,
    body: &mut RequestBody,
) -> Result<PooledConnection<RequestBody>, Cause> {
    exchange.handle(Event::Dial);
    let endpoint = &exchange.context.endpoint;
    tokio::select! {
        biased;
        connected = pool.connect(endpoint, kind) => {
            connected.map_err(|failure| endpoint.warn_of(failure))
        }
        never = body.read_ahead() => match never {},
    }
}

//! Sends one request to its upstream, and returns the response or the tap's own error.

use std::convert::Infallible;
use std::pin::pin;
use std::rc::Rc;
use std::time::Instant;

use bytes::Bytes;
use hyper::body::{Body, Incoming};
use hyper::header::{CONNECTION, CONTENT_TYPE, HeaderMap, HeaderValue};
use hyper::{Request, Response, StatusCode, Version};
use serde_json::json;

use super::Stage;
use super::body::ResponseBody;
use super::client::{Client, ClientState};
use super::discovery::Server;
use super::exchange::{CloseOnDrop, Exchange, ExchangeContext, RequestBody};
use super::headers::{self, RequestKind};
use super::local::Signal;
use super::observe::Draft;
use super::relay::{Relay, RelaySlot};
use super::stopwatch::Stopwatch;
use super::websocket::Handshake;
use super::worker::ThreadState;
use crate::meter::Ending;
use crate::meter::lifecycle::{Action, Event};
use crate::meter::record::{ErrorCode, Party};
use crate::net::upstream::{
    ConnectionKind, HeadError, PooledConnection, Unprocessed, UpstreamBody, UpstreamPool,
};

/// Serves one request. `kill` drops it: with its connection over HTTP/1.1, and alone over HTTP/2.
/// With a `relay_slot`, a streamed body may be left there for the connection's task to carry.
///
/// hyper drops this future when the client leaves, which closes the upstream's side too.
pub(super) async fn forward(
    thread: Rc<ThreadState>,
    client: Rc<Client>,
    kill: Rc<Signal>,
    relay_slot: Option<Rc<RelaySlot>>,
    request: Request<Incoming>,
) -> Result<Response<ResponseBody>, Infallible> {
    let start = client.take_head_arrival().unwrap_or_else(Instant::now);
    let proxy = &thread.proxy;
    let loaded = proxy.loaded();
    let (mut head, body) = request.into_parts();
    if client.is_http2() && headers::http2_size(&head) > loaded.config.limits.head_size {
        let mut response = Response::new(ResponseBody::Whole(Bytes::new()));
        *response.status_mut() = StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE;
        return Ok(response);
    }
    if !headers::names_one_host(&head) {
        client.set_upload_unread(!body.is_end_stream());
        return Ok(error_response(&client, ErrorCode::BadRequest));
    }
    let Some(server) = loaded.route(client.listen(), headers::host(&head), head.uri.path()) else {
        proxy.limiter.count_unrouted();
        client.set_upload_unread(!body.is_end_stream());
        return Ok(error_response(&client, ErrorCode::NoUpstream));
    };

    let endpoint = &server.endpoint;
    let permit = proxy.limiter.admit_request(loaded.limits);
    let is_refused = permit.is_refused() || client.is_refused();
    let size = body.size_hint();
    let stopwatch = Stopwatch::new(start);
    let observed = Draft::of_http(&head, server, &loaded.rules, &proxy.recorder, &stopwatch)
        .map(|draft| draft.open(&thread, start));
    let handshake = Handshake::offer(&head, server, &loaded.rules);
    let may_stream = observed.as_ref().is_some_and(|observed| observed.get().may_stream());
    let relay_slot = relay_slot.filter(|_| may_stream && head.version == Version::HTTP_11);
    let kind = headers::to_upstream(&mut head, !body.is_end_stream(), endpoint);
    if endpoint.config.forwarded_for
        && let Some(address) = client.address()
    {
        headers::append_forwarded_for(&mut head.headers, address);
    }
    let pool = thread.pool.upstream(endpoint);
    let context = ExchangeContext {
        thread: thread.clone(),
        client: client.clone(),
        kill,
        server: server.clone(),
        client_timeout: loaded.config.limits.client_timeout,
        stopwatch,
    };
    let guard = Exchange::open(context, permit, body, observed);
    let kind = match kind {
        Ok(kind) => kind,
        Err(reason) => return Ok(fail(guard, Ending::Failed(reason))),
    };

    let exchange = guard.exchange();
    let sent = if is_refused {
        Err(Ending::Failed(ErrorCode::Overloaded))
    } else {
        let request = Request::from_parts(head, RequestBody::new(exchange.clone(), size));
        let sending = pin!(send(exchange, server, pool, request, relay_slot.is_some()));
        exchange.unless_aborted(sending).await
    };
    let (response, connection) = match sent {
        Ok(answered) => answered,
        Err(ending) => {
            if let Some(handshake) = handshake {
                handshake.record_failure(&thread, start, None, ending);
            }
            return Ok(fail(guard, ending));
        }
    };
    let (mut head, body) = response.into_parts();
    let is_switching = head.status == StatusCode::SWITCHING_PROTOCOLS;
    if is_switching && kind != RequestKind::Upgrade {
        return Ok(fail(guard, Ending::Failed(ErrorCode::InvalidResponse)));
    }
    let stopped_at = connection.stopped_at();
    exchange.response_head(&head, stopped_at.unwrap_or_else(Instant::now));
    headers::to_client(&mut head, &endpoint.config.origin.value);
    if is_switching {
        guard.close(Ending::Clean);
        if let Some(upgraded) = connection.into_upgraded() {
            let handshake = handshake.and_then(|handshake| handshake.accept(&head));
            client.enter(ClientState::Upgraded(upgraded, handshake));
        }
        return Ok(Response::from_parts(head, ResponseBody::Whole(Bytes::new())));
    }

    if let Some(handshake) = handshake {
        handshake.record_failure(&thread, start, Some(&head), Ending::Clean);
    }

    // Over HTTP/1.1, no request can follow an upload that is not read to its end.
    let is_early = !exchange.is_upload_complete();
    if (is_early && !client.is_http2()) || proxy.has_reached(Stage::Draining) {
        announce_close(&client, &mut head.headers);
    }
    // For an answer that is not streamed, the change of hands would cost more than it saves.
    let body = match relay_slot {
        Some(slot) if stopped_at.is_some() && !is_early && exchange.is_streamed() => {
            let Some(upstream) = connection.detach() else {
                return Ok(fail(guard, Ending::Failed(ErrorCode::BodyBroken)));
            };
            slot.put(Relay::new(guard, upstream));
            ResponseBody::Relayed
        }
        _ => {
            connection.resume();
            ResponseBody::forward(guard, body, connection)
        }
    };
    Ok(Response::from_parts(head, body))
}

/// Finds a connection, and returns the response's head with the connection on which its body comes.
async fn send(
    exchange: &Rc<Exchange>,
    server: &Server,
    pool: UpstreamPool<RequestBody>,
    mut request: Request<RequestBody>,
    may_relay: bool,
) -> Result<(Response<UpstreamBody>, PooledConnection<RequestBody>), ErrorCode> {
    let kind = ConnectionKind::of(&request);
    loop {
        // The clock is read anew, since the tap may have been paused since the request began.
        let idle = pool.reuse(kind, Instant::now());
        let reused = idle.is_some();
        let mut connection = match idle {
            Some(connection) => connection,
            // A handshake's future is large and few requests need one, so it is boxed.
            None => Box::pin(connect(server, &pool, kind, request.body_mut())).await?,
        };
        if may_relay {
            connection.stop_after_head();
        }
        exchange.handle(Event::Send { reused });
        let error = match connection.send(request).await {
            Ok(response) => return Ok((response, connection)),
            Err(error) => *error,
        };
        let fail = || report(server, &error.failure);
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
    server: &Server,
    pool: &UpstreamPool<RequestBody>,
    kind: ConnectionKind,
    body: &mut RequestBody,
) -> Result<PooledConnection<RequestBody>, ErrorCode> {
    tokio::select! {
        biased;
        connected = pool.connect(&server.endpoint, kind) => {
            connected.map_err(|failure| report(server, &failure))
        }
        never = body.read_ahead() => match never {},
    }
}

/// Tells the operator and discovery of a failure that says something about the upstream.
fn report(server: &Server, failure: &HeadError) -> ErrorCode {
    if failure.reason.party() != Party::Proxy {
        server.endpoint.warn_of(failure);
        server.report_outage();
    }
    failure.reason
}

/// Ends an exchange that has no response from its upstream.
fn fail(guard: CloseOnDrop, ending: Ending) -> Response<ResponseBody> {
    let response = match ending {
        Ending::Failed(reason) => {
            guard.exchange().count_response(reason.status());
            error_response(guard.exchange().client(), reason)
        }
        // hyper needs a response even for a client that has left.
        Ending::Clean | Ending::ClientLeft => {
            json_error(400, "aborted", "The request was aborted.")
        }
    };
    guard.close(ending);
    response
}

/// The tap's own failure also ends the connection, so that the next request can reach a live pod.
fn error_response(client: &Client, reason: ErrorCode) -> Response<ResponseBody> {
    let mut response = json_error(reason.status(), reason.log_word(), reason.message());
    if reason.party() != Party::Client || !client.is_http2() {
        announce_close(client, response.headers_mut());
    }
    response
}

/// Tells the client that its connection ends with this response. Its other streams may finish.
fn announce_close(client: &Client, headers: &mut HeaderMap) {
    if client.is_http2() {
        client.close_signal().fire();
    } else {
        headers.insert(CONNECTION, HeaderValue::from_static("close"));
    }
}

/// An error in OpenAI's shape, which every SDK can show.
fn json_error(status: u16, code: &str, message: &str) -> Response<ResponseBody> {
    let error = json!({ "message": message, "type": "proxy_error", "param": null, "code": code });
    let body = json!({ "error": error }).to_string();
    let mut response = Response::new(ResponseBody::Whole(body.into()));
    *response.status_mut() = StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

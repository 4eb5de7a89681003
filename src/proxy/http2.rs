//! Serves a client over HTTP/2.

use std::convert::Infallible;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper::{Method, Request, Response};
use hyper_util::rt::TokioIo;

use super::body::ResponseBody;
use super::client::Client;
use super::client_io::{BUFFER_SIZE, ClientIo};
use super::forward::forward;
use super::signal::Signal;
use super::stream_executor::StreamExecutor;
use super::thread_state::ThreadState;
use crate::base::pause::timeout;

/// Runs until the connection has closed.
pub(super) async fn serve(thread: &Rc<ThreadState>, client: &Rc<Client>, head_size: usize) {
    let executor = StreamExecutor::default();
    let service = service_fn(|request| {
        serve_stream(thread.clone(), client.clone(), executor.next_signal(), request)
    });
    let connection = http2::Builder::new(executor.clone())
        .auto_date_header(false)
        // Far beyond this limit hyper closes the whole connection, so `forward` checks `head_size`.
        .max_header_list_size((head_size.max(MAX_HTTP2_HEAD) + 1) as u32)
        // A client that is held at this limit queues its requests where the meter cannot see them.
        .max_concurrent_streams(10_000)
        // A gateway cancels many streams at once when its own clients leave.
        .max_pending_accept_reset_streams(1024)
        .initial_stream_window_size(256 << 10)
        .initial_connection_window_size(64 << 20)
        .max_send_buf_size(BUFFER_SIZE)
        .serve_connection(TokioIo::new(ClientIo(client.clone())), service);
    let mut connection = pin!(connection);
    if client.close.run_until_fired(connection.as_mut()).await.is_some() {
        return;
    }
    connection.as_mut().graceful_shutdown();
    // hyper waits for the answer to a ping, but many clients do not read an idle connection.
    while timeout(GOAWAY_TIMEOUT, connection.as_mut()).await.is_none() && client.is_busy() {}
    // A window update that came after the close would reset the bytes that are still on their way.
    ClientIo(client.clone()).linger().await;
}

async fn serve_stream(
    thread: Rc<ThreadState>,
    client: Rc<Client>,
    kill: Rc<Signal>,
    request: Request<Incoming>,
) -> Result<Response<ResponseBody>, Infallible> {
    let is_head = request.method() == Method::HEAD;
    let mut response = forward(thread, client, kill, None, request).await?;
    // Only over HTTP/1.1 does hyper itself leave out the body of the tap's own error.
    if is_head && let ResponseBody::Whole(bytes) = response.body_mut() {
        bytes.clear();
    }
    Ok(response)
}

/// Up to this size, a head that is too large fails only its own stream.
const MAX_HTTP2_HEAD: usize = 256 << 10;
const GOAWAY_TIMEOUT: Duration = Duration::from_secs(1);

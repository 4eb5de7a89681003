//! The demo's clients. Like real users, they come whether or not the earlier ones were served.

use std::error::Error;
use std::net::SocketAddr;
use std::sync::Arc;

use http_body_util::BodyExt;
use hyper::Request;
use hyper::client::conn::http1;
use hyper::header::{CONTENT_TYPE, HOST};
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep_until};

use super::schedule::Schedule;
use super::server::{MODEL, PATH};
use super::tenants::{self, Order};

/// Sends the schedule's requests to the tap.
pub async fn offer(tap: SocketAddr, schedule: Schedule, start: Instant) {
    let mut random = fastrand::Rng::with_seed(1);
    let permits = Arc::new(Semaphore::new(MAX_OPEN));
    for stage in schedule.stages() {
        for arrival in stage.arrivals(&mut random) {
            sleep_until(start + arrival).await;
            // Skip the requests that fell due during Ctrl-Z or a laptop's sleep, or they would all
            // come at once.
            if (start + arrival).elapsed().as_secs() > 0 {
                continue;
            }
            let Ok(permit) = permits.clone().try_acquire_owned() else { continue };
            let order = Order::random(&mut random);
            let id = format!("req-{:06x}", fastrand::u32(..1 << 24));
            tokio::spawn(async move {
                // The result is ignored, since the tap reports it.
                _ = send_request(tap, id, order).await;
                drop(permit);
            });
        }
    }
}

async fn send_request(
    tap: SocketAddr,
    id: String,
    order: Order,
) -> Result<(), Box<dyn Error + Send + Sync>> {
    let body = json!({
        "model": MODEL,
        "messages": [{"role": "user", "content": "why ".repeat(order.input_tokens as usize)}],
        "max_tokens": order.output_tokens,
        "stream": true,
        "stream_options": {"include_usage": true},
    });
    let socket = TcpStream::connect(tap).await?;
    socket.set_nodelay(true)?;
    let (mut sender, connection) = http1::handshake(TokioIo::new(socket)).await?;
    tokio::spawn(connection);
    let request = Request::post(PATH)
        .header(HOST, tap.to_string())
        .header(CONTENT_TYPE, "application/json")
        .header(tenants::HEADER, order.tenant)
        .header("x-request-id", id);
    let mut answer = sender.send_request(request.body(body.to_string())?).await?.into_body();
    while answer.frame().await.transpose()?.is_some() {}
    Ok(())
}

/// More than the server holds, so that this limit is met only if something hangs.
const MAX_OPEN: usize = 600;

//! Asks a forward proxy for a tunnel to an upstream.

use std::pin::pin;

use bytes::Bytes;
use http_body_util::Empty;
use hyper::Request;
use hyper::client::conn::http1;
use hyper::header::HOST;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

use super::error::Failure;
use crate::config::Origin;
use crate::meter::record::Cause;

/// Sends CONNECT on a connection to the proxy, which from then on leads to `origin`.
///
/// No byte of the tunnel is lost, because a TLS server says nothing before its client has.
pub(super) async fn open_tunnel(tcp: &mut TcpStream, origin: &Origin) -> Result<(), Failure> {
    let target = format!("{}:{}", origin.authority.host(), origin.port());
    let request = Request::connect(&target).header(HOST, &target).body(Empty::<Bytes>::new());
    let request = request.map_err(|error| Failure::new(Cause::ConnectFailed, error))?;
    let answered = async {
        let mut builder = http1::Builder::new();
        builder.title_case_headers(true).max_buf_size(MAX_ANSWER);
        let (mut sender, connection) = builder.handshake(TokioIo::new(tcp)).await?;
        let mut response = pin!(sender.send_request(request));
        tokio::select! {
            response = &mut response => response,
            _ = connection.without_shutdown() => response.await,
        }
    };
    let detail = match answered.await {
        Ok(response) if response.status().is_success() => return Ok(()),
        Ok(response) => format!("the proxy answered CONNECT with {}", response.status()),
        Err(error) => format!("the proxy gave no valid answer to CONNECT: {error}"),
    };
    Err(Failure::new(Cause::ConnectFailed, detail))
}

/// The limit on the head of the proxy's answer. Its body is never read.
const MAX_ANSWER: usize = 16 << 10;

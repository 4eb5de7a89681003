//! Opens connections to the proxy, and sends requests over them in either version of HTTP.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use bytes::Bytes;
use h2::client::{Builder, ResponseFuture, SendRequest};
use h2::{Reason, RecvStream};
use hyper::Request;
use tokio::net::TcpSocket;
use tokio::sync::Mutex;
use tokio::time::sleep;
use tokio_rustls::TlsConnector;

use crate::Result;
use crate::exchange::Exchange;
use crate::http::{Body, Connection, SLOW_PAUSE, SMALL_READ};
use crate::transport::{Protocol, Socket};

/// A connector leads to the proxy. The clients that share it share its HTTP/2 connection.
pub struct Connector {
    pub protocol: Protocol,
    address: SocketAddr,
    tls: Option<TlsConnector>,
    http2: Mutex<Option<SendRequest<Bytes>>>,
}

impl Connector {
    pub fn new(address: SocketAddr, protocol: Protocol, tls: Option<TlsConnector>) -> Self {
        Self { protocol, address, tls, http2: Mutex::default() }
    }

    pub(super) async fn open_http1(&self, is_slow: bool) -> io::Result<Connection> {
        let socket = self.open(is_slow).await?;
        Ok(if is_slow { Connection::slow(socket) } else { Connection::new(socket) })
    }

    pub(super) fn http1_head(&self, prefix: &str, exchange: &Exchange) -> String {
        format!(
            "POST {prefix}{PATH} HTTP/1.1\r\nhost: {}\r\naccept: application/json\r\n\
             user-agent: {USER_AGENT}\r\nauthorization: Bearer EMPTY\r\n\
             content-type: application/json\r\ncontent-length: {}\r\nx-request-id: {}\r\n\r\n",
            self.address,
            exchange.prompt.body.len(),
            exchange.id,
        )
    }

    /// Sends the request again only if the proxy says that it has not processed it.
    pub(super) async fn send_http2(
        &self,
        prefix: &str,
        exchange: &Exchange,
        is_slow: bool,
    ) -> Result<(Option<u16>, Incoming)> {
        let request = Request::builder()
            .method("POST")
            .uri(format!("{}://{}{prefix}{PATH}", self.protocol.scheme(), self.address))
            .header("accept", "application/json")
            .header("user-agent", USER_AGENT)
            .header("authorization", "Bearer EMPTY")
            .header("content-type", "application/json")
            .header("content-length", exchange.prompt.body.len())
            .header("x-request-id", exchange.id)
            .body(())?;
        for _ in 0..ATTEMPTS {
            // A slow client's small window needs a connection of its own.
            let own = Mutex::default();
            let slot = if is_slow { &own } else { &self.http2 };
            let Some(response) = self.try_send(slot, &request, exchange, is_slow).await? else {
                continue;
            };
            match response.await {
                Ok(response) => {
                    let status = Some(response.status().as_u16());
                    return Ok((status, Incoming::Http2 { body: response.into_body(), is_slow }));
                }
                Err(error) if was_not_processed(&error) => {}
                Err(error) => return Err(format!("no response: {error}").into()),
            }
        }
        Err(format!("the proxy turned it away {ATTEMPTS} times").into())
    }

    /// Makes the next request open a new HTTP/2 connection. The open streams finish on the old one.
    pub(super) async fn retire_http2(&self) {
        *self.http2.lock().await = None;
    }

    /// Returns `None`, and forgets the connection, if that takes no more streams.
    async fn try_send(
        &self,
        slot: &Mutex<Option<SendRequest<Bytes>>>,
        request: &Request<()>,
        exchange: &Exchange,
        is_slow: bool,
    ) -> Result<Option<ResponseFuture>> {
        let mut slot = slot.lock().await;
        let sender = match slot.take() {
            Some(sender) => sender,
            None => self.open_http2(is_slow).await?,
        };
        let Ok((response, mut upload)) = sender.clone().send_request(request.clone(), false) else {
            return Ok(None);
        };
        *slot = Some(sender);
        upload.send_data(exchange.prompt.body.clone(), true)?;
        Ok(Some(response))
    }

    async fn open_http2(&self, is_slow: bool) -> Result<SendRequest<Bytes>> {
        let (sender, connection) = Builder::new()
            .initial_window_size(if is_slow { SMALL_READ as u32 } else { WINDOW })
            .initial_connection_window_size(WINDOW)
            // A stream of tokens is the flood of small frames that this guards against.
            .data_frame_budget(usize::MAX)
            .handshake(self.open(false).await?)
            .await?;
        // The connection ends with its last stream and sender, and its errors show in them.
        tokio::spawn(connection);
        Ok(sender)
    }

    async fn open(&self, is_slow: bool) -> io::Result<Socket> {
        let socket = TcpSocket::new_v4()?;
        if is_slow {
            // Otherwise the kernel would take the whole answer, and the proxy would never wait.
            socket.set_recv_buffer_size(SMALL_READ as u32)?;
        }
        Socket::client(socket.connect(self.address).await?, self.tls.as_ref()).await
    }
}

fn was_not_processed(error: &h2::Error) -> bool {
    let goodbye = if error.is_go_away() { Reason::NO_ERROR } else { Reason::REFUSED_STREAM };
    error.is_remote() && error.reason() == Some(goodbye)
}

/// The body of a response, as it arrives.
pub(super) enum Incoming {
    Http1 { connection: Connection, body: Body, closes: bool },
    Http2 { body: RecvStream, is_slow: bool },
}

impl Incoming {
    /// The next piece, or `None` at the proper end. Wrong framing is [`ErrorKind::InvalidData`].
    pub async fn piece(&mut self) -> io::Result<Option<Bytes>> {
        match self {
            Self::Http1 { connection, body, .. } => {
                Ok(connection.piece(body).await?.map(Bytes::from))
            }
            Self::Http2 { body, is_slow } => {
                let Some(piece) = body.data().await.transpose().map_err(io_error)? else {
                    return Ok(None);
                };
                if *is_slow {
                    sleep(SLOW_PAUSE.mul_f64(piece.len() as f64 / SMALL_READ as f64)).await;
                }
                body.flow_control().release_capacity(piece.len()).map_err(io_error)?;
                Ok(Some(piece))
            }
        }
    }
}

fn io_error(error: h2::Error) -> io::Error {
    let kind = if error.is_library() { ErrorKind::InvalidData } else { ErrorKind::Other };
    io::Error::new(kind, error)
}

const PATH: &str = "/v1/chat/completions";
const USER_AGENT: &str = "OpenAI/Python 2.8.1";
const ATTEMPTS: u32 = 10;
const WINDOW: u32 = 4 << 20;

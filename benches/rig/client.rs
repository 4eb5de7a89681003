//! A client that checks every answer against what the upstream wrote.

mod connector;

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout};

pub use self::connector::Connector;
use self::connector::Incoming;
use crate::chat::Prompt;
use crate::control::Control;
use crate::exchange::{Exchange, Reply, Stage};
use crate::http::Connection;
use crate::transport::Protocol;
use crate::{Result, TIMEOUT};

/// A client makes one request at a time. It keeps its connection alive between them, until the
/// proxy says `Connection: close` or GOAWAY.
pub struct Client {
    /// Whether its new connections crawl.
    pub is_slow: bool,
    connector: Arc<Connector>,
    control: Arc<Control>,
    /// The start of the path, which chooses the upstream.
    prefix: String,
    idle: Option<Connection>,
}

impl Client {
    pub fn new(connector: Arc<Connector>, control: Arc<Control>) -> Self {
        Self { is_slow: false, connector, control, prefix: String::new(), idle: None }
    }

    pub fn protocol(&self) -> Protocol {
        self.connector.protocol
    }

    pub fn is_stopping(&self) -> bool {
        self.control.is_stopping()
    }

    /// Sends the coming requests to the upstream that speaks `protocol`.
    pub fn route_to(&mut self, protocol: Protocol) {
        self.prefix = format!("/{}", protocol.name());
    }

    /// Makes the next request open a new connection.
    pub async fn hang_up(&mut self) {
        self.idle = None;
        self.connector.retire_http2().await;
    }

    /// Makes one request, and calls `on_token` with each token's delay.
    ///
    /// It is an error if the client sees anything but what the upstream did, or a [`CallEnd`].
    pub async fn call(
        &mut self,
        prompt: Prompt,
        reply: Reply,
        on_token: impl FnMut(Duration),
    ) -> Result<Call> {
        let exchange = self.control.register(prompt, reply);
        let call = self.send_and_check(&exchange, on_token).await;
        self.control.unregister(&exchange);
        self.control.check_for_repeats()?;
        call.map_err(|error| format!("request {} ({reply:?}): {error}", exchange.id).into())
    }

    async fn send_and_check(
        &mut self,
        exchange: &Exchange,
        on_token: impl FnMut(Duration),
    ) -> Result<Call> {
        let began = Instant::now();
        let mut sent = began;
        let response = tokio::select! {
            response = self.send(exchange, &mut sent) => Some(response?),
            () = exchange.until(|transfer| transfer.stage == Stage::Silent),
                if matches!(exchange.reply, Reply::Silence) => None,
        };
        let head_wait = began.elapsed();
        let end = match response {
            Some((status, body)) => self.receive(status, body, exchange, on_token).await?,
            None => CallEnd::Left,
        };
        if end == CallEnd::Left {
            timeout(TIMEOUT, exchange.until(|transfer| transfer.stage == Stage::Released))
                .await
                .map_err(|_| "the upstream's request stayed open after the client had left")?;
        }

        let transfer = exchange.transfer.borrow();
        if transfer.was_request_changed {
            return Err("the request's body was changed on its way".into());
        }
        let end = match (end, transfer.stage, transfer.unread()) {
            (CallEnd::Whole, Stage::Finished, 0)
            | (CallEnd::Broken, Stage::Broken, 0)
            | (CallEnd::Left, Stage::Released, 0)
            | (CallEnd::BadGateway, Stage::NotArrived | Stage::Broken, 0) => end,
            (CallEnd::Broken | CallEnd::Cut, _, _) => CallEnd::Cut,
            (_, stage, unread) => {
                return Err(format!(
                    "the client's end is {end:?} with {unread} bytes missing, the upstream's \
                     {stage:?}"
                )
                .into());
            }
        };
        Ok(Call {
            id: exchange.id,
            end,
            sent,
            head_wait,
            ended: Instant::now(),
            input_tokens: exchange.prompt.tokens,
            output_tokens: transfer.tokens,
            token_span: transfer.token_span,
        })
    }

    /// Returns the response's status and body. It moves `sent` past the time of connecting.
    async fn send(
        &mut self,
        exchange: &Exchange,
        sent: &mut Instant,
    ) -> Result<(Option<u16>, Incoming)> {
        if self.protocol().http2 {
            return Box::pin(self.connector.send_http2(&self.prefix, exchange, self.is_slow)).await;
        }
        let mut connection = match self.idle.take() {
            Some(connection) => connection,
            None => self.connector.open_http1(self.is_slow).await?,
        };
        let head = self.connector.http1_head(&self.prefix, exchange);
        *sent = Instant::now();
        // A proxy without an upstream may answer and close before the upload has ended. Whether a
        // failed write matters shows in the response.
        let _ = connection.send(head.as_bytes(), &exchange.prompt.body).await;
        let head = connection.head().await.map_err(|error| format!("no response: {error}"))?;
        Ok((head.status, Incoming::Http1 { connection, body: head.body, closes: head.closes }))
    }

    async fn receive(
        &mut self,
        status: Option<u16>,
        mut body: Incoming,
        exchange: &Exchange,
        on_token: impl FnMut(Duration),
    ) -> Result<CallEnd> {
        let written = exchange.transfer.borrow().status;
        match (status, written) {
            (Some(502), None) => return Ok(CallEnd::BadGateway),
            (Some(504), _) => return Ok(CallEnd::Cut),
            (Some(read), Some(written)) if read == written => {}
            (read, _) => {
                return Err(format!("status {read:?}, for the upstream's {written:?}").into());
            }
        }

        let end = read_body(&mut body, exchange, on_token).await?;
        if end == CallEnd::Whole
            && let Incoming::Http1 { connection, closes: false, .. } = body
        {
            self.idle = Some(connection);
        }
        Ok(end)
    }
}

async fn read_body(
    body: &mut Incoming,
    exchange: &Exchange,
    mut on_token: impl FnMut(Duration),
) -> Result<CallEnd> {
    loop {
        let piece = match body.piece().await {
            Ok(Some(piece)) => piece,
            Ok(None) => return Ok(CallEnd::Whole),
            Err(error) if error.kind() == ErrorKind::InvalidData => return Err(error.into()),
            Err(_) => return Ok(CallEnd::Broken),
        };
        let mut checked = Ok(());
        exchange.transfer.send_modify(|transfer| checked = transfer.read(&piece, &mut on_token));
        checked?;

        let transfer = exchange.transfer.borrow();
        if transfer.stage == Stage::Silent && transfer.unread() == 0 {
            return Ok(CallEnd::Left);
        }
    }
}

/// A call records what really happened in one request.
pub struct Call {
    pub id: u64,
    pub end: CallEnd,
    /// Just before the head was written, or over HTTP/2 before a connection was sought.
    pub sent: Instant,
    /// The time until the response's head, with that of connecting.
    pub head_wait: Duration,
    pub ended: Instant,
    pub input_tokens: u64,
    pub output_tokens: u64,
    /// When the upstream wrote the first and the last token of a stream.
    pub token_span: Option<(Instant, Instant)>,
}

/// How a request ended, as its client saw it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CallEnd {
    Whole,
    Broken,
    /// The client hung up on a silent upstream.
    Left,
    /// The proxy answered for an upstream that sent no head.
    BadGateway,
    /// The proxy gave up on an upstream that had not failed, with a 504 or by breaking the body.
    Cut,
}

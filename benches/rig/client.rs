//! A client that checks every answer against what the upstream wrote.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use crate::chat::Prompt;
use crate::exchange::{Exchange, Reply, Stage};
use crate::http::{Body, Connection};
use crate::upstream::Script;
use crate::{PATIENCE, Result};

pub struct Client {
    address: SocketAddr,
    script: Arc<Script>,
    idle: Option<Connection>,
}

impl Client {
    pub fn new(address: SocketAddr, script: Arc<Script>) -> Self {
        Self { address, script, idle: None }
    }

    pub fn is_winding_up(&self) -> bool {
        self.script.is_winding_up()
    }

    /// Moves to a slow connection, which lasts until [`Self::hang_up`] or a broken answer.
    pub async fn crawl(&mut self) -> Result<()> {
        self.hang_up();
        self.idle = Some(Connection::open_crawling(self.address).await?);
        Ok(())
    }

    pub fn hang_up(&mut self) {
        self.idle = None;
    }

    /// Makes one request, and calls `on_token` with each token's delay.
    ///
    /// It is an error if the client sees anything but what the upstream did.
    pub async fn call(
        &mut self,
        prompt: Prompt,
        reply: Reply,
        on_token: impl FnMut(Duration),
    ) -> Result<Call> {
        let exchange = self.script.announce(prompt, reply);
        let call = self.converse(&exchange, on_token).await;
        self.script.forget(&exchange);
        call.map_err(|error| format!("request {} ({reply:?}): {error}", exchange.id).into())
    }

    async fn converse(
        &mut self,
        exchange: &Exchange,
        on_token: impl FnMut(Duration),
    ) -> Result<Call> {
        let mut connection = match self.idle.take() {
            Some(connection) => connection,
            None => Connection::open(self.address).await?,
        };
        let head = format!(
            "POST /v1/chat/completions HTTP/1.1\r\nhost: {}\r\naccept: application/json\r\n\
             user-agent: OpenAI/Python 2.8.1\r\nauthorization: Bearer EMPTY\r\n\
             content-type: application/json\r\ncontent-length: {}\r\nx-request-id: {}\r\n\r\n",
            self.address,
            exchange.prompt.body.len(),
            exchange.id,
        );
        let sent = Instant::now();
        // A proxy without an upstream may answer and close before the upload has ended. Whether a
        // failed write matters shows in the response.
        let _ = connection.send(head.as_bytes(), &exchange.prompt.body).await;

        let end = self.receive(connection, exchange, on_token).await?;
        if end == End::Left {
            timeout(PATIENCE, exchange.until(|ledger| ledger.stage == Stage::Released))
                .await
                .map_err(|_| "the upstream's connection stayed open after the client had left")?;
        }

        let ledger = exchange.ledger.borrow();
        if let Some(complaint) = ledger.complaint {
            return Err(complaint.into());
        }
        match (end, ledger.stage, ledger.unread()) {
            (End::Whole, Stage::Finished, 0)
            | (End::Broken, Stage::Broken, 0)
            | (End::Left, Stage::Released, 0)
            | (End::BadGateway, Stage::NotArrived | Stage::Broken, 0) => Ok(Call {
                id: exchange.id,
                end,
                sent,
                ended: Instant::now(),
                input_tokens: exchange.prompt.tokens,
                output_tokens: ledger.tokens,
                token_span: ledger.token_span,
            }),
            (_, stage, unread) => Err(format!(
                "the client's end is {end:?} with {unread} bytes missing, the upstream's {stage:?}"
            )
            .into()),
        }
    }

    async fn receive(
        &mut self,
        mut connection: Connection,
        exchange: &Exchange,
        on_token: impl FnMut(Duration),
    ) -> Result<End> {
        let head = tokio::select! {
            head = connection.head() => head?,
            () = exchange.until(|ledger| ledger.stage == Stage::Silent),
                if matches!(exchange.reply, Reply::Silence) => return Ok(End::Left),
        };
        let written = exchange.ledger.borrow().status;
        match (head.status, written) {
            (Some(502), None) => return Ok(End::BadGateway),
            (Some(read), Some(written)) if read == written => {}
            (read, _) => {
                return Err(format!("status {read:?}, for the upstream's {written:?}").into());
            }
        }

        let end = read_body(&mut connection, head.body, exchange, on_token).await?;
        if end == End::Whole && !head.closes {
            self.idle = Some(connection);
        }
        Ok(end)
    }
}

async fn read_body(
    connection: &mut Connection,
    mut body: Body,
    exchange: &Exchange,
    mut on_token: impl FnMut(Duration),
) -> Result<End> {
    loop {
        let piece = match connection.piece(&mut body).await {
            Ok(Some(piece)) => piece,
            Ok(None) => return Ok(End::Whole),
            Err(error) if error.kind() == ErrorKind::InvalidData => return Err(error.into()),
            Err(_) => return Ok(End::Broken),
        };
        let mut checked = Ok(());
        exchange.ledger.send_modify(|ledger| checked = ledger.read(&piece, &mut on_token));
        checked?;

        let ledger = exchange.ledger.borrow();
        if ledger.stage == Stage::Silent && ledger.unread() == 0 {
            return Ok(End::Left);
        }
    }
}

/// What truly happened in one request.
pub struct Call {
    pub id: u64,
    pub end: End,
    /// Just before the head was written.
    pub sent: Instant,
    pub ended: Instant,
    pub input_tokens: u64,
    pub output_tokens: u64,
    /// When the upstream wrote the first and the last token of a stream.
    pub token_span: Option<(Instant, Instant)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum End {
    Whole,
    Broken,
    /// The client hung up on a silent upstream.
    Left,
    /// The proxy answered for an upstream that sent no head.
    BadGateway,
}

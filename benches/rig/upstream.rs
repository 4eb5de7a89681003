//! The mock inference server. It does what each request's [`Exchange`] says.

use std::collections::HashMap;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::sync::{Notify, watch};
use tokio::task::{JoinSet, yield_now};
use tokio::time::{sleep, sleep_until};

use crate::chat::{Answer, DONE, Delivery, Prompt};
use crate::exchange::{Ending, Exchange, Reply, Stage, Stream};
use crate::http::{Connection, Port};

pub struct Upstream {
    port: Port,
    script: Arc<Script>,
    /// At most one task. It is in a set so that it ends with this value.
    acceptor: JoinSet<()>,
}

impl Upstream {
    pub fn start() -> io::Result<Self> {
        let mut upstream =
            Self { port: Port::reserve()?, script: Arc::default(), acceptor: JoinSet::new() };
        upstream.listen()?;
        Ok(upstream)
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address
    }

    pub fn script(&self) -> Arc<Script> {
        self.script.clone()
    }

    /// Closes the idle connections and the streams between two tokens, and refuses new connections
    /// for `outage`.
    pub async fn restart(&mut self, outage: Duration) -> io::Result<()> {
        self.acceptor.shutdown().await;
        self.script.crash.notify_waiters();
        sleep(outage).await;
        self.listen()
    }

    fn listen(&mut self) -> io::Result<()> {
        self.acceptor.spawn(accept(self.port.listen()?, self.script()));
        Ok(())
    }
}

/// What the clients tell the upstream, beside the wire.
#[derive(Default)]
pub struct Script {
    exchanges: Mutex<HashMap<u64, Arc<Exchange>>>,
    next_id: AtomicU64,
    winding_up: AtomicBool,
    crash: Notify,
    turn: tokio::sync::Mutex<()>,
}

impl Script {
    pub fn announce(&self, prompt: Prompt, reply: Reply) -> Arc<Exchange> {
        let id = self.next_id.fetch_add(1, Relaxed);
        let exchange = Arc::new(Exchange { id, prompt, reply, ledger: watch::Sender::default() });
        self.exchanges().insert(id, exchange.clone());
        exchange
    }

    pub fn forget(&self, exchange: &Exchange) {
        self.exchanges().remove(&exchange.id);
    }

    /// While this is set, each stream's next token is its last, and clients start no new request.
    pub fn set_winding_up(&self, winding_up: bool) {
        self.winding_up.store(winding_up, Relaxed);
    }

    pub fn is_winding_up(&self) -> bool {
        self.winding_up.load(Relaxed)
    }

    /// Lets the clients read between any two tokens. The timer wakes a millisecond's streams at
    /// once; if they all wrote first, a chunk's delay would be mostly the rig's own queue.
    async fn take_turn(&self) {
        let _turn = self.turn.lock().await;
        yield_now().await;
    }

    fn exchanges(&self) -> MutexGuard<'_, HashMap<u64, Arc<Exchange>>> {
        self.exchanges.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn accept(listener: TcpListener, script: Arc<Script>) {
    loop {
        match listener.accept().await.and_then(|(stream, _)| Connection::new(stream)) {
            // A connection's errors need no report here: its client finds the ledger unsettled.
            Ok(connection) => drop(tokio::spawn(serve(connection, script.clone()))),
            Err(error) => {
                eprintln!("the upstream cannot accept: {error}");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn serve(mut connection: Connection, script: Arc<Script>) -> io::Result<()> {
    loop {
        let mut head = tokio::select! {
            head = connection.head() => head?,
            () = script.crash.notified() => return Ok(()),
        };
        let exchange = head.request_id.and_then(|id| script.exchanges().get(&id).cloned());
        let exchange = exchange.ok_or(io::ErrorKind::NotFound)?;

        let mut expected = Some(&exchange.prompt.body[..]);
        while let Some(piece) = connection.piece(&mut head.body).await? {
            expected = expected.and_then(|rest| rest.strip_prefix(&piece[..]));
        }
        exchange.ledger.send_modify(|ledger| {
            if ledger.stage != Stage::NotArrived {
                ledger.complaint = Some("the request reached the upstream twice");
            } else if expected != Some(&[]) {
                ledger.complaint = Some("the request's body was changed on its way");
            }
            ledger.stage = Stage::Answering;
        });

        let answer = Answer::new(exchange.id, &exchange.prompt);
        let response =
            Response { connection: &mut connection, script: &script, exchange: &exchange, answer };
        let stage = response.send().await?;
        exchange.enter(stage);
        if stage != Stage::Finished {
            return Ok(());
        }
    }
}

struct Response<'a> {
    connection: &'a mut Connection,
    script: &'a Script,
    exchange: &'a Exchange,
    answer: Answer,
}

impl Response<'_> {
    /// Returns the stage in which the exchange ends.
    async fn send(mut self) -> io::Result<Stage> {
        match self.exchange.reply {
            Reply::Stream(stream) => self.stream(stream).await,
            Reply::Whole { tokens } => {
                self.exchange.ledger.send_modify(|ledger| ledger.tokens = tokens);
                let body = self.answer.whole(tokens);
                self.whole(200, body.as_bytes()).await
            }
            Reply::Overloaded => self.whole(503, br#"{"error":{"message":"busy"}}"#).await,
            Reply::Noise => {
                let body = self.answer.noise();
                self.whole(200, &body).await
            }
            Reply::Babble => {
                self.connection.send(&self.answer.noise(), b"\r\n\r\n").await?;
                Ok(Stage::Broken)
            }
            Reply::Silence => Ok(self.fall_silent().await),
        }
    }

    async fn whole(&mut self, status: u16, body: &[u8]) -> io::Result<Stage> {
        let reason = if status == 200 { "OK" } else { "Service Unavailable" };
        let head = format!(
            "HTTP/1.1 {status} {reason}\r\n{COMMON_HEADERS}content-type: application/json\r\n\
             content-length: {}\r\n\r\n",
            body.len()
        );
        self.exchange.ledger.send_modify(|ledger| {
            ledger.status = Some(status);
            ledger.write(body);
        });
        self.connection.send(head.as_bytes(), body).await?;
        Ok(Stage::Finished)
    }

    async fn stream(&mut self, stream: Stream) -> io::Result<Stage> {
        let head = format!(
            "HTTP/1.1 200 OK\r\n{COMMON_HEADERS}content-type: text/event-stream; charset=utf-8\r\n\
             transfer-encoding: chunked\r\n\r\n"
        );
        self.exchange.ledger.send_modify(|ledger| ledger.status = Some(200));
        self.connection.send(head.as_bytes(), &[]).await?;
        self.event(&self.answer.role()).await?;

        // A late token does not put off the next, so the rate is the same for every subject.
        let mut due = stream.first_token;
        for _ in 0..stream.tokens {
            tokio::select! {
                () = sleep_until(due) => due += stream.gap,
                () = self.script.crash.notified() => return Ok(Stage::Broken),
            }
            self.script.take_turn().await;
            let token = self.answer.token();
            let chunk = self.chunk(&token)?;
            self.exchange.ledger.send_modify(|ledger| ledger.stamp_token());
            self.connection.send(&chunk, &[]).await?;
            if self.script.is_winding_up() {
                break;
            }
        }
        self.end(stream.ending).await
    }

    async fn end(&mut self, ending: Ending) -> io::Result<Stage> {
        match ending {
            Ending::Finish => {}
            Ending::FinishAfterNoise => {
                let noise = [b"data: ", &self.answer.noise()[..], b"\n\n"].concat();
                self.event(&noise).await?;
            }
            Ending::Close => return Ok(Stage::Broken),
            Ending::Reset => {
                // A reset may overtake data, which would leave open what the client must have read.
                self.exchange.until(|ledger| ledger.unread() == 0).await;
                self.connection.reset_on_drop()?;
                return Ok(Stage::Broken);
            }
            Ending::Silence => return Ok(self.fall_silent().await),
        }

        self.event(&self.answer.finish()).await?;
        if self.exchange.prompt.delivery == Delivery::StreamWithUsage {
            let tokens = self.exchange.ledger.borrow().tokens;
            self.event(&self.answer.usage(tokens)).await?;
        }
        self.connection.send(&self.chunk(DONE)?, b"0\r\n\r\n").await?;
        Ok(Stage::Finished)
    }

    async fn fall_silent(&mut self) -> Stage {
        self.exchange.enter(Stage::Silent);
        self.connection.closed().await;
        Stage::Released
    }

    async fn event(&mut self, event: &[u8]) -> io::Result<()> {
        self.connection.send(&self.chunk(event)?, &[]).await
    }

    /// Enters `event` in the ledger and frames it for the wire.
    fn chunk(&self, event: &[u8]) -> io::Result<Vec<u8>> {
        self.exchange.ledger.send_modify(|ledger| ledger.write(event));
        let mut chunk = Vec::with_capacity(event.len() + 8);
        write!(chunk, "{:x}\r\n", event.len())?;
        chunk.extend(event);
        chunk.extend(b"\r\n");
        Ok(chunk)
    }
}

const COMMON_HEADERS: &str = "date: Thu, 01 Jan 2026 00:00:00 GMT\r\nserver: uvicorn\r\n";

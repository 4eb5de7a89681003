//! The answer to one request, whichever version of HTTP carries it.

use tokio::time::sleep_until;

use crate::Result;
use crate::chat::{Answer, DONE, Delivery};
use crate::control::Control;
use crate::exchange::{Exchange, Reply, Stage, Stream, StreamEnd};

/// A responder frames one response in its version of HTTP.
pub(super) trait Responder {
    /// Whether a response can be broken off by an orderly close, which overtakes no data.
    const CAN_CLOSE: bool;

    async fn whole(&mut self, status: u16, body: &[u8]) -> Result<()>;

    async fn begin_stream(&mut self) -> Result<()>;

    async fn event(&mut self, event: &[u8], is_last: bool) -> Result<()>;

    /// Sends something other than a head.
    async fn fail(&mut self, garbage: &[u8]) -> Result<()>;

    fn reset(&mut self) -> Result<()>;

    /// Returns once the peer has given the request up.
    async fn released(&mut self);
}

/// A response writes what its exchange asks for, and notes each byte in the exchange's transfer.
pub(super) struct Response<'a, R> {
    responder: &'a mut R,
    control: &'a Control,
    exchange: &'a Exchange,
    answer: Answer,
}

impl<'a, R: Responder> Response<'a, R> {
    pub fn new(responder: &'a mut R, control: &'a Control, exchange: &'a Exchange) -> Self {
        Self { responder, control, exchange, answer: Answer::new(exchange.id, &exchange.prompt) }
    }

    /// Answers a request whose body has been read, and returns whether the answer was finished.
    pub async fn run(self, is_body_intact: bool) -> Result<bool> {
        let exchange = self.exchange;
        exchange.transfer.send_modify(|transfer| {
            transfer.was_request_changed = !is_body_intact;
            transfer.stage = Stage::Answering;
        });
        let stage = self.send().await?;
        exchange.enter(stage);
        Ok(stage == Stage::Finished)
    }

    /// Returns the stage in which the exchange ends.
    async fn send(mut self) -> Result<Stage> {
        match self.exchange.reply {
            Reply::Stream(stream) => self.stream(stream).await,
            Reply::Whole { tokens } => self.completion(tokens).await,
            Reply::Late(due) => {
                sleep_until(due).await;
                self.completion(1).await
            }
            Reply::Overloaded => self.whole(503, br#"{"error":{"message":"busy"}}"#).await,
            Reply::Garbage => {
                let body = self.answer.garbage();
                self.whole(200, &body).await
            }
            Reply::NotHttp => {
                self.responder.fail(&self.answer.garbage()).await?;
                Ok(Stage::Broken)
            }
            Reply::Silence => Ok(self.stay_silent().await),
        }
    }

    async fn completion(&mut self, tokens: u64) -> Result<Stage> {
        self.exchange.transfer.send_modify(|transfer| transfer.tokens = tokens);
        let body = self.answer.whole(tokens);
        self.whole(200, body.as_bytes()).await
    }

    async fn whole(&mut self, status: u16, body: &[u8]) -> Result<Stage> {
        self.exchange.transfer.send_modify(|transfer| {
            transfer.status = Some(status);
            transfer.write(body);
        });
        self.responder.whole(status, body).await?;
        Ok(Stage::Finished)
    }

    async fn stream(&mut self, stream: Stream) -> Result<Stage> {
        self.exchange.transfer.send_modify(|transfer| transfer.status = Some(200));
        self.responder.begin_stream().await?;
        self.event(&self.answer.role()).await?;

        // A late token does not delay the next, so the rate is the same for every proxy.
        let mut due = stream.first_token;
        for _ in 0..stream.tokens {
            tokio::select! {
                () = sleep_until(due) => due += stream.gap,
                () = self.control.crash.notified() => return self.break_off(false).await,
            }
            self.control.take_turn().await;
            let token = self.answer.token();
            self.exchange.transfer.send_modify(|transfer| {
                transfer.write(&token);
                transfer.mark_token();
            });
            self.responder.event(&token, false).await?;
            if self.control.is_stopping() {
                break;
            }
        }
        self.end(stream.ending).await
    }

    async fn end(&mut self, ending: StreamEnd) -> Result<Stage> {
        match ending {
            StreamEnd::Finish => {}
            StreamEnd::FinishAfterGarbage => {
                let garbage = [b"data: ", &self.answer.garbage()[..], b"\n\n"].concat();
                self.event(&garbage).await?;
            }
            StreamEnd::Close => return self.break_off(false).await,
            StreamEnd::Reset => return self.break_off(true).await,
            StreamEnd::Silence => return Ok(self.stay_silent().await),
        }

        self.event(&self.answer.finish()).await?;
        if self.exchange.prompt.delivery == Delivery::StreamWithUsage {
            let tokens = self.exchange.transfer.borrow().tokens;
            self.event(&self.answer.usage(tokens)).await?;
        }
        self.exchange.transfer.send_modify(|transfer| transfer.write(DONE));
        self.responder.event(DONE, true).await?;
        Ok(Stage::Finished)
    }

    async fn break_off(&mut self, by_reset: bool) -> Result<Stage> {
        if by_reset || !R::CAN_CLOSE {
            // A reset may overtake data, which would leave open what the client must have read.
            self.exchange.until(|transfer| transfer.unread() == 0).await;
            self.responder.reset()?;
        }
        Ok(Stage::Broken)
    }

    async fn stay_silent(&mut self) -> Stage {
        self.exchange.enter(Stage::Silent);
        self.responder.released().await;
        Stage::Released
    }

    async fn event(&mut self, event: &[u8]) -> Result<()> {
        self.exchange.transfer.send_modify(|transfer| transfer.write(event));
        self.responder.event(event, false).await
    }
}

pub(super) const DATE: &str = "Thu, 01 Jan 2026 00:00:00 GMT";
pub(super) const EVENT_STREAM: &str = "text/event-stream; charset=utf-8";

//! One request and its answer, as the client and the upstream both know it.
//!
//! The two run in one process and share a [`Transfer`] in memory. The upstream adds what it writes
//! and when, and the client removes what it reads. So every byte is checked and every token is
//! timed on one clock, while the wire carries nothing that a real server would not send.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use crate::Result;
use crate::chat::Prompt;

/// An exchange is one request, with the reply that it is to get and the progress of that reply.
pub struct Exchange {
    /// Sent as `x-request-id`.
    pub id: u64,
    pub prompt: Prompt,
    pub reply: Reply,
    pub transfer: watch::Sender<Transfer>,
}

impl Exchange {
    pub async fn until(&self, reached: impl FnMut(&Transfer) -> bool) {
        // This fails only without a sender, and `self` is one.
        let _ = self.transfer.subscribe().wait_for(reached).await;
    }

    pub fn enter(&self, stage: Stage) {
        self.transfer.send_modify(|transfer| transfer.stage = stage);
    }
}

/// A reply says how the upstream is to answer a request.
#[derive(Clone, Copy, Debug)]
pub enum Reply {
    Whole {
        tokens: u64,
    },
    /// A whole answer of one token, of which nothing is sent before this time.
    Late(Instant),
    Stream(Stream),
    /// 503.
    Overloaded,
    /// 200, with a body that is no answer.
    Garbage,
    /// Bytes that are not HTTP, or over HTTP/2 a reset in place of a head.
    NotHttp,
    /// Nothing, until the client leaves.
    Silence,
}

/// A streamed answer: when its tokens are due, and how it ends.
#[derive(Clone, Copy, Debug)]
pub struct Stream {
    pub first_token: Instant,
    pub gap: Duration,
    pub tokens: u64,
    pub ending: StreamEnd,
}

/// What follows a stream's last token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StreamEnd {
    Finish,
    /// An event of garbage, and then the proper end.
    FinishAfterGarbage,
    Close,
    Reset,
    /// Nothing, until the client leaves.
    Silence,
}

/// A transfer tracks what the upstream has written and the client has not yet read.
#[derive(Default)]
pub struct Transfer {
    pub stage: Stage,
    /// The status that the upstream sent, if it sent any.
    pub status: Option<u16>,
    pub tokens: u64,
    /// When the first and the latest token were written.
    pub token_span: Option<(Instant, Instant)>,
    /// Whether the upstream read another body than the client sent.
    pub was_request_changed: bool,
    /// How often the upstream has answered with REFUSED_STREAM.
    pub refusals: u64,
    unread: VecDeque<u8>,
    read: usize,
    /// For each token on its way: where in the body it ends, and when it was written.
    token_marks: VecDeque<(usize, Instant)>,
}

impl Transfer {
    pub fn write(&mut self, bytes: &[u8]) {
        self.unread.extend(bytes);
    }

    /// Notes that the bytes written last were a token, and that it leaves now.
    pub fn mark_token(&mut self) {
        let now = Instant::now();
        self.tokens += 1;
        let first = self.token_span.map_or(now, |(first, _)| first);
        self.token_span = Some((first, now));
        self.token_marks.push_back((self.read + self.unread.len(), now));
    }

    /// Checks and removes `bytes`, and calls `on_token` with the delay of each token that they
    /// complete.
    pub fn read(&mut self, bytes: &[u8], mut on_token: impl FnMut(Duration)) -> Result<()> {
        let now = Instant::now();
        if !self.unread.iter().take(bytes.len()).eq(bytes) {
            return Err(
                format!("the body differs from the upstream's after byte {}", self.read).into()
            );
        }
        self.unread.drain(..bytes.len());
        self.read += bytes.len();
        while let Some((_, written)) = self.token_marks.pop_front_if(|(end, _)| *end <= self.read) {
            on_token(now - written);
        }
        Ok(())
    }

    pub fn unread(&self) -> usize {
        self.unread.len()
    }
}

/// A stage says how far the upstream has come with an exchange.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Stage {
    #[default]
    NotArrived,
    Answering,
    /// It has written the body's proper end.
    Finished,
    /// It broke the connection on purpose.
    Broken,
    /// It will write no more, and waits for the connection to close.
    Silent,
    /// The connection closed while it was silent.
    Released,
}

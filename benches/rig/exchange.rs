//! One request and its answer, as the client and the upstream both know it.
//!
//! The two live in one process and share a ledger beside the wire. The upstream enters what it
//! writes and when; the client strikes out what it reads. So every byte is checked and every token
//! timed on one clock, while the wire carries nothing that a real server would not send.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use crate::Result;
use crate::chat::Prompt;

pub struct Exchange {
    /// Sent as `x-request-id`.
    pub id: u64,
    pub prompt: Prompt,
    pub reply: Reply,
    pub ledger: watch::Sender<Ledger>,
}

impl Exchange {
    pub async fn until(&self, reached: impl FnMut(&Ledger) -> bool) {
        // This fails only without a sender, and `self` is one.
        let _ = self.ledger.subscribe().wait_for(reached).await;
    }

    pub fn enter(&self, stage: Stage) {
        self.ledger.send_modify(|ledger| ledger.stage = stage);
    }
}

/// What the upstream is to do.
#[derive(Clone, Copy, Debug)]
pub enum Reply {
    Whole {
        tokens: u64,
    },
    Stream(Stream),
    /// 503.
    Overloaded,
    /// 200, with a body that is no answer.
    Noise,
    /// Bytes that are not HTTP.
    Babble,
    /// Nothing, until the client leaves.
    Silence,
}

#[derive(Clone, Copy, Debug)]
pub struct Stream {
    pub first_token: Instant,
    pub gap: Duration,
    pub tokens: u64,
    pub ending: Ending,
}

/// What follows a stream's last token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Finish,
    /// An event of garbage, and then the proper end.
    FinishAfterNoise,
    Close,
    Reset,
    /// Nothing, until the client leaves.
    Silence,
}

#[derive(Default)]
pub struct Ledger {
    pub stage: Stage,
    /// The status that the upstream sent, if it sent any.
    pub status: Option<u16>,
    pub tokens: u64,
    /// When the first and the latest token were written.
    pub token_span: Option<(Instant, Instant)>,
    /// What the upstream found wrong with the request.
    pub complaint: Option<&'static str>,
    unread: VecDeque<u8>,
    read: usize,
    /// For each token on its way: where in the body it ends, and when it was written.
    stamps: VecDeque<(usize, Instant)>,
}

impl Ledger {
    pub fn write(&mut self, bytes: &[u8]) {
        self.unread.extend(bytes);
    }

    /// Notes that the bytes written last were a token, and that it leaves now.
    pub fn stamp_token(&mut self) {
        let now = Instant::now();
        self.tokens += 1;
        self.token_span.get_or_insert((now, now)).1 = now;
        self.stamps.push_back((self.read + self.unread.len(), now));
    }

    /// Strikes out `bytes`, and tells how long each token that they complete was on its way.
    pub fn read(&mut self, bytes: &[u8], mut on_token: impl FnMut(Duration)) -> Result<()> {
        let now = Instant::now();
        if !self.unread.iter().take(bytes.len()).eq(bytes) {
            return Err(
                format!("the body differs from the upstream's after byte {}", self.read).into()
            );
        }
        self.unread.drain(..bytes.len());
        self.read += bytes.len();
        while let Some((_, written)) = self.stamps.pop_front_if(|(end, _)| *end <= self.read) {
            on_token(now - written);
        }
        Ok(())
    }

    pub fn unread(&self) -> usize {
        self.unread.len()
    }
}

/// How far the upstream has come.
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

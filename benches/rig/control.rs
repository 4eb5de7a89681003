//! The state through which the clients and the soak tell the upstream what to do.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::{Notify, watch};
use tokio::task::yield_now;
use tokio::time::Instant;

use crate::Result;
use crate::chat::Prompt;
use crate::exchange::{Exchange, Reply};

/// The clients tell the upstream what to do through this shared state, not over the wire.
#[derive(Default)]
pub struct Control {
    /// Wakes every idle connection and every stream between two tokens, which then end.
    pub crash: Notify,
    requests: Mutex<Requests>,
    http2: Mutex<Http2Faults>,
    stopping: AtomicBool,
    skips_turns: AtomicBool,
    turn: tokio::sync::Mutex<()>,
}

impl Control {
    pub fn register(&self, prompt: Prompt, reply: Reply) -> Arc<Exchange> {
        let mut requests = self.requests();
        let id = requests.admitted.len() as u64;
        let exchange = Arc::new(Exchange { id, prompt, reply, transfer: watch::Sender::default() });
        requests.admitted.push(false);
        requests.open.insert(id, exchange.clone());
        exchange
    }

    pub fn unregister(&self, exchange: &Exchange) {
        self.requests().open.remove(&exchange.id);
    }

    /// The exchange with this id, unless its client has given it up.
    pub fn find(&self, id: u64) -> Option<Arc<Exchange>> {
        self.requests().open.get(&id).cloned()
    }

    /// Like [`Self::find`], for a request that the upstream now processes. That may happen once.
    pub fn admit(&self, id: u64) -> Option<Arc<Exchange>> {
        let mut requests = self.requests();
        if *requests.admitted.get(id as usize)? {
            requests.repeated = Some(id);
            return None;
        }
        requests.admitted[id as usize] = true;
        requests.open.get(&id).cloned()
    }

    /// An error if any request was admitted twice, even long after its client had an answer.
    pub fn check_for_repeats(&self) -> Result<()> {
        match self.requests().repeated {
            Some(id) => Err(format!("request {id} reached the upstream twice").into()),
            None => Ok(()),
        }
    }

    /// While this is set, each stream's next token is its last, and clients start no new request.
    pub fn set_stopping(&self, stopping: bool) {
        self.stopping.store(stopping, Relaxed);
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Relaxed)
    }

    /// Lets the clients read between any two tokens. The timer wakes a millisecond's streams at
    /// once; if they all wrote first, a chunk's delay would be mostly the rig's own queue.
    pub async fn take_turn(&self) {
        if !self.skips_turns.load(Relaxed) {
            let _turn = self.turn.lock().await;
            yield_now().await;
        }
    }

    /// Writes each token when it is due. On a busy machine, taking turns makes tokens late.
    pub fn skip_turns(&self) {
        self.skips_turns.store(true, Relaxed);
    }

    pub fn http2(&self) -> MutexGuard<'_, Http2Faults> {
        self.http2.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn requests(&self) -> MutexGuard<'_, Requests> {
        self.requests.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Default)]
struct Requests {
    open: HashMap<u64, Arc<Exchange>>,
    /// For each id, whether the upstream has begun to process it.
    admitted: Vec<bool>,
    repeated: Option<u64>,
}

/// The ways in which the HTTP/2 upstreams turn requests away, and how often they have.
#[derive(Default)]
pub struct Http2Faults {
    /// The most streams on each connection that opens from now on.
    pub stream_limit: Option<u32>,
    /// Whether some requests get REFUSED_STREAM before they are served.
    pub refuses: bool,
    pub refusals: u64,
    /// The connection that gets the next request sends this.
    pub next_goaway: Option<Goaway>,
    pub goaways: Vec<Instant>,
}

/// A way for an HTTP/2 server to retire a connection. Open streams finish in both.
#[derive(Clone, Copy)]
pub enum Goaway {
    /// A warning comes first, and requests that are on their way are still served.
    Graceful,
    /// One GOAWAY leaves the newest request, and all after it, unprocessed.
    Sudden,
}

/// The largest body that the tap promises to send again, if an upstream has turned it away.
pub const RESEND_LIMIT: usize = 64 * 1024;

//! Takes file descriptors back from idle connections when the process has none left.
//!
//! Descriptors belong to the whole process, so this reaches the pools of all threads.

use std::io;
use std::sync::{Mutex, PoisonError};

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;

use crate::net::is_out_of_descriptors;

/// Asks a pool to close its idle connections. It then answers whether it had any.
pub(super) type CloseRequest = oneshot::Sender<bool>;

/// Each pool's queue. It holds at most one request for each listener or new connection.
static POOLS: Mutex<Vec<UnboundedSender<CloseRequest>>> = Mutex::new(Vec::new());

pub(super) fn close_requests() -> UnboundedReceiver<CloseRequest> {
    let (sender, receiver) = unbounded_channel();
    let mut pools = POOLS.lock().unwrap_or_else(PoisonError::into_inner);
    pools.retain(|pool| !pool.is_closed());
    pools.push(sender);
    receiver
}

/// Closes the idle upstream connections of every thread, and returns whether there were any.
pub async fn close_idle_connections() -> bool {
    let mut answers = Vec::new();
    for pool in POOLS.lock().unwrap_or_else(PoisonError::into_inner).iter() {
        let (request, answer) = oneshot::channel();
        _ = pool.send(request);
        answers.push(answer);
    }
    let mut closed_any = false;
    for answer in answers {
        closed_any |= answer.await.unwrap_or(false);
    }
    closed_any
}

/// Runs `attempt` again for as long as it lacks a descriptor that an idle connection may hold.
pub(super) async fn with_descriptor<T, F>(attempt: impl Fn() -> F) -> io::Result<T>
where
    F: Future<Output = io::Result<T>>,
{
    loop {
        match attempt().await {
            Err(error) if is_out_of_descriptors(&error) => {}
            result => return result,
        }
        if !close_idle_connections().await {
            // Another request may have had them closed a moment ago.
            return attempt().await;
        }
    }
}

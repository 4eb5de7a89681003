//! Opens a TCP connection to a host by its name.

use std::fs::File;
use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::time::{Duration, Instant};

use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio::task::{JoinHandle, spawn_blocking};

use super::descriptors::with_descriptor;
use super::error::Failure;
use crate::base::pause;
use crate::meter::record::Cause;
use crate::net::{self, is_out_of_descriptors};

/// Connects to one host and port. All traffic threads share it, and so share its lookups.
pub(super) struct Dialer {
    host: String,
    port: u16,
    lookup: Mutex<Lookup>,
}

/// Only one lookup runs at a time, however many requests wait for it or give up on it.
#[derive(Default)]
struct Lookup {
    running: Option<JoinHandle<Answer>>,
    /// A failure is kept too. Otherwise each waiting request would run its own lookup in turn.
    latest: Option<Answer>,
}

struct Answer {
    addresses: io::Result<Vec<SocketAddr>>,
    /// When the resolver gave it, which may be long before a request comes to collect it.
    at: Instant,
}

impl Dialer {
    pub(super) fn new(host: &str, port: u16) -> Self {
        Self { host: host.into(), port, lookup: Mutex::default() }
    }

    /// Tries the host's addresses in order. Each but the last gets an equal share of `limit`, so
    /// that a dead address does not hide a live one.
    pub(super) async fn dial(&self, limit: Duration) -> Result<TcpStream, Failure> {
        let addresses = with_descriptor(|| self.resolve())
            .await
            .map_err(|error| Failure::new(Cause::DnsFailed, error))?;
        let Some((&last, others)) = addresses.split_last() else {
            return Err(Failure::new(Cause::ConnectFailed, "the name has no address"));
        };
        let share = limit / addresses.len() as u32;
        for &address in others {
            if let Some(Ok(tcp)) = pause::timeout(share, connect(address)).await {
                return Ok(tcp);
            }
        }
        connect(last).await.map_err(|error| Failure::new(Cause::ConnectFailed, error))
    }

    async fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        if let Ok(ip) = self.host.parse::<IpAddr>() {
            return Ok(vec![(ip, self.port).into()]);
        }
        let mut lookup = self.lookup.lock().await;
        loop {
            if let Some(Answer { addresses, at }) = &lookup.latest
                && at.elapsed() < LOOKUP_LIFETIME
            {
                return match addresses {
                    Ok(addresses) => Ok(addresses.clone()),
                    Err(error) => Err(io::Error::other(error.to_string())),
                };
            }
            let name = (self.host.clone(), self.port);
            let running = lookup.running.get_or_insert_with(|| spawn_blocking(|| look_up(name)));
            let joined = running.await;
            lookup.running = None;
            match joined? {
                // This says nothing about the name, so it is not kept.
                Answer { addresses: Err(error), .. } if is_out_of_descriptors(&error) => {
                    return Err(error);
                }
                answer => lookup.latest = Some(answer),
            }
        }
    }
}

async fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    with_descriptor(|| net::connect(address)).await
}

fn look_up(name: (String, u16)) -> Answer {
    let addresses = match name.to_socket_addrs() {
        Ok(addresses) => Ok(addresses.take(MAX_ADDRESSES).collect()),
        // A resolver that lacks a descriptor may only say that the name is unknown.
        Err(error) => Err(File::open("/").err().filter(is_out_of_descriptors).unwrap_or(error)),
    };
    Answer { addresses, at: Instant::now() }
}

const MAX_ADDRESSES: usize = 8;
/// This is long enough to serve a burst of new connections with one lookup.
const LOOKUP_LIFETIME: Duration = Duration::from_secs(1);

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_old_answer_that_nobody_collected_is_not_used() {
        let dialer = Dialer::new("localhost", 80);
        let at = Instant::now() - LOOKUP_LIFETIME;
        let old = Answer { addresses: Err(io::Error::other("the resolver was down")), at };
        dialer.lookup.lock().await.running = Some(spawn_blocking(|| old));
        assert!(dialer.resolve().await.unwrap()[0].ip().is_loopback());
    }
}

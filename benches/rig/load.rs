//! Well-behaved clients, each making one request after another.

use std::mem;
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use fastrand::Rng;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

use crate::chat::{Delivery, MODEL, Prompt};
use crate::client::{Call, CallEnd, Client};
use crate::exchange::{Reply, Stream, StreamEnd};
use crate::{Result, TIMEOUT, wait_until};

/// A workload describes the clients of a load and their requests.
#[derive(Clone)]
pub struct Workload {
    pub clients: u32,
    /// The clients start one by one over this time.
    pub ramp: Duration,
    pub prompt_bytes: usize,
    pub delivery: Delivery,
    pub tokens: RangeInclusive<u64>,
    pub gap: Duration,
}

impl Workload {
    /// Streams of 50 tokens a second, after 2 KB prompts, that last until the load is stopped.
    pub fn streams(clients: u32) -> Self {
        Self {
            clients,
            ramp: Duration::from_millis(500),
            prompt_bytes: 2_000,
            delivery: Delivery::StreamWithUsage,
            tokens: ENDLESS..=ENDLESS,
            gap: Duration::from_millis(20),
        }
    }

    /// Slow streams, for measuring what it takes to hold them open.
    pub fn held_streams(clients: u32, prompt_bytes: usize) -> Self {
        Self {
            ramp: Duration::from_millis(1500),
            prompt_bytes,
            gap: Duration::from_millis(500),
            ..Self::streams(clients)
        }
    }

    /// Slow streams that all open within a second.
    pub fn burst(clients: u32) -> Self {
        Self { ramp: Duration::from_secs(1), gap: Duration::from_secs(1), ..Self::streams(clients) }
    }

    /// Unstreamed requests that are answered at once.
    pub fn requests(clients: u32, prompt_bytes: usize) -> Self {
        Self {
            ramp: Duration::from_millis(100),
            prompt_bytes,
            delivery: Delivery::Whole,
            tokens: 16..=16,
            ..Self::streams(clients)
        }
    }

    /// Clients that each make one unstreamed request, over four seconds.
    pub fn crowd(clients: u32, prompt_bytes: usize) -> Self {
        Self { ramp: Duration::from_secs(4), ..Self::requests(clients, prompt_bytes) }
    }

    /// As many different prompts as fit in 2 MB, so that no cache in the proxy has seen them all.
    fn prompts(&self) -> Arc<[Prompt]> {
        let mut rng = Rng::with_seed(0);
        (0..(2_000_000 / self.prompt_bytes).max(1))
            .map(|_| Prompt::new(self.prompt_bytes, MODEL, self.delivery, &mut rng))
            .collect()
    }
}

/// A workload that is running.
pub struct Load {
    clients: JoinSet<Result<Vec<Call>>>,
    progress: Progress,
}

impl Load {
    /// Returns once every client has had a token or an answer.
    pub async fn start(workload: &Workload, clients: impl Iterator<Item = Client>) -> Result<Self> {
        let prompts = workload.prompts();
        let mut load = Self { clients: JoinSet::new(), progress: Progress::default() };
        let epoch = Instant::now();
        for (index, client) in (0..workload.clients).zip(clients) {
            let load_client = LoadClient {
                client,
                workload: workload.clone(),
                prompts: prompts.clone(),
                phase: epoch + workload.gap * index / workload.clients,
                progress: load.progress.clone(),
                rng: Rng::with_seed(index.into()),
            };
            load.clients.spawn(load_client.run(epoch + workload.ramp * index / workload.clients));
        }
        wait_until("every client is served", async || {
            if let Some(early) = load.clients.try_join_next() {
                early??;
            }
            Ok(load.progress.lock().clients_served == workload.clients)
        })
        .await?;
        Ok(load)
    }

    /// What has arrived since the last time that this was called.
    pub fn take_arrivals(&self) -> Arrivals {
        mem::take(&mut self.progress.lock().arrivals)
    }

    /// Waits for the clients to end, which they do once the upstream is told to stop.
    pub async fn join(mut self) -> Result<Vec<Call>> {
        let mut calls = Vec::new();
        while let Some(client) = timeout(TIMEOUT, self.clients.join_next())
            .await
            .map_err(|_| "some answers never ended")?
        {
            calls.extend(client??);
        }
        Ok(calls)
    }
}

/// The answers and the tokens that reached the clients during some time.
#[derive(Default)]
pub struct Arrivals {
    pub requests: usize,
    /// For each streamed token, the microseconds from the upstream's write to the client's read.
    pub delays: Vec<f64>,
}

#[derive(Clone, Default)]
struct Progress(Arc<Mutex<Counts>>);

impl Progress {
    fn lock(&self) -> MutexGuard<'_, Counts> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Default)]
struct Counts {
    clients_served: u32,
    arrivals: Arrivals,
}

/// One client of a load.
struct LoadClient {
    client: Client,
    workload: Workload,
    prompts: Arc<[Prompt]>,
    /// This client's tokens are due a whole number of gaps after this moment. That keeps the
    /// clients evenly spread, however their answers begin and end.
    phase: Instant,
    progress: Progress,
    rng: Rng,
}

impl LoadClient {
    async fn run(mut self, start: Instant) -> Result<Vec<Call>> {
        sleep_until(start).await;
        let mut calls = Vec::new();
        let mut is_served = false;
        while !self.client.is_stopping() {
            let mut tokens = self.rng.u64(self.workload.tokens.clone());
            if calls.is_empty() {
                // The first answer is cut short at random, so that answers end at a steady rate
                // from the start.
                tokens = self.rng.u64(1..=tokens);
            }
            let prompt = self.prompts[self.rng.usize(..self.prompts.len())].clone();
            let reply = self.reply(tokens);
            let on_token = |delay: Duration| {
                let mut counts = self.progress.lock();
                if !is_served {
                    is_served = true;
                    counts.clients_served += 1;
                }
                counts.arrivals.delays.push(delay.as_secs_f64() * 1e6);
            };
            let call = self.client.call(prompt, reply, on_token).await?;
            if call.end != CallEnd::Whole {
                return Err(format!("request {} ended as {:?}", call.id, call.end).into());
            }
            calls.push(call);

            let mut counts = self.progress.lock();
            if !is_served {
                is_served = true;
                counts.clients_served += 1;
            }
            counts.arrivals.requests += 1;
        }
        Ok(calls)
    }

    fn reply(&self, tokens: u64) -> Reply {
        if self.workload.delivery == Delivery::Whole {
            return Reply::Whole { tokens };
        }
        let gap = self.workload.gap;
        let gaps_passed = self.phase.elapsed().div_duration_f64(gap);
        let first_token = self.phase + gap.mul_f64(gaps_passed.floor() + 1.0);
        Reply::Stream(Stream { first_token, gap, tokens, ending: StreamEnd::Finish })
    }
}

const ENDLESS: u64 = u64::MAX;

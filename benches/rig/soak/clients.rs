//! The soak's clients. Each picks at random how its requests, and the upstream, misbehave.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use fastrand::Rng;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::expected::Observed;
use super::timing::{Limits, Pauses, Stopwatch};
use crate::chat::{Delivery, Prompt};
use crate::client::{CallEnd, Client};
use crate::exchange::{Reply, Stream, StreamEnd};
use crate::testbed::Testbed;
use crate::transport::Protocol;
use crate::{Result, TIMEOUT};

/// The running clients of one tap. Half of them speak HTTP/2.
pub struct SoakClients {
    tasks: JoinSet<Result<Vec<Observed>>>,
    gap: Duration,
    mixes: Arc<Mixes>,
}

impl SoakClients {
    pub fn start(testbed: &Testbed, crowd: Crowd, pauses: &Arc<Pauses>) -> Result<Self> {
        let prompts = Arc::new(Prompts::new());
        let mixes = Arc::<Mixes>::default();
        let mut tasks = JoinSet::new();
        for http2 in [false, true] {
            let indices = (u32::from(http2)..crowd.clients).step_by(2);
            let clients = testbed.clients(Protocol { tls: crowd.tls, http2 })?;
            for (index, client) in indices.zip(clients) {
                let client = SoakClient {
                    client,
                    prompts: prompts.clone(),
                    pauses: pauses.clone(),
                    mixes: mixes.clone(),
                    limits: crowd.limits,
                    rng: Rng::with_seed(index.into()),
                };
                tasks.spawn(client.run(crowd.ramp * index / crowd.clients));
            }
        }
        Ok(Self { tasks, gap: crowd.limits.gap, mixes })
    }

    /// Whether each version of HTTP has had a whole answer from each upstream.
    pub fn have_tried_every_mix(&self) -> bool {
        self.mixes.iter().flatten().all(|is_served| is_served.load(Relaxed))
    }

    /// Returns the error of a client that has ended. One ends early only when it has found a fault.
    pub fn check_for_failure(&mut self) -> Result<()> {
        match self.tasks.try_join_next() {
            Some(client) => client?.map(drop),
            None => Ok(()),
        }
    }

    pub async fn join(mut self) -> Result<Vec<Observed>> {
        let mut calls = Vec::new();
        while let Some(client) = timeout(self.gap + TIMEOUT, self.tasks.join_next())
            .await
            .map_err(|_| format!("{} answers never ended", self.tasks.len()))?
        {
            calls.extend(client??);
        }
        Ok(calls)
    }
}

/// A crowd describes the clients of one tap.
#[derive(Clone, Copy)]
pub struct Crowd {
    pub clients: u32,
    pub tls: bool,
    /// The clients start one by one over this time.
    pub ramp: Duration,
    pub limits: Limits,
}

/// This says, by the client's version of HTTP and then by upstream, whether an answer has come.
type Mixes = [[AtomicBool; Protocol::ALL.len()]; 2];

struct SoakClient {
    client: Client,
    prompts: Arc<Prompts>,
    pauses: Arc<Pauses>,
    mixes: Arc<Mixes>,
    limits: Limits,
    rng: Rng,
}

impl SoakClient {
    async fn run(mut self, delay: Duration) -> Result<Vec<Observed>> {
        sleep(delay).await;
        let mut calls = Vec::new();
        while !self.client.is_stopping() {
            let is_slow = self.rng.u8(..100) == 0;
            if is_slow {
                self.client.hang_up().await;
            }
            self.client.is_slow = is_slow;
            let observed = self.call().await?;

            // Ten clients share an HTTP/2 connection, and any of them may end it.
            let calls_per_connection = if self.client.protocol().http2 { 40 } else { 4 };
            if is_slow || self.rng.u8(..calls_per_connection) == 0 {
                self.client.hang_up().await;
            }
            if matches!(observed.call.end, CallEnd::Broken | CallEnd::BadGateway) {
                // Back off, so that the clients do not all return at once after a restart.
                sleep(self.limits.gap.mul_f64(self.rng.f64())).await;
            } else if self.rng.u8(..10) == 0 {
                sleep(LONGEST_IDLE.mul_f64(self.rng.f64())).await;
            }
            // The tap may close a connection that has been idle for a second. It became idle after
            // the last token was written, or else after the request was.
            let call = &observed.call;
            let idle_since = call.token_span.map_or(call.sent, |(_, last)| last);
            if !self.client.protocol().http2 && idle_since.elapsed() > KEEP_ALIVE {
                self.client.hang_up().await;
            }
            calls.push(observed);
        }
        Ok(calls)
    }

    async fn call(&mut self) -> Result<Observed> {
        let is_slow = self.client.is_slow;
        let (delivery, reply) = if is_slow { self.flood() } else { self.pick() };
        let large = !is_slow && self.rng.u8(..100) == 0;
        let prompt = self.prompts.pick(delivery, large, &mut self.rng);
        let prompt_bytes = prompt.body.len();
        let route = self.rng.usize(..Protocol::ALL.len());
        let upstream = Protocol::ALL[route];
        self.client.route_to(upstream);
        let client = self.client.protocol();

        let mut stopwatch = Stopwatch::start(&self.pauses);
        let call = self.client.call(prompt, reply, |delay| stopwatch.token(delay)).await;
        let path = || format!("{} to {}", client.name(), upstream.name());
        let call = call.map_err(|error| format!("{}: {error}", path()))?;
        let longest_wait = stopwatch.stop();
        if call.end == CallEnd::Cut && !self.limits.may_time_out(longest_wait) {
            return Err(format!(
                "{}: request {} ({reply:?}) was cut, or lost bytes, after {:?}. Pauses aside, it \
                 had waited for at most {longest_wait:?}",
                path(),
                call.id,
                call.ended - call.sent,
            )
            .into());
        }
        if call.end == CallEnd::Whole {
            self.mixes[usize::from(client.http2)][route].store(true, Relaxed);
        }
        Ok(Observed { call, reply, client, upstream, prompt_bytes, longest_wait })
    }

    fn pick(&mut self) -> (Delivery, Reply) {
        let (ending, fewest_tokens) = match self.rng.u8(..100) {
            0..8 => {
                return (Delivery::Whole, Reply::Whole { tokens: self.rng.u64(1..200) });
            }
            8..10 => return (Delivery::StreamWithUsage, Reply::Overloaded),
            10..12 => return (Delivery::Whole, Reply::Garbage),
            12..14 => return (Delivery::StreamWithUsage, Reply::NotHttp),
            14..17 => return (Delivery::StreamWithUsage, Reply::Silence),
            17..27 => (StreamEnd::Silence, 0),
            27..31 => (StreamEnd::Reset, 0),
            31..35 => (StreamEnd::Close, 0),
            35..39 => (StreamEnd::FinishAfterGarbage, 1),
            _ => (StreamEnd::Finish, 1),
        };
        let delivery =
            if self.rng.bool() { Delivery::StreamWithUsage } else { Delivery::StreamWithoutUsage };
        let stream = Stream {
            first_token: Instant::now() + self.limits.gap.mul_f64(self.rng.f64()),
            gap: self.limits.gap,
            tokens: self.rng.u64(fewest_tokens..=30),
            ending,
        };
        (delivery, Reply::Stream(stream))
    }

    /// A stream that outruns a slow client and fills its buffers, so that the tap has to wait.
    fn flood(&self) -> (Delivery, Reply) {
        let stream = Stream {
            first_token: Instant::now(),
            gap: Duration::ZERO,
            tokens: 1_000,
            ending: StreamEnd::Finish,
        };
        (Delivery::StreamWithUsage, Reply::Stream(stream))
    }
}

struct Prompts {
    small: Vec<Prompt>,
    large: Vec<Prompt>,
}

impl Prompts {
    fn new() -> Self {
        let mut rng = Rng::with_seed(0);
        let mut prompts = |bytes, models: u32| {
            let mut prompts = Vec::new();
            for model in (0..models).map(|index| format!("model-{index}")) {
                for delivery in
                    [Delivery::Whole, Delivery::StreamWithUsage, Delivery::StreamWithoutUsage]
                {
                    prompts.push(Prompt::new(bytes, &model, delivery, &mut rng));
                }
            }
            prompts
        };
        // More models than get a label of their own by default.
        Self { small: prompts(2_000, 30), large: prompts(200_000, 1) }
    }

    fn pick(&self, delivery: Delivery, large: bool, rng: &mut Rng) -> Prompt {
        let prompts = if large { &self.large } else { &self.small };
        loop {
            let prompt = &prompts[rng.usize(..prompts.len())];
            if prompt.delivery == delivery {
                return prompt.clone();
            }
        }
    }
}

const LONGEST_IDLE: Duration = Duration::from_millis(300);
const KEEP_ALIVE: Duration = Duration::from_millis(700);

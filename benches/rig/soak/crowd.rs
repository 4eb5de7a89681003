//! The soak's clients, and the troubles that they pick for themselves and the upstream.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use crate::chat::{Delivery, Prompt};
use crate::client::{Call, Client, End};
use crate::exchange::{Ending, Reply, Stream};
use crate::trial::Trial;
use crate::{PATIENCE, Result};

pub struct Crowd {
    members: JoinSet<Result<Vec<(Call, Reply)>>>,
    gap: Duration,
}

impl Crowd {
    pub fn start(trial: &Trial, clients: u32, ramp: Duration) -> Self {
        let gap =
            (Duration::from_secs(1) * clients / EVENTS_PER_SECOND).max(Duration::from_millis(20));
        let prompts = Arc::new(Prompts::new());
        let mut members = JoinSet::new();
        for index in 0..clients {
            let member = Member {
                client: trial.client(),
                prompts: prompts.clone(),
                gap,
                rng: Rng::with_seed(index.into()),
            };
            members.spawn(member.run(ramp * index / clients));
        }
        Self { members, gap }
    }

    /// Clients end early only when they have found a fault.
    pub fn ensure_well(&mut self) -> Result<()> {
        match self.members.try_join_next() {
            Some(member) => member?.map(drop),
            None => Ok(()),
        }
    }

    pub async fn join(mut self) -> Result<Vec<(Call, Reply)>> {
        let mut calls = Vec::new();
        while let Some(member) = timeout(self.gap + PATIENCE, self.members.join_next())
            .await
            .map_err(|_| format!("{} answers never ended", self.members.len()))?
        {
            calls.extend(member??);
        }
        Ok(calls)
    }
}

struct Member {
    client: Client,
    prompts: Arc<Prompts>,
    gap: Duration,
    rng: Rng,
}

impl Member {
    async fn run(mut self, delay: Duration) -> Result<Vec<(Call, Reply)>> {
        sleep(delay).await;
        let mut calls = Vec::new();
        while !self.client.is_winding_up() {
            let crawls = self.rng.u8(..100) == 0;
            let (delivery, reply) = if crawls { self.flood() } else { self.pick() };
            let large = !crawls && self.rng.u8(..100) == 0;
            let prompt = self.prompts.pick(delivery, large, &mut self.rng);
            if crawls {
                self.client.crawl().await?;
            }
            let call = self.client.call(prompt, reply, |_| {}).await?;
            if crawls || self.rng.u8(..4) == 0 {
                self.client.hang_up();
            }
            // Backing off spreads out the return of the whole crowd after a restart.
            if matches!(call.end, End::Broken | End::BadGateway) {
                sleep(self.gap.mul_f64(self.rng.f64())).await;
            }
            calls.push((call, reply));
        }
        Ok(calls)
    }

    fn pick(&mut self) -> (Delivery, Reply) {
        let (ending, fewest_tokens) = match self.rng.u8(..100) {
            0..8 => {
                return (Delivery::Whole, Reply::Whole { tokens: self.rng.u64(1..200) });
            }
            8..10 => return (Delivery::StreamWithUsage, Reply::Overloaded),
            10..12 => return (Delivery::Whole, Reply::Noise),
            12..14 => return (Delivery::StreamWithUsage, Reply::Babble),
            14..17 => return (Delivery::StreamWithUsage, Reply::Silence),
            17..27 => (Ending::Silence, 0),
            27..31 => (Ending::Reset, 0),
            31..35 => (Ending::Close, 0),
            35..39 => (Ending::FinishAfterNoise, 1),
            _ => (Ending::Finish, 1),
        };
        let delivery = match self.rng.bool() {
            true => Delivery::StreamWithUsage,
            false => Delivery::StreamWithoutUsage,
        };
        let stream = Stream {
            first_token: Instant::now() + self.gap.mul_f64(self.rng.f64()),
            gap: self.gap,
            tokens: self.rng.u64(fewest_tokens..=30),
            ending,
        };
        (delivery, Reply::Stream(stream))
    }

    /// More at once than the buffers before a crawling client hold, so that the tap has to wait.
    fn flood(&self) -> (Delivery, Reply) {
        let stream = Stream {
            first_token: Instant::now(),
            gap: Duration::ZERO,
            tokens: 1_000,
            ending: Ending::Finish,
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

/// Over all paced streams together: a soak is about time and breadth, and should leave the machine
/// usable.
const EVENTS_PER_SECOND: u32 = 1_500;

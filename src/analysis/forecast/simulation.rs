//! A simulated server whose true capacity can be found, for the tests and the benchmarks.
//!
//! It shares no code with the forecast's model, and does what that leaves out: it cuts prompts into
//! chunks, grows its contexts, slows down under its power limit and has noise.

use std::collections::VecDeque;
use std::f64::consts::TAU;
use std::time::Duration;

use fastrand::Rng;

use super::{Goal, ReplicaLimits, Request};
use crate::meter::slo::Objectives;

/// A server, its traffic and its objectives. Times are in seconds.
#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    pub slots: usize,
    pub kv_tokens: u32,
    /// The most prompt tokens in one step.
    pub chunk: u32,
    /// Reading all the weights, which overlaps with the arithmetic for the step's tokens.
    pub weights: f64,
    pub per_token: f64,
    /// The share of the experts that one token uses, which is 1 in a dense model.
    pub experts: f64,
    /// The least that the matrices take in a step of over 512 tokens, which has no captured graph.
    pub ungraphed: f64,
    /// How much longer steps get when they are all arithmetic, as the clock falls.
    pub throttle: f64,
    pub per_sequence: f64,
    pub per_context_token: f64,
    pub hidden_cost: Option<HiddenCost>,
    /// The median lengths. They are log-normal.
    pub input: f64,
    pub output: f64,
    pub sigma: f64,
    pub ttft: f64,
    pub tpot: f64,
}

/// A cost that sets in only above some number of sequences.
#[derive(Clone, Copy, Debug)]
pub enum HiddenCost {
    /// Steps take `factor` times as long, as past the largest captured graph.
    Jump { above: usize, factor: f64 },
    /// Steps grow by `share` with each further `above` sequences, as under a power cap.
    Ramp { above: usize, share: f64 },
}

/// A random value whose logarithm is uniform.
#[cfg(feature = "internals")]
pub fn between(low: f64, high: f64, rng: &mut Rng) -> f64 {
    low * (high / low).powf(rng.f64())
}

impl Scenario {
    pub const CHAT: Self = Self {
        slots: 128,
        kv_tokens: 400_000,
        chunk: 2048,
        weights: 0.01,
        per_token: 40e-6,
        experts: 1.0,
        ungraphed: 0.0,
        throttle: 0.0,
        per_sequence: 100e-6,
        per_context_token: 5e-8,
        hidden_cost: None,
        input: 400.0,
        output: 60.0,
        sigma: 0.6,
        ttft: 1.0,
        tpot: 0.04,
    };
    /// The costs of the steps of vLLM on an H100, with a model in the shape of Llama-3.1-8B.
    pub const H100_DENSE: Self = Self {
        slots: 1024,
        kv_tokens: 462_944,
        chunk: 8192,
        weights: 6.5e-3,
        per_token: 21e-6,
        experts: 1.0,
        ungraphed: 17e-3,
        throttle: 0.19,
        per_sequence: 5e-6,
        per_context_token: 4.3e-8,
        hidden_cost: None,
        input: 435.0,
        output: 117.0,
        sigma: 0.75,
        ttft: 0.5,
        tpot: 0.03,
    };
    /// The same in the shape of Qwen3-30B-A3B.
    pub const H100_EXPERTS: Self = Self {
        kv_tokens: 152_784,
        weights: 22e-3,
        per_token: 19e-6,
        experts: 1.0 / 16.0,
        ungraphed: 47e-3,
        throttle: 0.0,
        per_sequence: 40e-6,
        per_context_token: 3.5e-8,
        input: 290.0,
        output: 78.0,
        tpot: 0.06,
        ..Self::H100_DENSE
    };
    const TARGET: f64 = 0.99;

    /// Other hardware, limits and traffic around one of the measured servers.
    #[cfg(feature = "internals")]
    pub fn random(rng: &mut Rng) -> Self {
        let measured = if rng.u32(0..3) == 0 { Self::H100_EXPERTS } else { Self::H100_DENSE };
        let slots = between(16.0, 512.0, rng);
        let (input, output) = (between(200.0, 2000.0, rng), between(80.0, 400.0, rng));
        let weights = measured.weights * between(0.8, 3.0, rng);
        let per_token = measured.per_token * between(0.8, 5.0, rng);
        Self {
            slots: slots as usize,
            kv_tokens: (slots * (input + output) * between(1.0, 4.0, rng)) as u32,
            chunk: 512 << rng.u32(0..5),
            weights,
            per_token,
            experts: (measured.experts * between(0.4, 4.0, rng))
                .max(measured.experts.floor())
                .min(1.0),
            ungraphed: measured.ungraphed * between(0.5, 1.5, rng),
            per_sequence: between(5e-6, 150e-6, rng),
            per_context_token: between(3e-8, 15e-8, rng),
            input,
            output,
            sigma: 0.6,
            ttft: (4.0 * input * per_token * between(3.0, 8.0, rng)).max(0.5),
            tpot: weights * between(2.5, 6.0, rng),
            ..measured
        }
    }

    /// Bisects to within 1%, and uses long runs only for the last steps.
    #[cfg(feature = "internals")]
    pub fn true_capacity(&self) -> f64 {
        let bisect = |mut held: f64, mut failed: f64, count| {
            while failed > 1.01 * held {
                let rate = (held * failed).sqrt();
                *(if self.holds(rate, count) { &mut held } else { &mut failed }) = rate;
            }
            held
        };
        let rough = bisect(0.1, 300.0, 5000);
        bisect(rough / 1.8, rough * 1.8, 50_000)
    }

    /// The same server, with every step `factor` times as long.
    pub fn slowed(self, factor: f64) -> Self {
        Self {
            weights: self.weights * factor,
            per_token: self.per_token * factor,
            ungraphed: self.ungraphed * factor,
            per_sequence: self.per_sequence * factor,
            per_context_token: self.per_context_token * factor,
            ..self
        }
    }

    pub fn goal(&self) -> Goal {
        let [ttft, tpot] = [self.ttft, self.tpot].map(|bound| Some(Duration::from_secs_f64(bound)));
        let objectives = Objectives { ttft, tpot, ..Objectives::default() };
        Goal { objectives: Some(objectives), target: Self::TARGET }
    }

    pub fn limits(&self) -> ReplicaLimits {
        ReplicaLimits { slots: Some(self.slots as u32), kv_tokens: Some(self.kv_tokens) }
    }

    /// Whether `count` requests at this rate meet the target.
    pub fn holds(&self, rate: f64, count: usize) -> bool {
        let is_good = |request: &&Request| {
            let ttft = f64::from(request.ttft.unwrap_or_default());
            let tpot = (f64::from(request.duration) - ttft) / f64::from(request.output - 1);
            ttft <= self.ttft && tpot <= self.tpot
        };
        let good = self.log(rate, count, 0).iter().filter(is_good).count();
        good as f64 >= Self::TARGET * count as f64
    }

    /// Serves Poisson arrivals, step by step, and returns them in order of arrival.
    pub fn log(&self, rate: f64, count: usize, seed: u64) -> Vec<Request> {
        let mut rng = Rng::with_seed(seed);
        self.serve(self.arrivals(rate, count, &mut rng), &mut rng)
    }

    /// Gives requests their times. They must be in order of arrival.
    pub fn serve(&self, mut requests: Vec<Request>, rng: &mut Rng) -> Vec<Request> {
        let mut waiting: VecDeque<_> = (0..requests.len()).collect();
        let mut running = Vec::<Sequence>::new();
        let (mut now, mut reserved, mut heat) = (0.0, 0, 0.0);
        let room = |request: &Request| request.input + request.output;
        while !(waiting.is_empty() && running.is_empty()) {
            if running.is_empty() {
                now = requests[waiting[0]].arrival.max(now);
            }
            while let Some(index) = waiting.pop_front_if(|&mut next| {
                let fits = running.len() < self.slots
                    && reserved + room(&requests[next]) <= self.kv_tokens;
                requests[next].arrival <= now && (fits || running.is_empty())
            }) {
                reserved += room(&requests[index]);
                running.push(Sequence { index, to_prefill: requests[index].input, made: 0 });
            }
            let (seconds, arithmetic) = self.step(&mut running, &requests);
            // The power follows the last second's share of arithmetic.
            heat += (arithmetic / seconds - heat) * seconds.min(1.0);
            now += seconds * (1.0 + self.throttle * heat) * (0.9 + 0.2 * rng.f64());
            running.retain(|sequence| {
                let request = &mut requests[sequence.index];
                request.duration = (now - request.arrival) as f32 + NETWORK;
                if sequence.made == 1 {
                    request.ttft = Some(request.duration);
                }
                if sequence.made == request.output {
                    reserved -= room(request);
                }
                sequence.made < request.output
            });
        }
        requests
    }

    /// Advances every sequence, and returns how long that takes, and its arithmetic alone.
    fn step(&self, running: &mut [Sequence], requests: &[Request]) -> (f64, f64) {
        let (mut prefilled, mut decoding, mut context) = (0, 0, 0);
        for sequence in running {
            if sequence.to_prefill == 0 {
                decoding += 1;
                context += requests[sequence.index].input + sequence.made;
            }
            let chunk = sequence.to_prefill.min(self.chunk - prefilled);
            sequence.to_prefill -= chunk;
            prefilled += chunk;
            sequence.made += u32::from(sequence.to_prefill == 0);
        }
        let batch = decoding as f64;
        let tokens = batch + f64::from(prefilled);
        let weights = self.weights * (1.0 - 0.85 * (1.0 - self.experts).powf(tokens));
        let least = if tokens > 512.0 { self.ungraphed } else { 0.0 };
        let usual = weights.hypot(self.per_token * tokens).max(least)
            + self.per_sequence * batch
            + self.per_context_token * f64::from(context);
        let seconds = match self.hidden_cost {
            Some(HiddenCost::Jump { above, factor }) if decoding > above => usual * factor,
            Some(HiddenCost::Ramp { above, share }) if decoding > above => {
                usual * (1.0 + share * (batch / above as f64 - 1.0))
            }
            _ => usual,
        };
        (seconds, self.per_token * tokens)
    }

    pub fn arrivals(&self, rate: f64, count: usize, rng: &mut Rng) -> Vec<Request> {
        let mut arrival = 0.0;
        let request = |_| {
            arrival += exponential(rng) / rate;
            Request {
                arrival,
                input: length(self.input, self.sigma, rng),
                is_cache_reported: true,
                output: length(self.output, self.sigma, rng),
                streamed: true,
                ..Request::default()
            }
        };
        (0..count).map(request).collect()
    }
}

/// A request that the server has admitted.
struct Sequence {
    index: usize,
    to_prefill: u32,
    made: u32,
}

fn length(median: f64, sigma: f64, rng: &mut Rng) -> u32 {
    let normal = (2.0 * exponential(rng)).sqrt() * (TAU * rng.f64()).cos();
    (median * (sigma * normal).exp()).clamp(2.0, 8.0 * median) as u32
}

fn exponential(rng: &mut Rng) -> f64 {
    -(1.0 - rng.f64()).ln()
}

/// The seconds that the network adds to every latency.
const NETWORK: f32 = 0.004;

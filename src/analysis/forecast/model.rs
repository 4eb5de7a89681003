//! A model of a batching server, through which requests are replayed and by which they are weighed.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::Bottleneck;
use super::costs::{Costs, Step};
use super::request::{Request, Shared};
use super::sample::Batch;
use crate::analysis::row::Row;
use crate::meter::record::Outcome;

/// The limits of one replica, as far as they are known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReplicaLimits {
    /// The most sequences that it runs at once.
    pub slots: Option<u32>,
    /// The tokens that its KV cache holds.
    pub kv_tokens: Option<u32>,
}

impl ReplicaLimits {
    pub(super) fn are_known(self) -> bool {
        self.slots.is_some() && self.kv_tokens.is_some()
    }

    /// The largest batch, with `assumed` in place of a limit that is not known.
    pub(super) fn or(self, assumed: Batch) -> Batch {
        Batch {
            sequences: self.slots.map_or(assumed.sequences, f64::from),
            tokens: self.kv_tokens.map_or(assumed.tokens, f64::from),
        }
    }
}

/// The one measure of a request's work: the seconds that it takes of a full replica.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WorkModel {
    pub(super) costs: Costs,
    pub(super) largest: Batch,
    pub(super) shared: Shared,
    /// The median of the batches that streams met.
    pub(super) usual: Batch,
}

impl WorkModel {
    /// A client's error has no work. That of a failure, or of a request without counts, is unknown.
    pub fn seconds(&self, row: &Row) -> Option<f64> {
        match row.outcome {
            Outcome::ClientError => Some(0.0),
            outcome if outcome.is_failure() => None,
            _ => Some(self.of(&Request::lengths_of(row)?)),
        }
    }

    /// What its prompt adds to a step, and its share of each step of a batch full of its like.
    pub(super) fn of(&self, request: &Request) -> f64 {
        let work = request.work();
        let prefill = Step { batch: self.usual, prompts: work.prompt, pairs: work.pairs };
        let fitting = self.largest.tokens / self.shared.room(request);
        let sequences = fitting.min(self.largest.sequences).max(1.0);
        let full = Batch { sequences, tokens: sequences * work.size };
        self.costs.seconds(prefill) - self.costs.seconds(self.usual.into())
            + f64::from(work.steps) * self.costs.seconds(full.into()) / sequences
    }
}

/// Admits requests in order while they fit, and gives each one a token in every step.
#[derive(Clone, Copy, Debug)]
pub(super) struct Model {
    pub costs: Costs,
    pub largest: Batch,
    pub shared: Shared,
    pub unseen: Unseen,
}

/// Stands for a cost that sets in only in larger batches than were seen.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Unseen {
    pub above_sequences: f64,
    /// The seconds that each further sequence adds to a step.
    pub per_sequence: f64,
}

impl Model {
    pub fn new(costs: Costs, limits: ReplicaLimits, shared: Shared) -> Self {
        let unlimited = Batch { sequences: f64::INFINITY, tokens: f64::INFINITY };
        Self { costs, largest: limits.or(unlimited), shared, unseen: Unseen::default() }
    }

    /// Serves the jobs, with their arrival times divided by `speed`. They must be in order of
    /// arrival, and no more than [`MAX_JOBS`].
    pub fn replay<'a>(
        &'a self,
        requests: &'a [Request],
        jobs: &'a [Job],
        speed: f64,
    ) -> Replay<'a> {
        debug_assert!(jobs.len() as u64 <= MAX_JOBS);
        Replay {
            model: self,
            by_tokens: (0..TABULATED).map(|tokens| self.costs.of_tokens(tokens.into())).collect(),
            requests,
            jobs,
            time_scale: 1.0 / speed,
            now: 0.0,
            steps: 0,
            batch: Batch::default(),
            room: 0.0,
            started: Vec::with_capacity(jobs.len()),
            ends: BinaryHeap::new(),
            blocked: (f64::NEG_INFINITY, Bottleneck::Prefill),
        }
    }
}

/// One arrival in a replay.
#[derive(Clone, Copy, Debug)]
pub(super) struct Job {
    pub arrival: f64,
    /// The index of the request that it repeats.
    pub request: usize,
}

/// How a job fared, in seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Served {
    pub request: usize,
    pub ttft: f64,
    /// From its first token to its last.
    pub decoding: f64,
    /// The limit that it waited for, or else [`Bottleneck::Prefill`].
    pub waited_for: Bottleneck,
}

/// Yields the jobs in the order in which they end.
pub(super) struct Replay<'a> {
    model: &'a Model,
    /// [`Costs::of_tokens`] for the commonest steps, which would take most of a forecast's time.
    by_tokens: Vec<f64>,
    requests: &'a [Request],
    jobs: &'a [Job],
    time_scale: f64,
    now: f64,
    steps: u64,
    batch: Batch,
    /// What the batch takes of the KV cache.
    room: f64,
    /// For each job admitted so far, the time of its first token and what it waited for.
    started: Vec<(f64, Bottleneck)>,
    /// For each running job, its last step times [`MAX_JOBS`] plus its index. The heap takes much
    /// of a forecast's time, and one number compares faster than a pair.
    ends: BinaryHeap<Reverse<u64>>,
    /// When a limit last kept a job out, and which.
    blocked: (f64, Bottleneck),
}

impl Replay<'_> {
    /// Admits the jobs that have arrived and fit, and takes one step with their prompts. Returns
    /// whether there were any.
    fn prefill(&mut self) -> bool {
        let first_new = self.started.len();
        let mut step = Step::from(self.batch);
        while let Some(arrival) = self.next_arrival()
            && arrival <= self.now
        {
            let index = self.started.len();
            let request = &self.requests[self.jobs[index].request];
            let (work, room) = (request.work(), self.model.shared.room(request));
            if let Some(limit) = self.limit_against(room) {
                self.blocked = (self.now, limit);
                break;
            }
            let (blocked_at, limit) = self.blocked;
            let waited_for = if blocked_at >= arrival { limit } else { Bottleneck::Prefill };
            self.started.push((self.now, waited_for));
            let last_step = self.steps + 1 + u64::from(work.steps);
            self.ends.push(Reverse(last_step * MAX_JOBS + index as u64));
            self.batch.sequences += 1.0;
            self.batch.tokens += work.size;
            self.room += room;
            step.prompts += work.prompt;
            step.pairs += work.pairs;
        }
        if self.started.len() == first_new {
            return false;
        }
        self.now += self.seconds(step);
        self.steps += 1;
        for (first_token, _) in &mut self.started[first_new..] {
            *first_token = self.now;
        }
        true
    }

    /// An idle server takes any job, so that every replay ends.
    fn limit_against(&self, room: f64) -> Option<Bottleneck> {
        if self.batch.sequences == 0.0 {
            None
        } else if self.batch.sequences >= self.model.largest.sequences {
            Some(Bottleneck::Slots)
        } else if self.room + room > self.model.largest.tokens {
            Some(Bottleneck::KvTokens)
        } else {
            None
        }
    }

    /// Takes at once all the steps in which the batch stays as it is.
    fn decode(&mut self, until_next_end: u64) {
        let step = self.seconds(self.batch.into());
        let count = match self.next_arrival() {
            Some(arrival) if arrival > self.now => {
                until_next_end.min((((arrival - self.now) / step) as u64).saturating_add(1))
            }
            _ => until_next_end,
        };
        self.now += step * count as f64;
        self.steps += count;
    }

    fn seconds(&self, step: Step) -> f64 {
        let Model { costs, unseen, .. } = self.model;
        let known = self.by_tokens.get(step.tokens() as usize);
        known.copied().unwrap_or_else(|| costs.of_tokens(step.tokens()))
            + costs.beside_tokens(step)
            + unseen.per_sequence * (step.batch.sequences - unseen.above_sequences).max(0.0)
    }

    fn finish(&mut self, index: usize) -> Served {
        let Job { arrival, request } = self.jobs[index];
        self.batch.sequences -= 1.0;
        self.batch.tokens -= self.requests[request].work().size;
        self.room -= self.model.shared.room(&self.requests[request]);
        let (first_token, waited_for) = self.started[index];
        let ttft = first_token - arrival * self.time_scale;
        Served { request, ttft, decoding: self.now - first_token, waited_for }
    }

    fn next_arrival(&self) -> Option<f64> {
        Some(self.jobs.get(self.started.len())?.arrival * self.time_scale)
    }
}

impl Iterator for Replay<'_> {
    type Item = Served;

    fn next(&mut self) -> Option<Served> {
        loop {
            let Some(&Reverse(end)) = self.ends.peek() else {
                self.now = self.now.max(self.next_arrival()?);
                self.prefill();
                continue;
            };
            if end / MAX_JOBS <= self.steps {
                self.ends.pop();
                return Some(self.finish((end % MAX_JOBS) as usize));
            }
            if !self.prefill() {
                self.decode(end / MAX_JOBS - self.steps);
            }
        }
    }
}

/// This many jobs of `u32::MAX` steps each still fit the numbers in [`Replay::ends`].
const MAX_JOBS: u64 = 1 << 15;
const TABULATED: u32 = 1024;

//! A model of a batching server, through which requests are replayed.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::answer::Bottleneck;
use super::fit::Costs;
use super::request::Work;
use super::sample::Batch;

/// These are the limits that are declared for one replica.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReplicaLimits {
    /// The most sequences that it runs at once.
    pub slots: Option<u32>,
    /// The tokens that its KV cache holds.
    pub kv_tokens: Option<u32>,
}

impl ReplicaLimits {
    pub(super) fn are_declared(self) -> bool {
        self.slots.is_some() && self.kv_tokens.is_some()
    }

    /// The largest batch, with `assumed` in place of a limit that is not declared.
    pub(super) fn or(self, assumed: Batch) -> Batch {
        Batch {
            sequences: self.slots.map_or(assumed.sequences, f64::from),
            tokens: self.kv_tokens.map_or(assumed.tokens, f64::from),
        }
    }
}

/// A model admits requests in order while they fit, and gives each one a token in every step.
#[derive(Clone, Copy, Debug)]
pub(super) struct Model {
    pub costs: Costs,
    pub largest: Batch,
    pub surcharge: Surcharge,
}

/// A surcharge stands for a cost that sets in only at large batches.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Surcharge {
    pub above_sequences: f64,
    /// The seconds that each further sequence adds to a step.
    pub per_sequence: f64,
}

/// A job is a request to replay.
#[derive(Clone, Copy, Debug)]
pub(super) struct Job {
    pub arrival: f64,
    pub work: Work,
}

/// This is how a job fared, in seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Served {
    /// Its place among the jobs.
    pub index: usize,
    pub ttft: f64,
    /// From its first token to its last.
    pub decoding: f64,
    /// The limit that it waited for, or else [`Bottleneck::Prefill`].
    pub waited_for: Bottleneck,
}

impl Model {
    pub fn new(costs: Costs, limits: ReplicaLimits) -> Self {
        let unlimited = Batch { sequences: f64::INFINITY, tokens: f64::INFINITY };
        Self { costs, largest: limits.or(unlimited), surcharge: Surcharge::default() }
    }

    /// Serves the jobs, with their arrival times divided by `speed`. They must be in order of
    /// arrival, and no more than [`MAX_JOBS`].
    pub fn replay<'a>(&'a self, jobs: &'a [Job], speed: f64) -> Replay<'a> {
        debug_assert!(jobs.len() as u64 <= MAX_JOBS);
        Replay {
            model: self,
            jobs,
            time_scale: 1.0 / speed,
            now: 0.0,
            steps: 0,
            batch: Batch::default(),
            started: Vec::with_capacity(jobs.len()),
            ends: BinaryHeap::new(),
            blocked: (f64::NEG_INFINITY, Bottleneck::Prefill),
        }
    }

    fn step(&self, batch: Batch) -> f64 {
        let Surcharge { above_sequences, per_sequence } = self.surcharge;
        self.costs.step(batch) + per_sequence * (batch.sequences - above_sequences).max(0.0)
    }
}

/// A replay yields the jobs in the order in which they end.
pub(super) struct Replay<'a> {
    model: &'a Model,
    jobs: &'a [Job],
    time_scale: f64,
    now: f64,
    steps: u64,
    batch: Batch,
    /// For each job admitted so far, the time of its first token and what it waited for.
    started: Vec<(f64, Bottleneck)>,
    /// For each running job, its last step times [`MAX_JOBS`] plus its index. The heap takes most
    /// of a forecast's time, and one number compares faster than a pair.
    ends: BinaryHeap<Reverse<u64>>,
    /// When a limit last kept a job out, and which.
    blocked: (f64, Bottleneck),
}

impl Iterator for Replay<'_> {
    type Item = Served;

    fn next(&mut self) -> Option<Served> {
        loop {
            let Some(&Reverse(end)) = self.ends.peek() else {
                self.now = self.now.max(self.next_arrival()?);
                self.prefill(self.model.step(self.batch));
                continue;
            };
            if end / MAX_JOBS <= self.steps {
                self.ends.pop();
                return Some(self.finish((end % MAX_JOBS) as usize));
            }
            let step = self.model.step(self.batch);
            if !self.prefill(step) {
                self.decode(step, end / MAX_JOBS - self.steps);
            }
        }
    }
}

impl Replay<'_> {
    /// Admits the jobs that have arrived and fit, and takes one step with their prompts. Returns
    /// whether there were any.
    fn prefill(&mut self, step: f64) -> bool {
        let first_new = self.started.len();
        let mut prompts = 0.0;
        while let Some(arrival) = self.next_arrival()
            && arrival <= self.now
        {
            let index = self.started.len();
            let work = self.jobs[index].work;
            if let Some(limit) = self.limit_against(work) {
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
            prompts += work.prompt;
        }
        if self.started.len() == first_new {
            return false;
        }
        self.now += step + self.model.costs.per_prompt_token * prompts;
        self.steps += 1;
        for (first_token, _) in &mut self.started[first_new..] {
            *first_token = self.now;
        }
        true
    }

    /// An idle server takes any job, so that every replay ends.
    fn limit_against(&self, work: Work) -> Option<Bottleneck> {
        if self.batch.sequences == 0.0 {
            None
        } else if self.batch.sequences >= self.model.largest.sequences {
            Some(Bottleneck::Slots)
        } else if self.batch.tokens + work.size > self.model.largest.tokens {
            Some(Bottleneck::KvTokens)
        } else {
            None
        }
    }

    /// Takes at once all the steps in which the batch stays as it is.
    fn decode(&mut self, step: f64, until_next_end: u64) {
        let count = match self.next_arrival() {
            Some(arrival) if arrival > self.now => {
                until_next_end.min((((arrival - self.now) / step) as u64).saturating_add(1))
            }
            _ => until_next_end,
        };
        self.now += step * count as f64;
        self.steps += count;
    }

    fn finish(&mut self, index: usize) -> Served {
        let Job { arrival, work } = self.jobs[index];
        self.batch.sequences -= 1.0;
        self.batch.tokens -= work.size;
        let (first_token, waited_for) = self.started[index];
        let ttft = first_token - arrival * self.time_scale;
        Served { index, ttft, decoding: self.now - first_token, waited_for }
    }

    fn next_arrival(&self) -> Option<f64> {
        Some(self.jobs.get(self.started.len())?.arrival * self.time_scale)
    }
}

/// This many jobs of `u32::MAX` steps each still fit the numbers in [`Replay::ends`].
const MAX_JOBS: u64 = 1 << 15;

#[cfg(test)]
mod tests {
    use super::*;

    const APART: [f64; 3] = [0.0, 4.0, 40.0];

    /// Replays three jobs of 100 tokens that take 4 steps after their first, at twice their speed. A
    /// step takes 1 s, and a prompt 0.5 s.
    fn replay(arrivals: [f64; 3], limits: ReplicaLimits) -> Vec<(f64, f64, Bottleneck)> {
        let costs =
            Costs { base: 1.0, per_sequence: 0.0, per_context_token: 0.0, per_prompt_token: 0.25 };
        let work = Work { prompt: 2.0, steps: 4, size: 100.0 };
        let jobs = arrivals.map(|arrival| Job { arrival, work });
        let model = Model::new(costs, limits);
        model.replay(&jobs, 2.0).map(|job| (job.ttft, job.decoding, job.waited_for)).collect()
    }

    #[test]
    fn a_prompt_joins_at_the_next_step_and_holds_up_the_batch() {
        let times = [(1.5, 4.5), (2.0, 4.0), (1.5, 4.0)];
        assert_eq!(
            replay(APART, ReplicaLimits::default()),
            times.map(|(a, b)| (a, b, Bottleneck::Prefill))
        );
    }

    #[test]
    fn jobs_that_arrive_together_fill_the_cache_exactly() {
        let found = replay([0.0; 3], ReplicaLimits { slots: None, kv_tokens: Some(200) });
        let together = (2.0, 4.0, Bottleneck::Prefill);
        assert_eq!(found, [together, together, (7.5, 4.0, Bottleneck::KvTokens)]);
    }

    #[test]
    fn a_job_that_does_not_fit_waits_and_names_the_limit() {
        let alone = (1.5, 4.0, Bottleneck::Prefill);
        for (slots, kv_tokens, limit) in
            [(Some(1), None, Bottleneck::Slots), (None, Some(50), Bottleneck::KvTokens)]
        {
            assert_eq!(
                replay(APART, ReplicaLimits { slots, kv_tokens }),
                [alone, (5.0, 4.0, limit), alone]
            );
        }
    }
}

//! Continuous batching, as a model without I/O or a clock.
//!
//! Each step gives one token to every request in the batch. A request joins between two steps as
//! soon as there is room, and its prefill holds up that step for all. A step's length is linear in
//! the size of the batch and in the tokens of the new prompts.

use std::collections::VecDeque;
use std::time::Duration;

/// The requests that wait and those that are being generated.
pub struct BatchEngine<Client> {
    queue: VecDeque<Job<Client>>,
    batch: Vec<Job<Client>>,
}

/// One request in the engine.
pub struct Job<Client> {
    pub client: Client,
    pub input_tokens: u32,
    pub output_tokens: u32,
    pub generated: u32,
    arrived: Duration,
    /// The wait for a place in the batch.
    pub queue: Duration,
    /// The time from then to the first token.
    pub prefill: Duration,
    /// The time from the first token to the latest.
    pub decode: Duration,
}

impl<Client> BatchEngine<Client> {
    pub fn new() -> Self {
        Self { queue: VecDeque::new(), batch: Vec::new() }
    }

    /// Queues a request, and returns whether there was room for it.
    pub fn submit(
        &mut self,
        client: Client,
        input_tokens: u32,
        output_tokens: u32,
        now: Duration,
    ) -> bool {
        let has_room = self.queue.len() < MAX_QUEUE;
        if has_room {
            self.queue.push_back(Job {
                client,
                input_tokens,
                output_tokens,
                generated: 0,
                arrived: now,
                queue: Duration::ZERO,
                prefill: Duration::ZERO,
                decode: Duration::ZERO,
            });
        }
        has_room
    }

    /// Fills the batch, and tells how long the step takes. `None` if there is no work.
    pub fn begin_step(&mut self, now: Duration) -> Option<Duration> {
        let running = self.batch.len();
        // On a busy host the steps run late, and a request may have come after this one was due.
        let arrived = self.queue.partition_point(|job| job.arrived <= now);
        self.batch.extend(self.queue.drain(..arrived.min(MAX_BATCH - running)));
        let mut prefill = 0;
        for job in &mut self.batch[running..] {
            job.queue = now.saturating_sub(job.arrived);
            prefill += job.input_tokens;
        }
        let size = self.batch.len() as u32;
        (size > 0).then(|| STEP + STEP_PER_REQUEST * size + PREFILL_PER_TOKEN * prefill)
    }

    /// Hands out the step's tokens. `deliver` says whether the client is still there.
    pub fn end_step(&mut self, now: Duration, mut deliver: impl FnMut(&Job<Client>) -> bool) {
        self.batch.retain_mut(|job| {
            let running = now.saturating_sub(job.arrived + job.queue);
            if job.generated == 0 {
                job.prefill = running;
            }
            job.decode = running.saturating_sub(job.prefill);
            job.generated += 1;
            deliver(job) && !job.is_finished()
        });
    }
}

impl<Client> Job<Client> {
    pub fn is_finished(&self) -> bool {
        self.generated >= self.output_tokens
    }
}

pub const MAX_BATCH: usize = 24;
const MAX_QUEUE: usize = 512;
/// The time to read the weights. It is the same for any batch, which is why batching pays.
const STEP: Duration = Duration::from_micros(4_500);
const STEP_PER_REQUEST: Duration = Duration::from_micros(70);
const PREFILL_PER_TOKEN: Duration = Duration::from_micros(5);

#[cfg(test)]
mod tests {
    use super::*;

    const START: Duration = Duration::ZERO;

    /// The step's microseconds, and who got a token.
    fn step(engine: &mut BatchEngine<usize>) -> Option<(u128, Vec<usize>)> {
        let length = engine.begin_step(START)?;
        let mut served = Vec::new();
        engine.end_step(START, |job| {
            served.push(job.client);
            true
        });
        Some((length.as_micros(), served))
    }

    #[test]
    fn a_newcomer_joins_at_the_next_step_and_its_prefill_delays_all() {
        let mut engine = BatchEngine::new();
        engine.submit(0, 100, 4, START);
        assert_eq!(step(&mut engine), Some((4_570 + 500, vec![0])));
        engine.submit(1, 1_000, 2, START);
        assert_eq!(step(&mut engine), Some((4_640 + 5_000, vec![0, 1])));
        assert_eq!(step(&mut engine), Some((4_640, vec![0, 1])));
        assert_eq!(step(&mut engine), Some((4_570, vec![0])));
        assert_eq!(step(&mut engine), None);
    }

    #[test]
    fn a_job_s_time_is_split_into_queue_prefill_and_decode() {
        let (mut engine, ms) = (BatchEngine::new(), Duration::from_millis);
        engine.submit((), 100, 2, ms(1));
        let mut times = Vec::new();
        for (begin, end) in [(3, 10), (10, 30)] {
            engine.begin_step(ms(begin));
            engine.end_step(ms(end), |job| {
                times.push([job.queue, job.prefill, job.decode]);
                true
            });
        }
        assert_eq!(times, [[2, 7, 0].map(ms), [2, 7, 20].map(ms)]);
    }

    #[test]
    fn a_step_that_runs_late_does_not_take_a_job_that_came_after_it_was_due() {
        let (mut engine, later) = (BatchEngine::new(), Duration::from_secs(2));
        engine.submit(0, 0, 1, START);
        engine.submit(1, 0, 1, later);
        assert_eq!(step(&mut engine), Some((4_570, vec![0])));
        assert_eq!(step(&mut engine), None);
        assert!(engine.begin_step(later).is_some());
    }

    #[test]
    fn the_batch_and_the_queue_are_bounded_and_served_in_order() {
        let mut engine = BatchEngine::new();
        let accepted = (0..1_000).filter(|&client| engine.submit(client, 0, 1, START)).count();
        assert_eq!(accepted, 512);
        assert_eq!(step(&mut engine), Some((6_180, (0..24).collect())));
        assert_eq!(step(&mut engine), Some((6_180, (24..48).collect())));
        assert!(engine.submit(1_000, 0, 1, START));
    }

    #[test]
    fn a_client_that_left_frees_its_place() {
        let mut engine = BatchEngine::new();
        for client in 0..25 {
            engine.submit(client, 0, 100, START);
        }
        engine.begin_step(START);
        engine.end_step(START, |job| job.client != 0);
        assert_eq!(step(&mut engine), Some((6_180, (1..25).collect())));
    }
}

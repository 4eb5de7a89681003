//! Pairs each request's TTFT and TPOT with the load and the lengths that explain them.

use crate::analysis::capacity::Row;
use crate::analysis::forecast::{LinearFit, MAX_REQUESTS, Request, Sample};

/// These are the observations of one side of a comparison.
#[derive(Default)]
pub struct Observations {
    pub(super) ttft: Vec<Observation>,
    pub(super) tpot: Vec<Observation>,
}

/// An observation is one latency of one request.
#[derive(Clone, Copy)]
pub(super) struct Observation {
    pub arrival: f64,
    pub seconds: f64,
    /// The amounts of work that the latency should grow with. The first is always 1.
    pub work: [f64; 4],
    /// How many requests shared the server, this one included.
    pub load: f64,
    /// The length that must be alike for two latencies to be compared.
    pub length: f64,
}

impl Observations {
    /// Observes the rows that `includes` picks. The others still count as load. The rows of an
    /// instance must be next to each other.
    pub fn new(rows: &[Row], includes: impl Fn(&Row) -> bool) -> Self {
        // Only streams are observed, so other requests must not thin them out.
        let is_wanted = |row: &Row| includes(row) && row.ttft.get().is_some();
        let stride = rows.iter().filter(|row| is_wanted(row)).count().div_ceil(MAX_OBSERVED).max(1);
        let mut turns = (0..stride).cycle();
        let mut observations = Self::default();
        for instance in rows.chunk_by(|a, b| a.ids.instance == b.ids.instance) {
            let mut rows: Vec<_> = instance.iter().collect();
            rows.sort_by_key(|row| row.arrival);
            // A long log is taken in equal parts, which bounds the memory.
            for part in rows.chunks(rows.len().div_ceil(rows.len().div_ceil(MAX_REQUESTS))) {
                let mut is_picked = |row| is_wanted(row) && turns.next() == Some(0);
                let (requests, picked): (Vec<_>, Vec<_>) = (part.iter())
                    .filter_map(|row| Some((Request::from_row(row)?, is_picked(row))))
                    .unzip();
                observations.add(&requests, |index| picked[index]);
            }
        }
        for list in [&mut observations.ttft, &mut observations.tpot] {
            list.retain(|observation| observation.seconds > 0.0);
            list.sort_by(|a, b| a.arrival.total_cmp(&b.arrival));
        }
        observations
    }

    /// `requests` are those of one replica, in order of arrival.
    pub fn add(&mut self, requests: &[Request], is_picked: impl Fn(usize) -> bool) {
        let Some(sample) = Sample::of_any_length(requests) else { return };
        for stream in sample.streams.iter().filter(|stream| is_picked(stream.index)) {
            self.tpot.push(Observation {
                arrival: requests[stream.index].arrival,
                seconds: stream.tpot,
                work: stream.work(),
                load: stream.batch.sequences,
                // Any two lengths compare here, since the fit explains their effect on the TPOT.
                length: 1.0,
            });
        }

        let mut ends: Vec<_> = sample.spans.iter().map(|span| span.last).collect();
        ends.sort_unstable_by(f64::total_cmp);
        for (index, request) in requests.iter().enumerate() {
            if request.ttft.is_none() || !is_picked(index) || !sample.has_neighbours(index) {
                continue;
            }
            let arrival = sample.arrival(index);
            let others = index.saturating_sub(ends.partition_point(|&end| end <= arrival)) as f64;
            let prompt = request.work().prompt;
            self.ttft.push(Observation {
                arrival: request.arrival,
                seconds: sample.ttft(index),
                work: [1.0, others, prompt, sample.prompts_ahead(index)],
                load: others + 1.0,
                length: prompt,
            });
        }
    }
}

impl Observation {
    pub fn fit(observations: &[Self]) -> LinearFit {
        LinearFit::new(observations.iter().map(|it| (it.work, it.seconds)))
    }

    /// The logarithm of how many times longer this took than the fit expects.
    pub fn excess(&self, fit: &LinearFit) -> f64 {
        (self.seconds / fit.predict(self.work)).ln()
    }

    /// Loads within about a quarter of each other share a level.
    pub fn level(&self) -> i32 {
        // A lone stream's mean load may be rounded to just under 1.
        self.load.max(1.0).log(1.25) as i32
    }
}

/// More requests of one side would not narrow the interval, so they are thinned out evenly.
const MAX_OBSERVED: usize = 100_000;

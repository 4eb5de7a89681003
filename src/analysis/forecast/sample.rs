//! Works out, from the times of a replica's requests, what else ran during each of them.

use std::array;
use std::collections::BTreeMap;

use super::costs::{AMOUNTS, Step};
use super::request::{Request, Shared, Work};
use crate::analysis::statistics::{median, percentile};

/// A run of one replica's requests, with the load that each of them met.
pub struct Sample<'a> {
    /// In order of arrival.
    pub requests: &'a [Request],
    /// One for each request.
    pub spans: Vec<Span>,
    /// The requests that show the server's speed, in order of arrival. The others are only load.
    pub streams: Vec<Stream>,
    pub(super) shared: Shared,
    /// The p99 of the sequences and of the room in use when a request began to decode.
    pub(super) peak: Batch,
    /// The time of each step that gave first tokens, with the prompt tokens prefilled until then.
    prefilled: Vec<(f64, f64)>,
    /// The sample less its two edges, where requests ran beside others that are not in the sample.
    inside: Span,
}

impl<'a> Sample<'a> {
    /// Leaves out the streams at the edges. `requests` must be in order of arrival. Returns `None`
    /// if none has a TTFT.
    pub fn trimmed(requests: &'a [Request]) -> Option<Self> {
        let spans = spans(requests)?;
        let edge = percentile(95.0, spans.iter().map(Span::seconds))?;
        let end = spans.iter().map(|span| span.last).fold(0.0, f64::max);
        // A log that was cut by arrival lacks the requests that started after its last one.
        let last_start = spans.iter().map(|span| span.first).fold(0.0, f64::max);
        Some(Self::new(requests, spans, Span { first: edge, last: last_start.min(end - edge) }))
    }

    /// Lists the streams at the edges too.
    pub fn untrimmed(requests: &'a [Request]) -> Option<Self> {
        Some(Self::new(requests, spans(requests)?, Span { first: 0.0, last: f64::INFINITY }))
    }

    fn new(requests: &'a [Request], spans: Vec<Span>, inside: Span) -> Self {
        let mut sample = Self {
            requests,
            spans,
            streams: Vec::with_capacity(requests.len()),
            shared: Shared::find(requests),
            peak: Batch::default(),
            prefilled: Vec::with_capacity(requests.len()),
            inside,
        };
        sample.retrace();
        sample
    }

    /// Goes through the first and last tokens in order of time, and sums the work in between.
    fn retrace(&mut self) {
        let mut prefills = self.prefills().into_iter().peekable();
        let mut open = BTreeMap::new();
        let mut in_use = Vec::with_capacity(self.spans.len());
        let (mut batch, mut room) = (Batch::default(), 0.0);
        let (mut totals, mut before) = (Totals::default(), 0.0);
        for (time, change, index) in self.events() {
            while let Some(prefill) = prefills.next_if(|prefill| prefill.time <= time) {
                totals.add_prefill(Step { batch, prompts: prefill.prompts, pairs: prefill.pairs });
                self.prefilled.push((prefill.time, totals.prompts));
            }
            totals.add_decoding(batch, time - before);
            before = time;

            let (change, index) = (f64::from(change), index as usize);
            let request = &self.requests[index];
            batch.sequences += change;
            batch.tokens += change * request.work().size;
            room += change * self.shared.room(request);
            if change > 0.0 {
                in_use.push(Batch { tokens: room, ..batch });
                if request.ttft.is_some() && request.output >= MIN_OUTPUT {
                    open.insert(index, totals);
                }
            } else if let Some(start) = open.remove(&index)
                && self.has_neighbours(index)
            {
                let seconds = self.spans[index].seconds();
                self.streams.push(totals.since(&start, index, seconds, request.work().steps));
            }
        }
        let mut total = totals.prompts;
        self.prefilled.extend(prefills.map(|prefill| {
            total += prefill.prompts;
            (prefill.time, total)
        }));
        self.streams.sort_unstable_by_key(|stream| stream.index);
        self.peak = Batch::percentile(99.0, in_use.iter().copied());
    }

    /// The time of each start and end of decoding, its change to the batch, and the request's index.
    fn events(&self) -> Vec<(f64, i8, u32)> {
        let mut events = Vec::with_capacity(2 * self.spans.len());
        for (index, span) in (0..).zip(&self.spans).filter(|(_, span)| span.seconds() > 0.0) {
            events.extend([(span.first, 1, index), (span.last, -1, index)]);
        }
        events.sort_unstable_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));
        events
    }

    /// Joins the prompts whose first tokens came together, since one step took them all.
    fn prefills(&self) -> Vec<Prefill> {
        let prefill = |(request, span): (&Request, &Span)| {
            let Work { prompt, pairs, .. } = request.work();
            Prefill { time: span.first - SAME_STEP, prompts: prompt, pairs }
        };
        let mut prefills: Vec<_> = self.requests.iter().zip(&self.spans).map(prefill).collect();
        prefills.sort_unstable_by(|a, b| a.time.total_cmp(&b.time));
        prefills.dedup_by(|next, step| {
            let is_same = next.time - step.time <= SAME_STEP;
            if is_same {
                step.prompts += next.prompts;
                step.pairs += next.pairs;
            }
            is_same
        });
        prefills
    }

    /// Cuts the streams into runs of equal length, with the newest first. The oldest streams may be
    /// left over.
    pub(super) fn blocks(&self) -> impl Iterator<Item = &[Stream]> {
        self.streams.rchunks_exact(self.streams.len().clamp(1, BLOCK))
    }

    /// The seconds from the sample's first arrival to that of a request.
    pub fn arrival(&self, index: usize) -> f64 {
        self.requests[index].arrival - self.requests[0].arrival
    }

    pub fn ttft(&self, index: usize) -> f64 {
        self.spans[index].first - self.arrival(index)
    }

    /// Whether the requests that ran beside this one are all in the sample.
    pub fn has_neighbours(&self, index: usize) -> bool {
        let span = self.spans[index];
        self.inside.first <= span.first && span.last <= self.inside.last
    }

    /// The prompt tokens of others that were prefilled while a request waited for its first token.
    pub fn prompts_ahead(&self, index: usize) -> f64 {
        let until = |time: f64| {
            let count = self.prefilled.partition_point(|&(step, _)| step <= time);
            self.prefilled[..count].last().map_or(0.0, |&(_, total)| total)
        };
        let all = until(self.spans[index].first) - until(self.arrival(index));
        (all - self.requests[index].work().prompt).max(0.0)
    }
}

/// The time from a request's first token to its last, in seconds since the sample began.
#[derive(Clone, Copy)]
pub struct Span {
    pub first: f64,
    pub last: f64,
}

impl Span {
    pub fn seconds(&self) -> f64 {
        self.last - self.first
    }
}

/// A request whose speed was seen, with the load that it met.
#[derive(Clone, Copy)]
pub struct Stream {
    /// Its place in [`Sample::requests`].
    pub index: usize,
    pub tpot: f64,
    /// The mean over its span, itself included.
    pub batch: Batch,
    /// The prompt tokens of others that were prefilled during its span, for each of its steps.
    pub prompts: f64,
    /// The mean of [`Step::amounts`] over its steps.
    pub(super) amounts: [f32; AMOUNTS],
}

impl Stream {
    /// The work in its mean step, for a server whose costs are linear: 1, the sequences, their
    /// context, and the prompt tokens.
    pub fn work(&self) -> [f64; 4] {
        [1.0, self.batch.sequences, self.batch.tokens, self.prompts]
    }
}

/// The requests that decode together.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Batch {
    pub sequences: f64,
    /// Their context.
    pub tokens: f64,
}

impl Batch {
    /// Takes the percentile of the sequences and that of the tokens, each by itself.
    pub(super) fn percentile(percent: f64, batches: impl Iterator<Item = Self> + Clone) -> Self {
        let of = |part: fn(Self) -> f64| percentile(percent, batches.clone().map(part));
        Self {
            sequences: of(|batch| batch.sequences).unwrap_or_default(),
            tokens: of(|batch| batch.tokens).unwrap_or_default(),
        }
    }
}

/// The prompts of one step.
struct Prefill {
    /// A moment before the step's tokens reached the tap.
    time: f64,
    prompts: f64,
    pairs: f64,
}

/// The work since the sample began. That of a stream is the difference of two of these.
#[derive(Clone, Copy, Default)]
struct Totals {
    /// The batch and its amounts, integrated over time.
    batch: Batch,
    decoding: [f64; AMOUNTS],
    /// What prompts added to their steps.
    prompts: f64,
    prefilling: [f64; AMOUNTS],
}

impl Totals {
    fn add_decoding(&mut self, batch: Batch, seconds: f64) {
        self.batch.sequences += batch.sequences * seconds;
        self.batch.tokens += batch.tokens * seconds;
        for (total, amount) in self.decoding.iter_mut().zip(Step::from(batch).amounts()) {
            *total += amount * seconds;
        }
    }

    fn add_prefill(&mut self, step: Step) {
        self.prompts += step.prompts;
        let (with, without) = (step.amounts(), Step::from(step.batch).amounts());
        self.prefilling = array::from_fn(|i| self.prefilling[i] + with[i] - without[i]);
    }

    fn since(&self, start: &Self, index: usize, seconds: f64, steps: u32) -> Stream {
        let steps = f64::from(steps);
        let amount = |i: usize| {
            (self.decoding[i] - start.decoding[i]) / seconds
                + (self.prefilling[i] - start.prefilling[i]) / steps
        };
        Stream {
            index,
            tpot: seconds / steps,
            batch: Batch {
                sequences: (self.batch.sequences - start.batch.sequences) / seconds,
                tokens: (self.batch.tokens - start.batch.tokens) / seconds,
            },
            prompts: (self.prompts - start.prompts) / steps,
            amounts: array::from_fn(|i| amount(i) as f32),
        }
    }
}

/// A request that was not streamed is given its neighbours' TTFT. Returns `None` if none has one.
fn spans(requests: &[Request]) -> Option<Vec<Span>> {
    let usual = |part: &[Request]| median(part.iter().filter_map(|it| it.ttft.map(f64::from)));
    let overall = usual(requests)?;
    let mut spans = Vec::with_capacity(requests.len());
    for neighbours in requests.chunks(NEIGHBOURS) {
        let usual_ttft = usual(neighbours).unwrap_or(overall);
        spans.extend(neighbours.iter().map(|request| {
            let arrival = request.arrival - requests[0].arrival;
            let duration = f64::from(request.duration);
            let ttft = request.ttft.map_or(usual_ttft.min(duration / 2.0), f64::from);
            Span { first: arrival + ttft.min(duration), last: arrival + duration }
        }));
    }
    Some(spans)
}

/// A block has this many streams, so that ten lie above its p98.
pub(super) const BLOCK: usize = 500;
const NEIGHBOURS: usize = 32;
/// A shorter answer's TPOT is mostly noise.
const MIN_OUTPUT: u32 = 8;
/// The tokens of one step reach the tap within this many seconds of each other.
const SAME_STEP: f64 = 0.001;

//! Works out, from the times of a replica's requests, what else ran during each of them.

use super::answer::Unknown;
use super::goal::Goal;
use super::rank::{median, percentile};
use super::request::Request;

/// A forecast uses at most this many of a replica's requests, the newest.
pub const MAX_REQUESTS: usize = 20_000;

/// A sample is a run of one replica's requests, with the load that each of them met.
pub struct Sample<'a> {
    /// In order of arrival.
    pub requests: &'a [Request],
    /// One for each request.
    pub spans: Vec<Span>,
    /// The requests that show the server's speed, in order of arrival. The others are only load.
    pub streams: Vec<Stream>,
    /// The p99 of what was in use when a request began to decode.
    pub peak: Batch,
    prefilled: Prefilled,
    /// The sample less its two edges, where requests ran beside others that are not in the sample.
    inside: Span,
}

/// A span is the time from a request's first token to its last, in seconds since the sample began.
#[derive(Clone, Copy)]
pub struct Span {
    pub first: f64,
    pub last: f64,
}

/// A stream is a request whose speed was seen, with the load that it met.
#[derive(Clone, Copy)]
pub struct Stream {
    /// Its place in [`Sample::requests`].
    pub index: usize,
    pub tpot: f64,
    /// The mean over its span, itself included.
    pub batch: Batch,
    /// The prompt tokens of others that were prefilled during its span, for each of its steps.
    pub prompts: f64,
}

/// A batch is the requests that decode together.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Batch {
    pub sequences: f64,
    /// What they hold in the KV cache.
    pub tokens: f64,
}

impl<'a> Sample<'a> {
    /// Fails unless the sample is long enough for a forecast.
    pub(super) fn new(requests: &'a [Request], goals: &[Goal]) -> Result<Self, Unknown> {
        if requests.len() < requests_needed(requests, goals) {
            return Err(Unknown::TooFewRequests);
        }
        let sample = Self::of_any_length(requests);
        sample.filter(|sample| sample.streams.len() >= 2 * BLOCK).ok_or(Unknown::TooFewStreams)
    }

    /// Returns `None` if no request has a TTFT.
    pub fn of_any_length(requests: &'a [Request]) -> Option<Self> {
        let spans = spans(requests)?;
        let (means, peak) = batches(requests, &spans);
        let prefilled = Prefilled::new(requests, &spans);

        let edge = percentile(95.0, spans.iter().map(Span::seconds)).unwrap_or_default();
        let end = spans.iter().map(|span| span.last).fold(0.0, f64::max);
        let inside = Span { first: edge, last: end - edge };
        let mut streams = Vec::new();
        for (index, (request, span)) in requests.iter().zip(&spans).enumerate() {
            let is_timed = request.ttft.is_some() && span.seconds() > 0.0;
            if is_timed && inside.covers(span) && request.output >= MIN_OUTPUT {
                let steps = f64::from(request.work().steps);
                streams.push(Stream {
                    index,
                    tpot: span.seconds() / steps,
                    batch: means[index],
                    prompts: prefilled.during(span) / steps,
                });
            }
        }
        Some(Self { requests, spans, streams, peak, prefilled, inside })
    }

    /// Cuts the streams into runs of equal length, with the newest first. The oldest streams may be
    /// left over.
    pub(super) fn blocks(&self) -> impl Iterator<Item = &[Stream]> {
        self.streams.rchunks_exact(BLOCK)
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
        self.inside.covers(&self.spans[index])
    }

    /// The prompt tokens of others that were prefilled while a request waited for its first token.
    pub fn prompts_ahead(&self, index: usize) -> f64 {
        let all = self.prefilled.until(self.spans[index].first + SAME_STEP)
            - self.prefilled.until(self.arrival(index));
        (all - self.requests[index].work().prompt).max(0.0)
    }
}

impl Stream {
    /// The amounts of work in its mean step, in the order of their costs.
    pub fn work(&self) -> [f64; 4] {
        [1.0, self.batch.sequences, self.batch.tokens, self.prompts]
    }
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

impl Span {
    pub fn seconds(&self) -> f64 {
        self.last - self.first
    }

    fn covers(&self, other: &Self) -> bool {
        self.first <= other.first && other.last <= self.last
    }
}

/// A sample must be long enough for its targets to allow ten misses.
fn requests_needed(requests: &[Request], goals: &[Goal]) -> usize {
    let allowance = |request: &Request| 1.0 - goals[usize::from(request.class)].target;
    let mean = requests.iter().map(allowance).sum::<f64>() / requests.len() as f64;
    ((10.0 / mean).round() as usize).clamp(MIN_REQUESTS, MAX_REQUESTS)
}

/// A request that was not streamed is given the usual TTFT. Returns `None` if none has one.
fn spans(requests: &[Request]) -> Option<Vec<Span>> {
    let usual_ttft = median(requests.iter().filter_map(|request| request.ttft.map(f64::from)))?;
    let span = |request: &Request| {
        let arrival = request.arrival - requests[0].arrival;
        let duration = f64::from(request.duration);
        let ttft = request.ttft.map_or(usual_ttft.min(duration / 2.0), f64::from);
        Span { first: arrival + ttft.min(duration), last: arrival + duration }
    };
    Some(requests.iter().map(span).collect())
}

/// Returns the mean batch during each span, and the peak.
fn batches(requests: &[Request], spans: &[Span]) -> (Vec<Batch>, Batch) {
    // An event is a time, the change in the number of sequences, and the request's index.
    let mut events = Vec::with_capacity(2 * spans.len());
    for (index, span) in (0u32..).zip(spans).filter(|(_, span)| span.seconds() > 0.0) {
        events.extend([(span.first, 1i8, index), (span.last, -1, index)]);
    }
    events.sort_unstable_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));

    let mut means = vec![Batch::default(); spans.len()];
    let mut at_starts = Vec::with_capacity(spans.len());
    let (mut running, mut integral, mut before) = (Batch::default(), Batch::default(), 0.0);
    for (time, change, index) in events {
        let (change, index) = (f64::from(change), index as usize);
        integral.sequences += running.sequences * (time - before);
        integral.tokens += running.tokens * (time - before);
        before = time;
        running.sequences += change;
        running.tokens += change * requests[index].work().size;
        // A span's mean is (the integral at its end − the integral at its start) ÷ its length.
        let weight = -change / spans[index].seconds();
        means[index].sequences += weight * integral.sequences;
        means[index].tokens += weight * integral.tokens;
        if change > 0.0 {
            at_starts.push(running);
        }
    }
    (means, Batch::percentile(99.0, at_starts.into_iter()))
}

/// This holds the time of each first token, in order, with the prompt tokens prefilled until then.
struct Prefilled(Vec<(f64, f64)>);

impl Prefilled {
    fn new(requests: &[Request], spans: &[Span]) -> Self {
        let prompts = requests.iter().map(|request| request.work().prompt);
        let mut totals: Vec<_> = spans.iter().map(|span| span.first).zip(prompts).collect();
        totals.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
        let mut total = 0.0;
        for (_, tokens) in &mut totals {
            total += *tokens;
            *tokens = total;
        }
        Self(totals)
    }

    fn during(&self, span: &Span) -> f64 {
        self.until(span.last + SAME_STEP) - self.until(span.first + SAME_STEP)
    }

    fn until(&self, time: f64) -> f64 {
        let count = self.0.partition_point(|&(first, _)| first <= time);
        self.0[..count].last().map_or(0.0, |&(_, total)| total)
    }
}

/// A block has this many streams, so that ten lie above its p98.
pub(super) const BLOCK: usize = 500;
const MIN_REQUESTS: usize = 2000;
/// A shorter answer's TPOT is mostly noise.
const MIN_OUTPUT: u32 = 8;
/// The tokens of one step reach the tap within this many seconds of each other.
const SAME_STEP: f64 = 0.001;

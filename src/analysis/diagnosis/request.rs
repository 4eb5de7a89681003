//! What the diagnosis needs to know of a request, whether it has ended or is still open.

use std::collections::HashMap;

use crate::analysis::row::{Micros, NameIds, Profile, Row};
use crate::meter::record::{Operation, Outcome, Verdict};

/// Times are in seconds, and lengths in tokens. An open request is one that ends now.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Request {
    /// Counted from 1970.
    pub arrival: f64,
    pub elapsed: f32,
    pub ttft: Option<f32>,
    /// The longest silence after the first output, an unfinished one included.
    pub max_gap: f32,
    /// The time since the last output of a stream that is open.
    pub silence: Option<f32>,
    pub bytes: Option<f32>,
    /// The other requests that were open at its arrival.
    pub in_flight: Option<u16>,
    /// Zero if it is not known.
    pub input: f64,
    pub cached: Option<f32>,
    /// The output that was seen.
    pub output: f32,
    /// The output that was asked for. That of an unfinished answer is filled in.
    pub answer: f32,
    /// The most that an unstreamed answer can have had, if anything limits it.
    pub max_output: Option<f32>,
    pub streamed: bool,
    /// Whether it is an open stream whose objectives still allow its silence.
    pub is_excused: bool,
    /// `None` while it is open.
    pub outcome: Option<Outcome>,
    /// An open request is `Excluded` until its verdict is certain.
    pub verdict: Verdict,
    pub ids: NameIds,
    /// The same for all requests of one model and labels, whatever version answered them.
    pub sender: u16,
}

impl Request {
    pub(super) fn end(&self) -> f64 {
        self.arrival + f64::from(self.elapsed)
    }

    pub(super) fn first_output(&self) -> Option<f64> {
        self.ttft.map(|ttft| self.arrival + f64::from(ttft))
    }

    /// The part of the prompt that was not cached.
    pub(super) fn fresh(&self) -> f64 {
        (self.input - f64::from(self.cached.unwrap_or_default())).max(0.0)
    }

    pub(super) fn is_miss(&self) -> bool {
        self.verdict.is_miss()
    }

    pub fn is_completed(&self) -> bool {
        self.outcome == Some(Outcome::Completed)
    }

    /// Whether it asked for work, even if the server did none.
    pub(super) fn is_load(&self) -> bool {
        !self.is_client_error()
    }

    pub(super) fn is_client_error(&self) -> bool {
        self.outcome == Some(Outcome::ClientError)
    }

    pub(super) fn is_unreachable(&self) -> bool {
        self.is_miss() && self.outcome == Some(Outcome::Unreachable)
    }

    /// A refusal is no error: it is how a server answers too much load.
    pub(super) fn is_error(&self) -> bool {
        use Outcome::*;
        self.is_miss() && matches!(self.outcome, Some(UpstreamError | Truncated))
    }

    pub(super) fn is_cut_by_the_tap(&self) -> bool {
        self.is_miss() && self.outcome == Some(Outcome::Shutdown)
    }
}

impl From<&Row> for Request {
    fn from(row: &Row) -> Self {
        let output = row.output.get().unwrap_or_default();
        let is_whole = row.is_completed() || !row.operation.is_none_or(Operation::generates);
        Self {
            arrival: row.arrival.seconds_since(Micros(0)),
            elapsed: row.elapsed,
            ttft: row.ttft.get(),
            max_gap: row.max_gap.get().unwrap_or_default(),
            silence: None,
            bytes: row.request_bytes.get(),
            in_flight: row.in_flight_at_start(),
            input: row.input.or_zero(),
            cached: row.cached_input.get(),
            output,
            answer: output,
            max_output: if is_whole {
                row.output.get().or(Some(0.0))
            } else {
                row.max_output.get()
            },
            streamed: row.streamed,
            is_excused: false,
            outcome: Some(row.outcome),
            verdict: row.verdict,
            ids: row.ids,
            sender: row.ids.profile,
        }
    }
}

/// Numbers the senders.
pub(super) fn find_senders<'a>(
    requests: impl Iterator<Item = &'a mut Request>,
    profiles: &[Profile],
) {
    let (mut by_names, mut by_profile) = (HashMap::new(), HashMap::new());
    for request in requests {
        let id = request.ids.profile;
        let Profile { model, labels, .. } = &profiles[usize::from(id)];
        request.sender =
            *by_profile.entry(id).or_insert_with(|| *by_names.entry((model, labels)).or_insert(id));
    }
}

/// Gives each unfinished request the lengths that it would have had, going by the finished ones of
/// its sender. Otherwise an overload would hide the load, for it keeps requests from finishing.
pub(super) fn fill_in_lengths(before: &mut [Request], window: &mut [Request], first_miss: usize) {
    let usual = Lengths::by_sender(before);
    let recent = Lengths::by_sender(&window[first_miss..]);
    let all = Lengths::of(if before.is_empty() { window.iter() } else { before.iter() });
    let fill_in = |request: &mut Request, own: Option<&Lengths>| {
        let like = own.unwrap_or(&all);
        if let Some(bytes) = request.bytes.filter(|_| like.bytes > 0.0) {
            request.input = f64::from(bytes) * like.sized_input / like.bytes;
        } else if request.input == 0.0 {
            request.input = like.input / like.requests.max(1.0);
        }
        if own.is_some() && like.cached > 0.0 {
            request.cached = Some((request.input * like.cached / like.input) as f32);
        }
        request.answer = request.answer.max((like.output / like.requests.max(1.0)) as f32);
    };
    for request in before.iter_mut().filter(|request| !request.is_completed()) {
        fill_in(request, usual.get(&request.sender));
    }
    for request in window.iter_mut().filter(|request| !request.is_completed()) {
        let newest = recent.get(&request.sender).filter(|it| it.requests >= 5.0);
        fill_in(request, newest.or(usual.get(&request.sender)));
    }
}

/// Sums over finished requests.
#[derive(Default)]
struct Lengths {
    requests: f64,
    input: f64,
    cached: f64,
    output: f64,
    bytes: f64,
    /// The input of those whose size is known.
    sized_input: f64,
}

impl Lengths {
    fn of<'a>(requests: impl Iterator<Item = &'a Request>) -> Self {
        let mut lengths = Self::default();
        requests.filter(|request| request.is_completed()).for_each(|request| lengths.add(request));
        lengths
    }

    fn by_sender(requests: &[Request]) -> HashMap<u16, Self> {
        let mut lengths = HashMap::<u16, Self>::new();
        for request in requests.iter().filter(|request| request.is_completed()) {
            lengths.entry(request.sender).or_default().add(request);
        }
        lengths
    }

    fn add(&mut self, request: &Request) {
        self.requests += 1.0;
        self.input += request.input;
        self.cached += request.input - request.fresh();
        self.output += f64::from(request.output);
        if let Some(bytes) = request.bytes {
            self.bytes += f64::from(bytes);
            self.sized_input += request.input;
        }
    }
}

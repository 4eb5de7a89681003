//! The open responses of one WebSocket, and the rules that say which of them an event belongs to.

use std::collections::VecDeque;

use crate::base::counter::SharedGuard;
use crate::meter::Moment;
use crate::meter::record::Api;
use crate::meter::wire::{Envelope, EventKind, MessageReader, ResponseState};
use crate::proxy::observe::Observed;

/// One open request on a WebSocket, with its response so far.
pub(super) struct Response {
    pub(super) observed: Observed,
    /// Counts it against the limit on open requests.
    pub(super) _admitted: SharedGuard,
    pub(super) state: ResponseState,
    /// When the request began, in the life of its WebSocket.
    pub(super) start: Moment,
    pub(super) is_transcription: bool,
    pub(super) lane: Option<String>,
    /// The id of the client's event that asked for it.
    pub(super) event_id: Option<String>,
    pub(super) id: Option<String>,
    /// Whether the server has begun the response.
    pub(super) has_begun: bool,
    /// An error that named no event, and that has refused this request if no response follows.
    pub(super) possible_refusal: Option<Box<(Envelope, MessageReader)>>,
    /// Whether an error has just ended the request ahead of it, whose response had no id yet.
    /// A `response.failed` that comes next is that response's.
    pub(super) follows_error: bool,
}

/// The open responses, the oldest first. A lane exists only through its open responses.
#[derive(Default)]
pub(super) struct Responses {
    pub(super) open: Vec<Response>,
    /// The latest responses that have ended. A late event of theirs belongs to no other.
    ended_ids: VecDeque<String>,
    /// Whether the client has sent an event without an id that the server may be about to refuse.
    pub(super) has_unanswered_event: bool,
}

impl Responses {
    pub(super) fn remove(&mut self, index: usize) -> Response {
        let mut response = self.open.remove(index);
        self.ended_ids.extend(response.id.take());
        if self.ended_ids.len() > MAX_ENDED_IDS {
            self.ended_ids.pop_front();
        }
        response
    }

    /// The index of the response that a server's event belongs to.
    pub(super) fn owner(&self, api: Api, event: &Envelope) -> Option<usize> {
        match event.kind? {
            EventKind::ResponseStart | EventKind::ResponsePart | EventKind::ResponseEnd => {
                self.owner_of_part(api, event)
            }
            EventKind::TranscriptionEnd => self.first(|it| it.is_transcription),
            EventKind::Error => self.owner_of_error(api, event),
            _ => None,
        }
    }

    /// Keeps a Realtime error that has no owner with the oldest request that it may have refused.
    pub(super) fn note_possible_refusal(&mut self, error: Envelope, message: MessageReader) {
        if error.error_event_id.is_none()
            && !error.blames_other
            && let Some(index) = self.first(|it| !it.has_begun && it.possible_refusal.is_none())
        {
            self.open[index].possible_refusal = Some(Box::new((error, message)));
        }
    }

    /// Notes that this error has ended a request whose response had no id yet.
    pub(super) fn note_early_error(&mut self, error: &Envelope) {
        if let Some(index) = self.first(self.in_lane_of(error)) {
            self.open[index].follows_error = !self.open[index].has_begun;
        }
    }

    fn owner_of_part(&self, api: Api, event: &Envelope) -> Option<usize> {
        let is_start = event.kind == Some(EventKind::ResponseStart);
        if let Some(id) = &event.response_id {
            if let Some(index) = self.first(|it| it.id.as_ref() == Some(id)) {
                return Some(index);
            }
            if !is_start && self.ended_ids.contains(id) {
                return None;
            }
        }
        let in_lane = self.in_lane_of(event);
        let is_realtime = api == Api::OpenaiRealtime;
        // Realtime runs several responses at once, so there a new id is a new response.
        if is_start || (is_realtime && event.response_id.is_some()) {
            return self.first(|it| in_lane(it) && !it.has_begun);
        }
        let begun = self.open.iter().rposition(|it| in_lane(it) && it.has_begun);
        // Realtime's tool calls can report after their response has ended.
        if is_realtime { begun } else { begun.or_else(|| self.first(in_lane)) }
    }

    fn owner_of_error(&self, api: Api, error: &Envelope) -> Option<usize> {
        let is_realtime = api == Api::OpenaiRealtime;
        if error.error_event_id.is_some() {
            // On Realtime, a response that has begun under a refused request is the server's own.
            let is_named = |it: &Response| it.event_id == error.error_event_id;
            return self.first(|it| is_named(it) && !(is_realtime && it.has_begun));
        }
        if !is_realtime {
            return self.first(self.in_lane_of(error));
        }
        if error.error_status.is_some() {
            return self.first(|it| !it.has_begun).or_else(|| self.first(|_| true));
        }
        // A response that has begun outlives an error. One that has not was refused, unless the
        // error may be about something else that the client sent.
        let is_refusal = error.blames_request || !(error.blames_other || self.has_unanswered_event);
        self.first(|it| {
            it.is_transcription || (is_refusal && !it.has_begun && it.event_id.is_none())
        })
    }

    /// Returns a test of whether a response is in this event's lane.
    fn in_lane_of(&self, event: &Envelope) -> impl Fn(&Response) -> bool {
        // A server that knows no lanes echoes none, and serves all requests in order.
        let ignores_lanes = event.lane.is_none() && self.first(|it| it.lane.is_none()).is_none();
        move |it| !it.is_transcription && (ignores_lanes || it.lane == event.lane)
    }

    fn first(&self, fits: impl Fn(&Response) -> bool) -> Option<usize> {
        self.open.iter().position(fits)
    }
}

/// The most requests that may be open on one WebSocket, in all its lanes together.
pub(super) const MAX_OPEN: usize = 128;
const MAX_ENDED_IDS: usize = 16;

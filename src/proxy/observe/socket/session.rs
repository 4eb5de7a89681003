//! Starts, feeds and ends the requests of one WebSocket, as its messages pass.

use std::mem;
use std::sync::Arc;
use std::time::Instant;

use super::handshake::Handshake;
use super::responses::{MAX_OPEN, Response, Responses};
use crate::meter::record::{Api, Fault, Operation};
use crate::meter::wire::{
    Envelope, EnvelopeReader, EventKind, Item, MessageReader, ResponseState, ResponseStatus, Route,
};
use crate::meter::{Ending, Moment};
use crate::proxy::observe::observation::Observation;
use crate::proxy::observe::recorder::Recorder;
use crate::proxy::observe::settings::Settings;

/// The surroundings in which something on a WebSocket is metered.
#[derive(Clone, Copy)]
pub struct SocketContext<'a> {
    pub recorder: &'a Recorder,
    /// The settings that a request gets if it starts now.
    pub settings: &'a Arc<Settings>,
    /// When it passed the tap, in the life of the socket.
    pub at: Moment,
    pub now: Instant,
}

/// Holds what the messages of one WebSocket add up to.
pub(super) struct Session {
    handshake: Box<Handshake>,
    pub(super) responses: Responses,
    model: Option<String>,
    /// When the user stopped speaking, as long as the server may answer that unasked.
    turn_end: Option<Moment>,
    started: u64,
    client_envelope: EnvelopeReader,
    /// The client's current message, for as long as it may turn out to be a request.
    draft: Option<Box<Observation>>,
    server_envelope: EnvelopeReader,
    server_message: Option<MessageReader>,
    /// Whether an unreadable message has been counted while no request was open.
    has_counted_idle_fault: bool,
}

impl Session {
    pub(super) fn new(handshake: Box<Handshake>) -> Self {
        Self {
            handshake,
            responses: Responses::default(),
            model: None,
            turn_end: None,
            started: 0,
            client_envelope: EnvelopeReader::default(),
            draft: None,
            server_envelope: EnvelopeReader::default(),
            server_message: None,
            has_counted_idle_fault: false,
        }
    }

    pub(super) fn client_text(&mut self, text: &[u8], cx: SocketContext<'_>) {
        self.client_envelope.feed(text);
        let draft = self.draft.take();
        if self.client_envelope.may_be_request() {
            let mut draft = draft.unwrap_or_else(|| self.observe(Operation::Chat, None, cx));
            draft.read_request(text);
            self.draft = Some(draft);
        }
    }

    pub(super) fn end_client_message(&mut self, cx: SocketContext<'_>) -> Result<(), Fault> {
        let draft = self.draft.take();
        let Some(event) = mem::take(&mut self.client_envelope).finish() else { return Ok(()) };
        match (event.kind, draft) {
            (Some(EventKind::Request), Some(draft)) => {
                self.end_refused(cx);
                return self.start(draft, &event, cx.at, cx);
            }
            (Some(EventKind::AudioCommit), _) if event.is_final => {
                let observation = self.observe(Operation::Transcription, None, cx);
                return self.start(observation, &event, cx.at, cx);
            }
            (Some(EventKind::AudioAppend), _) => return Ok(()),
            (Some(EventKind::Session), _) => self.model = event.model.or(self.model.take()),
            _ => {}
        }
        self.responses.has_unanswered_event |= event.event_id.is_none();
        Ok(())
    }

    pub(super) fn server_text(&mut self, text: &[u8], cx: SocketContext<'_>) {
        self.server_envelope.feed(text);
        let (api, counts_text) = (self.handshake.api, self.counts_text(cx));
        let text_budget = counts_text.then_some(&cx.recorder.text_budget);
        self.server_message.get_or_insert_with(|| MessageReader::new(api, text_budget)).feed(text);
    }

    pub(super) fn end_server_message(&mut self, cx: SocketContext<'_>) -> Result<(), Fault> {
        let envelope = mem::take(&mut self.server_envelope).finish();
        let Some(message) = self.server_message.take() else { return Ok(()) };
        let Some(event) = envelope else {
            self.skip(Fault::MalformedEvent, cx);
            return Ok(());
        };
        if let Some(index) = self.responses.owner(self.handshake.api, &event) {
            let follows_error = mem::take(&mut self.responses.open[index].follows_error);
            if !(follows_error && event.has_failed) {
                self.deliver(index, &event, message, cx);
            }
            return Ok(());
        }
        match event.kind {
            Some(EventKind::ResponseStart) => {
                let observation = self.observe(Operation::Chat, event.model.as_ref(), cx);
                let start = self.turn_end.take().unwrap_or(cx.at);
                self.start(observation, &event, start, cx)?;
                self.deliver(self.responses.open.len() - 1, &event, message, cx);
            }
            Some(EventKind::Session) => self.model = event.model.or(self.model.take()),
            Some(EventKind::SpeechStopped) => {
                self.end_refused(cx);
                self.turn_end = Some(cx.at);
            }
            Some(EventKind::TurnPassed) => self.turn_end = None,
            Some(EventKind::Error) if self.handshake.api == Api::OpenaiRealtime => {
                self.responses.note_possible_refusal(event, message);
            }
            Some(_) => {}
            None => self.skip(Fault::UnknownShape, cx),
        }
        self.responses.has_unanswered_event = false;
        Ok(())
    }

    /// Ends every open request.
    pub(super) fn close(self, ending: Ending, cx: SocketContext<'_>) {
        for response in self.responses.open {
            finish(response, ending, cx);
        }
    }

    /// Ends every open request as unreadable.
    pub(super) fn give_up(mut self, fault: Fault, cx: SocketContext<'_>) {
        if self.responses.open.is_empty() {
            cx.recorder.metrics.count_fault(fault);
        }
        for response in &mut self.responses.open {
            response.observation.end_unreadable(cx.at.since(response.start), fault);
        }
        self.close(Ending::Clean, cx);
    }

    /// Makes an observation that is not counted yet.
    fn observe(
        &self,
        operation: Operation,
        model: Option<&String>,
        cx: SocketContext<'_>,
    ) -> Box<Observation> {
        let Handshake { upstream, api, query_model, headers, .. } = &*self.handshake;
        let model = model.or(query_model.as_ref()).or(self.model.as_ref());
        let route = Route::on_socket(*api, operation, model.cloned());
        Observation::new(route, cx.recorder, cx.settings, upstream, headers, self.counts_text(cx))
    }

    /// A tokenizer cannot count audio, or a conversation that the server holds.
    fn counts_text(&self, cx: SocketContext<'_>) -> bool {
        self.handshake.api != Api::OpenaiRealtime && cx.settings.has_tokenizers()
    }

    fn start(
        &mut self,
        mut observation: Box<Observation>,
        event: &Envelope,
        start: Moment,
        cx: SocketContext<'_>,
    ) -> Result<(), Fault> {
        // Leaving one request out would give its events to the next in its lane.
        if self.responses.open.len() == MAX_OPEN {
            return Err(Fault::TooManyResponses);
        }
        let id = self.handshake.upstream_request_id.clone();
        observation.start_on_socket(id, cx.at.since(start).elapsed, cx.recorder, cx.now);
        self.started += 1;
        self.responses.open.push(Response {
            observation,
            state: ResponseState::default(),
            start,
            serial: self.started,
            is_transcription: event.kind == Some(EventKind::AudioCommit),
            lane: event.lane.clone(),
            event_id: event
                .event_id
                .clone()
                .filter(|_| event.kind != Some(EventKind::ResponseStart)),
            id: None,
            has_begun: false,
            possible_refusal: None,
            follows_error: false,
        });
        Ok(())
    }

    /// Ends the requests that have had an error and still no response. They would otherwise take
    /// the response to the next request or turn.
    fn end_refused(&mut self, cx: SocketContext<'_>) {
        for index in (0..self.responses.open.len()).rev() {
            if let Some(refusal) = self.responses.open[index].possible_refusal.take() {
                let (error, message) = *refusal;
                self.deliver(index, &error, message, cx);
            }
        }
    }

    /// Gives a server's event to the response at `index`, and ends that if the event is its last.
    fn deliver(
        &mut self,
        index: usize,
        event: &Envelope,
        mut message: MessageReader,
        cx: SocketContext<'_>,
    ) {
        let response = &mut self.responses.open[index];
        let at = cx.at.since(response.start);
        response.has_begun = true;
        response.possible_refusal = None;
        if response.id.is_none() {
            response.id.clone_from(&event.response_id);
            response.observation.name_response(event);
        }
        match (event.kind, event.error_status) {
            (Some(EventKind::Error), Some(status)) if !response.observation.has_output() => {
                response.observation.refuse(at, status);
            }
            _ => {
                let item = message.finish(&mut response.state, event.status);
                response.observation.response_item(at, item, cx.now);
            }
        }
        if let Some(EventKind::ResponseStart | EventKind::ResponsePart) = event.kind {
            return;
        }
        let is_early_error = event.kind == Some(EventKind::Error) && response.id.is_none();
        let response = self.responses.remove(index);
        if is_early_error && self.handshake.api != Api::OpenaiRealtime {
            self.responses.note_early_error(event);
        }
        // The client has asked for the answer to this turn itself.
        self.turn_end.take_if(|turn_end| turn_end.elapsed <= response.start.elapsed);
        let is_cancelled = event.status == Some(ResponseStatus::Cancelled);
        finish(response, if is_cancelled { Ending::ClientLeft } else { Ending::Clean }, cx);
    }

    /// Notes a server's message that cannot be read. It may have been the oldest request's output.
    fn skip(&mut self, fault: Fault, cx: SocketContext<'_>) {
        match self.responses.open.first_mut() {
            Some(Response { observation, start, .. }) => {
                observation.response_item(cx.at.since(*start), Item::Skipped(fault), cx.now);
            }
            // A socket that speaks another protocol would otherwise count every message.
            None if self.has_counted_idle_fault => {}
            None => {
                self.has_counted_idle_fault = true;
                cx.recorder.metrics.count_fault(fault);
            }
        }
    }
}

fn finish(mut response: Response, ending: Ending, cx: SocketContext<'_>) {
    response.observation.response_end(cx.at.since(response.start), ending);
    response.observation.finish(cx.recorder, cx.now);
}

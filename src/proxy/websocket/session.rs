//! Starts, feeds and ends the requests of one WebSocket, as its messages pass.

use std::mem;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use super::Handshake;
use super::responses::{MAX_OPEN, Response, Responses};
use crate::meter::record::{Api, Fault, Operation};
use crate::meter::wire::{
    Envelope, EnvelopeReader, EventKind, Item, MessageReader, ResponseState, ResponseStatus, Route,
};
use crate::meter::{Ending, Moment};
use crate::proxy::observe::{ClientValues, Draft, Recorder, Rules, Source};
use crate::proxy::stopwatch::Stopwatch;
use crate::proxy::worker::ThreadState;

#[derive(Clone, Copy)]
pub(super) struct When {
    /// When the bytes passed the tap, in the life of the WebSocket.
    pub(super) at: Moment,
    /// When they are read.
    pub(super) now: Instant,
}

/// What the messages of one WebSocket add up to.
pub(super) struct Session {
    thread: Rc<ThreadState>,
    handshake: Box<Handshake>,
    stopwatch: Rc<Stopwatch>,
    rules: Arc<Rules>,
    /// What those rules take from the handshake. It is kept, since decoding a JWT is slow.
    client_values: ClientValues,
    responses: Responses,
    model: Option<String>,
    /// When the user stopped speaking, as long as the server may answer that unasked.
    turn_end: Option<Moment>,
    client_envelope: EnvelopeReader,
    /// The client's current message, for as long as it may turn out to be a request.
    draft: Option<Draft>,
    server_envelope: EnvelopeReader,
    server_message: Option<MessageReader>,
    /// Whether an unreadable message has been counted while no request was open.
    has_counted_idle_fault: bool,
}

impl Session {
    pub(super) fn new(
        thread: Rc<ThreadState>,
        handshake: Box<Handshake>,
        stopwatch: Rc<Stopwatch>,
    ) -> Self {
        let rules = thread.proxy.loaded().rules.clone();
        Self {
            client_values: ClientValues::new(&handshake.headers, &rules),
            rules,
            thread,
            handshake,
            stopwatch,
            responses: Responses::default(),
            model: None,
            turn_end: None,
            client_envelope: EnvelopeReader::default(),
            draft: None,
            server_envelope: EnvelopeReader::default(),
            server_message: None,
            has_counted_idle_fault: false,
        }
    }

    pub(super) fn client_text(&mut self, text: &[u8]) {
        self.client_envelope.feed(text);
        let draft = self.draft.take();
        if self.client_envelope.may_be_request() {
            let draft = draft.unwrap_or_else(|| self.new_draft(Operation::Chat, None));
            draft.read_request(text);
            self.draft = Some(draft);
        }
    }

    pub(super) fn end_client_message(&mut self, when: When) -> Result<(), Fault> {
        let draft = self.draft.take();
        let Some(event) = mem::take(&mut self.client_envelope).finish() else { return Ok(()) };
        match (event.kind, draft) {
            (Some(EventKind::Request), Some(draft)) => {
                self.end_refused(when);
                return self.start(draft, &event, when.at, when);
            }
            (Some(EventKind::AudioCommit), _) if event.is_final => {
                let draft = self.new_draft(Operation::Transcription, None);
                return self.start(draft, &event, when.at, when);
            }
            (Some(EventKind::AudioAppend), _) => return Ok(()),
            (Some(EventKind::Session), _) => self.model = event.model.or(self.model.take()),
            _ => {}
        }
        self.responses.has_unanswered_event |= event.event_id.is_none();
        Ok(())
    }

    pub(super) fn server_text(&mut self, text: &[u8]) {
        self.server_envelope.feed(text);
        let is_countable = self.is_countable();
        let message = self.server_message.get_or_insert_with(|| {
            let keeps_text =
                is_countable && self.rules.has_tokenizer(&self.handshake.server.known());
            let budget = self.thread.proxy.recorder.text_budget();
            MessageReader::new(self.handshake.api, keeps_text.then_some(budget))
        });
        message.feed(text);
    }

    pub(super) fn end_server_message(&mut self, when: When) -> Result<(), Fault> {
        let envelope = mem::take(&mut self.server_envelope).finish();
        let Some(message) = self.server_message.take() else { return Ok(()) };
        let Some(event) = envelope else {
            self.skip(Fault::MalformedEvent, when);
            return Ok(());
        };
        if let Some(index) = self.responses.owner(self.handshake.api, &event) {
            let follows_error = mem::take(&mut self.responses.open[index].follows_error);
            if !(follows_error && event.has_failed) {
                self.deliver(index, &event, message, when);
            }
            return Ok(());
        }
        match event.kind {
            Some(EventKind::ResponseStart) => {
                let draft = self.new_draft(Operation::Chat, event.model.as_ref());
                let start = self.turn_end.take().unwrap_or(when.at);
                self.start(draft, &event, start, when)?;
                self.deliver(self.responses.open.len() - 1, &event, message, when);
            }
            Some(EventKind::Session) => self.model = event.model.or(self.model.take()),
            Some(EventKind::SpeechStopped) => {
                self.end_refused(when);
                self.turn_end = Some(when.at);
            }
            Some(EventKind::TurnPassed) => self.turn_end = None,
            Some(EventKind::Error) if self.handshake.api == Api::OpenaiRealtime => {
                self.responses.note_possible_refusal(event, message);
            }
            Some(_) => {}
            None => self.skip(Fault::UnknownShape, when),
        }
        self.responses.has_unanswered_event = false;
        Ok(())
    }

    /// Ends every open request.
    pub(super) fn close(mut self, ending: Ending, when: When) {
        for response in mem::take(&mut self.responses.open) {
            self.finish(response, ending, when);
        }
    }

    /// Ends every open request as unreadable.
    pub(super) fn give_up(self, fault: Fault, when: When) {
        if self.responses.open.is_empty() {
            self.thread.proxy.metrics.count_fault(fault);
        }
        for response in &self.responses.open {
            response.observed.get().end_unreadable(when.at, fault);
        }
        self.close(Ending::Clean, when);
    }

    fn recorder(&self) -> &Recorder {
        &self.thread.proxy.recorder
    }

    fn new_draft(&mut self, operation: Operation, model: Option<&String>) -> Draft {
        self.follow_reload();
        let Handshake { server, api, query_model, headers, .. } = &*self.handshake;
        let model = model.or(query_model.as_ref()).or(self.model.as_ref());
        let route = Route::on_websocket(*api, operation, model.cloned());
        let (rules, stopwatch, client_values) =
            (&self.rules, &self.stopwatch, self.client_values.clone());
        let source = Source { server, rules, headers, client_values, stopwatch };
        Draft::new(route, source, self.recorder(), self.is_countable())
    }

    /// Takes the newest classes and labels, and what is now known of the same server.
    fn follow_reload(&mut self) {
        let loaded = self.thread.proxy.loaded();
        if Arc::ptr_eq(&loaded.rules, &self.rules) {
            return;
        }
        self.rules = loaded.rules.clone();
        self.client_values = ClientValues::new(&self.handshake.headers, &self.rules);
        if let Some(server) = loaded.same_server(&self.handshake.server) {
            self.handshake.server = server.clone();
        }
    }

    /// A tokenizer cannot count audio, or a conversation that the server holds.
    fn is_countable(&self) -> bool {
        self.handshake.api != Api::OpenaiRealtime
    }

    fn start(
        &mut self,
        draft: Draft,
        event: &Envelope,
        start: Moment,
        when: When,
    ) -> Result<(), Fault> {
        // Leaving one request out would give its events to the next in its lane.
        let proxy = &self.thread.proxy;
        let admitted = proxy.limiter.admit_websocket_request(proxy.loaded().limits);
        let Some(_admitted) = admitted.filter(|_| self.responses.open.len() < MAX_OPEN) else {
            return Err(Fault::TooManyResponses);
        };
        let id = self.handshake.upstream_request_id.clone();
        let observed = draft.open_on_websocket(&self.thread, start, id, when.now);
        self.responses.open.push(Response {
            observed,
            _admitted,
            state: ResponseState::default(),
            start,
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
    fn end_refused(&mut self, when: When) {
        for index in (0..self.responses.open.len()).rev() {
            if let Some(refusal) = self.responses.open[index].possible_refusal.take() {
                let (error, message) = *refusal;
                self.deliver(index, &error, message, when);
            }
        }
    }

    /// Gives a server's event to the response at `index`, and ends that if the event is its last.
    fn deliver(&mut self, index: usize, event: &Envelope, mut message: MessageReader, when: When) {
        let response = &mut self.responses.open[index];
        response.has_begun = true;
        response.possible_refusal = None;
        if response.id.is_none() {
            response.id.clone_from(&event.response_id);
            response.observed.get().name_response(event);
        }
        match (event.kind, event.error_status) {
            (Some(EventKind::Error), Some(status)) if !response.observed.get().has_output() => {
                response.observed.get().refuse(when.at, status);
            }
            _ => {
                let item = message.finish(&mut response.state, event.status);
                response.observed.get().response_item(when.at, item, when.now);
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
        self.finish(response, if is_cancelled { Ending::ClientLeft } else { Ending::Clean }, when);
    }

    /// Notes a server's message that cannot be read. It may have been the oldest request's output.
    fn skip(&mut self, fault: Fault, when: When) {
        match self.responses.open.first() {
            Some(oldest) => {
                oldest.observed.get().response_item(when.at, Item::Skipped(fault), when.now)
            }
            // A WebSocket that speaks another protocol would otherwise count every message.
            None if self.has_counted_idle_fault => {}
            None => {
                self.has_counted_idle_fault = true;
                self.thread.proxy.metrics.count_fault(fault);
            }
        }
    }

    fn finish(&self, response: Response, ending: Ending, when: When) {
        response.observed.get().response_end(when.at, ending);
        response.observed.finish(self.recorder(), when.now);
    }
}

//! Reads the JSON documents that a framing delimits, and finds out which dialect they are in.

use std::mem;

use super::builder::{EventBuilder, Field, ResponseState};
use super::dialect::{self, Dialect};
use super::event::{Event, Failure};
use super::json::{MAX_PRECEDENT, Parser, Precedent};
use super::request::Request;
use super::text::TextRetention;
use crate::base::budget::Budget;
use crate::meter::record::{Fault, Purpose};

/// One thing that was found in a response's body.
#[derive(Clone, Copy)]
pub enum Item<'a> {
    Event(&'a Event, &'static Dialect),
    /// The `[DONE]` marker, which is the terminal event of only some dialects.
    Done(&'static Dialect),
    /// The end of a body that is one JSON value.
    End,
    /// Something that could not be read. Reading goes on after it.
    Skipped(Fault),
}

/// Turns one document after another into items.
///
/// A framing passes a document's bytes to [`feed`](Self::feed), and then calls [`end`](Self::end).
/// Each document is read in every dialect that the path allows, until one dialect recognises one.
#[derive(Default)]
pub(super) struct Documents {
    /// The dialects that are still possible, the likeliest first. There is always at least one.
    candidates: Vec<Candidate>,
    state: DocumentState,
    /// Whether the framing has labelled the current document as an error.
    is_error: bool,
    /// Whether the current document may hold anything, as a keep-alive may.
    allows_anything: bool,
    /// The choice that the current document answers, if it is an element of a batch.
    pub(super) batch_index: Option<u32>,
    rising_index: RisingIndex,
    precedent: Option<Precedent<Field>>,
    /// How many documents in a row the precedent has not fitted.
    misses: u32,
    /// The start of a document that is held back, so that it can be read in one piece.
    staged: Vec<u8>,
}

/// One dialect in which the response is being tried.
struct Candidate {
    dialect: &'static Dialect,
    parser: Parser<Field>,
    builder: EventBuilder,
}

/// How far the current document has been read.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum DocumentState {
    /// Nothing but whitespace has come.
    #[default]
    Empty,
    Open,
    Complete,
    /// So many bytes of `[DONE]` have come.
    DoneMarker(usize),
    Malformed,
}

/// What a document turned out to be.
#[derive(PartialEq, Eq)]
pub(super) enum DocumentKind {
    NoEvent,
    /// An event after which the answer goes on.
    Partial,
    /// An event that ends an answer.
    Final,
}

impl Documents {
    pub(super) fn new(request: &Request, text_budget: Option<&Budget>) -> Self {
        let candidates = request.apis().iter().map(|&api| {
            let dialect = dialect::of(api);
            let retention = TextRetention::new(text_budget.map(Budget::share), dialect.text_prefix);
            let mut builder = EventBuilder::new(retention);
            builder.response.echo = request.echo();
            builder.response.is_background = request.purpose() == Some(Purpose::Background);
            Candidate { dialect, parser: Parser::new(&dialect.shape), builder }
        });
        let rising_index =
            if request.choices() == 1 { RisingIndex::Possible } else { RisingIndex::RuledOut };
        Self { candidates: candidates.collect(), rising_index, ..Self::default() }
    }

    pub(super) fn state(&self) -> DocumentState {
        self.state
    }

    /// What the likeliest dialect has learnt about the response.
    pub(super) fn response(&self) -> &ResponseState {
        &self.candidates[0].builder.response
    }

    pub(super) fn keep_no_text(&mut self) {
        for candidate in &mut self.candidates {
            candidate.builder.keep_no_text();
        }
    }

    /// Makes the current document an error, whatever it holds.
    pub(super) fn mark_error(&mut self) {
        self.is_error = true;
    }

    /// Makes it no fault if the current document cannot be read.
    pub(super) fn allow_anything(&mut self) {
        self.allows_anything = true;
    }

    /// Makes the current document unreadable, because what held it was.
    pub(super) fn mark_malformed(&mut self) {
        self.feed_staged();
        self.state = DocumentState::Malformed;
    }

    /// Takes bytes that all belong to the current document, which is a JSON object or `[DONE]`.
    pub(super) fn feed(&mut self, mut input: &[u8]) {
        while let Some(&first) = input.first() {
            match self.state {
                DocumentState::Malformed => return,
                DocumentState::Open => self.parse(&mut input),
                _ if first.is_ascii_whitespace() => input = &input[1..],
                DocumentState::Empty if first == b'{' => self.state = DocumentState::Open,
                DocumentState::Empty if first == DONE[0] => {
                    self.state = DocumentState::DoneMarker(1);
                    input = &input[1..];
                }
                DocumentState::DoneMarker(seen) if DONE.get(seen) == Some(&first) => {
                    self.state = DocumentState::DoneMarker(seen + 1);
                    input = &input[1..];
                }
                _ => self.state = DocumentState::Malformed,
            }
        }
    }

    /// Like [`feed`](Self::feed), for a framing that gives even a short document in pieces.
    pub(super) fn stage(&mut self, input: &[u8]) {
        if self.staged.len() + input.len() <= MAX_PRECEDENT {
            return self.staged.extend_from_slice(input);
        }
        self.feed_staged();
        self.feed(input);
    }

    fn feed_staged(&mut self) {
        if !self.staged.is_empty() {
            let mut staged = mem::take(&mut self.staged);
            self.feed(&staged);
            staged.clear();
            self.staged = staged;
        }
    }

    /// Takes bytes up to the end of the current JSON value, and leaves the rest in `input`.
    pub(super) fn parse(&mut self, input: &mut &[u8]) {
        let [Candidate { dialect, parser, builder }] = &mut self.candidates[..] else {
            return self.parse_in_each_dialect(input);
        };
        let all = *input;
        let is_start = parser.is_at_start();
        if is_start
            && let Some(length) = self.precedent.as_ref().and_then(|it| it.read(all, builder))
        {
            *input = &all[length..];
            self.state = DocumentState::Complete;
            self.misses = 0;
            return;
        }
        let shape = &dialect.shape;
        self.parse_in_each_dialect(input);
        if is_start && self.state == DocumentState::Complete {
            self.misses = self.misses.saturating_add(1);
            // A stream opens and closes with a few odd events, and in some no two are alike.
            if self.misses.is_multiple_of(3) && (self.misses / 3).is_power_of_two() {
                self.precedent = Precedent::new(shape, &all[..all.len() - input.len()]);
            }
        }
    }

    fn parse_in_each_dialect(&mut self, input: &mut &[u8]) {
        let all = *input;
        let mut previous = None;
        for Candidate { parser, builder, .. } in &mut self.candidates {
            *input = all;
            if parser.feed(input, builder).is_err() {
                self.state = DocumentState::Malformed;
                return;
            }
            self.state =
                if parser.is_done() { DocumentState::Complete } else { DocumentState::Open };
            // Dialects skip different parts, so in a malformed document they can stop at different
            // places. In a valid one they cannot.
            let reached = (self.state, input.len());
            if previous.is_some_and(|previous| previous != reached) {
                self.state = DocumentState::Malformed;
                return;
            }
            previous = Some(reached);
        }
    }

    /// Ends the current document, and emits the item that it makes, if any.
    pub(super) fn end(&mut self, emit: &mut impl FnMut(Item<'_>)) -> DocumentKind {
        self.feed_staged();
        let state = mem::take(&mut self.state);
        let is_error = mem::take(&mut self.is_error);
        let allows_anything = mem::take(&mut self.allows_anything);
        if state == DocumentState::Empty && !is_error {
            return DocumentKind::NoEvent;
        }
        self.finish_events(state, is_error);
        self.choose_dialect();

        let Candidate { dialect, builder, .. } = &mut self.candidates[0];
        let kind = if !builder.is_recognised && builder.event.failure.is_none() {
            DocumentKind::NoEvent
        } else if builder.is_final() {
            DocumentKind::Final
        } else {
            DocumentKind::Partial
        };
        if kind != DocumentKind::NoEvent {
            self.rising_index.renumber(&mut builder.event);
            emit(Item::Event(&builder.event, dialect));
        } else if state == DocumentState::DoneMarker(DONE.len()) {
            emit(Item::Done(dialect));
        } else if allows_anything || matches!(&builder.type_name[..], b"ping" | b"keepalive") {
            // A keep-alive may hold anything.
        } else if state == DocumentState::Complete {
            emit(Item::Skipped(Fault::UnknownShape));
        } else {
            emit(Item::Skipped(Fault::MalformedEvent));
        }

        self.discard();
        kind
    }

    /// Forgets the current document, however much of it has come.
    pub(super) fn discard(&mut self) {
        self.feed_staged();
        self.state = DocumentState::Empty;
        self.is_error = false;
        for candidate in &mut self.candidates {
            candidate.parser.reset();
            candidate.builder.clear();
        }
    }

    /// Emits an error that the framing itself reports, in place of the current document.
    pub(super) fn emit_failure(&mut self, failure: Failure, emit: &mut impl FnMut(Item<'_>)) {
        self.discard();
        let Candidate { dialect, builder, .. } = &mut self.candidates[0];
        builder.event.failure = Some(failure);
        emit(Item::Event(&builder.event, dialect));
        builder.clear();
    }

    /// Emits a piece of a body that is not made of documents.
    pub(super) fn emit_bytes(&mut self, is_output: bool, emit: &mut impl FnMut(Item<'_>)) {
        let Candidate { dialect, builder, .. } = &mut self.candidates[0];
        builder.delta.media = is_output;
        builder.close_choice();
        emit(Item::Event(&builder.event, dialect));
        builder.clear();
    }

    /// Emits a terminal event, for an answer that has none of its own.
    pub(super) fn emit_terminal(&mut self, emit: &mut impl FnMut(Item<'_>)) {
        let Candidate { dialect, builder, .. } = &mut self.candidates[0];
        builder.clear();
        builder.event.done = true;
        emit(Item::Event(&builder.event, dialect));
    }

    /// Ends the body. A document that was cut short is dropped, and is not reported as malformed.
    pub(super) fn finish(&mut self, emit: &mut impl FnMut(Item<'_>)) {
        let is_cut_short = match self.state {
            DocumentState::DoneMarker(seen) => seen < DONE.len(),
            state => state == DocumentState::Open,
        };
        if !is_cut_short || self.is_error {
            self.end(emit);
        }
    }

    /// Lets each dialect finish its event, or discards the events of an incomplete document.
    fn finish_events(&mut self, state: DocumentState, is_error: bool) {
        let is_undecided = self.candidates.len() > 1;
        for Candidate { dialect, builder, .. } in &mut self.candidates {
            if state == DocumentState::Complete {
                builder.delta.index = self.batch_index.or(builder.delta.index);
                (dialect.finish_event)(builder);
            } else if is_undecided {
                // How much each candidate read depends on where the pieces were cut, and the
                // result must not.
                builder.reset();
            } else {
                builder.clear();
            }
            builder.has_error |= is_error;
            builder.classify_error();
        }
    }

    /// Drops the other candidates once one has recognised a document.
    fn choose_dialect(&mut self) {
        if self.candidates.len() > 1
            && let Some(chosen) = self.candidates.iter().position(|it| it.builder.is_recognised)
        {
            self.candidates = vec![self.candidates.swap_remove(chosen)];
        }
    }
}

const DONE: &[u8] = b"[DONE]";

/// Follows the index of a response's events for as long as it rises with each.
#[derive(Clone, Copy, Debug, Default)]
enum RisingIndex {
    /// One choice was asked for, and no event has named it yet.
    Possible,
    Rising {
        first: u32,
        last: u32,
    },
    /// Each index is a choice of its own.
    #[default]
    RuledOut,
}

impl RisingIndex {
    /// Gives the event's choice the first index of the run, if it continues the run.
    fn renumber(&mut self, event: &mut Event) {
        let delta = match event.deltas_mut() {
            [] => return,
            [delta] => delta,
            _ => {
                *self = Self::RuledOut;
                return;
            }
        };
        let index = delta.index();
        let first = match *self {
            Self::Possible => index,
            Self::Rising { first, last } if index > last => first,
            // An event that only ends the answer has no new token to number.
            Self::Rising { first, last } if index == last && !delta.has_output() => first,
            Self::Rising { .. } | Self::RuledOut => {
                *self = Self::RuledOut;
                return;
            }
        };
        *self = match delta.finish {
            Some(_) => Self::RuledOut,
            None => Self::Rising { first, last: index },
        };
        delta.index = Some(first);
        event.usage_choice = event.usage_choice.and(Some(first));
    }
}

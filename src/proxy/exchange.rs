//! One open request and its response.
//!
//! An exchange tells its [`Lifecycle`] and its observation what happens, and carries out what the
//! life cycle decides. Its two bodies and the tick share it.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::convert::Infallible;
use std::error::Error;
use std::future::{pending, poll_fn};
use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use hyper::StatusCode;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::http::response;
use tokio::task::spawn_local;

use super::client::Client;
use super::discovery::Server;
use super::headers::clean_trailers;
use super::limits::Permit;
use super::local::{Registration, Signal, WakerSlot};
use super::observe::{Observed, Recorder};
use super::stopwatch::Stopwatch;
use super::worker::ThreadState;
use crate::base::pause::timeout;
use crate::meter::lifecycle::{Action, DISCARD_TIME, Event, Lifecycle, Timeouts, Upload};
use crate::meter::record::ErrorCode;
use crate::meter::{Ending, Metered, Wait};
use crate::net::upstream::PutBack;

/// A request and its response, from the request's head until it is recorded.
pub(super) struct Exchange {
    context: ExchangeContext,
    /// The task that waits for the response's head or its next bytes.
    response_task: WakerSlot,
    /// The task that sends the request's body.
    upload_task: WakerSlot,
    inner: RefCell<Inner>,
}

/// What an exchange refers to. None of it changes while the exchange lasts.
pub(super) struct ExchangeContext {
    pub(super) thread: Rc<ThreadState>,
    pub(super) client: Rc<Client>,
    /// Drops the request: with its connection over HTTP/1.1, and alone over HTTP/2.
    pub(super) kill: Rc<Signal>,
    pub(super) server: Arc<Server>,
    pub(super) client_timeout: Option<Duration>,
    /// Starts when the request's head arrived.
    pub(super) stopwatch: Rc<Stopwatch>,
}

struct Inner {
    lifecycle: Lifecycle,
    /// Present for as long as there is something to meter.
    observed: Option<Observed>,
    /// Present for as long as it is being read.
    request_body: Option<Incoming>,
    /// Keeps the exchange in the thread's registry, and counted against the limit on requests.
    registration: Option<(Registration<Exchange>, Permit)>,
}

impl Exchange {
    pub(super) fn open(
        context: ExchangeContext,
        permit: Permit,
        body: Incoming,
        observed: Option<Observed>,
    ) -> CloseOnDrop {
        context.client.request_began();
        let is_empty = body.is_end_stream();
        let exchange = Rc::new(Self {
            context,
            response_task: WakerSlot::default(),
            upload_task: WakerSlot::default(),
            inner: RefCell::new(Inner {
                lifecycle: Lifecycle::new(),
                observed,
                request_body: Some(body),
                registration: None,
            }),
        });
        let registration = exchange.context.thread.exchanges.register(exchange.clone());
        exchange.inner.borrow_mut().registration = Some((registration, permit));
        if is_empty {
            exchange.end_upload(Event::UploadEnd, exchange.context.stopwatch.start());
        }
        CloseOnDrop(exchange)
    }

    pub(super) fn client(&self) -> &Rc<Client> {
        &self.context.client
    }

    /// Gives an event to the life cycle, and carries out its decision.
    ///
    /// The action is returned too, because only the caller can resend.
    pub(super) fn handle(self: &Rc<Self>, event: Event) -> Option<Action> {
        let action = self.inner.borrow_mut().lifecycle.handle(event)?;
        match action {
            Action::Resend => {}
            Action::Abort => self.response_task.wake(),
            Action::DropClient => self.context.kill.fire(),
            Action::EndAndDiscard(ending) => {
                self.end_response(ending, Instant::now());
                spawn_local(self.clone().discard_upload());
            }
            Action::EndAndRecord(ending) => {
                let now = Instant::now();
                self.end_response(ending, now);
                self.record(now);
            }
            Action::Record => self.record(Instant::now()),
        }
        Some(action)
    }

    /// Reads the next frame of the request's body, and shows it to the meter.
    fn poll_upload(
        self: &Rc<Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyBroken>>> {
        let mut inner = self.inner.borrow_mut();
        let Some(body) = &mut inner.request_body else {
            let is_complete = inner.lifecycle.upload() == Upload::Complete;
            return Poll::Ready(if is_complete { None } else { Some(Err(BodyBroken)) });
        };
        let polled = Pin::new(&mut *body).poll_frame(cx);
        let is_last = has_no_more_frames(body, self.context.server.endpoint.config.http2);
        let now = Instant::now();
        let Poll::Ready(mut frame) = polled else {
            self.context.stopwatch.begin_wait(Wait::Upload, now);
            return Poll::Pending;
        };
        if let Some(Ok(frame)) = &frame
            && let Some(data) = frame.data_ref()
            && let Some(observed) = &inner.observed
        {
            observed.get().request_bytes(data, self.recorder(), now);
        }
        // The time that the meter took was not the server's either.
        self.context.stopwatch.end_wait(Wait::Upload);
        drop(inner);

        match &mut frame {
            Some(Ok(frame)) if frame.is_data() && !is_last => {}
            Some(Ok(last)) => {
                clean_trailers(last);
                self.end_upload(Event::UploadEnd, now);
            }
            None => self.end_upload(Event::UploadEnd, now),
            Some(Err(error)) => self.end_upload(Event::UploadBroken(upload_ending(error)), now),
        }
        Poll::Ready(frame.map(|frame| frame.map_err(|_| BodyBroken)))
    }

    /// Whether the request is metered, and its response is a stream.
    pub(super) fn is_streamed(&self) -> bool {
        self.inner.borrow().observed.as_ref().is_some_and(|it| it.get().is_streamed())
    }

    pub(super) fn is_upload_complete(&self) -> bool {
        self.inner.borrow().lifecycle.upload() == Upload::Complete
    }

    /// Whether the upload must fail. If not, the current task is woken when it must.
    fn poll_upload_cancelled(&self, cx: &Context<'_>) -> bool {
        self.upload_task.register(cx);
        self.inner.borrow().lifecycle.is_upload_cancelled()
    }

    /// The ending that the tap has decided on. If there is none, the current task is woken when
    /// there is.
    pub(super) fn poll_aborted(&self, cx: &Context<'_>) -> Option<Ending> {
        self.response_task.register(cx);
        self.inner.borrow().lifecycle.aborted()
    }

    /// Runs `work` until it ends or the exchange is aborted.
    pub(super) fn unless_aborted<T>(
        &self,
        mut work: Pin<&mut impl Future<Output = Result<T, ErrorCode>>>,
    ) -> impl Future<Output = Result<T, Ending>> {
        poll_fn(move |cx| {
            if let Some(ending) = self.poll_aborted(cx) {
                return Poll::Ready(Err(ending));
            }
            // A failure may be only the result of an abort, as when the upload broke.
            let blame = |reason| self.poll_aborted(cx).unwrap_or(Ending::Failed(reason));
            work.as_mut().poll(&mut Context::from_waker(cx.waker())).map_err(blame)
        })
    }

    pub(super) fn response_head(&self, head: &response::Parts, arrived: Instant) {
        let inner = &mut *self.inner.borrow_mut();
        let now = self.context.stopwatch.advance_to(arrived);
        let at = self.context.stopwatch.moment(now);
        inner.lifecycle.handle(Event::Head(at));
        if let Some(observed) = &inner.observed {
            observed.get().response_head(at, head, now);
        }
        self.count_response(head.status.as_u16());
        // A 503 is mostly load, to which questions would only add.
        if head.status == StatusCode::BAD_GATEWAY {
            self.context.server.report_outage();
        }
    }

    /// Meters a chunk of the response. It is the only way to the meter.
    ///
    /// A chunk that inflates to a lot is metered only partly. Call again with no bytes to go on.
    pub(super) fn response_chunk(&self, bytes: &[u8], arrived: Instant) -> Metered {
        let (inner, stopwatch) = (&mut *self.inner.borrow_mut(), &self.context.stopwatch);
        let now = stopwatch.advance_to(arrived);
        let at = stopwatch.moment(now);
        inner.lifecycle.handle(Event::Bytes(at));
        let mut observation = inner.observed.as_ref().map(Observed::get);
        let metered = observation.as_mut().map(|it| it.response_bytes(at, bytes, now));
        if inner.request_body.is_some() && observation.is_none_or(|it| it.has_output()) {
            stopwatch.ignore_upload(now);
        }
        metered.unwrap_or(Metered::Wholly)
    }

    /// From now on, the response waits for the client to take what it was given.
    pub(super) fn begin_read_wait(&self) {
        self.context.stopwatch.begin_wait(Wait::Read, Instant::now());
    }

    /// The client can take more.
    pub(super) fn end_read_wait(&self) {
        self.context.stopwatch.end_wait(Wait::Read);
    }

    pub(super) fn count_response(&self, status: u16) {
        let ExchangeContext { thread, server, .. } = &self.context;
        thread.proxy.metrics.count_response(&server.endpoint.config.name, status);
    }

    /// Checks the timeouts, and records an answer that is over while its body stays open.
    pub(super) fn tick(self: &Rc<Self>, now: Instant) {
        let mut inner = self.inner.borrow_mut();
        let at = self.context.stopwatch.moment(now);
        if inner.lifecycle.upload() != Upload::Reading
            && let Some(observed) = inner.observed.take_if(|it| it.get().is_answer_over())
        {
            observed.get().response_end(at, Ending::Clean);
            observed.finish(self.recorder(), now);
        }
        drop(inner);

        let upstream = &self.context.server.endpoint.config;
        let timeouts = Timeouts {
            client: self.context.client_timeout,
            head: upstream.head_timeout,
            silence: upstream.silence_timeout,
        };
        let client_stuck_for = self.context.stopwatch.stuck_for(now);
        self.handle(Event::Tick { now: at, client_stuck_for, timeouts });
    }

    fn recorder(&self) -> &Recorder {
        &self.context.thread.proxy.recorder
    }

    fn end_upload(self: &Rc<Self>, event: Event, now: Instant) {
        self.stop_reading_upload(now);
        self.handle(event);
    }

    fn stop_reading_upload(&self, now: Instant) {
        let mut inner = self.inner.borrow_mut();
        if inner.request_body.take().is_none() {
            return;
        }
        self.context.stopwatch.advance_to(now);
        if let Some(observed) = inner.observed.take_if(|it| !it.get().is_inference()) {
            observed.finish(self.recorder(), now);
        } else if let Some(observed) = &inner.observed {
            observed.get().request_end(now);
        }
    }

    fn end_response(&self, ending: Ending, now: Instant) {
        let inner = self.inner.borrow();
        if let Some(mut observation) = inner.observed.as_ref().map(Observed::get) {
            if !inner.lifecycle.was_sent() {
                observation.never_sent();
            }
            observation.response_end(self.context.stopwatch.moment(now), ending);
        }
        if ending == Ending::Failed(ErrorCode::BodyBroken) {
            self.context.server.report_outage();
        }
        self.context.client.request_ended(now);
        if inner.lifecycle.is_upload_cancelled() {
            self.upload_task.wake();
            // Set now, since a broken response closes the connection before discarding ends.
            self.context.client.set_upload_unread(true);
        }
    }

    async fn discard_upload(self: Rc<Self>) {
        let discarding =
            async { while let Some(Ok(_)) = poll_fn(|cx| self.poll_upload(cx)).await {} };
        _ = timeout(DISCARD_TIME, discarding).await;
        self.handle(Event::StopDiscarding);
    }

    fn record(&self, now: Instant) {
        self.stop_reading_upload(now);
        let mut inner = self.inner.borrow_mut();
        if inner.lifecycle.upload() != Upload::Broken {
            self.context.client.set_upload_unread(false);
        }
        if let Some(observed) = inner.observed.take() {
            observed.finish(self.recorder(), now);
        }
        inner.registration = None;
    }
}

/// Closes its exchange when it is dropped, so that a client that leaves is recorded too.
pub(super) struct CloseOnDrop(Rc<Exchange>);

impl CloseOnDrop {
    pub(super) fn exchange(&self) -> &Rc<Exchange> {
        &self.0
    }

    pub(super) fn close(self, ending: Ending) {
        self.0.handle(Event::Close(ending));
    }
}

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        self.0.handle(Event::Close(Ending::ClientLeft));
    }
}

/// The request's body, on its way to the upstream.
pub(super) struct RequestBody {
    exchange: Rc<Exchange>,
    size: SizeHint,
    /// Frames that the meter has already seen, and that are sent first.
    read_ahead: VecDeque<Frame<Bytes>>,
}

impl RequestBody {
    pub(super) fn new(exchange: Rc<Exchange>, size: SizeHint) -> Self {
        Self { exchange, size, read_ahead: VecDeque::new() }
    }

    /// Reads the start of the body while there is no connection to send it on. The body tells the
    /// request's class, and so which deadline runs meanwhile.
    pub(super) async fn read_ahead(&mut self) -> Infallible {
        // Even a small frame keeps a whole read buffer alive.
        let weight = |frame: &Frame<Bytes>| frame.data_ref().map_or(0, Bytes::len).max(8 << 10);
        while self.read_ahead.iter().map(weight).sum::<usize>() < MAX_READ_AHEAD
            && let Some(Ok(frame)) = poll_fn(|cx| self.exchange.poll_upload(cx)).await
        {
            self.read_ahead.push_back(frame);
        }
        pending().await
    }
}

impl PutBack for RequestBody {
    fn put_back(&mut self, frame: Frame<Bytes>) {
        self.read_ahead.push_front(frame);
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = BodyBroken;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyBroken>>> {
        if self.exchange.poll_upload_cancelled(cx) {
            return Poll::Ready(Some(Err(BodyBroken)));
        }
        match self.read_ahead.pop_front() {
            Some(frame) => {
                // Until the upstream has taken these frames, the upload waits for it.
                self.exchange.context.stopwatch.end_wait(Wait::Upload);
                Poll::Ready(Some(Ok(frame)))
            }
            None => self.exchange.poll_upload(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.read_ahead.is_empty() && self.exchange.is_upload_complete()
    }

    /// The size of the whole body, because hyper asks only before the first frame.
    fn size_hint(&self) -> SizeHint {
        self.size
    }
}

/// The error of a body that did not reach its end. It makes hyper leave out the last chunk, or
/// reset the stream.
#[derive(Debug, thiserror::Error)]
#[error("the body broke off")]
pub(super) struct BodyBroken;

/// Whether nothing more of `body` is to be sent on.
///
/// HTTP/2 may end a body with an empty frame of its own. Over HTTP/1.1, hyper asks for no frame
/// beyond the stated length, so it would never reach that one.
pub(super) fn has_no_more_frames(body: &impl Body, goes_to_http2: bool) -> bool {
    body.is_end_stream() || (!goes_to_http2 && body.size_hint().exact() == Some(0))
}

/// Tells a malformed upload from a client that went away.
fn upload_ending(error: &hyper::Error) -> Ending {
    match error.source().and_then(|source| source.downcast_ref()).map(io::Error::kind) {
        Some(ErrorKind::InvalidData | ErrorKind::InvalidInput) => {
            Ending::Failed(ErrorCode::UploadBroken)
        }
        _ => Ending::ClientLeft,
    }
}

const MAX_READ_AHEAD: usize = 64 << 10;

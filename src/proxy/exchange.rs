//! One open request and its response.
//!
//! An exchange tells its [`Lifecycle`] and its [`Observation`] what happens, and carries out what
//! the life cycle decides. Its two bodies and the tick share it.

use std::cell::RefCell;
use std::error::Error;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming};
use hyper::http::response;
use tokio::task::spawn_local;

use super::client::Client;
use super::headers::clean_trailers;
use super::limits::Permit;
use super::registry::{Registration, Registry};
use super::shared::Proxy;
use super::signal::{Signal, WakerSlot};
use super::stopwatch::Stopwatch;
use crate::base::pause::timeout;
use crate::export::metrics::{Batch, OpenRequests};
use crate::meter::lifecycle::{Action, DISCARD_TIME, Event, Lifecycle, Timeouts, Upload};
use crate::meter::record::Cause;
use crate::meter::{ClientWait, Ending, Metered, Wait};
use crate::net::upstream::Endpoint;
use crate::proxy::observe::{Observation, OpenRequest, Recorder};

/// A request and its response, from the request's head until it is recorded.
pub(super) struct Exchange {
    pub(super) context: ExchangeContext,
    /// The task that waits for the response's head or its next bytes.
    response_task: WakerSlot,
    /// The task that sends the request's body.
    upload_task: WakerSlot,
    /// It starts when the request's head arrived.
    pub(super) stopwatch: Stopwatch,
    inner: RefCell<Inner>,
}

/// What an exchange refers to. None of it changes while the exchange lasts.
pub(super) struct ExchangeContext {
    pub(super) proxy: Arc<Proxy>,
    pub(super) client: Rc<Client>,
    /// Drops the request: with its connection over HTTP/1.1, and alone over HTTP/2.
    pub(super) kill: Rc<Signal>,
    pub(super) endpoint: Arc<Endpoint>,
    pub(super) client_timeout: Option<Duration>,
}

struct Inner {
    lifecycle: Lifecycle,
    /// Present for as long as there is something to meter.
    observation: Option<Box<Observation>>,
    /// Present for as long as it is being read.
    request_body: Option<Incoming>,
    waits: ClientWait,
    /// No bytes are dated earlier than this. The kernel's time of arrival can lie before what the
    /// meter has already been told, such as the end of a wait for the client.
    not_before: Instant,
    /// Keeps the exchange in the thread's registry, and counted against the limit on requests.
    registration: Option<(Registration<Exchange>, Permit)>,
}

impl Exchange {
    pub(super) fn open(
        context: ExchangeContext,
        start: Instant,
        registry: &Registry<Self>,
        permit: Permit,
        body: Incoming,
        observation: Option<Box<Observation>>,
    ) -> CloseOnDrop {
        context.client.request_began();
        let is_empty = body.is_end_stream();
        let exchange = Rc::new(Self {
            stopwatch: Stopwatch::new(start),
            response_task: WakerSlot::default(),
            upload_task: WakerSlot::default(),
            inner: RefCell::new(Inner {
                lifecycle: Lifecycle::new(),
                observation,
                request_body: Some(body),
                waits: ClientWait::default(),
                not_before: start,
                registration: None,
            }),
            context,
        });
        exchange.inner.borrow_mut().registration =
            Some((registry.register(exchange.clone()), permit));
        if is_empty {
            exchange.end_upload(Event::UploadEnd, start);
        }
        CloseOnDrop(exchange)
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
    pub(super) fn poll_upload(
        self: &Rc<Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyBroken>>> {
        let mut inner = self.inner.borrow_mut();
        let Some(body) = &mut inner.request_body else {
            let is_complete = inner.lifecycle.upload() == Upload::Complete;
            return Poll::Ready(if is_complete { None } else { Some(Err(BodyBroken)) });
        };
        let polled = Pin::new(&mut *body).poll_frame(cx);
        let is_last = has_no_more_frames(body, self.context.endpoint.config.http2);
        let now = Instant::now();
        let Poll::Ready(mut frame) = polled else {
            inner.waits.begin(Wait::Upload, self.stopwatch.running_for(now));
            return Poll::Pending;
        };
        inner.waits.end(Wait::Upload, self.stopwatch.running_for(now));
        if let Some(Ok(frame)) = &frame
            && let Some(data) = frame.data_ref()
            && let Some(observation) = &mut inner.observation
        {
            observation.request_bytes(data, &self.context.proxy.recorder, now);
        }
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
        self.inner.borrow().observation.as_ref().is_some_and(|it| it.is_streamed())
    }

    pub(super) fn is_metered(&self) -> bool {
        self.inner.borrow().observation.as_ref().is_some_and(|it| it.is_inference())
    }

    /// Describes a metered request as it is now, but with the age that it had at `asked`.
    pub(super) fn describe(&self, asked: Instant) -> Option<OpenRequest> {
        let inner = self.inner.borrow();
        let at = self.stopwatch.moment(&inner.waits, asked.max(inner.not_before));
        let age = self.stopwatch.elapsed(asked);
        Some(inner.observation.as_ref()?.describe(at, age))
    }

    pub(super) fn is_upload_complete(&self) -> bool {
        self.inner.borrow().lifecycle.upload() == Upload::Complete
    }

    /// Whether the upload must fail. If not, the current task is woken when it must.
    pub(super) fn poll_upload_cancelled(&self, cx: &Context<'_>) -> bool {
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
        mut work: Pin<&mut impl Future<Output = Result<T, Cause>>>,
    ) -> impl Future<Output = Result<T, Ending>> {
        poll_fn(move |cx| {
            if let Some(ending) = self.poll_aborted(cx) {
                return Poll::Ready(Err(ending));
            }
            // A failure may be only the result of an abort, as when the upload broke.
            let blame = |cause| self.poll_aborted(cx).unwrap_or(Ending::Failed(cause));
            work.as_mut().poll(&mut Context::from_waker(cx.waker())).map_err(blame)
        })
    }

    pub(super) fn response_head(&self, head: &response::Parts, arrived: Instant) {
        let inner = &mut *self.inner.borrow_mut();
        let now = inner.advance_to(arrived);
        let at = self.stopwatch.moment(&inner.waits, now);
        inner.lifecycle.handle(Event::Head(at));
        if let Some(observation) = &mut inner.observation {
            observation.response_head(at, head, now);
        }
        self.count_response(head.status.as_u16());
    }

    /// Meters a chunk of the response. It is the only way to the meter.
    ///
    /// A chunk that inflates to a lot is metered only partly. Call again with no bytes to go on.
    pub(super) fn response_chunk(&self, bytes: &[u8], arrived: Instant) -> Metered {
        let inner = &mut *self.inner.borrow_mut();
        let now = inner.advance_to(arrived);
        let at = self.stopwatch.moment(&inner.waits, now);
        inner.lifecycle.handle(Event::Bytes(at));
        let mut metered = Metered::Wholly;
        if let Some(observation) = &mut inner.observation {
            metered = observation.response_bytes(at, bytes, now);
        }
        if inner.request_body.is_some()
            && inner.observation.as_ref().is_none_or(|it| it.has_output())
        {
            inner.waits.ignore_upload(self.stopwatch.running_for(now));
        }
        metered
    }

    /// The tap has something to send, so it no longer waits for the client's next bytes.
    pub(super) fn end_upload_wait(&self) {
        let waits = &mut self.inner.borrow_mut().waits;
        if waits.is_waiting(Wait::Upload) {
            waits.end(Wait::Upload, self.stopwatch.running_for(Instant::now()));
        }
    }

    /// From `now` on, the response waits for the client to take what it was given.
    pub(super) fn begin_read_wait(&self, now: Instant) {
        self.inner.borrow_mut().waits.begin(Wait::Read, self.stopwatch.running_for(now));
    }

    /// The client can take more.
    pub(super) fn end_read_wait(&self) {
        let mut inner = self.inner.borrow_mut();
        if inner.waits.is_waiting(Wait::Read) {
            let now = inner.advance_to(Instant::now());
            inner.waits.end(Wait::Read, self.stopwatch.running_for(now));
        }
    }

    pub(super) fn count_response(&self, status: u16) {
        self.context.proxy.metrics.count_response(&self.context.endpoint.config.name, status);
    }

    /// Checks the timeouts, and records an answer that is over while its body stays open.
    pub(super) fn tick(self: &Rc<Self>, now: Instant) {
        let mut inner = self.inner.borrow_mut();
        let at = self.stopwatch.moment(&inner.waits, now);
        if inner.lifecycle.upload() != Upload::Reading
            && let Some(mut observation) = inner.observation.take_if(|it| it.is_answer_over())
        {
            observation.response_end(at, Ending::Clean);
            observation.finish(&self.context.proxy.recorder, now);
        }
        let client_stuck_for = inner.waits.stuck_for(self.stopwatch.running_for(now));
        drop(inner);

        let upstream = &self.context.endpoint.config;
        let timeouts = Timeouts {
            client: self.context.client_timeout,
            head: upstream.head_timeout,
            silence: upstream.silence_timeout,
        };
        self.handle(Event::Tick { now: at, client_stuck_for, timeouts });
    }

    /// Publishes the open request's progress, and any verdict that has become certain.
    pub(super) fn publish(&self, now: Instant, batch: &mut Batch<'_>, open: &mut OpenRequests) {
        let mut inner = self.inner.borrow_mut();
        let at = self.stopwatch.moment(&inner.waits, now);
        if let Some(observation) = &mut inner.observation
            && observation.tick(at, batch, open)
        {
            // Bytes that wait unread must not contradict the verdict.
            inner.advance_to(now);
        }
    }

    fn end_upload(self: &Rc<Self>, event: Event, now: Instant) {
        self.inner.borrow_mut().stop_reading_upload(&self.context.proxy.recorder, now);
        self.handle(event);
    }

    fn end_response(&self, ending: Ending, now: Instant) {
        let mut inner = self.inner.borrow_mut();
        let at = self.stopwatch.moment(&inner.waits, now);
        let was_sent = inner.lifecycle.was_sent();
        if let Some(observation) = &mut inner.observation {
            if !was_sent {
                observation.never_sent();
            }
            observation.response_end(at, ending);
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
        let mut inner = self.inner.borrow_mut();
        inner.stop_reading_upload(&self.context.proxy.recorder, now);
        if inner.lifecycle.upload() != Upload::Broken {
            self.context.client.set_upload_unread(false);
        }
        if let Some(observation) = inner.observation.take() {
            observation.finish(&self.context.proxy.recorder, now);
        }
        inner.registration = None;
    }
}

impl Inner {
    fn advance_to(&mut self, time: Instant) -> Instant {
        self.not_before = self.not_before.max(time);
        self.not_before
    }

    fn stop_reading_upload(&mut self, recorder: &Recorder, now: Instant) {
        if self.request_body.take().is_none() {
            return;
        }
        self.advance_to(now);
        if let Some(observation) = self.observation.take_if(|it| !it.is_inference()) {
            observation.dismiss(recorder);
        } else if let Some(observation) = &mut self.observation {
            observation.request_end(now);
        }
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

/// The error of a body that did not reach its end. It makes hyper leave out the last chunk, or
/// reset the stream.
#[derive(Debug)]
pub(super) struct BodyBroken;

impl std::fmt::Display for BodyBroken {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the body broke off")
    }
}

impl Error for BodyBroken {}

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
            Ending::Failed(Cause::UploadBroken)
        }
        _ => Ending::ClientLeft,
    }
}

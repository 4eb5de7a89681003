//! Copies a streamed HTTP/1.1 response from socket to socket, without hyper.
//!
//! A stream lives for seconds and wakes for every token. Inside hyper it would hold four buffers
//! and two tasks, and run through all of them with cold caches. Here it holds no buffer at all,
//! unless its client is slow. hyper still handles both heads, the upload, and whatever is unusual.
//!
//! The body is framed anew, as hyper would, so the client only ever sees valid framing.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Instant;
use std::{io, mem};

use bytes::{Buf, Bytes};
use tokio::io::AsyncWrite;
use tokio::task::yield_now;

use super::client::{ClientIo, FlushMark};
use super::exchange::{CloseOnDrop, Exchange, RequestBody};
use crate::meter::Ending;
use crate::meter::record::ErrorCode;
use crate::meter::wire::chunked::{ChunkedParser, LAST_CHUNK, Step, write_chunk};
use crate::net::upstream::Detached;
use crate::net::{Received, with_read_buffer};

/// Carries a [`Relay`] from the request that starts it to its connection's task, which runs it.
#[derive(Default)]
pub(super) struct RelaySlot(Cell<Option<Box<Relay>>>);

impl RelaySlot {
    /// From now on hyper's writes are held, so that the head can leave with the body's first bytes.
    pub(super) fn put(&self, relay: Relay) {
        relay.writer.io.client().hold_writes();
        self.0.set(Some(Box::new(relay)));
    }

    /// Takes the relay, if there is one and hyper has written out its response's head.
    pub(super) fn take_when_ready(&self, cx: &Context<'_>) -> Option<Box<Relay>> {
        let mut relay = self.0.take()?;
        let client = relay.writer.io.client();
        if client.poll_flushed(relay.head_handed_over, cx).is_pending() {
            self.0.set(Some(relay));
            return None;
        }
        let head = client.take_held_writes();
        relay.keep_alive = !announces_close(&head);
        relay.writer.unsent = head.into();
        Some(relay)
    }
}

/// Whether the head that hyper wrote last ends its connection. hyper has reasons of its own, such
/// as a request with two lengths, and tells them in no other way.
fn announces_close(written: &[u8]) -> bool {
    let lines = written.rsplit(|&byte| byte == b'\n');
    let mut headers = lines.take_while(|line| !line.starts_with(b"HTTP/1.1 "));
    headers.any(|line| line.eq_ignore_ascii_case(b"connection: close\r"))
}

/// The body of one chunked response, between the upstream's socket and the client's.
pub(super) struct Relay {
    guard: CloseOnDrop,
    upstream: Detached<RequestBody>,
    writer: Writer,
    parser: ChunkedParser,
    head_handed_over: FlushMark,
    /// Whether the client may send another request afterwards.
    keep_alive: bool,
}

/// What becomes of the client's connection after a relay.
pub(super) enum AfterRelay {
    KeepAlive,
    Close,
    /// The body broke, and the client must see that.
    Break,
}

impl Relay {
    pub(super) fn new(guard: CloseOnDrop, upstream: Detached<RequestBody>) -> Self {
        let client = guard.exchange().client();
        Self {
            head_handed_over: client.flush_mark(),
            writer: Writer { io: client.io(), unsent: Bytes::new(), is_blocked: false },
            parser: ChunkedParser::default(),
            guard,
            upstream,
            keep_alive: false,
        }
    }

    pub(super) async fn run(mut self: Box<Self>) -> AfterRelay {
        let mut is_first_poll = true;
        let ending = poll_fn(|cx| {
            let polled = self.poll_copy(cx, is_first_poll);
            is_first_poll = false;
            polled
        });
        let ending = ending.await;
        // Boxing keeps what only the end needs out of every running stream.
        Box::pin(self.finish(ending)).await
    }

    fn poll_copy(&mut self, cx: &mut Context<'_>, is_first_poll: bool) -> Poll<Ending> {
        if let Some(ending) = self.guard.exchange().poll_aborted(cx) {
            return Poll::Ready(ending);
        }
        let mut reads = 0;
        loop {
            if self.writer.is_blocked {
                match self.writer.poll_drain(cx) {
                    Poll::Ready(Ok(())) => self.guard.exchange().end_read_wait(),
                    Poll::Ready(Err(_)) => return Poll::Ready(Ending::ClientLeft),
                    Poll::Pending => break,
                }
            }
            if reads == READS_IN_A_TURN {
                _ = pin!(yield_now()).poll(cx);
                break;
            }
            match with_read_buffer(|buffer| self.poll_copy_once(cx, buffer)) {
                Poll::Ready(Some(ending)) => return Poll::Ready(ending),
                Poll::Ready(None) => reads += 1,
                Poll::Pending => break,
            }
        }
        // A wake-up that brought bytes was the upstream's, and the client is still being watched.
        // If both came at once, the next write or the tick notices that the client has left.
        if (is_first_poll || reads == 0) && self.writer.io.client().poll_has_left(cx) {
            return Poll::Ready(Ending::ClientLeft);
        }
        Poll::Pending
    }

    /// Reads once, writes what came, and only then meters it. Returns the ending, if this was it.
    fn poll_copy_once(&mut self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<Option<Ending>> {
        let received = match self.upstream.poll_receive(cx, buffer) {
            Poll::Ready(Ok(received)) if received.length > 0 => received,
            Poll::Ready(_) => return Poll::Ready(Some(BROKEN)),
            Poll::Pending if self.writer.unsent.is_empty() => return Poll::Pending,
            // The head does not wait for a body that is not there yet.
            Poll::Pending => Received { length: 0, at: Instant::now() },
        };
        let input = &mut buffer[..received.length];
        let (payload_length, ending, written) = OUTPUT.with_borrow_mut(|output| {
            output.clear();
            output.extend_from_slice(&mem::take(&mut self.writer.unsent));
            let (payload_length, ending) = self.reframe(input, output);
            (payload_length, ending, self.writer.write(cx, output))
        });

        let exchange: &Exchange = self.guard.exchange();
        if payload_length > 0 {
            exchange.response_chunk(&input[..payload_length], received.at);
        }
        if self.writer.is_blocked {
            exchange.begin_read_wait();
        }
        Poll::Ready(if written.is_ok() { ending } else { ending.or(Some(Ending::ClientLeft)) })
    }

    /// Frames the payload in `input` anew in `output`, and gathers it at the start of `input`.
    /// Returns its length, and the ending if the body has one here.
    fn reframe(&mut self, input: &mut [u8], output: &mut Vec<u8>) -> (usize, Option<Ending>) {
        let mut position = 0;
        let mut gathered = 0;
        loop {
            match self.parser.step(input, &mut position) {
                Step::Payload(range) => {
                    write_chunk(output, &input[range.clone()]);
                    input.copy_within(range.clone(), gathered);
                    gathered += range.len();
                }
                Step::NeedMore => return (gathered, None),
                Step::Invalid => return (gathered, Some(BROKEN)),
                Step::End => {
                    output.extend_from_slice(LAST_CHUNK);
                    if position < input.len() {
                        // Those bytes could be taken for the answer to the next request.
                        self.upstream.forbid_reuse();
                    }
                    return (gathered, Some(Ending::Clean));
                }
            }
        }
    }

    /// Ends the exchange, and then lets the client take every byte that was received.
    async fn finish(self: Box<Self>, ending: Ending) -> AfterRelay {
        let Self { guard, upstream, mut writer, keep_alive, .. } = *self;
        guard.close(ending);
        if ending == Ending::Clean {
            upstream.release(Instant::now());
        } else {
            drop(upstream);
        }
        if ending == Ending::ClientLeft {
            return AfterRelay::Break;
        }
        match (poll_fn(|cx| writer.poll_drain(cx)).await, ending) {
            (Ok(()), Ending::Clean) if keep_alive => AfterRelay::KeepAlive,
            (Ok(()), Ending::Clean) => AfterRelay::Close,
            _ => AfterRelay::Break,
        }
    }
}

/// Writes to the client, and keeps what it would not take.
struct Writer {
    io: ClientIo,
    /// At first this is the response's head. Later it is what a write left over, which is at most
    /// one read's worth, since the upstream is not read while the writer is blocked.
    unsent: Bytes,
    /// Bytes wait in `unsent`, or in the buffer of TLS.
    is_blocked: bool,
}

impl Writer {
    fn write(&mut self, cx: &mut Context<'_>, mut bytes: &[u8]) -> io::Result<()> {
        self.is_blocked = poll_write_all(&mut self.io, cx, &mut bytes)?.is_pending();
        if !bytes.is_empty() {
            self.unsent = Bytes::copy_from_slice(bytes);
        }
        Ok(())
    }

    fn poll_drain(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(poll_write_all(&mut self.io, cx, &mut self.unsent))?;
        self.unsent = Bytes::new();
        self.is_blocked = false;
        Poll::Ready(Ok(()))
    }
}

fn poll_write_all(
    io: &mut ClientIo,
    cx: &mut Context<'_>,
    bytes: &mut impl Buf,
) -> Poll<io::Result<()>> {
    while bytes.has_remaining() {
        match ready!(Pin::new(&mut *io).poll_write(cx, bytes.chunk()))? {
            0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
            count => bytes.advance(count),
        }
    }
    Pin::new(io).poll_flush(cx)
}

thread_local! {
    /// The bytes of one read, framed anew, and at first a head in front of them.
    static OUTPUT: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

const BROKEN: Ending = Ending::Failed(ErrorCode::BodyBroken);
/// After this many reads in a row, a flooding stream lets the others run.
const READS_IN_A_TURN: usize = 4;

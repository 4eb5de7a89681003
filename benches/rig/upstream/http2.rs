//! The mock server's HTTP/2 connections, which can refuse streams and go away.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use h2::server::{Builder, SendResponse};
use h2::{Reason, RecvStream, SendStream};
use hyper::Request;
use hyper::http::response;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf, copy, sink};
use tokio::time::Instant;

use super::response::{DATE, EVENT_STREAM, Responder, Response};
use crate::Result;
use crate::control::{Control, Goaway, RESEND_LIMIT};
use crate::transport::Socket;

pub(super) async fn serve(socket: Socket, control: Arc<Control>) -> Result<()> {
    let last_stream = OnceLock::new();
    let mut socket = GoawaySocket { socket, last_stream: &last_stream, frame: None };
    let mut builder = Builder::new();
    if let Some(limit) = control.http2().stream_limit {
        builder.max_concurrent_streams(limit);
    }
    let mut connection = builder.handshake(&mut socket).await?;
    let mut is_going_away = false;
    // These are kept, since dropping a stream would reset it.
    let mut unprocessed = Vec::new();
    loop {
        let (request, respond) = tokio::select! {
            accepted = connection.accept() => match accepted {
                Some(stream) => stream?,
                None => break,
            },
            () = control.crash.notified(), if !is_going_away => {
                is_going_away = true;
                connection.graceful_shutdown();
                continue;
            }
        };
        if !is_going_away && let Some(goaway) = take_goaway(&control) {
            is_going_away = true;
            match goaway {
                Goaway::Graceful => connection.graceful_shutdown(),
                Goaway::Sudden => {
                    last_stream.get_or_init(|| respond.stream_id().as_u32().saturating_sub(2));
                }
            }
        }
        if last_stream.get().is_some() {
            unprocessed.push((request, respond));
        } else {
            tokio::spawn(answer(request, respond, control.clone()));
        }
    }
    // Closing with frames unread would send a reset, which could overtake the last answers.
    drop(connection);
    copy(&mut socket, &mut sink()).await?;
    Ok(())
}

fn take_goaway(control: &Control) -> Option<Goaway> {
    let mut faults = control.http2();
    let goaway = faults.next_goaway.take()?;
    faults.goaways.push(Instant::now());
    Some(goaway)
}

async fn answer(
    request: Request<RecvStream>,
    mut respond: SendResponse<Bytes>,
    control: Arc<Control>,
) -> Result<()> {
    let id = request.headers().get("x-request-id").ok_or("no request id")?.to_str()?.parse()?;
    if refuses(&control, id) {
        respond.send_reset(Reason::REFUSED_STREAM);
        return Ok(());
    }
    let exchange = control.admit(id).ok_or("no client waits for this request")?;

    let mut body = request.into_body();
    let mut expected = Some(&exchange.prompt.body[..]);
    while let Some(piece) = body.data().await {
        let piece = piece?;
        body.flow_control().release_capacity(piece.len())?;
        expected = expected.and_then(|rest| rest.strip_prefix(&piece[..]));
    }
    let mut stream = Http2Stream { respond, body: None };
    Response::new(&mut stream, &control, &exchange).run(expected == Some(&[])).await?;
    Ok(())
}

/// Of twenty requests that can be sent again, one is refused once and one twice.
fn refuses(control: &Control, id: u64) -> bool {
    let mut faults = control.http2();
    if !faults.refuses {
        return false;
    }
    let Some(exchange) = control.find(id) else {
        return false;
    };
    let planned = match id % 20 {
        times @ (1 | 2) if exchange.prompt.body.len() <= RESEND_LIMIT => times,
        _ => 0,
    };
    if exchange.transfer.borrow().refusals >= planned {
        return false;
    }
    exchange.transfer.send_modify(|transfer| transfer.refusals += 1);
    faults.refusals += 1;
    true
}

/// The sending half of one stream. What the peer's window does not take is queued.
struct Http2Stream {
    respond: SendResponse<Bytes>,
    body: Option<SendStream<Bytes>>,
}

impl Http2Stream {
    fn send_head(&mut self, head: response::Builder) -> Result<()> {
        let head = head.header("date", DATE).header("server", "hypercorn").body(())?;
        self.body = Some(self.respond.send_response(head, false)?);
        Ok(())
    }
}

impl Responder for Http2Stream {
    const CAN_CLOSE: bool = false;

    async fn whole(&mut self, status: u16, body: &[u8]) -> Result<()> {
        let head = response::Builder::new()
            .status(status)
            .header("content-type", "application/json")
            .header("content-length", body.len());
        self.send_head(head)?;
        self.event(body, true).await
    }

    async fn begin_stream(&mut self) -> Result<()> {
        self.send_head(response::Builder::new().header("content-type", EVENT_STREAM))
    }

    async fn event(&mut self, event: &[u8], is_last: bool) -> Result<()> {
        let body = self.body.as_mut().ok_or("an event before the head")?;
        Ok(body.send_data(Bytes::copy_from_slice(event), is_last)?)
    }

    async fn fail(&mut self, _garbage: &[u8]) -> Result<()> {
        self.reset()
    }

    fn reset(&mut self) -> Result<()> {
        self.respond.send_reset(Reason::INTERNAL_ERROR);
        Ok(())
    }

    async fn released(&mut self) {
        // An error means that the whole connection has closed, which releases the stream too.
        let _ = poll_fn(|cx| match &mut self.body {
            Some(body) => body.poll_reset(cx),
            None => self.respond.poll_reset(cx),
        })
        .await;
    }
}

/// This socket adds a GOAWAY of its own, since h2 cannot send one that disowns a stream it has read.
struct GoawaySocket<'a> {
    socket: Socket,
    /// Setting this asks for the GOAWAY.
    last_stream: &'a OnceLock<u32>,
    /// What is still to be written of the frame, once it has been begun.
    frame: Option<Bytes>,
}

impl GoawaySocket<'_> {
    fn poll_write_frame(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while let Some(frame) = self.frame.as_mut().filter(|frame| !frame.is_empty()) {
            let written = ready!(Pin::new(&mut self.socket).poll_write(cx, frame))?;
            frame.advance(written);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for GoawaySocket<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(cx, buffer)
    }
}

impl AsyncWrite for GoawaySocket<'_> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_write_frame(cx))?;
        Pin::new(&mut self.socket).poll_write(cx, bytes)
    }

    /// h2 flushes only between two frames, so this is where another can be put.
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.frame.is_none()
            && let Some(last_stream) = self.last_stream.get()
        {
            let frame = [&GOAWAY_HEADER[..], &last_stream.to_be_bytes(), &NO_ERROR].concat();
            self.frame = Some(frame.into());
        }
        ready!(self.poll_write_frame(cx))?;
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}

/// A length of 8, type 7, no flags and stream 0 (RFC 9113, section 6.8).
const GOAWAY_HEADER: [u8; 9] = [0, 0, 8, 7, 0, 0, 0, 0, 0];
const NO_ERROR: [u8; 4] = [0; 4];

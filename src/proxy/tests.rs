//! What the proxy assumes of hyper, which hyper does not promise, and what a stream may weigh.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::future::{pending, poll_fn};
use std::io;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body_util::Full;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf, duplex};
use tokio::task::{LocalSet, spawn_local};

use super::client::Client;
use super::connection::StreamExecutor;
use super::exchange::Exchange;
use super::observe::Observation;
use super::relay::Relay;
use super::stopwatch::Stopwatch;

/// `StreamExecutor` relies on this.
#[tokio::test]
async fn hyper_calls_the_executor_straight_after_the_service() {
    let test = async {
        let (near, far) = duplex(1 << 16);
        let executor = StreamExecutor::default();
        let signals = executor.clone();
        let service = service_fn(move |request: Request<_>| {
            let kill = signals.next_signal();
            if request.uri().path() == "/kill" {
                kill.fire();
            }
            async { Ok::<_, Infallible>(Response::new(Full::<Bytes>::default())) }
        });
        spawn_local(http2::Builder::new(executor).serve_connection(TokioIo::new(far), service));
        let (mut client, connection) = h2::client::handshake(near).await.unwrap();
        spawn_local(connection);

        // All three heads reach hyper in one read.
        let responses = ["/live", "/kill", "/live"].map(|path| {
            let request = Request::get(format!("http://a{path}")).body(()).unwrap();
            client.send_request(request, true).unwrap().0
        });
        let mut answered = Vec::new();
        for response in responses {
            answered.push(response.await.is_ok());
        }
        assert_eq!(answered, [true, false, true]);
    };
    LocalSet::new().run_until(test).await;
}

/// `Client::poll_flushed` relies on this.
#[tokio::test]
async fn hyper_flushes_only_after_it_has_written_all_that_it_holds() {
    let peer = Rc::new(Peer::sending(b"GET / HTTP/1.1\r\n\r\n"));
    let body = Full::new(Bytes::from_static(b"the whole body"));
    let service = service_fn(|_| async { Ok::<_, Infallible>(Response::new(body.clone())) });
    let io = TokioIo::new(PeerIo(peer.clone()));
    poll_often(http1::Builder::new().serve_connection(io, service)).await;

    let total = peer.written.get();
    assert!(total > 40 && peer.written_at_flush.borrow().contains(&total));
    assert!(peer.written_at_flush.borrow().iter().all(|&count| count == 0 || count == total));
}

/// This is why `Client::has_left` exists. If it fails, that function can go.
#[tokio::test]
async fn hyper_misses_a_close_while_it_holds_unread_bytes() {
    for (request, is_noticed) in
        [(&b"GET / HTTP/1.1\r\n\r\n"[..], true), (b"GET / HTTP/1.1\r\n\r\n\r\n", false)]
    {
        let peer = Peer { closes: true, ..Peer::sending(request) };
        let service = service_fn(|_| pending::<Result<Response<Full<Bytes>>, Infallible>>());
        let connection =
            http1::Builder::new().serve_connection(TokioIo::new(PeerIo(peer.into())), service);
        assert_eq!(poll_often(connection).await, is_noticed);
    }
}

/// Each relayed stream holds these, beside its task and the state of its dialect.
#[test]
fn the_state_of_a_stream_stays_small() {
    let sizes = [
        size_of::<Client>(),
        size_of::<Exchange>(),
        size_of::<Relay>(),
        size_of::<Stopwatch>(),
        size_of::<Observation>(),
    ];
    assert!(sizes.iter().sum::<usize>() <= 3328, "{sizes:?}");
}

/// Returns whether the future has ended.
async fn poll_often(future: impl Future) -> bool {
    let mut future = pin!(future);
    poll_fn(|cx| Poll::Ready((0..1000).any(|_| future.as_mut().poll(cx).is_ready()))).await
}

/// A client that sends one request, and takes one byte at every other write.
#[derive(Default)]
struct Peer {
    request: Cell<&'static [u8]>,
    closes: bool,
    is_full: Cell<bool>,
    written: Cell<usize>,
    written_at_flush: RefCell<Vec<usize>>,
}

impl Peer {
    fn sending(request: &'static [u8]) -> Self {
        Self { request: Cell::new(request), ..Self::default() }
    }
}

struct PeerIo(Rc<Peer>);

impl AsyncRead for PeerIo {
    fn poll_read(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let request = self.0.request.take();
        if request.is_empty() && !self.0.closes {
            return Poll::Pending;
        }
        buf.put_slice(request);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for PeerIo {
    fn poll_write(self: Pin<&mut Self>, _: &mut Context<'_>, _: &[u8]) -> Poll<io::Result<usize>> {
        self.0.is_full.update(|is_full| !is_full);
        if self.0.is_full.get() {
            return Poll::Pending;
        }
        self.0.written.update(|count| count + 1);
        Poll::Ready(Ok(1))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.written_at_flush.borrow_mut().push(self.0.written.get());
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

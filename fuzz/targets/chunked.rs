//! A chunked body reads the same however it is cut, and the same as in hyper.

#![no_main]

use http_body_util::{BodyExt, Empty};
use hyper::body::Bytes;
use hyper_util::rt::TokioIo;
use libfuzzer_sys::fuzz_target;
use tokentap::internals::meter::wire::chunked::{ChunkedParser, Step};
use tokentap_fuzz::however_cut;
use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

fuzz_target!(|input: &[u8]| {
    let [cut, body @ ..] = input else { return };
    let ours = however_cut(body, *cut, |pieces| {
        let mut parser = ChunkedParser::default();
        let mut payload = Vec::new();
        for piece in pieces {
            let mut position = 0;
            loop {
                match parser.step(piece, &mut position) {
                    Step::Payload(range) => payload.extend(&piece[range]),
                    Step::NeedMore => break,
                    last => return (payload, last == Step::End),
                }
            }
        }
        (payload, false)
    });
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    assert_eq!(ours, runtime.block_on(read_with_hyper(body)));
});

/// The payload, and whether the body ended well.
async fn read_with_hyper(body: &[u8]) -> (Vec<u8>, bool) {
    let (near, mut far) = duplex(1 << 20);
    let mut builder = hyper::client::conn::http1::Builder::new();
    // The proxy allows as many headers, and so as many trailers.
    let (mut sender, connection) =
        builder.max_headers(2048).handshake(TokioIo::new(near)).await.unwrap();
    tokio::spawn(connection);
    let response = sender.send_request(hyper::Request::new(Empty::<Bytes>::new()));
    far.read_u8().await.unwrap();
    let head = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";
    far.write_all(&[head, body].concat()).await.unwrap();
    far.shutdown().await.unwrap();

    let mut incoming = response.await.unwrap().into_body();
    let mut payload = Vec::new();
    loop {
        match incoming.frame().await {
            Some(Ok(frame)) => payload.extend(frame.into_data().unwrap_or_default()),
            last => return (payload, last.is_none()),
        }
    }
}

//! The chunk parser, with hyper's as the judge.

use http_body_util::{BodyExt, Empty};
use hyper::body::Bytes;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

use super::*;

/// The payload, and whether the body ended well.
fn read<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> (Vec<u8>, bool) {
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
}

async fn read_with_hyper(body: &[u8]) -> (Vec<u8>, bool) {
    let (near, mut far) = duplex(1 << 20);
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(near)).await.unwrap();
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

#[tokio::test]
async fn any_damaged_body_reads_as_in_hyper_however_it_is_cut() {
    let whole =
        b"3\r\nabc\r\n0A \t;x=\"y\"\r\n0123456789\r\n1\r\n\n\r\n00\r\nName: a b\r\nX:\r\n\r\nHTTP";
    let mut random = fastrand::Rng::with_seed(1);
    let mut clean_ends = 0;
    for _ in 0..4000 {
        let mut body = whole.to_vec();
        for _ in 0..random.usize(..3) {
            let at = random.usize(..body.len());
            let byte = *random.choice(b"\r\n\r\n;: \t0f-gx\"(\0\x7f\xff").unwrap();
            match random.u8(..7) {
                0..2 => body[at] = byte,
                2..4 => body.insert(at, byte),
                4..6 => _ = body.remove(at),
                _ => body.truncate(at.max(2)),
            }
        }
        let expected = read_with_hyper(&body).await;
        for size in [1, random.usize(2..20), body.len()] {
            assert_eq!(read(body.chunks(size)), expected, "{}", body.escape_ascii());
        }
        clean_ends += usize::from(expected.1);
    }
    assert!((1000..3000).contains(&clean_ends), "{clean_ends}");
}

#[tokio::test]
async fn sizes_and_extensions_have_the_limits_that_they_have_in_hyper() {
    let extended = |bytes| format!("1;{}\r\na\r\n0\r\n\r\n", "x".repeat(bytes));
    for (body, is_clean) in [
        (extended(16_383), true),
        (extended(16_384), false),
        (format!("{}1\r\na\r\n0\r\n\r\n", "0".repeat(40)), true),
        ("10000000000000001\r\na\r\n0\r\n\r\n".into(), false),
        (format!("0\r\nA: {}\r\n\r\n", "x".repeat(16_384)), false),
    ] {
        let read = read([body.as_bytes()]);
        assert_eq!((read.1, &read), (is_clean, &read_with_hyper(body.as_bytes()).await));
    }
}

#[test]
fn a_written_chunk_reads_back() {
    for length in [1, 15, 16, 255, 256, 65_536] {
        let payload = vec![b'a'; length];
        let mut body = Vec::new();
        write_chunk(&mut body, &payload);
        assert!(body.starts_with(format!("{length:X}\r\n").as_bytes()));
        assert_eq!(read([&body[..], LAST_CHUNK]), (payload, true));
    }
}

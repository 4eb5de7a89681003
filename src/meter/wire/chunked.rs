//! Follows the chunked framing of an HTTP/1.1 body, to find its payload and its end.
//!
//! It accepts exactly what hyper accepts, so that a stream fares the same whichever carries it. A
//! property test and a fuzz target hold it to that.

use std::ops::Range;

/// The position within a chunked body. It holds none of the body's bytes.
#[derive(Default)]
pub struct ChunkedParser {
    state: State,
    /// The size that is being read, and then the bytes of the chunk that are still to come.
    size: u64,
    extension_bytes: u16,
    trailer_bytes: u16,
}

/// What the parser found next in its input.
#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    /// This part of the input is payload. It is a whole chunk, or as much of one as has come.
    Payload(Range<usize>),
    /// The input is used up.
    NeedMore,
    /// The body has ended. Whatever follows in the input is no part of it.
    End,
    Invalid,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    SizeStart,
    Size,
    SpaceAfterSize,
    Extension,
    SizeLf,
    Payload,
    PayloadCr,
    PayloadLf,
    TrailerStart,
    TrailerName,
    TrailerValue,
    TrailerLf,
    EndLf,
    Ended,
    Invalid,
}

impl ChunkedParser {
    /// Reads on from `input[*position]`, and moves `position` past what it has read.
    pub fn step(&mut self, input: &[u8], position: &mut usize) -> Step {
        loop {
            let rest = &input[*position..];
            match (self.state, rest.first()) {
                (State::Ended, _) => return Step::End,
                (State::Invalid, _) => return Step::Invalid,
                (_, None) => return Step::NeedMore,
                (State::Payload, Some(_)) => {
                    let length = self.size.min(rest.len() as u64);
                    self.size -= length;
                    if self.size == 0 {
                        self.state = State::PayloadCr;
                    }
                    let start = *position;
                    *position += length as usize;
                    return Step::Payload(start..*position);
                }
                (_, Some(&byte)) => {
                    self.state = self.after(byte).unwrap_or(State::Invalid);
                    *position += 1;
                }
            }
        }
    }

    /// The state after a byte of framing, or `None` if the byte is not allowed here.
    fn after(&mut self, byte: u8) -> Option<State> {
        use State::*;
        if let TrailerStart | TrailerName | TrailerValue | TrailerLf = self.state {
            count_within_limit(&mut self.trailer_bytes)?;
        }
        Some(match (self.state, byte) {
            (SizeStart | Size, _) if byte.is_ascii_hexdigit() => {
                let digit = char::from(byte).to_digit(16)?;
                self.size = self.size.checked_mul(16)?.checked_add(digit.into())?;
                Size
            }
            (Size | SpaceAfterSize, b' ' | b'\t') => SpaceAfterSize,
            (Size | SpaceAfterSize, b';') => Extension,
            (Size | SpaceAfterSize | Extension, b'\r') => SizeLf,
            (Extension, _) if byte != b'\n' => {
                count_within_limit(&mut self.extension_bytes)?;
                Extension
            }
            (SizeLf, b'\n') if self.size == 0 => TrailerStart,
            (SizeLf, b'\n') => Payload,
            (PayloadCr, b'\r') => PayloadLf,
            (PayloadLf, b'\n') => SizeStart,

            (TrailerStart, b'\r') => EndLf,
            (TrailerStart | TrailerName, _) if is_token(byte) => TrailerName,
            (TrailerName, b':') => TrailerValue,
            (TrailerValue, b'\r') => TrailerLf,
            (TrailerValue, _) if byte == b'\t' || !byte.is_ascii_control() => TrailerValue,
            (TrailerLf, b'\n') => TrailerStart,
            (EndLf, b'\n') => Ended,
            _ => return None,
        })
    }
}

/// Appends `payload` as one chunk. It must not be empty, since an empty chunk ends the body.
pub fn write_chunk(output: &mut Vec<u8>, payload: &[u8]) {
    let digits = payload.len().ilog2() / 4 + 1;
    for place in (0..digits).rev() {
        output.push(b"0123456789ABCDEF"[payload.len() >> (4 * place) & 15]);
    }
    output.extend_from_slice(b"\r\n");
    output.extend_from_slice(payload);
    output.extend_from_slice(b"\r\n");
}

/// The end of a chunked body without trailers.
pub const LAST_CHUNK: &[u8] = b"0\r\n\r\n";

fn count_within_limit(count: &mut u16) -> Option<()> {
    *count += 1;
    (*count < MAX_EXTRA_BYTES).then_some(())
}

/// Whether a byte may stand in a header's name (RFC 9110, section 5.6.2).
fn is_token(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte)
}

/// The limit on all extensions of a body together, and on its trailers.
const MAX_EXTRA_BYTES: u16 = 16 << 10;

#[cfg(test)]
mod tests {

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

    #[expect(clippy::disallowed_methods, reason = "hyper needs a task for its connection")]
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
}

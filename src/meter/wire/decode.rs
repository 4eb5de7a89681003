//! Decompresses a body for the meter, in bounded memory and time. The traffic stays compressed.

use std::io::Write;

use brotli_decompressor::{BrotliDecompressStream, BrotliResult, BrotliState, StandardAlloc};
use flate2::write::MultiGzDecoder;
use flate2::{Decompress, FlushDecompress, Status};
use zstd::stream::raw::{DParameter, Operation};

use crate::base::budget::{Budget, Share};
use crate::meter::record::Fault;

/// Undoes one body's `Content-Encoding`, in pieces of any size.
pub struct Decoder {
    encoding: Encoding,
    /// `None` until `header` is long enough to tell the window's size.
    codec: Option<Codec>,
    header: Vec<u8>,
    /// The memory that the codec's window and tables take from the budget.
    window: Share,
    inflation: InflationLimit,
    /// The bytes that [`Self::feed_in_turns`] has emitted since it last stopped.
    emitted_in_turn: usize,
    /// The input at which it stopped. It is at most one piece of the body.
    backlog: Option<Vec<u8>>,
}

#[derive(Clone, Copy)]
enum Encoding {
    Gzip,
    Deflate,
    Brotli,
    Zstd,
}

impl Encoding {
    /// The memory that a decoder needs beside its window, for streams from ordinary encoders.
    fn tables(self) -> usize {
        match self {
            Self::Gzip | Self::Deflate => 128 << 10,
            Self::Brotli | Self::Zstd => 512 << 10,
        }
    }
}

impl Decoder {
    /// Returns `None` for a body that is not encoded.
    pub fn new(
        content_encoding: Option<&[u8]>,
        inflation: InflationLimit,
        budget: &Budget,
    ) -> Result<Option<Box<Self>>, Fault> {
        let Some(name) = content_encoding else { return Ok(None) };
        let encoding = match &name.trim_ascii().to_ascii_lowercase()[..] {
            b"" | b"identity" => return Ok(None),
            b"gzip" | b"x-gzip" => Encoding::Gzip,
            b"deflate" => Encoding::Deflate,
            b"br" => Encoding::Brotli,
            b"zstd" => Encoding::Zstd,
            _ => return Err(Fault::UnknownEncoding),
        };
        Ok(Some(Box::new(Self {
            encoding,
            codec: None,
            header: Vec::new(),
            window: budget.share(),
            inflation,
            emitted_in_turn: 0,
            backlog: None,
        })))
    }

    /// Emits all that can be decoded so far. After a fault, the decoder must not be used again.
    pub fn feed(&mut self, input: &[u8], emit: &mut dyn FnMut(&[u8])) -> Result<(), Fault> {
        self.decode(input, usize::MAX, emit)
    }

    /// Like `feed`, but it stops each time that it has emitted a turn's worth, so that the caller
    /// can let other work run. The next call, which needs no input, goes on from there.
    pub fn feed_in_turns(
        &mut self,
        input: &[u8],
        emit: &mut dyn FnMut(&[u8]),
    ) -> Result<(), Fault> {
        match self.backlog.take() {
            Some(mut backlog) => {
                backlog.extend_from_slice(input);
                self.decode(&backlog, TURN, emit)
            }
            None => self.decode(input, TURN, emit),
        }
    }

    pub fn has_backlog(&self) -> bool {
        self.backlog.is_some()
    }

    fn decode(
        &mut self,
        mut input: &[u8],
        turn: usize,
        emit: &mut dyn FnMut(&[u8]),
    ) -> Result<(), Fault> {
        while self.codec.is_none() {
            let Some((&byte, rest)) = input.split_first() else { return Ok(()) };
            input = rest;
            self.header.push(byte);
            if let Some(window) = window_size(self.encoding, &self.header) {
                if window > MAX_WINDOW
                    || !self.window.grow_to(window as usize + self.encoding.tables())
                {
                    return Err(Fault::DecoderBudget);
                }
                self.codec = Some(Codec::new(self.encoding, &self.header, window)?);
                let header = std::mem::take(&mut self.header);
                self.feed(&header, emit)?;
            }
        }
        let mut output = [0; 16 << 10];
        while let Some(codec) = &mut self.codec {
            let (read, written) = codec.step(input, &mut output).ok_or(Fault::CorruptEncoding)?;
            if (read, written) == (0, 0) {
                break;
            }
            // A step that stops with both input and room left has reached the end of a gzip member
            // or a zstd frame. Only such steps cost extra, so that the cost does not depend on how
            // the body was cut.
            let restarts = (1..input.len()).contains(&read) && written < output.len();
            let cost = if restarts { written + InflationLimit::RESTART } else { written };
            self.inflation.spend(read, cost)?;
            emit(&output[..written]);
            input = &input[read..];
            self.emitted_in_turn = self.emitted_in_turn.saturating_add(cost);
            if self.emitted_in_turn > turn {
                self.emitted_in_turn = 0;
                self.backlog = Some(input.into());
                break;
            }
        }
        Ok(())
    }
}

enum Codec {
    Gzip(Box<MultiGzDecoder<Vec<u8>>>),
    Deflate(Decompress),
    Brotli(Box<BrotliState<StandardAlloc, StandardAlloc, StandardAlloc>>),
    Zstd(zstd::stream::raw::Decoder<'static>),
    /// The stream has ended. What follows is not part of it.
    Ended,
}

impl Codec {
    fn new(encoding: Encoding, header: &[u8], window: u64) -> Result<Self, Fault> {
        Ok(match encoding {
            Encoding::Gzip if header != [0x1f, 0x8b] => return Err(Fault::CorruptEncoding),
            Encoding::Gzip => Self::Gzip(Box::new(MultiGzDecoder::new(Vec::new()))),
            Encoding::Deflate => {
                // The standard asks for zlib's wrapper, and some servers leave it out.
                let wrapped = matches!(*header, [method, flags]
                    if method & 0x0f == 8 && u16::from_be_bytes([method, flags]) % 31 == 0);
                Self::Deflate(Decompress::new(wrapped))
            }
            Encoding::Brotli => {
                let alloc = StandardAlloc::default();
                Self::Brotli(Box::new(BrotliState::new_strict(alloc, alloc, alloc)))
            }
            Encoding::Zstd => {
                // A later frame may not ask for a larger window than the first was given.
                let most = DParameter::WindowLogMax(window.ilog2());
                let decoder = zstd::stream::raw::Decoder::new()
                    .and_then(|mut decoder| decoder.set_parameter(most).map(|()| decoder));
                Self::Zstd(decoder.map_err(|_| Fault::DecoderBudget)?)
            }
        })
    }

    /// Decodes some input. Returns the numbers of bytes read and written, or `None` if the input is
    /// corrupt.
    fn step(&mut self, input: &[u8], output: &mut [u8]) -> Option<(usize, usize)> {
        let (read, written, ended) = match self {
            Self::Gzip(gzip) => {
                let mut read = 0;
                if gzip.get_ref().is_empty() && !input.is_empty() {
                    // One write inflates 32 KiB at most, so this buffer stays small.
                    read = gzip.write(input).ok()?;
                    gzip.flush().ok()?;
                }
                let decoded = gzip.get_mut();
                let written = decoded.len().min(output.len());
                output[..written].copy_from_slice(&decoded[..written]);
                decoded.drain(..written);
                (read, written, false)
            }
            Self::Deflate(deflate) => {
                let read_before = deflate.total_in();
                let written_before = deflate.total_out();
                let status = deflate.decompress(input, output, FlushDecompress::None).ok()?;
                let read = deflate.total_in() - read_before;
                let written = deflate.total_out() - written_before;
                (read as usize, written as usize, status == Status::StreamEnd)
            }
            Self::Brotli(state) => {
                let mut unread = input.len();
                let mut room = output.len();
                let mut read = 0;
                let mut written = 0;
                match BrotliDecompressStream(
                    &mut unread,
                    &mut read,
                    input,
                    &mut room,
                    &mut written,
                    output,
                    &mut 0,
                    state,
                ) {
                    BrotliResult::ResultFailure => return None,
                    result => (read, written, matches!(result, BrotliResult::ResultSuccess)),
                }
            }
            Self::Zstd(zstd) => {
                let status = zstd.run_on_buffers(input, output).ok()?;
                (status.bytes_read, status.bytes_written, false)
            }
            Self::Ended => (0, 0, false),
        };
        if ended {
            *self = Self::Ended;
        }
        Some((read, written))
    }
}

/// The window that a stream which starts with `header` needs, or `None` if more must be seen.
fn window_size(encoding: Encoding, header: &[u8]) -> Option<u64> {
    match (encoding, header) {
        (Encoding::Gzip | Encoding::Deflate, [_, _]) => Some(32 << 10),
        // RFC 7932, section 9.1.
        (Encoding::Brotli, &[byte]) => Some(match (byte & 1, byte >> 1 & 7) {
            (0, _) => 1 << 16,
            (_, bits) => 1 << (17 + bits),
        }),
        // RFC 8878, section 3.1.1.1. A frame of a single segment has its content's size instead.
        (Encoding::Zstd, &[0x28, 0xb5, 0x2f, 0xfd, flags, window, ref rest @ ..]) => {
            let size = if flags & 0x20 == 0 {
                let base = 1u64 << (10 + (window >> 3));
                base + base / 8 * u64::from(window & 7)
            } else {
                let dictionary = [0, 1, 2, 4][usize::from(flags & 3)];
                let length = 1 << (flags >> 6);
                let field = [&[window], rest].concat();
                let field = field.get(dictionary..dictionary + length)?;
                field
                    .iter()
                    .rev()
                    .fold(0, |size, &byte| size << 8 | u64::from(byte))
                    .saturating_add(256)
            };
            Some(size.max(1 << 17).checked_next_power_of_two().unwrap_or(u64::MAX))
        }
        (Encoding::Zstd, [_, _, _, _, _, _]) => Some(8 << 20),
        _ => None,
    }
}

/// Limits how far a body may inflate, and with that the time that it takes from other requests.
#[derive(Clone, Copy)]
pub struct InflationLimit {
    /// The bytes that may still be decoded.
    allowance: usize,
    /// The bytes that each encoded byte adds to the allowance.
    ratio: usize,
}

impl InflationLimit {
    /// This limit is small, because any client can send a request.
    pub const REQUEST: Self = Self { allowance: 256 << 10, ratio: 16 };
    /// This limit has room for a large and very regular answer, such as a batch of embeddings.
    /// Event streams repeat themselves, and compress by a factor of 20 to 30.
    pub const RESPONSE: Self = Self { allowance: 48 << 20, ratio: 64 };
    /// The cost of starting a new member or frame. An empty one adds less than this to the
    /// allowance, and one that holds an event adds more.
    pub(super) const RESTART: usize = 2 << 10;

    pub(super) fn spend(&mut self, read: usize, cost: usize) -> Result<(), Fault> {
        let earned = self.allowance.saturating_add(read * self.ratio);
        self.allowance = earned.checked_sub(cost).ok_or(Fault::InflationLimit)?;
        Ok(())
    }
}

/// The memory for the windows and tables of all decoders.
///
/// Requests have a budget of their own, so that clients cannot make responses unreadable. So do
/// WebSockets, which keep their windows while they are idle.
pub struct DecoderBudgets {
    pub requests: Budget,
    pub responses: Budget,
    pub websockets: Budget,
}

impl Default for DecoderBudgets {
    fn default() -> Self {
        Self {
            requests: Budget::new(64 << 20),
            responses: Budget::new(DECODER_BUDGET),
            websockets: Budget::new(128 << 20),
        }
    }
}

/// The memory for the decoders of all responses together.
pub const DECODER_BUDGET: usize = 256 << 20;
/// Decoding and reading this much takes well under a millisecond.
const TURN: usize = 64 << 10;
/// The largest window. It is Brotli's maximum, and twice what HTTP allows zstd (RFC 9659).
const MAX_WINDOW: u64 = 16 << 20;

/// Removes a byte order mark from the start of a body, even if a piece ends inside the mark.
pub(super) struct Bom {
    /// The bytes of the mark that may still come. It is empty once the body proper has begun.
    remaining: &'static [u8],
}

impl Bom {
    pub(super) fn new() -> Self {
        Self { remaining: "\u{feff}".as_bytes() }
    }

    /// Returns the body's next piece without any part of the mark.
    pub(super) fn strip<'a>(&mut self, piece: &'a [u8]) -> &'a [u8] {
        let matched = piece.iter().zip(self.remaining).take_while(|(a, b)| a == b).count();
        self.remaining = if matched == piece.len() { &self.remaining[matched..] } else { &[] };
        &piece[matched..]
    }
}

#[cfg(test)]
mod tests {
    use flate2::Compression;
    use flate2::write::{DeflateEncoder, GzEncoder, ZlibEncoder};

    use super::*;

    #[derive(Clone, Copy, Debug)]
    enum Format {
        Gzip,
        Zlib,
        BareDeflate,
        Brotli,
        Zstd,
    }

    impl Format {
        const ALL: [Self; 5] =
            [Self::Gzip, Self::Zlib, Self::BareDeflate, Self::Brotli, Self::Zstd];

        fn name(self) -> &'static str {
            match self {
                Self::Gzip => "gzip",
                Self::Zlib | Self::BareDeflate => "deflate",
                Self::Brotli => "br",
                Self::Zstd => "zstd",
            }
        }

        /// A finished stream that was flushed after each part.
        fn encode(self, parts: &[&[u8]]) -> Vec<u8> {
            self.encode_with_flushes(parts).0
        }

        /// Also its length at each flush.
        fn encode_with_flushes(self, parts: &[&[u8]]) -> (Vec<u8>, Vec<usize>) {
            let mut sink = Sink::default();
            let level = Compression::default();
            let mut encoder: Box<dyn Write + '_> = match self {
                Self::Gzip => Box::new(GzEncoder::new(&mut sink, level)),
                Self::Zlib => Box::new(ZlibEncoder::new(&mut sink, level)),
                Self::BareDeflate => Box::new(DeflateEncoder::new(&mut sink, level)),
                Self::Brotli => Box::new(brotli::CompressorWriter::new(&mut sink, 4096, 2, 22)),
                Self::Zstd => Box::new(zstd::Encoder::new(&mut sink, 1).unwrap().auto_finish()),
            };
            for part in parts {
                encoder.write_all(part).and_then(|()| encoder.flush()).unwrap();
            }
            drop(encoder);
            (sink.bytes, sink.flushes)
        }
    }

    #[derive(Default)]
    struct Sink {
        bytes: Vec<u8>,
        flushes: Vec<usize>,
    }

    impl Write for Sink {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            self.bytes.write(bytes)
        }

        fn flush(&mut self) -> std::io::Result<()> {
            self.flushes.push(self.bytes.len());
            Ok(())
        }
    }

    fn decoder(name: &str, allowance: usize, budget: &Budget) -> Box<Decoder> {
        Decoder::new(
            Some(name.as_bytes()),
            InflationLimit { allowance, ..InflationLimit::RESPONSE },
            budget,
        )
        .unwrap()
        .unwrap()
    }

    fn feed(decoder: &mut Decoder, encoded: &[u8], size: usize) -> Result<Vec<u8>, Fault> {
        let mut decoded = Vec::new();
        for piece in encoded.chunks(size) {
            decoder.feed(piece, &mut |bytes| decoded.extend_from_slice(bytes))?;
        }
        Ok(decoded)
    }

    fn decode(name: &str, encoded: &[u8], size: usize) -> Result<Vec<u8>, Fault> {
        feed(&mut decoder(name, 1 << 20, &Budget::new(DECODER_BUDGET)), encoded, size)
    }

    fn digits(length: usize) -> Vec<u8> {
        let mut random = fastrand::Rng::with_seed(1);
        (0..length).map(|_| random.u8(b'0'..=b'9')).collect()
    }

    #[test]
    fn the_header_names_one_encoding_or_none() {
        let is_encoded = |name: &str| {
            Decoder::new(Some(name.as_bytes()), InflationLimit::RESPONSE, &Budget::new(0))
                .map(|decoder| decoder.is_some())
        };
        assert_eq!(["", "identity"].map(is_encoded), [Ok(false); 2]);
        assert_eq!([" GZip ", "x-gzip"].map(is_encoded), [Ok(true); 2]);
        assert_eq!(["compress", "gzip, br"].map(is_encoded), [Err(Fault::UnknownEncoding); 2]);
    }

    #[test]
    fn a_body_decodes_the_same_however_it_is_cut() {
        let parts = [&digits(40_000)[..], &[b'a'; 200_000], b"end"];
        for format in Format::ALL {
            let encoded = format.encode(&parts);
            for size in [1, 7, 4096, usize::MAX] {
                assert!(
                    decode(format.name(), &encoded, size) == Ok(parts.concat()),
                    "{format:?} {size}"
                );
            }
        }
    }

    #[test]
    fn all_that_was_flushed_is_handed_on_at_once() {
        let parts = [&b"data: 1\n\n"[..], &[b'a'; 100_000], &digits(70_000), b"data: 2\n\n"];
        for format in Format::ALL {
            let (encoded, flushes) = format.encode_with_flushes(&parts);
            let mut decoder = decoder(format.name(), 1 << 20, &Budget::new(8 << 20));
            let mut start = 0;
            assert!(flushes.len() >= parts.len());
            for (part, end) in parts.into_iter().zip(flushes) {
                let decoded = feed(&mut decoder, &encoded[start..end], usize::MAX);
                assert!(decoded.as_deref() == Ok(part), "{format:?} at {start}");
                start = end;
            }
        }
    }

    #[test]
    fn gzip_members_and_zstd_frames_follow_one_another() {
        for format in [Format::Gzip, Format::Zstd] {
            let encoded = [format.encode(&[b"one "]), format.encode(&[b"two"])].concat();
            for size in [1, usize::MAX] {
                assert_eq!(
                    decode(format.name(), &encoded, size),
                    Ok(b"one two".into()),
                    "{format:?}"
                );
            }
        }
    }

    #[test]
    fn what_follows_a_finished_stream_is_not_read() {
        for format in [Format::Zlib, Format::Brotli] {
            let encoded = [format.encode(&[b"all"]), b"more".into()].concat();
            assert_eq!(decode(format.name(), &encoded, 2), Ok(b"all".into()), "{format:?}");
        }
    }

    #[test]
    fn corrupt_input_is_a_fault() {
        for format in Format::ALL {
            assert_eq!(
                decode(format.name(), &[0xff; 64], 5),
                Err(Fault::CorruptEncoding),
                "{format:?}"
            );
        }
        assert_eq!(decode("gzip", b"{}", 1), Err(Fault::CorruptEncoding));
    }

    #[test]
    fn a_bomb_stops_at_what_its_size_has_earned() {
        for format in Format::ALL {
            let bomb = format.encode(&[&vec![0; 2 << 20]]);
            let (mut decoder, mut inflated) =
                (decoder(format.name(), 1 << 16, &Budget::new(8 << 20)), 0);
            let result = decoder.feed(&bomb, &mut |bytes| inflated += bytes.len());
            assert_eq!(result, Err(Fault::InflationLimit), "{format:?}");
            assert!(inflated <= (1 << 16) + 64 * bomb.len(), "{format:?}");
        }
    }

    #[test]
    fn a_body_that_compresses_like_text_has_no_limit() {
        let text = digits(300_000);
        let mut decoder = decoder("gzip", InflationLimit::RESTART, &Budget::new(1 << 20));
        assert!(feed(&mut decoder, &Format::Gzip.encode(&[&text]), 1000) == Ok(text));
    }

    #[test]
    fn a_window_is_taken_from_the_budget_and_given_back() {
        let one_segment = zstd::bulk::compress(&[0; 300_000], 3).unwrap();
        for (name, encoded, kib) in [
            ("gzip", Format::Gzip.encode(&[b"a"]), 32 + 128),
            ("br", Format::Brotli.encode(&[b"a"]), 4096 + 512),
            ("br", vec![0x06], 64 + 512),
            ("zstd", Format::Zstd.encode(&[b"a"]), 512 + 512),
            ("zstd", zstd::bulk::compress(b"a", 3).unwrap(), 128 + 512),
            ("zstd", one_segment, 512 + 512),
        ] {
            let start = |budget: &Budget| {
                let mut decoder = decoder(name, 1 << 20, budget);
                feed(&mut decoder, &encoded, 1).map(|_| decoder)
            };
            assert_eq!(
                start(&Budget::new((kib << 10) - 1)).err(),
                Some(Fault::DecoderBudget),
                "{name}"
            );
            let budget = Budget::new(kib << 10);
            let first = start(&budget).unwrap();
            assert_eq!(start(&budget).err(), Some(Fault::DecoderBudget));
            drop(first);
            assert!(start(&budget).is_ok());
        }
    }

    #[test]
    fn no_zstd_frame_gets_more_than_its_share() {
        let header = |window: u8| [0x28, 0xb5, 0x2f, 0xfd, 0, window];
        let of_16_mib = header(14 << 3);
        let an_eighth_more = header(14 << 3 | 1);
        assert_eq!(decode("zstd", &of_16_mib, 1), Ok(Vec::new()));
        assert_eq!(decode("zstd", &an_eighth_more, 1), Err(Fault::DecoderBudget));

        let larger_second = [&Format::Zstd.encode(&[b"a"])[..], &of_16_mib].concat();
        assert_eq!(decode("zstd", &larger_second, 1), Err(Fault::CorruptEncoding));
    }

    fn decode_request(format: Format, encoded: &[u8], size: usize) -> Result<Vec<u8>, Fault> {
        let name = format.name().as_bytes();
        let budget = Budget::new(DECODER_BUDGET);
        feed(
            &mut Decoder::new(Some(name), InflationLimit::REQUEST, &budget)?.unwrap(),
            encoded,
            size,
        )
    }

    #[test]
    fn a_small_request_cannot_ask_for_much_work() {
        for format in Format::ALL {
            let ids = format.encode(&[&b"1,".repeat(250_000)]);
            assert_eq!(decode_request(format, &ids, 4096).err(), Some(Fault::InflationLimit));
        }
        for format in [Format::Gzip, Format::Zstd] {
            let empty = format.encode(&[]).repeat(300);
            assert_eq!(
                decode_request(format, &empty, 4096),
                Err(Fault::InflationLimit),
                "{format:?}"
            );
        }
    }

    #[test]
    fn flushes_and_cuts_cost_nothing() {
        let text = digits(20_000);
        for format in Format::ALL {
            let encoded = format.encode(&text.chunks(20).collect::<Vec<_>>());
            for size in [1, 7, usize::MAX] {
                assert!(decode_request(format, &encoded, size).as_ref() == Ok(&text), "{format:?}");
            }
        }
    }

    #[test]
    fn a_body_that_inflates_to_a_lot_is_decoded_in_turns() {
        let plain = vec![b'a'; 3 << 20];
        let packed = zstd::encode_all(&plain[..], 1).unwrap();
        let budget = Budget::new(DECODER_BUDGET);
        let mut decoder =
            Decoder::new(Some(b"zstd"), InflationLimit::RESPONSE, &budget).unwrap().unwrap();
        let mut decoded = Vec::new();
        let mut input = &packed[..];
        while !input.is_empty() || decoder.has_backlog() {
            let before = decoded.len();
            decoder.feed_in_turns(input, &mut |piece| decoded.extend_from_slice(piece)).unwrap();
            assert!(decoded.len() - before <= 2 * TURN);
            input = &[];
        }
        assert!(decoded == plain);
    }
}

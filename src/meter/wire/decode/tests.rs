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
    const ALL: [Self; 5] = [Self::Gzip, Self::Zlib, Self::BareDeflate, Self::Brotli, Self::Zstd];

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
            assert_eq!(decode(format.name(), &encoded, size), Ok(b"one two".into()), "{format:?}");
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
    feed(&mut Decoder::new(Some(name), InflationLimit::REQUEST, &budget)?.unwrap(), encoded, size)
}

#[test]
fn a_small_request_cannot_ask_for_much_work() {
    for format in Format::ALL {
        let ids = format.encode(&[&b"1,".repeat(250_000)]);
        assert_eq!(decode_request(format, &ids, 4096).err(), Some(Fault::InflationLimit));
    }
    for format in [Format::Gzip, Format::Zstd] {
        let empty = format.encode(&[]).repeat(300);
        assert_eq!(decode_request(format, &empty, 4096), Err(Fault::InflationLimit), "{format:?}");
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

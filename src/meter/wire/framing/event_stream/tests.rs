use proptest::collection::vec;
use proptest::prelude::*;

use super::*;

/// Returns the pieces as text, and whether the stream could be read.
fn read<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> (String, bool) {
    let mut stream = EventStream::default();
    let mut seen = String::new();
    let mut note = |piece: Piece<'_>| match piece {
        Piece::Event(name) => seen += &format!("<{}>", name.escape_ascii()),
        Piece::Payload(bytes) => seen += &bytes.escape_ascii().to_string(),
        Piece::End => seen += "<end>",
        Piece::Error(name) => seen += &format!("<error {}>", name.escape_ascii()),
    };
    let result = parts.into_iter().try_for_each(|part| stream.feed(part, &mut note));
    (seen, result.is_ok())
}

fn with_checksum(mut bytes: Vec<u8>) -> Vec<u8> {
    let mut crc = Crc::new();
    crc.update(&bytes);
    bytes.extend(crc.sum().to_be_bytes());
    bytes
}

fn prelude(total: u32, headers: u32) -> Vec<u8> {
    with_checksum([total.to_be_bytes(), headers.to_be_bytes()].concat())
}

fn message(headers: &[u8], payload: &[u8]) -> Vec<u8> {
    let prelude = prelude((headers.len() + payload.len() + 16) as u32, headers.len() as u32);
    with_checksum([&prelude, headers, payload].concat())
}

fn header(name: &str, kind: u8, value: &[u8]) -> Vec<u8> {
    [&[name.len() as u8], name.as_bytes(), &[kind], value].concat()
}

fn string(name: &str, value: &str) -> Vec<u8> {
    header(name, 7, &[&(value.len() as u16).to_be_bytes(), value.as_bytes()].concat())
}

/// Writes a message whose headers are all strings.
pub fn encode(headers: &[(&str, &str)], payload: &[u8]) -> Vec<u8> {
    let headers: Vec<_> = headers.iter().flat_map(|(name, value)| string(name, value)).collect();
    message(&headers, payload)
}

#[test]
fn the_checksums_are_gzips() {
    let empty = b"\0\0\0\x10\0\0\0\0\x05\xc2\x48\xeb\x7d\x98\xc8\xff";
    assert_eq!(message(b"", b""), empty);
    assert_eq!(read([&empty[..]]), (String::new(), true));
}

#[test]
fn headers_of_every_type_are_passed_over() {
    let mut headers = Vec::new();
    for (kind, length) in [(0, 0), (1, 0), (2, 1), (3, 2), (4, 4), (5, 8), (8, 8), (9, 16)] {
        headers.extend(header("x", kind, &vec![0xff; length]));
    }
    headers.extend(header("", 6, b"\0\x02ab"));
    headers.extend(string(":event-type", "chunk"));
    headers.extend(string(&"long".repeat(60), &"value".repeat(13_000)));
    headers.extend(string("empty", ""));
    assert_eq!(read(message(&headers, b"hi").chunks(7)), ("<chunk>hi<end>".into(), true));
}

#[test]
fn only_the_headers_say_what_a_message_is() {
    let stream = [
        encode(&[(":exception-type", "slow"), (":message-type", "exception")], b"{}"),
        encode(&[(":message-type", "error"), (":error-code", "Bad"), (":event-type", "a")], b""),
        encode(&[(":message-type", "event"), (":event-type", "empty")], b""),
        encode(&[(":event-type", "a"), (":exception-type", "b")], b"error"),
    ];
    let expected = "<error slow><error Bad><a>error<end>";
    assert_eq!(read([&stream.concat()[..]]), (expected.into(), true));
}

#[test]
fn lengths_have_limits() {
    for (total, headers, is_allowed) in [
        (16, 0, true),
        (15, 0, false),
        (20, 5, false),
        (20, u32::MAX, false),
        (MAX_HEADERS + MAX_PAYLOAD + 16, MAX_HEADERS, true),
        (MAX_HEADERS + 17, MAX_HEADERS + 1, false),
        (MAX_PAYLOAD + 17, 0, false),
    ] {
        assert_eq!(read([&prelude(total, headers)[..]]).1, is_allowed, "{total} {headers}");
    }
}

#[test]
fn a_header_must_have_a_known_type_and_end_before_the_payload() {
    for headers in [header("x", 10, b""), header("x", 7, b"\0\x02a"), b"\x05ab".into()] {
        assert_eq!(read([&message(&headers, b"payload")[..]]), (String::new(), false));
    }
}

proptest! {
    #[test]
    fn any_cut_gives_the_events_that_were_written(
        events in vec(("[a-z]{0,64}", vec(any::<u8>(), 1..200)), 0..5),
        cuts in vec(any::<prop::sample::Index>(), 0..20),
    ) {
        let (mut stream, mut expected) = (Vec::new(), String::new());
        for (name, payload) in &events {
            stream.extend(encode(&[(":message-type", "event"), (":event-type", name)], payload));
            expected += &format!("<{name}>{}<end>", payload.escape_ascii());
        }
        let mut ends: Vec<_> = cuts.iter().map(|cut| cut.index(stream.len() + 1)).collect();
        ends.extend([0, stream.len()]);
        ends.sort_unstable();
        let parts = ends.windows(2).map(|ends| &stream[ends[0]..ends[1]]);
        prop_assert_eq!(read(parts), (expected, true));
    }

    #[test]
    fn any_changed_byte_is_found_before_its_event_ends(
        place: prop::sample::Index,
        change in 1..=u8::MAX,
        size in 1..60_usize,
    ) {
        let mut stream = encode(&[(":event-type", "chunk")], b"payload");
        *place.get_mut(&mut stream) ^= change;
        let (seen, is_readable) = read([&stream[..]]);
        prop_assert!(!is_readable && !seen.contains("<end>"));
        prop_assert_eq!(read(stream.chunks(size)), (seen, false));
    }
}

//! Amazon's event stream and what it holds read the same however they are cut.
//!
//! The input is read as a stream of its own, and then as the payloads of valid messages, since a
//! fuzzer does not find checksums. A zero byte ends each payload, whose first byte chooses its type.

#![no_main]

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use flate2::Crc;
use tokentap::internals::base::budget::Budget;
use tokentap::internals::meter::wire::framing::event_stream::{EventStream, Piece};
use tokentap::internals::meter::wire::{Item, RequestReader, ResponseReader, Route};
use tokentap_fuzz::however_cut;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [cut, choice, body @ ..] = input else { return };
    read_pieces(body, *cut);
    let (headers, payload) = body.split_at(usize::from(*choice).min(body.len()));
    read_pieces(&message(headers, payload), *cut);

    let stream: Vec<_> = body.split(|&byte| byte == 0).flat_map(event).collect();
    read_items(PATHS[usize::from(*choice) % PATHS.len()], &stream, *cut);
});

fn read_pieces(stream: &[u8], cut: u8) {
    _ = however_cut(stream, cut, |mut parts| {
        let mut reader = EventStream::default();
        let mut seen = Vec::new();
        let mut note = |piece: Piece<'_>| match piece {
            Piece::Payload(bytes) => seen.extend_from_slice(bytes),
            other => seen.extend_from_slice(format!("\n{other:?}\n").as_bytes()),
        };
        let result = parts.try_for_each(|part| reader.feed(part, &mut note));
        (seen, result)
    });
}

fn read_items(path: &str, stream: &[u8], cut: u8) {
    let budget = Budget::new(1 << 20);
    let request = RequestReader::new(Route::find(path).unwrap(), None, &budget);
    let headers = |name: &str| (name == "content-type").then_some(MEDIA_TYPE);
    however_cut(stream, cut, |parts| {
        let mut reader =
            ResponseReader::new(request.request(), &headers, &budget, Some(&budget)).unwrap();
        let mut seen = Vec::new();
        let mut note = |item: Item<'_>| match item {
            Item::Event(event, _) => {
                seen.push(format!("{:?}", (event.deltas(), event.usage, event.failure, event.done)))
            }
            Item::Skipped(fault) => seen.push(format!("{fault:?}")),
            Item::Done(_) | Item::End => seen.push("end".into()),
        };
        for part in parts {
            reader.feed(part, &mut note).unwrap();
        }
        reader.finish(&mut note);
        seen
    });
}

fn event(input: &[u8]) -> Vec<u8> {
    let [kind, payload @ ..] = input else { return Vec::new() };
    let typed = |name, payload| message(&header(":event-type", name), payload);
    match kind % 8 {
        0 | 1 => typed("PayloadPart", payload),
        2 => typed("contentBlockDelta", payload),
        3 => typed("metadata", payload),
        4 => typed("chunk", payload),
        5 => message(&header(":message-type", "exception"), payload),
        _ => {
            let chunk = format!(r#"{{"bytes":"{}"}}"#, BASE64_STANDARD.encode(payload));
            typed("chunk", chunk.as_bytes())
        }
    }
}

fn header(name: &str, value: &str) -> Vec<u8> {
    [&[name.len() as u8], name.as_bytes(), &[7, 0, value.len() as u8], value.as_bytes()].concat()
}

fn message(headers: &[u8], payload: &[u8]) -> Vec<u8> {
    let lengths = [headers.len() + payload.len() + 16, headers.len()];
    let prelude = with_checksum(lengths.map(|length| (length as u32).to_be_bytes()).concat());
    with_checksum([&prelude, headers, payload].concat())
}

fn with_checksum(mut bytes: Vec<u8>) -> Vec<u8> {
    let mut crc = Crc::new();
    crc.update(&bytes);
    bytes.extend(crc.sum().to_be_bytes());
    bytes
}

const MEDIA_TYPE: &[u8] = b"application/vnd.amazon.eventstream";
const PATHS: [&str; 3] = [
    "/model/m/converse-stream",
    "/model/m/invoke-with-response-stream",
    "/endpoints/e/invocations-response-stream",
];

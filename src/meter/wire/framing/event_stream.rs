//! Amazon's event stream, read without a buffer: a payload is passed on as it arrives.
//!
//! A message has two lengths and their checksum, typed headers, a payload, and the checksum of all
//! that. This reader is hand-written because Amazon's collects each message before it returns it.

use flate2::Crc;
use smallvec::SmallVec;

use crate::meter::record::Fault;

pub(super) const MEDIA_TYPE: &str = "application/vnd.amazon.eventstream";

/// One thing that [`EventStream`] found.
#[derive(Debug, PartialEq, Eq)]
pub enum Piece<'a> {
    /// The payload of an event of this type begins. An event without a payload gives no piece.
    Event(&'a [u8]),
    /// These bytes are part of the current event's payload.
    Payload(&'a [u8]),
    /// The current event ends, and its checksum is right.
    End,
    /// A whole message that is an exception or an error, with its type or code.
    Error(&'a [u8]),
}

/// Splits an event stream into [`Piece`]s, wherever its bytes are cut.
pub struct EventStream {
    part: Part,
    /// How many bytes of the current part are still to come.
    remaining: u32,
    /// The start of the current part, unless that is the payload.
    kept: Name,
    crc: Crc,
    message: Message,
}

/// The part of a message that is being read.
#[derive(Clone, Copy)]
enum Part {
    Lengths,
    LengthsChecksum { expected: u32 },
    NameLength,
    Name,
    ValueType(Header),
    ValueLength(Header),
    Value(Header),
    Payload,
    Checksum { expected: u32 },
}

/// What a header says about its message.
#[derive(Clone, Copy)]
enum Header {
    MessageType,
    EventType,
    ErrorName,
    Other,
}

/// What is known of the current message.
#[derive(Default)]
struct Message {
    /// How many bytes of headers follow the current part.
    header_bytes: u32,
    payload_bytes: u32,
    is_error: bool,
    event_type: Name,
    error_name: Name,
}

/// The first [`MAX_NAME`] bytes of a name or a value.
type Name = SmallVec<[u8; MAX_NAME]>;

impl Default for EventStream {
    fn default() -> Self {
        Self {
            part: Part::Lengths,
            remaining: 8,
            kept: Name::new(),
            crc: Crc::new(),
            message: Message::default(),
        }
    }
}

impl EventStream {
    /// Reads the next bytes. Nothing can be read after an error, since no marker shows where the
    /// next message begins.
    pub fn feed(
        &mut self,
        mut input: &[u8],
        emit: &mut impl FnMut(Piece<'_>),
    ) -> Result<(), Fault> {
        loop {
            let (bytes, rest) = input.split_at(input.len().min(self.remaining as usize));
            input = rest;
            self.remaining -= bytes.len() as u32;
            self.crc.update(bytes);
            if !matches!(self.part, Part::Payload) {
                let room = MAX_NAME - self.kept.len();
                self.kept.extend_from_slice(&bytes[..bytes.len().min(room)]);
            } else if !bytes.is_empty() && self.message.is_event() {
                emit(Piece::Payload(bytes));
            }
            if self.remaining > 0 {
                return Ok(());
            }
            (self.part, self.remaining) = self.end_part(emit).ok_or(Fault::CorruptFraming)?;
            self.kept.clear();
        }
    }

    /// Returns the next part and its length, or `None` if the message is corrupt.
    fn end_part(&mut self, emit: &mut impl FnMut(Piece<'_>)) -> Option<(Part, u32)> {
        let (kept, message) = (&self.kept[..], &mut self.message);
        match self.part {
            Part::Lengths => {
                let (total, headers) = kept.split_at_checked(4)?;
                *message = Message::new(big_endian(total), big_endian(headers))?;
                Some((Part::LengthsChecksum { expected: self.crc.sum() }, 4))
            }
            Part::LengthsChecksum { expected } | Part::Checksum { expected }
                if big_endian(kept) != expected =>
            {
                None
            }
            Part::LengthsChecksum { .. } => message.next_header(emit),
            Part::NameLength => message.in_headers(Part::Name, big_endian(kept)),
            Part::Name => message.in_headers(Part::ValueType(Header::named(kept)), 1),
            Part::ValueType(header) => match big_endian(kept) {
                // `true` and `false`.
                0 | 1 => message.next_header(emit),
                // Integers of 1, 2, 4 and 8 bytes.
                kind @ 2..=5 => message.in_headers(Part::Value(Header::Other), 1 << (kind - 2)),
                // Bytes and a string.
                6 | 7 => message.in_headers(Part::ValueLength(header), 2),
                // A time and a UUID.
                8 => message.in_headers(Part::Value(Header::Other), 8),
                9 => message.in_headers(Part::Value(Header::Other), 16),
                _ => None,
            },
            Part::ValueLength(header) => message.in_headers(Part::Value(header), big_endian(kept)),
            Part::Value(header) => {
                message.take_header(header, kept);
                message.next_header(emit)
            }
            Part::Payload => Some((Part::Checksum { expected: self.crc.sum() }, 4)),
            Part::Checksum { .. } => {
                if message.is_error {
                    emit(Piece::Error(&message.error_name));
                } else if message.is_event() {
                    emit(Piece::End);
                }
                self.crc.reset();
                Some((Part::Lengths, 8))
            }
        }
    }
}

impl Header {
    fn named(name: &[u8]) -> Self {
        match name {
            b":message-type" => Self::MessageType,
            b":event-type" => Self::EventType,
            b":exception-type" | b":error-code" => Self::ErrorName,
            _ => Self::Other,
        }
    }
}

impl Message {
    fn new(total_bytes: u32, header_bytes: u32) -> Option<Self> {
        // The lengths and the two checksums take 16 bytes.
        let payload_bytes = total_bytes.checked_sub(header_bytes)?.checked_sub(16)?;
        let is_within_limits = header_bytes <= MAX_HEADERS && payload_bytes <= MAX_PAYLOAD;
        is_within_limits.then(|| Self { header_bytes, payload_bytes, ..Self::default() })
    }

    /// Whether this is an event with a payload.
    fn is_event(&self) -> bool {
        !self.is_error && self.payload_bytes > 0
    }

    /// Goes on to a part of a header, unless it would reach beyond the headers.
    fn in_headers(&mut self, part: Part, length: u32) -> Option<(Part, u32)> {
        self.header_bytes = self.header_bytes.checked_sub(length)?;
        Some((part, length))
    }

    /// Goes on to the next header, or to the payload if there is none.
    fn next_header(&mut self, emit: &mut impl FnMut(Piece<'_>)) -> Option<(Part, u32)> {
        if self.header_bytes > 0 {
            return self.in_headers(Part::NameLength, 1);
        }
        if self.is_event() {
            emit(Piece::Event(&self.event_type));
        }
        Some((Part::Payload, self.payload_bytes))
    }

    fn take_header(&mut self, header: Header, value: &[u8]) {
        match header {
            Header::MessageType => self.is_error = matches!(value, b"exception" | b"error"),
            Header::EventType => self.event_type = Name::from_slice(value),
            Header::ErrorName => self.error_name = Name::from_slice(value),
            Header::Other => {}
        }
    }
}

/// Reads an integer of at most four bytes.
fn big_endian(bytes: &[u8]) -> u32 {
    bytes.iter().fold(0, |number, &byte| number << 8 | u32::from(byte))
}

/// Longer names and values are cut. Every one that matters fits.
const MAX_NAME: usize = 64;
// These two limits are botocore's, so a larger message would not reach its client either.
const MAX_HEADERS: u32 = 128 << 10;
const MAX_PAYLOAD: u32 = 24 << 20;

#[cfg(test)]
pub(crate) mod tests {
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
        let headers: Vec<_> =
            headers.iter().flat_map(|(name, value)| string(name, value)).collect();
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
            encode(
                &[(":message-type", "error"), (":error-code", "Bad"), (":event-type", "a")],
                b"",
            ),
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
}

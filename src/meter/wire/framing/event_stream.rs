//! Amazon's event stream, read without a buffer: a payload is passed on as it arrives.
//!
//! A message has two lengths and their checksum, typed headers, a payload, and the checksum of all
//! that. This reader is hand-written because Amazon's collects each message before it returns it.

#[cfg(test)]
pub mod tests;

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
                // These are `true` and `false`.
                0 | 1 => message.next_header(emit),
                // These are integers of 1, 2, 4 and 8 bytes.
                kind @ 2..=5 => message.in_headers(Part::Value(Header::Other), 1 << (kind - 2)),
                // These are bytes and a string.
                6 | 7 => message.in_headers(Part::ValueLength(header), 2),
                // These are a time and a UUID.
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

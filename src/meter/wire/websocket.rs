//! Finds the text messages in one direction of a WebSocket (RFC 6455), and undoes
//! `permessage-deflate` (RFC 7692).
//!
//! It is hand-written because the WebSocket crates collect each frame or message whole. Here the
//! state is one frame's header and one deflate window, whatever the size of a message.

use flate2::{Decompress, FlushDecompress, Status};
use smallvec::SmallVec;

use super::decode::InflationLimit;
use crate::base::budget::{Budget, Share};
use crate::meter::record::Fault;

/// One thing that was found in the frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part<'a> {
    /// The next piece of a text message. It is never empty, and may end inside a character.
    Text(&'a [u8]),
    /// The end of a text message.
    End,
    /// The sender has closed the WebSocket.
    Close,
}

/// Reads what one side sends, in pieces of any size. It skips binary messages, pings and pongs.
pub struct FrameReader {
    /// What has come of the next frame's header.
    header: SmallVec<[u8; MAX_HEADER]>,
    /// The frame whose payload is being read.
    frame: Option<Frame>,
    /// The message whose last frame has not ended.
    message: Option<Message>,
    /// `None` unless the two sides have agreed on compression.
    budget: Option<Budget>,
    /// Made for the first compressed message, and its window serves all later ones.
    inflater: Option<Inflater>,
}

struct Frame {
    opcode: u8,
    is_final: bool,
    /// It is rotated, so that its first byte belongs to the payload's next byte.
    mask: [u8; 4],
    unread: u64,
}

#[derive(Clone, Copy)]
struct Message {
    is_text: bool,
    is_compressed: bool,
}

impl FrameReader {
    /// With a `budget`, messages may be compressed, and the window's memory comes out of it.
    pub fn new(budget: Option<&Budget>) -> Self {
        let budget = budget.cloned();
        Self { header: SmallVec::new(), frame: None, message: None, budget, inflater: None }
    }

    /// Reads a little from the start of `input`, and returns roughly how many bytes of work that
    /// was. It is at most [`MAX_STEP`]. After a fault, the reader must not be used again.
    pub fn step(
        &mut self,
        input: &mut &[u8],
        emit: &mut impl FnMut(Part<'_>),
    ) -> Result<usize, Fault> {
        let mut work = 0;
        if self.frame.is_some() {
            work += self.read_payload(input, emit)?;
        } else {
            self.read_header(input)?;
        }
        if let Some(frame) = self.frame.take_if(|frame| frame.unread == 0) {
            work += FRAME_WORK;
            match frame.opcode {
                CLOSE => emit(Part::Close),
                CONTINUATION | TEXT | BINARY if frame.is_final => work += self.end_message(emit)?,
                _ => {}
            }
        }
        debug_assert!(work <= MAX_STEP);
        Ok(work)
    }

    fn read_header(&mut self, input: &mut &[u8]) -> Result<(), Fault> {
        while let Some(&byte) = input.split_off_first() {
            self.header.push(byte);
            if let Some(frame) = Frame::parse(&self.header) {
                self.begin_frame(frame, self.header[0] & RESERVED_BITS)?;
                self.header.clear();
                break;
            }
        }
        Ok(())
    }

    fn begin_frame(&mut self, frame: Frame, reserved_bits: u8) -> Result<(), Fault> {
        let is_compressed = reserved_bits == COMPRESSED_BIT && self.budget.is_some();
        let is_valid = match frame.opcode {
            TEXT | BINARY => self.message.is_none() && (reserved_bits == 0 || is_compressed),
            CONTINUATION => self.message.is_some() && reserved_bits == 0,
            CLOSE | PING | PONG => frame.is_final && frame.unread <= 125 && reserved_bits == 0,
            _ => false,
        };
        if !is_valid || frame.unread >= 1 << 63 {
            return Err(Fault::CorruptFraming);
        }
        if let TEXT | BINARY = frame.opcode {
            self.message = Some(Message { is_text: frame.opcode == TEXT, is_compressed });
        }
        if let (true, None, Some(budget)) = (is_compressed, &self.inflater, &self.budget) {
            self.inflater = Some(Inflater::new(budget)?);
        }
        self.frame = Some(frame);
        Ok(())
    }

    fn read_payload(
        &mut self,
        input: &mut &[u8],
        emit: &mut impl FnMut(Part<'_>),
    ) -> Result<usize, Fault> {
        let Some(frame) = &mut self.frame else { return Ok(0) };
        // A control frame may stand between two frames of a message, and is no part of it.
        let message = self.message.filter(|_| frame.opcode < CLOSE);
        let is_compressed = message.is_some_and(|message| message.is_compressed);
        let mut buffer = [0; PLAIN_STEP];
        let room = if is_compressed { COMPRESSED_STEP } else { PLAIN_STEP };
        let payload = frame.unmask(input, &mut buffer[..room]);
        let Some(message) = message else { return Ok(payload.len()) };
        match &mut self.inflater {
            Some(inflater) if is_compressed => {
                inflater.inflate(payload, &mut |text| message.emit(text, emit))
            }
            _ => {
                message.emit(payload, emit);
                Ok(payload.len())
            }
        }
    }

    fn end_message(&mut self, emit: &mut impl FnMut(Part<'_>)) -> Result<usize, Fault> {
        let Some(message) = self.message.take() else { return Ok(0) };
        let work = match &mut self.inflater {
            Some(inflater) if message.is_compressed => {
                inflater.end_message(&mut |text| message.emit(text, emit))?
            }
            _ => 0,
        };
        if message.is_text {
            emit(Part::End);
        }
        Ok(work)
    }
}

impl Frame {
    /// Returns `None` until the header is whole.
    fn parse(header: &[u8]) -> Option<Self> {
        let (&[first, second], rest) = header.split_first_chunk()?;
        let (unread, rest) = match second & 0x7f {
            126 => {
                rest.split_first_chunk().map(|(n, rest)| (u16::from_be_bytes(*n).into(), rest))?
            }
            127 => rest.split_first_chunk().map(|(n, rest)| (u64::from_be_bytes(*n), rest))?,
            length => (length.into(), rest),
        };
        let mask = if second & 0x80 == 0 { [0; 4] } else { *rest.first_chunk()? };
        Some(Self { opcode: first & 0x0f, is_final: first & 0x80 != 0, mask, unread })
    }

    /// Takes as much of the payload from `input` as fits into `buffer`.
    fn unmask<'a>(&mut self, input: &mut &[u8], buffer: &'a mut [u8]) -> &'a [u8] {
        let length = self.unread.min(input.len().min(buffer.len()) as u64) as usize;
        let payload = &mut buffer[..length];
        payload.copy_from_slice(&input[..length]);
        *input = &input[length..];
        self.unread -= length as u64;
        if self.mask != [0; 4] {
            let (words, rest) = payload.as_chunks_mut();
            for word in words {
                *word = (u32::from_ne_bytes(*word) ^ u32::from_ne_bytes(self.mask)).to_ne_bytes();
            }
            for (byte, mask) in rest.iter_mut().zip(self.mask) {
                *byte ^= mask;
            }
            self.mask.rotate_left(length % 4);
        }
        payload
    }
}

impl Message {
    fn emit(self, payload: &[u8], emit: &mut impl FnMut(Part<'_>)) {
        if self.is_text && !payload.is_empty() {
            emit(Part::Text(payload));
        }
    }
}

/// Inflates one message after another.
///
/// It keeps the largest window across messages. That also reads a sender that has agreed to a
/// smaller window or to none, so the extension's parameters do not matter.
struct Inflater {
    stream: Decompress,
    /// Whether the latest input ended with a final block.
    has_ended: bool,
    /// This starts anew for each message, because silent audio is a thousand times smaller
    /// compressed, for as long as a microphone is muted.
    limit: InflationLimit,
    _memory: Share,
}

impl Inflater {
    fn new(budget: &Budget) -> Result<Self, Fault> {
        let mut memory = budget.share();
        if !memory.grow_to(INFLATER_MEMORY) {
            return Err(Fault::DecoderBudget);
        }
        let stream = Decompress::new(false);
        Ok(Self { stream, has_ended: false, limit: InflationLimit::RESPONSE, _memory: memory })
    }

    /// Emits all that `input` holds, and returns the work that it was.
    fn inflate(&mut self, mut input: &[u8], emit: &mut impl FnMut(&[u8])) -> Result<usize, Fault> {
        let mut output = [0; 4 << 10];
        let mut work = input.len();
        loop {
            let before = (self.stream.total_in(), self.stream.total_out());
            let status = self.stream.decompress(input, &mut output, FlushDecompress::None);
            let status = status.map_err(|_| Fault::CorruptEncoding)?;
            let read = (self.stream.total_in() - before.0) as usize;
            let written = (self.stream.total_out() - before.1) as usize;
            if (read, written) == (0, 0) && status != Status::StreamEnd {
                return Ok(work);
            }
            self.has_ended = status == Status::StreamEnd;
            let mut cost = written;
            if self.has_ended {
                // More blocks may follow a final one. They could refer to the window that is lost
                // here, but zlib and its ports start a new one too.
                self.stream.reset(false);
                cost += InflationLimit::RESTART;
            }
            self.limit.spend(read, cost)?;
            emit(&output[..written]);
            input = &input[read..];
            work += cost;
        }
    }

    fn end_message(&mut self, emit: &mut impl FnMut(&[u8])) -> Result<usize, Fault> {
        // The sender has removed these bytes from the empty block with which it flushed.
        let work = if self.has_ended { 0 } else { self.inflate(&[0, 0, 0xff, 0xff], emit)? };
        self.limit = InflationLimit::RESPONSE;
        Ok(work)
    }
}

const CONTINUATION: u8 = 0;
const TEXT: u8 = 1;
const BINARY: u8 = 2;
const CLOSE: u8 = 8;
const PING: u8 = 9;
const PONG: u8 = 10;
const RESERVED_BITS: u8 = 0x70;
const COMPRESSED_BIT: u8 = 0x40;
const MAX_HEADER: usize = 14;

const PLAIN_STEP: usize = 2 << 10;
/// Deflate shrinks data by a factor of at most 1,032, so a small input bounds a step's output.
const COMPRESSED_STEP: usize = 128;
/// The most work in one step. Beside its own input, it may inflate a few bytes of the step before.
pub const MAX_STEP: usize = 160 << 10;
/// A frame may start or end a request, which costs about as much as reading this many bytes.
const FRAME_WORK: usize = 1 << 10;
/// The window of 32 KiB, and the tables.
pub const INFLATER_MEMORY: usize = 48 << 10;

#[cfg(test)]
mod tests {
    use flate2::{Compress, Compression, FlushCompress};
    use proptest::prelude::*;

    use super::*;

    /// The text messages, with "close" for a close, and the fault that stopped the reading.
    fn read<'a>(
        pieces: impl IntoIterator<Item = &'a [u8]>,
        budget: Option<&Budget>,
    ) -> (Vec<Vec<u8>>, Option<Fault>) {
        let mut reader = FrameReader::new(budget);
        let (mut messages, mut text) = (Vec::new(), Vec::new());
        for mut piece in pieces {
            while !piece.is_empty() {
                let work = reader.step(&mut piece, &mut |part| match part {
                    Part::Text(more) => text.extend_from_slice(more),
                    Part::End => messages.push(std::mem::take(&mut text)),
                    Part::Close => messages.push(b"close".into()),
                });
                if let Err(fault) = work {
                    return (messages, Some(fault));
                }
            }
        }
        (messages, None)
    }

    fn read_compressed(bytes: &[u8]) -> (Vec<Vec<u8>>, Option<Fault>) {
        let budget = Budget::new(INFLATER_MEMORY);
        let whole = read([bytes], Some(&budget));
        assert_eq!(read(bytes.chunks(1), Some(&budget)), whole);
        whole
    }

    fn frame(first: u8, payload: &[u8], mask: Option<[u8; 4]>) -> Vec<u8> {
        let mut frame = match payload.len() {
            length @ ..126 => vec![first, length as u8],
            length @ ..65536 => [&[first, 126][..], &(length as u16).to_be_bytes()].concat(),
            length => [&[first, 127][..], &(length as u64).to_be_bytes()].concat(),
        };
        frame[1] |= if mask.is_some() { 0x80 } else { 0 };
        frame.extend(mask.iter().flatten());
        let mask = mask.unwrap_or_default().into_iter().cycle();
        frame.extend(payload.iter().zip(mask).map(|(byte, mask)| byte ^ mask));
        frame
    }

    fn deflate(stream: &mut Compress, message: &[u8]) -> Vec<u8> {
        let mut packed = Vec::with_capacity(2 * message.len() + 64);
        stream.compress_vec(message, &mut packed, FlushCompress::Sync).unwrap();
        packed.strip_suffix(&[0, 0, 0xff, 0xff]).unwrap().into()
    }

    #[test]
    fn the_examples_of_both_rfcs_say_hello() {
        let examples: [&[u8]; 9] = [
            // RFC 6455, section 5.7: whole, masked and in two frames.
            b"\x81\x05Hello",
            b"\x81\x85\x37\xfa\x21\x3d\x7f\x9f\x4d\x51\x58",
            b"\x01\x03Hel\x80\x02lo",
            // RFC 7692, section 7.2.3: whole, from the window, in two frames, stored, in a final block
            // and in two blocks.
            b"\xc1\x07\xf2\x48\xcd\xc9\xc9\x07\x00",
            b"\xc1\x05\xf2\x00\x11\x00\x00",
            b"\x41\x03\xf2\x48\xcd\x80\x04\xc9\xc9\x07\x00",
            b"\xc1\x0b\x00\x05\x00\xfa\xffHello\x00",
            b"\xc1\x08\xf3\x48\xcd\xc9\xc9\x07\x00\x00",
            b"\xc1\x0d\xf2\x48\x05\x00\x00\x00\xff\xff\xca\xc9\xc9\x07\x00",
        ];
        assert_eq!(read_compressed(&examples.concat()), (vec![b"Hello".to_vec(); 9], None));
    }

    #[test]
    fn a_final_block_needs_no_empty_one_after_it() {
        let message = b"\xc1\x07\xf3\x48\xcd\xc9\xc9\x07\x00";
        assert_eq!(read_compressed(&message.repeat(2)), (vec![b"Hello".to_vec(); 2], None));
    }

    #[test]
    fn a_close_may_interrupt_a_message() {
        assert_eq!(read_compressed(b"\x01\x01a\x88\x02\x03\xe8"), (vec![b"close".to_vec()], None));
    }

    #[test]
    fn what_the_rfcs_forbid_is_a_fault() {
        for bytes in [
            &b"\x80\x00"[..],
            b"\x01\x00\x81\x00",
            b"\x83\x00",
            b"\x8b\x00",
            b"\x09\x00",
            b"\x89\x7e\x00\x7e",
            b"\xa1\x00",
            b"\xc9\x00",
            b"\x41\x00\xc0\x00",
            b"\x81\x7f\x80\0\0\0\0\0\0\0",
        ] {
            assert_eq!(read_compressed(bytes), (vec![], Some(Fault::CorruptFraming)), "{bytes:x?}");
        }
        assert_eq!(read([&b"\xc1\x01\x00"[..]], None).1, Some(Fault::CorruptFraming));
        assert_eq!(read_compressed(b"\xc1\x01\x07").1, Some(Fault::CorruptEncoding));
    }

    #[test]
    fn only_a_compressed_message_needs_the_budget() {
        let budget = Budget::new(INFLATER_MEMORY - 1);
        let read = read([&b"\x81\x01a\xc1\x01\x00"[..]], Some(&budget));
        assert_eq!(read, (vec![b"a".to_vec()], Some(Fault::DecoderBudget)));
    }

    #[test]
    fn each_message_has_its_own_limit_on_inflation() {
        let mebibyte =
            deflate(&mut Compress::new(Compression::best(), false), &vec![b'A'; 1 << 20]);
        let message = |mebibytes: usize| {
            frame(0xc2, &vec![&mebibyte[..]; mebibytes].join(&[0, 0, 0xff, 0xff][..]), None)
        };
        let budget = Budget::new(INFLATER_MEMORY);
        let pieces = [&message(28)[..], &message(28), b"\x81\x01a", &message(56)];
        assert_eq!(read(pieces, Some(&budget)), (vec![b"a".to_vec()], Some(Fault::InflationLimit)));
    }

    proptest! {
        #[test]
        fn messages_read_the_same_however_they_are_framed_and_cut(
            messages in prop::collection::vec(
                (
                    prop_oneof![9 => "[ab好]{1,300}", 1 => "a{5}b".prop_map(|it| it.repeat(11_000))],
                    any::<(bool, bool, Option<[u8; 4]>)>(),
                    prop::collection::vec(any::<prop::sample::Index>(), 0..3),
                ),
                0..5,
            ),
            cut in 1..300usize,
        ) {
            let mut stream = Compress::new(Compression::fast(), false);
            let (mut bytes, mut expected) = (Vec::new(), Vec::new());
            for (text, (is_text, is_compressed, mask), splits) in messages {
                let payload =
                    if is_compressed { deflate(&mut stream, text.as_bytes()) } else { text.clone().into() };
                let mut first = if is_text { TEXT } else { BINARY };
                first |= if is_compressed { COMPRESSED_BIT } else { 0 };
                let mut rest = &payload[..];
                for split in splits {
                    let fragment = rest.split_off(..split.index(rest.len() + 1)).unwrap();
                    bytes.extend(frame(first, fragment, mask));
                    bytes.extend(frame(0x80 | PING, b"ping", mask));
                    first = CONTINUATION;
                }
                bytes.extend(frame(0x80 | first, rest, mask));
                expected.extend(is_text.then(|| text.into_bytes()));
            }
            let budget = Budget::new(INFLATER_MEMORY);
            prop_assert_eq!(read(bytes.chunks(cut), Some(&budget)), (expected, None));
        }
    }
}

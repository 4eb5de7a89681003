//! Finds the text messages in one direction of a WebSocket (RFC 6455), and undoes
//! `permessage-deflate` (RFC 7692).
//!
//! It is hand-written because the WebSocket crates collect each frame or message whole. Here the
//! state is one frame's header and one deflate window, whatever the size of a message.

#[cfg(test)]
mod tests;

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
    /// This is `None` unless the two sides have agreed on compression.
    budget: Option<Budget>,
    /// This is made for the first compressed message, and its window serves all later ones.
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

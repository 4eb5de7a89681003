//! Cuts logs, which may be compressed, indented or damaged, into blocks that any thread can parse.

use std::collections::{HashSet, VecDeque};
use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::mem::take;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

use super::names::lock;
use super::salvage::CUT_SHORT;
use super::{Error, name};
use crate::base::text;

/// The logs that the threads share. One thread at a time reads from each, so several files are
/// decompressed at once.
pub struct Files<'a> {
    paths: Vec<&'a Path>,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    /// The open files that no thread is reading, with their indices.
    idle: VecDeque<(usize, Source)>,
    opened: usize,
    finished: usize,
    is_stopped: bool,
    progress: Progress,
}

impl<'a> Files<'a> {
    pub fn new(paths: &'a [PathBuf]) -> Result<Self, Error> {
        // Two threads that read the same pipe would tear its lines.
        let mut seen = HashSet::new();
        let paths: Vec<_> = paths.iter().map(Path::new).filter(|&path| seen.insert(path)).collect();
        // A misspelt name should not wait until the other files have been read.
        for &path in paths.iter().filter(|&&path| path != STDIN) {
            path.metadata().map_err(|cause| Error::Read { name: name(path), cause })?;
        }
        let progress = Progress::new();
        let state =
            State { idle: VecDeque::new(), opened: 0, finished: 0, is_stopped: false, progress };
        Ok(Self { paths, state: Mutex::new(state), changed: Condvar::new() })
    }

    pub fn paths(&self) -> &[&Path] {
        &self.paths
    }

    /// Fills the block from any file, and returns that file's index, or `None` once all have ended.
    pub fn next_block(&self, block: &mut Block) -> Result<Option<usize>, Error> {
        while let Some((index, source)) = self.borrow() {
            let path = self.paths[index];
            let failed = |cause| Error::Read { name: name(path), cause };
            let mut source = source.map_or_else(|| Source::open(path), Ok).map_err(failed)?;
            let is_filled = source.fill(block).map_err(failed)?;
            let state = &mut *lock(&self.state);
            if is_filled {
                state.idle.push_back((index, source));
                state.progress.add(block.pieces.len(), state.finished, self.paths.len());
                self.changed.notify_one();
                return Ok(Some(index));
            }
            state.finished += 1;
            self.changed.notify_all();
        }
        Ok(None)
    }

    /// Lets the other threads end, after one has failed.
    pub fn stop(&self) {
        lock(&self.state).is_stopped = true;
        self.changed.notify_all();
    }

    /// Waits for a file that no other thread is reading. It has no source until it is opened.
    fn borrow(&self) -> Option<(usize, Option<Source>)> {
        let mut state = lock(&self.state);
        while !state.is_stopped && state.finished < self.paths.len() {
            if let Some((index, source)) = state.idle.pop_front() {
                return Some((index, Some(source)));
            }
            if state.opened < self.paths.len().min(state.finished + MAX_OPEN) {
                state.opened += 1;
                return Some((state.opened - 1, None));
            }
            state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
        None
    }
}

/// Pieces of text, each of which is a line or a whole JSON object.
#[derive(Default)]
pub struct Block {
    /// The lines as they were read. It never shrinks, so that it is zeroed only once.
    lines: Vec<u8>,
    /// The objects that were gathered from several lines, or from a long one.
    objects: Vec<u8>,
    pieces: Vec<(u64, Piece)>,
}

enum Piece {
    Line(Range<usize>),
    Object(Range<usize>),
    Unreadable(&'static str),
}

impl Block {
    /// Each piece's line number, and its text or the reason why it has none.
    pub fn pieces(&self) -> impl Iterator<Item = (u64, Result<&[u8], &'static str>)> {
        self.pieces.iter().map(|(line, piece)| match piece {
            Piece::Line(range) => (*line, Ok(&self.lines[range.clone()])),
            Piece::Object(range) => (*line, Ok(&self.objects[range.clone()])),
            Piece::Unreadable(reason) => (*line, Err(*reason)),
        })
    }
}

/// One log that is being read.
pub struct Source {
    /// `None` once it has ended.
    text: Option<Box<dyn Read + Send>>,
    /// The start of a line that did not end in the last block.
    carried: Vec<u8>,
    line: u64,
    mode: Mode,
    object: OpenObject,
}

/// How the rest of the present line is read.
#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Start,
    /// It is cut into objects, as an array that holds the whole log must be.
    Split,
    Skip,
}

impl Source {
    pub fn plain(text: impl Read + Send + 'static) -> Self {
        let object = OpenObject::default();
        Self { text: Some(Box::new(text)), carried: Vec::new(), line: 1, mode: Mode::Start, object }
    }

    fn open(path: &Path) -> io::Result<Self> {
        let mut bytes: Box<dyn Read + Send> =
            if path == STDIN { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
        // A pipe has no name, so the first bytes tell the compression.
        let mut magic = Vec::new();
        bytes.by_ref().take(4).read_to_end(&mut magic)?;
        let bytes = io::Cursor::new(magic.clone()).chain(bytes);
        let bytes: Box<dyn Read + Send> = match magic[..] {
            [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(bytes)),
            // The second is a skippable frame, with which `pzstd` begins.
            [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => {
                Box::new(zstd::Decoder::new(bytes)?)
            }
            _ => Box::new(bytes),
        };
        let mut decoder = DecodeReaderBytesBuilder::new();
        Ok(Self::plain(decoder.utf8_passthru(true).strip_bom(true).build(bytes)))
    }

    /// Replaces the block's pieces with the next ones. Returns `false` if the log had ended.
    pub fn fill(&mut self, block: &mut Block) -> io::Result<bool> {
        let Some(text) = &mut self.text else { return Ok(false) };
        block.pieces.clear();
        block.objects.clear();
        let mut length = self.carried.len();
        let wanted = length + BLOCK_SIZE;
        block.lines.resize(block.lines.len().max(wanted), 0);
        block.lines[..length].copy_from_slice(&self.carried);
        let mut is_damaged = false;
        while length < wanted {
            match text.read(&mut block.lines[length..wanted]) {
                Ok(0) => break,
                Ok(count) => length += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) if error.raw_os_error().is_some() => return Err(error),
                // An error that is not the system's is the decompressor's.
                Err(_) => {
                    is_damaged = true;
                    break;
                }
            }
        }

        let mut start = 0;
        while let Some(offset) = memchr::memchr(b'\n', &block.lines[start..length]) {
            self.cut(block, start..start + offset + 1);
            (self.line, self.mode) = (self.line + 1, Mode::Start);
            start += offset + 1;
        }
        let has_ended = length < wanted;
        if start < length && !is_damaged && (has_ended || length - start > MAX_LENGTH) {
            self.cut(block, start..length);
            start = length;
        }
        self.carried.clear();
        self.carried.extend_from_slice(&block.lines[start..length]);
        if has_ended {
            self.object.abandon(block);
            block.pieces.extend(is_damaged.then_some((self.line, Piece::Unreadable(DAMAGED))));
            self.text = None;
        }
        Ok(true)
    }

    /// Adds the pieces of a line, or of a part of a line that is too long to wait for.
    fn cut(&mut self, block: &mut Block, range: Range<usize>) {
        if self.mode == Mode::Start {
            let line = &block.lines[range.clone()];
            let is_short = line.len() <= MAX_LENGTH;
            let continues = is_short && self.object.continues_with(line);
            let opens = is_short && line.trim_ascii_end().ends_with(b"{") && !line.contains(&b'"');
            let is_array = (line.trim_ascii_start().strip_prefix(b"["))
                .is_some_and(|items| items.trim_ascii_start().starts_with(b"{"));
            if !continues {
                self.object.abandon(block);
            }
            if continues || opens || is_array {
                self.mode = Mode::Split;
            } else if is_short {
                return block.pieces.push((self.line, Piece::Line(range)));
            } else {
                block.pieces.push((self.line, Piece::Unreadable(TOO_LONG)));
                self.mode = Mode::Skip;
            }
        }
        if self.mode == Mode::Split {
            self.object.feed(block, self.line, range);
        }
    }
}

/// Gathers one outermost object at a time from indented JSON, or from an array of any length.
#[derive(Default)]
struct OpenObject {
    text: Vec<u8>,
    /// The line on which it began, and how far that line is indented.
    line: u64,
    indent: usize,
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
}

impl OpenObject {
    fn feed(&mut self, block: &mut Block, line: u64, range: Range<usize>) {
        let text = &block.lines[range];
        let indent = text.len() - text.trim_ascii_start().len();
        for &byte in text {
            if self.depth == 0 {
                if byte != b'{' {
                    continue;
                }
                self.text.clear();
                (self.line, self.indent) = (line, indent);
            }
            if self.text.len() <= MAX_LENGTH {
                self.text.push(byte);
            }
            match byte {
                // No string goes on past its line, so damage ends there.
                b'\n' => (self.is_in_string, self.is_escaped) = (false, false),
                _ if self.is_escaped => self.is_escaped = false,
                b'\\' => self.is_escaped = self.is_in_string,
                b'"' => self.is_in_string = !self.is_in_string,
                _ if self.is_in_string => {}
                b'{' => self.depth += 1,
                b'}' => self.depth -= 1,
                _ => {}
            }
            if self.depth == 0 && self.text.len() > MAX_LENGTH {
                block.pieces.push((self.line, Piece::Unreadable(TOO_LONG)));
            } else if self.depth == 0 {
                let start = block.objects.len();
                block.objects.extend_from_slice(&self.text);
                block.pieces.push((self.line, Piece::Object(start..block.objects.len())));
            }
        }
    }

    /// Whether a line can belong to the object. Any other ends it, so that one broken record does
    /// not take the next with it.
    fn continues_with(&self, line: &[u8]) -> bool {
        let content = line.trim_ascii_start();
        self.depth > 0
            && (line.len() - content.len() > self.indent
                || matches!(content, [] | [b'"' | b'}' | b']', ..]))
    }

    fn abandon(&mut self, block: &mut Block) {
        if self.depth > 0 {
            block.pieces.push((take(self).line, Piece::Unreadable(CUT_SHORT)));
        }
    }
}

/// A line on a terminal that is overwritten as the reading goes on, and erased at its end.
struct Progress {
    /// `None` without a terminal.
    next_update: Option<Instant>,
    lines: u64,
    is_shown: bool,
}

impl Progress {
    fn new() -> Self {
        let next_update = io::stderr().is_terminal().then(|| Instant::now() + UPDATE_EVERY);
        Self { next_update, lines: 0, is_shown: false }
    }

    fn add(&mut self, lines: usize, finished: usize, files: usize) {
        self.lines += lines as u64;
        if self.next_update.is_some_and(|due| due <= Instant::now()) {
            (self.next_update, self.is_shown) = (Some(Instant::now() + UPDATE_EVERY), true);
            let lines = text::count(self.lines);
            _ = write!(io::stderr(), "{ERASE}{lines} lines read, {finished} of {files} files done");
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.is_shown {
            _ = write!(io::stderr(), "{ERASE}");
        }
    }
}

pub const STDIN: &str = "-";
/// A block is parsed while it is still in the core's cache.
const BLOCK_SIZE: usize = 256 << 10;
/// The longest line or object, in bytes. A record takes under 2 KiB.
const MAX_LENGTH: usize = 1 << 20;
/// An open zstd file takes its window of memory, which is 8 MiB at level 19.
const MAX_OPEN: usize = 8;
const TOO_LONG: &str = "longer than 1 MiB";
pub const DAMAGED: &str = "the compressed data ends early or is damaged from here on";
const UPDATE_EVERY: Duration = Duration::from_millis(300);
const ERASE: &str = "\r\x1b[K";

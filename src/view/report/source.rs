//! Reads the records of one log, which may be compressed, indented or damaged.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

use super::extract::{self, CUT_SHORT, Found};
use super::objects::{MAX_LENGTH, ObjectSplitter};
use super::progress::ProgressLine;

/// What messages call this log.
pub fn name(path: &Path) -> String {
    if path == STDIN { "standard input".into() } else { path.display().to_string() }
}

/// Calls `each` with every record, or the reason why a line is unreadable, and the line's number.
pub fn read(path: &Path, each: impl FnMut(u64, Found)) -> io::Result<()> {
    let file = if path == STDIN { None } else { Some(File::open(path)?) };
    let bytes = match &file {
        Some(file) => decompressed(file)?,
        None => decompressed(io::stdin().lock())?,
    };
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
    let mut lines = Lines {
        text: BufReader::with_capacity(READ_SIZE, text),
        objects: ObjectSplitter::default(),
        each,
    };
    let short_name = name(path.file_name().map_or(path, Path::new));
    let mut progress = ProgressLine::on_terminal(&short_name, file.as_ref());

    let mut line = Vec::new();
    for number in 1.. {
        match lines.read_next(number, &mut line) {
            Ok(true) => {}
            Ok(false) => break,
            // An error that is not the system's is the decompressor's.
            Err(error) if error.raw_os_error().is_none() => {
                lines.report(number, Err(DAMAGED.into()));
                break;
            }
            Err(error) => return Err(error),
        }
        if let Some(progress) = &mut progress {
            progress.update(number);
        }
    }
    lines.abandon_object();
    Ok(())
}

/// A pipe has no file name, so the first bytes tell the compression.
fn decompressed<'a>(mut bytes: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut magic = Vec::new();
    bytes.by_ref().take(4).read_to_end(&mut magic)?;
    let bytes = io::Cursor::new(magic.clone()).chain(bytes);
    Ok(match magic[..] {
        [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(bytes)),
        // The second is a skippable frame, with which `pzstd` begins.
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => {
            Box::new(zstd::Decoder::new(bytes)?)
        }
        _ => Box::new(bytes),
    })
}

/// This turns the lines of a text into calls of `each`.
struct Lines<Text, Each> {
    text: Text,
    objects: ObjectSplitter,
    each: Each,
}

impl<Text: BufRead, Each: FnMut(u64, Found)> Lines<Text, Each> {
    /// Handles one line, and returns whether there was one.
    fn read_next(&mut self, number: u64, line: &mut Vec<u8>) -> io::Result<bool> {
        let mut has_more = self.read_piece(line)?;
        if line.is_empty() {
            return Ok(false);
        }
        if line.starts_with(b"[{") {
            // An array may hold the whole log on one line.
            self.abandon_object();
            self.split(number, line);
            while has_more {
                has_more = self.read_piece(line)?;
                self.split(number, line);
            }
        } else if has_more {
            self.text.skip_until(b'\n')?;
            self.report(number, Err(TOO_LONG.into()));
        } else {
            self.take_line(number, &lossy(line));
        }
        Ok(true)
    }

    /// Reads at most [`MAX_LENGTH`] bytes of a line, and returns whether the line goes on.
    fn read_piece(&mut self, piece: &mut Vec<u8>) -> io::Result<bool> {
        piece.clear();
        let length = self.text.by_ref().take(MAX_LENGTH as u64).read_until(b'\n', piece)?;
        Ok(length == MAX_LENGTH && !piece.ends_with(b"\n"))
    }

    fn take_line(&mut self, number: u64, line: &str) {
        if let Some(found) = extract::plain(line) {
            return self.report(number, found);
        }
        let found = extract::records(line);
        let has_record = found.iter().any(Result::is_ok);
        if !has_record && self.objects.continues_with(line) {
            self.split(number, line.as_bytes());
        } else if !has_record && line.trim_end().ends_with('{') && !line.contains('"') {
            self.abandon_object();
            self.split(number, line.as_bytes());
        } else if !line.trim_matches(FILLER).is_empty() {
            found.into_iter().for_each(|found| self.report(number, found));
        }
    }

    fn split(&mut self, number: u64, piece: &[u8]) {
        self.objects.feed(number, piece, |number, object| {
            let Some(object) = object.map(lossy) else {
                return (self.each)(number, Err(TOO_LONG.into()));
            };
            match extract::plain(&object) {
                Some(found) => (self.each)(number, found),
                None => {
                    extract::records(&object).into_iter().for_each(|it| (self.each)(number, it))
                }
            }
        });
    }

    fn report(&mut self, number: u64, found: Found) {
        self.abandon_object();
        (self.each)(number, found);
    }

    fn abandon_object(&mut self) {
        if let Some(number) = self.objects.abandon() {
            (self.each)(number, Err(CUT_SHORT.into()));
        }
    }
}

/// Like `String::from_utf8_lossy`, which is several times slower on valid text.
fn lossy(bytes: &[u8]) -> Cow<'_, str> {
    str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Cow::Borrowed)
}

const STDIN: &str = "-";
/// A line of only these is blank, or stands between the objects of an array or of joined files.
const FILLER: [char; 8] = [' ', '\t', '\r', '\n', '[', ']', ',', '\u{feff}'];
const TOO_LONG: &str = "longer than 1 MiB";
const DAMAGED: &str = "the compressed data ends early or is damaged from here on";
const READ_SIZE: usize = 64 << 10;

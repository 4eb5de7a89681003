//! Shows on a terminal how far the reading of a long log has come.

use std::fs::File;
use std::io::{self, IsTerminal, Seek, Write};

use crate::base::text;

/// This line on standard error is overwritten as the reading goes on, and erased when dropped.
pub struct ProgressLine<'a> {
    name: String,
    file: Option<&'a File>,
    is_shown: bool,
}

impl<'a> ProgressLine<'a> {
    pub fn on_terminal(name: &str, file: Option<&'a File>) -> Option<Self> {
        // The name is kept short, since a line that wraps cannot be overwritten.
        let name = text::clipped(&text::printable(name), 40).into_owned();
        io::stderr().is_terminal().then(|| Self { name, file, is_shown: false })
    }

    /// Takes the number of lines that have been read.
    pub fn update(&mut self, lines: u64) {
        if !lines.is_multiple_of(EVERY) {
            return;
        }
        self.is_shown = true;
        let share = self.file.and_then(|mut file| {
            (file.stream_position().ok()? * 100).checked_div(file.metadata().ok()?.len())
        });
        let share = share.map(|share| format!(" ({share}%)")).unwrap_or_default();
        _ = write!(io::stderr(), "{ERASE}{}: {} lines{share}", self.name, text::count(lines));
    }
}

impl Drop for ProgressLine<'_> {
    fn drop(&mut self) {
        if self.is_shown {
            _ = write!(io::stderr(), "{ERASE}");
        }
    }
}

const ERASE: &str = "\r\x1b[K";
/// This many lines give several updates a second, and none for a short log.
const EVERY: u64 = 50_000;

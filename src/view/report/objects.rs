//! Cuts JSON into its outermost objects, for logs that do not have one record on each line.

/// This gathers one object at a time from indented JSON, or from an array of any length.
#[derive(Default)]
pub struct ObjectSplitter {
    text: Vec<u8>,
    /// The line on which the open object began, and how far into it.
    line: u64,
    column: usize,
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
}

impl ObjectSplitter {
    /// Takes a piece of a line, and calls `each` with the first line and the text of every object
    /// that ends in it. An object of over [`MAX_LENGTH`] bytes is given as `None`.
    pub fn feed(&mut self, line: u64, piece: &[u8], mut each: impl FnMut(u64, Option<&[u8]>)) {
        for (column, &byte) in piece.iter().enumerate() {
            if self.depth == 0 {
                if byte != b'{' {
                    continue;
                }
                self.text.clear();
                (self.line, self.column) = (line, column);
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
            if self.depth == 0 {
                each(self.line, (self.text.len() <= MAX_LENGTH).then_some(&self.text));
            }
        }
    }

    /// Whether the line can belong to an open object. A brace that is indented no further than the
    /// object's own begins the next one.
    pub fn continues_with(&self, line: &str) -> bool {
        let content = line.trim_start();
        self.depth > 0 && !(content.starts_with('{') && line.len() - content.len() <= self.column)
    }

    /// Gives up the open object, if there is one, and returns the line on which it began.
    pub fn abandon(&mut self) -> Option<u64> {
        (self.depth > 0).then(|| std::mem::take(self).line)
    }
}

/// The longest line or object, in bytes. This is ample, since a record takes about 1 KiB.
pub const MAX_LENGTH: usize = 1 << 20;

//! Limits the time and memory that a chat template may use.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use minijinja::{Environment, Error, Value};

use super::python::{failure, to_str};
use crate::meter::wire::MAX_TEXT;

/// Makes an environment with the limits for one rendering. It shares the compiled templates.
pub fn for_request(shared: &Environment<'static>, body_bytes: usize) -> Environment<'static> {
    let mut environment = shared.clone();
    environment.set_fuel(Some((BASE_FUEL + FUEL_PER_BYTE * body_bytes as u64).min(MAX_FUEL)));
    // Count in the formatter, since what macros and blocks print may never reach the output.
    let printed = AtomicUsize::new(0);
    environment.set_formatter(move |output, _, value| {
        let text = to_str(value);
        let printed_before = printed.fetch_add(text.len(), Relaxed);
        if printed_before > MAX_PRINTED {
            return Err(failure("the template prints too much"));
        }
        Ok(output.write_str(&text)?)
    });
    environment
}

/// Rewrites a template to call [`check`] before each assignment to a field of a namespace.
///
/// Only such a field can grow from one round of a loop to the next. The limit on instructions does
/// not stop that, since doubling a text takes a single one.
pub fn insert_checks(source: &str) -> String {
    let mut pieces = source.split("{%");
    let mut checked = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        checked += "{%";
        let statement = piece.trim_start_matches(['-', '+']);
        let whitespace_control = &piece[..piece.len() - statement.len()];
        match namespace_target(statement) {
            Some(target) => {
                checked += &format!("{whitespace_control} do {CHECK}({target}) %}}{{%{statement}");
            }
            None => checked += piece,
        }
    }
    checked
}

/// Finds the `a.b` of a statement `set a.b = …`.
fn namespace_target(statement: &str) -> Option<&str> {
    let target = statement.trim_start().strip_prefix("set ")?.split_once('=')?.0.trim();
    let is_path = target.chars().all(|c| c.is_ascii_alphanumeric() || c == '_' || c == '.');
    (is_path && target.contains('.')).then_some(target)
}

/// Fails if a variable has grown too large.
pub fn check(value: &Value) -> Result<(), Error> {
    let is_too_large = match value.as_str() {
        Some(text) => text.len() > MAX_RENDERED,
        None => value.len().is_some_and(|items| items > MAX_ITEMS),
    };
    if is_too_large { Err(failure("a variable grows too large")) } else { Ok(()) }
}

/// This collects the rendered prompt, and fails once it would exceed [`MAX_RENDERED`].
pub struct BoundedOutput(pub Vec<u8>);

impl io::Write for BoundedOutput {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_RENDERED {
            return Err(io::Error::other("the prompt is too long"));
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The name of [`check`] in a template.
pub const CHECK: &str = "tokentap_check";

/// The longest prompt. It exceeds the longest request, because templates indent tool schemas.
pub const MAX_RENDERED: usize = 4 * MAX_TEXT;
/// The most that may be printed in all. Text is printed once more for each macro around it.
const MAX_PRINTED: usize = 4 * MAX_RENDERED;
/// The longest list in a variable. The largest request has fewer messages than this.
const MAX_ITEMS: usize = MAX_TEXT / 8;

/// Fuel is the number of instructions that the template engine may run. A small request gets
/// little, so that a template that loops does not delay the requests behind it.
const BASE_FUEL: u64 = 50_000;
const FUEL_PER_BYTE: u64 = 50;
const MAX_FUEL: u64 = 10_000_000;

//! Keeps a template that runs away from taking the tap's time or memory.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use minijinja::{Environment, Error, Value};

use super::python::{failure, to_str};
use crate::wire::MAX_TEXT;

/// An environment for one rendering. It shares the compiled templates.
pub fn for_request(shared: &Environment<'static>, body_bytes: usize) -> Environment<'static> {
    let mut environment = shared.clone();
    environment.set_fuel(Some((BASE_FUEL + FUEL_PER_BYTE * body_bytes as u64).min(MAX_FUEL)));
    // This also sees what macros and blocks print, which may never reach the output.
    let printed = AtomicUsize::new(0);
    environment.set_formatter(move |output, _, value| {
        let text = to_str(value);
        match printed.fetch_add(text.len(), Relaxed) {
            ..=MAX_PRINTED => Ok(output.write_str(&text)?),
            _ => Err(failure("the template prints too much")),
        }
    });
    environment
}

/// Puts a [`check`] before each assignment to a namespace, the only variable that can grow from one
/// round of a loop to the next. Fuel does not stop that: doubling a text is one instruction.
pub fn guard(source: &str) -> String {
    let tags = source.split("{%").enumerate().map(|(index, piece)| {
        let statement = piece.trim_start_matches(['-', '+']);
        let control = &piece[..piece.len() - statement.len()];
        match namespace_target(statement).filter(|_| index > 0) {
            Some(target) => format!("{control} do {CHECK}({target}) %}}{{%{statement}"),
            None => piece.to_owned(),
        }
    });
    tags.collect::<Vec<_>>().join("{%")
}

fn namespace_target(statement: &str) -> Option<&str> {
    let target = statement.trim_start().strip_prefix("set ")?.split_once('=')?.0.trim();
    let is_path = target.chars().all(|c| c.is_ascii_alphanumeric() || c == '_' || c == '.');
    (is_path && target.contains('.')).then_some(target)
}

pub fn check(value: &Value) -> Result<(), Error> {
    let is_too_large = match value.as_str() {
        Some(text) => text.len() > MAX_RENDERED,
        None => value.len().is_some_and(|items| items > MAX_ITEMS),
    };
    if is_too_large { Err(failure("a variable grows too large")) } else { Ok(()) }
}

/// The output.
pub struct Bounded(pub Vec<u8>);

impl io::Write for Bounded {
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

/// Indented tool schemas are several times as long as they were in the request.
pub const MAX_RENDERED: usize = 4 * MAX_TEXT;
/// Text is printed once more for each macro around it.
const MAX_PRINTED: usize = 4 * MAX_RENDERED;
/// More than the messages of the largest request.
const MAX_ITEMS: usize = MAX_TEXT / 8;

/// In instructions of the template engine. A template that loops must not hold up the queue, so a
/// small request gets little.
const BASE_FUEL: u64 = 50_000;
const FUEL_PER_BYTE: u64 = 50;
const MAX_FUEL: u64 = 10_000_000;

//! Messages for the operator, on standard error. If its reader blocks, lines are dropped and the
//! program carries on.

use std::fmt;
use std::io::{self, Write};
use std::sync::OnceLock;
use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

use crate::base::queue::Queue;
use crate::base::text;

/// How each message is written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

impl LogFormat {
    /// Makes this the format of all the process's messages. Only the first call counts.
    pub fn install(self) {
        _ = FORMAT.set(self);
    }

    fn installed() -> Self {
        FORMAT.get().copied().unwrap_or_default()
    }
}

static FORMAT: OnceLock<LogFormat> = OnceLock::new();

/// Writes why the process is about to exit. It waits for the reader, and needs no running logger.
pub fn fatal(message: &str) {
    write_now(Level::ERROR, "tokentap", message);
}

/// Writes a warning of a command that has no running logger.
pub fn warning(message: &str) {
    write_now(Level::WARN, "warning", message);
}

fn write_now(level: Level, prefix: &str, message: &str) {
    let line = match LogFormat::installed() {
        LogFormat::Text => format!("{prefix}: {}\n", text::printable(message)),
        LogFormat::Json => json_line(level, message),
    };
    _ = io::stderr().write_all(line.as_bytes());
}

/// The running logger. Dropping it writes out the messages still queued.
pub struct Diagnostics(Queue<Vec<u8>>);

impl Diagnostics {
    pub fn start(level: LevelFilter) -> io::Result<Self> {
        let queue = Queue::spawn("diagnostics", CAPACITY, |lines: Vec<Vec<u8>>| {
            _ = io::stderr().write_all(&lines.concat());
        })?;
        let lines = queue.clone();
        let format = tracing_subscriber::fmt::layer()
            .with_target(false)
            .with_writer(move || QueueWriter(lines.clone()));
        let format = match LogFormat::installed() {
            LogFormat::Text => format.boxed(),
            LogFormat::Json => format.event_format(JsonFormat).boxed(),
        };
        // Show only this crate's messages, since those of libraries can quote headers and prompts.
        let own = Targets::new().with_target(env!("CARGO_CRATE_NAME"), level);
        tracing_subscriber::registry().with(format).with(own).init();
        // For the same reason, a panic shows its place and not its message.
        std::panic::set_hook(Box::new(|panic| match panic.location() {
            Some(place) => tracing::error!("internal error at {place}; please report it"),
            None => tracing::error!("internal error; please report it"),
        }));
        Ok(Self(queue))
    }
}

impl Drop for Diagnostics {
    fn drop(&mut self) {
        self.0.flush(Duration::from_secs(1));
    }
}

/// Formats each of the logger's messages as a line of JSON.
struct JsonFormat;

impl<S, N> FormatEvent<S, N> for JsonFormat
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let mut message = String::new();
        context.format_fields(Writer::new(&mut message), event)?;
        writer.write_str(&json_line(*event.metadata().level(), &message))
    }
}

fn json_line(level: Level, message: &str) -> String {
    #[derive(Serialize)]
    struct Line<'a> {
        time: &'a str,
        level: &'a str,
        message: &'a str,
    }

    let line = Line {
        time: &format!("{:.6}", Timestamp::now()),
        level: &level.as_str().to_ascii_lowercase(),
        // Tools such as `jq -r` pass the message on to a terminal.
        message: &text::printable(message),
    };
    serde_json::to_string(&line).unwrap_or_default() + "\n"
}

/// Queues each write as one message, which is how `tracing` delivers them.
struct QueueWriter(Queue<Vec<u8>>);

impl Write for QueueWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        _ = self.0.offer(line.into());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

const CAPACITY: usize = 1024;

//! The writer of the request log. What cannot be written is dropped and counted.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use rustix::fs::{Access, access};
use rustix::io::Errno;
use tracing::{info, warn};

use crate::base::queue::Queue;
use crate::config::{self, Located, LogTarget};
use crate::export::metrics::Metrics;
use crate::meter::record::{Fault, Record};

/// A handle on the thread that writes the request log.
#[derive(Clone)]
pub struct RequestLog {
    queue: Queue<Arc<Record>>,
    /// The writer opens the target again whenever this is stored, even with an equal value.
    target: Arc<ArcSwapOption<LogTarget>>,
    has_written: Arc<AtomicBool>,
    metrics: Arc<Metrics>,
}

impl RequestLog {
    pub fn spawn(metrics: Arc<Metrics>) -> io::Result<Self> {
        let target = Arc::new(ArcSwapOption::empty());
        let (thread_target, thread_metrics) = (target.clone(), metrics.clone());
        let mut writer = Writer::default();
        let has_written = writer.has_written.clone();
        let queue = Queue::spawn("request-log", CAPACITY, move |records: Vec<Arc<Record>>| {
            let Some(target) = thread_target.load_full() else { return };
            let lost = writer.write(target, &records);
            thread_metrics.count_faults(Fault::LogWriteFailed, lost);
        })?;
        Ok(Self { queue, target, has_written, metrics })
    }

    /// Writes to `target` from now on, even if it is the same: the file may have been moved.
    pub fn open(&self, target: Option<&Located<LogTarget>>) -> Result<(), config::Error> {
        // A pipe is left to the writer's thread, since opening it waits for a reader.
        if let Some(Located { value: LogTarget::File(path), location }) = target
            && !fs::metadata(path).is_ok_and(|file| file.file_type().is_fifo())
            && let Err(error) = append_to(path)
        {
            let fix = "make its folder writable, or write - for standard output";
            return Err(location.error(format!("cannot open {}: {error}; {fix}", path.display())));
        }
        self.target.store(target.map(|target| Arc::new(target.value.clone())));
        Ok(())
    }

    pub fn write(&self, record: impl Into<Arc<Record>>) {
        if self.target.load().is_some() && self.queue.offer(record.into()).is_err() {
            self.metrics.count_fault(Fault::LogQueueFull);
        }
    }

    /// Lets this many open requests end at once, as at a shutdown, without losing a line.
    pub fn make_room(&self, open_requests: usize) {
        self.queue.make_room(open_requests);
    }

    /// Waits until every line is written, or the reader has taken nothing for `patience`.
    pub fn flush(&self, patience: Duration) {
        self.has_written.store(false, Relaxed);
        let mut lost = self.queue.flush_within(patience);
        while lost > 0 && self.has_written.swap(false, Relaxed) {
            lost = self.queue.flush_within(patience);
        }
        if lost > 0 {
            warn!("the request log is blocked, and up to {lost} lines are lost");
        }
    }
}

/// Tells why the log could not be written on this host, without creating it.
pub fn why_unwritable(Located { value, location }: &Located<LogTarget>) -> Option<config::Error> {
    let LogTarget::File(path) = value else { return None };
    let folder = Path::new(".").join(path.parent()?);
    let error = match path.is_dir() {
        true => Errno::ISDIR,
        false => access(if path.exists() { path } else { &folder }, Access::WRITE_OK).err()?,
    };
    Some(location.error(format!(
        "{} cannot be written here, which would fail a start: {error}",
        path.display()
    )))
}

#[derive(Default)]
struct Writer {
    open: Option<(Arc<LogTarget>, File)>,
    /// The file ends in a partial line, which must be ended so that it spoils no other.
    is_mid_line: bool,
    is_failing: bool,
    /// Set at each write, and cleared by whoever waits for progress.
    has_written: Arc<AtomicBool>,
    /// The most bytes in one write.
    write_size: usize,
}

impl Writer {
    /// Returns how many of the records were lost.
    fn write(&mut self, target: Arc<LogTarget>, records: &[Arc<Record>]) -> u64 {
        let mut lines = Vec::with_capacity(records.len() * USUAL_LINE);
        for record in records {
            // Writing to memory cannot fail, and a record has no value that JSON lacks.
            _ = serde_json::to_writer(&mut lines, record);
            lines.push(b'\n');
        }
        let mut unwritten = &lines[..];
        let result = self.write_lines(target, &mut unwritten);
        match &result {
            Err(error) if !self.is_failing => {
                warn!("cannot write the request log, so lines are dropped: {error}");
            }
            Ok(()) if self.is_failing => info!("the request log is being written again"),
            _ => {}
        }
        self.is_failing = result.is_err();
        memchr::memchr_iter(b'\n', unwritten).count() as u64
    }

    fn write_lines(&mut self, target: Arc<LogTarget>, lines: &mut &[u8]) -> io::Result<()> {
        if self.open.as_ref().is_none_or(|(open, _)| !Arc::ptr_eq(open, &target)) {
            self.reopen(target)?;
        }
        let (_, file) = self.open.as_mut().expect("a file was open, or has just been opened");
        if self.is_mid_line {
            file.write_all(b"\n")?;
            self.is_mid_line = false;
        }
        while !lines.is_empty() {
            match file.write(whole_lines(lines, self.write_size)) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(count) => {
                    self.is_mid_line = lines[count - 1] != b'\n';
                    *lines = &lines[count..];
                    self.has_written.store(true, Relaxed);
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn reopen(&mut self, target: Arc<LogTarget>) -> io::Result<()> {
        let file: File = match &*target {
            LogTarget::Stdout => io::stdout().as_fd().try_clone_to_owned()?.into(),
            LogTarget::File(path) => {
                let is_mid_line = ends_mid_line(path);
                let file = append_to(path)?;
                self.is_mid_line = is_mid_line;
                file
            }
        };
        // A write to a pipe returns only when all of it is taken, so a large one would hide a slow
        // reader's progress. A small one is also never mixed with another writer's.
        self.write_size = if file.metadata()?.is_file() { usize::MAX } else { libc::PIPE_BUF };
        self.open = Some((target, file));
        Ok(())
    }
}

/// The first lines that fit in `size` together, or else that much of the first.
fn whole_lines(lines: &[u8], size: usize) -> &[u8] {
    let start = &lines[..lines.len().min(size)];
    memchr::memrchr(b'\n', start).map_or(start, |end| &start[..=end])
}

fn append_to(path: &Path) -> io::Result<File> {
    File::options().create(true).append(true).open(path)
}

/// Whether an earlier writer left the file without its last newline.
fn ends_mid_line(path: &Path) -> bool {
    let last = || {
        let size = fs::metadata(path).ok().filter(fs::Metadata::is_file)?.len();
        let mut byte = [0];
        File::open(path).ok()?.read_exact_at(&mut byte, size.checked_sub(1)?).ok()?;
        Some(byte)
    };
    last().is_some_and(|byte| byte != *b"\n")
}

const USUAL_LINE: usize = 1 << 10;
/// This many records take about 8 MiB.
const CAPACITY: usize = 8192;

//! Reads request logs on every core, for all the commands that take them.
//!
//! Each thread takes a block of whole records from one of the files (`blocks`), parses them (`scan`,
//! or else `salvage`), chooses and judges them (`query`), and gives them to its [`Collector`].
//! `rows` keeps them in memory for a report, and `sorted` on disk for a budget. `census` notes what
//! was seen on the way, for warnings and errors, and `selection` then chooses by time.

mod blocks;
mod census;
mod names;
mod query;
mod rows;
mod salvage;
mod scan;
mod selection;
mod sorted;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::{panic, thread};

use crate::meter::record::Record;
use blocks::{Block, Files, Source};
use census::Census;
use query::Judgement;
pub use query::{Condition, Interval, Judge, Key, Query, TimeBound};
pub use rows::read;
pub use scan::Scanner;
pub use sorted::budget;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {name}: {cause}")]
    Read { name: String, cause: io::Error },
    #[error("{0}: give logs that `tokentap --request-log` has written a request to")]
    NoRecord(String),
    #[error("no request has the label `{label}`: {flag} takes one of {keys}")]
    UnknownKey { flag: &'static str, label: String, keys: String },
    #[error("no request has {wanted}: {existing}")]
    NoMatch { wanted: String, existing: String },
    #[error("{flags} no request: the logged ones arrived from {first} to {last}")]
    EmptyInterval { flags: &'static str, first: String, last: String },
    #[error(
        "cannot use a temporary file in {folder}: {cause}; \
         set TMPDIR to a folder with room for 16 bytes a request"
    )]
    Spill { folder: String, cause: io::Error },
}

impl From<Error> for String {
    fn from(error: Error) -> Self {
        error.to_string()
    }
}

/// What messages call a log.
pub fn name(path: &Path) -> String {
    if path == blocks::STDIN { "standard input".into() } else { path.display().to_string() }
}

/// Calls `each` with the records in the last `max_bytes` of a plain file, oldest first, and skips
/// all else. A pipe or a device has none.
pub fn tail(path: &Path, max_bytes: u64, mut each: impl FnMut(Record)) -> io::Result<()> {
    // Opening a pipe would wait for its writer.
    let metadata = path.metadata()?;
    if !metadata.is_file() {
        return Ok(());
    }
    let mut file = BufReader::new(File::open(path)?);
    if let Some(before) = metadata.len().checked_sub(max_bytes.saturating_add(1)) {
        file.seek(SeekFrom::Start(before))?;
        file.skip_until(b'\n')?;
    }
    let mut source = Source::plain(io::Read::take(file, max_bytes));
    let (mut block, mut scanner) = (Block::default(), Scanner::default());
    while source.fill(&mut block)? {
        for text in block.pieces().filter_map(|(_, text)| text.ok()) {
            scanner.read(text, |found| found.into_iter().for_each(|record| each(record.clone())));
        }
    }
    Ok(())
}

/// Takes the records that one thread reads within the interval, as far as that is known yet.
trait Collector: Send {
    fn keep(&mut self, record: &Record, judgement: &Judgement<'_>);

    /// Takes a record that `--where` leaves out.
    fn leave_out(&mut self, _: &Record) {}

    fn end_block(&mut self) -> Result<(), Error>;
}

/// Reads all the logs, with one thread for each collector.
fn collect(
    paths: &[PathBuf],
    query: &Query,
    collectors: &mut [impl Collector],
) -> Result<Census, Error> {
    let files = &Files::new(paths)?;
    thread::scope(|scope| {
        let threads: Vec<_> = (collectors.iter_mut())
            .map(|own| scope.spawn(move || work(files, query, own).inspect_err(|_| files.stop())))
            .collect();
        let mut census = Census::new(query);
        for thread in threads {
            census.merge(thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause))?);
        }
        census.check(files.paths(), query)?;
        Ok(census)
    })
}

fn work(files: &Files<'_>, query: &Query, collector: &mut impl Collector) -> Result<Census, Error> {
    let (mut block, mut scanner) = (Block::default(), Scanner::default());
    let mut census = Census::new(query);
    let window = query.interval.window(None);
    while let Some(file) = files.next_block(&mut block)? {
        for (line, text) in block.pieces() {
            let mut take = |found: Result<&Record, &str>| {
                let record = match found {
                    Ok(record) => record,
                    Err(reason) => return census.add_unreadable(file, line, reason),
                };
                let is_within = window.contains(&record.time.into());
                if !query.filter.iter().all(|condition| condition.holds_for(record)) {
                    census.add_left_out(file, record, query);
                    if is_within {
                        collector.leave_out(record);
                    }
                    return;
                }
                census.add_match(file, record, query);
                if is_within {
                    let judgement = query.judge.judge(record);
                    census.add_judged(record, &judgement);
                    collector.keep(record, &judgement);
                }
            };
            match text {
                Ok(text) => scanner.read(text, take),
                Err(reason) => take(Err(reason)),
            }
        }
        collector.end_block()?;
    }
    Ok(census)
}

fn thread_count() -> usize {
    thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS)
}

/// Each thread takes about 1 MiB, and more of them would only wait for the files.
const MAX_THREADS: usize = 32;

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn the_tail_has_the_last_whole_records_and_no_others() {
        let line = |id: u32| {
            let fields = r#""upstream":"a","outcome":"completed","verdict":"good""#;
            let time = r#""time":"2026-01-05T00:00:00Z","elapsed_seconds":1"#;
            format!("{{\"v\":1,{time},{fields},\"status\":{id}}}\n")
        };
        let mut file = tempfile::NamedTempFile::new().unwrap();
        write!(file, "{}{}junk\n{}{{\"v\":1,", line(1), line(2), line(3)).unwrap();
        let statuses = |path: &Path, max_bytes: usize| {
            let mut statuses = Vec::new();
            tail(path, max_bytes as u64, |record| statuses.extend(record.status)).unwrap();
            statuses
        };
        let two = 2 * line(1).len() + 12;
        assert_eq!(statuses(file.path(), two), [2, 3]);
        assert_eq!(statuses(file.path(), two - 1), [3]);
        assert_eq!(statuses(file.path(), usize::MAX), [1, 2, 3]);
        assert_eq!(statuses(Path::new("/dev/zero"), usize::MAX), [0; 0]);
    }
}

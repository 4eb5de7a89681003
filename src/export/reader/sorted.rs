//! Reads logs into a budget, in memory that does not grow with their lines.
//!
//! A copy of a record may stand anywhere in any file, and a pipe can be read only once. So nothing
//! less than a note of every record can tell a copy. The notes are sorted in runs, which go to a
//! temporary file. Merging the runs gives the requests in order of arrival, with each copy next to
//! its original.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Mutex;

use prost::encoding::{decode_varint, encode_varint};
use rustix::fs::Access;
use strum::VariantArray;

use super::names::{self, Digest, Memo, Names, Terms, lock};
use super::query::{Judgement, Query, TimeBound};
use super::scan::fingerprint;
use super::{Collector, Error};
use crate::analysis::budget::{ErrorBudget, Ledger, Series};
use crate::analysis::row::Micros;
use crate::meter::record::{Record, Verdict};

/// Arrivals within `exceptions` are counted apart.
pub fn budget(
    paths: &[PathBuf],
    query: &Query,
    exceptions: &[Range<TimeBound>],
) -> Result<ErrorBudget, Error> {
    let (names, runs) = (Mutex::new(Names::new()), Mutex::new(Runs::new()));
    let threads = super::thread_count();
    let collector = |_| NoteCollector {
        query,
        names: &names,
        runs: &runs,
        notes: Vec::new(),
        limit: MAX_NOTES / threads,
        memo: Memo::new(),
        digest: Digest::default(),
    };
    let mut collectors: Vec<_> = (0..threads).map(collector).collect();
    let census = super::collect(paths, query, &mut collectors)?;
    let (names, mut runs) = (lock(&names), lock(&runs));
    // A short log never touches the disk.
    runs.waiting.extend(collectors.iter_mut().filter_map(|own| Run::new(&mut own.notes)));
    drop(collectors);

    let mut selection = census.selection(query);
    let zone = &query.interval.zone;
    let resolve = |bound: TimeBound| bound.resolve(zone, *selection.logged.end());
    let exceptions = exceptions.iter().map(|it| resolve(it.start)..resolve(it.end));
    let classes = names.criteria();
    let mut ledger = Ledger::new(zone.clone(), exceptions, &classes);
    let copies = runs.merge(|note| {
        if selection.admits(note.series.upstream, note.arrival) {
            ledger.add(note.arrival, note.series, note.verdict);
        }
    })?;
    let flags = match ledger.has_excepted() {
        true => "--except leaves",
        false => "--since, --until and --warm-up leave",
    };
    let given = |bound: Option<_>, time| bound.and(Some(time));
    // After a warm-up, the interval begins with its first request.
    let since = query.interval.since.filter(|_| query.interval.warm_up.is_zero());
    let since = given(since, selection.window.start);
    let until = given(query.interval.until, selection.window.end);
    let statement = ledger.close(&names.upstreams, &names.groups, since, until);
    let statement = statement.ok_or_else(|| selection.empty(flags, query))?;
    let last: Vec<_> = names.warnings().chain(statement.doubt()).collect();
    Ok(ErrorBudget {
        warnings: [census.warnings(query, &selection), last.clone()].concat(),
        discreet_warnings: [census.discreet_warnings(query, &selection), last].concat(),
        statement,
        by: query.by.as_ref().map(ToString::to_string),
        filter: query.conditions(),
        input: census.summary(query, copies),
    })
}

struct NoteCollector<'a> {
    query: &'a Query,
    names: &'a Mutex<Names>,
    runs: &'a Mutex<Runs>,
    notes: Vec<Note>,
    limit: usize,
    memo: Memo<Series>,
    digest: Digest,
}

impl Collector for NoteCollector<'_> {
    fn keep(&mut self, record: &Record, judgement: &Judgement<'_>) {
        let objectives = judgement.objectives.or(record.objectives_seconds.map(Into::into));
        let terms = Terms::new(judgement.class, judgement.target, objectives);
        let group = self.query.group(record);
        let series = self.memo.get((&record.upstream, terms, group), || {
            let tables = &mut *lock(self.names);
            Series {
                upstream: names::number(&mut tables.upstreams, Some(&record.upstream)),
                class: tables.class(terms),
                group: names::number(&mut tables.groups, group),
            }
        });
        let fingerprint = fingerprint(record, &mut self.digest);
        let arrival = record.time.into();
        self.notes.push(Note { arrival, fingerprint, series, verdict: judgement.verdict });
    }

    fn end_block(&mut self) -> Result<(), Error> {
        if self.notes.len() < self.limit {
            return Ok(());
        }
        Run::new(&mut self.notes).map_or(Ok(()), |run| lock(self.runs).spill(run))
    }
}

/// All that a budget needs of a record.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Note {
    arrival: Micros,
    fingerprint: u64,
    series: Series,
    verdict: Verdict,
}

impl Note {
    fn key(&self) -> (Micros, u64) {
        (self.arrival, self.fingerprint)
    }

    /// Takes about 14 bytes. `previous` is the arrival of the note before it.
    fn write(&self, previous: Micros, bytes: &mut Vec<u8>) {
        let Series { upstream, class, group } = self.series;
        bytes.extend(self.fingerprint.to_le_bytes());
        encode_varint(self.arrival.0.abs_diff(previous.0), bytes);
        for number in [upstream, class, group, self.verdict as u16] {
            encode_varint(number.into(), bytes);
        }
    }

    fn read(previous: Micros, bytes: &mut &[u8]) -> Option<Self> {
        let fingerprint = u64::from_le_bytes(*bytes.split_off(..8)?.first_chunk()?);
        let arrival = Micros(previous.0.checked_add_unsigned(decode_varint(bytes).ok()?)?);
        let mut number = || u16::try_from(decode_varint(bytes).ok()?).ok();
        let series = Series { upstream: number()?, class: number()?, group: number()? };
        let verdict = *Verdict::VARIANTS.get(usize::from(number()?))?;
        Some(Self { arrival, fingerprint, series, verdict })
    }
}

struct Runs {
    waiting: Vec<Run>,
    folder: PathBuf,
    /// It has no name, so it vanishes however the process ends.
    file: Option<File>,
    length: u64,
}

impl Runs {
    fn new() -> Self {
        let folder = match std::env::var_os("TMPDIR").filter(|folder| !folder.is_empty()) {
            Some(folder) => folder.into(),
            // `/tmp` is often memory, but in a container it may be all that can be written.
            None if rustix::fs::access("/var/tmp", Access::WRITE_OK).is_ok() => "/var/tmp".into(),
            None => "/tmp".into(),
        };
        Self { waiting: Vec::new(), folder, file: None, length: 0 }
    }

    fn spill(&mut self, mut run: Run) -> Result<(), Error> {
        let bytes = std::mem::take(&mut run.buffer);
        let mut write = || {
            let file = self.file.take().map_or_else(|| tempfile::tempfile_in(&self.folder), Ok)?;
            self.file.insert(file).write_all(&bytes)
        };
        write().map_err(|cause| self.failed(cause))?;
        run.on_disk = self.length..self.length + bytes.len() as u64;
        self.length = run.on_disk.end;
        self.waiting.push(run);
        Ok(())
    }

    /// Calls `each` with every distinct note, in order, and returns the number of copies.
    fn merge(&mut self, mut each: impl FnMut(Note)) -> Result<u64, Error> {
        let mut runs = std::mem::take(&mut self.waiting);
        let read_size = (MERGE_MEMORY / runs.len().max(1)).clamp(4 * MAX_NOTE_SIZE, 64 << 10);
        // Only the runs that overlap in time are in the heap together, which keeps it shallow.
        runs.sort_unstable_by_key(|run| run.head.key());
        let mut heap = BinaryHeap::new();
        let (mut started, mut previous, mut copies) = (0, None, 0);
        loop {
            if let Some(next) = runs.get(started).map(|run| run.head.key())
                && heap.peek().is_none_or(|Reverse((least, _))| next <= *least)
            {
                heap.push(Reverse((next, started)));
                started += 1;
                continue;
            }
            let Some(mut least) = heap.peek_mut() else { return Ok(copies) };
            let Reverse((key, index)) = *least;
            let run = &mut runs[index];
            if previous.replace(key) == Some(key) {
                copies += 1;
            } else {
                each(run.head);
            }
            if run.advance(self.file.as_ref(), read_size).map_err(|cause| self.failed(cause))? {
                *least = Reverse((run.head.key(), index));
            } else {
                PeekMut::pop(least);
            }
        }
    }

    fn failed(&self, cause: io::Error) -> Error {
        Error::Spill { folder: self.folder.display().to_string(), cause }
    }
}

/// Sorted notes: the head, then those in the buffer from `position` on, then those on disk.
struct Run {
    head: Note,
    buffer: Vec<u8>,
    position: usize,
    on_disk: Range<u64>,
}

impl Run {
    /// Takes all the notes out, and returns `None` if there were none.
    fn new(notes: &mut Vec<Note>) -> Option<Self> {
        notes.sort_unstable_by_key(Note::key);
        let mut buffer = Vec::with_capacity(16 * notes.len());
        notes.windows(2).for_each(|pair| pair[1].write(pair[0].arrival, &mut buffer));
        let head = notes.drain(..).next()?;
        Some(Self { head, buffer, position: 0, on_disk: 0..0 })
    }

    /// Makes the next note the head, and returns whether there was one.
    fn advance(&mut self, file: Option<&File>, read_size: usize) -> io::Result<bool> {
        if self.buffer.len() - self.position < MAX_NOTE_SIZE
            && let Some(file) = file.filter(|_| !self.on_disk.is_empty())
        {
            self.buffer.drain(..std::mem::take(&mut self.position));
            let kept = self.buffer.len();
            let count = ((read_size - kept) as u64).min(self.on_disk.end - self.on_disk.start);
            self.buffer.resize(kept + count as usize, 0);
            file.read_exact_at(&mut self.buffer[kept..], self.on_disk.start)?;
            self.on_disk.start += count;
        }
        let mut rest = &self.buffer[self.position..];
        if rest.is_empty() {
            self.buffer = Vec::new();
            return Ok(false);
        }
        self.head = Note::read(self.head.arrival, &mut rest).ok_or(io::ErrorKind::InvalidData)?;
        self.position = self.buffer.len() - rest.len();
        Ok(true)
    }
}

/// The notes that all threads together hold before they spill them. That is under 6 MiB.
const MAX_NOTES: usize = 240_000;
/// The buffers of all the runs, should they all overlap in time.
const MERGE_MEMORY: usize = 16 << 20;
const MAX_NOTE_SIZE: usize = 32;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_on_disk_and_in_memory_merge_into_each_note_once() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut notes: Vec<_> = (0..60_000)
            .map(|_| Note {
                // Many share their microsecond, and some lie ages apart.
                arrival: Micros(random.i64(-5000..5000) << (40 * random.u32(0..2))),
                fingerprint: random.u64(..),
                series: Series { upstream: random.u16(..), class: 1, group: random.u16(..) },
                verdict: *random.choice(Verdict::VARIANTS).unwrap(),
            })
            .collect();
        notes.sort_by_key(Note::key);
        let mut shuffled = notes[20_000..].to_vec();
        random.shuffle(&mut shuffled);

        let folder = tempfile::tempdir().unwrap();
        let mut runs = Runs { folder: folder.path().into(), ..Runs::new() };
        for part in notes[..30_000].chunks(9999).chain(shuffled.chunks(13_333)) {
            runs.spill(Run::new(&mut part.to_vec()).unwrap()).unwrap();
        }
        runs.waiting.extend(Run::new(&mut notes[..500].to_vec()));
        let mut merged = Vec::new();
        assert_eq!(runs.merge(|note| merged.push(note)).unwrap(), 10_500);
        assert!(merged == notes);
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    }
}

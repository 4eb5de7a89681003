//! Child processes, and what Linux knows of their cost.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Resource, Signal, getrlimit, kill_process, setrlimit};

use crate::{Result, TIMEOUT};

/// A child process, which is stopped when this value is dropped.
pub struct Process {
    child: Child,
    output: PathBuf,
}

impl Process {
    pub fn spawn(mut command: Command, output: PathBuf) -> Result<Self> {
        let file = File::create(&output)?;
        let child =
            command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file).spawn().map_err(
                |error| format!("cannot run {}: {error}", command.get_program().display()),
            )?;
        Ok(Self { child, output })
    }

    pub fn ensure_running(&mut self) -> Result<()> {
        match self.child.try_wait()? {
            None => Ok(()),
            Some(status) => {
                Err(format!("the proxy ended ({status}):\n{}", self.output_tail()).into())
            }
        }
    }

    /// Whether it has ended. It is an error if it did so with any status but 0.
    pub fn has_exited(&mut self) -> Result<bool> {
        match self.child.try_wait()? {
            Some(status) if status.success() => Ok(true),
            _ => self.ensure_running().map(|()| false),
        }
    }

    /// The end of what it has printed.
    pub fn output_tail(&self) -> String {
        let output = fs::read_to_string(&self.output).unwrap_or_default();
        let lines: Vec<_> = output.lines().collect();
        lines[lines.len().saturating_sub(10)..].join("\n")
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.child), signal)?)
    }

    /// The process and its children, such as nginx's worker.
    pub fn processes(&self) -> Result<ProcessTree> {
        let id = self.child.id().to_string();
        let mut members = vec![Path::new("/proc").join(&id)];
        for entry in fs::read_dir("/proc")? {
            let folder = entry?.path();
            // Not every entry is a process, and any process may end meanwhile.
            let status = fs::read_to_string(folder.join("status")).unwrap_or_default();
            if field(&status, "PPid:") == Some(&id) {
                members.push(folder);
            }
        }
        Ok(ProcessTree(members))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // SIGTERM lets nginx stop its worker, and a second one skips tokentap's drain.
        let asked = Instant::now();
        while matches!(self.child.try_wait(), Ok(None)) {
            let late = asked.elapsed() > TIMEOUT;
            let _ = self.signal(if late { Signal::KILL } else { Signal::TERM });
            // A stopped process acts on SIGTERM only once it runs again.
            let _ = self.signal(Signal::CONT);
            thread::sleep(Duration::from_millis(50));
        }
    }
}

/// A process and its children, by their folders in `/proc`. Its figures are sums over them.
#[derive(Default)]
pub struct ProcessTree(Vec<PathBuf>);

impl ProcessTree {
    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn cpu(&self) -> Result<CpuReading> {
        let mut threads = HashMap::new();
        for member in &self.0 {
            for thread in fs::read_dir(member.join("task"))? {
                let path = thread?.path().join("schedstat");
                let text = fs::read_to_string(&path)?;
                threads.insert(path, field(&text, "").ok_or("an empty schedstat")?.parse()?);
            }
        }
        Ok(CpuReading(threads))
    }

    /// The proportional set size in KiB, which counts once what a master shares with its worker.
    pub fn memory(&self) -> Result<f64> {
        let kib = |member: &PathBuf| -> Result<f64> {
            let text = fs::read_to_string(member.join("smaps_rollup"))?;
            Ok(field(&text, "Pss:").ok_or("no Pss in smaps_rollup")?.parse()?)
        };
        self.0.iter().map(kib).sum()
    }

    /// The most resident memory in KiB since the last call.
    pub fn take_peak_memory(&self) -> Result<f64> {
        let kib = |member: &PathBuf| -> Result<f64> {
            let text = fs::read_to_string(member.join("status"))?;
            fs::write(member.join("clear_refs"), "5")?;
            Ok(field(&text, "VmHWM:").ok_or("no VmHWM in status")?.parse()?)
        };
        self.0.iter().map(kib).sum()
    }

    pub fn descriptors(&self) -> Result<usize> {
        self.0.iter().map(|member| Ok(fs::read_dir(member.join("fd"))?.count())).sum()
    }
}

/// The nanoseconds for which each thread has run, in user space and in the kernel.
pub struct CpuReading(HashMap<PathBuf, u64>);

impl CpuReading {
    pub fn since(&self, earlier: &Self) -> Result<Duration> {
        if earlier.0.keys().any(|thread| !self.0.contains_key(thread)) {
            return Err("a thread ended during the measurement, and took its CPU time along".into());
        }
        Ok(self.total() - earlier.total())
    }

    pub fn total(&self) -> Duration {
        Duration::from_nanos(self.0.values().sum())
    }
}

/// The CPU cores on which a proxy may run.
#[derive(Clone, Copy)]
pub struct Cores {
    first: u32,
    last: u32,
}

impl Cores {
    /// Pins the rig to the first core that it may use, and returns the last.
    pub fn reserve() -> Result<Self> {
        let status = fs::read_to_string("/proc/self/status")?;
        let list = field(&status, "Cpus_allowed_list:").ok_or("no list of allowed cores")?;
        let cores: Vec<_> = list.split([',', '-']).collect();
        let [first, .., last] = cores[..] else {
            return Err("measuring takes two cores: one for the proxy and one for the load".into());
        };
        let pinned = Command::new("taskset")
            .args(["--pid", "--cpu-list", first, &std::process::id().to_string()])
            .stdout(Stdio::null())
            .status()
            .map_err(|error| format!("cannot run taskset, of util-linux: {error}"))?;
        if !pinned.success() {
            return Err(format!("cannot pin the rig to core {first}").into());
        }
        let last = last.parse()?;
        Ok(Self { first: last, last })
    }

    /// One core for each thread. On a machine with too few, one of them is the rig's.
    pub fn for_threads(self, threads: u32) -> Self {
        Self { first: (self.last + 1).saturating_sub(threads), ..self }
    }

    pub fn command(self, program: &Path) -> Command {
        let mut command = Command::new("taskset");
        command.args(["--cpu-list", &format!("{}-{}", self.first, self.last)]).arg(program);
        command
    }
}

/// Raises the limit on open files, for the rig and its children, as far as it may.
pub fn raise_descriptor_limit() -> Result<()> {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    Ok(setrlimit(Resource::Nofile, limit)?)
}

/// How many streams can be open at once, up to 10,000.
///
/// Each takes two descriptors in the proxy and two in the rig. A twentieth is left for connections
/// that are idle or closing.
pub fn stream_limit() -> u32 {
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    ((descriptors - descriptors / 20).saturating_sub(128) / 2).min(10_000) as u32
}

/// The first word after `name`, on the first line that begins with it.
fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()
}

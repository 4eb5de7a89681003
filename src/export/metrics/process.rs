//! The usual `process_*` values. Those that come from `/proc` are `None` on a system without it.

use std::fs;
use std::sync::OnceLock;
use std::time::{Duration, SystemTime};

use rustix::process::{Resource, getrlimit};
use rustix::time::{ClockId, clock_gettime};

pub(super) fn cpu_seconds() -> f64 {
    Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default().as_secs_f64()
}

pub fn resident_bytes() -> Option<f64> {
    Some(status("VmRSS:")? * 1024.0)
}

pub(super) fn virtual_bytes() -> Option<f64> {
    Some(status("VmSize:")? * 1024.0)
}

pub(super) fn threads() -> Option<f64> {
    status("Threads:")
}

pub(super) fn open_descriptors() -> Option<f64> {
    // Since Linux 6.2 the folder's size is the count, which saves listing 20,000 entries.
    match fs::metadata("/proc/self/fd").ok()?.len() {
        0 => Some(fs::read_dir("/proc/self/fd").ok()?.count() as f64),
        count => Some(count as f64),
    }
}

pub(super) fn descriptor_limit() -> Option<f64> {
    getrlimit(Resource::Nofile).current.map(|limit| limit as f64)
}

/// The result is computed only once, since Prometheus would take any change in it for a restart.
pub(super) fn start_time(uptime: Duration) -> f64 {
    static START: OnceLock<Duration> = OnceLock::new();
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    START.get_or_init(|| now().saturating_sub(uptime)).as_secs() as f64
}

/// The number after `key` in `/proc/self/status`.
fn status(key: &str) -> Option<f64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    status.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()?.parse().ok()
}

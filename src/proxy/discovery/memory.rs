//! Finds how much memory the process's control group still allows it.
//!
//! Nobody sized the tap for a tokenizer that it discovers, and the kernel ends a process that passes
//! its limit, with all its traffic.

use std::fs;
use std::path::Path;

use crate::export::metrics::resident_bytes;

/// The bytes by which the process may still grow.
pub(super) fn room() -> u64 {
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let Some(limit) = limit(&groups, Path::new("/sys/fs/cgroup")) else { return u64::MAX };
    limit.saturating_sub(resident_bytes().unwrap_or_default() as u64)
}

/// The lowest limit of the process's group and of those above it, in either version of cgroups.
fn limit(groups: &str, mount: &Path) -> Option<u64> {
    let places =
        groups.lines().filter_map(|line| match line.split_once(':')?.1.split_once(":/")? {
            ("", group) => Some((mount.to_owned(), group, "memory.max")),
            ("memory", group) => Some((mount.join("memory"), group, "memory.limit_in_bytes")),
            _ => None,
        });
    let files = places.flat_map(|(root, group, file)| {
        Path::new(group).ancestors().map(move |group| root.join(group).join(file))
    });
    files.filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok()).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_on_the_way_to_the_root_holds() {
        let mount = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("pod/memory.max", "500\n"),
            ("pod/tap/memory.max", "max\n"),
            ("other/memory.max", "1\n"),
            ("memory/memory.limit_in_bytes", "700\n"),
        ] {
            let path = mount.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        for (groups, expected) in [
            ("0::/pod/tap\n", Some(500)),
            // A container of version 1 has its own group at the root of the mount.
            ("5:cpu:/other\n4:memory:/docker/abc\n0::/\n", Some(700)),
            ("0::/\n", None),
        ] {
            assert_eq!(limit(groups, mount.path()), expected, "{groups}");
        }
    }
}

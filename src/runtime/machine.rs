//! Asks Linux which CPUs and how much memory and disk space there are, and how much is in use.

use std::path::Path;
use std::{fs, io};

/// More than any limit on free space, and still exact as a JSON number.
const UNKNOWN_FREE_BYTES: u64 = 1 << 53;
const RAMFS_MAGIC: u32 = 0x8584_58f6;

/// The CPUs that this process may run on.
#[derive(Clone, Debug)]
pub(crate) struct Cpus {
    /// Those of the affinity mask.
    pub(crate) allowed: Vec<usize>,
    /// How many it can keep busy. That is fewer than are allowed under a cgroup's quota.
    pub(crate) usable_count: usize,
}

impl Cpus {
    pub(crate) fn of_this_process() -> io::Result<Self> {
        let allowed = core_affinity::get_core_ids().ok_or_else(io::Error::last_os_error)?;
        Ok(Self {
            allowed: allowed.into_iter().map(|core| core.id).collect(),
            usable_count: std::thread::available_parallelism()?.get(),
        })
    }

    /// Whether a quota leaves the process only a share of its CPUs. Other containers then have the
    /// same mask, and only the kernel knows which CPUs are free.
    pub(crate) fn are_shared(&self) -> bool {
        self.usable_count < self.allowed.len()
    }
}

/// Whether `path` is on a file system that keeps its files only in memory.
pub(crate) fn is_in_memory(path: &Path) -> bool {
    rustix::fs::statfs(path).is_ok_and(|file_system| {
        [libc::TMPFS_MAGIC as u32, RAMFS_MAGIC].contains(&(file_system.f_type as u32))
    })
}

/// The memory that this process has in RAM.
pub(crate) fn resident_bytes() -> io::Result<u64> {
    let statm = fs::read_to_string("/proc/self/statm")?;
    let resident_pages: u64 = statm
        .split(' ')
        .nth(1)
        .and_then(|pages| pages.parse().ok())
        .ok_or(io::ErrorKind::InvalidData)?;
    Ok(resident_pages * rustix::param::page_size() as u64)
}

/// The host's memory, or the limit of the process's cgroup if that is less.
pub(crate) fn total_memory_bytes() -> u64 {
    let host = rustix::system::sysinfo();
    let host_bytes = host.totalram * u64::from(host.mem_unit);
    let cgroups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    cgroup_limits(&cgroups, Path::new("/sys/fs/cgroup")).fold(host_bytes, u64::min)
}

/// The space left on the file system of `path`. It blocks for as long as the disk hangs.
pub(crate) fn free_disk_bytes(path: &Path) -> io::Result<u64> {
    let file_system = rustix::fs::statvfs(path)?;
    // ramfs and some FUSE file systems report no size, and with it no free space.
    if file_system.f_blocks == 0 {
        return Ok(UNKNOWN_FREE_BYTES);
    }
    Ok(file_system.f_bavail * file_system.f_frsize)
}

/// The memory limits of the process's cgroup and of those above it. `cgroups` has a line of the
/// form `id:controllers:path` for each hierarchy.
fn cgroup_limits(cgroups: &str, root: &Path) -> impl Iterator<Item = u64> {
    let mut limit_files = Vec::new();
    for line in cgroups.lines() {
        let fields: Vec<_> = line.splitn(3, ':').collect();
        let (mount, cgroup, files): (_, _, &[&str]) = match fields[..] {
            // Version 2 has one hierarchy, which names no controllers. Above `memory.high` the
            // kernel throttles a process until it all but stands still.
            [_, "", cgroup] => (root.to_owned(), cgroup, &["memory.max", "memory.high"]),
            [_, "memory", cgroup] => (root.join("memory"), cgroup, &["memory.limit_in_bytes"]),
            _ => continue,
        };
        for ancestor in Path::new(cgroup.trim_start_matches('/')).ancestors() {
            limit_files.extend(files.iter().map(|file| mount.join(ancestor).join(file)));
        }
    }
    // A cgroup without a limit has no such file, or the word `max` in it.
    limit_files
        .into_iter()
        .filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_of_parent_cgroups_count_in_both_versions() {
        let root = tempfile::tempdir().unwrap();
        for (file, limit) in [
            ("a/b/memory.max", "max"),
            ("a/b/memory.high", "200"),
            ("a/memory.max", "300"),
            ("memory/memory.limit_in_bytes", "7"),
        ] {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{limit}\n")).unwrap();
        }
        assert!(cgroup_limits("0::/a/b\n", root.path()).eq([200, 300]));
        assert!(cgroup_limits("5:cpu:/x\n4:memory:/docker/1\n", root.path()).eq([7]));
    }
}

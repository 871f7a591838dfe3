//! Memory and disk, measured against their limits. When either runs short there is an alarm, which blocks publishers.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, io};

use super::{Inboxes, ShardMessage};
use crate::base::Gauge;
use crate::client::Alarm;
use crate::config::{Alarms, DiskLimit, MemoryWatermark};
use crate::storage::{DiskHealth, LogMetrics};

/// Caches are shrunk from this share of the watermark on, in tenths, so that they are never the cause of an alarm.
const SHRINK_AT_TENTHS: u64 = 8;

#[derive(Debug)]
pub struct ResourceMonitor {
    data_dir: PathBuf,
    pub process_id: u32,
    /// The host's memory, or the cgroup's limit if that is less.
    pub(crate) total_memory_bytes: u64,
    pub memory_used_bytes: Gauge,
    pub(crate) memory_limit_bytes: Gauge,
    pub disk_free_bytes: Gauge,
    pub(crate) disk_limit_bytes: Gauge,
    pub(crate) disk_health: DiskHealth,
    memory_alarm: AtomicBool,
    disk_alarm: AtomicBool,
    /// Lets one thread check at a time. No shard takes it.
    checking: Mutex<()>,
}

impl ResourceMonitor {
    pub fn new(alarms: &Alarms, data_dir: &Path) -> Self {
        let resources = Self {
            data_dir: data_dir.into(),
            process_id: std::process::id(),
            total_memory_bytes: alarms.total_memory_bytes.unwrap_or_else(total_memory_bytes),
            memory_used_bytes: Gauge::default(),
            memory_limit_bytes: Gauge::default(),
            disk_free_bytes: Gauge::default(),
            disk_limit_bytes: Gauge::default(),
            disk_health: DiskHealth::default(),
            memory_alarm: AtomicBool::new(false),
            disk_alarm: AtomicBool::new(false),
            checking: Mutex::new(()),
        };
        resources.set_memory_watermark(alarms.memory_watermark);
        resources.set_disk_limit(alarms.disk_limit);
        resources.measure_free_space();
        resources
    }

    /// It takes effect at the next [`Broker::check_resources`](super::Broker::check_resources).
    pub(crate) fn set_memory_watermark(&self, watermark: MemoryWatermark) {
        self.memory_limit_bytes
            .set(watermark.bytes(self.total_memory_bytes));
    }

    pub(crate) fn set_disk_limit(&self, limit: DiskLimit) {
        self.disk_limit_bytes
            .set(limit.bytes(self.total_memory_bytes));
    }

    pub(crate) fn is_raised(&self, alarm: Alarm) -> bool {
        self.flag(alarm).load(Ordering::Acquire)
    }

    pub(crate) fn alarm(&self) -> Option<Alarm> {
        [Alarm::Memory, Alarm::Disk]
            .into_iter()
            .find(|&alarm| self.is_raised(alarm))
    }

    /// It may block for as long as the disk hangs, so it needs a thread of its own.
    pub(crate) fn measure_free_space(&self) {
        let _operation = self.disk_health.free_space_io.begin();
        if let Ok(disk) = rustix::fs::statvfs(&self.data_dir) {
            self.disk_free_bytes.set(disk.f_bavail * disk.f_frsize);
        }
    }

    pub(super) fn check_disk_health(&self, logs: &[Arc<LogMetrics>], uptime: Duration) {
        let _alone = self.checking.lock();
        self.disk_health.check(logs, uptime);
    }

    /// A measurement that fails, for want of a descriptor say, leaves the last one standing.
    pub(super) fn measure_memory(&self) {
        if let Ok(used_bytes) = local_queue_bytes() {
            self.memory_used_bytes.set(used_bytes);
        }
    }

    pub(super) fn review_alarms(&self, is_disk_full: bool, post: &Inboxes) {
        let _alone = self.checking.lock();
        let (used_bytes, limit_bytes) =
            (self.memory_used_bytes.get(), self.memory_limit_bytes.get());
        if used_bytes > limit_bytes / 10 * SHRINK_AT_TENTHS {
            post.broadcast(|| ShardMessage::ShrinkCaches);
        }
        self.set(
            Alarm::Memory,
            used_bytes > limit_bytes,
            format_args!("{used_bytes} used of {limit_bytes}"),
            post,
        );
        let (free_bytes, least_bytes) = (self.disk_free_bytes.get(), self.disk_limit_bytes.get());
        let is_low = is_disk_full || free_bytes < least_bytes;
        self.set(
            Alarm::Disk,
            is_low,
            format_args!("{free_bytes} free, {least_bytes} needed"),
            post,
        );
    }

    fn set(&self, alarm: Alarm, is_raised: bool, bytes: std::fmt::Arguments, post: &Inboxes) {
        if self.flag(alarm).swap(is_raised, Ordering::AcqRel) == is_raised {
            return;
        }
        let resource = if alarm == Alarm::Memory {
            "memory"
        } else {
            "disk"
        };
        if is_raised {
            tracing::warn!(%bytes, "{resource} alarm raised: publishers are blocked until it clears");
        } else {
            tracing::info!(%bytes, "{resource} alarm cleared");
        }
        post.broadcast(|| ShardMessage::AlarmChanged);
    }

    fn flag(&self, alarm: Alarm) -> &AtomicBool {
        if alarm == Alarm::Memory {
            &self.memory_alarm
        } else {
            &self.disk_alarm
        }
    }
}

fn local_queue_bytes() -> io::Result<u64> {
    let statm = fs::read_to_string("/proc/self/statm")?;
    let pages: u64 = statm
        .split(' ')
        .nth(1)
        .and_then(|pages| pages.parse().ok())
        .ok_or(io::ErrorKind::InvalidData)?;
    Ok(pages * rustix::param::page_size() as u64)
}

fn total_memory_bytes() -> u64 {
    let partition = rustix::system::sysinfo();
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    cgroup_limits(&groups, Path::new("/sys/fs/cgroup"))
        .fold(partition.totalram * u64::from(partition.mem_unit), u64::min)
}

/// The memory limits of the process's cgroup and of those above it. `groups` has a line for each hierarchy.
fn cgroup_limits(groups: &str, root: &Path) -> impl Iterator<Item = u64> {
    let hierarchies =
        groups
            .lines()
            .filter_map(|line| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
                [_, "", group] => Some((root.to_owned(), group, "memory.max")),
                [_, "memory", group] => Some((root.join("memory"), group, "memory.limit_in_bytes")),
                _ => None,
            });
    hierarchies.flat_map(|(mount, group, file)| {
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        groups.filter_map(move |group| {
            fs::read_to_string(mount.join(group).join(file))
                .ok()?
                .trim()
                .parse()
                .ok()
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_of_parent_cgroups_count_in_both_versions() {
        let root = tempfile::tempdir().unwrap();
        for (file, limit) in [
            ("a/b/memory.max", "max"),
            ("a/memory.max", "300"),
            ("memory/memory.limit_in_bytes", "7"),
        ] {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{limit}\n")).unwrap();
        }
        assert!(cgroup_limits("0::/a/b\n", root.path()).eq([300]));
        assert!(cgroup_limits("5:cpu:/x\n4:memory:/docker/1\n", root.path()).eq([7]));
    }
}

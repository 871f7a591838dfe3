//! The node's use of memory and disk, its limits on them, and the alarms that block publishers when
//! either runs short.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::base::{Alarm, Gauge};
use crate::config::{Alarms, DiskLimit, MemoryWatermark};
use crate::runtime::machine;
use crate::shard::inboxes::{Inboxes, ShardMessage};
use crate::storage::{DiskHealth, LogMetrics};

/// Caches are shrunk once memory use reaches this many tenths of the watermark, so that they are
/// never the cause of an alarm.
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
            total_memory_bytes: alarms
                .total_memory_bytes
                .unwrap_or_else(machine::total_memory_bytes),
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

    /// It takes effect at the next [`check_resources`](super::NodeState::check_resources).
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
        if let Ok(free_bytes) = machine::free_disk_bytes(&self.data_dir) {
            self.disk_free_bytes.set(free_bytes);
        }
    }

    pub(super) fn check_disk_health(&self, logs: &[Arc<LogMetrics>], uptime: Duration) {
        let _guard = self.checking.lock();
        self.disk_health.check(logs, uptime);
    }

    /// If the measurement fails, for lack of a file descriptor say, the last value stays.
    pub(super) fn measure_memory(&self) {
        if let Ok(used_bytes) = machine::resident_bytes() {
            self.memory_used_bytes.set(used_bytes);
        }
    }

    pub(super) fn review_alarms(&self, is_disk_full: bool, inboxes: &Inboxes) {
        let _guard = self.checking.lock();
        let used_bytes = self.memory_used_bytes.get();
        let limit_bytes = self.memory_limit_bytes.get();
        if used_bytes > limit_bytes / 10 * SHRINK_AT_TENTHS {
            inboxes.broadcast(|| ShardMessage::ShrinkCaches);
        }
        let figures = format_args!("{used_bytes} used of {limit_bytes}");
        self.set_alarm(Alarm::Memory, used_bytes > limit_bytes, figures, inboxes);

        let free_bytes = self.disk_free_bytes.get();
        let needed_bytes = self.disk_limit_bytes.get();
        let is_disk_low = is_disk_full || free_bytes < needed_bytes;
        let figures = format_args!("{free_bytes} free, {needed_bytes} needed");
        self.set_alarm(Alarm::Disk, is_disk_low, figures, inboxes);
    }

    /// If this changes the alarm, it logs that and tells the shards.
    fn set_alarm(&self, alarm: Alarm, is_raised: bool, bytes: fmt::Arguments, inboxes: &Inboxes) {
        let was_raised = self.flag(alarm).swap(is_raised, Ordering::AcqRel);
        if was_raised == is_raised {
            return;
        }
        let resource = match alarm {
            Alarm::Memory => "memory",
            Alarm::Disk => "disk",
        };
        if is_raised {
            tracing::warn!(
                %bytes,
                "{resource} alarm raised: publishers are blocked until it clears"
            );
        } else {
            tracing::info!(%bytes, "{resource} alarm cleared");
        }
        inboxes.broadcast(|| ShardMessage::AlarmChanged);
    }

    fn flag(&self, alarm: Alarm) -> &AtomicBool {
        match alarm {
            Alarm::Memory => &self.memory_alarm,
            Alarm::Disk => &self.disk_alarm,
        }
    }
}

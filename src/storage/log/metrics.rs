//! What a log tells the management thread about itself.

use std::time::Duration;

use crate::base::{AtomicCounter, Gauge};
use crate::storage::{IoWatch, SyncedEnd};

#[derive(Debug, Default)]
pub struct LogMetrics {
    /// The size of all files, spare ones included.
    pub(crate) disk_bytes: Gauge,
    /// The part of `disk_bytes` that is still needed.
    pub live_bytes: Gauge,
    /// The memory of the write buffer and the read cache.
    pub cache_bytes: Gauge,
    pub written_bytes: AtomicCounter,
    pub read_bytes: AtomicCounter,
    /// Bodies that compaction has copied forward.
    pub compacted_bytes: AtomicCounter,
    /// Messages whose bodies were found damaged. One that is in several queues counts for each.
    pub(crate) damaged_messages: AtomicCounter,
    /// Damaged messages that were stored again, from the cache or from another replica.
    pub(crate) repaired_messages: AtomicCounter,
    /// Damaged or suspect messages that are neither repaired nor removed yet.
    pub(crate) unrepaired_messages: Gauge,
    /// Segments found with a damaged start, index, seal or index record.
    pub damaged_segments: AtomicCounter,
    /// The size of the files in which damaged messages are kept.
    pub(crate) set_aside_bytes: Gauge,
    pub scrubbed_bytes: AtomicCounter,
    pub scrub_passes: AtomicCounter,
    pub io: IoWatch,
    pub(crate) end: SyncedEnd,
    pub(crate) syncs: AtomicCounter,
    /// The time that all syncs together took.
    pub(crate) sync_micros: AtomicCounter,
    /// Syncs by duration, each in the first bucket of [`SYNC_BUCKETS`](Self::SYNC_BUCKETS) that
    /// holds it, or in none.
    pub(crate) syncs_by_duration: [AtomicCounter; Self::SYNC_BUCKETS.len()],
}

impl LogMetrics {
    /// Upper bounds in microseconds.
    pub(crate) const SYNC_BUCKETS: [u64; 12] = [
        100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 1_000_000,
    ];

    pub(super) fn count_sync(&self, bytes: usize, duration: Duration) {
        let micros = duration.as_micros() as u64;
        self.written_bytes.add(bytes as u64);
        self.syncs.add(1);
        self.sync_micros.add(micros);
        if let Some(bucket) = Self::SYNC_BUCKETS.iter().position(|&bound| micros <= bound) {
            self.syncs_by_duration[bucket].add(1);
        }
    }
}

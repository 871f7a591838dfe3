//! Notices a disk that has stopped answering.
//!
//! The thread that does the I/O only publishes the number of its oldest operation. Another thread
//! sees that this number stays the same, so a stall shows even if the first thread is itself
//! blocked.

use std::io;
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::LogMetrics;
use crate::runtime::AlignedBuf;
use crate::runtime::disk::Disk;

/// The disk operations that are under way. Call [`begin`](Self::begin) around each, and
/// [`check`](Self::check) at intervals from one other thread.
#[derive(Debug, Default)]
pub struct IoWatch {
    /// The checking thread never takes this lock.
    running: Mutex<Running>,
    /// The number of the oldest operation under way, or 0.
    oldest: AtomicU64,
    /// What `oldest` was at the last check, and the time in milliseconds when it was first seen.
    last_seen: AtomicU64,
    last_seen_since: AtomicU64,
}

#[derive(Debug, Default)]
struct Running {
    last_number: u64,
    oldest_first: Vec<u64>,
}

/// One operation, until it is dropped.
pub(crate) struct Operation<'a> {
    watch: &'a IoWatch,
    number: u64,
}

impl IoWatch {
    #[must_use]
    pub(crate) fn begin(&self) -> Operation<'_> {
        let mut running = self.lock();
        running.last_number += 1;
        let number = running.last_number;
        running.oldest_first.push(number);
        self.oldest.store(running.oldest_first[0], Relaxed);
        Operation {
            watch: self,
            number,
        }
    }

    /// Returns for how long the oldest operation has been seen waiting. `now` is the steady clock.
    pub fn check(&self, now: Duration) -> Duration {
        let now_millis = now.as_millis() as u64;
        let oldest = self.oldest.load(Relaxed);
        let previous = self.last_seen.swap(oldest, Relaxed);
        if oldest != previous || oldest == 0 {
            self.last_seen_since.store(now_millis, Relaxed);
        }
        Duration::from_millis(now_millis.saturating_sub(self.last_seen_since.load(Relaxed)))
    }

    fn lock(&self) -> MutexGuard<'_, Running> {
        self.running.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Operation<'_> {
    fn drop(&mut self) {
        let mut running = self.watch.lock();
        running.oldest_first.retain(|&other| other != self.number);
        let oldest = running.oldest_first.first().copied().unwrap_or(0);
        self.watch.oldest.store(oldest, Relaxed);
    }
}

/// A disk whose operations all show in a log's [`IoWatch`].
pub(crate) struct WatchedDisk<D> {
    disk: D,
    metrics: Arc<LogMetrics>,
}

impl<D> WatchedDisk<D> {
    pub(crate) fn new(disk: D, metrics: Arc<LogMetrics>) -> Self {
        Self { disk, metrics }
    }
}

impl<D: Disk> Disk for WatchedDisk<D> {
    type File = D::File;

    fn path(&self, name: &str) -> PathBuf {
        self.disk.path(name)
    }

    async fn list(&self) -> io::Result<Vec<(String, u64)>> {
        let _operation = self.metrics.io.begin();
        self.disk.list().await
    }

    async fn open(&self, name: &str) -> io::Result<D::File> {
        let _operation = self.metrics.io.begin();
        self.disk.open(name).await
    }

    async fn create(&self, name: &str) -> io::Result<D::File> {
        let _operation = self.metrics.io.begin();
        self.disk.create(name).await
    }

    async fn remove(&self, name: &str) -> io::Result<()> {
        let _operation = self.metrics.io.begin();
        self.disk.remove(name).await
    }

    async fn sync_names(&self) -> io::Result<()> {
        let _operation = self.metrics.io.begin();
        self.disk.sync_names().await
    }

    async fn allocate(&self, file: &D::File, file_bytes: u64) -> io::Result<()> {
        let _operation = self.metrics.io.begin();
        self.disk.allocate(file, file_bytes).await
    }

    async fn truncate(&self, file: &D::File, file_bytes: u64) -> io::Result<()> {
        let _operation = self.metrics.io.begin();
        self.disk.truncate(file, file_bytes).await
    }

    async fn sync(&self, file: &D::File) -> io::Result<()> {
        let _operation = self.metrics.io.begin();
        self.disk.sync(file).await
    }

    async fn read(
        &self,
        file: &D::File,
        offset: u64,
        bytes: usize,
        out: &mut Vec<u8>,
    ) -> io::Result<usize> {
        let _operation = self.metrics.io.begin();
        self.disk.read(file, offset, bytes, out).await
    }

    async fn write_synced(&self, file: &D::File, offset: u64, bytes: &[u8]) -> io::Result<usize> {
        let _operation = self.metrics.io.begin();
        self.disk.write_synced(file, offset, bytes).await
    }

    async fn write_blocks(
        &self,
        file: &D::File,
        offset: u64,
        blocks: &AlignedBuf,
    ) -> io::Result<usize> {
        let _operation = self.metrics.io.begin();
        self.disk.write_blocks(file, offset, blocks).await
    }

    async fn sleep(&self, duration: Duration) {
        self.disk.sleep(duration).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_stuck_operation_shows_while_others_complete() {
        let watch = IoWatch::default();
        let waited_at = |seconds| watch.check(Duration::from_secs(seconds)).as_secs();
        assert_eq!([waited_at(1), waited_at(20)], [0, 0]);

        let stuck = watch.begin();
        assert_eq!(waited_at(21), 0);
        drop(watch.begin());
        let later = watch.begin();
        assert_eq!(waited_at(33), 12);

        drop(stuck);
        assert_eq!(waited_at(34), 0);
        drop(later);
        assert_eq!(waited_at(60), 0);
    }
}

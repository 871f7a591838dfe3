//! The driver's loop that slowly reads all that is live, so that damage is found before a consumer
//! or a restart needs the bytes. It writes nothing, and leaves the cache alone.

use std::time::Duration;

use futures_lite::future::pending;

use super::Log;
use super::live_records::{LiveRecords, load_index, report_damaged_frame};
use super::segments::SegmentId;
use crate::runtime::disk::Disk;
use crate::storage::Error;
use crate::storage::format::Corruption;
use crate::storage::format::frame::BLOCK_BYTES;
use crate::storage::format::segment::{Index, IntactCommits, Start};

/// The scrub waits this long after the log is opened, to leave the disk to the broker's start.
const FIRST_DELAY: Duration = Duration::from_secs(2);
/// A log that is always busy is scrubbed this many times slower.
const BUSY_SLOWDOWN: u32 = 8;

#[derive(Clone, Copy, Debug)]
pub struct ScrubOptions {
    /// Must not be 0.
    pub bytes_per_second: u64,
    /// The pause between two passes.
    pub interval: Duration,
    /// How often the data directory has been opened. It decides where a pass begins.
    pub start_count: u32,
}

struct Scrub<'a, D: Disk> {
    log: &'a Log<D>,
    options: ScrubOptions,
}

/// Returns only with an error.
pub(super) async fn run<D: Disk>(log: &Log<D>) -> Result<(), Error> {
    let Some(options) = log.options.scrub else {
        return pending().await;
    };
    let scrub = Scrub { log, options };
    log.files.disk.sleep(FIRST_DELAY).await;
    loop {
        for segment in scrub.plan_pass() {
            let result = scrub.check(segment).await;
            // If the segment is gone, an error in reading its file means nothing.
            if log.state.borrow().segments.has(segment) {
                result?;
            }
        }
        log.options.metrics.scrub_passes.add(1);
        log.files.disk.sleep(options.interval).await;
    }
}

impl<D: Disk> Scrub<'_, D> {
    /// All segments, in the order in which to check them.
    fn plan_pass(&self) -> Vec<SegmentId> {
        let segments = &self.log.state.borrow().segments;
        let mut pass: Vec<_> = segments.iter().map(|(slot, _)| segments.id(slot)).collect();
        let first = first_position(self.options.start_count, pass.len());
        pass.rotate_left(first);
        pass
    }

    async fn check(&self, segment: SegmentId) -> Result<(), Error> {
        let log = self.log;
        let (file_bytes, head_end) = {
            let state = log.state.borrow();
            let Some(found) = state.segments.find(segment.slot, segment.number) else {
                return Ok(());
            };
            let is_head = state.segments.head().number == segment.number;
            (found.usage.file_bytes, is_head.then_some(state.head_end))
        };
        let start = log.files.read_start(segment.slot, file_bytes).await?;
        if Start::parse(&start).is_none() {
            report_damaged_frame(log, segment, Corruption::BAD_START);
            return Ok(());
        }
        let index = match head_end {
            Some(end) => self.read_commits(segment, start, end).await?,
            None => load_index(log, segment).await?,
        };
        let Some(index) = index else {
            return Ok(());
        };
        self.pause_after(index.bytes() + 2 * BLOCK_BYTES).await;

        let mut records = LiveRecords::new(log, segment, &index);
        while let Some(batch) = records.read_batch().await? {
            // Reading has checked the bodies. They must not take memory during the pause.
            drop(batch.messages);
            self.pause_after(batch.read_bytes).await;
        }
        Ok(())
    }

    /// Checks the index records of the head segment's commits, which a restart would need since it
    /// has no index yet. `file` is its start frame. If they are damaged, the segment gets sealed
    /// with the index in memory, and its messages are then moved.
    async fn read_commits(
        &self,
        segment: SegmentId,
        mut file: Vec<u8>,
        end: usize,
    ) -> Result<Option<Index>, Error> {
        let start = file.len();
        let step_bytes = (self.log.options.commit_bytes / 2).next_multiple_of(BLOCK_BYTES);
        while file.len() < end {
            if !self.log.state.borrow().segments.has(segment) {
                return Ok(None);
            }
            let range = file.len()..end.min(file.len() + step_bytes);
            file.extend(self.log.files.read(segment.slot, range.clone()).await?);
            self.pause_after(range.len()).await;
        }
        let intact = IntactCommits::read(&file, segment.salt, start);
        if intact.end < end {
            report_damaged_frame(self.log, segment, Corruption::bad_commit(intact.end));
            return Ok(None);
        }
        Ok(Some(intact.index))
    }

    /// Keeps to the rate, and waits longer while consumers or publishers wait for the disk.
    async fn pause_after(&self, bytes: usize) {
        self.log.options.metrics.scrubbed_bytes.add(bytes as u64);
        let pause = Duration::from_secs_f64(bytes as f64 / self.options.bytes_per_second as f64);
        for _ in 0..BUSY_SLOWDOWN {
            self.log.files.disk.sleep(pause).await;
            if !self.log.state.borrow().is_disk_awaited() {
                return;
            }
        }
    }
}

/// Where a pass begins. Successive multiples of the golden ratio spread evenly, however many there
/// are. So a node that never stays up for a whole pass still gets to every segment, with no
/// position to store.
fn first_position(start_count: u32, segment_count: usize) -> usize {
    const GOLDEN_FRACTION: u32 = 0x9e37_79b9;
    let fraction = u64::from(start_count.wrapping_mul(GOLDEN_FRACTION));
    ((fraction * segment_count as u64) >> 32) as usize
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn starts_that_each_check_one_segment_get_to_all() {
        for count in 1..200 {
            let starts = 1000..1000 + 2 * count as u32;
            let firsts: BTreeSet<_> = starts.map(|start| first_position(start, count)).collect();
            assert!(firsts.into_iter().eq(0..count));
        }
    }
}

//! Everything that a log keeps in memory, as plain data. It does no I/O: it records what is wanted,
//! and wakes the driver to do it.

use std::mem;
use std::ops::Range;
use std::task::{Context, Poll, Waker};

use foldhash::HashMap;

use super::compactor::{self, Moves};
use super::damage::Damage;
use super::location::{
    LocatedRun, Location, MessageId, PackedLocation, QueueIndexes, locate, take_runs,
};
use super::progress::{Status, StatusWatcher};
use super::read_scheduler::ReadScheduler;
use super::segments::{EntryBits, Segments};
use super::spare_segments::Spares;
use super::write_buffer::{Durability, WriteBuffer};
use super::{Lsn, Options, TransientRoom};
use crate::base::{QueueId, Seq, SeqMap};
use crate::message::{DeliveryState, Meta};
use crate::storage::Target;

pub(super) struct State {
    pub(super) queues: QueueIndexes,
    pub(super) dropped_queues: Vec<DroppedQueue>,
    pub(super) write_buffer: WriteBuffer,
    /// The delivery states of messages that are in the write buffer, or are being moved. Each is
    /// committed with its message.
    pub(super) buffered_delivery_states: HashMap<MessageId, DeliveryState>,
    pub(super) segments: Segments,
    pub(super) reads: ReadScheduler,
    pub(super) moves: Moves,
    pub(super) spares: Spares,
    pub(super) damage: Damage,
    /// Where the synced commits of the head segment end.
    pub(super) head_end: usize,
    pub(super) options: Options,
    /// The highest LSN that a caller waits for.
    pub(super) requested: Lsn,
    pub(super) synced: Lsn,
    /// Memory is short, so transient messages are spilled until none is left in the write buffer.
    pub(super) spills_all: bool,
    /// The writer could neither grow the head segment nor start a new one for the next message.
    pub(super) lacks_space: bool,
    /// The disk refuses the write that is under way, although its space was allocated.
    pub(super) is_write_refused: bool,
    /// No message has been written for a while.
    pub(super) is_idle: bool,
    /// The store's owner has asked it to close.
    pub(super) is_closing: bool,
    /// The writer has written its last frame.
    pub(super) is_closed: bool,
    /// `None` if the driver has been woken since it was last polled.
    driver: Option<Waker>,
    watcher: StatusWatcher,
}

/// A deleted queue whose messages are still to be released, a slice at a time.
pub(super) struct DroppedQueue {
    pub(super) id: QueueId,
    pub(super) locations: SeqMap<PackedLocation>,
}

/// The part of an appended run that has gone into one chunk.
struct ChunkRun {
    /// How many of the run's messages come before it.
    start: usize,
    location: Location,
}

impl State {
    pub(super) fn new(
        options: Options,
        queues: QueueIndexes,
        segments: Segments,
        spares: Spares,
    ) -> Self {
        Self {
            queues,
            dropped_queues: Vec::new(),
            write_buffer: WriteBuffer::new(options.cache_bytes),
            buffered_delivery_states: HashMap::default(),
            segments,
            reads: ReadScheduler::new(options.cache_bytes),
            moves: Moves::default(),
            spares,
            damage: Damage::default(),
            head_end: 0,
            options,
            requested: Lsn::default(),
            synced: Lsn::default(),
            spills_all: false,
            lacks_space: false,
            is_write_refused: false,
            is_idle: false,
            is_closing: false,
            is_closed: false,
            driver: None,
            watcher: StatusWatcher::default(),
        }
    }

    /// `first_targets` are those of the first message. Each later one has the next sequence number
    /// in each queue.
    #[inline]
    pub(super) fn append<'a>(
        &mut self,
        messages: impl Iterator<Item = (impl AsRef<[&'a [u8]]>, Meta)>,
        first_targets: &[Target],
    ) {
        let is_durable = first_targets.iter().any(|target| target.durable);
        let mut appended_count = 0;
        let mut unindexed: Option<ChunkRun> = None;
        for (parts, meta) in messages {
            let (durability, lsn) = if is_durable {
                (Durability::Durable, self.segments.new_lsn())
            } else {
                (Durability::Transient, Lsn::default())
            };
            let targets = first_targets
                .iter()
                .map(|target| target.after(appended_count));
            let location = self
                .write_buffer
                .push(durability, lsn, parts.as_ref(), meta, targets);
            if let Some(run) = unindexed.take_if(|run| run.location.slot != location.slot) {
                self.index_appended(first_targets, run.start..appended_count, run.location);
            }
            unindexed.get_or_insert(ChunkRun {
                start: appended_count,
                location,
            });
            appended_count += 1;
        }
        if let Some(run) = unindexed {
            self.index_appended(first_targets, run.start..appended_count, run.location);
        }
        if is_durable || self.must_spill() {
            self.wake_driver();
        }
    }

    /// Adds some messages of a run to their queues' indexes. They are in one chunk, from `location`
    /// on.
    #[inline]
    fn index_appended(
        &mut self,
        first_targets: &[Target],
        messages: Range<usize>,
        mut location: Location,
    ) {
        for target in first_targets {
            location.is_durable = target.durable;
            // `get_mut` is quicker than `entry`, and the queue nearly always has an index.
            let index = match self.queues.get_mut(&target.queue) {
                Some(index) => index,
                None => self.queues.entry(target.queue).or_default(),
            };
            let first = target.after(messages.start).seq;
            let replaced_count = index.insert_run(first, messages.len(), location, 1);
            assert!(
                replaced_count == 0,
                "a queue never uses a sequence number twice"
            );
        }
    }

    pub(super) fn read<R>(&mut self, id: MessageId, visit: impl FnOnce(&[u8]) -> R) -> Option<R> {
        let index = self.queues.get_mut(&id.queue)?;
        let location = index.locations.get(id.seq)?.unpack();
        if location.is_buffered {
            return Some(visit(self.write_buffer.body(location)));
        }
        if self.damage.contains(id) {
            return None;
        }
        let result = self.reads.read(id, location, &self.segments, visit);
        if result.is_some()
            && let Some(read_ahead) = index.read_ahead
            && read_ahead.trigger <= id.seq
        {
            let upcoming = index
                .locations
                .iter_from(read_ahead.resume.max(id.seq))
                .map(|(seq, packed)| (seq, packed.unpack()));
            index.read_ahead = self.reads.read_ahead(id.queue, upcoming, &self.segments);
        }
        if self.reads.has_planned_reads() {
            self.wake_driver();
        }
        if result.is_none() {
            self.report_failed_checksums();
        }
        result
    }

    /// Reports the bad bodies that the read scheduler has come across as damage.
    pub(super) fn report_failed_checksums(&mut self) {
        for (id, body) in mem::take(&mut self.reads.bad_bodies) {
            self.report_bad_body(id, body, None);
        }
    }

    /// Whether a consumer or a publisher is waiting for the disk.
    pub(super) fn is_disk_awaited(&self) -> bool {
        self.reads.is_busy() || self.is_sync_awaited() || self.must_spill()
    }

    pub(super) fn is_sync_awaited(&self) -> bool {
        self.requested > self.synced
    }

    pub(super) fn prefetch(&mut self, queue: QueueId, upcoming: impl Iterator<Item = Seq>) {
        if let Some(index) = self.queues.get_mut(&queue) {
            let upcoming =
                upcoming.filter_map(|seq| Some((seq, index.locations.get(seq)?.unpack())));
            index.read_ahead = self.reads.read_ahead(queue, upcoming, &self.segments);
            self.wake_driver();
        }
    }

    pub(super) fn remove(&mut self, id: MessageId) {
        let Some(index) = self.queues.get_mut(&id.queue) else {
            return;
        };
        let Some(packed) = index.locations.remove(id.seq) else {
            return;
        };
        if index.locations.is_empty() {
            self.queues.remove(&id.queue);
        }
        self.release(LocatedRun::of_one(id, packed.unpack()));
    }

    pub(super) fn remove_range(&mut self, queue: QueueId, seqs: Range<Seq>) {
        let Some(index) = self.queues.get_mut(&queue) else {
            return;
        };
        let runs = take_runs(queue, &mut index.locations, seqs);
        if index.locations.is_empty() {
            self.queues.remove(&queue);
        }
        for run in runs {
            self.release(run);
        }
    }

    /// Frees what is kept for messages that have been taken out of their queue's index.
    #[inline]
    pub(super) fn release(&mut self, run: LocatedRun) {
        let location = run.location;
        if location.is_buffered {
            self.write_buffer.remove(location.slot, run.count as usize);
            if !self.buffered_delivery_states.is_empty() {
                for id in run.ids() {
                    self.buffered_delivery_states.remove(&id);
                }
            }
        } else {
            self.segments.remove(run);
            for id in run.ids() {
                self.reads.forget_message(id);
                self.damage.forget_message(id);
            }
        }
        // A transient message that was never spilled is of no concern to the driver.
        if location.is_durable || !location.is_buffered {
            self.wake_driver();
        }
    }

    pub(super) fn set_delivery_state(&mut self, id: MessageId, delivery_state: DeliveryState) {
        let Some(location) = locate(&self.queues, id) else {
            return;
        };
        if !location.is_durable {
            return;
        }
        if location.is_buffered {
            self.buffered_delivery_states.insert(id, delivery_state);
        } else {
            let entry = EntryBits::of_entry(location.entry);
            self.segments
                .save_delivery_state(location.slot, entry, delivery_state);
        }
        self.wake_driver();
    }

    pub(super) fn drop_queue(&mut self, id: QueueId) {
        if let Some(index) = self.queues.remove(&id) {
            self.dropped_queues.push(DroppedQueue {
                id,
                locations: index.locations,
            });
            self.wake_driver();
        }
    }

    /// Asks the writer to sync every change so far, and returns the LSN of the last.
    pub(super) fn request_sync(&mut self) -> Lsn {
        self.requested = self.segments.last_lsn();
        if self.is_sync_awaited() {
            self.wake_driver();
        }
        self.requested
    }

    /// Every durable append and change record up to this LSN is in a commit that has been built, or
    /// no longer needs writing. So it is synced whenever no commit is being written.
    pub(super) fn lsn_taken_into_commits(&self) -> Lsn {
        let oldest_message = self
            .write_buffer
            .oldest(Durability::Durable)
            .map(|message| message.lsn);
        let oldest_change = self.segments.oldest_pending();
        match [oldest_message, oldest_change].into_iter().flatten().min() {
            Some(oldest) => Lsn(oldest.0 - 1),
            None => self.segments.last_lsn(),
        }
    }

    /// Whether transient messages take so much memory that the oldest must be written to disk.
    pub(super) fn must_spill(&self) -> bool {
        let max_bytes = if self.spills_all {
            0
        } else {
            self.options.cache_bytes / 2
        };
        self.write_buffer.bytes(Durability::Transient) > max_bytes
    }

    pub(super) fn is_full(&self) -> bool {
        self.lacks_space || self.is_write_refused || self.spares.is_starved()
    }

    pub(super) fn shrink_cache(&mut self) {
        self.reads.cache.evict_to(0);
        self.write_buffer.free_kept_chunks();
        self.spills_all = true;
        self.wake_driver();
    }

    pub(super) fn trim_cache(&mut self) {
        let max_bytes = self.max_read_cache_bytes();
        self.reads.cache.evict_to(max_bytes);
    }

    /// The memory that the write buffer leaves. The read cache may always keep a quarter, so that
    /// read-ahead works while publishers are ahead of the disk.
    pub(super) fn max_read_cache_bytes(&self) -> usize {
        let cache_bytes = self.options.cache_bytes;
        let left_bytes = cache_bytes.saturating_sub(self.write_buffer.total_bytes());
        left_bytes.max(cache_bytes / 4)
    }

    pub(super) fn wake_driver(&mut self) {
        if let Some(driver) = self.driver.take() {
            driver.wake();
        }
    }

    pub(super) fn set_driver(&mut self, waker: &Waker) {
        if self.driver.is_none() {
            self.driver = Some(waker.clone());
        }
    }

    /// Updates the log's gauges, and wakes the shard if the status has changed.
    pub(super) fn update_metrics(&mut self) {
        let sealed = self.segments.sealed();
        let head = self.segments.head().usage;
        let unused_bytes = self.segments.retiring_bytes() + self.spares.bytes();
        let disk_bytes = sealed.file_bytes + head.file_bytes + unused_bytes;
        let live_bytes = sealed.live_bytes + head.live_bytes;
        let cache_bytes = self.write_buffer.total_bytes() + self.reads.cache.bytes();

        let metrics = &self.options.metrics;
        metrics.disk_bytes.set(disk_bytes as u64);
        metrics.live_bytes.set(live_bytes as u64);
        metrics.cache_bytes.set(cache_bytes as u64);
        metrics
            .unrepaired_messages
            .set(self.damage.message_count() as u64);
        self.refresh_status();
    }

    /// Returns the status, and wakes the shard if it differs from the last one returned.
    ///
    /// Every read of the status must go through here. A caller that sees congestion makes
    /// publishers wait, and so must be woken when it ends, even if the driver never saw it begin.
    pub(super) fn refresh_status(&mut self) -> Status {
        let status = self.status();
        self.watcher.update(status);
        status
    }

    pub(super) fn take_loaded(&mut self, queues: &mut Vec<QueueId>) {
        self.reads.take_loaded(queues);
        self.watcher.clear_loaded();
    }

    pub(super) fn poll_progress(&mut self, context: &mut Context<'_>) -> Poll<()> {
        self.refresh_status();
        self.watcher.poll(context)
    }

    fn status(&self) -> Status {
        let cache_bytes = self.options.cache_bytes;
        let durable_bytes = self.write_buffer.bytes(Durability::Durable);
        let transient_bytes = self.write_buffer.bytes(Durability::Transient);
        let is_full = self.is_full();
        let is_congested = is_full
            || durable_bytes > cache_bytes / 4
            || transient_bytes > cache_bytes / 4 * 3
            || compactor::lags(self);
        let transient_room = if transient_bytes > cache_bytes {
            TransientRoom::Exhausted
        } else if is_congested && transient_bytes > cache_bytes / 2 {
            TransientRoom::Scarce
        } else {
            TransientRoom::Ample
        };
        Status {
            synced: self.synced,
            has_loaded: self.reads.has_loaded(),
            is_congested,
            is_full,
            transient_room,
        }
    }
}

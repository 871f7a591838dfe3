//! The driver's loop that writes commits, one at a time. Whatever arrives during one write goes
//! into the next, so the slower the disk, the larger the commits.
//!
//! Recovery relies on two rules that this module must never break. A commit or its marker is
//! written only when everything before it is synced. A block that holds a synced commit is never
//! written again while its segment lives.

mod space;
mod timer;

use std::mem;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_lite::future::{poll_fn, yield_now};

use self::timer::Timer;
use super::Log;
use super::commit::{self, BuiltCommit, CommitBuilder, PerClass, WriteClass};
use super::files::RETRY_DELAY;
use super::spare_segments::Spare;
use super::state::State;
use super::write_buffer::Durability;
use crate::runtime::AlignedBuf;
use crate::runtime::disk::Disk;
use crate::storage::format::frame::Frame;
use crate::storage::format::segment::{Index, Slot};
use crate::storage::{Error, LogEnd};

/// How long a change that nobody waits for is held back, so that it can share a commit.
const LINGER: Duration = Duration::from_millis(5);
/// A log is idle once a whole period of this length has passed without a commit.
const IDLE_PERIOD: Duration = Duration::from_millis(500);

// The first write to a block also syncs the file system's metadata, which is a large part of the
// time of a small commit. So after a run of small commits, one of them pre-writes zeros to the
// blocks that the next ones will use.
const SMALL_COMMIT_BYTES: usize = 16 << 10;
const SMALL_COMMITS_BEFORE_PREWRITE: u32 = 16;
const PREWRITE_BYTES: usize = (1 << 20) - SMALL_COMMIT_BYTES;

/// The segment that commits go to.
pub(super) struct HeadSegment {
    pub(super) slot: Slot,
    /// Where the next commit goes.
    pub(super) end: usize,
    /// The index records of its commits so far, which will seal it.
    pub(super) index: Index,
}

struct Writer<'a, D: Disk> {
    log: &'a Log<D>,
    head: HeadSegment,
    /// Whether no frame follows the last commit yet.
    needs_commit_marker: bool,
    /// How many commits in a row have been small.
    small_commit_count: u32,
    /// The classes for which no room could be made. They cause no commit until the spares change or
    /// `retry_timer` fires.
    stalled: PerClass<bool>,
    /// The version of the spares when a class last stalled.
    stalled_version: u64,
    /// The version of the spares at the last attempt to seal a damaged head. An attempt needs a
    /// spare, so it is repeated only when there is a new one.
    sealing_version: Option<u64>,
    has_committed_this_period: bool,
    linger_timer: Timer<'a>,
    retry_timer: Timer<'a>,
    idle_timer: Timer<'a>,
}

enum Task {
    Commit,
    /// The head's start or index records are damaged on disk. Sealing it writes a second copy of
    /// them from memory.
    SealDamagedHead,
    BecomeIdle,
    Close,
}

/// How soon the next commit is needed.
#[derive(PartialEq, Eq)]
enum Urgency {
    NothingToWrite,
    CanLinger,
    Now,
}

/// Returns once the log is closed.
pub(super) async fn run<D: Disk>(log: &Log<D>, head: HeadSegment) -> Result<(), Error> {
    let mut writer = Writer::new(log, head);
    // A log that is never written to must still become idle, to give back what it held before.
    if log.state.borrow().segments.sealed().file_bytes > 0 {
        writer.idle_timer.start(&log.files.disk, IDLE_PERIOD);
    }
    loop {
        match poll_fn(|context| writer.poll_task(context)).await {
            Task::Commit => writer.commit().await?,
            Task::SealDamagedHead => {
                writer.try_roll(WriteClass::Moves, 0).await?;
            }
            Task::BecomeIdle => writer.become_idle().await?,
            Task::Close => return writer.close().await,
        }
    }
}

impl<'a, D: Disk> Writer<'a, D> {
    fn new(log: &'a Log<D>, head: HeadSegment) -> Self {
        Self {
            log,
            head,
            needs_commit_marker: false,
            small_commit_count: 0,
            stalled: PerClass::default(),
            stalled_version: 0,
            sealing_version: None,
            has_committed_this_period: false,
            linger_timer: Timer::default(),
            retry_timer: Timer::default(),
            idle_timer: Timer::default(),
        }
    }

    fn poll_task(&mut self, context: &mut Context<'_>) -> Poll<Task> {
        let log = self.log;
        let disk = &log.files.disk;
        let state = &mut *log.state.borrow_mut();
        // No commit is in flight. So a change that no longer waits for one is either synced, or was
        // removed before it had to be written.
        state.synced = state.lsn_taken_into_commits();
        if !state.must_spill() {
            state.spills_all = false;
        }
        if state.is_closing {
            return Poll::Ready(Task::Close);
        }

        let spares_version = state.spares.version();
        let is_head_damaged = state.damage.slots_to_rewrite().contains(&self.head.slot);
        if is_head_damaged && self.sealing_version != Some(spares_version) {
            self.sealing_version = Some(spares_version);
            return Poll::Ready(Task::SealDamagedHead);
        }

        if self.is_stalled() {
            self.retry_timer.start(disk, RETRY_DELAY);
            if self.retry_timer.poll(context).is_ready() || self.stalled_version != spares_version {
                self.stalled = PerClass::default();
                return Poll::Ready(Task::Commit);
            }
        }

        match self.urgency(state) {
            Urgency::Now => return Poll::Ready(Task::Commit),
            Urgency::CanLinger => self.linger_timer.start(disk, LINGER),
            Urgency::NothingToWrite => {}
        }
        if self.linger_timer.poll(context).is_ready() {
            return Poll::Ready(Task::Commit);
        }

        // On a full disk no commit may come to start the timer, and becoming idle can free space.
        if state.spares.is_starved() {
            self.idle_timer.start(disk, IDLE_PERIOD);
        }
        while self.idle_timer.poll(context).is_ready() {
            if !mem::take(&mut self.has_committed_this_period) {
                return Poll::Ready(Task::BecomeIdle);
            }
            self.idle_timer.start(disk, IDLE_PERIOD);
        }
        Poll::Pending
    }

    fn is_stalled(&self) -> bool {
        WriteClass::ALL.iter().any(|&class| self.stalled[class])
    }

    fn urgency(&self, state: &State) -> Urgency {
        let can_write = |class: WriteClass| !self.stalled[class];
        let buffer = &state.write_buffer;
        let pending_count = state.segments.pending_count();
        let is_awaited = state.is_sync_awaited() || state.is_closing;

        let has_messages =
            can_write(WriteClass::Messages) && buffer.oldest(Durability::Durable).is_some();
        let messages_fill_commit = buffer.bytes(Durability::Durable) >= state.options.commit_bytes;
        let messages_are_due = has_messages && (is_awaited || messages_fill_commit);

        let has_changes = can_write(WriteClass::Changes) && pending_count > 0;
        let changes_fill_commit = pending_count >= commit::MAX_ITEMS;
        let frees_a_file = state.segments.retiring_bytes() > 0;
        let changes_are_due = has_changes && (is_awaited || changes_fill_commit || frees_a_file);

        // Neither spilling nor moving is needed for a clean stop.
        let spill_is_due =
            !state.is_closing && can_write(WriteClass::Messages) && state.must_spill();
        let has_moves = state.moves.is_due() || !state.damage.replacements.is_empty();
        let moves_are_due = !state.is_closing && can_write(WriteClass::Moves) && has_moves;

        if messages_are_due || changes_are_due || spill_is_due || moves_are_due {
            Urgency::Now
        } else if has_messages || has_changes {
            Urgency::CanLinger
        } else {
            Urgency::NothingToWrite
        }
    }

    /// Writes one commit of what fits, and then makes room for what did not.
    async fn commit(&mut self) -> Result<(), Error> {
        let commit = self.build_commit();
        match &commit.frame {
            Some(frame) => self.write_commit(frame).await?,
            // With no write to wait for, this loop could otherwise keep the shard from running.
            None => yield_now().await,
        }
        self.log.update(|state| apply_synced_commit(state, &commit));

        for class in WriteClass::ALL {
            if let Some(item_bytes) = commit.shortages[class]
                && !self.stalled[class]
            {
                // Read first, so that a spare which arrives during the attempt ends the stall.
                let spares_version = self.spares_version();
                if !self.try_make_room(class, item_bytes).await? {
                    self.stall(class, spares_version);
                }
            }
        }
        // A huge message must not stay in the head, where compaction cannot reach it.
        if self.head.end >= self.log.options.segment_bytes {
            self.try_roll(WriteClass::Messages, 0).await?;
        }
        Ok(())
    }

    fn build_commit(&mut self) -> BuiltCommit {
        let state = &mut *self.log.state.borrow_mut();
        state.reads.cache.drop_consumed_commits(&state.segments);
        let room_bytes = PerClass::from_fn(|class| self.room_bytes(state, class));
        CommitBuilder::new(state, &self.head, room_bytes).build(state, &mut self.head.index)
    }

    async fn write_commit(&mut self, frame: &AlignedBuf) -> Result<(), Error> {
        let slot = self.head.slot;
        let offset = self.head.end;
        let end = offset + frame.len();
        self.small_commit_count = if frame.len() <= SMALL_COMMIT_BYTES {
            self.small_commit_count.saturating_add(1)
        } else {
            0
        };
        let prewrite_end = self.prewrite_end(end);
        match prewrite_end {
            Some(prewrite_end) => {
                let zeros = vec![0; prewrite_end - end];
                self.write(slot, offset, &[frame, &zeros[..]].concat())
                    .await?;
            }
            None => self.write_blocks(slot, offset, frame).await?,
        }

        self.head.end = end;
        self.needs_commit_marker = true;
        self.has_committed_this_period = true;
        self.idle_timer.start(&self.log.files.disk, IDLE_PERIOD);

        let state = &mut *self.log.state.borrow_mut();
        state.head_end = end;
        let segment = state.segments.get_mut(slot);
        segment.prewritten_bytes = segment.prewritten_bytes.max(prewrite_end.unwrap_or(end));
        self.log
            .options
            .metrics
            .end
            .set(LogEnd::new(segment.number, end));
        Ok(())
    }

    /// How far to pre-write zeros along with the commit that ends at `commit_end`, if at all.
    fn prewrite_end(&self, commit_end: usize) -> Option<usize> {
        let state = self.log.state.borrow();
        let head = state.segments.head();
        let is_worthwhile = commit_end > head.prewritten_bytes
            && self.small_commit_count > SMALL_COMMITS_BEFORE_PREWRITE;
        is_worthwhile.then(|| head.usage.file_bytes.min(commit_end + PREWRITE_BYTES))
    }

    async fn write(&self, slot: Slot, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        self.write_blocks(slot, offset, &bytes.into()).await
    }

    /// Writes and syncs. A file system that copies on write can refuse space that it has allocated.
    /// Then this deletes spares and tries again, until it succeeds or the log closes.
    async fn write_blocks(
        &self,
        slot: Slot,
        offset: usize,
        blocks: &AlignedBuf,
    ) -> Result<(), Error> {
        loop {
            let result = self.log.files.write_blocks(slot, offset, blocks).await;
            let is_refused = matches!(result, Err(Error::Full { .. }));
            if !is_refused || self.log.state.borrow().is_closing {
                self.log.state.borrow_mut().is_write_refused = false;
                return result;
            }
            self.log.update(|state| {
                state.is_write_refused = true;
                state.spares.free_one();
            });
            self.log.files.disk.sleep(RETRY_DELAY).await;
        }
    }

    fn stall(&mut self, class: WriteClass, spares_version: u64) {
        self.stalled[class] = true;
        self.stalled_version = spares_version;
        if class == WriteClass::Moves && self.log.state.borrow().is_full() {
            self.log.update(|state| state.moves.refuse());
        }
    }

    fn spares_version(&self) -> u64 {
        self.log.state.borrow().spares.version()
    }

    /// Writes a commit marker, which proves to recovery that the last commit was complete, and
    /// gives back the space that a burst left behind.
    async fn become_idle(&mut self) -> Result<(), Error> {
        self.write_commit_marker().await?;
        self.log.update(|state| {
            state.is_idle = true;
            state.write_buffer.free_kept_chunks();
        });
        self.replace_oversized_head().await
    }

    /// Lets recovery tell damage to the last commit from a torn write.
    async fn write_commit_marker(&mut self) -> Result<(), Error> {
        if mem::take(&mut self.needs_commit_marker) {
            let salt = self.log.state.borrow().segments.head().salt;
            let marker = Frame::commit_marker(salt, self.head.end);
            self.write(self.head.slot, self.head.end, &marker).await?;
        }
        Ok(())
    }

    /// Commits everything durable that there is room for. Messages that are left were never
    /// confirmed, so dropping them breaks no promise. Changes that are left are an error, because
    /// acknowledged messages will come back.
    async fn close(mut self) -> Result<(), Error> {
        self.flush().await?;
        self.write_commit_marker().await?;
        self.log.update(|state| {
            state.synced = state.lsn_taken_into_commits();
            state.is_closed = true;
        });

        let state = self.log.state.borrow();
        if state.write_buffer.oldest(Durability::Durable).is_some() {
            let log = self.log.files.disk.path("");
            tracing::warn!(
                log = %log.display(),
                "the disk is full: dropped messages that were never confirmed"
            );
        }
        if state.segments.pending_count() > 0 {
            return Err(Error::Full {
                path: self.log.files.path(self.head.slot),
            });
        }
        Ok(())
    }

    /// Commits until nothing is left, or until there is no room and no spare is on its way.
    async fn flush(&mut self) -> Result<(), Error> {
        loop {
            let version = self.spares_version();
            self.stalled = PerClass::default();
            while self.urgency(&self.log.state.borrow()) != Urgency::NothingToWrite {
                self.commit().await?;
            }
            if !self.is_stalled() {
                return Ok(());
            }
            self.log
                .wait_until(|state| {
                    state.spares.version() != version || !state.spares.expects_more()
                })
                .await;
            if self.spares_version() == version {
                return Ok(());
            }
        }
    }
}

fn apply_synced_commit(state: &mut State, commit: &BuiltCommit) {
    state.synced = commit.lsn;
    if let Some(cached) = commit.cached.clone() {
        let max_bytes = state.max_read_cache_bytes();
        state.reads.cache.unpin(cached, max_bytes);
    }
    if commit.has_messages {
        state.is_idle = false;
    }
    if commit.shortages[WriteClass::Messages].is_none() {
        state.lacks_space = false;
    }
    for &slot in &commit.retired {
        let segment = state.segments.forget(slot);
        state.reads.cache.forget_segment(segment.number);
        state.damage.forget_segment(slot);
        state.spares.put(Spare {
            slot,
            file_bytes: segment.usage.file_bytes,
            prewritten_bytes: segment.prewritten_bytes,
        });
    }
    state.trim_cache();
}

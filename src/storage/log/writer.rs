//! The driver's loop that writes commits, one at a time, and finds the room for them.
//!
//! A frame is written only when all before it is synced, and a block that holds a synced commit is never written again.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_lite::future::{poll_fn, yield_now};

use super::Log;
use super::commit::{self, Builder, WRITE_CLASSES, WriteClass};
use super::files::RETRY_DELAY;
use super::spare_segments::{self, Spare};
use super::state::State;
use super::write_buffer::Lane;
use crate::runtime::AlignedBuf;
use crate::runtime::disk::Disk;
use crate::storage::format::frame::{BLOCK_BYTES, Frame, HEADER_BYTES, Kind};
use crate::storage::format::segment::{Index, Slot, Start};
use crate::storage::{Error, LogEnd};

/// How long a change that nobody waits for may wait for company.
const LINGER: Duration = Duration::from_millis(5);
/// A log is quiet once a whole such period has passed without a commit.
const QUIET_PERIOD: Duration = Duration::from_millis(500);
/// The padding of a commit and of the index, a mark and a seal.
const OVERHEAD_BYTES: usize = 4 * BLOCK_BYTES + 2 * HEADER_BYTES;
/// The first write to a block also syncs the file system's records. After a run of small commits, one carries zeros
/// for the blocks of those to come.
const SMALL_COMMIT_BYTES: usize = 16 << 10;
const SMALL_COMMIT_RUN: u32 = 16;
const WARMING_BYTES: usize = (1 << 20) - SMALL_COMMIT_BYTES;

/// The segment that commits go to.
pub(crate) struct Head {
    pub(crate) slot: Slot,
    pub(crate) end: usize,
    pub(crate) index: Index,
}

struct Writer<'a, D: Disk> {
    log: &'a Log<D>,
    head: Head,
    is_marked: bool,
    small_commits: u32,
    /// The cargoes that found no room, and the spares' version at the time.
    stalled: [bool; 3],
    stalled_version: u64,
    has_just_committed: bool,
    /// The spares' version when a damaged head was last to be sealed. Without a spare that fails.
    sealing_version: Option<u64>,
    linger: Timer<'a>,
    retry: Timer<'a>,
    quiet: Timer<'a>,
}

enum Event {
    Commit,
    /// The head's start or notes are damaged on disk, and only its index can take their place.
    SealDamagedHead,
    Quiet,
    Close,
}

#[derive(PartialEq, Eq)]
enum Backlog {
    Empty,
    CanWait,
    Due,
}

pub(crate) async fn run<D: Disk>(log: &Log<D>, head: Head) -> Result<(), Error> {
    let mut writer = Writer {
        log,
        head,
        is_marked: true,
        small_commits: 0,
        stalled: [false; 3],
        stalled_version: 0,
        has_just_committed: false,
        sealing_version: None,
        linger: Timer::default(),
        retry: Timer::default(),
        quiet: Timer::default(),
    };
    if log.state.borrow().segments.sealed().file_bytes > 0 {
        writer.quiet.start(&log.files.disk, QUIET_PERIOD);
    }
    loop {
        match poll_fn(|cx| writer.poll_event(cx)).await {
            Event::Commit => writer.commit().await?,
            Event::SealDamagedHead => _ = writer.roll(WriteClass::Moves, 0).await?,
            Event::Quiet => writer.rest().await?,
            Event::Close => return writer.close().await,
        }
    }
}

impl<D: Disk> Writer<'_, D> {
    fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<Event> {
        let (state, disk) = (&mut *self.log.state.borrow_mut(), &self.log.files.disk);
        // No commit is in flight, so what has left the queue for one is either synced or no longer needed.
        state.synced = state.committed();
        state.spills_all &= state.must_spill();
        if state.is_closing {
            return Poll::Ready(Event::Close);
        }
        let version = state.spares.version();
        if state.damage.slots_to_rewrite().contains(&self.head.slot)
            && self.sealing_version.replace(version) != Some(version)
        {
            return Poll::Ready(Event::SealDamagedHead);
        }
        if self.stalled.contains(&true) {
            self.retry.start(disk, RETRY_DELAY);
            if self.retry.has_rung(cx) || self.stalled_version != state.spares.version() {
                self.stalled = [false; 3];
                return Poll::Ready(Event::Commit);
            }
        }
        match self.backlog(state) {
            Backlog::Due => return Poll::Ready(Event::Commit),
            Backlog::CanWait => self.linger.start(disk, LINGER),
            Backlog::Empty => {}
        }
        if self.linger.has_rung(cx) {
            return Poll::Ready(Event::Commit);
        }
        if state.spares.is_starved() {
            self.quiet.start(disk, QUIET_PERIOD);
        }
        while self.quiet.has_rung(cx) {
            if !std::mem::take(&mut self.has_just_committed) {
                return Poll::Ready(Event::Quiet);
            }
            self.quiet.start(disk, QUIET_PERIOD);
        }
        Poll::Pending
    }

    fn backlog(&self, state: &State) -> Backlog {
        let [messages, moves, changes] = self.stalled.map(|stalled| !stalled);
        let has_durable = messages && state.write_buffer.oldest(Lane::Durable).is_some();
        let has_changes = changes && state.segments.pending_count() > 0;
        let is_awaited = state.asked > state.synced || state.is_closing;
        let is_large = state.write_buffer.bytes(Lane::Durable) >= state.options.commit_bytes;
        let is_many = state.segments.pending_count() >= commit::MAX_ITEMS;
        let has_moves = state.moves.is_due() || !state.damage.replacements.is_empty();
        if has_durable && (is_awaited || is_large)
            || has_changes && (is_awaited || is_many || state.segments.retiring_bytes() > 0)
            || !state.is_closing && (messages && state.must_spill() || moves && has_moves)
        {
            Backlog::Due
        } else if has_durable || has_changes {
            Backlog::CanWait
        } else {
            Backlog::Empty
        }
    }

    async fn commit(&mut self) -> Result<(), Error> {
        let commit = {
            let state = &mut *self.log.state.borrow_mut();
            let room = WRITE_CLASSES.map(|class| self.room(state, class));
            Builder::new(state, self.head.slot, self.head.end, room)
                .build(state, &mut self.head.index)
        };
        match &commit.frame {
            Some(frame) => self.write_commit(frame).await?,
            None => yield_now().await,
        }
        self.log.change(|state| {
            state.synced = commit.lsn;
            state.is_idle &= !commit.has_messages;
            state.lacks_space &= commit.shortages[WriteClass::Messages as usize].is_some();
            for slot in commit.retired {
                let segment = state.segments.forget(slot);
                state.reads.cache.forget_segment(segment.number);
                state.damage.forget_segment(slot);
                state.spares.put(Spare {
                    slot,
                    file_bytes: segment.usage.file_bytes,
                    warm_bytes: segment.warm_bytes,
                });
            }
            state.trim_cache();
        });
        for (class, shortage) in WRITE_CLASSES.into_iter().zip(commit.shortages) {
            if let Some(item_bytes) = shortage.filter(|_| !self.stalled[class as usize]) {
                let version = self.log.state.borrow().spares.version();
                if !self.make_room(class, item_bytes).await? {
                    self.stall(class, version);
                }
            }
        }
        // A huge message must not stay in the head, where compaction cannot reach it.
        if self.head.end >= self.log.options.segment_bytes {
            self.roll(WriteClass::Messages, 0).await?;
        }
        Ok(())
    }

    async fn write_commit(&mut self, frame: &AlignedBuf) -> Result<(), Error> {
        let (offset, end) = (self.head.end, self.head.end + frame.len());
        self.small_commits = if frame.len() <= SMALL_COMMIT_BYTES {
            self.small_commits.saturating_add(1)
        } else {
            0
        };
        let (number, warm_bytes, file_bytes) = {
            let state = self.log.state.borrow();
            let head = state.segments.head();
            (head.number, head.warm_bytes, head.usage.file_bytes)
        };
        let mut warm_end = end;
        if end > warm_bytes && self.small_commits > SMALL_COMMIT_RUN {
            warm_end = file_bytes.min(end + WARMING_BYTES);
            self.write(
                self.head.slot,
                offset,
                &[frame, &vec![0; warm_end - end][..]].concat(),
            )
            .await?;
        } else {
            self.write_blocks(self.head.slot, offset, frame).await?;
        }
        (self.head.end, self.is_marked, self.has_just_committed) = (end, false, true);
        self.quiet.start(&self.log.files.disk, QUIET_PERIOD);
        let state = &mut *self.log.state.borrow_mut();
        state.head_end = end;
        self.log.options.metrics.end.set(LogEnd::new(number, end));
        state.segments.get_mut(self.head.slot).warm_bytes = warm_bytes.max(warm_end);
        if frame.len() > state.options.cache_bytes / 4 {
            state.reads.cache.drop_extent((number, offset));
        } else {
            state.reads.cache.unpin((number, offset));
        }
        Ok(())
    }

    async fn write(&self, slot: Slot, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        self.write_blocks(slot, offset, &bytes.into()).await
    }

    /// Space that has been claimed can still be refused, by a file system that copies on write.
    async fn write_blocks(
        &self,
        slot: Slot,
        offset: usize,
        blocks: &AlignedBuf,
    ) -> Result<(), Error> {
        loop {
            match self.log.files.write_blocks(slot, offset, blocks).await {
                Err(Error::Full { .. }) if !self.log.state.borrow().is_closing => {}
                result => {
                    self.log.state.borrow_mut().is_write_refused = false;
                    return result;
                }
            }
            self.log.change(|state| {
                state.is_write_refused = true;
                state.spares.free_one();
            });
            self.log.files.disk.sleep(RETRY_DELAY).await;
        }
    }

    /// How large a commit with this cargo may be.
    fn room(&self, state: &State, class: WriteClass) -> usize {
        let file_bytes = state.segments.head().usage.file_bytes;
        let room = file_bytes.saturating_sub(self.used_bytes() + OVERHEAD_BYTES);
        let frees_a_file = state.segments.retiring_bytes() > 0;
        match (class, state.spares.count()) {
            (WriteClass::Messages, count) if count < kept_spares(class) => 0,
            (WriteClass::Changes, _) if frees_a_file => room,
            // With no spare left, the end of the head is kept for the commit that retires a segment.
            (WriteClass::Changes, 0) if state.is_closing => room.saturating_sub(file_bytes / 8),
            (_, 0) => room.saturating_sub(file_bytes / 4),
            _ => room,
        }
    }

    fn used_bytes(&self) -> usize {
        self.head.end + self.head.index.bytes()
    }

    /// Returns whether another commit is worth trying.
    async fn make_room(&mut self, class: WriteClass, item_bytes: usize) -> Result<bool, Error> {
        let segment_bytes = self.log.options.segment_bytes;
        let (room, takes_item) = {
            let state = self.log.state.borrow();
            if class == WriteClass::Messages && state.spares.count() < kept_spares(class) {
                return Ok(false);
            }
            let takes_bodies =
                commit::takes_bodies(&state.segments, self.head.end + HEADER_BYTES, segment_bytes);
            (
                self.room(&state, class),
                takes_bodies || class == WriteClass::Changes,
            )
        };
        if takes_item && room >= item_bytes {
            return Ok(true);
        }
        if !takes_item || self.used_bytes() + OVERHEAD_BYTES >= segment_bytes / 8 * 7 {
            return self.roll(class, 0).await;
        }
        if self.grow(item_bytes - room).await?
            || self
                .roll(class, BLOCK_BYTES + item_bytes + OVERHEAD_BYTES)
                .await?
        {
            return Ok(true);
        }
        self.log.state.borrow_mut().lacks_space |= class == WriteClass::Messages;
        Ok(false)
    }

    fn stall(&mut self, class: WriteClass, spares_version: u64) {
        self.stalled[class as usize] = true;
        self.stalled_version = spares_version;
        if class == WriteClass::Moves && self.log.state.borrow().is_full() {
            self.log.change(|state| state.moves.refuse());
        }
    }

    async fn grow(&mut self, missing_bytes: usize) -> Result<bool, Error> {
        let (options, slot) = (&self.log.options, self.head.slot);
        let file_bytes = self.log.state.borrow().segments.head().usage.file_bytes;
        let least = file_bytes + missing_bytes.next_multiple_of(options.min_file_bytes);
        let doubled = options.segment_bytes.min(2 * file_bytes);
        for grown in (doubled > least)
            .then_some(doubled)
            .into_iter()
            .chain([least])
        {
            if self.log.files.resize(slot, file_bytes, grown).await? {
                self.log
                    .state
                    .borrow_mut()
                    .segments
                    .get_mut(slot)
                    .usage
                    .file_bytes = grown;
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Goes on in a spare file of at least `min_bytes`, if this cargo may have one.
    async fn roll(&mut self, class: WriteClass, min_bytes: usize) -> Result<bool, Error> {
        let spare = {
            let state = &mut *self.log.state.borrow_mut();
            // A head with nothing live becomes a spare itself at once.
            let count = state.spares.count() + usize::from(state.segments.head().live_entries == 0);
            (count > kept_spares(class))
                .then(|| state.spares.take_largest(min_bytes))
                .flatten()
        };
        let Some(spare) = spare else { return Ok(false) };
        self.begin_segment(spare).await.map(|()| true)
    }

    /// The new segment starts before the old is sealed, so a sealed segment always has a successor.
    async fn begin_segment(&mut self, spare: Spare) -> Result<(), Error> {
        let (start, (seal_offset, seal)) = self.log.change(|state| {
            let (old, in_use) = (
                state.segments.head(),
                state.segments.iter().map(|(slot, _)| slot),
            );
            let start = Start::new(old.number + 1, self.head.end, in_use);
            (
                start,
                self.head.index.to_frames(
                    old.salt,
                    old.number,
                    self.head.end,
                    old.usage.file_bytes,
                ),
            )
        });
        self.write(spare.slot, 0, &start.to_frame()).await?;
        self.write(self.head.slot, seal_offset, &seal).await?;
        let new = Head {
            slot: spare.slot,
            end: start.frame_bytes(),
            index: Index::default(),
        };
        let old = std::mem::replace(&mut self.head, new);
        self.is_marked = true;
        self.sealing_version = None;
        self.log.change(|state| {
            state.head_end = start.frame_bytes();
            state
                .segments
                .begin(spare.slot, start.number, start.salt, spare.file_bytes);
            state.segments.get_mut(spare.slot).warm_bytes = spare.warm_bytes;
            state.segments.seal(old.slot, old.index.entries.len());
        });
        Ok(())
    }

    /// Vouches for the last commit, and gives back the space that a burst left behind.
    async fn rest(&mut self) -> Result<(), Error> {
        self.mark().await?;
        let small_spare = self.log.change(|state| {
            state.is_idle = true;
            state.write_buffer.free_kept_chunks();
            let (head, usage) = (state.segments.head(), state.segments.head().usage);
            let is_wasteful = usage.file_bytes > spare_segments::max_idle_bytes(state)
                && usage.live_bytes < usage.file_bytes / 8;
            (is_wasteful
                && (head.live_entries == 0
                    || state.spares.count() >= kept_spares(WriteClass::Messages)))
            .then(|| {
                state
                    .spares
                    .take_smallest()
                    .map(|spare| (spare, spare_segments::wanted_spare_bytes(state)))
            })
            .flatten()
        });
        let Some((spare, wanted_bytes)) = small_spare else {
            return Ok(());
        };
        let spare =
            spare_segments::resize(&self.log.files, spare, spare.file_bytes.min(wanted_bytes))
                .await?;
        self.begin_segment(spare).await
    }

    async fn mark(&mut self) -> Result<(), Error> {
        if !std::mem::replace(&mut self.is_marked, true) {
            let salt = self.log.state.borrow().segments.head().salt;
            let mark = Frame::plain(Kind::CommitMarker, salt, self.head.end as u64, &[]);
            self.write(self.head.slot, self.head.end, &mark).await?;
        }
        Ok(())
    }

    async fn close(mut self) -> Result<(), Error> {
        loop {
            let version = self.log.state.borrow().spares.version();
            self.stalled = [false; 3];
            while self.backlog(&self.log.state.borrow()) != Backlog::Empty {
                self.commit().await?;
            }
            if !self.stalled.contains(&true) {
                break;
            }
            let may_go_on = |state: &mut State| match state.spares.version() == version {
                true => (!state.spares.expects_more()).then_some(false),
                false => Some(true),
            };
            if !self.log.until(may_go_on).await {
                break;
            }
        }
        self.mark().await?;
        self.log.change(|state| {
            (state.synced, state.is_closed) = (state.committed(), true);
            if state.write_buffer.oldest(Lane::Durable).is_some() {
                let log = self.log.files.disk.path("");
                tracing::warn!(log = %log.display(), "the disk is full: dropped messages that were never confirmed");
            }
            match state.segments.pending_count() {
                0 => Ok(()),
                _ => Err(Error::Full { path: self.log.files.path(self.head.slot) }),
            }
        })
    }
}

/// How many spare files a cargo must leave for those that free space.
fn kept_spares(class: WriteClass) -> usize {
    match class {
        WriteClass::Messages => spare_segments::WANTED_SPARES - 1,
        WriteClass::Moves => 1,
        WriteClass::Changes => 0,
    }
}

/// A timer that outlives many commits, so that none of them pays for setting one.
#[derive(Default)]
struct Timer<'a>(Option<Pin<Box<dyn Future<Output = ()> + 'a>>>);

impl<'a> Timer<'a> {
    /// Does nothing if the timer is running.
    fn start(&mut self, disk: &'a impl Disk, duration: Duration) {
        self.0.get_or_insert_with(|| Box::pin(disk.sleep(duration)));
    }

    fn has_rung(&mut self, cx: &mut Context<'_>) -> bool {
        self.0
            .take_if(|sleep| sleep.as_mut().poll(cx).is_ready())
            .is_some()
    }
}

//! Spare segment files, and the driver's loop that keeps a few of them ready so that no commit
//! waits for a file to be created.
//!
//! The spares are also the log's reserve. On a full disk, tombstones and compaction are written to
//! them until space is free again.

use std::mem;

use futures_lite::future;

use super::Log;
use super::files::{Files, RETRY_DELAY};
use super::state::State;
use crate::runtime::disk::Disk;
use crate::storage::Error;
use crate::storage::format::segment::{MAX_SLOTS, Slot};

pub(super) const WANTED_SPARES: usize = 3;
/// A busy log keeps up to this many retired files, which are quicker to write than new ones.
const MAX_SPARES: usize = 5;

#[derive(Clone, Copy)]
pub(super) struct Spare {
    pub(super) slot: Slot,
    pub(super) file_bytes: usize,
    /// See [`Segment::prewritten_bytes`](super::segments::Segment::prewritten_bytes).
    pub(super) prewritten_bytes: usize,
}

#[derive(Default)]
pub(super) struct Spares {
    smallest_first: Vec<Spare>,
    /// The size of the spare that has been taken out to be resized. It still counts as a spare.
    resizing_bytes: Option<usize>,
    /// The slots below `slot_count` that have no file.
    vacant_slots: Vec<Slot>,
    /// No slot from this one on has a file.
    slot_count: Slot,
    version: u64,
    /// The disk refused a new spare, and there have been too few ever since.
    was_refused: bool,
    /// The disk refused to enlarge a spare, and none has been added since.
    cannot_grow: bool,
    must_free_one: bool,
}

enum Task {
    Create { file_bytes: usize },
    Resize { spare: Spare, file_bytes: usize },
    Remove(Spare),
    Stop,
}

impl Spare {
    /// A file of which nothing is known to have been written.
    pub(super) fn new(slot: Slot, file_bytes: usize) -> Self {
        Self {
            slot,
            file_bytes,
            prewritten_bytes: 0,
        }
    }
}

impl Spares {
    /// Starts with no spares. `used_slots` are those of all the log's files, sorted.
    pub(super) fn new(used_slots: &[Slot]) -> Self {
        let slot_count = used_slots.last().map_or(0, |last| last + 1);
        let vacant_slots = (0..slot_count)
            .rev()
            .filter(|slot| used_slots.binary_search(slot).is_err())
            .collect();
        Self {
            vacant_slots,
            slot_count,
            ..Self::default()
        }
    }

    pub(super) fn count(&self) -> usize {
        self.smallest_first.len() + usize::from(self.resizing_bytes.is_some())
    }

    pub(super) fn bytes(&self) -> usize {
        let ready_bytes: usize = self
            .smallest_first
            .iter()
            .map(|spare| spare.file_bytes)
            .sum();
        ready_bytes + self.resizing_bytes.unwrap_or(0)
    }

    /// Rises each time a spare is added, so that a loop can wait for a new one.
    pub(super) fn version(&self) -> u64 {
        self.version
    }

    /// Whether there are too few spares because the disk is full.
    pub(super) fn is_starved(&self) -> bool {
        self.was_refused && self.count() < WANTED_SPARES
    }

    /// Whether a spare is about to be added.
    pub(super) fn expects_more(&self) -> bool {
        let will_create = self.count() < WANTED_SPARES && !self.was_refused;
        will_create || self.resizing_bytes.is_some()
    }

    pub(super) fn put(&mut self, spare: Spare) {
        let position = self
            .smallest_first
            .partition_point(|other| other.file_bytes <= spare.file_bytes);
        self.smallest_first.insert(position, spare);
        self.version += 1;
        self.cannot_grow = false;
        if self.count() >= WANTED_SPARES {
            self.was_refused = false;
        }
    }

    /// Takes the largest spare, if it has at least `min_bytes`.
    pub(super) fn take_largest(&mut self, min_bytes: usize) -> Option<Spare> {
        self.smallest_first
            .pop_if(|spare| spare.file_bytes >= min_bytes)
    }

    pub(super) fn take_smallest(&mut self) -> Option<Spare> {
        if self.smallest_first.is_empty() {
            return None;
        }
        Some(self.smallest_first.remove(0))
    }

    /// Has a spare deleted, to give its space to a write that the disk refused.
    pub(super) fn free_one(&mut self) {
        self.must_free_one = true;
    }

    /// Takes the smallest of the [`WANTED_SPARES`] largest spares, if it is below `wanted_bytes`.
    fn take_undersized(&mut self, wanted_bytes: usize) -> Option<Spare> {
        let position = self.smallest_first.len().checked_sub(WANTED_SPARES)?;
        if self.smallest_first[position].file_bytes >= wanted_bytes {
            return None;
        }
        Some(self.smallest_first.remove(position))
    }

    fn begin_resize(&mut self, spare: Spare, file_bytes: usize) -> Task {
        self.resizing_bytes = Some(spare.file_bytes);
        Task::Resize { spare, file_bytes }
    }

    /// Returns `None` if the log has as many files as the format allows.
    fn take_vacant_slot(&mut self) -> Option<Slot> {
        if let Some(slot) = self.vacant_slots.pop() {
            return Some(slot);
        }
        if self.slot_count >= MAX_SLOTS {
            return None;
        }
        let slot = self.slot_count;
        self.slot_count += 1;
        Some(slot)
    }
}

/// A quarter of the log. So the reserve grows with the log, until one spare can take all that is
/// live in any segment.
pub(super) fn wanted_spare_bytes(state: &State) -> usize {
    let min_bytes = state.options.min_file_bytes;
    let quarter_bytes = state.segments.sealed().file_bytes / 4;
    (quarter_bytes / min_bytes * min_bytes).clamp(min_bytes, state.options.segment_bytes)
}

/// While the log is idle or the disk is full, a nearly empty file that is larger than this is
/// shrunk.
pub(super) fn max_idle_bytes(state: &State) -> usize {
    let factor = if state.spares.is_starved() { 1 } else { 2 };
    (factor * wanted_spare_bytes(state)).min(state.options.segment_bytes)
}

/// Returns once the log is closed.
pub(super) async fn run<D: Disk>(log: &Log<D>) -> Result<(), Error> {
    loop {
        match log.wait_for(take_next_task).await {
            Task::Create { file_bytes } => {
                if !try_create(log, file_bytes).await? {
                    wait_after_refusal(log).await;
                }
            }
            Task::Resize { spare, file_bytes } => {
                let resized = resize(&log.files, spare, file_bytes).await?;
                log.update(|state| {
                    state.spares.resizing_bytes = None;
                    state.spares.put(resized);
                    state.spares.cannot_grow = resized.file_bytes != file_bytes;
                });
            }
            Task::Remove(spare) => {
                log.files.remove(spare.slot).await?;
                log.update(|state| state.spares.vacant_slots.push(spare.slot));
            }
            Task::Stop => return Ok(()),
        }
    }
}

/// Returns the spare unchanged if the disk has no space.
pub(super) async fn resize<D: Disk>(
    files: &Files<D>,
    spare: Spare,
    file_bytes: usize,
) -> Result<Spare, Error> {
    if file_bytes == spare.file_bytes {
        return Ok(spare);
    }
    let is_resized = files
        .try_resize(spare.slot, spare.file_bytes, file_bytes)
        .await?;
    if !is_resized {
        return Ok(spare);
    }
    Ok(Spare {
        slot: spare.slot,
        file_bytes,
        prewritten_bytes: spare.prewritten_bytes.min(file_bytes),
    })
}

/// Tasks that free space come first, since the others may need that space.
fn take_next_task(state: &mut State) -> Option<Task> {
    if state.is_closed {
        return Some(Task::Stop);
    }
    let wanted_bytes = wanted_spare_bytes(state);
    let saves_space = state.is_idle || state.is_full();
    let max_count = if saves_space {
        WANTED_SPARES
    } else {
        MAX_SPARES
    };
    let max_bytes = if saves_space {
        max_idle_bytes(state)
    } else {
        state.options.segment_bytes
    };
    let spares = &mut state.spares;

    if spares.count() > max_count {
        return spares.take_smallest().map(Task::Remove);
    }
    if mem::take(&mut spares.must_free_one)
        && let Some(spare) = spares.take_smallest()
    {
        return Some(Task::Remove(spare));
    }
    if let Some(oversized) = spares.take_largest(max_bytes + 1) {
        let file_bytes = if saves_space { wanted_bytes } else { max_bytes };
        return Some(spares.begin_resize(oversized, file_bytes));
    }
    if spares.count() < WANTED_SPARES {
        return Some(Task::Create {
            file_bytes: wanted_bytes,
        });
    }
    if spares.cannot_grow {
        return None;
    }
    let undersized = spares.take_undersized(wanted_bytes)?;
    Some(spares.begin_resize(undersized, wanted_bytes))
}

/// Creates a spare of `wanted_bytes`, or failing that of the least size. Returns whether it did.
async fn try_create<D: Disk>(log: &Log<D>, wanted_bytes: usize) -> Result<bool, Error> {
    let Some(slot) = log.state.borrow_mut().spares.take_vacant_slot() else {
        return Ok(false);
    };
    let min_bytes = log.options.min_file_bytes;
    let file_bytes = if wanted_bytes > min_bytes && log.files.try_create(slot, wanted_bytes).await?
    {
        wanted_bytes
    } else if log.files.try_create(slot, min_bytes).await? {
        min_bytes
    } else {
        log.state.borrow_mut().spares.vacant_slots.push(slot);
        return Ok(false);
    };
    log.update(|state| state.spares.put(Spare::new(slot, file_bytes)));
    Ok(true)
}

/// Records that the disk is full, and waits until another attempt is worthwhile.
async fn wait_after_refusal<D: Disk>(log: &Log<D>) {
    let version = log.update(|state| {
        state.spares.was_refused = true;
        state.spares.version
    });
    let changed = log.wait_until(|state| state.is_closed || state.spares.version != version);
    future::or(changed, log.files.disk.sleep(RETRY_DELAY)).await;
}

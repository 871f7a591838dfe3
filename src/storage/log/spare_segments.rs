//! Spare files, and the driver's loop that keeps a few of them ready, off the path of commits.
//!
//! They are also the reserve: on a full disk, acks and compaction are written to them until space is free again.

use futures_lite::future;

use super::Log;
use super::files::{Files, RETRY_DELAY};
use super::state::State;
use crate::runtime::disk::Disk;
use crate::storage::Error;
use crate::storage::format::segment::{MAX_SLOTS, Slot};

pub(crate) const WANTED_SPARES: usize = 3;
const MAX_SPARES: usize = 5;

#[derive(Clone, Copy)]
pub(crate) struct Spare {
    pub(crate) slot: Slot,
    pub(crate) file_bytes: usize,
    pub(crate) warm_bytes: usize,
}

#[derive(Default)]
pub(crate) struct Spares {
    smallest_first: Vec<Spare>,
    /// The size of the spare that the keeper is resizing.
    resizing: Option<usize>,
    /// Slots that have no file. So have all from `slot_count` on.
    vacant: Vec<Slot>,
    slot_count: Slot,
    version: u64,
    /// The disk refused the last new spare.
    was_refused: bool,
    /// The disk refused to enlarge a spare, and none has come or gone since.
    cannot_grow: bool,
    owes_one: bool,
}

enum SpareTask {
    Create {
        slot: Option<Slot>,
        file_bytes: usize,
    },
    Resize {
        spare: Spare,
        file_bytes: usize,
    },
    Remove(Spare),
    Stop,
}

impl Spares {
    /// `slots` are those of all files, in order.
    pub(crate) fn new(slots: &[Slot]) -> Self {
        let slot_count = slots.last().map_or(0, |last| last + 1);
        let vacant = (0..slot_count)
            .rev()
            .filter(|slot| slots.binary_search(slot).is_err())
            .collect();
        Self {
            vacant,
            slot_count,
            ..Self::default()
        }
    }

    pub(crate) fn count(&self) -> usize {
        self.smallest_first.len() + usize::from(self.resizing.is_some())
    }

    pub(crate) fn bytes(&self) -> usize {
        self.smallest_first
            .iter()
            .map(|spare| spare.file_bytes)
            .chain(self.resizing)
            .sum()
    }

    /// Rises whenever there is a spare that was not there before.
    pub(crate) fn version(&self) -> u64 {
        self.version
    }

    pub(crate) fn is_starved(&self) -> bool {
        self.was_refused && self.count() < WANTED_SPARES
    }

    /// Whether the keeper is about to bring a spare.
    pub(crate) fn expects_more(&self) -> bool {
        self.resizing.is_some() || self.count() < WANTED_SPARES && !self.was_refused
    }

    pub(crate) fn put(&mut self, spare: Spare) {
        let place = self
            .smallest_first
            .partition_point(|other| other.file_bytes <= spare.file_bytes);
        self.smallest_first.insert(place, spare);
        self.version += 1;
        self.cannot_grow = false;
        self.was_refused &= self.count() < WANTED_SPARES;
    }

    pub(crate) fn take_largest(&mut self, min_bytes: usize) -> Option<Spare> {
        self.smallest_first
            .pop_if(|spare| spare.file_bytes >= min_bytes)
    }

    pub(crate) fn take_smallest(&mut self) -> Option<Spare> {
        (!self.smallest_first.is_empty()).then(|| self.smallest_first.remove(0))
    }

    /// Has a spare deleted, to give its space to a write that the disk refused.
    pub(crate) fn free_one(&mut self) {
        self.owes_one = true;
    }

    fn vacant_slot(&mut self) -> Option<Slot> {
        self.vacant.pop().or_else(|| {
            (self.slot_count < MAX_SLOTS).then(|| {
                self.slot_count += 1;
                self.slot_count - 1
            })
        })
    }
}

/// The reserve grows with the log, until one spare can take all that is live in any segment.
pub(crate) fn wanted_spare_bytes(state: &State) -> usize {
    let (min_bytes, max_bytes) = (state.options.min_file_bytes, state.options.segment_bytes);
    (state.segments.sealed().file_bytes / 4 / min_bytes * min_bytes).clamp(min_bytes, max_bytes)
}

/// The largest that a file with little in it stays while the log is idle or the disk is full.
pub(crate) fn max_idle_bytes(state: &State) -> usize {
    let leeway = if state.spares.is_starved() { 1 } else { 2 };
    state
        .options
        .segment_bytes
        .min(leeway * wanted_spare_bytes(state))
}

pub(crate) async fn run<D: Disk>(log: &Log<D>) -> Result<(), Error> {
    loop {
        match log.until(next_task).await {
            SpareTask::Create { slot, file_bytes } => create(log, slot, file_bytes).await?,
            SpareTask::Resize { spare, file_bytes } => {
                let resized = resize(&log.files, spare, file_bytes).await?;
                log.change(|state| {
                    state.spares.resizing = None;
                    state.spares.put(resized);
                    state.spares.cannot_grow = resized.file_bytes != file_bytes;
                });
            }
            SpareTask::Remove(spare) => {
                log.files.remove(spare.slot).await?;
                log.change(|state| state.spares.vacant.push(spare.slot));
            }
            SpareTask::Stop => return Ok(()),
        }
    }
}

/// Leaves the spare as it is if there is no space.
pub(crate) async fn resize<D: Disk>(
    files: &Files<D>,
    spare: Spare,
    file_bytes: usize,
) -> Result<Spare, Error> {
    let is_resized = file_bytes != spare.file_bytes
        && files
            .resize(spare.slot, spare.file_bytes, file_bytes)
            .await?;
    Ok(if is_resized {
        Spare {
            file_bytes,
            warm_bytes: spare.warm_bytes.min(file_bytes),
            ..spare
        }
    } else {
        spare
    })
}

fn next_task(state: &mut State) -> Option<SpareTask> {
    if state.is_closed {
        return Some(SpareTask::Stop);
    }
    let (wanted_bytes, segment_bytes) = (wanted_spare_bytes(state), state.options.segment_bytes);
    let is_thrifty = state.is_idle || state.is_full();
    let (max_bytes, trimmed_bytes) = if is_thrifty {
        (max_idle_bytes(state), wanted_bytes)
    } else {
        (segment_bytes, segment_bytes)
    };
    let spares = &mut state.spares;
    let max_count = if is_thrifty {
        WANTED_SPARES
    } else {
        MAX_SPARES
    };
    if spares.count() > max_count || std::mem::take(&mut spares.owes_one) && spares.count() > 0 {
        return spares.take_smallest().map(SpareTask::Remove);
    }
    // Growing comes last and shrinking first, as the one may need the space that the other frees.
    let task = if let Some(spare) = spares.take_largest(max_bytes + 1) {
        (spare, trimmed_bytes)
    } else if spares.count() < WANTED_SPARES {
        return Some(SpareTask::Create {
            slot: spares.vacant_slot(),
            file_bytes: wanted_bytes,
        });
    } else if !spares.cannot_grow
        && spares.smallest_first[spares.count() - WANTED_SPARES].file_bytes < wanted_bytes
    {
        (
            spares.smallest_first.remove(spares.count() - WANTED_SPARES),
            wanted_bytes,
        )
    } else {
        return None;
    };
    spares.resizing = Some(task.0.file_bytes);
    Some(SpareTask::Resize {
        spare: task.0,
        file_bytes: task.1,
    })
}

async fn create<D: Disk>(
    log: &Log<D>,
    slot: Option<Slot>,
    wanted_bytes: usize,
) -> Result<(), Error> {
    let min_bytes = log.options.min_file_bytes;
    if let Some(slot) = slot {
        for file_bytes in (wanted_bytes > min_bytes)
            .then_some(wanted_bytes)
            .into_iter()
            .chain([min_bytes])
        {
            if log.files.create(slot, file_bytes).await? {
                log.change(|state| {
                    state.spares.put(Spare {
                        slot,
                        file_bytes,
                        warm_bytes: 0,
                    })
                });
                return Ok(());
            }
        }
    }
    let version = log.change(|state| {
        state.spares.vacant.extend(slot);
        state.spares.was_refused = true;
        state.spares.version
    });
    let news =
        log.until(|state| (state.is_closed || state.spares.version != version).then_some(()));
    future::or(news, log.files.disk.sleep(RETRY_DELAY)).await;
    Ok(())
}

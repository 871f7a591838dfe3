//! Opens a log: finds its segments, reads their indexes, and tells a torn tail from damage.
//!
//! Recovering an existing log needs no new disk space, and writes nothing until the log's whole
//! state is known. It refuses to open the log only if damage has made that state unknowable.

mod directory;
mod in_order;
mod replay;

use std::collections::HashMap;

use self::directory::Directory;
use self::in_order::InOrder;
use self::replay::{DuplicateMessage, Replay, Replayed};
use super::files::Files;
use super::segments::SegmentId;
use super::set_aside::SetAsideFiles;
use super::state::State;
use super::{DriverState, Options, Recovered};
use crate::base::QueueId;
use crate::runtime::disk::Disk;
use crate::storage::Error;
use crate::storage::format::Corruption;
use crate::storage::format::index_records::Malformed;
use crate::storage::format::segment::{Index, Slot};

pub(super) struct RecoveredLog {
    pub(super) state: State,
    pub(super) driver_state: DriverState,
    pub(super) queues: HashMap<QueueId, Recovered>,
}

/// A segment that the log needs.
#[derive(Clone, Copy)]
struct StoredSegment {
    id: SegmentId,
    file_bytes: usize,
}

pub(super) async fn recover<D: Disk>(
    files: &Files<D>,
    options: &Options,
    is_live: impl Fn(QueueId) -> bool,
) -> Result<RecoveredLog, Error> {
    // The newest segment is the head, and its start lists the others.
    let mut directory = Directory::read(files).await?;
    let newest = match directory.newest_start() {
        Some(newest) => newest,
        None => directory.create_first_segment(options).await?,
    };
    let head = directory.read_head(&newest).await?;
    let stored = directory.list_needed(&newest.start, &head).await?;
    // Only the head and the segment before it can have had a write in flight.
    let last_written: Vec<Slot> = stored
        .iter()
        .filter(|segment| segment.id.number + 1 >= newest.start.number)
        .map(|segment| segment.id.slot)
        .collect();
    let slots_in_use: Vec<Slot> = stored.iter().map(|segment| segment.id.slot).collect();

    let Replayed {
        indexes,
        segments,
        queues,
    } = replay(
        files,
        &mut directory,
        &stored,
        &head.index,
        options,
        is_live,
    )
    .await?;

    // The state is known, so the files may now be changed.
    directory.make_durable(&last_written).await?;
    let spares = directory.collect_spares(&slots_in_use, options).await?;

    let mut state = State::new(options.clone(), indexes, segments, spares);
    state.head_end = head.end;
    directory.report_damage(&mut state, &slots_in_use);
    let set_aside = SetAsideFiles::new(directory.listing(), options.metrics.clone());
    Ok(RecoveredLog {
        state,
        driver_state: DriverState { head, set_aside },
        queues,
    })
}

/// `stored` is in the order of the segments' numbers, so the head is last.
///
/// No entry can be applied before all changes are. Only as many indexes are kept until then as take
/// the place of the empty cache, and the others are read twice.
async fn replay<D: Disk>(
    files: &Files<D>,
    directory: &mut Directory<'_, D>,
    stored: &[StoredSegment],
    head_index: &Index,
    options: &Options,
    is_live: impl Fn(QueueId) -> bool,
) -> Result<Replayed, Error> {
    let malformed = |slot| move |Malformed| files.damaged(slot, Corruption::MALFORMED_INDEX);
    let read_index = async |&segment: &StoredSegment| {
        let StoredSegment { id, file_bytes } = segment;
        (
            segment,
            files.read_index(id.slot, id.salt, file_bytes).await,
        )
    };
    let (head, sealed) = stored.split_last().expect("a log has a head");
    let head = head.id.slot;
    let mut replay = Replay::new(stored, options.sizes_bytes, is_live);

    let mut kept_entries = Vec::new();
    let mut entries_bytes = 0;
    let mut reads = InOrder::new(sealed.iter().map(&read_index));
    while let Some((segment, read)) = reads.next().await {
        let index = directory.index_or_other_copy(segment, read?).await?;
        let slot = segment.id.slot;
        let applied = replay.apply_changes(slot, &index.changes);
        applied.map_err(malformed(slot))?;
        entries_bytes += index.entries.len();
        if entries_bytes <= options.cache_bytes / 2 {
            kept_entries.push((slot, index.entries));
        }
    }
    let applied = replay.apply_changes(head, &head_index.changes);
    applied.map_err(malformed(head))?;

    let mut reads = InOrder::new(sealed[kept_entries.len()..].iter().map(&read_index));
    for (slot, entries) in kept_entries {
        let applied = replay.apply_entries(slot, &entries);
        applied.map_err(malformed(slot))?;
    }
    while let Some((segment, read)) = reads.next().await {
        let index = directory.index_or_other_copy(segment, read?).await?;
        let slot = segment.id.slot;
        let applied = replay.apply_entries(slot, &index.entries);
        applied.map_err(malformed(slot))?;
    }
    let applied = replay.apply_entries(head, &head_index.entries);
    applied.map_err(malformed(head))?;

    let duplicate = |DuplicateMessage { slot }| malformed(slot)(Malformed);
    replay.finish().map_err(duplicate)
}

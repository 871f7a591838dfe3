//! Opens a log: finds its segments, reads their indexes, and tells a torn tail from damage.
//!
//! Recovering an existing log needs no new disk space, and writes nothing until the log's whole
//! state is known. It refuses to open the log only if damage has made that state unknowable.

mod directory;
mod replay;

use std::collections::HashMap;

use self::directory::Directory;
use self::replay::{Replayed, replay};
use super::files::Files;
use super::set_aside::SetAsideFiles;
use super::state::State;
use super::{DriverState, Options, Recovered};
use crate::base::QueueId;
use crate::runtime::disk::Disk;
use crate::storage::Error;
use crate::storage::format::Corruption;
use crate::storage::format::segment::{Index, Slot};

pub(super) struct RecoveredLog {
    pub(super) state: State,
    pub(super) driver_state: DriverState,
    pub(super) queues: HashMap<QueueId, Recovered>,
}

/// A segment that the log needs, as read from the disk.
struct StoredSegment {
    slot: Slot,
    number: u64,
    salt: u64,
    file_bytes: usize,
    index: Index,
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
    let mut stored = directory.read_sealed(&newest.start, &head).await?;
    stored.push(directory.describe_head(&newest.start, &head));
    // Only the head and the segment before it can have had a write in flight.
    let last_written: Vec<Slot> = stored
        .iter()
        .filter(|segment| segment.number + 1 >= newest.start.number)
        .map(|segment| segment.slot)
        .collect();
    let slots_in_use: Vec<Slot> = stored.iter().map(|segment| segment.slot).collect();

    let Replayed {
        indexes,
        segments,
        queues,
    } = replay(stored, is_live)
        .map_err(|malformed| files.damaged(malformed.slot, Corruption::MALFORMED_INDEX))?;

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

//! The driver's loop that loads the body sizes of segments from which they have been evicted, one
//! segment at a time.
//!
//! It takes them from the segment's index. If both copies of that are damaged, it finds them from
//! the bodies' checksums, so that evicting sizes never costs a message that is whole.

use std::collections::VecDeque;

use foldhash::HashMap;

use super::Log;
use super::live_records::load_index;
use super::location::MessageId;
use super::segments::{BodyTable, Entries, SegmentId};
use super::state::State;
use crate::runtime::disk::Disk;
use crate::storage::Error;
use crate::storage::format::Corruption;
use crate::storage::format::frame::whole_blocks;
use crate::storage::format::index_records::{Malformed, RunReader};
use crate::storage::format::segment::Index;

/// The segments whose sizes a read or a read-ahead needs.
#[derive(Default)]
pub(super) struct WantedSizes {
    oldest_first: VecDeque<SegmentId>,
    /// By segment number.
    misses: HashMap<u64, Vec<MessageId>>,
}

impl WantedSizes {
    pub(super) fn add(&mut self, segment: SegmentId, miss: Option<MessageId>) {
        let misses = self.misses.entry(segment.number).or_insert_with(|| {
            self.oldest_first.push_back(segment);
            Vec::new()
        });
        misses.extend(miss);
    }

    #[inline]
    pub(super) fn first(&self) -> Option<SegmentId> {
        self.oldest_first.front().copied()
    }

    /// Returns the misses that have waited for the segment's sizes.
    pub(super) fn remove(&mut self, segment: SegmentId) -> Vec<MessageId> {
        self.oldest_first
            .retain(|other| other.number != segment.number);
        self.misses.remove(&segment.number).unwrap_or_default()
    }
}

/// Returns only with an error.
pub(super) async fn run<D: Disk>(log: &Log<D>) -> Result<(), Error> {
    loop {
        let segment = log.wait_for(|state| choose_segment(state)).await;
        let result = load(log, segment).await;
        let state = &mut *log.state.borrow_mut();
        // If the segment is gone, its file may have been recycled under the reads, and an error
        // means nothing.
        if state.segments.has(segment)
            && let Some(bodies) = result?
        {
            state.segments.restore_sizes(segment.slot, bodies);
            // Without an index, the sizes are too slow to find again.
            if !state.damage.is_unmovable(segment.slot) {
                state.segments.mark_sizes_evictable(segment.slot);
            }
        }
        state
            .reads
            .finish_sizes(segment, &state.queues, &state.segments);
        state.report_failed_checksums();
        state.wake_driver();
    }
}

/// Reads go first, since consumers wait for them.
fn choose_segment(state: &State) -> Option<SegmentId> {
    let wanted = state.reads.wanted_sizes.first();
    wanted.or_else(|| state.segments.first_overcounted())
}

/// Returns `None` if the segment is gone, or has its sizes.
async fn load<D: Disk>(log: &Log<D>, segment: SegmentId) -> Result<Option<BodyTable>, Error> {
    if !log.state.borrow().segments.lacks_sizes(segment) {
        return Ok(None);
    }
    let Some(index) = load_index(log, segment).await? else {
        return find_by_checksums(log, segment).await;
    };
    let malformed = |Malformed| log.files.damaged(segment.slot, Corruption::MALFORMED_INDEX);
    read_table(&index).map(Some).map_err(malformed)
}

fn read_table(index: &Index) -> Result<BodyTable, Malformed> {
    let mut entries = Entries::default();
    let mut reader = RunReader::new(&index.entries);
    while let Some(run) = reader.next_run()? {
        entries.add(&run);
    }
    Ok(entries.bodies)
}

/// Returns `None` if the segment is gone.
async fn find_by_checksums<D: Disk>(
    log: &Log<D>,
    segment: SegmentId,
) -> Result<Option<BodyTable>, Error> {
    let SegmentId { slot, number, salt } = segment;
    let (mut table, spans) = match log.state.borrow().segments.find(slot, number) {
        Some(found) => found.entries.bodies.without_sizes(),
        None => return Ok(None),
    };
    for span in spans {
        let blocks = whole_blocks(span.range.clone());
        let bytes = log.files.read(slot, blocks.clone()).await?;
        if !log.state.borrow().segments.has(segment) {
            return Ok(None);
        }
        let bytes = &bytes[span.range.start - blocks.start..][..span.range.len()];
        table.find_sizes(&span, salt, bytes);
    }
    Ok(Some(table))
}

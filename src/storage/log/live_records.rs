//! Reads the live messages of one segment, for the compactor and the scrub, and reports the damage
//! that it meets.
//!
//! The segment may be retired during any wait, and its file recycled. An error means something only
//! if [`Segments::has`](super::segments::Segments::has) still finds the segment afterwards.

use std::ops::Range;

use futures_lite::future::yield_now;
use smallvec::SmallVec;

use super::Log;
use super::compactor::{Move, SLICE_MESSAGES};
use super::location::StoredBody;
use super::read_scheduler::MAX_GAP_BYTES;
use super::segments::SegmentId;
use crate::message::Meta;
use crate::runtime::disk::Disk;
use crate::storage::format::frame::{self, CHECKSUM_BYTES, whole_blocks};
use crate::storage::format::index_records::EntryReader;
use crate::storage::format::segment::{self, Index, IntactCommits};
use crate::storage::format::{Corruption, correction};
use crate::storage::{Error, Target};

pub(super) struct LiveRecords<'a, D: Disk> {
    log: &'a Log<D>,
    segment: SegmentId,
    entries: EntryReader<'a>,
    /// The record that did not fit into the last batch.
    next: Option<LiveRecord>,
    /// How many records have been looked at, live or not.
    visited_count: usize,
}

/// A body that has live entries.
struct LiveRecord {
    range: Range<usize>,
    meta: Meta,
    /// Each target with the number of its entry.
    entries: SmallVec<[(u32, Target); 1]>,
}

/// Neighbouring messages that were read from the disk at once.
pub(super) struct Batch {
    /// Those that pass their checksums. The others have been reported as damage.
    pub(super) messages: Vec<Move>,
    pub(super) read_bytes: usize,
}

impl<'a, D: Disk> LiveRecords<'a, D> {
    pub(super) fn new(log: &'a Log<D>, segment: SegmentId, index: &'a Index) -> Self {
        Self {
            log,
            segment,
            entries: EntryReader::new(&index.entries),
            next: None,
            visited_count: 0,
        }
    }

    /// Returns `None` at the end, or once nothing in the segment is live.
    pub(super) async fn read_batch(&mut self) -> Result<Option<Batch>, Error> {
        let records = self.plan_batch().await?;
        let (Some(first), Some(last)) = (records.first(), records.last()) else {
            return Ok(None);
        };
        let range = whole_blocks(first.range.start..last.range.end);
        let SegmentId { slot, salt, .. } = self.segment;
        let bytes = self.log.files.read(slot, range.clone()).await?;

        let state = &mut *self.log.state.borrow_mut();
        if !state.segments.has(self.segment) {
            return Ok(None);
        }
        let mut messages = Vec::new();
        for record in records {
            let offset = record.range.start;
            let stored = &bytes[offset - range.start..][..record.range.len()];
            if let Some(body) = frame::verify_body(salt, offset as u64, stored) {
                messages.push(Move {
                    body: body.to_vec(),
                    meta: record.meta,
                    targets: record.entries.iter().map(|&(_, target)| target).collect(),
                });
                continue;
            }
            for (entry, target) in record.entries {
                let body = StoredBody {
                    slot,
                    entry,
                    offset,
                    bytes: stored.len() - CHECKSUM_BYTES,
                };
                state.report_bad_body(target.into(), body, Some(record.meta));
            }
        }
        Ok(Some(Batch {
            messages,
            read_bytes: range.len(),
        }))
    }

    async fn plan_batch(&mut self) -> Result<Vec<LiveRecord>, Error> {
        let mut batch = Vec::from_iter(self.next.take());
        while let Some(record) = self.next_live_record().await? {
            if let (Some(first), Some(last)) = (batch.first(), batch.last()) {
                let start = record.range.start;
                let leaves_gap = start > last.range.end + MAX_GAP_BYTES;
                let is_too_long = start > first.range.start + self.log.options.commit_bytes / 2;
                if leaves_gap || is_too_long || batch.len() >= SLICE_MESSAGES {
                    self.next = Some(record);
                    break;
                }
            }
            batch.push(record);
        }
        Ok(batch)
    }

    async fn next_live_record(&mut self) -> Result<Option<LiveRecord>, Error> {
        let SegmentId { slot, number, .. } = self.segment;
        let log = self.log;
        loop {
            self.visited_count += 1;
            if self.visited_count.is_multiple_of(SLICE_MESSAGES) {
                yield_now().await;
            }
            let state = log.state.borrow();
            let segment = state.segments.find(slot, number);
            let Some(segment) = segment.filter(|segment| segment.live_entries > 0) else {
                return Ok(None);
            };
            let malformed = |_| log.files.damaged(slot, Corruption::MALFORMED_INDEX);
            let Some(message) = self.entries.next_message().map_err(malformed)? else {
                return Ok(None);
            };
            let entries: SmallVec<_> = message
                .entries()
                .filter(|&(entry, _)| !segment.tombstones.is_dead(entry))
                .collect();
            if !entries.is_empty() {
                return Ok(Some(LiveRecord {
                    range: message.record(),
                    meta: message.meta,
                    entries,
                }));
            }
        }
    }
}

/// The index of a sealed segment. If it is damaged, it is rebuilt from the commits. `None` means
/// that those are damaged too, or that the segment is gone.
pub(super) async fn load_index<D: Disk>(
    log: &Log<D>,
    segment: SegmentId,
) -> Result<Option<Index>, Error> {
    let SegmentId { slot, number, salt } = segment;
    let file_bytes = match log.state.borrow().segments.find(slot, number) {
        Some(found) => found.usage.file_bytes,
        None => return Ok(None),
    };
    let corruption = match log.files.read_index(slot, salt, file_bytes).await? {
        Ok(index) => return Ok(Some(index)),
        Err(corruption) => corruption,
    };
    let mut file = log.files.read(slot, 0..file_bytes).await?;
    let index = Index::search(&file, salt).unwrap_or_else(|| {
        let start = segment::commits_start(&file);
        correction::correct_commits(&mut file, salt, start);
        IntactCommits::read(&file, salt, start).index
    });

    if !log.state.borrow().segments.has(segment) {
        return Ok(None);
    }
    report_damaged_frame(log, segment, corruption);
    let state = &mut *log.state.borrow_mut();
    let entry_count = state.segments.get(slot).entries.count();
    if index.entry_count() == Some(entry_count) {
        return Ok(Some(index));
    }
    if state.damage.mark_unmovable(slot) {
        let file = log.files.path(slot);
        tracing::error!(
            file = %file.display(),
            "both copies of a segment's index are damaged. Its messages are still served, but \
             until they are consumed, a restart needs `lepus repair`"
        );
    }
    Ok(None)
}

/// Reports damage to something other than a body, and has the segment's messages moved.
pub(super) fn report_damaged_frame<D: Disk>(
    log: &Log<D>,
    segment: SegmentId,
    corruption: Corruption,
) {
    if !log.state.borrow().segments.has(segment) {
        return;
    }
    let is_first_report = log.update(|state| state.damage.mark_for_rewrite(segment.slot));
    if is_first_report {
        log.files.log_damaged_frame(segment.slot, corruption);
    }
}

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
use super::read_scheduler::{MAX_GAP_BYTES, blocks};
use super::segments::SegmentId;
use crate::message::Meta;
use crate::runtime::disk::Disk;
use crate::storage::format::notes::EntryReader;
use crate::storage::format::segment::{self, Index};
use crate::storage::format::{correction, frame};
use crate::storage::{Error, Target};

pub(crate) struct LiveRecords<'a, D: Disk> {
    log: &'a Log<D>,
    segment: SegmentId,
    entries: EntryReader<'a>,
    /// The record that did not fit into the last run.
    next: Option<Record>,
    seen_count: usize,
}

struct Record {
    range: Range<usize>,
    meta: Meta,
    targets: SmallVec<[Target; 1]>,
}

/// Neighbouring messages that were read at once.
pub(crate) struct Run {
    /// Those that are whole.
    pub(crate) messages: Vec<Move>,
    pub(crate) read_bytes: usize,
}

impl<'a, D: Disk> LiveRecords<'a, D> {
    pub(crate) fn new(log: &'a Log<D>, segment: SegmentId, index: &'a Index) -> Self {
        Self {
            log,
            segment,
            entries: EntryReader::new(&index.entries),
            next: None,
            seen_count: 0,
        }
    }

    /// Returns `None` at the end, or once nothing in the segment is live.
    pub(crate) async fn read_run(&mut self) -> Result<Option<Run>, Error> {
        let records = self.plan_run().await?;
        let (Some(first), Some(last)) = (records.first(), records.last()) else {
            return Ok(None);
        };
        let range = blocks(first.range.start..last.range.end);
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
                    targets: record.targets,
                });
                continue;
            }
            for Target { queue, seq, .. } in record.targets {
                state.report_bad_body((queue, seq), slot, offset, Some(record.meta));
            }
        }
        Ok(Some(Run {
            messages,
            read_bytes: range.len(),
        }))
    }

    async fn plan_run(&mut self) -> Result<Vec<Record>, Error> {
        let mut run = Vec::from_iter(self.next.take());
        while let Some(record) = self.next_live_record().await? {
            if let (Some(first), Some(last)) = (run.first(), run.last()) {
                let start = record.range.start;
                let is_far = start > last.range.end + MAX_GAP_BYTES;
                let is_long = start > first.range.start + self.log.options.commit_bytes / 2;
                if is_far || is_long || run.len() >= SLICE_MESSAGES {
                    self.next = Some(record);
                    break;
                }
            }
            run.push(record);
        }
        Ok(run)
    }

    async fn next_live_record(&mut self) -> Result<Option<Record>, Error> {
        let SegmentId { slot, number, .. } = self.segment;
        let log = self.log;
        loop {
            self.seen_count += 1;
            if self.seen_count.is_multiple_of(SLICE_MESSAGES) {
                yield_now().await;
            }
            let state = log.state.borrow();
            let segment = state.segments.find(slot, number);
            let Some(segment) = segment.filter(|segment| segment.live_entries > 0) else {
                return Ok(None);
            };
            let malformed = |_| log.files.damaged(slot, 0, "the index is malformed");
            let Some(message) = self.entries.next_message().map_err(malformed)? else {
                return Ok(None);
            };
            let targets: SmallVec<_> = message
                .entries()
                .filter(|&(entry, _)| !segment.tombstones.is_dead(entry))
                .map(|(_, target)| target)
                .collect();
            if !targets.is_empty() {
                return Ok(Some(Record {
                    range: message.record(),
                    meta: message.meta,
                    targets,
                }));
            }
        }
    }
}

/// The index of a sealed segment. A damaged one is rebuilt from the commits, and `None` means that
/// those are damaged too, or that the segment is gone.
pub(crate) async fn load_index<D: Disk>(
    log: &Log<D>,
    segment: SegmentId,
) -> Result<Option<Index>, Error> {
    let SegmentId { slot, salt, .. } = segment;
    let file_bytes = match log.state.borrow().segments.find(slot, segment.number) {
        Some(found) => found.usage.file_bytes,
        None => return Ok(None),
    };
    let (offset, what) = match log.files.read_index(slot, salt, file_bytes).await {
        Err(Error::Damaged { offset, what, .. }) => (offset as usize, what),
        result => return result.map(Some),
    };
    let mut file = log.files.read(slot, 0..file_bytes).await?;
    let index = Index::search(&file, salt).unwrap_or_else(|| {
        let start = segment::commits_start(&file);
        correction::correct_commits(&mut file, salt, start);
        Index::of_commits(&file, salt, start).0
    });

    if !log.state.borrow().segments.has(segment) {
        return Ok(None);
    }
    report_damaged_frame(log, segment, offset, what);
    let state = &mut *log.state.borrow_mut();
    if index.entry_count() == Some(state.segments.get(slot).tombstones.entry_count()) {
        return Ok(Some(index));
    }
    if state.damage.give_up_moving(slot) {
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
pub(crate) fn report_damaged_frame<D: Disk>(
    log: &Log<D>,
    segment: SegmentId,
    offset: usize,
    what: &'static str,
) {
    let is_news =
        log.change(|state| state.segments.has(segment) && state.damage.rewrite(segment.slot));
    if is_news {
        log.files.log_damaged_frame(segment.slot, offset, what);
    }
}

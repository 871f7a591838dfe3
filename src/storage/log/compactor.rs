//! The driver's loops that reclaim disk space. One *moves* the live messages out of sparse
//! segments, so that those can be retired. The other sweeps away the messages of dropped queues.
//!
//! The compactor only reads. It hands what it has read to the writer, which checks again which
//! messages are still live.

use std::collections::VecDeque;
use std::mem;
use std::time::Duration;

use futures_lite::future::yield_now;
use smallvec::SmallVec;

use super::Log;
use super::live_records::{LiveRecords, load_index};
use super::location::take_runs;
use super::segments::{SegmentId, Usage};
use super::state::State;
use crate::base::Seq;
use crate::message::Meta;
use crate::runtime::disk::Disk;
use crate::storage::{Error, Target};

/// How many messages either loop handles before it lets the shard run.
pub(super) const SLICE_MESSAGES: usize = 2048;
/// Compaction starts when the sealed segments take 1.5 times their live bytes, and this many
/// segments more.
const SLACK_SEGMENTS: usize = 3;
/// Publishers wait when the sealed segments take 1.75 times their live bytes, and this many
/// segments more.
const MAX_SLACK_SEGMENTS: usize = 6;
/// The pause after the writer had no room for the moves.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_millis(500);

/// Messages that have been read from the segment that is being compacted, and wait for a commit.
#[derive(Default)]
pub(super) struct Moves {
    queue: VecDeque<Move>,
    bytes: usize,
    /// Whether the compactor waits for the writer to take them all.
    is_awaited: bool,
    was_refused: bool,
}

/// A message to be written again, in place of its earlier copy.
pub(super) struct Move {
    pub(super) body: Vec<u8>,
    pub(super) meta: Meta,
    pub(super) targets: SmallVec<[Target; 1]>,
}

impl Moves {
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether they call for a commit of their own. Otherwise they only join one.
    pub(super) fn is_due(&self) -> bool {
        self.is_awaited && !self.queue.is_empty()
    }

    pub(super) fn pop(&mut self) -> Option<Move> {
        let message = self.queue.pop_front()?;
        self.bytes -= message.bytes();
        Some(message)
    }

    /// Takes back the last one popped, for which the commit had no room.
    pub(super) fn put_back(&mut self, message: Move) {
        self.bytes += message.bytes();
        self.queue.push_front(message);
    }

    /// Drops the moves because the disk is full. The compactor gives up its segment for now.
    pub(super) fn refuse(&mut self) {
        *self = Self {
            was_refused: true,
            ..Self::default()
        };
    }

    fn extend(&mut self, messages: Vec<Move>) {
        self.bytes += messages.iter().map(Move::bytes).sum::<usize>();
        self.queue.extend(messages);
    }
}

impl Move {
    fn bytes(&self) -> usize {
        self.body.len() + size_of::<Self>()
    }
}

/// Whether compaction is so far behind that publishers must wait.
pub(super) fn lags(state: &State) -> bool {
    let sealed = movable_usage(state);
    let max_bytes = sealed.live_bytes / 4 * 7 + MAX_SLACK_SEGMENTS * state.options.segment_bytes;
    sealed.file_bytes + state.segments.retiring_bytes() > max_bytes
}

/// The usage of the sealed segments, without those that damage keeps from being compacted.
/// Publishers must not wait for space that cannot be freed.
fn movable_usage(state: &State) -> Usage {
    let mut usage = state.segments.sealed();
    for slot in state.damage.pinned_slots() {
        if state.segments.is_sealed(slot) {
            let pinned = state.segments.get(slot).usage;
            usage.file_bytes -= pinned.file_bytes;
            usage.live_bytes -= pinned.live_bytes;
        }
    }
    usage
}

/// Returns only with an error.
pub(super) async fn run<D: Disk>(log: &Log<D>) -> Result<(), Error> {
    loop {
        let segment = log.wait_for(|state| choose_segment(state)).await;
        let result = move_live_messages(log, segment).await;
        // If the segment is gone, its file may have been recycled under the reads, and an error
        // means nothing.
        if log.state.borrow().segments.has(segment) {
            result?;
            let segments = &mut log.state.borrow_mut().segments;
            if segments.get(segment.slot).live_entries == 0 {
                segments.retire(segment.slot);
            }
        }
        let moves = log.update(|state| mem::take(&mut state.moves));
        if moves.was_refused {
            log.files.disk.sleep(PAUSE_AFTER_REFUSAL).await;
        } else {
            yield_now().await;
        }
    }
}

/// The segment to compact next, if any is worth it.
fn choose_segment(state: &State) -> Option<SegmentId> {
    // The messages of a dropped queue are about to be released, and need not be copied.
    if !state.dropped_queues.is_empty() || state.is_closing {
        return None;
    }
    let segments = &state.segments;
    let can_empty = |slot| segments.get(slot).live_entries == 0 || !state.damage.pins(slot);
    // Rewriting a damaged segment frees no space, so on a full disk it must not get in the way of
    // what does.
    if !state.is_full() {
        let mut damaged = state.damage.slots_to_rewrite().iter().copied();
        if let Some(slot) = damaged.find(|&slot| segments.is_sealed(slot) && can_empty(slot)) {
            return Some(segments.id(slot));
        }
    }

    let sealed = movable_usage(state);
    let excess_bytes = sealed.file_bytes.saturating_sub(sealed.live_bytes / 2 * 3);
    let is_over_limit = excess_bytes > SLACK_SEGMENTS * state.options.segment_bytes;
    let has_time_to_tidy = state.is_idle && excess_bytes > 0;
    if !(is_over_limit || has_time_to_tidy || state.is_full()) {
        return None;
    }
    let mut slot = segments.emptiest_sparse(can_empty);
    if slot.is_none() && is_over_limit {
        slot = segments.emptiest(can_empty);
    }
    slot.map(|slot| segments.id(slot))
}

/// Stops early if the writer refuses the moves, or the segment's index is lost.
async fn move_live_messages<D: Disk>(log: &Log<D>, segment: SegmentId) -> Result<(), Error> {
    if log.state.borrow().segments.get(segment.slot).live_entries == 0 {
        return Ok(());
    }
    let Some(index) = load_index(log, segment).await? else {
        return Ok(());
    };
    let mut records = LiveRecords::new(log, segment, &index);
    while let Some(batch) = records.read_batch().await? {
        log.state.borrow_mut().moves.extend(batch.messages);
        if log.state.borrow().moves.bytes >= log.options.commit_bytes / 2 {
            wait_for_writer(log).await;
        }
        if log.state.borrow().moves.was_refused {
            return Ok(());
        }
    }
    wait_for_writer(log).await;
    Ok(())
}

/// Waits until the writer has taken or refused all the moves.
async fn wait_for_writer<D: Disk>(log: &Log<D>) {
    log.update(|state| state.moves.is_awaited = true);
    log.wait_until(|state| state.moves.queue.is_empty()).await;
    log.state.borrow_mut().moves.is_awaited = false;
}

/// Releases the messages of dropped queues, a slice at a time. It never returns.
pub(super) async fn sweep<D: Disk>(log: &Log<D>) -> Result<(), Error> {
    loop {
        log.wait_until(|state| !state.dropped_queues.is_empty())
            .await;
        log.update(sweep_slice);
        yield_now().await;
    }
}

fn sweep_slice(state: &mut State) {
    let mut left_count = SLICE_MESSAGES;
    while left_count > 0
        && let Some(queue) = state.dropped_queues.last_mut()
    {
        let Some((first, _)) = queue.locations.first() else {
            state.dropped_queues.pop();
            left_count -= 1;
            continue;
        };
        let seqs = first..Seq(first.0.saturating_add(left_count as u64));
        for run in take_runs(queue.id, &mut queue.locations, seqs) {
            left_count -= run.count as usize;
            state.release(run);
        }
    }
}

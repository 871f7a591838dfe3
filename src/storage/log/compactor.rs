//! The driver's loops that reclaim space: one copies what is live out of sparse segments, one sweeps dropped queues.

use std::collections::VecDeque;

use futures_lite::future::yield_now;
use smallvec::SmallVec;

use super::Log;
use super::files::RETRY_DELAY;
use super::live_records::{LiveRecords, load_index};
use super::segments::{SegmentId, Usage};
use super::state::State;
use crate::message::Meta;
use crate::runtime::disk::Disk;
use crate::storage::{Error, Target};

/// How many messages either loop handles before it lets the shard run.
pub(crate) const SLICE_MESSAGES: usize = 2048;
/// Compaction starts when sealed segments take 1.5 times their live bytes, and this many segments more.
const SLACK_SEGMENTS: usize = 3;
/// Publishers wait when they take 1.75 times their live bytes, and this many segments more.
const MAX_SLACK_SEGMENTS: usize = 6;

/// Messages that have been read from a sparse segment and wait for a commit.
#[derive(Default)]
pub(crate) struct Moves {
    queue: VecDeque<Move>,
    bytes: usize,
    is_due: bool,
    was_refused: bool,
}

pub(crate) struct Move {
    pub(crate) body: Vec<u8>,
    pub(crate) meta: Meta,
    pub(crate) targets: SmallVec<[Target; 1]>,
}

impl Moves {
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn is_due(&self) -> bool {
        self.is_due && !self.queue.is_empty()
    }

    pub(crate) fn pop(&mut self) -> Option<Move> {
        let next = self.queue.pop_front()?;
        self.bytes -= next.bytes();
        Some(next)
    }

    /// Takes back the last one popped, for which the commit had no room.
    pub(crate) fn put_back(&mut self, next: Move) {
        self.bytes += next.bytes();
        self.queue.push_front(next);
    }

    /// There is no room for them, so the compactor must give up its segment for now.
    pub(crate) fn refuse(&mut self) {
        *self = Self {
            was_refused: true,
            ..Self::default()
        };
    }
}

impl Move {
    fn bytes(&self) -> usize {
        self.body.len() + size_of::<Self>()
    }
}

pub(crate) fn lags(state: &State) -> bool {
    let sealed = movable_usage(state);
    sealed.file_bytes + state.segments.retiring_bytes()
        > sealed.live_bytes / 4 * 7 + MAX_SLACK_SEGMENTS * state.options.segment_bytes
}

/// The sealed segments without those that damage pins. Publishers must not wait for their space.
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

pub(crate) async fn run<D: Disk>(log: &Log<D>) -> Result<(), Error> {
    loop {
        let victim = log.until(|state| choose(state)).await;
        let outcome = copy_forward(log, victim).await;
        let was_refused = log.change(|state| {
            // If the segment emptied meanwhile, its file may have been recycled under the reads.
            if let Some(segment) = state.segments.find(victim.slot, victim.number) {
                outcome?;
                if segment.live_entries == 0 {
                    state.segments.retire(victim.slot);
                }
            }
            Ok::<_, Error>(std::mem::take(&mut state.moves).was_refused)
        })?;
        if was_refused {
            log.files.disk.sleep(5 * RETRY_DELAY).await
        } else {
            yield_now().await
        }
    }
}

fn choose(state: &State) -> Option<SegmentId> {
    // What a dropped queue holds is about to be free, and need not be copied.
    if !state.dropped.is_empty() || state.is_closing {
        return None;
    }
    let segments = &state.segments;
    let can_empty = |slot| segments.get(slot).live_entries == 0 || !state.damage.pins(slot);
    // Rewriting frees no space, so on a full disk it must not get in the way of what does.
    if !state.is_full() {
        let mut damaged = state.damage.slots_to_rewrite().iter().copied();
        if let Some(slot) = damaged.find(|&slot| segments.is_sealed(slot) && can_empty(slot)) {
            return Some(segments.id(slot));
        }
    }
    let sealed = movable_usage(state);
    let excess_bytes = sealed.file_bytes.saturating_sub(sealed.live_bytes / 2 * 3);
    let is_over = excess_bytes > SLACK_SEGMENTS * state.options.segment_bytes;
    if !(is_over || state.is_full() || state.is_idle && excess_bytes > 0) {
        return None;
    }
    let (slot, segment) = segments.emptiest(can_empty)?;
    let is_sparse = segment.usage.live_bytes < segment.usage.file_bytes / 3;
    (is_over || is_sparse).then(|| segments.id(slot))
}

async fn copy_forward<D: Disk>(log: &Log<D>, victim: SegmentId) -> Result<(), Error> {
    if log.state.borrow().segments.get(victim.slot).live_entries == 0 {
        return Ok(());
    }
    let Some(index) = load_index(log, victim).await? else {
        return Ok(());
    };
    let mut records = LiveRecords::new(log, victim, &index);
    while let Some(run) = records.read_run().await? {
        let waiting_bytes = {
            let moves = &mut log.state.borrow_mut().moves;
            moves.bytes += run.messages.iter().map(Move::bytes).sum::<usize>();
            moves.queue.extend(run.messages);
            moves.bytes
        };
        if waiting_bytes >= log.options.commit_bytes / 2 {
            hand_to_writer(log).await;
        }
        if log.state.borrow().moves.was_refused {
            return Ok(());
        }
    }
    hand_to_writer(log).await;
    Ok(())
}

async fn hand_to_writer<D: Disk>(log: &Log<D>) {
    log.change(|state| state.moves.is_due = true);
    log.until(|state| {
        state
            .moves
            .queue
            .is_empty()
            .then(|| state.moves.is_due = false)
    })
    .await;
}

/// Removes the messages of dropped queues, a slice at a time.
pub(crate) async fn sweep<D: Disk>(log: &Log<D>) -> Result<(), Error> {
    loop {
        log.until(|state| (!state.dropped.is_empty()).then_some(()))
            .await;
        log.change(|state| {
            for _ in 0..SLICE_MESSAGES {
                let Some((queue, places)) = state.dropped.last_mut() else {
                    break;
                };
                let (queue, Some((seq, place))) = (*queue, places.first()) else {
                    state.dropped.pop();
                    continue;
                };
                places.remove(seq);
                state.release(queue, seq, place.unpack());
            }
        });
        yield_now().await;
    }
}

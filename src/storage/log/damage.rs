//! What a log knows of its own damage, and the driver's loop that confirms each report of it.
//!
//! Code that finds a bad body only reports it as a *suspect*. The loop reads the body once more. If
//! it is still bad, the loop sets its bytes aside and tells its queue. The store never removes a
//! message by itself: the queue's owner either removes it or replaces its body. Until then its
//! segment is *pinned*, and is not compacted.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use smallvec::smallvec;

use super::Log;
use super::cache::Lookup;
use super::compactor::Move;
use super::location::{MessageId, StoredBody, locate};
use super::set_aside::SetAsideFiles;
use super::state::State;
use crate::base::{QueueId, Seq};
use crate::message::Meta;
use crate::runtime::disk::Disk;
use crate::storage::format::frame::{self, whole_blocks};
use crate::storage::format::segment::Slot;
use crate::storage::{Error, Target};

#[derive(Default)]
pub(super) struct Damage {
    messages: BTreeMap<MessageId, BadMessage>,
    /// The messages to read again. Some may have been removed since they were reported.
    suspects: VecDeque<MessageId>,
    /// Whole bodies that wait for a commit, which moves their messages as compaction would.
    pub(super) replacements: VecDeque<Move>,
    /// For each segment that has any, how many of `messages` are in it.
    counts_by_slot: BTreeMap<Slot, u32>,
    /// Segments with a damaged start, seal, index or index record. Their messages should be moved
    /// before the other copy is damaged too.
    to_rewrite: BTreeSet<Slot>,
    /// Segments that have lost both copies of their index records, so that their messages cannot be
    /// moved.
    unmovable: BTreeSet<Slot>,
}

#[derive(Clone, Copy)]
struct BadMessage {
    body: StoredBody,
    is_durable: bool,
    status: Status,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Status {
    /// Reported once. It has the message's [`Meta`] if the reporter knew it, which allows a repair
    /// from the cache.
    Suspect(Option<Meta>),
    Confirmed,
    /// A whole copy waits for a commit.
    BeingReplaced,
}

impl Damage {
    /// Whether the message must not be read from where it is.
    #[inline]
    pub(super) fn contains(&self, id: MessageId) -> bool {
        !self.messages.is_empty() && self.messages.contains_key(&id)
    }

    pub(super) fn is_confirmed(&self, id: MessageId) -> bool {
        let message = self.messages.get(&id);
        message.is_some_and(|message| message.status == Status::Confirmed)
    }

    pub(super) fn confirmed_in(&self, queue: QueueId) -> impl Iterator<Item = Seq> {
        let id = |seq| MessageId { queue, seq };
        self.messages
            .range(id(Seq(0))..=id(Seq(u64::MAX)))
            .filter(|(_, message)| message.status == Status::Confirmed)
            .map(|(id, _)| id.seq)
    }

    #[inline]
    pub(super) fn message_count(&self) -> usize {
        self.messages.len()
    }

    /// Call it when a message is removed or moved. Returns whether it was damaged or suspect.
    #[inline]
    pub(super) fn forget_message(&mut self, id: MessageId) -> bool {
        if self.messages.is_empty() {
            return false;
        }
        let Some(BadMessage { body, .. }) = self.messages.remove(&id) else {
            return false;
        };
        let count = self.counts_by_slot.get_mut(&body.slot);
        let count = count.expect("each damaged message is counted");
        *count -= 1;
        if *count == 0 {
            self.counts_by_slot.remove(&body.slot);
        }
        true
    }

    pub(super) fn forget_segment(&mut self, slot: Slot) {
        debug_assert!(!self.counts_by_slot.contains_key(&slot));
        self.to_rewrite.remove(&slot);
        self.unmovable.remove(&slot);
    }

    /// Whether compaction cannot empty the segment for now.
    pub(super) fn pins(&self, slot: Slot) -> bool {
        self.counts_by_slot.contains_key(&slot) || self.unmovable.contains(&slot)
    }

    pub(super) fn is_unmovable(&self, slot: Slot) -> bool {
        self.unmovable.contains(&slot)
    }

    /// Each slot for which [`pins`](Self::pins) is true, once.
    pub(super) fn pinned_slots(&self) -> impl Iterator<Item = Slot> {
        let others = self.unmovable.iter();
        let others = others.filter(|slot| !self.counts_by_slot.contains_key(slot));
        self.counts_by_slot.keys().chain(others).copied()
    }

    pub(super) fn slots_to_rewrite(&self) -> &BTreeSet<Slot> {
        &self.to_rewrite
    }

    /// Returns false if the segment was already marked.
    pub(super) fn mark_for_rewrite(&mut self, slot: Slot) -> bool {
        self.to_rewrite.insert(slot)
    }

    /// Returns false if the segment was already marked.
    pub(super) fn mark_unmovable(&mut self, slot: Slot) -> bool {
        self.unmovable.insert(slot)
    }

    fn suspect(&self, id: MessageId) -> Option<BadMessage> {
        let message = self.messages.get(&id).copied();
        message.filter(|message| matches!(message.status, Status::Suspect(_)))
    }

    fn set_status(&mut self, id: MessageId, status: Status) {
        if let Some(message) = self.messages.get_mut(&id) {
            message.status = status;
        }
    }
}

impl State {
    /// Reports that a message's body failed its checksum.
    pub(super) fn report_bad_body(&mut self, id: MessageId, body: StoredBody, meta: Option<Meta>) {
        let location = locate(&self.queues, id).filter(|location| {
            !location.is_buffered && location.slot == body.slot && location.entry == body.entry
        });
        let Some(location) = location else {
            // It was moved or removed during the read, so a reader may try again.
            self.reads.wake_queue(id.queue);
            return;
        };
        if !self.damage.contains(id) {
            let message = BadMessage {
                body,
                is_durable: location.is_durable,
                status: Status::Suspect(meta),
            };
            let damage = &mut self.damage;
            damage.messages.insert(id, message);
            *damage.counts_by_slot.entry(body.slot).or_default() += 1;
            damage.suspects.push_back(id);
            self.wake_driver();
        }
    }

    /// Does nothing unless the message is confirmed as damaged.
    pub(super) fn replace_body(&mut self, id: MessageId, body: &[u8], meta: Meta) {
        if !self.damage.is_confirmed(id) {
            return;
        }
        let target = Target {
            queue: id.queue,
            seq: id.seq,
            durable: self.damage.messages[&id].is_durable,
        };
        self.damage.set_status(id, Status::BeingReplaced);
        self.damage.replacements.push_back(Move {
            body: body.to_vec(),
            meta,
            targets: smallvec![target],
        });
        self.options.metrics.repaired_messages.add(1);
        self.wake_driver();
    }

    /// Repairs the message from the cache if it can, and otherwise tells its queue.
    fn confirm_damage(&mut self, id: MessageId) {
        let Some(BadMessage { body, status, .. }) = self.damage.suspect(id) else {
            return;
        };
        self.damage.set_status(id, Status::Confirmed);
        self.options.metrics.damaged_messages.add(1);
        match (status, self.cached_body(body)) {
            (Status::Suspect(Some(meta)), Some(bytes)) => self.replace_body(id, &bytes, meta),
            _ => self.reads.wake_queue(id.queue),
        }
    }

    /// The cache may have the body from before the disk changed it.
    fn cached_body(&self, body: StoredBody) -> Option<Vec<u8>> {
        let segment = self.segments.get(body.slot);
        let cached = self.reads.cache.lookup(segment.number, body.record());
        let Lookup::Found { bytes, .. } = cached else {
            return None;
        };
        frame::verify_body(segment.salt, body.offset as u64, &bytes).map(<[u8]>::to_vec)
    }
}

/// Returns when the log closes.
pub(super) async fn run<D: Disk>(log: &Log<D>, mut set_aside: SetAsideFiles) -> Result<(), Error> {
    loop {
        log.wait_until(|state| state.is_closing || !state.damage.suspects.is_empty())
            .await;
        if log.state.borrow().is_closing {
            return Ok(());
        }
        let suspect = log.state.borrow_mut().damage.suspects.pop_front();
        read_again(log, suspect.expect("the wait has ended"), &mut set_aside).await?;
    }
}

/// Clears a suspect, or confirms it as damaged.
async fn read_again<D: Disk>(
    log: &Log<D>,
    id: MessageId,
    set_aside: &mut SetAsideFiles,
) -> Result<(), Error> {
    let Some(BadMessage { body, .. }) = log.state.borrow().damage.suspect(id) else {
        return Ok(());
    };
    let segment = log.state.borrow().segments.id(body.slot);
    let range = whole_blocks(body.record());
    let read = log.files.read(body.slot, range.clone()).await;
    // If the message has gone meanwhile, its file may have been recycled under the read.
    let current = log.state.borrow().damage.suspect(id);
    if current.is_none_or(|current| current.body != body) {
        return Ok(());
    }
    let bytes = read?;
    let record = &bytes[body.offset - range.start..][..body.record().len()];

    if frame::verify_body(segment.salt, body.offset as u64, record).is_some() {
        let file = log.files.path(body.slot);
        tracing::warn!(
            file = %file.display(),
            offset = body.offset,
            "a message failed its checksum, and was whole when read again: \
             check the disk and the memory"
        );
        log.update(|state| {
            // The cache may still hold the bad copy.
            state.reads.cache.evict_to(0);
            state.damage.forget_message(id);
            state.reads.wake_queue(id.queue);
        });
        return Ok(());
    }
    set_aside
        .keep(&log.files, segment, body.offset, &record[..body.bytes])
        .await;
    log.update(|state| state.confirm_damage(id));
    Ok(())
}

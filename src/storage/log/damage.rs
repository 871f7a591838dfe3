//! What a log knows of its own damage, and the driver's loop that confirms each report of it.
//!
//! Whoever meets a bad body only reports a *suspect*. The loop reads it once more, and if it is
//! still bad, sets its bytes aside and tells its queue. The store never removes a message by itself:
//! the queue's owner either removes it or replaces its body. Until then its segment is not compacted.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use smallvec::smallvec;

use super::Log;
use super::cache::Lookup;
use super::compactor::Move;
use super::location::{Location, locate};
use super::read_scheduler::{MessageId, blocks};
use super::set_aside::SetAside;
use super::state::State;
use crate::base::{QueueId, Seq};
use crate::message::Meta;
use crate::runtime::disk::Disk;
use crate::storage::format::frame;
use crate::storage::format::segment::Slot;
use crate::storage::{Error, Target};

#[derive(Default)]
pub(crate) struct Damage {
    messages: BTreeMap<MessageId, BadMessage>,
    /// May name messages that have been removed since.
    suspects: VecDeque<MessageId>,
    /// Whole bodies that wait for a commit, which moves their messages as compaction would.
    pub(crate) replacements: VecDeque<Move>,
    /// For each segment that has any, how many of `messages` are in it.
    counts: BTreeMap<Slot, u32>,
    /// Segments with a damaged start, index or notes, whose messages should move to a new one.
    to_rewrite: BTreeSet<Slot>,
    /// Segments that have lost both copies of their notes, so that their messages cannot be moved.
    unmovable: BTreeSet<Slot>,
}

#[derive(Clone, Copy)]
struct BadMessage {
    location: Location,
    status: Status,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Status {
    /// With the message's index entry, if the finder had it.
    Suspect(Option<Meta>),
    Confirmed,
    BeingReplaced,
}

impl Damage {
    /// Whether the message must not be read from where it is.
    #[inline]
    pub(crate) fn contains(&self, id: MessageId) -> bool {
        !self.messages.is_empty() && self.messages.contains_key(&id)
    }

    pub(crate) fn is_confirmed(&self, id: MessageId) -> bool {
        let message = self.messages.get(&id);
        message.is_some_and(|message| message.status == Status::Confirmed)
    }

    pub(crate) fn confirmed_in(&self, queue: QueueId) -> impl Iterator<Item = Seq> {
        self.messages
            .range((queue, Seq(0))..=(queue, Seq(u64::MAX)))
            .filter(|(_, message)| message.status == Status::Confirmed)
            .map(|(&(_, seq), _)| seq)
    }

    #[inline]
    pub(crate) fn message_count(&self) -> usize {
        self.messages.len()
    }

    /// Call it when a message is removed or moved. Returns whether it was damaged or suspect.
    #[inline]
    pub(crate) fn forget_message(&mut self, id: MessageId) -> bool {
        if self.messages.is_empty() {
            return false;
        }
        let Some(BadMessage { location, .. }) = self.messages.remove(&id) else {
            return false;
        };
        let count = self.counts.get_mut(&location.slot);
        let count = count.expect("each damaged message is counted");
        *count -= 1;
        if *count == 0 {
            self.counts.remove(&location.slot);
        }
        true
    }

    pub(crate) fn forget_segment(&mut self, slot: Slot) {
        debug_assert!(!self.counts.contains_key(&slot));
        self.to_rewrite.remove(&slot);
        self.unmovable.remove(&slot);
    }

    /// Whether compaction cannot empty the segment for now.
    pub(crate) fn pins(&self, slot: Slot) -> bool {
        self.counts.contains_key(&slot) || self.unmovable.contains(&slot)
    }

    pub(crate) fn pinned_slots(&self) -> impl Iterator<Item = Slot> {
        let others = self.unmovable.iter();
        let others = others.filter(|slot| !self.counts.contains_key(slot));
        self.counts.keys().chain(others).copied()
    }

    pub(crate) fn slots_to_rewrite(&self) -> &BTreeSet<Slot> {
        &self.to_rewrite
    }

    /// Returns whether that is news.
    pub(crate) fn rewrite(&mut self, slot: Slot) -> bool {
        self.to_rewrite.insert(slot)
    }

    /// Returns whether that is news.
    pub(crate) fn give_up_moving(&mut self, slot: Slot) -> bool {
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
    /// Reports that the body at `offset` of a segment failed its checksum.
    pub(crate) fn report_bad_body(
        &mut self,
        id: MessageId,
        slot: Slot,
        offset: usize,
        meta: Option<Meta>,
    ) {
        let location = locate(&self.queues, id.0, id.1)
            .filter(|it| !it.is_staged && it.slot == slot && it.offset == offset);
        let Some(location) = location else {
            // It was moved or removed during the read, so a reader may try again.
            return self.reads.announce(id.0);
        };
        if !self.damage.contains(id) {
            let status = Status::Suspect(meta);
            let damage = &mut self.damage;
            damage.messages.insert(id, BadMessage { location, status });
            *damage.counts.entry(slot).or_default() += 1;
            damage.suspects.push_back(id);
            self.wake_driver();
        }
    }

    /// Does nothing unless the message is confirmed as damaged.
    pub(crate) fn replace_body(&mut self, id: MessageId, body: &[u8], meta: Meta) {
        if !self.damage.is_confirmed(id) {
            return;
        }
        let target = Target {
            queue: id.0,
            seq: id.1,
            durable: self.damage.messages[&id].location.is_durable,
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

    fn confirm_damage(&mut self, id: MessageId) {
        let Some(BadMessage { location, status }) = self.damage.suspect(id) else {
            return;
        };
        self.damage.set_status(id, Status::Confirmed);
        self.options.metrics.damaged_messages.add(1);
        match (status, self.cached_body(location)) {
            (Status::Suspect(Some(meta)), Some(body)) => self.replace_body(id, &body, meta),
            _ => self.reads.announce(id.0),
        }
    }

    /// The cache may have the body from before the disk changed it.
    fn cached_body(&self, location: Location) -> Option<Vec<u8>> {
        let segment = self.segments.get(location.slot);
        let cached = self.reads.cache.lookup(segment.number, location.record());
        let Lookup::Found { bytes, .. } = cached else {
            return None;
        };
        frame::verify_body(segment.salt, location.offset as u64, &bytes).map(<[u8]>::to_vec)
    }
}

/// Ends when the log closes.
pub(crate) async fn run<D: Disk>(log: &Log<D>, mut set_aside: SetAside) -> Result<(), Error> {
    loop {
        log.until(|state| (state.is_closing || !state.damage.suspects.is_empty()).then_some(()))
            .await;
        let next = {
            let state = &mut *log.state.borrow_mut();
            state.damage.suspects.pop_front_if(|_| !state.is_closing)
        };
        match next {
            Some(id) => examine(log, id, &mut set_aside).await?,
            None => return Ok(()),
        }
    }
}

async fn examine<D: Disk>(
    log: &Log<D>,
    id: MessageId,
    set_aside: &mut SetAside,
) -> Result<(), Error> {
    let Some(BadMessage { location, .. }) = log.state.borrow().damage.suspect(id) else {
        return Ok(());
    };
    let segment = log.state.borrow().segments.id(location.slot);
    let range = blocks(location.record());
    let read = log.files.read(location.slot, range.clone()).await;
    // If the message has gone meanwhile, its file may have been recycled under the read.
    let current = log.state.borrow().damage.suspect(id);
    if current.is_none_or(|current| current.location != location) {
        return Ok(());
    }
    let bytes = read?;
    let record = &bytes[location.offset - range.start..][..location.record().len()];

    if frame::verify_body(segment.salt, location.offset as u64, record).is_some() {
        let file = log.files.path(location.slot);
        tracing::warn!(
            file = %file.display(),
            offset = location.offset,
            "a message failed its checksum, and was whole when read again: check the disk and the memory"
        );
        log.change(|state| {
            state.reads.cache.evict_to(0);
            state.damage.forget_message(id);
            state.reads.announce(id.0);
        });
        return Ok(());
    }
    let body = &record[..location.body_bytes];
    set_aside
        .keep(&log.files, segment, location.offset, body)
        .await;
    log.change(|state| state.confirm_damage(id));
    Ok(())
}

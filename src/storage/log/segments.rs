//! The segments in use: how much of each is live, and the changes to them that wait for a commit.
//!
//! A change note is needed for as long as the segment it speaks of exists, so before a segment is retired the notes
//! that it holds for others are queued again. The queue keeps its order, which puts them on the disk first.

use std::collections::{BTreeSet, VecDeque};

use super::Lsn;
use super::location::Location;
use super::tombstones::{TombstoneKey, TombstoneLocation, Tombstones};
use crate::message::DeliveryState;
use crate::storage::format::frame::CHECK_BYTES;
use crate::storage::format::notes::Change;
use crate::storage::format::segment::Slot;

/// About what a change note takes, in its commit and again in the index.
const NOTE_BYTES: usize = 32;

#[derive(Default)]
pub(crate) struct Segments {
    slots: Vec<Option<Segment>>,
    pending: VecDeque<(Lsn, Slot, Pending)>,
    last_lsn: Lsn,
    sealed: Usage,
    head: Slot,
    retiring_bytes: usize,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Usage {
    pub(crate) file_bytes: usize,
    pub(crate) live_bytes: usize,
}

/// Names a segment across a wait, during which its file may be recycled.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SegmentId {
    pub(crate) slot: Slot,
    pub(crate) number: u64,
    pub(crate) salt: u64,
}

#[derive(Clone, Copy)]
enum Pending {
    Note(TombstoneKey),
    Retirement,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Open,
    Sealed,
    Retiring,
}

pub(crate) struct Segment {
    pub(crate) number: u64,
    pub(crate) salt: u64,
    pub(crate) usage: Usage,
    /// How much of the file has ever been written, and so is quick to write again.
    pub(crate) warm_bytes: usize,
    pub(crate) tombstones: Tombstones,
    pub(crate) live_entries: u32,
    phase: Phase,
    /// An entry's share of the notes, known once the segment is sealed.
    entry_bytes: usize,
    /// The slots of segments that this one may hold notes for.
    mentions: BTreeSet<Slot>,
}

impl Segments {
    /// Makes a new segment the one that commits go to.
    pub(crate) fn begin(&mut self, slot: Slot, number: u64, salt: u64, file_bytes: usize) {
        if self.slots.len() <= slot as usize {
            self.slots.resize_with(slot as usize + 1, || None);
        }
        self.head = slot;
        self.slots[slot as usize] = Some(Segment {
            number,
            salt,
            usage: Usage {
                file_bytes,
                live_bytes: 0,
            },
            warm_bytes: 0,
            tombstones: Tombstones::default(),
            live_entries: 0,
            phase: Phase::Open,
            entry_bytes: 0,
            mentions: BTreeSet::new(),
        });
    }

    /// `entries_bytes` is the size of the entries in the segment's index.
    pub(crate) fn seal(&mut self, slot: Slot, entries_bytes: usize) {
        let segment = self.get_mut(slot);
        segment.tombstones.shrink();
        segment.entry_bytes =
            (2 * entries_bytes).div_ceil(segment.tombstones.entry_count().max(1) as usize);
        segment.usage.live_bytes += segment.entry_bytes * segment.live_entries as usize;
        segment.phase = Phase::Sealed;
        let usage = segment.usage;
        self.sealed.file_bytes += usage.file_bytes;
        self.sealed.live_bytes += usage.live_bytes;
        self.retire_if_cheap(slot);
    }

    pub(crate) fn get(&self, slot: Slot) -> &Segment {
        self.slots[slot as usize]
            .as_ref()
            .expect("the slot is in use")
    }

    pub(crate) fn get_mut(&mut self, slot: Slot) -> &mut Segment {
        self.slots[slot as usize]
            .as_mut()
            .expect("the slot is in use")
    }

    /// The segment, unless its file has since been given up. What was read from that file then means nothing.
    pub(crate) fn find(&self, slot: Slot, number: u64) -> Option<&Segment> {
        self.slots[slot as usize]
            .as_ref()
            .filter(|segment| segment.number == number)
    }

    pub(crate) fn id(&self, slot: Slot) -> SegmentId {
        let Segment { number, salt, .. } = *self.get(slot);
        SegmentId { slot, number, salt }
    }

    pub(crate) fn has(&self, id: SegmentId) -> bool {
        self.find(id.slot, id.number).is_some()
    }

    /// Whether the segment is sealed and not on its way out.
    pub(crate) fn is_sealed(&self, slot: Slot) -> bool {
        self.get(slot).phase == Phase::Sealed
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Slot, &Segment)> {
        (0..)
            .zip(&self.slots)
            .filter_map(|(slot, segment)| Some((slot, segment.as_ref()?)))
    }

    pub(crate) fn head(&self) -> &Segment {
        self.get(self.head)
    }

    /// The sum over segments that are sealed and not on their way out.
    pub(crate) fn sealed(&self) -> Usage {
        self.sealed
    }

    pub(crate) fn retiring_bytes(&self) -> usize {
        self.retiring_bytes
    }

    /// Of the sealed segments that are `eligible`, the one with the least share of live bytes.
    pub(crate) fn emptiest(&self, eligible: impl Fn(Slot) -> bool) -> Option<(Slot, &Segment)> {
        let sealed = self
            .iter()
            .filter(|&(slot, segment)| segment.phase == Phase::Sealed && eligible(slot));
        sealed.min_by_key(|(_, segment)| segment.usage.live_bytes * 1024 / segment.usage.file_bytes)
    }

    /// Adds a body's entries to an open segment, and returns the first.
    pub(crate) fn add_message(
        &mut self,
        slot: Slot,
        body_bytes: usize,
        target_count: usize,
    ) -> u32 {
        let segment = self.get_mut(slot);
        segment.usage.live_bytes += body_bytes + CHECK_BYTES;
        segment.live_entries += target_count as u32;
        segment.tombstones.add_entries(target_count as u32)
    }

    pub(crate) fn remove(&mut self, location: Location) {
        if location.is_durable {
            self.enqueue(location.slot, TombstoneKey::DeadWord(location.entry / 64));
        }
        self.kill(location.slot, location.entry, location.body_bytes);
    }

    /// Ends an entry in memory. Whether the disk hears of it is the caller's business.
    pub(crate) fn kill(&mut self, slot: Slot, entry: u32, body_bytes: usize) {
        self.bury(slot, entry);
        let segment = self.get_mut(slot);
        segment.live_entries -= 1;
        let body_bytes = if segment.tombstones.has_live_sibling(entry) {
            0
        } else {
            body_bytes + CHECK_BYTES
        };
        let (freed_bytes, is_empty) = (segment.entry_bytes + body_bytes, segment.live_entries == 0);
        self.discharge(slot, freed_bytes);
        if is_empty {
            self.retire_if_cheap(slot);
        }
    }

    /// Marks an entry dead that is not counted as live.
    pub(crate) fn bury(&mut self, slot: Slot, entry: u32) {
        let returns_holder = self.get_mut(slot).tombstones.kill(entry);
        self.release(returns_holder);
    }

    pub(crate) fn set_returns(&mut self, location: Location, returns: DeliveryState) {
        self.get_mut(location.slot)
            .tombstones
            .set_returns(location.entry, returns);
        self.enqueue(location.slot, TombstoneKey::Returns(location.entry));
    }

    /// Records that the open segment `holder` has the latest note on a topic.
    pub(crate) fn hold(&mut self, holder: Slot, slot: Slot, topic: TombstoneKey) {
        self.replace_holder(slot, topic, TombstoneLocation::Segment(holder));
        let holder = self.get_mut(holder);
        holder.usage.live_bytes += NOTE_BYTES;
        holder.mentions.insert(slot);
    }

    /// The note on a topic, for the commit that is being built.
    pub(crate) fn note(&mut self, slot: Slot, topic: TombstoneKey) -> Change {
        if self.get(slot).phase != Phase::Retiring {
            self.hold(self.head, slot, topic);
        }
        let segment = self.get(slot);
        segment.tombstones.note(segment.number, topic)
    }

    /// Takes the oldest pending change for the commit that is being built. `None` if it has become needless.
    pub(crate) fn take_pending(&mut self) -> Option<Change> {
        let (_, slot, pending) = self.pending.pop_front()?;
        let segment = self.get_mut(slot);
        match pending {
            Pending::Retirement => Some(Change::Retired { slot }),
            Pending::Note(topic) => (*segment.tombstones.holder_mut(topic)?
                == TombstoneLocation::Pending)
                .then(|| self.note(slot, topic)),
        }
    }

    pub(crate) fn pending_count(&self) -> usize {
        self.pending.len()
    }

    pub(crate) fn oldest_pending(&self) -> Option<Lsn> {
        self.pending.front().map(|&(lsn, ..)| lsn)
    }

    pub(crate) fn last_lsn(&self) -> Lsn {
        self.last_lsn
    }

    pub(crate) fn new_lsn(&mut self) -> Lsn {
        self.last_lsn.0 += 1;
        self.last_lsn
    }

    /// Sets a sealed segment that has no live entries on its way out.
    pub(crate) fn retire(&mut self, slot: Slot) {
        if self.get(slot).phase != Phase::Sealed {
            return;
        }
        for (topic, _) in self.get(slot).tombstones.held_topics().collect::<Vec<_>>() {
            self.replace_holder(slot, topic, TombstoneLocation::Nobody);
        }
        for other in std::mem::take(&mut self.get_mut(slot).mentions) {
            let topics = self.slots[other as usize]
                .iter()
                .flat_map(|other| other.tombstones.held_topics());
            for (topic, _) in topics
                .filter(|&(_, holder)| holder == slot)
                .collect::<Vec<_>>()
            {
                self.enqueue(other, topic);
            }
        }
        let segment = self.get_mut(slot);
        assert_eq!(
            (segment.live_entries, segment.usage.live_bytes),
            (0, 0),
            "nothing live may be retired"
        );
        segment.phase = Phase::Retiring;
        let file_bytes = segment.usage.file_bytes;
        self.sealed.file_bytes -= file_bytes;
        self.retiring_bytes += file_bytes;
        let lsn = self.new_lsn();
        self.pending.push_back((lsn, slot, Pending::Retirement));
    }

    /// Gives up a segment whose retirement is synced.
    pub(crate) fn forget(&mut self, slot: Slot) -> Segment {
        let segment = self.slots[slot as usize]
            .take()
            .expect("the slot is in use");
        self.retiring_bytes -= segment.usage.file_bytes;
        segment
    }

    /// An empty segment that holds many notes is left to the compactor, which weighs the cost of writing them again.
    fn retire_if_cheap(&mut self, slot: Slot) {
        let segment = self.get(slot);
        if segment.live_entries == 0 && segment.usage.live_bytes <= segment.usage.file_bytes / 4 {
            self.retire(slot);
        }
    }

    fn enqueue(&mut self, slot: Slot, topic: TombstoneKey) {
        if self.replace_holder(slot, topic, TombstoneLocation::Pending)
            != TombstoneLocation::Pending
        {
            let lsn = self.new_lsn();
            self.pending.push_back((lsn, slot, Pending::Note(topic)));
        }
    }

    fn replace_holder(
        &mut self,
        slot: Slot,
        topic: TombstoneKey,
        new: TombstoneLocation,
    ) -> TombstoneLocation {
        let holder = self
            .get_mut(slot)
            .tombstones
            .holder_mut(topic)
            .expect("the ledger has the topic");
        let old = std::mem::replace(holder, new);
        self.release(old);
        old
    }

    fn release(&mut self, holder: TombstoneLocation) {
        if let TombstoneLocation::Segment(slot) = holder {
            self.discharge(slot, NOTE_BYTES);
        }
    }

    fn discharge(&mut self, slot: Slot, bytes: usize) {
        let segment = self.get_mut(slot);
        segment.usage.live_bytes -= bytes;
        if segment.phase == Phase::Sealed {
            self.sealed.live_bytes -= bytes;
        }
    }
}

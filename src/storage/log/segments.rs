//! The segments in use: how much of each is live, and the changes to them that wait for a commit.
//!
//! A segment is *open* while it is the head, which commits go to. It is then *sealed*, and is
//! *retired* once nothing in it is needed. Its file is reused only after the retirement is synced.
//!
//! A change record is needed for as long as the segment that it describes exists. So before a
//! segment is retired, the change records that it holds for other segments are queued to be written
//! again. The queue keeps its order, which puts them on disk ahead of the retirement.

use std::collections::{BTreeSet, VecDeque};

use super::Lsn;
use super::location::Location;
use super::tombstones::{ChangeKey, ChangeLocation, Tombstones};
use crate::message::DeliveryState;
use crate::storage::format::frame::CHECKSUM_BYTES;
use crate::storage::format::index_records::Change;
use crate::storage::format::segment::Slot;

/// About what one change record takes on disk: once in its commit, and again in the index.
const CHANGE_RECORD_BYTES: usize = 32;

#[derive(Default)]
pub(super) struct Segments {
    /// Indexed by slot.
    slots: Vec<Option<Segment>>,
    /// In the order of their LSNs.
    pending: VecDeque<PendingChange>,
    /// The last LSN given out, to a change or to a durable message.
    last_lsn: Lsn,
    /// The sum over the segments in [`Phase::Sealed`].
    sealed: Usage,
    head: Slot,
    /// The size of the files in [`Phase::Retiring`].
    retiring_bytes: usize,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Usage {
    pub(super) file_bytes: usize,
    /// The live bodies, and an estimate of the index records that are still needed.
    pub(super) live_bytes: usize,
}

/// Identifies a segment across an `await`, during which its slot may be reused for another.
#[derive(Clone, Copy, Debug)]
pub(super) struct SegmentId {
    pub(super) slot: Slot,
    pub(super) number: u64,
    pub(super) salt: u64,
}

/// A change record that waits for a commit. Its value is looked up only then, so that one record
/// serves many removals.
struct PendingChange {
    lsn: Lsn,
    /// The segment that the record is about.
    slot: Slot,
    kind: PendingKind,
}

enum PendingKind {
    EntryChange(ChangeKey),
    Retirement,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Open,
    Sealed,
    /// Nothing in it is needed, but its retirement is not synced yet.
    Retiring,
}

pub(super) struct Segment {
    pub(super) number: u64,
    pub(super) salt: u64,
    pub(super) usage: Usage,
    /// How much of the file has ever been written. Writing there again is quicker, because the file
    /// system has no metadata to sync.
    pub(super) prewritten_bytes: usize,
    pub(super) tombstones: Tombstones,
    pub(super) live_entries: u32,
    phase: Phase,
    /// Each entry's share of the entry records on disk. It is 0 until the segment is sealed.
    entry_bytes: usize,
    /// The slots of the segments that this one may hold change records for.
    has_changes_for: BTreeSet<Slot>,
}

impl Segments {
    /// Adds an empty segment, and makes it the head.
    pub(super) fn begin(&mut self, slot: Slot, number: u64, salt: u64, file_bytes: usize) {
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
            prewritten_bytes: 0,
            tombstones: Tombstones::default(),
            live_entries: 0,
            phase: Phase::Open,
            entry_bytes: 0,
            has_changes_for: BTreeSet::new(),
        });
    }

    /// `entries_bytes` is the size of the entries in the segment's index.
    pub(super) fn seal(&mut self, slot: Slot, entries_bytes: usize) {
        let segment = self.get_mut(slot);
        segment.tombstones.shrink_to_fit();
        // Each entry record is on disk twice: in its commit and in the index.
        segment.entry_bytes =
            (2 * entries_bytes).div_ceil(segment.tombstones.entry_count().max(1) as usize);
        segment.usage.live_bytes += segment.entry_bytes * segment.live_entries as usize;
        segment.phase = Phase::Sealed;
        let usage = segment.usage;
        self.sealed.file_bytes += usage.file_bytes;
        self.sealed.live_bytes += usage.live_bytes;
        self.retire_if_cheap(slot);
    }

    pub(super) fn get(&self, slot: Slot) -> &Segment {
        self.slots[slot as usize]
            .as_ref()
            .expect("the slot is in use")
    }

    pub(super) fn get_mut(&mut self, slot: Slot) -> &mut Segment {
        self.slots[slot as usize]
            .as_mut()
            .expect("the slot is in use")
    }

    /// Returns `None` if the segment is gone. Whatever was just read from its file then means
    /// nothing.
    pub(super) fn find(&self, slot: Slot, number: u64) -> Option<&Segment> {
        self.slots[slot as usize]
            .as_ref()
            .filter(|segment| segment.number == number)
    }

    pub(super) fn id(&self, slot: Slot) -> SegmentId {
        let Segment { number, salt, .. } = *self.get(slot);
        SegmentId { slot, number, salt }
    }

    pub(super) fn has(&self, id: SegmentId) -> bool {
        self.find(id.slot, id.number).is_some()
    }

    /// Whether the segment is sealed and not yet retiring.
    pub(super) fn is_sealed(&self, slot: Slot) -> bool {
        self.get(slot).phase == Phase::Sealed
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (Slot, &Segment)> {
        (0..)
            .zip(&self.slots)
            .filter_map(|(slot, segment)| Some((slot, segment.as_ref()?)))
    }

    pub(super) fn head(&self) -> &Segment {
        self.get(self.head)
    }

    /// The sum over the segments that are sealed and not yet retiring.
    pub(super) fn sealed(&self) -> Usage {
        self.sealed
    }

    pub(super) fn retiring_bytes(&self) -> usize {
        self.retiring_bytes
    }

    /// Of the sealed segments that are `eligible`, the one with the least share of live bytes.
    pub(super) fn emptiest(&self, eligible: impl Fn(Slot) -> bool) -> Option<(Slot, &Segment)> {
        let sealed = self
            .iter()
            .filter(|&(slot, segment)| segment.phase == Phase::Sealed && eligible(slot));
        sealed.min_by_key(|(_, segment)| segment.usage.live_bytes * 1024 / segment.usage.file_bytes)
    }

    /// Adds a body's entries to an open segment, and returns the number of the first.
    pub(super) fn add_message(
        &mut self,
        slot: Slot,
        body_bytes: usize,
        target_count: usize,
    ) -> u32 {
        let segment = self.get_mut(slot);
        segment.usage.live_bytes += body_bytes + CHECKSUM_BYTES;
        segment.live_entries += target_count as u32;
        segment.tombstones.add_entries(target_count as u32)
    }

    /// Removes a live entry, and queues its tombstone. A transient entry needs none, because
    /// recovery ignores it.
    pub(super) fn remove(&mut self, location: Location) {
        if location.is_durable {
            self.queue_change(location.slot, ChangeKey::word_of(location.entry));
        }
        self.remove_without_tombstone(location);
    }

    /// Removes a live entry. The caller must see to its tombstone.
    pub(super) fn remove_without_tombstone(&mut self, location: Location) {
        let Location { slot, entry, .. } = location;
        self.mark_dead(slot, entry);
        let segment = self.get_mut(slot);
        segment.live_entries -= 1;
        let is_empty = segment.live_entries == 0;
        let mut freed_bytes = segment.entry_bytes;
        if !segment.tombstones.has_live_sibling(entry) {
            freed_bytes += location.record().len();
        }
        self.subtract_live_bytes(slot, freed_bytes);
        if is_empty {
            self.retire_if_cheap(slot);
        }
    }

    /// Marks an entry as dead, and leaves its segment's count of live entries as it is.
    pub(super) fn mark_dead(&mut self, slot: Slot, entry: u32) {
        let delivery_state_location = self.get_mut(slot).tombstones.mark_dead(entry);
        self.release_change_record(delivery_state_location);
    }

    pub(super) fn set_delivery_state(&mut self, location: Location, state: DeliveryState) {
        let Location { slot, entry, .. } = location;
        self.get_mut(slot)
            .tombstones
            .set_delivery_state(entry, state);
        self.queue_change(slot, ChangeKey::DeliveryState(entry));
    }

    /// Records that the latest change record for `key` of the segment in `slot` is in the open
    /// segment `stored_in`.
    pub(super) fn add_change_record(&mut self, stored_in: Slot, slot: Slot, key: ChangeKey) {
        self.replace_location(slot, key, ChangeLocation::Segment(stored_in));
        let segment = self.get_mut(stored_in);
        segment.usage.live_bytes += CHANGE_RECORD_BYTES;
        segment.has_changes_for.insert(slot);
    }

    /// Returns the change record for `key`, and counts it as stored in the head segment. The caller
    /// must put it into the commit that is being built.
    pub(super) fn change_for_commit(&mut self, slot: Slot, key: ChangeKey) -> Change {
        // A record about a retiring segment will never have to be written again.
        if self.get(slot).phase != Phase::Retiring {
            self.add_change_record(self.head, slot, key);
        }
        let segment = self.get(slot);
        segment.tombstones.to_change(segment.number, key)
    }

    /// Takes the oldest pending change for the commit that is being built. Returns `None` if that
    /// change is no longer needed, though later ones may be.
    pub(super) fn take_pending(&mut self) -> Option<Change> {
        let PendingChange { slot, kind, .. } = self.pending.pop_front()?;
        let key = match kind {
            PendingKind::Retirement => return Some(Change::Retired { slot }),
            PendingKind::EntryChange(key) => key,
        };
        let location = *self.get_mut(slot).tombstones.location_mut(key)?;
        if location != ChangeLocation::Pending {
            // The record has been written along with a moved message.
            return None;
        }
        Some(self.change_for_commit(slot, key))
    }

    pub(super) fn pending_count(&self) -> usize {
        self.pending.len()
    }

    pub(super) fn oldest_pending(&self) -> Option<Lsn> {
        self.pending.front().map(|change| change.lsn)
    }

    pub(super) fn last_lsn(&self) -> Lsn {
        self.last_lsn
    }

    pub(super) fn new_lsn(&mut self) -> Lsn {
        self.last_lsn.0 += 1;
        self.last_lsn
    }

    /// Queues the retirement of a segment that has no live entries. It does nothing unless the
    /// segment is sealed.
    pub(super) fn retire(&mut self, slot: Slot) {
        if !self.is_sealed(slot) {
            return;
        }
        // The records about this segment are no longer needed, wherever they are.
        for key in self.get(slot).tombstones.keys_stored_in(|_| true) {
            self.replace_location(slot, key, ChangeLocation::Nowhere);
        }
        // The records that it holds about other segments must be written again.
        for other_slot in std::mem::take(&mut self.get_mut(slot).has_changes_for) {
            let Some(other) = &self.slots[other_slot as usize] else {
                continue;
            };
            for key in other
                .tombstones
                .keys_stored_in(|stored_in| stored_in == slot)
            {
                self.queue_change(other_slot, key);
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
        self.push_pending(slot, PendingKind::Retirement);
    }

    /// Removes a segment whose retirement is synced.
    pub(super) fn forget(&mut self, slot: Slot) -> Segment {
        let segment = self.slots[slot as usize]
            .take()
            .expect("the slot is in use");
        debug_assert!(segment.phase == Phase::Retiring);
        self.retiring_bytes -= segment.usage.file_bytes;
        segment
    }

    /// Retires an empty segment, unless it holds many change records. That is left to the
    /// compactor, which weighs the cost of writing them again.
    fn retire_if_cheap(&mut self, slot: Slot) {
        let segment = self.get(slot);
        if segment.live_entries == 0 && segment.usage.live_bytes <= segment.usage.file_bytes / 4 {
            self.retire(slot);
        }
    }

    /// Queues the change record for `key`, unless it is queued already.
    fn queue_change(&mut self, slot: Slot, key: ChangeKey) {
        let previous = self.replace_location(slot, key, ChangeLocation::Pending);
        if previous != ChangeLocation::Pending {
            self.push_pending(slot, PendingKind::EntryChange(key));
        }
    }

    fn push_pending(&mut self, slot: Slot, kind: PendingKind) {
        let lsn = self.new_lsn();
        self.pending.push_back(PendingChange { lsn, slot, kind });
    }

    /// Sets where the latest change record for `key` is, and returns where it was.
    fn replace_location(
        &mut self,
        slot: Slot,
        key: ChangeKey,
        new: ChangeLocation,
    ) -> ChangeLocation {
        let tombstones = &mut self.get_mut(slot).tombstones;
        let location = tombstones.location_mut(key).expect("the key has a value");
        let previous = std::mem::replace(location, new);
        self.release_change_record(previous);
        previous
    }

    /// Stops counting a superseded change record as live.
    fn release_change_record(&mut self, location: ChangeLocation) {
        if let ChangeLocation::Segment(slot) = location {
            self.subtract_live_bytes(slot, CHANGE_RECORD_BYTES);
        }
    }

    fn subtract_live_bytes(&mut self, slot: Slot, bytes: usize) {
        let segment = self.get_mut(slot);
        segment.usage.live_bytes -= bytes;
        if segment.phase == Phase::Sealed {
            self.sealed.live_bytes -= bytes;
        }
    }
}

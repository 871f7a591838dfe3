//! The segments in use: how much of each is live, and the changes to them that wait for a commit.
//!
//! A segment is *open* while it is the head, which commits go to. It is then *sealed*, and is
//! *retired* once nothing in it is needed. Its file is reused only after the retirement is synced.

mod body_table;
mod change_key;
mod changes;
mod delivery_states;
mod entries;
mod sizes;
mod tombstones;
mod words;

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

pub(super) use self::body_table::BodyTable;
pub(super) use self::change_key::ChangeKey;
use self::changes::PendingChange;
use self::delivery_states::DeliveryStates;
pub(super) use self::entries::Entries;
use self::sizes::SizeBudget;
use self::tombstones::Tombstones;
pub(super) use self::words::EntryBits;
use super::Lsn;
use super::location::{LocatedRun, Location, StoredBody};
use crate::message::DeliveryState;
use crate::storage::format::frame::CHECKSUM_BYTES;
use crate::storage::format::index_records::Run;
use crate::storage::format::segment::Slot;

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
    /// The segments in [`Phase::Sealed`] that are sparse.
    sparse: BTreeSet<Slot>,
    sizes: SizeBudget,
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
    pub(super) entries: Entries,
    pub(super) tombstones: Tombstones,
    pub(super) delivery_states: DeliveryStates,
    pub(super) live_entries: u32,
    /// The part of its live bytes that is bodies.
    body_bytes: usize,
    phase: Phase,
    /// Each entry's share of the entry records on disk. It is 0 until the segment is sealed.
    entry_bytes: usize,
    /// The slots of the segments that this one may hold change records for.
    has_changes_for: BTreeSet<Slot>,
}

/// Consecutive entries that are all live or all dead, and have the same delivery state.
pub(super) struct AlikeEntries {
    pub(super) count: u32,
    pub(super) is_live: bool,
    pub(super) delivery_state: Option<DeliveryState>,
}

impl Usage {
    fn is_sparse(self) -> bool {
        self.live_bytes < self.file_bytes / 3
    }
}

impl Segments {
    /// `sizes_bytes` is the memory for the body sizes of sealed segments.
    pub(super) fn new(sizes_bytes: usize) -> Self {
        Self {
            sizes: SizeBudget::new(sizes_bytes),
            ..Self::default()
        }
    }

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
            entries: Entries::default(),
            tombstones: Tombstones::default(),
            delivery_states: DeliveryStates::default(),
            live_entries: 0,
            body_bytes: 0,
            phase: Phase::Open,
            entry_bytes: 0,
            has_changes_for: BTreeSet::new(),
        });
    }

    /// `entries_bytes` is the size of the entries in the segment's index.
    pub(super) fn seal(&mut self, slot: Slot, entries_bytes: usize) {
        let segment = self.get_mut(slot);
        // Each entry record is on disk twice: in its commit and in the index.
        segment.entry_bytes = (2 * entries_bytes).div_ceil(segment.entries.count().max(1) as usize);
        segment.usage.live_bytes += segment.entry_bytes * segment.live_entries as usize;
        segment.phase = Phase::Sealed;
        let usage = segment.usage;
        self.sealed.file_bytes += usage.file_bytes;
        self.sealed.live_bytes += usage.live_bytes;
        if usage.is_sparse() {
            self.sparse.insert(slot);
        }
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
    pub(super) fn emptiest(&self, eligible: impl Fn(Slot) -> bool) -> Option<Slot> {
        let slots = self.iter().map(|(slot, _)| slot);
        self.emptiest_of(slots.filter(|&slot| self.is_sealed(slot) && eligible(slot)))
    }

    /// As [`emptiest`](Self::emptiest), among those that are under a third live. It does not look
    /// at the others.
    pub(super) fn emptiest_sparse(&self, eligible: impl Fn(Slot) -> bool) -> Option<Slot> {
        self.emptiest_of(self.sparse.iter().copied().filter(|&slot| eligible(slot)))
    }

    /// Where a message that is not buffered has its body. `None` if its size is evicted.
    #[inline]
    pub(super) fn body(&self, location: Location) -> Option<StoredBody> {
        debug_assert!(!location.is_buffered);
        let Location { slot, entry, .. } = location;
        let record = self.get(slot).entries.record(entry)?;
        Some(StoredBody {
            slot,
            entry,
            offset: record.start,
            bytes: record.len() - CHECKSUM_BYTES,
        })
    }

    /// Adds live entries to the head. `bytes` is the size of their bodies with their checksums.
    pub(super) fn add_run(&mut self, run: &Run, bytes: usize) {
        let head = self.get_mut(self.head);
        head.entries.add(run);
        head.add_live(run.end_entry() - run.first_entry, bytes);
    }

    /// Counts what is live in a segment that recovery has given its entries and tombstones.
    pub(super) fn count_live(&mut self, slot: Slot) {
        let segment = self.get_mut(slot);
        let live = segment.tombstones.live_ranges(0..segment.entries.count());
        let entry_count = live.map(|entries| entries.len() as u32).sum();
        let body_bytes = segment.entries.live_bytes(&segment.tombstones);
        segment.add_live(entry_count, body_bytes.expect("the sizes are in memory"));
    }

    /// Removes live entries, and queues their tombstones. Transient entries need none, because
    /// recovery ignores them.
    #[inline]
    pub(super) fn remove(&mut self, run: LocatedRun) {
        let slot = run.location.slot;
        if run.location.is_durable {
            for EntryBits { word, .. } in EntryBits::of_range(run.entries()) {
                self.queue_change(slot, ChangeKey::Tombstones { word });
            }
        }
        self.remove_without_tombstones(slot, run.entries());
    }

    /// Removes live entries. The caller must see to their tombstones.
    #[inline]
    pub(super) fn remove_without_tombstones(&mut self, slot: Slot, entries: Range<u32>) {
        for bits in EntryBits::of_range(entries.clone()) {
            self.mark_dead(slot, bits);
        }
        let segment = self.get_mut(slot);
        segment.live_entries -= entries.len() as u32;
        let is_empty = segment.live_entries == 0;
        let entries_bytes = segment.entry_bytes * entries.len();
        let body_bytes = if is_empty {
            Some(segment.body_bytes)
        } else {
            segment.entries.freed_bytes(entries, &segment.tombstones)
        };
        let freed_bytes = segment.release_bodies(body_bytes.unwrap_or(0)) + entries_bytes;
        self.subtract_live_bytes(slot, freed_bytes);
        if body_bytes.is_none() {
            self.sizes.overcounted.insert(slot);
        }
        if is_empty {
            self.sizes.overcounted.remove(&slot);
            self.retire_if_cheap(slot);
        }
    }

    /// Marks entries as dead, and leaves their segment's count of live entries as it is.
    #[inline]
    pub(super) fn mark_dead(&mut self, slot: Slot, entries: EntryBits) {
        self.get_mut(slot).tombstones.mark_dead(entries);
        self.remove_delivery_states(slot, entries);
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
        self.queue_retirement(slot);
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
        self.sparse.remove(&slot);
    }

    /// Removes a segment whose retirement is synced.
    pub(super) fn forget(&mut self, slot: Slot) -> Segment {
        self.forget_sizes(slot);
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

    fn emptiest_of(&self, slots: impl Iterator<Item = Slot>) -> Option<Slot> {
        slots.min_by_key(|&slot| {
            let usage = self.get(slot).usage;
            usage.live_bytes * 1024 / usage.file_bytes
        })
    }

    #[inline]
    fn subtract_live_bytes(&mut self, slot: Slot, bytes: usize) {
        let segment = self.get_mut(slot);
        let was_sparse = segment.usage.is_sparse();
        segment.usage.live_bytes -= bytes;
        if segment.phase == Phase::Sealed {
            if !was_sparse && segment.usage.is_sparse() {
                self.sparse.insert(slot);
            }
            self.sealed.live_bytes -= bytes;
        }
    }
}

impl Segment {
    /// `entry` and those after it that are like it. It may stop at the end of a word, or count past
    /// the segment's last entry.
    #[inline]
    pub(super) fn alike_from(&self, entry: u32) -> AlikeEntries {
        let EntryBits { word, bits: bit } = EntryBits::of_entry(entry);
        if self.tombstones.ends_before(word) && self.delivery_states.is_empty() {
            return AlikeEntries {
                count: u32::MAX,
                is_live: true,
                delivery_state: None,
            };
        }
        let dead = self.tombstones.dead_bits(word);
        let is_live = dead & bit == 0;
        let mut alike = if is_live { !dead } else { dead };
        let mut delivery_state = None;
        if !self.delivery_states.is_empty() {
            delivery_state = self.delivery_states.get(entry);
            alike &= self.delivery_states.bits_with(word, delivery_state);
        }
        AlikeEntries {
            count: (alike >> bit.trailing_zeros()).trailing_ones(),
            is_live,
            delivery_state,
        }
    }

    fn add_live(&mut self, entry_count: u32, body_bytes: usize) {
        debug_assert!(self.phase == Phase::Open);
        self.live_entries += entry_count;
        self.body_bytes += body_bytes;
        self.usage.live_bytes += body_bytes;
    }

    /// Returns by how much the live bytes must fall. That is less than `bytes` only if damage has
    /// made the sizes wrong.
    #[inline]
    fn release_bodies(&mut self, bytes: usize) -> usize {
        let bytes = bytes.min(self.body_bytes);
        self.body_bytes -= bytes;
        bytes
    }
}

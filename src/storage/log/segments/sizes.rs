//! Keeps the body sizes of sealed segments within a budget, by evicting those that were loaded first.
//!
//! Removing an entry whose size is evicted frees no live bytes at first. Its segment is counted
//! again once its sizes have been loaded, or when its last entry is removed.

use std::collections::{BTreeSet, VecDeque};

use super::body_table::BodyTable;
use super::{SegmentId, Segments};
use crate::storage::format::segment::Slot;

#[derive(Default)]
pub(super) struct SizeBudget {
    max_bytes: usize,
    bytes: usize,
    /// The segments whose sizes are in memory and may be evicted.
    oldest_first: VecDeque<Slot>,
    /// The segments whose live bytes include bodies that have been removed.
    pub(super) overcounted: BTreeSet<Slot>,
}

impl SizeBudget {
    pub(super) fn new(max_bytes: usize) -> Self {
        Self {
            max_bytes,
            ..Self::default()
        }
    }
}

impl Segments {
    /// Call it once, when a segment has all its entries and an index on disk. Its own sizes stay
    /// until the next call at least, so that whoever waited for them can use them.
    pub(in crate::storage::log) fn mark_sizes_evictable(&mut self, slot: Slot) {
        let entries = &mut self.get_mut(slot).entries;
        entries.shrink_to_fit();
        let bytes = entries.bodies.evictable_bytes();
        if bytes == 0 {
            return;
        }
        self.sizes.bytes += bytes;
        while self.sizes.bytes > self.sizes.max_bytes
            && let Some(oldest) = self.sizes.oldest_first.pop_front()
        {
            self.sizes.bytes -= self.get(oldest).entries.bodies.evictable_bytes();
            self.get_mut(oldest).entries.bodies.evict();
        }
        self.sizes.oldest_first.push_back(slot);
    }

    /// A segment whose sizes should be loaded, so that its live bytes can be counted again.
    pub(in crate::storage::log) fn first_overcounted(&self) -> Option<SegmentId> {
        self.sizes.overcounted.first().map(|&slot| self.id(slot))
    }

    /// Whether the segment is still there, and has had its sizes evicted.
    pub(in crate::storage::log) fn lacks_sizes(&self, id: SegmentId) -> bool {
        let segment = self.find(id.slot, id.number);
        segment.is_some_and(|segment| segment.entries.bodies.is_evicted())
    }

    /// Replaces an evicted table. The new one stays until it is [evictable](Self::mark_sizes_evictable).
    pub(in crate::storage::log) fn restore_sizes(&mut self, slot: Slot, bodies: BodyTable) {
        let entries = &mut self.get_mut(slot).entries;
        debug_assert!(entries.bodies.is_evicted());
        debug_assert_eq!(entries.bodies.body_count(), bodies.body_count());
        entries.bodies = bodies;
        if self.sizes.overcounted.remove(&slot) {
            let segment = self.get_mut(slot);
            let live_bytes = segment.entries.live_bytes(&segment.tombstones);
            let live_bytes = live_bytes.expect("the sizes are in memory");
            let freed_bytes = segment.release_bodies(segment.body_bytes.saturating_sub(live_bytes));
            self.subtract_live_bytes(slot, freed_bytes);
        }
    }

    pub(super) fn forget_sizes(&mut self, slot: Slot) {
        let oldest_first = &mut self.sizes.oldest_first;
        if let Some(position) = oldest_first.iter().position(|&other| other == slot) {
            oldest_first.remove(position);
            self.sizes.bytes -= self.get(slot).entries.bodies.evictable_bytes();
        }
    }
}

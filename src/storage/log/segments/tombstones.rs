//! Which of one segment's entries have been removed. It takes no memory until one is.

use std::ops::Range;

use super::change_key::{ChangeKey, ChangeLocation};
use super::words::{self, EntryBits};

/// Both vectors are indexed by word, and end at the last word that has been changed.
#[derive(Default)]
pub(in crate::storage::log) struct Tombstones {
    dead: Vec<u64>,
    locations: Vec<ChangeLocation>,
}

impl Tombstones {
    pub(in crate::storage::log) fn is_dead(&self, entry: u32) -> bool {
        let EntryBits { word, bits } = EntryBits::of_entry(entry);
        self.dead_bits(word) & bits != 0
    }

    /// Whether no entry from `word` on has been removed.
    pub(super) fn ends_before(&self, word: u32) -> bool {
        self.dead.len() <= word as usize
    }

    #[inline]
    pub(super) fn dead_bits(&self, word: u32) -> u64 {
        self.dead.get(word as usize).copied().unwrap_or(0)
    }

    /// The longest ranges of live entries that `entries` has, in order.
    pub(in crate::storage::log) fn live_ranges(
        &self,
        mut entries: Range<u32>,
    ) -> impl Iterator<Item = Range<u32>> {
        std::iter::from_fn(move || {
            let start = words::first_set(entries.clone(), |word| !self.dead_bits(word));
            let end = words::first_set(start..entries.end, |word| self.dead_bits(word));
            entries.start = end;
            (start < end).then_some(start..end)
        })
    }

    #[inline]
    pub(super) fn mark_dead(&mut self, entries: EntryBits) {
        self.grow_to_include(entries.word);
        self.dead[entries.word as usize] |= entries.bits;
    }

    #[inline]
    pub(super) fn location_mut(&mut self, word: u32) -> &mut ChangeLocation {
        self.grow_to_include(word);
        &mut self.locations[word as usize]
    }

    /// Each key with the location of its latest record.
    pub(super) fn records(&self) -> impl Iterator<Item = (ChangeKey, ChangeLocation)> {
        let keys = (0..).map(|word| ChangeKey::Tombstones { word });
        keys.zip(self.locations.iter().copied())
    }

    #[inline]
    fn grow_to_include(&mut self, word: u32) {
        let word_count = word as usize + 1;
        if self.dead.len() >= word_count {
            return;
        }
        // Doubling would waste too much in a log of many segments.
        if self.dead.capacity() < word_count {
            let more_count = word_count + word_count / 8 - self.dead.len();
            self.dead.reserve_exact(more_count);
            self.locations.reserve_exact(more_count);
        }
        self.dead.resize(word_count, 0);
        self.locations.resize(word_count, ChangeLocation::NOWHERE);
    }
}

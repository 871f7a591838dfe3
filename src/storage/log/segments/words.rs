//! Sets of a segment's entries as bitmaps, in the words that change records use.

use std::ops::Range;

use crate::storage::format::index_records::ENTRIES_PER_WORD;

/// Some of 64 consecutive entries, with the first in the lowest bit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::storage::log) struct EntryBits {
    pub(in crate::storage::log) word: u32,
    pub(in crate::storage::log) bits: u64,
}

impl EntryBits {
    pub(in crate::storage::log) fn of_entry(entry: u32) -> Self {
        Self {
            word: entry / ENTRIES_PER_WORD,
            bits: 1 << (entry % ENTRIES_PER_WORD),
        }
    }

    /// `entries` must not be empty.
    #[inline]
    pub(in crate::storage::log) fn of_range(entries: Range<u32>) -> impl Iterator<Item = Self> {
        debug_assert!(!entries.is_empty());
        let first = Self::of_entry(entries.start);
        let last = Self::of_entry(entries.end - 1);
        (first.word..last.word + 1).map(move |word| {
            let mut bits = u64::MAX;
            if word == first.word {
                bits &= !(first.bits - 1);
            }
            if word == last.word {
                bits &= last.bits | (last.bits - 1);
            }
            Self { word, bits }
        })
    }
}

/// The first of `entries` whose bit is set, or else their end. `bits_of` gives each word.
#[inline]
pub(super) fn first_set(entries: Range<u32>, bits_of: impl Fn(u32) -> u64) -> u32 {
    let mut entry = entries.start;
    while entry < entries.end {
        let position = entry % ENTRIES_PER_WORD;
        let bits = bits_of(entry / ENTRIES_PER_WORD) >> position;
        if bits != 0 {
            return entries.end.min(entry + bits.trailing_zeros());
        }
        entry += ENTRIES_PER_WORD - position;
    }
    entries.end
}

/// The last entry up to `entry` whose bit is set. There must be one.
#[inline]
pub(super) fn last_set(mut entry: u32, bits_of: impl Fn(u32) -> u64) -> u32 {
    loop {
        let position = entry % ENTRIES_PER_WORD;
        let bits = bits_of(entry / ENTRIES_PER_WORD) << (ENTRIES_PER_WORD - 1 - position);
        if bits != 0 {
            return entry - bits.leading_zeros();
        }
        entry -= position + 1;
    }
}
